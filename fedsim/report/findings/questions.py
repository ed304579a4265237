"""The questions that every report asks, and their answers: as findings.json, and in short for a reader.

To add a question, write a function from the scoreboard to `Conclusion`s, and give it a line in `QUESTIONS`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from fedsim.report.findings import axes
from fedsim.report.findings.audit import audit
from fedsim.report.findings.calibration import calibration
from fedsim.report.findings.controls import causes_in_short, explanations
from fedsim.report.findings.faithfulness import faithfulness, privacy_faithfulness
from fedsim.report.findings.finding import Answer, Conclusion
from fedsim.report.findings.joining import all_clients_in_short, joining
from fedsim.report.findings.privacy_cost import privacy_cost
from fedsim.report.findings.scores import federated_vs_central, useful
from fedsim.report.runs.groups import model_name
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.words import about
from fedsim.wording import listed

_MOST_NAMED = 5


@dataclass(frozen=True)
class ReportQuestion:
    """A question that reports ask, and the function that answers it.

    Any verdict but these becomes undecided. More than `spelt_out` answers are tallied by verdict.

    `lead` answers it in a sentence or a few, ahead of the verdicts. A grid's page opens with only the
    questions that are `of_a_grid`.
    """

    name: str
    title: str
    verdicts: tuple[Answer, ...]
    answer: Callable[[Scoreboard], Iterable[Conclusion]]
    spelt_out: int = 2
    lead: Callable[[Sequence[Conclusion]], list[str]] | None = None
    of_a_grid: bool = False


_RANKS = (Answer.BETTER, Answer.WORSE, Answer.SAME)
_of_an_axis = partial(ReportQuestion, verdicts=_RANKS, lead=axes.scores_in_short, of_a_grid=True)
QUESTIONS = (
    _of_an_axis("partition", "How does the partition change the scores?", answer=axes.partition),
    _of_an_axis("mechanism", "How do the mechanisms compare at the same ε?", answer=axes.mechanism),
    _of_an_axis(
        "privacy_by_partition",
        "Does privacy cost more under another partition?",
        answer=axes.privacy_by_partition,
        lead=axes.costs_in_short,
    ),
    ReportQuestion("useful", "Does the {model} beat guessing?", (Answer.YES, Answer.NO), useful),
    ReportQuestion("calibration", "Do its risks match what happened?", (Answer.OK, Answer.OFF), calibration),
    ReportQuestion(
        "federated_vs_central", "How does it compare with pooling all rows?", _RANKS, federated_vs_central
    ),
    ReportQuestion(
        "joining",
        "Is joining better for a client than training alone?",
        _RANKS,
        joining,
        3,
        all_clients_in_short,
    ),
    ReportQuestion("privacy_cost", "What does privacy cost?", (Answer.WORSE, Answer.SAME), privacy_cost),
    ReportQuestion(
        "explanations",
        "What changes the model's explanations beyond chance?",
        (Answer.BEYOND, Answer.WITHIN),
        explanations,
        lead=causes_in_short,
    ),
    ReportQuestion(
        "faithfulness",
        "Are the explanations faithful: do the features that they rank first move the model's output?",
        (Answer.YES, Answer.NO),
        faithfulness,
    ),
    ReportQuestion(
        "privacy_faithfulness", "Does privacy make them less faithful?", _RANKS, privacy_faithfulness
    ),
    ReportQuestion(
        "audit",
        "Does an audit bear out the stated ε?",
        (Answer.REFUTED, Answer.CONSISTENT),
        audit,
        of_a_grid=True,
    ),
)


class Line(NamedTuple):
    """A verdict with its text, as the page lists it."""

    verdict: Answer
    text: str


@dataclass(frozen=True)
class Answered:
    """A question with its conclusions, one for each setting and subject."""

    question: ReportQuestion
    conclusions: list[Conclusion]

    @property
    def lead(self) -> list[str]:
        """The answer in a sentence or a few; none where the verdicts say it as briefly."""
        if self.question.lead is None or (self.question.of_a_grid and not self.tallied):
            return []
        return self.question.lead(self.conclusions)

    @property
    def in_full(self) -> list[Line]:
        """Every conclusion with its whole text."""
        return [
            Line(conclusion.verdict, about(conclusion.group.label, conclusion.text))
            for conclusion in self.conclusions
        ]

    @property
    def tallied(self) -> bool:
        """Whether there are too many conclusions to spell out on the first screen."""
        return len(self.conclusions) > self.question.spelt_out

    @property
    def in_short(self) -> list[Line]:
        """The conclusions for the first screen: in full, or else their subjects by verdict."""
        if not self.tallied:
            return self.in_full
        if self.lead and self.question.of_a_grid:  # It has counted the verdicts.
            return []
        names: dict[Answer, list[str]] = {
            verdict: [] for verdict in (*self.question.verdicts, Answer.UNDECIDED)
        }
        for conclusion in self.conclusions:
            subject = conclusion.name or (conclusion.subject if isinstance(conclusion.subject, str) else "")
            name, *more = [*filter(None, [subject, conclusion.group.label, conclusion.brief])] or [""]
            names[conclusion.verdict].append(f"{name} ({': '.join(more)})" if more else name)
        return [
            Line(verdict, f"{listed(subjects, _MOST_NAMED)}.")
            for verdict, subjects in names.items()
            if subjects
        ]


def answers(board: Scoreboard, questions: Sequence[ReportQuestion] = QUESTIONS) -> list[Answered]:
    """Answer the questions that apply to these runs."""
    answered, model = [], model_name(board)
    for question in questions:
        conclusions = [
            conclusion
            if conclusion.verdict in question.verdicts
            else replace(conclusion, verdict=Answer.UNDECIDED)
            for conclusion in map(partial(_unless_apparent, question), question.answer(board))
        ]
        if conclusions:
            answered.append(
                Answered(replace(question, title=question.title.format(model=model)), conclusions)
            )
    return answered


def _unless_apparent(question: ReportQuestion, conclusion: Conclusion) -> Conclusion:
    """Take the verdict off the scores of an equation on its own rows."""
    if not (conclusion.group.is_apparent and question.name in ("useful", "calibration")):
        return conclusion
    text = "The equation was fitted to rows that it is scored on. Only other rows can tell."
    return replace(conclusion, verdict=Answer.UNDECIDED, text=text, brief="its own rows")


def as_json(answered: Sequence[Answered]) -> list[dict[str, Any]]:
    """Convert the answers to the entries of findings.json."""
    return [
        {
            "question": answer.question.name,
            "subject": conclusion.subject,
            "verdict": conclusion.verdict.value,
            "metric": conclusion.metric,
            "estimate": conclusion.estimate.mean,
            "low": conclusion.estimate.low,
            "high": conclusion.estimate.high,
            "text": conclusion.text,
            "features": conclusion.features,
            "setting": conclusion.group.label,
            "runs": [run.folder.resolve().name for run in conclusion.group.runs],
        }
        for answer in answered
        for conclusion in answer.conclusions
    ]


def as_lines(answered: Sequence[Answered]) -> list[str]:
    """Format the answers as lines for the terminal."""
    return [
        line
        for answer in answered
        for line in (
            answer.question.title,
            *(f"  {sentence}" for sentence in answer.lead),
            *(f"  [{verdict}] {text}" for verdict, text in answer.in_short),
        )
    ]
