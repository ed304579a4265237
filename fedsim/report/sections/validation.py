"""Scores by held-out site, by period and by subgroup, each with a forest plot and their spread."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.parts import FEWEST_EVENTS, FEWEST_SHOWN, INFORMATIVE
from fedsim.report.findings.breakdown import Breakdown, breakdowns
from fedsim.report.findings.calibration import risks
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock
from fedsim.report.render.tabulate import measured, tabulate
from fedsim.report.runs.scores import Scoreboard, tabled_metrics
from fedsim.report.words import MODELS, about
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import BIAS, EXCESS_RISK
from fedsim.types import CENTRAL, FEDERATED
from fedsim.wording import file_name

_MOST_DETAILED = 2
_MOST_DRAWN = 40


def sections(board: Scoreboard) -> list[Section]:
    found = [list(breakdowns(scored)) for scored in board.values()]
    return [
        _section(title, [[each for each in own if each.external == external] for own in found])
        for title, external in (("External validation", True), ("Subgroups", False))
    ]


def _section(title: str, settings: Sequence[Sequence[Breakdown]]) -> Section:
    findings: list[str] = []
    blocks: list[Block] = []
    for place, own in enumerate(filter(None, settings)):
        detailed = place < _MOST_DETAILED
        for each in own:
            findings += [about(each.group.label, each.sentence)] * detailed
            blocks += [*(_figure(each) if detailed else ()), _table(each, not detailed)]
    return Section(title, findings, blocks, upfront=True)


def _table(found: Breakdown, collapsed: bool) -> TableBlock:
    group, metrics = found.group, tabled_metrics([found.group])
    rows = []
    for part in found.parts:
        about_part = {found.by: part.name, "test rows": part.rows}
        rows += [about_part | {"caution": part.too_few}] * (not part.scores)
        rows += [
            about_part
            | {"model": MODELS[model]}
            | {metric.label: measured(part.scores[model][metric]) for metric in metrics}
            | {"caution": part.too_few, risks(group).split()[0]: found.faults(part) * (model == FEDERATED)}
            for model in (FEDERATED, CENTRAL)
            if model in part.scores
        ]
    caption = (
        f"scores and calibration by {found.by}. Intervals are 95%, from resampling the test rows. Under "
        f"{FEWEST_SHOWN} rows get no scores, and under {FEWEST_EVENTS} {INFORMATIVE[group.task]} stay out of "
        "the mean and the spread."
    )
    return tabulate(file_name(found.stem, group.label), about(group.label, caption), rows, collapsed)


def _figure(found: Breakdown) -> Iterator[Figure]:
    if not (count := min(len(found.judged), _MOST_DRAWN)):
        return
    left_out = len(found.parts) - count
    caption = (
        f"the federated model by {found.by}, with the number of test rows and 95% intervals."
        + f" {left_out:,} more, with fewer rows, are in the table." * bool(left_out)
        + " The mean is by random effects." * bool(found.summary)
    )
    name, size = file_name(found.stem, found.group.label), (7.0, 1.0 + 0.22 * (count + len(found.summary)))
    yield Figure(name, about(found.group.label, caption), partial(_draw, found=found), size)


def _draw(canvas: Canvas, found: Breakdown) -> None:
    parts, summary = found.judged[:_MOST_DRAWN], found.summary
    miss = BIAS if found.group.task == "regression" else EXCESS_RISK
    layout = style.panels(canvas, 2, sharey=True)
    for axes, metric in zip(layout, (found.metric, miss), strict=True):
        estimates = [part.scores[FEDERATED][metric].estimate() for part in parts]
        style.with_bars(
            axes, range(len(parts)), estimates, True, linestyle="", **style.model_style(FEDERATED)
        )
        axes.grid()
    if summary:
        places = range(len(parts), len(parts) + len(summary))
        shown = [each if math.isfinite(each.low) else Estimate(each.mean) for each in summary.values()]
        style.with_bars(layout[0], places, shown, True, color=style.BLACK, marker="D", linestyle="")
    layout[0].set_xlabel(found.metric.label)
    layout[1].axvline(0, color=style.GREY, linewidth=1)
    layout[1].set_xlabel("mean predicted less observed")
    names = [f"{style.safe_text(part.name, 28)} ({part.rows:,})" for part in parts]
    style.name_rows(layout, [*names, *summary])
