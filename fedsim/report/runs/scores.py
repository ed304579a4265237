"""A group's scores, from stored predictions or from what real sites sent, and the metrics to show."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedsim.analyses.scores.bootstrap import (
    CALIBRATION,
    VALUE_CALIBRATION,
    guessing_metrics,
    model_scores,
    task_metrics,
)
from fedsim.analyses.scores.parts import Part, score_parts
from fedsim.analyses.scores.pooling import RealSite, overall_scores, read_sites, read_subgroups
from fedsim.analyses.scores.private.released import FoldSums, PrivateScores
from fedsim.analyses.scores.score import BootstrapScore, Score, Scores
from fedsim.analyses.scores.summaries import ALL_FOLDS, rows_of_bins
from fedsim.analyses.scores.within_sites import (
    FEWEST_IN_SITE,
    against_site_guess,
    mean_over_sites,
    score_within_sites,
)
from fedsim.errors import StoreError
from fedsim.report.runs.groups import Group, group_runs, seed_of
from fedsim.report.words import MODELS
from fedsim.results import Run
from fedsim.stats.censoring import EVENT
from fedsim.stats.intervals import Estimate
from fedsim.stats.resampling import Predictions, Training
from fedsim.store.folder import checked_file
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
    SLOPE,
    VALUE_SLOPE,
    Metric,
)
from fedsim.tasks.regression import quartiles
from fedsim.types import CENTRAL, FEDERATED, LOCAL_ONLY, PERSONAL, SUBGROUP, ModelId

MARGIN = 0.01
LOSS_MARGIN = 0.02
"""For a loss, as a share of the loss of guessing. An error in the target's units, a root, has half."""
_LOPSIDED = 2 / 3


def _read(run: Run, name: str, **equal: Any) -> pa.Table:
    """Read the rows of a run's Parquet table that have these values."""
    path = checked_file(run.folder, run.summary, f"{name}.parquet")
    try:
        return pq.read_table(path, filters=[(column, "==", value) for column, value in equal.items()])
    except (OSError, pa.ArrowException) as error:
        raise StoreError(f"Cannot read {path}: {error}. Remove the run's folder and run it again.") from error


def first_fold(run: Run) -> pd.DataFrame:
    """The number of rows by split, client and label in fold 0. A number's label is its quartile."""
    table, task = _read(run, "assignments", fold=0), run.summary.get("task")
    if task in ("regression", "survival"):
        if task == "survival":
            labels = pa.array((table["event"].to_numpy() == EVENT).astype(np.int64))
        else:
            labels = pa.array(quartiles(table["label"].to_numpy()))
        table = table.drop_columns("label").append_column("label", labels)
    rows = table.group_by(["split", "client", "label"])
    return rows.aggregate([([], "count_all")]).to_pandas().rename(columns={"count_all": "rows"})


class TestedRows:
    """The test rows of all a run's folds, by ascending id. No row is tested in two folds."""

    def __init__(self, run: Run) -> None:
        self._run = run
        tested = _read(run, "assignments", split="test").sort_by("row_id")
        self._ids, self._folds, self._clients = (
            tested[key].to_numpy() for key in ("row_id", "fold", "client")
        )
        self._labels = tested["label"].to_numpy()
        self._units = tested["group"].to_numpy() if "group" in tested.column_names else self._ids
        self.sites = tested["site"].to_numpy() if "site" in tested.column_names else None
        if self.sites is None and run.summary["settings"]["partition"]["name"] == "natural":
            self.sites = self._clients  # An earlier release stored no `site`.
        self.subgroups: dict[str, pd.Categorical] = {
            name.removeprefix(SUBGROUP): tested[name].to_pandas().array
            for name in tested.column_names
            if name.startswith(SUBGROUP)
        }

    def predictions(
        self, model: ModelId, column: str | None = None
    ) -> dict[Training, tuple[Predictions, np.ndarray]]:
        """For each fold, the model's answers and each row's client, or its subgroup in that column."""
        stored = _read(self._run, "predictions", model=model.label)
        at = np.searchsorted(self._ids, stored["row_id"].to_numpy())
        rows = self._rows(stored, self._units[at], self._labels[at])
        if self.sites is not None:
            rows = replace(rows, sites=self.sites[at])
        folds = self._folds[at]
        clients = (self._clients if column is None else self.subgroups[column].codes)[at]
        return {
            (seed_of(self._run), int(fold)): (rows.take(folds == fold), clients[folds == fold])
            for fold in np.unique(folds)
        }

    def _rows(self, stored: pa.Table, units: np.ndarray, labels: np.ndarray) -> Predictions:
        """Make `Predictions` from rows of predictions.parquet."""
        columns = {"label": labels}
        for name in {"prediction", "event"}.intersection(stored.column_names):
            columns[name] = stored[name].to_numpy()
        for name in {"probabilities", "risks"}.intersection(stored.column_names):
            columns[name] = pc.list_flatten(stored[name]).to_numpy().reshape(len(stored), -1)
        summary = self._run.summary
        threshold = summary["settings"]["threshold"]
        return Predictions.of_columns(units, columns, threshold, summary.get("horizon"))


