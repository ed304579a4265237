import html
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from flwr.server.strategy import FedAvg

import fedsim

TABLE = Path(__file__).parents[1] / "format1" / "synthetic.csv"


class Breaks(FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        raise ValueError("<b>no luck</b>")


@pytest.fixture
def no_figures(monkeypatch):
    from fedsim.report.render import page

    monkeypatch.setattr(
        page, "draw", lambda *_: type("Drawn", (), {"png": b"", "pdf": b"", "lacks_glyphs": 0})
    )


def test_run_all_gives_each_experiment_its_run_and_shows_a_table_once(quick, tmp_path, capsys):
    base = quick(dataset=fedsim.Table(TABLE, target="outcome"), alone=False, report=False)
    runs = fedsim.run_all(iter([replace(base, seed=1), base, replace(base, seed=1, workers=1)]))
    assert [run.summary["settings"]["seed"] for run in runs] == [1, 0, 1] and runs[0] == runs[2]
    assert capsys.readouterr().err.count("Read as") == 1
    assert runs[1].history.equals(fedsim.run(replace(base, output=tmp_path / "apart")).history)


def test_a_failed_run_stops_no_other_and_heads_the_report(quick, tmp_path, no_figures):
    with pytest.raises(
        fedsim.FedsimError, match=r"1 of 2 runs failed:\n.*experiments\[0\].*no luck"
    ) as raised:
        fedsim.run_all([quick(strategy=Breaks, report=False), quick(report=False)])
    assert len(raised.value.runs) == 1
    page = fedsim.write_report([tmp_path / "outputs"], str(tmp_path / "paper")).read_text("utf-8")
    assert 0 < page.index(html.escape("ValueError: <b>no luck</b>")) < page.index('id="findings"')
    assert 'id="failed"' not in fedsim.write_report(raised.value.runs, tmp_path / "paper").read_text("utf-8")


def test_mistakes_are_named_before_any_run(quick, tmp_path):
    for call, message in [
        (lambda: fedsim.run_all([quick(), quick(clients=9999)]), r"experiments\[1\]"),
        (lambda: fedsim.run_all([quick(), "rounds=3"]), "Give a fedsim.Experiment"),
        (lambda: fedsim.run_all(quick()), "list of experiments"),
        (lambda: fedsim.run_all(iter(quick, None)), "limit of 10,000 runs"),
        (lambda: fedsim.write_report([], tmp_path), "at least one run"),
        (lambda: fedsim.write_report([quick()], tmp_path), "runs or their folders"),
    ]:
        with pytest.raises(fedsim.FedsimError, match=message):
            call()
    assert not list(tmp_path.iterdir())


# The sweep's own launcher and folder, around studies that only hold a lock.
ENDLESS = """
import sys, time, types
from pathlib import Path
from filelock import FileLock
from fedsim.study import sweep
from fedsim.cli.config_files import ConfigFiles
from fedsim.cli.launcher import chosen_launcher

def hold(studies, scratch, started, index):
    from fedsim.runtime.lifetime import remove_if_orphaned
    remove_if_orphaned(scratch)
    with FileLock(f"{index}.lock"):
        Path(f"{index}.started").touch()
        time.sleep(60)

studies = [sweep._Checked("", sweep.Experiment(), Path(name), False) for name in "ab"]
sweep._check, sweep._run = lambda _: studies, hold
words = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
sweep.run_sweep(studies, chosen_launcher(ConfigFiles(None), words, sweep=True))
"""


def soon(condition):
    deadline = time.monotonic() + 50
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_sweeps_workers_end_with_it_and_leave_no_folder(tmp_path, name):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    environment = os.environ | {"TMPDIR": str(temporary), "JOBLIB_TEMP_FOLDER": str(temporary)}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], cwd=tmp_path, env=environment) as sweep:
        soon(lambda: len(list(tmp_path.glob("*.started"))) == 2 or sweep.poll() is not None)
        assert list(temporary.glob("fedsim-*"))
        sweep.send_signal(getattr(signal, name))
        assert sweep.wait(30) == {"SIGTERM": 143, "SIGKILL": -9}[name]
    for index in range(2):
        FileLock(tmp_path / f"{index}.lock").acquire(timeout=15).lock.release()
    soon(lambda: not list(temporary.iterdir()))
