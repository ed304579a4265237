"""Each client's scores under the local-only, federated and central models, from the stored predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.analyses.scores.bootstrap import ByTraining, as_two_classes, model_scores
from fedsim.analyses.scores.curves import Bins, calibration_bins
from fedsim.analyses.scores.score import Scores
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


@dataclass(frozen=True, eq=False)
class Site:
    """One client's test rows, or a subgroup's. It has no `scores` where so few rows would show through them.

    Of survival, `class_counts` are the censored rows and the events; of numbers, all rows.
    """

    name: str
    class_counts: np.ndarray
    scores: dict[ModelId, Scores]
    calibration: dict[ModelId, Bins]
    task: str = "classification"

    @property
    def who(self) -> str:
        return f"client {self.name}" if self.name.isdecimal() else self.name

    @property
    def rows(self) -> int:
        return int(self.class_counts.sum())

    @property
    def one_class(self) -> bool:
        return bool(np.count_nonzero(self.class_counts) == 1)

    @property
    def informative(self) -> int:
        """How many of its rows are `INFORMATIVE`."""
        usual = (
            self.class_counts.max() if self.task == "classification" else self.rows - self.class_counts[-1]
        )
        return int(self.rows - usual)

    @property
    def obstacle(self) -> str:
        """Why its rows cannot tell two models apart; empty if they can."""
        return "no model of its own" if self.scores and LOCAL_ONLY not in self.scores else self.too_few

    @property
    def too_few(self) -> str:
        """Why its rows cannot judge a model; empty if they can."""
        if not self.scores:
            return f"under {FEWEST_SHOWN} test rows"
        if self.task != "classification":
            count = self.informative
            few = f"only {counted(count, INFORMATIVE[self.task][:-1])}" if count else "no events"
            return few * (count < FEWEST_EVENTS)
        if self.one_class:
            return "one class only"
        events = self.informative
        return f"only {counted(events, 'test row')} outside its commonest class" * (events < FEWEST_EVENTS)

    def has(self, metric: Metric) -> bool:
        return LOCAL_ONLY in self.scores and not (self.one_class and metric is MACRO_F1)


def score_sites(
    names: Sequence[str],
    task: str,
    classes: int,
    predictions: Mapping[ModelId, Mapping[Training, tuple[Predictions, np.ndarray]]],
) -> list[Site]:
    """`predictions` come with each row's client."""
    own: list[dict[ModelId, dict[Training, Predictions]]] = [{} for _ in names]
    for model, trainings in predictions.items():
        for training, (rows, clients) in trainings.items():
            for client, positions in pd.Series(clients).groupby(clients).indices.items():
                own[client].setdefault(model, {})[training] = rows.take(positions)
    classes = classes or 1 + (task == "survival")
    return [_site(name, task, classes, each) for name, each in zip(names, own, strict=True)]


def _site(name: str, task: str, classes: int, own: Mapping[ModelId, ByTraining]) -> Site:
    by_seed: dict[int, np.ndarray] = {}
    for (seed, _), rows in own.get(FEDERATED, {}).items():
        by_seed[seed] = by_seed.get(seed, 0) + np.bincount(rows.kinds, minlength=classes)
    counts = min(by_seed.values(), key=sum, default=np.zeros(classes, int))
    if counts.sum() < FEWEST_SHOWN:
        return Site(name, counts, {}, {}, task)
    scores = {model: model_scores(own[model], METRICS.values(), few_rows=True) for model in own}
    judged = {model: as_two_classes(own[model]) for model in own if classes == 2 and model != PERSONAL}
    bins = {
        model: calibration_bins(Predictions.joined(list(each.values())), len(by_seed))
        for model, each in judged.items()
    }
    return Site(name, counts, scores, bins, task)
