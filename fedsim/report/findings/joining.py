"""Does a client gain from joining, and from which ε on?"""

import math
from collections.abc import Iterator, Sequence

from fedsim.analyses.scores.parts import FEWEST_EVENTS, INFORMATIVE, Site
from fedsim.report.findings.calibration import calibration_of, risks
from fedsim.report.findings.finding import Answer, Conclusion, Finding, compare
from fedsim.report.findings.scores import gap_remedy, verdict_clause
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, Scored
from fedsim.report.runs.series import epsilon_series
from fedsim.report.words import change, level
from fedsim.stats.budgets import break_even
from fedsim.stats.intervals import Estimate
from fedsim.types import FEDERATED, LOCAL_ONLY


def sweeps(board: Scoreboard) -> list[tuple[str, list[Group]]]:
    """The series over ε that have the same clients throughout, each ending in its reference."""
    groups = [group for group, scored in board.items() if scored.has(LOCAL_ONLY)]
    found = [(each.label, [*each.groups, *filter(None, [each.reference])]) for each in epsilon_series(groups)]
    return [
        (label, own)
        for label, own in found
        if len(own) > 1 and len({tuple(group.summary["client_names"]) for group in own}) == 1
    ]


class Gains:
    """Each client's gain in one setting. Its intervals hold together over the clients and the settings."""

    def __init__(self, scored: Scored) -> None:
        self.scored, self.metric = scored, scored.main_metric
        self.tests = scored.settings * max(1, sum(not site.obstacle for site in scored.sites))
        self.of = {site.name: self._gain(site) for site in scored.sites}

    def _gain(self, site: Site) -> Finding:
        if site.obstacle:  # So few events give no interval that could be trusted.
            mean = site.gain(self.metric).value if site.has(self.metric) else math.nan
            return Finding(Answer.UNDECIDED, Estimate(mean))
        gain = site.gain(self.metric).estimate(self.tests)
        return compare(gain, self.metric.higher_is_better, self.scored.margin(self.metric))

    def faults(self, site: Site) -> str:
        """How the federated model's risks are off at this site; empty if they are not shown to be."""
        return calibration_of(site.scores[FEDERATED], self.tests).faults if site.scores else ""


def gains(board: Scoreboard) -> dict[Group, Gains]:
    return {group: Gains(scored) for group, scored in board.items() if scored.has(LOCAL_ONLY)}


def joining(board: Scoreboard) -> Iterator[Conclusion]:
    for group, each in gains(board).items():
        for site in each.scored.sites:
            found, faults = each.of[site.name], each.faults(site)
            text = _sentence(
                each, site
            ) + f" The federated model's {risks(group)} there are {faults}." * bool(faults)
            yield Conclusion(
                found.verdict,
                found.estimate,
                group=group,
                subject=site.name,
                metric=each.metric.name,
                text=text,
                name=site.who,
                brief=""
                if found.verdict == Answer.UNDECIDED
                else f"{each.metric.label} {change(each.metric, Estimate(found.estimate.mean))}",
            )


def _sentence(each: Gains, site: Site) -> str:
    found, metric, margin = each.of[site.name], each.metric, each.scored.margin(each.metric)
    if site.obstacle or math.isnan(found.estimate.mean):
        lacks_model = site.scores and LOCAL_ONLY not in site.scores
        need = "Rows to train on" if lacks_model else f"{FEWEST_EVENTS} or more {INFORMATIVE[site.task]}"
        why = site.obstacle or f"no fold in which {metric.label} is defined"
        return f"Whether {site.who} gains cannot be told: it has {why}. {need} would be needed to settle it."
    ours, alone = (level(metric, site.scores[model][metric].value) for model in (FEDERATED, LOCAL_ONLY))
    settle = f" {gap_remedy(each.scored.group, found.estimate, margin)}" * (found.verdict == Answer.UNDECIDED)
    if found.verdict == Answer.BETTER and calibration_of(site.scores[LOCAL_ONLY], each.tests).overfits:
        settle = " Its own model overfits, so a simpler one might come nearer."
    return (
        f"For {site.who}, joining {verdict_clause(found.verdict, 'training alone', metric, margin)}: "
        f"{metric.label} {ours} against {alone}, a difference of {change(metric, found.estimate)}.{settle}"
    )


def joining_from(series: Sequence[Gains], site: Site) -> tuple[float, float]:
    """From which ε on a client is ahead on average, and clearly. NaN stands for none."""
    gains = [each.of[site.name].estimate.times(each.metric.sign) for each in series]
    return break_even([each.scored.group.epsilon for each in series], gains)
