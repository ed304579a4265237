"""The columns that are not features: the target, the event, the time, the site and the group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fedsim.data import limits
from fedsim.data.tables.cells import PLACEHOLDERS, TRUTH, Values, as_text, key_of, tidy
from fedsim.data.tables.columns import Notation, times_of
from fedsim.data.tables.names import find_columns, list_hint
from fedsim.data.tables.notation import to_numbers
from fedsim.errors import DataError, SettingsError, suggestion
from fedsim.tasks.task import TargetColumn, Task

_ANSWERS = TRUTH | {
    "+": 1.0,
    "-": 0.0,
    "checked": 1.0,
    "unchecked": 0.0,
    "selected": 1.0,
    "not selected": 0.0,
}
_LITERAL = "\u2060"  # It shows as nothing, and keeps a name such as NA from being read as missing.


@dataclass(frozen=True)
class Levels:
    """A column of names. Row i has level `codes[i]`, or -1; `numbers` is NaN for a level that is a word."""

    codes: np.ndarray
    keys: tuple[str, ...]
    names: tuple[str, ...]
    numbers: np.ndarray


def missing(cells: pd.Series) -> np.ndarray:
    """Rows that name no site or group: a placeholder such as "-" names none."""
    values = Values(cells)
    return ~values.present[values.codes]


def literally(cells: pd.Series) -> pd.Series:
    """So that only an empty cell is missing."""
    values = Values(cells)
    spelt = np.array(values.spellings, object)
    spelt[~values.present & (np.array(list(map(tidy, spelt)), object) != "")] += _LITERAL
    typed = pd.Series(spelt[values.codes], cells.index, "string[pyarrow]")
    return typed.mask(cells.isna())


def missing_labels(cells: pd.Series, declared: bool) -> np.ndarray:
    """A placeholder is a gap among numbers or among yes and no, and a class among other words."""
    values = Values(cells)
    others = pd.Series(sorted(set(values.keys) - PLACEHOLDERS - {""}), dtype="string[pyarrow]")
    coded = len(others) > 1 and (others.isin(TRUTH) | ~np.isnan(to_numbers(others, "."))).all()
    gaps = ~values.present if coded and not declared else np.asarray(values.keys == "")
    return gaps[values.codes]


def levels_of(cells: pd.Series) -> Levels:
    """Numbers come first, by size, then words by alphabet. A word is shown in its commonest spelling."""
    values = Values(cells)
    table = pd.DataFrame(
        {"key": values.keys, "name": list(map(tidy, values.spellings)), "rows": values.counts}
    )
    table = table[table["key"] != ""].groupby(["key", "name"], as_index=False).sum()
    table = table.sort_values("rows", ascending=False, kind="stable").drop_duplicates("key")
    table["number"] = to_numbers(table["key"].astype("string[pyarrow]"), ".")
    table = table.sort_values(["number", "key"])
    names = table["name"].where(table["number"].isna(), table["key"]).map(lambda name: name.rstrip(_LITERAL))
    codes = pd.Index(table["key"], dtype=object).get_indexer(pd.Index(values.keys, dtype=object))
    return Levels(
        codes[values.codes].astype(np.int64), tuple(table["key"]), tuple(names), table["number"].to_numpy()
    )


def spellings(cells: pd.Series) -> dict[str, str]:
    """By key, the commonest."""
    values, rows = Values(cells), Counter[tuple[str, str]]()
    for key, spelling, count in zip(values.keys, values.spellings, values.counts, strict=True):
        rows[key, tidy(spelling)] += int(count)
    numbers = to_numbers(pd.Series([key for key, _ in rows], dtype="string[pyarrow]"), ".")
    ranked = sorted(zip(rows, numbers, strict=True), key=lambda each: (-rows[each[0]], each[0]))
    return {key: name if np.isnan(number) else key for (key, name), number in reversed(ranked) if key}


def target_column(name: str, cells: pd.Series, positive: Sequence[Any], declared: bool) -> TargetColumn:
    """Cells of which none is missing, parsed for a task to read."""
    levels = levels_of(cells)
    letters = {key for key in levels.keys if len(key) == 1 and key.isalpha()}
    known = _ANSWERS if letters <= {"y", "n"} or letters <= {"t", "f"} else {}
    answers = np.array([known.get(key, np.nan) for key in levels.keys])
    chosen = _positive_levels(name, levels, positive) if positive and len(levels.keys) > 1 else None
    return TargetColumn(name, levels.codes, levels.names, levels.numbers, answers, chosen, declared)


def _positive_levels(name: str, levels: Levels, positive: Sequence[Any]) -> np.ndarray:
    chosen = np.zeros(len(levels.keys), bool)
    all_yes_no = all(key in TRUTH for key in levels.keys)
    for value in positive:
        key = key_of(as_text(value))
        # YAML turns yes into true, so any word for yes finds the others.
        found = np.array(
            [each == key or (all_yes_no and TRUTH[each] == TRUTH.get(key)) for each in levels.keys]
        )
        if not found.any():
            raise DataError(
                f"dataset.positive names '{as_text(value)}', which the target '{name}' never has. "
                + suggestion(as_text(value), levels.names[:1000])
                + list_hint("positive", as_text(value))
            )
        chosen |= found
    if chosen.all():
        raise DataError(
            f"dataset.positive names every value of '{name}', which leaves one class. Name fewer."
        )
    return chosen


def read_groups(cells: pd.Series) -> np.ndarray:
    """Groups in order of appearance. A row that names none is a group by itself."""
    values = Values(cells)
    codes = pd.factorize(values.keys)[0][values.codes]
    alone = ~values.present[values.codes]
    return pd.factorize(np.where(alone, -1 - np.arange(len(codes)), codes))[0].astype(np.int64)


def read_sites(
    cells: pd.Series, groups: np.ndarray | None, warnings: list[str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Site numbers and names. A group's rows all count for the site of its first row."""
    levels = levels_of(cells)
    if groups is None:
        return levels.codes, levels.names
    first = np.unique(groups, return_index=True)[1]
    joined = levels.codes[first][groups]
    spanning = len(np.unique(groups[joined != levels.codes]))
    if spanning > max(len(first) / 4, 1):
        raise DataError(
            f"{spanning:,} of {len(first):,} groups occur at more than one site. If each site numbers its "
            "own patients, add a column that joins site and number, and make that dataset.group_column."
        )
    if spanning:
        warnings.append(
            f"Some groups ({spanning:,}) have rows at more than one site. A group stays on one client, so "
            "each counts for the site of its first row."
        )
    kept, sites = np.unique(joined, return_inverse=True)
    return sites.astype(np.int64), tuple(levels.names[place] for place in kept)


