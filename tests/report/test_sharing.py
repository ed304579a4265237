"""A copy for sharing: markers are planted in a table, and every byte of the copy is searched for them."""

import functools
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure as Canvas
from matplotlib.text import Text

import fedsim
from fedsim import Explain, FedsimError, Privacy
from fedsim.report import __main__ as report_command
from fedsim.report import sharing
from fedsim.report.render import page
from fedsim.report.render.page import Drawn
from fedsim.report.sharing.counts import HIDDEN, isolates_few
from fedsim.store.checksums import checksums
from fedsim.store.files import read_json, read_table, write_json, write_table
from fedsim.store.folder import write_summary

FORMAT1 = Path(__file__).parents[1] / "format1"
EXPLAIN = {"rows": 30, "background": 10, "floors": False}
MARKERS = ["Zlighthouse", "Znote", "1312.7", "Ztiny", "Zfile", "987654"]


@pytest.fixture(autouse=True)
def figures_as_text(monkeypatch):
    """A figure's files hold its texts, so that a search of bytes finds them. It is faster, too."""

    def draw(figure):
        figure.draw(canvas := Canvas())
        texts = " ".join(each.get_text() for each in canvas.findobj(Text)).encode()
        return Drawn(texts, texts, False)

    monkeypatch.setattr(page, "draw", draw)


def patients():
    """One patient each has a job, a stray note, an outlier and a rare answer. One site has three."""
    draws, rows = np.random.default_rng(0), 400
    frame = pd.DataFrame(
        {
            "hospital": np.repeat(["Ztiny", "Alder", "Birch", "Cedar"], [3, 150, 137, 110]),
            "age": draws.integers(20, 90, rows),
            "job": draws.choice(["clerk", "farmer", "nurse"], rows, p=[0.25, 0.35, 0.4]),
            "weight": draws.normal(75, 10, rows).round(1).astype(str),
            "smoker": draws.choice(["yes", "no"], rows),
            "transplant": ["no"] * rows,
        }
    )
    frame["ill"] = (draws.random(rows) < frame["age"] / 130).astype(int)
    frame.loc[10, "job"], frame.loc[20, "transplant"] = "Zlighthouse", "yes"
    frame.loc[[30, 40], "weight"] = ["see Znote", "1312.7"]
    return frame


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    def run(frame, table=(), **settings):
        folder = tmp_path_factory.mktemp("study")
        frame.to_csv(folder / "Zfile.csv", index=False)
        keys = {"target": "ill", "client_column": "hospital", "missing": [987654], **dict(table)}
        keys["confirm"] = [*frame, "copies"]  # The odd cells are there to be quoted in the original.
        # With a penalty, even a category of one row has a finite estimate.
        glm = fedsim.Plugin("glm", l2=1.0, missing="indicator")
        small = {"model": glm, "folds": 2, "rounds": 5, "explain": None}
        dataset = fedsim.Table(folder / "Zfile.csv", **keys)
        return fedsim.run(
            fedsim.Experiment(dataset=dataset, report=False, workers=1, output=folder, **small | settings)
        )

    return run


@pytest.fixture(scope="module")
def plain(run_on):
    return run_on(patients(), {"subgroups": "job"}, explain=Explain(**EXPLAIN | {"rows": 400}))


@pytest.fixture(scope="module")
def private_run_on(run_on):
    def run(frame, table=(), **settings):
        explain = Explain(**EXPLAIN, private_importance=True)
        # So few rows give a term a figure only at a large ε.
        usual = {"model": "glm", "privacy": Privacy(epsilon=500), "explain": explain}
        return run_on(frame, table, **usual | settings)

    return run


@pytest.fixture(scope="module")
def private(private_run_on):
    return private_run_on(patients())


def resealed(folder, **summary):
    """The run with its edited files, and these keys, as if it had stored them itself."""
    summary = read_json(folder / "summary.json") | summary
    files = {*summary["checksums"], *summary["tables"]}
    write_summary(folder, summary | {"checksums": checksums(folder, files)})
    return fedsim.load(folder)