class Scored(ABC):
    """The scores of one group, whatever they come from. Findings and sections read only this.

    `settings` counts the groups that are judged with it, such as the values of ε in a sweep.
    """

    def __init__(self, group: Group, settings: int = 1) -> None:
        self.group, self.settings = group, settings
        self._scores: dict[ModelId, Scores] = {}
        self._slopes: dict[ModelId, Score] = {}
        self.quotable: Container[str] | None = None
        """If set, the only sites whose names and figures a finding on all rows may give."""

    @abstractmethod
    def has(self, model: ModelId) -> bool:
        """Whether there are scores of this model."""

    @abstractmethod
    def _score(self, model: ModelId) -> Scores:
        """Compute a model's scores over all test rows."""

    @abstractmethod
    def predictions(self, model: ModelId = FEDERATED) -> dict[Training, Predictions]:
        """The predictions that curves are drawn from, where it `has_predictions`."""

    def name_of(self, model: ModelId) -> str:
        """What a table or a legend calls a model."""
        return self.group.model_name if self.group.is_frozen else MODELS[model]

    def has_predictions(self, model: ModelId) -> bool:
        """Whether curves of this model's predictions can be drawn."""
        return self.has(model)

    @cached_property
    @abstractmethod
    def sites(self) -> list[Part]:
        """Each client's scores, the largest client first."""

    @cached_property
    def subgroups(self) -> dict[str, list[Part]]:
        """Each subgroup's scores, by the column that defines it."""
        return {}

    @cached_property
    def periods(self) -> list[Part]:
        """Each fold's scores, for a split by time."""
        return []

    @property
    def has_learning_curves(self) -> bool:
        """Whether the federated model was scored during training."""
        return False

    @property
    @abstractmethod
    def has_sites(self) -> bool:
        """Whether a table's test rows come from several real sites, within which a model is then judged."""

    @abstractmethod
    def against_guess_within_sites(self) -> Scores:
        """The federated model's main metric within sites, and that of guessing by each site's outcomes."""

    @abstractmethod
    def slope_within_sites(self, model: ModelId) -> Score:
        """A model's calibration slope with an intercept for each site."""

    @cached_property
    def by_real_site(self) -> dict[str, Scores]:
        """The federated model's calibration at each real site that has scores, by the site's name."""
        return {site.name: site.scores[FEDERATED] for site in self.sites if site.scores}

    def joined_and_alone(self) -> tuple[Score, Score]:
        """The main metric of the federated model and of the clients' own, within all clients together."""
        metric = self.main_metric
        both = [
            site.scores
            for site in self.sites
            if site.has(metric)
            and math.isfinite((site.scores[FEDERATED][metric] - site.scores[LOCAL_ONLY][metric]).value)
        ]
        joined, alone = (mean_over_sites([site[model] for site in both]) for model in (FEDERATED, LOCAL_ONLY))
        return joined[metric], alone[metric]

    @cached_property
    def private(self) -> PrivateScores | None:
        """The scores that follow from the first run's noised sums, if it has any."""
        if not (folds := self.group.summary.get("private_scores")):
            return None
        table = self.group.runs[0].table("noised_sums")
        assert table is not None
        sums = [FoldSums.read(about, table) for about in folds]
        return PrivateScores(sums, self.group.task, self.group.settings["threshold"])

    @property
    def slope_metric(self) -> Metric:
        return VALUE_SLOPE if self.group.task == "regression" else SLOPE

    def scores(self, model: ModelId = FEDERATED) -> Scores:
        """A model's scores over all test rows."""
        if model not in self._scores:
            self._scores[model] = self._score(model)
        return self._scores[model]

    def estimate(self, metric: Metric, model: ModelId = FEDERATED) -> Estimate:
        return self.scores(model)[metric].estimate()

    def guess(self, metric: Metric) -> float:
        """The best score that can be had from the targets alone."""
        return self.scores()[metric.guessing].value

    def guessed_for(self, metric: Metric) -> str:
        """Name the rows that share one guess."""
        return "all rows"

    def margin(self, metric: Metric) -> float:
        """The least difference that matters."""
        if metric.higher_is_better is None:
            return 0.0
        if metric.higher_is_better:
            return MARGIN
        return (LOSS_MARGIN / 2 if metric.in_units else LOSS_MARGIN) * self.guess(metric)

    @cached_property
    def main_metric(self) -> Metric:
        """The metric that findings go by. Accuracy says little where one class holds most rows."""
        if self.group.metric != "auto":
            return METRICS[self.group.metric]
        if not self.group.classes:
            return plain_metric(self.group)
        return AUROC if self.group.by_risks else MACRO_F1 if self.guess(ACCURACY) > _LOPSIDED else ACCURACY