@dataclass(frozen=True)
class NamedColumns:
    """As the file spells them."""

    target: str
    client: str | None
    group: str | None
    event: str | None
    time: str | None
    drop: Sequence[str]
    categories: Sequence[str]
    subgroups: Sequence[str]

    @classmethod
    def find(cls, frame: pd.DataFrame, keys: Mapping[str, Any]) -> Self:
        """`keys` are those of `dataset=table`."""

        def one(key: str) -> str | None:
            return next(iter(find_columns(frame, key, keys[key])), None)

        target, client, group = map(one, ("target", "client_column", "group_column"))
        drop, categories = (find_columns(frame, key, keys[key]) for key in ("drop", "categories"))
        assert target is not None
        if target in (client, group, *drop):
            raise SettingsError(
                f"'{target}' is dataset.target, so it cannot also be in dataset.drop, dataset.client_column "
                "or dataset.group_column."
            )
        if (event := one("event")) is not None and event in (target, client, group, *drop):
            raise SettingsError(f"'{event}' is dataset.event, so no other key of the data set can name it.")
        if (time := one("time_column")) is not None and time in (target, event, client, group):
            raise SettingsError(
                f"'{time}' is dataset.time_column, which says when a row came about, so it cannot also be "
                "the target, the event, the site or the group."
            )
        subgroups = find_columns(frame, "subgroups", keys["subgroups"])
        if outcome := {target, event} & set(subgroups):
            raise SettingsError(f"'{outcome.pop()}' is the outcome, so it cannot be in dataset.subgroups.")
        return cls(target, client, group, event, time, drop, categories, subgroups)

    def usable_rows(self, frame: pd.DataFrame, notation: Notation, warnings: list[str]) -> pd.DataFrame:
        target, event, time, client = self.target, self.event, self.time, self.client
        gaps = missing_labels(frame[target], target in self.categories)
        frame = _without(frame, gaps, "target", target, warnings)
        if event is not None:
            frame = _without(frame, missing(frame[event]), "event", event, warnings)
        if time is not None:
            frame = _without(frame, np.isnan(times_of(frame, time, notation)), "time_column", time, warnings)
        if client is not None:
            frame = _without(frame, missing(frame[client]), "client_column", client, warnings)
            frame = _without_tiny_sites(frame, client, self.group, warnings)
        return frame

    def groups(self, frame: pd.DataFrame, warnings: list[str]) -> np.ndarray | None:
        if (group := self.group) is None:
            return None
        groups = read_groups(frame[group])
        if ungrouped := missing(frame[group]).sum():
            warnings.append(
                f"Rows with no '{group}' each count as a group by itself: {ungrouped:,} of {len(frame):,}. "
                "If they belong to the row above, fill the cells in, or one patient will lie in both the "
                "training and the test rows."
            )
        return groups

    def described(
        self, task: Task, targets: np.ndarray, groups: np.ndarray | None, site_names: Sequence[str]
    ) -> dict[str, tuple[str, str]]:
        """What each column that is no feature was read as, and a detail."""
        lines = dict.fromkeys(self.drop, ("left out", "named in dataset.drop"))
        if self.group is not None and groups is not None:
            lines[self.group] = ("group", f"{groups.max() + 1:,} groups")
        if self.client is not None:
            lines[self.client] = ("client", f"{len(site_names):,} sites")
        if self.event is not None:
            lines[self.event] = ("event", f"{targets[:, 1].sum():,.0f} events; the other rows are censored")
        if self.time is not None:
            lines[self.time] = ("time", "it orders the rows for split=time")
        return lines | {self.target: ("target", task.description)}


