"""The section on scores: their table, federated less central, and learning curves."""

from collections.abc import Iterable, Sequence
from functools import partial

from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.calibration import risks
from fedsim.report.findings.finding import compare_groups
from fedsim.report.render import style
from fedsim.report.render.blocks import (
    MEAN_AND_SD,
    Block,
    Figure,
    Section,
    Shown,
    TableBlock,
    Text,
    measured,
    signed,
    tabulate,
)
from fedsim.report.runs.groups import Group, labels, model_name
from fedsim.report.runs.scores import Scoreboard, Scored, compared_metrics, tabled_metrics
from fedsim.report.runs.series import by_data
from fedsim.report.sections import private_scores
from fedsim.report.sections.captions import score_intervals
from fedsim.report.sections.curves import Curve, curves_figure, risk_figures, rounds_table
from fedsim.report.sections.joining import client_scores
from fedsim.report.words import MODELS, about
from fedsim.tasks.metrics import AUROC, C_INDEX, MACRO_F1, R2, SLOPE, Metric
from fedsim.types import CENTRAL, FEDERATED, LOCAL_ONLY, ModelId
from fedsim.wording import counted, file_name, listed

_FEW_GROUPS = 2
_CURVES_A_FIGURE = 8
_MOST_COMPARED = 40
_LINES = {FEDERATED: "-", CENTRAL: "--", LOCAL_ONLY: ":"}
_OPENING = (
    "The federated model (MF in the files) is trained by clients that share weights and never rows. The "
    "central model (MC) is trained on the same rows pooled, always without privacy. Both are scored on test "
    "rows that they did not train on."
)
_MEANINGS = {
    MACRO_F1: " Macro-F1 counts every class equally, however rare; a point is 0.01.",
    AUROC: (
        " AUROC is the chance that a positive row gets a higher risk than a negative one, and AUPRC the mean "
        "precision over the positive rows. The Brier score is the risks' mean squared error."
    ),
    R2: (
        " RMSE is the root of the mean squared error and MAE the mean absolute error, both in the target's "
        "units. R² is the share of the target's variance that the model accounts for."
    ),
    C_INDEX: (
        " The C-index (Harrell's) is the chance that, of two rows, the one with the earlier event gets the "
        "higher risk. The integrated Brier score is the risks' mean squared error over the times up to the "
        "horizon, allowing for censoring."
    ),
}
_CALIBRATION = (
    "Calibration. The mean prediction should match what was observed. The slope is one fit on all test rows: "
    "below 1 the predictions are too extreme, and above 1 too cautious."
)
_SCORES_STAY = (
    "This page has no scores and no explanations. They would have no noise, so under an ε they stay at the "
    "sites: each owner has a report of how well the model does on their own patients, and whether joining "
    "paid. To see scores over all rows, simulate the study, or run it without noise."
)
_TOO_NOISY = (
    "This page has no scores: the sites' test rows are too few for the noise at this ε. Each owner has a "
    "report of how well the model does on their own patients. A simulation shows which ε would give scores."
)
_OVERALL = {
    "two classes": (
        "AUROC, AUPRC, the slope and the curves come from the sites' counts by outcome and predicted risk, "
        "and so lie a little off those of the rows themselves. The other scores are exact."
    ),
    "classification": (
        "Macro-F1 is the mean of the sites' own, by rows, and guessing means each site's own best guess."
    ),
    "regression": "They are those of all these rows together, from each site's sums.",
    "survival": (
        "The C-index compares rows within a site only, and is the sites' mean by events; the integrated "
        "Brier score is their mean by rows."
    ),
}


