"""Data that are already in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedsim.data import limits
from fedsim.data.dataset import Dataset
from fedsim.data.doubts import Question, as_warnings
from fedsim.data.encoding.bounds import bounds_questions, check_bounds, declared_part
from fedsim.data.encoding.images import ImageEncoder, image_dataset
from fedsim.data.encoding.table_fitting import SCHEMA_NOTE, TablePreparation
from fedsim.data.encoding.unscaled import input_type, unscaled_dataset
from fedsim.data.lazy_rows import FromArray, LazyRows
from fedsim.data.outcome import Outcome, check_task
from fedsim.data.tables import roles
from fedsim.data.tables.cells import Column, finite
from fedsim.data.tables.checks import never_recorded
from fedsim.data.tables.outcome_guards import outcome_questions
from fedsim.data.tables.outliers import outlier_warnings
from fedsim.data.tables.site_units import Magnitude, constant_questions
from fedsim.data.tables.twins import groups_of_copies, twins_question
from fedsim.data.vocabulary import Tokenizer, token_names
from fedsim.errors import DataError, suggestion
from fedsim.validation import flag


@dataclass(frozen=True, eq=False)
class Arrays:
    """Numbers and their targets that are already in memory, for `Experiment(dataset=...)`.

    Unlike a `Table`, it keeps every column and asks no question: it takes your arrays as prepared, and warns.

    Parameters
    ----------
    x : array-like of shape (rows, features) or (rows, height, width)
        Numbers, with NaN for gaps; or grey images, as uint8 or with pixels from 0 to 1.
    y : array-like of shape (rows,)
        Each row's class, number or time. Classes are taken in sorted order.
    sites : array-like of shape (rows,), default=None
        Each row's site. It sets the clients.
    groups : array-like of shape (rows,), default=None
        Each row's group, such as its patient. A group stays in one fold and on one client.
    test : array-like of bool of shape (rows,), default=None
        True for the rows of a fixed test set, which `folds=1` uses.
    features : sequence of str, default=None
        The names of the columns of `x`. None takes a DataFrame's own, or else "x0", "x1", ...
    bounds : mapping, default=None
        By feature, a public `[low, high]`, which privacy uses for scaling at no cost in ε. The target's is
        under "y".
    task : {"auto", "classification", "regression", "survival"}, default="auto"
        What is predicted. "auto" reads a `y` of many different numbers as regression, except for images.
    event : array-like of bool of shape (rows,), default=None
        For survival, whether the time `y` ended in the event, or was censored.
    horizon : float, default=None
        For survival, the time by which risks are predicted, as in `Table`.
    scale : bool, default=True
        False takes rows of any shape, such as colour images or tokens, and hands them to the model as they
        are: integers as integers, and all else as float32. A large `numpy.memmap` is read as it is needed.
    vocabulary : tokenizer, mapping or sequence of str, default=None
        For rows of tokens, with `scale=False`: a tokenizer, each token's number, or the tokens in order.
        Explanations then name them.

    Examples
    --------
    >>> import fedsim
    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=(200, 3))
    >>> data = fedsim.Arrays(x, x.sum(axis=1) > 0, sites=["north", "south"] * 100)
    >>> run = fedsim.run(fedsim.Experiment(dataset=data, folds=1, rounds=2, explain=None, report=False))
    >>> run.summary["features"], run.summary["client_names"]
    (['x0', 'x1', 'x2'], ['north', 'south'])
    """

    x: ArrayLike
    y: ArrayLike
    sites: ArrayLike | None = None
    groups: ArrayLike | None = None
    test: ArrayLike | None = None
    features: Sequence[str] | None = None
    bounds: Mapping[str, Sequence[float]] | None = None
    task: str = "auto"
    event: ArrayLike | None = None
    horizon: float | None = None
    scale: bool = True
    vocabulary: Tokenizer | Mapping[str, int] | Sequence[str] | None = None
    name: ClassVar[str] = "arrays"

    def __post_init__(self) -> None:
        """Check the options, and that each array has one value for every row of `x`."""
        check_bounds(self.bounds)
        if not flag("scale", self.scale) and set(self.bounds or ()) - {"y"}:
            raise DataError("Arrays with scale=False scales nothing, so only 'y' can have bounds.")
        check_task(self.task, self.event is not None, self.horizon)
        shape = self._values().shape
        if self.vocabulary is not None and (
            self.scale or len(shape) != 2 or self._values().dtype.kind not in "iu"
        ):
            raise DataError(
                "Arrays takes a vocabulary only for integers of the shape (rows, tokens), with scale=False."
            )
        for key in ("y", "sites", "groups", "test", "event"):
            given = getattr(self, key)
            if (given is not None or key == "y") and np.shape(given) != shape[:1]:
                raise DataError(
                    f"Arrays needs one value of {key} for each of the {shape[0]} rows of x, and {key} has "
                    f"shape {tuple(np.shape(given))}."
                )
        if self.test is not None and set(np.unique(self.test).tolist()) != {False, True}:
            raise DataError("Arrays needs test to be True for the test rows and False for the others.")

    def _values(self) -> np.ndarray:
        """Give `x` as an array of numbers, after checking its shape."""
        try:
            x = np.asarray(self.x)
            x = x if x.dtype.kind in "biuf" else x.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"Arrays needs numbers in x ({error}). For other columns use fedsim.Table."
            ) from None
        if not self.scale and x.ndim > 1 and x.size:
            return x
        x = x[:, 0] if x.ndim == 4 and x.shape[1] == 1 else x
        if x.ndim not in (2, 3) or not x.size:
            raise DataError(
                "Arrays needs x of shape (rows, features), or (rows, height, width) for grey images; not "
                f"{x.shape}. Rows of any other shape need scale=False."
            )
        return x

    def load(self, seed: int, clients: int | None) -> Dataset:
        """Make a data set of the arrays: a table, grey images, or rows that stay unscaled."""
        event = None if self.event is None else "event"
        frame = pd.DataFrame({key: _complete(key, getattr(self, key)) for key in ("y", event) if key})
        declared = self.scale and self._values().ndim == 3 and self.task == "auto" and event is None
        ends = (self.bounds or {}).get("y")
        outcome = Outcome(frame, "y", self.task, event, self.horizon, (), declared, ends)
        task, targets, doubts = outcome.read()
        groups = None if self.groups is None else roles.read_groups(pd.Series(np.asarray(self.groups)))
        sites: np.ndarray | None = None
        site_names: tuple[str, ...] = ()
        if self.sites is not None:
            sites, site_names = roles.read_sites(_complete("sites", self.sites), groups, doubts)
        test = None if self.test is None else np.array(self.test, bool)
        if test is not None and groups is not None and np.intersect1d(groups[test], groups[~test]).size:
            raise DataError(
                "Arrays has groups with rows both in and out of test. Keep each group on one side."
            )
        shared: dict[str, Any] = {"sites": sites, "site_names": site_names, "groups": groups, "test": test}
        x = self._values()
        if not self.scale:
            lazy = LazyRows(FromArray(x), np.arange(len(x)), x.shape[1:], input_type(x.dtype)).checked()
            names = self._features(x.shape[1]) if x.ndim == 2 else None
            if names is None and self.features is not None:
                raise DataError("Arrays takes features only where x has the shape (rows, features).")
            if self.vocabulary is not None:
                shared["vocabulary"] = token_names(self.vocabulary, lazy.extremes)
            return unscaled_dataset(
                self.name, lazy, targets, task, names, warnings=as_warnings(doubts), **shared
            )
        if x.ndim == 3:
            pixels, encoder = _images(x)
            return image_dataset(
                self.name, pixels, targets, task, encoder, warnings=as_warnings(doubts), **shared
            )
        limits.check_shape("x", *x.shape)
        columns = {name: Column(name, "number") for name in self._features(x.shape[1])}
        bounds = {str(name): ends for name, ends in (self.bounds or {}).items()}
        for name in bounds.keys() - columns.keys() - {"y"}:
            raise DataError(f"Arrays has no feature '{name}' (bounds). {suggestion(name, columns)}")
        if np.isinf(x).any():
            raise DataError("Arrays has infinite values in x. Replace them, with NaN if they are unknown.")
        public = {
            name: declared_part(columns[name], ends) for name, ends in bounds.items() if name in columns
        }
        rows = pd.DataFrame(finite(x.astype(np.float64)), columns=list(columns))
        doubts += [*bounds_questions(public, rows), *outcome_questions("y", task, rows, targets)]
        if sites is not None:
            doubts += never_recorded(rows, sites, site_names)
            doubts += _constant_at_a_site(rows, sites, site_names)
        if (joined := groups_of_copies(rows, targets, sites, groups)) is not None:
            doubts.append(twins_question("y", groups, joined))
        far = outlier_warnings({name: rows[name].to_numpy() for name in rows})
        return Dataset(
            name=self.name,
            rows=rows,
            targets=targets,
            task=task,
            features=tuple(columns),
            ids=np.arange(len(x), dtype=np.int64),
            preparation=TablePreparation(tuple(columns.values()), public, SCHEMA_NOTE, cuts_outliers=True),
            warnings=(*as_warnings(doubts), *far),
            **shared,
        )

    def _features(self, count: int) -> list[str]:
        """Give the names of the `count` columns of `x`."""
        given = getattr(self.x, "columns", None) if self.features is None else self.features
        stem = "x" if self.vocabulary is None else "position "
        names = (
            [f"{stem}{place}" for place in range(count)] if given is None else [str(name) for name in given]
        )
        if len(names) != count or len(set(names)) != count:
            raise DataError(f"Arrays needs {count} different names in features, one for each column of x.")
        return names


def _constant_at_a_site(rows: pd.DataFrame, sites: np.ndarray, site_names: tuple[str, ...]) -> list[Question]:
    """Find the columns that have one value throughout a site, and vary elsewhere."""
    positions = {site: np.flatnonzero(sites == number) for number, site in enumerate(site_names)}
    questions: list[Question] = []
    for name in rows:
        values = rows[name].to_numpy()
        questions += constant_questions(
            name, {site: Magnitude.of(values[at]) for site, at in positions.items()}
        )
    return questions


def _complete(key: str, given: Any) -> pd.Series:
    """Give an argument as a Series, and refuse missing values in it."""
    cells = pd.Series(np.asarray(given))
    gaps = roles.missing_labels(cells, declared=False) if key == "y" else roles.missing(cells)
    if gaps.any():
        raise DataError(
            f"Arrays has missing values in {key} (the first in row {gaps.argmax()}). Drop those rows."
        )
    return cells


def _images(x: np.ndarray) -> tuple[np.ndarray, ImageEncoder]:
    """Check grey images, and give their pixels and their encoder.

    The pixels' range follows from their type, and not from the rows, so privacy pays nothing for it.
    """
    full = 255 if x.dtype == np.uint8 else 1
    if not 0 <= x.min() <= x.max() <= full:
        raise DataError(
            f"Arrays needs images as uint8, or with pixels from 0 to 1; these run from {x.min()} to "
            f"{x.max()}."
        )
    pixels = x.astype(np.uint8 if full == 255 else np.float32, order="C")
    return pixels, ImageEncoder(x.shape[1], x.shape[2], full, mean=0.5, sd=0.5)
