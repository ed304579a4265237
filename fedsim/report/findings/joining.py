"""Does a client gain from joining, and from which ε on?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedsim.analyses.scores.parts import FEWEST_EVENTS, INFORMATIVE, Part
from fedsim.analyses.scores.score import Scores
from fedsim.report.findings.calibration import calibration_of, risks
from fedsim.report.findings.finding import Answer, Comparison, Conclusion, compare
from fedsim.report.findings.scores import comparison_remedy, evidence_text, verdict_clause
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, Scored
from fedsim.report.runs.series import epsilon_series
from fedsim.report.words import about, change
from fedsim.stats.between_sites import shrunken
from fedsim.stats.budgets import break_even
from fedsim.stats.intervals import Z95, Estimate
from fedsim.types import FEDERATED, LOCAL_ONLY

ALL = "(all)"
"""The subject of the verdict on all clients together."""
_FEWEST_TO_SHRINK, _FEWEST_FOR_TREND = 4, 6
_EVENTS_FOR_ERROR = 30
_MOST_SPELT_OUT = 3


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

    @cached_property
    def of(self) -> dict[str, Comparison]:
        return {site.name: self._gain(site) for site in self.scored.sites}

    def _gain(self, site: Part) -> Comparison:
        """Compare the federated model with the local-only one on a site's test rows."""
        scores = site.scores if site.has(self.metric) else {FEDERATED: Scores(), LOCAL_ONLY: Scores()}
        federated, alone = scores[FEDERATED][self.metric], scores[LOCAL_ONLY][self.metric]
        gain = compare(federated, alone, self.scored.margin(self.metric), self.tests)
        if site.obstacle:  # So few events give no interval that could be trusted.
            bare = Estimate(gain.estimate.mean)
            return replace(gain, verdict=Answer.UNDECIDED, estimate=bare, joint=bare)
        return gain

    @cached_property
    def together(self) -> Comparison | None:
        """Compare the federated model with the clients' own, on all test rows and within clients."""
        scored, group = self.scored, self.scored.group
        if len(scored.sites) < 2:
            return None
        joined, alone = scored.joined_and_alone()
        # Each fold tests on the others' training rows, so they share their luck.
        gain = compare(joined, alone, scored.margin(self.metric), scored.settings, min(group.folds, 2))
        return gain if gain.estimate.has_interval and joined.events >= FEWEST_EVENTS else None

    @cached_property
    def shrunken(self) -> dict[str, Estimate]:
        """Estimate each client's gain with the help of the others', and above all of those of its size."""
        sites = [
            site
            for site in self.scored.sites
            if site.informative and math.isfinite(self.of[site.name].estimate.mean)
        ]
        means, lows, highs = np.reshape([self.of[site.name].estimate for site in sites], (-1, 3)).T
        errors, events = (highs - lows) / (2 * Z95), np.array([site.informative for site in sites])
        if len(sites) < _FEWEST_TO_SHRINK or not (errors > 0).any():
            return {}
        # A few events say little of their own error, which is then at least what is usual for so many.
        usual = np.median((errors * np.sqrt(events))[errors > 0]) / np.sqrt(events)
        errors = np.where((events >= _EVENTS_FOR_ERROR) & (errors > 0), errors, np.fmax(errors, usual))
        sizes = np.log([site.rows for site in sites]) if len(sites) >= _FEWEST_FOR_TREND else None
        return dict(zip((site.name for site in sites), shrunken(means, errors, sizes), strict=True))

    def faults(self, site: Part) -> str:
        """Say how the federated model's risks are off at this site; empty if they are not shown to be."""
        return calibration_of(site.scores[FEDERATED], self.tests).faults if site.scores else ""


def gains(board: Scoreboard) -> dict[Group, Gains]:
    """Compute the gains of each setting in which clients also trained alone."""
    return {group: Gains(scored) for group, scored in board.items() if scored.has(LOCAL_ONLY)}


def joining(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each client whether the federated model beats the one that it trains alone."""
    for group, setting in gains(board).items():
        if setting.together:
            yield _of_all(setting, setting.together)
        for site in setting.scored.sites:
            gain, text, brief = setting.of[site.name], _sentence(setting, site), ""
            if gain.verdict == Answer.UNDECIDED and (estimate := setting.shrunken.get(site.name)):
                text += (
                    f" With the other clients' help its gain is put at {change(setting.metric, estimate)}."
                )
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


def _of_all(setting: Gains, gain: Comparison) -> Conclusion:
    """Conclude on all clients together."""
    group, metric = setting.scored.group, setting.metric
    text = (
        f"For all clients together, joining {verdict_clause(gain, 'training alone')}: {evidence_text(gain)}."
    )
    if gain.verdict == Answer.UNDECIDED:
        text += f" {comparison_remedy(group, gain)}"
    return Conclusion(
        gain.verdict,
        gain.estimate,
        group=group,
        subject=ALL,
        metric=metric.name,
        text=text,
        name="all clients together",
        brief=f"{metric.label} {change(metric, Estimate(gain.estimate.mean))}",
    )


def all_clients_in_short(conclusions: Sequence[Conclusion]) -> list[str]:
    """Spell out the verdict on all clients, where those on single clients are only tallied."""
    of_all = [
        about(conclusion.group.label, conclusion.text)
        for conclusion in conclusions
        if conclusion.subject == ALL
    ]
    return of_all if len(of_all) <= _MOST_SPELT_OUT < len(conclusions) else []


def better_alone(series: Sequence[Group], board: Scoreboard) -> dict[Answer, list[float]]:
    """Find the values of ε at which the clients together are behind their own models, by verdict."""
    behind: dict[Answer, list[float]] = {Answer.WORSE: [], Answer.UNDECIDED: []}
    for group, setting in gains({group: board[group] for group in series}).items():
        if (
            (gain := setting.together)
            and gain.verdict in behind
            and gain.estimate.mean * gain.metric.sign < 0
        ):
            behind[gain.verdict].append(group.epsilon)
    return behind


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
