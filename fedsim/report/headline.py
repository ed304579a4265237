"""A run's first findings on one line, for the terminal when no report is drawn."""

from fedsim.report.findings.effects import findings
from fedsim.report.findings.questions import QUESTIONS, answers
from fedsim.report.guarantee import guarantee
from fedsim.report.runs.effects import effects_of
from fedsim.report.runs.groups import group_runs
from fedsim.report.runs.scores import scoreboard
from fedsim.results import Run
from fedsim.wording import printable

_ASKED = ("useful", "calibration", "federated_vs_central")


def headline(run: Run) -> str:
    """Word a run's main findings and its guarantee as one paragraph."""
    groups, board = group_runs([run]), scoreboard([run])
    answered = answers(board, [question for question in QUESTIONS if question.name in _ASKED])
    texts = [conclusion.text for answer in answered for conclusion in answer.conclusions]
    effects = [sentence for fit in effects_of(groups) for sentence in findings(fit)]
    guarantees = [guarantee([group]) for group in groups if group.noisy]
    return printable(" ".join([*effects, *texts, *guarantees]) or "With folds=0 no row was tested.")