def section(board: Scoreboard, shown_elsewhere: set[Group]) -> Section:
    """Build the section on scores. Another section draws the curves of the groups `shown_elsewhere`."""
    if not board:
        return Section("Scores")
    groups, first = list(board), next(iter(board.values()))
    if not first.has(FEDERATED):
        why = _TOO_NOISY if first.private else _SCORES_STAY
        return Section("Scores", [why] if first.group.noisy else [], upfront=True)
    metrics, leading = tabled_metrics(groups), compared_metrics(groups)
    if first.group.at_sites and first.private:
        metrics = [metric for metric in metrics if metric in first.scores()]
    # What findings go by comes first.
    ranked = sorted((metric for metric in metrics if metric.guess), key=lambda metric: metric not in leading)
    blocks: list[Block] = [
        Text(_opening(first) + meanings(metrics)),
        _scores_table("scores", _scores_caption(groups), board, ranked),
    ]
    if of_risks := [metric for metric in metrics if not metric.guess]:
        caption = _CALIBRATION
        if horizons := dict.fromkeys(risks(group) for group in groups if group.task == "survival"):
            caption += f" Survival is judged on the {listed(list(horizons))}."
        blocks.append(_scores_table("calibration", caption, board, of_risks))
    if compared := [scored for scored in board.values() if scored.has(CENTRAL)]:
        blocks.append(
            _gap_table(compared, ranked + [slope for slope in of_risks if slope.name == SLOPE.name])
        )
    if len(groups) <= _FEW_GROUPS:
        for scored in board.values():
            if models := [model for model in MODELS if scored.has_predictions(model)]:
                blocks += risk_figures(
                    "risk_curves", scored.group.label, _model_curves(scored, models), board
                )
    elif len(groups) <= _MOST_COMPARED:
        caption = f"Test scores of every setting. {score_intervals(groups)}"
        size = (7.0, 1.2 + 0.24 * len(groups))
        blocks.append(Figure("scores", caption, partial(_draw_scores, board=board), size))
    if rest := [
        group for group in groups if board[group].has_learning_curves and group not in shown_elsewhere
    ]:
        blocks += _learning_curves(rest, board)
        named = [(group.label, group) for group in rest]
        blocks.append(rounds_table("scores_over_rounds", "The federated model over rounds.", named, board))
    if first.group.at_sites:
        blocks += private_scores.curves(first)
    if first.group.at_sites and not first.has(LOCAL_ONLY):  # Or else the section on joining has them.
        blocks.append(client_scores(first.group, first.sites, collapsed=False))
    return Section("Scores", [], blocks, questions=("useful", "calibration", "federated_vs_central"))


def untested_section(groups: Sequence[Group]) -> Section:
    """Say which settings have no scores, since all their rows went into the fit."""
    if not (untested := [f"“{group.label}”" for group in groups if not group.folds]):
        return Section("Validation")
    which = "" if len(untested) == len(groups) else f" in {listed(untested)}"
    finding = (
        f"With folds=0 all rows went into the model and none was tested{which}, so this page does not say "
        "how well it predicts. folds=1 or more gives scores, and rounds=0 validates it on other rows."
    )
    return Section("Validation", [finding], upfront=True)


def _opening(scored: Scored) -> str:
    """Say which models were scored, and on whose rows."""
    group = scored.group
    if not group.at_sites:
        if group.is_frozen:
            return f"The {group.model_name} (MF in the files) is scored as it was given, on all rows."
        return _OPENING
    if scored.private:
        return (
            f"Each site ran the {group.model_name} on test rows that it did not train on. "
            f"{private_scores.method(scored)}"
        ) + ("" if group.is_frozen else " Whether joining paid, only a site's own report can say.")
    sites = [site for site in scored.sites if site.scores]
    rows = f"{sum(site.rows for site in sites):,} test rows of {listed([site.who for site in sites], 12)}"
    if group.owner is not None:
        return f"The {group.model_name} on the {rows}, which it did not train on."
    return (
        f"Each site scored the {group.model_name} on test rows that it did not train on. The overall scores "
        f"are over the {rows}. {_OVERALL['two classes' if len(group.classes) == 2 else group.task]}"
    )


def meanings(metrics: Sequence[Metric]) -> str:
    """Explain these metrics to a reader."""
    return "".join(text for metric, text in _MEANINGS.items() if metric in metrics)


def _scores_caption(groups: Sequence[Group]) -> str:
    """Write the caption of the test scores, with a warning if training stopped on the test rows."""
    if groups[0].at_sites or all(group.is_frozen for group in groups):
        return f"The {model_name(groups)}'s test scores."
    caption = "Test scores of the central and federated models."
    if any(group.settings["patience"] and group.settings["stop_on"] == "test" for group in groups):
        caption += " Training was stopped on the test rows (stop_on=test), which flatters these scores."
    return caption


