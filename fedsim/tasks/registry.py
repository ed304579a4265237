"""Which task a stored run has. data/outcome.py says which one a column has."""

from collections.abc import Mapping
from typing import Any

from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import LOG, LOGIT, Survival
from fedsim.tasks.task import Task

TASKS = (Classification.name, Regression.name, Survival.name)


def stored_task(stored: Mapping[str, Any]) -> Task:
    """Make a task again from what `Task.to_json` gave.

    A run's summary has the task as it was read, and a model's file the fitted one.
    """
    bounds = tuple(stored["bounds"]) if stored.get("bounds") else None
    if stored.get("task") == Regression.name:
        return Regression(stored["target"], bounds, stored.get("centre", 0.0), stored.get("scale"))
    if stored.get("task") == Survival.name:
        edges, baseline = (tuple(stored.get(key, ())) for key in ("edges", "baseline"))
        link = stored.get("link", LOGIT if edges else LOG)  # A model that names none has logit hazards.
        about = (stored["target"], stored["event"], stored["horizon"], bounds)
        return Survival(*about, edges, baseline, link, stored.get("causes", 1))
    return Classification(tuple(stored["classes"]))
