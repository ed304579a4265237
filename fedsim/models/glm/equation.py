"""model.json: a GLM as an equation in the table's own units, which fedsim writes and a person can too."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import ConfigDict, FiniteFloat, TypeAdapter, ValidationError

from fedsim.data.encoding.glm_encoder import MISSING, OTHER, GlmEncoder
from fedsim.data.encoding.table_encoder import OneHot, Part, Scaled
from fedsim.data.formula import Factor, Formula, parse_formula, quoted
from fedsim.data.tables.cells import TRUTH, Column, canonical, key_of
from fedsim.errors import DataError, SettingsError, suggestion
from fedsim.models.glm.coefficients import INTERCEPT, Specification
from fedsim.models.glm.inference import Fit
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.sums import INTERCEPTS, SITES, SLOPES
from fedsim.models.glm.terms import ordered_levels
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.tasks.task import Task
from fedsim.wording import listed

Value = TypeVar("Value")
Numbers = dict[str, FiniteFloat]
ByOutput = Numbers | dict[str, Numbers]
"""Numbers by name. With several classes or causes, each has its own."""
FOR_READERS = ("equation", "covariance", "knots", "dates", "history")
"""The entries that fedsim's own predictions do not need."""
_ANY_OTHER_SITE = "(any other site)"
_MOST_IN_COVARIANCE = 1000
_LINKS = {"classification": ["logit"], "regression": ["identity"], "survival": ["log", "cloglog"]}


