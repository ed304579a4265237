"""Reading a CSV, TSV, Excel or Parquet file into raw cells."""

import csv
import io
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.data import limits
from fedsim.data.cells import fold
from fedsim.data.grid import HEAD_ROWS, RawTable, Record, filled, named_header, to_table
from fedsim.errors import DataError, suggestion

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_DELIMITERS = [",", ";", "\t", "|"]
_DIALECT_CHARACTERS, _DIALECT_LINES = 65_536, 200
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?:\r\n|\r|\n)', re.IGNORECASE)
_SAVE_AS = "Save it as CSV, .xlsx or Parquet."


@dataclass(frozen=True)
class FileOptions:
    """The user's overrides; None leaves a choice to the reader."""

    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | int | None = None
    header_row: int | None = None


def check_file(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        nearby = [each.name for each in file.parent.glob(f"*{file.suffix}") if file.suffix and each.is_file()]
        hint = suggestion(file.name, sorted(nearby)) if nearby else "Check dataset.path."
        raise DataError(f"There is no file {file.absolute()}. {hint}")
    if file.stat().st_size > limits.FILE_BYTES:
        raise DataError(
            f"{file} is larger than the limit of {limits.FILE_BYTES:,} bytes. Use a sample of it."
        )
    return file


def read_file(path: str | os.PathLike[str], options: FileOptions, wanted: Sequence[str]) -> RawTable:
    """`wanted` are names that the header should hold; they help to find it, and the sheet."""
    file = check_file(path)
    try:
        with file.open("rb") as stream:
            start = stream.read(4)
        if start == b"PAR1" or file.suffix.lower() == ".parquet":
            return _read_parquet(file)
        if start == b"PK\x03\x04" or file.suffix.lower() in (".xlsx", ".xlsm"):
            return _read_excel(file, options, wanted)
        if start == b"\xd0\xcf\x11\xe0" or start[:2] == b"\x1f\x8b":
            raise DataError(f"{file} is an old Excel (.xls) file, or a compressed one. {_SAVE_AS}")
        return _read_text(file, options, wanted)
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror or error}. Check dataset.path.") from error


def from_frame(frame: pd.DataFrame, source: str) -> RawTable:
    """A named index becomes a column, as it may be the one that groups the rows."""
    limits.check_shape(source, *frame.shape)
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = (frame.reset_index(named) if named else frame).reset_index(drop=True)
    if frame.empty:
        raise DataError(f"{source} is empty. It needs named columns, and rows of data.")
    return RawTable(frame)


def _read_parquet(file: Path) -> RawTable:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file) as parquet:
            limits.check_shape(file.name, parquet.metadata.num_rows, parquet.metadata.num_columns)
            return from_frame(parquet.read().to_pandas(), file.name)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file} is empty, damaged or not a Parquet file ({error}). {_SAVE_AS}") from error