def _without(frame: pd.DataFrame, gaps: np.ndarray, key: str, name: str, warnings: list[str]) -> pd.DataFrame:
    if gaps.all():
        raise DataError(f"Column '{name}' is empty. Choose another dataset.{key}.")
    if not gaps.any():
        return frame
    warning = f"Rows with no '{name}' are left out: {gaps.sum():,} of {len(frame):,}."
    if key == "target" and (marks := levels_of(frame[name][gaps]).names):
        warning += f" If '{marks[0]}' is a class, name the column in dataset.categories."
    elif key == "client_column" and (marks := levels_of(literally(frame[name][gaps])).names):
        warning += f" If '{marks[0]}' is a site, give dataset.categories={name}."
    warnings.append(warning)
    return frame[~gaps]


def _without_tiny_sites(
    frame: pd.DataFrame, client: str, group: str | None, warnings: list[str]
) -> pd.DataFrame:
    levels = levels_of(frame[client])
    units = np.arange(len(frame)) if group is None else read_groups(frame[group])
    tiny = pd.Series(units).groupby(levels.codes).nunique().to_numpy() < 2
    if len(tiny) > limits.SITES or tiny.mean() > 0.5:
        raise DataError(
            f"Column '{client}' has {len(tiny):,} different values in {len(frame):,} rows. "
            f"dataset.client_column must name sites: at most {limits.SITES:,}, each with several rows or "
            "groups."
        )
    if tiny.any():
        names = ", ".join(f"'{levels.names[place]}'" for place in np.flatnonzero(tiny)[:10])
        warnings.append(f"A site with one row, or one group, cannot both train and test. Left out: {names}.")
    return frame[~tiny[levels.codes]] if tiny.any() else frame
