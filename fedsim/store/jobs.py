"""Keyed pieces of work, each stored atomically and computed once."""

import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fedsim.store.records import recall, write_record

Record = TypeVar("Record")


class Jobs:
    """The jobs of one run. `shared` is a folder in which the studies of a sweep find each other's jobs."""

    def __init__(self, folder: Path, shared: Path | None = None) -> None:
        self.folder = folder
        self.shared = shared
        self._started = time.perf_counter()
        self.seconds: dict[str, float] = {}
        """By key, for the jobs that this start has seen. A helper process adds its own."""
        self._earlier = 0.0

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"

    def once(self, key: str, compute: Callable[[], Record], share: str | None = None) -> Record:
        """Return the job's stored record, or compute and store it.

        `share` is a digest of all that decides it besides `key`.
        Keys look like "explain-fold0-MF_DT". `compute` must not run other jobs, or their time counts twice.
        A record that was resumed from a checkpoint tells the time before that as `earlier_seconds`.
        """
        paths = [self.path(key)]
        if share and self.shared:
            paths.append(self.shared / f"{key}-{share}.safetensors")
        if stored := next(filter(None, map(recall, paths)), None):
            record, seconds = stored
            self._earlier += 0 if key in self.seconds else seconds
        else:
            start = time.perf_counter()
            record = compute()
            self._earlier += (earlier := getattr(record, "earlier_seconds", 0))
            seconds = earlier + time.perf_counter() - start
        for path in paths:
            if not path.exists():
                write_record(path, [record, seconds])
        self.seconds[key] = seconds
        return record

    def timed(self, key: str, compute: Callable[[], Record]) -> Record:
        """Do work that is quicker to repeat than to store, and count its time under `key`."""
        start = time.perf_counter()
        record = compute()
        self.seconds[key] = time.perf_counter() - start
        return record

    def timings(self) -> dict[str, float]:
        """Return the seconds taken, in this or an earlier start: in all, and by the first word of the keys.

        Jobs that ran at the same time each count in full under their word.
        """
        by_kind: dict[str, float] = defaultdict(float)
        for key, seconds in self.seconds.items():
            by_kind[key.partition("-")[0]] += seconds
        return {"total": self._earlier + time.perf_counter() - self._started, **by_kind}