def _decode(file: Path, encoding: str | None) -> tuple[str, str]:
    content = file.read_bytes()
    if encoding is not None:
        try:
            return content.decode(encoding), encoding
        except UnicodeError as error:
            raise DataError(f"{file} is not {encoding} text ({error}). Change dataset.encoding.") from error
    from charset_normalizer import from_bytes

    match = from_bytes(content, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise DataError(
            f"{file} is not UTF-8, UTF-16 or Windows-1252 text. Name its encoding with dataset.encoding, or, "
            f"if it is not text: {_SAVE_AS}"
        )
    return str(match), match.encoding


def _detect_delimiter(text: str, file: Path) -> str:
    from clevercsv import Detector

    lines = text[:_DIALECT_CHARACTERS].replace("\0", "").splitlines()
    whole_lines = lines if len(text) <= _DIALECT_CHARACTERS else lines[:-1] or lines
    dialect = Detector().detect("\n".join(whole_lines[:_DIALECT_LINES]), delimiters=_DELIMITERS)
    if dialect is None or dialect.delimiter not in _DELIMITERS:
        raise DataError(
            f"Cannot tell what separates the columns of {file}, or it has only one. Name the character with "
            "dataset.delimiter (comma, semicolon, tab, space, or any other)."
        )
    return str(dialect.delimiter)


def _read_text(file: Path, options: FileOptions, wanted: Sequence[str]) -> RawTable:
    text, encoding = _decode(file, options.encoding)
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise DataError(f"{file} is empty. It needs a row of column names, and rows of data.")
    if declared := _SEP_LINE.match(text):
        text = "\n" + text[declared.end() :]
    delimiter = options.delimiter or (declared[1] if declared else _detect_delimiter(text, file))
    first_line = text[:1_000_000].lstrip().partition("\n")[0].partition("\r")[0]
    limits.check_shape(
        file.name, max(text.count("\n"), text.count("\r")) - 1, first_line.count(delimiter) + 1
    )
    table = to_table(file.name, _records(text, delimiter, file), wanted, options.header_row, delimiter)
    table.choices["encoding"] = f"{encoding.replace('_', '-')} (dataset.encoding)"
    table.choices["delimiter"] = f"{delimiter!r} (dataset.delimiter)"
    return table


def _records(text: str, delimiter: str, file: Path) -> Iterator[Record]:
    # StringIO would hold four bytes a character.
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            spanned = reader.line_num - line
            if spanned and any(_holds_rows(cell, delimiter, len(cells)) for cell in cells):
                raise csv.Error("a value runs over the rows that follow")
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"Line {line} of {file} opens a quote that is not closed ({error}). Mend it."
        ) from error


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    """Whether a cell of several lines swallowed rows: prose does not repeat the delimiter so evenly."""
    inner = cell.splitlines()[1:]
    full = [each for each in inner if each.count(delimiter) >= max(width - 1, 2)]
    return len(full) > 0 and len(full) >= len(inner) - 1 and f"{delimiter} " not in full[0]


def _read_excel(file: Path, options: FileOptions, wanted: Sequence[str]) -> RawTable:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(file) as archive:
            if sum(each.file_size for each in archive.infolist()) > limits.EXCEL_UNPACKED_BYTES:
                raise DataError(
                    f"{file} unpacks to more than the limit of {limits.EXCEL_UNPACKED_BYTES:,} bytes. Save "
                    "the sheet that you need as CSV."
                )
        with (
            warnings.catch_warnings(action="ignore"),  # of styles and other things that hold no values
            file.open("rb") as stream,
            closing(load_workbook(stream, read_only=True, data_only=True)) as book,
        ):
            sheet = _choose_sheet(book.worksheets, options.sheet, wanted, file)
            source = f"{file.name}, sheet '{sheet.title}',"
            table = to_table(source, _sheet_records(sheet), wanted, options.header_row, None)
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, OSError) as error:
        raise DataError(
            f"{file} is empty, damaged, locked with a password or not an .xlsx file ({error}). {_SAVE_AS}"
        ) from error
    table.choices["sheet"] = f"'{sheet.title}' (dataset.sheet)"
    return table


def _sheet_records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # some programs store a wrong size
    return enumerate(sheet.iter_rows(values_only=True), 1)


def _choose_sheet(sheets: list[Any], choice: str | int | None, wanted: Sequence[str], file: Path) -> Any:
    titles = [sheet.title for sheet in sheets]
    if choice is not None:
        by_title = {fold(sheet.title): sheet for sheet in sheets}
        by_number = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
        if (sheet := (by_number | by_title).get(fold(str(choice)))) is None:
            raise DataError(
                f"{file} has no sheet '{choice}' (dataset.sheet). {suggestion(str(choice), titles)}"
            )
        return sheet
    heads = [list(islice(filled(_sheet_records(sheet)), HEAD_ROWS)) for sheet in sheets]
    widths = [0 if (row := named_header(head, wanted)) is None else len(head[row][1]) for head in heads]
    # A sheet of notes may name the column too, but in a narrower row.
    fitting = [sheet for sheet, width in zip(sheets, widths, strict=True) if width > max(widths) / 2]
    if len(fitting) > 1:
        raise DataError(
            f"Several sheets of {file} have the column '{wanted[0]}': "
            f"{', '.join(repr(sheet.title) for sheet in fitting)}. Choose one with dataset.sheet."
        )
    return fitting[0] if fitting else sheets[max(range(len(sheets)), key=lambda place: len(heads[place]))]
