"""New rows are read as the training rows were, and each gets one answer."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim import FedsimError, Table

PLAIN = pd.read_csv(Path(__file__).with_name("inputs") / "plain.csv")
TOWNS = PLAIN.assign(town=np.where(PLAIN.ill == 1, "Plzeň", "Győr"))


def train(source, output, **keys):
    settings = {
        "folds": 1,
        "rounds": 3,
        "central_epochs": 0,
        "alone": False,
        "explain": None,
        "report": False,
    }
    return fedsim.run(fedsim.Experiment(dataset=Table(source, "ill", **keys), output=output, **settings))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(PLAIN, tmp_path_factory.mktemp("runs"))


def lines():
    return PLAIN.to_csv(index=False).splitlines()


def test_a_row_of_empty_cells_keeps_its_place(run, tmp_path):
    (file := tmp_path / "new.csv").write_text("\n".join([*lines()[:4], ",,", *lines()[4:], "", ""]))
    np.testing.assert_allclose(np.delete(run.predict(file), 3, axis=0), run.predict(PLAIN), rtol=1e-6)


def test_a_gap_gets_a_prediction_only_if_training_had_such_gaps(run, tmp_path, capsys):
    gappy = PLAIN.assign(age=PLAIN.age.mask(PLAIN.index < 10))
    assert np.isnan(run.predict(gappy)).all(axis=1).tolist() == [True] * 10 + [False] * 110
    assert "column 'age' is empty in 10 rows" in capsys.readouterr().err
    assert np.isfinite(train(gappy, tmp_path).predict(gappy)).all()


def test_new_rows_are_renamed_recoded_and_converted_as_the_training_rows_were(tmp_path):
    clean = PLAIN.assign(sex=["F", "M", "M"] * 40, site=["a"] * 60 + ["b"] * 60)
    own = clean.assign(sex=[2, 1, 1] * 40, bmi=clean.bmi * np.repeat([1, 10], 60)).rename(
        columns={"age": "AGE_Y"}
    )
    keys = {
        "rename": {"age_y": "age"},
        "recode": {"sex": {1: "M", 2: "F"}},
        "convert": {"bmi": {"b": [0.1, 0]}},
    }
    ours, theirs = (
        train(own, tmp_path, client_column="site", **keys),
        train(clean, tmp_path, client_column="site"),
    )
    own.to_csv(tmp_path / "own.csv", index=False)
    for rows in (own, tmp_path / "own.csv"):
        np.testing.assert_allclose(ours.predict(rows), theirs.predict(clean), atol=1e-5)
    with pytest.raises(FedsimError, match="given by site"):
        ours.predict(own.drop(columns="site"))


@pytest.mark.parametrize(("place", "line"), [(1, "unknown,refused,"), (5, ""), (5, "age,bmi,ill")])
def test_a_row_that_would_be_left_out_is_named(run, tmp_path, place, line):
    (file := tmp_path / "new.csv").write_text("\n".join([*lines()[:place], line, *lines()[place:]]))
    with pytest.raises(FedsimError, match=f"Row {place + 1} of new.csv"):
        run.predict(file)


def test_one_row_is_enough(run, tmp_path):
    (file := tmp_path / "new.csv").write_text("\n".join(lines()[:2]))
    np.testing.assert_allclose(run.predict(file), run.predict(PLAIN)[:1], rtol=1e-6)


@pytest.mark.parametrize(
    ("written", "keys"),
    [({"encoding": "cp1250"}, {"encoding": "cp1250"}), ({"sep": " "}, {"delimiter": "space"})],
)
def test_a_file_is_read_by_the_training_files_keys_or_as_a_plain_one(tmp_path, written, keys):
    for name, rows, options in (("own", TOWNS, written), ("like", TOWNS[:50], written), ("plain", TOWNS, {})):
        rows.to_csv(tmp_path / f"{name}.csv", index=False, **options)
    run = train(tmp_path / "own.csv", tmp_path, confirm="town", **keys)
    for name, count in (("own", 120), ("like", 50), ("plain", 120)):
        np.testing.assert_array_equal(run.predict(tmp_path / f"{name}.csv"), run.predict(TOWNS[:count]))


def test_repeated_names_a_row_of_units_and_missing_codes(tmp_path):
    frame = PLAIN.assign(age=[999, *PLAIN.age[1:]])[["ill", "age", "bmi"]].set_axis(["ill", "x", "x"], axis=1)
    for name, rows, units in (("own", frame, ",years,kg/m2"), ("new", frame.iloc[:, 1:], "years,kg/m2")):
        header, rest = rows.to_csv(index=False).split("\n", 1)
        (tmp_path / f"{name}.csv").write_text(f"{header}\n{units}\n{rest}")
    run = train(tmp_path / "own.csv", tmp_path, missing=[999])
    expected = run.predict(np.column_stack([[np.nan, *PLAIN.age[1:]], PLAIN.bmi]))
    for rows in (tmp_path / "own.csv", tmp_path / "new.csv", frame):
        np.testing.assert_array_equal(run.predict(rows), expected)


def test_another_unit_or_spelling_gets_a_warning(tmp_path, capsys):
    run = train(TOWNS, tmp_path, confirm="town")
    run.predict(TOWNS)
    assert "Warning: in column" not in capsys.readouterr().err
    run.predict(TOWNS.assign(age=TOWNS.age * 12, town="Plzen"))
    said = capsys.readouterr().err
    assert "'age', most values lie far" in said and "such as 'plzen'" in said
