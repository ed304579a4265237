import json
import zipfile

import numpy as np
import pandas as pd
import pytest

from fedsim.data import limits
from fedsim.data.encoding.new_rows import model_inputs
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.table import Table
from fedsim.errors import FedsimError


def sample(rows=60):
    draws = np.random.default_rng(0)
    columns = {
        "site": draws.choice(["São Paulo", "Maceió"], rows),
        "dose (mg)": np.where(draws.random(rows) < 0.1, np.nan, draws.uniform(-900, 3000, rows).round(2)),
        "pain": draws.choice(["None", "mild", "at rest, too"], rows),
        "smoker": draws.choice(["yes", "no"], rows),
        "seen": pd.Timestamp("2023-01-01") + pd.to_timedelta(draws.integers(500, size=rows), "D"),
        "outcome": draws.choice(["ill", "well"], rows),
    }
    return pd.DataFrame(columns)


def load(source, target="outcome", **keys):
    return Table(source, target, **keys).load(0, None)


def text(frame=None, **options):
    return (sample() if frame is None else frame).to_csv(
        **{"index": False, "lineterminator": "\n", **options}
    )


def untidy():
    frame = sample()
    frame.loc[::7, ["site", "pain", "smoker", "outcome"]] = frame.loc[
        ::7, ["site", "pain", "smoker", "outcome"]
    ].map(lambda cell: f" {cell.upper()}\xa0")
    return text(frame.rename(columns={"outcome": " OUTCOME ", "pain": "pain "}))