@pytest.fixture
def editable(tmp_path):
    return lambda run: Path(shutil.copytree(run.folder, tmp_path / "edited"))


@pytest.fixture
def share(tmp_path):
    numbers = itertools.count()
    return lambda run: fedsim.load(fedsim.share(run, tmp_path / f"copy{next(numbers)}"))


def bytes_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def found_in(folder, markers):
    """The markers that any file's name or content has, in any letter case."""
    files = [file.encode() + content for file, content in bytes_of(folder).items()]
    return [each for each in markers if any(each.lower().encode() in file.lower() for file in files)]


def digests_of(run):
    summary = run.summary
    digests = [summary["id"], summary["data_checksum"], summary["data"]["file_sha256"], summary.get("study")]
    digests += summary["data"].get("for_new_rows", {}).get("header", [])
    of_rows = (".parquet", ".safetensors", "risk_groups.csv")
    digests += [each for file, each in summary.get("checksums", {}).items() if file.endswith(of_rows)]
    return [each[:10] for each in digests if each]


def terms_of(run, model="MF"):
    return set(run.table("coefficients").query("model == @model")["term"])


def test_a_copy_has_no_cell_rare_name_or_digest(plain, share):
    markers = [*MARKERS, *digests_of(plain)]
    assert found_in(plain.folder, markers) == markers
    copy = share(plain)
    assert found_in(copy.folder, markers) == []
    assert found_in(copy.folder / "figures", ["farmer", "Alder"]) == ["farmer", "Alder"]
    assert not [file for file in bytes_of(copy.folder) if file.endswith((".parquet", ".safetensors"))]
    count = len(plain.summary["warnings"])
    assert count > 1 and f"has {count} warnings" in (copy.folder / "report.html").read_text("utf-8")


def test_a_copy_keeps_what_is_common(plain, share):
    copy = share(plain)
    assert copy.scores.equals(plain.scores)
    assert np.allclose(copy.history["loss"], plain.history["loss"])
    assert np.allclose(copy.table("importance")["importance"], plain.table("importance")["importance"])
    rare = {"job=Zlighthouse", "transplant", "weight=(missing)", "intercept"}
    rare |= {f"(site)={name}" for name in plain.summary["client_names"]}
    assert rare < terms_of(plain) and terms_of(copy) == terms_of(plain) - rare
    directions = [run.table("directions").set_index("feature") for run in (plain, copy)]
    assert directions[0].loc["transplant", "support"] == 1
    assert directions[1].loc["transplant"].isna().all()
    assert directions[1].loc["job", "highest"] == directions[0].loc["job", "highest"]
    findings = json.loads((copy.folder / "findings.json").read_text("utf-8"))
    assert {each["question"] for each in findings} >= {"useful", "calibration", "joining", "explanations"}
    assert {each["subject"] for each in findings if each["question"] == "joining"} == {"Alder", "Birch"}


def test_the_total_less_the_parts_leaves_no_small_part(plain, share):
    copy = share(plain)
    clients, subgroups = (
        copy.table(name).query("model == 'MF'") for name in ("client_scores", "subgroup_scores")
    )
    assert copy.summary["client_names"] == ["Alder", "Birch", "Cedar", "(site 3)"]
    assert list(clients["client"]) == [0, 1] and set(subgroups["value"]) == {"farmer", "nurse"}
    assert set(clients["fold"]) == set(subgroups["fold"]) == {-1}
    assert list(clients["observed"]) == pytest.approx(list(patients().groupby("hospital")["ill"].mean()[:2]))
    assert set(copy.table("coefficients")["client"].dropna()) == {0, 1}


def test_a_site_of_one_outcome_cannot_be_had_by_subtraction(run_on, share):
    frame = patients()
    frame.loc[:19, ["hospital", "ill"]] = ["Dale", 1]
    copy = share(run_on(frame, alone=False))
    assert copy.summary["client_names"][3] == "Dale"
    assert set(copy.table("client_scores")["client"]) == {0, 1}


