"""Keeps the last data set in memory, so that a sweep parses its files once."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from fedsim.data.dataset import Dataset
from fedsim.errors import DataError

_last: dict[str, Dataset] = {}


def sha256(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check dataset.path.") from error


def cached(read: Callable[[], Dataset], *key: object) -> Dataset:
    """`key` holds the settings and the files' digests: a file's date and size can hide a change."""
    dataset = _last.get(repr(key))
    if dataset is None:
        _last.clear()
        dataset = _last[repr(key)] = read()
    return dataset
