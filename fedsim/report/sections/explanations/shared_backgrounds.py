"""The section on shared backgrounds and on the private release of importance."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.explain.backgrounds import FEWEST_ROWS
from fedsim.report.findings.explanations import gap_closed, gap_finding
from fedsim.report.findings.finding import Answer, Finding
from fedsim.report.render.blocks import Block, Figure, Section, Shown, Text, tabulate
from fedsim.report.render.style import COLOURS, legend_below, panels, panels_size, safe_text, with_bars
from fedsim.report.runs.explanations import Explained, where
from fedsim.report.sections.captions import interval_note
from fedsim.report.sections.explanations.importance import TOP, leading, shares
from fedsim.report.sections.explanations.marks import BAND_NOTE, DISTANCE, dots, floor_band, title
from fedsim.report.words import DASH, about
from fedsim.stats.comparisons import BACKGROUND_FLOOR, FEDERATED_POOLED, LOCAL_GAP
from fedsim.wording import file_name, listed

_BACKGROUNDS = {"own": "own rows", "moments": "federated moments", "kmeans": "federated k-means"}
_SPELT_OUT = 2
_TOP_COMPARED = 5


def shared_background_section(settings: Sequence[Explained], detailed: bool) -> list[Section]:
    """Build the section on shared backgrounds and the private release of importance."""
    shared = {setting: table for setting in settings if len(table := setting.table("mending"))}
    released = [setting for setting in settings if len(setting.importance("private"))]
    blocks: list[Block] = []
    if shared:
        blocks += [_disclosures(shared), *([_figure(shared)] if detailed else []), *_tables(shared)]
    if released:
        blocks += [figure for setting in released if detailed for figure in _release_figure(setting)]
        blocks.append(_release_table(released))
    return [Section("Shared backgrounds", _findings(shared), blocks, upfront=True)] if blocks else []


def _percent(closed: Finding) -> Shown:
    """Show the share of a gap that is closed."""
    share = closed.estimate
    spread = f" [{share.low:.0%}, {share.high:.0%}]" if share.has_interval else ""
    return Shown(share, DASH if math.isnan(share.mean) else f"{share.mean:.0%}{spread}")


def _effect(closed: Finding) -> str:
    """Word how much a shared background closes or widens the gap."""
    share = closed.estimate.mean
    doubt = {Answer.UNMEASURED: " (in one split)", Answer.UNDECIDED: " (which may be chance)"}
    return (
        f"{'closes' if share >= 0 else 'widens'} the gap by {abs(share):.0%}{doubt.get(closed.verdict, '')}"
    )


def _findings(shared: dict[Explained, pd.DataFrame]) -> list[str]:
    """Word whether shared backgrounds bring the clients' explanations into line."""
    if not shared or len(shared) > _SPELT_OUT:
        return []
    answers = []
    for setting, table in shared.items():
        closed = {name: gap_closed(setting, table, name) for name in list(_BACKGROUNDS)[1:]}
        parts = [
            f"one from {_BACKGROUNDS[name]} {_effect(finding)}"
            for name, finding in closed.items()
            if finding.verdict != Answer.UNDEFINED
        ]
        within = gap_finding(setting, LOCAL_GAP).verdict == Answer.WITHIN
        answer = listed(parts) + (", though that gap is within chance" if within else "")
        answers.append(about(setting.label, f"{answer}." if parts else "there is no gap to close."))
    question = "Does a shared background, built without moving rows, bring the clients' reasons into line?"
    return [" ".join([question, *answers])]


def _disclosures(shared: dict[Explained, pd.DataFrame]) -> Text:
    """Say what building each shared background discloses."""
    disclosed = pd.concat(shared.values())[["background", "discloses"]].drop_duplicates()
    return Text(
        "A client's explanations differ from the global ones because its background does. A background that "
        f"all clients share can close that gap. A client with fewer than {FEWEST_ROWS} test rows uses it, "
        "but adds nothing to it. Its price is what building it discloses:",
        tuple(
            about(_BACKGROUNDS[name].capitalize(), words) for name, words in disclosed.itertuples(index=False)
        ),
    )


