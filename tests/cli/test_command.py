import json
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import fedsim
from fedsim.__main__ import main
from fedsim.cli.composer import Composer

SHORT = ["folds=1", "rounds=2", "local_epochs=1", "central_epochs=0", "explain=none", "workers=1"]
RULES = """
from flwr.server.strategy import FedAvg

class Fails(FedAvg):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def aggregate_fit(self, server_round, results, failures):
        if self.how == "bug":
            return 1 / 0
        if self.how == "interrupt":
            raise KeyboardInterrupt
        print("chatter")
        return super().aggregate_fit(server_round, results, failures)
"""
FAILS = [*SHORT, "strategy._target_=failing_rules.Fails"]


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("failing_rules.py").write_text(RULES)
    yield
    sys.modules.pop("failing_rules", None)


def stored_runs():
    summaries = sorted(Path("outputs").glob("*/summary.json"))
    return [each.parent for each in summaries if json.loads(each.read_text("utf-8"))["status"] == "complete"]


def reported(out):
    return Path(out.splitlines()[-1].removeprefix("Report: "))


def test_one_run_prints_its_summary_and_leaves_only_its_folder(capsys):
    assert main([*FAILS, "+strategy.how=fine"]) == 0
    out, err = capsys.readouterr()
    assert reported(out).is_file() and [reported(out).parent.resolve()] == [
        each.resolve() for each in stored_runs()
    ]
    assert "chatter" in err and "chatter" not in out
    assert {each.name for each in Path().iterdir()} - {"__pycache__"} == {"outputs", "failing_rules.py"}


@pytest.mark.parametrize(
    ("words", "answer", "needed"),
    [
        ("--help", "usage:", ""),
        ("--cfg job", "rounds: auto", ""),
        ("rounds=x", "rounds must be", ""),
        ("+experiment=x", "no preset", ""),
        ("-m privacy.epsilon=1,-1", "privacy.epsilon must be", ""),
        ("partition=nonuni partition.alpha_class=-1", "alpha_class must be", ""),
        ("model.dropout=2", "model.dropout must be", ""),
        ("+model.hiden=[3]", "Did you mean 'hidden'", ""),
        ("start=absent", "Cannot read start", ""),
        ("+hooks.mine._target_=absent.Hook", "no module 'absent'", ""),
        ("explain.private_importance=true", "give privacy.epsilon", ""),
        ("clients=99999", "too many", "pandas"),
        ("dataset=digits model=mnist_cnn", "at least 16 x 16", "pandas"),
        ("engine=ray ray_address=head", "HOST:PORT", "flwr"),
        ("+strategy.fraction_fat=1", "Did you mean 'fraction_fit'", "flwr"),
        ("strategy=median privacy.epsilon=1 privacy.trust=central", "each client's update", "flwr"),
    ],
)
def test_help_and_mistakes_answer_without_the_slow_imports(words, answer, needed):
    script = "import sys; from fedsim.__main__ import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert answer in done.stdout + done.stderr
    assert {"torch", "flwr", "pandas", "sklearn", "matplotlib"} & set(done.stdout.split()) <= {needed}


def test_a_plain_study_of_a_table_and_its_report_import_nothing_slow_that_they_do_not_use(tmp_path):
    table = Path(__file__).parents[2] / "examples/synthetic_patients.csv"
    script = (
        "import sys; from fedsim.__main__ import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    )
    words = ["dataset=table", f"dataset.path={table}", "dataset.target=outcome", f"output={tmp_path}"]
    command = [sys.executable, "-c", script, *words, "folds=1", "rounds=2", "alone=false", "explain=none"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"scipy.stats", "shap", "opacus", "dp_accounting"} & set(done.stdout.split())


def test_a_report_that_was_left_out_is_drawn_later_without_training(capsys):
    assert main([*SHORT, "report=false"]) == 0
    (folder,) = stored_runs()
    scores, place = capsys.readouterr().out.splitlines()
    assert f"{fedsim.load(folder).scores.accuracy.item():.1%}" in scores and place == f"Run: {folder}"
    assert not (folder / "report.html").exists()
    written = (folder / "scores.csv").stat().st_mtime_ns
    assert main(SHORT) == 0
    assert reported(capsys.readouterr().out) == folder / "report.html" and (folder / "report.html").is_file()
    assert stored_runs() == [folder] and (folder / "scores.csv").stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--multi"], "Did you mean '--multirun'"),
        (["--config-dir"], "expected one argument"),
        (["--config-dir", "nowhere"], "is not a folder"),
        (["hydra/launcher=joblib"], "add -m"),
        (["strategy._target_=failing_rules.Fail"], "Did you mean 'Fails'"),
        (["dataset=table", "dataset.path=não há.csv", "dataset.target=y"], "não há.csv"),
        (["-m", *SHORT, "clients=2,100000"], "clients=100000"),
    ],
)
def test_a_mistake_gets_one_message_before_any_training(words, message, capsys):
    assert main(words) != 0
    out, err = capsys.readouterr()
    assert out == "" and message in err and err.count("Error: ") == 1 and "Traceback" not in err
    assert not list(Path().rglob("*.safetensors"))


