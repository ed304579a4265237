"""Turning the rows of a sheet or a text file into a table: finding the header, and the rows of data."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.data import limits
from fedsim.data.doubts import Doubt, Note, Question
from fedsim.data.tables.cells import MISSING, PLACEHOLDERS, as_text, canonical, tidy
from fedsim.data.tables.notation import looks_like_date, looks_like_number
from fedsim.errors import DataError

Line = tuple[int, Sequence[Any]]
"""A row's line number in the file, and its cells."""

Merged = tuple[tuple[int, int], tuple[int, int]]
"""The first and the last cell of a merged range, each as row and column from 0."""

_HEAD_ROWS = 100
SAVE_AS = "Save it as CSV, .xlsx or Parquet."
# Why rows are left out. Stored runs hold these words.
BLANK, REPEATS, SUMS = "hold nothing", "repeat the header", "sum up the others"
FOOTNOTES = "are notes under the table"
ROWS = "(file)"
"""Stands for the column of a doubt about whole rows."""
WORDS = "words where numbers follow"
_CHUNK_CELLS = 500_000
_SUMMARY_WORDS = {"total", "totals", "grand total", "sum", "subtotal", "mean", "average"}

_FOOTNOTE = re.compile(r"\s*(?:[*†‡§#(].*[^\W\d]|.*[^\W\d]\s*[:=]|(?=.*[^\W\d])(?:\S+\s+){2}\S)", re.DOTALL)

_WITHIN = ": "
"""Joins a name that spans several columns to the name of one of them."""

_MAX_LOWER_ROWS = 6
_SAMPLE_CELLS, _SAMPLE_ROWS = 40_000, 20


@dataclass(frozen=True)
class FileOptions:
    """The user's settings for reading a file. None leaves a choice to the reader.

    For rows to predict, `known_header` holds the training file's `header_digests`, and rows of empty cells
    are kept.
    """

    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | int | None = None
    header_row: int | None = None
    known_header: frozenset[str] | None = None


@dataclass
class RawTable:
    """Cells as the file has them, with the choices made in reading it.

    `left_out` has row numbers by reason. `labels` are the names that the file gives to a column's codes, and
    `categories` the columns that it declares as such.
    """

    frame: pd.DataFrame
    choices: dict[str, str] = field(default_factory=dict)
    doubts: list[Doubt] = field(default_factory=list)
    delimiter: str | None = None
    sheet: str | None = None
    left_out: dict[str, list[int]] = field(default_factory=dict)
    header_digests: set[str] = field(default_factory=set)
    labels: dict[str, dict[Any, str]] = field(default_factory=dict)
    categories: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Header:
    """A table's header: the position of its row among the first rows, and the column names.

    `lower` are further header rows under it, such as units or a survey's questions.
    """

    place: int
    names: list[str]
    lower: Sequence[Line]
    looks_like_data: bool


def _has_content(cell: Any) -> bool:
    """Tell whether a cell holds anything but spaces, or dashes that only draw a line."""
    return bool(cell.strip(" \t\xa0-=_\x1a")) if isinstance(cell, str) else cell is not None


def first_rows(records: Iterator[Line]) -> tuple[list[Line], list[Line]]:
    """Take the first 100 rows that have content. Also return all the rows that were taken to get them."""
    head: list[Line] = []
    passed = []
    while len(head) < _HEAD_ROWS and (record := next(records, None)):
        passed.append(record)
        if any(map(_has_content, record[1])):
            head.append(record)
    return head, passed


def to_table(
    source: str,
    records: Iterable[Line],
    wanted: Sequence[str],
    options: FileOptions,
    delimiter: str | None,
    merged: Sequence[Merged] = (),
) -> RawTable:
    """Build a raw table from numbered rows: find the header, and keep the rows of data under it.

    `delimiter` is None for a sheet, whose rows all have the same length.
    """
    rows = (record for record in records if record[0] >= (options.header_row or 0))
    head, passed = first_rows(rows)
    header = _checked_header(source, head, wanted, options)
    line, top = head[header.place]
    names, last = header.names, header.lower[-1][0] if header.lower else line
    if delimiter and _has_unnamed_row_numbers(top, head[header.place + 1 :]):
        names, top = ["", *names], ["", *top]
    table = RawTable(pd.DataFrame(), {"header": f"row {line} (dataset.header_row)"}, [], delimiter)
    if header.looks_like_data and options.header_row is None:
        seen = f"Row {line} is taken for the header, but looks like data."
        table.doubts.append(Question(ROWS, seen, "If the header is missing, put a row of names above it"))
    for number, cells in header.lower:
        table.header_digests |= _digests(cells) | _digests(top)
        if not _is_known_header(cells, options.known_header or ()):
            table.left_out.setdefault(WORDS, []).append(number)
            note = f"Row {number} is part of the header, like a row of units: it has {WORDS}, or odd values."
            table.doubts.append(Note(ROWS, note))
    body = _fill_merged_cells((record for record in chain(passed, rows) if record[0] > last), merged)
    data = _data_rows(source, body, top, len(names), table, options.known_header is not None)
    table.frame = _to_frame(source, data, len(names), bool(delimiter)).set_axis(names, axis=1)
    return table


