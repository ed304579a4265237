"""From a file's bytes to its cells: encodings, packing, and what a workbook says about its cells."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from fedsim import FedsimError, Table
from fedsim.data.tables.files import read_file
from fedsim.data.tables.raw_table import FileOptions

INPUTS = Path(__file__).with_name("inputs")
PLAIN = pd.read_csv(INPUTS / "plain.csv")
WESTERN = [
    *("São Paulo", "NÃO", "CORAÇÃO", "Zürich", "Größe", "Århus", "Tromsø", "Jyväskylä", "Ísafjörður"),
    *("años", "Niñez", "SÍ", "perché", "Forlì", "l’Aquila", "FÉMININ", "cœur", "é"),
    *("µg/l", "°C", "kg/m²", "mm³", "€", "£", "18–30", "72\xa0kg"),
]


def load(source, **keys):
    return Table(source, "ill", **keys).load(0, None)


def cells(file, **options):
    return read_file(file, FileOptions(**options), ["ill"]).frame


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("word", WESTERN)
def test_one_western_word_in_a_short_table_is_read_as_written(word, encoding, tmp_path):
    for name, sites in ((word, ["a", "b", "a"]), ("site", [word] * 3), ("site", ["a", "b", word])):
        text = f"ill;{name}\r\n" + "\r\n".join(f"{row % 2};{site}" for row, site in enumerate(sites))
        (file := tmp_path / "t.csv").write_bytes(text.encode(encoding))
        assert cells(file)[name].tolist() == sites


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_only_accent_may_come_after_a_megabyte(encoding, tmp_path):
    (file := tmp_path / "t.csv").write_text("ill,site\n" + "1,Rotterdam\n" * 100_000 + "0,Köln\n", encoding)
    assert cells(file)["site"].iloc[-1] == "Köln"


@pytest.mark.parametrize("site", ["Москва".encode("cp1251"), "Köln".encode() + " Süd".encode("cp1252")])
def test_text_that_windows_1252_would_garble_is_refused(site, tmp_path):
    (file := tmp_path / "t.csv").write_bytes(b"site,ill\n" + (site + b",1\nOslo,0\n") * 10)
    with pytest.raises(FedsimError, match=r"has text like .*dataset\.encoding"):
        load(file)


@pytest.mark.parametrize(
    "content", ["site,ill\nŤažký,1\nOslo,0\n".encode("cp1250"), np.random.default_rng(0).bytes(2000)]
)
def test_bytes_of_no_detected_encoding_get_a_message(content, tmp_path):
    (file := tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(FedsimError, match=r"not UTF-8, UTF-16 or Windows-1252.*dataset\.encoding"):
        load(file)


@pytest.mark.parametrize("trained", ["cp1250", "iso8859_2"])
@pytest.mark.parametrize("written", [None, "utf-8", "utf-16"])
def test_rows_to_predict_have_the_training_files_encoding_or_unicode(trained, written, tmp_path):
    (file := tmp_path / "t.csv").write_text("ill,site\n1,Łódź\n0,Plzeň\n", written or trained)
    assert cells(file, encoding=trained, known_header=frozenset())["site"].tolist() == ["Łódź", "Plzeň"]


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, member in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.type = len(member), tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(member))
    return content.getvalue()


CSV = (INPUTS / "plain.csv").read_bytes()
PACKED = {
    "t.csv.gz": gzip.compress(CSV),
    "t.csv.bz2": bz2.compress(CSV),
    "t.csv.xz": lzma.compress(CSV),
    "t.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "t.dta.gz": gzip.compress((INPUTS / "table.dta").read_bytes()),
    "t.tgz": gzip.compress(tarred({"./": b"", "./t.csv": CSV, "./._t.csv": b"x"})),
    "t.tar": tarred({"/home/me/t.csv": CSV}),
    "unpacked by the browser.tar.gz": tarred({"export/": b"", "export/t.csv": CSV}),
    "from macOS.zip": zipped({"a/": b"", "a/t.csv": CSV, "__MACOSX/a/._t.csv": b"x", "README.txt": b"x"}),
    "t [1].zip": zipped({"t [1]*.csv": CSV}),
    "from the root.zip": zipped({"/data/t.csv": CSV}),
    "from Windows.zip": zipped({"export\\t.csv": CSV}),
    "gzip inside.zip": zipped({"t.csv.gz": gzip.compress(CSV)}),
    "workbook inside.zip": zipped({"t.xlsx": (INPUTS / "empty_fill.xlsx").read_bytes()}),
    "workbook with no suffix": (INPUTS / "empty_fill.xlsx").read_bytes(),
}


@pytest.mark.parametrize("name", PACKED)
def test_a_packed_file_gives_the_plain_table(name, tmp_path):
    (tmp_path / name).write_bytes(PACKED[name])
    assert load(tmp_path / name).checksum == load(PLAIN).checksum


@pytest.mark.parametrize("name", ["t.csv.bz2", "t.csv.xz", "t.csv.zst", "t.tgz", "t.tar", "t [1].zip"])
def test_a_packed_file_that_is_cut_short_or_too_large_gets_a_message(name, tmp_path, monkeypatch):
    (file := tmp_path / name).write_bytes(PACKED[name][: min(len(PACKED[name]) // 2, 1000)])
    with pytest.raises(FedsimError, match="damaged or cut short"):
        load(file)
    file.write_bytes(PACKED[name])
    monkeypatch.setattr("fedsim.data.limits.UNPACKED_BYTES", 1000)
    with pytest.raises(FedsimError, match="limit of 1,000 bytes"):
        load(file)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zst"])
def test_damaged_compressed_data_get_a_message(name, tmp_path):
    (file := tmp_path / name).write_bytes(PACKED[name][:10] + b"\xff" * 100)
    with pytest.raises(FedsimError, match="damaged or cut short"):
        load(file)


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_an_archive_of_several_tables_names_them(pack, tmp_path):
    (file := tmp_path / "archive").write_bytes(pack({"a.csv": CSV, "old/b.csv": CSV}))
    with pytest.raises(FedsimError, match=r"holds 2 files \(a\.csv, old/b\.csv\)"):
        load(file)


def workbook(file, rewrite):
    """Writes 28 columns, with shares in B and AB, and passes the sheet's XML through `rewrite`."""
    sheet = openpyxl.Workbook().active
    sheet.append(["ill", "near", *(f"x{number}" for number in range(25)), "far"])
    for row, shown in enumerate(["0%", "0.0%", '0.0"%"', "General"], 2):
        sheet.append([row % 2, *[0.7] * 27])
        sheet[f"B{row}"].number_format = sheet[f"AB{row}"].number_format = shown
    sheet.parent.save(file)
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    parts["xl/worksheets/sheet1.xml"] = rewrite(parts["xl/worksheets/sheet1.xml"])
    file.write_bytes(zipped(parts))
    return file


