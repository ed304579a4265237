"""The sums over test rows that a study with noise asks for. They share those rows' own ε."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from fedsim.analyses.scores.private.tallies import Tally, ValueTally
from fedsim.clients.local_data import LocalData
from fedsim.clients.private_glm import require_own_weights
from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds, Scope, SumQuery, Takes, When, listed_query
from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.explain.private_importance import IMPORTANCE_SAMPLES, L1_BOUND, L2_BOUND, importance_shares
from fedsim.models.glm.model import GlmModel
from fedsim.privacy.plan import Over
from fedsim.privacy.steps import BudgetSpent
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows

LOCATING_HISTOGRAMS = 2


def scores_privately(scope: Scope) -> bool:
    """Whether the fold's test rows are scored within ε: those of a user's table, with noise for each record.

    A whole client lies in both parts of a fold, so its test rows have no ε of their own.
    """
    by_record = scope.noised and scope.experiment.privacy.unit == "record"
    return by_record and scope.dataset.name == "table" and not scope.on_all_rows


@dataclass(frozen=True)
class _TestSum(SumQuery):
    """A sum over the test rows, of what the fold's model makes of each at these `weights`."""

    weights: ArrayDict

    takes, when, over, runs_model = Takes.MODEL, When.SCORING, Over.TEST, True

    def _try_weights(self, local: LocalData) -> None:
        """Run the model on blank rows, so that weights which fit only some number of rows fail for all."""
        assert local.model and local.task
        if isinstance(local.model, GlmModel):
            require_own_weights(local.model, self.weights)
        for rows in (2, 3):
            blank = np.zeros((rows, *local.train.x.shape[1:]), local.train.x.dtype)
            with np.errstate(all="ignore"):
                outputs = local.model.outputs(self.weights, blank)
            is_real = outputs.dtype.kind == "f"  # Cutting off a complex number does not bound it.
            if not is_real or outputs.shape not in [(rows, count) for count in local.task.outputs]:
                raise BudgetSpent("the weights are not those of this study's model")


@dataclass(frozen=True)
class _Tallied(_TestSum):
    tally: Tally

    def _outputs(self, local: LocalData) -> np.ndarray:
        assert local.model and local.task
        if not self.tally.fits(local.task):
            raise BudgetSpent("the sums are not those of this study's task")
        self._try_weights(local)
        with np.errstate(all="ignore"):
            return local.model.outputs(self.weights, local.train.x)


@listed_query
@dataclass(frozen=True)
class PredictionCounts(_Tallied):
    """Count the predictions in each bin, to learn where the bins of the scores belong."""

    name = "predictions"
    shares: ClassVar = {"gaussian": 0.25, "laplace": 0.12}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.task
        return np.bincount(self.tally.binned(local.task, self._outputs(local))[0], minlength=self.tally.bins)

    def sensitivity(self) -> Bounds:
        self.tally.require_valid()
        return Bounds(math.sqrt(2), 2.0)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return LOCATING_HISTOGRAMS if scores_privately(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "two histograms of the test rows' predictions"


@dataclass(frozen=True)
class ScoreSums(_Tallied):
    """The tally's sums."""

    @classmethod
    def zeroed_in(cls, task: Task) -> Mapping[str, float]:
        return (ValueTally if task.name == "regression" else Tally).zeroed

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.task
        return self.tally.sums(local.task, self._outputs(local), local.train.y)

    def sensitivity(self) -> Bounds:
        self.tally.require_valid()
        return self.tally.bounds()


@listed_query
@dataclass(frozen=True)
class SiteScoreSums(ScoreSums):
    """Each client's own sums, with the whole noise."""

    name, by_client = "site scores", True
    shares: ClassVar = {"gaussian": 1.0, "laplace": 1.0}

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if scores_privately(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for each site's scores, its test rows' outcomes by bins of prediction"


@listed_query
@dataclass(frozen=True)
class JointScoreSums(ScoreSums):
    """All clients' sums as one, where its noise can be added once."""

    name = "joint scores"
    shares: ClassVar = {"gaussian": 1.2, "laplace": 1.2}

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        experiment = scope.experiment
        shares_noise = experiment.privacy.trust != "local" and experiment.split != "site"
        return 1 if scores_privately(scope) and shares_noise else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for the overall scores, all sites' outcomes by bins of prediction"


@listed_query
@dataclass(frozen=True)
class SubgroupScoreSums(_Tallied):
    """The tally's sums for each subgroup of one `column`, (subgroups, cells)."""

    column: str

    name = "subgroup scores"
    shares: ClassVar = {"gaussian": 0.8, "laplace": 0.8}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.task
        outputs, subgroups = self._outputs(local), local.subgroups[self.column].loc[local.train.ids].cat
        in_each = subgroups.codes.to_numpy() == np.arange(len(subgroups.categories))[:, None]
        return np.array([self.tally.sums(local.task, outputs[rows], local.train.y[rows]) for rows in in_each])

    def sensitivity(self) -> Bounds:
        """A row that moves to another subgroup takes its whole norm from one, and gives it to the other."""
        self.tally.require_valid()
        (l2, l1), zeroed = self.tally.bounds(), self.tally.zeroed
        return Bounds(math.sqrt(2) * zeroed["gaussian"] * l2, 2 * zeroed["laplace"] * l1)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return len(scope.dataset.subgroups) if scores_privately(scope) else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for the subgroups' scores, their outcomes by bins of prediction"


@listed_query
@dataclass(frozen=True)
class ImportanceSums(_TestSum):
    """Sum each test row's |SHAP| values, scaled to add up to 1."""

    name = "test importance"
    shares: ClassVar = {"gaussian": 0.35, "laplace": 0.2}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.model and local.encoder and local.task
        self._try_weights(local)
        explainer = local.model.explainer(self.weights, "expected_gradients", IMPORTANCE_SAMPLES)
        # A blank row gives the sum its shape, and fails where any row would, if the site has none too.
        blank = Rows(
            np.zeros((1, *local.train.x.shape[1:]), np.float32), local.task.made_up_targets(1), np.zeros(1)
        )
        centre = local.encoder.noised_means if isinstance(local.encoder, GlmEncoder) else 0.0
        shares = partial(
            importance_shares,
            explainer,
            share=1.0,
            to_columns=local.encoder.to_columns,
            generator=draws,
            centre=centre,
        )
        nothing = 0 * shares(blank)
        return shares(local.train) if len(local.train) else nothing

    def sensitivity(self) -> Bounds:
        return Bounds(L2_BOUND, L1_BOUND)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        """A frozen model gets none: only training finds the centre that its rows would be set against."""
        return 1 if scores_privately(scope) and scope.experiment.explain and scope.experiment.rounds else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for the importances, each column's summed share of a test row's SHAP values"
