"""The sections on explanations over a sweep: of ε, of the class mix, or of strategies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.explanations import (
    ALPHA,
    LEAST_FLOOR,
    DistanceSeries,
    Narrowing,
    Shift,
    gap_finding,
    heterogeneity_series,
    narrowings,
    privacy_series,
)
from fedsim.report.findings.finding import Answer
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, Text, signed, tabulate
from fedsim.report.runs.explanations import Explained, federated_rows, gaps_in, where
from fedsim.report.runs.groups import MECHANISMS
from fedsim.report.runs.scores import compared_metrics
from fedsim.report.sections.captions import interval_note, series_intervals
from fedsim.report.sections.explanations import marks
from fedsim.report.sections.explanations.attributions import attribution_maps
from fedsim.report.words import about, by_verdict, capitalised, number
from fedsim.stats.comparisons import CENTRAL_GAP, FLOOR_OF, LOCAL_GAP, NAMES, SEED_FLOOR
from fedsim.stats.wording import ANSWERS
from fedsim.tasks.metrics import Metric
from fedsim.types import FEDERATED
from fedsim.wording import listed

_STEP_OUTCOMES = {
    Answer.WITHIN: "hold",
    Answer.BEYOND: "move",
    Answer.UNDECIDED: ANSWERS[Answer.UNDECIDED],
    Answer.UNMEASURED: "cannot be told",
}
_COLUMNS = 3
_ANSWERS_SHOWN = 4
_RULE = (
    "Explanations hold at a setting when it moves them no further than training again with another seed "
    "does: the 95% interval of distance over seed floor, paired by seed and fold, lies at or below 1. They "
    f"move when it lies above 1. A floor counts as at least {LEAST_FLOOR}. They hold down to a value when "
    "they hold there and at every larger one tried."
)
_NARROWING_OUTCOMES = {
    Answer.BETTER: ("narrows", "Nearer"),
    Answer.WORSE: ("widens", "Further"),
    Answer.UNDECIDED: ("no clear change", "No clear change"),
    Answer.UNMEASURED: ("cannot be told", "Cannot be told without several folds or seeds in common"),
}


class Sweep(NamedTuple):
    """The words for what a series varies: in file names, in sentences, on an axis, and for its reference."""

    name: str
    symbol: str
    axis_label: str
    reference: str


PRIVACY = Sweep("privacy", "ε", "ε (smaller is more private)", "without noise")
MIX = Sweep("heterogeneity", "α", "α (smaller is less even)", "at the most even class mix")


def privacy_section(settings: Sequence[Explained]) -> list[Section]:
    """Build the section on whether explanations hold as ε falls."""
    noisy = [setting for setting in settings if setting.group.noisy]
    if not noisy:
        return []
    all_series = privacy_series(settings)
    notes = []
    if sum(len(series.steps) for series in all_series) < len(noisy):
        notes.append(
            "What privacy does to the explanations cannot be told without a run that has no noise and is "
            f"otherwise the same{', which some settings lack' if all_series else ''}. Add inf to a sweep, "
            "as in -m privacy.epsilon=1,5,10,inf."
        )
    if any(series.reference.group.mechanism == "none" for series in all_series):
        notes.append(
            "A reference here has no privacy at all, so its training can differ by more than clipping and "
            "noise. Add privacy.epsilon=inf for the fair one."
        )
    blocks: list[Block] = [*map(Text, notes), *_blocks(all_series, PRIVACY)]
    return [Section("Explanations under privacy", _findings(all_series, PRIVACY), blocks, upfront=True)]


def heterogeneity_section(settings: Sequence[Explained]) -> list[Section]:
    """Build the section on whether explanations hold as clients grow unlike."""
    all_series = heterogeneity_series(settings)
    if not all_series:
        return []
    opening = Text(f"α is {ALPHA}. The smaller it is, the more the clients' class mixes differ.")
    blocks = [opening, *_blocks(all_series, MIX), gaps_figure(all_series)]
    findings = _findings(all_series, MIX) + (_local_finding(all_series[0]) if len(all_series) == 1 else [])
    return [Section("Explanations and uneven clients", findings, blocks, upfront=True)]


def _local_finding(series: DistanceSeries) -> list[str]:
    """Word at which α the clients' explanations differ from the global ones."""
    settings = [series.reference, *(step.setting for step in series.steps)]
    beyond = [setting for setting in settings if gap_finding(setting, LOCAL_GAP).verdict == Answer.BEYOND]
    real = [f"{setting.group.settings[ALPHA]:g}" for setting in beyond]
    sentence = (
        f"The clients' own explanations differ from the global ones beyond chance at α = {listed(real)}."
    )
    return [sentence] if real else []


