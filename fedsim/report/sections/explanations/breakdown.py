"""Tables of the distances between explanations by client and by class."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedsim.report.render.blocks import TableBlock
from fedsim.report.render.tabulate import tabulate
from fedsim.report.runs.explanations import REPEAT, Explained, matrix
from fedsim.report.sections.captions import interval_note
from fedsim.stats.comparisons import FEDERATED_LOCAL, FEDERATED_POOLED, FLOOR_OF, LOCAL_GAP, NAMES

# The mean over fewer rows than this would say too much about single ones.
_FEWEST_ROWS = 5


def _distances(setting: Explained, rows: pd.DataFrame, gaps: Sequence[str]) -> dict[str, Any]:
    """Make the cells for these rows' median distances and their floors."""
    medians = rows.groupby(["comparison", *REPEAT], observed=True)["cosine"].median().dropna()
    stored = set(medians.index.get_level_values("comparison"))
    entries: dict[str, Any] = {}
    for gap in gaps:
        if gap in stored:
            entries[NAMES[gap].capitalize()] = setting.mean_distance(medians[gap])
        if FLOOR_OF[gap] in stored:
            entries[NAMES[FLOOR_OF[gap]].capitalize()] = float(medians[FLOOR_OF[gap]].mean())
    return entries


def client_table(settings: Sequence[Explained]) -> list[TableBlock]:
    """Tabulate how far each client's explanations lie from the global ones."""
    rows = []
    for setting in (setting for setting in settings if setting.has(LOCAL_GAP)):
        measures = dict(list(setting.table("row_agreement").groupby("client")))
        local = dict(list(setting.table("shap", scenario=FEDERATED_LOCAL).groupby("client")))
        for client, name in setting.clients.items():
            row = {"Setting": setting.label, "Client": name, "Rows explained": 0}
            if client in local:
                count = math.ceil(len(local[client]) / len(setting.group.runs))
                row |= {"Rows explained": count, **_distances(setting, measures[client], [LOCAL_GAP])}
                if count >= _FEWEST_ROWS and not setting.image_shape:
                    importance = pd.Series(np.abs(matrix(local[client])).mean(axis=0), setting.features)
                    row["Its top features"] = ", ".join(importance[importance > 0].nlargest(3).index)
            rows.append(row)
    caption = (
        "Does each client see the same reasons? For every client, the largest first: the median cosine "
        "distance between its own explanations of its rows and the global ones, and its top features by "
        f"mean |SHAP| if it has {_FEWEST_ROWS} rows or more. The floor is for its rows assigned at random: "
        f"a client far smaller than the others can exceed it by its size alone. {interval_note(settings)}"
    )
    return [tabulate("distance_by_client", caption, rows)] if rows else []


def class_table(settings: Sequence[Explained]) -> list[TableBlock]:
    """Tabulate the distances by the class that is explained."""
    rows = []
    for setting in (setting for setting in settings if len(setting.classes) > 2 and setting.has(LOCAL_GAP)):
        classes = setting.table("shap", scenario=FEDERATED_POOLED)[[*REPEAT, "row_id", "explained_class"]]
        for code, class_rows in setting.table("row_agreement").merge(classes).groupby("explained_class"):
            place = {"Setting": setting.label, "Class": setting.classes[code]}
            rows.append(place | _distances(setting, class_rows, list(FLOOR_OF)))
    caption = f"The median cosine distance by the class that is explained. {interval_note(settings)}"
    return [tabulate("distance_by_class", caption, rows, collapsed=True)] if rows else []
