"""Finding a site that codes or spells a column's values in its own way."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.tables.cells import TRUTH, Values, as_text
from fedsim.wording import listed

MOST_NUMBER_CODES = 7
"""A column with more different numbers is a count or a measurement."""
_EXPECTED_ROWS = 5
_SAME_SHARES = 0.2


def as_codes(cells: pd.Series | np.ndarray) -> pd.Categorical | None:
    """Give a parsed column as its values' keys, or None if it holds dates or many different numbers."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return pd.Categorical(cells)
    if cells.dtype.kind != "f" or len(pd.unique(np.asarray(cells)[:1000])) > 4 * MOST_NUMBER_CODES:
        return None
    numbers = pd.Categorical(cells)
    return numbers.rename_categories(list(map(as_text, numbers.categories)))


def outcome_codes(cells: pd.Series) -> pd.Categorical:
    """Give a target's classes or an event column as keys, with all words for yes and no as 1 and 0."""
    values = Values(cells)
    keys = values.keys
    if set(keys) - {""} <= TRUTH.keys() and set(keys) - {""} != {"f"}:
        keys = np.array([as_text(TRUTH.get(key)) for key in keys], object)
    codes, levels = pd.factorize(np.where(keys == "", np.nan, keys), sort=True)
    return pd.Categorical.from_codes(codes[values.codes], pd.Index(levels, dtype=object))


def could_be_recoded(ours: Collection[str], theirs: Collection[str], are_numbers: bool) -> bool:
    """Tell whether two sites' values could be the same ones in other codes: each has some of its own."""
    if are_numbers and (abs(len(ours) - len(theirs)) > 1 or max(len(ours), len(theirs)) > MOST_NUMBER_CODES):
        return False
    return bool({*ours} - {*theirs} and {*theirs} - {*ours} and len({*ours, *theirs}) > 2)


def usual_site(by_size: Mapping[str, Collection[str]], positive: Collection[str] | None = None) -> str:
    """Choose the site whose values the others should take: the first, which is the largest.

    An outcome, which has `positive` values, goes from 1 and 2 to 0 and 1 and not the other way, where
    `dataset.positive=1` would come to mean its absence.
    """
    first = next(iter(by_size))
    if positive is None or "2" in positive or {*by_size[first]} != {"1", "2"}:
        return first
    return next((site for site, values in by_size.items() if {*values} == {"0", "1"}), first)


def code_questions(
    name: str,
    codes: pd.Categorical,
    are_numbers: bool,
    sites: np.ndarray,
    site_names: Sequence[str],
    positive: Collection[str] | None = None,
) -> Iterator[Question]:
    """Ask about the sites that lack a common value of the usual site, and have one that it lacks."""
    known, levels = codes.codes >= 0, np.array(codes.categories, object)
    cells = sites[known] * len(levels) + codes.codes[known]
    counts = np.bincount(cells, minlength=len(site_names) * len(levels)).reshape(len(site_names), -1)
    by_size = np.argsort(-counts.sum(axis=1), kind="stable")
    values = {site_names[place]: list(levels[counts[place] > 0]) for place in by_size}
    first = usual_site(values, positive)
    usual, theirs, odd, swapped = values[first], counts[site_names.index(first)], {}, False
    for site, own in zip(site_names, counts, strict=True):
        if could_be_recoded(values[site], usual, are_numbers) and _look_recoded(own, theirs, are_numbers):
            odd[site] = values[site]
            swapped |= _look_swapped(own[own > 0], theirs[theirs > 0])
    if odd:
        yield recode_question(name, odd, usual, f"at {first}", swapped)


def _look_swapped(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Tell whether two values' counts match far better the other way round, as with 1 yes and 2 no."""
    if not len(ours) == len(theirs) == 2:
        return False
    straight, crossed = np.abs(ours / ours.sum() - theirs[0] / theirs.sum())
    return bool(straight - crossed > _SAME_SHARES)


def _look_recoded(ours: np.ndarray, theirs: np.ndarray, are_numbers: bool) -> bool:
    """Tell whether two sites' counts by value are those of one column in two codes.

    Each site must have no row of a value that the other's share would give it several of. A scale on which
    the patients differ does that too at its ends, but then the paired values' shares do not match.
    """
    for own, other in ((ours, theirs), (theirs, ours)):
        if not (other[own == 0] / other.sum() * own.sum() >= _EXPECTED_ROWS).any():
            return False
    if (common := (ours > 0) & (theirs > 0)).sum() < 2:
        return True
    if are_numbers:
        paired = [counts[counts > 0] / counts.sum() for counts in (ours, theirs)]
    else:
        paired = [
            np.append(counts[common], counts[~common].sum()) / counts.sum() for counts in (ours, theirs)
        ]
    size = min(map(len, paired))
    return bool(np.abs(paired[0][:size] - paired[1][:size]).max() < _SAME_SHARES)


def recode_question(
    name: str, odd: dict[str, list[str]], usual: Sequence[str], where: str, swapped: bool = False
) -> Question:
    """Ask about sites whose values, `odd`, are not the `usual` ones, which are found `where`.

    A site that asks about its own file is called "". No pairs are offered if some may be `swapped`.
    """
    site, values = next(iter(odd.items()))
    others = f" It also differs at {listed(list(odd)[1:])}." if len(odd) > 1 else ""
    here = f"at {site}" if site else "here"
    seen = f"'{name}' has {_quoted(values)} {here}, and {_quoted(usual)} {where}.{others}"
    pairs = {site: _likely_pairs(values, usual) for site, values in odd.items()}
    if all(pairs.values()) and not swapped:
        answer = {"recode": {name: pairs if site else pairs[site]}}
        return Question(name, seen, "If they mean the same, and pair up like this", answer)
    form = f"{{{site}:{{OLD:NEW}}}}" if site else "{OLD:NEW}"
    return Question(name, seen, f"If they mean the same, pair them: dataset.recode={{{name}:{form}}}")


def _quoted(values: Sequence[str]) -> str:
    return listed([repr(value) for value in values], 8)


def _likely_pairs(values: Sequence[str], usual: Sequence[str]) -> dict[str, str]:
    """Pair numbers in their order, and words by their first letter. Empty where that is no safe guess."""
    numbers = pd.to_numeric(pd.Series([*values, *usual]), errors="coerce")
    if numbers.notna().all():
        ordered = sorted(values, key=float), sorted(usual, key=float)
        return dict(zip(*ordered, strict=True)) if len(values) == len(usual) else {}
    lacking = [value for value in usual if value not in values]
    matches = {old: [new for new in lacking if new[0] == old[0]] for old in values if old not in usual}
    pairs = {old: new[0] for old, new in matches.items() if len(new) == 1}
    return pairs if len(set(pairs.values())) == len(matches) else {}