def test_a_subgroup_that_is_a_site_but_for_one_row_gets_no_score(run_on, share):
    frame = patients()[3:].assign(region=lambda rows: np.where(rows["hospital"] == "Alder", "east", "west"))
    frame.loc[399, "region"] = "east"
    copy = share(run_on(frame, {"subgroups": ["region", "smoker"], "drop": "region"}, alone=False))
    assert set(copy.table("client_scores")["client"]) == {0, 1, 2}
    assert set(copy.table("subgroup_scores")["column"]) == {"smoker"}


def test_no_combination_of_parts_that_pass_covers_under_five_rows():
    """Against a search: few rows can be isolated just where leaving them out lowers the indicators' rank."""
    draws, verdicts = np.random.default_rng(0), set()
    for _ in range(40):
        first = (np.arange(13) < draws.integers(3, 8)).astype(int)
        second = np.where(draws.random(13) < draws.choice([0, 0.1]), 1 - first, first)
        breakdowns = [np.zeros(13, int), first, np.where(second == 1, 0, HIDDEN)]
        indicators = np.column_stack([np.ones(13), first, second])
        rest = np.array(list(itertools.combinations(range(13), 9)))
        possible = (np.linalg.matrix_rank(indicators[rest]) < np.linalg.matrix_rank(indicators)).any()
        refused = isolates_few(breakdowns, np.arange(13), [])
        assert refused or not possible
        verdicts.add(refused)
    assert verdicts == {True, False}


def test_one_patients_many_rows_count_once(run_on, share):
    frame = patients().assign(patient=np.arange(400))
    frame.loc[50:79, ["patient", "job"]] = [50, "Zfrequent"]
    frame.loc[200:229, ["patient", "hospital"]] = [200, "Zhome"]
    frame.loc[50:79, "ill"] = 1
    run = run_on(
        frame, {"group_column": "patient", "subgroups": "job"}, explain=Explain(**EXPLAIN | {"rows": 400})
    )
    assert "job=Zfrequent" in terms_of(run) and found_in(run.folder, ["Zhome"])
    copy = share(run)
    assert found_in(copy.folder, ["Zfrequent", "Zhome"]) == []
    assert "job=farmer" in terms_of(copy) and copy.table("importance") is not None


def test_support_counts_the_rows_behind_each_term_of_a_wide_table(run_on):
    """So many categories make the design matrix sparse, and those beyond the commonest share one term."""
    frame = patients().assign(job=[f"job {row % 104}" for row in range(400)])
    run = run_on(frame, {"categories": "job"}, folds=1, rounds=1, alone=False, central_epochs=0)
    support = run.table("coefficients").set_index("term")["support"]
    assert support["smoker"] == frame["smoker"].value_counts().min()
    assert support[["transplant", "weight=(missing)", "job=job 50", "job=(other)"]].tolist() == [1, 1, 4, 4]


def test_a_clients_own_fit_counts_its_own_rows(run_on, share):
    frame = patients()[3:].copy()
    frame.loc[[5, *range(160, 180)], "job"] = "miner"
    own = share(run_on(frame)).table("coefficients").query("term == 'job=miner'")
    assert set(own["model"]) == {"MF", "MC", "alone"} and list(own["client"].dropna()) == [1]


@pytest.mark.parametrize(("rare", "classes"), [("Zrare", {"mid", "severe"}), ("Azrare", None)])
def test_a_rare_class_has_no_name_and_no_coefficient(run_on, share, rare, classes):
    frame = patients().assign(ill=np.resize(["low", "mid", "severe"], 400))
    frame.loc[[5, 6], "ill"] = rare
    copy = share(run := run_on(frame))
    assert rare in run.summary["classes"] and found_in(copy.folder, [rare]) == []
    if classes:
        assert set(copy.table("coefficients")["class"]) == classes
        assert 0 not in set(copy.table("coefficients")["client"])
    else:  # Every line is set against the first class.
        assert "coefficients.csv" in copy.summary["withheld"]


