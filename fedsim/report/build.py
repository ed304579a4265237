"""Builds a report from stored runs: selects the runs, and puts the sections in order."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedsim.errors import SettingsError, StoreError
from fedsim.report import methods
from fedsim.report.findings.questions import answers
from fedsim.report.render.blocks import Section
from fedsim.report.render.page import SUMMARY, write_page
from fedsim.report.runs.groups import Group, group_runs
from fedsim.report.runs.scores import Scoreboard, score_groups, trained
from fedsim.report.runs.selection import LeftOut, comparable, open_runs, without_deleted
from fedsim.report.runs.series import find_panels, grid_series, model_sets, strategy_sets
from fedsim.report.sections import (
    attacks,
    effects,
    explanations,
    grid,
    guarantee,
    joining,
    models,
    opening,
    partition,
    patients,
    personal,
    privacy_cost,
    private_scores,
    proportional_hazards,
    provenance,
    scores,
    strategies,
    validation,
)
from fedsim.report.sections.effects.equation import validated_section
from fedsim.report.sections.explanations import at_sites
from fedsim.results import Run
from fedsim.runtime.helpers import helpers_started
from fedsim.runtime.progress import notice
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.validation import optional, path, whole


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
        Where `report.html` and its other files go. It is made if need be.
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
    """Write the report of opened runs: simulations, a study at sites, or a site owner's folder.

    `failed` names each run that gave no results, with the cause.
    """
    _check(runs, out, target_score)
    runs, lacking = without_deleted(runs)
    for note in lacking:
        notice(f"Warning: {note}")
    runs, left_out = comparable(runs)
    for name, reason in left_out:
        notice(f"Left out {name}: {reason}")
    with helpers_started(workers, [__name__]):
        groups = group_runs(runs)
        board = score_groups(groups)
        if target_score is not None:
            strategies.set_target(list(trained(board)), target_score)
        return write_page(
            out,
            opening.title(groups),
            opening.lead(groups),
            answers(board),
            _sections(groups, board, left_out),
            methods.as_text(groups),
            [*lacking, *opening.warnings(groups, left_out)],
            failed,
        )


def closing_summary(folder: Path) -> str:
    """Read the first screen of the report in this folder, as text."""
    return (folder / SUMMARY).read_text("utf-8").rstrip()


def _check(runs: Sequence[Run], out: Path, target_score: float | None) -> None:
    """Refuse runs that no report can be built from, and a folder that is another run's."""
    if (out / "summary.json").exists() and {run.folder.resolve() for run in runs} != {out.resolve()}:
        raise StoreError(
            f"{out} is a run's folder, and holds that run's own report. Choose another with --out."
        )
    if copies := [run for run in runs if "withheld" in run.summary]:
        raise StoreError(
            f"{copies[0].folder} is a copy for sharing, and lacks the tables that a report is built from. "
            "Open its report.html, or name the original run."
        )
    settings = [run.summary["settings"] for run in runs]
    if target_score is not None and not any(run["folds"] and run["rounds"] for run in settings):
        raise SettingsError("With folds=0 or rounds=0 no round is scored, so there are none to a target.")
    if any("sites" not in run.summary for run in runs):
        return
    if len(runs) > 1:
        raise StoreError("Studies at real sites each have a report of their own. Name one run's folder.")
    if not runs[0].summary["sites"]:
        raise StoreError(
            f"{runs[0].folder} is a site's copy of the models. The hub's run folder has the report."
        )
    if target_score is not None:
        raise SettingsError(
            "No score leaves a real site during training, so there are no rounds to a target."
        )


def _sections(groups: Sequence[Group], board: Scoreboard, left_out: LeftOut) -> list[Section]:
    """Build all sections, in the page's order. One whose estimates the runs lack is empty, and not shown."""
    compared = list(trained(board))
    panels, by_strategy = find_panels(compared), strategy_sets(compared)
    all_series = [series for panel in panels for series in panel.series]
    drawn = {group for series in all_series for group in (*series.groups, series.reference) if group}
    drawn |= {group for _, named in by_strategy for _, group in named}
    rows = grid_series(compared)
    first_effects, detail = effects.sections(groups, may_lead=not rows)
    described = [patients.section(groups), first_effects, detail, proportional_hazards.section(groups)]
    results = [
        *(described if first_effects.leads else ()),
        scores.section(board, drawn),
        scores.untested_section(groups),
        validated_section(groups),
        privacy_cost.section(panels, board, in_grid=bool(rows)),
        private_scores.section(board),
        models.section(model_sets(list(board)), board),
        attacks.section(board),
        strategies.section(by_strategy, board),
        strategies.target_section(board),
        *validation.sections(board),
        joining.section(board),
        personal.section(board),
        *(() if first_effects.leads else described),
        *explanations.sections(groups),
        *(at_sites.section(group) for group in groups if group.at_sites),
        *map(private_scores.importance_section, groups),
    ]
    if rows:  # A grid's first screen has room for only its tables, their findings and the guarantee.
        results = [
            grid.section(rows, trained(board)),
            *(replace(section, upfront=False) for section in results),
        ]
    return [
        *results,
        guarantee.section(groups),
        guarantee.released_section(groups),
        provenance.methods_section(groups),
        partition.section(groups),
        provenance.section(groups, left_out),
    ]
