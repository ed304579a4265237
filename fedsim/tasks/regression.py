"""Predicting a number. Targets are float64 in their own units, and the one output is standardised."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedsim.stats.resampling import Predictions
from fedsim.tasks.metrics import RMSE, score_rows, stopping_metrics
from fedsim.tasks.task import Outputs

if TYPE_CHECKING:
    from torch import Tensor


def quartiles(values: np.ndarray) -> np.ndarray:
    """Each value's quartile, from 0 to 3. Equal values stay together."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(4 * (counts.cumsum() - counts / 2) / len(values)).astype(np.int64)[place]


@dataclass(frozen=True)
class Regression:
    """The task of predicting a number.

    The prediction is `centre + scale * output`, and the loss half the squared error of the output.

    `bounds` are the target's public ones. `scale` is None until the task is fitted.
    """

    target: str
    bounds: tuple[float, float] | None = None
    centre: float = 0.0
    scale: float | None = None
    stopping_metrics: tuple[str, ...] = (RMSE.name,)

    name: ClassVar[str] = "regression"
    outputs: ClassVar[tuple[int, ...]] = (1,)
    description: ClassVar[str] = "a number (regression)"
    model_arguments: ClassVar[Mapping[str, int]] = {"n_outputs": 1}

    @property
    def _scale(self) -> float:
        assert self.scale, "Take the fitted task, from the ModelSpec or the EncodedFold."
        return self.scale

    def judged_by(self, metric: str, threshold: float, weighted: bool) -> "Regression":
        return replace(
            self, stopping_metrics=stopping_metrics(self.name, metric, threshold, weighted, "rmse")
        )

    def to_json(self) -> dict[str, Any]:
        fitted = {"centre": self.centre, "scale": self.scale} if self.scale else {}
        return {"task": self.name, "classes": (), "target": self.target, "bounds": self.bounds, **fitted}

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return np.unique(quartiles(targets), return_inverse=True)[1]

    def made_up_targets(self, count: int) -> np.ndarray:
        return self.centre + self._scale * np.resize([-1, 1, -0.3, 0.3], count)

    def balanced_weights(self, targets: np.ndarray) -> None:
        return None

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs.reshape(len(targets)) - ((targets - self.centre) / self._scale).to(outputs)) ** 2 / 2

    def losses_and_gradients(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = outputs - ((targets - self.centre) / self._scale).astype(outputs.dtype)[:, None]
        return errors[:, 0] ** 2 / 2, errors

    def gradients_and_curvatures(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self.losses_and_gradients(outputs, targets)[1], np.ones_like(outputs)

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        return self.centre + self._scale * np.where(np.isfinite(outputs), outputs, 0)[:, 0].astype(np.float64)

    def usable(self, outputs: np.ndarray) -> bool:
        return bool(np.isfinite(outputs).all())

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        scores = self.final_scores(outputs, targets)
        return {**scores, "loss": (scores[RMSE.name] / self._scale) ** 2 / 2}

    def final_scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return score_rows(Predictions(np.arange(len(targets)), targets, self.predict(outputs)))

    def log_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -(((self.predict(outputs) - targets) / self._scale) ** 2) / 2

    def target_columns(self, targets: np.ndarray) -> dict[str, Any]:
        return {"label": targets}

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"prediction": self.predict(outputs)}

    def explained(self, outputs: Outputs) -> Outputs:
        return outputs * self._scale

    def explained_offset(self, outputs: int) -> float:
        return self.centre

    def explained_index(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64)

    def explained_columns(self, targets: np.ndarray) -> dict[str, Any]:
        return {"explained_class": self.explained_index(targets)}

    def explained_words(self) -> dict[str, str]:
        rule = f"Every row is explained on the predicted '{self.target}', in that column's own units."
        return {"unit": f"units of {self.target}", "output_rule": rule}
