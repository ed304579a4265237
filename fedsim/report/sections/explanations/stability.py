"""The sections on whether explanations hold over a series of ε, or of class mixes."""

import math
from collections.abc import Sequence

from fedsim.report.findings import stability
from fedsim.report.findings.explanations import gap_finding
from fedsim.report.findings.finding import Answer
from fedsim.report.findings.stability import ALPHA, LEAST_FLOOR, DistanceSeries, Shift
from fedsim.report.render.blocks import Block, Section, TableBlock, Text
from fedsim.report.render.tabulate import tabulate
from fedsim.report.runs.explanations import Explained, federated_rows, where
from fedsim.report.runs.scores import compared_metrics
from fedsim.report.sections.captions import series_intervals
from fedsim.report.sections.explanations import stability_figures as figures
from fedsim.report.sections.explanations.maps import attribution_maps
from fedsim.report.sections.explanations.stability_figures import MIX, PRIVACY, Sweep
from fedsim.report.words import about, capitalised, number
from fedsim.stats.comparisons import LOCAL_GAP
from fedsim.stats.wording import ANSWERS
from fedsim.wording import listed

_OUTCOMES = {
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


def privacy_section(settings: Sequence[Explained]) -> list[Section]:
    """Build the section on whether explanations hold as ε falls."""
    noisy = [setting for setting in settings if setting.group.noisy]
    if not noisy:
        return []
    all_series = stability.privacy_series(settings)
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
    all_series = stability.heterogeneity_series(settings)
    if not all_series:
        return []
    opening = Text(f"α is {ALPHA}. The smaller it is, the more the clients' class mixes differ.")
    blocks = [opening, *_blocks(all_series, MIX), figures.gaps_figure(all_series)]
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
        blocks.append(figures.series_figure(references[start : start + _COLUMNS], all_series, sweep))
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
            "Explanations": _OUTCOMES[step.verdict],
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
