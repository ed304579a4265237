"""Each model's scores and calibration on a part of the test rows: a client's, a subgroup's or a period's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.analyses.scores.bootstrap import ByTraining, as_two_classes, model_scores
from fedsim.analyses.scores.score import Scores
from fedsim.stats.intervals import Estimate, proportion
from fedsim.stats.resampling import Predictions, Training
from fedsim.tasks.metrics import MACRO_F1, METRICS, Metric
from fedsim.types import FEDERATED, LOCAL_ONLY, PERSONAL, ModelId
from fedsim.wording import counted

FEWEST_SHOWN = 5
FEWEST_EVENTS = 10
INFORMATIVE = {
    "classification": "test rows outside its commonest class",
    "regression": "test rows",
    "survival": "events",
}
"""What a verdict on a client needs FEWEST_EVENTS of."""
BIN_EVENTS = 10
"""There is one bin for so many rows of the rarer class."""
_FEWEST_IN_BIN = 5
_BINS = 10

Bins = list[tuple[float, Estimate]]


@dataclass(frozen=True, eq=False)
class Part:
    """The scores on one part of the test rows. It has none where so few rows would show through them.

    Of survival, `class_counts` are the censored rows and the events; of numbers, all rows.
    """

    name: str
    class_counts: np.ndarray
    scores: dict[ModelId, Scores]
    calibration: dict[ModelId, Bins]
    task: str = "classification"

    @property
    def who(self) -> str:
        """The name as a sentence uses it."""
        return f"client {self.name}" if self.name.isdecimal() else self.name

    @property
    def rows(self) -> int:
        return int(self.class_counts.sum())

    @property
    def one_class(self) -> bool:
        return bool(np.count_nonzero(self.class_counts) == 1)

    @property
    def informative(self) -> int:
        """Count the rows that are `INFORMATIVE`."""
        usual = (
            self.class_counts.max() if self.task == "classification" else self.rows - self.class_counts[-1]
        )
        return int(self.rows - usual)

    @property
    def obstacle(self) -> str:
        """Say why its rows cannot tell the federated model from its own; empty if they can."""
        return "no model of its own" if self.scores and LOCAL_ONLY not in self.scores else self.too_few

    @property
    def too_few(self) -> str:
        """Say why its rows cannot judge a model; empty if they can."""
        if not self.scores:
            return f"under {FEWEST_SHOWN} test rows"
        if self.task != "classification":
            if (count := self.informative) >= FEWEST_EVENTS:
                return ""
            return f"only {counted(count, INFORMATIVE[self.task][:-1])}" if count else "no events"
        if self.one_class:
            return "one class only"
        if self.informative >= FEWEST_EVENTS:
            return ""
        return f"only {counted(self.informative, 'test row')} outside its commonest class"

    def has(self, metric: Metric) -> bool:
        """Say whether it has a model of its own to compare by this metric."""
        return LOCAL_ONLY in self.scores and not (self.one_class and metric is MACRO_F1)


def score_parts(
    names: Sequence[str],
    task: str,
    classes: int,
    predictions: Mapping[ModelId, Mapping[Training, tuple[Predictions, np.ndarray]]],
) -> list[Part]:
    """Score each named part of the test rows. `predictions` come with each row's part."""
    by_part: list[dict[ModelId, dict[Training, Predictions]]] = [{} for _ in names]
    for model, trainings in predictions.items():
        for training, (rows, parts) in trainings.items():
            for part, positions in pd.Series(parts).groupby(parts).indices.items():
                by_part[part].setdefault(model, {})[training] = rows.take(positions)
    if not classes:
        classes = 2 if task == "survival" else 1
    return [_score_part(name, task, classes, by_model) for name, by_model in zip(names, by_part, strict=True)]


def _score_part(name: str, task: str, classes: int, by_model: Mapping[ModelId, ByTraining]) -> Part:
    """Score one part's rows under each model."""
    by_seed: dict[int, np.ndarray] = {}
    for (seed, _), rows in by_model.get(FEDERATED, {}).items():
        by_seed[seed] = by_seed.get(seed, 0) + np.bincount(rows.kinds, minlength=classes)
    counts = min(by_seed.values(), key=sum, default=np.zeros(classes, int))
    if counts.sum() < FEWEST_SHOWN:
        return Part(name, counts, {}, {}, task)
    scores = {model: model_scores(by_model[model], METRICS.values(), few_rows=True) for model in by_model}
    judged = {
        model: as_two_classes(by_model[model]) for model in by_model if classes == 2 and model != PERSONAL
    }
    bins = {
        model: calibration_bins(Predictions.joined(list(by_training.values())), len(by_seed))
        for model, by_training in judged.items()
    }
    return Part(name, counts, scores, bins, task)


def calibration_bins(rows: Predictions, seeds: int) -> Bins:
    """Bin the rows by risk, and give each bin's mean predicted risk and observed share.

    The bins are of equal size. Seeds repeat the same rows.
    """
    events = int(np.bincount(rows.labels, minlength=2).min())
    bins = min(_BINS, events // seeds // BIN_EVENTS)
    if rows.positive is None or bins < 2:
        return []
    # Cutting by value keeps tied rows together: the file's order may follow their labels.
    place = np.searchsorted(np.quantile(rows.positive, np.arange(1, bins) / bins), rows.positive)
    weights = np.ones(len(place)) if rows.weights is None else rows.weights
    total, predicted, observed, squares = (
        np.bincount(place, weights * values, bins) for values in (1, rows.positive, rows.labels, weights)
    )
    counts = total**2 / np.where(squares > 0, squares, 1)  # Kish's effective number of rows.
    return [
        (predicted[at] / total[at], proportion(observed[at] / total[at], counts[at] / seeds))
        for at in np.flatnonzero(counts >= _FEWEST_IN_BIN * seeds)
    ]
