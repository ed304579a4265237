"""A simulation and a study at real sites are one pipeline."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.analyses import analysis
from fedsim.analyses.analysis import Analysis, listed_analysis
from fedsim.clients.query import QUERIES, Bounds, SumQuery, When, listed_query
from fedsim.sites.site.command import main as site_command
from fedsim.store.files import read_json
from fedsim.store.records import read_weights

QUICK = ("explain=none", "alone=false")


def simulate(sites, *words):
    """Run the sites' rows as one table, in which they lie mixed."""
    rows = pd.concat([frame.assign(site=name) for name, frame in sites.frames.items()])
    rows.sort_index(kind="stable").to_csv(file := sites.root / "all.csv", index=False)
    table = ["dataset=table", f"dataset.path={file}", "dataset.client_column=site"]
    return fedsim.run(fedsim.compose([*table, *words, f"output={sites.root / 'one'}", "report=false"]))


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("ill", "folds=2"),
        ("grade", "folds=1 model=mlp model.dropout=0.2 participation=0.67 balance_classes=true rounds=3"),
        ("stay", "folds=1 strategy=scaffold optimizer.name=sgd rounds=3"),
        ("ill", "folds=1 model=centred_logistic rounds=3"),
        ("months", "folds=1 model=glm model.missing=complete"),
        ("months", "folds=1 rounds=2"),
        (
            "ill",
            "folds=1 model=glm model.missing=indicator balance_classes=true privacy.trust=secagg",
        ),
        ("months", "folds=1 model=trees model.depth=3 model.min_leaf=5 rounds=3 dataset.competing=2"),
    ],
)
def test_a_site_column_and_a_file_for_each_site_give_one_model(
    consortium, hospitals, keys, monkeypatch, target, words
):
    monkeypatch.setattr(
        "fedsim.federation.flower.stages.MOST_HELD_BYTES", 50_000
    )  # Trees ask sites in turns.
    frames = dict(reversed(hospitals((243, 161, 24)).items()))
    frames["west"].loc[3, "pressure"] = 9999
    frames = {name: rows.assign(marker=np.exp(rows.age / 5).round(1)) for name, rows in frames.items()}
    if "competing" in words:
        frames["north"].loc[::3, "died"] = 2
    sites = consortium(frames)
    sites.folders = dict(sorted(sites.folders.items()))
    settings = [*keys(target), *QUICK, *words.split(), "dataset.confirm=[pressure,marker]"]
    real, simulated = sites.run(*settings), simulate(sites, *settings)
    files = sorted(file.name for file in (real.folder / "models").glob("*.safetensors"))
    assert len(files) == real.summary["settings"]["folds"] + 1
    for file in files:
        ours, theirs = (read_weights(run.folder / "models" / file) for run in (real, simulated))
        assert ours.keys() == theirs.keys() and any(np.any(array) for array in ours.values())
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)


@pytest.mark.parametrize("model", ["near_linear", "glm", "trees"])
def test_the_heart_hospitals_as_four_files_give_the_simulations_model(consortium, real_data, model):
    table = pd.read_csv(real_data / "heart" / "heart_disease_uci.csv", dtype=str, keep_default_na=False)
    sites = consortium(
        {name: rows.drop(columns=["id", "dataset"]) for name, rows in table.groupby("dataset")}
    )
    settings = ["dataset.target=num", "dataset.positive=[1,2,3,4]", f"model={model}", "folds=1", "rounds=4"]
    settings += ["dataset.missing={chol:[0]}", *["model.missing=indicator"] * (model == "glm")]
    real, simulated = sites.run(*settings, *QUICK), simulate(sites, *settings, *QUICK)
    np.testing.assert_allclose(real.predict(table), simulated.predict(table), atol=1e-5)


def test_the_outliers_of_a_small_site_do_not_set_the_scale(consortium, hospitals, keys):
    frames = hospitals((240, 160, 25))
    frames["west"].loc[:4, "age"] = 9999
    run = consortium(frames).run(*keys("ill"), *QUICK, "folds=1", "rounds=1", "dataset.confirm=age")
    age = read_json(run.folder / "models" / "fold0-MF.json")["encoder"]["parts"][0]
    assert (age["centre"], age["scale"]) == pytest.approx((57, 10), abs=1.5) and age["limit"] < 15


