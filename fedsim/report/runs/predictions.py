"""A run's stored assignments and predictions, which can hold millions of lines, and their scores."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedsim.errors import StoreError
from fedsim.report.runs.groups import seed_of
from fedsim.results import Run
from fedsim.stats.resampling import Predictions, Score, Training, resample
from fedsim.store.folder import checked_file
from fedsim.tasks import metrics as known
from fedsim.tasks.metrics import Metric
from fedsim.tasks.regression import quartiles
from fedsim.types import SUBGROUP, ModelId

ByTraining = Mapping[Training, Predictions]
CALIBRATION = (known.SLOPE, known.MEAN_RISK, known.OBSERVED, known.EXCESS_RISK)
VALUE_CALIBRATION = (known.VALUE_SLOPE, known.MEAN_PREDICTION, known.MEAN_VALUE, known.BIAS)
_ALL_FOLDS = -1
_FEWEST_FOLLOWED = 10


class Scores(dict[Metric, Score]):
    """A metric that does not fit the rows has no value, so that one table can hold several tasks."""

    def __missing__(self, metric: Metric) -> Score:
        return Score({}, 0, 0, metric.range)


def _read(run: Run, name: str, **equal: Any) -> pa.Table:
    path = checked_file(run.folder, run.summary, f"{name}.parquet")
    try:
        return pq.read_table(path, filters=[(column, "==", value) for column, value in equal.items()])
    except (OSError, pa.ArrowException) as error:
        raise StoreError(f"Cannot read {path}: {error}. Remove the run's folder and run it again.") from error


def first_fold(run: Run) -> pd.DataFrame:
    """The number of rows by split, client and label in fold 0. A number's label is its quartile."""
    table, task = _read(run, "assignments", fold=0), run.summary.get("task")
    if task in ("regression", "survival"):
        labels = table["event"] if task == "survival" else pa.array(quartiles(table["label"].to_numpy()))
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
        folds, clients = (
            self._folds[at],
            (self._clients if column is None else self.subgroups[column].codes)[at],
        )
        return {
            (seed_of(self._run), int(fold)): (rows.take(folds == fold), clients[folds == fold])
            for fold in np.unique(folds)
        }

    def _rows(self, stored: pa.Table, units: np.ndarray, labels: np.ndarray) -> Predictions:
        columns = {"label": labels}
        for name in {"prediction", "event"}.intersection(stored.column_names):
            columns[name] = stored[name].to_numpy()
        for name in {"probabilities", "risks"}.intersection(stored.column_names):
            columns[name] = pc.list_flatten(stored[name]).to_numpy().reshape(len(stored), -1)
        summary = self._run.summary
        threshold = summary["settings"]["threshold"]
        return Predictions.of_columns(units, columns, threshold, summary.get("horizon"))


def resampled_scores(predictions: ByTraining, metrics: Iterable[Metric], few_rows: bool = False) -> Scores:
    """Those of the metrics that fit. With `few_rows`, folds are pooled wherever the metric allows it."""
    pooled = _pooled(predictions)
    fewest = min(pooled.values(), key=lambda rows: len(rows.labels))
    units = len(np.unique(fewest.units))
    events = len(np.unique(fewest.units[fewest.informative]))
    whole = {key: resample(rows) for key, rows in pooled.items()}
    apart = cache(lambda: {key: resample(rows) for key, rows in predictions.items()})
    scores = Scores()
    for metric in filter(lambda metric: metric.fits(fewest), metrics):
        parts = whole if metric.folds == "pooled" or (few_rows and metric.folds == "either") else apart()
        lines = {key: line for key, each in parts.items() if math.isfinite((line := metric.of(each))[0])}
        rows = min(map(metric.share_of, whole.values())) if metric.share_of else None
        scores[metric] = Score(lines, units, events, metric.range, metric.coarse, rows, metric.in_units)
    return scores


def as_two_classes(predictions: ByTraining) -> ByTraining:
    """What the calibration of risks is judged on.

    Of many classes: was the likeliest right, and how sure was the model? Of survival: had the event happened
    by the horizon? Rows that were censored before it are left out, and the others weighted to stand for them.
    """
    first = next(iter(predictions.values()))
    if first.task == "survival":
        return _at_horizon(predictions)
    if first.confidence is None:
        return predictions
    return {
        key: _yes_or_no(rows.units, rows.labels == rows.predicted, np.asarray(rows.confidence))
        for key, rows in predictions.items()
    }


def _yes_or_no(units: np.ndarray, happened: np.ndarray, risks: np.ndarray) -> Predictions:
    risks = np.clip(risks, 1e-7, 1 - 1e-7)
    return Predictions.of(units, happened.astype(np.int64), np.log(np.stack([1 - risks, risks], axis=1)))


def _at_horizon(predictions: ByTraining) -> ByTraining:
    """A seed's folds become one, so that censoring is estimated from all their rows.

    No row is kept where censoring left only a few to stand for all.
    """
    found = {}
    for key, rows in _pooled(predictions).items():
        happened, weights = (each[:, 0] for each in rows.outcomes_by(np.array([rows.horizon])))
        if not (weights > 0).all() and np.sum(~happened & (weights > 0)) < _FEWEST_FOLLOWED:
            weights = np.zeros(len(weights))
        found[key] = replace(_yes_or_no(rows.units, happened, rows.predicted), weights=weights).take(
            weights > 0
        )
    return found


def _pooled(predictions: ByTraining) -> dict[Training, Predictions]:
    return {
        (seed, _ALL_FOLDS): Predictions.joined([rows for key, rows in predictions.items() if key[0] == seed])
        for seed in dict.fromkeys(seed for seed, _ in predictions)
    }


def model_scores(predictions: ByTraining, metrics: Iterable[Metric], few_rows: bool = False) -> Scores:
    """The metrics that fit, and those of calibration for any task."""
    scores = resampled_scores(predictions, [*metrics, *VALUE_CALIBRATION, known.VALUE_SD], few_rows)
    missing = [metric for metric in CALIBRATION if metric not in scores and known.BIAS not in scores]
    if missing and (
        two := {key: rows for key, rows in as_two_classes(predictions).items() if len(rows.labels)}
    ):
        scores |= resampled_scores(two, missing, few_rows)
        if next(iter(predictions.values())).task == "survival":
            scores |= _expected(predictions, scores[known.OBSERVED])
    return scores


def _expected(predictions: ByTraining, observed: Score) -> dict[Metric, Score]:
    """Every row has a predicted risk, censored or not, so their mean needs no weights."""
    whole = {key: resample(rows) for key, rows in _pooled(predictions).items() if key in observed.lines}
    mean = replace(observed, lines={key: each.mean(each.rows.predicted) for key, each in whole.items()})
    return {known.MEAN_RISK: mean, known.EXCESS_RISK: mean - observed}
