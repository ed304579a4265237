"""Why a study that was run before is not reused."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedsim.errors import StoreError
from fedsim.store.folder import SUMMARY, read_summary


def why_anew(folder: Path, summary: Mapping[str, Any]) -> str | None:
    """Say what has changed since the newest run beside `folder` that was given the same settings."""
    now = _described(summary)
    beside = (file.parent for file in folder.parent.glob(f"{summary['name']}-*/{SUMMARY}"))
    earlier = {run: described for run in beside if run != folder and (described := _stored(run))}
    for other in sorted(earlier, key=lambda run: earlier[run]["created"], reverse=True):
        then = earlier[other]
        differing = [
            key for key, value in now["settings"].items() if then["settings"].get(key, value) != value
        ]
        if any(key in now["given"] or key in then["given"] for key in differing):
            continue
        defaults = [
            f"the default {key} ({then['settings'][key]}, now {now['settings'][key]})" for key in differing
        ]
        if changes := [*_changes(then, now), *defaults[:3]]:
            return f"Not reusing {other}, since this has changed: {'; '.join(changes)}."
    return None


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Name each change between two runs that their settings do not show."""
    if then["data"] != now["data"]:
        yield "the data, or how they are read"
    if not then["decided_by"]:
        yield "fedsim's version"
        return
    changed = [key for key, digest in now["decided_by"].items() if then["decided_by"].get(key) != digest]
    if packages := [key for key in changed if key.startswith("fedsim.")]:
        yield f"fedsim's code that decides results ({', '.join(packages)})"
    for key in changed:
        if key == "start":
            yield "the start weights"
        elif key == "secret":
            if key in then["decided_by"]:
                yield "the secret behind the noise"
        elif key not in packages:
            yield f"the code behind your {key}, or a value or library that it uses"


@functools.lru_cache(maxsize=20_000)  # each run of a sweep looks at all the others
def _stored(folder: Path) -> dict[str, Any] | None:
    """Read and describe an earlier run's summary. None if it cannot be read."""
    try:
        return _described(read_summary(folder))
    except (StoreError, KeyError):
        return None


def _described(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Take from a summary what two runs are compared by."""
    settings = dict(_flat(summary["settings"]))
    always_given = ("dataset.", "strategy.", "hooks", "partition.name", "privacy.mechanism")
    chosen = {"explain", *summary["chosen"], *(f"{key}.name" for key in summary["chosen"])}
    return {
        "created": summary["created"],
        "data": summary["data_checksum"],
        "decided_by": summary.get("decided_by"),
        "settings": settings,
        "given": {key for key in settings if key in chosen or key.startswith(always_given)},
    }


def _flat(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings by dotted key, as on the command line.

    A group that is on is true, and one that is off is None.
    """
    for key, value in settings.items():
        if isinstance(value, Mapping):
            inner = {**value, **value.get("arguments", {})}
            yield from ((f"{key}.{name}", item) for name, item in inner.items() if name != "arguments")
        yield key, sorted(value) if key == "hooks" else isinstance(value, Mapping) or value
