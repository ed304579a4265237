"""A GLM's final model as a paper gives it: coefficients, joint tests, curves, and the equation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.analysis import Analysis, TrainedFold, listed_analysis
from fedsim.clients.glm_sums import design_rows
from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.models.glm import inference, sums
from fedsim.models.glm.coefficients import CONSTANT, INTERCEPT, OF_SITES, SEPARATED, Specification
from fedsim.models.glm.effects import effect_curves, joint_tests
from fedsim.models.glm.equation import model_json
from fedsim.models.glm.family import DEFAULT_L2
from fedsim.models.glm.inference import Fit
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.sums import INTERCEPTS, SITE_SHARES, SITES
from fedsim.models.glm.support import has_events, with_counts, with_support
from fedsim.models.glm.terms import compound_variables
from fedsim.settings.families import family_class
from fedsim.settings.glm_choice import glm_arguments
from fedsim.training.design import Design
from fedsim.training.encode import EncodedFold
from fedsim.training.glm import FittedGlm, glm_model
from fedsim.types import CENTRAL, FEDERATED, TRAIN, ModelId, Rows
from fedsim.wording import listed

DROWNED = "is told by too few rows to stand out from the noise"
OF_FEW_SITES = "varies between too few sites"
_MOST_NAMED = 8
_FEWEST_CLUSTERS, _FEWEST_EVENTS, _FEWEST_AT_A_SITE = 30, 10, 20
_ROWS_A_TERM = 3
"""A client with fewer rows for each term gets no fit of its own."""


@listed_analysis
class GlmCoefficients(Analysis):
    """Stores coefficients.csv, joint_tests.csv, effects.csv and model.json."""

    needs_test_rows = False

    @classmethod
    def applies(cls, design: Design) -> bool:
        return family_class(design.experiment.model).has_coefficients and design.experiment.rounds > 0

    def add_final(self, trained: TrainedFold) -> None:
        encoded, fitted = trained.encodings[FEDERATED], trained.trainings[FEDERATED][0].glm
        assert fitted is not None
        model, results, dataset = glm_model(encoded), self.results, self.design.dataset
        specification = Specification(model, dataset.features, fitted.collinear, fitted.of_sites)
        table = specification.table(fitted.fit, FEDERATED, penalised=bool(fitted.l2))
        if encoded.private:  # The noise in these has no part in the covariance.
            table = table[table["standardised"].notna() | table["role"].eq(INTERCEPT) & _is_logistic(model)]
        if fitted.counts is not None:
            table = with_counts(table, model, specification.terms, fitted.counts)
        if not dataset.at_sites:  # The sites' own fits stay with them.
            beside = partial(_beside_baselines, encoded, specification, fitted, table)
            table = self.workspace.jobs.timed("coefficients-baselines", beside)
        results.tables["coefficients.csv"].append(table)
        for file, made in (("joint_tests.csv", joint_tests), ("effects.csv", effect_curves)):
            if len(piece := made(specification, fitted.fit)):
                results.tables[file].append(piece)
        if model.table:
            results.documents["model.json"] = model_json(specification, fitted.fit)
        omitted = specification.omitted(
            fitted.fit, DROWNED if encoded.private else OF_FEW_SITES, bool(fitted.l2)
        )
        results.facts["coefficients"] = facts = _facts(encoded, specification, fitted) | {"omitted": omitted}
        results.warnings += _omission_warnings(encoded, specification, fitted, omitted)
        results.warnings += _fit_warnings(encoded, specification, fitted, facts)
        results.warnings += _formula_warnings(model.table) if model.table else ()


def _is_logistic(model: GlmModel) -> bool:
    return model.task.name == "classification"


def _beside_baselines(
    encoded: EncodedFold, specification: Specification, fitted: FittedGlm, federated: pd.DataFrame
) -> pd.DataFrame:
    """Put the central fit and each client's own beside a simulation's federated one, with the same terms."""
    fold, experiment, model = encoded.fold, encoded.design.experiment, specification.model
    train = fold.positions(TRAIN)
    pooled = encoded.exact_rows(train)
    tables = [with_support(federated, model, specification.terms, pooled)]
    if experiment.central_epochs and encoded.private:
        tables.insert(0, _own_fit(encoded, model, pooled, CENTRAL, None))
    elif experiment.central_epochs:  # Exact sums give the pooled fit.
        tables.insert(0, tables[0].assign(model=CENTRAL.label))
    if model.table and model.table.missing == "impute":
        model = replace(model, encoder=replace(model.table, missing="complete"))
    for client in fold.cohorts.members.tolist() if experiment.alone else ():
        rows = pooled[np.flatnonzero(fold.owners[train] == client)]
        if len(rows) >= _ROWS_A_TERM * len(specification.terms):
            tables.append(_own_fit(encoded, model, rows, ModelId("local_only", client), fitted))
    return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


def _own_fit(
    encoded: EncodedFold, model: GlmModel, inputs: Rows, owner: ModelId, federated: FittedGlm | None
) -> pd.DataFrame:
    """Fit some rows exactly and by themselves. A fit without noise starts from the `federated` one."""
    dataset, rows = encoded.design.dataset, design_rows(model, inputs)
    fitted_model, start = (
        model,
        dict(federated.fit.weights) if federated and not encoded.private else model.zeros,
    )
    if isinstance(model.encoder, GlmEncoder) and model.encoder.sites and np.ptp(inputs.x[:, -1]) == 0:
        fitted_model = replace(model, encoder=replace(model.encoder, sites={}, site_intercepts=False))
        start = {name: array for name, array in start.items() if name not in (SITES, SITE_SHARES)}
    _, sites, counted = sums.parts_of(rows.x, start)
    if not counted.any():
        return pd.DataFrame()

    def totals(kind: sums.Sum, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return kind(model.task, weights, rows)

    if federated:
        left_out = federated.collinear
    else:
        of_rows = Specification.of(totals, model, dataset.features)
        left_out = dict(of_rows.collinear)
        start = of_rows.start if SITES in start else start
    site_rows = np.unique(sites[counted > 0], return_counts=True)[1].tolist()
    specification = Specification(fitted_model, dataset.features, left_out, site_rows=site_rows)
    l2 = federated.l2 if federated else 0.0
    fit: Fit = specification.fitter(l2, clustered=dataset.groups is not None).fit([totals], start)
    if SITES in start:
        fit = inference.shrunken(fit, totals)
    table = specification.table(fit, owner, penalised=bool(l2))
    if owner.client is not None:
        table = table[table["role"] != "site"]
    return with_support(table, model, specification.terms, inputs)


def _facts(encoded: EncodedFold, specification: Specification, fitted: FittedGlm) -> dict[str, Any]:
    """Describe the fit for summary.json."""
    fit, table, design = fitted.fit, specification.model.table, encoded.design
    errors = "cluster-robust" if design.dataset.groups is not None else "model-based"
    shrunken = specification.shrunken_sites(fit)
    facts = {
        "fit": "fold 0" if encoded.private and design.experiment.folds else "all rows",
        "errors": None if fit.covariance is None else "private" if encoded.private else errors,
        "l2": fitted.l2,
        "formula": table.formula if table else "",
        "missing": table.missing if table else None,
        "imputations": fit.imputations if fit.imputations > 1 else 0,
        "site_intercepts": len(specification.site_names),
        "small_sites": fitted.remedy or None,
        "shrunken_sites": [
            name for name, mark in zip(specification.site_names, shrunken, strict=True) if mark
        ],
        "between_sites": [specification.terms[place].name for place in fitted.of_sites],
        "variables": compound_variables(table) if table else {},
    }
    if fitted.counts is not None:
        (rows, incomplete), (events, _) = fitted.counts[0, :, -2:].round().astype(int).tolist()
        facts |= {"rows": rows, "rows_with_gaps": incomplete}
        facts |= {"events": events} if has_events(encoded.task) else {}
    elif fitted.rows:
        facts |= {"rows": round(fitted.rows[0]), "rows_noise_sd": fitted.rows[1]}
    return facts


def _omission_warnings(
    encoded: EncodedFold, specification: Specification, fitted: FittedGlm, omitted: dict[str, str]
) -> Iterator[str]:
    """Say which terms have no line, why, and what would give them one."""

    def having(reason: str) -> str:
        return listed([repr(name) for name, own in omitted.items() if own == reason], _MOST_NAMED)

    reasons = omitted | ({} if not fitted.l2 else dict(specification.collinear))
    if collinear := [
        f"'{name}' {why}"
        for name, why in reasons.items()
        if why.startswith(("follows", CONSTANT)) and why != OF_SITES
    ]:
        more = f"; and {len(collinear) - _MOST_NAMED} more" if len(collinear) > _MOST_NAMED else ""
        outcome = (
            "The penalty shares their effect among them, so none can be read by itself."
            if fitted.l2
            else "These have no coefficient, and the terms that they follow from carry their effect."
        )
        yield (
            f"Some of the GLM's terms are collinear: {'; '.join(collinear[:_MOST_NAMED])}{more}. {outcome} "
            "Choose which columns to leave out with dataset.drop."
        )
    if names := having(OF_SITES):
        yield (
            f"There is no coefficient for {names}: each site has one value, so the sites' intercepts hold "
            "its effect. With model.site_effect=none it gets one, from the differences between sites."
        )
    if names := having(OF_FEW_SITES):
        yield (
            f"There is no coefficient for {names}: it belongs to the sites, and too few differ in it for an "
            "interval."
        )
    if names := having(DROWNED):
        yield (
            f"There is no coefficient for {names}: at this ε too few rows bear on it to stand out from the "
            "noise, as with a rare category, a collinear term, or one that is constant within sites. Merge "
            "categories, take fewer terms or closer bounds, or spend more ε."
        )
    by_default = fitted.l2 and "l2" not in glm_arguments(encoded.plugin)
    if by_default or (having(SEPARATED) and specification.wholly_separated(fitted.fit)):
        yield (
            "Complete separation: the columns predict the outcome without error, in all rows or in a whole "
            "category, so no term has a maximum-likelihood estimate or a standard error. Look for a column "
            "that gives the outcome away, or use fewer columns. The final model has the penalty "
            f"model.l2={DEFAULT_L2:g}, which draws its estimates towards zero."
        )
    elif names := having(SEPARATED):
        yield (
            f"Separation: the estimates of {names} are infinite, as when all rows of a category have one "
            "outcome. They are not in coefficients.csv, and the final model has them drawn towards zero; "
            "the other estimates hold. Merge rare categories."
        )


def _fit_warnings(
    encoded: EncodedFold, specification: Specification, fitted: FittedGlm, facts: dict[str, Any]
) -> Iterator[str]:
    """Warn of what has no part in the fit, of no convergence, and of too few groups, events or rows."""
    fit, rows = fitted.fit, facts.get("rows", 0)
    shares = zip(specification.site_names, fit.weights.get(SITE_SHARES, ()), strict=False)
    if absent := [repr(name) for name, share in shares if not share]:
        yield (
            f"No row is complete at {listed(absent, _MOST_NAMED)}. Those rows have no part in the final "
            "model, which gives them the mean of the other sites' intercepts."
        )
    if encoded.design.experiment.balance_classes:
        yield (
            "balance_classes weighs only the folds' models. The final model, which coefficients.csv reports "
            "and predict takes, has no class weights."
        )
    if not fit.converged:
        yield "The fit behind coefficients.csv did not converge. Do not rely on its estimates."
    if (
        facts["errors"] == "cluster-robust"
        and (groups := fit.freedom[: len(fit.weights[INTERCEPTS])].min() + 1) < _FEWEST_CLUSTERS
    ):
        yield (
            f"The cluster-robust standard errors rest on only {groups:.0f} groups, and with fewer than "
            f"{_FEWEST_CLUSTERS} tend to be too small."
        )
    if "events" in facts and not fitted.l2:
        events = (
            min(facts["events"], rows - facts["events"])
            if _is_logistic(specification.model)
            else facts["events"]
        )
        if events < _FEWEST_EVENTS / 2 * len(specification.terms):
            yield (
                f"The final model has {len(specification.terms):,} terms for {events:,} events. With so few "
                "events its estimates and its risks tend to be too extreme. Choose fewer terms with "
                "model.formula, or for prediction take a penalty, such as model.l2=1."
            )
    small_sites = 0 < rows < _FEWEST_AT_A_SITE * len(specification.site_names)
    if small_sites and encoded.private and encoded.task.name != "regression":
        yield (
            f"The sites have {rows / len(specification.site_names):.0f} rows on average. An intercept for "
            f"each then tends to make the log ratios about {len(specification.site_names) / rows:.0%} too "
            "large. Merge small sites, or give them as dataset.group_column."
        )


def _formula_warnings(encoder: GlmEncoder) -> Iterator[str]:
    """Warn where the rows did not allow what the formula asks for."""
    for factor in encoder.parsed.factors:
        if factor.spline and (knots := len(encoder.knots[factor.name]) - 2) < factor.spline.inner_count:
            yield (
                f"So many rows tie that {factor.name} has {knots} inner knots, not "
                f"{factor.spline.inner_count}."
            )
        elif factor.reference is not None:
            name = encoder.part(factor.name).column.name
            if (reference := encoder.references[name]) != factor.reference:
                yield f"No site names '{factor.reference}' in '{name}', so its reference is '{reference}'."
