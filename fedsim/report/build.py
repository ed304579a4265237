"""From stored runs to a report."""

from collections.abc import Sequence
from pathlib import Path

from fedsim.report import explanations
from fedsim.report.blocks import Section, Table
from fedsim.report.groups import group_runs
from fedsim.report.page import write_page
from fedsim.results import Run


def write_report(runs: Sequence[Run], out: Path, workers: int = 1) -> Path:
    groups = group_runs(runs)
    scores = Section("Scores", [], [Table("scores", "Scores.", group.scores) for group in groups])
    return write_page(out, "fedsim report", "", [scores, *explanations.sections(groups)], [])


def closing_summary(runs: Sequence[Run]) -> str:
    return "\n".join(str(run.scores.groupby("model").accuracy.mean().to_dict()) for run in runs)
