"""Attribution maps of images, side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.report.render.blocks import Figure
from fedsim.report.render.style import safe_text
from fedsim.report.runs.explanations import Explained, matrix
from fedsim.report.words import about
from fedsim.stats.comparisons import SCENARIOS
from fedsim.wording import file_name

_CLASSES_SHOWN = 10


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
        "|SHAP|, since cosine distance ignores scale too."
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
            canvas.colorbar(image, ax=line, label=safe_text(setting.label or "Mean |SHAP|", 24))

    caption = f"Each pixel's mean |SHAP|, in {settings[0].facts['unit']}, over folds and seeds."
    return Figure("importance_maps", caption, draw, (5.5, 1.8 * len(settings)))
