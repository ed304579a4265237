"""A torch `Dataset` of (input, target) pairs, or two of them: one to train on and one to test."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.doubts import as_warnings
from fedsim.data.encoding.unscaled import input_type, unscaled_dataset
from fedsim.data.lazy_rows import LazyRows
from fedsim.data.outcome import Outcome
from fedsim.errors import DataError
from fedsim.runtime.seeds import generator, reseed_globals, seeded_globals
from fedsim.tasks.classification import Classification

_TRIAL_ROWS = 32


def torch_parts(given: Any) -> Sequence[Any]:
    """The data sets in what a user gave; none if it is something else."""
    parts = given if isinstance(given, tuple) and len(given) == 2 else (given,)
    plain = (str, bytes, dict, np.ndarray, pd.DataFrame, pd.Series)
    indexed = (hasattr(part, "__getitem__") and not isinstance(part, plain) for part in parts)
    return parts if all(indexed) else ()


@dataclass(frozen=True)
class _Items:
    """A `Reader` of torch data sets, which fills `targets` as it reads.

    Outside training, a row's place seeds its augmentation.
    """

    parts: Sequence[Any]
    shape: tuple[int, ...] | None = None
    targets: dict[int, Any] = field(default_factory=dict)

    def __call__(self, places: np.ndarray, anew: bool) -> np.ndarray:
        """Read the items at `places`: with new augmentation if `anew`, and else with a seeded one."""
        if anew:
            return np.stack([self.item(place) for place in places.tolist()])
        rows = []
        with seeded_globals(generator(0, "items")):
            for place in places.tolist():
                reseed_globals(place)
                rows.append(self.item(place))
        return np.stack(rows)

    def item(self, place: int) -> np.ndarray:
        """Read and check one item's input, and note its target."""
        first = len(self.parts[0])
        item = self.parts[0][place] if place < first else self.parts[1][place - first]
        x, y = map(np.asarray, item) if isinstance(item, tuple | list) and len(item) == 2 else (None, None)
        if x is None or y is None or x.dtype.kind not in "biuf" or y.size != 1:
            raise DataError(
                f"Item {place} of the data set is not a pair of a tensor and one target. Wrap the data set "
                "in one that gives such pairs."
            )
        if self.shape is not None and x.shape != self.shape:
            raise DataError(
                f"Item {place} of the data set has the shape {x.shape}, and the first has {self.shape}. "
                "Resize or pad them to one shape."
            )
        self.targets.setdefault(place, y.item())
        return x

    def varies(self, first: int, count: int) -> bool:
        """Whether the `count` rows from `first` on are randomly augmented, judged by a sample of them."""
        places = first + np.linspace(0, count - 1, _TRIAL_ROWS).astype(int)
        with seeded_globals(generator(0, "augmentation trial")):
            return not np.array_equal(self(places, True), self(places, True), equal_nan=True)


@dataclass(frozen=True)
class TorchData:
    """The user's torch data set, or a (train, test) pair of them, as a source of rows."""

    parts: Sequence[Any]

    def load(self, seed: int, clients: int | None) -> Dataset:
        """Read all items once for their targets, and make a data set of unscaled rows."""
        if not all(hasattr(part, "__len__") and len(part) for part in self.parts):
            raise DataError("A torch data set needs a length above 0, so that its rows can be shared out.")
        sizes = [len(part) for part in self.parts]
        [first] = _Items(self.parts)(np.zeros(1, int), False)
        items = _Items(self.parts, first.shape)
        varies = [items.varies(start, size) for start, size in zip((0, sizes[0]), sizes, strict=False)]
        rows = LazyRows(
            items, np.arange(sum(sizes)), first.shape, input_type(first.dtype), any(varies)
        ).checked()
        y = pd.DataFrame({"y": [items.targets[place] for place in range(len(rows))]})
        task, targets, doubts = Outcome(y, "y", declared=y["y"].dtype.kind != "f").read()
        warnings = list(as_warnings(doubts))
        names = getattr(self.parts[0], "classes", ())
        if isinstance(task, Classification) and task.classes == tuple(map(str, range(len(names)))):
            task = replace(task, classes=tuple(map(str, names)))
        if varies[-1]:
            warnings.append(
                "The data set's transform is random, so test rows are scored and explained as augmented, "
                "once each. To spare them, give a pair (train, test) whose second has no random transform."
            )
        test = np.repeat([False, True], sizes) if len(sizes) == 2 else None
        return unscaled_dataset("torch", rows, targets, task, test=test, warnings=tuple(warnings))
