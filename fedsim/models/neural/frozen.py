"""The frozen part of a user's module. A study holds it once, and where it can, runs it once for each row."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.lazy_rows import LazyRows
from fedsim.models.neural.batches import chunks
from fedsim.models.neural.build import frozen_layers, light_copy, made_up_rows, mark_frozen
from fedsim.models.neural.cut import Cut, Head, NoCut, find_cut
from fedsim.runtime.progress import bar
from fedsim.runtime.seeds import seeded_globals
from fedsim.runtime.threads import spread
from fedsim.store.records import write_frozen
from fedsim.types import ArrayDict

MOST_FEATURE_BYTES = 10**9
_CHUNK_VALUES = 2**19
_CHUNK_ROWS = {"float32": 256, "integers": 16}
_cached: dict[str, np.ndarray] = {}
"""Features by the digest of their stage and rows, oldest first. The studies of a sweep share them."""


@dataclass(frozen=True)
class FrozenPart:
    """The tensors that no training changes, and where the features that they make are cached.

    Without a `cut`, `why_not_cached` gives the reason. `stage` is a digest of all that comes before the cut.
    """

    weights: ArrayDict
    cut: Cut | None = None
    stage: str = ""
    why_not_cached: str = ""
    _stored: dict[Path, str] = field(default_factory=dict)

    def stored_in(self, folder: Path) -> str:
        """Write the weights into a folder of models, once, and return their digest."""
        if folder not in self._stored:
            self._stored[folder] = write_frozen(folder, self.weights)
        return self._stored[folder]


def frozen_names(model: nn.Module) -> list[str]:
    """Name the parameters that do not train, and the statistics of frozen layers."""
    layers = list(frozen_layers(model).values())
    statistics = {id(buffer) for layer in layers for buffer in layer.buffers(recurse=False)}
    return [
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        if id(tensor) in statistics or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
    ]


def frozen_part(
    model: nn.Module, given: ArrayDict, input_shape: tuple[int, ...], dtype: str, rows: int, obstacle: str
) -> FrozenPart:
    """Find a model's frozen part, and load those of the `given` weights that belong to it.

    With an `obstacle`, its features are not cached.
    """
    names, state, cut = frozen_names(model), model.state_dict(), None
    try:
        if not obstacle:
            cut = find_cut(model, input_shape, dtype)
    except NoCut as reason:
        obstacle = str(reason)
    if cut and (size := 4 * rows * math.prod(cut.feature_shape)) > MOST_FEATURE_BYTES:
        cut, obstacle = None, f"its features would take {size / 1e9:.1f} GB, and the limit is 1 GB"
    if cut:  # The buffers before the cut are constants too.
        in_head = Head(model, cut).state_dict()
        names = [name for name in state if name in names or name not in in_head]
    for name in names:
        if name in given and given[name].shape == state[name].shape:  # Any other is refused with the start.
            state[name].copy_(torch.from_numpy(np.array(given[name])))
    stage = _stage_digest(model, names, cut, input_shape, dtype) if cut else ""
    return FrozenPart({name: state[name].numpy() for name in names}, cut, stage, obstacle)


def _stage_digest(
    model: nn.Module, names: list[str], cut: Cut, input_shape: tuple[int, ...], dtype: str
) -> str:
    """Digest a frozen stage by its layers, its weights, and what its code makes of two rows."""
    digest, state = hashlib.sha256(f"{model!r} {cut.first}".encode()), model.state_dict()
    with seeded_globals(np.random.default_rng(0)):
        probe = cut.features(light_copy(model).eval(), made_up_rows(2, input_shape, dtype))
    for tensor in (probe, *(state[name] for name in names)):
        digest.update(np.ascontiguousarray(tensor.numpy()).data)
    return digest.hexdigest()


def adopt(model: nn.Module, part: FrozenPart, marked: bool) -> None:
    """Have a model share the memory of a frozen part. If `marked`, that is not among its weights."""
    tensors = model.state_dict(keep_vars=True)
    for name, array in part.weights.items():
        tensors[name].data = torch.from_numpy(array)
    if marked:
        mark_frozen(model, part.weights)


def cached_features(model: nn.Module, part: FrozenPart, x: Any, device: str, workers: int) -> np.ndarray:
    """Give the features of all of a data set's encoded rows. Do not change them."""
    if isinstance(x, LazyRows):
        content = x.digest
    else:
        content = hashlib.sha256(np.ascontiguousarray(x).data).hexdigest()
    key = f"{part.stage} {device} {x.shape} {content}"
    if key not in _cached:
        assert part.cut
        features = _features(model, part.cut, x, device, workers)
        while sum(array.nbytes for array in _cached.values()) > max(0, MOST_FEATURE_BYTES - features.nbytes):
            del _cached[next(iter(_cached))]
        _cached[key] = features
    return _cached[key]


def _features(model: nn.Module, cut: Cut, x: Any, device: str, workers: int) -> np.ndarray:
    """Run the frozen stage on all rows, in evaluation mode, a chunk in each thread."""
    most_rows = _CHUNK_ROWS["float32" if x.dtype.kind == "f" else "integers"]
    parts = chunks(len(x), int(np.clip(_CHUNK_VALUES // math.prod(x.shape[1:]), 8, most_rows)))
    workers = workers if device == "cpu" else 1
    copies = [light_copy(model).to(device).eval() for _ in range(min(workers, len(parts)))]
    features = np.empty((len(x), *cut.feature_shape), np.float32)

    def fill(task: tuple[nn.Module, slice, Tensor]) -> None:
        module, part, rows = task
        features[part] = cut.features(module, rows.to(device)).cpu().numpy()

    with bar("Running the frozen part", len(x)) as advance:
        for group in chunks(len(parts), len(copies)):
            # Reading a torch data set seeds the global generators, so it stays in this thread.
            rows = [torch.from_numpy(np.array(x[part])) for part in parts[group]]
            spread(fill, zip(copies, parts[group], rows, strict=False), workers)
            advance(sum(map(len, rows)))
    return features
