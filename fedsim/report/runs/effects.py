"""A GLM's stored coefficients as the lines of a paper's table: per a round unit, and with references."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from fedsim.report.runs.groups import Group
from fedsim.report.runs.hidden_counts import HiddenCounts
from fedsim.stats.between_sites import Spread, between_sites
from fedsim.stats.intervals import Estimate
from fedsim.stats.suppression import SMALLEST_CELL
from fedsim.store.files import read_json
from fedsim.store.folder import checked_file
from fedsim.types import CENTRAL, FEDERATED, LOCAL_ONLY

_UNKNOWN = Estimate(math.nan)
_COUNTS = ["rows", "events", "reference_rows", "reference_events"]


@dataclass(frozen=True)
class Line:
    """A line of the table of effects. `output` is its class or cause, where there are several.

    `estimate` is on the scale of the linear predictor, for one `unit`. Under privacy `exact` is that of the
    fit without noise. A category's line is `against` its reference, and a factor of an interaction holds only
    where the others are as `given`. A spline has one line, whose `p_value` is the joint test of its terms.
    """

    kind: Literal["term", "interaction", "reference", "spline", "omitted"]
    output: str
    term: str
    label: str
    estimate: Estimate = _UNKNOWN
    exact: Estimate = _UNKNOWN
    p_value: float = math.nan
    unit: float = 1.0
    rows: float = math.nan
    events: float = math.nan
    against: str = ""
    given: str = ""
    note: str = ""
    is_hidden: bool = False
    """Whether a count was left out, since it would single out a few patients."""

    @property
    def name(self) -> str:
        """Its label, with where it holds."""
        return f"{self.label} ({self.given})" if self.given else self.label

    def per(self, unit: float) -> Estimate:
        """Its estimate for another unit."""
        return Estimate(*(value * unit / self.unit for value in self.estimate))

    @property
    def width_ratio(self) -> float:
        """How many times as wide as the exact interval its own is."""
        exact = self.exact.high - self.exact.low
        return (self.estimate.high - self.estimate.low) / exact if exact > 0 else math.nan


class Effects:
    """What a setting's first seed stored of its GLM."""

    def __init__(self, group: Group) -> None:
        self.group, self.run = group, group.runs[0]
        self._hidden, self._stored_facts = HiddenCounts(self.run), group.summary["coefficients"]
        withheld = self._hidden.of_the_fit
        self.facts: Mapping[str, Any] = {
            name: fact for name, fact in self._stored_facts.items() if name not in withheld
        }
        stored = self.run.table("coefficients")
        assert stored is not None
        self._is_earlier = "role" not in stored
        table = _with_roles(stored, group.summary["features"]) if self._is_earlier else stored
        self.table = _with_output(table).fillna({"reference": ""})
        self.table = self.table.assign(**{name: math.nan for name in _COUNTS if name not in table})
        self._kinds = {line["column"]: line["read_as"] for line in group.summary["data"]["reading"]}

    @property
    def is_ratio(self) -> bool:
        return self.group.task != "regression"

    @property
    def measure(self) -> str:
        """What an estimate is called. An earlier release's survival model was logistic in each interval."""
        if self.group.task == "survival":
            return "interval's odds ratio" if self._is_earlier else "hazard ratio"
        return "odds ratio" if self.is_ratio else "difference"

    @property
    def has_noise(self) -> bool:
        """Whether the intervals include privacy's noise."""
        return self.facts["errors"] == "private" and self.group.noisy

    def heading(self, output: str) -> str:
        """Name a class against the first, or a cause."""
        return f"{output} against {self.group.classes[0]}" if output and self.group.classes else output

    def shown(self, estimate: Estimate) -> Estimate:
        """Turn an estimate into what the reader sees: a ratio, or a difference."""
        with np.errstate(over="ignore"):
            return Estimate(*np.exp(estimate).tolist()) if self.is_ratio else estimate

    def of(self, model: str, *roles: str) -> pd.DataFrame:
        """The stored lines of one model that have these roles."""
        return self.table[(self.table["model"] == model) & self.table["role"].isin(roles)]

    @cached_property
    def tests(self) -> pd.DataFrame:
        """The joint tests."""
        stored = self.run.table("joint_tests")
        columns = ["variable", "test", "df", "statistic", "p_value"]
        return _with_output(pd.DataFrame(columns=columns) if stored is None else stored)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The curves of effects."""
        stored = self.run.table("effects")
        table = pd.DataFrame(columns=["variable", "given"]) if stored is None else stored
        return _with_output(table).assign(given=table["given"].astype(object).fillna(""))

    @cached_property
    def document(self) -> dict[str, Any]:
        """model.json; empty if the run has none."""
        if "model.json" not in self.run.summary["checksums"]:
            return {}
        return dict(read_json(checked_file(self.run.folder, self.run.summary, "model.json")))

    @cached_property
    def lines(self) -> list[Line]:
        """The federated model's lines, by output and in the formula's order."""
        federated, lines = self.of(FEDERATED.label, "term", "spline"), []
        for output in self.table["output"].unique().tolist() or [""]:
            terms = federated[federated["output"] == output]
            for variable, its_terms in terms.groupby("variable", sort=False):
                its_lines = list(self._of_variable(str(variable), its_terms.to_dict("records")))
                lines += self._without_small_counts(str(variable), its_lines)
            shown = set(terms["term"])
            for term, reason in self.facts["omitted"].items():
                if term not in shown:
                    _insert(lines, Line("omitted", output, term, self._level_label(term), note=reason))
        return lines

    @cached_property
    def estimated(self) -> list[Line]:
        """The lines that have an estimate, the clearest first."""
        standardised = self.of(FEDERATED.label, "term").set_index(["output", "term"])["standardised"]

        def clarity(line: Line) -> float:
            width = line.estimate.high - line.estimate.low
            return abs(line.estimate.mean / width if width > 0 else standardised[line.output, line.term])

        lines = [line for line in self.lines if line.kind in ("term", "interaction")]
        return sorted(lines, key=clarity, reverse=True)

    @property
    def width_ratios(self) -> list[float]:
        """For each term that has both, the private interval's width over the exact one's."""
        return [line.width_ratio for line in self.estimated if math.isfinite(line.width_ratio)]

    def test(self, output: str, variable: str, test: str) -> float:
        """The p-value of a joint test; NaN if it was not made."""
        tests = self.tests
        chosen = (tests["output"] == output) & (tests["variable"] == variable) & (tests["test"] == test)
        return float(tests["p_value"][chosen].iloc[0]) if chosen.any() else math.nan

    def at_sites(self, line: Line) -> dict[int, Estimate]:
        """By client, its own estimate of a line."""
        terms = self._alone.get((line.output, line.term), self.table[:0]).to_dict("records")
        return {int(term["client"]): _estimate(term, line.unit) for term in terms}

    def spread(self, line: Line) -> Spread | None:
        """How the sites' own estimates of a line differ. Made-up clients are no sites."""
        terms = self._alone.get((line.output, line.term))
        if terms is None or not self.group.clients_are_sites:
            return None
        terms = terms.dropna(subset="standard_error")
        return between_sites(terms["estimate"], terms["standard_error"])

    @cached_property
    def _alone(self) -> dict[Any, pd.DataFrame]:
        return dict(list(self.of(LOCAL_ONLY.label, "term").groupby(["output", "term"])))

    @cached_property
    def _exact(self) -> dict[tuple[str, str], Mapping[Any, Any]]:
        """The central fit's lines. Without privacy they are the federation's, and so left out."""
        terms = self.of(CENTRAL.label, "term").to_dict("records") if self.group.mechanism != "none" else []
        return {(term["output"], term["term"]): term for term in terms}

    def _of_variable(self, variable: str, terms: list[dict[Any, Any]]) -> Iterator[Line]:
        """Yield the lines of one term of the formula."""
        about, first = self.facts["variables"].get(variable, {}), terms[0]
        given = _given(about.get("given", {}))
        plain = Line("term", first["output"], variable, variable, given=given)
        if first["role"] == "spline":
            yield self._spline(replace(plain, kind="spline", **_counts(first)), about)
            return
        is_category = not about.get("interaction") and first["term"].startswith(f"{variable}=")
        if is_category or self._kinds.get(variable) == "yes/no":
            plain = replace(plain, against=first["reference"] if is_category else "no")
        if plain.against:
            label = f"{variable}: {plain.against}"
            yield replace(plain, kind="reference", label=label, given="", **_counts(first, "reference_"))
        for term in terms:
            unit, exact = float(term["unit"]), self._exact.get((term["output"], term["term"]))
            line = replace(plain, term=term["term"], unit=unit, p_value=term["p_value"], **_counts(term))
            line = replace(line, estimate=_estimate(term, unit))
            line = replace(line, exact=_estimate(exact, unit)) if exact else line
            yield self._labelled(line, variable, term["reference"])

    def _without_small_counts(self, variable: str, lines: list[Line]) -> list[Line]:
        """Hide a variable's small counts, and any that would give back one of those or of Table 1's.

        The fit's totals less a variable's lines are those of its gaps, and can be small too.
        """
        counts = np.array([(line.rows, line.events) for line in lines], float)
        totals = np.array([self._stored_facts.get(name, math.nan) for name in ("rows", "events")])
        columns = self.facts["variables"].get(variable, {}).get("columns", [variable])
        by_table_one = self._hidden.of_terms(columns, *counts.T) if np.isfinite(counts).any() else set()
        rows, events = np.vstack([counts, totals - counts.sum(axis=0)]).T
        few_rows = (rows > 0) & (rows < SMALLEST_CELL)
        few_events = few_rows | ((rows > 0) & (np.minimum(events, rows - events) < SMALLEST_CELL))
        for name, few in (("rows", few_rows), ("events", few_events)):
            if name in by_table_one:
                few = np.isfinite([getattr(line, name) for line in lines])
            hidden = set(np.flatnonzero(few).tolist())
            if len(hidden) == 1:
                hidden.update([place for place in np.argsort(rows[:-1]).tolist() if place not in hidden][:1])
            blank: dict[str, Any] = {name: math.nan, "is_hidden": True}
            lines = [replace(line, **blank) if at in hidden else line for at, line in enumerate(lines)]
        return lines

    def _labelled(self, line: Line, variable: str, reference: str) -> Line:
        """Give a term's line its label, and a note where it cannot be read by itself."""
        about, unit = self.facts["variables"].get(variable, {}), f"{line.unit:,.10g}"
        if about.get("interaction"):
            label = line.term if line.unit == 1 else f"{line.term}, per {unit}"
            return replace(line, kind="interaction", label=label, note="interaction")
        if line.term != variable:
            return replace(line, label=f"{variable}: {line.term.removeprefix(f'{variable}=')}")
        if line.against:
            return replace(line, label=f"{variable}: yes")
        if reference:  # A marker of gaps.
            return replace(line, against=reference, note=f"against {reference}")
        days = " days" if self._kinds.get(variable) == "date" else ""
        note = "not the whole effect of its column" if about.get("shared") else ""
        return replace(line, label=f"{variable}, per {unit}{days}", note=note)

    def _spline(self, line: Line, about: Mapping[str, Any]) -> Line:
        """Complete a spline's line. No single coefficient of its basis means anything."""
        if about["interaction"]:
            p_value = self.test(line.output, line.term, "interaction")
            return replace(line, p_value=p_value, note="interaction of a spline")
        alone = not about["given"] and not about["shared"]
        p_value = self.test(line.output, about["columns"][0], "all terms") if alone else math.nan
        drawn = self.curves["variable"].isin(about["columns"]).any()
        return replace(line, p_value=p_value, given="", note="spline: see its curve" if drawn else "spline")

    def _level_label(self, term: str) -> str:
        """Label a category's term as its neighbours are; any other keeps its name."""
        variable = _variable_of(term, self._kinds)
        return term if term == variable or ":" in term else f"{variable}: {term[len(variable) + 1 :]}"


