"""The `explain` keys."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from fedsim.keys import AGREED, Decides, Only, check_keys, key
from fedsim.validation import AUTO, MOST_SAMPLES, MOST_SEEDS, PositiveInt, one_of

_METHODS = ("expected_gradients", "gradient", "kernel", "permutation")
_POOLED, _NOT_YET = "it needs the pooled rows", "only simulations have it"
_OF_TEST_ROWS = "under an ε sites always release the importances of their test rows"


@dataclass(frozen=True, kw_only=True)
class Explain:
    """Which SHAP explanations a run computes, for `Experiment(explain=...)`.

    A run explains the central and the federated model, and the federated model on each client. "auto" takes
    what suits the data set and the model. docs/explanations.md defines the comparisons.

    Parameters
    ----------
    method : {"expected_gradients", "gradient", "kernel", "permutation"}, default="expected_gradients"
        fedsim's estimator, or one of shap's explainers.
    samples : int, default="auto"
        Samples for each explained row.
    background : int, default="auto"
        Background rows, at most.
    rows : int or None, default="auto"
        Test rows explained in a fold, at most. None takes all.
    floors : bool, default="auto"
        Measure the distances between explanations that the estimator, the background and the seed cause by
        themselves, and train the controls that split a gap into its causes.
    seeds : int, default=3
        Trainings of each model and control in a fold, at least 2. A verdict needs 3.
    every : int or None, default=None
        Rounds between explanations. None explains the final model only.
    mend : bool, default=False
        Also explain with shared backgrounds, made from federated moments and k-means.
    private_importance : bool, default=False
        Release the global importance under privacy, paid for from ε. It needs privacy to be on.
    show_rows : bool, default="auto"
        Store the explained rows' values, and let the report show single rows. "auto" does not for your own
        data.

    Examples
    --------
    >>> import fedsim
    >>> experiment = fedsim.Experiment(explain=fedsim.Explain(rows=100, every=5, floors=False))
    >>> experiment.explain.method, experiment.explain.rows
    ('expected_gradients', 100)
    """

    method: str = key("expected_gradients", Decides.FEDERATED, AGREED, one_of(*_METHODS))
    samples: Annotated[int, Interval(ge=1, le=MOST_SAMPLES)] = key(AUTO, Decides.FEDERATED, AGREED)
    background: PositiveInt = key(AUTO, Decides.FEDERATED, AGREED)
    rows: PositiveInt | None = key(AUTO, Decides.FEDERATED, AGREED)
    floors: bool = key(AUTO, Decides.FEDERATED, Only(False, _POOLED))
    seeds: Annotated[int, Interval(ge=2, le=MOST_SEEDS)] = key(3, Decides.FEDERATED, Only(3, _POOLED))
    every: PositiveInt | None = key(None, Decides.FEDERATED, Only(None, _NOT_YET))
    mend: bool = key(False, Decides.FEDERATED, Only(False, "sites always share one background"))
    private_importance: bool = key(False, Decides.FEDERATED, Only(False, _OF_TEST_ROWS))
    show_rows: bool = key(AUTO, Decides.FEDERATED, Only(False, "no row leaves a site"))

    def __post_init__(self) -> None:
        check_keys(self, "explain.")
