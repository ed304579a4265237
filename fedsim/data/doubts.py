"""Doubts about a table: questions, which stop a study before training, and notes, which change no result."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedsim.errors import DataError
from fedsim.wording import counted

_WORD = re.compile(r"(?!(?i:null|true|false|inf|nan)$)[A-Za-z_][\w.-]*|\d{4}-\d\d-\d\d", re.ASCII)
COPIES = "copies"
"""In `dataset.confirm`, it says that equal rows are different patients. No column's confirmation does."""


@dataclass(frozen=True)
class Note:
    """A remark on a column, for the table of how columns were read."""

    column: str
    text: str


@dataclass(frozen=True)
class Question:
    """A doubt that could change the result. Naming its `column` in `dataset.confirm` dismisses it.

    `text` says what was seen, and `remedy` what to do if that is a fault. `answer` has the `dataset` keys
    that do it, where keys can. A `private` question matters only under privacy, or at a real site.
    """

    column: str
    text: str
    remedy: str
    answer: Mapping[str, Any] = field(default_factory=dict)
    private: bool = False


Doubt = Note | Question


class OpenQuestions(DataError):
    """A table raises questions. The message asks them all, and ends in the keys that answer them.

    `given` are the `dataset` keys in force. A key that is given twice keeps only its last value, so the
    answers include them. At a site, `own_keys` are those that its owner can give.
    """

    def __init__(
        self,
        questions: Sequence[Question],
        given: Mapping[str, Any],
        opening: str = "",
        own_keys: Collection[str] | None = None,
    ) -> None:
        self.questions, self.given, self._own_keys = list(questions), given, own_keys
        count = counted(len(self.questions), "question")
        opening = opening or "The table raises {}, so nothing was trained."
        super().__init__("\n".join([opening.format(count), *self._numbered(), *self._closing()]))

    def __reduce__(self) -> tuple[Any, ...]:
        return DataError, self.args

    @property
    def answers(self) -> dict[str, Any]:
        """The keys that treat each doubt as a fault."""
        merged: dict[str, Any] = {}
        for question in self.questions:
            for key, value in question.answer.items():
                merged[key] = _merged(merged.get(key, self.given.get(key)), value, key)
        return merged

    @property
    def confirmation(self) -> dict[str, Any]:
        """The key that says that each column is right as it stands."""
        return {"confirm": _merged(self.given.get("confirm"), [q.column for q in self.questions], "confirm")}

    def _numbered(self) -> Iterable[str]:
        for number, question in enumerate(self.questions, 1):
            keys = f": {as_words(question.answer)}" if question.answer else "."
            yield f"{number:2}. {question.text}\n    {question.remedy}{keys}"

    def _closing(self) -> Iterable[str]:
        answers = self.answers
        own = {key: answers[key] for key in answers if self._own_keys is None or key in self._own_keys}
        if own:
            yield f"To give the answers above, check them and add:\n    {as_words(own)}"
        if others := {key: value for key, value in answers.items() if key not in own}:
            yield f"Ask the coordinator for a study with:\n    {as_words(others)}"
        yield f"For the columns that are right as they stand, add:\n    {as_words(self.confirmation)}"


def _merged(old: Any, new: Any, key: str) -> Any:
    """Add an answer to a key's value so far."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{name: _merged(old.get(name), value, key) for name, value in new.items()}}
    if old is None or not isinstance(new, list) or key in ("convert", "bounds"):
        return new
    return list(dict.fromkeys([*(old if isinstance(old, list | tuple | set) else [old]), *new]))


def as_words(keys: Mapping[str, Any]) -> str:
    """Write `dataset` keys as words that can be pasted into a shell."""
    words = (f"dataset.{key}={_as_typed(value)}" for key, value in keys.items())
    # Double quotes work in every shell, but leave these characters to it.
    return " ".join(shlex.quote(word) if re.search(r'["$`!\\]', word) else f'"{word}"' for word in words)


def _as_typed(value: Any) -> str:
    """Write a value in the command line's grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_as_typed(name)}:{_as_typed(own)}" for name, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).removesuffix(".0")
    if _WORD.fullmatch(value) or re.fullmatch(r"0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.\d{0,9}[1-9]", value):
        return value
    return "'" + value.replace("'", "\\'") + "'"


def as_warnings(doubts: Iterable[Doubt]) -> tuple[str, ...]:
    """Word doubts as warnings, for data that a program has prepared and that have no keys to answer with."""
    return tuple(doubt.text for doubt in doubts)
