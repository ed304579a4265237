"""What a hub asks and what a site answers: records of arrays and plain values, from which no code is run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from fedsim.errors import FedsimError
from fedsim.store.records import storable

_LENGTH_BYTES = 8


class Code(StrEnum):
    """All that leaves a site when it refuses or fails. The reason's text, which may quote a cell, stays."""

    NOT_APPROVED = "not_approved"
    FILE_CHANGED = "file_changed"
    FILE = "file"
    VERSION = "version"
    ROSTER = "roster"
    COLUMNS = "columns"
    TRUST = "trust"
    TOO_FEW_ROWS = "too_few_rows"
    SMALL_GROUPS = "small_groups"
    LEDGER = "ledger"
    LEDGER_FULL = "ledger_full"
    CLOSED = "closed"
    OUT_OF_PLAN = "out_of_plan"
    DIVERGED = "diverged"
    FAILED = "failed"


MEANINGS = {
    Code.NOT_APPROVED: "its owner has not approved this study, or approved it before it was changed",
    Code.FILE_CHANGED: "its file has changed since the study was approved",
    Code.FILE: "its file cannot be read as the study says",
    Code.VERSION: "its release of fedsim would run the study with other settings, or is newer than the study",
    Code.ROSTER: "the study's roster does not have its key",
    Code.COLUMNS: "its policy does not allow all of the study's columns",
    Code.TRUST: "its policy does not accept the study's kind of privacy",
    Code.TOO_FEW_ROWS: "it has fewer rows than its policy's minimum",
    Code.SMALL_GROUPS: "without noise, sums over fewer rows than its policy's minimum would leave",
    Code.LEDGER: "the study's ε or δ is more than its ledger has left",
    Code.LEDGER_FULL: "its ledger has reached the size that its policy allows",
    Code.CLOSED: "its owner has closed this study for good, so it takes a new one, such as with another seed",
    Code.OUT_OF_PLAN: "the study has no such request, or the site has answered another in its place",
    Code.DIVERGED: "its training diverged, which a lower optimizer.lr may fix",
    Code.FAILED: "an error stopped it",
}


class Refusal(FedsimError):
    """Raised when a site will not answer. Its `code` goes to the hub, and its reason stays."""

    def __init__(self, code: Code, reason: str = "") -> None:
        super().__init__(reason or f"{MEANINGS[code].capitalize()}.")
        self.code = code


@storable
@dataclass(frozen=True)
class FlowerMessage:
    """One exchange of a round of training."""

    kind: str
    content: bytes


@storable
@dataclass(frozen=True)
class SiteRequest:
    """A request in the study with this digest. A site answers one for each step, fold and `place`.

    A `query` has its number in the fold as its place. A `message` has its round, and then its number among
    that round's exchanges. `encoding` is for a query that takes no raw rows.
    A sum that is asked `by_site` leaves unmasked, with the whole noise.
    """

    study: str
    fold: int
    place: list[int]
    query: Any = None
    encoding: dict[str, Any] | None = None
    message: FlowerMessage | None = None
    by_site: bool = False

    @property
    def step(self) -> str:
        return "train" if self.query is None else str(self.query.name)


@storable
@dataclass(frozen=True)
class SiteReply:
    answer: Any = None
    code: str | None = None


def bundle(messages: Iterable[bytes]) -> bytes:
    """Join the requests, or the replies, that cross the link together. Each follows its length."""
    return b"".join(part for message in messages for part in (len(message).to_bytes(_LENGTH_BYTES), message))


def unbundle(content: bytes) -> Iterator[bytes]:
    """Split what `bundle` has joined."""
    end = 0
    while end < len(content):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(content[end:start])
        yield content[start:end]
