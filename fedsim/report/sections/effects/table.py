"""The tables of a GLM's terms and of its joint tests."""

import math
from collections.abc import Iterator
from typing import Any

from fedsim.report.findings.effects import shown_text, why_no_intervals
from fedsim.report.methods import gaps
from fedsim.report.render.blocks import Shown, TableBlock, tabulate
from fedsim.report.runs.effects import Effects, Line
from fedsim.report.words import DASH, about, p_text
from fedsim.stats.intervals import Estimate
from fedsim.stats.suppression import SMALLEST_CELL
from fedsim.wording import file_name, listed, printable

_MOST_ROWS, _MOST_PRINTED = 500, 30
_HYPOTHESES = {
    "all terms": "the column has no effect",
    "interaction": "there is no interaction",
    "not linear": "the curve is a straight line",
}


def clearest(effects: Effects, most: int) -> list[Line]:
    """Take all lines in their order or, if they are too many, those of the clearest estimates."""
    if len(effects.lines) <= most:
        return effects.lines
    kept = {(line.output, line.term) for line in effects.estimated[:most]}
    return [line for line in effects.lines if (line.output, line.term) in kept and line.kind != "reference"]


def cut_short(effects: Effects, lines: list[Line]) -> str:
    """Say for a caption that it has only some of the terms, if so."""
    if len(lines) == len(effects.lines):
        return ""
    return f" These are the {len(lines)} clearest of {len(effects.estimated):,}; coefficients.csv has all."


def estimate_cell(effects: Effects, line: Line) -> Shown:
    """Show a line's estimate, or what stands in its place."""
    if line.kind == "reference":
        return Shown(Estimate(float(effects.is_ratio)), f"{effects.is_ratio:d} (reference)")
    if math.isnan(line.estimate.mean):
        return Shown(line.estimate, "no figure" if line.kind == "omitted" else DASH)
    return Shown(effects.shown(line.estimate), shown_text(effects, line.estimate))


def _count(count: float) -> Shown | None:
    return None if math.isnan(count) else Shown(int(count), f"{count:,.0f}")


def _p_cell(p_value: float) -> Shown | None:
    return None if math.isnan(p_value) else Shown(p_value, p_text(p_value))


def _row(effects: Effects, line: Line) -> dict[str, Any]:
    spread = effects.spread(line) if line.kind in ("term", "interaction") else None
    exact, ratio = line.exact, line.width_ratio
    return {
        "outcome": effects.heading(line.output),
        "term": line.name,
        "rows" if effects.group.settings.get("dataset.group_column") else "patients": _count(line.rows),
        "events": _count(line.events),
        effects.measure: estimate_cell(effects, line),
        "p": _p_cell(line.p_value),
        "exact": None if math.isnan(exact.mean) else Shown(effects.shown(exact), shown_text(effects, exact)),
        "times as wide": None if math.isnan(ratio) else Shown(ratio, f"{ratio:.2f}"),
        "I² between sites": spread and Shown(spread.share, f"{spread.share:.0%}"),
        "note": line.note,
    }


def of_terms(effects: Effects) -> TableBlock:
    """Tabulate the federated model's terms."""
    lines = clearest(effects, _MOST_ROWS)
    rows = [_row(effects, line) for line in lines]
    caption = " ".join(_caption(effects, lines)) + cut_short(effects, lines)
    if any(row["I² between sites"] for row in rows):
        caption += " I² is the share of the spread of the sites' own exact estimates that is beyond chance."
    label = effects.group.label
    return tabulate(file_name("coefficients", label), about(label, caption), rows)