def _findings(all_series: Sequence[DistanceSeries], sweep: Sweep) -> list[str]:
    """Word the question and the first few series' answers."""
    if not all_series:
        return []
    cause = (
        "privacy tightens (clipping, and more noise at a smaller ε)"
        if sweep is PRIVACY
        else "clients grow more unlike (smaller α)"
    )
    question = (
        f"Do the explanations hold as {cause}, moving no further than another training seed moves them?"
    )
    answers = [f"{about(series.label, _answer(series, sweep))}." for series in all_series[:_ANSWERS_SHOWN]]
    more = [f"The details give all {len(all_series)}."] if len(all_series) > len(answers) else []
    if len(all_series) == 1:
        more = [_evidence(all_series[0], sweep)]
    return [" ".join([question, *answers, *more]).strip()]


def _answer(series: DistanceSeries, sweep: Sweep) -> str:
    """Word down to which value a series' explanations hold."""
    first, held = series.steps[0], series.held
    moved = next((step for step in series.steps if step.verdict == Answer.BEYOND), None)
    further = f"; they move further at {sweep.symbol} = {moved.value:g}" if moved else ""
    if held:
        rest = further or (
            ", the smallest tried" if len(held) == len(series.steps) else "; below, too little data to tell"
        )
        return f"yes, down to {sweep.symbol} = {held[-1].value:g}{rest}"
    if first.verdict == Answer.BEYOND:
        return f"no, not even at {sweep.symbol} = {first.value:g}"
    if first.verdict == Answer.UNMEASURED:
        return f"this cannot be told, since {_obstacle(first)}"
    return f"too little data to tell at {sweep.symbol} = {first.value:g}{further}"


def _obstacle(step: Shift) -> str:
    """Say why a step could not be judged."""
    if math.isnan(step.distance.mean):
        return "the runs share no explained row of the same seed and fold whose attributions are not all zero"
    if math.isnan(step.floor.mean):
        return "the seed floor was not measured (explain.floors=true)"
    return "one fold and one seed give no interval (folds=5 or seed=0,1,2)"


def _evidence(series: DistanceSeries, sweep: Sweep) -> str:
    """Word the distances at a series' two ends, and the floor."""
    known = [step for step in series.steps if not math.isnan(step.distance.mean)]
    if not known:
        return ""
    ends = [known[0], known[-1]][: len(known)]
    at = " and ".join(f"{number(step.distance.mean)} at {sweep.symbol} = {step.value:g}" for step in ends)
    floor = "" if math.isnan(known[0].floor.mean) else f"; another seed gives {number(known[0].floor.mean)}"
    return f"Their distance to those {sweep.reference} is {at}{floor}."


def _blocks(all_series: Sequence[DistanceSeries], sweep: Sweep) -> list[Block]:
    """Build the rule, figures and table of these series."""
    if not all_series:
        return []
    references = list(dict.fromkeys(series.reference for series in all_series))
    answers = tuple(f"{about(series.label, _answer(series, sweep))}." for series in all_series)
    blocks: list[Block] = [Text(f"{_RULE} Do they hold?", answers)]
    for start in range(0, len(references), _COLUMNS):
        blocks.append(series_figure(references[start : start + _COLUMNS], all_series, sweep))
    blocks.append(_table(all_series, sweep))
    for series in [candidate for candidate in all_series if candidate.reference.image_shape][:_ANSWERS_SHOWN]:
        named = {"reference": series.reference}
        named |= {f"{sweep.symbol} = {step.value:g}": step.setting for step in series.steps}
        seed = series.reference.first_seed
        lines = {name: where(federated_rows(setting), seed=seed) for name, setting in named.items()}
        blocks += attribution_maps(series.reference, lines, series.label or sweep.name)
    return blocks


