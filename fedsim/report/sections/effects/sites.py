"""What a GLM says of the sites: each one's own estimates beside the federation's, and their intercepts."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure as Canvas

from fedsim.data.encoding.glm_encoder import SITE
from fedsim.report.findings.effects import shown_text
from fedsim.report.render import style
from fedsim.report.render.blocks import Figure, Shown, TableBlock, tabulate
from fedsim.report.runs.effects import Effects, Line
from fedsim.report.sections.effects.axis import effect_ticks
from fedsim.report.sections.effects.forest import draw_estimate
from fedsim.stats.intervals import Estimate
from fedsim.types import FEDERATED, LOCAL_ONLY

_MOST_PANELS, _MOST_SITES, _COLUMNS = 12, 12, 4


def own_estimates(effects: Effects) -> Iterator[Figure]:
    """Build a forest plot for each of the clearest terms, if some site could fit it alone."""
    if not (lines := [line for line in effects.estimated if effects.at_sites(line)][:_MOST_PANELS]):
        return
    # The sites that can estimate the most, and do so best.
    alone = effects.of(LOCAL_ONLY.label, "term").groupby("client")
    ranked = alone.agg(terms=("term", "size"), error=("standard_error", "median"))
    ranked = ranked.sort_values(["terms", "error"], ascending=[False, True], kind="stable")
    clients = sorted(int(client) for client in ranked.index[:_MOST_SITES])
    caption = (
        f"The clearest {effects.measure}s at each site fitted alone, beside the federation's. A site has no "
        "mark where its rows cannot estimate the term, and an arrowhead marks what runs off the scale."
    )
    if effects.group.noisy:
        caption += " The sites' own fits are exact, and lie outside ε."
    if len(clients) < len(ranked):
        caption += f" {len(clients)} of {len(ranked):,} sites are shown."
    height = math.ceil(len(lines) / _COLUMNS) * (0.75 + 0.16 * (len(clients) + 1)) + 0.4
    draw = partial(_draw, effects=effects, lines=lines, clients=clients)
    yield Figure("forest_by_site", caption, draw, (7.0 if len(lines) > 1 else 4.0, height))


def _draw(canvas: Canvas, effects: Effects, lines: Sequence[Line], clients: Sequence[int]) -> None:
    names = effects.group.summary["client_names"]
    layout = style.panels(canvas, len(lines), _COLUMNS, sharey=True)
    for axes, line in zip(layout, lines, strict=True):
        at_sites = effects.at_sites(line)
        marks = {place: at_sites[client] for place, client in enumerate(clients) if client in at_sites}
        axes.set_xlim(*_limits(line.estimate, list(marks.values())))
        axes.axvline(0, color=style.GREY, linewidth=0.8)
        axes.axvline(line.estimate.mean, color=style.COLOURS[FEDERATED], linewidth=0.8, linestyle=":")
        for place, estimate in marks.items():
            draw_estimate(axes, place, estimate, style.model_style(LOCAL_ONLY))
        draw_estimate(axes, len(clients), line.estimate, style.model_style(FEDERATED))
        title = [style.safe_text(text, 26) for text in (line.label, line.given, line.output) if text]
        axes.set_title("\n".join(title), fontsize=8.5)
        axes.tick_params(labelsize=7.5)
        effect_ticks(axes.xaxis, effects.is_ratio, 4)
    kind = "site" if effects.group.clients_are_sites else "client"
    rows = [f"{kind} {names[client]}" if names[client].isdecimal() else names[client] for client in clients]
    rows = [style.safe_text(name, 20) for name in (*rows, "federated")]
    for first in range(0, len(layout), _COLUMNS):
        style.name_rows(layout[first : first + _COLUMNS], rows, 0.6)
    canvas.supxlabel(effects.measure, fontsize=9.5)


def _limits(federated: Estimate, at_sites: Sequence[Estimate]) -> tuple[float, float]:
    """Choose a range in which a small site's wide interval does not flatten the others."""
    centre = federated.mean
    reaches = np.nanmax(np.abs(np.array([federated, *at_sites]) - centre), axis=1)
    reach = 1.1 * min(reaches.max(), 2 * float(np.median(reaches))) or abs(centre) or 1.0
    return min(centre - reach, -0.1 * reach), max(centre + reach, 0.1 * reach)


def intercepts(effects: Effects) -> Iterator[TableBlock]:
    """Tabulate each site's intercept against the mean of all, where the run stores them."""
    rows, shrunken = [], effects.facts["shrunken_sites"]
    for site in effects.of(FEDERATED.label, "site").to_dict("records"):
        name = site["term"].removeprefix(f"{SITE}=")
        estimate = Estimate(site["estimate"], site["low"], site["high"])
        rows.append(
            {
                "outcome": effects.heading(site["output"]),
                "site": name,
                effects.measure: Shown(effects.shown(estimate), shown_text(effects, estimate)),
                "note": "shrunken" if name in shrunken else "",
            }
        )
    caption = (
        f"The sites' intercepts: the {effects.measure} of a site against the mean of all, weighed by their "
        "rows, for patients with the same terms. It also holds whatever else sets their patients apart."
    )
    if shrunken:
        caption += " A site whose rows have one outcome has a shrunken intercept, drawn towards that mean."
    if rows:
        yield tabulate("site_intercepts", caption, rows, collapsed=len(rows) > _MOST_SITES)
