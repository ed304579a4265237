"""A site's folder: its key, its policy, its ledger, its log and the models that it was given."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedsim.errors import SettingsError, StoreError
from fedsim.sites import keys
from fedsim.sites.cards import Card, Invitation, check_name, read_card, write_card
from fedsim.sites.site.ledger import Ledger, timestamp
from fedsim.sites.site.ledger_file import LedgerError
from fedsim.sites.site.policy import TEMPLATE, Policy, read_policy
from fedsim.store.files import make_private_folder, write_bytes


@dataclass(frozen=True)
class SiteFolder:
    """Only a rehearsal's is not `durable`: it cannot resume, so its ledger and log wait for no disk.

    One that is deleted before it is `seen` gets no log, and no report for its owner.
    """

    path: Path
    durable: bool = True
    seen: bool = True

    def __post_init__(self) -> None:
        if not self.card_file.is_file():
            raise StoreError(
                f"{self.path} is not a site's folder. Make one with `python -m fedsim.site init`, or name "
                "yours with --folder."
            )
        self._require_own_card()

    def _require_own_card(self) -> None:
        """Refuse a damaged card or key now, and not in the middle of a study."""
        key = keys.public_text(keys.read_key(self.key_file).public_key())
        with suppress(SettingsError):
            if self.card.key == key:
                return
        raise StoreError(
            f"{self.card_file} is damaged, or is not the card of the key beside it. Put back the copy that "
            "you sent to the coordinator, who has it in the hub's folder `sites`."
        )

    @classmethod
    def create(cls, path: Path, name: str, invitation: Invitation) -> "SiteFolder":
        check_name(name)
        make_private_folder(path)
        keys.write_key(path / "site.key", key := keys.new_key())
        write_bytes(path / "policy.toml", TEMPLATE.encode())
        Ledger.create(path / "ledger.sqlite")
        write_card(path / "invitation.json", invitation)
        write_card(path / "card.json", Card(name, keys.public_text(key.public_key())))
        return cls(path)

    def move(self, invitation: Invitation) -> None:
        """Dial the hub of this invitation from now on. Refuses while the site is serving."""
        with self.locked():
            write_card(self.path / "invitation.json", invitation)

    @property
    def card_file(self) -> Path:
        return self.path / "card.json"

    @property
    def key_file(self) -> Path:
        return self.path / "site.key"

    @property
    def policy_file(self) -> Path:
        return self.path / "policy.toml"

    @property
    def log_file(self) -> Path:
        return self.path / "log.jsonl"

    @property
    def card(self) -> Card:
        return read_card(self.card_file, Card, "site init")

    @property
    def invitation(self) -> Invitation:
        return read_card(self.path / "invitation.json", Invitation, "hub init")

    @property
    def policy(self) -> Policy:
        return read_policy(self.policy_file)

    def ledger(self) -> Ledger:
        """Open the ledger. Raises `LedgerError` if it is damaged, or the log's last line is torn."""
        if self.log_file.exists():
            with self._open_log() as file:
                self._require_whole_line(file)
        return Ledger(self.path / "ledger.sqlite", self.durable)

    def results(self, code: str) -> Path:
        """Return the path of the run folder for the study with this code."""
        return self.path / "models" / code

    def log(self, **entry: Any) -> None:
        """Append an entry to the log, and flush it to the disk. If that fails, the reply must not leave."""
        line = f"{json.dumps({'time': timestamp(), **entry})}\n".encode()
        with self._open_log() as file:
            self._require_whole_line(file)
            size = file.seek(0, os.SEEK_END)
            try:
                while line:  # A disk that is nearly full takes a part, and fails on the rest.
                    line = line[file.write(line) :]
                if self.durable:
                    os.fsync(file.fileno())
            except BaseException:
                with suppress(OSError):
                    file.truncate(size)
                raise

    @cached_property
    def _log_lock(self) -> FileLock:
        return FileLock(self.path / ".log.lock")

    @contextmanager
    def _open_log(self) -> Iterator[FileIO]:
        """Open the log under a lock, so that no command takes a line that is being written for a torn one."""
        try:
            with self._log_lock, self.log_file.open("a+b", buffering=0) as file:
                yield file
        except OSError as error:
            raise LedgerError(
                f"Cannot write the log {self.log_file}: {error.strerror}. The site answers nothing without "
                "it. Free some space on its disk, or check the folder's permissions, and run the same "
                "command again."
            ) from error

    def _require_whole_line(self, log: FileIO) -> None:
        if log.seek(0, os.SEEK_END) == 0:
            return
        log.seek(-1, os.SEEK_END)
        if log.read(1) != b"\n":
            raise LedgerError(
                f"The log {self.log_file} is damaged: its last line is torn, as by a full disk or a power "
                "cut. The site answers nothing until you have looked. Check the disk, end that line with a "
                "line break in a text editor, and run the same command again."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock for the block, so that only one process serves it."""
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise StoreError(f"Another process is serving the site in {self.path}. Stop it first.") from None
        except OSError as error:
            raise StoreError(
                f"Cannot write in {self.path}: {error.strerror}. Free some space on its disk, or check the "
                "folder's permissions."
            ) from error
        with held:
            yield
