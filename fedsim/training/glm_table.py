"""A table as a GLM takes it: the formula's columns, each row's site, and the questions that they raise."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fedsim.data.dataset import Dataset
from fedsim.data.doubts import Question
from fedsim.data.encoding.bounds import common_levels, declared_part
from fedsim.data.encoding.glm_encoder import OTHER, SITE
from fedsim.data.encoding.table_encoder import OneHot, TableEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.formula import Formula, parse_formula
from fedsim.data.tables.cells import Column, canonical
from fedsim.errors import DataError, SettingsError, suggestion
from fedsim.models.glm.equation import Equation
from fedsim.models.glm.family import Glm
from fedsim.settings.experiment import ResolvedExperiment
from fedsim.settings.glm_choice import glm_arguments
from fedsim.training.stored_doubts import column_questions
from fedsim.wording import counted, listed

_CURVED_GAPS, _LOST_ROWS = 0.02, 0.1
_FEWEST_LOST = 10


def for_glm(dataset: Dataset, experiment: ResolvedExperiment, glm: Glm) -> Dataset:
    """Check the rows against the GLM's settings, and return them as it takes them."""
    if not isinstance(table := dataset.preparation, TablePreparation):
        if given := [key for key in glm_arguments(experiment.model) if key != "l2"]:
            raise SettingsError(f"model.{given[0]} needs a table, and these rows are none. Leave it out.")
        if experiment.privacy.enabled and experiment.rounds:
            raise SettingsError(
                "Under privacy the model glm takes a table, whose columns it scales. Give the rows as Arrays "
                "without scale=False, or take model=logistic."
            )
        return dataset
    if glm.site_effect == "fixed" and experiment.rounds and len(dataset.site_names) < 2:
        raise SettingsError("model.site_effect=fixed needs two or more sites: give dataset.client_column.")
    scored = Equation.of(glm.equation, "model.equation") if glm.equation and not experiment.rounds else None
    formula, questions = parse_formula(glm.formula) if glm.formula else None, list[Question]()
    if formula:
        columns = _columns_in(formula, dataset, table)
        table = replace(table, columns=columns)
        names = [column.name for column in columns]
        dataset = replace(dataset, rows=dataset.rows[names], features=tuple(names), preparation=table)
        _require_values(formula, dataset, table, check_references=experiment.rounds > 0)
    if scored:
        encoder = scored.model(table.columns, dataset.task)[0].table
        assert encoder is not None
        numbers = TableEncoder(tuple(part for part in encoder.parts if not isinstance(part, OneHot)))
        questions += [*_equation_questions(scored, dataset), *column_questions(numbers, dataset)]
    elif experiment.privacy.enabled and experiment.rounds:
        dataset = _with_public_levels(dataset, table)
        questions += _lost_rows_questions(dataset)
    elif formula and experiment.rounds and glm.gaps(private=False) == "impute":
        questions += _curved_gaps_questions(formula, dataset)
    dataset = dataset.asking(questions)
    # A stored model may know a table's only site.
    if dataset.sites is None or (len(dataset.site_names) < 2 and experiment.rounds):
        return dataset
    sites = pd.Categorical.from_codes(dataset.sites, categories=pd.Index(dataset.site_names))
    return replace(dataset, rows=dataset.rows.assign(**{SITE: sites}))


def _columns_in(formula: Formula, dataset: Dataset, table: TablePreparation) -> tuple[Column, ...]:
    """Find the formula's columns, in the table's order, and refuse those of another kind than it needs."""
    columns = {canonical(column.name): column for column in table.columns}
    for name in (name for name in formula.columns if canonical(name) not in columns):
        read = [line["detail"] for line in dataset.reading if canonical(line["column"]) == canonical(name)]
        cause = f"It is left out: {read[0]}." if read else suggestion(name, dataset.features)
        raise DataError(f"model.formula names '{name}', which is not among the features. {cause}")
    for factor in formula.factors:
        for column in (columns[canonical(name)] for name in factor.columns):
            if factor.expression and column.kind == "category":
                raise DataError(
                    f"model.formula computes {factor.name}, and '{column.name}' holds categories."
                )
            if factor.categorical and column.kind != "category":
                raise DataError(
                    f"model.formula has C({column.name}), which needs a fedsim.Table to read it so."
                )
    used = set(map(canonical, formula.columns))
    return tuple(column for key, column in columns.items() if key in used)


def _require_values(
    formula: Formula, dataset: Dataset, table: TablePreparation, check_references: bool
) -> None:
    """Refuse an expression that has no value in some row, and a reference that no row has."""
    columns = {canonical(column.name): column for column in table.columns}

    def numbers(name: str) -> np.ndarray:
        column = columns[canonical(name)]
        return column.numbers(dataset.rows[column.name], quiet=True)

    for factor in formula.factors:
        if factor.expression:
            known = np.isfinite([numbers(name) for name in factor.columns]).all(axis=0)
            if undefined := int(np.sum(known & ~(np.abs(factor.values(numbers)) < 1e100))):
                raise DataError(
                    f"In model.formula, {factor.name} has no finite value in {counted(undefined, 'row')}, "
                    "as with the logarithm of 0. Change it, as to log(x + 1), or give those values to "
                    "dataset.missing."
                )
        elif factor.reference is not None and check_references:
            name = columns[canonical(factor.name)].name
            levels = list(getattr(table.public.get(name), "levels", ()))
            if not dataset.at_sites:
                levels = list(dataset.rows[name].dropna().unique())
            if levels and factor.reference not in levels:
                hint = suggestion(factor.reference, list(filter(None, levels)))
                raise DataError(
                    f"model.formula sets '{name}' against '{factor.reference}', which it lacks. {hint}"
                )


