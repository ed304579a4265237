"""Files that are whole or absent, whenever the process dies."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import StoreError

if TYPE_CHECKING:
    import pandas as pd

_TEXT_COLUMNS = dict.fromkeys(("feature", "term", "reference", "column"), str)
_FORMULA_START = r"'*[=+\-@\t\r]"


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically: it is either whole or as it was."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(
            f"Cannot write {path}: {error.strerror}. What was stored is intact. Fix this, or choose another "
            "folder, and run the same command again."
        ) from error


def make_private_folder(path: Path) -> None:
    """Make a folder that only its owner can enter. Refuse one that exists and is not empty."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise StoreError(f"{path} is not empty, and nothing in it is replaced. Choose another --folder.")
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
        table = pd.read_csv(path, keep_default_na=False, na_values=[""], dtype=_TEXT_COLUMNS)
    except (OSError, ValueError) as error:
        raise StoreError(f"Cannot read {path}: {error}") from error
    return _replace_in_text(table, f"^'({_FORMULA_START})", r"\1")
