"""Model inputs for the rows that a stored model is asked to predict, read as the training rows were."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.cache import sha256
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled, TableEncoder
from fedsim.data.tables.cells import as_text, canonical, holds_numbers
from fedsim.data.tables.files import check_file, read_file
from fedsim.data.tables.missing_codes import without_codes
from fedsim.data.tables.names import REPEATED, labelled
from fedsim.data.tables.raw_table import SUMS, WORDS, FileOptions
from fedsim.errors import DataError
from fedsim.runtime.progress import notice

_FAR = 10
"""In the training rows' SDs."""


def model_inputs(table: Any, stored_encoder: Mapping[str, Any], summary: Mapping[str, Any]) -> np.ndarray:
    """Encode new rows for a stored model, and warn of columns that look unlike those in training."""
    encoder, data = encoder_from_json(stored_encoder), summary["data"]
    if not isinstance(encoder, TableEncoder):
        return encoder.encode(table)
    if isinstance(table, str | os.PathLike):
        table = _read(check_file(table), encoder, data)
    elif isinstance(table, pd.DataFrame):
        table = _with_repeats_named(table, data)
    stored = data["for_new_rows"]
    columns = zip(encoder.parts, encoder.columns(table), strict=True)
    rows = pd.DataFrame({part.column.name: cells.reset_index(drop=True) for part, cells in columns})
    rows = labelled(without_codes(rows, stored.get("missing", {}))[0], stored.get("labels", {}))
    for part in encoder.parts:
        if doubt := _doubt(part, rows[part.column.name]):
            notice(f"Warning: in column '{part.column.name}', {doubt}")
    return encoder.encode(rows)


def _read(file: Path, encoder: TableEncoder, data: Mapping[str, Any]) -> pd.DataFrame:
    """Read a file of new rows with the training file's options.

    Where the columns are not found that way, only the training file's encoding is kept.
    """
    stored = data["for_new_rows"]
    known, given = frozenset(stored.get("header", ())), stored.get("file", {})
    failures = []
    for keys in (given, {"encoding": given.get("encoding")}):
        try:
            options = FileOptions(**{**keys, "known_header": known})
            raw = read_file(file, options, [part.column.name for part in encoder.parts])
            encoder.columns(frame := _with_repeats_named(raw.frame, data))
            break
        except DataError as error:
            failures.append(error)
    else:
        raise failures[0]
    for why, row_numbers in raw.left_out.items():
        what = f"has {why}" if why == WORDS else f"is one of the rows that {why}"
        # Totals come last, and so move no other row. The training file's rows keep their `row_id`.
        if why != SUMS and sha256(file) != data.get("file_sha256"):
            raise DataError(
                f"Row {row_numbers[0]} of {file.name} {what}. If it were left out, later predictions "
                "would belong to other rows. Delete or fix it."
            )
        notice(f"Warning: row {row_numbers[0]} of {file.name} {what}, and gets no prediction.")
    return frame


def _with_repeats_named(frame: pd.DataFrame, data: Mapping[str, Any]) -> pd.DataFrame:
    """Give repeated columns the names that they got in the training file.

    The second column of a name is the training file's second, wherever it stands.
    """
    later = defaultdict(list)
    for entry in data.get("reading", ()):
        if repeated := REPEATED.fullmatch(entry["column"]):
            later[canonical(repeated[1])].append(entry["column"])
    names, seen = [], set()
    for name in map(as_text, frame.columns):
        repeats = name in seen
        seen.add(name)
        names.append(name if not repeats else (later[canonical(name)] or [f"{name} (repeated)"]).pop(0))
    return frame.set_axis(names, axis=1)


def _doubt(part: Part, cells: pd.Series) -> str | None:
    """Describe how a column seems to differ in spelling or unit from training; None if it does not."""
    if isinstance(part, OneHot):
        codes, keys = part.column.categories(cells)
        given = keys[codes][keys[codes] != ""]
        if len(unseen := given[~np.isin(given, part.levels)]) > len(given) / 10:
            return (
                f"{len(unseen):,} values are categories that the model has not learnt, such as '{unseen[0]}'."
            )
    elif isinstance(part, Scaled) and holds_numbers(cells) and not part.squash and cells.notna().any():
        known = cells.dropna().to_numpy(np.float64)
        if part.column.unit == "%" and np.abs(known).max() <= 1 < part.centre:
            return "the model takes percent, and all values are at most 1. Multiply shares by 100."
        if np.median(np.abs(known - part.centre)) > _FAR * part.scale:
            return f"most values lie far from those in training, around {part.centre:.4g}. Check their unit."
    return None
