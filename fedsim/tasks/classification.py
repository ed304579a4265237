"""Predicting one of two or more classes. Targets are class numbers, and outputs are logits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedsim.errors import DataError, SettingsError
from fedsim.stats.resampling import THRESHOLD
from fedsim.tasks import cross_entropy
from fedsim.tasks.metrics import METRICS, refuse_other_task, score
from fedsim.tasks.task import Outputs, TargetColumn
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from torch import Tensor

MOST_CLASSES = 100
_MAX_GRADES = 20


@dataclass(frozen=True)
class Classification:
    """The task of predicting a class.

    Of two classes the second is the positive one, and a single logit is its log-odds.
    """

    classes: tuple[str, ...]
    stopping_metrics: tuple[str, ...] = ("f1_macro", "loss")
    threshold: float = THRESHOLD

    name: ClassVar[str] = "classification"

    @property
    def _binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def outputs(self) -> tuple[int, ...]:
        return (1, 2) if self._binary else (len(self.classes),)

    @property
    def description(self) -> str:
        positive = f". Positive: {self.classes[1]} (dataset.positive)" if self._binary else ""
        return f"{len(self.classes)} classes: {'; '.join(self.classes[:10])}{positive}"

    @property
    def model_arguments(self) -> Mapping[str, int]:
        return {"n_classes": len(self.classes), "n_outputs": self.outputs[0]}

    def judged_by(self, metric: str, threshold: float, weighted: bool) -> "Classification":
        refuse_other_task(metric, self.name)
        needs_two_classes = (
            f"is for two classes, and this target has {len(self.classes)}. Make two with dataset.positive"
        )
        if not self._binary and threshold != THRESHOLD:
            raise SettingsError(f"threshold {needs_two_classes}, or leave threshold out.")
        if is_auto(metric):
            # The loss rewards discrimination and calibration both; but class weights give up the second.
            metric = "f1_macro" if not self._binary else "auroc" if weighted else "loss"
        elif not self._binary and METRICS[metric].two_classes:
            raise SettingsError(f"metric={metric} {needs_two_classes}, or choose accuracy, f1_macro or loss.")
        return replace(self, stopping_metrics=tuple(dict.fromkeys([metric, "loss"])), threshold=threshold)

    def to_json(self) -> dict[str, Any]:
        return {"classes": self.classes}

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def made_up_targets(self, count: int) -> np.ndarray:
        return np.arange(count) % len(self.classes)

    def balanced_weights(self, targets: np.ndarray) -> np.ndarray:
        """Give class weights under which each class that is present has the same total.

        For two classes they are [1, negatives / positives].
        """
        counts = np.bincount(targets, minlength=len(self.classes))
        present = counts > 0
        weights = np.ones(len(self.classes), np.float32)
        if present.sum() > 1:
            total = counts[0] if self._binary else len(targets) / present.sum()
            weights[present] = total / counts[present]
        return weights

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return cross_entropy.of_tensors(outputs, targets)

    def losses_and_gradients(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return cross_entropy.of_arrays(outputs, targets)

    def gradients_and_curvatures(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        probabilities = np.exp(cross_entropy.log_softmax(outputs))[:, -outputs.shape[1] :]
        return cross_entropy.of_arrays(outputs, targets)[1], probabilities * (1 - probabilities)

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(_log_probabilities(outputs)[0])

    def usable(self, outputs: np.ndarray) -> bool:
        return bool(_log_probabilities(outputs)[1].all())

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        names = dict.fromkeys(("accuracy", "f1_macro", "loss", *self.stopping_metrics))
        return score(targets, _log_probabilities(outputs)[0], list(names), self.threshold)

    def final_scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return score(targets, _log_probabilities(outputs)[0], threshold=self.threshold)

    def log_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return _log_probabilities(outputs)[0][np.arange(len(targets)), targets]

    def target_columns(self, targets: np.ndarray) -> dict[str, Any]:
        return {"label": targets}

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"probabilities": list(self.predict(outputs))}

    def explained(self, outputs: Outputs) -> Outputs:
        """Centre the logits: a softmax ignores a term common to all, and so no training pins it down.

        One logit stays as it is, two become their difference, and each of more loses the mean of all.
        """
        if outputs.ndim < 2 or outputs.shape[1] == 1:
            return outputs
        if outputs.shape[1] == 2:
            return outputs[:, 1:] - outputs[:, :1]
        return outputs - outputs.mean(1)[:, None]

    def explained_offset(self, outputs: int) -> float:
        return 0.0

    def explained_index(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64) if self._binary else targets.astype(np.int64)

    def explained_columns(self, targets: np.ndarray) -> dict[str, Any]:
        """Name the class explained: the positive one of two, or else each row's true class."""
        return {"explained_class": np.ones_like(targets) if self._binary else targets}

    def explained_words(self) -> dict[str, str]:
        if self._binary:
            negative, positive = self.classes
            rule = f"Every row is explained on the log-odds of '{positive}' against '{negative}'."
            return {"unit": "log-odds", "output_rule": rule}
        rule = "Every row is explained on the logit of its true class, less the mean logit of all classes."
        return {"unit": "centred logit", "output_rule": rule}


def _log_probabilities(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give log-probabilities (rows, classes), and which rows were finite. The others become even guesses."""
    with np.errstate(all="ignore"):
        logs = cross_entropy.log_softmax(logits.astype(np.float32))
    finite = np.isfinite(logs).all(axis=1)
    logs[~finite] = -np.log(logs.shape[1])
    return logs, finite


def read_classes(column: TargetColumn) -> tuple[Classification, np.ndarray]:
    """Read a target column as classes. Return the task, and each row's label."""
    name, names, is_positive = column.name, np.array(column.names, object), column.positive
    if len(names) < 2:
        raise DataError(
            f"The target '{name}' has only one class, '{names[0]}', and a classifier needs two or more. "
            "Choose another dataset.target, or add rows of another class."
        )
    if is_positive is None:
        if len(names) > MOST_CLASSES:
            raise DataError(
                f"The target '{name}' has {len(names):,} classes, more than the limit of {MOST_CLASSES}. "
                "Merge them, choose another dataset.target, or make two classes with dataset.positive."
            )
        if set(column.answers) != {0, 1}:
            return Classification(column.names), column.codes
        is_positive = column.answers == 1
    classes = (_joined(names[~is_positive], "other"), _joined(names[is_positive], "positive"))
    return Classification(classes), is_positive[column.codes].astype(np.int64)


def _joined(names: np.ndarray, otherwise: str) -> str:
    """Name a class by the values that it joins, or as `otherwise` if they are many."""
    return ", ".join(names) if len(names) <= 5 else otherwise


def looks_continuous(column: TargetColumn) -> bool:
    """Whether a target has too many different numbers to be classes."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    fractional = (numbers != np.round(numbers)).any()
    seldom_repeats = len(numbers) > max(len(column.codes) / 2, 2)
    return len(numbers) > (_MAX_GRADES // 2 if fractional else _MAX_GRADES) or seldom_repeats
