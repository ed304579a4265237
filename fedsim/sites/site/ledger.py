"""What a site must remember: its approvals, the ε that it spent, its replies and its state.

They share one SQLite file, so that a reply and the state that goes with it are stored together or not at all.
"""

import json
import math
import secrets
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from fedsim.privacy.lifetime import Cost, Lifetime
from fedsim.privacy.statement import epsilon_text
from fedsim.sites.messages import Code, Refusal
from fedsim.sites.site.ledger_file import LedgerFile
from fedsim.sites.site.policy import Policy
from fedsim.store.records import from_bytes, to_bytes

_CONSENT, _DIVERGENCES, _CLOSED = "consent", "divergences", "closed"
"""Keys in a study's state, beside those that its steps keep."""


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class Consent(NamedTuple):
    """Whether the owner has confirmed a study's roster, and allowed its small groups."""

    roster: bool = False
    small_groups: bool = False


@dataclass(frozen=True)
class Approval:
    """A study, and the file that it may read. All its noise comes from `secret`, which never leaves."""

    study: str
    text: str
    file: str
    file_sha256: str
    reading: dict[str, Any]
    secret: bytes
    consent: Consent


class Charge(NamedTuple):
    study: str
    time: str
    title: str
    epsilon: float
    delta: float


class _ApprovalRow(NamedTuple):
    study: str
    text: str
    file: str
    file_sha256: str
    reading: str
    secret: bytes
    time: str
    withdrawn: bool


def budget_text(lifetime: Lifetime) -> str:
    """Say what the studies have spent together, and how much of the lifetime budget that is."""
    spent, used = lifetime.spent, f"{lifetime.used:.0%} of" if lifetime.used <= 1 else "more than"
    return (
        f"Spent ε = {epsilon_text(spent.epsilon)} and δ = {spent.delta:g} in all, which uses {used} the "
        f"lifetime budget of ε = {lifetime.epsilon:g} and δ = {lifetime.delta:g}."
    )


