"""What noised sums give: curves and importances, and in a simulation the scores beside exact ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.analyses.scores.bootstrap import as_two_classes, model_scores
from fedsim.analyses.scores.parts import calibration_bins
from fedsim.analyses.scores.private.released import PrivateScores, calibration_points, with_interval
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Text, measured, tabulate
from fedsim.report.runs.curves import net_benefit, roc
from fedsim.report.runs.groups import Group, model_name, seed_of
from fedsim.report.runs.scores import Scoreboard, Scored, tabled_metrics
from fedsim.report.sections.curves import FALSE_RATES, RARE, decision_axes, roc_axes
from fedsim.report.words import about, in_sentence, percent
from fedsim.stats.intervals import Estimate
from fedsim.stats.resampling import Predictions, Training
from fedsim.tasks.metrics import METRICS, OBSERVED
from fedsim.types import FEDERATED
from fedsim.wording import counted, file_name, listed

_MOST_DRAWN, _MOST_FEATURES = 2, 15
_NOISED: dict[str, Any] = {
    "color": style.COLOURS[FEDERATED],
    "marker": "o",
    "markersize": 3,
    "linewidth": 0.9,
}
_EXACT: dict[str, Any] = {"color": style.BLACK, "linestyle": "--", "linewidth": 0.9}
_BY_TASK = {
    "regression": " A value or an error far beyond the target's usual range is cut off.",
    "survival": " The C-index counts events up to the horizon, in a few intervals of time.",
}


def method(scored: Scored) -> str:
    """Say where a setting's private scores come from, and whose rows they leave out."""
    private, names = scored.private, scored.group.summary["client_names"]
    assert private
    text = (
        f"Test rows were summed by outcome in {private.folds[0].tally.bins} bins of prediction, with noise "
        f"that ε covers. The intervals hold that noise and the rows' own chance."
    ) + _BY_TASK.get(private.task, "")
    if private.cut_off:
        text += f" That befell about {private.cut_off:.0%} of the rows, so the true errors are larger."
    if left_out := [names[client] for client in private.folds[0].left_out]:
        text += (
            f" The overall scores leave out {listed(left_out)}, which together hold under a tenth of the "
            "rows, and would add more noise than they are worth."
        )
    return text


def section(board: Scoreboard) -> Section:
    """Build a simulation's section on the scores that real sites would get at the same ε."""
    settings = [scored for scored in board.values() if scored.private and not scored.group.at_sites]
    if not settings:
        return Section("Scores within ε")
    rows, findings = [], []
    for scored in settings:
        assert scored.private
        group, private = scored.group, scored.private.overall
        exact = model_scores(_exact_predictions(scored), METRICS.values())
        rows += [
            {"setting": group.label, "score": metric.label}
            | {"within ε": measured(private[metric]), "exact": measured(exact[metric])}
            for metric in tabled_metrics([group])
            if metric in private
        ]
        rows += [
            {"setting": group.label, "score": f"{scored.main_metric.label}, {column}: {part.name}"}
            | {"within ε": measured(part.scores[FEDERATED][scored.main_metric])}
            for column, parts in scored.private.subgroups.items()
            for part in parts
            if part.scores
        ]
        sentence = "real sites would get no score: the test rows are too few for this noise."
        if (metric := scored.main_metric) in private:
            noised, known = (in_sentence(metric, scores[metric].estimate()) for scores in (private, exact))
            sentence = f"real sites would report {noised} within ε, where the same test rows have {known}."
        findings.append(about(group.label, sentence))
    blocks: list[Block] = [
        Text(
            "The other scores on this page are exact, and no ε covers them. These are what a hub would get "
            f"from real sites, in one fold unless the folds test other sites. {method(settings[0])}"
        )
    ]
    if rows:
        caption = f"The {model_name(board)}'s private scores, beside the exact ones of the same fold."
        blocks.append(tabulate("private_scores", caption, rows, collapsed=len(settings) > _MOST_DRAWN))
    if len(settings) <= _MOST_DRAWN:
        blocks += [block for scored in settings for block in (*curves(scored), *_importance(scored.group))]
    # A frozen model is the same at every ε, so its noised scores are all that ε changes.
    return Section("Scores within ε", findings, blocks, all(scored.group.is_frozen for scored in settings))


def _exact_predictions(scored: Scored) -> dict[Training, Predictions]:
    """Give a simulation's predictions in the folds whose noised sums it stores."""
    assert scored.private
    seed, predictions = seed_of(scored.group.runs[0]), scored.predictions()
    return {(seed, fold.fold): predictions[seed, fold.fold] for fold in scored.private.folds}


def curves(scored: Scored) -> list[Block]:
    """Build the figure of the private calibration and, for risks, of the ROC and decision curves."""
    private, group = scored.private, scored.group
    if not (private and private.overall and calibration_points(list(private.binned().values()))):
        return []
    caption = "calibration within ε: what was observed in each bin of prediction, with 95% intervals."
    if group.has_risks and OBSERVED in private.overall:
        caption += (
            " The ROC curve and the net benefit are known at the bins' edges"
            f"{', in the first fold' if len(private.folds) > 1 else ''}. A model helps where its net benefit "
            "lies above both acting on all rows and acting on none."
        )
    elif group.task == "survival":
        return []
    exact = [] if group.at_sites or group.task == "regression" else [*_exact_predictions(scored).items()]
    two_classes = Predictions.joined(list(as_two_classes(dict(exact)).values())) if exact else None
    draw = partial(_draw_curves, private=private, group=group, exact=two_classes)
    size = (7.0 if group.has_risks else 3.6, 2.9)
    return [Figure(file_name("private_curves", group.label), about(group.label, caption), draw, size)]


