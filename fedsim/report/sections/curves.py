"""Figures of a model: its scores over rounds, and its predictions beside what was observed."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.analyses.scores.bootstrap import as_two_classes
from fedsim.analyses.scores.parts import calibration_bins
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Shown, TableBlock, measured, tabulate
from fedsim.report.render.style import legend_below, panels, safe_text
from fedsim.report.runs.curves import RiskGroup, ValueBin, net_benefit, risk_groups, roc, value_bins
from fedsim.report.runs.groups import Group, seed_of
from fedsim.report.runs.scores import Scoreboard, plain_metric
from fedsim.report.sections.captions import score_intervals
from fedsim.report.words import about, number
from fedsim.stats.intervals import Estimate
from fedsim.stats.resampling import Predictions, curve_times
from fedsim.tasks.metrics import LOSS, OBSERVED, Metric
from fedsim.types import CENTRAL, FEDERATED, ModelId
from fedsim.wording import file_name

_LOG_ABOVE_RATIO = 50
RARE = 0.2
FALSE_RATES = np.linspace(0, 1, 101) ** 2  # Dense where the curve is steep.
_RANGE_OF_THRESHOLDS = 6
"""The decision curve runs to this many times the outcome's share: nobody would wait for a higher risk."""
_COLOURS = {"low": style.SKY, "middle": style.GREY, "high": style.VERMILION, "all": style.BLACK}
_STEPS = 101
_AT_RISK = (0.25, 0.5, 0.75, 1)


class Curve(NamedTuple):
    """One model of one group, and how its curve looks."""

    label: str
    group: Group
    colour: str
    model: ModelId = FEDERATED
    line: str = "-"

    @property
    def look(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.line}


def curves_figure(
    name: str, caption: str, rows: Sequence[tuple[str, Sequence[Curve]]], metric: Metric
) -> Figure:
    """Build a figure of learning curves, with a titled row of panels for each set of curves."""
    curves = [curve for _, row in rows for curve in row]
    if any(curve.group.folds * len(curve.group.runs) > 1 for curve in curves):
        caption += (
            " Lines are means over folds and seeds, and bands run from the lowest of them to the highest."
        )
    else:
        caption += " Each line is one training, so it has no interval."
    if any(curve.group.settings["patience"] for curve in curves):
        caption += " The mean ends where the first training stopped; thin lines follow those that went on."
    kept = all(metric.name in curve.group.history() for curve in curves)
    metrics = [plain_metric(curve.group) for curve in curves]
    if kept:
        metrics.append(metric)
    metrics = list(dict.fromkeys([*metrics, LOSS]))
    size = (7.0, 2.2 * len(rows) + 0.4 + 0.06 * len({curve.label for curve in curves}))
    return Figure(name, caption, partial(_draw_learning_curves, rows=rows, metrics=metrics), size)


