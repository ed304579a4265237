"""Many experiments and one report: check them all, run each once, and go on past a failure."""

import gc
import hashlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fedsim.data.doubts import OpenQuestions
from fedsim.errors import FedsimError, SettingsError, TrainingError, cause_of
from fedsim.results import Run
from fedsim.runtime.lifetime import collected_seldom, remove_if_orphaned, tidy_when_terminated
from fedsim.runtime.progress import bar, notice
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.runtime.threads import usable_cores
from fedsim.settings.experiment import Experiment
from fedsim.study.run import helpers_for, prepare, run_study
from fedsim.validation import MOST_RUNS, check_sweep_size


class Launcher(Protocol):
    """Runs `task(0)` to `task(count - 1)` in several processes of this machine."""

    @property
    def processes(self) -> int: ...

    def map(self, task: Callable[[int], Any], count: int) -> list[Any]: ...


class Failure(NamedTuple):
    label: str
    cause: str


@dataclass(frozen=True)
class SweepResult:
    """The runs that finished and those that failed. `folders` has an entry for each study that was given."""

    runs: list[Run]
    failures: list[Failure]
    folders: list[Path]

    def failure_lines(self) -> list[str]:
        """List the failed runs and their causes, as lines to print."""
        count = f"{len(self.failures)} of {len(self.failures) + len(self.runs)} runs failed:"
        return [count, *(f"  {label}: {cause}" for label, cause in self.failures)] if self.failures else []


@dataclass
class _Checked:
    """What is kept of a checked study: not its data, so that memory does not grow with the sweep."""

    label: str
    experiment: Experiment
    folder: Path
    finished: bool


def run_all(experiments: Iterable[Experiment]) -> list[Run]:
    """Run several experiments as one sweep.

    All are checked before the first one trains. Those that differ only in settings without effect are one
    run, finished ones are reused, and those that have a central model in common train it once.
    `write_report` draws one report over them; `report=False` spares each run its own.

    Parameters
    ----------
    experiments : iterable of Experiment
        At most 10,000.

    Returns
    -------
    list of Run
        A run for each experiment, in their order.

    Raises
    ------
    FedsimError
        At once for a mistake in any experiment. If a run fails, the others go on and are stored; the error
        then lists each failure, and its attribute `runs` holds those that finished.

    Examples
    --------
    >>> import dataclasses, fedsim
    >>> base = fedsim.Experiment(folds=2, rounds=3, explain=None, report=False)
    >>> runs = fedsim.run_all(dataclasses.replace(base, seed=seed) for seed in (0, 1))
    >>> [run.summary["settings"]["seed"] for run in runs]
    [0, 1]
    """
    if isinstance(experiments, str) or not isinstance(experiments, Iterable):
        raise SettingsError("run_all takes a list of experiments. For a single one, use fedsim.run.")
    given = list(islice(experiments, MOST_RUNS + 1))
    check_sweep_size(len(given))
    if not given:
        return []
    with collected_seldom(), seeded_globals(generator(0, "imports")):  # some libraries draw on import
        outcome = run_sweep([(f"experiments[{index}]", experiment) for index, experiment in enumerate(given)])
    if outcome.failures:
        raise SweepError("\n".join(outcome.failure_lines()), outcome.runs)
    by_folder = {run.folder: run for run in outcome.runs}
    return [by_folder[folder] for folder in outcome.folders]


class SweepError(TrainingError):
    """Some runs of a sweep failed. `runs` are the others."""

    def __init__(self, message: str, runs: Sequence[Run] = ()) -> None:
        super().__init__(message)
        self.runs = list(runs)


