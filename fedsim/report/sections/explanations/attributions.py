"""Figures of SHAP values themselves: the beeswarm, a waterfall, and maps of images."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.render.blocks import Figure
from fedsim.report.render.style import BLUE, GREY, VERMILION, name_rows, safe_text
from fedsim.report.runs.explanations import Explained, matrix
from fedsim.report.sections.explanations.importance import leading
from fedsim.report.words import about, capitalised, number
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.stats.comparisons import FEDERATED_POOLED, SCENARIOS
from fedsim.wording import counted, file_name

_SWARM_ROWS = 1000
_FEATURES_SHOWN = 10
_CLASSES_SHOWN = 10


def shap_figures(setting: Explained) -> list[Figure]:
    """Build the first seed's beeswarm and waterfall, where single rows may be shown."""
    top, inputs = leading([setting], _FEATURES_SHOWN), setting.group.runs[0].table("feature_values")
    if not top or inputs is None:
        return []
    inputs, scenarios = inputs.set_index("row_id").sort_index(), {}
    for name, rows in setting.first_seed_rows().items():
        if len(rows := rows[np.isfinite(rows["base_value"])]):
            scenarios[name] = rows.set_index("row_id").sort_index()
            inputs = inputs[inputs.index.isin(rows["row_id"])]
    if not scenarios or inputs.empty:
        return []
    beeswarm = _beeswarm(setting, scenarios, inputs, top)
    # A user's values need not add up to the output.
    return [beeswarm, _waterfall(setting, scenarios, inputs)] if setting.facts["samples"] else [beeswarm]


def _beeswarm(
    setting: Explained, scenarios: dict[str, pd.DataFrame], inputs: pd.DataFrame, top: list[str]
) -> Figure:
    """Make the beeswarm figure of the `top` features, with a panel for each scenario."""
    seed = setting.first_seed
    sample = inputs.sample(min(_SWARM_ROWS, len(inputs)), random_state=generator(seed, "beeswarm rows"))
    columns = [setting.features.index(name) for name in top]

    values = {name: matrix(rows.loc[sample.index])[:, columns] for name, rows in scenarios.items()}
    sizes = np.abs(list(values.values()))
    # A few far rows would squeeze all the others into a line.
    edge = float(f"{1.5 * np.quantile(sizes, 0.995):.2g}") or np.inf

    def draw(canvas: Canvas) -> None:
        import shap

        line = canvas.subplots(1, len(scenarios), sharex=True, squeeze=False)[0]
        for axes, name in zip(line, scenarios, strict=True):
            explanation = shap.Explanation(
                values[name].clip(-edge, edge),
                data=matrix(sample)[:, columns],
                feature_names=[safe_text(feature, 26) for feature in top],
            )
            with seeded_globals(generator(seed, "beeswarm")), warnings.catch_warnings():
                # A feature that is missing in every row shown has no range of colours, and is drawn grey.
                warnings.filterwarnings("ignore", "All-NaN slice")
                shap.plots.beeswarm(
                    explanation,
                    max_display=len(top),
                    order=np.arange(len(top)),
                    ax=axes,
                    s=4,
                    color_bar=axes is line[-1],
                    plot_size=None,
                    show=False,
                )
            axes.set_title(SCENARIOS[name])
            axes.set_xlabel(f"{capitalised(setting.term)} value", fontsize="medium")
            axes.tick_params(labelleft=axes is line[0])
            axes.tick_params("y", length=0)
        for axes in canvas.axes:
            axes.tick_params(labelsize="medium")
            axes.yaxis.label.set_fontsize("medium")

    rows = f"all {len(sample):,}" if len(sample) == len(inputs) else f"{len(sample):,} of the {len(inputs):,}"
    caption = (
        f"the top features in shap's beeswarm, in {setting.facts['unit']}: a dot for each of {rows} "
        f"explained rows (seed {seed}; each row by its own fold's model). Grey marks a missing value."
    )
    if beyond := int((sizes > edge).sum()):
        caption += f" Drawn at ±{edge:g}: {counted(beyond, 'value')} beyond it, up to {sizes.max():.3g}."
    size = (7.0, 1.3 + 0.27 * len(top))
    return Figure(file_name("beeswarm", setting.label), about(setting.label, caption), draw, size)