def _table(all_series: Sequence[DistanceSeries], sweep: Sweep) -> TableBlock:
    """Tabulate each step's distance, floor, verdict and scores."""
    metrics = compared_metrics(step.setting.group for series in all_series for step in series.steps)
    rows = [
        {
            "Setting": series.label,
            sweep.symbol: f"{step.value:g}",
            "Distance": step.distance,
            "Seed floor": step.floor.mean,
            "Distance over floor": step.estimate,
            "Explanations": _STEP_OUTCOMES[step.verdict],
            **{capitalised(metric.label): step.setting.scored.estimate(metric) for metric in metrics},
        }
        for series in all_series
        for step in series.steps
    ]
    caption = (
        f"The median cosine distance from the federated model's explanations to those {sweep.reference}, for "
        f"the same seed, fold and rows. {series_intervals([series.reference for series in all_series])}"
    )
    return tabulate(f"explanations_by_{sweep.name}", caption, rows)


def series_figure(
    references: Sequence[Explained], all_series: Sequence[DistanceSeries], sweep: Sweep
) -> Figure:
    """Build the figure of distances and scores against ε or α."""
    metrics = compared_metrics(step.setting.group for series in all_series for step in series.steps)

    def draw(canvas: Canvas) -> None:
        several = len(references) > 1
        if several:
            columns = canvas.subplots(1 + len(metrics), len(references), sharex="col", sharey="row").T
        else:
            columns = canvas.subplots(1, 1 + len(metrics), squeeze=False)
        for column, reference in zip(columns, references, strict=True):
            _column(
                column, [series for series in all_series if series.reference is reference], sweep, metrics
            )
            if several:
                marks.title(column[0], f"Against {reference.label}", width=34)
                for axes in column:
                    axes.label_outer()
        columns[0, 0].set_ylim(bottom=0)
        style.legend_below(canvas)

    caption = (
        f"How far the federated model's explanations lie from those {sweep.reference}, for the same seed, "
        f"beside its scores. {series_intervals(references)} {marks.BAND_NOTE}"
    )
    return Figure(f"explanations_by_{sweep.name}", caption, draw, (7.0, 5.8 if len(references) > 1 else 2.7))


def _column(
    column: Sequence[Axes], all_series: Sequence[DistanceSeries], sweep: Sweep, metrics: Sequence[Metric]
) -> None:
    """Draw the series of one reference: their distances, and then each metric."""
    reference = all_series[0].reference
    mechanisms = [series.steps[0].setting.group.mechanism for series in all_series]
    for at, (series, mechanism) in enumerate(zip(all_series, mechanisms, strict=True)):
        look: marks.Style = {
            "color": style.COLOURS[FEDERATED],
            "label": "federated model",
            "marker": style.MARKERS[at % len(style.MARKERS)],
        }
        if sweep is PRIVACY:
            name = (
                MECHANISMS[mechanism] if mechanisms.count(mechanism) == 1 else style.safe_text(series.label)
            )
            line = style.LINES[mechanisms[:at].count(mechanism) % len(style.LINES)]
            look |= {"color": style.COLOURS[mechanism], "label": name, "linestyle": line}
        curves = [[step.distance for step in series.steps]]
        curves += [[step.setting.scored.estimate(metric) for step in series.steps] for metric in metrics]
        for axes, curve in zip(column, curves, strict=True):
            style.with_bars(axes, [step.value for step in series.steps], curve, **look)
    marks.floor_band(column[0], reference, reference.seed_floor)
    for axes, metric in zip(column[1:], metrics, strict=True):
        axes.axhline(
            reference.scored.estimate(metric).mean, color="black", ls=":", lw=1, label=sweep.reference
        )
    for axes, name in zip(
        column, [marks.DISTANCE, *(capitalised(metric.label) for metric in metrics)], strict=True
    ):
        axes.set(xscale="log", xlabel=sweep.axis_label, ylabel=name)
        style.log_axis(
            axes.xaxis, (float(f"{step.value:.3g}") for series in all_series for step in series.steps)
        )
        axes.grid()


