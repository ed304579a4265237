"""A damaged run gives the same bits or a clear message, and never another result."""

import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pandas as pd
import pytest

import fedsim
from fedsim import Explain, FedsimError
from fedsim.report import __main__ as report_command
from fedsim.study import source

DAMAGES = {
    "cut": lambda file: file.write_bytes((content := file.read_bytes())[: len(content) // 2]),
    "zeroed": lambda file: file.write_bytes(file.read_bytes()[:-24] + bytes(24)),
    "deleted": lambda file: file.unlink(),
}
EXPLAIN = Explain(rows=10, background=10, samples=10, floors=False)


def experiment(output, **settings):
    small = {"model": "logistic", "folds": 1, "rounds": 3, "central_epochs": 1, "clients": 2, "report": False}
    return fedsim.Experiment(**{**small, "explain": EXPLAIN, "output": output, **settings})


def files_of(folder):
    return sorted(each.relative_to(folder) for each in folder.rglob("[!.]*") if each.is_file())


def results(folder):
    return {file: (folder / file).read_bytes() for file in files_of(folder) if file.name != "summary.json"}


def readings(folder):
    """All that a user can read from a run; None where they get a message."""
    whole = ["scores", "history", "predictions", "shap", "assignments", "client_scores", "importance"]
    reads = [lambda run, name=name: run.table(name).to_json() for name in whole]
    reads += [lambda run, name=name: run.predict([[1] * 30], name=name).tolist() for name in ("MF", "MC")]
    for read in [*reads, lambda run: run.privacy]:
        try:
            yield read(fedsim.load(folder))
        except FedsimError as error:
            assert "run the study's command again" in str(error)
            yield None


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return fedsim.run(experiment(tmp_path_factory.mktemp("whole"))).folder


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_file_of_a_finished_run(finished, damage, tmp_path, capsys):
    copy, expected = shutil.copytree(finished, tmp_path / finished.name), list(readings(finished))
    for file in files_of(finished):
        DAMAGES[damage](copy / file)
        assert all(read in (None, right) for read, right in zip(readings(copy), expected, strict=True))
        fedsim.run(experiment(tmp_path))
        assert file.as_posix() in capsys.readouterr().err and results(copy) == results(finished)


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_file_of_an_unfinished_run(finished, damage, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.federation.loop.CHECKPOINT_SECONDS", 0)

    def interrupt(line):
        if (line["model"], line["round"]) == ("MF", 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedsim.run(experiment(tmp_path / "stopped", on_round=interrupt))
    stopped = tmp_path / "stopped" / finished.name
    assert any("checkpoint" in file.name for file in files_of(stopped))
    for place, file in enumerate(files_of(stopped)):
        copy = shutil.copytree(stopped, tmp_path / str(place) / finished.name)
        DAMAGES[damage](copy / file)
        assert results(fedsim.run(experiment(copy.parent)).folder) == results(finished)


def test_a_report_does_without_deleted_explanations_and_says_so(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / finished.name)
    (copy / "shap.parquet").unlink()
    page = fedsim.write_report([copy], copy).read_text("utf-8")
    assert "no longer has shap.parquet" in page and "was changed" not in page
    (copy / "scores.csv").write_text(pd.read_csv(finished / "scores.csv").to_csv(sep=";"))
    with pytest.raises(FedsimError, match=r"scores\.csv .*command again"):
        fedsim.write_report([copy], copy)


def test_a_copy_for_sharing_has_the_report_and_no_rows(finished, tmp_path, capsys):
    out = tmp_path / "copy"
    assert report_command.main([str(finished), "--share", str(out)]) == 0
    said, copy = capsys.readouterr().out, fedsim.load(out)
    assert not [file for file in files_of(out) if file.suffix in (".parquet", ".safetensors")]
    assert not list(out.glob("figures/*beeswarm*")) and list(out.glob("figures/*importance*"))
    assert not any("row_id" in pd.read_csv(file) for file in out.rglob("*.csv"))
    assert copy.scores.equals(fedsim.load(finished).scores)
    assert report_command.main([str(out)]) == 0 and capsys.readouterr().out == said
    for read in (lambda: copy.table("predictions"), copy.model):
        with pytest.raises(FedsimError, match="copy for sharing"):
            read()
    with pytest.raises(FedsimError, match="not an empty folder"):
        fedsim.share(finished, out)


def test_only_what_decides_results_changes_a_runs_id(tmp_path):
    root = shutil.copytree(source.ROOT, tmp_path / "fedsim", ignore=shutil.ignore_patterns("__pycache__"))
    command = [sys.executable, "-c", "from fedsim.study.source import fedsim_digest; print(fedsim_digest())"]

    def digest_after(file, line):
        (root / file).write_text((root / file).read_text("utf-8") + line, "utf-8")
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    digest_after("report/render/style.py", "\nWIDER = 1\n")
    assert digest_after("federation/loop.py", "\n# A comment.\n") == source.fedsim_digest()
    assert digest_after("federation/loop.py", "\nMORE = 1\n") != source.fedsim_digest()


def test_a_rerun_says_why(tmp_path, capsys):
    rows = pd.DataFrame({"x": [0.5, 1.5, 2.5, 4] * 10, "y": [0, 1] * 20})
    first = experiment(tmp_path, dataset=fedsim.Table(rows, "y", confirm="x"), explain=None, alone=False)
    fedsim.run(first)
    fedsim.run(replace(first, dataset=fedsim.Table(rows[1:], "y", confirm="x")))
    assert "the data" in capsys.readouterr().err.rpartition("Starting")[0].splitlines()[-1]


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_a_terminated_sweep_ends_its_workers(tmp_path):
    from filelock import FileLock

    (temporary := tmp_path / "tmp").mkdir()
    words = "-m seed=0,1 rounds=3000 explain=none hydra/launcher=joblib hydra.launcher.n_jobs=2"
    sweep = subprocess.Popen(
        [sys.executable, "-m", "fedsim", *words.split()],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.DEVNULL,
    )
    try:
        while len(started := list(tmp_path.glob("outputs/*/summary.json"))) < 2:
            assert sweep.poll() is None
            time.sleep(0.2)
        sweep.send_signal(signal.SIGTERM)
        assert sweep.wait(60) == 128 + signal.SIGTERM
    finally:
        sweep.kill()
    for summary in started:
        FileLock(summary.with_name(".lock")).acquire(timeout=30)
    assert not [
        each for each in tmp_path.rglob("*") if each.is_dir() and each.name.startswith(("fedsim", "."))
    ]
