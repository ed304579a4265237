"""Tables as other programs export them. Those in inputs/ are invented, and plain.csv is the clean one."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fedsim
from fedsim import FedsimError, Table
from fedsim.data.doubts import OpenQuestions
from fedsim.data.tables.missing_codes import likely_codes

INPUTS = Path(__file__).with_name("inputs")
PLAIN = pd.read_csv(INPUTS / "plain.csv")


def load(source, target="ill", **keys):
    return Table(INPUTS / source if isinstance(source, str) else source, target, **keys).load(0, None)


def asked(data, *words):
    return bool(data.questions) and all(
        word in str(OpenQuestions(data.questions, data.given)) for word in words
    )


def noted(data, *words):
    return any(all(word in line["detail"] for word in words) for line in data.reading)


@pytest.mark.parametrize(
    "name", ["table.csv.gz", "table.csv.zip", "table.dta", "table.arff", "empty_fill.xlsx"]
)
def test_another_format_gives_the_plain_table(name):
    data = load(name)
    assert data.checksum == load("plain.csv").checksum and not data.questions


def test_a_merged_cell_holds_for_its_whole_range():
    assert np.bincount(load("merged_patient.xlsx", group_column="patient").groups).tolist() == [4] * 30
    data = load("merged_site.xlsx", client_column="site")
    assert (len(data.site_names), len(data)) == (3, 120)


def test_rows_with_no_group_get_a_question():
    frame = PLAIN.assign(patient=[row if row % 4 == 0 else None for row in range(120)])
    assert asked(load(frame, group_column="patient"), "no 'patient'", "90 of 120")


@pytest.mark.parametrize("missing", [[999, -9], {"AGE": ["999"], "bmi": -9.0}])
@pytest.mark.parametrize("read", [str, lambda name: pd.read_csv(INPUTS / name)])
def test_missing_codes_are_found_and_then_equal_empty_cells(missing, read):
    assert asked(load(read("sentinel.csv")), "dataset.missing={age:[999],bmi:[-9]}")
    data, emptied = load(read("sentinel.csv"), missing=missing), pd.read_csv(INPUTS / "sentinel.csv")
    assert data.checksum == load(emptied.mask(emptied.isin([999, -9]))).checksum and not data.questions


def test_a_coded_outcome_is_found_and_then_left_out():
    assert asked(load("sentinel_target.csv", positive=1), "-9 in 12 rows", "dataset.missing")
    assert len(load("sentinel_target.csv", positive=1, missing=[-9])) == 108


def test_the_questions_own_key_works_on_the_command_line():
    words = ["dataset=table", f"dataset.path={INPUTS}/sentinel.csv", "dataset.target=ill"]
    for key in ("dataset.missing={age:[999],bmi:[-9]}", "dataset.missing=[999,-9]"):
        assert not fedsim.compose([*words, key]).dataset.call("dataset").load(0, None).questions


def test_a_code_that_no_cell_has_is_not_ignored_and_a_group_keeps_its_number():
    assert noted(load("plain.csv", missing=[777]), "No cell has", "777")
    groups = load(PLAIN.assign(patient=np.arange(120) // 4), group_column="patient", missing=[9]).groups
    assert groups.max() == 29
    with pytest.raises(FedsimError, match="no column 'aeg'"):
        load("plain.csv", missing={"aeg": [9]})


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([1, 2, 9], [9]),
        ([1, 2, 3, 4, 5, 98, 99], [98, 99]),
        ([-99, -1, *range(18, 90)], [-99, -1]),
        ([*np.arange(15, 45, 0.5), 99.9], [99.9]),
        ([0, *range(120, 400, 3)], [0]),
        ([-1, 0, 1], []),
        ([-1, 1], []),
        (range(100), []),
        (range(-9, 10), []),
        ([*range(18, 98), 99], []),
        ([0, 1, 2, 3, 5, 8, 13], []),
    ],
)
def test_likely_codes(values, codes):
    values = np.array(values, float)
    assert list(values[likely_codes(values, np.full(len(values), 3))]) == codes


def test_one_outlier_decides_no_scale_and_no_importance(study):
    def importance(name):
        explain = fedsim.Explain(floors=False, samples=50)
        run = study(
            dataset=Table(INPUTS / name, "ill", confirm="age"),
            folds=3,
            rounds="auto",
            explain=explain,
            alone=False,
        )
        return run.table("importance").query("source == 'MF_DT'").groupby("feature").importance.mean()

    assert asked(load("outlier.csv"), "'age' has 99999")
    np.testing.assert_allclose(importance("outlier.csv"), importance("plain.csv"), atol=0.35)


def test_a_glm_keeps_an_outlier_as_statsmodels_does(study):
    import statsmodels.formula.api as smf

    run = study(
        dataset=Table(INPUTS / "outlier.csv", "ill", confirm="age"), model="glm", rounds="auto", alone=False
    )
    expected = smf.logit("ill ~ age + bmi", pd.read_csv(INPUTS / "outlier.csv")).fit(disp=0).params
    np.testing.assert_allclose(run.table("coefficients").query("model == 'MF'").estimate, expected, atol=1e-6)


def test_the_missing_codes_of_stata_and_sas():
    data = load("stata_missing.csv")
    assert data.task.classes == ("0", "1") and set(data.rows.dtypes) == {np.dtype(float)}
    assert not noted(data, "count as missing") and not data.questions


@pytest.mark.parametrize("text", ["−5", "€", "Zürich", "São Paulo", "Łódź", "北京"])
def test_utf8_is_read_as_written(text, tmp_path):
    PLAIN.assign(site=[f"a {text}", "b"] * 60).to_csv(file := tmp_path / "t.csv", index=False)
    assert load(file, client_column="site").site_names == (f"a {text}", "b")
    assert set(load("utf8.csv", client_column="site").site_names) == set(
        pd.read_csv(INPUTS / "utf8.csv").site
    )


def test_lists_of_answers_are_categories_and_decide_no_other_column():
    with pytest.raises(FedsimError, match=r"'cost'.*dataset\.decimal"):
        load("multiselect_cost.csv")
    data = load("multiselect_cost.csv", decimal="point")
    assert data.rows["symptoms"].dtype == "category" and data.rows["cost"][2] == 5558
    assert data.rows["symptoms"].nunique() == pd.read_csv(INPUTS / "multiselect_cost.csv").symptoms.nunique()


def test_one_stray_comma_decides_no_other_column():
    frame = PLAIN.assign(score=["4,25", *map(str, range(50, 169))], cost=["5,558", "954"] * 60)
    with pytest.raises(FedsimError, match=r"'cost'.*dataset\.decimal"):
        load(frame, bounds={"score": [0, 200]})


def test_percent_is_one_value_as_text_and_as_a_format():
    data = load("percent.xlsx")
    [shares] = [data.rows[name] for name in data.features if name not in PLAIN]
    assert shares.min() > 1 and not shares.isna().any()


def test_a_detection_limit_is_its_value_but_a_band_stays_a_category():
    data = load("limits.csv")
    assert (data.rows["troponin"][2], data.rows["egfr"][0]) == (0.01, 90) and noted(data, "'>90'", "limit")
    assert load(PLAIN.assign(back=["<30", ">30", "NO"] * 40)).rows["back"].dtype == "category"


def test_the_dates_of_sas_and_stata():
    first = load("sas_dates.csv").rows.iloc[0][["admitted", "sampled", "visit"]].tolist()
    assert first == list(map(pd.Timestamp, ["2020-10-03", "2020-10-03 19:16", "2019-03-26"]))


@pytest.mark.parametrize("name", ["three_headers.csv", "grid_header.csv"])
def test_further_header_rows_are_no_data(name):
    data = load(name)
    assert (len(data), len(data.task.classes)) == (120, 2)


def test_a_checked_box_is_positive():
    assert load("redcap.csv", "Event (choice=Stroke)").task.classes == ("Unchecked", "Checked")


@pytest.mark.parametrize("keys", [{"categories": "region"}, {"missing": {"region": []}}])
def test_a_site_named_na_can_be_kept(keys):
    assert asked(load("region_na.csv", client_column="region"), "'NA'", "dataset.categories=[region]")
    data = load("region_na.csv", client_column="region", **keys)
    assert (data.site_names, len(data)) == (("EU", "NA", "SA"), 120)


def test_a_code_is_a_category_and_a_patients_number_is_not():
    assert len(load("code_named_id.csv").rows["discharge_id"].cat.categories) == 26
    assert "patient_id" not in load(PLAIN.assign(patient_id=np.arange(120) // 4)).features


def test_a_missing_header_is_named():
    with pytest.raises(FedsimError, match=r"header of no_header\.data is missing"):
        load("no_header.data")


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_declared_codes_and_labels_count(suffix, tmp_path, study):
    sex, file = np.arange(120) % 2 + 1.0, tmp_path / f"t.{suffix}"
    labels = {"sex": {1: "male", 2: "female"}, "ill": {0: "well", 1: "ill"}, "bmi": {20: "thin"}}
    frame = PLAIN.assign(sex=sex, age=[999 if suffix == "sav" else np.nan, *PLAIN.age[1:]])
    declared = {"missing_ranges": {"age": [999]}} if suffix == "sav" else {}
    getattr(pyreadstat, f"write_{suffix}")(frame, file, variable_value_labels=labels, **declared)
    for positive in (None, 1, "ill"):
        data = load(file, positive=positive)
        assert data.task.classes == ("well", "ill") and data.targets.tolist() == PLAIN.ill.tolist()
    assert data.rows["age"].isna().sum() == 1 and data.rows["sex"][:2].tolist() == ["male", "female"]
    assert data.rows["bmi"].tolist() == PLAIN.bmi.tolist()
    run = study(dataset=Table(file, "ill"), alone=False)
    np.testing.assert_array_equal(run.predict(frame)[1:], run.predict(file)[1:])


@pytest.mark.parametrize("name", ["table.csv.gz", "table.csv.zip", "table.dta", "merged_site.xlsx"])
def test_a_file_that_is_cut_short_gets_a_message(name, tmp_path):
    content = (INPUTS / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(FedsimError, match="damaged"):
        load(tmp_path / name)


def test_what_is_too_large_names_its_limit(tmp_path, monkeypatch):
    PLAIN.assign(note=["x" * 140_000, *[""] * 119]).to_csv(file := tmp_path / "t.csv", index=False)
    with pytest.raises(FedsimError, match=r"Line 2 .* limit of 131,072"):
        load(file)
    monkeypatch.setattr("fedsim.data.limits.UNPACKED_BYTES", 1000)
    (packed := tmp_path / "t.csv.gz").write_bytes(gzip.compress(file.read_bytes()))
    with pytest.raises(FedsimError, match="limit of 1,000 bytes"):
        load(packed)


def test_one_far_cell_of_a_sheet_is_refused_before_it_is_read(tmp_path):
    PLAIN.to_excel(tmp_path / "near.xlsx", index=False)
    far = b'<row r="1000000"><c r="XFD1000000"><v>1</v></c></row></sheetData>'
    with zipfile.ZipFile(tmp_path / "near.xlsx") as near, zipfile.ZipFile(tmp_path / "far.xlsx", "w") as book:
        for name in near.namelist():
            book.writestr(name, near.read(name).replace(b"</sheetData>", far))
    with pytest.raises(FedsimError, match="limit of 40,000,000 cells"):
        load(tmp_path / "far.xlsx")
