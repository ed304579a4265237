"""Finding copies of a row: twins that are more than chance gives."""

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from fedsim.data.doubts import COPIES, Question

_MOST_COPIES = 20
"""More equal rows than this are a common kind of patient, such as one with no symptom."""
_ODDS_RATIO = 3
_CHANCE = 1e-4
_NEARLY_CONSTANT = 0.8


def groups_of_copies(
    rows: pd.DataFrame, targets: np.ndarray, sites: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray | None:
    """Number the rows so that copies, and the rows of a group, share a number. None if there are no copies.

    Twins are equal in every feature, in the outcome and in the site.
    """
    columns = [*(rows[name] for name in rows), *targets.reshape(len(rows), -1).T]
    whole = np.zeros(len(rows), np.uint64) if sites is None else pd.util.hash_array(sites)
    for place, cells in enumerate(columns):
        whole += _hashes(cells, place)
        if place % 4 == 3 and pd.Index(whole).is_unique:
            return None
    patterns = pd.factorize(whole)[0]
    counted = np.bincount(patterns)[patterns] <= _MOST_COPIES
    if groups is not None:
        counted &= ~pd.DataFrame({"pattern": patterns, "group": groups}).duplicated().to_numpy()
    if not _beyond_chance(columns, whole, counted):
        return None
    copies = pd.factorize(np.where(counted, patterns, -1 - np.arange(len(rows))))[0]
    return copies.astype(np.int64) if groups is None else _joined(groups, copies)


def twins_question(target: str, groups: np.ndarray | None, joined: np.ndarray) -> Question:
    """Ask about copies, for a study that cannot keep them together. `joined` is from `groups_of_copies`."""
    repeats = (len(joined) if groups is None else groups.max() + 1) - (joined.max() + 1)
    return Question(
        COPIES,
        f"{repeats:,} rows repeat another in every feature and in '{target}', more than "
        "chance gives. If they are copies, a patient counts several times, and an ε is false.",
        "If so, remove the copies from the file, or name each row's patient with dataset.group_column",
        private=True,
    )


def _hashes(cells: pd.Series | np.ndarray, place: int) -> np.ndarray:
    """Hash a column's cells, so that a row's hash is the sum over its columns."""
    hashes = pd.util.hash_pandas_object(pd.Series(cells), index=False).to_numpy()
    return np.asarray(pd.util.hash_array(hashes + np.uint64(place + 1)))


def _equal_pairs(hashes: np.ndarray) -> int:
    counts = np.bincount(pd.factorize(hashes)[0])
    return int(np.sum(counts * (counts - 1)) // 2)


def _beyond_chance(columns: list[pd.Series | np.ndarray], whole: np.ndarray, counted: np.ndarray) -> bool:
    """Tell whether twins far outnumber the pairs that differ in just one column, whichever that is.

    Twins by chance have such near twins, also where columns are correlated. Copies have none.
    """
    rows, twins, chance = int(counted.sum()), _equal_pairs(whole[counted]), 1.0
    for place, cells in enumerate(columns if twins else ()):
        hashes = _hashes(cells, place)[counted]
        share = _equal_pairs(hashes) / (rows * (rows - 1) / 2)
        if share > _NEARLY_CONSTANT:
            continue
        pairs = _equal_pairs(whole[counted] - hashes)
        if twins * (1 - share) < _ODDS_RATIO * (pairs - twins) * share:
            return False
        chance = min(chance, bdtrc(twins - 1, pairs, share))
    return chance < _CHANCE


def _joined(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Join the groups that share a copy."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    offset = groups.max() + 1
    links = coo_array((np.ones(len(groups)), (groups, offset + copies)), (offset + copies.max() + 1,) * 2)
    return pd.factorize(connected_components(links, directed=False)[1][groups])[0].astype(np.int64)