XML_FORMS = {
    "as Excel writes it": str,
    "single quotes": lambda xml: xml.replace('"', "'"),
    "indented": lambda xml: xml.replace("><c ", ">\n  <c\n   "),
    "no addresses": lambda xml: re.sub(r' r="\w+"', "", xml),
    "a prefix": lambda xml: re.sub(r"<(/?)(?=\w)", r"<\1x:", xml).replace("xmlns=", "xmlns:x="),
}


@pytest.mark.parametrize("form", XML_FORMS)
def test_percent_cells_and_the_size_are_seen_in_any_form_of_xml(form, tmp_path, monkeypatch):
    file = workbook(tmp_path / "t.xlsx", XML_FORMS[form])
    monkeypatch.setattr("fedsim.data.limits.SHEET_CELLS", 5 * 28)
    frame = cells(file)
    assert frame["near"].tolist() == frame["far"].tolist() == ["70%", "70%", 0.7, 0.7]
    assert frame["x0"].tolist() == frame["x24"].tolist() == [0.7] * 4
    monkeypatch.setattr("fedsim.data.limits.SHEET_CELLS", 5 * 28 - 1)
    with pytest.raises(FedsimError, match="row 5 and column 28"):
        cells(file)


@pytest.mark.parametrize("cell", ['<c r="XFD1000000" s="1"/>', '<c r="XFD1000000" s="1"></c>'])
def test_a_far_cell_with_a_format_and_no_value_does_not_count(cell, tmp_path):
    far = f'<row r="1000000">{cell}</row></sheetData>'
    assert cells(workbook(tmp_path / "t.xlsx", lambda xml: xml.replace("</sheetData>", far))).shape == (4, 28)


def test_a_sheet_whose_xml_is_cut_short_gets_a_message(tmp_path):
    with pytest.raises(FedsimError, match="damaged"):
        cells(workbook(tmp_path / "t.xlsx", lambda xml: xml[: len(xml) // 2]))
