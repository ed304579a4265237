"""The ledger's SQLite file, sealed so that damage shows before it can be read as less spent.

SQLite has no checksums: a flipped bit reads as another number, and a lost row as none. So each change also
updates the *seal*, a sum of the digests of all rows. Opening the file checks it whole against the seal. The
digests then stay in memory, and a request checks only the rows that it reads, or their absence, against them.

The seal guards against accidents. Whoever can write the file can also write a seal.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedsim.errors import StoreError
from fedsim.sites.site import first_ledger

_FORMAT = 2
_KEY_COLUMNS = {
    "approvals": ("study",),
    "charges": ("study",),
    "replies": ("study", "slot"),
    "state": ("study", "key"),
    "first_format_studies": ("study",),
}
"""A row begins with its key. In the file, each table's name begins with `sealed_`."""
_MODULUS = 2**256
_LOCK_SECONDS = 60
Row = tuple[Any, ...]


class LedgerError(StoreError):
    """The site cannot rely on its ledger or its log, so it answers nothing, not even a refusal."""


class _Damaged(Exception):
    """Says what does not fit."""


def _digest(label: str, values: Iterable[Any]) -> int:
    hashed = hashlib.sha256(label.encode())
    for value in values:
        content = value if isinstance(value, bytes) else ascii(value).encode()
        hashed.update(f" {type(value).__name__} {len(content)} ".encode())
        hashed.update(content)
    return int.from_bytes(hashed.digest())


def _seal(total: int, writes: int) -> str:
    return f"{(total + _digest('writes', [writes])) % _MODULUS:064x}"


def _at_key(table: str, columns: int | None = None) -> str:
    conditions = " AND ".join(f"{name} = ?" for name in _KEY_COLUMNS[table][:columns])
    return f"FROM sealed_{table} WHERE {conditions}"


