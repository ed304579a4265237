"""Checking the encoder and the task that a hub sends under an ε, before they meet a row.

Clipping bounds a row's effect only if each row is encoded by itself, and if no value can make the work fail.
So a site takes the study's own columns and task, and lets the hub choose nothing but plain numbers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsim.clients.target import require_rising
from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.data.encoding.table_encoder import Hashed, Part, Scaled, TableEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.formula import MOST_KNOTS
from fedsim.models.glm.family import Glm
from fedsim.privacy.groups import LARGEST_CAP
from fedsim.sites.messages import Code, Refusal
from fedsim.store.files import strict
from fedsim.tasks.survival import CLOGLOG, LOG
from fedsim.training.encode import EncodedFold
from fedsim.training.final import stored_model

_FITTED_NUMBERS, _FITTED_LISTS = ("centre", "scale"), ("edges", "baseline")


def require_row_by_row(encoded: EncodedFold) -> None:
    """Refuse an encoder or a task that differs from the study's in more than its fitted numbers."""
    if not encoded.design.experiment.rounds:
        agreed = stored_model(encoded.design, encoded.fold)[0]
        if any(
            strict(ours.to_json()) != strict(sent.to_json())
            for ours, sent in ((agreed.encoder, encoded.encoder), (agreed.task, encoded.task))
        ):
            raise Refusal(Code.OUT_OF_PLAN, "The hub sent another equation than this study's.")
        return
    is_cap = 1 <= encoded.cap.rows <= LARGEST_CAP and 0 < encoded.cap.fill <= 1
    if not (
        _is_plain_encoder(encoded)
        and _is_plain_task(encoded)
        and _are_numbers(encoded.loss_weight)
        and is_cap
    ):
        raise Refusal(Code.OUT_OF_PLAN, "The hub sent a scaling or a task that is not this study's.")


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) and math.isfinite(value) for value in values)


def _is_plain_encoder(encoded: EncodedFold) -> bool:
    encoder, agreed = encoded.encoder, encoded.design.dataset.preparation
    assert isinstance(agreed, TablePreparation)
    if not isinstance(encoder, TableEncoder):
        return False
    if tuple(part.column for part in encoder.parts) != agreed.columns:
        return False
    plain_parts = all(_is_plain_part(part, agreed) for part in encoder.parts)
    if isinstance(encoder, GlmEncoder) and not _has_plain_terms(encoder, encoded):
        return False
    return plain_parts and _are_numbers(encoder.gain, *encoder.centre)


def _has_plain_terms(encoder: GlmEncoder, encoded: EncodedFold) -> bool:
    """Check that a GLM has the study's formula, and else only numbers on which no value can fail.

    An array in the place of a number could fit some numbers of gaps, and not others.
    """
    if not isinstance(encoded.family, Glm) or encoder.formula != (encoded.family.formula or ""):
        return False
    by_name = (encoder.sites, *encoder.shares.values(), *encoder.filling.values())
    return (
        all(_are_numbers(*numbers.values()) for numbers in by_name)
        and all(_are_numbers(*scale) for scale in encoder.scales.values())
        and all(map(_are_knots, encoder.knots.values()))
    )


def _are_knots(knots: Sequence[float]) -> bool:
    """Check that knots rise, and are few: with enough of them, the number of rows would break a limit."""
    return 2 <= len(knots) <= MOST_KNOTS + 2 and _are_numbers(*knots) and bool(np.diff(knots).min() > 1e-100)


def _is_plain_part(part: Part, agreed: TablePreparation) -> bool:
    if part.column.kind == "category":
        return part == agreed.public.get(part.column.name, Hashed(part.column))
    if not isinstance(part, Scaled):
        return False
    are_flags = isinstance(part.flag, bool) and isinstance(part.squash, bool)
    return are_flags and _are_numbers(part.centre, part.scale, part.limit)


def _is_plain_task(encoded: EncodedFold) -> bool:
    task = encoded.task.to_json()
    numbers = [task.pop(key, 0) for key in _FITTED_NUMBERS]
    edges, baseline = (task.pop(key, ()) for key in _FITTED_LISTS)
    if task.pop("link", LOG) not in (LOG, CLOGLOG):
        return False
    if task != encoded.design.dataset.task.to_json() or not _are_numbers(*numbers, *edges, *baseline):
        return False
    require_rising(edges)
    return len(edges) * task.get("causes", 1) == len(baseline)
