"""What `device=auto` takes where there is a GPU. It goes by the work, not a clock, so that runs repeat."""

import math
from dataclasses import replace
from typing import Any

from fedsim.training.design import Design
from fedsim.training.prepare import scale_exactly
from fedsim.training.simulated import SimulatedClients

_STEP_OPERATIONS = 1e9
"""A GPU takes some milliseconds over any step. In that time two cores do about so many operations."""
_STUDY_OPERATIONS = 1e12
"""And about so many while it starts."""


def on_faster_device(design: Design) -> Design:
    """Move a study with `device=auto` to the CPU, if it is too small to gain from the GPU."""
    if design.resolved.given.device != "auto" or design.experiment.device == "cpu":
        return design
    resolved = design.resolved
    on_cpu = {key: replace(getattr(resolved, key), device="cpu") for key in ("experiment", "baseline")}
    on_cpu_design = replace(design, resolved=replace(resolved, **on_cpu))  # type: ignore[arg-type]
    return design if _gains_from_gpu(on_cpu_design) else on_cpu_design


def _gains_from_gpu(design: Design) -> bool:
    """Say whether both one step and the whole study have enough operations to be faster on a GPU."""
    experiment, fold = design.experiment, design.folds[0]
    model: Any = scale_exactly(design, fold, SimulatedClients.of_one(design, fold, None)).model
    if not hasattr(model, "operations"):  # Only networks run on a GPU.
        return False
    rows = float(fold.sizes[fold.cohorts.members].mean())
    batch = min(experiment.optimizer.batch_size or math.inf, rows)
    clients = fold.cohorts.size if experiment.fast and model.goes_together else 1
    passes = len(design.folds) * experiment.rounds * experiment.local_epochs * fold.cohorts.size * rows
    return bool(
        model.operations * batch * clients >= _STEP_OPERATIONS
        and model.operations * passes >= _STUDY_OPERATIONS
    )