def _waterfall(setting: Explained, scenarios: dict[str, pd.DataFrame], inputs: pd.DataFrame) -> Figure:
    """Make the waterfall figure of one row's prediction, with a panel for each scenario."""
    federated = scenarios.get(FEDERATED_POOLED, next(iter(scenarios.values()))).loc[inputs.index]
    by_output = federated.sort_values("output", kind="stable")
    chosen = by_output.iloc[int(0.95 * (len(by_output) - 1))]
    row_id = chosen.name

    order = np.argsort(-np.abs(chosen["values"]), kind="stable")
    named, rest = np.split(order, [_FEATURES_SHOWN - (len(order) > _FEATURES_SHOWN)])
    values = inputs.loc[row_id, "values"]
    names = [f"{_value_text(values[at])} = {safe_text(setting.features[at], 16)}" for at in named]
    names += [counted(len(rest), "other feature")] if len(rest) else []

    def draw(canvas: Canvas) -> None:
        line = canvas.subplots(1, len(scenarios), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (name, rows) in zip(line, scenarios.items(), strict=True):
            shap_values = np.asarray(rows.loc[row_id, "values"], dtype=float)
            parts = np.append(shap_values[named], shap_values[rest].sum())[: len(names)]
            _draw_steps(axes, float(rows.loc[row_id, "base_value"]), parts)
            axes.set_title(SCENARIOS[name])
        name_rows(line, names)

    size = (7.0, 1.3 + 0.27 * len(names))
    caption = (
        f"one prediction as a waterfall, from the base value E[f(X)] up to the output f(x), in "
        f"{setting.facts['unit']}. It is row {row_id} (fold {chosen['fold']}), chosen because the federated "
        "model's output for it is at the 95th percentile. Categories and dates appear as numbers, and f(x) "
        "includes the estimator's error."
    )
    return Figure(file_name("waterfall", setting.label), about(setting.label, caption), draw, size)


def _draw_steps(axes: Axes, base: float, parts: np.ndarray) -> None:
    """Draw a waterfall from the bottom up. shap's own needs pyplot."""
    ends, places = base + parts[::-1].cumsum()[::-1], np.arange(len(parts))
    axes.barh(places, parts, 0.7, ends - parts, color=np.where(parts > 0, VERMILION, BLUE))
    axes.vlines(ends[1:], places[:-1], places[1:], color=GREY, linewidth=0.6, zorder=0)
    for place, (part, right) in enumerate(zip(parts, np.maximum(ends, ends - parts), strict=True)):
        axes.text(right, place, f" {part:+.2g}", va="center", fontsize="small")
    axes.axvline(base, color=GREY, linestyle=":", linewidth=1)
    axes.use_sticky_edges = False
    axes.margins(x=0.25)
    axes.tick_params("y", length=0)
    axes.set_xlabel(f"E[f(X)] = {number(base)}, f(x) = {number(ends[0])}")


def _value_text(value: float) -> str:
    return "missing" if np.isnan(value) else f"{value:.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"


def attribution_maps(setting: Explained, lines: Mapping[str, pd.DataFrame], label: str) -> list[Figure]:
    """Build a figure of attribution maps, with a column for each class and a row for each scenario.

    A column shows one image where single rows may be shown, and the mean of its class otherwise.
    """
    height, width = setting.image_shape or (0, 0)
    examples = next(iter(lines.values()))
    for rows in lines.values():
        examples = examples[examples["row_id"].isin(rows["row_id"])]
    ids = examples.sort_values("row_id").groupby("explained_class")["row_id"].agg(list).head(_CLASSES_SHOWN)
    if ids.empty:
        return []
    inputs = setting.group.runs[0].table("feature_values")
    if inputs is not None:
        ids = ids.map(lambda class_ids: class_ids[:1])

    def strip(rows: pd.DataFrame) -> list[np.ndarray]:
        """Average the rows' values in each class, as one image a class."""
        return [
            matrix(rows[rows["row_id"].isin(class_ids)]).mean(axis=0).reshape(height, width)
            for class_ids in ids
        ]

    shown = {} if inputs is None else {"Image": strip(inputs)}
    shown |= {name: [_scaled(image) for image in strip(rows)] for name, rows in lines.items()}

    def draw(canvas: Canvas) -> None:
        # One axes for each line, its images joined with a gap: dozens of axes take seconds to lay out.
        step = width + max(1, width // 8)
        column = canvas.subplots(len(shown), squeeze=False)[:, 0]
        for axes, (name, images) in zip(column, shown.items(), strict=True):
            gap = np.full((height, step - width), np.nan)
            joined = np.hstack([part for image in images for part in (image, gap)][:-1])
            plain = inputs is not None and axes is column[0]
            colours = {"cmap": "gray"} if plain else {"cmap": "RdBu_r", "vmin": -1, "vmax": 1}
            axes.imshow(joined, interpolation="nearest", **colours)
            axes.set_ylabel(safe_text(SCENARIOS.get(name, name), 22), rotation=0, ha="right", va="center")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(False)
        names = [safe_text(setting.classes[code], 11) for code in ids.index]
        column[0].set_xticks(np.arange(len(ids)) * step + (width - 1) / 2, names, fontsize="small")
        column[0].tick_params(length=0, labeltop=True, labelbottom=False)

    what = "the mean over the explained images" if inputs is None else "the first explained image"
    caption = (
        f"attribution maps for {what} of each class shown (seed {setting.first_seed}). Red "
        "pixels raise the explained output and blue ones lower it. Each map is scaled to its own largest "
        f"|{setting.term}|, since cosine distance ignores scale too."
    )
    size = (1.2 + 0.58 * max(len(ids), 3), 0.3 + 0.6 * len(shown))
    return [Figure(file_name("attribution_maps", label), about(label, caption), draw, size)]


def _scaled(image: np.ndarray) -> np.ndarray:
    """Scale a map to its own largest absolute value."""
    return np.asarray(image / (np.abs(image).max() or 1))


def importance_maps(settings: Sequence[Explained]) -> Figure:
    """Build a figure of each pixel's mean |SHAP|."""

    def draw(canvas: Canvas) -> None:
        layout = canvas.subplots(len(settings), len(SCENARIOS), squeeze=False)
        for line, setting in zip(layout, settings, strict=True):
            means = [setting.importance(name).mean().to_numpy() for name in SCENARIOS]
            largest = np.nanmax(means) or 1
            for axes, name, mean in zip(line, SCENARIOS, means, strict=True):
                image = axes.imshow(
                    mean.reshape(setting.image_shape or ()), vmin=0, vmax=largest, cmap="Blues"
                )
                axes.set(xticks=[], yticks=[], title=SCENARIOS[name], visible=not np.isnan(mean).all())
                axes.spines[:].set_visible(True)
            canvas.colorbar(image, ax=line, label=safe_text(setting.label or f"Mean |{setting.term}|", 24))

    caption = f"Each pixel's mean |{settings[0].term}|, in {settings[0].facts['unit']}, over folds and seeds."
    return Figure("importance_maps", caption, draw, (5.5, 1.8 * len(settings)))
