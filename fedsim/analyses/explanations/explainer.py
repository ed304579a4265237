"""Explains chosen test rows of one fold, in stored jobs of a few seconds each, and keeps what is found."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedsim.clients.explanations import LocalShap, method_of
from fedsim.clients.protocol import Clients, answer
from fedsim.explain.attributions import Attributions, sample
from fedsim.explain.settings import Explain, built_in_method
from fedsim.runtime import progress, seeds
from fedsim.stats.agreement import row_measures, summarise
from fedsim.stats.comparisons import CENTRAL_POOLED, FEDERATED_POOLED
from fedsim.training.controls import shared_as
from fedsim.training.encode import Encodings
from fedsim.training.simulated import SimulatedClients
from fedsim.training.workspace import Workspace
from fedsim.types import CENTRAL, FEDERATED, TEST, ArrayDict, ModelId, Rows

POOLED = {CENTRAL: CENTRAL_POOLED, FEDERATED: FEDERATED_POOLED}
"""The scenario in which a model is explained against the pooled background."""
_FIELDS = ("values", "base_values", "outputs")
_FLOOR_ROWS = 400
_JOB_POINTS = {"table": 2**21, "array": 2**16, "image": 2**13}
_JOB_ROWS = {"gradient": 512, "kernel": 32, "permutation": 32}
_USER_JOB_ROWS = {"table": 512, "array": 16, "image": 16}
Pieces = list[tuple[np.ndarray, Attributions]]
"""Explanations of some rows, each beside those rows' places."""


@dataclass(frozen=True)
class FoldValues:
    """SHAP values by the user's columns, for the test rows at `places`. They are 0 where not `finite`."""

    places: np.ndarray
    values: np.ndarray
    base_values: np.ndarray
    outputs: np.ndarray
    finite: np.ndarray

    def at(self, places: np.ndarray) -> np.ndarray:
        """Return the values of the test rows at these places."""
        return self.values[np.searchsorted(self.places, places)]


