"""Fills in the keys of summary.json and privacy.json that an earlier release did not store.

It works in memory, when a run is opened, and leaves a current run as it is. When runs gain a key, give it
here the value that describes the runs before.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fedsim.store.folder import was_edited, with_checksum

_NO_PLUGIN = {"name": "none", "arguments": {}, "target": "none"}
_ADDED_SETTINGS = {
    "threshold": 0.5,
    "validation": 0.0,
    "target_score": None,
    "split": "random",
    "stragglers": 0.0,
    "table_one": False,
    "personal": _NO_PLUGIN,
    "attack": _NO_PLUGIN,
    "compression": _NO_PLUGIN,
}
_ADDED_GLM_FACTS = {
    "formula": "",
    "missing": "indicator",
    "imputations": 0,
    "site_intercepts": 0,
    "shrunken_sites": [],
    "between_sites": [],
    "omitted": {},
    "variables": {},
}


def upgraded_summary(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a finished run's `summary.json` lacks. `was_edited` says the same of the result."""
    summary = copy.deepcopy(dict(stored))
    summary.setdefault("checksums", {})
    summary.setdefault("decided_by", {})

    settings = summary["settings"]
    for key, value in _ADDED_SETTINGS.items():
        settings.setdefault(key, copy.deepcopy(value))
    settings.setdefault("metric", "f1_macro" if settings["dataset"]["name"] == "ehms" else "auto")
    settings.setdefault("central_model", copy.deepcopy(settings["model"]))

    if settings["explain"]:
        settings["explain"].setdefault("faithfulness", False)

    if "coefficients" in summary:
        summary["coefficients"] = copy.deepcopy(_ADDED_GLM_FACTS) | summary["coefficients"]

    data = summary["data"]
    if "for_new_rows" not in data:
        data["for_new_rows"] = {"file": _file_options(data["reading"])}
    explanations = summary.get("explanations") or {}
    if "verdict_method" in explanations:  # Only a simulation has floors and controls.
        explanations.setdefault("controls", False)

    # An edited summary keeps the checksum that gives it away.
    return summary if was_edited(stored) else with_checksum(summary)


def upgraded_privacy(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a run's `privacy.json` lacks."""
    privacy = dict(stored)
    if audit := privacy.get("audit"):
        privacy["audit"] = {"fit": None} | audit
    return privacy


def _file_options(reading: Sequence[Mapping[str, str]]) -> dict[str, str | None]:
    """Recover a file's encoding and delimiter from their description, as in "cp1250 (dataset.encoding)"."""
    details = {
        entry["read_as"]: entry["detail"].rpartition(" (")[0]
        for entry in reading
        if entry["column"] == "(file)"
    }
    encoding = details.get("encoding", "utf")
    delimiter = details.get("delimiter", "''")[1:-1].replace("\\t", "\t")
    return {"encoding": None if encoding.startswith("utf") else encoding, "delimiter": delimiter or None}