def test_a_merged_class_does_not_list_its_values(run_on, share):
    frame = patients().replace({"ill": {0: "well", 1: "sick"}})
    frame.loc[5, "ill"] = "Zrare"
    run = run_on(frame, {"positive": ["sick", "Zrare"]}, explain=Explain(**EXPLAIN), alone=False)
    copy = share(run)
    assert copy.summary["classes"] == ["well", "(positive)"] and found_in(copy.folder, ["Zrare"]) == []


def test_tiny_folds_are_pooled_and_few_explained_rows_are_withheld(run_on, share):
    run = run_on(
        patients()[3:53],
        folds=8,
        split="random",
        table={"client_column": None},
        clients=2,
        alone=False,
        explain=Explain(**EXPLAIN | {"rows": 2}),
    )
    copy = share(run)
    assert set(copy.scores["fold"]) == {-1}
    assert {"history.csv", "importance.csv", "directions.csv"} <= set(copy.summary["withheld"])


def test_an_outcome_of_three_rows_gets_no_scores(run_on, share):
    copy = share(run_on(patients().assign(ill=(np.arange(400) % 150 == 9).astype(int)), alone=False))
    assert copy.summary["tables"] == [] and copy.summary["classes"] == ["0", "(class 1)"]


@pytest.mark.parametrize(
    ("table", "settings"),
    [
        ({"target": "age"}, {"split": "site"}),
        ({"target": "age", "event": "ill"}, {"split": "time"}),
        ({}, {"model": "logistic", "validation": 0.2}),
        ({}, {"privacy": Privacy(epsilon=float("inf")), "model": "glm"}),
    ],
    ids=["regression", "survival", "validation", "no noise"],
)
def test_other_studies_are_shared_too(run_on, share, table, settings):
    copy = share(run_on(patients().sample(frac=1, random_state=0), table, alone=False, **settings))
    assert found_in(copy.folder, MARKERS) == [] and len(copy.scores)


@pytest.mark.parametrize("which", ["plain", "private"])
def test_what_a_later_release_adds_stays_out(request, which, editable, share):
    run = request.getfixturevalue(which)
    folder, settings = editable(run), json.loads(json.dumps(run.summary["settings"]))
    for file in folder.glob("*.csv"):
        write_table(file, read_table(file).assign(later="Zlater"))
    write_table(folder / "Zlater.csv", pd.DataFrame({"a": ["Zlater"], "b": [1]}))
    write_json(folder / "privacy.json", run.privacy | {"later": "Zlater"})
    for part in (
        settings,
        settings["privacy"],
        *(settings[key]["arguments"] for key in ("dataset", "model")),
    ):
        part["later"] = "Zlater"
    settings["strategy"] = {"name": "Own", "target": "own.Own", "arguments": {"Zlater": 1.0}}
    later = {"later": "Zlater", "settings": settings, "tables": [*run.summary["tables"], "Zlater.csv"]}
    copy = share(resealed(folder, data=run.summary["data"] | {"later": "Zlater"}, **later))
    assert found_in(copy.folder, ["Zlater"]) == [] and "coefficients.csv" in copy.summary["tables"]


def test_a_run_without_counts_keeps_only_what_it_can_show_to_be_common(run_on, editable, share):
    frame = patients()
    frame.loc[[10, 11], ["job", "ill"]] = [["Zlighthouse", 0], ["Zlighthouse", 1]]
    folder = editable(run_on(frame, model="glm", rounds=20))
    stored = read_table(folder / "coefficients.csv")
    write_table(folder / "coefficients.csv", stored.drop(columns="support"))
    kept = share(resealed(folder)).table("coefficients")
    assert "job=Zlighthouse" in set(stored["term"]) and {"age", "job=farmer", "smoker"} <= set(kept["term"])
    counted = kept.merge(stored, on=["model", "term", "client"]).query("term != 'intercept'")
    assert counted["support"].min() >= 5


