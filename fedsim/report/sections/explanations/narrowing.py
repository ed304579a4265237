"""Whether another strategy, or fewer local epochs, bring federated explanations nearer the central ones."""

from collections.abc import Sequence

from fedsim.report.findings.explanations import Narrowing, narrowings
from fedsim.report.findings.finding import Answer
from fedsim.report.render.blocks import Section
from fedsim.report.render.tabulate import signed, tabulate
from fedsim.report.runs.explanations import Explained
from fedsim.report.sections.captions import interval_note
from fedsim.report.words import by_verdict, number
from fedsim.stats.comparisons import CENTRAL_GAP, SEED_FLOOR

_OUTCOMES = {
    Answer.BETTER: ("narrows", "Nearer"),
    Answer.WORSE: ("widens", "Further"),
    Answer.UNDECIDED: ("no clear change", "No clear change"),
    Answer.UNMEASURED: ("cannot be told", "Cannot be told without several folds or seeds in common"),
}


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
            "The gap": _OUTCOMES[change.verdict][0],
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
    return [Section("What narrows the gap to the central model", [_finding(changes)], [table], upfront=True)]


def _finding(changes: Sequence[Narrowing]) -> str:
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
    leads = {verdict: lead for verdict, (_, lead) in _OUTCOMES.items()}
    return f"{question} {by_verdict(leads, items, 3, ':')}"
