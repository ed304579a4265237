"""Attack by defence: what each attack does to scores and to explanations under each strategy."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fedsim.report.findings.explanations import Pair, agreement
from fedsim.report.findings.finding import Answer, compare_groups
from fedsim.report.findings.scores import judge_models
from fedsim.report.render.blocks import Block, Section, Shown, TableBlock, measured, signed, tabulate
from fedsim.report.runs.groups import Group, labels
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.runs.series import by_data, matched_sets
from fedsim.report.sections.captions import score_intervals
from fedsim.report.words import about, by_verdict, change, interval
from fedsim.stats.intervals import Estimate
from fedsim.wording import file_name

_LEADS = {
    Answer.WORSE: "Harmed",
    Answer.SAME: "Unharmed",
    Answer.BETTER: "Improved",
    Answer.UNDECIDED: "Undecided",
}
Grid = dict[str, dict[str, Group]]
"""By defence, which is all that differs but the attack, and then by attack."""
_HONEST = "no attack"


def section(board: Scoreboard) -> Section:
    """Build the section on attacks and defences."""
    findings: list[str] = []
    blocks: list[Block] = []
    for label, groups in by_data(list(board)):
        if len(groups) < 2 or all(group.settings["attack"] == "none" for group in groups):
            continue
        grid, metric = _grid(groups), board[groups[0]].main_metric
        intervals = score_intervals(groups)
        scores = [
            {"defence": defence}
            | {name: measured(board[group].scores()[metric]) for name, group in row.items()}
            for defence, row in grid.items()
        ]
        caption = about(label, f"the federated model's {metric.label}, by defence and attack.")
        blocks.append(tabulate(file_name("attack_by_defence", label), caption, scores, intervals=intervals))
        paired = {defence: row for defence, row in grid.items() if _HONEST in row and len(row) > 1}
        if not paired:
            findings.append(about(label, "no run with attack=none shows what the attacks cost."))
            continue
        findings += [about(label, sentence) for sentence in _findings(paired, board)]
        harm = _against_honest(paired, partial(_harm, board))
        caption = about(
            label, f"{metric.label} under each attack less that without, on the same seeds and rows."
        )
        blocks.append(tabulate(file_name("attack_harm", label), caption, harm, intervals=intervals))
        blocks += _explanations(label, paired)
    return Section("Attacks and defences", findings, blocks, upfront=True)


def _grid(groups: Sequence[Group]) -> Grid:
    """Arrange groups by defence and by attack."""
    others = {key for group in groups for key in group.settings if key.partition(".")[0] != "attack"}
    attacks = {
        group: _HONEST if group.settings["attack"] == "none" else name or group.settings["attack"]
        for group, name in zip(groups, labels(groups, others), strict=True)
    }
    return {
        label or same[0].settings["strategy"]: {attacks[group]: group for group in same}
        for label, same in matched_sets(groups, ["attack"])
    }


def _against_honest(grid: Grid, entry: Callable[[Group, Group], Any]) -> list[dict[str, Any]]:
    """Make a row for each defence, with `entry` of each attacked group and its honest one."""
    return [
        {"defence": defence}
        | {name: entry(group, row[_HONEST]) for name, group in row.items() if name != _HONEST}
        for defence, row in grid.items()
    ]


def _harm(board: Scoreboard, group: Group, honest: Group) -> Shown:
    """Show the score under an attack less that without."""
    return signed(compare_groups(board[group], board[honest], board[group].main_metric))


def _findings(grid: Grid, board: Scoreboard) -> list[str]:
    """Word, for each attack, which defences it harms."""
    sentences = []
    for attack in dict.fromkeys(name for row in grid.values() for name in row if name != _HONEST):
        gaps = {
            defence: judge_models(board[row[attack]], board[row[_HONEST]], _HONEST)
            for defence, row in grid.items()
            if attack in row
        }
        items = [
            (
                gap.verdict if gap.verdict in _LEADS else Answer.UNDECIDED,
                f"{defence} ({gap.metric.label} {change(gap.metric, Estimate(gap.estimate.mean))})",
            )
            for defence, gap in gaps.items()
        ]
        sentences.append(
            f"under {attack}, each against itself with no attack. {by_verdict(_LEADS, items, 4, ':')}"
        )
    return sentences


def _explanations(label: str, grid: Grid) -> list[TableBlock]:
    """Tabulate how far each attack moves the SHAP values."""
    rows = []
    for row in _against_honest(grid, lambda group, honest: agreement(Pair("", group, "", honest))):
        defence, agreements = row.pop("defence"), {name: agreed for name, agreed in row.items() if agreed}
        if agreements:
            floor = next(iter(agreements.values())).floors[1]
            distances = {
                name: Shown(agreed.distance, interval(agreed.distance)) for name, agreed in agreements.items()
            }
            rows.append({"defence": defence, "another seed": floor if floor.mean >= 0 else None, **distances})
    caption = (
        "how far each attack moves the federated model's explanations: the median cosine distance from the "
        "same defence with no attack, for the same rows, background and initial weights. With "
        "explain.floors, 'another seed' is the distance between two trainings with no attack. Brackets "
        "hold 95% intervals over folds and seeds."
    )
    return [tabulate(file_name("attack_explanations", label), about(label, caption), rows)] if rows else []