class ScoredFromRows(Scored):
    """A simulation's scores, from its stored predictions. So a run of any release has every metric."""

    def has(self, model: ModelId) -> bool:
        """Whether the runs trained this model."""
        if model == PERSONAL:
            return bool(self.group.settings["personal"] != "none")
        if model == LOCAL_ONLY:
            return bool(self.group.settings["alone"])
        return not self.group.scores(model).empty

    @property
    def has_learning_curves(self) -> bool:
        return not self.group.is_frozen

    @cached_property
    def _tested(self) -> list[TestedRows]:
        return [TestedRows(run) for run in self.group.runs]

    def predictions(self, model: ModelId = FEDERATED) -> dict[Training, Predictions]:
        return {key: rows for tested in self._tested for key, (rows, _) in tested.predictions(model).items()}

    def _score(self, model: ModelId) -> Scores:
        """Bootstrap a model's metrics from its stored predictions."""
        guesses = guessing_metrics() if model == FEDERATED else ()
        scores = model_scores(self.predictions(model), [*METRICS.values(), *guesses])
        if isinstance(loss := scores.get(LOSS), BootstrapScore):
            # Stored probabilities underflow where a model is sure and wrong; the stored loss does not.
            replicates = {
                key: loss.replicates[key] - loss.replicates[key][0] + stored
                for key, stored in self.group.scores(model)[LOSS.name].items()
                if math.isfinite(stored)
            }
            scores[LOSS] = replace(loss, replicates=replicates)
        return scores

    @cached_property
    def has_sites(self) -> bool:
        sites = self._tested[0].sites
        return (
            self.group.summary["data"]["kind"] == "table" and sites is not None and len(np.unique(sites)) > 1
        )

    def against_guess_within_sites(self) -> Scores:
        threshold = self.group.settings["threshold"]
        return against_site_guess(self.predictions(), self.scores(), self.main_metric, threshold)

    def slope_within_sites(self, model: ModelId) -> Score:
        if model not in self._slopes:
            self._slopes[model] = score_within_sites(self.predictions(model), self.slope_metric)
        return self._slopes[model]

    @cached_property
    def by_real_site(self) -> dict[str, Scores]:
        predictions, natural = self.predictions(), self.group.clients_are_sites
        sites, sizes = np.unique(np.asarray(self._tested[0].sites), return_counts=True)
        by_site = {}
        for site in sites[sizes >= FEWEST_IN_SITE]:
            at_site = {key: rows.take(rows.sites == site) for key, rows in predictions.items()}
            name = self.group.summary["client_names"][site] if natural else f"site {site}"
            tested = {key: rows for key, rows in at_site.items() if len(rows.labels)}
            by_site[name] = model_scores(tested, (), few_rows=True)
        return by_site

    def joined_and_alone(self) -> tuple[Score, Score]:
        joined, alone = {}, {}
        for tested in self._tested:
            federated = tested.predictions(FEDERATED)
            for key, (rows, clients) in tested.predictions(LOCAL_ONLY).items():
                all_rows, all_clients = federated[key]
                alone[key] = replace(rows, sites=clients)
                joined[key] = replace(all_rows, sites=all_clients).take(np.isin(all_clients, clients))
        return score_within_sites(joined, self.main_metric), score_within_sites(alone, self.main_metric)

    @cached_property
    def sites(self) -> list[Part]:
        return sorted(self._parts(self.group.summary["client_names"]), key=lambda site: -site.rows)

    @cached_property
    def subgroups(self) -> dict[str, list[Part]]:
        """Score the models in each subgroup, by the column that defines it."""
        return {
            column: self._parts(list(values.categories), column)
            for column, values in self._tested[0].subgroups.items()
        }

    @cached_property
    def periods(self) -> list[Part]:
        """Score the models in each fold's test period."""
        predictions = {
            model: {
                key: (rows, np.full(len(rows.labels), key[1]))
                for key, rows in self.predictions(model).items()
            }
            for model in filter(self.has, (FEDERATED, CENTRAL))
        }
        names = [f"period {fold + 1}" for fold in range(self.group.folds)]
        return score_parts(names, self.group.task, len(self.group.classes), predictions)

    def _parts(self, names: Sequence[str], column: str | None = None) -> list[Part]:
        """Score the models at each client, or in each subgroup of `column`."""
        predictions = {
            model: {
                key: both
                for tested in self._tested
                for key, both in tested.predictions(model, column).items()
            }
            for model in filter(self.has, (*MODELS, PERSONAL) if column is None else (FEDERATED, CENTRAL))
        }
        return score_parts(names, self.group.task, len(self.group.classes), predictions)


