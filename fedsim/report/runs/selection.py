"""Opens stored runs, and selects those that one report may pool."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from fedsim.errors import SettingsError, StoreError
from fedsim.report.runs.groups import flat_settings, seed_of, settings_key
from fedsim.results import Run
from fedsim.runtime.progress import notice
from fedsim.store.folder import SUMMARY, was_edited, with_checksum
from fedsim.wording import counted, listed

LeftOut = Sequence[tuple[str, str]]
_OWN_REPORT = "It ran at real sites, stores no rows to compare on, and has a report of its own."
_EXPLAINED = {"shap.parquet", "row_agreement.parquet"}
_SPARE = {*_EXPLAINED, "feature_values.parquet"}


def open_runs(given: Sequence[Run | str | os.PathLike[str]]) -> tuple[list[Run], LeftOut]:
    """Open these runs and the runs in these folders. Also returns those that cannot be read."""
    runs, unreadable = [], []
    for source in given:
        if isinstance(source, Run):
            runs.append(source)
            continue
        if not isinstance(source, str | os.PathLike):
            raise SettingsError(f"A report takes runs or their folders, and got a {type(source).__name__}.")
        for folder in _run_folders(named := Path(source).expanduser()):
            try:
                runs.append(Run(folder))
            except StoreError as error:
                if folder == named:
                    raise
                unreadable.append((folder.name, str(error)))
    if not runs:
        raise StoreError(unreadable[0][1] if unreadable else "A report needs at least one run.")
    for name, reason in unreadable:
        notice(f"Left out {name}: {reason}")
    return list(dict.fromkeys(runs)), unreadable


def _run_folders(folder: Path) -> list[Path]:
    """List the run in a folder, or the runs directly below it."""
    if not folder.is_dir():
        raise StoreError(f"{folder} is not a folder. Name a run's folder, or a folder that holds runs.")
    if _is_run(folder):
        return [folder]
    if below := sorted(filter(_is_run, folder.iterdir())):
        return below
    raise StoreError(
        f"{folder} holds no finished run: there is no {SUMMARY} in it or in a folder directly "
        "below it. Name a run's folder, or run an interrupted study's command again to finish it."
    )


def _is_run(folder: Path) -> bool:
    """Whether a folder holds a run, even one that has lost its summary."""
    return any(folder.glob(SUMMARY)) or any(folder.glob("models/fold0-*.json"))


def without_tables(run: Run, files: Collection[str]) -> Run:
    """The run as a report sees it if it had never stored these."""
    if not set(files) & set(run.summary["tables"]):
        return run
    seen = Run(run.folder)
    seen.summary = {**run.summary, "tables": [file for file in run.summary["tables"] if file not in files]}
    if set(files) & _EXPLAINED:
        seen.summary["explanations"] = None
    if not was_edited(run.summary):
        seen.summary = with_checksum(seen.summary)
    return seen


def without_deleted(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Hide the optional tables that were deleted from runs. Also returns a warning for each such run."""
    gone = {
        run: [file for file in run.summary["tables"] if file in _SPARE and not (run.folder / file).exists()]
        for run in runs
    }
    notes = [
        f"{run.folder.resolve().name} no longer has {listed(files)}, so this report leaves out "
        + ("its explanations." if _EXPLAINED.intersection(files) else "its figures of single rows.")
        for run, files in gone.items()
        if files
    ]
    return [without_tables(run, gone[run]) for run in runs], notes


def caveats(runs: Sequence[Run]) -> list[str]:
    """Warn of edited summaries, and of runs from several versions of fedsim."""
    notes = [
        f"The {SUMMARY} of {run.folder.resolve().name} was changed after it was written."
        for run in runs
        if was_edited(run.summary)
    ]
    by_code: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.summary["created"]):
        by_code.setdefault(run.summary["code"], []).append(run)
    if len(by_code) > 1:
        versions = [f"{code[:8]} ({counted(len(made), 'run')})" for code, made in by_code.items()]
        notes.append(
            f"These runs were made by {len(by_code)} versions of fedsim: {listed(versions)}, oldest first. "
            "A difference between them may come from the code, and not from the settings. The last section "
            "gives each run's version; run the older ones again to rule that out."
        )
    return notes


def comparable(runs: Sequence[Run]) -> tuple[list[Run], LeftOut]:
    """Keep the newest run of each setting and seed. Also returns the others, each with its reason."""
    at_sites = [run for run in runs if "sites" in run.summary]
    if len(at_sites) == len(runs):
        return list(runs), []
    runs = [run for run in runs if run not in at_sites]
    newest_first = sorted(dict.fromkeys(runs), key=lambda run: run.summary["created"], reverse=True)
    plugins: dict[tuple[str, str, bool], str] = {}
    seen, reasons = set(), {}
    for run in newest_first:
        settings = flat_settings(run)
        scheme = bool(run.summary["decided_by"])  # A run without it has digests of another kind.
        codes = run.summary["plugin_code"].items()
        digests = {(part, str(settings.get(part, "")), scheme): code for part, code in codes}
        changed = [
            " ".join(key[:2]).strip() for key, code in digests.items() if plugins.get(key, code) != code
        ]
        identity = (settings_key(settings), seed_of(run))
        if changed:
            reasons[run] = f"It was made by other code of the {changed[0]} than a newer run."
        elif identity in seen:
            reasons[run] = "A newer run has the same settings and seed."
        else:
            plugins.update(digests)
            seen.add(identity)
    kept = [run for run in dict.fromkeys(runs) if run not in reasons]
    reasons |= dict.fromkeys(at_sites, _OWN_REPORT)
    return kept, [(run.folder.resolve().name, reason) for run, reason in reasons.items()]
