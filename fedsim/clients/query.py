"""Queries: all that a study can ask a client, beside the rounds of training.

A query's fields are the request. Its class says how a client answers, what the answer tells, and how often
a study may ask. A real site answers only the classes in `QUERIES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.data.dataset import Dataset
from fedsim.models.family import Family
from fedsim.privacy.plan import Over, SideBudget
from fedsim.settings.experiment import ResolvedExperiment
from fedsim.settings.families import family_class
from fedsim.store.records import storable
from fedsim.tasks.task import Task


@dataclass(frozen=True)
class Scope:
    """What a query's allowance and its words may depend on: the settings, the table's layout and the fold.

    The fold after the last is that of a fit to all rows.
    """

    experiment: ResolvedExperiment
    dataset: Dataset
    fold: int = 0

    @property
    def family(self) -> type[Family]:
        return family_class(self.experiment.model)

    @property
    def private(self) -> bool:
        """Whether the study follows a private protocol, with noise or at ε = inf."""
        return self.experiment.privacy.enabled

    @property
    def noised(self) -> bool:
        return self.experiment.privacy.noisy

    @property
    def prepares_privately(self) -> bool:
        """Whether the scaling comes from noised sums."""
        return self.private and self.experiment.privacy.preprocessing == "private"

    @property
    def on_all_rows(self) -> bool:
        return self.fold == self.experiment.folds


def has_final_fit(experiment: ResolvedExperiment, dataset: Dataset) -> bool:
    """Say whether a study trains a model on all rows. Under an ε that would spend the budget again."""
    after_folds = dataset.kind == "table" or family_class(experiment.model).has_coefficients
    return experiment.folds == 0 or (after_folds and experiment.rounds > 0 and not experiment.privacy.enabled)


def scopes_of(experiment: ResolvedExperiment, dataset: Dataset) -> list[Scope]:
    """List the scope of each fold in which a study asks its clients."""
    return [
        Scope(experiment, dataset, fold)
        for fold in range(experiment.folds + has_final_fit(experiment, dataset))
    ]


class Takes(Enum):
    """The form in which a query gets a client's rows."""

    TARGETS = auto()
    """Only the training rows' targets."""
    RAW = auto()
    """The training rows as they were read."""
    ENCODED = auto()
    """The training rows and the test rows, as model inputs."""
    MODEL = auto()
    """The training rows as model inputs, with the fold's untrained model and its encoder."""
    FEATURES = auto()
    """The training rows as the model's trainer takes them."""
    EXACT_INPUTS = auto()
    """The training rows as a GLM's inputs in full precision, with their groups as ids."""
    SITE = auto()
    """No rows: it gets a real site's own state."""

    @property
    def needs_encoding(self) -> bool:
        return self in (Takes.ENCODED, Takes.MODEL, Takes.FEATURES, Takes.EXACT_INPUTS)


class When(IntEnum):
    """The part of a study in which a query is asked. An owner reads of the queries in this order."""

    JOINING = auto()
    PREPARING = auto()
    TRAINING = auto()
    ANALYSING = auto()
    SCORING = auto()


class Query(ABC):
    """A request to one client, as a frozen dataclass.

    Under an ε a site answers only `public` ones, and sums.
    """

    name: ClassVar[str]
    takes: ClassVar[Takes] = Takes.RAW
    when: ClassVar[When] = When.PREPARING
    over: ClassVar[Over] = Over.TRAINING
    """The rows that it is over. It finds them in `LocalData.train`, whichever they are."""
    public: ClassVar[bool] = False
    """Whether, under an ε, its answer is the same for any table of one layout and size."""
    runs_model: ClassVar[bool] = False
    """Whether it runs a model or a user's code, which may draw from the global generators."""

    @abstractmethod
    def run(self, local: Any, draws: np.random.Generator, /) -> Any:
        """Answer from one client's `LocalData`."""

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        """Say how often a site answers it in one fold."""
        return 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        """Tell a site's owner what its answers hold. Empty if they hold nothing."""
        return ""


class Bounds(NamedTuple):
    """In L2 and in L1: on what one row adds to a sum, and on the change from replacing that row."""

    l2: float
    l1: float


class Released(NamedTuple):
    """A sum over all clients or one, and the SD of the noise in each of its numbers."""

    total: np.ndarray
    noise_sd: float


