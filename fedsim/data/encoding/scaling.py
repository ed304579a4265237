"""The one scaler of tables without privacy, from each party's ranges, counts and sums.

A party is a real site, or whoever holds all the rows. A site of 20 rows cannot find its own outliers, so the
parties first agree on each number's usual range. Values far beyond it then have no part in the scale.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.encoding.table_encoder import OneHot, Scaled
from fedsim.data.limits import MAX_LEVELS
from fedsim.data.tables.cells import Column

Range = Sequence[float]
"""A low end and a high end."""
Summary = dict[str, Any]
"""One party's, of one column."""
FEWEST_VALUES = 10
"""Fewer values than this have no usual range."""
_WIDTHS_TO_OUTLIERS = 2
_OUTVOTED_SHARE = 0.1
_LEAST_LIMIT = 5.0
_LIMIT_FACTOR = 3


def own_range(x: np.ndarray, least: int) -> Summary:
    """Give the range of a party's middle 98%, widened to round numbers so that it is no patient's value."""
    known = x[~np.isnan(x)]
    if len(known) < max(FEWEST_VALUES, least):
        return {}
    tail = max(1 if len(known) < 50 else 2, len(known) // 100)
    low, high = np.partition(known, [tail, -tail - 1])[[tail, -tail - 1]].tolist()
    if high > low:
        step = 2.0 ** (math.frexp(high - low)[1] - 3)  # an eighth to a quarter of the width
        low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return {"low": low, "high": high, "rows": len(x)}


def usual_range(ranges: Sequence[Summary]) -> Range | None:
    """Join the parties' ranges. Parties with up to a tenth of the rows cannot widen it by themselves."""
    if not (ranges := [party for party in ranges if party]):
        return None
    lows, highs, rows = (np.array([party[key] for party in ranges]) for key in ("low", "high", "rows"))
    low, high = -_nearly_highest(-lows, rows), _nearly_highest(highs, rows)
    return [low, high] if high > low else None


def _nearly_highest(values: np.ndarray, rows: np.ndarray) -> float:
    """The highest value, after passing over the highest parties that hold up to a tenth of the rows."""
    order = np.argsort(-values)
    return float(values[order][np.argmax(rows[order].cumsum() > _OUTVOTED_SHARE * rows.sum())])


def number_summary(x: np.ndarray, usual: Range | None) -> Summary:
    """Give the count, mean and sum of squares of the values that are not far beyond the `usual` range."""
    kept = known = x[~np.isnan(x)]
    if usual:
        margin = _WIDTHS_TO_OUTLIERS * (usual[1] - usual[0])
        kept = known[(known >= usual[0] - margin) & (known <= usual[1] + margin)]
    summary = {"gaps": len(known) < len(x), "recorded": len(known) > 0, "count": len(kept)}
    if not len(kept):
        return summary | {"mean": 0.0, "squares": 0.0}
    mean = float(kept[0] if kept.min() == kept.max() else kept.mean())
    return summary | {"mean": mean, "squares": float(np.sum((kept - mean) ** 2))}


def scaled_number(column: Column, summaries: Sequence[Summary], usual: Range | None, cuts: bool) -> Scaled:
    """Scale a number by the parties' pooled mean and SD.

    If it `cuts`, values are clipped at three times the distance from the mean to the usual range's far end.
    """
    gaps = any(party["gaps"] for party in summaries)
    counted = [party for party in summaries if party["count"]]
    if not counted:
        return Scaled(column, 0.0, 1.0, limit=0.0, flag=gaps)
    count, first = sum(party["count"] for party in counted), counted[0]["mean"]
    mean = first + sum(party["count"] * (party["mean"] - first) for party in counted) / count
    squares = sum(party["squares"] + party["count"] * (party["mean"] - mean) ** 2 for party in counted)
    scale = math.sqrt(squares / count) or 1.0
    if not cuts:
        return Scaled(column, mean, scale, flag=gaps)
    # Without a range no training row is cut off: none can lie more than √count SDs from the mean.
    limit = _LIMIT_FACTOR * max(abs(end - mean) for end in usual) / scale if usual else math.sqrt(count)
    return Scaled(column, mean, scale, max(_LEAST_LIMIT, limit), gaps)


def category_summary(
    column: Column, cells: pd.Series, groups: np.ndarray | None = None, least: int = 1
) -> Summary:
    """Count the rows of each category that at least `least` rows, or groups, have."""
    codes, keys = column.categories(cells)
    of_keys, names = pd.factorize(keys)
    codes = of_keys[codes]
    rows = units = np.bincount(codes, minlength=len(names))
    if groups is not None and least > 1:
        units = np.bincount(np.unique(np.stack([codes, groups]), axis=1)[0], minlength=len(names))
    held = {str(names[code]): (int(rows[code]), units[code]) for code in np.flatnonzero(rows)}
    gaps = held.pop("", None) is not None
    levels = {name: count for name, (count, n_units) in sorted(held.items()) if n_units >= least}
    return {"gaps": gaps, "levels": levels, "unnamed": len(levels) < len(held)}


def one_hot(column: Column, summaries: Sequence[Mapping[str, Any]], declared: Collection[str]) -> OneHot:
    """Give an input to each of the commonest categories. The `declared` ones stand in for unnamed ones."""
    counts = Counter[str]()
    for party in summaries:
        counts.update(party["levels"])
    levels = sorted(counts, key=lambda name: (-counts[name], name))
    if not levels or any(party["gaps"] for party in summaries):
        levels.insert(0, "")
    if any(party["unnamed"] for party in summaries):
        levels += [name for name in declared if name and name not in counts]
    return OneHot(column, tuple(sorted(levels[:MAX_LEVELS])))
