"""A group's scores and their differences, resampled from its stored predictions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.analyses.scores.bootstrap import (
    CALIBRATION,
    VALUE_CALIBRATION,
    Scores,
    model_scores,
    task_metrics,
)
from fedsim.analyses.scores.parts import Site, score_sites
from fedsim.report.runs.groups import Group, group_runs
from fedsim.report.runs.predictions import TestedRows, first_fold
from fedsim.report.words import MODELS
from fedsim.results import Run
from fedsim.stats.intervals import Estimate
from fedsim.stats.resampling import Predictions, Score, Training
from fedsim.tasks.metrics import (
    ACCURACY,
    AUROC,
    BRIER,
    C_INDEX,
    INTEGRATED_BRIER,
    LOSS,
    MACRO_F1,
    METRICS,
    R2,
    RMSE,
    Metric,
)
from fedsim.types import CENTRAL, FEDERATED, LOCAL_ONLY, PERSONAL, ModelId

MARGIN = 0.01
LOSS_MARGIN = 0.02
"""For a loss, as a share of the loss of guessing. An error in the target's units, a root, has half."""
_LOPSIDED = 2 / 3


class Scored:
    """One group's scores. They come from its predictions, so a run of any release has every metric.

    `settings` counts the groups that are judged with it, such as the values of ε in a sweep.
    """

    def __init__(self, group: Group, settings: int = 1) -> None:
        self.group, self.settings = group, settings
        self._scores: dict[ModelId, Scores] = {}

    def has(self, model: ModelId) -> bool:
        if model == PERSONAL:
            return bool(self.group.settings["personal"] != "none")
        return (
            bool(self.group.settings["alone"]) if model == LOCAL_ONLY else not self.group.scores(model).empty
        )

    @cached_property
    def _tested(self) -> list[TestedRows]:
        return [TestedRows(run) for run in self.group.runs]

    def predictions(self, model: ModelId = FEDERATED) -> dict[Training, Predictions]:
        return {key: rows for each in self._tested for key, (rows, _) in each.predictions(model).items()}

    def scores(self, model: ModelId = FEDERATED) -> Scores:
        if model not in self._scores:
            guesses = [metric.guessing for metric in METRICS.values() if metric.guess and model == FEDERATED]
            scores = self._scores[model] = model_scores(
                self.predictions(model), [*METRICS.values(), *guesses]
            )
            if LOSS not in scores:
                return scores
            # Stored probabilities underflow where a model is sure and wrong; the stored loss does not.
            stored, loss = self.group.scores(model)[LOSS.name], scores[LOSS].lines
            lines = {
                key: loss[key] - loss[key][0] + each for key, each in stored.items() if math.isfinite(each)
            }
            scores[LOSS] = replace(scores[LOSS], lines=lines)
        return self._scores[model]

    def estimate(self, metric: Metric, model: ModelId = FEDERATED) -> Estimate:
        return self.scores(model)[metric].estimate()

    def minus(self, other: "Scored", metric: Metric, other_model: ModelId = FEDERATED) -> Score:
        """The federated model's score less another model's, paired on the seeds and folds of both."""
        gap = self.scores()[metric] - other.scores(other_model)[metric]
        return gap if self.group.folds == other.group.folds else replace(gap, lines={})

    @cached_property
    def sites(self) -> list[Site]:
        """The largest first."""
        return sorted(self._parts(self.group.summary["client_names"]), key=lambda site: -site.rows)

    @cached_property
    def subgroups(self) -> dict[str, list[Site]]:
        return {
            column: self._parts(list(values.categories), column)
            for column, values in self._tested[0].subgroups.items()
        }

    @cached_property
    def periods(self) -> list[Site]:
        """Each fold's test rows."""
        predictions = {
            model: {
                key: (rows, np.full(len(rows.labels), key[1]))
                for key, rows in self.predictions(model).items()
            }
            for model in filter(self.has, (FEDERATED, CENTRAL))
        }
        names = [f"period {fold + 1}" for fold in range(self.group.folds)]
        return score_sites(names, self.group.task, len(self.group.classes), predictions)

    def _parts(self, names: Sequence[str], column: str | None = None) -> list[Site]:
        predictions = {
            model: {
                key: both for each in self._tested for key, both in each.predictions(model, column).items()
            }
            for model in filter(self.has, (*MODELS, PERSONAL) if column is None else (FEDERATED, CENTRAL))
        }
        return score_sites(names, self.group.task, len(self.group.classes), predictions)

    @cached_property
    def counts(self) -> pd.DataFrame:
        """Rows by split, client and label, in the first fold of the first seed."""
        return first_fold(self.group.runs[0])

    def guess(self, metric: Metric) -> float:
        """The best score that can be had from the targets alone."""
        return self.scores()[metric.guessing].value

    def guessed_for(self, metric: Metric) -> str:
        """The rows that share one guess."""
        return "all rows"

    def margin(self, metric: Metric) -> float:
        """The least difference that matters."""
        return MARGIN if metric.higher_is_better else LOSS_MARGIN / (1 + metric.in_units) * self.guess(metric)

    @cached_property
    def main_metric(self) -> Metric:
        """What findings go by. Accuracy says little where one class holds most rows."""
        if self.group.metric != "auto":
            return METRICS[self.group.metric]
        if not self.group.classes:
            return plain_metric(self.group)
        return AUROC if self.group.by_risks else MACRO_F1 if self.guess(ACCURACY) > _LOPSIDED else ACCURACY


Scoreboard = dict[Group, Scored]


def scoreboard(runs: Sequence[Run]) -> Scoreboard:
    groups = group_runs(runs)
    return {group: Scored(group, len(groups)) for group in groups}


def compared_metrics(groups: Iterable[Group]) -> list[Metric]:
    """The few metrics that a figure of these groups shows: what their findings go by, and its companion."""
    groups = list(groups)
    if all(group.by_risks and group.classes for group in groups):
        return [AUROC, BRIER]
    named = {AUROC.name if group.by_risks else group.metric for group in groups}
    usual = (ACCURACY, MACRO_F1, R2, RMSE, C_INDEX, INTEGRATED_BRIER)
    return [each for each in tabled_metrics(groups) if each.name in named or each in usual]


def plain_metric(group: Group) -> Metric:
    """The score that every round of this task's history has, and that needs no units."""
    return {"regression": R2, "survival": C_INDEX}.get(group.task, ACCURACY)


def risk_metric(group: Group) -> Metric:
    """What judges the risks themselves, where the main metric judges their order."""
    return INTEGRATED_BRIER if group.task == "survival" else BRIER


def tabled_metrics(groups: Iterable[Group]) -> list[Metric]:
    """The columns of scores.csv that fit all these groups of their task, and those of calibration."""
    tasks: dict[str, bool] = {}
    for group in groups:
        tasks[group.task] = tasks.get(group.task, True) and group.has_risks
    own = [each for each in METRICS.values() if each in task_metrics(each.task, tasks.get(each.task, False))]
    own = [each for each in own if each.task in tasks]
    own += CALIBRATION[:3] * ("survival" in tasks) + VALUE_CALIBRATION[:3] * ("regression" in tasks)
    return list(dict.fromkeys(own))
