"""tests/format1/sites was stored by the release at 5138e5b, from made-up patients. Never regenerate it."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.errors import LinkError
from fedsim.sites.hub.command import main as hub_command
from fedsim.sites.messages import Refusal
from fedsim.sites.roster import roster_fingerprint
from fedsim.sites.site.answers import approve
from fedsim.sites.site.command import main as site_command
from fedsim.sites.site.folder import SiteFolder
from fedsim.sites.study_file import read_study_file

STORED = Path(__file__).parents[1] / "format1" / "sites"
NAMES = ("north", "south")


@pytest.fixture
def upgraded(consortium):
    """The stored sites, with their files where their ledgers look for them."""
    sites = consortium({name: pd.read_csv(STORED / f"{name}.csv") for name in NAMES})
    for name in NAMES:
        folder = shutil.copytree(STORED / name, sites.root / f"stored {name}")
        shutil.copyfile(STORED / f"{name}.csv", sites.file(name))
        with closing(sqlite3.connect(folder / "ledger.sqlite")) as database, database:
            database.execute("UPDATE approvals SET file = ?", [str(sites.file(name))])
        sites.folders[name] = SiteFolder(folder)
    return sites


def test_a_stored_approval_of_a_private_glm_does_not_cover_todays_sums_and_costs_nothing(upgraded):
    with pytest.raises(LinkError, match="would run the study with other settings"):
        upgraded.carry_out(read_study_file(STORED / "waiting.json"))
    with closing(upgraded.folders["north"].ledger()) as ledger:
        assert len(ledger.approvals()) == 3
        assert [each.epsilon for each in ledger.charges()] == pytest.approx([3, np.inf], rel=1e-3)


def test_stored_folders_share_the_noise_by_their_old_keys_and_keep_what_they_spent(upgraded, capsys):
    hub, path = shutil.copytree(STORED / "hub", upgraded.root / "stored hub"), upgraded.root / "study.json"
    descriptions = [str(STORED / name / "description.json") for name in NAMES]
    target = f"dataset.target={read_study_file(STORED / 'waiting.json').table['target']}"
    words = [target, "privacy.epsilon=3", "privacy.trust=secagg", "rounds=1", "alone=false"]
    assert hub_command(["study", *descriptions, *words, "--folder", str(hub), "--out", str(path)]) == 0
    study_file = read_study_file(path)
    for name, folder in upgraded.folders.items():
        assert study_file.roster[name] == folder.card.key
        confirming = ["--roster", roster_fingerprint(study_file.roster), "--folder", str(folder.path)]
        assert site_command(["approve", str(path), *confirming]) == 0  # It takes the earlier approval's file.
    upgraded.carry_out(study_file)
    assert upgraded.folders["north"].policy.exact_scores and not upgraded.answers("explain")
    assert [answer for _, answer in upgraded.answers("scores")] == [{"withheld": "privacy"}] * 2
    assert "not confirmed" not in capsys.readouterr().err
    with closing(upgraded.folders["north"].ledger()) as ledger:
        earlier, new = ledger.lifetime(upgraded.folders["north"].policy).charged
    assert earlier.divergences is None and new.divergences is not None
    assert (earlier.epsilon, new.epsilon) == pytest.approx((3, 3), rel=1e-3)


def test_the_stored_replies_of_a_study_that_began_earlier_are_not_sent_again(upgraded):
    study_file = read_study_file(STORED / "private.json")
    with pytest.raises(LinkError, match="newer than the study"):
        upgraded.carry_out(study_file)
    with pytest.raises(Refusal, match="began under an earlier fedsim"):
        approve(upgraded.folders["north"], study_file, upgraded.file("north"), {})


@pytest.mark.parametrize("name", ["private", "exact"])
def test_a_stored_run_at_sites_opens_whole_and_its_report_warns_of_the_risk_groups(name, tmp_path):
    run = fedsim.load(STORED / "runs" / name)
    assert all(len(run.table(file.removesuffix(".csv"))) for file in run.summary["tables"])
    page = fedsim.write_report([run], tmp_path).read_text("utf-8")
    assert f"{run.scores.auroc.item():.3f}" in page and "Treat risk_groups.csv" in page
    copy = fedsim.load(STORED / "north" / "models" / run.summary["study"])
    np.testing.assert_array_equal(copy.predict(STORED / "north.csv"), run.predict(STORED / "north.csv"))
