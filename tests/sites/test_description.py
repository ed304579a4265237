"""A description, and a refusal for a small count, are the same for nobody and for one patient."""

import numpy as np
import pandas as pd
import pytest

from fedsim.errors import DataError
from fedsim.sites.description import describe

ROWS = 125  # One row less would round otherwise.
COLUMNS = {
    "empty": [None],
    "zeros": [0],
    "word": ["none given"],
    "ones and gaps": [1, None],
    "flags": [0, 1],
    "answers": ["yes", "no"],
    "letters": ["Y", "N"],
    "only no": ["no", None],
    "ward_id": [11, 12, 13],
    "measured": np.random.default_rng(0).normal(size=ROWS).round(2),
}


def table(visits=1):
    frame = pd.DataFrame({name: np.resize(np.array(each, object), ROWS) for name, each in COLUMNS.items()})
    frame = frame.assign(patient=np.arange(ROWS), ill=np.resize([0, 0, 1], ROWS)).astype(object)
    return pd.concat([frame, *[frame[:1]] * (visits - 1)], ignore_index=True)


def described(frame, tmp_path, **keys):
    frame.to_csv(tmp_path / "site.csv", index=False)
    return describe("north", {"path": tmp_path / "site.csv", "target": "ill", **keys}, 5)[0]


@pytest.mark.parametrize("visits", [1, 12])
@pytest.mark.parametrize("value", [None, 0, 1, 2, 0.5, "yes", "former", "F", "2020-03-05"])
def test_one_patients_values_do_not_show_in_a_description(tmp_path, value, visits):
    frame = table(visits)
    frame.loc[frame.patient == 0, [*COLUMNS, "ill"]] = value
    keys = {"group_column": "patient"} if visits > 1 else {"drop": "patient"}
    assert described(frame, tmp_path, **keys) == described(table(), tmp_path, **keys)


@pytest.mark.parametrize(("usual", "odd"), [(range(11), 2.5), ([0, 1, 0, 1, "-"], "unsure")])
def test_one_patients_outcome_changes_neither_the_task_nor_the_classes(tmp_path, usual, odd):
    frame = table().assign(ill=np.resize(np.array(usual, object), ROWS))
    nobody = described(frame, tmp_path)
    frame.loc[0, "ill"] = odd
    assert described(frame, tmp_path) == nobody


def test_what_enough_patients_have_does_show(tmp_path):
    frame = table()
    frame.loc[:4, ["empty", "zeros", "flags"]] = [["a", 1, 7]] * 5
    kinds = described(frame, tmp_path).columns
    assert [kinds[name] for name in ("empty", "zeros", "flags", "word")] == [
        *("category", "yes/no", "number", "empty or constant")
    ]


def test_no_event_and_one_event_give_one_description(consortium, hospitals, keys, tmp_path):
    frames = [
        table().assign(months=np.arange(ROWS) + 1, died=np.arange(ROWS) < events) for events in (0, 1, 30)
    ]
    nobody, one, many = (described(each, tmp_path, target="months", event="died") for each in frames)
    assert nobody == one and nobody.horizon is None and many.horizon
    with pytest.raises(DataError, match=r"dataset\.horizon"):
        consortium({name: rows.assign(died=0) for name, rows in hospitals().items()}).draft(*keys("months"))


def test_a_column_that_no_site_can_describe_is_kept_by_its_bounds(consortium, hospitals, keys):
    sites = consortium({name: rows.assign(rare=(rows.index < 3) * 1) for name, rows in hospitals().items()})
    assert "rare" not in sites.draft(*keys("ill")).columns
    assert sites.approved(*keys("ill"), "dataset.bounds={rare:[0,1]}").columns["rare"] == "number"


@pytest.mark.parametrize(("target", "outcome"), [("ill", "ill"), ("months", "died")])
def test_a_site_withholds_its_scores_for_no_case_as_for_one(consortium, hospitals, keys, target, outcome):
    answers = []
    for cases in (0, 1):
        frames = hospitals()
        frames["west"][outcome] = (frames["west"].index < cases) * 1
        sites = consortium(frames)
        sites.run(*keys(target), "model=glm", "folds=2", "explain=none")
        answers.append((dict(sites.answers("join"))[2], dict(sites.answers("scores"))[2]))
    assert answers[0] == answers[1] and answers[0][1] == {"withheld": "small count"}
