"""Do a model's scores hold at other sites, on later rows, and in each subgroup?"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, logit

from fedsim.analyses.scores.parts import Part
from fedsim.analyses.scores.score import Scores
from fedsim.report.findings.calibration import calibration_of, risks
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scored
from fedsim.report.words import amount, in_sentence, level
from fedsim.stats.between_sites import Spread, between_sites
from fedsim.stats.intervals import Z95, Estimate
from fedsim.tasks.metrics import BIAS, EXCESS_RISK, MEAN_RISK, OBSERVED, Metric
from fedsim.types import FEDERATED
from fedsim.wording import counted, listed

SITE, PERIOD = "site", "period"
RATIO = "observed over expected"
_LEVEL = 0.05
_FEWEST_SITES = 3


@dataclass(frozen=True)
class Breakdown:
    """One setting's test rows in parts: `by` SITE or PERIOD, or by a column.

    It is `external` if the model did not train on those sites or periods.
    """

    scored: Scored
    by: str
    parts: list[Part]
    external: bool
    tests: int = 1
    """How many breakdowns are judged together."""
    is_column: bool = False

    @property
    def group(self) -> Group:
        return self.scored.group

    @property
    def metric(self) -> Metric:
        return self.scored.main_metric

    @property
    def stem(self) -> str:
        """The start of its files' names."""
        if self.is_column:
            return f"subgroups_{self.by}"
        return f"external_by_{self.by}" if self.external else f"by_{self.by}"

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
        """Combine the parts' main scores by random effects."""
        return self._spread_of(self.metric)

    def _spread_of(self, metric: Metric) -> Spread | None:
        """Combine a score. One from 0 to 1 is combined on the logit scale, where it is nearer to normal."""
        estimates = [part.scores[FEDERATED][metric].estimate() for part in self.judged]
        means, lows, highs = np.reshape(estimates, (-1, 3)).T
        errors = (highs - lows) / (2 * Z95)
        if metric.range != (0, 1):
            return between_sites(means, errors)
        means = np.clip(means, errors / 2, 1 - errors / 2)
        spread = between_sites(logit(means), errors / (means * (1 - means)))
        return spread and _mapped(spread, expit, lambda mean: mean * (1 - mean))

    @cached_property
    def pooled(self) -> dict[str, Spread]:
        """Combine the sites' discrimination and calibration, by label. Other parts are no sample."""
        if self.by != SITE or self.is_column:
            return {}
        slope = self.scored.slope_metric
        spreads = {self.metric.label: self.spread, slope.label: self._spread_of(slope)}
        if self.group.task == "regression":
            spreads[BIAS.label] = self._spread_of(BIAS)
        else:
            logs = np.reshape([_log_ratio(part.scores[FEDERATED]) for part in self.judged], (-1, 2))
            spread = between_sites(*logs.T)
            spreads[RATIO] = spread and _mapped(spread, np.exp, lambda mean: mean)
        return {label: spread for label, spread in spreads.items() if spread}

    @property
    def summary(self) -> dict[str, Estimate]:
        """The mean over sites and what a new one can expect. Other parts are no sample, and get none."""
        if not (self.spread and self.pooled):
            return {}
        return {"mean": self.spread.mean} | (
            {"a new site": self.spread.new_site} if self.spread.sites > 2 else {}
        )

    @property
    def sentence(self) -> str:
        """Word the range of the parts' scores, and whether they differ beyond chance."""
        metric, judged = self.metric, self.judged
        lead, kind = (f"by “{self.by}”", "subgroup") if self.is_column else ("by site", self.by)
        if self.external:
            lead = "at sites that took no part in its training" if self.by == SITE else "on later rows"
        if not self.spread:
            overall = in_sentence(metric, self.scored.estimate(metric))
            return (
                f"{lead}, the {self.group.model_name} has {overall}. Fewer than two "
                f"{kind}s have enough test rows to compare."
            )
        low, high = (pick(judged, key=lambda part: self._score(part).mean) for pick in (min, max))
        ends = [f"{level(metric, self._score(part).mean)} ({part.name})" for part in (low, high)]
        noun = counted(len(judged), kind)
        differ = (
            f"They differ by more than chance (p {_p(self.spread.p_value)})."
            if self.spread.p_value < _LEVEL / self.tests
            else f"Chance could give that spread (p {_p(self.spread.p_value)}), but they need not be equal."
        )
        model = self.group.model_name
        text = f"{lead}, the {model}'s {metric.label} runs from {' to '.join(ends)} over {noun}. "
        text += differ
        if summary := self.summary:
            text += f" Their mean is {in_sentence(metric, summary['mean'])}"
            text += f", with an SD of {level(metric, self.spread.sd)} between sites"
            if math.isfinite((new := self.spread.new_site.within(*metric.range)).low):
                text += (
                    f"; one more such site can expect {level(metric, new.low)} to {level(metric, new.high)}"
                )
            text += "."
        for label, spread in self.pooled.items():
            if label != metric.label:
                text += f" The mean {label} is {_with_range(spread.mean)}"
                new = spread.new_site
                text += (
                    f", and at one more site {amount(new.low)} to {amount(new.high)}."
                    if new.has_interval
                    else "."
                )
        off = [f"{fault} for {part.name}" for part in self.parts if (fault := self.faults(part))]
        return f"{text} Its {risks(self.group)} are {listed(off, 4)}." if off else text


def _with_range(estimate: Estimate) -> str:
    return "{} ({} to {})".format(*map(amount, estimate))


def _mapped(spread: Spread, inverse: Callable[[Any], Any], derivative: Callable[[float], float]) -> Spread:
    """Take a spread back from the scale on which it was combined. `derivative` is at the mapped mean."""
    mean, new_site = (Estimate(*inverse(estimate).tolist()) for estimate in (spread.mean, spread.new_site))
    return spread._replace(mean=mean, new_site=new_site, sd=spread.sd * derivative(mean.mean))


def _log_ratio(scores: Scores) -> tuple[float, float]:
    """Give the logarithm of observed over expected, and its standard error by the delta method."""
    observed, expected = scores[OBSERVED], scores[MEAN_RISK]
    if not (observed.value > 0 and expected.value > 0):
        return math.nan, math.nan
    ratio = observed.value / expected.value
    covariance = (observed.variance + expected.variance - scores[EXCESS_RISK].variance) / 2
    variance = observed.variance + ratio**2 * expected.variance - 2 * ratio * covariance
    return math.log(ratio), math.sqrt(max(variance, 0)) / observed.value


def _p(value: float) -> str:
    """Format a p-value to follow the letter p."""
    return "< 0.001" if value < 0.001 else f"= {value:.2g}"


def breakdowns(scored: Scored) -> Iterator[Breakdown]:
    """Split a setting's scores by site or period, and by each subgroup column."""
    group = scored.group
    if not scored.has(FEDERATED):
        return
    split, of_sites = group.settings["split"], group.clients_are_sites and scored.has_sites
    if split == "site" or (of_sites and group.is_frozen and not group.is_apparent):
        yield Breakdown(scored, SITE, [site for site in scored.sites if site.rows], True, scored.settings)
    elif (
        of_sites and scored.settings == 1 and sum(not site.too_few for site in scored.sites) >= _FEWEST_SITES
    ):
        yield Breakdown(scored, SITE, scored.sites, False)
    if split == "time":
        yield Breakdown(scored, PERIOD, scored.periods, True, scored.settings)
    for column, parts in scored.subgroups.items():
        yield Breakdown(scored, column, parts, False, scored.settings * len(scored.subgroups), is_column=True)
