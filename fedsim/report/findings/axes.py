"""What the partition and the mechanism change, and whether privacy costs more under one partition."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedsim.privacy.statement import epsilon_text
from fedsim.report.findings.finding import (
    Answer,
    Comparison,
    Conclusion,
    compare,
    compare_groups,
    margin_text,
)
from fedsim.report.findings.privacy_cost import NOT_FEDERATED
from fedsim.report.findings.protocol import why_pooled
from fedsim.report.findings.scores import Judgement, comparison_remedy, judge_models
from fedsim.report.runs.groups import value_text
from fedsim.report.runs.scores import Scoreboard, trained
from fedsim.report.runs.series import Contrast, contrasts, differences, reference_for
from fedsim.report.words import capitalised, change
from fedsim.stats.intervals import Estimate
from fedsim.tasks.metrics import METRICS
from fedsim.wording import counted, listed

_SIZED_FOR_MECHANISM = ("privacy.clip", "optimizer.lr", "privacy.half_weight")
"""A clip in L1 is another quantity than one in L2, and the rate goes with it."""
_COSTS = {
    Answer.WORSE: "costs more under {name} than under {other}",
    Answer.BETTER: "costs less under {name} than under {other}",
    Answer.SAME: "costs as much under {name} as under {other}, to within {margin}",
    Answer.UNDECIDED: "is not shown to cost more, less or as much under {name} as under {other}",
}
_LESS_TO_LOSE = " There it has less to take, since that model is already worse without noise."
_ONE_TRAINING = (
    " One training on each side speaks of these two models; for the method, add seed=0,1,2 or folds=5."
)


def partition(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each setting how its partition compares with the first one."""
    pairs = _contrasts(board, "partition")
    for pair in pairs:
        judgement = _judge(pair, board, len(pairs), "partition")
        if reason := _pooled_on_both_sides(pair):
            yield _without_verdict(pair, judgement, reason)
        else:
            yield _conclusion(pair, judgement, f"Under {pair.name} the model")


