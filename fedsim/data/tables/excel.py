"""Reading a sheet of a workbook (.xlsx, .xls, .xlsb or .ods) into raw cells."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import IO, Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile

import numpy as np

from fedsim.data.tables.cells import canonical
from fedsim.data.tables.header import Line, named_row, spellings
from fedsim.data.tables.raw_table import SAVE_AS, FileOptions, RawTable, head_of, to_table
from fedsim.data.tables.xlsx import SheetScanner
from fedsim.errors import DataError, suggestion


def read_excel(stream: IO[bytes], name: str, options: FileOptions, wanted: Sequence[str]) -> RawTable:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

    try:
        scanner = SheetScanner(stream, name)
        stream.seek(0)
        book = CalamineWorkbook.from_filelike(stream)

        @lru_cache(maxsize=1)
        def opened(title: str) -> tuple[Any, Mapping[int, list[int]]]:
            percents = scanner.percent_cells(title)
            return book.get_sheet_by_name(title), percents

        titles = [each.name for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
        title = _choose_sheet(titles, lambda each: _records(*opened(each)), options.sheet, wanted, name)
        merged = opened(title)[0].merged_cell_ranges or ()
    except (CalamineError, BadZipFile, ParseError, ExpatError, KeyError, ValueError) as error:
        raise DataError(
            f"{name} is empty, damaged, locked with a password or not a workbook ({error}). {SAVE_AS}"
        ) from error
    table = to_table(f"{name}, sheet '{title}',", _records(*opened(title)), wanted, options, None, merged)
    table.sheet, table.choices["sheet"] = title, f"'{title}' (dataset.sheet)"
    return table


def _records(sheet: Any, percents: Mapping[int, list[int]]) -> Iterator[Line]:
    margin = [""] * (sheet.start or (0, 0))[1]
    for line, cells in enumerate(sheet.iter_rows() if sheet.start else (), 1):
        cells = margin + cells
        for place in percents.get(line, ()):
            if place < len(cells) and type(cells[place]) in (int, float):
                cells[place] = _as_shown(cells[place])
        yield line, cells


def _as_shown(share: float) -> str:
    """As in a CSV file saved from the sheet. Never with three decimals, which could be thousands."""
    digits = np.format_float_positional(100.0 * share, precision=15, fractional=False, trim="-")
    return f"{digits}0%" if len(digits.partition(".")[2]) == 3 else f"{digits}%"


def _choose_sheet(
    titles: list[str],
    records: Callable[[str], Iterator[Line]],
    choice: str | int | None,
    wanted: Sequence[str],
    name: str,
) -> str:
    if choice is not None:
        by_title = {canonical(title): title for title in titles}
        by_number = {str(number): title for number, title in enumerate(titles, 1)}
        if (title := (by_number | by_title).get(canonical(str(choice)))) is None:
            raise DataError(
                f"{name} has no sheet '{choice}' (dataset.sheet). {suggestion(str(choice), titles)}"
            )
        return title
    heads = {title: [spellings(cells) for _, cells in head_of(records(title))[0]] for title in titles}
    widths = {
        title: 0 if (row := named_row(head, wanted)) is None else sum(map(bool, head[row]))
        for title, head in heads.items()
    }
    # A sheet of notes may name the column too, but in a narrower row.
    fitting = [title for title, width in widths.items() if width > max(widths.values()) / 2]
    if len(fitting) > 1:
        raise DataError(
            f"Several sheets of {name} have the column '{wanted[0]}': {', '.join(map(repr, fitting))}. "
            "Choose one with dataset.sheet."
        )
    return fitting[0] if fitting else max(titles, key=lambda title: len(heads[title]))
