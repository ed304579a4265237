"""A data set in memory: raw rows, and the ways to fit an encoder to them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import pandas as pd

from fedsim.data.doubts import Question
from fedsim.data.lazy_rows import LazyRows, digests_of
from fedsim.data.tables.cells import as_list, as_text, canonical
from fedsim.tasks.task import Task
from fedsim.types import Rows


class Encoder(Protocol):
    """Turns raw rows into model inputs."""

    @property
    def input_shape(self) -> tuple[int, ...]: ...

    def encode(self, rows: Any, /) -> np.ndarray:
        """Model inputs, float32 of shape (rows, *input_shape), for raw rows."""

    def to_columns(self, values: np.ndarray, /) -> np.ndarray:
        """Values by model input, summed into values by feature."""

    def to_json(self) -> dict[str, Any]: ...


class Preparation(Protocol):
    """How one kind of raw rows gets its encoder. Only a table's depends on the rows."""

    @property
    def private_not_covered(self) -> tuple[str, ...]:
        """Notes on what it takes as public, and so what a privacy guarantee does not cover."""

    def fit(self, rows: Any, /) -> Encoder:
        """Fit an encoder to these rows, without privacy."""

    def display(self, rows: Any, /) -> np.ndarray:
        """One number for each row and feature, to colour a plot; NaN where a value is missing."""

    def to_json(self) -> dict[str, Any]:
        """All that decides the encoder, besides the rows."""


def stated_size(records: int) -> int:
    """Round a site's size, as it states it before a study."""
    return max(10, round(records, -1))


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set's raw rows and targets, with all that is known of them.

    `ids` ascend; `test` is the publisher's split; `times` order the rows, where the file's order does not;
    `class_weights` are public constants; `pixel_scaling` is the mean and the SD by which pixels from 0 to 1
    are scaled.
    """

    name: str
    rows: Any
    targets: np.ndarray
    task: Task
    features: tuple[str, ...]
    ids: np.ndarray
    preparation: Preparation
    target: str = "(outcome)"
    """The name of a table's target column."""
    image_shape: tuple[int, int] | None = None
    pixel_scaling: tuple[float, float] = (0.0, 1.0)
    sites: np.ndarray | None = None
    site_names: tuple[str, ...] = ()
    groups: np.ndarray | None = None
    test: np.ndarray | None = None
    times: np.ndarray | None = None
    subgroups: Mapping[str, pd.Categorical] = field(default_factory=dict)
    file_sha256: str | None = None
    class_weights: tuple[float, ...] | None = None
    warnings: tuple[str, ...] = ()
    reading: tuple[dict[str, str], ...] = ()
    spellings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By column, each category's key and how the table mostly spells it."""
    for_new_rows: Mapping[str, Any] = field(default_factory=dict)
    """What a stored run needs to read another file as this one was read."""
    vocabulary: tuple[str, ...] = ()
    """Where rows are tokens, each one's name."""
    questions: tuple[Question, ...] = ()
    """Those that `dataset.confirm` leaves open. A study does not start with any."""
    given: Mapping[str, Any] | None = None
    """A table's keys to which answers add. None where the data have no keys to answer with."""

    at_sites: ClassVar[bool] = False
    """Whether the rows lie at real sites."""

    def __len__(self) -> int:
        return len(self.targets)

    def asking(self, questions: Sequence[Question]) -> "Dataset":
        """Add the questions that `dataset.confirm` leaves open. Data without keys get them as warnings."""
        if self.given is None:
            return replace(self, warnings=(*self.warnings, *(question.text for question in questions)))
        confirmed = {canonical(as_text(name)) for name in as_list(self.given.get("confirm"))}
        unanswered = [question for question in questions if canonical(question.column) not in confirmed]
        return replace(self, questions=(*self.questions, *unanswered))

    @cached_property
    def planned_rows(self) -> int:
        """The number of rows that the defaults go by. For a table's sites, it is what they would state."""
        if self.sites is None or self.at_sites or self.name != "table":
            return len(self)
        sizes = np.bincount(self.sites).tolist()
        return sum(map(stated_size, sizes)) if min(sizes) >= 10 else len(self)

    @cached_property
    def group_count(self) -> int | None:
        return None if self.groups is None else len(np.unique(self.groups))

    @property
    def unit_ids(self) -> np.ndarray:
        """Each row's group, or else its own id."""
        return self.ids if self.groups is None else self.groups

    @property
    def unit_word(self) -> str:
        """What is counted and split, in the plural."""
        return "rows" if self.groups is None else "groups"

    @cached_property
    def strata(self) -> np.ndarray:
        return self.task.strata(self.targets)

    @property
    def kind(self) -> str:
        return "table" if isinstance(self.rows, pd.DataFrame) else "image" if self.image_shape else "array"

    @property
    def holds_integers(self) -> bool:
        """Whether the model gets integers, such as tokens."""
        return np.dtype(getattr(self.preparation, "dtype", float)).kind != "f"

    @property
    def row_shape(self) -> tuple[int, ...]:
        return getattr(self.preparation, "input_shape", (len(self.features),))

    @cached_property
    def checksum(self) -> str:
        """A digest of all content that decides results, whatever form the file had."""
        names = (
            *self.task.to_json().values(),
            self.features,
            self.site_names,
            self.class_weights,
            self.preparation.to_json(),
        )
        digest = hashlib.sha256(json.dumps((*names, *self.vocabulary)).encode())
        content = self.row_digests if self.kind == "table" else self.rows
        if isinstance(content, LazyRows):
            content = np.frombuffer(f"{content.digest} {content.augmented}".encode(), np.uint8)
        for array in (content, self.targets, self.ids, self.sites, self.groups, self.test):
            digest.update(b"-" if array is None else np.ascontiguousarray(array).data)
        if self.times is not None:
            digest.update(np.ascontiguousarray(self.times).data)
        return digest.hexdigest()

    @cached_property
    def row_digests(self) -> np.ndarray:
        """A 64-bit digest of each row's features."""
        if self.kind != "table":
            return self.rows.row_digests if isinstance(self.rows, LazyRows) else digests_of(self.rows)
        return pd.util.hash_pandas_object(self.rows[list(self.features)], index=False).to_numpy()

    def take(self, positions: np.ndarray | slice) -> Any:
        """Give the raw features of the rows at `positions`."""
        return self.rows.iloc[positions] if self.kind == "table" else self.rows[positions]

    def raw_rows(self, positions: np.ndarray) -> Rows:
        """Give the rows at `positions` with their targets and ids, not encoded."""
        return Rows(self.take(positions), self.targets[positions], self.ids[positions])

    def fit_encoder(self, positions: np.ndarray) -> Encoder:
        """An encoder that has seen the rows at `positions` and no others."""
        return self.preparation.fit(self.take(positions))
