"""Reading a sheet of a workbook (.xlsx, .xls, .xlsb or .ods) into raw cells."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from posixpath import join
from string import ascii_uppercase, digits
from typing import IO, Any
from xml.etree.ElementTree import Element, ParseError, fromstring
from xml.parsers.expat import ExpatError, ParserCreate

import numpy as np

from fedsim.data import limits
from fedsim.data.tables.cells import canonical
from fedsim.data.tables.raw_table import (
    SAVE_AS,
    FileOptions,
    Line,
    RawTable,
    first_rows,
    row_with_names,
    spellings,
    to_table,
)
from fedsim.errors import DataError, suggestion

_BUILT_IN_PERCENT = {"9", "10"}
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*]')  # a % in these parts of a format multiplies nothing


def read_excel(stream: IO[bytes], name: str, options: FileOptions, wanted: Sequence[str]) -> RawTable:
    """Read the sheet that the user names, or else the one that has the wanted columns."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    try:
        scanner = _XlsxScanner(stream, name)
        stream.seek(0)
        book = CalamineWorkbook.from_filelike(stream)

        @lru_cache(maxsize=1)
        def open_sheet(title: str) -> tuple[Any, Mapping[int, list[int]]]:
            percents = scanner.percent_cells(title)
            return book.get_sheet_by_name(title), percents

        titles = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        title = _choose_sheet(titles, lambda title: _records(*open_sheet(title)), options.sheet, wanted, name)
        merged = open_sheet(title)[0].merged_cell_ranges or ()
    except (CalamineError, zipfile.BadZipFile, ParseError, ExpatError, KeyError, ValueError) as error:
        raise DataError(
            f"{name} is empty, damaged, locked with a password or not a workbook ({error}). {SAVE_AS}"
        ) from error
    table = to_table(f"{name}, sheet '{title}',", _records(*open_sheet(title)), wanted, options, None, merged)
    table.sheet, table.choices["sheet"] = title, f"'{title}' (dataset.sheet)"
    return table


def _records(sheet: Any, percents: Mapping[int, list[int]]) -> Iterator[Line]:
    """Yield each row's number and cells, with percent cells as the text that they show."""
    if not sheet.start:
        return
    margin = [""] * sheet.start[1]  # calamine leaves out the empty columns before the first value
    for line, cells in enumerate(sheet.iter_rows(), 1):
        cells = margin + cells
        for place in percents.get(line, ()):
            if place < len(cells) and type(cells[place]) in (int, float):
                cells[place] = _percent_text(cells[place])
        yield line, cells


def _percent_text(share: float) -> str:
    """Write 0.7 as "70%", as a CSV file saved from the sheet has it.

    It never has three decimals, which could be taken for thousands.
    """
    digits = np.format_float_positional(100.0 * share, precision=15, fractional=False, trim="-")
    return f"{digits}0%" if len(digits.partition(".")[2]) == 3 else f"{digits}%"


def _choose_sheet(
    titles: list[str],
    records: Callable[[str], Iterator[Line]],
    choice: str | int | None,
    wanted: Sequence[str],
    name: str,
) -> str:
    """Return the title of the chosen sheet, or else of the one whose header has a wanted column."""
    if choice is not None:
        by_title = {canonical(title): title for title in titles}
        by_number = {str(number): title for number, title in enumerate(titles, 1)}
        if (title := (by_number | by_title).get(canonical(str(choice)))) is None:
            raise DataError(
                f"{name} has no sheet '{choice}' (dataset.sheet). {suggestion(str(choice), titles)}"
            )
        return title
    heads = {title: [spellings(cells) for _, cells in first_rows(records(title))[0]] for title in titles}
    widths = {
        title: 0 if (row := row_with_names(head, wanted)) is None else sum(map(bool, head[row]))
        for title, head in heads.items()
    }
    # A sheet of notes may name the column too, but in a narrower row.
    candidates = [title for title, width in widths.items() if width > max(widths.values()) / 2]
    if len(candidates) > 1:
        raise DataError(
            f"Several sheets of {name} have the column '{wanted[0]}': {', '.join(map(repr, candidates))}. "
            "Choose one with dataset.sheet."
        )
    return candidates[0] if candidates else max(titles, key=lambda title: len(heads[title]))


