"""tests/format1/run was stored by the first release, from synthetic rows. Never regenerate it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import fedsim
from fedsim.report.build import write_report
from fedsim.report.runs.selection import caveats
from fedsim.store.files import read_json, write_json
from fedsim.store.folder import write_summary

FIXTURE = Path(__file__).parents[1] / "format1"
CONTRACT = {
    "scores": "fold model accuracy f1_macro loss",
    "client_scores": "fold model client accuracy f1_macro loss",
    "predictions": "fold model row_id label probabilities",
    "history": "fold model round accuracy loss",
    "assignments": "fold row_id split client label",
    "shap": "fold scenario client row_id base_value output values",
    "agreement": "fold comparison metric mean median",
    "drift": "fold round comparison metric mean median",
}


@pytest.fixture(params=["stored", "new"])
def run(request, study):
    if request.param == "stored":
        return fedsim.load(FIXTURE / "run")
    return study(
        dataset=fedsim.Table(FIXTURE / "synthetic.csv", target="outcome", client_column="hospital"),
        privacy=fedsim.Privacy(epsilon=10),
        explain=fedsim.Explain(rows=8, every=2, floors=False),
        central_epochs=2,
    )


def test_a_run_holds_the_promised_files_and_models(run):
    for name, columns in CONTRACT.items():
        assert set(columns.split()) <= set(run.table(name).columns), name
    assert all(len(run.table(file.rpartition(".")[0])) for file in run.summary["tables"])
    assert len(run.table("shap")["values"][0]) == len(run.summary["features"])
    assert 9.8 <= run.privacy["epsilon_spent"] <= 10
    for name in ("MC", "MF"):
        stored = run.table("predictions").query("model == @name")
        predicted = run.predict(FIXTURE / "synthetic.csv", name=name)[stored.row_id]
        np.testing.assert_allclose(predicted, np.stack(stored.probabilities), atol=1e-5)


def test_the_stored_runs_report_can_be_built_again(tmp_path):
    run = fedsim.load(FIXTURE / "run")
    page = write_report([run], tmp_path).read_text(encoding="utf-8")
    assert f"{run.scores.set_index('model').accuracy['MF']:.1%}" in page


def test_the_first_releases_run_gains_the_later_keys_and_its_folder_stays_as_it_is(tmp_path, capsys):
    folder = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    run = fedsim.load(folder)
    settings = run.summary["settings"]
    assert (settings["split"], settings["threshold"], settings["attack"]["name"]) == ("random", 0.5, "none")
    assert settings["central_model"] == settings["model"]
    assert run.summary["data"]["for_new_rows"] == {"file": {"encoding": None, "delimiter": ","}}
    assert run.privacy["audit"]["fit"] is None
    copied = fedsim.load(fedsim.share(run, tmp_path / "copy")).summary["settings"]
    assert (copied["split"], copied["threshold"], copied["attack"]["name"]) == ("random", 0.5, "none")
    assert "was changed" not in capsys.readouterr().err
    for file in ("summary.json", "privacy.json"):
        assert (folder / file).read_bytes() == (FIXTURE / "run" / file).read_bytes()


def test_a_current_run_opens_as_it_was_stored(study):
    run = study(privacy=fedsim.Privacy(epsilon=10), explain=fedsim.Explain(rows=8, floors=False))
    assert run.summary == read_json(run.folder / "summary.json")
    assert run.privacy == read_json(run.folder / "privacy.json")


@pytest.mark.parametrize("edited", [False, True])
def test_the_upgrade_neither_hides_an_edit_nor_counts_as_one(tmp_path, edited):
    # Like a shared copy of the first release's run, this one has checksums and lacks the later keys.
    folder = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    write_summary(folder, read_json(folder / "summary.json") | {"checksums": {}})
    if edited:
        write_json(folder / "summary.json", read_json(folder / "summary.json") | {"warnings": []})
    assert bool(caveats([fedsim.load(folder)])) == edited


def test_a_summary_without_its_settings_is_refused_with_the_remedy(tmp_path):
    write_json(tmp_path / "summary.json", {"format": 1, "status": "complete"})
    with pytest.raises(fedsim.FedsimError, match=r"lacks 'settings'.*command again"):
        fedsim.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": 2}')
    with pytest.raises(fedsim.FedsimError, match="Upgrade fedsim"):
        fedsim.load(tmp_path)
