"""A fold with one encoder, and the rows and the models that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Takes
from fedsim.data.dataset import Encoder
from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.lazy_rows import LazyRows
from fedsim.models.family import Family, Model, ModelSpec
from fedsim.models.glm.private.estimator import Whitening
from fedsim.privacy.groups import RowCap
from fedsim.runtime.seeds import Seed, generator
from fedsim.settings.families import family_of
from fedsim.settings.plugins import Plugin
from fedsim.store.records import read_weights
from fedsim.tasks.task import Task
from fedsim.training.design import Design, Fold
from fedsim.types import ArrayDict, ModelId, Rows


@dataclass(frozen=True)
class EncodedFold:
    """A fold with one encoder: it gives encoded rows, and untrained models that take them.

    `task` is fitted: it has the target's scale, or its intervals of time. A `baseline` has the model of a
    study without privacy. `fitted` weights are known before training, and `loss_weight` multiplies each row's
    loss. `cap` bounds a group's rows under privacy. `class_weights` are set where all clients share them.
    """

    design: Design
    fold: Fold
    encoder: Encoder
    task: Task
    baseline: bool = False
    fitted: ArrayDict = field(default_factory=dict)
    loss_weight: float = 1.0
    cap: RowCap = field(default_factory=RowCap)
    class_weights: np.ndarray | None = None
    warnings: tuple[str, ...] = ()
    whitening: Whitening | None = None
    """That of a private GLM's terms."""

    @property
    def plugin(self) -> Plugin:
        return (self.design.resolved.baseline if self.baseline else self.design.experiment).model

    @property
    def private(self) -> bool:
        return self.design.plan.enabled and not self.baseline

    @cached_property
    def family(self) -> Family:
        return family_of(self.plugin)

    @property
    def seedless(self) -> bool:
        """Whether every seed would train the same model."""
        return self.family.seedless and not self.private

    def with_settings(self, **changes: Any) -> "EncodedFold":
        """Return the same rows, encoder and privacy plan, for a training by other settings."""
        resolved = replace(self.design.resolved, experiment=replace(self.design.experiment, **changes))
        return replace(self, design=replace(self.design, resolved=resolved))

    def new_model(self, seed: int) -> Model:
        """Build an untrained model, with initial weights from `seed`."""
        design, experiment = self.design, self.design.experiment
        fast = experiment.fast and not isinstance(design.dataset.rows, LazyRows)
        where = (experiment.device, fast, design.workers)
        inputs = (self.encoder, getattr(self.encoder, "dtype", "float32"))
        spec = ModelSpec(self.task, self.encoder.input_shape, *where, self.fitted, self.private, *inputs)
        model = self.family.build(spec, generator(seed, "initial weights", self.fold.index))
        if self.plugin.is_built_in("model"):
            return model
        from fedsim.training.frozen_parts import with_frozen_part  # It imports torch.

        def build_first() -> Model:
            if (seed, self.fold.index) == (experiment.seed, 0):
                return model
            return self.family.build(spec, generator(experiment.seed, "initial weights", 0))

        return with_frozen_part(model, build_first, design, self.baseline)

    @cached_property
    def model(self) -> Model:
        """The model built with the study's seed, which takes trained weights for explanations and hooks."""
        return self.new_model(self.design.experiment.seed)

    def start(self, model: Model, seed: int, warm: bool = True) -> ArrayDict:
        """Return the weights that training starts from: those of `start`, or new ones, after any warm-up."""
        experiment = self.design.experiment
        given = read_weights(Path(experiment.start).expanduser()) if experiment.start else None
        return model.start(
            given, experiment.warmup if warm else 0, generator(seed, "warm-up", self.fold.index)
        )

    def rows(self, parts: Sequence[np.ndarray], model: Model | None = None) -> list[Rows]:
        """Encode the rows of each array of positions. With `model`, they are what its trainer takes."""
        dataset, order = self.design.dataset, np.concatenate(parts)

        def encode(positions: np.ndarray | slice) -> np.ndarray:
            return self.encoder.encode(dataset.take(positions))

        x = model.features(encode, order) if model else encode(order)
        return _parted(Rows(x, dataset.targets[order], dataset.ids[order]), parts)

    def exact_rows(self, positions: np.ndarray) -> Rows:
        """Give a GLM's inputs in full precision. Where rows are grouped, a row's id is its group's."""
        dataset = self.design.dataset
        rows = dataset.take(positions)
        x = self.encoder.exact(rows) if isinstance(self.encoder, GlmEncoder) else self.encoder.encode(rows)
        return Rows(x, dataset.targets[positions], dataset.unit_ids[positions])


def _parted(whole: Rows, parts: Sequence[np.ndarray]) -> list[Rows]:
    """Cut rows that were encoded together back into their parts."""
    ends = np.cumsum([len(part) for part in parts])
    return [whole[end - len(part) : end] for part, end in zip(parts, ends, strict=True)]


Encodings = Mapping[ModelId, EncodedFold]
Holdings = Mapping[int, tuple[np.ndarray, np.ndarray]]
"""By client, the positions of its training rows and of its test rows."""


def local_data(
    design: Design, fold: Fold, encoded: EncodedFold | None, takes: Takes, holdings: Holdings, secret: Seed
) -> list[LocalData]:
    """Give each client its rows in the form that a query `takes`. Raw rows need nothing `encoded`."""
    dataset, (trained, tested) = design.dataset, zip(*holdings.values(), strict=True)
    model = None
    if takes == Takes.TARGETS:
        rows = [
            Rows(np.empty((len(positions), 0)), dataset.targets[positions], dataset.ids[positions])
            for positions in trained
        ]
    elif takes == Takes.RAW:
        rows = [dataset.raw_rows(positions) for positions in trained]
    else:
        assert encoded is not None
        if takes == Takes.EXACT_INPUTS:
            rows, model = _parted(encoded.exact_rows(np.concatenate(trained)), trained), encoded.model
        elif takes == Takes.FEATURES:
            rows = encoded.rows(trained, encoded.model)
        elif takes == Takes.MODEL:
            rows, model = encoded.rows(trained), encoded.model
        else:
            rows = encoded.rows([*trained, *tested])
    train, test = rows[: len(holdings)], rows[len(holdings) :] or [rows[0][:0]] * len(holdings)
    return [
        LocalData(
            client,
            fold.index,
            secret,
            train[place],
            test[place],
            task=encoded.task if encoded else dataset.task,
            encoder=encoded.encoder if encoded else None,
            table=dataset.preparation if isinstance(dataset.preparation, TablePreparation) else None,
            spellings=dataset.spellings,
            groups=None if dataset.groups is None else dataset.groups[trained[place]],
            subgroups={
                name: pd.Series(subgroups[trained[place]], dataset.ids[trained[place]])
                for name, subgroups in dataset.subgroups.items()
                if takes in (Takes.MODEL, Takes.TARGETS)
            },
            model=model,
        )
        for place, client in enumerate(holdings)
    ]
