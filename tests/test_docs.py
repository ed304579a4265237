"""The manual's links lead somewhere, and its tutorials run."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import fedsim
from fedsim.__main__ import main
from fedsim.sites.hub.command import main as hub
from fedsim.sites.site.command import main as site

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


def commands(page):
    text = (ROOT / "docs" / page).read_text("utf-8").replace("\\\n", "")
    blocks = re.findall(r"```console\n(.*?)\n```", text, re.DOTALL)
    return [line.strip() for block in blocks for line in block.splitlines()]


@pytest.mark.parametrize(("page", "count", "accuracy"), [("tutorial.md", 10, 0.85), ("joining.md", 5, 0.7)])
def test_the_simulations_of_a_tutorial_run(tmp_path, monkeypatch, page, count, accuracy):
    monkeypatch.chdir(ROOT)
    short = [f"output={tmp_path}", "folds=1", "explain=none", "report=false"]
    for command in commands(page):
        monkeypatch.setattr(sys, "argv", ["fedsim", *shlex.split(command)[3:], *short])
        assert not main()
    runs = [fedsim.load(path.parent) for path in tmp_path.glob("*/summary.json")]
    assert len(runs) == count
    assert max(run.scores.query("model == 'MF'").accuracy.min() for run in runs) > accuracy


def test_sites_with_the_default_policy_approve_the_tutorials_study(tmp_path, monkeypatch, capsys):
    """Runs the commands up to `serve`. tests/sites/ takes such studies over the link."""
    monkeypatch.chdir(tmp_path)
    make, enter, *rest = commands("tutorial-sites.md")
    monkeypatch.setattr(sys, "argv", shlex.split(make)[1:])
    runpy.run_path(str(ROOT / sys.argv[0]), run_name="__main__")
    monkeypatch.chdir(enter.removeprefix("cd "))
    printed = ""
    for line in rest:
        if " serve " in line:
            break
        if not line.startswith("python"):
            continue
        if fingerprint := re.search(r"fingerprint is ([\w-]+)", printed):
            line = line.replace("FINGERPRINT", fingerprint[1])
        for name in ["north", "south", "east", "west"] if "$site" in line else [""]:
            _, _, program, *words = shlex.split(line.replace("$site", name))
            assert {"fedsim.hub": hub, "fedsim.site": site}[program](words) == 0, capsys.readouterr().err
            printed += capsys.readouterr().out
    assert printed.count("Approved study") == printed.count("You have confirmed these keys") == 4
    [plan] = re.findall(r"Planned .*\n.*\n", printed)
    assert plan in (ROOT / "docs/tutorial-sites.md").read_text("utf-8")


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_developer_is_sent_to_exist(page):
    named = set(re.findall(r"`((?:[a-z_]+/)+(?:[a-z_]+\.(?:py|yaml|md))?)`", prose(ROOT / page)))
    assert len(named) > 10
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "fedsim" / name).exists())] == []
