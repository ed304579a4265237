"""The columns that are not features: the target, the event, the time, the site and the group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fedsim.data import limits
from fedsim.data.doubts import COPIES, Doubt, Note, Question
from fedsim.data.tables.cells import PLACEHOLDERS, TRUTH, Values, as_list, as_text, key_of, tidy
from fedsim.data.tables.columns import Notation, times_of
from fedsim.data.tables.names import find_columns, list_hint, words_of
from fedsim.data.tables.notation import to_numbers
from fedsim.errors import DataError, SettingsError, suggestion
from fedsim.tasks.task import TargetColumn, Task

DROPPED, NOT_CHOSEN = "named in dataset.drop", "not in dataset.features"
_ANSWERS = TRUTH | {
    "+": 1.0,
    "-": 0.0,
    "checked": 1.0,
    "unchecked": 0.0,
    "selected": 1.0,
    "not selected": 0.0,
}
_EVENTS = frozenset(
    {"dead", "died", "death", "deceased", "expired", "event", "failure", "failed"}
    | {"relapse", "relapsed", "recurrence", "recurred", "progression", "progressed"}
)
_NO_EVENTS = frozenset(
    {"alive", "living", "survived", "censored", "censor", "no event", "event-free", "none"}
)
_LOST = frozenset({"alive", "censored", "lost", "withdrew", "withdrawn", "moved", "emigrated", "ongoing"})
_DENIALS = frozenset({"no", "not", "non", "never", "without", "nee", "nein", "nao"})
_UNAFFECTED = frozenset(
    {"negative", "absent", "control", "controls", "healthy", "benign", "alive", "survived", "survivor"}
)
_FEW_ROWS = 0.05
_LITERAL = "\u2060"  # It shows as nothing, and keeps a name such as NA from being read as missing.


@dataclass(frozen=True)
class Levels:
    """A column as its sorted distinct values. Row i has level `codes[i]`, or -1 if it is missing.

    `numbers` has each level as a number, and NaN for a word.
    """

    codes: np.ndarray
    keys: tuple[str, ...]
    names: tuple[str, ...]
    numbers: np.ndarray


def missing(cells: pd.Series) -> np.ndarray:
    """Mark the rows that name no site or group. A placeholder such as "-" names none."""
    values = Values(cells)
    return ~values.present[values.codes]


def literally(cells: pd.Series) -> pd.Series:
    """Protect values such as NA from being read as missing, so that only an empty cell is."""
    values = Values(cells)
    spelt = np.array(values.spellings, object)
    spelt[~values.present & (np.array(list(map(tidy, spelt)), object) != "")] += _LITERAL
    typed = pd.Series(spelt[values.codes], cells.index, "string[pyarrow]")
    return typed.mask(cells.isna())


def missing_labels(cells: pd.Series, declared: bool) -> np.ndarray:
    """Mark the rows that have no target value.

    A placeholder such as "-" is missing among numbers or among yes and no, and a class among other words.
    """
    values = Values(cells)
    others = pd.Series(sorted(set(values.keys) - PLACEHOLDERS - {""}), dtype="string[pyarrow]")
    coded = len(others) > 1 and (others.isin(TRUTH) | ~np.isnan(to_numbers(others, "."))).all()
    gaps = ~values.present if coded and not declared else np.asarray(values.keys == "")
    return gaps[values.codes]


def is_yes_no(cells: pd.Series) -> bool:
    """Tell whether a column holds nothing but 0 and 1, or words for yes and no."""
    return set(Values(cells).keys) - {""} <= TRUTH.keys()


def levels_of(cells: pd.Series, order: Sequence[str] = ()) -> Levels:
    """Sort a column's distinct values: numbers first, by size, then words in their commonest spelling.

    The keys in `order`, which is that of a file's codes, come before all others.
    """
    values = Values(cells)
    table = pd.DataFrame(
        {"key": values.keys, "name": list(map(tidy, values.spellings)), "rows": values.counts}
    )
    table = table[table["key"] != ""].groupby(["key", "name"], as_index=False).sum()
    table = table.sort_values("rows", ascending=False, kind="stable").drop_duplicates("key")
    table["number"] = to_numbers(table["key"].astype("string[pyarrow]"), ".")
    table["place"] = table["key"].map({key: place for place, key in enumerate(order)})
    table = table.sort_values(["place", "number", "key"])
    names = table["name"].where(table["number"].isna(), table["key"]).map(lambda name: name.rstrip(_LITERAL))
    codes = pd.Index(table["key"], dtype=object).get_indexer(pd.Index(values.keys, dtype=object))
    return Levels(
        codes[values.codes].astype(np.int64), tuple(table["key"]), tuple(names), table["number"].to_numpy()
    )


def spellings(cells: pd.Series) -> dict[str, str]:
    """Map each category's key to its commonest spelling."""
    values, rows = Values(cells), Counter[tuple[str, str]]()
    for key, spelling, count in zip(values.keys, values.spellings, values.counts, strict=True):
        rows[key, tidy(spelling)] += int(count)
    numbers = to_numbers(pd.Series([key for key, _ in rows], dtype="string[pyarrow]"), ".")
    ranked = sorted(zip(rows, numbers, strict=True), key=lambda pair: (-rows[pair[0]], pair[0]))
    return {key: name if np.isnan(number) else key for (key, name), number in reversed(ranked) if key}