@pytest.fixture
def count_of_the_old(monkeypatch):
    """All that a new statistic needs: its query, and the analysis that asks it."""
    monkeypatch.setattr(analysis, "ANALYSES", list(analysis.ANALYSES))

    @listed_query
    @dataclass(frozen=True)
    class OldPatients(SumQuery):
        name, when, by_client = "old patients", When.ANALYSING, True
        shares: ClassVar = {"gaussian": 0.3, "laplace": 0.1}

        def run(self, local, draws):
            return np.array([np.sum(local.frame["age"] >= 60)], float)

        def sensitivity(self):
            return Bounds(l2=1, l1=1)

        @classmethod
        def allowance(cls, scope):
            return 2

        @classmethod
        def disclosure(cls, scope):
            return "the number of patients of sixty or more"

    @listed_analysis
    class OldPatientsTable(Analysis):
        def add_fold(self, trained):
            total, noise_sd = trained.clients.sum(OldPatients())
            self.results.tables["old.csv"].append(pd.DataFrame({"count": total, "noise_sd": noise_sd}))
            by_site = [(own.total[0], own.noise_sd) for own in trained.clients.each(OldPatients())]
            self.results.tables["old_by_site.csv"].append(
                pd.DataFrame(by_site, columns=["count", "noise_sd"])
            )

    yield
    del QUERIES[OldPatients.name]


@pytest.mark.parametrize("noised", [False, True], ids=["exact", "noised"])
def test_a_statistic_in_one_file_runs_everywhere(
    count_of_the_old, consortium, keys, seeded_noise, capsys, noised
):
    sites = consortium()
    settings = [
        *keys("ill"),
        *QUICK,
        "folds=1",
        "rounds=1",
        "table_one=false",
        *["privacy.epsilon=3"] * noised,
    ]
    study_file = sites.approved(*settings)
    real, simulated = sites.carry_out(study_file), simulate(sites, *settings)

    old = sum((rows.age >= 60).sum() for rows in sites.frames.values())
    at_sites = old - sum((rows.age >= 60).sum() for rows in sites.tested().values())
    table, trained = pd.read_csv(sites.root / "all.csv"), simulated.table("assignments").split == "train"
    for run, true in ((real, at_sites), (simulated, (table.age[trained.to_numpy()] >= 60).sum())):
        [(count, noise_sd)] = pd.read_csv(run.folder / "old.csv").to_numpy()
        by_site = pd.read_csv(run.folder / "old_by_site.csv")
        if not noised:
            assert (count, noise_sd, len(by_site), by_site["count"].sum()) == (true, 0, 3, true)
            continue
        paid = run.privacy["side_releases"]["old patients"]
        assert paid["count"] == 2 and run.privacy["epsilon_spent"] <= 3
        assert by_site.noise_sd.tolist() == pytest.approx([paid["noise_multiplier"]] * 3, rel=0.01)
        assert noise_sd == pytest.approx(paid["noise_multiplier"] * 3**0.5, rel=0.01)
        assert 0 < abs(count - true) < 5 * noise_sd

    (study := sites.root / "study.json").write_text(study_file.text, "utf-8")
    capsys.readouterr()
    site_command(
        ["check", str(study), str(sites.file("north")), "--folder", str(sites.folders["north"].path)]
    )
    start = "After training, with the site's whole noise" if noised else "After training"
    assert f"{start}: the number of patients of sixty or more." in " ".join(capsys.readouterr().out.split())


def test_a_sum_with_no_bound_is_refused_under_privacy(count_of_the_old, study, monkeypatch):
    frame = pd.DataFrame({"age": 50 + np.arange(100) % 17, "ill": np.arange(100) % 2})
    monkeypatch.setattr(QUERIES["old patients"], "sensitivity", lambda self: None)
    with pytest.raises(Exception, match="budget does not cover sum 1 of old patients"):
        study(dataset=fedsim.Table(frame, "ill"), privacy=fedsim.Privacy(epsilon=3))
