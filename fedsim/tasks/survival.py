"""Predicting the time to an event, by proportional hazards that are constant within intervals of time.

Targets are float64 (rows, 2): the time, and how it ended: `CENSORED`, `EVENT` or `COMPETING`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import exprel

from fedsim.stats.censoring import CENSORED, EVENT
from fedsim.stats.resampling import Predictions, curve_times
from fedsim.tasks.metrics import score_rows, stopping_metrics
from fedsim.tasks.task import Outputs

if TYPE_CHECKING:
    from torch import Tensor

LOG, CLOGLOG, LOGIT = "log", "cloglog", "logit"
SHIFTS = "baseline_shifts"
"""The name of the weights by which a network or trees move the task's baseline."""

_LARGEST_OUTPUT = 30.0
"""Beyond it a hazard grows linearly, so that no loss overflows."""
_LEAST_HAZARD = 1e-12
_EXPOSURE_AT_ZERO = 0.01
"""The share of the first interval that an event at time 0 is at risk for. At 0 its loss has no floor."""


@dataclass(frozen=True)
class Survival:
    """The task of predicting the time to an event.

    Interval k ends at `edges[k]`, inclusive, and the first begins at 0. There are two or more. `causes` is 2
    where competing events end a row's chance of the event, and else 1.

    A model gives the logarithm of each interval's cumulative hazard, cause by cause; or one score for each
    cause, which is added to `baseline`. Those are the outputs for the training rows as a whole. `edges` and
    `baseline` are empty until the task is fitted.

    The `link` says what is known of an event's time. With `LOG` it is exact, and the model is piecewise
    exponential. With `CLOGLOG` only its interval is known, as after yearly visits. Either way a difference of
    outputs is a log hazard ratio. `LOGIT` is that of stored models whose outputs are log-odds: they only
    predict.

    No row's loss depends on another's, as it does in Cox's, so it can be clipped, and summed over clients. It
    is a sum over the outputs, so its Hessian is diagonal.

    `horizon` is the time up to which predictions are scored, and `bounds` are the time's public ones.
    """

    target: str
    event: str
    horizon: float
    bounds: tuple[float, float] | None = None
    edges: tuple[float, ...] = ()
    baseline: tuple[float, ...] = ()
    link: str = LOG
    causes: int = 1
    stopping_metrics: tuple[str, ...] = ("loss",)

    name: ClassVar[str] = "survival"

    @property
    def outputs(self) -> tuple[int, ...]:
        assert self.edges, "Take the fitted task, from the ModelSpec or the EncodedFold."
        return (self.causes * len(self.edges), self.causes)

    @property
    def cause_names(self) -> tuple[str, ...]:
        return ("event", "competing event")[: self.causes]

    @property
    def description(self) -> str:
        kind = "survival" if self.causes == 1 else "survival with competing events"
        return f"the time to '{self.event}' ({kind}), scored up to {self.horizon:g}"

    @property
    def model_arguments(self) -> Mapping[str, int]:
        """What a model's factory may ask for. A network gives a cause one score, or `n_intervals`."""
        return {"n_outputs": self.causes, "n_intervals": len(self.edges)}

    def judged_by(self, metric: str, threshold: float, weighted: bool) -> "Survival":
        return replace(
            self, stopping_metrics=stopping_metrics(self.name, metric, threshold, weighted, "loss")
        )

    def to_json(self) -> dict[str, Any]:
        about = {"target": self.target, "event": self.event, "horizon": self.horizon, "bounds": self.bounds}
        if self.causes > 1:
            about["causes"] = self.causes
        fitted = {"edges": self.edges, "baseline": self.baseline, "link": self.link} if self.edges else {}
        return {"task": self.name, "classes": (), **about, **fitted}

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's stratum: 1 for the event or, where all rows have it, for the earlier half."""
        times, happened = targets[:, 0], targets[:, 1] == EVENT
        return (times < np.median(times) if happened.all() else happened).astype(np.int64)

    def made_up_targets(self, count: int) -> np.ndarray:
        pair = [(self.edges[-1], CENSORED), (self.edges[0], EVENT)]
        return np.resize(pair, (count, 2)).astype(np.float64)

    def balanced_weights(self, targets: np.ndarray) -> None:
        return None

    def person_periods(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Expand targets to (rows, outputs): the share of each interval survived, and 1 where an event lies.

        Under `CLOGLOG` a row survives none of its event's interval, and is at risk of another cause for half.
        """
        times, edges = targets[:, :1], np.array(self.edges)
        is_last = np.searchsorted(edges, times) == np.arange(len(edges))
        failed = is_last[:, None] & (targets[:, 1:] == np.arange(1, self.causes + 1))[:, :, None]
        ended, exposures = failed.any(axis=1, keepdims=True), self._shares(times)[:, None]
        if self.link == CLOGLOG:
            exposures = np.where(ended, 0.5, exposures) * ~failed
        else:
            exposures = np.where(ended & (exposures == 0), _EXPOSURE_AT_ZERO, exposures)
        shape = (len(targets), self.outputs[0])
        exposures = np.broadcast_to(exposures, failed.shape)
        return exposures.reshape(shape), failed.reshape(shape).astype(np.float64)

    def _shares(self, times: np.ndarray) -> np.ndarray:
        """How much of each interval lies before each of a column of times."""
        ends = np.array((0, *self.edges))
        return np.asarray(np.clip((times - ends[:-1]) / np.diff(ends), 0, 1))

    def cumulative_hazards(self, targets: np.ndarray) -> np.ndarray:
        """The baseline's cumulative hazard at each row's time, (rows, causes)."""
        return np.asarray(self._shares(targets[:, :1]) @ np.exp(self.baseline).reshape(self.causes, -1).T)

    def log_hazards(self, outputs: np.ndarray) -> np.ndarray:
        """Each row's output for each cause and interval. A cause's single score is added to its baseline."""
        if outputs.shape[1] > self.causes:
            return outputs
        return np.repeat(outputs, len(self.edges), axis=1) + np.array(self.baseline, outputs.dtype)

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Compute each row's negative log-likelihood."""
        logs = outputs.reshape(len(targets), -1)
        if logs.shape[1] == self.causes:
            logs = logs.repeat_interleave(len(self.edges), dim=1) + logs.new_tensor(self.baseline)
        exposures, failed = map(logs.new_tensor, self.person_periods(targets.cpu().numpy()))
        capped = logs.clamp(max=_LARGEST_OUTPUT)
        hazards, log_chances = capped.exp(), capped
        if self.link == CLOGLOG:
            least = hazards.clamp(min=_LEAST_HAZARD)
            log_chances = capped + ((-least).expm1() / -least).log()
        return (exposures * hazards * (1 + (logs - capped)) - failed * log_chances).sum(dim=1)

    def losses_and_gradients(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        losses, gradients, _ = self._derivatives(outputs, targets)
        return losses, gradients

    def gradients_and_curvatures(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._derivatives(outputs, targets)[1:]

    def _derivatives(
        self, outputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute each row's loss, and its first and second derivatives at the outputs."""
        logs, (exposures, failed) = self.log_hazards(outputs), self.person_periods(targets)
        capped = np.minimum(logs, _LARGEST_OUTPUT)
        hazards = np.exp(capped)
        expected = exposures.astype(logs.dtype) * hazards
        losses, gradients, curvatures = expected * (1 + (logs - capped)), expected.copy(), expected
        events = np.nonzero(failed)
        losses[events] -= capped[events]
        if self.link == CLOGLOG:
            hazard = hazards[events]
            slope = 1 / exprel(hazard)
            losses[events] -= np.log(exprel(-hazard))
            gradients[events] -= slope
            curvatures[events] += slope * (slope - 1 + hazard)
        else:
            gradients[events] -= 1
        if outputs.shape[1] == self.causes:
            by_cause = (len(outputs), self.causes, len(self.edges))
            gradients, curvatures = (array.reshape(by_cause).sum(axis=2) for array in (gradients, curvatures))
        return losses.sum(axis=1), gradients, curvatures

    def _usable_outputs(self, outputs: np.ndarray) -> np.ndarray:
        """The outputs by cause and interval, with the baseline in place of a row that is not finite."""
        logs = self.log_hazards(outputs.astype(np.float64))
        return np.where(np.isfinite(logs).all(axis=1, keepdims=True), logs, self.baseline)

    def risks(self, outputs: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The event's cumulative incidence by each time, (rows, times). It is flat after the last edge.

        Where events compete, an interval's chance of any event is shared out by the causes' hazards.
        """
        logs = np.clip(self._usable_outputs(outputs), -20 * _LARGEST_OUTPUT, _LARGEST_OUTPUT)
        by_cause = np.exp(logs).reshape(len(logs), self.causes, len(self.edges))
        hazards = by_cause.sum(axis=1)
        current = np.minimum(np.searchsorted(self.edges, times), len(self.edges) - 1)
        so_far = hazards[:, current] * self._shares(times[:, None])[np.arange(len(times)), current]
        of_event = by_cause[:, 0] / hazards
        if self.link == LOGIT:  # These are odds, which grow evenly within an interval.
            hazards, so_far = np.log1p(hazards), np.log1p(so_far)
        reached = of_event * np.exp(-_sums_before(hazards))
        earlier = _sums_before(reached * -np.expm1(-hazards))
        return np.asarray(np.minimum(earlier[:, current] - reached[:, current] * np.expm1(-so_far), 1))

    def predict(self, outputs: np.ndarray) -> np.ndarray:
        """The risk of the event by the horizon."""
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
        return -self.losses_and_gradients(self._usable_outputs(outputs), targets)[0]

    def target_columns(self, targets: np.ndarray) -> dict[str, Any]:
        return {"label": targets[:, 0], "event": targets[:, 1].astype(np.int64)}

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        curves = self.risks(outputs, curve_times(self.horizon))
        return {"prediction": curves[:, -1], "risks": list(curves.astype(np.float32))}

    def explained(self, outputs: Outputs) -> Outputs:
        """The event's mean log hazard. Of a score plus a baseline, that is the score plus a constant."""
        if outputs.ndim < 2:
            return outputs
        return outputs[:, : outputs.shape[1] // self.causes].mean(1)[:, None]

    def explained_offset(self, outputs: int) -> float:
        return -float(np.mean(self.baseline[: len(self.edges)])) if outputs > self.causes else 0.0

    def explained_index(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(len(targets), np.int64)

    def explained_columns(self, targets: np.ndarray) -> dict[str, Any]:
        return {"explained_class": self.explained_index(targets)}

    def explained_words(self) -> dict[str, str]:
        hazard = "hazard" if self.causes == 1 else "cause-specific hazard"
        rule = (
            f"Every row is explained on its log hazard ratio for '{self.event}': how far the logarithm of "
            f"its {hazard} lies above that of the training rows as a whole."
        )
        return {"unit": "log hazard ratio", "output_rule": rule}


def _sums_before(values: np.ndarray) -> np.ndarray:
    """For each column, sum the columns before it."""
    return np.pad(np.cumsum(values[:, :-1], axis=1), ((0, 0), (1, 0)))
