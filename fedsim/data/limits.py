"""The largest tables that fedsim takes. docs/tables.md states them."""

from fedsim.errors import DataError

FILE_BYTES = 2_000_000_000
UNPACKED_BYTES = 1_000_000_000
EXCEL_UNPACKED_BYTES = 1_000_000_000
SHEET_CELLS = 40_000_000
CELL_CHARACTERS = 131_072
ROWS = 5_000_000
COLUMNS = 10_000
CELLS = 200_000_000
CATEGORIES = 10_000
MAX_LEVELS = 100
SITES = 1_000
INPUT_VALUES = 1_000_000_000


def check_shape(source: str, rows: int, columns: int) -> None:
    """Refuse a table with too many rows, columns or cells."""
    for count, limit, what, remedy in (
        (rows, ROWS, "rows", "Use a sample of the rows"),
        (columns, COLUMNS, "columns", "Keep only the columns that you need"),
        (rows * columns, CELLS, "cells", "Use fewer rows or columns"),
    ):
        if count > limit:
            raise DataError(f"{source} has more than the limit of {limit:,} {what}. {remedy}.")
