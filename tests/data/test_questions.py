"""A doubtful table gives its right result, or a question whose own answer leads to it.

The files in inputs/ are invented. Right values are those of statsmodels and lifelines.
"""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from scipy.special import expit

import fedsim
from fedsim import FedsimError, Privacy, Table
from fedsim.data.doubts import OpenQuestions
from fedsim.data.splitters import split_folds
from fedsim.study.run import prepare
from fedsim.types import TEST

INPUTS = Path(__file__).with_name("inputs")
ROWS = 600


def patients():
    draws = np.random.default_rng(0)
    age, ef = draws.normal(65, 10, ROWS).round(), draws.normal(52, 9, ROWS).round()
    return pd.DataFrame(
        {
            "age": age,
            "creatinine": draws.lognormal(0, 0.35, ROWS).round(2),
            "ef": ef,
            "sex": draws.choice(["F", "M"], ROWS),
            "died": (draws.random(ROWS) < expit(0.08 * (age - 70) - 0.08 * (ef - 52))).astype(int),
        }
    )


CLEAN = patients()
EVERY_20TH = CLEAN.index % 20 == 0


def load(source, target="died", **keys):
    return Table(INPUTS / source if isinstance(source, str) else source, target, **keys).load(0, None)


def answered(source, columns, target="died", **keys):
    """Check that just these columns are asked about, and that either answer ends the questions."""
    data = load(source, target, **keys)
    assert [question.column for question in data.questions] == columns
    error = OpenQuestions(data.questions, data.given)
    assert not load(source, target, **keys | error.confirmation).questions
    fixed = load(source, target, **keys | error.answers)
    assert not fixed.questions
    return fixed


@pytest.fixture
def slope(study):
    """Gives a GLM's coefficient."""

    def fit(table, term):
        run = study(dataset=table, model="glm", rounds="auto", alone=False)
        return run.table("coefficients").query("model == 'MF' and term == @term").estimate.item()

    return fit


def with_gaps(name, rows):
    return CLEAN.assign(**{name: CLEAN[name].mask(rows)})


@pytest.mark.parametrize(
    ("name", "rows", "value"),
    [
        ("age", EVERY_20TH, 999),
        ("age", EVERY_20TH, -9),
        ("age", EVERY_20TH, 0),
        ("age", EVERY_20TH, 32767),
        ("age", EVERY_20TH, "refused"),
        ("creatinine", CLEAN.index < 2, 131),
        ("ef", CLEAN.index < 4, 520),
        ("died", EVERY_20TH, 9),
        ("died", EVERY_20TH, -1),
        ("died", EVERY_20TH, "lost"),
    ],
)
def test_a_code_or_a_far_value_is_asked_about_and_then_counts_as_missing(name, rows, value):
    fixed = answered(CLEAN.assign(**{name: CLEAN[name].astype(object).mask(rows, value)}), [name], positive=1)
    assert fixed.checksum == load(with_gaps(name, rows), positive=1).checksum


@pytest.mark.parametrize("keys", [{}, {"positive": "yes"}])
def test_an_unknown_outcome_is_neither_a_class_nor_negative(keys):
    words = CLEAN.assign(died=CLEAN.died.map({0: "no", 1: "yes"}).mask(EVERY_20TH, "Unknown"))
    np.testing.assert_array_equal(answered(words, ["died"], **keys).targets, CLEAN.died[~EVERY_20TH])


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_many_cells_in_another_unit_get_a_question(share):
    mixed = CLEAN.creatinine * np.where(CLEAN.index < share * ROWS, 88.4, 1)
    assert "creatinine" not in answered(CLEAN.assign(creatinine=mixed), ["creatinine"]).features


