"""Runs the examples of docs/extending.md and the README's strategy, as a user would save and type them."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import fedsim
from fedsim.__main__ import main

ROOT = Path(__file__).parents[2]
SHORT = ["folds=1", "rounds=10", "central_epochs=0", "explain=none"]


@pytest.mark.parametrize(("page", "runs"), [("docs/extending.md", 13), ("README.md", 1)])
def test_the_examples_run(tmp_path, monkeypatch, page, runs):
    text = (ROOT / page).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    files = re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", text, re.DOTALL)
    for name, content in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")
    try:
        for command in re.findall(r"```console\n(.*?)\n```", text):
            words = shlex.split(command)
            if words[1] == "-m":
                monkeypatch.setattr(sys, "argv", ["fedsim", *words[3:], *SHORT])
                assert not main()
            else:
                runpy.run_path(words[1])
    finally:
        for name, _ in files:
            sys.modules.pop(Path(name).stem, None)
    stored = [fedsim.load(path.parent) for path in tmp_path.glob("outputs/*/summary.json")]
    assert len(stored) == runs
    assert all(run.scores.accuracy.min() > 0.8 for run in stored)


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    table = text[text.index("| Name | Is |") :]
    assert [name for name in fedsim.__all__ if f"`{name}" not in table or not getattr(fedsim, name)] == []
