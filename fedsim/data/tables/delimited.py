"""Reading a text file, such as CSV or TSV, into raw cells."""

import csv
import io
import re
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from typing import IO

from fedsim.data import limits
from fedsim.data.tables.declared import is_arff, read_arff
from fedsim.data.tables.raw_table import SAVE_AS, FileOptions, Line, RawTable, to_table
from fedsim.errors import DataError
from fedsim.runtime.progress import bar

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = "windows-1252"
_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0b\x0c\x0e-\x1f]")  # as in UTF-16, or in a file that is no text
_UNLIKE_WESTERN = re.compile(r"[^\0-\x7f\xa0–—…]{3}|[ÂÃ][\x80-\xbf]|[a-z][³¹¿][a-z]")
_DELIMITERS = [",", ";", "\t", "|"]
_DIALECT_CHARACTERS, _DIALECT_LINES = 65_536, 200
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(?:\r\n|\r|\n)', re.IGNORECASE)


def _detect_encoding(content: bytes, candidates: tuple[str, ...]) -> str | None:
    """Name the encoding of a file's bytes, or return None if no candidate fits."""
    # Most files are plain UTF-8, and need not wait for chardet to load 26 MB of language models.
    if not _CONTROL_BYTE.search(content):
        with suppress(UnicodeError):
            return "utf-8-sig" if content.decode().startswith("\ufeff") else "utf-8"
    import chardet

    detected = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=candidates, no_match_encoding=None
    )
    return "utf-8" if detected["encoding"] == "ascii" else detected["encoding"]


def _decode(content: bytes, name: str, options: FileOptions) -> tuple[str, str]:
    """Decode a file's bytes, and return the text and the name of its encoding."""
    encoding = options.encoding
    # Rows to predict may be in Unicode, though the training file was not.
    if encoding is None or options.known_header is not None:
        # Given more code pages to choose from, chardet takes many short Western tables for something else.
        encoding = _detect_encoding(content, _UNICODE if encoding else (*_UNICODE, _WESTERN)) or encoding
    if encoding is None:
        raise DataError(
            f"{name} is not UTF-8, UTF-16 or Windows-1252 text. Name its encoding with dataset.encoding. "
            f"If it is not text, fedsim does not read its format. {SAVE_AS}"
        )
    try:
        return content.decode(encoding), encoding.lower().replace("_", "-")
    except UnicodeError as error:
        raise DataError(f"{name} is not {encoding} text ({error}). Change dataset.encoding.") from error


def _detect_delimiter(text: str, name: str) -> str:
    """Detect the delimiter from the text's first lines."""
    from clevercsv import Detector

    lines = text[:_DIALECT_CHARACTERS].replace("\0", "").splitlines()
    whole_lines = lines if len(text) <= _DIALECT_CHARACTERS else lines[:-1] or lines
    dialect = Detector().detect("\n".join(whole_lines[:_DIALECT_LINES]), delimiters=_DELIMITERS)
    if dialect is None or dialect.delimiter not in _DELIMITERS:
        raise DataError(
            f"Cannot tell what separates the columns of {name}, or it has only one. Name the character with "
            "dataset.delimiter (comma, semicolon, tab, space, or any other)."
        )
    return str(dialect.delimiter)


def read_text(stream: IO[bytes], name: str, options: FileOptions, wanted: Sequence[str]) -> RawTable:
    """Read a delimited or ARFF text file, and record the encoding that it was read in."""
    text, encoding = _decode(stream.read(), name, options)
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise DataError(f"{name} is empty. It needs a row of column names, and rows of data.")
    # Nearly any bytes are valid Windows-1252, and a file that mixes encodings would split its categories.
    if encoding == _WESTERN and not options.encoding and (odd := _UNLIKE_WESTERN.search(text)):
        raise DataError(
            f"{name} is not UTF-8, and as Windows-1252 it has text like {text[odd.start() :][:12]!r}. Name "
            "its encoding with dataset.encoding, such as cp1250, cp1251, gbk or shift_jis, or cp1252 if "
            "that text is right."
        )
    table = read_arff(text, name) if is_arff(text) else _read_delimited(text, name, options, wanted)
    table.choices["encoding"] = f"{encoding} (dataset.encoding)"
    return table


def _read_delimited(text: str, name: str, options: FileOptions, wanted: Sequence[str]) -> RawTable:
    """Split text into a table, at the user's delimiter, that of a `sep=` line, or the detected one."""
    if declared := _SEP_LINE.match(text):
        text = "\n" + text[declared.end() :]
    delimiter = options.delimiter or (declared[1] if declared else _detect_delimiter(text, name))
    first_line = text[:1_000_000].lstrip().partition("\n")[0].partition("\r")[0]
    lines = max(text.count("\n"), text.count("\r"))
    limits.check_shape(name, lines - 1, first_line.count(delimiter) + 1)
    with closing(_records(text, delimiter, name, lines)) as records:
        table = to_table(name, records, wanted, options, delimiter)
    table.choices["delimiter"] = f"{delimiter!r} (dataset.delimiter)"
    return table


def _records(text: str, delimiter: str, name: str, lines: int) -> Generator[Line, None, None]:
    """Yield each row's line number and cells. Refuse an unclosed quote, and a cell that is too long."""
    # StringIO would hold four bytes a character. Windows doubles the \r where a program wrote its own.
    content = io.BytesIO(text.encode().replace(b"\r\r\n", b"\r\n"))
    reader = csv.reader(
        io.TextIOWrapper(content, "utf-8", newline=""), delimiter=delimiter, skipinitialspace=True
    )
    line, step = 1, max(lines // 100, 1)
    usual_limit = csv.field_size_limit(limits.CELL_CHARACTERS)
    try:
        with bar("Reading rows", lines) as advance:
            for cells in reader:
                spanned = reader.line_num - line
                if spanned and any(_swallowed_rows(cell, delimiter, len(cells)) for cell in cells):
                    raise DataError(f"Line {line} of {name} opens a quote that is not closed. Fix it.")
                yield line, cells
                line = reader.line_num + 1
                if not line % step:
                    advance(step)
    except csv.Error as error:
        unclosed = ", or close the quote that it opens" if reader.line_num > line else ""
        raise DataError(
            f"Line {line} of {name} has a cell longer than the limit of {limits.CELL_CHARACTERS:,} "
            f"characters. Shorten it{unclosed}."
        ) from error
    finally:
        csv.field_size_limit(usual_limit)


def _swallowed_rows(cell: str, delimiter: str, width: int) -> bool:
    """Tell whether a cell of several lines holds whole rows, as it does after an unclosed quote.

    Prose does not repeat the delimiter so evenly.
    """
    later_lines = cell.splitlines()[1:]
    full_rows = [line for line in later_lines if line.count(delimiter) >= max(width - 1, 2)]
    return (
        len(full_rows) > 0 and len(full_rows) >= len(later_lines) - 1 and f"{delimiter} " not in full_rows[0]
    )