def run_sweep(studies: Sequence[tuple[str, Experiment]], launcher: Launcher | None = None) -> SweepResult:
    """Check all studies, run those that are not finished, and collect the runs and failures.

    `studies` pairs each experiment with the words that set it apart.
    """
    given = _check(studies)
    checked = list({study.folder: study for study in given}.values())
    todo = [study for study in checked if not study.finished]
    notice(_headline(len(studies), len(checked), len(todo)))
    if launcher and todo:
        share = max(1, usable_cores() // min(launcher.processes, len(todo)))
        for study in todo:
            study.experiment = replace(study.experiment, workers=study.experiment.workers or share)

    with tidy_when_terminated(), tempfile.TemporaryDirectory(prefix="fedsim-") as folder:
        task = partial(_run, todo, Path(folder), time.time())
        if launcher and todo:
            results = launcher.map(task, len(todo))
        else:
            with helpers_for(todo[0].experiment if todo else None):
                results = [task(index) for index in range(len(todo))]

    fresh = iter(results)
    ends = {study.folder: study.folder if study.finished else next(fresh) for study in checked}
    runs = [Run(end) for end in ends.values() if isinstance(end, Path)]
    failures = [end for end in ends.values() if isinstance(end, Failure)]
    # A study whose code cannot be read gets a new id each time that it is looked at.
    folders = [end if isinstance(end := ends[study.folder], Path) else study.folder for study in given]
    return SweepResult(runs, failures, folders)


def _check(studies: Sequence[tuple[str, Experiment]]) -> list[_Checked]:
    """Check every study before any trains, and return an entry for each.

    Studies that are one run share their entry. Each reading of data is shown once, and each question asked
    once.
    """
    by_folder: dict[Path, _Checked] = {}
    given, readings, asked = [], set(), list[OpenQuestions]()
    with bar("Checking runs", len(studies)) as advance:
        for label, experiment in studies:
            try:
                study = prepare(experiment)
            except OpenQuestions as error:
                asked.append(error.with_traceback(None))
                continue
            except FedsimError as error:
                raise type(error)(f"In the run {label}: {error}" if label else str(error)) from None
            finished = study.finished and experiment.on_round is None  # else it gets the stored rounds
            checked = _Checked(label or study.identity.name, experiment, study.folder, finished)
            given.append(by_folder.setdefault(study.folder, checked))
            reading = repr((study.design.dataset.reading, study.design.dataset.warnings))
            if reading not in readings:
                readings.add(reading)
                study.show_reading()
            del study
            advance(1)
    if asked:
        questions = {question.text: question for error in asked for question in error.questions}
        raise OpenQuestions(list(questions.values()), asked[0].given)
    return given


def _headline(given: int, distinct: int, todo: int) -> str:
    """Say how many runs a sweep has, and how many of them are finished."""
    line = f"Sweep of {distinct} {'run' if distinct == 1 else 'runs'}"
    if distinct < given:
        line += f" ({given - distinct} more would differ only in settings without effect)"
    return line + (f"; {distinct - todo} finished earlier." if todo < distinct else ".")


def _run(studies: Sequence[_Checked], scratch: Path, started: float, index: int) -> Path | Failure:
    """Run one study, and return its folder or why it failed.

    Processes count the finished studies by marks in `scratch`.
    """
    study, count = studies[index], len(studies)
    notice(f"Run {index + 1} of {count}: {study.label}")
    remove_if_orphaned(scratch)
    end: Path | Failure
    try:
        with redirect_stdout(sys.stderr):  # what a plug-in prints must stay out of the summary
            # One folder a process, so that no two write the same central model at once.
            end = run_study(prepare(study.experiment), shared=scratch / f"shared-{os.getpid()}").folder
    except FedsimError as error:
        notice(f"The run {study.label} failed: {error}")
        end = Failure(study.label, cause_of(error))
    except Exception as error:
        notice(f"The run {study.label} failed:\n{traceback.format_exc()}")
        end = Failure(study.label, cause_of(error))
    gc.collect()
    (scratch / f"{index}.done").touch()
    done = len(list(scratch.glob("*.done")))
    if done < count:
        left = (time.time() - started) / done * (count - done)
        notice(f"{done} of {count} runs done, about {_duration(left)} left.")
    return end


def _duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def report_sweep(outcome: SweepResult, workers: int | None) -> Path:
    """Draw one report over a sweep's runs.

    Its folder is named after the failed runs too, so that the page is replaced once they succeed.
    """
    from fedsim.report.build import build_report

    ids = " ".join(sorted({folder.name.rpartition("-")[2] for folder in outcome.folders}))
    folder = outcome.runs[0].folder.parent / f"sweep-{hashlib.sha256(ids.encode()).hexdigest()[:10]}"
    return build_report(outcome.runs, folder, workers, outcome.failures)
