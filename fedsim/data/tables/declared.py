"""Reading the files that declare their columns: Parquet, Feather, ARFF, and those of Stata, SPSS and SAS."""

import base64
import csv
import re
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsim.data import limits
from fedsim.data.tables.cells import Column, Values, as_text, tidy
from fedsim.data.tables.package_times import as_times
from fedsim.data.tables.raw_table import SAVE_AS, RawTable
from fedsim.errors import DataError

PACKAGES = {
    ".dta": "Stata",
    ".sav": "SPSS",
    ".zsav": "SPSS",
    ".por": "SPSS",
    ".sas7bdat": "SAS",
    ".xpt": "SAS",
}
_ATTRIBUTE = re.compile(r"""@attribute\s+(?:'((?:\\.|[^'])*)'|"([^"]*)"|([^\s{]+))\s*(.)""", re.IGNORECASE)


def from_frame(frame: pd.DataFrame, source: str) -> RawTable:
    """Wrap a DataFrame as a raw table. A named index becomes a column, as it may group the rows."""
    limits.check_shape(source, *frame.shape)
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = (frame.reset_index(named) if named else frame).reset_index(drop=True)
    if frame.empty:
        raise DataError(f"{source} is empty. It needs named columns, and rows of data.")
    columns = (frame.iloc[:, place] for place, dtype in enumerate(frame.dtypes) if _is_categorical(dtype))
    return RawTable(frame, categories=[tidy(as_text(cells.name)) for cells in columns if _has_codes(cells)])


def _is_categorical(dtype: Any) -> bool:
    in_arrow = isinstance(dtype, pd.ArrowDtype) and pa.types.is_dictionary(dtype.pyarrow_dtype)
    return in_arrow or isinstance(dtype, pd.CategoricalDtype)


def _has_codes(cells: pd.Series) -> bool:
    """Tell whether a column holds numbers. Words are categories anyway, unless they are identifiers."""
    return bool(np.isfinite(Column("", "number").parse(Values(cells))).any())


def read_arrow(stream: IO[bytes], name: str, parquet: bool) -> RawTable:
    """Read a Parquet or Feather file."""
    import pyarrow.feather as feather
    import pyarrow.parquet as pq

    try:
        if not parquet:
            return from_frame(_to_frame(feather.read_table(stream)), name)
        with pq.ParquetFile(stream) as file:
            limits.check_shape(name, file.metadata.num_rows, file.metadata.num_columns)
            frame, stored = _to_frame(file.read()), (file.metadata.metadata or {}).get(b"ARROW:schema")
        # Parquet gives back a dictionary of numbers as plain numbers. The schema that was written knows.
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else []
        declared = [column.name for column in schema if pa.types.is_dictionary(column.type)]
        return from_frame(frame.astype({column: "category" for column in declared if column in frame}), name)
    except (pa.ArrowException, OSError) as error:
        kind = "Parquet" if parquet else "Feather"
        raise DataError(f"{name} is empty, damaged or not a {kind} file ({error}). {SAVE_AS}") from error


def _to_frame(table: pa.Table) -> pd.DataFrame:
    """Convert an Arrow table. Whole numbers with gaps stay whole: a float would round a long id."""
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}.get)


def _catalog_of(file: Path) -> Path | None:
    """Find SAS's catalogue of labels beside a table: the one of its name, or else `formats.sas7bcat`."""
    beside = {other.name.lower(): other for other in file.parent.iterdir()}
    return beside.get(
        f"{file.name.partition('.sas7bdat')[0]}.sas7bcat".lower(), beside.get("formats.sas7bcat")
    )


def read_package(stream: IO[bytes], file: Path, suffix: str, encoding: str | None) -> RawTable:
    """Read a Stata, SPSS or SAS file, with its value labels.

    Declared missing codes become missing values. SAS keeps its labels in a separate file.
    """
    import pyreadstat

    name, file_format = file.name, {".zsav": "sav", ".xpt": "xport"}.get(suffix, suffix[1:])
    catalog = _catalog_of(file) if suffix == ".sas7bdat" else None
    errors = pyreadstat.ReadstatError, pyreadstat.PyreadstatError
    read = getattr(pyreadstat, f"read_{file_format}")
    options = {"encoding": encoding} if encoding and suffix != ".por" else {}
    try:
        with tempfile.TemporaryDirectory() as folder:  # ReadStat wants a path, and on Windows a plain one
            with (plain := Path(folder, "table")).open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            metadata = read(str(plain), metadataonly=True, **options)[1]
            limits.check_shape(name, metadata.number_rows or 0, metadata.number_columns)
            frame, metadata = read(str(plain), disable_datetime_conversion=True, **options)
        formats = metadata.value_labels
        if catalog:
            formats = pyreadstat.read_sas7bcat(str(catalog), encoding)[1].value_labels
    except (*errors, ValueError, OverflowError) as error:
        raise DataError(
            f"{name} is damaged, or is not a file of {PACKAGES[suffix]} ({error}). If its text is the "
            "cause, set dataset.encoding. Otherwise, save it as CSV, .xlsx or Parquet."
        ) from error
    for column, display_format in metadata.original_variable_types.items():
        frame[column] = as_times(frame[column], PACKAGES[suffix], display_format)
    table = from_frame(frame, name)
    table.labels = {
        tidy(column): formats[key] for column, key in metadata.variable_to_label.items() if key in formats
    }
    table.choices["format"] = f"{PACKAGES[suffix]}, with its missing codes and value labels"
    if catalog:
        table.choices["labels"] = f"from {catalog.name}"
    return table


def is_arff(text: str) -> bool:
    """Tell whether the text starts with `@relation`, after any comments."""
    return bool(re.match(r"(?:\s|%[^\r\n]*+)*+@relation\b", text, re.IGNORECASE))


def read_arff(text: str, name: str) -> RawTable:
    """Read an ARFF file, whose nominal attributes become categories.

    SciPy's reader takes no strings and no letters beyond ASCII, so the data are read as plain CSV.
    """
    lines = [line for line in map(str.strip, re.split("[\r\n]", text)) if line and line[0] != "%"]
    start = next((place for place, line in enumerate(lines) if line.lower() == "@data"), len(lines))
    attributes = [match for line in lines[:start] if (match := _ATTRIBUTE.match(line))]
    names = [attribute[1] or attribute[2] or attribute[3] for attribute in attributes]
    data = lines[start + 1 :]
    limits.check_shape(name, len(data), len(names))
    quote = "'" if any(re.search(r"(?:^|,)\s*'", line) for line in data) else '"'
    try:
        rows = list(csv.reader(data, quotechar=quote, escapechar="\\", skipinitialspace=True))
    except csv.Error as error:
        raise DataError(f"{name} is a damaged ARFF file ({error}). {SAVE_AS}") from error
    for number, row in enumerate(rows, 1):
        if len(row) != len(names) or row[0].startswith("{"):
            raise DataError(
                f"Row {number} of the data in {name} does not have one value for each of its {len(names)} "
                f"attributes. Sparse and weighted ARFF files are not read. {SAVE_AS}"
            )
    table = from_frame(pd.DataFrame(rows, columns=names, dtype="string[pyarrow]"), name)
    table.delimiter, table.choices["format"] = ",", "ARFF"
    nominal = [place for place, attribute in enumerate(attributes) if attribute[4] == "{"]
    table.categories = [tidy(names[place]) for place in nominal]
    return table