def gaps_figure(all_series: Sequence[DistanceSeries]) -> Figure:
    """Build the figure of both gaps against α, with their floors."""

    def draw(canvas: Canvas) -> None:
        for axes, series in zip(style.panels(canvas, len(all_series), sharey=True), all_series, strict=True):
            settings = [series.reference, *(step.setting for step in series.steps)]
            alphas = [setting.group.settings[ALPHA] for setting in settings]
            for gap, marker in zip(gaps_in(settings), style.MARKERS, strict=False):
                look: marks.Style = {"color": style.COLOURS[gap], "marker": marker, "label": NAMES[gap]}
                style.with_bars(axes, alphas, [setting.distance(gap) for setting in settings], **look)
                floors = [setting.medians(FLOOR_OF[gap]) for setting in settings]
                if any(map(len, floors)):
                    low, high = [floor.min() for floor in floors], [floor.max() for floor in floors]
                    axes.fill_between(alphas, low, high, **marks.floor_style(FLOOR_OF[gap]))
            axes.set(xscale="log", xlabel=MIX.axis_label, ylabel=marks.DISTANCE)
            style.log_axis(axes.xaxis, alphas)
            axes.grid()
            marks.title(axes, series.label, width=32)
        canvas.axes[0].set_ylim(bottom=0)
        style.legend_below(canvas)

    note = interval_note([series.reference for series in all_series])
    caption = f"Both gaps against the clients' class mix, each with its floor. {note} {marks.BAND_NOTE}"
    return Figure("gaps_by_heterogeneity", caption, draw, style.panels_size(len(all_series)))


def narrowing_section(settings: Sequence[Explained]) -> list[Section]:
    """Build the section on what brings the explanations nearer the central model's."""
    changes = narrowings(settings)
    if not changes:
        return []
    rows = [
        {
            "Setting": change.setting.label,
            "Baseline": change.baseline.label,
            "Distance": change.setting.distance(CENTRAL_GAP).mean,
            "Baseline's distance": change.baseline.distance(CENTRAL_GAP).mean,
            "Seed floor": change.setting.distance(SEED_FLOOR).mean
            if change.setting.has(SEED_FLOOR)
            else None,
            "Change": signed(change.estimate),
            "The gap": _NARROWING_OUTCOMES[change.verdict][0],
        }
        for change in changes
    ]
    caption = (
        "The median cosine distance between federated and central explanations, and its change from the "
        "baseline's, paired by seed and fold. The gap narrows or widens where the interval leaves out 0; no "
        "allowance is made for the number of comparisons. Local epochs change the schedule too. "
        + interval_note([setting for setting in settings if setting.has(CENTRAL_GAP)])
    )
    table = tabulate("gap_by_strategy", caption, rows)
    return [
        Section(
            "What narrows the gap to the central model", [_narrowing_finding(changes)], [table], upfront=True
        )
    ]


def _narrowing_finding(changes: Sequence[Narrowing]) -> str:
    """Say which settings bring the explanations nearer the central model's than the baseline does."""
    baselines = list(dict.fromkeys(narrowing.baseline.label for narrowing in changes))
    question = (
        "Does another strategy, or fewer local epochs, bring the explanations nearer the central model's "
        f"than {baselines[0] if len(baselines) == 1 else 'the baseline'} does?"
    )
    items = []
    for narrowing in changes:
        change = (
            ""
            if narrowing.verdict == Answer.UNMEASURED
            else f" ({number(narrowing.estimate.mean, signed=True)})"
        )
        items.append((narrowing.verdict, narrowing.setting.label + change))
    leads = {verdict: lead for verdict, (_, lead) in _NARROWING_OUTCOMES.items()}
    return f"{question} {by_verdict(leads, items, 3, ':')}"
