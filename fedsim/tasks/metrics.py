"""The metrics: one table that serves stopping, the stored files and the report."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
from scipy.special import entr, expit

from fedsim.errors import SettingsError
from fedsim.stats.resampling import THRESHOLD, Predictions, Resamples
from fedsim.tasks import outcome_scores
from fedsim.validation import choice, is_auto, number

_NEWTON_STEPS = 100


@dataclass(frozen=True, eq=False)
class Metric:
    """A score of predictions.

    `name` is its column in the stored files and `label` its name for a reader. `higher_is_better` is None
    where neither end is best. `value` gives one number for each bootstrap replicate, and `guess` the best
    that can be had from the targets alone. Where it is a share of rows, `share_of` counts them for
    Wilson's interval. A `stored` metric is in scores.csv, and a sentence gives a `percent` one as such.
    One `in_units` is in the target's, and so may have any size.

    `folds` says how several folds make one score. A metric that ranks rows stays "apart", since each fold has
    its own model; one that a single fold determines poorly is "pooled". "either" is a mean over the folds,
    but pools a client's few rows.
    """

    name: str
    label: str
    higher_is_better: bool | None
    value: Callable[[Resamples], np.ndarray]
    range: tuple[float, float] = (0, 1)
    guess: Callable[[Resamples], np.ndarray] | None = None
    share_of: Callable[[Resamples], float] | None = None
    folds: Literal["apart", "pooled", "either"] = "either"
    stored: bool = True
    two_classes: bool = False
    percent: bool = False
    in_units: bool = False
    task: str = "classification"

    def of(self, resamples: Resamples) -> np.ndarray:
        """Compute the metric in each replicate; NaN where the rows leave it undefined."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.value(resamples)

    def fits(self, rows: Predictions) -> bool:
        """Whether the metric applies to these predictions."""
        return rows.task == self.task and (not self.two_classes or rows.positive is not None)

    @property
    def coarse(self) -> bool:
        """Whether it goes in steps, as counts and ranks do."""
        return bool(self.higher_is_better) and self.task != "regression"

    @property
    def sign(self) -> int:
        """1 if higher is better, and else -1."""
        return 1 if self.higher_is_better else -1

    @cached_property
    def guessing(self) -> "Metric":
        """The same metric for the best guess, on the same rows."""
        assert self.guess, f"{self.name} has no score for guessing"
        return replace(self, value=self.guess, share_of=None)


def _macro_f1(counts: Resamples) -> np.ndarray:
    """The mean F1 over the classes that occur or are predicted, as in scikit-learn."""
    denominators = counts.n_actual + counts.n_predicted
    # Zeros in the sum would change its rounding, and with it the round at which training stops.
    by_class = (2 * counts.true_positives / denominators).compress(denominators[0] > 0, axis=1)
    return np.asarray(np.nansum(by_class, axis=1) / np.count_nonzero(denominators, axis=1))


