"""The log of the hub's port."""

from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path


class LinkLog:
    """Writes the 1st, 10th, 100th and so on of each kind of entry, so that a flood cannot fill the disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._counts = path, Counter[str]()

    def write(self, kind: str, detail: str) -> None:
        self._counts[kind] += 1
        if str(count := self._counts[kind]).rstrip("0") != "1":
            return
        time = datetime.now(UTC).isoformat(timespec="seconds")
        # A study does not stop for want of this log.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(f"{time} (no. {count} of its kind) {kind}: {detail}\n")
