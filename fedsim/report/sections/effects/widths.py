"""How a private GLM's intervals narrow as ε grows, for a consortium that has to choose its ε."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from matplotlib.figure import Figure as Canvas

from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.effects import main_effects, shown_text, widths_by_epsilon
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Shown, TableBlock, tabulate
from fedsim.report.runs.effects import Effects, Line
from fedsim.report.runs.series import epsilon_series
from fedsim.report.sections.effects.table import clearest, estimate_cell
from fedsim.report.words import about
from fedsim.stats.intervals import Estimate
from fedsim.wording import file_name

_MOST_TERMS = 60


@dataclass(frozen=True)
class _Series:
    """Private fits that differ only in ε, which ascends, and any fit without noise that goes with them."""

    label: str
    fits: list[Effects]
    reference: Effects | None

    def with_exact(self, effects: Effects) -> list[Line]:
        """Give a fit's estimates. Where its run has no exact fit, they get the reference's."""
        if effects.width_ratios or not self.reference:
            return effects.estimated
        exact = {(line.output, line.term): line for line in self.reference.estimated}
        return [
            replace(line, exact=other.per(line.unit))
            for line in effects.estimated
            if (other := exact.get((line.output, line.term)))
        ]

    @cached_property
    def ratios(self) -> list[list[float]]:
        """For each ε, the ratio of widths of every term in every seed."""
        by_epsilon = []
        for fit in self.fits:
            seeds = [fit, *(Effects(replace(fit.group, runs=(run,))) for run in fit.group.runs[1:])]
            ratios = [line.width_ratio for seed in seeds for line in self.with_exact(seed)]
            by_epsilon.append(list(filter(math.isfinite, ratios)))
        return by_epsilon


def section(fits: Sequence[Effects], leads: bool) -> Section:
    """Build the section on the widths; empty unless a private GLM has another ε, or none, beside it."""
    by_group = {fit.group: fit for fit in fits if fit.facts["errors"]}
    all_series = []
    for series in epsilon_series(list(by_group)):
        reference = by_group[series.reference] if series.reference else None
        all_series.append(_Series(series.label, [by_group[group] for group in series.groups], reference))
    if not (all_series := [series for series in all_series if any(series.ratios)]):
        return Section("Effects")
    findings = [about(series.label, widths_by_epsilon(series.fits, series.ratios)) for series in all_series]
    if text := main_effects(last := all_series[0].fits[-1]):
        findings.append(about(last.group.label, text))
    caption = (
        "The width of a private 95% interval over that of the exact fit to the same rows. The line joins the "
        "medians over terms and seeds, and a bar runs from the narrowest to the widest. Twice the width is "
        "what a quarter of the rows would give. A term without a figure is not counted."
    )
    blocks: list[Block] = [
        Figure("widths_by_epsilon", caption, partial(_draw, all_series=all_series), (5.0, 2.8))
    ]
    blocks += map(_table, all_series)
    return Section("Effects at each ε", findings, blocks, leads=leads)


def _table(series: _Series) -> TableBlock:
    """Tabulate each term at each ε, per the unit that the largest ε has."""
    last, rows = series.fits[-1], []
    by_term = [{(line.output, line.term): line for line in fit.estimated} for fit in series.fits]
    exact = {(line.output, line.term): line.exact for line in series.with_exact(last)}
    for line in clearest(last, _MOST_TERMS):
        if line.kind in ("reference", "spline"):
            continue
        row: dict[str, object] = {"term": line.name, "against": line.against}
        for fit, terms in zip(series.fits, by_term, strict=True):
            at = terms.get((line.output, line.term), Line("omitted", "", "", ""))
            row[f"ε = {epsilon_text(fit.group.epsilon)}"] = estimate_cell(
                fit, replace(at, estimate=at.per(line.unit))
            )
        if known := exact.get((line.output, line.term)):
            row["exact"] = Shown(last.shown(known), shown_text(last, known))
        rows.append(row)
    caption = (
        f"each {last.measure} at each ε, with a 95% interval that includes the noise. Each is one draw of "
        "the noise, so choose an ε by the widths, and not by which estimate came closest."
    )
    return tabulate(file_name("effects_by_epsilon", series.label), about(series.label, caption), rows)


def _draw(canvas: Canvas, all_series: Sequence[_Series]) -> None:
    axes, ticks = canvas.subplots(), []
    axes.set_xscale("log")
    axes.axhline(1, color=style.GREY, linewidth=0.8)
    for place, series in enumerate(all_series):
        having = [(fit, ratios) for fit, ratios in zip(series.fits, series.ratios, strict=True) if ratios]
        epsilons = [float(epsilon_text(fit.group.epsilon)) for fit, _ in having]
        ranges = [Estimate(float(np.median(ratios)), min(ratios), max(ratios)) for _, ratios in having]
        colour, marker = style.categorical_colour(place), style.MARKERS[place % len(style.MARKERS)]
        style.with_bars(
            axes, epsilons, ranges, label=style.safe_text(series.label), color=colour, marker=marker
        )
        ticks += epsilons
    style.log_axis(axes.xaxis, ticks)
    axes.set(xlabel="ε", ylabel="times as wide as the exact interval", ylim=(0, None))
    axes.grid()
    style.legend_below(canvas)