def _draw_curves(canvas: Canvas, private: PrivateScores, group: Group, exact: Predictions | None) -> None:
    layout = style.panels(canvas, 3 if group.has_risks else 1)
    calibration, share = layout[len(layout) // 2], private.overall[OBSERVED].value
    predicted, observed = zip(*calibration_points(list(private.binned().values())), strict=True)
    if group.task == "regression":
        calibration.axline((predicted[0], predicted[0]), slope=1, color=style.GREY, linestyle=":")
    else:
        observed = tuple(Estimate(*np.clip(estimate, 0, 1)) for estimate in observed)
        style.risk_axes(calibration, max(*predicted, *(estimate.high for estimate in observed)), share < RARE)
    style.with_bars(calibration, predicted, observed, label="within ε", **_NOISED)
    if exact and (bins := calibration_bins(exact, 1)):
        calibration.plot([x for x, _ in bins], [y.mean for _, y in bins], label="exact", **_EXACT)
    calibration.set(title="Calibration", xlabel="predicted", ylabel="observed")
    if group.has_risks:
        _draw_at_edges(layout[0], layout[2], private, exact if group.classes else None)
    style.legend_below(canvas)


def _draw_at_edges(ranking: Axes, decision: Axes, private: PrivateScores, exact: Predictions | None) -> None:
    """Draw the ROC curve and the decision curve, from the rows above each edge between bins."""
    fold = private.folds[0]
    binned, edges = private.binned()[fold.fold], fold.tally.edges
    true, false = (
        counts[:, ::-1].cumsum(axis=1)[:, ::-1] for counts in (binned.observed, binned.rows - binned.observed)
    )
    total = true[:, :1] + false[:, :1]
    rates = [Estimate(*np.clip(with_interval(rate), 0, 1)) for rate in (true[:, 1:] / true[:, :1]).T]
    false_rates = np.clip(false[0] / false[0, 0], 0, 1)
    style.with_bars(ranking, [*false_rates, 0], [Estimate(1, 1, 1), *rates, Estimate(0, 0, 0)], **_NOISED)
    roc_axes(ranking)
    benefits = (true[:, 1:] - false[:, 1:] * edges / (1 - edges)) / total
    style.with_bars(decision, edges, [with_interval(benefit) for benefit in benefits.T], **_NOISED)
    thresholds = np.linspace(0, min(0.95, 1.1 * edges[-1]), 96)
    decision_axes(decision, thresholds, float(np.clip(true[0, 0] / total[0, 0], 0, 1)))
    if exact:
        ranking.plot(FALSE_RATES, roc([exact], FALSE_RATES), **_EXACT)
        decision.plot(thresholds, net_benefit(exact, thresholds), **_EXACT)


def copied_section(group: Group) -> Section:
    """Build a copy's section on the private scores and importances that it holds."""
    blocks, names = _importance(group), group.summary["client_names"]
    if (table := group.runs[0].table("private_scores")) is not None and len(table):
        rows = [
            {"client": "all" if pd.isna(client) else names[int(client)], "score": metric}
            | {"estimate": Estimate(*estimate), "test records": records}
            for client, metric, *estimate, records in table.itertuples(index=False)
        ]
        caption = "The federated model's scores, from noised sums over test rows. Intervals are 95%."
        blocks.insert(0, tabulate("private_scores", caption, rows))
    return Section("Scores within ε", [], blocks)


def importance_section(group: Group) -> Section:
    """Build the hub's section on the importances that sites released with noise."""
    if not (group.at_sites and (blocks := _importance(group))):
        return Section("Explanations")
    shares = _shares(group.runs[0].table("private_importance"))
    leading = [f"'{name}', {percent(share)}" for name, share in shares.items() if share.low > 0][:3]
    finding = "The noise hides which columns matter most to the federated model."
    if leading:
        finding = (
            f"The columns with the largest shares in a prediction's SHAP values are {'; '.join(leading)}."
        )
    return Section("Explanations", [finding], blocks, upfront=True)


def _shares(table: pd.DataFrame | None) -> dict[str, Estimate]:
    """Read each column's private importance, the largest first."""
    if table is None:
        return {}
    lines = table.sort_values("importance", ascending=False, kind="stable")
    return dict(
        zip(lines["feature"], map(Estimate, lines["importance"], lines["low"], lines["high"]), strict=True)
    )


def _importance(group: Group) -> list[Block]:
    """Build the figure and the table of the private importances."""
    if not (shares := _shares(group.runs[0].table("private_importance"))):
        return []
    leading = list(shares.items())[:_MOST_FEATURES]
    caption = (
        "importance within ε: a column's mean share of a test row's absolute SHAP values, against a row at "
        "the centre of the model's inputs. Intervals are 95%, and hold the noise."
    )
    rows = [{"column": name, "share of |SHAP|": share} for name, share in shares.items()]
    name = file_name("noised_importance", group.label)
    drawn = f" The {counted(len(leading), 'leading column')}."
    size = (7.0, 0.9 + 0.22 * len(leading))
    return [
        Figure(name, about(group.label, caption + drawn), partial(_draw_importance, shares=leading), size),
        tabulate(name, about(group.label, caption), rows, collapsed=True),
    ]


def _draw_importance(canvas: Canvas, shares: Sequence[tuple[str, Estimate]]) -> None:
    [axes] = layout = style.panels(canvas, 1)
    names, estimates = zip(*shares, strict=True)
    style.with_bars(axes, range(len(names)), estimates, across=True, **_NOISED, linestyle="")
    axes.set(xlabel="share of |SHAP|", xlim=(0, None))
    axes.grid()
    style.name_rows(layout, [style.safe_text(name, 28) for name in names])
