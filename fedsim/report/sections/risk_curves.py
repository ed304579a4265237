"""The figure of a two-class model's risks: its ROC, calibration and decision curves."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.curves import calibration_bins, net_benefit, roc
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure
from fedsim.report.runs.scores import Scoreboard
from fedsim.report.sections.learning_curves import Curve
from fedsim.report.sections.outcome_figures import predicted_against_observed, survival_by_risk
from fedsim.report.words import about
from fedsim.stats.resampling import Predictions
from fedsim.tasks.metrics import OBSERVED
from fedsim.wording import file_name

RARE = 0.2
_FALSE_RATES = np.linspace(0, 1, 101) ** 2  # Dense where the curve is steep.
_RANGE_OF_THRESHOLDS = 6
"""The decision curve runs to this many times the outcome's share: nobody would wait for a higher risk."""


def risk_figures(name: str, label: str, curves: Sequence[Curve], board: Scoreboard) -> list[Block]:
    """Build the figures that show this task's predictions; none for more than two classes."""
    group = curves[0].group
    if not group.classes:
        blocks = survival_by_risk if group.task == "survival" else predicted_against_observed
        return blocks(name, label, curves, board)
    if len(group.classes) != 2:
        return []
    share = board[group].scores()[OBSERVED].value
    scales = ", on square-root scales" if share < RARE else ""
    caption = (
        f"the predicted risk of “{group.classes[1]}”, which {share:.1%} of the test rows have. ROC curves "
        "are means over folds and seeds. A calibrated model follows the diagonal; its points are bins of "
        f"equal size, with 95% intervals{scales}. Net benefit is true "
        "positives less false ones, weighted by the odds of the threshold, for each row: a model helps where "
        "it lies above both acting on all rows and acting on none."
    )
    draw = partial(_draw, curves=curves, board=board, share=share)
    return [Figure(file_name(name, label), about(label, caption), draw, (7.0, 2.9))]


def _draw(canvas: Canvas, curves: Sequence[Curve], board: Scoreboard, share: float) -> None:
    ranking, calibration, decision = style.panels(canvas, 3)
    thresholds = np.linspace(0, min(0.95, max(_RANGE_OF_THRESHOLDS * share, 0.01)), 96)
    most = 0.0
    for curve in curves:
        trainings = list(board[curve.group].predictions(curve.model).values())
        rows = Predictions.joined(trainings)
        look: dict[str, Any] = {"color": curve.colour, "linestyle": curve.line}
        ranking.plot(
            [0, *_FALSE_RATES], [0, *roc(trainings, _FALSE_RATES)], label=style.safe_text(curve.label), **look
        )
        decision.plot(thresholds, net_benefit(rows, thresholds), **look)
        if bins := calibration_bins(rows, len(curve.group.runs)):
            predicted, observed = zip(*bins, strict=True)
            style.with_bars(
                calibration, predicted, observed, marker="o", markersize=2.5, linewidth=0.9, **look
            )
            most = max(most, *predicted, *(estimate.high for estimate in observed))
    ranking.plot([0, 1], [0, 1], color=style.GREY, linestyle=":", linewidth=1)
    ranking.set(
        title="ROC",
        xlabel="false-positive rate",
        ylabel="true-positive rate",
        xlim=(-0.02, 1),
        ylim=(0, 1.02),
    )
    style.risk_axes(calibration, most or 1, share < RARE)
    calibration.set(title="Calibration", xlabel="predicted risk", ylabel="observed")
    _decision_axes(decision, thresholds, share)
    style.legend_below(canvas)


def _decision_axes(axes: Axes, thresholds: np.ndarray, share: float) -> None:
    """Label a decision curve, and add acting on all rows and on none."""
    everyone = share - (1 - share) * thresholds / (1 - thresholds)
    axes.plot(thresholds, everyone, color=style.GREY, linestyle="-.", linewidth=1, label="act on all")
    axes.axhline(0, color=style.GREY, linewidth=1, label="act on none")
    top = max(share, 1e-3)
    axes.set(title="Decision curve", xlabel="risk threshold", ylabel="net benefit")
    axes.set(xlim=(0, thresholds[-1]), ylim=(-0.15 * top, 1.05 * top))
    axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
