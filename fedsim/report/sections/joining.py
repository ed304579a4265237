"""The section on joining: each client's local-only model beside the federated and central ones."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.bootstrap import guessing_metrics
from fedsim.analyses.scores.parts import FEWEST_EVENTS, FEWEST_SHOWN, INFORMATIVE, Part
from fedsim.analyses.scores.score import Score
from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.calibration import risks
from fedsim.report.findings.finding import Answer, compare
from fedsim.report.findings.joining import ALL, Gains, gains, joining_from, sweeps
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Shown, TableBlock, Text, signed, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, tabled_metrics
from fedsim.report.sections.captions import score_intervals
from fedsim.report.sections.curves import RARE
from fedsim.report.words import MODELS, about, interval
from fedsim.stats.intervals import proportion
from fedsim.tasks.metrics import MEAN_RISK, OBSERVED
from fedsim.types import FEDERATED, LOCAL_ONLY
from fedsim.wording import counted, file_name, listed

_TITLE = "Each client"
_MOST_DETAILED = 2
_MOST_NAMED = 40
_MOST_PANELS = 8
_METHOD = "Intervals are 95%, from resampling the client's test rows."
_TOGETHER = "Intervals are 95%. A verdict needs more, since it allows for the number of clients and settings."
_SHRUNKEN = (
    "A shrunken gain is drawn towards those of the other clients, and of six or more towards those of its "
    "size. It is the better guess where a client has few rows, and decides no verdict."
)
_VERDICTS = {
    Answer.BETTER: (style.BLACK, ">"),
    Answer.WORSE: (style.VERMILION, "<"),
    Answer.SAME: (style.SKY, "D"),
    Answer.UNDECIDED: (style.GREY, "."),
}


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
    blocks.append(_gains_table(list(by_group.values())))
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


def _gains_table(settings: Sequence[Gains]) -> TableBlock:
    """Tabulate every client's gain from joining."""
    rows: list[dict[str, Any]] = []
    for setting in settings:
        group = setting.scored.group
        others = [
            metric for metric in tabled_metrics([group]) if metric.guess and metric is not setting.metric
        ]
        deciding, in_units = f"gain in {setting.metric.label}", setting.metric.in_units
        if together := setting.together:
            tested = sum(site.rows for site in setting.scored.sites)
            rows.append(
                {
                    "setting": group.label,
                    "client": ALL,
                    "test rows": tested,
                    "verdict": together.verdict.value,
                }
                | {deciding: signed(together.estimate, in_units)}
            )
        for site in setting.scored.sites:
            main_gain, shrunken = setting.of[site.name], setting.shrunken.get(site.name)
            row: dict[str, Any] = {"setting": group.label, "client": site.name, "test rows": site.rows}
            row |= {
                "verdict": main_gain.verdict.value,
                deciding: signed(main_gain.estimate, in_units),
                "shrunken": shrunken and signed(shrunken, in_units),
            }
            for metric in others:
                row[f"gain in {metric.label}"] = math.nan
                if site.has(metric):
                    gain = compare(site.scores[FEDERATED][metric], site.scores[LOCAL_ONLY][metric])
                    row[f"gain in {metric.label}"] = signed(gain.estimate, metric.in_units)
            judged = "federated predictions" if group.task == "regression" else "federated risks"
            rows.append({**row, "caution": site.obstacle, judged: setting.faults(site)})
    caption = (
        "The gain from joining: federated less alone, on the same rows. For a loss, error or Brier score, "
        f"less is better. The first gain decides. {_METHOD} The verdict allows for the number of clients "
        "and settings."
    )
    if any(setting.shrunken for setting in settings):
        caption += f" {_SHRUNKEN}"
    return tabulate("joining_gain", caption, rows)


def client_scores(group: Group, sites: Sequence[Part], collapsed: bool) -> TableBlock:
    """Tabulate every client's scores under each model."""
    two = len(group.classes) == 2
    rows = [
        {
            "client": site.name,
            "model": MODELS.get(model, model.label),
            **{
                metric.label: score.value if metric is OBSERVED and not group.noisy else _shown(score)
                for metric, score in scores.items()
                if (group.has_risks or not metric.two_classes) and metric not in guessing_metrics()
            },
        }
        for site in sites
        for model, scores in site.scores.items()
    ]
    method = score_intervals([group]) if group.at_sites else _METHOD
    caption = f"each client's scores. {method} A dash marks a score that the client's rows leave undefined."
    if two:
        caption += (
            f" The positive class is “{group.classes[1]}”, from a probability of "
            f"{group.settings['threshold']:g}."
        )
    if hidden := [site.who for site in sites if not site.scores]:
        caption += f" Too few rows to show: {listed(hidden)}."
    rows = rows or [{"client": site.name, "caution": site.too_few} for site in sites]
    return tabulate(file_name("client_scores", group.label), about(group.label, caption), rows, collapsed)


