"""The task: all that depends on what kind of thing is predicted.

What a model family needs to know:

| `task.name`    | `Rows.y`                  | `task.outputs[0]` outputs        | fitted on training rows |
|----------------|---------------------------|----------------------------------|-------------------------|
| classification | class numbers             | logits; one for two classes      |                         |
| regression     | float64, in its own units | one: (y - centre) / scale        | `centre`, `scale`       |
| survival       | (rows, 2): time, event    | log hazards, by cause, interval  | `edges`, `baseline`     |

- Take the task from `ModelSpec.task` or `EncodedFold.task`. That one is fitted, under privacy from noised
  sums, and differs between a fold's models. `Dataset.task` is as it was read, and has no loss.
- Targets stay raw. The task's losses and derivatives take them so, and scale or cut them into intervals.
- Regression: an effect on the output, times `scale`, is in the target's units.
- Survival (`isinstance(task, Survival)`) has proportional hazards: for each of its `causes`, make the outputs
  one shared score plus an intercept for each interval, which may start at `baseline`. The score's derivatives
  are the sums of those of the intervals. Or give each cause's score alone: the task then adds `baseline`.
  `person_periods` gives the exposures and events of the equivalent Poisson regression.
- An explainer's values are those of `explained(outputs)`, a linear map: the prediction in the target's units,
  or the shared score. Add `explained_offset` to its base values and outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Outputs = TypeVar("Outputs", np.ndarray, "Tensor")


@dataclass(frozen=True)
class TargetColumn:
    """The column to predict, by its distinct values: row i holds value `codes[i]`.

    Each value has a name, a number (NaN for a word) and an answer (1 for yes, 0 for no, else NaN).
    `positive` marks those that `dataset.positive` names, and `declared` a column in `dataset.categories`.
    """

    name: str
    codes: np.ndarray
    names: tuple[str, ...]
    numbers: np.ndarray
    answers: np.ndarray
    positive: np.ndarray | None
    declared: bool


class Task(Protocol):
    """What is predicted: its loss, its predictions, its scores, and the output that is explained.

    `targets` are as the task read them, an entry a row. `outputs` are a model's, (rows, outputs).
    """

    @property
    def name(self) -> str:
        """Its value of `dataset.task`."""

    @property
    def outputs(self) -> tuple[int, ...]:
        """How many outputs a model may have. The first is the usual number."""

    @property
    def stopping_metrics(self) -> tuple[str, ...]:
        """What early stopping goes by. Each later one breaks ties."""

    @property
    def description(self) -> str:
        """How the target was read, for the user."""

    @property
    def model_arguments(self) -> Mapping[str, int]:
        """What a model's factory may ask for, by name."""

    def judged_by(self, metric: str, threshold: float, weighted: bool) -> "Task":
        """Apply a study's `metric`, `threshold` and `balance_classes`, and refuse those that do not fit."""

    def to_json(self) -> dict[str, Any]:
        """Its entries in summary.json, from which `registry.stored_task` makes it again."""

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's stratum, numbered from 0. Folds balance these, and partitioners see them as labels."""

    def made_up_targets(self, count: int) -> np.ndarray:
        """Make targets for synthetic rows.

        At outputs of zero, a higher last output must raise the first row's loss.
        """

    def balanced_weights(self, targets: np.ndarray) -> np.ndarray | None:
        """The class weights of `balance_classes`, fitted on these rows."""

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Each example's loss, for autograd. It must not depend on any other example."""

    def losses_and_gradients(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each example's loss and its gradient at the outputs, for a backward pass without autograd."""

    def gradients_and_curvatures(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The loss's first and diagonal second derivatives at the outputs, each (rows, outputs)."""

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """Turn raw outputs into what `Run.predict` gives. Unusable ones become a neutral guess."""

    def usable(self, outputs: np.ndarray) -> bool:
        """Whether the outputs of all rows are finite."""

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """The scores that are cheap enough for every round. They include the `stopping_metrics`."""

    def final_scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Compute all the scores that scores.csv stores."""

    def log_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """How well each row is fitted, which a membership attack goes by."""

    def target_columns(self, targets: np.ndarray) -> dict[str, Any]:
        """The targets, as columns of a stored table."""

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        """The predictions, as columns of predictions.parquet."""

    def explained(self, outputs: Outputs) -> Outputs:
        """What SHAP values explain: a linear map of the outputs, so that two models are compared alike."""

    def explained_offset(self, outputs: int) -> float:
        """The constant that `explained` leaves out, for a model with so many outputs."""

    def explained_index(self, targets: np.ndarray) -> np.ndarray:
        """Which column of `explained` each row is explained on."""

    def explained_columns(self, targets: np.ndarray) -> dict[str, Any]:
        """What each row is explained on, as columns of shap.parquet."""

    def explained_words(self) -> dict[str, str]:
        """The `unit` of the SHAP values, and the `output_rule` that says what they explain."""