class Ledger:
    """A site's record of its approvals, charges, replies and state.

    Opening it, and every method, raises `LedgerError` if the file is damaged or cannot be written.
    """

    def __init__(self, path: Path, durable: bool = True) -> None:
        self._file = LedgerFile(path, durable)

    @staticmethod
    def create(path: Path) -> None:
        LedgerFile.create(path)

    def close(self) -> None:
        self._file.close()

    def transaction(self) -> AbstractContextManager[None]:
        """Make the block's reads and changes one transaction. It keeps other commands waiting."""
        return self._file.transaction()

    def _approval_row(self, study: str) -> _ApprovalRow | None:
        row = self._file.row("approvals", study)
        return _ApprovalRow(*row) if row else None

    def approve(
        self, study: str, text: str, file: Path, digest: str, reading: Mapping[str, Any], consent: Consent
    ) -> None:
        """Record that a study may read this file, with a new secret for its noise.

        A study that has begun keeps its file's content and its secret: its replies are made from them.
        """
        secret, read_as = secrets.token_bytes(32), json.dumps(reading, sort_keys=True)
        with self._file.transaction():
            before = self._approval_row(study)
            if before and self._charged(study):
                secret = before.secret
                if (before.file_sha256, before.reading) != (digest, read_as):
                    raise Refusal(
                        Code.FILE_CHANGED,
                        "This study has begun on another version or reading of the file. Put that back, or "
                        "ask the coordinator for a new study, such as one with another seed.",
                    )
            else:
                self._file.delete("replies", study)
            self._file.put("approvals", study, text, str(file), digest, read_as, secret, timestamp(), False)
            self._file.put("state", study, _CONSENT, to_bytes(list(consent)))

    def withdraw(self, study: str) -> None:
        with self._file.transaction():
            if row := self._approval_row(study):
                self._file.put("approvals", *row._replace(withdrawn=True))

    def approvals(self, study: str | None = None) -> list[Approval]:
        """List the approvals that are not withdrawn: all, or that of one study."""
        if study is None:
            rows = [_ApprovalRow(*row) for row in self._file.rows("approvals")]
        else:
            rows = [row] if (row := self._approval_row(study)) else []
        return [
            Approval(
                row.study,
                row.text,
                row.file,
                row.file_sha256,
                json.loads(row.reading),
                row.secret,
                self._consent(row.study),
            )
            for row in sorted(rows, key=lambda row: row.time)
            if not row.withdrawn
        ]

    def _consent(self, study: str) -> Consent:
        return Consent(*self.state(study, _CONSENT) or ())

    def consent_when_begun(self, study: str) -> Consent | None:
        """Return the consent under which a study has begun, or None if it has not."""
        return self._consent(study) if self._charged(study) else None

    def confirmed_keys(self) -> set[tuple[str, str]]:
        """Collect each site's name and key from the confirmed rosters of the approvals that stand."""
        confirmed = [approval for approval in self.approvals() if approval.consent.roster]
        return {entry for approval in confirmed for entry in json.loads(approval.text)["roster"].items()}

    def charges(self) -> list[Charge]:
        return [Charge(*row) for row in self._file.rows("charges")]

    def _charged(self, study: str) -> bool:
        return self._file.row("charges", study) is not None

    def began_in_first_format(self, study: str) -> bool:
        """Return whether the study was charged before this ledger was converted from the first format."""
        return self._file.row("first_format_studies", study) is not None

    def lifetime(self, policy: Policy) -> Lifetime:
        """Return the policy's budget, with all the studies with noise that have been charged."""
        charged = [
            Cost(charge.epsilon, charge.delta, self.state(charge.study, _DIVERGENCES))
            for charge in self.charges()
            if math.isfinite(charge.epsilon)
        ]
        return Lifetime(policy.lifetime_epsilon, policy.lifetime_delta, charged)

    def require_room(self, study: str, cost: Cost, policy: Policy) -> Lifetime:
        """Return the budget with this study charged, or refuse it if it would be overdrawn."""
        lifetime = self.lifetime(policy)
        charged = lifetime if self._charged(study) else lifetime.after(cost)
        if charged is None or charged.used > 1:  # The owner may have lowered the limits since.
            raise Refusal(
                Code.LEDGER,
                f"The study costs ε = {epsilon_text(cost.epsilon)} and δ = {cost.delta:g}, for which this "
                f"site's budget has no room. {budget_text(lifetime)}",
            )
        return charged

    def charge(self, study: str, title: str, cost: Cost, policy: Policy) -> None:
        """Charge a study's whole cost, once, before anything leaves."""
        with self._file.transaction():
            if self._charged(study):
                return
            if math.isfinite(cost.epsilon):
                divergences = self.require_room(study, cost, policy).charged[-1].divergences
                self._file.put("state", study, _DIVERGENCES, to_bytes(divergences))
            self._file.put("charges", study, timestamp(), title, cost.epsilon, cost.delta)

    def require_space(self, policy: Policy) -> None:
        """Refuse to store anything more in a ledger that has reached the policy's size."""
        if self._file.size() >= policy.ledger_gigabytes * 1e9:
            raise Refusal(
                Code.LEDGER_FULL,
                f"The ledger has reached the policy's ledger_gigabytes = {policy.ledger_gigabytes:g}. Raise "
                "that, or delete a finished study's replies with `python -m fedsim.site close CODE`.",
            )

    def close_study(self, study: str) -> None:
        """End a study for good, and delete its replies and state. Its charge and its consent stay."""
        with self._file.transaction():
            kept = {key: self.state(study, key) for key in (_CONSENT, _DIVERGENCES)} | {_CLOSED: True}
            self._file.delete("replies", study)
            self._file.delete("state", study)
            for key, value in kept.items():
                self._file.put("state", study, key, to_bytes(value))
        self._file.shrink()

    def is_closed(self, study: str) -> bool:
        return bool(self.state(study, _CLOSED))

    def claim(self, study: str, slot: str, request: str) -> bytes | None:
        """Reserve a slot for the request with this digest, and return its stored reply, if any.

        A slot goes to its first request for good. Another would get the same noise, and could cancel it.
        """
        with self._file.transaction():
            if self.is_closed(study):  # Another command may have closed it during this request.
                raise Refusal(Code.CLOSED)
            if (row := self._file.row("replies", study, slot)) is None:
                self._file.put("replies", study, slot, request, None)
                return None
        _, _, first, reply = row
        if first != request:
            raise Refusal(Code.OUT_OF_PLAN, f"Another request for {slot} came before this one.")
        return reply and zlib.decompress(reply)

    def settle(self, study: str, slot: str, reply: bytes, state: Mapping[str, Any]) -> None:
        """Store a claimed slot's reply and the site's new state, in one transaction."""
        with self._file.transaction():
            if claimed := self._file.row("replies", study, slot):
                _, _, request, _ = claimed
                self._file.put("replies", study, slot, request, zlib.compress(reply, 1))
            for key, value in state.items():
                self._file.put("state", study, key, to_bytes(value))

    def state(self, study: str, key: str) -> Any:
        row = self._file.row("state", study, key)
        return from_bytes(row[-1]) if row else None
