"""The section on a GLM's coefficients: their table, and each site's own beside the federation's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Shown, TableBlock, Text, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.words import DASH, about
from fedsim.stats.between_sites import between_sites
from fedsim.stats.intervals import Estimate
from fedsim.types import CENTRAL, FEDERATED, LOCAL_ONLY
from fedsim.wording import file_name, listed

_MOST_GROUPS, _MOST_TERMS, _MOST_PANELS, _MOST_SITES = 6, 40, 12, 12
_MEASURES = {
    "classification": ("odds ratio", "multiplies the odds of '{last}'"),
    "multinomial": ("odds ratio", "multiplies the odds of a class against '{first}'"),
    "regression": ("effect", "adds to the predicted '{target}'"),
    "survival": ("hazard ratio", "multiplies the hazard of the event"),
}


@dataclass(frozen=True, eq=False)
class _Fit:
    """A setting's coefficients, from its first seed, without the intercepts."""

    group: Group
    table: pd.DataFrame

    @property
    def facts(self) -> dict[str, Any]:
        return dict(self.group.summary["coefficients"])

    @property
    def kind(self) -> str:
        return "multinomial" if "class" in self.table else self.group.summary.get("task", "classification")

    @property
    def measure(self) -> str:
        return _MEASURES[self.kind][0]

    @property
    def is_ratio(self) -> bool:
        return self.kind != "regression"

    @cached_property
    def federated(self) -> pd.DataFrame:
        return self.table[self.table["model"] == FEDERATED.label]

    @cached_property
    def leading(self) -> pd.DataFrame:
        """The federation's terms, the clearest first."""
        terms = self.federated
        size = terms["estimate"] / terms["standard_error"] if self.facts["errors"] else terms["standardised"]
        return terms.loc[size.abs().sort_values(ascending=False, kind="stable").index]

    @cached_property
    def alone(self) -> dict[Any, pd.DataFrame]:
        """By term's label, the sites' own estimates."""
        return dict(list(self.table[self.table["model"] == LOCAL_ONLY.label].groupby("label")))

    def shown(self, term: Any) -> Estimate:
        """A term's estimate as the reader sees it: a ratio, or an effect."""
        with np.errstate(over="ignore"):
            values = np.array([term.estimate, term.low, term.high])
            return Estimate(*(np.exp(values) if self.is_ratio else values).tolist())


def section(groups: Sequence[Group]) -> Section:
    """Build the section on coefficients, for the settings that have some."""
    fits = [_fit(group) for group in groups if "coefficients" in group.summary]
    blocks: list[Block] = []
    for fit in fits[:_MOST_GROUPS]:
        if fit.federated.empty:
            blocks.append(Text(about(fit.group.label, "no term has a finite estimate: see the warnings.")))
            continue
        blocks += [Text(about(fit.group.label, _opening(fit))), _table(fit), _forest(fit)]
    if len(fits) > _MOST_GROUPS:
        blocks.append(Text("The other settings' coefficients are in their runs' coefficients.csv."))
    return Section(
        "Coefficients", [sentence for fit in fits[:_MOST_GROUPS] for sentence in _findings(fit)], blocks
    )


def _fit(group: Group) -> _Fit:
    """Read a setting's coefficients."""
    table = group.runs[0].table("coefficients")
    assert table is not None
    table = table[table["standardised"].notna()].fillna({"reference": ""})
    if "cause" in table:
        table = table[table["cause"] == table["cause"].iloc[0]]
    label = table["term"] + " (" + table["class"].astype(str) + ")" if "class" in table else table["term"]
    return _Fit(group, table.assign(label=label))


def _opening(fit: _Fit) -> str:
    """Say what the coefficients mean, and which fit they come from."""
    facts, classes = fit.facts, fit.group.classes or [""]
    does = _MEASURES[fit.kind][1].format(
        first=classes[0], last=classes[-1], target=fit.group.summary.get("target")
    )
    if facts["errors"] == "private":
        source = "They are those of the private model, and their 95% intervals include the noise."
    elif facts["fit"] != "all rows":
        source = (
            "They are those of the first fold's models. No interval is given, since the usual ones would "
            "ignore privacy's noise and clipping. The private recipe draws its estimates towards no effect, "
            "and mixes up categories that dataset.bounds does not list."
        )
    elif facts["errors"]:
        source = f"They come from one more fit, to all rows, with {facts['errors']} 95% intervals."
        if facts["errors"] == "model-based":
            source += " These take the rows as independent, whatever their site."
    else:
        source = (
            f"They come from one more fit, to all rows. Its penalty (model.l2={facts['l2']:g}) draws them "
            "towards no effect, so the usual intervals would be wrong, and none is given."
        )
    return (
        f"the {fit.measure} is how much one unit more of a number, or a category in place of its reference, "
        f"{does}, with the other terms held fixed. These are associations, not causes. {source}"
    )