class ScoredAtSites(Scored):
    """The scores that real sites sent, or that a site keeps for its owner. There is no central model."""

    def __init__(self, group: Group, settings: int = 1) -> None:
        super().__init__(group, settings)
        self._binary, self._bins = len(group.classes) == 2, _risk_bins(group.runs[0])

    def has(self, model: ModelId) -> bool:
        trained = model == FEDERATED or (model == LOCAL_ONLY and bool(self.group.settings["alone"]))
        return trained and any(site.scores for site in self.sites)

    @cached_property
    def _real_sites(self) -> list[RealSite]:
        """Read the scores that the sites sent, with the largest site first."""
        summary, records = self.group.summary, _by_site(self.group.runs[0], "site_scores")
        numbered = {summary["client_names"].index(site["name"]): site for site in summary["sites"]}
        sites = read_sites(numbered, self.group.task, self._binary, records, self._bins)
        return sorted(sites, key=lambda site: -site.rows)

    @cached_property
    def sites(self) -> list[Part]:
        return list(self._real_sites)

    @cached_property
    def subgroups(self) -> dict[str, list[Part]]:
        records, bins = (
            _by_site(self.group.runs[0], name) for name in ("site_subgroup_scores", "subgroup_risk_bins")
        )
        return {} if records.empty else read_subgroups(self.group.task, self._binary, records, bins)

    def _score(self, model: ModelId) -> Scores:
        return overall_scores(self._real_sites, self._binary, self._bins) if model == FEDERATED else Scores()

    def predictions(self, model: ModelId = FEDERATED) -> dict[Training, Predictions]:
        return {ALL_FOLDS: rows_of_bins(self._bins)}

    def has_predictions(self, model: ModelId) -> bool:
        return model == FEDERATED and self._binary and not self._bins.empty

    def guessed_for(self, metric: Metric) -> str:
        return "all rows" if self._binary or metric is RMSE else "each site"

    @property
    def has_sites(self) -> bool:
        return self.group.owner is None

    def against_guess_within_sites(self) -> Scores:
        return mean_over_sites([site.sent for site in self._real_sites if site.sent])

    def slope_within_sites(self, model: ModelId) -> Score:
        if self._bins.empty:
            return self.against_guess_within_sites()[self.slope_metric]
        return score_within_sites(self.predictions(), SLOPE)