class LedgerFile:
    """Rows by table and key. Each is as it was written, or `LedgerError` is raised.

    A file that is not `durable` may be damaged when the process is killed.
    """

    def __init__(self, path: Path, durable: bool = True) -> None:
        self._path, self._durable = path, durable
        self._database: Any = None
        self._digests: dict[str, dict[Row, int]] = {}
        self._total = 0
        self._writes = 0
        """The changes so far, which tell an older copy from this file."""
        self._stamp: Any = None
        """The file's identity, size and time when it was last known to be sound."""
        self._in_transaction = self._changed = False
        with self.transaction():
            pass

    @classmethod
    def create(cls, path: Path) -> None:
        """Create an empty ledger.

        It is made in the first format, which opening converts, so that there is one way to the layout.
        """
        with _as_ledger_errors(path):
            path.touch(0o600)
            with closing(sqlite3.connect(path)) as database:
                database.executescript(";".join(first_ledger.TABLES))
        cls(path).close()

    def close(self) -> None:
        if self._database is not None:
            self._database.close()  # It rolls back what is not committed.
        self._database = self._stamp = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Store all changes inside it, or none. No other process writes meanwhile. It can be nested."""
        if self._in_transaction:
            yield
            return
        self._in_transaction, self._changed = True, False
        try:
            with _as_ledger_errors(self._path):
                self._begin()
                yield
                self._commit()
        except BaseException as error:
            if self._changed or self._stamp is None or isinstance(error, LedgerError):
                self.close()  # The digests in memory may be wrong now, so the next use checks the file anew.
            else:
                self._database.rollback()
            raise
        finally:
            self._in_transaction = False

    def _begin(self) -> None:
        """Begin a transaction, and check the whole file first if it has changed since the last one."""
        if (stamp := self._read_stamp()) != self._stamp:
            self.close()
            address = f"{self._path.absolute().as_uri()}?mode=rw"
            self._database = sqlite3.connect(address, _LOCK_SECONDS, isolation_level=None, uri=True)
            if not self._durable:
                self._database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
        self._database.execute("PRAGMA shrink_memory")  # Read the disk, and not SQLite's cache of it.
        self._database.execute("BEGIN IMMEDIATE")
        # Another command, such as `withdraw`, may have written within one tick of the file's clock.
        if self._stamp is None or not self._seal_fits():
            self._stamp = None
            self._check_whole()
            self._stamp = stamp

    def _commit(self) -> None:
        if self._changed:
            writes = self._writes + 1
            self._database.execute(
                "UPDATE seal SET writes = ?, digest = ?", (writes, _seal(self._total, writes))
            )
        self._database.commit()
        if self._changed:
            self._writes, self._stamp = writes, self._read_stamp()

    def _read_stamp(self) -> tuple[int, int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _select(self, query: str, *values: Any) -> list[Row]:
        return list(self._database.execute(query, values))

    def _seal_fits(self) -> bool:
        return self._select("SELECT * FROM seal") == [(self._writes, _seal(self._total, self._writes))]

    def _check_whole(self) -> None:
        """Check the file's integrity, format and seal, and convert a ledger of the first format."""
        if self._select("PRAGMA integrity_check(1)") != [("ok",)]:
            raise _Damaged("it fails SQLite's own check")
        if not self._select("SELECT name FROM sqlite_master"):
            raise _Damaged("it is empty")
        if first_ledger.has_its_layout(self._database):
            self._convert()
            return
        if self._select("PRAGMA user_version") != [(_FORMAT,)]:
            raise _Damaged("its format is not one that this release of fedsim knows")
        self._read_digests()
        seals = self._select("SELECT * FROM seal")
        if len(seals) != 1 or seals[0][1] != _seal(self._total, seals[0][0]):
            raise _Damaged("its rows do not match their checksum")
        if seals[0][0] < self._writes:
            raise _Damaged("an older copy has taken its place")
        self._writes = seals[0][0]

    def _read_digests(self) -> None:
        layout = self._select("SELECT sql FROM sqlite_master WHERE sql NOT NULL ORDER BY name")
        self._total = _digest("layout", [statement for (statement,) in layout])
        for table, key_columns in _KEY_COLUMNS.items():
            rows = self._database.execute(f"SELECT * FROM sealed_{table}")
            self._digests[table] = {row[: len(key_columns)]: _digest(table, row) for row in rows}
            self._total += sum(self._digests[table].values())

    def _convert(self) -> None:
        """Seal a ledger of the first format, within the open transaction.

        Every table is renamed, so no damage makes a sealed ledger pass for a first one, and the release that
        wrote those cannot write to this one.
        """
        if self._writes:
            raise _Damaged("an older copy has taken its place")
        for fault in first_ledger.faults(self._database, self._path.parent):
            raise _Damaged(fault)
        self._changed = True
        for statement in (
            "CREATE TABLE sealed_first_format_studies (study TEXT PRIMARY KEY)",
            "INSERT INTO sealed_first_format_studies SELECT study FROM charges",
            *(f"ALTER TABLE {name} RENAME TO sealed_{name}" for name in first_ledger.TABLE_NAMES),
            "CREATE TABLE seal (writes, digest)",
            "INSERT INTO seal VALUES (0, '')",
            f"PRAGMA user_version = {_FORMAT}",
        ):
            self._database.execute(statement)
        self._read_digests()

    def row(self, table: str, *key: str) -> Row | None:
        """Read and check the row with this key, or return None if none was written."""
        with self.transaction():
            rows = self._select(f"SELECT * {_at_key(table)}", *key)
            written = [self._digests[table][key]] if key in self._digests[table] else []
            if [_digest(table, row) for row in rows] != written:
                raise _Damaged(f"a row of its {table} is not as it was written")
            return rows[0] if rows else None

    def rows(self, table: str) -> list[Row]:
        """Read and check all rows of a table, in the order in which they were written."""
        with self.transaction():
            rows = self._select(f"SELECT * FROM sealed_{table} ORDER BY rowid")
            if sorted(_digest(table, row) for row in rows) != sorted(self._digests[table].values()):
                raise _Damaged(f"its {table} are not as they were written")
            return rows

    def put(self, table: str, *row: Any) -> None:
        """Add a row, or replace the one with its key."""
        key = row[: len(_KEY_COLUMNS[table])]
        with self.transaction():
            self._changed = True
            self._database.execute(f"REPLACE INTO sealed_{table} VALUES ({', '.join('?' * len(row))})", row)
            # Read back, since SQLite stores some values as another type, such as an ε of 3 as 3.0.
            stored = self._select(f"SELECT * {_at_key(table)}", *key)
            if len(stored) != 1:
                raise _Damaged(f"it does not keep a new row of its {table}")
            digest = _digest(table, stored[0])
            self._total += digest - self._digests[table].get(key, 0)
            self._digests[table][key] = digest

    def size(self) -> int:
        """Return the file's size in bytes."""
        with _as_ledger_errors(self._path):
            return self._path.stat().st_size

    def shrink(self) -> None:
        """Give the disk back the space of deleted rows."""
        with self.transaction():
            pass
        with _as_ledger_errors(self._path), closing(self):
            self._database.execute("VACUUM")

    def delete(self, table: str, study: str) -> None:
        """Delete a study's rows."""
        with self.transaction():
            self._changed = True
            self._database.execute(f"DELETE {_at_key(table, 1)}", (study,))
            for key in [key for key in self._digests[table] if key[0] == study]:
                self._total -= self._digests[table].pop(key)


@contextmanager
def _as_ledger_errors(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with the file into a `LedgerError`."""
    try:
        yield
    except FileNotFoundError as error:  # A new one would forget all that was spent.
        raise LedgerError(
            f"The ledger {path} is missing. Put it back: the site cannot serve without it."
        ) from error
    except OSError as error:
        raise _unusable(path, error.strerror, "Check the disk and the file's permissions") from error
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The higher bits only refine it.
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            raise _unusable(path, error, "Close the other program that has it open") from error
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
            raise _unusable(path, error, "Free some space on its disk, or have the disk checked") from error
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM):
            raise _unusable(path, error, "Let this account write to the file and its folder") from error
        raise _damaged(path, "SQLite cannot read it") from error
    except UnicodeDecodeError as error:  # SQLite's own message can quote damaged bytes.
        raise _damaged(path, "SQLite cannot read it") from error
    except _Damaged as error:
        raise _damaged(path, str(error)) from error


def _unusable(path: Path, cause: object, remedy: str) -> LedgerError:
    return LedgerError(
        f"Cannot use the ledger {path}: {cause}. The site answers nothing without it. {remedy}, and run the "
        "same command again."
    )


def _damaged(path: Path, fault: str) -> LedgerError:
    return LedgerError(
        f"The ledger {path} is damaged: {fault}. The site cannot tell what it has spent, so it answers "
        "nothing. Put back a copy that was made after the site's last reply; an older one would forget what "
        "was spent. If there is none, keep this folder, make a new one with `python -m fedsim.site init`, "
        "and lower its lifetime_epsilon and lifetime_delta by those of the studies in the old log.jsonl."
    )
