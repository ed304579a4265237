"""A stored run. Opening one runs no code from it."""

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedsim.errors import SettingsError, StoreError, suggestion
from fedsim.models.family import Model, ModelSpec
from fedsim.runtime.progress import notice
from fedsim.settings.families import family_of
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.store.files import read_json, read_table
from fedsim.store.folder import REMEDY, SUMMARY, checked_file, read_summary, was_edited
from fedsim.store.records import read_weights
from fedsim.store.upgrade import upgraded_privacy, upgraded_summary
from fedsim.tasks.registry import stored_task
from fedsim.tasks.task import Task
from fedsim.types import FEDERATED, ArrayDict

if TYPE_CHECKING:
    from torch import nn

FORMAT = 1
ALL = "all"
"""In place of a fold: the final model."""
DONE = ("computed", "complete")
AGREEMENT_COLUMNS = ["fold", "comparison", "metric", "mean", "median"]


class Run:
    """The results in one run folder, as `run` and `load` return them.

    In its tables, "MF" is the federated model, "MC" the central one, and "alone" a client's local-only model.
    Folds and clients count from 0, and rounds from 1. docs/files.md describes every table.

    Parameters
    ----------
    folder : path
        A run's folder: the one that holds `summary.json`.

    Attributes
    ----------
    folder : Path
        The run's folder.
    summary : dict
        `summary.json`: the `settings` that the run took, its `features`, `classes`, `client_names`,
        `warnings` and `timings`, and more.

    Examples
    --------
    >>> import fedsim
    >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
    >>> run.summary["classes"], run.summary["settings"]["clients"]
    (['benign', 'malignant'], 4)
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not (self.folder / SUMMARY).is_file():
            raise StoreError(
                f"{self.folder} is not a run folder: it has no {SUMMARY}. If it was one: {REMEDY}"
            )
        self.summary = read_summary(self.folder)
        if self.summary.get("format") != FORMAT:
            raise StoreError(
                f"{self.folder} has format {self.summary.get('format')}, and this fedsim reads format "
                f"{FORMAT}. Upgrade fedsim."
            )
        if failure := self.summary.get("failure"):
            raise StoreError(f"The run in {self.folder} is unfinished, since it failed. {failure}")
        if self.summary.get("status") not in DONE:
            raise StoreError(f"The run in {self.folder} is unfinished. Run its command again to resume it.")
        if was_edited(self.summary):
            notice(f"Warning: {self.folder / SUMMARY} was changed after it was written.")
        try:
            self.summary = upgraded_summary(self.summary)
        except KeyError as error:
            raise StoreError(f"{self.folder / SUMMARY} lacks {error}. {REMEDY}") from error

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self.folder.resolve() == other.folder.resolve()

    def __hash__(self) -> int:
        return hash(self.folder.resolve())

    def table(self, name: str) -> pd.DataFrame | None:
        """Read one of the run's stored tables.

        Parameters
        ----------
        name : str
            Its file's name without the suffix, such as "predictions" or "shap".

        Returns
        -------
        DataFrame or None
            The table, or None if this run has none of that name.

        Raises
        ------
        FedsimError
            If its file was deleted, does not match its checksum, or was withheld from a copy for sharing.

        Examples
        --------
        >>> import fedsim
        >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
        >>> len(run.table("predictions").query("model == 'MF'")), run.table("shap")
        (569, None)
        """
        files = [*self.summary["tables"], *self.summary.get("withheld", ())]
        file = next((file for file in files if file.rpartition(".")[0] == name), None)
        return None if file is None else self._table(file)

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The models' scores on the test rows.

        Returns
        -------
        DataFrame
            A row for each `fold` and `model`, with the task's metrics. Of classes these include
            `accuracy`, `f1_macro` and `loss`, which is the unweighted cross-entropy.

        Examples
        --------
        >>> import fedsim
        >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
        >>> sorted(zip(run.scores.fold, run.scores.model))
        [(0, 'MC'), (0, 'MF'), (1, 'MC'), (1, 'MF')]
        """
        return self._table("scores.csv") if self.summary["settings"]["folds"] else pd.DataFrame()

    @cached_property
    def history(self) -> pd.DataFrame:
        """The course of each training.

        Returns
        -------
        DataFrame
            A row for each `fold`, `model` and `round`, with the test scores, the validation scores,
            `train_loss` (not under privacy), the number of `clients` that replied, `bytes_up` and
            `bytes_down`. For "MC" a round is an epoch.

        Examples
        --------
        >>> import fedsim
        >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
        >>> run.history.query("fold == 0 and model == 'MF'")["round"].tolist()
        [1, 2, 3]
        """
        trained = self.summary["settings"]["folds"] and self.summary["settings"]["rounds"]
        return (
            self._table("history.csv")
            if trained or "history.csv" in self.summary["tables"]
            else pd.DataFrame()
        )

    @cached_property
    def agreement(self) -> pd.DataFrame:
        """How closely the models' explanations agree.

        Returns
        -------
        DataFrame
            A row for each `fold`, `comparison` and `metric`, with its `mean` and `median` over the explained
            rows. Empty where explanations were off.

        Examples
        --------
        >>> import fedsim
        >>> explain = fedsim.Explain(rows=20, floors=False)
        >>> run = fedsim.run(fedsim.Experiment(folds=1, rounds=2, explain=explain, report=False))
        >>> run.agreement.pivot(index="comparison", columns="metric", values="mean").empty
        False
        """
        stored = self.table("agreement")
        return pd.DataFrame(columns=AGREEMENT_COLUMNS) if stored is None else stored

    @cached_property
    def privacy(self) -> dict[str, Any]:
        """The guarantee that the federated model has.

        Returns
        -------
        dict
            `privacy.json`: the `mechanism` ("none" without privacy), `epsilon_spent`, `delta`, the
            `statement` in words, what is `not_covered`, each client's `ledger`, and more.

        Examples
        --------
        >>> import fedsim
        >>> privacy = fedsim.Privacy(epsilon=2)
        >>> experiment = fedsim.Experiment(privacy=privacy, folds=1, rounds=2, explain=None, report=False)
        >>> guarantee = fedsim.run(experiment).privacy
        >>> guarantee["mechanism"], guarantee["epsilon_spent"] <= 2
        ('gaussian', True)
        """
        return upgraded_privacy(read_json(self._file("privacy.json")))

    def model(
        self, fold: int | str | None = None, name: str = FEDERATED.name, *, factory: Any = None
    ) -> "nn.Module":
        """Load one of the trained models.

        Parameters
        ----------
        fold : int, "all" or None, default=None
            The fold that the model trained in, or "all" for a table's final model, which trained on all rows.
            Under an ε that is fold 0's, unless `folds=0`. None is fold 0, if there is one.
        name : str, default="MF"
            "MF", "MC" or, for a client that trained by itself, "alone0", "alone1", ...
        factory : callable, Plugin or None, default=None
            For a model of your own, its class or function again, with the same arguments: opening a run
            imports no code.

        Returns
        -------
        torch.nn.Module
            The model, on the CPU and in evaluation mode. It takes scaled rows; `predict` takes raw ones.

        Examples
        --------
        >>> import fedsim
        >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
        >>> import torch
        >>> run.model(fold=1, name="MC")(torch.zeros(5, 30)).shape
        torch.Size([5, 1])
        """
        if fold is None:
            fold = 0 if self.summary["settings"]["folds"] else ALL
        model, weights = self._stored_model(self._fold_of(fold, name), name, factory)
        return model.restored(weights)

    def predict(
        self,
        table: Any,
        fold: int | str | None = None,
        name: str = FEDERATED.name,
        *,
        factory: Any = None,
        site: str | None = None,
    ) -> np.ndarray:
        """Predict raw rows with a trained model. The rows are scaled as in its training.

        Parameters
        ----------
        table : DataFrame, path or array-like
            For a table, its features as a DataFrame or a file, in any order, or as an array in the order of
            `summary["features"]`. For images, an array of shape (rows, height, width).
        fold : int, "all" or None, default=None
            The fold that the model trained in, or "all" for a table's final model, which trained on all rows.
            None takes the final model where the run has one, and else fold 0's.
        name : str, default="MF"
            "MF", "MC" or, for a client that trained by itself, "alone0", "alone1", ...
        factory : callable, Plugin or None, default=None
            For a model of your own, its class or function again, with the same arguments: opening a run
            imports no code.
        site : str or None, default=None
            For a GLM with an intercept for each site, the site of all these rows. None takes the table's
            column of sites. Rows of a site that the model does not know get the mean of the sites.

        Returns
        -------
        ndarray of shape (rows, classes) or (rows,)
            Of classes, the probabilities, in the order of `summary["classes"]`. Of a number, its value. Of
            survival, the risk of the event by `summary["horizon"]`. A row that lacks a value which every
            training row had gets NaN, with a warning.

        Examples
        --------
        >>> import fedsim
        >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
        >>> from sklearn.datasets import load_breast_cancer
        >>> run.predict(load_breast_cancer(as_frame=True).data.head(3)).argmax(axis=1).tolist()
        [1, 1, 1]
        """
        from fedsim.data.encoding.new_rows import model_inputs

        fold = self._fold_of(fold, name)
        rows = model_inputs(table, self._about(fold, name)["encoder"], self.summary, site)
        model, weights = self._stored_model(fold, name, factory)
        unknown = np.isnan(rows).any(axis=tuple(range(1, rows.ndim)))
        predictions = self._task(fold, name).predict(model.outputs(weights, np.nan_to_num(rows)))
        predictions[unknown] = np.nan
        return predictions

    @cached_property
    def _stems(self) -> set[str]:
        """The names of the stored models' files, without their suffix."""
        files = [*(self.folder / "models").glob("*"), *map(Path, self.summary["checksums"])]
        return {file.stem for file in files if file.parent.name == "models"}

    def _fold_of(self, fold: int | str | None, name: str) -> int | str:
        """Find the fold of the final model, where that is asked for or no fold is."""
        if fold not in (None, ALL):
            return fold
        settings = self.summary["settings"]
        is_first_fold = settings["privacy"]["mechanism"] != "none" or settings["rounds"] == 0 or fold is None
        return 0 if is_first_fold and f"fold{ALL}-{name}" not in self._stems and settings["folds"] else ALL

    def _stored_model(self, fold: int | str, name: str, factory: Any) -> tuple[Model, ArrayDict]:
        """Rebuild a stored model, and read its weights."""
        from fedsim.data.encoding.stored import encoder_from_json

        about = self._about(fold, name)
        if factory is None:
            if about["model"] not in BUILT_IN["model"]:
                raise SettingsError(
                    f"This run trained a model of your own ({about['model']}), and opening a run imports no "
                    "code. Pass its class or function as factory=."
                )
            factory = Plugin(about["model"], **about["arguments"])
        spec = ModelSpec(
            self._task(fold, name),
            tuple(about["input_shape"]),
            encoder=encoder_from_json(about["encoder"]),
            dtype=about["encoder"].get("dtype", "float32"),
        )
        model = family_of(Plugin.of(factory)).build(spec, np.random.default_rng(0))
        return model, read_weights(self._file(f"models/fold{fold}-{name}.safetensors"))

    def _file(self, file: str) -> Path:
        """Return the path of one of the run's files, after checking its checksum."""
        return checked_file(self.folder, self.summary, file)

    def _table(self, file: str) -> pd.DataFrame:
        """Read a stored table, and refuse one that is damaged."""
        table = read_table(self._file(file))
        if file not in self.summary["checksums"]:  # Then only its shape can show damage.
            folds = self.summary["settings"]["folds"] if file in ("scores.csv", "history.csv") else None
            if table.shape[1] < 2 or (folds and len(set(table.get("fold", ()))) != folds):
                raise StoreError(f"{self.folder / file} lacks columns or folds that the run wrote. {REMEDY}")
        return table

    def _task(self, fold: int | str, name: str) -> Task:
        """Rebuild the fitted task of a stored model."""
        return stored_task(self._about(fold, name).get("task", self.summary))

    def _about(self, fold: int | str, name: str) -> dict[str, Any]:
        """Read the description that is stored beside a model's weights."""
        if "withheld" in self.summary:
            raise StoreError(
                f"{self.folder} is a copy for sharing, which holds no model. Use the original run."
            )
        stem = f"fold{fold}-{name}"
        if stem not in (stems := self._stems):
            names = sorted(stored.partition("-")[2] for stored in stems if stored.startswith(f"fold{fold}-"))
            last = self.summary["settings"]["folds"] - 1
            folds = f"Its folds count from 0 to {last}." if last >= 0 else 'It has only fold="all".'
            hint = suggestion(name, names) if names else folds
            raise SettingsError(f"This run has no model '{name}' in fold {fold}. {hint}")
        return read_json(self._file(f"models/{stem}.json"))


def load(folder: str | os.PathLike[str]) -> Run:
    """Open a stored run. No code from the folder is run.

    Parameters
    ----------
    folder : path
        A run's folder: the one that holds `summary.json`.

    Returns
    -------
    Run
        The stored results.

    Raises
    ------
    FedsimError
        If the folder holds no run, an unfinished one, or one of a later format.

    Examples
    --------
    >>> import fedsim
    >>> run = fedsim.run(fedsim.Experiment(folds=2, rounds=3, explain=None, report=False))
    >>> fedsim.load(run.folder).scores.equals(run.scores)
    True
    """
    return Run(folder)
