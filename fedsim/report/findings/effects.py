"""A GLM's effects in a few sentences. Each estimate has its one 95% interval, as in the table."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedsim.privacy.statement import epsilon_text
from fedsim.report.runs.effects import Effects, Line
from fedsim.report.words import about, p_text
from fedsim.stats.intervals import Estimate
from fedsim.wording import counted, listed

_MOST_NAMED = 4


def effect_text(estimate: Estimate, null: float = 1) -> str:
    """Format an estimate with enough digits to tell its ends from each other, and from no effect."""
    for digits in range(3, 10):
        mean, low, high = texts = [_rounded(value, digits) for value in estimate]
        ends = texts[1:] if estimate.has_interval else texts[:1]
        if len(set(ends)) == len(ends) and all(float(end) != null for end in ends):
            break
    if estimate.mean == null and not estimate.has_interval:
        return f"{null:g}"
    return mean if math.isnan(estimate.low) else f"{mean} [{low}, {high}]"


def _rounded(value: float, digits: int) -> str:
    """Round as a paper prints a ratio: with three `digits`, to 0.012, 0.65, 1.23 or 12.3."""
    if 0.1 <= abs(value) < 10:
        return f"{value:.{digits - 1}f}"
    if 1000 <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:#.{digits - (abs(value) < 1)}g}".rstrip(".")


def shown_text(effects: Effects, estimate: Estimate) -> str:
    """Format an estimate of the linear predictor as a ratio, or as a difference."""
    return effect_text(effects.shown(estimate), int(effects.is_ratio))


def findings(effects: Effects) -> list[str]:
    """Word a setting's effects, the clearest first."""
    sentences = [main_effects(effects), *_joint_tests(effects), *_without_figures(effects)]
    if ratios := effects.width_ratios if effects.has_noise else []:
        sentences.append(f"the intervals include the noise, and are {times_as_wide(ratios)} as without it.")
    tests = len(effects.estimated)
    spreads = ((line, effects.spread(line)) for line in effects.estimated)
    if varying := [f"“{line.label}”" for line, spread in spreads if spread and spread.p_value < 0.05 / tests]:
        sentences.append(
            f"the sites' own estimates differ beyond chance for {listed(list(dict.fromkeys(varying)))}: the "
            "federation's one value need not hold at each site."
        )
    return [about(effects.group.label, sentence) for sentence in sentences if sentence]


def main_effects(effects: Effects) -> str:
    """Give the clearest estimates, and say what they are adjusted for."""
    if not (lines := [line for line in effects.estimated if line.kind == "term"]):
        return ""
    held = ["the site"] if effects.facts["site_intercepts"] else []
    if effects.table["variable"].nunique() > 1:
        held.append("the other terms")
    opening = f"adjusted for {listed(held)}, " if held else ""
    named = [f"{shown_text(effects, line.estimate)} for {_subject(effects, line)}" for line in lines]
    text = f"{opening}the {effects.measure} is {'; '.join(named[:_MOST_NAMED])}."
    if not effects.facts["errors"]:
        return f"{text} {why_no_intervals(effects)}"
    if len(lines) > _MOST_NAMED:
        clear = sum(line.estimate.excludes(0) for line in lines)
        text += (
            f" These are the clearest of {len(lines):,}, and the intervals of {clear:,} leave out "
            f"{effects.is_ratio:d}. No interval allows for their number."
        )
    return text


def _subject(effects: Effects, line: Line) -> str:
    """Say what an estimate is for, as in "sex: M (against F)"."""
    asides = [line.against and f"against {line.against}", line.given, effects.heading(line.output)]
    return f"{line.label} ({'; '.join(filter(None, asides))})" if any(asides) else line.label


def why_no_intervals(effects: Effects) -> str:
    """Say why a fit has no intervals."""
    if effects.group.mechanism != "none":
        return (
            "An earlier release's private fit drew its estimates towards no effect, and they have no "
            "interval. Fit it again before you quote them."
        )
    return (
        f"The penalty (model.l2={effects.facts['l2']:g}) draws the estimates towards no effect, so the usual "
        "intervals would be wrong, and none is given."
    )


def _joint_tests(effects: Effects) -> Iterator[str]:
    """Word the tests of splines and of interactions."""
    curves, interactions = [], []
    for test in effects.tests.to_dict("records"):
        name = f"{test['variable']}, {test['output']}" if test["output"] else test["variable"]
        if test["test"] == "interaction":
            interactions.append(f"{name} ({p_text(test['p_value'], 'p')})")
        elif test["test"] == "not linear":
            [column, *_] = effects.facts["variables"][test["variable"]]["columns"]
            any_effect = effects.test(test["output"], column, "all terms")
            curves.append(
                f"{name} ({p_text(any_effect, 'p')} for any effect, and {p_text(test['p_value'], 'p')} "
                "against a straight line)"
            )
    if curves:
        yield f"fitted as a curve: {listed(curves, _MOST_NAMED)}."
    if interactions:
        yield f"tests of interaction: {listed(interactions, _MOST_NAMED)}."


def _without_figures(effects: Effects) -> Iterator[str]:
    """Name the terms that have no figure, with the reasons."""
    omitted, by_reason = effects.facts["omitted"], dict[str, list[str]]()
    for term, reason in omitted.items():
        by_reason.setdefault(reason, []).append(f"“{term}”")
    clauses = [
        f"{'each of ' if terms[1:] else ''}{listed(terms, _MOST_NAMED)} {reason}"
        for reason, terms in by_reason.items()
    ]
    if clauses:
        more = "; the table has the others" if len(clauses) > _MOST_NAMED else ""
        has = "has" if len(omitted) == 1 else "have"
        yield f"{counted(len(omitted), 'term')} {has} no figure: {'; '.join(clauses[:_MOST_NAMED])}{more}."
    elif not effects.lines:
        yield "no term has an estimate: see the warnings."


def times_as_wide(ratios: Sequence[float]) -> str:
    """Word some ratios of widths by their median and their range."""
    low, median, high = (f"{ratio:.2f}" for ratio in np.quantile(ratios, [0, 0.5, 1]))
    return f"{median} times as wide" + (f" (the median; from {low} to {high})" if low != high else "")


def widths_by_epsilon(series: Sequence[Effects], ratios: Sequence[Sequence[float]]) -> str:
    """Say how wide the intervals are at each ε of a series, from each one's ratios of widths."""
    clauses = []
    for effects, its_ratios in zip(series, ratios, strict=True):
        width = f"{np.median(its_ratios):.2f} times as wide" if its_ratios else "missing"
        lost = len(effects.facts["omitted"])
        without = f", with no figure for {counted(lost, 'term')}" if lost else ""
        clauses.append(f"{width} at ε = {epsilon_text(effects.group.epsilon)}{without}")
    return f"against the exact fit, the median interval is {'; '.join(clauses)}."