def _with_public_levels(dataset: Dataset, table: TablePreparation) -> Dataset:
    """Give each category that dataset.bounds does not list the common levels that owners would declare."""
    public = dict(table.public)
    names = [
        column.name for column in table.columns if column.kind == "category" and column.name not in public
    ]
    for column in (column for column in table.columns if column.name in names):
        levels = common_levels(dataset.rows[column.name], dataset.groups)
        if dataset.at_sites or len(levels) < 2:  # A study file lists those that its sites declared.
            raise DataError(
                f"Under privacy a GLM needs the categories of '{column.name}' from knowledge. List them, as "
                f'in "dataset.bounds={{{column.name}:[A,B,C]}}", or leave the column out.'
            )
        public[column.name] = declared_part(column, levels)
    if names:
        note = (
            f" So are the common categories of {listed([*map(repr, names)], 12)}, as sites' owners would "
            "declare them. dataset.bounds can list them from knowledge."
        )
        table = replace(table, public_note=table.public_note + note)
    return replace(dataset, preparation=replace(table, public=public))


def _lost_rows_questions(dataset: Dataset) -> Iterator[Question]:
    """Ask about the columns whose gaps would cost a site over a tenth of its rows."""
    assert isinstance(dataset.preparation, TablePreparation)
    gaps = dataset.rows.isna()
    for name, part in dataset.preparation.public.items():
        if name in gaps and isinstance(part, OneHot):
            gaps[name] = ~dataset.rows[name].isin(part.levels)
    sites = np.zeros(len(gaps), int) if dataset.sites is None else dataset.sites
    asked = set()
    for site, of_site in gaps.groupby(sites):
        lost = of_site.any(axis=1)
        if (
            lost.mean() <= _LOST_ROWS
            or lost.sum() < _FEWEST_LOST
            or (name := of_site.sum().idxmax()) in asked
        ):
            continue
        asked.add(name)
        where = "" if dataset.sites is None else f" at {dataset.site_names[site]}"
        yield Question(
            name,
            f"Under privacy a GLM takes only complete rows, and would lose {lost.mean():.0%} of "
            f"them{where}, most to gaps or unlisted categories in '{name}'. That biases it if those rows "
            "differ from the rest.",
            "Leave the column out of the model, or list all its categories in dataset.bounds",
        )


def _curved_gaps_questions(formula: Formula, dataset: Dataset) -> Iterator[Question]:
    """Ask about gaps in a curve or an interaction, which a linear imputation would flatten."""
    curved = {
        canonical(name)
        for term in formula.terms
        for factor in term
        for name in factor.columns
        if len(term) > 1 or (factor.expression and not formula.only_expression(name))
    }
    for name in (name for name in dataset.features if canonical(name) in curved):
        if (share := dataset.rows[name].isna().mean()) > _CURVED_GAPS:
            yield Question(
                name,
                f"'{name}' is in a curve or an interaction, and is missing in {share:.0%} of the rows. "
                "Gaps are imputed along straight lines, which draws that curve or interaction towards none.",
                "To fit the complete rows alone, add model.missing=complete",
            )


def _equation_questions(equation: Equation, dataset: Dataset) -> Iterator[Question]:
    """Refuse gaps that an equation cannot fill, and ask about categories that it does not know."""
    levels = {canonical(name): own for name, own in equation.levels.items()}
    for name in dataset.features:
        cells, known = dataset.rows[name], levels.get(canonical(name))
        strange = cells[cells.notna() & ~cells.isin(known)] if known else cells[:0]
        unfilled = cells.isna().sum() + (0 if OTHER in (known or ()) else len(strange))
        if unfilled and not equation.fills(name):
            entry = (
                f'"shares": {{"{name}": {{CATEGORY: SHARE, ...}}}}'
                if known
                else f'"means": {{"{name}": MEAN}}'
            )
            raise DataError(
                f"'{name}' has a gap, or a category that the equation lacks, in "
                f"{counted(int(unfilled), 'row')}. Leave those rows out, or add to the equation {entry}."
            )
        absent = [level for level in known or () if level != OTHER and not (cells == level).any()]
        if len(strange) > _CURVED_GAPS * len(cells) and (absent or equation.fills(name)):
            yield Question(
                name,
                f"In '{name}', {len(strange) / len(cells):.0%} of the values are not among the equation's "
                f"categories, such as '{strange.iloc[0]}'.",
                f"To spell them as it does ({listed(known or [])}), use dataset.recode",
            )
