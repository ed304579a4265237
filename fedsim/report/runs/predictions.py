"""A run's stored assignments and predictions, which can hold millions of lines, and their scores."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedsim.errors import StoreError
from fedsim.report.runs.groups import seed_of
from fedsim.results import Run
from fedsim.stats.resampling import Predictions, Training
from fedsim.store.folder import checked_file
from fedsim.tasks.regression import quartiles
from fedsim.types import SUBGROUP, ModelId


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