def _draw_learning_curves(
    canvas: Canvas, rows: Sequence[tuple[str, Sequence[Curve]]], metrics: Sequence[Metric]
) -> None:
    """Draw the test scores by round, with a panel for each set of curves and each metric."""
    layout = iter(panels(canvas, len(rows) * len(metrics), len(metrics)))
    for title, curves in rows:
        central = any(curve.model == CENTRAL for curve in curves)
        for metric in metrics:
            axes = next(layout)
            drawn = np.concatenate([_draw_curve(axes, curve, metric) for curve in curves])
            _scale_to_scores(axes, drawn[np.isfinite(drawn)], metric)
            axes.set(xlabel="round (central: epoch)" if central else "round", ylabel=f"test {metric.label}")
            axes.set_title(safe_text(title, 90 // len(metrics)))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
            axes.grid(axis="y")
    legend_below(canvas)


def _draw_curve(axes: Axes, curve: Curve, metric: Metric) -> np.ndarray:
    """Draw one learning curve with its band, and return the values drawn."""
    history = curve.group.history(curve.model)
    if metric.name not in history:
        return np.zeros(0)
    table = history.pivot(index="round", columns=["seed", "fold"], values=metric.name)
    rounds, values = table.index.to_numpy(), table.to_numpy(dtype=float)
    values = np.where(np.isfinite(values), values, np.nan)
    mean = values.mean(axis=1)
    axes.plot(
        rounds, mean, label=safe_text(curve.label, 70), marker="o" if len(rounds) < 6 else "", **curve.look
    )
    if values.shape[1] > 1:
        axes.fill_between(
            rounds, values.min(axis=1), values.max(axis=1), color=curve.colour, alpha=0.13, linewidth=0
        )
    if np.isnan(mean[-1]):
        start = max(int(np.isnan(mean).argmax()) - 1, 0)
        axes.plot(rounds[start:], values[start:], linewidth=0.5, alpha=0.7, **curve.look)
    return values.ravel()


def _scale_to_scores(axes: Axes, values: np.ndarray, metric: Metric) -> None:
    """Scale to the scores. A loss that spans orders of magnitude gets a log scale."""
    if not len(values):
        return
    low, high, (least, most) = float(values.min()), float(values.max()), metric.range
    if math.isinf(most) and low > 0 and high > _LOG_ABOVE_RATIO * low:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    else:
        margin = max(0.08 * (high - low), 0.005 * max(high, 1))
        axes.set_ylim(max(low - margin, least - 0.005), min(high + margin, most + 0.005))


def rounds_table(name: str, title: str, named: Sequence[tuple[str, Group]], board: Scoreboard) -> TableBlock:
    """Tabulate the final scores beside their extremes over rounds."""
    rows = []
    for label, group in named:
        trainings = group.history().groupby(["seed", "fold"])
        metric = plain_metric(group)
        score, loss = trainings[metric.name], trainings[LOSS.name]
        best = score.max()
        timings = [run.summary["timings"].get("federated", np.nan) for run in group.runs]
        seconds = np.mean(timings) / group.folds
        rows.append(
            {
                "setting": label,
                f"final {metric.label}": measured(board[group].scores()[metric]),
                f"best {metric.label}": Shown(best.mean(), number(best.mean()), best.std()),
                **{f"{how} {metric.label}": score.agg(how).mean() for how in ("min", "mean")},
                **{f"{how} loss": loss.agg(how).mean() for how in ("max", "min", "mean")},
                "seconds": Shown(seconds, f"{seconds:.1f}") if np.isfinite(seconds) else None,
            }
        )
    caption = (
        f"{title} Extremes and means are over rounds, and then averaged over folds and seeds; seconds are "
        "for one training. Quote the final score, which is that of the model kept: picking the best round "
        "peeks at the test rows."
    )
    groups = [group for _, group in named]
    return tabulate(name, caption, rows, all(group.by_risks for group in groups), score_intervals(groups))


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
    draw = partial(_draw_risk_curves, curves=curves, board=board, share=share)
    return [Figure(file_name(name, label), about(label, caption), draw, (7.0, 2.9))]


def _draw_risk_curves(canvas: Canvas, curves: Sequence[Curve], board: Scoreboard, share: float) -> None:
    """Draw the ROC curves, the calibration plot and the decision curves."""
    ranking, calibration, decision = style.panels(canvas, 3)
    thresholds = np.linspace(0, min(0.95, max(_RANGE_OF_THRESHOLDS * share, 0.01)), 96)
    most = 0.0
    for curve in curves:
        trainings = list(board[curve.group].predictions(curve.model).values())
        rows = Predictions.joined(trainings)
        true_rates = roc(trainings, FALSE_RATES)
        ranking.plot([0, *FALSE_RATES], [0, *true_rates], label=style.safe_text(curve.label), **curve.look)
        decision.plot(thresholds, net_benefit(rows, thresholds), **curve.look)
        most = max(most, _draw_calibration(calibration, curve, rows))
    roc_axes(ranking)
    style.risk_axes(calibration, most or 1, share < RARE)
    calibration.set(title="Calibration", xlabel="predicted risk", ylabel="observed")
    decision_axes(decision, thresholds, share)
    style.legend_below(canvas)


def _draw_calibration(axes: Axes, curve: Curve, rows: Predictions, **legend: Any) -> float:
    """Draw a model's observed against its predicted risks, and return the largest risk drawn."""
    if not (bins := calibration_bins(rows, len(curve.group.runs))):
        return 0.0
    predicted, observed = zip(*bins, strict=True)
    style.with_bars(
        axes, predicted, observed, marker="o", markersize=2.5, linewidth=0.9, **curve.look, **legend
    )
    return float(max(*predicted, *(share.high for share in observed)))


def roc_axes(axes: Axes) -> None:
    """Label a ROC curve, and add the diagonal of guessing."""
    axes.plot([0, 1], [0, 1], color=style.GREY, linestyle=":", linewidth=1)
    axes.set(title="ROC", xlabel="false-positive rate", ylabel="true-positive rate")
    axes.set(xlim=(-0.02, 1), ylim=(0, 1.02))


def decision_axes(axes: Axes, thresholds: np.ndarray, share: float) -> None:
    """Label a decision curve, and add acting on all rows and on none."""
    everyone = share - (1 - share) * thresholds / (1 - thresholds)
    axes.plot(thresholds, everyone, color=style.GREY, linestyle="-.", linewidth=1, label="act on all")
    axes.axhline(0, color=style.GREY, linewidth=1, label="act on none")
    top = max(share, 1e-3)
    axes.set(title="Decision curve", xlabel="risk threshold", ylabel="net benefit")
    axes.set(xlim=(0, thresholds[-1]), ylim=(-0.15 * top, 1.05 * top))
    style.percent_axis(axes.xaxis)


def predicted_against_observed(
    name: str, label: str, curves: Sequence[Curve], board: Scoreboard
) -> list[Block]:
    """Build a regression's figure of observed against predicted values."""
    target, panels = curves[0].group.summary["target"], {}
    for curve in curves:
        rows = Predictions.joined(list(board[curve.group].predictions(curve.model).values()))
        if bins := value_bins(rows, len(curve.group.runs)):
            panels[curve] = bins
    caption = (
        f"predicted against observed “{target}”, in bins of equal size by prediction. Points are means, with "
        "95% intervals, and follow the diagonal where a model is calibrated. The band holds the middle 80% "
        "of a bin's rows: it shows how far one row's value may lie from its prediction."
    )
    draw, size = partial(_draw_values, panels=panels, target=target), style.panels_size(len(panels))
    name = file_name(name.replace("risk_curves", "predicted_observed"), label)
    return [Figure(name, about(label, caption), draw, size)] if panels else []


def _draw_values(canvas: Canvas, panels: dict[Curve, list[ValueBin]], target: str) -> None:
    """Draw the observed values against the predicted ones, with a panel for each model."""
    reached = [
        end for bins in panels.values() for value_bin in bins for end in (value_bin.predicted, *value_bin[2:])
    ]
    least, most = min(reached), max(reached)
    room, shown = 0.05 * (most - least) or 1, style.safe_text(target, 24)
    layout = style.panels(canvas, len(panels), sharey=True)
    for at, (axes, (curve, bins)) in enumerate(zip(layout, panels.items(), strict=True)):
        predicted, observed, low, high = zip(*bins, strict=True)
        axes.axline((least, least), slope=1, color=style.GREY, linestyle=":", linewidth=1)
        axes.fill_between(predicted, low, high, color=curve.colour, alpha=0.15, linewidth=0.8)
        style.with_bars(axes, predicted, observed, color=curve.colour, marker="o", markersize=3)
        axes.set(xlim=(least - room, most + room), ylim=(least - room, most + room))
        axes.set(title=style.safe_text(curve.label), xlabel=f"predicted {shown}")
        axes.set_ylabel("" if at % 3 else f"observed {shown}")


def survival_by_risk(name: str, label: str, curves: Sequence[Curve], board: Scoreboard) -> list[Block]:
    """Build the Kaplan-Meier figure and table, in thirds by predicted risk."""
    summary, panels = curves[0].group.summary, {}
    for curve in curves:
        seed, predictions = seed_of(curve.group.runs[0]), board[curve.group].predictions(curve.model)
        if groups := risk_groups([rows for key, rows in predictions.items() if key[0] == seed]):
            panels[curve] = groups
    if not panels:
        return []
    horizon = summary["horizon"]
    first = " of the first seed" if len(curves[0].group.runs) > 1 else ""
    estimates = "Kaplan-Meier estimates"
    if summary.get("causes", 1) > 1:
        estimates = "1 less the cumulative incidence (Aalen-Johansen), as events compete"
    caption = (
        f"the share of test rows{first} still without “{summary['event']}”, in thirds by predicted risk. "
        f"Solid lines are {estimates}, with 95% bands, and dashed ones the mean predictions. A "
        f"model that ranks well sets the thirds apart. The last panel has the risk by {horizon:g}, in bins "
        "of equal size, allowing for censoring: a calibrated model follows the diagonal."
    )
    draw = partial(_draw_survival, panels=panels, board=board)
    columns = 2 if len(panels) == 3 else 3
    size = (7.0, 1.25 * style.panels_size(len(panels) + 1, columns)[1])
    rows = [_risk_group_row(curve, group, horizon) for curve, groups in panels.items() for group in groups]
    table = (
        f"the thirds by predicted risk: the risk by {horizon:g}, and the rows still followed at each time."
    )
    name = name.replace("risk_curves", "{}")
    return [
        Figure(file_name(name.format("kaplan_meier"), label), about(label, caption), draw, size),
        tabulate(file_name(name.format("risk_groups"), label), about(label, table), rows, collapsed=True),
    ]


def _risk_group_row(curve: Curve, group: RiskGroup, horizon: float) -> dict[str, Any]:
    """Make the table's row for one risk group."""
    times, (risk, high, low) = horizon * np.array(_AT_RISK), 1 - group.survival(np.array([horizon]))[:, 0]
    return {
        "model": curve.label,
        "risk": group.name,
        "rows": len(group.rows.labels),
        "predicted": float(group.rows.predicted.mean()),
        "observed": Estimate(risk, low, high),
        **{f"at {time:g}": int(count) for time, count in zip(times, group.at_risk(times), strict=True)},
    }


def _draw_survival(canvas: Canvas, panels: dict[Curve, list[RiskGroup]], board: Scoreboard) -> None:
    """Draw each model's survival curves by risk group, and one calibration plot."""
    *layout, calibration = style.panels(canvas, len(panels) + 1, 2 if len(panels) == 3 else 3)
    most = 0.0
    for axes, (curve, groups) in zip(layout, panels.items(), strict=True):
        summary = curve.group.summary
        for group in groups:
            _draw_risk_group(axes, group)
        axes.set(title=style.safe_text(curve.label), xlabel=style.safe_text(summary["target"], 30))
        axes.set(ylabel=f"without {style.safe_text(summary['event'], 22)}", xlim=(0, summary["horizon"]))
        style.percent_axis(axes.yaxis)
        times = style.round_times(summary["horizon"])
        at_risk = [(group.name, _COLOURS[group.name], group.at_risk(times)) for group in groups]
        style.numbers_at_risk(axes, times, at_risk)
        rows = Predictions.joined(list(as_two_classes(board[curve.group].predictions(curve.model)).values()))
        most = max(most, _draw_calibration(calibration, curve, rows, label=style.safe_text(curve.label)))
    lowest = max(0, min(axes.get_ylim()[0] for axes in layout))
    for axes in layout:
        axes.set_ylim(lowest, 1 + 0.02 * (1 - lowest))
    style.risk_axes(calibration, most or 1, rare=False)
    calibration.set(title="Calibration", xlabel="predicted risk", ylabel="observed")
    style.legend_below(canvas)


def _draw_risk_group(axes: Axes, group: RiskGroup) -> None:
    """Draw one risk group's observed and predicted survival."""
    horizon, colour = group.rows.horizon, _COLOURS[group.name]
    times = np.linspace(0, horizon, _STEPS)
    share, low, high = group.survival(times)
    label = "all rows" if group.name == "all" else f"{group.name} risk"
    axes.step(times, share, where="post", color=colour, label=label)
    axes.fill_between(times, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
    predicted = 1 - np.asarray(group.rows.risks).mean(axis=0)
    axes.plot([0, *curve_times(horizon)], [1, *predicted], color=colour, linestyle="--", linewidth=1)