def _shown(score: Score) -> Shown:
    """Show a score with its interval, and no SD."""
    estimate = score.estimate()
    return Shown(estimate, interval(estimate, in_units=score.metric.in_units))


def _epsilon_or_none(value: float) -> str:
    """Format an ε; NaN is "none"."""
    return "none" if math.isnan(value) else epsilon_text(value)


def _sweep_finding(series: Sequence[Gains]) -> str:
    """Word from which ε on each client clearly gains."""
    by_start: dict[str, list[str]] = {}
    for site in series[-1].scored.sites:
        start = _epsilon_or_none(joining_from(series, site)[1])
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
        ahead, sure = map(_epsilon_or_none, joining_from(series, site))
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
        "and at every larger ε. “Clearly”: its whole interval is too, allowing for their number."
    )
    blocks: list[Block] = [tabulate(file_name("joining_epsilon", label), about(label, caption), rows)]
    if shown := [site for site in sites if not site.obstacle][:_MOST_PANELS]:
        caption = about(
            label, f"the gain from joining at each ε{_largest_only_note(shown, sites)}. {_TOGETHER}"
        )
        draw = partial(draw_by_epsilon, series=series, sites=shown)
        blocks.append(
            Figure(
                file_name("joining_by_epsilon", label), caption, draw, style.panels_size(len(shown), 4, 1.9)
            )
        )
    return blocks


def _largest_only_note(shown: Sequence[Part], sites: Sequence[Part]) -> str:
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
        draw, size = draw_named, (7.0, 1.2 + (0.36 if len(sites) < 12 else 0.2) * len(sites))
        caption = (
            "every client, with its number of test rows. A client with too little for a verdict has no "
            f"interval. {_TOGETHER}"
        )
    else:
        draw, size = draw_many, (7.0, 3.2)
        caption = f"a point for each of {counted(len(sites), 'client')}."
    if missing := sum(math.isnan(gain.estimate.mean) for gain in setting.of.values()):
        caption += f" The gain is undefined for {missing:,} of them, which the table of gains names."
    figures = [
        Figure(file_name("client_scores", label), about(label, caption), partial(draw, gains=setting), size)
    ]
    if shown := [site for site in sites if site.calibration.get(FEDERATED)][:_MOST_PANELS]:
        caption = (
            f"calibration{_largest_only_note(shown, sites)}: observed against predicted "
            f"{risks(setting.scored.group)}, in bins of equal size, with 95% intervals for the federated "
            "model. A calibrated model follows the diagonal."
        )
        panels = partial(draw_calibration, sites=shown)
        figures.append(
            Figure(
                file_name("calibration", label),
                about(label, caption),
                panels,
                style.panels_size(len(shown), 4, 1.9),
            )
        )
    return figures


def _verdict_style(verdict: Answer) -> dict[str, Any]:
    colour, marker = _VERDICTS[verdict]
    return {"color": colour, "marker": marker, "linestyle": "", "label": f"verdict: {verdict}"}


def _gain_label(gains: Gains) -> str:
    return f"{gains.metric.label}: federated less alone"


def draw_named(canvas: Canvas, gains: Gains) -> None:
    """Draw each client's scores, gain and mean risk on a row with its name."""
    sites, metric = gains.scored.sites, gains.metric
    layout = style.panels(canvas, 2 + gains.scored.group.has_risks, sharey=True)
    for model in filter(gains.scored.has, MODELS):
        having = {at: site.scores[model][metric].value for at, site in enumerate(sites) if site.has(metric)}
        # The central model often scores as the federated one does, and must not hide it.
        look = {"zorder": 3} if model == FEDERATED else {"alpha": 0.85, "markersize": 6}
        layout[0].plot(list(having.values()), list(having), linestyle="", **look, **style.model_style(model))
    layout[0].set_xlabel(metric.label)
    layout[1].axvline(0, color=style.GREY, linewidth=1)
    for verdict in _VERDICTS:
        estimates = {
            at: gains.of[site.name].estimate
            for at, site in enumerate(sites)
            if gains.of[site.name].verdict == verdict
        }
        if estimates:
            style.with_bars(
                layout[1], list(estimates), list(estimates.values()), across=True, **_verdict_style(verdict)
            )
    if shrunken := {
        at + 0.35: gains.shrunken[site.name] for at, site in enumerate(sites) if site.name in gains.shrunken
    }:
        marks = {"color": style.BLUE, "marker": "|", "linestyle": "", "label": "shrunken gain"}
        style.with_bars(layout[1], list(shrunken), list(shrunken.values()), across=True, **marks)
    if gains.together:
        layout[1].axvspan(
            *gains.together.estimate[1:], color=style.SKY, alpha=0.3, linewidth=0, label="all clients"
        )
    layout[1].set_xlabel(_gain_label(gains))
    if len(layout) > 2:
        _draw_levels(layout[2], sites)
    for axes in layout:
        axes.grid()
    style.name_rows(layout, [f"{style.safe_text(site.who, 24)} ({site.rows:,})" for site in sites])
    style.legend_below(canvas)