def _caption(effects: Effects, lines: list[Line]) -> Iterator[str]:
    """Say what the estimates mean, which rows they rest on, and how to read each kind of line."""
    facts, kinds = effects.facts, {line.kind for line in lines}
    yield f"{_meaning(effects)}, with the other terms held fixed: an association, which need not be a cause."
    yield _rows_fitted(effects)
    if facts["errors"]:
        errors = "95% intervals include the noise" if effects.has_noise else "intervals are 95%"
        robust = " and cluster-robust" if facts["errors"] == "cluster-robust" else ""
        yield f"The {errors}{robust}; neither they nor the p-values allow for the number of terms."
    else:
        yield why_no_intervals(effects)
    if not facts.get("rows_noise_sd") and (sentence := gaps(effects, briefly=True)):
        yield sentence
    if facts["imputations"] and any(math.isfinite(line.rows) for line in lines):
        yield "A line counts the patients whose value is known."
    if any(line.is_hidden for line in lines):
        yield (
            f"A count that would single out fewer than {SMALLEST_CELL} patients is left out, as is any "
            "from which one could be worked out, here or in Table 1; the run's coefficients.csv has them."
        )
    if "interaction" in kinds:
        combined = "multiplies" if effects.is_ratio else "adds to"
        yield (
            f"A term marked “at” holds only there, though its counts are of all rows. An interaction "
            f"{combined} it for another level, or for each unit more."
        )
    if "spline" in kinds:
        yield "A spline's p is the joint test of its terms."
    if named := [f"“{term}”" for term in facts["between_sites"]]:
        yield f"The interval of {listed(named)} comes from the differences between sites."
    if any(math.isfinite(line.exact.mean) for line in lines):
        yield "“Exact” is the fit to the same rows without noise, which lies outside ε."
    if len(effects.group.runs) > 1:
        yield "All figures are the first seed's."


def _meaning(effects: Effects) -> str:
    """Say what the measure is of."""
    group, classes = effects.group, effects.group.classes
    target = group.summary.get("target") or group.settings.get("dataset.target")
    if group.task == "regression":
        return f"the difference in “{target}”"
    if group.task == "survival":
        causes = "each cause, with the other as censoring" if effects.lines[0].output else "the event"
        return f"the {effects.measure} of {causes}"
    outcome = f"“{classes[1]}”" if len(classes) == 2 else "each class"
    return f"the odds ratio of {outcome} against “{classes[0]}”" + (f" in “{target}”" if target else "")


def _rows_fitted(effects: Effects) -> str:
    facts = effects.facts
    source = (
        "The fit is to all rows" if facts["fit"] == "all rows" else "The fit is to fold 0's training rows"
    )
    if "rows" not in facts:
        return f"{source}."
    if facts["missing"] == "complete":
        source += " without a gap"
    if facts.get("rows_noise_sd"):
        return f"{source}: about {facts['rows']:,}, a count with noise of SD {facts['rows_noise_sd']:.0f}."
    events = f", with {facts['events']:,} events" if "events" in facts else ""
    return f"{source}: {facts['rows']:,}{events}."


def as_text(effects: Effects) -> list[str]:
    """Lay the table out for the terminal, unless it is long or its findings said all."""
    if not (effects.estimated and 2 < len(effects.lines) <= _MOST_PRINTED):
        return []
    frame = tabulate("", "", [_row(effects, line) for line in effects.lines]).frame
    frame = frame.drop(columns=["I² between sites", "note"], errors="ignore")
    columns = [[printable(text) for text in (name, *frame[name])] for name in frame]
    padded = [[text.ljust(max(map(len, column))) for text in column] for column in columns]
    return ["  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def of_joint_tests(effects: Effects) -> Iterator[TableBlock]:
    """Tabulate the joint tests, if there are any."""
    rows = [
        {
            "outcome": effects.heading(test["output"]),
            "variable": test["variable"],
            "tests that": _HYPOTHESES[test["test"]],
            "df": test["df"],
            "Wald χ²": Shown(test["statistic"], f"{test['statistic']:,.1f}"),
            "p": _p_cell(test["p_value"]),
        }
        for test in effects.tests.to_dict("records")
    ]
    caption = "Joint Wald tests of several terms. A column's test includes its interactions."
    if effects.facts["imputations"]:
        caption += " They are pooled over the imputations (D1)."
    if rows:
        yield tabulate("joint_tests", caption, rows)
