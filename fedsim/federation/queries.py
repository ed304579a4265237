"""Every query that a client answers beside training. Only a `NoisedSum` is covered by ε."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedsim.data.client_data import BoundedSum, ClientData, Question
from fedsim.errors import SettingsError
from fedsim.explain.attributions import sample
from fedsim.explain.backgrounds import SHARED
from fedsim.explain.private_importance import L1_BOUND, L2_BOUND, importance_shares
from fedsim.explain.settings import Explain
from fedsim.models.family import Model
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.steps import SideRelease
from fedsim.settings.protocols import Hook
from fedsim.types import ArrayDict, ClientRows, Request

_IMPORTANCE_SAMPLES = 16


@dataclass(frozen=True)
class LocalShap:
    """Explains those of the client's test rows that the request's `ids` name.

    The background is the request's `background` if it has one. Otherwise the client draws it from its own
    test rows, the same in every round, so that drift shows the model alone.
    """

    model: Model
    settings: Explain

    def __call__(self, data: ClientData, question: Question, draws: np.random.Generator) -> ArrayDict:
        asked, rows, settings = question.request.arrays, data.test, self.settings
        wanted = rows[np.isin(rows.ids, asked["ids"])]
        if not len(wanted):
            return {"ids": wanted.ids}
        background = asked.get("background")
        if background is None:
            background = rows.x[sample(len(rows), settings.background, data.draws("local background"))]
        explain = self.model.explainer(question.weights, settings.method, settings.samples)
        return {"ids": wanted.ids, **vars(explain(wanted, background, draws))}


def background_summary(data: ClientData, question: Question, draws: np.random.Generator) -> ArrayDict:
    """The summary of the client's test rows for the shared background that the query is named after."""
    return SHARED[question.query].summarise(data.test, draws)


@dataclass(frozen=True)
class ImportanceShares:
    """The bounded sum behind private importance, over `share` of the training rows."""

    model: Model
    to_columns: Callable[[np.ndarray], np.ndarray]
    share: float

    def total(self, data: ClientData, question: Question) -> np.ndarray:
        explainer = self.model.explainer(question.weights, "expected_gradients", _IMPORTANCE_SAMPLES)
        draws = data.draws("private importance")
        return importance_shares(explainer, data.train, self.share, self.to_columns, draws)

    def bounds(self, request: Request) -> tuple[float, float]:
        return L2_BOUND, L1_BOUND


@dataclass(frozen=True)
class GroupSizes:
    """The bounded sum behind the cap on a group's rows: each group adds 1 to the bin of its size."""

    def total(self, data: ClientData, question: Question) -> np.ndarray:
        assert data.records is not None
        return data.records.histogram()

    def bounds(self, request: Request) -> tuple[float, float]:
        return math.sqrt(2), 2.0


@dataclass(frozen=True)
class NoisedSum:
    """A bounded sum, after the client's step of the plan's release of this `kind`."""

    summed: BoundedSum
    kind: str
    plan: PrivacyPlan
    mean_rows: float

    def release(self, request: Request) -> SideRelease:
        return self.plan.side_release(self.kind, *self.summed.bounds(request), self.mean_rows)

    def __call__(self, data: ClientData, question: Question, draws: np.random.Generator) -> ArrayDict:
        release = self.release(question.request)
        rows, _ = data.bounded_rows(question.purpose, question.request.round)
        total = self.summed.total(replace(data, train=rows), question)
        return release.at_client(total, data.size, draws)


@dataclass(frozen=True)
class UserHook:
    """Runs a hook of the user's on copies and read-only views: watching must change no weight."""

    hook: Hook
    model: Model

    def __call__(self, data: ClientData, question: Question, draws: np.random.Generator) -> ArrayDict:
        rows = ClientRows(data.client, data.train[:], data.test[:])
        for part in (rows.train, rows.test):
            for array in (part.x, part.y, part.ids):
                array.flags.writeable = False
        result: object = self.hook(self.model.restored(question.weights), rows, question.request, draws)
        if result is None:
            return {}
        if isinstance(result, Mapping):
            arrays = {str(name): np.asarray(value) for name, value in result.items()}
            if all(array.dtype.kind in "biuf" for array in arrays.values()):
                return arrays
        raise SettingsError(
            f"The hook {question.query} must return a dict of numbers or numeric arrays, not {result!r:.80}."
        )
