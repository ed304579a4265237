"""Fitting a fold's encoders, and the rows and models that follow from each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data.client_data import BoundedSum, ClientData, Query, Question
from fedsim.data.dataset import Encoder, Release
from fedsim.data.encoding import task_fitting
from fedsim.data.lazy_rows import LazyRows
from fedsim.federation.flower.grids import Engine
from fedsim.federation.queries import GroupSizes
from fedsim.models.arguments import CENTRING_RELEASES, SUMMED
from fedsim.models.family import Family, Model, ModelSpec
from fedsim.privacy.groups import RowCap, choose_cap
from fedsim.runtime.seeds import generator
from fedsim.settings.parts import family_of
from fedsim.settings.plugins import Plugin
from fedsim.store.records import read_weights
from fedsim.tasks.task import Task
from fedsim.training.centring import Centring, centre_logistic, centre_whitened
from fedsim.training.design import Design, Fold
from fedsim.training.releases import Releaser
from fedsim.types import FEDERATED, TEST, TRAIN, ArrayDict, ModelId, Request, Rows


@dataclass(frozen=True)
class EncodedFold:
    """A fold with one encoder: it gives encoded rows, and untrained models that take them.

    A `baseline` has the model of a study without privacy. `fitted` and `loss_weight` are a `Centring`'s.
    `own_task` is the task as a private or a local-only model may know it. `cap` is a private one's.
    """

    design: Design
    fold: Fold
    encoder: Encoder
    baseline: bool = False
    fitted: ArrayDict = field(default_factory=dict)
    loss_weight: float = 1.0
    own_task: Task | None = None
    cap: RowCap = field(default_factory=RowCap)

    @cached_property
    def task(self) -> Task:
        """The fitted task, with the target's scale or its intervals of time."""
        return self.own_task or _exact_task(self.design, self.fold.positions(TRAIN))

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
        """The same rows, encoder and privacy plan, for a training by other settings."""
        resolved = replace(self.design.resolved, experiment=replace(self.design.experiment, **changes))
        return replace(self, design=replace(self.design, resolved=resolved))

    def new_model(self, seed: int) -> Model:
        design, experiment = self.design, self.design.experiment
        fast = experiment.fast and not isinstance(design.dataset.rows, LazyRows)
        where = (experiment.device, fast, design.workers)
        inputs = (self.encoder, getattr(self.encoder, "dtype", "float32"))
        spec = ModelSpec(self.task, self.encoder.input_shape, *where, self.fitted, self.private, *inputs)
        return self.family.build(spec, generator(seed, "initial weights", self.fold.index))

    @cached_property
    def model(self) -> Model:
        """The model built with the study's seed, which takes trained weights for explanations and hooks."""
        return self.new_model(self.design.experiment.seed)

    def start(self, model: Model, seed: int, warm: bool = True) -> ArrayDict:
        experiment = self.design.experiment
        given = read_weights(Path(experiment.start).expanduser()) if experiment.start else None
        return model.start(
            given, experiment.warmup if warm else 0, generator(seed, "warm-up", self.fold.index)
        )

    def rows(self, parts: Sequence[np.ndarray], model: Model | None = None) -> list[Rows]:
        """Encoded rows for each array of positions. With `model`, they are what its trainer takes."""
        dataset, order = self.design.dataset, np.concatenate(parts)

        def encode(positions: np.ndarray | slice) -> np.ndarray:
            return self.encoder.encode(dataset.take(positions))

        x = model.features(encode, order) if model else encode(order)
        whole = Rows(x, dataset.targets[order], dataset.ids[order])
        ends = np.cumsum([len(part) for part in parts])
        return [whole[end - len(part) : end] for part, end in zip(parts, ends, strict=True)]

    def clients(self, queries: Mapping[str, Query]) -> list[ClientData]:
        """Every client, with its own encoded rows and these queries installed."""
        return [replace(each, queries=queries) for each in self._clients]

    @cached_property
    def _clients(self) -> list[ClientData]:
        rows = self.rows([*self.fold.by_client(TRAIN), *self.fold.by_client(TEST)])
        count, seed = self.fold.cohorts.clients, self.design.experiment.seed
        return [
            ClientData(each, self.fold.index, seed, rows[each], rows[count + each]) for each in range(count)
        ]


Encodings = Mapping[ModelId, EncodedFold]
Summing = Callable[[str, BoundedSum, EncodedFold | None], Release]
"""The releases of one kind of sum over training rows: raw ones, or as that fold's model takes them."""


