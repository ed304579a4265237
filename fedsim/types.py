"""The small types that all layers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

TRAIN, VALIDATION, TEST = range(3)
UNUSED = -1
"""In place of a split: a row that a fold leaves out, such as one that the partition gave to no client."""
SPLIT_NAMES = ("train", "validation", "test")
SUBGROUP = "subgroup:"
"""It leads the name of a column of assignments.parquet that holds subgroups."""

ArrayDict = dict[str, np.ndarray]
"""Named arrays: a model's `state_dict`, an optimizer's state, a hook's result."""

Scalar = bool | bytes | float | int | str
"""A value in a strategy's config, or among a reply's metrics."""


ControlKind = Literal["matched", "alike", "unclipped", "clipped", "uncompressed", "punctual", "honest"]


@dataclass(frozen=True)
class ModelId:
    """One of a fold's models: the central one, the federated one, a client's local-only one, or a control."""

    kind: Literal["central", "federated", "local_only", "personal"] | ControlKind
    client: int | None = None

    @property
    def label(self) -> str:
        """Its value in the stored tables' `model` column, which all local-only models share."""
        return {"central": "MC", "federated": "MF", "local_only": "alone"}.get(self.kind, self.kind)

    @property
    def kind_in_words(self) -> str:
        """Its kind, as messages call it."""
        return {"alike": "IID", "punctual": "no-stragglers"}.get(self.kind, self.kind)

    @property
    def name(self) -> str:
        """Its name in file names, in jobs' keys and for `Run.model`."""
        return self.label if self.client is None else f"{self.label}{self.client}"


CENTRAL, FEDERATED = ModelId("central"), ModelId("federated")
LOCAL_ONLY = ModelId("local_only")
"""All local-only models together. One of them is `ModelId("local_only", client)`."""
PERSONAL = ModelId("personal")
"""All clients' personal models together."""
MATCHED, IID = ModelId("matched"), ModelId("alike")
UNCLIPPED, CLIPPED = ModelId("unclipped"), ModelId("clipped")
"""The controls, which training/controls.py describes. No stored table of scores has them.

Their kinds are part of the jobs' keys, and so decide the draws behind their explanations.
"""
WITHOUT = {
    "compression": ModelId("uncompressed"),
    "stragglers": ModelId("punctual"),
    "attack": ModelId("honest"),
}
"""For each fault, the control that lacks it and those after it."""


@dataclass(frozen=True)
class Rows:
    """Model inputs (float32, or unscaled integers), targets and row ids, in the order of the ids."""

    x: np.ndarray
    y: np.ndarray
    ids: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        by_position = getattr(self.x, "iloc", self.x)  # A table's raw rows are a DataFrame.
        return Rows(by_position[index], self.y[index], self.ids[index])


@dataclass(frozen=True)
class ClientRows:
    """One client's rows in a fold, as a hook sees them."""

    client: int
    train: Rows
    test: Rows


@dataclass(frozen=True)
class Request:
    """What the server tells a hook or a query. `final` marks the model that is kept."""

    fold: int
    round: int
    final: bool = False
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Sender:
    """All that a transform knows of its client.

    `draws` gives this round's generator for a purpose. `state` is the transform's own, and lasts.
    """

    client: int
    round: int
    draws: Callable[[str], np.random.Generator]
    state: ArrayDict


class Transform(Protocol):
    """A step between a client's training and its message. An update is the change of the shared weights."""

    def __call__(self, update: ArrayDict, sender: Sender, /) -> ArrayDict: ...
