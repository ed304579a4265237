"""Model inputs for the rows that a stored model is asked to predict, read as the training rows were."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.cache import sha256
from fedsim.data.encoding.glm_encoder import OTHER, SITE, GlmEncoder
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled, TableEncoder
from fedsim.data.tables import repairs
from fedsim.data.tables.cells import Column, as_text, canonical, holds_numbers, key_of
from fedsim.data.tables.files import check_file, read_file
from fedsim.data.tables.missing_codes import without_codes
from fedsim.data.tables.names import REPEATED, labelled
from fedsim.data.tables.raw_table import FOOTNOTES, SUMS, WORDS, FileOptions
from fedsim.errors import DataError, SettingsError
from fedsim.runtime.progress import notice
from fedsim.wording import counted, listed

_FAR = 10
"""In the training rows' SDs."""


def model_inputs(
    table: Any, stored_encoder: Mapping[str, Any], summary: Mapping[str, Any], site: str | None = None
) -> np.ndarray:
    """Encode new rows for a stored model, and warn of columns that look unlike those in training.

    A row that lacks a value which no training row lacked gets NaN.
    """
    encoder, data = encoder_from_json(stored_encoder), summary["data"]
    by_site = isinstance(encoder, GlmEncoder) and encoder.site_intercepts
    if site is not None and not by_site:
        raise SettingsError("This model has no intercept for each site, so it takes no `site`.")
    if not isinstance(encoder, TableEncoder):
        return encoder.encode(table)
    if isinstance(table, str | os.PathLike):
        table = _read(check_file(table), encoder, data)
    elif isinstance(table, pd.DataFrame):
        table = _with_training_names(table, data)
    stored = data["for_new_rows"]
    columns = zip(encoder.parts, encoder.columns(table), strict=True)
    rows = pd.DataFrame({part.column.name: cells.reset_index(drop=True) for part, cells in columns})
    rows = labelled(without_codes(rows, stored.get("missing", {}))[0], stored.get("labels", {}))
    rows = _repaired(rows, table, stored)
    if isinstance(encoder, GlmEncoder) and by_site:
        rows[SITE] = _sites(table, stored, site, encoder)
    inputs = encoder.encode(rows)
    if undefined := int(np.isnan(inputs).any(axis=1).sum()):
        notice(
            f"Warning: the formula has no value in {counted(undefined, 'row')}, so the prediction there is "
            "NaN."
        )
    for part in encoder.parts:
        name = part.column.name
        takes_any = isinstance(encoder, GlmEncoder) and encoder.references.get(name) == OTHER
        if not takes_any and (doubt := unlike_training(part, rows[name])):
            notice(f"Warning: in column '{name}', {doubt}")
        if not _learnt_gaps(part, stored) and (gaps := _gaps(part, rows[name])).any():
            notice(
                f"Warning: column '{name}' is empty in {counted(int(gaps.sum()), 'row')}, and never was in "
                "training, so the prediction there is NaN. To assume a value, fill it in."
            )
            inputs[gaps] = np.nan
    return inputs


def _site_column(table: Any, stored: Mapping[str, Any]) -> pd.Series | None:
    site = canonical(stored.get("site") or "")
    names = [name for name in getattr(table, "columns", ()) if site and canonical(as_text(name)) == site]
    return table[names[0]] if names else None


