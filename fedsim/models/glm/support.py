"""How many patients and events stand behind each of a GLM's coefficients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.terms import Term
from fedsim.stats.censoring import EVENT
from fedsim.stats.support import count_units, units_off_the_mode
from fedsim.tasks.task import Task
from fedsim.types import Rows

_YES, _NO, _KNOWN = range(3)


def has_events(task: Task) -> bool:
    return task.name == "survival" or task.model_arguments.get("n_classes") == 2


def events_of(task: Task, y: np.ndarray) -> np.ndarray:
    """Mark the rows that have the event, or the positive class. Other outcomes have none."""
    if not has_events(task):
        return np.zeros(len(y), bool)
    return np.asarray(y[:, 1] == EVENT if y.ndim == 2 else y == 1)


def _recorded(encoder: GlmEncoder, x: np.ndarray) -> np.ndarray:
    """Give the inputs as recorded, in their own units and with NaN in the gaps."""
    values = x[:, : len(encoder.names)] * encoder.units[:, 1] + encoder.units[:, 0]
    for block in encoder.blocks:
        values[np.ix_(block.gaps(x), block.inputs)] = np.nan
    return np.asarray(values)


def counts(model: GlmModel, rows: Rows) -> np.ndarray:
    """Count the fit's rows and its events, (3, 2, inputs + 2): where each input is 1, is 0, and is known.

    The last two places count all the fit's rows, and all rows that have a gap.
    """
    encoder = model.table
    assert encoder is not None
    incomplete = encoder.incomplete(rows.x)
    counted = ~incomplete | (encoder.missing != "complete")
    values, events = _recorded(encoder, rows.x)[counted], events_of(model.task, rows.y)
    kinds = np.stack([np.ones(len(rows)), events])
    marks = (np.abs(values - 1) < 1e-9, np.abs(values) < 1e-9, ~np.isnan(values))
    totals = kinds @ np.column_stack([counted, incomplete])
    return np.stack([np.hstack([kinds[:, counted] @ mark, totals]) for mark in marks])


def with_counts(
    table: pd.DataFrame, model: GlmModel, terms: Sequence[Term], totals: np.ndarray
) -> pd.DataFrame:
    """Add the rows and events of each plain term and of its reference, from the totals of `counts`."""
    own, against = {}, {}
    for term in (term for term in terms if len(term.inputs) == 1):
        own[term.name] = totals[_YES if term.is_indicator else _KNOWN, :, term.inputs[0]]
        if term.reference_input is not None:
            against[term.name] = totals[_YES, :, term.reference_input]
        elif term.is_indicator:
            against[term.name] = totals[_NO, :, term.inputs[0]]
    for prefix, by_term in (("", own), ("reference_", against)):
        for place, name in enumerate(("rows", "events") if has_events(model.task) else ("rows",)):
            column = table["term"].map({term: round(pair[place]) for term, pair in by_term.items()})
            if name == "events" and "cause" in table:  # Only the events of the first cause are counted.
                column = column.where(table["cause"] == next(iter(table["cause"]), None))
            table = table.assign(**{prefix + name: column.astype("Int64")})
    return table


def with_support(table: pd.DataFrame, model: GlmModel, terms: Sequence[Term], rows: Rows) -> pd.DataFrame:
    """Add `support` to the coefficients that were fitted to these rows, whose ids are their groups'.

    A category's is the smaller of its own count and its reference's, and a number's the count of those that
    differ from its commonest value. An intercept stands for all references, and has the least of those.
    """
    encoder, x = model.table, rows.x.reshape(len(rows), -1)
    if encoder is not None:
        rows = rows[np.flatnonzero(model.design(x)[:, -1])]
        x = _recorded(encoder, rows.x).round(9)
    by_term, of_intercept = {}, count_units(rows.ids)
    for term in terms:
        values = x[:, list(term.inputs)].prod(axis=1)
        own = reference = units_off_the_mode(values, rows.ids)
        if term.reference_input is not None:
            own, reference = (
                count_units(rows.ids[mark == 1]) for mark in (values, x[:, term.reference_input])
            )
        by_term[term.name], of_intercept = min(own, reference), min(of_intercept, reference)
    support = table["term"].map(by_term).fillna(of_intercept).mask(table["role"] == "site", 0)
    return table.assign(support=support.astype("int64"))
