"""Models side by side: their scores, their paired differences, and how far their explanations agree."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.explanations import TOP, ModelAgreement, Pair, agreement, pairs
from fedsim.report.findings.finding import compare_groups
from fedsim.report.findings.scores import judge_models
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, measured, signed, tabulate
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.scores import Scoreboard, compared_metrics
from fedsim.report.runs.series import Named
from fedsim.report.sections.captions import interval_note, score_intervals
from fedsim.report.words import about, interval
from fedsim.stats.intervals import Estimate
from fedsim.wording import file_name, listed

_MOST_SETS_IN_WORDS = 2


def section(sets: Sequence[tuple[str, Named]], board: Scoreboard) -> Section:
    """Build the section that compares models trained on the same folds."""
    findings: list[str] = []
    blocks: list[Block] = []
    for place, (label, named) in enumerate(sets):
        compared, intervals = pairs(named), score_intervals([group for _, group in named])
        agreements = {pair: agreed for pair in compared if (agreed := agreement(pair))}
        if place < _MOST_SETS_IN_WORDS:
            findings += [about(label, sentence) for sentence in _sentences(compared, agreements, board)]
        caption = "the first model less the second, both federated, paired on the same seeds and test rows."
        blocks += [
            _scores(label, named, board, intervals),
            _differences(label, caption, compared, board, intervals),
            Figure(
                file_name("model_differences", label),
                about(label, f"{caption} {intervals}"),
                partial(_draw, compared=compared, board=board),
                (7.0, 0.9 + 0.3 * len(compared)),
            ),
            *([_agreements(label, agreements)] if agreements else []),
        ]
    return Section("Models", findings, blocks, upfront=True)


def _sentences(
    compared: Sequence[Pair], agreements: Mapping[Pair, ModelAgreement], board: Scoreboard
) -> Iterator[str]:
    """Word each pair's verdict, and how far their explanations lie apart."""
    for pair in compared:
        gap = judge_models(board[pair.group], board[pair.other], pair.other_name)
        yield f"the model {pair.name} {gap.clause}.{gap.notes}"
    if not agreements:
        return
    distances = [f"{interval(agreed.distance)} for {pair.label}" for pair, agreed in agreements.items()]
    floors = {
        name: floor.mean
        for pair, agreed in agreements.items()
        for name, floor in zip((pair.name, pair.other_name), agreed.floors, strict=True)
    }
    moved = [f"{name} by {floor:.3f}" for name, floor in floors.items() if math.isfinite(floor)]
    chance = (
        f"Another seed alone moves those of {listed(moved)}."
        if moved
        else "How much of that another seed alone would give is not known: explain.floors=true measures it."
    )
    yield (
        "two models' explanations of a row lie at a median cosine distance (0 is the same direction, 1 "
        f"unrelated) of {listed(distances)}. {chance}"
    )


def _scores(label: str, named: Named, board: Scoreboard, intervals: str) -> TableBlock:
    """Tabulate each model's scores."""
    metrics = compared_metrics(group for _, group in named)
    rows = [
        {"model": name} | {metric.label: measured(board[group].scores()[metric]) for metric in metrics}
        for name, group in named
    ]
    caption = about(label, "each federated model's scores on the same test rows.")
    return tabulate(file_name("model_scores", label), caption, rows, intervals=intervals)


def _differences(
    label: str, caption: str, compared: Sequence[Pair], board: Scoreboard, intervals: str
) -> TableBlock:
    """Tabulate each pair's differences and verdict."""
    rows = []
    for pair in compared:
        ours, theirs = board[pair.group], board[pair.other]
        gaps = {
            f"difference in {metric.label}": signed(compare_groups(ours, theirs, metric))
            for metric in compared_metrics([pair.group])
        }
        verdict = judge_models(ours, theirs, pair.other_name).verdict.value
        rows.append({"model": pair.name, "against": pair.other_name, **gaps, "verdict": verdict})
    caption += " A verdict allows for the number of comparisons, and so needs a wider interval than these."
    return tabulate(file_name("model_differences", label), about(label, caption), rows, intervals=intervals)


def _agreements(label: str, agreements: Mapping[Pair, ModelAgreement]) -> TableBlock:
    """Tabulate how far each pair's SHAP values agree."""

    def known(floor: Estimate) -> float | None:
        return floor.mean if math.isfinite(floor.mean) else None

    rows = [
        {
            "model": pair.name,
            "against": pair.other_name,
            "cosine distance": agreed.distance,
            "seed floor": known(agreed.floors[0]),
            "other's seed floor": known(agreed.floors[1]),
            f"shared of top {TOP}": agreed.shared if len(pair.group.summary["features"]) > TOP else None,
            "same sign": agreed.same_sign,
            "rank correlation": agreed.rank_correlation,
            "rows": agreed.rows,
        }
        for pair, agreed in agreements.items()
    ]
    caption = (
        "how far two federated models' explanations agree, for the same rows and background. The distance is "
        "the median over rows, and a seed floor is that between two trainings of one model. Same sign is the "
        "share of a row's shared top features that push the same way. The rank correlation is Spearman's, of "
        "the features' importance. Models can predict alike and still credit different, correlated features."
    )
    intervals = interval_note([Explained(pair.group) for pair in agreements])
    return tabulate(file_name("model_agreement", label), about(label, caption), rows, intervals=intervals)


def _draw(canvas: Canvas, compared: Sequence[Pair], board: Scoreboard) -> None:
    """Draw each pair's differences with their intervals."""
    metrics = compared_metrics(pair.group for pair in compared)
    layout = style.panels(canvas, len(metrics), sharey=True)
    for axes, metric in zip(layout, metrics, strict=True):
        gaps = [compare_groups(board[pair.group], board[pair.other], metric).estimate for pair in compared]
        axes.axvline(0, color=style.GREY, linewidth=1)
        style.with_bars(
            axes, range(len(gaps)), gaps, across=True, color=style.BLACK, marker="o", linestyle=""
        )
        better = "more" if metric.higher_is_better else "less"
        axes.set_xlabel(style.safe_text(f"Difference in {metric.label} ({better} is better)", 64))
        axes.locator_params(axis="x", nbins=5)
    style.name_rows(layout, [style.safe_text(pair.label) for pair in compared])