def encode_fold(design: Design, fold: Fold, engine: Engine) -> Encodings:
    """Each model scales by what it may know: a local-only one by its own rows, a private one by none."""
    encoders: dict[int | None, Encoder] = {}
    encodings = {}
    for model in design.models(fold):
        if model == FEDERATED and design.private_preprocessing:
            encodings[model] = encode_privately(design, fold, noised_sums(design, fold, engine))
            continue
        if model.client not in encoders:
            encoders[model.client] = design.dataset.fit_encoder(fold.positions(TRAIN, model.client))
        encodings[model] = encode_exactly(design, fold, model, encoders[model.client])
    encodings[FEDERATED] = capped(encodings[FEDERATED], noised_sums(design, fold, engine))
    return encodings


def encode_exactly(design: Design, fold: Fold, model: ModelId, encoder: Encoder) -> EncodedFold:
    """From the training rows as they are: all of them, or those of a local-only model's client."""
    positions = fold.positions(TRAIN, model.client)
    encoded = EncodedFold(design, fold, encoder, baseline=model != FEDERATED)
    if model.client is not None:
        encoded = replace(encoded, own_task=_exact_task(design, positions))

    def summing(kind: str, summed: BoundedSum, partly: EncodedFold | None) -> Release:
        assert partly
        [rows] = partly.rows([positions], partly.model)
        data = ClientData(0, fold.index, design.experiment.seed, rows, rows[:0])
        return lambda arrays: (
            summed.total(data, Question(kind, "", Request(fold.index, 0, arrays=arrays))),
            0.0,
        )

    return centred(encoded, summing, len(positions))


def encode_privately(design: Design, fold: Fold, summing: Summing) -> EncodedFold:
    """From the releases that the plan pays for, and from no row."""
    dataset, rows, task = design.dataset, int(fold.sizes.sum()), design.dataset.task

    @cache
    def statistics() -> Release:
        assert dataset.preparation.statistics is not None
        return summing("statistics", dataset.preparation.statistics, None)

    encoder = dataset.private_encoder(lambda arrays: statistics()(arrays), rows)
    if task_fitting.private_releases(task):
        task = task_fitting.fit_task_privately(
            task, summing("target", task_fitting.TargetHistogram(), None), rows
        )
    return centred(EncodedFold(design, fold, encoder, own_task=task), summing, rows)


def capped(encoded: EncodedFold, summing: Summing) -> EncodedFold:
    """Choose the cap on a group's rows, where privacy needs one, from a noised histogram of their sizes."""
    plan, fold = encoded.design.plan, encoded.fold
    if not plan.grouped:
        return encoded
    histogram, noise = summing("groups", GroupSizes(), None)({})
    turns = int(fold.cohorts.budgets(encoded.design.experiment.rounds).max())
    in_training = plan.noise_in_mean(fold.sizes[fold.cohorts.members].tolist(), turns)
    return replace(encoded, cap=choose_cap(histogram, noise, in_training))


def noised_sums(design: Design, fold: Fold, engine: Engine) -> Summing:
    """Over simulated clients."""

    def summing(kind: str, summed: BoundedSum, partly: EncodedFold | None) -> Release:
        if partly is None:
            clients = [raw_client(design, fold, client) for client in range(fold.cohorts.clients)]
        else:
            clients = [
                ClientData(client, fold.index, design.experiment.seed, rows, rows[:0])
                for client, rows in enumerate(partly.rows(fold.by_client(TRAIN), partly.model))
            ]
        releaser = Releaser(design, fold, kind, summed, engine, clients)
        return lambda arrays: releaser.release(Request(fold.index, 0, arrays=arrays), {})

    return summing


def raw_client(design: Design, fold: Fold, client: int) -> ClientData:
    """A client before there is an encoder."""
    train, test = (design.dataset.raw_rows(fold.positions(split, client)) for split in (TRAIN, TEST))
    return ClientData(client, fold.index, design.experiment.seed, train, test)


def _exact_task(design: Design, positions: np.ndarray) -> Task:
    dataset = design.dataset
    rows = Rows(np.empty((len(positions), 0)), dataset.targets[positions], dataset.ids[positions])
    data, sums = ClientData(0, 0, 0, rows, rows[:0]), task_fitting.TargetSums(dataset.task)

    def release(arrays: ArrayDict) -> tuple[np.ndarray, float]:
        return sums.total(data, Question("target", "", Request(0, 0, arrays=arrays))), 0.0

    return task_fitting.fit_task(dataset.task, release, len(rows))


def centred(encoded: EncodedFold, summing: Summing, rows: int) -> EncodedFold:
    """With what a centred model takes from sums over so many `rows`. Any other stays as it is."""
    plugin = encoded.plugin
    if not plugin.is_built_in("model") or plugin.target not in CENTRING_RELEASES:
        return encoded
    if plugin.target in SUMMED and not encoded.private:
        return encoded

    def releases(so_far: Centring, sums: BoundedSum) -> Release:
        return summing("centring", sums, replace(encoded, **vars(so_far)))

    centre = centre_whitened if plugin.target == "whitened" else centre_logistic
    return replace(encoded, **vars(centre(encoded.design, plugin, encoded.encoder, releases, rows)))
