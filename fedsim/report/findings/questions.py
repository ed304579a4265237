"""The questions that every report asks, and their answers: as findings.json, and in short for a reader.

To add a question, write a function from the scoreboard to `Conclusion`s, and give it a line in `QUESTIONS`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fedsim.report.findings.audit import audit
from fedsim.report.findings.calibration import calibration
from fedsim.report.findings.controls import explanations
from fedsim.report.findings.finding import Answer, Conclusion
from fedsim.report.findings.joining import joining
from fedsim.report.findings.privacy_cost import privacy_cost
from fedsim.report.findings.scores import federated_vs_central, useful
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.words import about
from fedsim.wording import listed

_MOST_NAMED = 5


@dataclass(frozen=True)
class ReportQuestion:
    """Any verdict but these becomes undecided. More than `spelt_out` answers are tallied by verdict."""

    name: str
    title: str
    verdicts: tuple[Answer, ...]
    answer: Callable[[Scoreboard], Iterable[Conclusion]]
    spelt_out: int = 2


_RANKS = (Answer.BETTER, Answer.WORSE, Answer.SAME)
QUESTIONS = (
    ReportQuestion("useful", "Does the federated model beat guessing?", (Answer.YES, Answer.NO), useful),
    ReportQuestion("calibration", "Do its risks match what happened?", (Answer.OK, Answer.OFF), calibration),
    ReportQuestion(
        "federated_vs_central", "How does it compare with pooling all rows?", _RANKS, federated_vs_central
    ),
    ReportQuestion("joining", "Is joining better for a client than training alone?", _RANKS, joining),
    ReportQuestion("privacy_cost", "What does privacy cost?", (Answer.WORSE, Answer.SAME), privacy_cost),
    ReportQuestion(
        "explanations",
        "What changes the model's explanations (SHAP values) beyond chance?",
        (Answer.BEYOND, Answer.WITHIN),
        explanations,
    ),
    ReportQuestion(
        "audit", "Does an audit bear out the stated ε?", (Answer.REFUTED, Answer.CONSISTENT), audit
    ),
)


class Line(NamedTuple):
    verdict: Answer
    text: str


@dataclass(frozen=True)
class Answered:
    """A question with its conclusions, one for each setting and subject."""

    question: ReportQuestion
    conclusions: list[Conclusion]

    @property
    def in_full(self) -> list[Line]:
        return [Line(each.verdict, about(each.group.label, each.text)) for each in self.conclusions]

    @property
    def tallied(self) -> bool:
        return len(self.conclusions) > self.question.spelt_out

    @property
    def in_short(self) -> list[Line]:
        if not self.tallied:
            return self.in_full
        names: dict[Answer, list[str]] = {
            verdict: [] for verdict in (*self.question.verdicts, Answer.UNDECIDED)
        }
        for each in self.conclusions:
            subject = each.name or (each.subject if isinstance(each.subject, str) else "")
            name, *more = [*filter(None, [subject, each.group.label, each.brief])] or [""]
            names[each.verdict].append(name + f" ({': '.join(more)})" * bool(more))
        return [Line(verdict, f"{listed(own, _MOST_NAMED)}.") for verdict, own in names.items() if own]


def answers(board: Scoreboard, questions: Sequence[ReportQuestion] = QUESTIONS) -> list[Answered]:
    """Those of the questions that apply to these runs."""
    found = []
    for question in questions:
        conclusions = [
            each if each.verdict in question.verdicts else replace(each, verdict=Answer.UNDECIDED)
            for each in question.answer(board)
        ]
        found += [Answered(question, conclusions)] * bool(conclusions)
    return found


def as_json(answered: Sequence[Answered]) -> list[dict[str, Any]]:
    return [
        {
            "question": each.question.name,
            "subject": found.subject,
            "verdict": found.verdict.value,
            "metric": found.metric,
            "estimate": found.estimate.mean,
            "low": found.estimate.low,
            "high": found.estimate.high,
            "text": found.text,
            "features": found.features,
            "setting": found.group.label,
            "runs": [run.folder.resolve().name for run in found.group.runs],
        }
        for each in answered
        for found in each.conclusions
    ]


def as_lines(answered: Sequence[Answered]) -> list[str]:
    """For the terminal."""
    return [
        line
        for each in answered
        for line in (each.question.title, *(f"  [{verdict}] {text}" for verdict, text in each.in_short))
    ]
