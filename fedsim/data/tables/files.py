"""Opening a table's file: unpacking it, and choosing its reader."""

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import IO, Any

from backports.zstd import ZstdError

from fedsim.data import limits
from fedsim.data.tables.declared import PACKAGES, read_arrow, read_package
from fedsim.data.tables.delimited import read_text
from fedsim.data.tables.excel import read_excel
from fedsim.data.tables.raw_table import SAVE_AS, FileOptions, RawTable
from fedsim.errors import DataError, suggestion

# fsspec's names for the compressions, by their first bytes. A file's suffix may be wrong or lost.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_MAX_LAYERS = 3
_READ_ERRORS = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
    zipfile.BadZipFile,
    tarfile.TarError,
)
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}
_UNSUPPORTED = {
    *(".rds", ".rda", ".rdata", ".pkl", ".pickle", ".mat", ".h5", ".npy", ".npz", ".json", ".jsonl"),
    *(".7z", ".rar", ".sqlite", ".db", ".mdb", ".accdb", ".numbers", ".pdf", ".docx", ".html", ".xml"),
}


def check_file(path: str | os.PathLike[str]) -> Path:
    """Return a table's path, after checking that the file exists and is within the size limit."""
    file = Path(path).expanduser()
    if not file.is_file():
        nearby = [
            other.name for other in file.parent.glob(f"*{file.suffix}") if file.suffix and other.is_file()
        ]
        hint = suggestion(file.name, sorted(nearby)) if nearby else "Check dataset.path."
        raise DataError(f"There is no file {file.absolute()}. {hint}")
    if file.stat().st_size > limits.FILE_BYTES:
        raise DataError(
            f"{file} is larger than the limit of {limits.FILE_BYTES:,} bytes. Use a sample of it."
        )
    return file


def read_file(path: str | os.PathLike[str], options: FileOptions, wanted: Sequence[str]) -> RawTable:
    """Read a file of any supported format, packed or not, into raw cells.

    `wanted` are column names that the header should hold. They help to find the header, and the sheet.
    """
    file = check_file(path)
    try:
        with file.open("rb") as packed:
            stream: IO[bytes] = packed
            inner = PurePath(file.name)
            for _ in range(_MAX_LAYERS):
                stream, inner = _unpack(stream, inner, file.name)
            return _read_format(stream, inner.suffix.lower(), file, options, wanted)
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise DataError(f"Cannot read {file}: {cause}. Check dataset.path.") from error


def _first_bytes(stream: IO[bytes]) -> bytes:
    start = stream.read(512)
    stream.seek(0)
    return start


def _read_format(
    stream: IO[bytes], suffix: str, file: Path, options: FileOptions, wanted: Sequence[str]
) -> RawTable:
    """Read an unpacked file with the reader that its first bytes or its suffix call for."""
    start, name = _first_bytes(stream), file.name
    if start.startswith((b"PAR1", b"ARROW1")) or suffix == ".parquet":
        return read_arrow(stream, name, parquet=not start.startswith(b"ARROW1"))
    if suffix in PACKAGES:
        return read_package(stream, file, suffix, options.encoding)
    is_markup = suffix == ".xls" and start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<")
    if suffix in _UNSUPPORTED or is_markup:
        kind = "a web page or XML named .xls" if is_markup else f"a {suffix} file"
        raise DataError(f"{name} is {kind}, which fedsim does not read. {SAVE_AS}")
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or suffix in (".xlsx", ".xlsm"):
        return read_excel(stream, name, options, wanted)
    return read_text(stream, name, options, wanted)


def _unpack(stream: IO[bytes], inner: PurePath, name: str) -> tuple[IO[bytes], PurePath]:
    """Remove one layer of packing, if there is one, and return the content and its file name."""
    start = _first_bytes(stream)
    for magic, compression in _COMPRESSIONS.items():
        if start.startswith(magic):
            from fsspec.compression import compr

            return _read_within_limit(compr[compression](stream), name), PurePath(inner.stem)
    # On archives, fsspec fails on a member with an absolute path, and pandas on a README beside the table.
    if start[257:263] in (b"ustar\0", b"ustar "):
        with tarfile.open(fileobj=stream) as tar:
            member = _only_table([entry.name for entry in tar if entry.isfile()], name)
            return _read_within_limit(tar.extractfile(member), name), PurePath(member)
    if start.startswith(b"PK\x03\x04") and inner.suffix.lower() not in {".xlsx", ".xlsm", *_UNSUPPORTED}:
        with zipfile.ZipFile(stream) as archive:
            if not _WORKBOOK_PARTS.intersection(archive.namelist()):
                member = _only_table([path for path in archive.namelist() if not path.endswith("/")], name)
                try:
                    return _read_within_limit(archive.open(member), name), PurePath(member)
                except RuntimeError as error:  # a password, or a method that Python lacks
                    raise DataError(f"Cannot unpack {name} ({error}). Unpack it first.") from error
        stream.seek(0)
    return stream, inner


def _only_table(members: list[str], name: str) -> str:
    """Pick the one member of an archive that is not a hidden file, a README or a licence."""
    notes = (".", "readme", "license", "licence")  # macOS adds a hidden twin of each file
    tables = [member for member in members if not PurePath(member).name.lower().startswith(notes)]
    if len(tables) != 1:
        raise DataError(
            f"{name} holds {len(tables)} files ({', '.join(tables[:10])}). Unpack it, and give dataset.path "
            "the table."
        )
    return tables[0]


def _read_within_limit(unpacking: Any, name: str) -> IO[bytes]:
    """Unpack a stream into memory, and stop as soon as it passes the size limit."""
    content = io.BytesIO()
    while chunk := unpacking.read(1 << 22):
        if content.tell() + len(chunk) > limits.UNPACKED_BYTES:
            raise DataError(
                f"{name} unpacks to more than the limit of {limits.UNPACKED_BYTES:,} bytes. Unpack it first, "
                "or use a sample of it."
            )
        content.write(chunk)
    content.seek(0)
    return content
