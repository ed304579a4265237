"""The files that a report writes, and the command that writes them."""

import csv
import html
import re

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure as Canvas

from fedsim.report.__main__ import main
from fedsim.report.build import closing_summary, write_report
from fedsim.report.render.blocks import Figure
from fedsim.report.render.latex import escape, latex_table
from fedsim.report.render.page import draw
from fedsim.report.render.style import legend_below, safe_text


def text_of(page):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page.read_text("utf-8"), flags=re.S))


def test_users_text_stays_text_in_every_format(stored):
    names = ("<script>x</script>", r"$\nope$ 50%_a", "=SUM(A1)", "_hidden")
    run = stored(
        accuracy={"MF": 0.9, "MC": 0.9, "alone": 0.8},
        clients=names,
        classes=("_a$", "$<b>$"),
        summary={"warnings": ["<img src=x> gives the label away."]},
    )
    page = write_report([run], run.folder, workers=2)
    source = page.read_text("utf-8")
    assert not re.search(r"<script|<img src=x|https?:", re.sub(r"base64,[^\"]*", "", source))
    assert all(name in text_of(page) for name in names)
    assert source.index('id="findings"') < source.index('id="warnings"') < source.index("<table")
    with (run.folder / "tables/joining_gain.csv").open(encoding="utf-8") as file:
        assert "'=SUM(A1)" in [row["client"] for row in csv.DictReader(file)]
    assert r"\$\textbackslash{}nope\$ 50\%\_a" in (run.folder / "tables/joining_gain.tex").read_text("utf-8")
    figures = {path.stem for path in (run.folder / "figures").iterdir()}
    assert len(figures) == source.count("data:image/png") >= 4
    for name in figures:
        assert (run.folder / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (run.folder / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_legend_keeps_a_name_that_starts_with_an_underscore():
    canvas = Canvas(layout="constrained")
    canvas.subplots().plot([0, 1], label=safe_text("_site"))
    legend_below(canvas)
    assert canvas.legends[0].get_texts()[0].get_text().endswith("_site")


def test_latex_keeps_dashes_and_brackets_and_breaks_long_tables():
    assert escape("[a]--b\nε") == r"{[}a{]}-{}-b $\varepsilon$"
    assert "longtable" in latex_table("t", "c", ["a"], [["1"]] * 100)


def test_the_callers_matplotlib_neither_changes_nor_is_changed():
    from matplotlib import pyplot

    figure = Figure("f", "", lambda canvas: canvas.subplots().plot([1, 2]))
    plain = draw(figure)
    with matplotlib.rc_context({"lines.linewidth": 9, "text.usetex": True, "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy(), matplotlib.get_backend(auto_select=False), pyplot.get_fignums()
        assert draw(figure) == plain
        assert (
            matplotlib.rcParams.copy(),
            matplotlib.get_backend(auto_select=False),
            pyplot.get_fignums(),
        ) == before


def test_characters_that_the_font_lacks_are_noticed():
    assert draw(Figure("f", "", lambda canvas: canvas.suptitle("病院"))).lacks_glyphs


def test_a_rebuild_removes_its_own_stale_files_and_no_others(stored, tmp_path):
    out = tmp_path / "out"
    write_report([stored({"privacy.epsilon": 1})], out)
    (out / "tables/mine.csv").write_text("kept")
    assert (out / "tables/privacy_spent.csv").exists()
    write_report([stored()], out)
    assert not (out / "tables/privacy_spent.csv").exists()
    assert (out / "tables/mine.csv").read_text() == "kept"


def test_a_sweep_with_destroyed_models_prints_no_nan(stored, tmp_path):
    shape = {
        "classes": [f"c{at}" for at in range(62)],
        "clients": [str(at) for at in range(100)],
        "rows": 1240,
        "owners": np.arange(1240) // 2 % 100,
    }
    runs = [stored({"privacy.epsilon": epsilon}, accuracy=0.0, **shape) for epsilon in (0.01, "inf")]
    runs[0].history["loss"] = np.inf
    runs[0].scores["loss"] = np.nan
    runs.append(stored({"privacy.epsilon": "inf", "strategy": "FedAdam"}, seed=1, **shape))
    text = text_of(write_report(runs, tmp_path / "out")) + closing_summary(tmp_path / "out")
    assert "recommended ε: none" in text
    assert not re.search(r"\bnan\b", text, re.I)


def test_the_command_reports_on_a_folder_of_runs_and_lists_what_it_leaves_out(stored, capsys):
    old, _, new = stored(summary={"code": "01d"}), stored(summary={"code": "01d"}), stored(accuracy=0.75)
    (old.folder.parent / "run-1/summary.json").write_text("{")
    assert main([str(new.folder.parent)]) == 0
    printed = capsys.readouterr()
    assert "75.0%" in printed.out and "run-0" in printed.err and "run-1" in printed.err
    text = text_of(new.folder.parent / "report/report.html")
    assert "leaves out 1 run" in text and "cannot be read: 1" in text
    assert not (new.folder / "report.html").exists()


@pytest.mark.parametrize("mistake", ["missing", "empty", "overwrite", "damaged", "unwritable"])
def test_a_mistake_gets_one_message(stored, tmp_path, capsys, mistake):
    first, second = stored().folder, stored(seed=1).folder
    (second / "assignments.parquet").write_text("damaged")
    arguments, words = {
        "missing": ([tmp_path / "nowhere"], "is not a folder"),
        "empty": ([tmp_path], "holds no finished run"),
        "overwrite": ([first, second, "--out", first], "that run's own report"),
        "damaged": ([second], "assignments.parquet"),
        "unwritable": ([first, "--out", first / "scores.csv"], "Cannot write"),
    }[mistake]
    assert main(list(map(str, arguments))) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message
