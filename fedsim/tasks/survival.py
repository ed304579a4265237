"""Predicting the time to an event, by discrete-time hazards. Targets are float64 (rows, 2): time, event."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import expit

from fedsim.stats.resampling import Predictions, curve_times
from fedsim.tasks.metrics import score_rows, stopping_metrics
from fedsim.tasks.task import Outputs

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_LOGIT = 50.0


@dataclass(frozen=True)
class Survival:
    """The task of predicting the time to an event.

    Interval k ends at `edges[k]`, inclusive, and the first begins at 0. There are two or more.

    A model gives a logit hazard for each interval; or one score, which is added to `baseline`. Those are the
    logit hazards of the training rows as a whole. Both are empty until the task is fitted.

    A row has a binary cross-entropy in each interval that it enters, weighted as `person_periods` says. No
    row's loss depends on another's, as it does in Cox's, so it can be clipped, and summed over clients.

    `horizon` is the time up to which predictions are scored, and `bounds` are the time's public ones.
    """

    target: str
    event: str
    horizon: float
    bounds: tuple[float, float] | None = None
    edges: tuple[float, ...] = ()
    baseline: tuple[float, ...] = ()
    stopping_metrics: tuple[str, ...] = ("loss",)

    name: ClassVar[str] = "survival"

    @property
    def outputs(self) -> tuple[int, ...]:
        assert self.edges, "Take the fitted task, from the ModelSpec or the EncodedFold."
        return (len(self.edges), 1)

    @property
    def description(self) -> str:
        return f"the time to '{self.event}' (survival), scored up to {self.horizon:g}"

    @property
    def model_arguments(self) -> Mapping[str, int]:
        """What a model's factory may ask for. A network gives one score, unless it takes `n_intervals`."""
        return {"n_outputs": 1, "n_intervals": len(self.edges)}

    def judged_by(self, metric: str, threshold: float, weighted: bool) -> "Survival":
        return replace(
            self, stopping_metrics=stopping_metrics(self.name, metric, threshold, weighted, "loss")
        )

    def to_json(self) -> dict[str, Any]:
        fitted = {"edges": self.edges, "baseline": self.baseline} if self.edges else {}
        about = {"target": self.target, "event": self.event, "horizon": self.horizon, "bounds": self.bounds}
        return {"task": self.name, "classes": (), **about, **fitted}

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's stratum: 1 for an event or, where no time is censored, for the earlier half."""
        times, events = targets.T
        return (times < np.median(times) if events.all() else events).astype(np.int64)

    def made_up_targets(self, count: int) -> np.ndarray:
        return np.resize([(self.edges[-1], 0), (self.edges[0], 1)], (count, 2)).astype(np.float64)

    def balanced_weights(self, targets: np.ndarray) -> None:
        return None

    def person_periods(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Expand targets to (rows, intervals): a row's weight in each interval, and 1 where its event lies.

        The weight is 1 in an interval that the row outlives or has its event in, and 0 in one that it never
        enters. Where follow-up ends, it is the share of the interval that was seen.
        """
        times, edges = targets[:, :1], np.array(self.edges)
        failed = (np.searchsorted(edges, times) == np.arange(len(edges))) * targets[:, 1:]
        return np.maximum(self._shares(times), failed), failed

    def _shares(self, times: np.ndarray) -> np.ndarray:
        """How much of each interval lies before each of a column of times."""
        ends = np.array((0, *self.edges))
        return np.asarray(np.clip((times - ends[:-1]) / np.diff(ends), 0, 1))

    def logit_hazards(self, outputs: np.ndarray) -> np.ndarray:
        """Each row's logit hazard in each interval. A single output is added to the baseline."""
        return outputs if outputs.shape[1] > 1 else outputs + np.array(self.baseline, outputs.dtype)

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Compute each row's negative log-likelihood under discrete-time hazards."""
        from torch.nn.functional import softplus

        logits = outputs.reshape(len(targets), -1)
        logits = logits if logits.shape[1] > 1 else logits + logits.new_tensor(self.baseline)
        weights, failed = map(logits.new_tensor, self.person_periods(targets.cpu().numpy()))
        return (weights * softplus(logits) - failed * logits).sum(dim=1)

    def losses_and_gradients(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = self.logit_hazards(outputs)
        weights, failed = (array.astype(logits.dtype) for array in self.person_periods(targets))
        losses = (weights * np.logaddexp(0, logits) - failed * logits).sum(axis=1)
        return losses, _by_output(weights * expit(logits) - failed, outputs)

    def gradients_and_curvatures(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        hazards, (weights, failed) = expit(self.logit_hazards(outputs)), self.person_periods(targets)
        expected = weights * hazards
        return _by_output(expected - failed, outputs), _by_output(expected * (1 - hazards), outputs)

    def _usable_logits(self, outputs: np.ndarray) -> np.ndarray:
        """The logit hazards, with the baseline in place of a row that is not finite."""
        logits = self.logit_hazards(outputs.astype(np.float64))
        return np.where(np.isfinite(logits).all(axis=1, keepdims=True), logits, self.baseline)

    def risks(self, outputs: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The chance of an event by each time, (rows, times). After the last edge it rises no further.

        Within an interval the odds of an event grow evenly, which is what `person_periods` assumes.
        """
        odds = np.exp(np.minimum(self._usable_logits(outputs), _LARGEST_LOGIT))
        passed = np.cumsum(np.log1p(odds), axis=1) - np.log1p(odds)
        current = np.minimum(np.searchsorted(self.edges, times), len(self.edges) - 1)
        shares = self._shares(times[:, None])[np.arange(len(times)), current]
        return np.asarray(-np.expm1(-passed[:, current] - np.log1p(odds[:, current] * shares)))

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """The risk of an event by the horizon."""
        return self.risks(outputs, np.array([self.horizon]))[:, 0]

    def usable(self, outputs: np.ndarray) -> bool:
        return bool(np.isfinite(outputs).all())

    def _predictions(self, outputs: np.ndarray, targets: np.ndarray) -> Predictions:
        curves = self.risks(outputs, curve_times(self.horizon))
        times, events = targets.T
        return Predictions.of_times(np.arange(len(targets)), times, events, curves, self.horizon)

    def scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        names = dict.fromkeys(("c_index", *self.stopping_metrics)).keys() - {"loss"}
        loss = -self.log_likelihoods(outputs, targets).mean() if len(targets) else np.nan
        return {**score_rows(self._predictions(outputs, targets), sorted(names)), "loss": float(loss)}

    def final_scores(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        return score_rows(self._predictions(outputs, targets))

    def log_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -self.losses_and_gradients(self._usable_logits(outputs), targets)[0]

    def target_columns(self, targets: np.ndarray) -> dict[str, Any]:
        return {"label": targets[:, 0], "event": targets[:, 1].astype(np.int64)}

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        curves = self.risks(outputs, curve_times(self.horizon))
        return {"prediction": curves[:, -1], "risks": list(curves.astype(np.float32))}

    def explained(self, outputs: Outputs) -> Outputs:
        """The mean logit hazard. Of a shared score plus a baseline, that is the score plus a constant."""
        return outputs if outputs.ndim < 2 else outputs.mean(1)[:, None]

    def explained_offset(self, outputs: int) -> float:
        return -float(np.mean(self.baseline)) if outputs > 1 else 0.0

    def explained_index(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64)

    def explained_columns(self, targets: np.ndarray) -> dict[str, Any]:
        return {"explained_class": self.explained_index(targets)}

    def explained_words(self) -> dict[str, str]:
        rule = (
            f"Every row is explained on its log hazard ratio for '{self.event}': how far it lifts the "
            "log-odds of the event in an interval of time above those of the training rows as a whole."
        )
        return {"unit": "log hazard ratio", "output_rule": rule}


def _by_output(by_interval: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Turn derivatives by interval into those by output: their sum, where there is one score."""
    return by_interval if outputs.shape[1] > 1 else by_interval.sum(axis=1, keepdims=True)
