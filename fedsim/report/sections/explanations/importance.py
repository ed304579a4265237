"""What the models lean on: the features' mean |SHAP|, their ranks, and the base values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Shown, TableBlock, tabulate
from fedsim.report.render.style import COLOURS, legend_below, name_rows, panels, safe_text
from fedsim.report.runs.explanations import Explained, seed_entry
from fedsim.report.sections.captions import interval_note
from fedsim.report.sections.explanations.marks import dots, title
from fedsim.report.words import about
from fedsim.stats.agreement import rank_intervals
from fedsim.stats.comparisons import CENTRAL_POOLED, FEDERATED_LOCAL, FEDERATED_POOLED, SCENARIOS
from fedsim.stats.intervals import Estimate
from fedsim.wording import counted, file_name, listed

TOP = 15
# The Gini correlation between a feature and its SHAP value from which it has a direction.
_STEADY = 0.5
_MARKS = (
    " Beside each: ↑ if higher values raise the federated model's output, ↓ if they lower it, ~ if neither "
    "holds steadily; for categories, the one that raises it most."
)


def shares(importance: pd.DataFrame) -> pd.DataFrame:
    """Each fold's importances over their sum; a fold whose attributions are all zero has none."""
    total = importance.sum(axis="columns")
    return importance[total > 0].div(total[total > 0], axis="index")


def leading(settings: Sequence[Explained], count: int) -> list[str]:
    """The features that the federated models of all seeds lean on most, without those that none uses."""
    tables = [
        (setting.by_training(FEDERATED_POOLED), setting.importance(FEDERATED_POOLED)) for setting in settings
    ]
    mean = pd.DataFrame([(by_seed if len(by_seed) else reported).mean() for by_seed, reported in tables])
    ranked = shares(mean).mean().sort_values(ascending=False, kind="stable")
    return list(ranked[ranked > 0].index[:count])


def leading_sentence(settings: Sequence[Explained]) -> list[str]:
    """Word the three leading features, with their directions."""
    top = leading(settings, 3)
    if not top or len(settings[0].features) == 1:
        return []
    subject = "The federated model leans" if len(settings) == 1 else "On average the federated models lean"
    ways = [{direction(setting, feature).words for setting in settings} for feature in top]
    named = [
        f"{name} ({min(way)})" if len(way) == 1 and any(way) else name
        for name, way in zip(top, ways, strict=True)
    ]
    return [
        f"{subject} most on {listed(named)}, by mean |{settings[0].term}| in {settings[0].facts['unit']}."
    ]


class Direction(NamedTuple):
    """Which way a feature moves the federated model's output: as a `mark` for a figure, and in `words`."""

    mark: str = ""
    words: str = ""


def direction(setting: Explained, feature: str) -> Direction:
    """Tell which way a feature moves the federated model's output."""
    stored = setting.table("directions", feature=feature)
    if stored.empty or stored[["correlation", "highest"]].isna().all(axis=None):
        return Direction()
    if stored["highest"].nunique(dropna=False) == 1 and stored["highest"].notna().all():
        category = stored["highest"].iloc[0].removeprefix(f"{feature} = ")
        return Direction(f"↑ {category}", f"“{category}” raises the output most")
    if (stored["correlation"] >= _STEADY).all():
        return Direction("↑", "higher values raise the output")
    if (stored["correlation"] <= -_STEADY).all():
        return Direction("↓", "higher values lower the output")
    return Direction("~")


def importance_blocks(settings: Sequence[Explained]) -> list[Block]:
    """Build the figure and the table of the top features' mean |SHAP|."""
    top = leading(settings, TOP)
    if not top:
        return []
    term, estimates = settings[0].term, {setting: _estimates(setting, top) for setting in settings}
    largest = max(
        setting.importance(name).mean().max() for setting in settings for name in estimates[setting]
    )

    def draw(canvas: Canvas) -> None:
        all_axes = panels(canvas, len(settings), sharey=True)
        for axes, setting in zip(all_axes, settings, strict=True):
            stored = estimates[setting]
            height = 0.8 / len(stored)
            for at, (name, by_feature) in enumerate(stored.items()):
                mean, low, high = zip(*by_feature.values(), strict=True)
                places = np.arange(len(top)) - 0.4 + height * (at + 0.5)
                axes.barh(places, mean, height, color=COLOURS[name], label=SCENARIOS[name])
                axes.hlines(places, low, high, color="black", linewidth=0.6)
            for at, feature in enumerate(top):
                mark = safe_text(direction(setting, feature).mark, 14)
                axes.text(1.02, at, mark, transform=axes.get_yaxis_transform(), va="center")
            axes.set_xlabel(f"Mean |{setting.term}|")
            axes.grid(axis="x")
            title(axes, setting.label)
        # An interval over two folds is many times its mean, and would squeeze every bar.
        widest = min(max(axes.get_xlim()[1] for axes in all_axes), 2 * largest)
        for axes in all_axes:
            axes.set_xlim(0, widest)
        name_rows(all_axes, [safe_text(name, 30) for name in top])
        legend_below(canvas)

    caption = (
        f"The top {counted(len(top), 'feature')} by mean |{term}|, in {settings[0].facts['unit']}, in the "
        f"federated models' order. Local combines the clients' importances by size. {interval_note(settings)}"
    )
    if any(len(setting.table("directions")) for setting in settings):
        caption += _MARKS
    rows = [
        {
            "Setting": setting.label,
            "Feature": feature,
            **{name: by_feature[feature] for name, by_feature in stored.items()},
        }
        | {"Direction": direction(setting, feature).words}
        for setting, stored in estimates.items()
        for feature in top
    ]
    table = tabulate(
        "importance", f"Mean |{term}| of the top features. {interval_note(settings)}", rows, True
    )
    return [Figure("importance", caption, draw, (7.0, 1.3 + 0.27 * len(top))), table]


