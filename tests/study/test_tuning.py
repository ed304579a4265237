"""Validation rows, the training loss, on_round, target_score, and the recipes of docs/tuning.md."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import log_loss

import fedsim
from fedsim.report.runs.scores import scoreboard
from fedsim.report.sections import strategies

PAGE = (Path(__file__).parents[2] / "docs/tuning.md").read_text("utf-8")
CANCER = load_breast_cancer(as_frame=True).data


def loss_on(run, split, name="MF"):
    rows = run.table("assignments").query(f"split == '{split}'")
    return log_loss(rows.label, run.predict(CANCER.iloc[rows.row_id], 0, name))


def test_validation_scores_are_those_of_rows_that_neither_train_nor_test(study):
    plain, run = study(), study(validation=0.25, central_epochs=2, patience=5, stop_on="test")
    rows, before = run.table("assignments"), plain.table("assignments")
    assert ((rows.split == "test") == (before.split == "test")).all()
    shares = rows.query("split != 'test'").groupby("label").split.agg(lambda own: (own != "train").mean())
    assert np.allclose(shares, 0.25, atol=0.01)
    scores = run.table("validation_scores").set_index("model")
    for name, [kept] in run.summary["kept_rounds"].items():
        in_history = run.history.query(f"model == '{name}' and round == {kept}").validation_loss.item()
        assert [scores.loss[name], in_history] == pytest.approx([loss_on(run, "validation", name)] * 2, 1e-4)
    assert plain.table("validation_scores") is None


def test_patience_keeps_its_own_tenth_and_says_so(study):
    run = study(validation=0.5, patience=2)
    assert run == study(patience=2) and "validation has no effect" in run.summary["notices"][0]


def test_the_training_loss_is_the_mean_over_all_rows_and_private_runs_have_none(study):
    still = fedsim.Optimizer(name="sgd", lr=1e-12)
    run = study(model="logistic", partition="nonuni", optimizer=still, rounds=1, central_epochs=1)
    assert run.history.train_loss.tolist() == pytest.approx([loss_on(run, "train")] * 2, 1e-4)
    lines = []
    private = study(privacy=fedsim.Privacy(epsilon=3), rounds=1, validation=0.2, on_round=lines.append)
    assert "train_loss" not in {*private.history, *lines[0]} and "validation_loss" in lines[0]
    assert any("validation scores" in each for each in private.privacy["not_covered"])


def test_on_round_gets_each_line_once_whether_computed_resumed_or_reused(study, monkeypatch):
    monkeypatch.setattr("fedsim.federation.loop.CHECKPOINT_SECONDS", 0)
    settings, early, resumed, reused = {"folds": 2, "central_epochs": 2}, [], [], []

    def interrupt(line, folder):
        early.append(line)
        assert not (folder / "history.csv").exists()
        if (line["fold"], line["model"], line["round"]) == (1, "MF", 2):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        study(**settings, on_round=interrupt)
    run = study(**settings, on_round=resumed.append)
    assert study(**settings, on_round=reused.append) == run
    stored = run.history.dropna(axis="columns", how="all")
    for lines in (resumed, reused):
        pd.testing.assert_frame_equal(pd.DataFrame(lines), stored, check_dtype=False)
    assert early == resumed[:-1]


def test_rounds_are_counted_up_to_the_target_score(study):
    run = study(dataset="digits", model="mlp", rounds=4, target_score=0.85)
    [table] = strategies.target_section(board := scoreboard([run])).blocks
    reached = run.history.query("accuracy >= 0.85")["round"].min()
    assert reached > 1 and table.numbers["rounds to target"].tolist() == [reached]
    strategies.set_target(list(board), 0.2)
    assert strategies.target_section(board).blocks[0].numbers["rounds to target"].tolist() == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation": 1.0}, "validation must be a number of at least 0 and below 1"),
        ({"validation": 1e-4}, "too few to hold 0.01% out"),
        ({"target_score": 85}, "a value of accuracy, must be a number of at least 0 and at most 1"),
        ({"on_round": lambda: None}, "called with one dict"),
        ({"on_round": 3}, "called with one dict"),
        ({"on_round": "nowhere.log"}, "no module 'nowhere'"),
    ],
)
def test_a_wrong_value_is_named(study, settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        study(**settings)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Saves a file of the page, and gives the words of the command that follows it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("A recipe used the network."))

    def save(name):
        content, command = re.search(rf"# {name}\n(.*?)```\s+```console\n(.*?)\n", PAGE, re.DOTALL).groups()
        Path(name).write_text(content, "utf-8")
        return shlex.split(command)

    return save


def test_the_optuna_recipe_prunes_and_finds_a_good_rate(recipe):
    pytest.importorskip("optuna")
    search = runpy.run_path(recipe("search.py")[1])["search"]
    assert {trial.state.name for trial in search.trials} == {"COMPLETE", "PRUNED"}
    [final] = Path("outputs").iterdir()
    assert fedsim.load(final).scores.accuracy.item() > 0.94


def test_the_tensorboard_recipe_writes_the_history(recipe):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    short = ["strategy=fedavg", "folds=1", "rounds=3", "central_epochs=0", "explain=none", "report=false"]
    run = fedsim.run(fedsim.compose([recipe("board.py")[-1], *short]))
    del sys.modules["board"]
    written = events.EventAccumulator(f"boards/{run.folder.name}").Reload().Scalars("train_loss/MF-fold0")
    assert [each.value for each in written] == pytest.approx(run.history.train_loss.tolist())


def test_the_mlflow_recipe_writes_the_history(recipe):
    command = recipe("track.py")
    mlflow = pytest.importorskip("mlflow")
    run = runpy.run_path(command[1])["run"]
    written = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "loss/MF-fold0")
    assert [each.value for each in written] == pytest.approx(run.history.query("model == 'MF'").loss.tolist())
