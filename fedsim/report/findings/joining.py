"""Does a client gain from joining, and from which ε on?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedsim.analyses.scores.parts import FEWEST_EVENTS, INFORMATIVE, Part
from fedsim.analyses.scores.score import Scores
from fedsim.report.findings.calibration import calibration_of, risks
from fedsim.report.findings.finding import Answer, Comparison, Conclusion, compare
from fedsim.report.findings.scores import comparison_remedy, evidence_text, verdict_clause
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, Scored
from fedsim.report.runs.series import epsilon_series
from fedsim.report.words import change
from fedsim.stats.budgets import break_even
from fedsim.stats.intervals import Estimate
from fedsim.types import FEDERATED, LOCAL_ONLY


def sweeps(board: Scoreboard) -> list[tuple[str, list[Group]]]:
    """Find the series over ε that have the same clients throughout, each ending in its reference."""
    groups = [group for group, scored in board.items() if scored.has(LOCAL_ONLY)]
    candidates = [
        (series.label, [*series.groups, *filter(None, [series.reference])])
        for series in epsilon_series(groups)
    ]
    return [
        (label, members)
        for label, members in candidates
        if len(members) > 1 and len({tuple(group.summary["client_names"]) for group in members}) == 1
    ]


class Gains:
    """Each client's gain from joining. The verdicts allow for the number of clients and settings."""

    def __init__(self, scored: Scored) -> None:
        self.scored, self.metric = scored, scored.main_metric
        self.tests = scored.settings * max(1, sum(not site.obstacle for site in scored.sites))
        self.of = {site.name: self._gain(site) for site in scored.sites}

    def _gain(self, site: Part) -> Comparison:
        """Compare the federated model with the local-only one on a site's test rows."""
        scores = site.scores if site.has(self.metric) else {FEDERATED: Scores(), LOCAL_ONLY: Scores()}
        federated, alone = scores[FEDERATED][self.metric], scores[LOCAL_ONLY][self.metric]
        gain = compare(federated, alone, self.scored.margin(self.metric), self.tests)
        if site.obstacle:  # So few events give no interval that could be trusted.
            bare = Estimate(gain.estimate.mean)
            return replace(gain, verdict=Answer.UNDECIDED, estimate=bare, joint=bare)
        return gain

    def faults(self, site: Part) -> str:
        """Say how the federated model's risks are off at this site; empty if they are not shown to be."""
        return calibration_of(site.scores[FEDERATED], self.tests).faults if site.scores else ""


def gains(board: Scoreboard) -> dict[Group, Gains]:
    """Compute the gains of each setting in which clients also trained alone."""
    return {group: Gains(scored) for group, scored in board.items() if scored.has(LOCAL_ONLY)}


def joining(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each client whether the federated model beats the one that it trains alone."""
    for group, setting in gains(board).items():
        for site in setting.scored.sites:
            gain, text, brief = setting.of[site.name], _sentence(setting, site), ""
            if faults := setting.faults(site):
                text += f" The federated model's {risks(group)} there are {faults}."
            if gain.verdict != Answer.UNDECIDED:
                brief = f"{setting.metric.label} {change(setting.metric, Estimate(gain.estimate.mean))}"
            yield Conclusion(
                gain.verdict,
                gain.estimate,
                group=group,
                subject=site.name,
                metric=setting.metric.name,
                text=text,
                name=site.who,
                brief=brief,
            )


def _sentence(setting: Gains, site: Part) -> str:
    """Word one client's verdict on joining."""
    gain = setting.of[site.name]
    if site.obstacle or math.isnan(gain.estimate.mean):
        lacks_model = site.scores and LOCAL_ONLY not in site.scores
        need = "Rows to train on" if lacks_model else f"{FEWEST_EVENTS} or more {INFORMATIVE[site.task]}"
        why = site.obstacle or f"no fold in which {setting.metric.label} is defined"
        return f"Whether {site.who} gains cannot be told: it has {why}. {need} would be needed to settle it."
    text = f"For {site.who}, joining {verdict_clause(gain, 'training alone')}: {evidence_text(gain)}."
    if gain.verdict == Answer.UNDECIDED:
        text += f" {comparison_remedy(setting.scored.group, gain)}"
    if gain.verdict == Answer.BETTER and calibration_of(site.scores[LOCAL_ONLY], setting.tests).overfits:
        text += " Its own model overfits, so a simpler one might come nearer."
    return text


def joining_from(series: Sequence[Gains], site: Part) -> tuple[float, float]:
    """Find the ε from which a client is ahead on average, and clearly. NaN stands for none."""
    gains = [setting.of[site.name].joint.times(setting.metric.sign) for setting in series]
    return break_even([setting.scored.group.epsilon for setting in series], gains)
