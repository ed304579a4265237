"""The section on joining: each client's local-only model beside the federated and central ones."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fedsim.analyses.scores.parts import FEWEST_EVENTS, FEWEST_SHOWN, INFORMATIVE, Part
from fedsim.analyses.scores.score import Score
from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.calibration import risks
from fedsim.report.findings.comparison import compare
from fedsim.report.findings.joining import Gains, gains, joining_from, sweeps
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, Text
from fedsim.report.render.tabulate import Shown, signed, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, tabled_metrics
from fedsim.report.sections import joining_figures
from fedsim.report.words import MODELS, about, interval
from fedsim.tasks.metrics import OBSERVED
from fedsim.types import FEDERATED, LOCAL_ONLY
from fedsim.wording import counted, file_name, listed

_TITLE = "Each client"
_MOST_DETAILED = 2
_MOST_NAMED = 40
_MOST_PANELS = 8
_METHOD = "Intervals are 95%, from resampling the client's test rows."
_TOGETHER = (
    "Intervals of the gain are widened so that they hold together at 95%, over all clients and settings."
)


def section(board: Scoreboard) -> Section:
    """Build the section that sets each client's own model beside the federated one."""
    by_group, series = gains(board), sweeps(board)
    if not by_group:
        return Section(_TITLE)
    # In a sweep, the least noisy run shows what joining can give.
    swept = {group for _, groups in series for group in groups[:-1]}
    detailed = [group for group in by_group if group not in swept][:_MOST_DETAILED]
    blocks: list[Block] = [
        Text(
            "Each client also trained by itself, without noise. All models are scored on the client's own "
            f"test rows, and clients are listed from the largest down. One with under {FEWEST_EVENTS} "
            f"{INFORMATIVE[detailed[0].task]} gets no verdict, and one with under {FEWEST_SHOWN} test rows "
            "in all no scores."
        )
    ]
    findings = [about(group.label, remark) for group in detailed for remark in _remarks(by_group[group])]
    for group in detailed:
        blocks += _figures(by_group[group])
    blocks.append(_gains(list(by_group.values())))
    for label, groups in series:
        blocks += _sweep_blocks(label, [by_group[group] for group in groups])
    for label, groups in series[:_MOST_DETAILED]:
        findings.append(about(label, _sweep_finding([by_group[group] for group in groups])))
    blocks += [
        client_scores(group, setting.scored.sites, group not in detailed)
        for group, setting in by_group.items()
    ]
    return Section(_TITLE, findings, blocks, upfront=True, questions=("joining",))


def _remarks(setting: Gains) -> list[str]:
    """Word what the verdicts leave out: risks that are off, and how many clients are ahead."""
    faults = {site.who: fault for site in setting.scored.sites if (fault := setting.faults(site))}
    where = listed([f"{fault} at {who}" for who, fault in faults.items()])
    if len(faults) > _MOST_DETAILED:
        where = f"off at {listed(list(faults), 5)}; the table of gains says how"
    remarks = [f"the federated model's {risks(setting.scored.group)} are {where}."] if faults else []
    means = [
        setting.metric.sign * mean
        for gain in setting.of.values()
        if not math.isnan(mean := gain.estimate.mean)
    ]
    if len(means) > _MOST_PANELS:  # Many small clients can all be undecided, and yet nearly all ahead.
        ahead = sum(mean > 0 for mean in means)
        remarks.insert(
            0,
            f"joining gives the better score at {ahead:,} of the {len(means):,} clients that have one, "
            "counting leads that may be chance.",
        )
    return remarks


def _gains(settings: Sequence[Gains]) -> TableBlock:
    """Tabulate every client's gain from joining."""
    rows = []
    for setting in settings:
        group = setting.scored.group
        others = [
            metric for metric in tabled_metrics([group]) if metric.guess and metric is not setting.metric
        ]
        for site in setting.scored.sites:
            main_gain = setting.of[site.name]
            row: dict[str, Any] = {"setting": group.label, "client": site.name, "test rows": site.rows}
            row |= {
                "verdict": main_gain.verdict.value,
                f"gain in {setting.metric.label}": signed(main_gain.estimate, setting.metric.in_units),
            }
            for metric in others:
                row[f"gain in {metric.label}"] = math.nan
                if site.has(metric):
                    gain = compare(site.scores[FEDERATED][metric], site.scores[LOCAL_ONLY][metric])
                    row[f"gain in {metric.label}"] = signed(gain.estimate, metric.in_units)
            rows.append(
                {
                    **row,
                    "caution": site.obstacle,
                    f"federated {'predictions' if group.task == 'regression' else 'risks'}": setting.faults(
                        site
                    ),
                }
            )
    caption = (
        "The gain from joining: federated less alone, on the same rows. For a loss, error or Brier score, "
        f"less is better. The first gain decides. {_METHOD} The first is widened for the number of clients "
        "and settings."
    )
    return tabulate("joining_gain", caption, rows)


