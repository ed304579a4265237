"""What goes into a copy before it is written, and its summary: settings and layout, with no rare name."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fedsim.report.findings.questions import Answered
from fedsim.report.render.blocks import Section
from fedsim.results import Run
from fedsim.settings.plugins import BUILT_IN

_SETTINGS = """
    clients participation sampling dropout stragglers rounds local_epochs central_epochs folds split metric
    threshold patience stop_on validation target_score balance_classes alone warmup seed engine device fast
    central_balance_classes alone_epochs table_one
"""
_OPTIMIZER = "name lr batch_size momentum weight_decay decay keep_state"
_GROUPS = {
    "optimizer": _OPTIMIZER,
    "central_optimizer": _OPTIMIZER,
    "privacy": """
        mechanism epsilon noise_multiplier delta clip quantile unit neighbours trust colluding half_weight
        accounting preprocessing audit noise_source
    """,
    "explain": """
        method samples background rows floors seeds faithfulness every mend private_importance show_rows
    """,
}
_MODEL = """
    activation bins channels components depth drawings dropout hidden init l2 mean min_gain min_leaf normalise
    rate std
"""
# The arguments of built-in parts. A data set's name columns only: `path`, `sheet`, `positive` and `missing`
# stay out, and so does `bounds`, except under an ε.
_ARGUMENTS = {
    "dataset": "target task event horizon client_column group_column time_column subgroups drop categories",
    "partition": "alpha alpha_class alpha_size min_class_rows min_rows per_client separate_test_draw",
    "model": _MODEL,
    "central_model": _MODEL,
    "strategy": "",
    "personal": "epochs layers strength",
    "attack": "scale",
    "compression": "bits share",
}


@dataclass
class Contents:
    """A copy's files, and the parts of its page that cannot be drawn from those files."""

    summary: dict[str, Any]
    privacy: dict[str, Any]
    original_tables: list[str]
    """The files that the copy names as withheld, unless it has them."""
    headline: str
    """What the copy holds, for its first screen."""
    notes: list[str]
    """What was withheld, and why."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    answered: list[Answered] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)


def only_columns(table: pd.DataFrame, allowed: Iterable[str]) -> pd.DataFrame:
    """Keep the allowed columns, in the table's own order."""
    return table.loc[:, table.columns.isin(list(allowed))].reset_index(drop=True)


def common_summary(run: Run, classes: Collection[int], clients: Collection[int]) -> dict[str, Any]:
    """Build the keys that every copy's summary has. Only these classes and clients keep their names."""
    original, data = run.summary, run.summary["data"]
    names, features = _client_names(run, clients), set(original["features"])
    reading = [pick(line, "column read_as") for line in data["reading"] if line["column"] in features]
    summary = pick(original, "format name code versions features task target event rehearsal") | {
        "status": "complete",
        "classes": _class_names(original["classes"], classes),
        "client_names": names,
        "warnings": [],
        "notices": [],
        "settings": _settings(original["settings"]),
        "data": pick(data, "name kind rows image_shape") | {"reading": reading},
    }
    if "apparent_rows" in original:
        summary["apparent_rows"] = None  # The fact, without its count.
    if "sites" in original:
        summary["sites"] = [{"name": name} for name in names]
    return summary


def pick(entries: Mapping[str, Any], keys: str) -> dict[str, Any]:
    """Take those of the keys, separated by spaces, that the entries have."""
    return {key: entries[key] for key in keys.split() if key in entries}


def columns_read_as(run: Run, *kinds: str) -> list[str]:
    """List the table's columns that were read as one of these kinds."""
    return [line["column"] for line in run.summary["data"]["reading"] if line["read_as"] in kinds]


def is_grouped_at_sites(run: Run) -> bool:
    return bool(run.summary["settings"]["dataset"]["arguments"].get("group_column"))


def _client_names(run: Run, named: Collection[int]) -> list[str]:
    """Name the clients, with a number in place of a name that is too rare."""
    names = run.summary["client_names"]
    if run.summary["settings"]["partition"]["name"] != "natural":  # Then they are only numbers.
        return [str(client) for client in range(len(names))]
    return [name if client in named else f"(site {client})" for client, name in enumerate(names)]


def _class_names(classes: list[str], named: Collection[int]) -> list[str]:
    """Name the classes, with a number in place of a name that is too rare."""
    names = [name if label in named else f"(class {label})" for label, name in enumerate(classes)]
    if len(names) == 2:
        # One of two classes can be a list of the target's values, and no run stores how common each is.
        merged = ("(negative)", "(positive)")
        return [merged[label] if ", " in name else name for label, name in enumerate(names)]
    return names


def _settings(original: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the settings that cannot quote a cell."""
    settings = {group: _part(group, original[group]) for group in _ARGUMENTS if group in original}
    groups = {
        group: original[group] and pick(original[group], keys)
        for group, keys in _GROUPS.items()
        if group in original
    }
    start = {"start": "(withheld)" if original.get("start") else None}
    return settings | groups | pick(original, _SETTINGS) | start


def _part(group: str, part: Mapping[str, Any]) -> dict[str, Any]:
    """A part's name and arguments. Those of the user's own code could hold anything, and stay out."""
    target, built_in = part["target"], BUILT_IN.get(group.removeprefix("central_"), {})
    arguments = {}
    if target in built_in or target in built_in.values():
        arguments = pick(part["arguments"], _ARGUMENTS[group])
    elif group == "strategy" and target.startswith(("flwr.", "fedsim.")):
        arguments = {key: value for key, value in part["arguments"].items() if isinstance(value, int | float)}
    return {"name": part["name"], "arguments": arguments}