def _text(estimate: Estimate) -> str:
    """Format an estimate with enough digits to tell a ratio from 1: a column's unit may be small."""
    near = min((abs(end - 1) for end in estimate[1:] if math.isfinite(end)), default=abs(estimate.mean - 1))
    width = estimate.high - estimate.low if estimate.has_interval else near
    digits = (
        3 if not 0 < width < 0.1 or abs(estimate.mean - 1) > 0.1 else min(9, 2 - int(math.log10(width) // 1))
    )
    mean, low, high = (f"{value:#.{digits}g}".rstrip(".") for value in estimate)
    return f"{mean} [{low}, {high}]" if math.isfinite(estimate.low) else mean


def _differences(fit: _Fit, label: str) -> tuple[float, float]:
    """I² and Cochran's p for the sites' own estimates. Made-up clients are no sites, and have neither."""
    if not fit.group.clients_are_sites:
        return math.nan, math.nan
    at_sites = fit.alone.get(label, fit.table[:0]).dropna(subset="standard_error")
    spread = between_sites(at_sites["estimate"], at_sites["standard_error"])
    return (spread.share, spread.p_value) if spread else (math.nan, math.nan)


def _table(fit: _Fit) -> TableBlock:
    """Tabulate the clearest terms of the federated model."""
    terms = fit.leading[:_MOST_TERMS].sort_index()
    rows = []
    for term in terms.itertuples():
        share, p = _differences(fit, str(term.label))[0], term.p_value
        rows.append(
            {
                "term": term.label,
                "against": term.reference,
                fit.measure: Shown(fit.shown(term), _text(fit.shown(term))),
                "p": None if math.isnan(p) else Shown(p, "< 0.001" if p < 0.001 else f"{p:.3f}"),
                "I² between sites": None if math.isnan(share) else Shown(share, f"{share:.0%}"),
            }
        )
    caption = f"the federated model's {fit.measure}s."
    if len(terms) < len(fit.federated):
        caption += (
            f" These are the {len(terms)} clearest of {len(fit.federated):,}; coefficients.csv has all."
        )
    if fit.facts["errors"]:
        caption += " Neither intervals nor p-values allow for the number of terms."
    if any(row["I² between sites"] for row in rows):
        caption += (
            f" I² is the share of the spread of the sites' own estimates that is beyond chance; {DASH} "
        )
        caption += "where fewer than two sites have one."
    return tabulate(file_name("coefficients", fit.group.label), about(fit.group.label, caption), rows)


def _findings(fit: _Fit) -> list[str]:
    """Word which terms are clearly tied to the outcome, and which differ between sites."""
    if not fit.facts["errors"] or fit.federated.empty:
        return []
    count = len(fit.federated)
    clear = fit.leading[fit.leading["p_value"] < 0.05 / count]
    named = [f"{term.label} {_text(fit.shown(term))}" for term in clear.itertuples()]
    sentences = [
        f"allowing for their number, {len(clear)} of {count:,} terms are clearly tied to the outcome. The "
        f"{fit.measure}s of the clearest: {listed(named, 4)}."
        if named
        else f"allowing for their number, none of the {count:,} terms is clearly tied to the outcome."
    ]
    if varying := [label for label in fit.leading["label"] if _differences(fit, label)[1] < 0.05 / count]:
        sentences.append(
            f"the sites' own estimates differ beyond chance for {listed(varying)}: the federation's one "
            "value need not hold at each site."
        )
    return [about(fit.group.label, sentence) for sentence in sentences]


def _forest(fit: _Fit) -> Figure:
    """Build the forest plot of the clearest terms, with each site's own estimate."""
    names = fit.group.summary["client_names"]
    # The sites that can estimate the most, and do so best.
    alone = fit.table[fit.table["model"] == LOCAL_ONLY.label].groupby("client")
    ranked = alone.agg(terms=("label", "size"), error=("standard_error", "median"))
    ranked = ranked.sort_values(["error", "terms"], ascending=[True, False], kind="stable")
    clients = sorted(int(client) for client in ranked.index[:_MOST_SITES])
    rows = [f"client {names[client]}" if names[client].isdecimal() else names[client] for client in clients]
    terms = fit.leading[:_MOST_PANELS]
    caption = f"{fit.measure}s of the {len(terms)} clearest terms"
    if fit.is_ratio:
        caption += ", on a log scale"
    if clients:
        caption += (
            ": each site fitted alone, beside the federation. A site has no mark where its rows cannot "
            "estimate the term, and an arrowhead where its estimate lies off the scale"
        )
    caption += f". {len(clients)} of {len(ranked):,} sites are shown." if len(clients) < len(ranked) else "."
    height = math.ceil(len(terms) / 4) * (0.75 + 0.16 * (len(rows) + 2)) + 0.4
    draw = partial(_draw_forest, fit=fit, terms=terms, clients=clients, names=rows)
    return Figure(file_name("forest", fit.group.label), about(fit.group.label, caption), draw, (7.0, height))


def _draw_forest(
    canvas: Canvas, fit: _Fit, terms: pd.DataFrame, clients: Sequence[int], names: Sequence[str]
) -> None:
    """Draw a forest plot for each term: the sites' own estimates, and the federated one."""
    # Without privacy the central fit is the federation's, to rounding.
    central = fit.table[(fit.table["model"] == CENTRAL.label) & (fit.facts["errors"] == "private")]
    rows = [*names, "federated"] if central.empty else [*names, "federated", "central"]
    layout = style.panels(canvas, len(terms), 4, sharey=True)
    for axes, term in zip(layout, terms.itertuples(), strict=True):
        at_sites = fit.alone.get(term.label, fit.table[:0])
        marks = [
            (clients.index(site_term.client), LOCAL_ONLY, site_term)
            for site_term in at_sites.itertuples()
            if site_term.client in clients
        ]
        marks.append((len(names), FEDERATED, term))
        marks += [
            (len(names) + 1, CENTRAL, central_term)
            for central_term in central[central["label"] == term.label].itertuples()
        ]
        _draw_term(axes, marks, term, fit.is_ratio)
        axes.set_title(style.safe_text(term.label, 26), fontsize=8.5)
    for first in range(0, len(layout), 4):
        style.name_rows(layout[first : first + 4], [style.safe_text(name, 20) for name in rows], 0.6)
    canvas.supxlabel(fit.measure, fontsize=9.5)


def _draw_term(axes: Axes, marks: Sequence[tuple[int, Any, Any]], federated: Any, is_ratio: bool) -> None:
    """Draw one term's panel, so that a small site's wide interval does not flatten the others."""
    centre = federated.estimate
    reaches = [np.nanmax(np.abs(np.array([m.low, m.estimate, m.high]) - centre)) for _, _, m in marks]
    reach = 1.1 * min(max(reaches), 2 * float(np.median(reaches))) or abs(centre) or 1.0
    low, high = min(centre - reach, -0.1 * reach), max(centre + reach, 0.1 * reach)
    axes.axvline(0, color=style.GREY, linewidth=0.8)
    axes.axvline(centre, color=style.COLOURS[FEDERATED], linewidth=0.8, linestyle=":")
    for place, model, mark in marks:
        look = style.model_style(model)
        if not low <= mark.estimate <= high:
            look |= {"marker": "<" if mark.estimate < low else ">", "fillstyle": "none"}
        axes.hlines(place, mark.low, mark.high, color=look["color"], linewidth=1)
        axes.plot(min(max(mark.estimate, low), high), place, clip_on=False, **look)
    axes.set_xlim(low, high)
    axes.tick_params(labelsize=7.5)
    if is_ratio:
        far = low if -low > high else high
        ratios = [
            1.0,
            *(
                _round_ratio(log_ratio)
                for log_ratio in (0.8 * far, 0.8 * (low + high - far))
                if abs(log_ratio) > 0.2 * (high - low)
            ),
        ]
        axes.set_xticks(np.log(ratios), [f"{ratio:.9g}" for ratio in ratios])
    else:
        axes.locator_params("x", nbins=3)


def _round_ratio(log: float) -> float:
    """A ratio near this one, with as few digits as tell it from 1."""
    log = min(max(log, -300), 300)
    return float(f"{math.exp(log):.2g}") if abs(log) > 0.3 else 1 + float(f"{math.expm1(log):.1g}")
