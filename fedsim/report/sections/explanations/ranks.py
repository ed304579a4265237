"""The features' ranks by their importance over all seeds' models, with intervals."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure
from fedsim.report.render.tabulate import Shown, tabulate
from fedsim.report.runs.explanations import Explained
from fedsim.report.sections.explanations.importance import TOP, leading
from fedsim.report.sections.explanations.marks import dots, title
from fedsim.stats.comparisons import CENTRAL_POOLED, FEDERATED_POOLED, SCENARIOS
from fedsim.stats.intervals import Estimate
from fedsim.stats.ranks import rank_intervals


def rank_blocks(settings: Sequence[Explained]) -> list[Block]:
    """Build the figure and the table of the top features' ranks, with intervals."""
    top = leading(settings, TOP)
    stored = {
        setting: {
            name: table
            for name in (CENTRAL_POOLED, FEDERATED_POOLED)
            if len(table := setting.by_training(name))
        }
        for setting in settings
    }
    ranked = {
        setting: {name: rank_intervals(table, top) for name, table in by_model.items()}
        for setting, by_model in stored.items()
        if by_model
    }
    if len(top) < 2 or not ranked:
        return []

    def draw(canvas: Canvas) -> None:
        layout = style.panels(canvas, len(ranked), sharey=True)
        for axes, (setting, by_model) in zip(layout, ranked.items(), strict=True):
            for at, (name, table) in enumerate(by_model.items()):
                places = np.arange(len(top)) + 0.3 * (at - (len(by_model) - 1) / 2)
                ranks = [Estimate(*row) for row in table[["rank", "best", "worst"]].to_numpy()]
                style.with_bars(axes, places, ranks, True, **dots(style.COLOURS[name], SCENARIOS[name]))
            axes.set(xlabel="Rank (1 is the most important)", xlim=(0.5, None))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.grid(axis="x")
            title(axes, setting.label)
        style.name_rows(layout, [style.safe_text(name, 30) for name in top])
        style.legend_below(canvas)

    rows = [
        {
            "Setting": setting.label,
            "Model": SCENARIOS[name],
            "Trainings": len(stored[setting][name]),
            "Feature": feature,
            "Mean |SHAP|": importance,
            "Rank": Shown(Estimate(rank, best, worst), f"{rank} [{best}, {worst}]"),
        }
        for setting, by_model in ranked.items()
        for name, table in by_model.items()
        for feature, best, worst, importance, rank in table.itertuples()
    ]
    caption = (
        "The top features' ranks by mean |SHAP| over the models of all seeds and folds, which is steadier "
        "than one model's. Each interval holds a rank 95 times in 100, over trainings on these data."
    )
    figure = Figure("importance_ranks", caption, draw, (7.0, 1.3 + 0.24 * len(top)))
    return [figure, tabulate("importance_ranks", caption, rows, collapsed=True)]