def yes_no_spellings(cells: pd.Series) -> dict[str, str]:
    """Map "0" and "1" to how a column of yes and no spells them."""
    values = Values(cells)
    commonest_last = np.argsort(values.counts, kind="stable")
    pairs = ((values.keys[place], values.spellings[place]) for place in commonest_last)
    return {f"{TRUTH[key]:.0f}": key if key.isdigit() else tidy(text) for key, text in pairs if key in TRUTH}


def event_words(names: Sequence[str]) -> np.ndarray | None:
    """Mark the values that mean the event, if words such as "Dead" and "Censored" leave no doubt."""
    keys = [key_of(name) for name in names]
    happened, spared = (np.array([key in words for key in keys]) for words in (_EVENTS, _NO_EVENTS))
    if (happened | spared).all() and happened.sum() <= 1:
        return happened
    return ~spared if len(keys) == 2 and "censored" in keys and spared.sum() == 1 else None


def ends_follow_up(name: str) -> bool:
    """Tell whether a value of the event column says that nothing had happened when the row was last seen."""
    return key_of(name) in {"0", *_NO_EVENTS} or bool(_LOST.intersection(words_of(name.lower())))


def positive_label(names: Sequence[str]) -> np.ndarray | None:
    """Mark the positive class, if labels such as "Present" and "Absent", or "Ill" and "Not ill", tell it."""
    if (happened := event_words(names)) is not None:
        return happened
    words = [words_of(name.lower()) for name in names]
    spared = np.array(
        [bool(_DENIALS.intersection(own[:1]) or _UNAFFECTED.intersection(own)) for own in words]
    )
    return ~spared if len(names) == 2 and spared.sum() == 1 else None


def target_column(
    name: str, cells: pd.Series, positive: Sequence[Any], declared: bool, order: Sequence[str] = ()
) -> TargetColumn:
    """Parse a target that has no missing cells into the form that a task reads."""
    levels = levels_of(cells, order)
    letters = {key for key in levels.keys if len(key) == 1 and key.isalpha()}
    known = _ANSWERS if letters <= {"y", "n"} or letters <= {"t", "f"} else {}
    answers = np.array([known.get(key, np.nan) for key in levels.keys])
    chosen = _positive_levels(name, levels, positive) if positive and len(levels.keys) > 1 else None
    return TargetColumn(name, levels.codes, levels.names, levels.numbers, answers, chosen, declared)