def test_under_an_epsilon_a_copy_has_only_the_private_models_estimates(private, share):
    copy = share(private)
    assert found_in(copy.folder, [*MARKERS, *digests_of(private), "farmer"]) == []
    noised = ["private_importance.csv", "private_scores.csv"]
    assert copy.summary["tables"] == ["coefficients.csv", "importance.csv", *noised]
    assert found_in(copy.folder, [f"{auroc:.10f}"[:-1] for auroc in private.scores.auroc]) == []
    ours, stored = (
        run.table("coefficients").query("model == 'MF'").set_index("term") for run in (copy, private)
    )
    assert len(ours) == len(copy.table("coefficients")) and "smoker" in ours.index
    assert ours.loc["smoker", "estimate"] == pytest.approx(stored.loc["smoker", "estimate"])
    assert copy.table("importance")[["fold", "source"]].drop_duplicates().to_numpy().tolist() == [
        [0, "private"]
    ]
    assert copy.privacy["epsilon_spent"] == private.privacy["epsilon_spent"] and copy.agreement.empty
    assert "and what ε covers" in (copy.folder / "findings.txt").read_text("utf-8")
    for read in (lambda: copy.scores, lambda: copy.history, copy.model, lambda: copy.predict(patients())):
        with pytest.raises(FedsimError, match="copy for sharing"):
            read()


@pytest.mark.parametrize(
    "table",
    [
        {"bounds": {"job": ["clerk", "farmer", "nurse", "pilot"]}},
        {"target": "age", "event": "ill"},
        {"group_column": "patient"},
    ],
    ids=["listed categories", "survival", "groups"],
)
def test_twins_with_one_private_model_have_one_copy(private_run_on, share, table):
    """They differ in one row: its outcome, time, category, group, a missing value and a stray word."""
    first = patients().assign(weight=np.resize(np.arange(60, 91), 400).astype(str))
    if "group_column" in table:
        first["patient"] = np.r_[0:100, 100, 100, 102:400]
    second = first.copy()
    second.loc[10, ["ill", "age", "job", "weight"]] = [1 - first.loc[10, "ill"], 300, "nurse", "see Znote"]
    if "group_column" in table:
        second.loc[10, "patient"] = 100
    run, twin = (private_run_on(frame, table, alone=False, central_epochs=0) for frame in (first, second))
    assert run.summary["data"]["reading"] != twin.summary["data"]["reading"]
    assert bytes_of(share(run).folder) != bytes_of(share(twin).folder)

    # Give the twin the same releases. Whatever still differs has come from the rows without noise.
    for file in run.folder.glob("models/fold0-MF.*"):
        shutil.copyfile(file, twin.folder / "models" / file.name)
    for file in run.folder.glob("private_*.csv"):
        shutil.copyfile(file, twin.folder / file.name)
    ours, theirs = run.table("coefficients"), twin.table("coefficients")
    noised = ours[ours["model"] == "MF"].assign(support=1)
    write_table(twin.folder / "coefficients.csv", pd.concat([noised, theirs[theirs["model"] != "MF"]]))
    write_table(run.folder / "coefficients.csv", ours)
    for file in run.folder.glob("joint_tests.csv"):
        shutil.copyfile(file, twin.folder / file.name)
    facts = twin.summary["coefficients"] | {
        key: run.summary["coefficients"][key] for key in ("rows", "omitted")
    }
    ours, theirs = run.table("importance"), twin.table("importance")
    released = (ours["source"] == "private") & (ours["fold"] == 0)
    write_table(twin.folder / "importance.csv", pd.concat([ours[released], theirs[~released]]))
    write_table(run.folder / "importance.csv", ours)  # Both now have the same rounding.
    copy = share(resealed(run.folder))
    assert bytes_of(copy.folder) == bytes_of(share(resealed(twin.folder, coefficients=facts)).folder)
    assert ("job=farmer" in terms_of(copy)) == ("bounds" in table)
    assert ("job=pilot" in copy.summary["coefficients"]["omitted"]) == ("bounds" in table)
    assert "horizon" not in copy.summary and copy.privacy["group"] is None


