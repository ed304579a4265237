"""Drawing each client's scores, calibration and gain from joining."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.parts import Part
from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.finding import Answer
from fedsim.report.findings.joining import Gains
from fedsim.report.render import style
from fedsim.report.sections.risk_curves import RARE
from fedsim.report.words import MODELS
from fedsim.stats.intervals import proportion
from fedsim.tasks.metrics import MEAN_RISK, OBSERVED
from fedsim.types import FEDERATED, LOCAL_ONLY

_VERDICTS = {
    Answer.BETTER: (style.BLACK, ">"),
    Answer.WORSE: (style.VERMILION, "<"),
    Answer.SAME: (style.SKY, "D"),
    Answer.UNDECIDED: (style.GREY, "."),
}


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
    axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")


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
