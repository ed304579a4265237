"""What a variable does where it has several terms: a joint test of them, and the curve of its effect."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space
from scipy.special import chdtrc, fdtrc, stdtrit

from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.data.encoding.table_encoder import OneHot, Scaled
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.inference import Fit
from fedsim.models.glm.terms import ordered_levels

_POINTS, _MOST_CURVES = 41, 8


def joint_tests(specification: Specification, fit: Fit) -> pd.DataFrame:
    """Make joint_tests.csv: a Wald test that all of some terms are zero.

    There is one for each column that has several terms, for each interaction, and for each spline's bend.
    """
    lines = []
    for variable, test, slopes in _hypotheses(specification) if fit.covariance is not None else ():
        for output, mix in specification.outputs.items():
            contrasts = specification.contrasts(mix, slopes)
            estimates = fit.estimates(contrasts)
            # A sandwich of few groups has a lower rank than the test needs.
            if estimates.usable.all() and _has_full_rank(contrasts @ fit.covariance @ contrasts.T):
                line = {"variable": variable, "test": test, "df": len(slopes), "output": output}
                lines.append(line | _wald(fit, contrasts, estimates.values, estimates.freedom.min()))
    table = pd.DataFrame(lines, columns=["variable", "test", "df", "statistic", "p_value", "output"])
    return table.assign(**specification.output_column(table["output"])).drop(columns="output")


def _has_full_rank(covariance: np.ndarray) -> bool:
    errors = np.sqrt(np.diag(covariance))
    return bool(errors.all() and np.linalg.eigvalsh(covariance / errors / errors[:, None])[0] > 1e-10)


def _hypotheses(specification: Specification) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each test's variable, its name, and the contrasts of the slopes that it sets to zero."""
    terms, encoder = specification.terms, specification.model.table
    if encoder is None:
        return
    slopes = specification.model.terms.to_own_units[1:, 1:]
    kept = [at for at, term in enumerate(terms) if term.name not in specification.collinear]
    for feature, part in enumerate(encoder.parts):
        if len(places := [at for at in kept if feature in terms[at].features]) > 1:
            yield part.column.name, "all terms", slopes[places]
    for group in dict.fromkeys(terms[at].group for at in kept if len(terms[at].inputs) > 1):
        yield group, "interaction", slopes[[at for at in kept if terms[at].group == group]]
    for factor, span in encoder.computed.items():
        places = [at for at in kept if terms[at].group == factor.name]
        in_products = any(len(term.inputs) > 1 and set(term.inputs) & set(span) for term in terms)
        if factor.spline and len(places) > 1 and not in_products:
            knots = encoder.knots[factor.name]
            values = np.linspace(knots[0], knots[-1], 20 * len(knots))
            basis = encoder.factor_inputs(factor, values)[:, [terms[at].inputs[0] - span[0] for at in places]]
            straight, *_ = np.linalg.lstsq(np.column_stack([basis, values * 0 + 1]), values)
            yield factor.name, "not linear", null_space(straight[None, :-1]).T @ slopes[places]


def _wald(fit: Fit, contrasts: np.ndarray, values: np.ndarray, freedom: float) -> dict[str, float]:
    """Test that all contrasts are zero. After imputations it is the D1 test of Li, Raghunathan and Rubin."""
    count, covariance = len(values), contrasts @ fit.covariance @ contrasts.T
    if fit.within is not None:  # So few imputations cannot estimate the whole covariance between them.
        within = contrasts @ fit.within @ contrasts.T
        covariance = within * np.trace(np.linalg.solve(within, covariance)) / count
    statistic = float(values @ np.linalg.solve(covariance, values))
    if math.isinf(freedom):
        return {"statistic": statistic, "p_value": chdtrc(count, max(statistic, 0))}
    return {"statistic": statistic, "p_value": fdtrc(count, freedom, max(statistic, 0) / count)}


def effect_curves(specification: Specification, fit: Fit) -> pd.DataFrame:
    """Make effects.csv: for each number that has more than one slope, its effect against a reference value.

    Other columns stay at their mean or reference. A category that it interacts with gets a curve a level.
    """
    model, encoder, pieces = specification.model, specification.model.table, []
    if encoder is None:
        return pd.DataFrame()
    for column in encoder.parsed.curved:
        part = encoder.part(column)
        if not isinstance(part, Scaled) or part.column.kind == "yes/no" or part.squash:
            continue
        values, reference = _grid(encoder, part)
        for given, others in _conditions(specification, encoder, column):
            rows = pd.DataFrame(_typical(encoder) | others | {part.column.name: np.append(values, reference)})
            design = model.terms.matrix(encoder.exact(rows))
            if not (defined := np.isfinite(design).all(axis=1))[-1]:
                continue
            for output, mix in specification.outputs.items():
                changes = (design - design[-1])[defined][:-1]
                estimates = fit.estimates(specification.contrasts(mix, changes))
                half_width = stdtrit(estimates.freedom, 0.975) * estimates.errors
                curve = {"variable": part.column.name, "given": given, "x": values[defined[:-1]]}
                curve |= {"reference_x": reference, "estimate": estimates.values}
                curve |= {"low": estimates.values - half_width, "high": estimates.values + half_width}
                table = pd.DataFrame(curve | specification.output_column([output] * len(changes)))
                pieces.append(table[estimates.usable])
    return pd.concat(pieces, ignore_index=True) if pieces else pd.DataFrame()


def _grid(encoder: GlmEncoder, part: Scaled) -> tuple[np.ndarray, float]:
    """Choose a curve's values, and a round one among them to set them against."""
    ends = [part.centre - 2 * part.scale, part.centre + 2 * part.scale]
    for factor in encoder.computed:
        if factor.spline and factor.is_of_one_column and encoder.part(factor.columns[0]) is part:
            ends = [encoder.knots[factor.name][at] for at in (0, -1)]
    if low_and_high := encoder.ranges.get(part.column.name):
        ends = list(low_and_high)
    reference = round(part.centre, -math.floor(math.log10(part.scale)))
    return np.linspace(ends[0], ends[1], _POINTS), min(max(reference, ends[0]), ends[1])


def _typical(encoder: GlmEncoder) -> dict[str, Any]:
    """Give each column its reference level, its mean, or no."""
    values: dict[str, Any] = {}
    for part in encoder.parts:
        name = part.column.name
        if isinstance(part, Scaled):
            values[name] = 0.0 if part.column.kind == "yes/no" else part.centre
        else:
            values[name] = encoder.references[name]
    return values


def _conditions(
    specification: Specification, encoder: GlmEncoder, column: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the values of other columns for which a column gets a curve, with their words."""
    own, conditions = encoder.feature(column), list[tuple[str, dict[str, Any]]]()
    partners = {feature for term in specification.terms if own in term.features for feature in term.features}
    for part in (encoder.parts[feature] for feature in sorted(partners - {own})):
        name = part.column.name
        if isinstance(part, OneHot):
            levels = [level for level in ordered_levels(encoder, part) if level]
            conditions += [(f"{name}={encoder.spelt(name, level)}", {name: level}) for level in levels]
        elif isinstance(part, Scaled):
            spread = [float(f"{part.centre + sign * part.scale:.2g}") for sign in (-1, 1)]
            values = (0.0, 1.0) if part.column.kind == "yes/no" else spread
            conditions += [(f"{name}={value:g}", {name: value}) for value in values]
    yield from conditions[:_MOST_CURVES] or [("", {})]
