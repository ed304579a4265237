"""Files that are whole or absent, whenever the process dies."""

import json
import math
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import StoreError

if TYPE_CHECKING:
    import pandas as pd

_TEXT_COLUMNS = dict.fromkeys(
    ("feature", "term", "reference", "column", "variable", "outcome", "subgroup"), str
)
_FORMULA_START = r"'*[=+\-@\t\r]"
_WINDOWS_FILE_IN_USE = (5, 32)
"""The codes of "access is denied" and of a sharing violation."""
_PAUSES_FOR_HELD_FILE = (0.05, 0.1, 0.2, 0.5, 1, 2)


def write_bytes(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Write a file atomically: it is either whole or as it was. `mode` limits who may read it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        remedy = "Close the program that has it open, such as Excel" if _is_held(error) else "Fix this"
        raise StoreError(
            f"Cannot write {path}: {error.strerror}. What was stored is intact. {remedy}, or choose another "
            "folder, and run the same command again."
        ) from error


def _is_held(error: OSError) -> bool:
    """Return whether Windows refused as it does when another program has the file open."""
    return getattr(error, "winerror", None) in _WINDOWS_FILE_IN_USE


def _replace(partial: Path, path: Path) -> None:
    """Put a new file in its place, and wait a little if a program such as a virus scanner holds either."""
    for pause in _PAUSES_FOR_HELD_FILE:
        try:
            partial.replace(path)
            return
        except OSError as error:
            if not _is_held(error):
                raise
        time.sleep(pause)
    partial.replace(path)


def require_private_folders() -> None:
    """Refuse a Python in which `make_private_folder` would leave a folder as readable as its parent."""
    version = sys.version_info[:3]
    if sys.platform == "win32" and (version < (3, 11, 10) or (3, 12) <= version < (3, 12, 4)):
        raise StoreError(
            "On Windows this Python cannot make a folder that only you can read, which the keys need. "
            "Install Python 3.12.4 or later."
        )


def make_private_folder(path: Path) -> None:
    """Make a folder that only its owner can enter. Refuse one that exists and is not empty."""
    try:
        if path.is_dir() and any(path.iterdir()):
            raise StoreError(f"{path} is not empty, and nothing in it is replaced. Choose another --folder.")
        if sys.platform == "win32" and path.is_dir():
            path.rmdir()  # Windows ignores chmod, and sets the access list only when it makes a folder.
        path.mkdir(0o700, parents=True, exist_ok=True)
        path.chmod(0o700)
    except OSError as error:
        raise StoreError(f"Cannot make {path}: {error.strerror}. Choose another --folder.") from error


def strict(value: Any) -> Any:
    """Convert a value to strict JSON data, in which infinity is the text "inf" and NaN is null."""
    if isinstance(value, Mapping):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if hasattr(value, "tolist"):
        kind = getattr(getattr(value, "dtype", None), "kind", "O")
        if kind == "f" and (abs(value) < math.inf).all():  # A site logs arrays of thousands of sums.
            return value.tolist()
        return strict(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def write_json(path: Path, content: Mapping[str, Any] | list[Any]) -> None:
    write_bytes(path, (json.dumps(strict(content), indent=2, ensure_ascii=False) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise StoreError(f"Cannot read {path}: {error}") from error


def _replace_in_text(table: "pd.DataFrame", pattern: str, replacement: str) -> "pd.DataFrame":
    """Replace a pattern in a table's text cells and column names."""
    table = table.replace(pattern, replacement, regex=True)
    return table.set_axis(table.columns.astype(str).str.replace(pattern, replacement, regex=True), axis=1)


def write_table(path: Path, table: "pd.DataFrame") -> None:
    """Write a table as Parquet or CSV, by the suffix.

    In CSV, an apostrophe keeps text from running as a spreadsheet formula.
    """
    if path.suffix == ".parquet":
        write_bytes(path, table.to_parquet(index=False))
    else:
        guarded = _replace_in_text(table, f"^({_FORMULA_START})", r"'\1")
        write_bytes(path, guarded.to_csv(index=False, lineterminator="\n").encode())


def read_table(path: Path) -> "pd.DataFrame":
    """Read a table that `write_table` wrote."""
    import pandas as pd

    try:
        if path.suffix == ".parquet":
            return pd.read_parquet(path)
        # A variable's level is its category. Elsewhere a level is one of confidence.
        texts = _TEXT_COLUMNS | ({"level": str} if "variable" in pd.read_csv(path, nrows=0) else {})
        table = pd.read_csv(path, keep_default_na=False, na_values=[""], dtype=texts)
    except (OSError, ValueError) as error:
        raise StoreError(f"Cannot read {path}: {error}") from error
    return _replace_in_text(table, f"^'({_FORMULA_START})", r"\1")