def test_cells_that_state_several_units_get_a_question():
    weights = [f"{60 + row % 40} {'lb' if row % 9 == 0 else 'kg'}" for row in range(ROWS)]
    assert "several units (lb, kg)" in load(CLEAN.assign(weight=weights)).questions[0].text
    in_kg = CLEAN.assign(weight=[f"{60 + row % 40} kg" for row in range(ROWS)])
    assert answered(in_kg, [], units={"weight": "KG"}) and load(in_kg, units={"weight": "lb"}).questions


def test_shares_beside_percent():
    cells = [f"{value:g}%" if row % 4 else str(value / 100) for row, value in enumerate(CLEAN.ef)]
    np.testing.assert_allclose(answered(CLEAN.assign(ef=cells), ["ef"]).rows.ef, CLEAN.ef)
    np.testing.assert_allclose(answered("percent_1904.xls", ["ef"]).rows.ef[:4], [42, 49, 49, 73])


def test_a_column_that_gives_the_outcome_away():
    leaky = CLEAN.assign(discharge=np.where(CLEAN.died, "morgue", np.resize(["home", "care"], ROWS)))
    assert answered(leaky, ["discharge"]).checksum == load(CLEAN).checksum


def visits():
    """A hundred patients with six visits each, whose measurements hardly change."""
    draws, person = np.random.default_rng(1), np.arange(ROWS) // 6
    labs = draws.normal(size=(100, 5))[person] + draws.normal(0, 0.1, (ROWS, 5))
    return pd.DataFrame(labs.round(2)).add_prefix("lab").assign(
        died=draws.integers(2, size=100)[person]
    ), person


@pytest.mark.parametrize(
    ("name", "form", "keys"),
    [
        ("patient_id", "P{}".format, {}),
        ("patient_nbr", int, {}),
        ("USUBJID", "01-{}".format, {"drop": "USUBJID"}),
        ("Fallnummer", int, {}),
        ("dossier", "D{}".format, {}),
    ],
)
def test_an_id_that_repeats_is_asked_about_and_then_grouped(name, form, keys):
    frame, person = visits()
    numbers = np.random.default_rng(0).choice(9_000_000, 100, replace=False) + 1_000_000
    fixed = answered(frame.assign(**{name: list(map(form, numbers[person]))}), [name], **keys)
    assert fixed.groups.tolist() == person.tolist() and name not in fixed.features