def _tables(shared: dict[Explained, pd.DataFrame]) -> list[Block]:
    """Tabulate the distances by background: of rows, and of importances."""
    by_row: list[dict[str, object]] = []
    overall: list[dict[str, object]] = []
    for setting, table in shared.items():
        for name, rows in table.groupby("background", sort=False):
            place = {"Setting": setting.label, "Background": _BACKGROUNDS[name]}
            closed, combined = (
                _percent(gap_closed(setting, table, str(name), flag)) for flag in (False, True)
            )
            distances = {
                "Distance": setting.mean_distance(rows["median"]),
                "Background floor": setting.distance(BACKGROUND_FLOOR).mean,
            }
            by_row.append(place | distances | {"Gap closed": None if name == "own" else closed})
            distances = {
                "One client": setting.mean_distance(rows["client_importance_distance"]),
                "Combined by size": setting.mean_distance(rows["importance_distance"]),
            }
            overall.append(place | distances | {"Gap closed": combined})
    note = interval_note(list(shared))
    return [
        tabulate(
            "mending",
            "The median cosine distance from local to global explanations, by the background that the "
            f"clients use, and the share of their own rows' distance that it closes. {note}",
            by_row,
        ),
        tabulate(
            "mending_importance",
            "The cosine distance to the global importance: of one client's importances, on average, and "
            "of all clients' combined at the server. The gap is that of one client with its own rows. "
            f"{note}",
            overall,
        ),
    ]


def _figure(shared: dict[Explained, pd.DataFrame]) -> Figure:
    """Build the figure of the distances by background."""

    def draw(canvas: Canvas) -> None:
        line = panels(canvas, len(shared), sharey=True)
        for axes, (setting, table) in zip(line, shared.items(), strict=True):
            distances = [
                setting.mean_distance(where(table, background=name)["median"]) for name in _BACKGROUNDS
            ]
            with_bars(axes, range(len(distances)), distances, **dots(COLOURS[LOCAL_GAP]))
            floor_band(axes, setting, BACKGROUND_FLOOR)
            axes.set_xticks(
                range(len(distances)), [name.replace(" ", "\n") for name in _BACKGROUNDS.values()]
            )
            axes.set_xlim(-0.5, len(distances) - 0.5)
            axes.grid(axis="y")
            title(axes, setting.label)
        line[0].set(ylabel=DISTANCE, ylim=(0, None))
        legend_below(canvas)

    caption = f"Local against global explanations, by background. {interval_note(list(shared))} {BAND_NOTE}"
    return Figure("mending", caption, draw, panels_size(len(shared)))


def _release_table(settings: Sequence[Explained]) -> Block:
    """Tabulate how far the private importances lie from the exact ones."""
    rows = []
    for setting in settings:
        exact = shares(setting.importance(FEDERATED_POOLED))
        private = setting.importance("private").loc[exact.index]
        top = min(_TOP_COMPARED, len(setting.features))
        ranks = [table.rank(axis="columns", ascending=False, method="first") for table in (exact, private)]
        kept = ((ranks[0] <= top) & (ranks[1] <= top)).sum(axis="columns")
        noise = setting.table("importance", source="private")["noise_sd"]
        rows.append(
            {
                "Setting": setting.label,
                "Noise SD": float(noise.mean()),
                "Largest error": setting.estimate((private - exact).abs().max(axis="columns")).within(
                    0, np.inf
                ),
                f"Top {top} kept": setting.estimate(kept).within(0, top),
            }
        )
    caption = (
        "The differentially private release of each feature's share of importance, which is paid for from "
        "the privacy budget, against its share of the mean |SHAP| on the test rows. The release is of "
        "training rows, each with the same weight, so the two differ even without noise. "
        f"{interval_note(settings)}"
    )
    return tabulate("private_importance", caption, rows)


def _release_figure(setting: Explained) -> list[Figure]:
    """Build the figure of the private importances beside the exact ones."""
    top = leading([setting], TOP)
    if not top or setting.image_shape:
        return []

    def draw(canvas: Canvas) -> None:
        axes, places = canvas.add_subplot(), np.arange(len(top))
        exact, private = shares(setting.importance(FEDERATED_POOLED)), setting.importance("private")
        axes.barh(
            places, exact[top].mean(), 0.7, color=COLOURS[FEDERATED_POOLED], label="test rows, no noise"
        )
        style = dots("black", "private release")
        with_bars(axes, places, [setting.estimate(private[name]) for name in top], True, **style)
        axes.set_yticks(places, [safe_text(name, 30) for name in top])
        axes.set(ylim=(len(top) - 0.5, -0.5), xlabel="Share of importance")
        axes.grid(axis="x")
        legend_below(canvas)

    caption = f"global importance as released under differential privacy. {interval_note([setting])}"
    name = file_name("private_importance", setting.label)
    return [Figure(name, about(setting.label, caption), draw, (5.5, 1.2 + 0.2 * len(top)))]
