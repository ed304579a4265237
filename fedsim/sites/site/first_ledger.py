"""Ledgers of the first format, which had no checksums, and what can be checked in one before it is sealed.

Its parts are held against each other, and against the log and the models' folders beside it. All of this is
of the release that wrote such ledgers, and must not follow later changes to studies or to the log.
"""

import hashlib
import json
import math
import re
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TABLE_NAMES = ("approvals", "charges", "replies", "state")
TABLES = (
    "CREATE TABLE approvals (study TEXT PRIMARY KEY, text, file, file_sha256, reading, secret, time, "
    "withdrawn)",
    "CREATE TABLE charges (study TEXT PRIMARY KEY, time, title, epsilon REAL, delta REAL)",
    "CREATE TABLE replies (study, slot, request, reply, PRIMARY KEY (study, slot))",
    "CREATE TABLE state (study, key, value, PRIMARY KEY (study, key))",
)
_FREE_STEP = "join"
_LEAST_SHARE, _LARGEST_CALIBRATED = 0.95, 20
"""Up to this ε, noise was calibrated to spend all that was asked. The share leaves room for its search."""


def has_its_layout(database: sqlite3.Connection) -> bool:
    statements = {sql for (sql,) in database.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")}
    return statements == set(TABLES) and database.execute("PRAGMA user_version").fetchone() == (0,)


def faults(database: sqlite3.Connection, folder: Path) -> Iterator[str]:
    """Yield each sign of damage in a ledger of the first format."""
    try:
        yield from _faults(database, folder)
    except (ValueError, TypeError, KeyError, AttributeError, zlib.error):
        yield "one of its rows cannot be read"


def _faults(database: sqlite3.Connection, folder: Path) -> Iterator[str]:
    """Check the approvals, charges, replies and state against each other, and against the log."""
    settings = {}
    for study, text, file, checksum, reading, secret, time, withdrawn in database.execute(
        "SELECT * FROM approvals"
    ):
        if not (
            hashlib.sha256(text.encode()).hexdigest() == study
            and _is_sha256(checksum)
            and isinstance(json.loads(reading), dict)
            and (type(file), type(time), type(secret), len(secret)) == (str, str, bytes, 32)
            and withdrawn in (0, 1)
        ):
            yield "an approval is not as it was written"
        settings[study] = json.loads(text)["resolved"]

    charged = set()
    for study, time, title, epsilon, delta in database.execute("SELECT * FROM charges"):
        charged.add(study)
        if study not in settings or (type(time), type(title)) != (str, str):
            yield "a charge belongs to no approved study"
        elif not _is_possible_charge(
            epsilon, delta, settings[study], folder / "models" / study[:16] / "privacy.json"
        ):
            yield f"the charge for study {study[:16]} is not what that study costs"

    answered = set()
    for study, slot, request, reply in database.execute("SELECT * FROM replies"):
        if study not in settings or not _is_sha256(request):
            yield "a reply belongs to no approved study"
        if study not in charged and slot.split(" ")[0] != _FREE_STEP:
            yield "a study has replies, and no charge"
        if reply is not None:
            zlib.decompress(reply)  # It has a checksum of its own.
            answered.add((study[:16], slot))
    if not {study for (study,) in database.execute("SELECT study FROM state")} <= charged:
        yield "a study has begun, and has no charge"
    if not set(_logged_replies(folder / "log.jsonl")) <= answered:
        yield "it lacks replies that the log lists"


def _is_sha256(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None


def _is_possible_charge(epsilon: float, delta: float, settings: dict[str, Any], statement_file: Path) -> bool:
    """Return whether a study with these settings can have been charged this ε and δ."""
    privacy, folds = settings["privacy"], settings["folds"]
    asked = float(privacy["epsilon"] or math.inf)
    if math.isinf(asked):
        return (epsilon, delta) == (math.inf, 0.0)
    if not (0 <= epsilon < math.inf and delta == folds * privacy["delta"]):
        return False
    stated = _stated_epsilon(statement_file) if folds == 1 else None
    if stated is not None and not math.isclose(epsilon, stated, rel_tol=1e-4):
        return False
    # Groups of rows cost more than was asked. Basic accounting, and rounds that a site sits out, cost less.
    if privacy["accounting"] == "tight" and settings["participation"] == 1 and asked <= _LARGEST_CALIBRATED:
        return epsilon >= _LEAST_SHARE * folds * asked
    return True


def _stated_epsilon(statement_file: Path) -> float | None:
    """Read the ε from the site's copy of a finished study. Without groups, it is what was charged."""
    try:
        statement = json.loads(statement_file.read_bytes())
        return None if statement["group"] else float(statement["epsilon_replace_one"])
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _logged_replies(log_file: Path) -> Iterator[tuple[str, str]]:
    """Yield the study's code and the slot of each logged reply that was charged for."""
    if not log_file.is_file():
        return
    with log_file.open("rb") as lines:
        for line in lines:
            try:
                entry = json.loads(line)
                if "code" not in entry and entry["step"] != _FREE_STEP:
                    yield entry["study"], f"{entry['step']} {entry['fold']} {entry['place']}"
            except (ValueError, TypeError, KeyError):
                continue  # A torn line says nothing about the ledger.