def _scores_table(name: str, caption: str, board: Scoreboard, metrics: Sequence[Metric]) -> TableBlock:
    """Tabulate these metrics for the central and federated models."""
    rows = []
    for data, groups in by_data(list(board)):
        named = list(zip(labels(groups), (board[group] for group in groups), strict=True))
        central: dict[tuple[float, ...], tuple[str, Scored]] = {}  # Settings that share one show it once.
        for label, scored in named:
            if scored.has(CENTRAL):
                losses = scored.group.scores(CENTRAL).select_dtypes("number").iloc[:, :3].fillna(0)
                central.setdefault(
                    (*losses.to_numpy().ravel(), scored.group.settings["threshold"]), (label, scored)
                )
        shown = [(CENTRAL, (label if len(central) > 1 else ""), scored) for label, scored in central.values()]
        for model, label, scored in [*shown, *((FEDERATED, *pair) for pair in named)]:
            which = f" ({label})" if label else ""
            scores = {
                metric.label: measured(scored.scores(model)[metric], with_sd=True)
                for metric in metrics
                if metric in scored.scores(model)
            }
            rows.append(
                {
                    "data set": data,
                    "model": Shown(model.label + which, scored.name_of(model) + which),
                    **scores,
                }
            )
    intervals = score_intervals(list(board))
    if any(group.folds * len(group.runs) > 1 and not group.at_sites for group in board):
        intervals = f"{MEAN_AND_SD} {intervals}"
    return tabulate(name, caption, rows, intervals=intervals)


def _gap_table(compared: Sequence[Scored], metrics: Sequence[Metric]) -> TableBlock:
    """Tabulate the federated model's scores less the central one's."""
    rows = []
    for scored in compared:
        gaps = {
            metric.label: signed(compare_groups(scored, scored, metric, CENTRAL))
            for metric in metrics
            if metric in scored.scores()
        }
        rows.append({"setting": scored.group.label, **gaps})
    intervals = score_intervals([scored.group for scored in compared])
    return tabulate(
        "federated_minus_central",
        "Federated less central, paired on the same test rows.",
        rows,
        intervals=intervals,
    )


def _draw_scores(canvas: Canvas, board: Scoreboard) -> None:
    """Draw the federated and central models' scores with intervals, in a panel for each metric."""
    metrics = compared_metrics(board)
    layout = style.panels(canvas, len(metrics), sharey=True)
    apart = 0.12 if any(scored.has(CENTRAL) for scored in board.values()) else 0
    for axes, metric in zip(layout, metrics, strict=True):
        for model, shift in ((FEDERATED, -apart), (CENTRAL, apart)):
            having = [(place, scored) for place, scored in enumerate(board.values()) if scored.has(model)]
            if having:
                places = [place + shift for place, _ in having]
                estimates = [scored.estimate(metric, model) for _, scored in having]
                style.with_bars(
                    axes, places, estimates, across=True, linestyle="", **style.model_style(model)
                )
        axes.set_xlabel(f"test {metric.label}")
        axes.grid()
    style.name_rows(layout, [style.safe_text(group.label) for group in board])
    style.legend_below(canvas)


def _learning_curves(groups: Sequence[Group], board: Scoreboard) -> list[Figure]:
    """Build the learning curves: by model for a few settings, and else by setting."""
    caption = "Test scores during training."
    if len(groups) <= _FEW_GROUPS:
        rows = [(group.label, _model_curves(board[group], (FEDERATED, CENTRAL))) for group in groups]
        return [curves_figure("learning_curves", caption, rows, board[groups[0]].main_metric)]
    figures = []
    for data, same in by_data(groups):
        named = list(zip(labels(same), same, strict=True))
        for start in range(0, len(named), _CURVES_A_FIGURE):
            part = named[start : start + _CURVES_A_FIGURE]
            curves = [
                Curve(label or "federated", group, style.categorical_colour(at))
                for at, (label, group) in enumerate(part)
            ]
            title = about(data, f"test scores of {counted(len(part), 'federated model')} during training.")
            name = file_name("learning_curves", data)
            figures.append(curves_figure(name, title, [("", curves)], board[same[0]].main_metric))
    return figures


def _model_curves(scored: Scored, models: Iterable[ModelId]) -> list[Curve]:
    """Make a curve for each of these models that the group has."""
    return [
        Curve(scored.name_of(model), scored.group, style.COLOURS[model], model, _LINES[model])
        for model in filter(scored.has, models)
    ]