@dataclass(frozen=True)
class Equation:
    """What a prediction needs of model.json. docs/glm.md describes each entry."""

    formula: str
    link: Literal["logit", "identity", "log", "cloglog"]
    coefficients: ByOutput
    format: Literal[1] = 1
    target: str = ""
    classes: list[str] = field(default_factory=list)
    references: dict[str, str | int] = field(default_factory=dict)
    yes_no: dict[str, Numbers] = field(default_factory=dict)
    sites: ByOutput = field(default_factory=dict)
    baseline_hazard: ByOutput = field(default_factory=dict)
    baseline_survival: Numbers = field(default_factory=dict)
    horizon: FiniteFloat | None = None
    missing: Literal["impute", "complete", "indicator"] = "impute"
    means: Numbers = field(default_factory=dict)
    spreads: Numbers = field(default_factory=dict)
    shares: dict[str, Numbers] = field(default_factory=dict)
    filling: dict[str, Numbers] = field(default_factory=dict)

    __pydantic_config__ = ConfigDict(extra="forbid")

    @classmethod
    def of(cls, content: Any, source: str) -> "Equation":
        """Check an equation's entries, or raise a `SettingsError` that names its `source`."""
        try:
            equation = TypeAdapter(cls).validate_python(content)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
            known = [entry.name for entry in fields(cls)]
            hint = suggestion(place, known) if fault["type"].startswith("unexpected") else ""
            raise SettingsError(
                f"{source} is no usable equation: at '{place}', {fault['msg']}. {hint}"
            ) from None
        by_output = _by_output(equation.sites)
        names = {tuple(shifts) for shifts in by_output.values()}
        if equation.sites and (
            by_output.keys() != _by_output(equation.coefficients).keys() or len(names) > 1
        ):
            raise SettingsError(f"In {source}, each set of coefficients needs the same sites, in one order.")
        for factor in equation.parsed.factors:
            if factor.spline and None in (factor.spline.inner, factor.spline.lower, factor.spline.upper):
                raise SettingsError(f"In {source}, {factor.name} needs knots, lower_bound and upper_bound.")
        return equation

    @cached_property
    def parsed(self) -> Formula:
        return parse_formula(self.formula)

    @cached_property
    def _rows(self) -> dict[str, dict[str, float]]:
        """Each output's coefficients, by their plain names."""
        return {
            output: {_plain(name): value for name, value in own.items()}
            for output, own in _by_output(self.coefficients).items()
        }

    @cached_property
    def levels(self) -> dict[str, list[str]]:
        """By column, the categories that the equation names, with the reference first.

        Without a reference, all categories that have no coefficient are one.
        """
        references = {canonical(name): key_of(str(level)) for name, level in self.references.items()}
        references |= {canonical(f.name): f.reference for f in self.parsed.factors if f.reference is not None}
        shares, levels = _by_column(self.shares), {}
        names = [name for own in _by_output(self.coefficients).values() for name in own]
        for column in self.parsed.columns:
            start = f"{canonical(column)}="
            parts = (part for name in names for part in canonical(_as_term(name)).split(":"))
            named = [part[len(start) :] for part in parts if part.startswith(start)]
            named = [level for level in map(key_of, shares.get(canonical(column), named)) if level != MISSING]
            if named or canonical(column) in references or column in self.parsed.categories:
                levels[column] = list(dict.fromkeys([references.get(canonical(column), OTHER), *named]))
        return levels

    def fills(self, column: str) -> bool:
        """Say whether the equation has something to put into this column's gaps."""
        return canonical(column) in map(canonical, [*self.means, *self.shares])

    def model(self, columns: Sequence[Column], task: Task) -> tuple[GlmModel, dict[str, np.ndarray]]:
        """Make the model and its weights, for a table with these columns and this outcome."""
        model = GlmModel(self._fitted(task), self._encoder(columns))
        specification, zeros = Specification(model), model.zeros
        outputs, slopes, shifts = specification.outputs, zeros[SLOPES].copy(), np.zeros(len(zeros[SLOPES]))
        if [*map(key_of, outputs)] != [*map(key_of, self._rows)]:
            raise DataError(
                f"The equation has coefficients for {listed([*self._rows]) or 'one output'}, and this "
                f"outcome needs them for {listed([*outputs]) or 'one output'}."
            )
        sites = np.zeros(zeros[SITES].shape) if SITES in zeros else np.zeros((0, len(slopes)))
        scale, centre = getattr(model.task, "scale", 1.0), getattr(model.task, "centre", 0.0)
        for mix, output in zip(outputs.values(), self._rows, strict=True):
            own_units = self._own_units(model, output)
            own_units[0] -= centre
            row = mix.argmax()
            shifts[row], *slopes[row] = np.linalg.solve(model.terms.to_own_units, own_units / scale)
            if self.sites:
                sites[:-1, row] = [shift / scale for shift in _by_output(self.sites)[output].values()]
        intercepts = zeros[INTERCEPTS] + np.repeat(shifts, len(zeros[INTERCEPTS]) // len(shifts))
        weights = zeros | {SLOPES: slopes, INTERCEPTS: intercepts} | ({SITES: sites} if self.sites else {})
        if isinstance(model.task, Survival):  # The baseline is that of a typical row.
            model = replace(model, task=replace(model.task, baseline=tuple(intercepts.tolist())))
        return model, weights

    def _own_units(self, model: GlmModel, output: str) -> np.ndarray:
        """Line up an output's intercept and coefficients with the model's terms."""
        given, terms = dict(self._rows[output]), model.terms
        names = [term.name for term in terms.named]
        intercept = given.pop(f"({INTERCEPT})", None)
        if intercept is None and INTERCEPT not in names:
            intercept = given.pop(INTERCEPT, 0.0 if isinstance(model.task, Survival) else None)
        values = {name: given.pop(_plain(name), 0.0 if name.endswith(MISSING) else None) for name in names}
        for name in given:
            raise DataError(
                f"The equation's formula has no term '{name}'. Its terms are {listed(names, 40)}."
            )
        if lacking := [name for name, value in ({INTERCEPT: intercept} | values).items() if value is None]:
            raise DataError(f"The equation has no coefficient for {listed([*map(repr, lacking)])}.")
        for aliased in (term for term in terms.named if term.name in terms.aliased and values[term.name]):
            raise DataError(
                f"The columns of a natural spline add up to 1, so '{aliased.name}' must be 0. Subtract it "
                "from the spline's other coefficients, and add it to the intercept."
            )
        return np.array([intercept, *(values[term.name] for term in terms.fitted)])

    def _encoder(self, columns: Sequence[Column]) -> GlmEncoder:
        means, spreads = _by_column(self.means), _by_column(self.spreads)
        shares, levels = _by_column(self.shares), _by_column(self.levels)
        parts, references, spellings, mixes = list[Part](), {}, {}, {}
        for column in columns:
            name, key = column.name, canonical(column.name)
            if (column.kind == "category") != (key in levels):
                raise DataError(
                    f"'{name}' is read as {column.kind}, and the equation takes it as "
                    f"{'a category' if key in levels else 'a number'}. Mend that with dataset.recode."
                )
            if key in levels:
                parts.append(OneHot(column, ("", *levels[key])))
                references[name] = levels[key][0]
                spellings[name] = {key_of(level): level for level in shares.get(key, ())}
                mixes[name] = {key_of(level): share for level, share in shares.get(key, {}).items()}
            else:
                if key in _by_column(self.yes_no):
                    column = replace(column, kind="yes/no")
                parts.append(Scaled(column, means.get(key, 0.0), spreads.get(key) or 1.0, 1e100, flag=True))
        knots, scales = {}, {}
        for factor in (factor for factor in self.parsed.factors if factor.expression):
            if spline := factor.spline:
                knots[factor.name] = (spline.lower or 0.0, *(spline.inner or ()), spline.upper or 0.0)
            scales[factor.name] = self.means.get(factor.name, 0.0), self.spreads.get(factor.name) or 1.0
        sites = dict.fromkeys(next(iter(_by_output(self.sites).values())), 0.0) | {_ANY_OTHER_SITE: 1.0}
        encoder = GlmEncoder(
            tuple(parts),
            formula=self.formula,
            missing="indicator" if self.missing == "indicator" else "impute",
            site_intercepts=bool(self.sites),
            sites=sites if self.sites else {},
            knots=knots,
            scales=scales,
            references=references,
            shares=mixes,
            spellings=spellings,
        )
        inputs = {_plain(name): name for name in encoder.names}
        filling = {
            inputs.get(_plain(name), name): {
                inputs.get(_plain(term), term): value for term, value in own.items()
            }
            for name, own in self.filling.items()
        }
        try:
            _ = (encoder := replace(encoder, filling=filling)).regressions
        except KeyError as error:
            raise DataError(f"The equation's filling does not fit its formula, at {error}.") from None
        return encoder

    def _fitted(self, task: Task) -> Task:
        """Give the outcome's task the equation's scale or its baseline hazard."""
        links = _LINKS[task.name]
        if self.link not in links:
            raise DataError(f"The equation has the link {self.link}, and this outcome needs {links[0]}.")
        if isinstance(task, Regression):
            low, high = task.bounds or (-2.0, 2.0)
            centre, scale = self.means.get(self.target, (low + high) / 2), self.spreads.get(self.target)
            return replace(task, centre=centre, scale=scale or (high - low) / 4)
        if isinstance(task, Survival):
            return self._with_baseline(task)
        classes = [*map(key_of, task.to_json()["classes"])]
        ours = [*map(key_of, self.classes)]
        if ours != classes and (
            len(ours) > 2 or any(a == b for a, b in zip(ours, classes[::-1], strict=False))
        ):
            raise DataError(
                f"The equation has the classes {listed(self.classes)}, and the outcome {listed(classes)}. "
                "Give dataset.positive, or dataset.recode."
            )
        return task

    def _with_baseline(self, task: Survival) -> Survival:
        with np.errstate(all="ignore"):
            from_survival = {time: -np.log(share) for time, share in self.baseline_survival.items()}
        by_cause = _by_output(self.baseline_hazard or from_survival)
        try:
            edges = np.array([float(time) for time in next(iter(by_cause.values()))])
            hazards = np.diff([list(own.values()) for own in by_cause.values()], prepend=0)
        except ValueError:
            edges = hazards = np.zeros(0)
        rising = len(edges) and (np.diff(edges, prepend=0) > 0).all() and np.isfinite(edges).all()
        if not (
            rising and (hazards > 0).all() and np.isfinite(hazards).all() and len(hazards) == task.causes
        ):
            raise DataError(
                'The equation needs a baseline for each cause at rising times, as in "baseline_survival": '
                '{"365": 0.9}.'
            )
        require_baseline(task.horizon, max(edges[-1], self.horizon or 0))
        if self.baseline_survival and task.horizon < edges[0]:
            raise DataError(
                f"The equation gives no survival before {edges[0]:g}, and the horizon is {task.horizon:g}. "
                f"Give dataset.horizon={edges[0]:g}, with times in the equation's unit."
            )
        if len(edges) == 1:
            edges, hazards = edges * (0.5, 1), np.repeat(hazards / 2, 2, axis=1)
        baseline = tuple(np.log(hazards).ravel().tolist())
        return replace(task, edges=tuple(edges.tolist()), baseline=baseline, link=self.link)


def require_baseline(horizon: float, end: float) -> None:
    """Refuse to score a stored survival model beyond the `end` of its baseline, where no risk rises."""
    if horizon > end:
        raise DataError(
            f"The stored model's baseline ends at {end:g}, and the horizon is {horizon:g}. Give "
            f"dataset.horizon={end:g} or less, with times in the model's unit."
        )


def _by_column(by_name: Mapping[str, Value]) -> dict[str, Value]:
    return {canonical(name): value for name, value in by_name.items()}


def _by_output(numbers: Any) -> dict[str, dict[str, float]]:
    return dict(numbers) if any(isinstance(value, Mapping) for value in numbers.values()) else {"": numbers}


def _as_term(name: str) -> str:
    """Turn a category's name in formulaic or statsmodels, `C(sex)[T.M]` or `sex[T.M]`, into `sex=M`."""
    name = re.sub(r"C\(([^,()]+)(?:,(?:[^()]|\([^()]*\))*)?\)(?=\[T\.)", r"\1", name)
    return re.sub(r"\[T\.([^]]*)\]", r"=\1", name)


def _plain(name: str) -> str:
    """Spell a term so that case, spaces and the way of writing a level make no difference."""
    parts = (part.partition("=") for part in canonical(_as_term(name)).replace("`", "").split(":"))
    return ":".join(f"{column}{equals}{key_of(level)}" for column, equals, level in parts).replace(" ", "")


def model_json(specification: Specification, fit: Fit) -> dict[str, Any]:
    """Write a table's fitted GLM out, whole. The coefficients are in the order of formulaic's columns."""
    model, encoder, task = specification.model, specification.model.table, specification.model.task
    assert encoder is not None
    labels = specification.labels.assign(value=specification.estimates(fit).values)
    coefficients, sites, hazards = {}, {}, {}
    for output, lines in labels.groupby("output", sort=False):
        intercepts, by_site = (
            lines["value"][lines["role"] == role].to_numpy() for role in (INTERCEPT, "site")
        )
        values = dict(zip(lines["term"], lines["value"], strict=True))
        first = (
            {INTERCEPT: 0.0}
            if isinstance(task, Survival)
            else {specification.intercept_names[0]: intercepts[0]}
        )
        coefficients[output] = first | {term.name: values.get(term.name, 0.0) for term in model.terms.named}
        sites[output] = dict(zip(specification.site_names, by_site, strict=True))
        ends = (f"{edge:.12g}" for edge in getattr(task, "edges", ()))
        hazards[output] = dict(zip(ends, np.exp(intercepts.clip(-700, 700)).cumsum(), strict=False))
    numbers = [part for part in encoder.parts if isinstance(part, Scaled)]
    scales = {part.column.name: (part.centre, part.scale) for part in numbers} | dict(encoder.scales)
    about = task.to_json()
    if isinstance(task, Regression):
        scales[task.target] = task.centre, task.scale or 1.0
    content = {
        "format": 1,
        "equation": {output: _printed(task, output, own) for output, own in coefficients.items()},
        "target": about.get("target", ""),
        "classes": about["classes"],
        "link": about.get("link", "identity" if isinstance(task, Regression) else "logit"),
        "formula": " + ".join(
            ":".join(_written(encoder, factor) for factor in term) for term in encoder.parsed.terms
        ),
        "knots": encoder.knots,
        "references": {name: encoder.spelt(name, level) for name, level in encoder.references.items()},
        "yes_no": {part.column.name: TRUTH for part in numbers if part.column.kind == "yes/no"},
        "dates": [part.column.name for part in numbers if part.column.kind == "date"],
        "coefficients": coefficients,
        "sites": sites,
        "baseline_hazard": hazards,
        "horizon": about.get("horizon"),
        "covariance": _covariance(specification, fit),
        "missing": encoder.missing,
        "means": {name: mean for name, (mean, _) in scales.items()},
        "spreads": {name: spread for name, (_, spread) in scales.items()},
        "shares": {
            part.column.name: _shares(encoder, part) for part in encoder.parts if isinstance(part, OneHot)
        },
        "filling": encoder.filling,
    }
    for key in ("equation", "coefficients", "sites", "baseline_hazard"):
        content[key] = content[key].get("", content[key] if any(content[key].values()) else {})
    return content


def _shares(encoder: GlmEncoder, part: OneHot) -> dict[str, float]:
    name = part.column.name
    shares = encoder.shares.get(name, {})
    return {
        encoder.spelt(name, level): shares.get(level, 0.0) for level in ordered_levels(encoder, part) if level
    }


def _written(encoder: GlmEncoder, factor: Factor) -> str:
    """Write a factor so that formulaic learns nothing from the rows that it is given."""
    if factor.expression:
        return factor.written(encoder.knots.get(factor.name, ()))
    part = encoder.part(factor.name)
    name = quoted(part.column.name)
    if not isinstance(part, OneHot):
        return f"np.arcsinh({name})" if getattr(part, "squash", False) else name
    spelt = [encoder.spelt(part.column.name, level) for level in ordered_levels(encoder, part)]
    levels = list(map(_as_pandas_reads, spelt))
    has_words = any(isinstance(level, str) and level not in (OTHER, MISSING) for level in levels)
    return f"C({name}, levels={spelt if has_words else levels})"


def _as_pandas_reads(level: str) -> str | float:
    """Give a category as the number or truth value that pandas makes of it, unless that changes its key."""
    key = key_of(level)
    if key in ("true", "false"):
        return key == "true"
    if re.fullmatch(r"-?\d+", key):
        return int(key)
    return float(key) if re.fullmatch(r"-?\d+\.\d*[1-9]", key) and str(float(key)) == key else level


def _covariance(specification: Specification, fit: Fit) -> dict[str, Any] | None:
    """Give the covariance of the coefficients that have an estimate."""
    labels = specification.labels
    kept = specification.estimates(fit).usable & ~labels["term"].isin(specification.collinear)
    if fit.covariance is None or kept.sum() > _MOST_IN_COVARIANCE:
        return None
    if fit.doubt is not None:  # Noised intercepts of sites have no covariance.
        kept &= labels["role"] != "site"
    contrasts = specification.all_contrasts(fit.weights)[kept]
    names = (labels["output"] + ": ").where(labels["output"] != "", "") + labels["term"]
    return {"terms": list(names[kept]), "matrix": contrasts @ fit.covariance @ contrasts.T}


def _printed(task: Task, output: str, coefficients: Mapping[str, float]) -> str:
    """Write the linear predictor as a paper prints it."""
    (_, intercept), *slopes = coefficients.items()
    classes = task.to_json()["classes"]
    if isinstance(task, Survival):
        text = f"log hazard of the {output or 'event'} = log baseline hazard"
    elif isinstance(task, Regression):
        text = f"{task.target} = {intercept:.6g}"
    else:
        text = f"log odds of {output or classes[1]} against {classes[0]} = {intercept:.6g}"
    for name, value in slopes:
        text += (
            f" {'-' if value < 0 else '+'} {abs(value):.6g} × {f'[{name}]' if '=' in name else name}"
            if value
            else ""
        )
    return text