class ScoredPrivately(Scored):
    """The scores that follow from real sites' noised sums. No score of a site's own model leaves it."""

    @property
    def _private(self) -> PrivateScores:
        assert self.private
        return self.private

    def has(self, model: ModelId) -> bool:
        return model == FEDERATED and bool(self._private.overall)

    def _score(self, model: ModelId) -> Scores:
        return self._private.overall if model == FEDERATED else Scores()

    def predictions(self, model: ModelId = FEDERATED) -> dict[Training, Predictions]:
        return {}

    def has_predictions(self, model: ModelId) -> bool:
        return False

    @cached_property
    def sites(self) -> list[Part]:
        names = self.group.summary["client_names"]
        parts = [self._private.part(names[client], client) for client in self._private.clients]
        return sorted(parts, key=lambda site: -site.rows)

    @cached_property
    def subgroups(self) -> dict[str, list[Part]]:
        return self._private.subgroups

    @property
    def has_sites(self) -> bool:
        return True

    def against_guess_within_sites(self) -> Scores:
        return self._private.within_sites

    def slope_within_sites(self, model: ModelId) -> Score:
        """Average the sites' slopes, if those that have one hold most of the rows."""
        slope = self._private.within_sites[self.slope_metric]
        return (
            slope if 2 * slope.units > sum(site.rows for site in self.sites) else Scores()[self.slope_metric]
        )

    @cached_property
    def main_metric(self) -> Metric:
        """The usual metric, or the task's plain one where the sums do not give that."""
        usual = super().main_metric
        if usual in self.scores():
            return usual
        return AUROC if len(self.group.classes) == 2 else plain_metric(self.group)


def _risk_bins(run: Run) -> pd.DataFrame:
    """Read the sites' counts in bins of risk."""
    if (groups := run.table("risk_groups")) is not None:  # An earlier release stored means, in place of bins.
        flagged = np.rint(groups["flagged"] * groups["rows"])
        return groups.assign(low=groups["log_odds"], high=groups["log_odds"], flagged=flagged)
    return _by_site(run, "risk_bins")


def _by_site(run: Run, name: str) -> pd.DataFrame:
    """Read a table of what the sites sent; an empty one if none sent any."""
    return pd.DataFrame({"client": []}) if (table := run.table(name)) is None else table


Scoreboard = dict[Group, Scored]


def scoreboard(runs: Sequence[Run]) -> Scoreboard:
    """Group the runs, and give each group its scores."""
    return score_groups(group_runs(runs))


def score_groups(groups: Sequence[Group]) -> Scoreboard:
    """Give each group its scores. One with `folds=0` has no test rows, and is left out."""
    tested = [group for group in groups if group.folds]
    return {group: _scored(group, len(tested)) for group in tested}


def trained(board: Scoreboard) -> Scoreboard:
    """Leave out the frozen models, which neither noise nor a strategy or a partition can change."""
    return {group: scored for group, scored in board.items() if not group.is_frozen}


def _scored(group: Group, settings: int) -> Scored:
    if not group.at_sites:
        return ScoredFromRows(group, settings)
    return (ScoredPrivately if "private_scores" in group.summary else ScoredAtSites)(group, settings)


def compared_metrics(groups: Iterable[Group]) -> list[Metric]:
    """The few metrics that a figure of these groups shows: what their findings go by, and its companion."""
    groups = list(groups)
    if all(group.by_risks and group.classes for group in groups):
        return [AUROC, BRIER]
    named = {AUROC.name if group.by_risks else group.metric for group in groups}
    usual = (ACCURACY, MACRO_F1, R2, RMSE, C_INDEX, INTEGRATED_BRIER)
    return [metric for metric in tabled_metrics(groups) if metric.name in named or metric in usual]


def plain_metric(group: Group) -> Metric:
    """The score that every round of this task's history has, and that needs no units."""
    return {"regression": R2, "survival": C_INDEX}.get(group.task, ACCURACY)


def risk_metric(group: Group) -> Metric:
    """The metric that judges the risks themselves, where the main one judges their order."""
    return INTEGRATED_BRIER if group.task == "survival" else BRIER


def tabled_metrics(groups: Iterable[Group]) -> list[Metric]:
    """List the metrics for a table of these groups: those of scores.csv, and those of calibration."""
    tasks: dict[str, bool] = {}
    for group in groups:
        tasks[group.task] = tasks.get(group.task, True) and group.has_risks
    metrics = [
        metric
        for metric in METRICS.values()
        if metric in task_metrics(metric.task, tasks.get(metric.task, False))
    ]
    metrics = [metric for metric in metrics if metric.task in tasks]
    if "survival" in tasks:
        metrics += CALIBRATION[:3]
    if "regression" in tasks:
        metrics += VALUE_CALIBRATION[:3]
    return list(dict.fromkeys(metrics))
