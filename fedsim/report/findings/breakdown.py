"""Do a model's scores hold at other sites, on later rows, and in each subgroup?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, logit

from fedsim.analyses.scores.parts import Part
from fedsim.report.findings.calibration import calibration_of, risks
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scored
from fedsim.report.words import in_sentence, level
from fedsim.stats.between_sites import Spread, between_sites
from fedsim.stats.intervals import Z95, Estimate
from fedsim.tasks.metrics import Metric
from fedsim.types import FEDERATED
from fedsim.wording import counted, listed

SITE, PERIOD = "site", "period"
_LEVEL = 0.05


@dataclass(frozen=True)
class Breakdown:
    """One setting's test rows in parts: `by` SITE or PERIOD where it is `external`, or else by a column."""

    scored: Scored
    by: str
    parts: list[Part]
    external: bool
    tests: int = 1
    """How many breakdowns are judged together."""

    @property
    def group(self) -> Group:
        return self.scored.group

    @property
    def metric(self) -> Metric:
        return self.scored.main_metric

    @property
    def stem(self) -> str:
        """The start of its files' names."""
        return f"external_by_{self.by}" if self.external else f"subgroups_{self.by}"

    @cached_property
    def judged(self) -> list[Part]:
        """The parts with enough rows for an interval."""
        return [part for part in self.parts if not part.too_few and self._score(part).has_interval]

    def _score(self, part: Part) -> Estimate:
        return part.scores[FEDERATED][self.metric].estimate()

    def faults(self, part: Part) -> str:
        """Say how the federated model's risks are off in a part; empty if not shown to be."""
        tests = self.tests * max(1, len(self.judged))
        return calibration_of(part.scores[FEDERATED], tests).faults if part.scores else ""

    @cached_property
    def spread(self) -> Spread | None:
        """Combine the parts' scores by random effects.

        A score from 0 to 1 is combined on the logit scale, where its error is nearer to normal.
        """
        means, lows, highs = np.reshape([self._score(part) for part in self.judged], (-1, 3)).T
        errors = (highs - lows) / (2 * Z95)
        if self.metric.range != (0, 1):
            return between_sites(means, errors)
        means = np.clip(means, errors / 2, 1 - errors / 2)
        spread = between_sites(logit(means), errors / (means * (1 - means)))
        if not spread:
            return None
        mean, new_site = (Estimate(*expit(estimate).tolist()) for estimate in (spread.mean, spread.new_site))
        return spread._replace(mean=mean, new_site=new_site, sd=spread.sd * mean.mean * (1 - mean.mean))

    @property
    def summary(self) -> dict[str, Estimate]:
        """The mean over sites and what a new one can expect. Other parts are no sample, and get none."""
        if not (self.spread and self.external and self.by == SITE):
            return {}
        return {"mean": self.spread.mean} | (
            {"a new site": self.spread.new_site} if self.spread.sites > 2 else {}
        )

    @property
    def sentence(self) -> str:
        """Word the range of the parts' scores, and whether they differ beyond chance."""
        metric, judged = self.metric, self.judged
        lead = f"by “{self.by}”"
        if self.external:
            lead = "at sites that took no part in its training" if self.by == SITE else "on later rows"
        if not self.spread:
            overall = in_sentence(metric, self.scored.estimate(metric))
            return (
                f"{lead}, the federated model has {overall}. Fewer than two "
                f"{self.by if self.external else 'subgroup'}s have enough test rows to compare."
            )
        low, high = (pick(judged, key=lambda part: self._score(part).mean) for pick in (min, max))
        ends = [f"{level(metric, self._score(part).mean)} ({part.name})" for part in (low, high)]
        noun = counted(len(judged), self.by if self.external else "subgroup")
        differ = (
            f"They differ by more than chance (p {_p(self.spread.p_value)})."
            if self.spread.p_value < _LEVEL / self.tests
            else f"Chance could give that spread (p {_p(self.spread.p_value)}), but they need not be equal."
        )
        text = f"{lead}, the federated model's {metric.label} runs from {' to '.join(ends)} over {noun}. "
        text += differ
        if summary := self.summary:
            text += f" Their mean is {in_sentence(metric, summary['mean'])}"
            text += f", with an SD of {level(metric, self.spread.sd)} between sites"
            if math.isfinite((new := self.spread.new_site.within(*metric.range)).low):
                text += (
                    f"; one more such site can expect {level(metric, new.low)} to {level(metric, new.high)}"
                )
            text += "."
        off = [f"{fault} for {part.name}" for part in self.parts if (fault := self.faults(part))]
        return f"{text} Its {risks(self.group)} are {listed(off, 4)}." if off else text


def _p(value: float) -> str:
    """Format a p-value to follow the letter p."""
    return "< 0.001" if value < 0.001 else f"= {value:.2g}"


def breakdowns(scored: Scored) -> Iterator[Breakdown]:
    """Split a setting's scores by held-out site or period, and by each subgroup column."""
    if (split := scored.group.settings["split"]) == "site":
        yield Breakdown(scored, SITE, [site for site in scored.sites if site.rows], True, scored.settings)
    elif split == "time":
        yield Breakdown(scored, PERIOD, scored.periods, True, scored.settings)
    for column, parts in scored.subgroups.items():
        yield Breakdown(scored, column, parts, False, scored.settings * len(scored.subgroups))
