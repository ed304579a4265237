"""Scores by held-out site, by period and by subgroup, each with a forest plot and their spread."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.parts import FEWEST_EVENTS, FEWEST_SHOWN, INFORMATIVE
from fedsim.report.findings.breakdown import Breakdown, breakdowns
from fedsim.report.findings.calibration import risks
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Shown, TableBlock, measured, tabulate
from fedsim.report.runs.scores import Scoreboard, tabled_metrics
from fedsim.report.sections.captions import score_intervals
from fedsim.report.words import MODELS, about
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import BIAS, EXCESS_RISK
from fedsim.types import CENTRAL, FEDERATED
from fedsim.wording import file_name

_MOST_DETAILED = 2
_MOST_DRAWN = 40


def sections(board: Scoreboard) -> list[Section]:
    """Build the sections on external validation, on the spread between sites, and on subgroups."""
    by_setting = [list(breakdowns(scored)) for scored in board.values()]
    kinds = {
        "External validation": (True, False),
        "Between sites": (False, False),
        "Subgroups": (False, True),
    }
    return [
        _section(
            title,
            [
                [one for one in of_setting if (one.external, one.is_column) == kind]
                for of_setting in by_setting
            ],
        )
        for title, kind in kinds.items()
    ]


def _section(title: str, settings: Sequence[Sequence[Breakdown]]) -> Section:
    """Build one of them, with figures for the first few settings."""
    findings: list[str] = []
    blocks: list[Block] = []
    for place, of_setting in enumerate(filter(None, settings)):
        detailed = place < _MOST_DETAILED
        for breakdown in of_setting:
            if detailed:
                findings.append(about(breakdown.group.label, breakdown.sentence))
            blocks += _pooled_table(breakdown)
            if breakdown.external or breakdown.is_column:  # Each site's own scores stand elsewhere.
                blocks += [*(_figure(breakdown) if detailed else ()), _table(breakdown, not detailed)]
    return Section(title, findings, blocks, upfront=title != "Between sites")


def _pooled_table(breakdown: Breakdown) -> Iterator[TableBlock]:
    """Tabulate the sites' mean discrimination and calibration, and what one more site can expect."""
    rows = [
        {"score": label, "sites": spread.sites, "mean": spread.mean, "SD between sites": spread.sd}
        | {"I²": Shown(spread.share, f"{spread.share:.0%}")}
        | {"a new site": spread.new_site if spread.new_site.has_interval else None}
        for label, spread in breakdown.pooled.items()
    ]
    caption = (
        "the sites' scores, pooled by random effects. The mean has its 95% interval, and a new site the 95% "
        "prediction interval for its true value. I² is the share of the sites' spread that is beyond chance."
    )
    if rows:
        label = breakdown.group.label
        yield tabulate(file_name("pooled_over_sites", label), about(label, caption), rows)


def _table(breakdown: Breakdown, collapsed: bool) -> TableBlock:
    """Tabulate each part's scores and calibration."""
    group = breakdown.group
    metrics = [metric for metric in tabled_metrics([group]) if metric in breakdown.scored.scores()]
    rows = []
    for part in breakdown.parts:
        about_part = {breakdown.by: part.name, "test rows": part.rows}
        if not part.scores:
            rows.append(about_part | {"caution": part.too_few})
        rows += [
            about_part
            | {"model": MODELS[model]}
            | {metric.label: measured(part.scores[model][metric]) for metric in metrics}
            | {
                "caution": part.too_few,
                risks(group).split()[0]: (breakdown.faults(part) if model == FEDERATED else ""),
            }
            for model in (FEDERATED, CENTRAL)
            if model in part.scores
        ]
    caption = (
        f"scores and calibration by {breakdown.by}. {score_intervals([group])} Under "
        f"{FEWEST_SHOWN} rows get no scores, and under {FEWEST_EVENTS} {INFORMATIVE[group.task]} stay out of "
        "the mean and the spread."
    )
    if group.at_sites and breakdown.is_column and group.owner is None and not group.noisy:
        caption += (
            " A site's rows are missing from a subgroup where too few of them have one of the outcomes."
        )
    return tabulate(file_name(breakdown.stem, group.label), about(group.label, caption), rows, collapsed)


def _figure(breakdown: Breakdown) -> Iterator[Figure]:
    """Build the forest plot of the parts that have enough rows."""
    if not (count := min(len(breakdown.judged), _MOST_DRAWN)):
        return
    left_out = len(breakdown.parts) - count
    caption = f"the federated model by {breakdown.by}, with the number of test rows and 95% intervals."
    if left_out:
        caption += f" {left_out:,} more, with fewer rows, are in the table."
    if breakdown.summary:
        caption += " The mean is by random effects."
    name = file_name(breakdown.stem, breakdown.group.label)
    size = (7.0, 1.0 + 0.22 * (count + len(breakdown.summary)))
    yield Figure(name, about(breakdown.group.label, caption), partial(_draw, breakdown=breakdown), size)


def _draw(canvas: Canvas, breakdown: Breakdown) -> None:
    """Draw each part's score, and how far its mean prediction is off."""
    parts, summary = breakdown.judged[:_MOST_DRAWN], breakdown.summary
    miss = BIAS if breakdown.group.task == "regression" else EXCESS_RISK
    layout = style.panels(canvas, 2, sharey=True)
    for axes, metric in zip(layout, (breakdown.metric, miss), strict=True):
        estimates = [part.scores[FEDERATED][metric].estimate() for part in parts]
        style.with_bars(
            axes, range(len(parts)), estimates, True, linestyle="", **style.model_style(FEDERATED)
        )
        axes.grid()
    if summary:
        places = range(len(parts), len(parts) + len(summary))
        shown = [
            estimate if math.isfinite(estimate.low) else Estimate(estimate.mean)
            for estimate in summary.values()
        ]
        style.with_bars(layout[0], places, shown, True, color=style.BLACK, marker="D", linestyle="")
    layout[0].set_xlabel(breakdown.metric.label)
    layout[1].axvline(0, color=style.GREY, linewidth=1)
    layout[1].set_xlabel("mean predicted less observed")
    names = [f"{style.safe_text(part.name, 28)} ({part.rows:,})" for part in parts]
    style.name_rows(layout, [*names, *summary])
