"""Finding a column that names each row's person, where a person has several rows."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.tables.cells import Values
from fedsim.data.tables.guards import FEW_CODES, is_named_id, names_a_person
from fedsim.runtime.seeds import generator

_FEWEST_PERSONS = 10
_MOST_ROWS_EACH = 50
_FEWEST_PAIRS, _MOST_PAIRS = 30, 5000
_FEWEST_ALIKE, _MOST_COMPARED, _MOST_CANDIDATES = 3, 12, 10
_LONGEST_EXACT = 2.0**53


def person_questions(
    cells: pd.DataFrame,
    identifiers: Collection[str],
    unnamed: Sequence[str],
    rows: pd.DataFrame,
    sites: np.ndarray | None,
    groups: np.ndarray | None,
) -> Iterator[Question]:
    """Ask about an id that repeats, unless the `groups` already keep its rows together.

    Any of the `cells` may be one by its name, also one that is dropped: its rows are no less alike. So
    may the `identifiers` that were left out. The `unnamed` columns may be one because rows that share a value
    are alike in the features, `rows`.
    """
    for name in (*filter(names_a_person, cells.columns), *filter(is_named_id, identifiers)):
        persons = _persons(cells[name], sites)
        # Counted over all sites, since two codes at each of many sites are no persons.
        if cells[name].nunique() >= _FEWEST_PERSONS and (shared := _rows_split(persons, groups)):
            yield _question(name, "is named like an id", shared)
            return
    first = np.arange(len(rows)) if groups is None else np.unique(groups, return_index=True)[1]
    candidates = {name: _persons(cells[name], sites) for name in unnamed[:_MOST_CANDIDATES]}
    for name in sorted(candidates, key=lambda name: -candidates[name].max()):
        others = [other for other in rows.columns[: _MOST_COMPARED + 1] if other != name]
        if _are_alike(candidates[name][first], rows[others].iloc[first]):
            sign = "may be a person's id, since rows with one value of it are alike in most columns"
            yield _question(name, sign, _rows_split(candidates[name], groups))
            return


def may_name_persons(distinct: int, rows: int) -> bool:
    """Tell whether so many different values could be the ids of persons with several rows."""
    return max(FEW_CODES, rows / _MOST_ROWS_EACH) <= distinct <= rows - _FEWEST_PAIRS


def rounded_id_questions(name: str, cells: pd.Series) -> Iterator[Question]:
    """Ask about a group column whose ids have lost digits, so that several persons share one."""
    if cells.dtype.kind == "f":
        rounded = bool((cells.abs() > _LONGEST_EXACT).any())
    else:
        sample = cells.iloc[:1000].astype(str)
        rounded = bool(sample.str.fullmatch(r"\d[.,]\d+[eE]\+\d\d").any())
    if rounded:
        seen = f"'{name}' has long ids that were stored as rounded numbers, so several persons may share one."
        yield Question(name, seen, "Export the column again, as text")


def _question(name: str, sign: str, shared: int) -> Question:
    return Question(
        name,
        f"'{name}' {sign}, and {shared:,} rows share theirs with another. A person who lies in both the "
        "training and the test rows makes the scores too high, and an ε false.",
        "To keep each person's rows together",
        {"group_column": name},
    )


def _persons(cells: pd.Series, sites: np.ndarray | None) -> np.ndarray:
    """Number the persons, with -1 for none. Each site may number its own from 1."""
    if cells.dtype != object and cells.is_unique:
        return np.arange(len(cells))
    values = Values(cells)
    codes = values.codes if sites is None else values.codes * (sites.max() + 1) + sites
    persons, named = np.full(len(cells), -1), values.present[values.codes]
    persons[named] = pd.factorize(codes[named])[0]
    return persons


def _rows_split(persons: np.ndarray, groups: np.ndarray | None) -> int:
    """Count the rows of the persons who have several rows, or several groups."""
    named = persons >= 0
    if groups is None:
        parts = np.bincount(persons[named])
    else:
        parts = pd.Series(groups[named]).groupby(persons[named]).nunique().to_numpy()
    return int(np.sum(parts[persons[named]] > 1))


def _are_alike(persons: np.ndarray, others: pd.DataFrame) -> bool:
    """Tell whether, in most columns, two rows of one person differ under half as much as rows of two."""
    named = generator(0, "persons").permutation(np.flatnonzero(persons >= 0))
    order = named[np.argsort(persons[named], kind="stable")][:_MOST_PAIRS]
    same = np.diff(persons[order]) == 0
    if min(same.sum(), (~same).sum()) < _FEWEST_PAIRS:
        return False
    alike = 0
    for _, cells in others.iloc[order].items():
        ranks = pd.factorize(cells, sort=True)[0]
        near, far = np.abs(np.diff(ranks)), np.abs(ranks - np.roll(ranks, len(ranks) // 2))
        if cells.dtype == "category":
            near, far = near > 0, far > 0
        # Persons with neighbouring ids are no more alike than any two, as rows of neighbouring years are.
        alike += 2 * near[same].mean() < near[~same].mean() and far.mean() < 3 * near[~same].mean()
    return bool(alike >= max(_FEWEST_ALIKE, others.shape[1] / 2))
