"""Finding a published file: the user's copy, the one in the data folder, or a download."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedsim.errors import DataError
from fedsim.runtime.progress import bar, notice
from fedsim.validation import optional, path

STALL_SECONDS = 30


@dataclass(frozen=True)
class Published:
    """A published data set. `path` names the user's copy; without it, the data folder's is used."""

    path: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        optional(path)("dataset.path", self.path)

    def users_copy(self) -> Path | None:
        """The path that the user named, which must exist; None if none was named."""
        copy = None if self.path is None else Path(self.path).expanduser()
        if copy and not copy.exists():
            raise DataError(f"dataset.path names {copy.absolute()}, which does not exist. Check the path.")
        return copy


def require_online(name: str, remedy: str) -> None:
    """Refuse to download if FEDSIM_OFFLINE is set."""
    if os.environ.get("FEDSIM_OFFLINE", "").strip().lower() not in ("", "0", "false", "no"):
        raise DataError(f"The data set {name} is not on this machine, and FEDSIM_OFFLINE is set. {remedy}")


def fetch(name: str, target: Path, urls: Sequence[str], checksum: str, remedy: str = "") -> Path:
    """Download `target` unless it is there. A download that fails its checksum is not kept.

    `checksum` is a SHA-256, or starts with "md5:".
    """
    if target.is_file():
        return target
    remedy = remedy or f"Get {urls[0]} and save it as {target}, or name your copy with dataset.path=."
    require_online(name, remedy)
    import pooch

    failures = []
    for url in urls:
        notice(f"Downloading {name} from {url}")
        try:
            pooch.create(target.parent, "", registry={target.name: checksum}, urls={target.name: url}).fetch(
                target.name, downloader=partial(_download, name)
            )
        except OSError as error:
            failures.append(f"{url}: {error}")
        except ValueError:
            failures.append(f"{url} gave a file with the wrong checksum")
        else:
            return target
    raise DataError(f"Cannot download {name} ({'; '.join(failures)}). {remedy}")


def _download(name: str, url: str, file: str, registry: object) -> None:
    """Download one file for pooch, with fedsim's progress bar."""
    import pooch

    Path(file).unlink()  # pooch made it for its owner alone; made anew, it follows the umask
    with ExitStack() as stack:
        progress = _Progress(name, stack)
        try:
            pooch.HTTPDownloader(progress, chunk_size=2**16, timeout=STALL_SECONDS)(url, file, registry)
        except ValueError as error:  # as for a proxy that cannot be used; pooch raises one for the checksum
            raise OSError(str(error)) from error


def unlike_published(file: Path) -> str:
    """The warning on a file in the data folder that fails its checksum. The user may have put it there."""
    return (
        f"{file.name} in the data folder is not the published file: it is damaged, or was changed. Delete it "
        "to have it downloaded again."
    )


class _Progress:
    """fedsim's bar behind the interface that pooch expects. pooch sets `total` before the first update."""

    def __init__(self, name: str, stack: ExitStack) -> None:
        self.total = 0
        self._name, self._stack = name, stack
        self._advance: Callable[[float], None] | None = None

    def update(self, count: int) -> None:
        if self._advance is None:
            self._advance = self._stack.enter_context(bar(f"{self._name}, kB", self.total // 1000 or None))
        self._advance(count / 1000)

    def reset(self) -> None:
        """pooch resets the bar only to fill it once more before closing it."""
        self._advance = lambda steps: None

    def close(self) -> None:
        self._stack.close()
