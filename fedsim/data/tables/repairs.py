"""Fixing a file without editing it: `dataset.rename`, `dataset.recode` and `dataset.convert`."""

import math
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables.cells import Column, Values, as_text, canonical, holds_numbers, key_of, tidy
from fedsim.errors import DataError, SettingsError, suggestion

_FORMS = {
    "rename": "new names by old name, as in {SBP:sysbp}",
    "recode": "new values by column and old value, as in {sex:{1:M,2:F}}",
    "convert": "a factor and an offset by column, as in {weight:[0.4536,0]}",
}


def check_repairs(keys: Mapping[str, Any]) -> None:
    """Refuse a `dataset.rename`, `dataset.recode` or `dataset.convert` of the wrong form."""
    for key, is_valid in (("rename", _is_value), ("recode", _is_recoding), ("convert", _is_conversion)):
        if (given := keys.get(key)) is None:
            continue
        valid = isinstance(given, Mapping) and all(
            all(map(is_valid, rule.values())) if is_by_site(key, rule) else is_valid(rule)
            for rule in given.values()
        )
        if not valid:
            raise SettingsError(f"dataset.{key} must give {_FORMS[key]}; not {given!r}.")


def _is_value(value: Any) -> bool:
    return not pd.api.types.is_list_like(value)


def _is_recoding(rule: Any) -> bool:
    return isinstance(rule, Mapping) and all(map(_is_value, rule.values()))


def _is_conversion(rule: Any) -> bool:
    pair = isinstance(rule, list | tuple) and len(rule) == 2
    return (
        pair and all(isinstance(number, Real) and math.isfinite(number) for number in rule) and rule[0] != 0
    )


def is_by_site(key: str, rule: Any) -> bool:
    """Tell whether a column's recoding or conversion is given by site, as in {temp:{north:[1.8,32]}}."""
    if key == "rename" or not isinstance(rule, Mapping):
        return False
    return key == "convert" or any(isinstance(own, Mapping) for own in rule.values())


def can_join(key: str, given: Any, further: Any) -> bool:
    """Tell whether a column's rule and a further one can stand side by side, as they touch other cells."""
    if is_by_site(key, given) and is_by_site(key, further):
        return not {key_of(as_text(site)) for site in given} & {key_of(as_text(site)) for site in further}
    return key == "recode" and not is_by_site(key, given) and not is_by_site(key, further)


def for_site(keys: Mapping[str, Any], site: str) -> dict[str, Any]:
    """Reduce the `dataset` keys that are given by site to what they say of one site's file."""
    own = dict(keys)
    for key in ("recode", "convert"):
        if isinstance(keys.get(key), Mapping):
            own[key] = {}
            for name, rule in keys[key].items():
                if not is_by_site(key, rule):
                    own[key][name] = rule
                elif rules := [rule[other] for other in rule if key_of(as_text(other)) == key_of(site)]:
                    own[key][name] = rules[0]
    return own


def sites_named(keys: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """List the sites that `dataset.recode` and `dataset.convert` name, each with its key."""
    for key in ("recode", "convert"):
        for rule in (keys.get(key) or {}).values():
            yield from ((key, as_text(site)) for site in (rule if is_by_site(key, rule) else ()))


def renamed(frame: pd.DataFrame, rename: Mapping[Any, Any], strict: bool = True) -> pd.DataFrame:
    """Rename columns. One that already has its new name is fine, so that one key can serve several files."""
    names = [tidy(as_text(name)) for name in frame.columns]
    spelt, new_names = [canonical(name) for name in names], list(frame.columns)
    for old, new in ((canonical(as_text(old)), tidy(as_text(new))) for old, new in rename.items()):
        if old in spelt:
            new_names[spelt.index(old)] = new
        elif strict and canonical(new) not in spelt:
            raise DataError(f"The table has no column '{old}' (dataset.rename). {suggestion(old, names)}")
    after = [canonical(as_text(name)) for name in new_names]
    if taken := [name for name in after if after.count(name) > max(spelt.count(name), 1)] if rename else []:
        raise DataError(f"dataset.rename gives two columns the name '{taken[0]}'. Rename the other one too.")
    return frame.set_axis(new_names, axis=1)


def rules_by_rows(
    key: str, rule: Any, sites: pd.Series | None, strict: bool = True
) -> Iterator[tuple[Any, np.ndarray | bool]]:
    """Pair a column's rule, or each site's, with the rows that it holds for."""
    if not is_by_site(key, rule):
        yield rule, True
        return
    if sites is None:
        raise SettingsError(
            f"dataset.{key} is given by site, which needs the column of dataset.client_column."
        )
    values = Values(sites)
    for site, own in rule.items():
        if not (at_site := values.keys == key_of(as_text(site))).any() and strict:
            hint = suggestion(as_text(site), map(tidy, values.spellings))
            raise DataError(f"The table has no site '{as_text(site)}' (dataset.{key}). {hint}")
        yield own, at_site[values.codes]


def recoded(
    cells: pd.Series, rule: Mapping[Any, Any], rows: np.ndarray | bool, labels: Mapping[str, str]
) -> tuple[pd.Series, int]:
    """Replace values in these `rows`, all at once, and count the cells. A code finds its value `labels`."""
    new = {
        key_of(labels.get(key := key_of(as_text(old)), key)): as_text(value) for old, value in rule.items()
    }
    values = Values(cells)
    changed = np.isin(values.keys, list(new))[values.codes] & rows
    before = np.array(values.spellings, object)
    after = np.array([new.get(key, "") for key in values.keys], object)
    texts = np.where(changed, after[values.codes], before[values.codes])
    return pd.Series(texts, cells.index, "string[pyarrow]"), int(changed.sum())


def converted(cells: pd.Series, column: Column, rules: list[tuple[Any, np.ndarray | bool]]) -> pd.Series:
    """Multiply numbers by a factor and add an offset, in each rule's rows. Other cells stay as they are.

    Where a rule's rows have cells in percent beside bare numbers, only the bare ones change.
    """
    values = Values(cells)
    numbers = column.parse(values)[values.codes]
    unread = values.present[values.codes] & np.isnan(numbers)
    in_percent = values.texts.str.endswith("%").to_numpy(bool)[values.codes]
    for (factor, offset), rows in rules:
        chosen = ~np.isnan(numbers) & rows
        if (chosen & ~in_percent).any():
            chosen &= ~in_percent
        numbers = np.where(chosen, numbers * factor + offset, numbers)
    result = pd.Series(numbers, cells.index)
    if holds_numbers(cells) or not unread.any():
        return result
    return result.astype(object).mask(unread, cells.astype(object))