def _auroc(negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
    pairs = (negatives * (positives.cumsum(axis=1) - positives / 2)).sum(axis=1)
    return np.asarray(pairs / (negatives.sum(axis=1) * positives.sum(axis=1)))


def _average_precision(negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
    false_positives, true_positives = negatives.cumsum(axis=1), positives.cumsum(axis=1)
    area = (positives * true_positives / np.maximum(true_positives + false_positives, 1)).sum(
        axis=1
    ) / true_positives[:, -1]
    return np.where(false_positives[:, -1] > 0, area, math.nan)


def calibration_slope(counts: Resamples, strata: np.ndarray | None = None) -> np.ndarray:
    """The slope of an unpenalised logistic fit of the labels on the log-odds. A resample moves it one step.

    Each of the `strata`, which count from 0, has an intercept. There is no slope where the log-odds separate
    the classes, or do not vary.
    """
    log_odds, labels = np.asarray(counts.rows.log_odds, float), counts.rows.labels
    negatives, positives = log_odds[labels == 0], log_odds[labels == 1]
    if positives.min(initial=np.inf) < negatives.max(initial=-np.inf) and negatives.min() < positives.max():
        strata = np.zeros(len(labels), int) if strata is None else strata
        shares = (np.bincount(strata, labels) / np.bincount(strata))[strata]
        mixed = (shares > 0) & (shares < 1)  # A stratum of one class says nothing of the slope.
        weights = mixed * (1.0 if counts.rows.weights is None else counts.rows.weights)
        x, fitted, slope = (log_odds - log_odds.mean()) / log_odds.std(), np.zeros(len(labels)), 0.0
        for _ in range(_NEWTON_STEPS):
            risks = expit(fitted)
            curvatures, residuals = weights * risks * (1 - risks), labels - risks
            totals = np.bincount(strata, curvatures).clip(1e-300)
            centred = x - (np.bincount(strata, curvatures * x) / totals)[strata]
            if not (information := curvatures @ centred**2) > 1e-12 * curvatures.sum():
                break
            by_row = mixed * centred * residuals / information
            shifts, step = np.bincount(strata, weights * residuals) / totals, weights @ by_row
            if max(abs(step), np.abs(shifts).max()) < 1e-5:  # The last step leaves about its square.
                return np.asarray((slope + counts.mean(by_row) * counts.total) / log_odds.std())
            fitted, slope = fitted + shifts[strata] + step * centred, slope + step
    return np.full(len(counts.total), math.nan)


def _recall(name: str, label: int) -> Metric:
    """Make the metric for the recall of one of two classes."""

    def value(counts: Resamples) -> np.ndarray:
        return np.asarray(counts.true_positives[:, label] / counts.n_actual[:, label])

    return _binary(name, name, True, value, share_of=lambda counts: counts.n_actual[0, label], stored=False)


def _errors(counts: Resamples) -> np.ndarray:
    """Each row's predicted risk less its label."""
    return np.asarray(counts.positive - counts.rows.labels)


def _always(value: float) -> Callable[[Resamples], np.ndarray]:
    """Make a metric's function that has this value in every replicate."""
    return lambda counts: np.full(len(counts.total), value)


_binary = partial(Metric, two_classes=True)
_of_numbers = partial(Metric, task="regression", in_units=True)
_of_times = partial(Metric, task="survival", folds="apart")
_ANY, _POSITIVE = (-math.inf, math.inf), (0, math.inf)

ACCURACY = Metric(
    "accuracy",
    "accuracy",
    True,
    lambda counts: counts.true_positives.sum(axis=1) / counts.total,
    guess=lambda counts: counts.shares.max(axis=1),
    share_of=lambda counts: counts.total[0],
    percent=True,
)
# Drawing each answer by the classes' shares scores more than always giving the commonest.
MACRO_F1 = Metric(
    "f1_macro",
    "macro-F1",
    True,
    _macro_f1,
    guess=lambda counts: 1 / np.count_nonzero(counts.n_actual, axis=1),
)
LOSS = Metric(
    "loss",
    "loss",
    False,
    lambda counts: -counts.mean(np.asarray(counts.rows.log_likelihoods)),
    (0, math.inf),
    guess=lambda counts: entr(counts.shares).sum(axis=1),
)
AUROC = _binary(
    "auroc",
    "AUROC",
    True,
    lambda counts: counts.ranked(_auroc),
    guess=_always(0.5),
    folds="apart",
)
AUPRC = _binary(
    "auprc",
    "AUPRC",
    True,
    lambda counts: counts.ranked(_average_precision),
    guess=lambda counts: counts.shares[:, 1],
    folds="apart",
)
BRIER = _binary(
    "brier",
    "Brier score",
    False,
    lambda counts: counts.mean(_errors(counts) ** 2),
    guess=lambda counts: counts.shares.prod(axis=1),
)
SLOPE = _binary(
    "calibration_slope", "calibration slope", None, calibration_slope, (-math.inf, math.inf), folds="pooled"
)
MEAN_RISK = _binary(
    "mean_predicted", "mean risk", None, lambda counts: counts.mean(counts.positive), percent=True
)
OBSERVED = _binary(
    "observed", "observed share", None, lambda counts: counts.n_actual[:, 1] / counts.total, percent=True
)
EXCESS_RISK = _binary(
    "calibration",
    "predicted − observed",
    None,
    lambda counts: counts.mean(_errors(counts)),
    (-1, 1),
    stored=False,
)

RMSE = _of_numbers("rmse", "RMSE", False, outcome_scores.rmse, _POSITIVE, outcome_scores.sd)
MAE = _of_numbers("mae", "MAE", False, outcome_scores.mae, _POSITIVE, outcome_scores.mae_of_median)
R2 = _of_numbers("r2", "R²", True, outcome_scores.r2, (-math.inf, 1), _always(0.0), in_units=False)
_of_values = partial(_of_numbers, higher_is_better=None, range=_ANY, folds="pooled", stored=False)
VALUE_SLOPE = _of_values("calibration_slope", "calibration slope", value=outcome_scores.slope, in_units=False)
MEAN_PREDICTION = _of_values("mean_predicted", "mean prediction", value=lambda of: of.mean(of.rows.predicted))
MEAN_VALUE = _of_values("observed", "observed mean", value=lambda counts: counts.mean(counts.rows.labels))
BIAS = _of_values("bias", "bias", value=lambda counts: counts.mean(outcome_scores.errors(counts)))
VALUE_SD = _of_values("sd", "observed SD", value=outcome_scores.sd, range=_POSITIVE)
C_INDEX = _of_times("c_index", "C-index", True, outcome_scores.c_index, guess=_always(0.5))
INTEGRATED_BRIER = _of_times(
    "integrated_brier",
    "integrated Brier score",
    False,
    outcome_scores.integrated_brier,
    guess=outcome_scores.brier_of_kaplan_meier,
    folds="either",
)

METRICS = {
    metric.name: metric
    for metric in (
        *(ACCURACY, MACRO_F1, LOSS, AUROC, AUPRC, BRIER, SLOPE, MEAN_RISK, OBSERVED),
        *(_recall("sensitivity", 1), _recall("specificity", 0), EXCESS_RISK),
        *(RMSE, MAE, R2, C_INDEX, INTEGRATED_BRIER),
    )
}
STORED = tuple(name for name, metric in METRICS.items() if metric.stored)


def deciding_metric(key: str, name: str) -> str:
    """Check the name of a metric that must say which of two models is better."""
    directed = [stored for stored in STORED if METRICS[stored].higher_is_better is not None]
    if name in STORED and name not in directed:
        raise SettingsError(
            f"{key}={name} cannot rank models, since neither more nor less of it is better. Every report "
            f"judges calibration anyway; {key}=brier and {key}=loss reward it."
        )
    return choice(key, name, ["auto", *directed])


def target_metric(metric: str, scored: Collection[str]) -> Metric:
    """Give the metric that `target_score` refers to: the study's `metric`, or the task's usual one."""
    usual = next((name for name in ("accuracy", "c_index", "rmse") if name in scored), "loss")
    return METRICS[usual if metric == "auto" else metric]


def checked_target(metric: Metric, target_score: float) -> float:
    """Check that `target_score` lies in the metric's range."""
    return number(f"target_score, a value of {metric.name},", target_score, *metric.range, "[]")


def refuse_other_task(metric: str, task: str) -> None:
    """Refuse a metric that belongs to another task."""
    if not is_auto(metric) and METRICS[metric].task != task:
        of_task = [name for name in STORED if METRICS[name].task == task]
        directed = ", ".join(name for name in of_task if METRICS[name].higher_is_better is not None)
        raise SettingsError(
            f"metric={metric} is for {METRICS[metric].task}, and this target is read for {task}. Choose one "
            f"of {directed}, or change dataset.task."
        )


def stopping_metrics(task: str, metric: str, threshold: float, weighted: bool, usual: str) -> tuple[str, ...]:
    """Give the early-stopping metrics of a task without classes, and refuse the keys that need classes."""
    refuse_other_task(metric, task)
    for key, given in {"threshold": threshold != THRESHOLD, "balance_classes": weighted}.items():
        if given:
            raise SettingsError(f"{key} is for classes, and this target is read for {task}. Leave {key} out.")
    return tuple(dict.fromkeys([usual if is_auto(metric) else metric, usual]))


def score(
    labels: np.ndarray,
    log_probabilities: np.ndarray,
    names: Sequence[str] = STORED,
    threshold: float = THRESHOLD,
) -> dict[str, float]:
    """Metrics by name, from labels and log-probabilities (rows, classes).

    No rows give NaN. A metric for two classes is left out where there are more.
    """
    return score_rows(Predictions.of(np.arange(len(labels)), labels, log_probabilities, threshold), names)


def score_rows(rows: Predictions, names: Sequence[str] = STORED) -> dict[str, float]:
    """Compute those of the named metrics that apply to these predictions."""
    counts = Resamples(rows) if len(rows.labels) else None
    fitting = [name for name in names if METRICS[name].fits(rows)]
    return {name: float(METRICS[name].of(counts)[0]) if counts else math.nan for name in fitting}