def effects_of(groups: Iterable[Group]) -> list[Effects]:
    """Read the effects of the settings that have coefficients."""
    return [Effects(group) for group in groups if "coefficients" in group.summary]


def _estimate(term: Mapping[Any, Any], unit: float) -> Estimate:
    return Estimate(*(unit * term[key] for key in ("estimate", "low", "high")))


def _counts(term: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    return {name: term[prefix + name] for name in ("rows", "events")}


def _given(values: Mapping[str, str]) -> str:
    """Word where the other factors of an interaction stand."""
    words = [f"{name}={value}" for name, value in values.items()]
    return f"at {', '.join(words)}" if words else ""


def _insert(lines: list[Line], omitted: Line) -> None:
    """Put a term that has no figure after the other levels of its category, or else last."""
    variable, is_level, _ = omitted.label.partition(": ")
    places = [
        place
        for place, line in enumerate(lines)
        if is_level and line.output == omitted.output and line.label.startswith(f"{variable}: ")
    ]
    lines.insert(places[-1] + 1 if places else len(lines), omitted)


def _with_output(table: pd.DataFrame) -> pd.DataFrame:
    """Add `output`: each line's class or cause, and empty where there is one."""
    names = table.columns.intersection(["class", "cause"])
    return table.assign(output=table[names[0]].astype(str) if len(names) else "")


def _variable_of(term: str, columns: Iterable[str]) -> str:
    """Find the column that a term `column=level` belongs to. Any other term is its own variable."""
    return max(
        (name for name in columns if term == name or term.startswith(f"{name}=")), key=len, default=term
    )


def _with_roles(table: pd.DataFrame, features: list[str]) -> pd.DataFrame:
    """Add the columns that an earlier release did not store. Its terms were columns, levels and markers."""
    variables = {term: _variable_of(term, features) for term in table["term"].unique()}
    return table.assign(
        role=np.where(table["standardised"].isna(), "intercept", "term"),
        variable=table["term"].where(table["reference"] == "its mean", table["term"].map(variables)),
        unit=1.0,
    )
