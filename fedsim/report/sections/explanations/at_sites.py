"""The section on a study's explanations at real sites: the importance over all sites, beside each site's."""

import math
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, Text, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.words import in_brackets
from fedsim.stats.intervals import Z95, Estimate
from fedsim.types import FEDERATED, LOCAL_ONLY
from fedsim.wording import listed

_TITLE = "Explanations"
_MOST_FEATURES, _MOST_SITES = 15, 8
_SHARED_BACKGROUND = (
    "The federated model is explained against one background for all sites, drawn from their summed means "
    "and variances; a site's own model against its own test rows. A site gives no value for a column in "
    "which all of its rows, or all but a few, have one value."
)
_DISTANCES = {"background": "shared against own background", "model": "federated against own model"}


def section(group: Group) -> Section:
    """Build the section on the importances that sites sent."""
    table, distances = (group.runs[0].table(name) for name in ("site_importance", "site_distances"))
    if table is None:
        return Section(_TITLE)
    names, words = group.summary["client_names"], group.summary["explanations"]
    owner = group.owner
    sites = dict(enumerate(names)) if owner is None else {owner: names[owner]}
    federated = table[table["model"] == FEDERATED.label]
    overall = _overall(federated)
    sizes = federated.groupby("client")["rows"].max().sort_values(ascending=False, kind="stable")
    shown = {client: names[client] for client in sizes.index[:_MOST_SITES]}
    leading = dict(list(overall.items())[:_MOST_FEATURES])
    backgrounds = "Each model is explained against this site's own test rows."
    caption = f"The {len(leading)} most important columns of the federated model"
    if owner is None:
        backgrounds = _SHARED_BACKGROUND
        caption += ", over all sites and at each"
    if len(shown) < len(sizes):
        caption += f" of the {len(shown)} largest"
    if (table["model"] == LOCAL_ONLY.label).any():
        caption += f"; and the same columns in {'each' if owner is None else 'this'} site's own model"
    method = (
        f"A column's importance is the mean size of its SHAP values, in {words['unit']}, over a site's test "
        f"rows. {words['output_rule']} {backgrounds} Intervals are 95%, from the rows alone: they leave out "
        "what another seed would change."
    )
    bars = "all sites" if owner is None else "mean and interval"
    draw = partial(_draw, table=table, overall=leading, sites=shown, unit=words["unit"], bars=bars)
    by_site = federated.set_index(["client", "feature"])
    rows = [
        {"column": feature, "all sites": estimate if owner is None else None}
        | {f"at {name}": _estimate(by_site, (client, feature)) for client, name in sites.items()}
        for feature, estimate in overall.items()
    ]
    blocks: list[Block] = [
        Text(method),
        Figure("importance", f"{caption}.", draw, (7.0, 1.4 + 0.26 * len(leading))),
        tabulate("importance", "The federated model's importance of each column.", rows, collapsed=True),
    ]
    if distances is not None:
        blocks.append(_distances(distances, sites))
    where = "Over all sites" if owner is None else f"At {names[owner]}"
    return Section(_TITLE, _findings(overall, by_site, names, where), blocks, upfront=True)


def _distances(distances: pd.DataFrame, sites: dict[int, str]) -> TableBlock:
    """Tabulate each site's mean distances between explanations."""
    apart = distances.set_index(["client", "between"])
    rows = [
        {"site": name, **{label: _estimate(apart, (client, key)) for key, label in _DISTANCES.items()}}
        for client, name in sites.items()
    ]
    caption = (
        "The mean cosine distance between two explanations of one row: 0 where they point the same way, and "
        "1 where they are unrelated. Whether a distance is more than another seed would give, only a "
        "simulation's controls can say."
    )
    return tabulate("explanation_distances", caption, rows)


def _interval(mean: float, error: float) -> Estimate:
    """Make a 95% interval for a mean that cannot be negative."""
    return Estimate(mean, mean - Z95 * error, mean + Z95 * error).within(0, math.inf)


def _estimate(table: pd.DataFrame, key: tuple[int, str]) -> Estimate | None:
    """Look up a site's mean with its interval; None if it sent none."""
    return _interval(*table.loc[key, ["mean", "standard_error"]]) if key in table.index else None


def _overall(federated: pd.DataFrame) -> dict[str, Estimate]:
    """Average each feature's importance over the sites by rows, the most important first."""
    importances = {}
    for feature, by_site in federated.groupby("feature", sort=False):
        shares = by_site["rows"] / by_site["rows"].sum()
        importances[str(feature)] = _interval(
            shares @ by_site["mean"], float(np.linalg.norm(shares * by_site["standard_error"]))
        )
    return dict(sorted(importances.items(), key=lambda item: -item[1].mean))


def _findings(overall: dict[str, Estimate], by_site: pd.DataFrame, names: list[str], where: str) -> list[str]:
    """Word the leading columns, and the sites at which another one clearly leads."""
    first, leads = next(iter(overall)), []
    for client, at_site in by_site.groupby("client"):
        _, feature = at_site["mean"].idxmax()
        top, usual = _estimate(by_site, (client, feature)), _estimate(by_site, (client, first))
        if top and usual and top.low > usual.high:
            leads.append(f"'{feature}' at {names[client]}")
    most = listed([f"'{feature}' {in_brackets(estimate)}" for feature, estimate in list(overall.items())[:3]])
    sentence = f"{where}, the federated model's most important columns are {most}."
    if leads:
        sentence += f" Clearly ahead of '{first}': {listed(leads)}."
    return [sentence]


def _draw(
    canvas: Canvas,
    table: pd.DataFrame,
    overall: dict[str, Estimate],
    sites: dict[int, str],
    unit: str,
    bars: str,
) -> None:
    """Draw the overall importances as bars, and each site's as points."""
    models = {FEDERATED.label: "federated model", LOCAL_ONLY.label: "a site's own model"}
    models = {key: title for key, title in models.items() if (table["model"] == key).any()}
    layout, places = style.panels(canvas, len(models), sharey=True), np.arange(len(overall))
    means = [estimate.mean for estimate in overall.values()]
    layout[0].barh(places, means, 0.8, color="0.88", label=bars)
    style.with_bars(layout[0], places, list(overall.values()), across=True, color=style.BLACK, linestyle="")
    for axes, (model, title) in zip(layout, models.items(), strict=True):
        for at, (client, name) in enumerate(sites.items()):
            means_at_site = table[(table["model"] == model) & (table["client"] == client)].set_index(
                "feature"
            )["mean"]
            axes.plot(
                means_at_site.reindex(list(overall)),
                places + 0.6 * ((at + 0.5) / len(sites) - 0.5),
                linestyle="",
                marker=style.MARKERS[at],
                markersize=3.5,
                color=style.categorical_colour(at),
                label=style.safe_text(name, 24),
            )
        axes.set(title=title, xlabel=f"mean |SHAP| ({unit})", xlim=(0, None))
    style.name_rows(layout, [style.safe_text(feature, 28) for feature in overall])
    style.legend_below(canvas)