class FoldExplainer:
    """Computes SHAP values for one fold's test rows, which it names by their places among those.

    Which rows are explained, and which form the pooled background, depends on the seed and the fold alone, so
    that runs can be compared row by row. Every job has estimator draws of its own: each distance then holds
    the estimator's noise twice, as `floor:estimator` does.
    """

    def __init__(
        self, encodings: Encodings, clients: Clients, workspace: Workspace, settings: Explain
    ) -> None:
        self.encodings, self.workspace, self.settings = encodings, workspace, settings
        self.federated = federated = encodings[FEDERATED]
        self.design, self.fold = federated.design, federated.fold
        self.dataset = dataset = self.design.dataset
        self.positions = self.fold.positions(TEST)
        self.ids, self.clients = dataset.ids[self.positions], self.fold.owners[self.positions]
        self.federation = clients
        self.explained = sample(len(self.ids), settings.rows, self.generator("explained rows"))
        self.background = sample(len(self.ids), settings.background, self.generator("background"))
        count = len(self.explained)
        # Floors explain their rows some 17 times. Where explaining is what a run's time goes on, a third of
        # the rows keeps that under twice the cost of the three scenarios.
        cheap = dataset.kind == "table" and settings.method in ("expected_gradients", "integrated_gradients")
        size = min(_FLOOR_ROWS, count if cheap else -(-count // 3))
        self.sampled = self.explained[sample(count, size, self.generator("floor rows"))]
        self._rows: dict[ModelId, Rows] = {}

    def generator(self, purpose: str, *keys: int) -> np.random.Generator:
        return seeds.generator(self.design.experiment.seed, purpose, self.fold.index, *keys)

    def key(self, label: str, timed_as: str = "explain") -> str:
        """Make a job's key. Its time is counted under `timed_as`."""
        return f"{timed_as}-fold{self.fold.index}-{label}"

    def test_rows(self, model: ModelId) -> Rows:
        """Give all the fold's test rows, as a model takes them."""
        if model not in self._rows:
            [self._rows[model]] = self.encodings[model].rows([self.positions])
        return self._rows[model]

    def pooled(
        self, label: str, model: ModelId, weights: ArrayDict, places: np.ndarray, timed_as: str = "explain"
    ) -> FoldValues:
        """Explain rows at the server, against the background drawn from the whole test fold."""
        owners = np.zeros(len(self.ids), np.int64)
        return self.by_owner(self.key(label, timed_as), model, weights, places, owners, [self.background])

    def by_owner(
        self,
        key: str,
        model: ModelId,
        weights: ArrayDict,
        places: np.ndarray,
        owners: np.ndarray,
        backgrounds: Sequence[np.ndarray],
    ) -> FoldValues:
        """Explain rows at the server, each against its owner's background."""

        def explain(part: np.ndarray, job: str) -> Pieces:
            rows, generator, settings = self.test_rows(model), self.generator(job), self.settings
            explainer = self.encodings[model].model.explainer(weights, method_of(settings), settings.samples)
            shares = {owner: part[owners[part] == owner] for owner in np.unique(owners[part])}
            return [
                (owned, explainer(rows[owned], rows.x[backgrounds[owner]], generator))
                for owner, owned in shares.items()
            ]

        return self._in_jobs(key, model, places, explain)

    def personal(
        self, label: str, weights: Sequence[ArrayDict], places: np.ndarray, timed_as: str = "explain"
    ) -> FoldValues:
        """Explain each client's own model, against the background that `local` gives it."""

        def explain(part: np.ndarray, job: str) -> Pieces:
            clients, encoded = self.federation, self.federated
            assert isinstance(clients, SimulatedClients)  # The personal weights never leave their clients.
            queries = [
                LocalShap(encoded.model, self.settings, personal, self.ids[part]) for personal in weights
            ]
            held = zip(queries, clients.local_data(queries[0], encoded), strict=True)
            return self._pieces([answer(query, local, clients.terms, 0, job) for query, local in held])

        return self._in_jobs(self.key(label, timed_as), FEDERATED, places, explain)

    def _pieces(self, replies: Sequence[ArrayDict]) -> Pieces:
        """Turn the clients' replies into explanations beside their rows' places."""
        return [
            (np.searchsorted(self.ids, reply["ids"]), Attributions(*(reply[name] for name in _FIELDS)))
            for reply in replies
            if len(reply["ids"])
        ]

    def local(
        self,
        label: str,
        weights: ArrayDict,
        places: np.ndarray,
        background: np.ndarray | None = None,
        timed_as: str = "explain",
    ) -> FoldValues:
        """Explain rows on the clients, against this `background` or else each client's own."""

        def explain(part: np.ndarray, job: str) -> Pieces:
            query = LocalShap(self.federated.model, self.settings, weights, self.ids[part], background)
            return self._pieces(self.federation.ask(query, self.federated, purpose=job))

        return self._in_jobs(self.key(label, timed_as), FEDERATED, places, explain)

    def _in_jobs(
        self, key: str, model: ModelId, places: np.ndarray, explain: Callable[[np.ndarray, str], Pieces]
    ) -> FoldValues:
        """Run `explain` on the rows in chunks, each a stored job, and join the results."""

        def compute(part: np.ndarray, job: str) -> ArrayDict:
            """Explain one chunk, and return its values in order and by the user's columns."""
            pieces = explain(part, job)
            order = np.argsort(np.concatenate([piece_places for piece_places, _ in pieces]))
            fields = (*_FIELDS, "finite")
            arrays = {
                name: np.concatenate([getattr(piece, name) for _, piece in pieces])[order] for name in fields
            }
            for name, filler in (("values", 0), ("base_values", np.nan), ("outputs", np.nan)):
                arrays[name][~arrays["finite"]] = filler
            arrays["values"] = self.encodings[model].encoder.to_columns(arrays["values"]).astype(np.float32)
            return arrays

        method, kind = built_in_method(self.settings), self.dataset.kind
        step = max(1, _JOB_POINTS[kind] // self.settings.samples)
        step = min(step, _JOB_ROWS.get(method, step)) if method else _USER_JOB_ROWS[kind]
        of_control = shared_as(model, self.design, self.workspace)
        of_central = self.workspace.central_id if method else ""  # That id knows no explainer's code.
        shared_by = {CENTRAL: of_central, FEDERATED: ""}.get(model, of_control)
        share = shared_by and hashlib.sha256(f"{shared_by} {self.settings}".encode()).hexdigest()[:16]
        parts = []
        with progress.bar(
            f"Explaining {key.split('-', 2)[2]} (fold {self.fold.index + 1})", len(places)
        ) as advance:
            for first in range(0, len(places), step):
                part, job = places[first : first + step], f"{key}-from{first}"
                parts.append(self.workspace.jobs.once(job, partial(compute, part, job), share))
                advance(len(part))
        return FoldValues(
            places, **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        )


Pair = tuple[np.ndarray, np.ndarray]


class GapAndFloor(NamedTuple):
    """A comparison and its floor: median distances by pair of seeds or by partition, and parts by feature."""

    distances: np.ndarray
    floors: np.ndarray
    parts: np.ndarray
    floor_parts: np.ndarray


def importance(values: np.ndarray) -> np.ndarray:
    """Compute each feature's mean |SHAP|."""
    return np.abs(values).mean(axis=0, dtype=np.float64)


class FoldExplanations:
    """One fold's explanations and tables, kept until the last fold is done.

    `positions` and `clients` are those of the explained rows. `by_seed` has the floors' explanations.
    """

    def __init__(self, explainer: FoldExplainer) -> None:
        self.index, self.features = explainer.fold.index, explainer.dataset.features
        self.positions = explainer.positions[explainer.explained]
        self.clients = explainer.clients[explainer.explained]
        self.test_rows = pd.DataFrame({"row_id": explainer.ids, "client": explainer.clients})
        self.floor_rows, self.background_rows = len(explainer.sampled), len(explainer.background)
        self.scenarios: dict[str, FoldValues] = {}
        self.by_seed: dict[ModelId, list[np.ndarray]] = {}
        self.gaps: dict[str, GapAndFloor] = {}
        self.tables: dict[str, list[pd.DataFrame]] = defaultdict(list)
        self.warnings: list[str] = []

    def add(self, file: str, rows: pd.DataFrame, **constants: object) -> None:
        """Add rows for a table, after the fold and other columns that are the same for all of them."""
        leading = pd.DataFrame({"fold": self.index, **constants}, index=rows.index)
        self.tables[file].append(pd.concat([leading, rows], axis="columns"))

    def add_importance(self, source: str, importances: np.ndarray, **more: float) -> None:
        """Add each feature's importance under one `source` to importance.csv."""
        rows = pd.DataFrame({"feature": self.features, "importance": importances, **more})
        self.add("importance.csv", rows, source=source)

    def add_agreement(self, comparison: str, places: np.ndarray, pairs: Sequence[Pair]) -> None:
        """Add how closely two explanations agree, row by row and in summary.

        `pairs` holds the two explanations of each replicate. Their summaries are averaged.
        """
        about = self.test_rows.iloc[places].reset_index(drop=True)
        measures = [row_measures(*pair) for pair in pairs]
        for replicate, by_row in enumerate(measures):
            rows = pd.concat([about, by_row], axis="columns")
            self.add("row_agreement.parquet", rows, comparison=comparison, replicate=replicate)
        by_metric = pd.concat(map(summarise, measures)).groupby("metric", sort=False, as_index=False)
        averaged = by_metric.agg({"mean": "mean", "median": "mean", "rows": "max"})
        self.add("agreement.csv", averaged, comparison=comparison)