class _XlsxScanner:
    """Finds what calamine does not report of an .xlsx file: a sheet's size, and its percent cells.

    In other kinds of workbook it finds nothing.
    """

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._name = name
        self._parts: dict[str, str] = {}
        if not zipfile.is_zipfile(stream):
            return
        self._archive = zipfile.ZipFile(stream)
        if sum(member.file_size for member in self._archive.infolist()) > limits.EXCEL_UNPACKED_BYTES:
            raise DataError(
                f"{name} unpacks to more than the limit of {limits.EXCEL_UNPACKED_BYTES:,} bytes. Save the "
                "sheet that you need as CSV."
            )
        links = self._elements("xl/_rels/workbook.xml.rels", "Relationship")
        targets = {link.get("Id"): join("xl", link.get("Target", "")).lstrip("/") for link in links}
        for sheet in self._elements("xl/workbook.xml", "sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            self._parts[sheet.get("name", "")] = targets.get(link, "")

    def _elements(self, part: str, path: str) -> list[Element]:
        if part not in self._archive.namelist():
            return []
        return fromstring(self._archive.read(part)).findall(".//{*}" + path)

    def _percent_styles(self) -> set[str]:
        """List the numbers of the cell styles that show a value as percent."""
        formats = _BUILT_IN_PERCENT | {
            number_format.get("numFmtId")
            for number_format in self._elements("xl/styles.xml", "numFmts/{*}numFmt")
            if "%" in _LITERAL.sub("", number_format.get("formatCode", ""))
        }
        styles = self._elements("xl/styles.xml", "cellXfs/{*}xf")
        return {str(number) for number, style in enumerate(styles) if style.get("numFmtId") in formats}

    def percent_cells(self, title: str) -> dict[int, list[int]]:
        """Find a sheet's percent cells, as columns from 0 by row from 1. Refuse a sheet that is too large.

        calamine holds a sheet as one rectangle, so a single far cell would exhaust the memory. The size that
        a sheet declares is no guide: it counts cells that are only coloured, and some programs get it wrong.
        """
        if not self._parts.get(title) or self._parts[title] not in self._archive.namelist():
            return {}
        percent_styles = self._percent_styles()
        percents: dict[int, list[int]] = defaultdict(list)
        row = column = height = width = 0
        cell: dict[str, str] = {}

        # openpyxl's reader would take longer than all the rest of loading the table.
        def start_element(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row, column, height, width, cell
            if ":" in tag:
                tag = tag.partition(":")[2]
            if tag == "c":  # a cell, which follows the last one unless it has an address
                cell = attributes
                if address := cell.get("r"):
                    letters = address.rstrip(digits)
                    row, column = int(address[len(letters) :]), _column_number(letters)
                else:
                    column += 1
            elif tag == "v" or tag == "is":  # its value, or its inline string
                if percent_styles and cell.get("s", "0") in percent_styles:
                    percents[row].append(column - 1)
                if row > height or column > width:
                    height, width = max(height, row), max(width, column)
                    self._check_size(title, height, width)
            elif tag == "row":
                row, column = int(attributes.get("r", row + 1)), 0

        parser = ParserCreate()
        parser.StartElementHandler = start_element
        with self._archive.open(self._parts[title]) as sheet:
            while chunk := sheet.read(1 << 20):
                parser.Parse(chunk)
        return percents

    def _check_size(self, title: str, height: int, width: int) -> None:
        if height * width > limits.SHEET_CELLS:
            raise DataError(
                f"Sheet '{title}' of {self._name} reaches to row {height:,} and column {width:,}, more than "
                f"the limit of {limits.SHEET_CELLS:,} cells. Delete stray cells far from the table, or save "
                "it as CSV."
            )


@cache
def _column_number(letters: str) -> int:
    """Convert a column's letters to its number: A is 1, and AA is 27."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + ascii_uppercase.index(letter) + 1
    return number