class SumQuery(Query):
    """A sum over a client's rows. Under an ε it leaves with noise, and its allowance is paid for."""

    budget_name: ClassVar[str] = ""
    """The name under which privacy.json lists its cost, if not its own."""
    shares: ClassVar[Mapping[str, float]] = {}
    """By mechanism, the ε that its releases would spend by themselves, as a share of the study's.

    Gaussian shares add up in squares. A sum that has none is for studies without privacy. The sums over test
    rows divide those rows' whole ε in the proportions of their shares.
    """
    training_share: ClassVar[float] = 0.0
    """For a sum that a model is trained by in place of rounds: its weight in the training's budget."""
    zeroed: ClassVar[Mapping[str, float]] = {}
    """By mechanism, what zeroing a row can change over what replacing it can. The default, 1, is safe."""
    by_client: ClassVar[bool] = False
    """Whether `Clients.each` may ask for it: a client's own sum leaves unmasked, with the whole noise."""
    of_sites: ClassVar[bool] = False
    """Whether its purpose is to tell of each site, so that masks without noise have nothing to hide in it."""

    @abstractmethod
    def run(self, local: LocalData, draws: np.random.Generator, /) -> np.ndarray:
        """Sum over the client's training rows."""

    def sensitivity(self) -> Bounds | None:
        """Bound one row's effect on this request's sum. None means that nothing does: an ε refuses it.

        It raises `BudgetSpent` for a request on which `run` could fail for some rows and not for others.
        """
        return None

    @classmethod
    def zeroed_in(cls, task: Task) -> Mapping[str, float]:
        """Give `zeroed` for a study of this task."""
        return cls.zeroed

    @classmethod
    def leaves_by_site(cls, scope: Scope) -> bool:
        """Say whether a real site gives its own sum. Where only masks protect a sum, they stay on."""
        only_masked = scope.experiment.privacy.trust == "secagg" and not scope.noised
        return cls.by_client and (cls.of_sites or not only_masked)

    @classmethod
    def budget_key(cls) -> str:
        """Return the name under which the privacy plan pays for this sum."""
        return cls.budget_name or cls.name


def rows_of(query: Query) -> Over:
    """Say which of a client's rows a query finds in `LocalData.train`."""
    return query.over


HISTOGRAM_ZEROED = {"gaussian": 0.5**0.5, "laplace": 0.5}
"""For counts and shares: zeroing a row takes from one bin, where replacing it also gives to another."""

Summing = Callable[[SumQuery], Released]
"""Asks all clients for a sum."""

QUERIES: dict[str, type[Query]] = {}
Listed = TypeVar("Listed", bound=type[Query])


def listed_query(query: Listed) -> Listed:
    """Add a query to the closed list of those that a site can answer, and that a budget can pay for."""
    QUERIES[query.name] = storable(query)
    return query


def allowance_of(query: type[Query], scope: Scope) -> int:
    """Say how often a query is answered in a fold. Without training or test rows, none asks about them."""
    for_training = query.when in (When.PREPARING, When.TRAINING) and query.takes != Takes.SITE
    of_test_rows = issubclass(query, SumQuery) and query.over == Over.TEST
    if (for_training and not scope.experiment.rounds) or (of_test_rows and scope.on_all_rows):
        return 0
    return query.allowance(scope)


def allowed_queries(scopes: Iterable[Scope]) -> list[tuple[type[Query], Scope]]:
    """List the queries that any of these scopes allows, in a study's order, each with the first that does."""
    allowed: dict[type[Query], Scope] = {}
    for scope in scopes:
        for query in QUERIES.values():
            if allowance_of(query, scope):
                allowed.setdefault(query, scope)
    return sorted(allowed.items(), key=lambda pair: pair[0].when)


def side_budgets(scope: Scope) -> dict[str, SideBudget]:
    """Find the noised sums that a private study makes in a fold beside training, by their budget key."""
    mechanism, budgets = scope.experiment.privacy.mechanism, dict[str, SideBudget]()
    for query, _ in allowed_queries([scope] if scope.private else []):
        if issubclass(query, SumQuery) and query.shares:
            key, count = query.budget_key(), query.allowance(scope)
            if key in budgets:
                if budgets[key].over != query.over:  # One of the two parts would not be charged.
                    raise TypeError(f"The sums that share the budget '{key}' must be over the same rows.")
                count += budgets[key].count
            share, zeroed = query.shares[mechanism], query.zeroed_in(scope.dataset.task).get(mechanism, 1.0)
            budgets[key] = SideBudget(count, share, zeroed, query.disclosure(scope), query.over)
    return budgets


def training_budgets(scope: Scope) -> dict[str, SideBudget]:
    """Find the noised sums that train a private model in place of rounds. Their shares add up to 1."""
    allowed = (query for query, _ in allowed_queries([scope] if scope.private else []))
    queries = [query for query in allowed if issubclass(query, SumQuery) and query.training_share]
    whole = sum(query.training_share for query in queries)
    return {
        query.budget_key(): SideBudget(
            query.allowance(scope),
            query.training_share / whole,
            query.zeroed["gaussian"],
            query.disclosure(scope),
        )
        for query in queries
    }