def _positive_levels(name: str, levels: Levels, positive: Sequence[Any]) -> np.ndarray:
    """Mark the target's levels that dataset.positive names."""
    chosen = np.zeros(len(levels.keys), bool)
    all_yes_no = all(key in TRUTH for key in levels.keys)
    for value in positive:
        key = key_of(as_text(value))
        # YAML turns yes into true, so any word for yes finds the others.
        matches = np.array(
            [level == key or (all_yes_no and TRUTH[level] == TRUTH.get(key)) for level in levels.keys]
        )
        if not matches.any():
            raise DataError(
                f"dataset.positive names '{as_text(value)}', which the target '{name}' never has. "
                + suggestion(as_text(value), levels.names[:1000])
                + list_hint("positive", as_text(value))
            )
        chosen |= matches
    if chosen.all():
        raise DataError(
            f"dataset.positive names every value of '{name}', which leaves one class. Name fewer."
        )
    return chosen


def read_groups(cells: pd.Series) -> np.ndarray:
    """Number the groups in order of appearance. A row that names none is a group by itself."""
    values = Values(cells)
    codes = pd.factorize(values.keys)[0][values.codes]
    alone = ~values.present[values.codes]
    return pd.factorize(np.where(alone, -1 - np.arange(len(codes)), codes))[0].astype(np.int64)