def _draw_levels(axes: Axes, sites: Sequence[Part]) -> None:
    """Draw each client's mean predicted risk beside its observed share."""
    scores = {at: site.scores[FEDERATED] for at, site in enumerate(sites) if site.scores}
    observed = [
        proportion(site_scores[OBSERVED].value, site_scores[OBSERVED].units)
        for site_scores in scores.values()
    ]
    if observed:
        style.with_bars(
            axes,
            list(scores),
            observed,
            across=True,
            color=style.PURPLE,
            marker="|",
            linestyle="",
            label="observed",
        )
    axes.plot(
        [site_scores[MEAN_RISK].value for site_scores in scores.values()],
        list(scores),
        linestyle="",
        **style.model_style(FEDERATED),
    )
    axes.set_xlabel("mean risk")
    style.percent_axis(axes.xaxis)


def draw_many(canvas: Canvas, gains: Gains) -> None:
    """Draw many clients as points: gain against size, and observed against predicted risk."""
    sites = [site for site in gains.scored.sites if site.scores]
    by_size, *by_risk = style.panels(canvas, 1 + gains.scored.group.has_risks)
    by_size.axhline(0, color=style.GREY, linewidth=1)
    for verdict in reversed(_VERDICTS):
        if judged := [site for site in sites if gains.of[site.name].verdict == verdict]:
            means = [gains.of[site.name].estimate.mean for site in judged]
            by_size.plot([site.rows for site in judged], means, alpha=0.6, **_verdict_style(verdict))
    by_size.set(xlabel="the client's test rows", ylabel=_gain_label(gains))
    for axes in by_risk:
        predicted, observed = (
            [site.scores[FEDERATED][metric].value for site in sites] for metric in (MEAN_RISK, OBSERVED)
        )
        axes.plot(predicted, observed, ".", color=style.COLOURS[FEDERATED], alpha=0.5, clip_on=False)
        style.risk_axes(axes, np.nanmax([0, *predicted, *observed]), rare=False)
        axes.set(xlabel="the federated model's mean risk", ylabel="observed")
    style.legend_below(canvas)


def draw_calibration(canvas: Canvas, sites: Sequence[Part]) -> None:
    """Draw a calibration curve for each client."""
    for at, (axes, site) in enumerate(zip(style.panels(canvas, len(sites), 4), sites, strict=True)):
        most = 0.0
        for model, bins in site.calibration.items():
            if bins:
                predicted, observed = zip(*bins, strict=True)
                look: dict[str, Any] = style.model_style(model) | {"linewidth": 0.8, "markersize": 2.5}
                if model == FEDERATED:
                    style.with_bars(axes, predicted, observed, zorder=3, **look)
                else:
                    axes.plot(predicted, [share.mean for share in observed], **look)
                most = max(most, *predicted, *(share.high for share in observed))
        style.risk_axes(axes, most, site.scores[FEDERATED][OBSERVED].value < RARE)
        axes.tick_params(labelsize=7)
        axes.set(
            title=style.safe_text(site.who, 22), xlabel="predicted risk", ylabel="" if at % 4 else "observed"
        )
    style.legend_below(canvas)


def draw_by_epsilon(canvas: Canvas, series: Sequence[Gains], sites: Sequence[Part]) -> None:
    """Draw each client's gain against ε."""
    for at, (axes, site) in enumerate(
        zip(style.panels(canvas, len(sites), 4, sharey=True), sites, strict=True)
    ):
        axes.axhline(0, color=style.COLOURS[LOCAL_ONLY], linewidth=1, label=MODELS[LOCAL_ONLY])
        gains = [setting.of[site.name].estimate for setting in series]
        style.with_bars(axes, range(len(series)), gains, **style.model_style(FEDERATED))
        axes.set_xticks(
            range(len(series)), [epsilon_text(setting.scored.group.epsilon) for setting in series]
        )
        axes.set(
            title=style.safe_text(site.who, 22),
            xlabel="ε",
            ylabel="" if at % 4 else f"gain in {series[0].metric.label}",
        )
    style.legend_below(canvas)
