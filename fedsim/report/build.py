"""Builds a report from stored runs: the sections in order, the lead and the warnings."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedsim.errors import StoreError
from fedsim.report import real_sites
from fedsim.report.findings.questions import answers
from fedsim.report.guarantee import is_seeded
from fedsim.report.render.blocks import Section
from fedsim.report.render.page import SUMMARY, write_page
from fedsim.report.runs.groups import Group, seed_of
from fedsim.report.runs.matching import by_data
from fedsim.report.runs.scores import Scoreboard, scoreboard
from fedsim.report.runs.selection import LeftOut, caveats, comparable, open_runs, without_deleted
from fedsim.report.runs.series import find_panels, model_sets, strategy_sets
from fedsim.report.sections import (
    attacks,
    coefficients,
    explanations,
    guarantee,
    joining,
    models,
    partition,
    personal,
    privacy_cost,
    provenance,
    rounds_to_target,
    scores,
    strategies,
    validation,
)
from fedsim.report.sections.audit import broken_guarantees
from fedsim.report.words import notes_once
from fedsim.results import Run
from fedsim.runtime.progress import notice
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.runtime.threads import usable_cores
from fedsim.validation import optional, path, whole
from fedsim.wording import counted, listed

_OWN_REPORT = "It ran at real sites, stores no rows to compare on, and has a report of its own."
_TESTED_ON = {"site": "tests at sites that took no part", "time": "tests on later rows"}


def write_report(
    runs: Iterable[Run | str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    workers: int | None = None,
    *,
    target_score: float | None = None,
) -> Path:
    """Draw one report over stored runs, as `python -m fedsim.report` does. It trains nothing.

    Parameters
    ----------
    runs : iterable of Run or path
        The runs. A path is a run's folder, or a folder that holds runs; the page lists at its top those of
        them that failed or cannot be read. Runs that differ only by seed are averaged.
    folder : path
        Where `report.html`, `findings.json`, `figures/` and `tables/` go. It is made if need be.
    workers : int or None, default=None
        Cores to use. None takes all.
    target_score : float or None, default=None
        The score up to which rounds and bytes are counted, in place of the runs' own `target_score`.

    Returns
    -------
    Path
        The page, `report.html`.

    Raises
    ------
    FedsimError
        If there is no run to report on, a run is damaged, or `folder` is another run's.

    Examples
    --------
    >>> import fedsim
    >>> runs = fedsim.run_all([fedsim.Experiment(folds=2, rounds=3, explain=None, report=False)])
    >>> fedsim.write_report(runs, "paper").name
    'report.html'
    """
    out = Path(path("folder", folder)).expanduser()
    opened, failed = open_runs([runs] if isinstance(runs, Run | str | os.PathLike) else list(runs))
    with seeded_globals(generator(0, "imports")):  # some libraries draw on import
        return build_report(opened, out, optional(whole)("workers", workers), failed, target_score)


def build_report(
    runs: Sequence[Run],
    out: Path,
    workers: int | None,
    failed: LeftOut = (),
    target_score: float | None = None,
) -> Path:
    """`failed` names each run that gave no results, with the cause."""
    if (out / "summary.json").exists() and {run.folder.resolve() for run in runs} != {out.resolve()}:
        raise StoreError(
            f"{out} is a run's folder, and holds that run's own report. Choose another with --out."
        )
    if copies := [run for run in runs if "withheld" in run.summary]:
        raise StoreError(
            f"{copies[0].folder} is a copy for sharing, and lacks the tables that a report is built from. "
            "Open its report.html, or name the original run."
        )
    if at_sites := [run for run in runs if "sites" in run.summary]:
        if len(runs) == 1:
            return real_sites.write_report(runs[0], out, workers or usable_cores(), failed, target_score)
        runs = [run for run in runs if run not in at_sites]
        if not runs:
            raise StoreError("Studies at real sites each have a report of their own. Name one run's folder.")
    runs, lacking = without_deleted(runs)
    for note in lacking:
        notice(f"Warning: {note}")
    kept, left_out = comparable(runs)
    left_out = [*left_out, *((run.folder.resolve().name, _OWN_REPORT) for run in at_sites)]
    for name, reason in left_out:
        notice(f"Left out {name}: {reason}")
    board = scoreboard(kept)
    groups = list(board)
    if target_score is not None:
        rounds_to_target.set_target(groups, target_score)
    sections = [*_results(board), partition.section(board), provenance.section(groups, left_out)]
    names = dict.fromkeys(group.data_name for group in groups)
    title = f"Federated learning on {listed(list(names))}"
    warnings = [*lacking, *_warnings(groups, left_out)]
    return write_page(
        out, title, _lead(groups), answers(board), sections, warnings, failed, workers or usable_cores()
    )


def closing_summary(folder: Path) -> str:
    """What the first screen of the report in this folder says."""
    return (folder / SUMMARY).read_text("utf-8").rstrip()


def _results(board: Scoreboard) -> list[Section]:
    groups = list(board)
    panels, by_strategy = find_panels(groups), strategy_sets(groups)
    lines = [line for panel in panels for line in panel.lines]
    drawn = {group for line in lines for group in (*line.groups, line.reference) if group}
    drawn |= {group for _, named in by_strategy for _, group in named}
    return [
        scores.section(board, drawn),
        privacy_cost.section(panels, board),
        models.section(model_sets(groups), board),
        attacks.section(board),
        strategies.section(by_strategy, board),
        rounds_to_target.section(board),
        *validation.sections(board),
        joining.section(board),
        personal.section(board),
        coefficients.section(groups),
        *explanations.sections(groups),
        guarantee.section(groups),
    ]


def _lead(groups: Sequence[Group]) -> str:
    def several(values: set[int], noun: str) -> str:
        return f"{min(values):,} to " * (len(values) > 1) + counted(max(values), noun)

    data = "; ".join(
        f"{first.data_name}: {first.summary['data']['rows']:,} rows, {first.outcome}"
        for _, (first, *_) in by_data(groups)
    )
    clients = several({len(group.summary["client_names"]) for group in groups}, "client")
    folds = {group.folds for group in groups}
    design = [
        *[counted(len(groups), "setting")] * (len(groups) > 1),
        "one train/test split" if folds == {1} else several(folds, "fold"),
        *[
            _TESTED_ON[split]
            for split in _TESTED_ON
            if {group.settings["split"] for group in groups} == {split}
        ],
        counted(len({seed_of(run) for group in groups for run in group.runs}), "seed"),
    ]
    terms = (
        "Brackets hold 95% intervals; a verdict on one of many clients or settings allows for their number."
    )
    if any(group.mechanism != "none" for group in groups):
        terms += " ε is the privacy budget: a smaller ε means more noise and more privacy, and ∞ means none."
    if any(is_seeded(group) for group in groups if group.noisy):
        terms += (
            " Noise that comes from the seed, as here, protects nothing: it shows what privacy would cost."
        )
    return (
        f"A simulation in which {clients} train one model together without sharing their rows ({data}), with "
        f"{listed(design)}. {terms}"
    )


def _warnings(groups: Sequence[Group], left_out: LeftOut) -> list[str]:
    stored = [
        (each, group.label) for group in groups for run in group.runs for each in run.summary["warnings"]
    ]
    omitted = f"This report leaves out {counted(len(left_out), 'run')}; its last section says which and why."
    return [
        *broken_guarantees(groups),
        *([omitted] if left_out else []),
        *caveats([run for group in groups for run in group.runs]),
        *notes_once(stored, len(groups)),
        *privacy_cost.reference_notes(find_panels(groups)),
    ]