def test_a_file_that_a_plug_in_left_open_is_flushed():
    Path("logged.py").write_text(
        "LOG = open('log.txt', 'w')\nLOG.write('kept')\ndef hook(model, rows, request, generator): pass\n"
    )
    words = [*SHORT, "+hooks.mine._target_=logged.hook", "report=false"]
    subprocess.run([sys.executable, "-m", "fedsim", *words], capture_output=True, check=True)
    assert Path("log.txt").read_text() == "kept"


def test_cfg_prints_the_settings_wherever_the_flag_stands(capsys):
    assert main(["seed=4", "--cfg", "job", "rounds=7"]) == 0
    assert {"seed: 4", "rounds: 7"} <= set(capsys.readouterr().out.splitlines())


def test_an_error_in_the_users_code_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError) as raised:
        main([*FAILS, "+strategy.how=bug"])
    assert raised.traceback[-1].name == "aggregate_fit"


def test_ctrl_c_ends_a_sweep_and_says_how_to_resume(capsys):
    assert main(["-m", *FAILS, "+strategy.how=interrupt,fine"]) == 130
    assert "run the same command again" in capsys.readouterr().err and not stored_runs()


def test_a_sweep_runs_equal_combinations_once_and_is_not_repeated(capsys, monkeypatch):
    from fedsim.study import sweep

    held, prepare = [], sweep.prepare

    def watched(experiment):
        assert not any(study() for study in held), "a sweep must let go of each run's data"
        study = prepare(experiment)
        held.append(weakref.ref(study))
        return study

    monkeypatch.setattr(sweep, "prepare", watched)
    words = ["-m", *SHORT, "privacy=none", "privacy.epsilon=1,10", "seed=0,1", "report=false"]
    assert main(words) == 0
    out, err = capsys.readouterr()
    assert len(stored_runs()) == 2 and "Sweep of 2 runs" in err and "left." in err
    assert reported(out).is_file() and reported(out).parent.parent.name == "outputs"
    assert reported(out).parent.name not in [run.name for run in stored_runs()]

    written = [(run / "scores.csv").stat().st_mtime_ns for run in stored_runs()]
    assert main(words) == 0
    assert capsys.readouterr().out == out
    assert [(run / "scores.csv").stat().st_mtime_ns for run in stored_runs()] == written


def test_a_failed_run_is_listed_and_does_not_stop_the_others(capsys):
    assert main(["-m", *FAILS, "+strategy.how=bug,fine"]) == 1
    out, err = capsys.readouterr()
    assert "1 of 2 runs failed" in out and "+strategy.how=bug: ZeroDivisionError" in out
    assert "in aggregate_fit" in err and len(stored_runs()) == 1 and reported(out).is_file()


def test_joblib_spreads_a_sweep_with_the_same_results():
    words = ["-m", *FAILS, "+strategy.how=bug,fine", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    done = subprocess.run([sys.executable, "-m", "fedsim", *words], capture_output=True, text=True)
    assert done.returncode == 1 and "1 of 2 runs failed" in done.stdout, done.stderr
    assert "chatter" not in done.stdout
    assert {each.name for each in Path().iterdir()} - {"__pycache__"} == {"outputs", "failing_rules.py"}
    (spread,) = stored_runs()
    alone = fedsim.run(fedsim.compose([*FAILS, "+strategy.how=fine", "output=alone"]))
    assert alone.folder.name == spread.name and alone.history.equals(fedsim.load(spread).history)


@pytest.mark.parametrize("strategy", Composer().files.options("strategy"))
def test_each_stock_strategy_learns_digits(strategy):
    words = [
        "dataset=digits",
        f"strategy={strategy}",
        "folds=1",
        "central_epochs=0",
        "explain=none",
        "rounds=20",
    ]
    run = fedsim.run(fedsim.compose([*words, "report=false"]))
    assert run.scores.accuracy.item() > 0.9


@pytest.mark.parametrize("preset", Composer().files.options("experiment"))
def test_each_preset_passes_every_check(preset, real_data):
    from fedsim.study.run import prepare

    assert not prepare(fedsim.compose([f"+experiment={preset}"])).finished
