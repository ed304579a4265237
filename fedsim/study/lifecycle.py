"""A checked study and its run folder: reusing, locking, resuming and finishing it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich import table, text

from fedsim.errors import StoreError, cause_of
from fedsim.federation.flower.engines import open_engine
from fedsim.results import DONE, Run
from fedsim.runtime.process import borrowed_process
from fedsim.runtime.progress import notice
from fedsim.store.checksums import CHANGED, checksums, fault, stamps
from fedsim.store.folder import (
    JOBS,
    SUMMARY,
    in_words,
    read_summary,
    report_faults,
    run_faults,
    write_summary,
)
from fedsim.store.jobs import Jobs
from fedsim.study.identity import Identity
from fedsim.study.rerun import why_anew
from fedsim.study.source import report_digest
from fedsim.study.summary import first_summary, versions
from fedsim.training.design import Design
from fedsim.training.workspace import Consortium, Workspace


@dataclass(frozen=True)
class Study:
    """A study that has passed every check."""

    design: Design
    identity: Identity
    notices: list[str]
    warnings: list[str]

    @property
    def id(self) -> str:
        return self.identity.id

    @property
    def folder(self) -> Path:
        return Path(self.design.experiment.output).expanduser() / f"{self.identity.name}-{self.id}"

    @property
    def _summary(self) -> dict[str, Any]:
        """The stored summary. It is empty if missing or damaged, since it can be worked out again."""
        with suppress(StoreError):
            return read_summary(self.folder)
        return {}

    def _damage(self) -> dict[str, str]:
        """Say what is wrong with each damaged file in the run's folder."""
        summary = self._summary
        if summary.get("status") in DONE:
            return run_faults(self.folder, summary)
        begun = any(self.folder.glob("[!.]*"))
        return {SUMMARY: fault(self.folder / SUMMARY, None) or CHANGED} if begun and not summary else {}

    @property
    def computed(self) -> bool:
        """Whether all results are stored and intact. The report may still be missing."""
        return self._summary.get("status") in DONE and not self._damage()

    @property
    def _has_report(self) -> bool:
        """Whether the report is intact, and was drawn by the current code."""
        return self._summary.get("report_code") == report_digest() and not report_faults(self.folder)

    @property
    def finished(self) -> bool:
        """Whether nothing is left to do: the results are stored, and so is the report if one is wanted."""
        complete = self._summary.get("status") == "complete"
        return complete and (self._has_report or not self.design.experiment.report) and self.computed

    def stored(self) -> Run:
        return Run(self.folder)

    def reuse(self) -> bool:
        """Say whether the run is finished already, and if so tell the user that it is reused."""
        if finished := self.finished:
            notice(f"Reusing the finished run in {self.folder}.")
            then, now = self._summary["versions"], versions()
            if other := [f"{name} {then[name]}" for name in now if then.get(name, now[name]) != now[name]]:
                notice(f"Note: It was made with {', '.join(other)}. To run it again, remove its folder.")
            self._warn(shown=[])
        return finished

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the run's folder for the block, or refuse if another process is writing it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise StoreError(
                f"Another process is writing the run in {self.folder}. Wait for it to end, or stop it."
            ) from None
        except OSError as error:
            raise StoreError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another output."
            ) from None
        with held:
            yield

    @contextmanager
    def computing(self, shared: Path | None, consortium: Consortium) -> Iterator[Workspace]:
        """Start or resume the run, and open its workspace for the block.

        A failure is stored in the summary.
        """
        design, experiment, jobs = self.design, self.design.experiment, Jobs(self.folder / JOBS, shared)
        summary = first_summary(design, self.identity, self.notices, self.warnings)
        self._announce(summary, in_sweep=shared is not None)
        write_summary(self.folder, summary)
        engine = open_engine(experiment.engine, design.workers, experiment.device, experiment.ray_address)
        try:
            with borrowed_process(experiment.seed, experiment.device), engine as opened:
                ids = self.identity.central_id, self.identity.controls_id
                yield Workspace(jobs, opened, *ids, earlier_files=stamps(self.folder), consortium=consortium)
        except Exception as error:
            with suppress(StoreError):
                write_summary(self.folder, summary | {"failure": cause_of(error)})
            raise

    def store_summary(self, gained: dict[str, Any], workspace: Workspace) -> None:
        """Mark the run as computed. `gained` is what its summary did not know at the start."""
        warnings = list(dict.fromkeys([*self.warnings, *gained["warnings"]]))
        written = [
            file
            for file, stamp in stamps(self.folder).items()
            if stamp != workspace.earlier_files.get(file) and file.partition("/")[0] not in (JOBS, SUMMARY)
        ]
        self._update_summary(
            gained,
            status="computed",
            warnings=warnings,
            timings=workspace.jobs.timings(),
            checksums=checksums(self.folder, written),
        )

    def finish(self) -> None:
        """Delete the stored jobs, draw the report, and mark the run as complete."""
        shutil.rmtree(self.folder / JOBS, ignore_errors=True)
        drawn = {}
        if self.design.experiment.report:
            from fedsim.report.build import build_report

            if self._summary.get("report_code"):
                why = in_words(report_faults(self.folder)) or "the report's code has changed"
                notice(f"Keeping the results in {self.folder}, and drawing their report again: {why}.")
            build_report([self.stored()], self.folder, self.design.workers)
            drawn["report_code"] = report_digest()
        self._update_summary(drawn, status="complete")
        self._warn(shown=self.warnings)

    def _update_summary(self, entries: dict[str, Any], **more: Any) -> None:
        write_summary(self.folder, read_summary(self.folder) | entries | more)

    def _warn(self, shown: list[str]) -> None:
        """Print the run's warnings, except those already `shown`."""
        for warning in self._summary["warnings"]:
            if warning not in shown:
                notice(f"Warning: {warning}")

    def _announce(self, summary: dict[str, Any], in_sweep: bool) -> None:
        """Tell the user whether the run starts or resumes, with its notices and warnings.

        A sweep shows how its data were read once, before its first run.
        """
        if damage := self._damage():
            notice(f"In {self.folder}, {in_words(damage)}. Computing the run again.")
        elif self._summary:
            notice(f"Resuming {self.folder}")
        else:
            if why := why_anew(self.folder, summary):
                notice(why)
            notice(f"Starting {self.folder}")
        if not in_sweep:
            self.show_reading()
        for note in self.notices:
            notice(f"Note: {note}")
        for warning in self.warnings:
            if warning not in self.design.dataset.warnings:
                notice(f"Warning: {warning}")

    def show_reading(self) -> None:
        """Print how each column was read, and the data's warnings."""
        if reading := self.design.dataset.reading:
            columns = table.Table("Column", "Read as", "Detail", box=None)
            for entry in reading:
                columns.add_row(*(text.Text(str(entry[key])) for key in ("column", "read_as", "detail")))
            notice(columns)
        for warning in self.design.dataset.warnings:
            notice(f"Warning: {warning}")
