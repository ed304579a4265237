"""Explanations over rounds: how the distances and the top features' ranks move during training."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.report.findings.explanations import settling
from fedsim.report.findings.finding import Answer, Finding
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, tabulate
from fedsim.report.runs.explanations import REPEAT, Explained, where
from fedsim.report.sections.captions import interval_note
from fedsim.report.sections.explanations.importance import leading
from fedsim.report.sections.explanations.marks import BAND_NOTE, DISTANCE, floor_band, nth_line, title
from fedsim.report.words import about
from fedsim.stats.comparisons import CENTRAL_GAP, FINAL_GAP, FLOOR_OF, LOCAL_GAP
from fedsim.stats.intervals import Estimate
from fedsim.wording import file_name

_TITLES = {
    FINAL_GAP: "To the final model's",
    CENTRAL_GAP: "To the central model's",
    LOCAL_GAP: "Local to global",
}
_RANKED = 6
_CURVES = 9

Curves = dict[str, pd.DataFrame]


def drift_section(settings: Sequence[Explained], detailed: bool) -> list[Section]:
    """Build the section on how explanations move during training."""
    curves = {
        setting: _curves(setting) for setting in settings if len(setting.table("drift", metric="cosine"))
    }
    if not curves:
        return []
    watched = list(curves)
    step = 1 if detailed else _CURVES
    blocks: list[Block] = []
    for start in range(0, len(watched), step):
        blocks.append(
            _distance_figure({setting: curves[setting] for setting in watched[start : start + step]})
        )
        blocks += _rank_figure(watched[start]) if detailed else []
    rows = [
        {
            "Setting": setting.label,
            "Comparison": comparison,
            "Round": number,
            "Distance": Estimate(mean, low, high),
            "Folds": folds,
        }
        for setting, by_comparison in curves.items()
        for comparison, curve in by_comparison.items()
        for number, mean, low, high, folds in curve.itertuples()
    ]
    caption = f"The median cosine distance by round, and the folds that reached it. {interval_note(watched)}"
    blocks.append(tabulate("drift", caption, rows, collapsed=True))
    findings = _settling(settling(watched[0], curves[watched[0]].get(FINAL_GAP))) if len(watched) == 1 else []
    return [Section("Explanations over rounds", findings, blocks, upfront=True)]


def _curves(setting: Explained) -> Curves:
    """Average each comparison's distance by round, over the folds that had not yet stopped."""
    curves, drift = {}, setting.table("drift", metric="cosine")
    for comparison in _TITLES:
        by_round = {
            number: {**setting.mean_distance(at_round["median"])._asdict(), "folds": len(at_round)}
            for number, at_round in where(drift, comparison=comparison).groupby("round")
        }
        if by_round:
            curves[comparison] = pd.DataFrame.from_dict(by_round, orient="index").rename_axis("round")
    return curves


def _settling(settling_round: Finding) -> list[str]:
    """Word from which round on the explanations stay near the final ones."""
    near = "as near the final model's as another training seed would leave them"
    if settling_round.verdict == Answer.NO:
        return [f"Only at the end of training, if at all, do the explanations come {near}."]
    settled = settling_round.verdict == Answer.YES
    return [f"From round {settling_round.estimate.mean} on the explanations stay {near}."] if settled else []


def _distance_figure(curves: dict[Explained, Curves]) -> Figure:
    """Build the figure of the distances by round."""
    comparisons = [
        name for name in _TITLES if any(name in by_comparison for by_comparison in curves.values())
    ]
    first, single = next(iter(curves)), len(curves) == 1

    def draw(canvas: Canvas) -> None:
        line = canvas.subplots(1, len(comparisons), sharey=True, squeeze=False)[0]
        for axes, comparison in zip(line, comparisons, strict=True):
            own_colour = style.COLOURS.get(comparison, style.PURPLE)
            for at, (setting, by_comparison) in enumerate(curves.items()):
                if comparison in by_comparison:
                    colour = own_colour if single else style.categorical_colour(at)
                    _curve(
                        axes,
                        by_comparison[comparison],
                        colour,
                        at,
                        None if single else style.safe_text(setting.label),
                    )
                floor_band(axes, setting, FLOOR_OF.get(comparison) or setting.seed_floor)
            title(axes, _TITLES[comparison])
            _round_axis(axes)
        line[0].set(ylabel=DISTANCE, ylim=(0, None))
        style.legend_below(canvas)

    caption = (
        "how far the federated model's explanations lie from others as training goes on. A hollow mark "
        "is a round that some folds had stopped before. "
        f"{interval_note(list(curves)) if single else 'The table has the intervals.'} {BAND_NOTE}"
    )
    label = first.label if single else ""
    return Figure(file_name("drift", label), about(label, caption), draw, (7.0, 2.8 + 0.1 * len(curves)))


def _curve(axes: Axes, curve: pd.DataFrame, colour: str, at: int, label: str | None) -> None:
    """Draw one distance by round, hollow where some folds had stopped."""
    marker, partial = style.MARKERS[at % len(style.MARKERS)], curve["folds"] < curve["folds"].max()
    axes.plot(curve["mean"], color=colour, marker=marker, markersize=3, label=label)
    axes.plot(curve["mean"][partial], color=colour, marker=marker, markersize=3, ls="", mfc="white")
    if label is None:
        axes.vlines(curve.index, curve["low"].mask(partial), curve["high"], color=colour, linewidth=0.7)


def _round_axis(axes: Axes) -> None:
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.grid()


def _rank_figure(setting: Explained) -> list[Figure]:
    """Build the figure of the top features' ranks by round."""
    top = leading([setting], _RANKED)
    if len(top) < 2:
        return []

    def draw(canvas: Canvas) -> None:
        stored = setting.table("drift_ranks")
        ranks = stored.pivot(index=[*REPEAT, "round"], columns="feature", values="rank")
        by_round = ranks.groupby("round").median()
        axes = canvas.add_subplot()
        for at, feature in enumerate(name for name in top if name in by_round):
            label = style.safe_text(feature, 26)
            axes.plot(by_round[feature], label=label, marker=style.MARKERS[at], **nth_line(at))
        axes.set(ylabel=f"Rank by mean |{setting.term}|", ylim=(axes.get_ylim()[1] + 0.3, 0.5))
        ticks = MaxNLocator(6, integer=True).tick_values(1, axes.get_ylim()[0])
        axes.set_yticks([1, *(tick for tick in ticks if 1 < tick < axes.get_ylim()[0])])
        _round_axis(axes)
        style.legend_below(canvas)

    caption = (
        f"the rank of the final model's top {len(top)} features by round, as the median over the folds that "
        "reached that round. Rank 1 is the most important."
    )
    return [Figure(file_name("drift_ranks", setting.label), about(setting.label, caption), draw, (5.5, 3.2))]
