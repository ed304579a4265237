"""Turning the rows of a sheet or a text file into a table: finding the header, and the rows of data."""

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
from fedsim.data.tables.cells import MISSING, PLACEHOLDERS, as_text, canonical, tidy
from fedsim.data.tables.notation import looks_like_date, looks_like_number
from fedsim.errors import DataError

Merged = tuple[tuple[int, int], tuple[int, int]]
"""The first and the last cell of a merged range, each as row and column from 0."""

HEAD_ROWS = 100
SAVE_AS = "Save it as CSV, .xlsx or Parquet."
# Why rows are left out. Stored runs hold these words.
BLANK, REPEATS, SUMS = "hold nothing", "repeat the header", "sum up the others"
WORDS = "words where numbers follow"
_CHUNK_CELLS = 500_000
_SUMMARY_WORDS = {"total", "totals", "grand total", "sum", "subtotal", "mean", "average"}
Line = tuple[int, Sequence[Any]]
"""A row's line number in the file, and its cells."""

WITHIN = ": "
"""Joins the name above several columns to each one's own."""

_MOST_LOWER_ROWS = 6
_SAMPLE_CELLS, _SAMPLE_ROWS = 40_000, 20


@dataclass(frozen=True)
class FileOptions:
    """The user's overrides; None leaves a choice to the reader.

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
    warnings: list[str] = field(default_factory=list)
    delimiter: str | None = None
    sheet: str | None = None
    left_out: dict[str, list[int]] = field(default_factory=dict)
    header_digests: set[str] = field(default_factory=set)
    labels: dict[str, dict[Any, str]] = field(default_factory=dict)
    categories: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Header:
    """The row at `place` holds the names. `lower` are the rows of units or questions under it."""

    place: int
    names: list[str]
    lower: Sequence[Line]
    looks_like_data: bool


def has_content(cell: Any) -> bool:
    """Dashes and the like only draw a line."""
    return bool(cell.strip(" \t\xa0-=_\x1a")) if isinstance(cell, str) else cell is not None


def head_of(records: Iterator[Line]) -> tuple[list[Line], list[Line]]:
    """The first rows that hold something, and all rows up to the last of those."""
    head: list[Line] = []
    passed = []
    while len(head) < HEAD_ROWS and (record := next(records, None)):
        passed.append(record)
        if any(map(has_content, record[1])):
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
    """`delimiter` is None for a sheet, whose rows have no length of their own."""
    rows = (record for record in records if record[0] >= (options.header_row or 0))
    head, passed = head_of(rows)
    header = _header(source, head, wanted, options)
    line, top = head[header.place]
    names, last = header.names, header.lower[-1][0] if header.lower else line
    if delimiter and _has_unnamed_row_numbers(top, head[header.place + 1 :]):
        names, top = ["", *names], ["", *top]
    table = RawTable(pd.DataFrame(), {"header": f"row {line} (dataset.header_row)"}, [], delimiter)
    if header.looks_like_data:
        table.warnings.append(
            f"Row {line} is taken for the header, but looks like data. Is the header missing?"
        )
    for number, cells in header.lower:
        table.header_digests |= digests(cells) | digests(top)
        if not is_known(cells, options.known_header or ()):
            table.left_out.setdefault(WORDS, []).append(number)
            table.warnings.append(
                f"Row {number} has {WORDS}, or other values than any row of data. It is taken for part of "
                "the header, like a row of units or of questions."
            )
    body = _unmerged((record for record in chain(passed, rows) if record[0] > last), merged)
    data = _data_rows(source, body, top, len(names), table, options.known_header is not None)
    table.frame = _frame(source, data, len(names), bool(delimiter)).set_axis(names, axis=1)
    return table


def _header(source: str, head: Sequence[Line], wanted: Sequence[str], options: FileOptions) -> Header:
    line = options.header_row
    if not head:
        where = f" from dataset.header_row={line} on" if line else ""
        raise DataError(f"{source} is empty{where}. It needs a row of column names, and rows of data.")
    if line is not None and head[0][0] != line:
        raise DataError(f"dataset.header_row={line} names an empty row of {source}. Rows count from 1.")
    header = find_header(head, wanted, line is not None, options.known_header or ())
    if header.looks_like_data and not set(spellings(wanted)).intersection(spellings(header.names)):
        raise DataError(
            f"The header of {source} is missing: row {head[header.place][0]} holds data "
            f"({', '.join(header.names[:3])[:60]}, ...), and no column is named '{wanted[0]}'. Put a row of "
            "column names above the data."
        )
    return header


def _frame(source: str, rows: Iterator[Sequence[Any]], width: int, all_text: bool) -> pd.DataFrame:
    """Text goes to Arrow chunk by chunk, since Python's strings take ten times the memory."""
    columns: list[list[Any]] = [[] for _ in range(width)]
    count = 0
    while chunk := list(islice(rows, max(_CHUNK_CELLS // width, 100))):
        count += len(chunk)
        limits.check_shape(source, count, width)
        beyond = [("",) * len(chunk)] * width
        for column, cells in zip(columns, chain(zip_longest(*chunk, fillvalue=""), beyond), strict=False):
            column += [pa.array(cells, pa.large_string())] if all_text else cells
    if not count:
        raise DataError(f"{source} has column names and no rows of data.")
    if all_text:
        texts = (pd.arrays.ArrowStringArray(pa.chunked_array(chunks)) for chunks in columns)
        return pd.DataFrame(dict(enumerate(texts)), copy=False)
    return pd.DataFrame({place: pd.Series(cells, dtype=object) for place, cells in enumerate(columns)})


def _has_unnamed_row_numbers(header: Sequence[Any], body: Sequence[Line]) -> bool:
    """R's write.table gives its row numbers no place in the header."""
    return len(body) > 1 and all(
        len(cells) == len(header) + 1 and cells[0] == str(number) and cells[-1].strip()
        for number, (_, cells) in enumerate(body[:5], 1)
    )


def _unmerged(records: Iterable[Line], merged: Sequence[Merged]) -> Iterator[Line]:
    """A merged cell's value holds for its whole range, unless it is a note that has its row to itself."""
    starting: dict[int, list[Merged]] = {}
    for each in merged:
        starting.setdefault(each[0][0] + 1, []).append(each)
    ranges: list[tuple[int, range, Any]] = []
    for line, cells in records:
        for (_, left), (bottom, right) in starting.get(line, ()):
            if left < len(cells) and (left == right or sum(map(has_content, cells)) > 1):
                ranges.append((bottom + 1, range(left, min(right + 1, len(cells))), cells[left]))
        ranges = [each for each in ranges if line <= each[0]] if ranges else ranges
        if ranges and any(map(has_content, cells)):  # a row that is all merged only makes the last one taller
            cells = list(cells)
            for _, places, value in ranges:
                cells[places.start : places.stop] = [value] * len(places)
        yield line, cells


def _names_a_summary(cells: Sequence[Any]) -> bool:
    return any(str(cell).strip(" :").lower() in _SUMMARY_WORDS for cell in cells)


def _data_rows(
    source: str, records: Iterable[Line], header: Sequence[Any], width: int, table: RawTable, keep_empty: bool
) -> Iterator[Sequence[Any]]:
    """The rows that are data. Rows that only look like it go into the table's `left_out` and warnings."""
    names = spellings(header)
    named_width = max(place for place, name in enumerate(names) if name or not place) + 1
    leading = next((place for place, name in enumerate(names) if name), 0) + 1
    odd: dict[str, list[int]] = {}
    blanks: list[int] = []
    summaries: list[Line] = []
    words_are_data = False
    for line, cells in records:
        if not any(map(has_content, cells)):
            is_row = len(cells) > 1 and not any(len(str(cell).strip()) > 2 for cell in cells)
            if not (keep_empty and is_row and not summaries):
                blanks.append(line)
                continue
        if len(cells) > width and any(map(has_content, cells[width:])):
            raise DataError(
                f"Line {line} of {source} has {len(cells)} values, and its header has {width}. Put "
                f"quotes around values that hold {table.delimiter!r}, or set dataset.delimiter or "
                "dataset.header_row."
            )
        if cells[-1] == header[-1] and cells[0] == header[0] and spellings(cells) == names:
            table.left_out.setdefault(REPEATS, []).append(line)
        elif not words_are_data and _names_a_summary(cells[:leading]):
            summaries.append((line, cells))  # a summary only if no data follow
        else:
            if len(cells) < named_width:
                odd.setdefault(
                    "are shorter than the header, and their last values count as missing", []
                ).append(line)
            if blanks:  # those after the last row of data are no rows at all
                table.left_out.setdefault(BLANK, []).extend(blanks)
                blanks = []
            if summaries:
                yield from (held for _, held in summaries)
                summaries, words_are_data = [], True
            yield cells
    if summaries:
        table.left_out[SUMS] = [line for line, _ in summaries]
    odd |= {
        f"{why}, and are left out": table.left_out[why] for why in (REPEATS, SUMS) if why in table.left_out
    }
    table.warnings += [
        f"Some rows ({len(lines):,}; the first is row {lines[0]}) {what}." for what, lines in odd.items()
    ]


def spellings(cells: Sequence[Any]) -> list[str]:
    return [canonical(as_text(cell)) for cell in cells]


def digests(cells: Sequence[Any]) -> set[str]:
    """By which a stored run knows header rows again, without holding their text."""
    return {sha256(text.encode()).hexdigest()[:8] for text in spellings(cells) if text}


def named_row(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int | None:
    """The place of the first of the fullest rows that hold one of the `wanted` column names.

    A row of data may hold such a name as a value. It can have more words than a header of years, and one more
    cell than a header above a saved index, so being fullest by either count will do.
    """
    plain_names = {canonical(part) for name in wanted for part in (name, name.partition(WITHIN)[0])}
    places = [place for place, names in enumerate(rows) if plain_names.intersection(names)]
    if not places:
        return None
    by_words = max(places, key=lambda place: sum(any(map(str.isalpha, name)) for name in rows[place]))
    by_cells = max(places, key=lambda place: sum(map(bool, rows[place][1:])))
    return min(by_words, by_cells)


def find_header(head: Sequence[Line], wanted: Sequence[str], first: bool, known: Collection[str]) -> Header:
    """With `first`, the first row holds the names. `known` are the `digests` of an earlier file's header."""
    rows = [spellings(cells) for _, cells in head]
    place = 0 if first else _place(rows, wanted)
    names, body = [as_text(cell) for cell in head[place][1]], rows[place + 1 :]
    depth = min(_MOST_LOWER_ROWS, len(body) // 2) if len(body) >= 4 else 0
    strange, usual = _resemblance(rows[place : place + 1 + depth], body[depth:])
    alone = ~_under_one_name(rows[place], strange.shape[1])
    count = 0
    while count < len(body) and (
        is_known(body[count], known)
        or (count < depth and strange[count + 1].sum() >= 2 and not usual[count + 1, alone].any())
    ):
        count += 1
    lower = head[place + 1 : place + 1 + count]
    if lower:
        names = _with_lower_names(names, [as_text(cell) for cell in lower[0][1]])
    if place and head[place - 1][0] == head[place][0] - 1:
        names = _with_upper_names(names, [as_text(cell) for cell in head[place - 1][1]])
    counts_up = rows[place] in ([str(start + each) for each in range(len(names))] for start in (0, 1))
    return Header(place, names, lower, usual[0].sum() >= 2 and not strange[0].any() and not counts_up)


def is_known(cells: Sequence[Any], known: Collection[str]) -> bool:
    own = digests(cells) if known else set()
    return len(own.intersection(known)) > 0.8 * len(own)


def _place(rows: Sequence[Sequence[str]], wanted: Sequence[str]) -> int:
    """Titles and notes are narrow. So is a header whose names each stand over several columns."""
    widths = [sum(map(bool, names)) for names in rows]
    wide = next(place for place, width in enumerate(widths) if width > max(widths) / 2 or not max(widths))
    named = named_row(rows, wanted)
    if named is None:
        return wide
    return named if widths[named] > max(widths) / 2 or (widths[named] > 1 and wide - named <= 2) else wide


def _resemblance(rows: Sequence[Sequence[str]], data: Sequence[Sequence[str]]) -> np.ndarray:
    """For each cell of `rows`: whether it is strange to its column of `data`, and whether it is usual there.

    Only columns of numbers or dates, and columns whose values repeat, have a say.
    """
    width = max(map(len, [*rows, *data]))
    data = data[: max(_SAMPLE_CELLS // width, _SAMPLE_ROWS)]
    cells = np.array([[*row, *[""] * (width - len(row))] for row in [*rows, *data]], object)
    texts = pd.Series(cells.ravel(), dtype="string[pyarrow]")
    present = ~texts.isin(MISSING | PLACEHOLDERS).to_numpy(bool).reshape(cells.shape)
    numeric = (looks_like_number(texts) | looks_like_date(texts)).reshape(cells.shape)
    top = len(rows)
    has_say = numeric[top:].sum(axis=0) > 0.8 * present[top:].sum(axis=0)
    usual = numeric[:top].copy()
    for column in np.flatnonzero(~has_say):
        seen = Counter(cells[top:, column][present[top:, column]])
        has_say[column] = seen.total() >= max(4 * len(seen), 12)
        usual[:, column] |= np.array([cell in seen for cell in cells[:top, column]])
    return np.array([has_say & present[:top] & ~usual, usual])


def _under_one_name(names: Sequence[str], width: int) -> np.ndarray:
    """The columns that have no name, and those that such a column follows."""
    unnamed = np.array([not name for name in names] + [True] * (width - len(names)))
    return unnamed | np.append(unnamed[1:], False)


def _with_lower_names(names: list[str], lower: list[str]) -> list[str]:
    """A survey's grid has its question over the first column, and an item under each."""
    pairs = [(tidy(name), tidy(item)) for name, item in zip_longest(names, lower, fillvalue="")]
    joined, above = [], ""
    for (name, item), (next_name, next_item) in zip(pairs, [*pairs[1:], ("", "")], strict=True):
        above = name or above
        shares = above and item and (not name or (next_item and not next_name))
        joined.append(f"{above}{WITHIN}{item}" if shares else name)
    return joined


def _with_upper_names(names: list[str], upper: list[str]) -> list[str]:
    """A name that is two rows high stands in the upper one, with no room for a group beside it."""
    upper = [*upper, *[""] * (len(names) - len(upper)), "end"]
    return [
        name if tidy(name) or not tidy(upper[place + 1]) else upper[place] for place, name in enumerate(names)
    ]