def _sites(table: Any, stored: Mapping[str, Any], site: str | None, encoder: GlmEncoder) -> Any:
    """Give the new rows' sites: the one that is named, those in the table, or the one whose copy this is."""
    column, mean = _site_column(table, stored), "the mean of the sites' intercepts"
    if site is None and column is None and "own_site" not in stored:
        notice(f"Note: the rows name no site, so they get {mean}. `site=` names one.")
        return ""
    if site is not None or column is None:
        column = pd.Series([stored["own_site"] if site is None else site])
    else:
        labels = stored.get("site_labels", {})
        column = labelled(column.to_frame(SITE), {SITE: labels})[SITE]
        if recode := stored.get("site_recode"):
            for rule, rows in repairs.rules_by_rows("recode", recode, column, strict=False):
                column = repairs.recoded(column, rule, rows, labels)[0]
    known = set(map(key_of, encoder.sites))
    unknown = [name for name in map(as_text, column.unique()) if key_of(name) not in known]
    if not all(map(key_of, unknown)):
        notice(f"Note: some rows name no site, so they get {mean}.")
    if new := list(filter(key_of, unknown)):
        notice(f"Note: the model did not train at {listed([*map(repr, new)])}, so those rows get {mean}.")
    return column.to_numpy() if len(column) > 1 else column.iloc[0] if len(column) else ""


def _repaired(rows: pd.DataFrame, table: Any, stored: Mapping[str, Any]) -> pd.DataFrame:
    """Recode and convert new rows as the training rows were. A rule by site needs the site's column."""
    sites = _site_column(table, stored)
    for name, rule in stored.get("recode", {}).items():
        for own, chosen in repairs.rules_by_rows("recode", rule, sites, strict=False):
            rows[name] = repairs.recoded(rows[name], own, chosen, stored["labels"].get(name, {}))[0]
    for name, conversion in stored.get("convert", {}).items():
        rules = list(repairs.rules_by_rows("convert", conversion["rule"], sites, strict=False))
        column = Column(name, "number", conversion["decimal"], conversion["unit"])
        rows[name] = repairs.converted(rows[name], column, rules)
    return rows


def _learnt_gaps(part: Part, stored: Mapping[str, Any]) -> bool:
    """Tell whether the training rows had gaps in a column. A run that does not say shows it by its inputs."""
    if "gaps" in stored:
        return part.column.name in stored["gaps"]
    if isinstance(part, OneHot):
        return "" in part.levels
    return not isinstance(part, Scaled) or part.flag or part.column.kind == "yes/no"


def _gaps(part: Part, cells: pd.Series) -> np.ndarray:
    """Mark the rows that have no value."""
    if isinstance(part, Scaled):
        return np.isnan(part.column.numbers(cells, quiet=True))
    codes, keys = part.column.categories(cells)
    # pandas reads the category "None" as missing.
    return np.asarray((keys == "")[codes] & ("none" not in getattr(part, "levels", ("none",))))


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
            raw = read_file(
                file, options, [*(part.column.name for part in encoder.parts), *stored.get("rename", ())]
            )
            encoder.columns(frame := _with_training_names(raw.frame, data))
            break
        except DataError as error:
            failures.append(error)
    else:
        raise failures[0]
    for why, row_numbers in raw.left_out.items():
        what = f"has {why}" if why == WORDS else f"is one of the rows that {why}"
        # Totals and footnotes come last, and move no row. The training file's rows keep their `row_id`.
        if why not in (SUMS, FOOTNOTES) and sha256(file) != data.get("file_sha256"):
            raise DataError(
                f"Row {row_numbers[0]} of {file.name} {what}. If it were left out, later predictions "
                "would belong to other rows. Delete or fix it."
            )
        notice(f"Warning: row {row_numbers[0]} of {file.name} {what}, and gets no prediction.")
    return frame


def _with_training_names(frame: pd.DataFrame, data: Mapping[str, Any]) -> pd.DataFrame:
    """Give renamed and repeated columns the names that they got in training.

    The second column of a name is the training file's second, wherever it stands.
    """
    frame = repairs.renamed(frame, data["for_new_rows"].get("rename", {}), strict=False)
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


def unlike_training(part: Part, cells: pd.Series) -> str | None:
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
        has_spread = part.scale != 1  # An equation from a paper gives none.
        if has_spread and np.median(np.abs(known - part.centre)) > _FAR * part.scale:
            return f"most values lie far from those in training, around {part.centre:.4g}. Check their unit."
    return None
