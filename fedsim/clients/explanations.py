"""The queries behind a simulation's explanations and hooks. They hold a model, so no real site takes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds, Query, Scope, SumQuery, Takes, When, listed_query
from fedsim.errors import SettingsError
from fedsim.explain.attributions import UserMethod, sample
from fedsim.explain.backgrounds import SHARED
from fedsim.explain.private_importance import IMPORTANCE_SAMPLES, L1_BOUND, L2_BOUND, importance_shares
from fedsim.explain.settings import Explain, built_in_method
from fedsim.models.family import Model
from fedsim.settings.parts import callable_part
from fedsim.settings.plugins import Plugin
from fedsim.settings.protocols import Hook
from fedsim.types import ArrayDict, ClientRows, Request

EXPLAINER_INTERFACE = "(model, rows, background, target, generator)"


def method_of(settings: Explain) -> str | UserMethod:
    """Name the built-in method, or build the user's explainer."""
    return built_in_method(settings) or callable_part(
        Plugin.of(settings.method), "explainer", EXPLAINER_INTERFACE
    )


@dataclass(frozen=True)
class LocalShap(Query):
    """Explain those of the client's test rows that have one of the `ids`.

    Without a `background` the client draws one from its own test rows, the same in every round, so that drift
    shows the model alone.
    """

    model: Model
    settings: Explain
    weights: ArrayDict
    ids: np.ndarray
    background: np.ndarray | None = None

    name, takes, runs_model = "shap", Takes.ENCODED, True

    def run(self, local: LocalData, draws: np.random.Generator) -> ArrayDict:
        rows, settings, background = local.test, self.settings, self.background
        wanted = rows[np.isin(rows.ids, self.ids)]
        if not len(wanted):
            return {"ids": wanted.ids}
        if background is None:
            background = rows.x[sample(len(rows), settings.background, local.draws("local background"))]
        explain = self.model.explainer(self.weights, method_of(settings), settings.samples)
        return {"ids": wanted.ids, **vars(explain(wanted, background, draws))}


@dataclass(frozen=True)
class BackgroundSummary(Query):
    """Summarise the client's test rows for one `kind` of shared background."""

    kind: str

    name, takes, runs_model = "background", Takes.ENCODED, True

    def run(self, local: LocalData, draws: np.random.Generator) -> ArrayDict:
        return SHARED[self.kind].summarise(local.test, draws)


@listed_query
@dataclass(frozen=True)
class ImportanceShares(SumQuery):
    """Sum each row's |SHAP| values, scaled to add up to 1, over a `share` of the training rows."""

    model: Model
    weights: ArrayDict
    to_columns: Callable[[np.ndarray], np.ndarray]
    share: float

    name, takes, when, runs_model = "importance", Takes.ENCODED, When.ANALYSING, True
    shares: ClassVar = {"gaussian": 0.3, "laplace": 0.1}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        explainer = self.model.explainer(self.weights, "expected_gradients", IMPORTANCE_SAMPLES)
        return importance_shares(explainer, local.train, self.share, self.to_columns, draws)

    def sensitivity(self) -> Bounds:
        return Bounds(L2_BOUND, L1_BOUND)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        explain = scope.experiment.explain
        return 1 if explain and explain.private_importance else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "the sum behind the global importance of each feature"


@dataclass(frozen=True)
class UserHook(Query):
    """Run a hook of the user's on copies and read-only views: watching must change no weight."""

    label: str
    hook: Hook
    model: Model
    weights: ArrayDict
    request: Request

    name, takes, runs_model = "hook", Takes.ENCODED, True

    def run(self, local: LocalData, draws: np.random.Generator) -> ArrayDict:
        rows = ClientRows(local.client, local.train[:], local.test[:])
        for part in (rows.train, rows.test):
            for array in (part.x, part.y, part.ids):
                array.flags.writeable = False
        weights = {name: array.copy() for name, array in self.weights.items()}
        result: object = self.hook(self.model.restored(weights), rows, self.request, draws)
        if result is None:
            return {}
        if isinstance(result, Mapping):
            arrays = {str(name): np.array(value) for name, value in result.items()}
            if all(array.dtype.kind in "biuf" for array in arrays.values()):
                return arrays
        raise SettingsError(
            f"The hook {self.label} must return a dict of numbers or numeric arrays, not {result!r:.80}."
        )
