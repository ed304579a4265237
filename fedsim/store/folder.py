"""A run's folder: its summary, and the checksums there of all its other files."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedsim.errors import StoreError
from fedsim.store.checksums import CHANGED, MISSING, fault, faults
from fedsim.store.files import read_json, strict, write_json

SUMMARY, JOBS, REPORT_FILES = "summary.json", "jobs", ".report-files.json"
REMEDY = "Put the original back, or run the study's command again, which recomputes it."


def _summary_checksum(summary: Mapping[str, Any]) -> str:
    """Compute the summary's checksum, over all its other entries."""
    rest = {key: value for key, value in summary.items() if key != "own_checksum"}
    return hashlib.sha256(json.dumps(strict(rest), sort_keys=True).encode()).hexdigest()


def with_checksum(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the summary with its checksum brought up to date."""
    return {**summary, "own_checksum": _summary_checksum(summary)}


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    write_json(folder / SUMMARY, with_checksum(summary))


def read_summary(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / SUMMARY)
    except StoreError as error:
        raise StoreError(f"{error}. It is damaged. {REMEDY}") from error


def was_edited(summary: Mapping[str, Any]) -> bool:
    """Say whether a summary was changed after it was written. The first release stored no checksums."""
    return "checksums" in summary and summary.get("own_checksum") != _summary_checksum(summary)


def run_faults(folder: Path, summary: Mapping[str, Any]) -> dict[str, str]:
    """Say what is wrong with each missing or damaged file of a computed run."""
    problems = faults(folder, summary.get("checksums") or dict.fromkeys([*summary["tables"], "privacy.json"]))
    return problems | ({SUMMARY: CHANGED} if was_edited(summary) else {})


def checked_file(folder: Path, summary: Mapping[str, Any], file: str) -> Path:
    """Return the path of one of a run's files, after checking that it holds what the run wrote."""
    path = folder / file
    problem = fault(path, summary.get("checksums", {}).get(file))
    if problem == MISSING and file in summary.get("withheld", ()):
        raise StoreError(f"{folder} is a copy for sharing, which holds no {file}. Use the original run.")
    if problem:
        raise StoreError(f"{path} {problem}. {REMEDY}")
    return path


def check_if_stored(path: Path) -> None:
    """Refuse weights that lie in a run's `models/`, and are not those that it wrote."""
    folder, file = path.absolute().parent.parent, f"models/{path.name}"
    if path.parent.name == "models" and (folder / SUMMARY).is_file():
        checked_file(folder, read_summary(folder), file)


def report_faults(folder: Path) -> dict[str, str]:
    """Say what is wrong with each missing or damaged file of the report in a folder."""
    try:
        return faults(folder, read_json(folder / REPORT_FILES)["checksums"])
    except (StoreError, KeyError):
        return {REPORT_FILES: fault(folder / REPORT_FILES, None) or CHANGED}


def in_words(problems: Mapping[str, str]) -> str:
    """Join the first three files' problems into one clause, and count the rest."""
    named = [f"{file} {what}" for file, what in problems.items()]
    if len(named) > 3:
        named[3:] = [f"and so on for {len(named) - 3} more"]
    return "; ".join(named)
