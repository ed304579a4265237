"""Doubts about a target's classes: values that are no outcome, rare ones, and counts."""

from collections.abc import Iterator

import numpy as np

from fedsim.data.doubts import Doubt, Note, Question
from fedsim.data.tables.cells import key_of
from fedsim.tasks.classification import Classification
from fedsim.tasks.task import TargetColumn
from fedsim.wording import listed

_RARE_ROWS = 5
_COUNT_VALUES, _MANY_CLASSES = 6, 20
_CODED_SHARE = 0.15
_UNKNOWN = frozenset(
    {"unknown", "unk", "not known", "don't know", "dont know", "dk", "refused", "missing", "pending"}
    | {"not recorded", "not available", "not applicable", "not done", "no answer", "no data", "unsure"}
    | {"don’t know", "do not know", "not ascertained", "not stated", "not reported", "declined to answer"}
)


def class_doubts(
    column: TargetColumn, task: Classification, labels: np.ndarray, one_site: bool
) -> list[Doubt]:
    """Ask about values that may be no outcome at all, and tell of classes that are too rare to learn.

    A class that is rare at `one_site` may be common at the others.
    """
    name, names, words = column.name, np.array(column.names, object), np.isnan(column.numbers)
    positive = column.positive
    if positive is not None and words.any() and not words[positive].any():
        seen = f"'{name}' has words among its numbers, such as '{names[words][0]}', which count as negative."
        return [_no_outcome(name, seen, list(names[words][:10]))]
    others, fate = (np.ones(len(names), bool), "a class") if positive is None else (~positive, "negative")
    if unknown := list(unknown_questions(column, others, fate)):
        return [*unknown]
    if not column.declared and _has_minus_one(column):
        return [_no_outcome(name, f"'{name}' has a few -1 beside 0 and 1, which count as {fate}.", ["-1"])]
    counts = np.bincount(labels)
    if one_site or not (rare := counts < _RARE_ROWS).any():
        return []
    classes = np.array(task.classes, object)
    shown = listed([f"'{label}' ({count})" for label, count in zip(classes[rare], counts[rare], strict=True)])
    seen = f"'{name}' has classes of under {_RARE_ROWS} rows, too few to learn or to score: {shown}."
    # Slips beside two classes take away the AUROC, the odds ratios and all else that needs just two.
    if not column.declared and (~rare).sum() == 2 and counts[rare].sum() < 0.05 * counts.sum():
        return [_no_outcome(name, seen, list(classes[rare][:10]))]
    if not column.declared and rare.sum() > _MANY_CLASSES and counts[rare].sum() > counts.sum() / 2:
        return [Question(name, seen, "If it is a number, write it as one in the file; or else merge classes")]
    return [Note(name, seen)]


def _has_minus_one(column: TargetColumn) -> bool:
    """Tell whether -1 is a rare third value beside 0 and 1, and not named as positive."""
    if column.numbers.tolist() != [-1, 0, 1] or (column.positive is not None and column.positive[0]):
        return False
    rows = np.bincount(column.codes, minlength=3)
    return bool(rows[0] < _CODED_SHARE * rows.sum())


def unknown_questions(column: TargetColumn, chosen: np.ndarray, fate: str) -> Iterator[Question]:
    """Ask about those of the `chosen` values that say that the outcome is not known. They count as `fate`."""
    names = [name for name, is_chosen in zip(column.names, chosen, strict=True) if is_chosen]
    if unknown := [name for name in names if key_of(name) in _UNKNOWN]:
        yield _no_outcome(column.name, f"In '{column.name}', '{unknown[0]}' counts as {fate}.", unknown)


def _no_outcome(name: str, seen: str, values: list[str]) -> Question:
    remedy = "To fix a slip, use dataset.recode. To leave out rows whose outcome is not known"
    return Question(name, seen, remedy, {"missing": {name: values}})


def count_questions(name: str, numbers: np.ndarray, rows: np.ndarray | None) -> Iterator[Question]:
    """Ask whether classes with these `numbers`, and so many `rows` each, are a count.

    Counts are whole numbers from 0 up. Codes for classes, such as digits, are few and about equally common.
    """
    whole = len(numbers) >= _COUNT_VALUES and ((numbers >= 0) & (numbers % 1 == 0)).all()
    if whole and (len(numbers) > 10 or rows is None or rows.max() > 2 * rows.min()):
        seen = f"The target '{name}' looks like a count, and is read as {len(numbers)} classes with no order."
        yield Question(name, seen, "To predict it as a number", {"task": "regression"})