FORMS = {
    "plain": lambda: text().encode(),
    "tabs": lambda: text(sep="\t").encode(),
    "semicolons": lambda: text(sep=";", decimal=",", date_format="%d.%m.%Y").encode("cp1252"),
    "sep line": lambda: ("sep=|\r\n" + text(sep="|", lineterminator="\r\n")).encode("utf-8-sig"),
    "utf-16": lambda: text(sep="\t").encode("utf-16"),
    "titles": lambda: ("Study, 2024\nTarget:,outcome\n\n" + text()).encode(),
    "empty rows": lambda: text().replace("\n", ",,\n,,,,,,,\n").encode(),
    "saved index": lambda: text(index=True).encode(),
    "R's row numbers": lambda: text(sample().set_axis(range(1, 61)), index=True, index_label=False).encode(),
    "#N/A": lambda: text(na_rep="#N/A").encode(),
    "?": lambda: text(na_rep="?", date_format="%m/%d/%Y").encode(),
    "thousands": lambda: text(float_format="{:,.2f}".format, date_format="%d %b %Y").encode(),
    "units": lambda: text(float_format="{} mg".format).encode(),
    "total": lambda: (text() + "Total,12.5,,,,60\n").encode(),
    "total beside an empty column": lambda: ("," + text().replace("\n", "\n,") + "Total,12.5,,,,60").encode(),
    "two-digit years": lambda: text(date_format="%d/%m/%y %H:%M").encode(),
    "case and spaces": lambda: untidy().encode(),
    "parquet": lambda: sample().to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_reads_as_the_clean_table(form, tmp_path):
    file = tmp_path / "ação (1).csv"
    file.write_bytes(FORMS[form]())
    data = load(file, client_column="Site")
    np.testing.assert_array_equal(data.rows["dose (mg)"], sample()["dose (mg)"])
    assert (data.rows["seen"] == sample()["seen"]).all()
    assert data.site_names == ("Maceió", "São Paulo") and data.task.classes == ("ill", "well")
    assert data.checksum == load(sample(), client_column="site").checksum


def test_excel_finds_the_sheet_or_asks(tmp_path):
    def write(*sheets):
        with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
            pd.DataFrame({"column": ["outcome"], "means": ["how it ended"]}).to_excel(
                book, sheet_name="Notes"
            )
            for sheet in sheets:
                sample().to_excel(book, sheet_name=sheet, startrow=2, startcol=1, index=False)
        return tmp_path / "book.xlsx"

    clean = load(sample()).checksum
    assert load(write("2023")).checksum == clean
    with pytest.raises(FedsimError, match=r"'2023', '2024'.*dataset\.sheet"):
        load(write("2023", "2024"))
    assert load(tmp_path / "book.xlsx", sheet=2024).checksum == clean


@pytest.mark.parametrize(
    ("cells", "key", "setting", "first"),
    [
        (["1.234", "2.500"], "decimal", "comma", 1234),
        (["1,234", "2,500"], "decimal", "comma", 1.234),
        (["01/02/2024", "03/04/2024"], "date_order", "mdy", pd.Timestamp("2024-01-02")),
        (["01/02/2024", "03/04/2024"], "date_order", "dmy", pd.Timestamp("2024-02-01")),
    ],
)
def test_what_is_ambiguous_names_the_key_that_settles_it(cells, key, setting, first, tmp_path):
    (file := tmp_path / "t.csv").write_text(
        text(pd.DataFrame({"x": cells * 3, "outcome": [0, 0, 1] * 2}), sep=";")
    )
    with pytest.raises(FedsimError, match=f"{cells[0]}.*dataset.{key}"):
        load(file)
    assert load(file, **{key: setting}).rows["x"][0] == first


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("", {}, "is empty"),
        ("a,outcome\n", {}, "no rows"),
        ("a,outcome\n1,x\n2,X\n", {}, "only one class"),
        ("a,outcome\n1,x\n2,y\n3,x,4\n5,y\n", {}, "Line 4"),
        (text(), {"target": "outcom"}, "Did you mean 'outcome'"),
        (text(), {"drop": "smokr"}, "dataset.drop.*Did you mean 'smoker'"),
        (text(), {"positive": "il"}, "Did you mean 'ill'"),
        (text(), {"client_column": "dose (mg)"}, "must name sites"),
        (text(), {"encoding": "ascii"}, "dataset.encoding"),
        (text(), {"encoding": "hex"}, "dataset.encoding=hex is unknown"),
        (text(), {"drop": "pain,smoker"}, r"dataset.drop=\[pain,smoker\]"),
        (text(), {"positive": "ill,well"}, r"dataset.positive=\[ill,well\]"),
        (text(), {"bounds": {"dose (mg)": [3, 1]}}, "low, high"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_mistakes_get_their_message(content, keys, message, tmp_path):
    (tmp_path / "t.csv").write_text(content, "utf-8")
    with pytest.raises(FedsimError, match=message):
        load(tmp_path / "t.csv", **keys)


@pytest.mark.parametrize(
    "limit", ["ROWS", "COLUMNS", "CELLS", "CATEGORIES", "FILE_BYTES", "EXCEL_UNPACKED_BYTES"]
)
def test_limits_are_refused(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 2)
    (file := tmp_path / "t.csv").write_text(text(), "utf-8")
    if limit.startswith("EXCEL"):
        with zipfile.ZipFile(file := tmp_path / "t.xlsx", "w") as archive:
            archive.writestr("sheet.xml", "large")
    with pytest.raises(FedsimError, match="limit of 2"):
        load(file)


@pytest.mark.parametrize(("values", "positive"), [([0, 1, 2], ["1", 2.0]), (["no", "Yes", "yes"], True)])
def test_positive_makes_two_classes(values, positive):
    assert load(sample().assign(outcome=values * 20), positive=positive).targets.tolist() == [0, 1, 1] * 20


@pytest.mark.parametrize(
    ("values", "keys", "classes", "rows"),
    [
        (["0", "1", "."], {}, ("0", "1"), 40),
        (["no", "yes", "-"], {"positive": "yes"}, ("no", "yes"), 40),
        (["1", "2", "None"], {"categories": "outcome"}, ("1", "2", "None"), 60),
        (["mild", "severe", "None"], {}, ("mild", "None", "severe"), 60),
        (["+", "-", "-"], {}, ("-", "+"), 60),
    ],
)
def test_a_placeholder_is_a_class_only_among_words(values, keys, classes, rows):
    data = load(sample().assign(outcome=values * 20), **keys)
    assert (data.task.classes, len(data)) == (classes, rows)
    assert any("left out: 20 of 60" in line["detail"] for line in data.reading) == (rows == 40)


def test_a_placeholder_names_no_site_and_no_group():
    assert load(sample().assign(site=["A", "B", "-"] * 20), client_column="site").site_names == ("A", "B")
    groups = load(sample().assign(patient=["7", "7", ".", "."] + ["8"] * 56), group_column="patient").groups
    assert groups[:5].tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d-%b-%y", "%b %d, %y"])
def test_two_digit_years_get_their_century_or_a_question(form):
    for first, step, clear in ((1940, 1, True), (1920, 1, True), (1975, 0.9, True), (1921, 1.7, False)):
        born = pd.to_datetime([f"{first + int(step * year)}-03-15" for year in range(60)])
        data = load(sample().assign(seen=born.strftime(form)))
        assert (data.rows["seen"] == born).all() if clear else "century" in data.questions[0].text
        assert bool(data.questions) != clear


@pytest.mark.parametrize("header", ["before,2019,flu", ",before,flu"])
def test_a_value_that_spells_the_target_is_not_the_header(header, tmp_path):
    (file := tmp_path / "t.csv").write_text(header + "\n" + "a,flu,flu\nb,cold,well\n" * 10)
    data = load(file, "flu")
    assert (len(data), data.task.classes) == (20, ("flu", "well")) and "before" in data.features


def test_bounds_that_miss_their_column_get_a_question():
    fitting = {"pain": ["none", "mild", "at rest, too"], "dose (mg)": [-900, 3000], "smoker": ["yes", "no"]}
    assert load(sample(), bounds=fitting | {"seen": ["2023-01-01", "2025-01-01"]}).questions == ()
    questions = load(sample(), bounds={"dose (mg)": [0, 3], "site": ["SP", "AL"]}).questions
    assert [each.text.split(" of ")[0] for each in questions] == ["In 'site', 100%", "In 'dose (mg)', 100%"]
    assert all(each.private for each in questions)


def test_listed_categories_keep_a_column_that_looks_like_an_identifier():
    wards = [f"w{number % 40}" for number in range(60)]
    assert "ward" in load(sample().assign(ward=wards), bounds={"ward": wards}).features


def test_prediction_takes_raw_rows_as_pandas_reads_them(tmp_path):
    (file := tmp_path / "t.csv").write_text(text(), "utf-8")
    data = load(file)
    encoder = encoder_from_json(json.loads(json.dumps(data.fit_encoder(np.arange(40)).to_json())))
    raw = pd.read_csv(file).iloc[:, ::-1].assign(extra=1)
    for rows in (raw, file):
        inputs = model_inputs(rows, encoder.to_json(), {"data": {"for_new_rows": {}}})
        np.testing.assert_array_equal(inputs, encoder.encode(data.rows))
    assert data.features == ("site", "dose (mg)", "pain", "smoker", "seen")
    assert encoder.to_columns(np.ones((1, 9))).tolist() == [[2, 2, 3, 1, 1]]
    assert not encoder.encode(raw.assign(pain="unseen"))[:, 4:7].any()
    with pytest.raises(FedsimError, match="'pain'"):
        encoder.encode(raw.drop(columns="pain"))


def test_other_rows_leave_no_trace_in_the_encoder():
    changed = sample()
    changed.loc[50:, ["dose (mg)", "pain"]] = [1e6, "new"]
    first, second = (load(frame).fit_encoder(np.arange(50)) for frame in (sample(), changed))
    assert first == second


def test_what_cannot_change_the_result_is_only_noted():
    frame = sample(200)
    frame = frame.assign(
        record=np.arange(200)[::-1],
        lab=frame["dose (mg)"].where(frame["site"] == "Maceió"),
        weight=["pending", *map(str, np.arange(199) % 40 + 50)],
    )
    data = load(frame, client_column="site")
    details = {line["column"]: line["detail"] for line in data.reading}
    assert "an identifier" in details["record"] and "never recorded at São" in details["lab"]
    assert "'pending'" in details["weight"] and data.rows["weight"].dtype == float
    assert "record" not in data.features and not data.questions and not data.warnings


@pytest.mark.parametrize(
    ("file", "target", "keys", "asked"),
    [
        (
            "heart/heart_disease_uci.csv",
            "num",
            {"positive": [1, 2, 3, 4], "client_column": "dataset"},
            ["chol"],
        ),
        ("stroke/death14.csv", "ID14", {"client_column": "COUNTRY"}, []),
        ("stroke/survival.csv", "TD", {"event": "DIED", "client_column": "COUNTRY"}, []),
        ("brca/brca.csv", "T", {"event": "E", "client_column": "region"}, []),
        ("trials/indo_rct.csv", "outcome", {"client_column": "site"}, []),
        ("trials/ncctg_lung.csv", "time", {"event": "status", "positive": 2, "client_column": "inst"}, []),
        (
            "diabetes/diabetic_data.csv",
            "readmitted",
            {"positive": "<30"},
            ["diag_1", "diag_2", "diag_3", "patient_nbr"],
        ),
        (
            "ehms/wustl-ehms-2020_with_attacks_categories.csv",
            "Label",
            {},
            ["Attack Category", "DIA", "DstLoad", "Heart_rate", "Rate", "SYS", "SrcJitter", "SrcMac"],
        ),
    ],
)
def test_what_is_asked_of_the_real_tables(real_data, file, target, keys, asked):
    assert sorted(each.column for each in load(real_data / file, target, **keys).questions) == asked


def test_the_heart_table(real_data):
    heart = load(
        real_data / "heart/heart_disease_uci.csv", "num", positive=[1, 2, 3, 4], client_column="dataset"
    )
    assert (len(heart), len(heart.features), len(heart.site_names), heart.targets.sum()) == (920, 13, 4, 509)


@pytest.mark.parametrize(
    ("codes", "count"), [(["250.1", "250.10"], 3), (["7", "7.0"], 2), (["042", "42"], None)]
)
def test_codes_that_spell_one_number_do_not_merge_in_silence(codes, count):
    data = load(sample().assign(code=[*codes, "401.9"] * 20), categories="code")
    assert (None if data.questions else data.rows["code"].nunique()) == count