def _checked_header(
    source: str, head: Sequence[Line], wanted: Sequence[str], options: FileOptions
) -> _Header:
    """Find the header, and refuse a table that is empty or has no header."""
    line = options.header_row
    if not head:
        where = f" from dataset.header_row={line} on" if line else ""
        raise DataError(f"{source} is empty{where}. It needs a row of column names, and rows of data.")
    if line is not None and head[0][0] != line:
        raise DataError(f"dataset.header_row={line} names an empty row of {source}. Rows count from 1.")
    header = _find_header(head, wanted, line is not None, options.known_header or ())
    if header.looks_like_data and not set(spellings(wanted)).intersection(spellings(header.names)):
        raise DataError(
            f"The header of {source} is missing: row {head[header.place][0]} holds data "
            f"({', '.join(header.names[:3])[:60]}, ...), and no column is named '{wanted[0]}'. Put a row of "
            "column names above the data."
        )
    return header


def _to_frame(source: str, rows: Iterator[Sequence[Any]], width: int, all_text: bool) -> pd.DataFrame:
    """Collect rows into a DataFrame, within the size limits.

    Text goes to Arrow chunk by chunk, since Python's strings take ten times the memory.
    """
    columns: list[list[Any]] = [[] for _ in range(width)]
    count = 0
    while chunk := list(islice(rows, max(_CHUNK_CELLS // width, 100))):
        count += len(chunk)
        limits.check_shape(source, count, width)
        beyond = [("",) * len(chunk)] * width
        for column, cells in zip(columns, chain(zip_longest(*chunk, fillvalue=""), beyond), strict=False):
            if all_text:
                column.append(pa.array(cells, pa.large_string()))
            else:
                column.extend(cells)
    if not count:
        raise DataError(f"{source} has column names and no rows of data.")
    if all_text:
        texts = (pd.arrays.ArrowStringArray(pa.chunked_array(chunks)) for chunks in columns)
        return pd.DataFrame(dict(enumerate(texts)), copy=False)
    return pd.DataFrame({place: pd.Series(cells, dtype=object) for place, cells in enumerate(columns)})


def _has_unnamed_row_numbers(header: Sequence[Any], body: Sequence[Line]) -> bool:
    """Tell whether the rows start with numbers that the header has no cell for, as R's write.table saves."""
    return len(body) > 1 and all(
        len(cells) == len(header) + 1 and cells[0] == str(number) and cells[-1].strip()
        for number, (_, cells) in enumerate(body[:5], 1)
    )


def _fill_merged_cells(records: Iterable[Line], merged: Sequence[Merged]) -> Iterator[Line]:
    """Copy a merged cell's value to its whole range, unless it is a note that is alone in its row."""
    starting: dict[int, list[Merged]] = {}
    for first, last in merged:
        starting.setdefault(first[0] + 1, []).append((first, last))
    ranges: list[tuple[int, range, Any]] = []
    for line, cells in records:
        for (_, left), (bottom, right) in starting.get(line, ()):
            if left < len(cells) and (left == right or sum(map(_has_content, cells)) > 1):
                ranges.append((bottom + 1, range(left, min(right + 1, len(cells))), cells[left]))
        ranges = [(last_line, places, value) for last_line, places, value in ranges if line <= last_line]
        # A row that is all merged only makes the one above it taller.
        if ranges and any(map(_has_content, cells)):
            cells = list(cells)
            for _, places, value in ranges:
                cells[places.start : places.stop] = [value] * len(places)
        yield line, cells


def _names_a_summary(cells: Sequence[Any]) -> bool:
    """Tell whether one of the cells is a word such as "Total"."""
    return any(str(cell).strip(" :").lower() in _SUMMARY_WORDS for cell in cells)


def _is_footnote(cells: Sequence[Any], first: int) -> bool:
    """Tell whether a row holds nothing but a remark, in or before its `first` named column."""
    filled = [(place, cell) for place, cell in enumerate(cells) if _has_content(cell)]
    return len(filled) == 1 and filled[0][0] <= first and bool(_FOOTNOTE.match(str(filled[0][1])))


def _data_rows(
    source: str, records: Iterable[Line], header: Sequence[Any], width: int, table: RawTable, keep_empty: bool
) -> Iterator[Sequence[Any]]:
    """Yield the rows of data. Record blank rows, repeated headers, totals and footnotes in `table`."""
    names = spellings(header)
    named_width = max(place for place, name in enumerate(names) if name or not place) + 1
    leading = next((place for place, name in enumerate(names) if name), 0) + 1
    short_rows: list[int] = []
    blanks: list[int] = []
    summaries: list[Line] = []
    footnotes: set[int] = set()
    words_are_data = False
    for line, cells in records:
        if not any(map(_has_content, cells)):
            is_row = len(cells) > 1 and not any(len(str(cell).strip()) > 2 for cell in cells)
            if not (keep_empty and is_row and not summaries):
                blanks.append(line)
                continue
        if len(cells) > width and any(map(_has_content, cells[width:])):
            raise DataError(
                f"Line {line} of {source} has {len(cells)} values, and its header has {width}. Put "
                f"quotes around values that hold {table.delimiter!r}, or set dataset.delimiter or "
                "dataset.header_row."
            )
        if cells[-1] == header[-1] and cells[0] == header[0] and spellings(cells) == names:
            table.left_out.setdefault(REPEATS, []).append(line)
        elif (len(cells) < named_width or cells[-1] == "") and width > 1 and _is_footnote(cells, leading - 1):
            summaries.append((line, cells))
            footnotes.add(line)
        elif not words_are_data and _names_a_summary(cells[:leading]):
            summaries.append((line, cells))  # a summary only if no data follow
        else:
            if len(cells) < named_width:
                short_rows.append(line)
            if blanks:  # those after the last row of data are no rows at all
                table.left_out.setdefault(BLANK, []).extend(blanks)
                blanks = []
            if summaries:
                yield from (held for _, held in summaries)
                words_are_data |= len(summaries) > len(footnotes)
                summaries, footnotes = [], set()
            yield cells
    for line, _ in summaries:
        table.left_out.setdefault(FOOTNOTES if line in footnotes else SUMS, []).append(line)
    for why in (REPEATS, SUMS, FOOTNOTES):
        if lines := table.left_out.get(why):
            table.doubts.append(Note(ROWS, f"{_some_rows(lines)} {why}, and are left out."))
    if short_rows:
        seen = f"{_some_rows(short_rows)} are shorter than the header: their last values count as missing."
        table.doubts.append(
            Question(ROWS, seen, "If a cell is lost or the file is cut short, fix those rows")
        )


def _some_rows(lines: Sequence[int]) -> str:
    return f"Some rows ({len(lines):,}; the first is row {lines[0]})"


def spellings(cells: Sequence[Any]) -> list[str]:
    """Convert cells to canonical text, in which names can be compared."""
    return [canonical(as_text(cell)) for cell in cells]


def _digests(cells: Sequence[Any]) -> set[str]:
    """Hash a row's cells, so that a stored run can recognise its header without holding the text."""
    return {sha256(text.encode()).hexdigest()[:8] for text in spellings(cells) if text}


def row_with_names(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int | None:
    """Find the position of the fullest row that holds one of the `wanted` column names.

    A row of data may hold such a name as a value. It can have more words than a header of years, and one more
    cell than a header above a saved index. So the earlier of the fullest rows by either count is taken.
    """
    plain_names = {canonical(part) for name in wanted for part in (name, name.partition(_WITHIN)[0])}
    places = [place for place, names in enumerate(rows) if plain_names.intersection(names)]
    if not places:
        return None
    by_words = max(places, key=lambda place: sum(any(map(str.isalpha, name)) for name in rows[place]))
    by_cells = max(places, key=lambda place: sum(map(bool, rows[place][1:])))
    return min(by_words, by_cells)


def _find_header(
    head: Sequence[Line], wanted: Sequence[str], is_first_row: bool, known: Collection[str]
) -> _Header:
    """Find the row of column names among the first rows, and any further header rows under it.

    With `is_first_row`, the first row holds the names. `known` are the digests of an earlier file's header.
    """
    rows = [spellings(cells) for _, cells in head]
    place = 0 if is_first_row else _header_position(rows, wanted)
    names, body = [as_text(cell) for cell in head[place][1]], rows[place + 1 :]
    depth = min(_MAX_LOWER_ROWS, len(body) // 2) if len(body) >= 4 else 0
    unusual, usual = _compare_with_data(rows[place : place + 1 + depth], body[depth:])
    has_single_name = ~_under_spanning_name(rows[place], unusual.shape[1])
    count = 0
    while count < len(body) and (
        _is_known_header(body[count], known)
        or (count < depth and unusual[count + 1].sum() >= 2 and not usual[count + 1, has_single_name].any())
    ):
        count += 1
    lower = head[place + 1 : place + 1 + count]
    if lower:
        names = _with_lower_names(names, [as_text(cell) for cell in lower[0][1]])
    if place and head[place - 1][0] == head[place][0] - 1:
        names = _with_upper_names(names, [as_text(cell) for cell in head[place - 1][1]])
    is_numbered = rows[place] in ([str(start + offset) for offset in range(len(names))] for start in (0, 1))
    return _Header(place, names, lower, usual[0].sum() >= 2 and not unusual[0].any() and not is_numbered)


def _is_known_header(cells: Sequence[Any], known: Collection[str]) -> bool:
    """Tell whether over 80% of a row's cells were in the training file's header."""
    hashes = _digests(cells) if known else set()
    return len(hashes.intersection(known)) > 0.8 * len(hashes)


def _header_position(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """Choose the header's row: the one with a wanted name, or else the first wide one.

    Titles and notes are narrow. So is a header whose names each span several columns.
    """
    widths = [sum(map(bool, names)) for names in rows]
    wide = next(place for place, width in enumerate(widths) if width > max(widths) / 2 or not max(widths))
    named = row_with_names(rows, wanted)
    if named is None:
        return wide
    return named if widths[named] > max(widths) / 2 or (widths[named] > 1 and wide - named <= 2) else wide


def _compare_with_data(rows: Sequence[Sequence[str]], data: Sequence[Sequence[str]]) -> np.ndarray:
    """Mark the cells of `rows` that are unusual in their column of `data`, and those that are usual.

    A cell is unusual only in a column of numbers or dates, or in one whose values repeat.
    """
    width = max(map(len, [*rows, *data]))
    data = data[: max(_SAMPLE_CELLS // width, _SAMPLE_ROWS)]
    cells = np.array([[*row, *[""] * (width - len(row))] for row in [*rows, *data]], object)
    texts = pd.Series(cells.ravel(), dtype="string[pyarrow]")
    present = ~texts.isin(MISSING | PLACEHOLDERS).to_numpy(bool).reshape(cells.shape)
    numeric = (looks_like_number(texts) | looks_like_date(texts)).reshape(cells.shape)
    top = len(rows)
    informative = numeric[top:].sum(axis=0) > 0.8 * present[top:].sum(axis=0)
    usual = numeric[:top].copy()
    for column in np.flatnonzero(~informative):
        counts = Counter(cells[top:, column][present[top:, column]])
        informative[column] = counts.total() >= max(4 * len(counts), 12)
        usual[:, column] |= np.array([cell in counts for cell in cells[:top, column]])
    return np.array([informative & present[:top] & ~usual, usual])


def _under_spanning_name(names: Sequence[str], width: int) -> np.ndarray:
    """Mark the columns that a name may span: those with no name, and the column before each."""
    unnamed = np.array([not name for name in names] + [True] * (width - len(names)))
    return unnamed | np.append(unnamed[1:], False)


def _with_lower_names(names: list[str], lower: list[str]) -> list[str]:
    """Join a name that spans several columns to the item under it, as in a survey's grid."""
    pairs = [(tidy(name), tidy(item)) for name, item in zip_longest(names, lower, fillvalue="")]
    joined, above = [], ""
    for (name, item), (next_name, next_item) in zip(pairs, [*pairs[1:], ("", "")], strict=True):
        above = name or above
        spans_columns = above and item and (not name or (next_item and not next_name))
        joined.append(f"{above}{_WITHIN}{item}" if spans_columns else name)
    return joined


def _with_upper_names(names: list[str], upper: list[str]) -> list[str]:
    """Fill empty names from the row above, where a name is two rows high and spans no other column."""
    upper = [*upper, *[""] * (len(names) - len(upper)), "end"]
    return [
        name if tidy(name) or not tidy(upper[place + 1]) else upper[place] for place, name in enumerate(names)
    ]
