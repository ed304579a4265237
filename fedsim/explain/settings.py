"""The `explain` keys."""

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from fedsim.errors import SettingsError, suggestion
from fedsim.keys import AGREED, NOT_YET, Agreed, Decides, Only, check_keys, key
from fedsim.validation import AUTO, MOST_SAMPLES, MOST_SEEDS, PositiveInt

SHAP_METHODS = ("expected_gradients", "gradient", "kernel", "permutation")
METHODS = (*SHAP_METHODS, "integrated_gradients")
_SHAP_AT_SITES = Agreed(SHAP_METHODS, "sites run only their installed SHAP estimators")
_POOLED = "it needs the pooled rows"
_OF_TEST_ROWS = "under an ε sites always release the importances of their test rows"


def _method(key: str, value: Any) -> Any:
    """Check a built-in method's name. A user's explainer is checked when a run starts, which imports it."""
    is_plugin = hasattr(value, "checked_arguments")  # Its class lies in a layer above.
    if is_plugin and value.target in METHODS:
        if value.arguments:
            raise SettingsError(f"{key}={value.target} takes no arguments. Its keys are those of explain.")
        return value.target
    if value in METHODS or is_plugin or callable(value) or (isinstance(value, str) and "." in value):
        return value
    raise SettingsError(
        f"{key} cannot be {value!r}. {suggestion(str(value), METHODS)} Name your own as module.function."
    )


@dataclass(frozen=True, kw_only=True)
class Explain:
    """Which explanations a run computes, for `Experiment(explain=...)`.

    A run explains the central and the federated model, and the federated model on each client. "auto" takes
    what suits the data set and the model. docs/explanations.md defines the comparisons.

    Parameters
    ----------
    method : str, callable or Plugin, default="expected_gradients"
        fedsim's SHAP estimator; shap's "gradient", "kernel" or "permutation"; "integrated_gradients"; or your
        own `(model, rows, background, target, generator)`, which returns values of the rows' shape.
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
    faithfulness : bool, default="auto"
        Test the explanations by deletion and insertion, and against a model with random weights. "auto" does
        where `floors` is on.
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

    method: Any = key("expected_gradients", Decides.FEDERATED, _SHAP_AT_SITES, _method)
    samples: Annotated[int, Interval(ge=1, le=MOST_SAMPLES)] = key(AUTO, Decides.FEDERATED, AGREED)
    background: PositiveInt = key(AUTO, Decides.FEDERATED, AGREED)
    rows: PositiveInt | None = key(AUTO, Decides.FEDERATED, AGREED)
    floors: bool = key(AUTO, Decides.FEDERATED, Only(False, _POOLED))
    seeds: Annotated[int, Interval(ge=2, le=MOST_SEEDS)] = key(3, Decides.FEDERATED, Only(3, _POOLED))
    faithfulness: bool = key(AUTO, Decides.FEDERATED, Only(False, NOT_YET))
    every: PositiveInt | None = key(None, Decides.FEDERATED, Only(None, NOT_YET))
    mend: bool = key(False, Decides.FEDERATED, Only(False, "sites always share one background"))
    private_importance: bool = key(False, Decides.FEDERATED, Only(False, _OF_TEST_ROWS))
    show_rows: bool = key(AUTO, Decides.FEDERATED, Only(False, "no row leaves a site"))

    def __post_init__(self) -> None:
        check_keys(self, "explain.")


def built_in_method(settings: Explain) -> str:
    """Name the built-in method; empty for an explainer of the user's."""
    return str(settings.method) if settings.method in METHODS else ""
