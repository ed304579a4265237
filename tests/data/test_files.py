"""From a file's bytes to its cells: encodings, packing, and what a workbook says about its cells."""

from pathlib import Path

import numpy as np
import pandas as pd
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


@pytest.mark.parametrize(
    ("site", "shown"),
    [
        ("Zürich".encode(), "utf-8"),
        ("Zürich".encode("cp1252"), "windows-1252, with the characters 'ü'"),
        ("Москва".encode("cp1251"), "windows-1252, with the characters 'Ì î ñ ê â à'"),
        ("Köln".encode() + " Süd".encode("cp1252"), "windows-1252, with the characters 'Ã ¶ ü'"),
    ],
)
def test_the_user_sees_what_windows_1252_made_of_the_bytes(site, shown, tmp_path):
    (file := tmp_path / "t.csv").write_bytes(b"site,ill\n" + (site + b",1\nOslo,0\n") * 10)
    details = [line["detail"] for line in load(file).reading if line["read_as"] == "encoding"]
    assert details == [f"{shown} (dataset.encoding)"]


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
