"""The variables that Table 1 describes: how a client reads them, and how a study chooses their levels."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Query, Scope, When, listed_query
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.table_encoder import OneHot, Scaled
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.privacy.plan import Over
from fedsim.privacy.steps import BudgetSpent
from fedsim.stats.suppression import SMALLEST_CELL
from fedsim.store.records import storable
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.training.encode import EncodedFold

OTHER, GAP = "(other)", ""
"""The keys of the categories that are not listed, and of a missing value."""
MOST_LEVELS, MOST_OUTCOMES = 20, 10
_YES_OR_NO = {"0": "no", "1": "yes"}
_SDS_TO_BOUND = 4
_MOST_CODES = 3
"""A number with so few values is described by them. Its mean and SD would give their counts away."""


@storable
@dataclass(frozen=True)
class Variable:
    """A column, as a request names it: with the keys of its `levels`, or as a number if it has none.

    A number is summed as (x - centre) / scale. Under privacy that is cut off at ±1.
    """

    name: str
    levels: list[str]
    centre: float = 0.0
    scale: float = 1.0

    def scaled(self, local: LocalData) -> np.ndarray:
        """Read a number's scaled values, with NaN for a gap."""
        y = local.train.y
        if isinstance(local.task, Regression | Survival) and self.name == local.task.target:
            numbers = y if y.ndim == 1 else y[:, 0]
        else:
            assert local.table is not None
            columns = {column.name: column for column in local.table.columns if column.kind != "category"}
            numbers = columns[self.name].numbers(local.frame[self.name])
        with np.errstate(over="ignore"):
            return np.asarray((numbers - self.centre) / self.scale)

    def codes(self, local: LocalData) -> np.ndarray:
        """Find each row's place among the levels; -1 if it has none."""
        codes, keys = _categories(local, self.name)
        places = {key: place for place, key in enumerate(self.levels)}
        return np.array([places.get(key, places.get(OTHER, -1)) for key in keys], np.int64)[codes]


def require_variables(variables: Sequence[Variable]) -> None:
    """Refuse a request on which reading a variable could fail for some rows, and not for others."""
    for variable in variables:
        numbers = (variable.centre, variable.scale)
        plain = isinstance(variable, Variable) and all(type(key) is str for key in variable.levels)
        if not (plain and all(type(x) is float and math.isfinite(x) for x in numbers) and variable.scale > 0):
            raise BudgetSpent("a variable needs levels that are words, and a centre and a positive scale")


def _categories(local: LocalData, name: str) -> tuple[np.ndarray, Sequence[str]]:
    """Give codes and keys, so that row i has the category `keys[codes[i]]`."""
    assert local.table is not None
    columns = {column.name: column for column in local.table.columns}
    if name not in columns:
        return outcome_codes(local), [str(code) for code in range(len(outcome_names(local.task)) or 1)]
    if columns[name].kind == "category":
        return columns[name].categories(local.frame[name])  # type: ignore[return-value]
    values, codes = np.unique(columns[name].numbers(local.frame[name]) + 0.0, return_inverse=True)
    return codes, [GAP if math.isnan(value) else f"{value:.12g}" for value in values]


def outcome_names(task: Task | None) -> tuple[str, ...]:
    """Name the classes, or the ways in which follow-up ends. A regression has none."""
    if isinstance(task, Survival):
        return ("censored", *task.cause_names)
    return task.classes if isinstance(task, Classification) else ()


def outcome_columns(task: Task | None) -> tuple[str, ...]:
    """Name the outcomes by which Table 1 is split: none, where they are too many to read."""
    return names if len(names := outcome_names(task)) <= MOST_OUTCOMES else ()


def outcome_codes(local: LocalData) -> np.ndarray:
    """Give each row's place among the `outcome_names`, or 0 where there are none."""
    y = local.train.y
    if not outcome_names(local.task):
        return np.zeros(len(y), np.int64)
    return (y if y.ndim == 1 else y[:, 1]).astype(np.int64)


def patients_of(local: LocalData) -> np.ndarray:
    """Number each row's patient: its group, or else the row itself."""
    return np.arange(len(local.train)) if local.groups is None else local.groups


@listed_query
@dataclass(frozen=True)
class CommonCategories(Query):
    """Give, by column and key, the patients and the spelling of each category that enough patients have.

    A number is among the columns only if it has very few values.
    """

    name, when, over = "categories", When.ANALYSING, Over.ALL

    def run(self, local: LocalData, draws: np.random.Generator) -> dict[str, dict[str, list[Any]]]:
        assert local.table is not None
        answer = {}
        for name, kind in ((column.name, column.kind) for column in local.table.columns):
            if kind == "date" or (kind == "number" and local.frame[name].nunique() > _MOST_CODES):
                continue
            codes, keys = _categories(local, name)
            patients = pd.Series(patients_of(local)).groupby(np.array(keys, object)[codes]).nunique()
            spellings = local.spellings.get(name, {})
            answer[name] = {
                str(key): [int(count), spellings.get(str(key), key)]
                for key, count in patients.items()
                if key != GAP and count >= local.least
            }
        return answer

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        return 1 if scope.experiment.table_one and scope.fold == 0 and not scope.private else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "for Table 1, the counts of common categories, also of numbers with up to three values"