def test_ids_that_each_site_counts_from_1_are_not_one_person():
    frame = CLEAN.assign(patient_id=CLEAN.index % 200, site=CLEAN.index // 200)
    assert not load(frame, client_column="site").questions


def test_copies_stay_in_one_fold_and_under_privacy_get_a_question(quick):
    copies = pd.concat([CLEAN[:200]] * 3, ignore_index=True)
    for keys in ({}, {"group_column": "record"}):
        data = load(copies.assign(record=copies.index), **keys)
        assert all(
            ((split == TEST).reshape(3, -1).std(axis=0) == 0).all() for split in split_folds(data, 5, 0, 0)
        )
    assert prepare(quick(dataset=Table(copies, "died"))).design.dataset.group_count == 200
    with pytest.raises(FedsimError, match="400 rows repeat another"):
        prepare(quick(dataset=Table(copies, "died"), privacy=Privacy(epsilon=3)))
    assert load(copies, confirm="died").group_count == 200
    assert load(copies, confirm="copies").groups is None


def test_arrays_warn_of_copies_and_of_a_column_that_is_constant_at_a_site():
    x, y, site = CLEAN[["age", "creatinine", "ef"]].to_numpy(), CLEAN.died.to_numpy(), np.arange(ROWS) % 2

    def warnings(*arrays, **keys):
        return " ".join(fedsim.Arrays(*arrays, **keys).load(0, None).warnings)

    assert not warnings(x, y, sites=site)
    assert "400 rows repeat another" in warnings(np.tile(x[:200], (3, 1)), np.tile(y[:200], 3))
    stuck = np.column_stack([x, np.where(site, 0, x[:, 1] + x[:, 0])])
    assert "'x3' has one value in every row at 1" in warnings(stuck, y, sites=site)


def test_a_labelled_outcome_that_is_unknown_is_asked_about(tmp_path):
    frame, labels = CLEAN.assign(died=CLEAN.died.mask(EVERY_20TH, 9)), {0: "No", 1: "Yes", 9: "Unknown"}
    pyreadstat.write_sav(frame, tmp_path / "table.sav", variable_value_labels={"died": labels})
    assert len(answered(tmp_path / "table.sav", ["died"], positive="Yes")) == ROWS - EVERY_20TH.sum()


def test_answers_hold_for_the_file_as_it_is_before_its_repairs():
    coded = CLEAN.assign(age=CLEAN.age.mask(EVERY_20TH, 9999))
    fixed = answered(coded, ["age"], convert={"age": [0.4536, 0]})
    assert fixed.rows["age"].isna().tolist() == EVERY_20TH.tolist()
    site = np.where(CLEAN.index < 200, "a", "b")
    months = CLEAN.assign(site=site, age=CLEAN.age.mask(site == "a", 12 * CLEAN.age))
    [question] = load(months, client_column="site", convert={"age": [2, 0]}).questions
    assert not question.answer and "change your dataset.convert" in question.remedy


@pytest.mark.parametrize("features", [["sex"], ["sex", "age"], ["sex", "age", "ef"]])
def test_twins_by_chance_are_no_copies(features):
    data = load(CLEAN, features=features)
    assert data.groups is None and not data.questions and set(data.features) == set(features)


@pytest.mark.parametrize("code", ["9999-12-31", "1900-01-01"])
def test_a_date_that_stands_for_none(code):
    frame = pd.read_csv(INPUTS / "date_9999.csv").replace("9999-12-31", code)
    assert answered(frame, ["discharged"]).checksum == load(frame.replace(code, None)).checksum


@pytest.mark.parametrize("name", ["diagnosis", "reason"])
def test_diagnoses_are_asked_about_and_then_stay_apart(name, tmp_path):
    codes = np.resize(["250.1", "250.10", "401.9", "428.0", "410.1"], ROWS)
    CLEAN.assign(**{name: codes}).to_csv(file := tmp_path / "t.csv", index=False)
    assert answered(file, [name]).rows[name].nunique() == 5
    assert load("site_names.csv", client_column="hospital").site_names == ("1.1", "1.10", "1.2", "2.1")


@pytest.mark.parametrize("name", ["icd9_diagnosis", "ICD9_DGNS_CD_1", "admitting_diagnosis", "diag_main"])
def test_diagnoses_by_other_names_keep_their_lettered_codes(name):
    codes = np.resize(["250.01", "401.9", "428.22", "410.71", "584.9", "V45.81"], ROWS)
    assert answered(CLEAN.assign(**{name: codes}), [name]).rows[name].nunique() == 6
    assert load(CLEAN.assign(**{name: codes}).replace("V45.81", "486")).questions
    assert not load(CLEAN.assign(num_codes=CLEAN.index % 7, age_at_diagnosis=CLEAN.age - 3)).questions


@pytest.mark.parametrize("name", ["patient_name", "chart_no", "eid"])
def test_an_id_is_known_by_its_name_where_few_columns_show_it(name):
    frame, person = visits()
    assert answered(frame[["lab0", "died"]].assign(**{name: person}), [name]).group_count == 100


def test_a_count_and_a_target_with_a_unit_get_the_task_of_their_bare_numbers():
    days = np.random.default_rng(0).poisson(4, ROWS)
    spelt = [f"{count} day{'s' * (count != 1)}" for count in days.tolist()]
    for cells in (days, spelt):
        fixed = answered(CLEAN.assign(stay=cells), ["stay"], "stay")
        assert fixed.task.name == "regression" and fixed.targets.tolist() == days.tolist()
    cost = load("cost_in_dollars.csv", "cost")
    assert (cost.task.name, cost.targets[0], cost.questions) == ("regression", 4320.98, ())


def test_a_target_of_nearly_one_class_a_row_is_a_number_or_a_question():
    few = CLEAN[:90]
    assert load(few.assign(cost=[f"USD {row}.50" for row in few.index]), "cost").targets[1] == 1.5
    assert load(few.assign(cost=[f"about {row}" for row in few.index]), "cost").questions


def test_minus_1_below_a_scale_from_1():
    grade = (CLEAN.index % 4 + 1).to_numpy()
    assert answered(CLEAN.assign(grade=np.where(EVERY_20TH, -1, grade)), ["grade"]).rows.grade.min() == 1
    assert not load(CLEAN.assign(grade=grade - 2)).questions


def test_a_pooled_site_in_fahrenheit(slope):
    keys = {"client_column": "site", "convert": {"temp": {"b": [0.555556, -17.7778]}}}
    fixed = answered("pooled_fahrenheit.csv", ["temp"], client_column="site")
    assert fixed.checksum == load("pooled_fahrenheit.csv", **keys).checksum
    assert slope(Table(INPUTS / "pooled_fahrenheit.csv", "died", **keys), "temp") == pytest.approx(
        0.595, abs=0.01
    )


@pytest.mark.parametrize("own", [{"F": "Female", "M": "Male"}, {"F": "f.", "M": "male"}])
def test_a_pooled_site_with_its_own_spelling(own):
    clean = CLEAN.assign(site=np.repeat(["a", "b"], [400, 200]))
    spelt = clean.assign(sex=clean.sex.mask(clean.site == "b", clean.sex.map(own)))
    assert (
        answered(spelt, ["sex"], client_column="site").checksum == load(clean, client_column="site").checksum
    )


@pytest.mark.parametrize("positive", [1, 2])
def test_the_recoding_offered_for_an_outcome_keeps_its_meaning(positive):
    frame = CLEAN.assign(site=np.repeat(["a", "b"], [400, 200]), died=CLEAN.died + (CLEAN.index < 400))
    fixed = answered(frame, ["died"], client_column="site", positive=positive)
    assert fixed.targets.tolist() == CLEAN.died.tolist()


def test_no_pairs_are_offered_against_their_shares():
    smoker = np.where(CLEAN.index < 400, 1 * EVERY_20TH, 2 - EVERY_20TH)
    frame = CLEAN.assign(site=np.repeat(["a", "b"], [400, 200]), smoker=smoker)
    [question] = load(frame, client_column="site").questions
    assert not question.answer and "{OLD:NEW}" in question.remedy


def test_days_and_weeks_are_offered_only_for_a_time():
    frame = CLEAN.assign(site=np.repeat(["a", "b"], [400, 200]), ef=CLEAN.ef * np.repeat([1, 7], [400, 200]))
    for name, offered in (("ef", False), ("stay", True)):
        [question] = load(frame.rename(columns={"ef": name}), client_column="site").questions
        assert bool(question.answer) == offered


def test_competing_events_at_one_site_do_not_hide_its_other_unit_of_time():
    at_b, rows = CLEAN.index >= 400, np.arange(ROWS)
    status = np.select([rows % 4 == 0, at_b & (rows % 4 < 3)], ["relapse", "died"], "censored")
    frame = CLEAN.drop(columns="died").assign(
        site=np.where(at_b, "b", "a"), weeks=(rows % 97 + 1) * np.where(at_b, 7, 1), status=status
    )
    data = load(frame, "weeks", event="status", positive="relapse", competing="died", client_column="site")
    assert "weeks" in [question.column for question in data.questions]


def test_labels_say_which_class_is_positive_and_which_value_is_the_event(slope):
    codes = pyreadstat.read_sav(INPUTS / "yes1_no2.sav")[0].died
    for positive in (None, "Yes", 1):
        data = load("yes1_no2.sav", positive=positive)
        assert data.task.classes == ("No", "Yes") and data.targets.tolist() == (codes == 1).tolist()
    labelled = Table(INPUTS / "status_labelled.sav", "days", event="status")
    assert slope(labelled, "treated") == pytest.approx(-0.88, abs=0.08)


@pytest.mark.parametrize(
    "labels",
    [("Positive", "Negative"), ("Case", "Control"), ("Diabetes", "No diabetes"), ("1. Yes", "2. No")],
)
def test_the_label_that_denies_is_the_negative_class(labels, tmp_path):
    frame, by_code = CLEAN.assign(died=2 - CLEAN.died), dict(enumerate(labels, 1))
    pyreadstat.write_sav(frame, file := tmp_path / "t.sav", variable_value_labels={"died": by_code})
    data = load(file)
    assert data.task.classes == labels[::-1] and data.targets.tolist() == CLEAN.died.tolist()


@pytest.mark.parametrize("keys", [{}, {"positive": "Yes"}])
def test_a_label_for_an_unknown_outcome_is_asked_about_and_can_be_named_as_missing(keys, tmp_path):
    frame, by_code = (
        CLEAN.assign(died=(2 - CLEAN.died).mask(EVERY_20TH, 9)),
        {1: "Yes", 2: "No", 9: "Refused"},
    )
    pyreadstat.write_sav(frame, file := tmp_path / "t.sav", variable_value_labels={"died": by_code})
    fixed = answered(file, ["died"], **keys)
    assert fixed.targets.tolist() == CLEAN.died[~EVERY_20TH].tolist() and "No cell" not in str(fixed.reading)


def test_an_event_whose_labels_leave_it_open_gets_a_question(tmp_path):
    frame = CLEAN.assign(days=np.arange(ROWS) % 97 + 1.0)
    pyreadstat.write_sav(
        frame, file := tmp_path / "t.sav", variable_value_labels={"died": {0: "Gone", 1: "Here"}}
    )
    assert answered(file, ["died"], "days", event="died").targets[:, 1].tolist() == (1 - frame.died).tolist()


def test_durations_are_days(tmp_path):
    assert load("duration.xlsx").rows.theatre_time[0] == pytest.approx(8280 / 86_400)
    assert load("timedelta.parquet", "followup", event="died").targets[0, 0] == 1290
    hours = 2 + np.arange(ROWS) % 150
    pyreadstat.write_sav(
        CLEAN.assign(wait=hours * 3600.0), tmp_path / "t.sav", variable_format={"wait": "DTIME11"}
    )
    CLEAN.assign(wait=pd.to_timedelta(hours, "h")).to_csv(tmp_path / "pandas.csv", index=False)
    CLEAN.assign(wait=[f"{hour}:00" for hour in hours]).to_csv(tmp_path / "excel.csv", index=False)
    for name in ("t.sav", "pandas.csv", "excel.csv"):
        np.testing.assert_allclose(load(tmp_path / name).rows.wait, hours / 24)


def test_the_dates_of_sas_and_spss():
    assert load("dtdate.xpt").rows.ADMIT.dt.year.between(2015, 2020).all()
    assert answered("one_far_date.sav", ["seen"]).rows.seen.isna().sum() == 1


def test_sas_finds_its_catalogue_under_the_usual_name(tmp_path, monkeypatch):
    """Nothing here writes .sas7bdat, so the reader's output is that of a transport file."""
    pyreadstat.write_xport(CLEAN.assign(died=2 - CLEAN.died, seen=21_915.0 + CLEAN.index), tmp_path / "t.xpt")
    frame, metadata = pyreadstat.read_xport(tmp_path / "t.xpt")
    metadata.variable_to_label, metadata.original_variable_types["seen"] = {"died": "YESNO"}, "DATE9"
    catalogue = SimpleNamespace(value_labels={"YESNO": {1.0: "Yes", 2.0: "No"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bdat", lambda *_, **__: (frame, metadata))
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_: (None, catalogue))
    for name in ("t.sas7bdat", "FORMATS.sas7bcat"):
        (tmp_path / name).write_bytes(b"SAS")
    data = load(tmp_path / "t.sas7bdat")
    assert data.targets.tolist() == CLEAN.died.tolist() and data.rows.seen[0] == pd.Timestamp("2020-01-01")


def test_declared_categories_and_long_ids(tmp_path):
    ids = [None, *(10**17 + row // 6 for row in range(1, ROWS))]
    columns = {"ward": pa.array(np.resize([3, 10, 7], ROWS)).dictionary_encode(), "person": pa.array(ids)}
    pq.write_table(pa.table({name: CLEAN[name] for name in CLEAN} | columns), file := tmp_path / "t.parquet")
    data = load(file, group_column="person")
    assert data.group_count == 101 and data.rows.ward.dtype == "category" and not data.questions
    assert load(CLEAN.assign(ward=pd.Categorical(np.resize([3, 10, 7], ROWS)))).rows.ward.dtype == "category"
    assert "rounded" in load(pd.read_parquet(file), group_column="person").questions[0].text


def test_a_footnote_is_no_row(tmp_path):
    sheet, frame = openpyxl.Workbook().active, CLEAN[["died", "age", "ef"]][:60]
    for row in [
        list(frame),
        *frame.to_numpy().tolist(),
        [],
        ["* Two patients withdrew."],
        ["Source: registry"],
    ]:
        sheet.append(row)
    sheet.parent.save(tmp_path / "t.xlsx")
    data = load(tmp_path / "t.xlsx")
    assert data.checksum == load(frame).checksum and not data.questions


def test_escape_codes_reach_no_name():
    data = load(CLEAN.rename(columns={"age": "\x1b[2Jage\x07"}).replace({"F": "\x1b[31mF"}))
    assert data.checksum == load(CLEAN).checksum and data.spellings["sex"]["f"] == "F"


def test_a_flag_for_censoring_is_not_taken_for_the_event(slope):
    assert answered("cnsr.csv", ["CNSR"], "AVAL", event="CNSR").targets[:, 1].sum() == 144
    table = Table(INPUTS / "cnsr.csv", "AVAL", event="CNSR", positive=0)
    assert slope(table, "treated") == pytest.approx(-1.18, abs=0.08)


@pytest.mark.parametrize(
    "name", ["OSCNSR", "pfscens", "censorship", "survivor", "overall_survival", "no_event"]
)
def test_other_names_of_a_flag_for_censoring(name):
    frame = CLEAN.assign(days=np.arange(ROWS) % 97 + 1, died=1 - CLEAN.died).rename(columns={"died": name})
    assert answered(frame, [name], "days", event=name).targets[:, 1].tolist() == CLEAN.died.tolist()


def test_a_time_of_0_for_all_survivors_gets_a_question():
    frame = CLEAN.assign(days=(np.arange(ROWS) % 97 + 1) * CLEAN.died)
    [question] = load(frame, "days", event="died").questions
    assert "never at risk" in question.text


def test_survival_tables_in_another_layout():
    [question] = load("time_only_for_deaths.csv", "days_to_death", event="died").questions
    assert "205 rows have no" in question.text and "'days_to_last_contact'" in question.remedy
    for keys, column in (({}, "start"), ({"drop": "start"}, "stop")):
        data = load("start_stop.csv", "stop", event="died", group_column="patient", **keys)
        assert [question.column for question in data.questions] == [column]
    with pytest.raises(FedsimError, match="Subtract the start date, perhaps 'enrolled'"):
        load("start_end_dates.csv", "last_seen", event="died")
    blank = CLEAN.assign(days=np.arange(ROWS) % 97 + 1, died=CLEAN.died.replace(0, np.nan))
    assert answered(blank, ["died"], "days", event="died").targets[:, 1].tolist() == CLEAN.died.tolist()


def test_times_in_nanoseconds_give_the_result_of_days(slope):
    table = Table(INPUTS / "ns_times.csv", "y", event="ev")
    in_days = replace(table, convert={"y": [1 / 86_400e9, 0]})
    assert slope(table, "x0") == pytest.approx(slope(in_days, "x0"), abs=0.02)


def test_a_target_that_noise_would_hide_needs_bounds(quick):
    table = Table(INPUTS / "cost.csv", "cost", client_column="hospital")
    with pytest.raises(FedsimError, match=r"dataset\.bounds=\{cost:\[LOW,HIGH\]\}"):
        prepare(quick(dataset=table, privacy=Privacy(epsilon=1)))
    assert not prepare(
        quick(dataset=replace(table, bounds={"cost": [0, 12_000]}), privacy=Privacy(epsilon=1))
    ).warnings


def test_all_questions_come_at_once_in_keys_that_can_be_pasted(tmp_path):
    odd = "dose (mg, oral) $5's"
    frame = CLEAN.assign(age=CLEAN.age.mask(EVERY_20TH, 999), ef=CLEAN.ef.mask(EVERY_20TH, -1), note="x")
    frame.assign(**{odd: CLEAN.creatinine.mask(EVERY_20TH, -99), "état": CLEAN.died}).to_csv(
        tmp_path / "t.csv", index=False
    )
    words = [
        "dataset=table",
        f"dataset.path={tmp_path / 't.csv'}",
        "dataset.target=died",
        f"output={tmp_path}",
    ]
    words += ["dataset.missing=[-1]", "dataset.drop=note"]
    sweep = [fedsim.compose([*words, f"seed={seed}"]) for seed in range(3)]
    with pytest.raises(FedsimError, match="raises 3 questions") as raised:
        fedsim.run_all(sweep)
    blocks = re.findall(r"add:\n(.*)", str(raised.value))
    assert len(blocks) == 2 and not list(tmp_path.glob("*/summary.json"))
    for block in blocks:
        data = fedsim.compose([*words, *shlex.split(block)]).dataset.call("dataset").load(0, None)
        assert not data.questions and data.rows.ef.isna().sum() == 30
    assert "Confirmed: 'age' has 999" in str(data.reading)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rename": {"aeg": "years"}}, "no column 'aeg'.*Did you mean 'age'"),
        ({"rename": {"age": "ef"}}, "two columns the name 'ef'"),
        ({"rename": ["age"]}, "dataset.rename must give"),
        ({"recode": {"sex": ["F"]}}, "dataset.recode must give"),
        ({"convert": {"age": [0, 1]}}, "dataset.convert must give"),
        ({"convert": {"age": {"north": [1, 0]}}}, "needs the column of dataset.client_column"),
        ({"convert": {"age": {"X": [1, 0]}}, "client_column": "sex"}, "no site 'X'"),
        ({"features": ["age", "died"]}, "'died' is in dataset.features"),
        ({"confirm": "agee"}, r"dataset\.confirm.*Did you mean 'age'"),
        ({"units": ["kg"]}, "dataset.units must give"),
    ],
)
def test_a_mistake_in_a_repair_gets_its_message(keys, message):
    with pytest.raises(FedsimError, match=message):
        load(CLEAN, **keys)


def test_missing_codes_go_before_a_conversion_and_a_recoding_may_swap():
    own = CLEAN.assign(age=(CLEAN.age * 12).mask(EVERY_20TH, -9), died=1 - CLEAN.died)
    keys = {"missing": [-9], "convert": {"age": [1 / 12, 0]}, "recode": {"dead": {0: 1, 1: 0}}}
    data = load(own, "dead", rename={"died": "dead"}, **keys)
    np.testing.assert_allclose(data.rows.age, CLEAN.age.mask(EVERY_20TH))
    assert data.targets.tolist() == CLEAN.died.tolist()