def read_sites(
    cells: pd.Series, groups: np.ndarray | None, doubts: list[Doubt]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each row's site number, and the sites' names. A group counts for the site of its first row."""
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
        note = f"Groups with rows at several sites ({spanning:,}) count for the site of their first row."
        doubts.append(Note(str(cells.name), note))
    kept, sites = np.unique(joined, return_inverse=True)
    return sites.astype(np.int64), tuple(levels.names[place] for place in kept)


@dataclass(frozen=True)
class NamedColumns:
    """The columns that the data set's keys name, spelt as in the file."""

    target: str
    client: str | None
    group: str | None
    event: str | None
    time: str | None
    drop: Sequence[str]
    categories: Sequence[str]
    subgroups: Sequence[str]
    features: Sequence[str] | None
    confirm: Sequence[str]

    @classmethod
    def find(cls, frame: pd.DataFrame, keys: Mapping[str, Any]) -> Self:
        """Look up the columns that the keys of `dataset=table` name, and refuse roles that conflict."""

        def find_one(key: str) -> str | None:
            return next(iter(find_columns(frame, key, keys[key])), None)

        target, client, group = map(find_one, ("target", "client_column", "group_column"))
        drop, categories = (find_columns(frame, key, keys[key]) for key in ("drop", "categories"))
        assert target is not None
        if target in (client, group, *drop):
            raise SettingsError(
                f"'{target}' is dataset.target, so it cannot also be in dataset.drop, dataset.client_column "
                "or dataset.group_column."
            )
        if (event := find_one("event")) is not None and event in (target, client, group, *drop):
            raise SettingsError(f"'{event}' is dataset.event, so no other key of the data set can name it.")
        if (time := find_one("time_column")) is not None and time in (target, event, client, group):
            raise SettingsError(
                f"'{time}' is dataset.time_column, which gives each row's date or time, so it cannot also be "
                "the target, the event, the site or the group."
            )
        subgroups = find_columns(frame, "subgroups", keys["subgroups"])
        if outcome := {target, event} & set(subgroups):
            raise SettingsError(f"'{outcome.pop()}' is the outcome, so it cannot be in dataset.subgroups.")
        features = find_columns(frame, "features", keys["features"])
        confirmed = as_list(keys["confirm"])
        confirm = find_columns(frame, "confirm", [name for name in confirmed if name != COPIES])
        if COPIES in confirmed:
            confirm.append(COPIES)
        if taken := [name for name in features if name in (target, event, client, group, time, *drop)]:
            raise SettingsError(
                f"'{taken[0]}' is in dataset.features, so it cannot also be dropped, or be the outcome, the "
                "site, the group or the time."
            )
        chosen = None if keys["features"] is None else features
        return cls(target, client, group, event, time, drop, categories, subgroups, chosen, confirm)

    def usable_rows(self, frame: pd.DataFrame, notation: Notation, doubts: list[Doubt]) -> pd.DataFrame:
        """Drop the rows that lack a target, event, time or site, and the sites that are too small."""
        target, event, time, client = self.target, self.event, self.time, self.client
        gaps = missing_labels(frame[target], target in self.categories)
        frame = _drop_rows(frame, gaps, "target", target, doubts)
        if event is not None:
            frame = _drop_rows(frame, missing_labels(frame[event], False), "event", event, doubts)
        if time is not None:
            frame = _drop_rows(frame, np.isnan(times_of(frame, time, notation)), "time_column", time, doubts)
        if client is not None:
            frame = _drop_rows(frame, missing(frame[client]), "client_column", client, doubts)
            frame = _drop_tiny_sites(frame, client, self.group, doubts)
        return frame

    def groups(self, frame: pd.DataFrame, doubts: list[Doubt]) -> np.ndarray | None:
        """Number each row's group, and ask about rows that name none. None if there is no group column."""
        if (group := self.group) is None:
            return None
        groups = read_groups(frame[group])
        if ungrouped := missing(frame[group]).sum():
            seen = f"Rows with no '{group}' each count as a separate group: {ungrouped:,} of {len(frame):,}."
            remedy = "If they belong to the row above, fill the cells in, or the scores will be too high"
            many = ungrouped > max(1, _FEW_ROWS * len(frame))
            doubts.append(Question(group, seen, remedy) if many else Note(group, seen))
        return groups

    def described(
        self,
        columns: Sequence[str],
        task: Task,
        targets: np.ndarray,
        groups: np.ndarray | None,
        site_names: Sequence[str],
    ) -> dict[str, tuple[str, str]]:
        """Describe the columns that are not features, for the table of how columns were read."""
        unchosen = [] if self.features is None else [name for name in columns if name not in self.features]
        lines = dict.fromkeys(unchosen, ("left out", NOT_CHOSEN)) | dict.fromkeys(
            self.drop, ("left out", DROPPED)
        )
        if self.group is not None and groups is not None:
            lines[self.group] = ("group", f"{groups.max() + 1:,} groups")
        if self.client is not None:
            lines[self.client] = ("client", f"{len(site_names):,} sites")
        if self.event is not None:
            _, events, competing = np.bincount(targets[:, 1].astype(np.int64), minlength=3)
            rivals = f" and {competing:,} competing ones" if competing else ""
            lines[self.event] = ("event", f"{events:,} events{rivals}; the other rows are censored")
        if self.time is not None:
            lines[self.time] = ("time", "it orders the rows for split=time")
        return lines | {self.target: ("target", task.description)}


def _drop_rows(
    frame: pd.DataFrame, gaps: np.ndarray, key: str, name: str, doubts: list[Doubt]
) -> pd.DataFrame:
    """Drop the rows that `gaps` marks as missing in column `name`, and say so."""
    if gaps.all():
        raise DataError(f"Column '{name}' is empty. Choose another dataset.{key}.")
    if not gaps.any():
        return frame
    seen = f"Rows with no '{name}' are left out: {gaps.sum():,} of {len(frame):,}."
    # NA can be a region, and None a grade. Other marks, such as "-" or "?", are no one's name.
    marks = levels_of(literally(frame[name][gaps]))
    wanted = {"client_column": "na", "target": "none"}.get(key)
    words = [word for word in marks.names if word.lower() == wanted]
    if words and gaps.sum() > _FEW_ROWS * len(frame):
        remedy = f"If '{words[0]}' is a {'class' if key == 'target' else 'site'}"
        doubts.append(Question(name, seen, remedy, {"categories": [name]}))
    else:
        doubts.append(Note(name, seen))
    return frame[~gaps]


def _drop_tiny_sites(
    frame: pd.DataFrame, client: str, group: str | None, doubts: list[Doubt]
) -> pd.DataFrame:
    """Drop the sites that have one row or group. Refuse a column with too many values to name sites."""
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
        note = f"A site with one row, or one group, cannot both train and test. Left out: {names}."
        doubts.append(Note(client, note))
    return frame[~tiny[levels.codes]] if tiny.any() else frame
