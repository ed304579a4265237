"""Where data sets are kept: downloads in the data folder, and the last one that was read in memory."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from fedsim.data.dataset import Dataset
from fedsim.errors import DataError

_last: dict[str, Dataset] = {}


def data_folder() -> Path:
    """The folder for downloads and cached features: FEDSIM_DATA, or the user's cache folder."""
    return Path(os.environ.get("FEDSIM_DATA") or user_cache_path("fedsim")).expanduser()


def sha256(path: Path) -> str:
    """Compute a file's SHA-256, in hexadecimal."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check dataset.path.") from error


def cached(read: Callable[[], Dataset], *key: object) -> Dataset:
    """Read a data set, unless the last one read had this `key`. A sweep thus parses its files once.

    `key` holds digests, since a file's date can hide a change.
    """
    dataset = _last.get(repr(key))
    if dataset is None:
        _last.clear()
        dataset = _last[repr(key)] = read()
    return dataset
