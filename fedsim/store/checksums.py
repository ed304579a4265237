"""Checksums of a folder's files, by their paths from that folder."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

MISSING, CHANGED = "is missing", "is damaged, or was changed after it was written"

Stamps = dict[str, tuple[int, int]]


def checksum(path: Path) -> str:
    """Compute a file's SHA-256, which for CSV and JSON ignores the kind of line ends."""
    if path.suffix in (".csv", ".json"):  # git may change their line ends on the way to a colleague
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path, files: Iterable[str]) -> dict[str, str]:
    return {file: checksum(folder / file) for file in sorted(files)}


def fault(path: Path, expected: str | None) -> str | None:
    """Say what is wrong with a file, as the end of a sentence. With no checksum it need only exist."""
    if not path.is_file():
        return MISSING
    try:
        return CHANGED if expected and checksum(path) != expected else None
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def faults(folder: Path, expected: Mapping[str, str | None]) -> dict[str, str]:
    """Say what is wrong with each file that is missing, or does not match its checksum."""
    return {file: problem for file, digest in expected.items() if (problem := fault(folder / file, digest))}


def stamps(folder: Path) -> Stamps:
    """Give each file that is not hidden a value that changes whenever it is written."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("[!.]*") if path.is_file()}
    return {file: (path.stat().st_ino, path.stat().st_mtime_ns) for file, path in files.items()}