def mechanism(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each noisy setting how its mechanism compares with the first one."""
    pairs = _contrasts(board, "privacy.mechanism")
    for pair in pairs:
        judgement = _judge(pair, board, len(pairs), "privacy.mechanism")
        ours, theirs = pair.group.epsilon, pair.baseline.epsilon
        if not math.isclose(ours, theirs, rel_tol=0.01):
            notes = (
                f" But they spent ε = {epsilon_text(ours)} and {epsilon_text(theirs)}. The same "
                "privacy.epsilon, in place of the noise multiplier, would settle it."
            )
            judgement = replace(judgement, verdict=Answer.UNDECIDED, notes=notes)
        yield _conclusion(pair, judgement, f"With {pair.name} noise the model")


def privacy_by_partition(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each noisy setting whether privacy costs more under its partition than under the first."""
    groups = list(board)
    referenced = [
        (pair, ours, theirs)
        for pair in _contrasts(board, "partition")
        if pair.group.noisy
        and (ours := reference_for(pair.group, groups))
        and (theirs := reference_for(pair.baseline, groups))
    ]
    for pair, ours, theirs in referenced:
        metric = board[pair.group].main_metric
        cost, baseline_cost = (
            board[noisy].scores()[metric] - board[plain].scores()[metric]
            for noisy, plain in ((pair.group, ours), (pair.baseline, theirs))
        )
        gap = compare(cost, baseline_cost, board[pair.group].margin(metric), len(referenced))
        judgement = _cost_judgement(pair, gap)
        if gap.verdict == Answer.BETTER and (
            compare_groups(board[ours], board[theirs], metric).verdict == Answer.WORSE
        ):
            judgement = replace(judgement, notes=_LESS_TO_LOSE)
        if reason := _pooled_on_both_sides(pair):
            yield _without_verdict(pair, judgement, reason)
        else:
            yield _conclusion(pair, judgement, f"At ε = {epsilon_text(pair.group.epsilon)} privacy")


def _contrasts(board: Scoreboard, axis: str) -> list[Contrast]:
    """Pair the simulated settings that differ in this key alone. Only noise has a mechanism."""
    groups = [
        group for group in trained(board) if not group.at_sites and (group.noisy or axis == "partition")
    ]
    return contrasts(groups, axis)


def _judge(pair: Contrast, board: Scoreboard, tests: int, axis: str) -> Judgement:
    """Judge a setting against its baseline, and name what the defaults changed along with the axis."""
    other = f"the one under {pair.baseline_name}"
    if axis != "partition":
        other = f"the one with {pair.baseline_name} noise"
    judgement = judge_models(board[pair.group], board[pair.baseline], other, comparisons=tests)
    expected = (axis, *NOT_FEDERATED, *(() if axis == "partition" else _SIZED_FOR_MECHANISM))
    changed = [
        f"{key} ({value_text(pair.group.settings.get(key))} against "
        f"{value_text(pair.baseline.settings.get(key))})"
        for key in differences(pair.group, pair.baseline)
        if not key.startswith(expected)
    ]
    if not changed:
        return judgement
    note = f" That includes what the default settings change with it: {listed(changed)}."
    return replace(judgement, notes=judgement.notes + note)


def _cost_judgement(pair: Contrast, gap: Comparison) -> Judgement:
    """Word the difference between what privacy costs under two partitions."""
    metric = gap.metric
    clause = _COSTS[gap.verdict].format(
        name=pair.name, other=pair.baseline_name, margin=margin_text(metric, gap.margin)
    )
    clause += (
        f": it changes {metric.label} by {change(metric, Estimate(gap.first))} against "
        f"{change(metric, Estimate(gap.second))}, a difference of {change(metric, gap.estimate)}"
    )
    notes = f" {comparison_remedy(pair.group, gap)}" if gap.verdict == Answer.UNDECIDED else ""
    return Judgement(gap.verdict, gap.estimate, metric, clause, notes)


def _pooled_on_both_sides(pair: Contrast) -> str:
    """Say why neither side's partition can matter; empty if one can."""
    return why_pooled(pair.baseline) and why_pooled(pair.group)


def _conclusion(pair: Contrast, judgement: Judgement, opening: str) -> Conclusion:
    if pair.group.folds * len(pair.group.runs) == 1:
        judgement = replace(judgement, notes=judgement.notes + _ONE_TRAINING)
    conclusion = judgement.conclusion(pair.group, opening, pair.option)
    return replace(conclusion, name=f"{pair.name} against {pair.baseline_name}")


def _without_verdict(pair: Contrast, judgement: Judgement, reason: str) -> Conclusion:
    """Conclude that the protocol cannot show an effect of the partition."""
    return replace(
        _conclusion(pair, judgement, ""),
        verdict=Answer.UNDEFINED,
        text=f"This protocol cannot show an effect of the partition, so there is no verdict: {reason}.",
        brief="",
        obstacle=reason,
    )


def scores_in_short(conclusions: Sequence[Conclusion]) -> list[str]:
    """Sum up comparisons of scores in a sentence for each data set and option."""
    words = {Answer.WORSE: "worse", Answer.BETTER: "better", Answer.SAME: "as good"}
    return _in_short(conclusions, words | {Answer.UNDECIDED: "undecided"})


def costs_in_short(conclusions: Sequence[Conclusion]) -> list[str]:
    """Sum up comparisons of privacy's cost in a sentence for each data set and partition."""
    words = {Answer.WORSE: "it costs more", Answer.BETTER: "it costs less", Answer.SAME: "it costs as much"}
    return _in_short(conclusions, words | {Answer.UNDECIDED: "it is undecided"})


def _in_short(conclusions: Sequence[Conclusion], words: dict[Answer, str]) -> list[str]:
    by_option: dict[tuple[str, str], list[Conclusion]] = {}
    for conclusion in conclusions:
        by_option.setdefault((conclusion.group.data_name, conclusion.name), []).append(conclusion)
    sentences = []
    for (data, name), same in by_option.items():
        caveat = _LESS_TO_LOSE if any(_LESS_TO_LOSE in conclusion.text for conclusion in same) else ""
        sentences.append(f"{_tally(same, words)} ({name}, on {data}{_range(same)}).{caveat}")
    return sentences


def _tally(conclusions: Sequence[Conclusion], words: dict[Answer, str]) -> str:
    """Count the verdicts, as in "Worse in 3 of 5 settings, and undecided in 2"."""
    if all(conclusion.obstacle for conclusion in conclusions):
        return f"This protocol cannot show it: {conclusions[0].obstacle}"
    counts = Counter(conclusion.verdict for conclusion in conclusions)
    (first, count), *others = [(word, counts[verdict]) for verdict, word in words.items() if counts[verdict]]
    if not others:
        return capitalised(first) + (f" in all {count} settings" if count > 1 else "")
    parts = [f"{first} in {count} of {counted(len(conclusions), 'setting')}"]
    return capitalised(listed(parts + [f"{word} in {count}" for word, count in others]))


def _range(conclusions: Sequence[Conclusion]) -> str:
    """Word from where to where the differences run, if they are all in one metric."""
    judged = [
        conclusion
        for conclusion in conclusions
        if not conclusion.obstacle and math.isfinite(conclusion.estimate.mean)
    ]
    if len({conclusion.metric for conclusion in judged}) != 1:
        return ""
    metric = METRICS[judged[0].metric]
    if len(judged) == 1:
        return f": {metric.label} {change(metric, judged[0].estimate)}"
    means = [conclusion.estimate.mean for conclusion in judged]
    least, most = (change(metric, Estimate(end)) for end in (min(means), max(means)))
    return f": the differences in {metric.label} run from {least.removesuffix(' points')} to {most}"