def _estimates(setting: Explained, top: Sequence[str]) -> dict[str, dict[str, Estimate]]:
    """Average the top features' importances, by scenario and feature."""
    return {
        name: {feature: setting.estimate(table[feature]).within(0, np.inf) for feature in top}
        for name in SCENARIOS
        if len(table := setting.importance(name))
    }


def importance_across(label: str, settings: Sequence[Explained]) -> list[Block]:
    """Build a heat map of importance by setting, which stays readable with dozens of settings."""
    top = leading(settings, TOP)
    if not top:
        return []
    table = pd.DataFrame([shares(setting.importance(FEDERATED_POOLED)).mean()[top] for setting in settings])

    def draw(canvas: Canvas) -> None:
        axes = canvas.add_subplot()
        entries = axes.pcolormesh(100 * table.to_numpy(), cmap="Blues", vmin=0, edgecolors="white")
        names = [safe_text(name, 24) for name in top]
        axes.set_xticks(np.arange(len(top)) + 0.5, names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(np.arange(len(settings)) + 0.5, [safe_text(setting.label) for setting in settings])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        canvas.colorbar(entries, label="Share, %")

    caption = (
        f"each feature's share of the federated model's mean |{settings[0].term}|, over folds and seeds. "
        "Lines that look alike lean on the same features."
    )
    name, caption = file_name("importance_by_setting", label), about(label, caption)
    labelled = table.set_axis(pd.Index([setting.label for setting in settings], name="Setting"))
    return [
        Figure(name, caption, draw, (7.0, 1.6 + 0.2 * len(settings))),
        TableBlock(name, caption, labelled.reset_index(allow_duplicates=True), collapsed=True),
    ]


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
            f"Mean |{settings[0].term}|": importance,
            "Rank": Shown(Estimate(rank, best, worst), f"{rank} [{best}, {worst}]"),
        }
        for setting, by_model in ranked.items()
        for name, table in by_model.items()
        for feature, best, worst, importance, rank in table.itertuples()
    ]
    caption = (
        f"The top features' ranks by mean |{settings[0].term}| over the models of all seeds and folds, which "
        "is steadier than one model's. Each interval holds a rank 95 times in 100, over trainings on "
        "these data."
    )
    figure = Figure("importance_ranks", caption, draw, (7.0, 1.3 + 0.24 * len(top)))
    return [figure, tabulate("importance_ranks", caption, rows, collapsed=True)]


def base_value_tables(settings: Sequence[Explained]) -> list[TableBlock]:
    """Tabulate the base values by fold, for the pooled background and for each client's."""
    unit = f"in {settings[0].facts['unit']}"
    if len(settings[0].classes) > 2:
        unit += ", as a mean over the rows, since each class has its own"
    pooled = [
        {"Scenario": scenario, "Setting": setting.label, **row}
        for scenario in (CENTRAL_POOLED, FEDERATED_POOLED)
        for setting in settings
        for row in _by_fold(setting, setting.table("shap", scenario=scenario))
    ]
    caption = f"Base values (the mean output over the background) by fold, {unit}."
    tables = [tabulate("base_values", caption, _without_repeated_central(pooled))]
    for setting in settings:
        local = dict(list(setting.table("shap", scenario=FEDERATED_LOCAL).groupby("client")))
        rows = [
            {"Client": name, **row}
            for client, name in setting.clients.items()
            for row in (_by_fold(setting, local[client]) if client in local else [{}])
        ]
        caption = (
            f"base values by fold and client, each from the client's own background, {unit}. The largest "
            "client comes first, and a dash stands where none of a client's rows was explained."
        )
        name = file_name("base_values_by_client", setting.label)
        tables.append(tabulate(name, about(setting.label, caption), rows))
    return tables


def _by_fold(setting: Explained, rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Make a row of base values for each seed, since another seed cuts other folds."""
    lines = []
    for seed, seed_rows in rows.groupby("seed"):
        values = (
            seed_rows.groupby("fold")["base_value"].mean().astype(float).reindex(range(setting.group.folds))
        )
        folds = {f"Fold {fold}": value for fold, value in values.items()}
        summary = {"Mean": values.mean(), "SD": values.std()} if len(values) > 1 else {}
        lines.append({"Seed": seed_entry(setting, seed), **folds, **summary})
    return lines


def _without_repeated_central(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Settings that share their central model get one line for it."""
    lines: dict[object, dict[str, Any]] = {}
    for at, row in enumerate(rows):
        key = repr(row | {"Setting": ""}) if row["Scenario"] == CENTRAL_POOLED else at
        lines[key] = (
            (row | {"Setting": f"{lines[key]['Setting']}; {row['Setting']}"}) if key in lines else row
        )
    return list(lines.values())