def client_scores(group: Group, sites: Sequence[Part], collapsed: bool) -> TableBlock:
    """Tabulate every client's scores under each model."""
    two = len(group.classes) == 2
    rows = [
        {
            "client": site.name,
            "model": MODELS.get(model, model.label),
            **{
                metric.label: score.value if metric is OBSERVED else _shown(score)
                for metric, score in scores.items()
                if group.has_risks or not metric.two_classes
            },
        }
        for site in sites
        for model, scores in site.scores.items()
    ]
    caption = f"each client's scores. {_METHOD} A dash marks a score that the client's rows leave undefined."
    if two:
        caption += (
            f" The positive class is “{group.classes[1]}”, from a probability of "
            f"{group.settings['threshold']:g}."
        )
    if hidden := [site.who for site in sites if not site.scores]:
        caption += f" Too few rows to show: {listed(hidden)}."
    return tabulate(file_name("client_scores", group.label), about(group.label, caption), rows, collapsed)


def _shown(score: Score) -> Shown:
    """Show a score with its interval, and no SD."""
    estimate = score.estimate()
    return Shown(estimate, interval(estimate, in_units=score.metric.in_units))


def _epsilon(value: float) -> str:
    """Format an ε; NaN is "none"."""
    return "none" if math.isnan(value) else epsilon_text(value)


def _sweep_finding(series: Sequence[Gains]) -> str:
    """Word from which ε on each client clearly gains."""
    by_start: dict[str, list[str]] = {}
    for site in series[-1].scored.sites:
        start = _epsilon(joining_from(series, site)[1])
        by_start.setdefault(start, []).append(site.who)
    words = {"none": "at no ε tried", "∞": "only without noise"}
    parts = [
        f"{words.get(start, f'from ε = {start}')} for {listed(names, 4)}" for start, names in by_start.items()
    ]
    return f"joining is shown to beat training alone {'; '.join(parts)}."


def _sweep_blocks(label: str, series: Sequence[Gains]) -> list[Block]:
    """Build the table and the figure of the gains over ε."""
    sites, rows = series[-1].scored.sites, []
    for site in sites:
        ahead, sure = map(_epsilon, joining_from(series, site))
        rows.append(
            {
                "client": site.name,
                "ahead on average from ε": ahead,
                "clearly ahead from ε": sure,
                "caution": site.obstacle,
            }
        )
    tried = listed([epsilon_text(setting.scored.group.epsilon) for setting in series], 20)
    caption = (
        f"the smallest ε, of {tried}, at "
        f"which joining beats training alone in {series[-1].metric.label}. “On average”: it is ahead there "
        "and at every larger ε. “Clearly”: its whole interval is too."
    )
    blocks: list[Block] = [tabulate(file_name("joining_epsilon", label), about(label, caption), rows)]
    if shown := [site for site in sites if not site.obstacle][:_MOST_PANELS]:
        caption = about(label, f"the gain from joining at each ε{_part(shown, sites)}. {_TOGETHER}")
        draw = partial(joining_figures.draw_by_epsilon, series=series, sites=shown)
        blocks.append(
            Figure(
                file_name("joining_by_epsilon", label), caption, draw, style.panels_size(len(shown), 4, 1.9)
            )
        )
    return blocks


def _part(shown: Sequence[Part], sites: Sequence[Part]) -> str:
    """Tell a caption that only the largest clients are drawn; empty if all are."""
    part = (
        f", for the {len(shown)} largest with enough rows, of {counted(len(sites), 'client')} (the tables "
        "have all)"
    )
    return part if len(shown) < len(sites) else ""


def _figures(setting: Gains) -> list[Figure]:
    """Build the figures of the clients' scores and of their calibration."""
    label, sites = setting.scored.group.label, setting.scored.sites
    if len(sites) <= _MOST_NAMED:
        draw, size = joining_figures.draw_named, (7.0, 1.2 + (0.36 if len(sites) < 12 else 0.2) * len(sites))
        caption = "every client, with its number of test rows."
    else:
        draw, size = joining_figures.draw_many, (7.0, 3.2)
        caption = f"a point for each of {counted(len(sites), 'client')}."
    if len(sites) <= _MOST_NAMED:
        caption += f" A client with too little for a verdict has no interval. {_TOGETHER}"
    if missing := sum(math.isnan(gain.estimate.mean) for gain in setting.of.values()):
        caption += f" The gain is undefined for {missing:,} of them, which the table of gains names."
    figures = [
        Figure(file_name("client_scores", label), about(label, caption), partial(draw, gains=setting), size)
    ]
    if shown := [site for site in sites if site.calibration.get(FEDERATED)][:_MOST_PANELS]:
        caption = (
            f"calibration{_part(shown, sites)}: observed against predicted {risks(setting.scored.group)}, in "
            "bins of equal size, with 95% intervals for the federated model. A calibrated model follows the "
            "diagonal."
        )
        panels = partial(joining_figures.draw_calibration, sites=shown)
        figures.append(
            Figure(
                file_name("calibration", label),
                about(label, caption),
                panels,
                style.panels_size(len(shown), 4, 1.9),
            )
        )
    return figures
