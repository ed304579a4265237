"""Each cause of a change in the explanations beside its control: a figure, and tables."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.controls import CAUSES, effects, main_shares
from fedsim.report.findings.finding import Answer
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Text
from fedsim.report.render.tabulate import signed, tabulate
from fedsim.report.runs.explanations import Explained
from fedsim.report.sections.explanations.marks import dots, title
from fedsim.report.words import capitalised
from fedsim.stats.energy import Effect
from fedsim.stats.intervals import Estimate
from fedsim.stats.verdict import LEVEL, MARGIN, RESOLUTION

_COLOURS = {Answer.BEYOND.value: style.VERMILION, Answer.WITHIN.value: style.BLUE}
_MOST_PANELS = 12
_METHOD = (
    "A federated model differs from the central one in more than federation, so each cause is set against a "
    "control that lacks only that cause. Every model is trained from several seeds. The excess is the "
    "distance between the two kinds of model, less the distance between two seeds of one kind. It is "
    f"“beyond” chance if it reaches {RESOLUTION} and its {LEVEL:.0%} interval lies above 0. Otherwise it is "
    f"“within” if the interval lies below the margin ({MARGIN:.0%} of what chance gives, and at least "
    f"{RESOLUTION}), and else undecided. Excesses need not add up, since two causes can pull opposite ways."
)


def cause_blocks(settings: Sequence[Explained]) -> list[Block]:
    """Build the text, figure and table of what each cause adds to the distance."""
    measured = {
        setting: {
            subject: effect for subject, effect in effects(setting).items() if math.isfinite(effect.effect)
        }
        for setting in settings
        if len(setting.table("control_pairs"))
    }
    if not (measured := {setting: by_subject for setting, by_subject in measured.items() if by_subject}):
        return []
    subjects = [
        subject for subject in CAUSES if any(subject in by_subject for by_subject in measured.values())
    ]
    points = tuple(f"{capitalised(CAUSES[cause].name)}: {CAUSES[cause].measured}." for cause in subjects)
    rows = [
        {
            "Setting": setting.label,
            "Cause": subject,
            "Distance": effect.distance,
            "By chance": effect.floor,
            "Excess": signed(Estimate(effect.effect, effect.low, effect.high)),
            "Margin": effect.margin,
            "Verdict": _word(effect),
            "Seeds needed": effect.seeds_needed,
            "Features behind it": ", ".join(
                f"{name} {share:.0%}" for name, share in main_shares(setting, subject, effect).items()
            ),
        }
        for setting, by_subject in measured.items()
        for subject, effect in by_subject.items()
    ]
    caption = (
        f"What each cause adds to the median cosine distance, with its {LEVEL:.0%} interval. The features "
        "are the fewest that make up half of an excess, with their shares of it."
    )
    figure = [_figure(measured, subjects)] if len(measured) <= _MOST_PANELS else []
    return [Text(_METHOD, points), *figure, tabulate("causes", caption, rows)]


def _word(effect: Effect) -> str:
    """Word a cause's verdict."""
    return "seeds disagree" if effect.verdict == Answer.MIXED else effect.verdict


def _figure(measured: dict[Explained, dict[str, Effect]], subjects: Sequence[str]) -> Figure:
    columns = min(2, len(measured))

    def draw(canvas: Canvas) -> None:
        layout = style.panels(canvas, len(measured), columns, sharey=True)
        for axes, (setting, by_subject) in zip(layout, measured.items(), strict=True):
            for subject, effect in by_subject.items():
                _mark(axes, subjects.index(subject), effect)
            axes.axvline(0, color="black", linewidth=0.8)
            axes.use_sticky_edges = False
            axes.set_xlabel("Cosine distance beyond chance")
            axes.tick_params("y", length=0)
            axes.grid(axis="x")
            title(axes, setting.label)
        ends = [end for axes in layout for end in axes.get_xlim()]
        for axes in layout:
            axes.set_xlim(min(ends), max(ends))
        names = [capitalised(CAUSES[subject].name) for subject in subjects]
        for first in range(0, len(layout), columns):
            style.name_rows(layout[first : first + columns], names, 0.6)
        style.legend_below(canvas)

    caption = (
        f"What each cause adds to the distance between explanations, with its {LEVEL:.0%} interval and its "
        "verdict. A band reaches from 0 to the margin."
    )
    height = 0.4 + math.ceil(len(measured) / columns) * (0.8 + 0.26 * len(subjects))
    return Figure("causes", caption, draw, (7.0, height))


def _mark(axes: Axes, at: int, effect: Effect) -> None:
    """Draw one cause's excess, margin and verdict."""
    axes.barh(at, effect.margin, 0.7, color=(style.GREY, 0.3), label="margin for “within”")
    colour = _COLOURS.get(effect.verdict, style.BLACK)
    style.with_bars(axes, [at], [Estimate(effect.effect, effect.low, effect.high)], True, **dots(colour))
    place = axes.get_yaxis_transform()
    axes.text(1.03, at, _word(effect), transform=place, va="center", fontsize="small", color=colour)