@pytest.mark.parametrize("cause", ["from the seed", "preprocessing=exact", "(start)"])
def test_a_model_outside_epsilon_gives_no_estimate(private, editable, share, cause):
    folder, settings = editable(private), json.loads(json.dumps(private.summary["settings"]))
    if cause == "from the seed":
        write_json(folder / "privacy.json", private.privacy | {"noise_source": "seed"})
    elif cause == "(start)":
        settings["start"] = "Zfile.safetensors"
    else:
        settings["privacy"]["preprocessing"] = "exact"
    copy = share(resealed(folder, settings=settings))
    assert copy.summary["tables"] == [] and cause in (copy.folder / "findings.txt").read_text("utf-8")
    assert found_in(copy.folder, MARKERS) == []


@pytest.mark.parametrize(
    ("folder", "tables"),
    [
        ("run", ""),
        ("sites/runs/private", ""),
        ("sites/runs/exact", "client_scores coefficients history scores site_distances site_importance"),
    ],
)
def test_runs_of_earlier_releases_are_shared(share, folder, tables):
    run = fedsim.load(FORMAT1 / folder)
    before, copy = bytes_of(run.folder), share(run)
    assert copy.summary["tables"] == [f"{name}.csv" for name in tables.split()]
    groups = run.table("risk_groups")
    risks = [] if groups is None else [str(each)[:9] for each in groups["log_odds"]]
    assert found_in(copy.folder, [*digests_of(run), "synthetic.csv", *risks]) == []
    assert not list(copy.folder.glob("figures/risk*")) and bytes_of(run.folder) == before


def test_a_small_real_site_takes_the_next_smallest_with_it(editable, share):
    folder = editable(fedsim.load(FORMAT1 / "sites/runs/exact"))
    sent = read_table(folder / "site_scores.csv")
    write_table(folder / "site_scores.csv", sent.assign(events=sent["events"].mask(sent["client"] == 1, 3)))
    assert share(resealed(folder)).summary["tables"] == ["coefficients.csv", "history.csv", "scores.csv"]


def test_a_copy_of_the_last_release_still_opens(plain, editable, capsys):
    folder = editable(plain)
    fedsim.write_report([folder], folder)
    withheld = [file for file in plain.summary["checksums"] if file.endswith(".parquet") or "models/" in file]
    for file in withheld:
        (folder / file).unlink()
    blank = plain.summary["checksums"] | dict.fromkeys(withheld, "")
    write_summary(folder, plain.summary | {"withheld": withheld, "checksums": blank})
    assert fedsim.load(folder).scores.equals(plain.scores) and report_command.main([str(folder)]) == 0
    assert "beat guessing" in capsys.readouterr().out


def test_a_copys_report_is_shown_and_never_built_again(private, share, tmp_path, capsys):
    copy = share(private).folder
    before = bytes_of(copy)
    assert report_command.main([str(copy)]) == 0 and "ε = 500" in capsys.readouterr().out
    for more in (["--out", str(tmp_path / "new")], ["--share", str(tmp_path / "new")], [str(private.folder)]):
        assert report_command.main([str(copy), *more]) == 1
        assert "copy for sharing" in " ".join(capsys.readouterr().err.split())
    assert bytes_of(copy) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("existed", [False, True])
def test_a_failure_leaves_no_half_made_copy(private, tmp_path, monkeypatch, existed):
    def full_disk(write, path, content):
        if path.name == "summary.json":
            raise FedsimError("The disk is full.")
        write(path, content)

    monkeypatch.setattr(sharing, "write_bytes", functools.partial(full_disk, sharing.write_bytes))
    out = tmp_path / "copy"
    if existed:
        out.mkdir()
    with pytest.raises(FedsimError, match="disk is full"):
        fedsim.share(private, out)
    assert list(tmp_path.rglob("*")) == ([out] if existed else [])
