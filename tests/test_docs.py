"""The manual's links lead somewhere, and its tutorial runs."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import fedsim
from fedsim.__main__ import main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_names_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in readme] == []


def test_the_tutorials_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    short = [f"output={tmp_path}", "folds=1", "explain=none", "report=false"]
    text = (ROOT / "docs/tutorial.md").read_text("utf-8").replace("\\\n", "")
    for command in re.findall(r"```console\n(.*?)\n```", text):
        monkeypatch.setattr(sys, "argv", ["fedsim", *shlex.split(command)[3:], *short])
        assert not main()
    runs = [fedsim.load(path.parent) for path in tmp_path.glob("*/summary.json")]
    assert len(runs) == 6
    assert all(run.scores.auroc.min() > 0.65 for run in runs)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_developer_is_sent_to_exist(page):
    named = set(re.findall(r"`((?:[a-z_]+/)+(?:[a-z_]+\.(?:py|yaml|md))?)`", prose(ROOT / page)))
    assert len(named) > 10
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "fedsim" / name).exists())] == []