Categories = Mapping[str, Mapping[str, str]]
"""By column, each category's key and how the table spells it."""


def common_categories(answers: Sequence[Mapping[str, Mapping[str, Sequence[Any]]]]) -> Categories:
    """Choose each column's commonest categories from the clients' `CommonCategories`."""
    chosen = {}
    for name in (name for name in answers[0] if all(name in answer for answer in answers)):
        patients, spellings = Counter[str](), dict[str, str]()
        for answer in answers:
            for key, (count, spelling) in answer[name].items():
                patients[key] += count
                spellings.setdefault(key, spelling)
        commonest = sorted(patients, key=lambda key: (-patients[key], key))[:MOST_LEVELS]
        chosen[name] = {key: spellings[key] for key in commonest if patients[key] >= SMALLEST_CELL}
    return chosen


class Described(NamedTuple):
    """A variable with the `labels` of its levels. Under privacy only a `scaled` number has a mean."""

    variable: Variable
    labels: Sequence[str] = ()
    scaled: bool = True


def described_variables(encoded: EncodedFold, categories: Categories) -> list[Described]:
    """List the outcome and the study's features. Their scales come from a fold's `encoded` preparation.

    Under privacy a number's scale reaches to its declared bounds, or else to four SDs.
    """
    dataset, task = encoded.design.dataset, encoded.task
    assert isinstance(dataset.preparation, TablePreparation)
    parts = {part.column.name: part for part in getattr(encoded.encoder, "parts", ())}
    if encoded.private and not encoded.design.experiment.rounds:
        parts = {}  # A stored model's scales need not be those of these rows.
    described = _outcome_variables(encoded.design.dataset, task)
    for column in dataset.preparation.columns:
        name, part = column.name, parts.get(column.name)
        declared = dataset.preparation.public.get(name)
        spellings = {**dataset.spellings.get(name, {}), **categories.get(name, {})}
        has_codes = column.kind == "number" and 2 <= len(categories.get(name, ())) <= _MOST_CODES
        if column.kind == "yes/no":
            labels = spellings if spellings.keys() == _YES_OR_NO.keys() else _YES_OR_NO
            described.append(Described(Variable(name, [*_YES_OR_NO, GAP]), [labels["0"], labels["1"], GAP]))
        elif column.kind == "category" or (has_codes and not encoded.private):
            listed = declared.levels if encoded.private and isinstance(declared, OneHot) else None
            keys = sorted({*(listed or categories.get(name, ()))} - {GAP, OTHER}, key=_in_natural_order)
            names = [spellings.get(key, key) for key in keys]
            described.append(Described(Variable(name, [*keys, OTHER, GAP]), [*names, OTHER, GAP]))
        elif isinstance(declared, Scaled) and declared.limit < _SDS_TO_BOUND:
            described.append(Described(Variable(name, [], declared.centre, declared.limit * declared.scale)))
        elif isinstance(part, Scaled) and not part.squash:
            described.append(_around(name, part.centre, part.scale))
        else:
            described.append(Described(Variable(name, []), scaled=False))
    return described


def _outcome_variables(dataset: Dataset, task: Task) -> list[Described]:
    """Describe the classes, the number that is predicted, or the event and its time."""
    names, described = outcome_names(task), []
    if names:
        name = task.event if isinstance(task, Survival) else dataset.target
        described.append(Described(Variable(name, [str(code) for code in range(len(names))]), names))
    if isinstance(task, Regression | Survival) and task.bounds:
        described.append(_between(task.target, *task.bounds))
    elif isinstance(task, Survival):
        described.append(_between(task.target, 0, task.edges[-1]))
    elif isinstance(task, Regression):
        described.append(_around(task.target, task.centre, task.scale or 1.0))
    return described


def _between(name: str, low: float, high: float) -> Described:
    return Described(Variable(name, [], float(low + high) / 2, float(high - low) / 2))


def _around(name: str, mean: float, sd: float) -> Described:
    """Scale a number to round bounds that lie a few SDs from its mean."""
    step = 10.0 ** math.floor(math.log10(sd))
    low, high = (step * round((mean + side * _SDS_TO_BOUND * sd) / step) for side in (-1, 1))
    return _between(name, low, high) if high > low else Described(Variable(name, [], float(mean), float(sd)))


def _in_natural_order(key: str) -> tuple[float, str]:
    """Sort numbers by their value, and before words."""
    try:
        return np.nan_to_num(float(key), nan=math.inf), key
    except ValueError:
        return math.inf, key
