"""tests/format1/run was stored by the first release, from synthetic rows. Never regenerate it."""

from pathlib import Path

import numpy as np
import pytest

import fedsim
from fedsim.report.build import write_report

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


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": 2}')
    with pytest.raises(fedsim.FedsimError, match="Upgrade fedsim"):
        fedsim.load(tmp_path)
