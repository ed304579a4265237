"""The section on the partition: each client's rows by class."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axis import Axis
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import MaxNLocator

from fedsim.report.render.blocks import Block, Figure, Section, Text, tabulate
from fedsim.report.render.style import GREY, categorical_colour, legend_below, panels, safe_text
from fedsim.report.runs.groups import Group, seed_of
from fedsim.report.runs.hidden_counts import HiddenCounts
from fedsim.report.runs.scores import first_fold
from fedsim.report.runs.series import apart_by
from fedsim.report.words import about
from fedsim.wording import counted, file_name

_MOST_PICTURES = 4
_MOST_NAMED = 20
_MOST_BARS = 40
_MOST_COLOURED = 6
_KINDS = {
    "regression": ("quartile", ["lowest quartile", "second", "third", "highest quartile"]),
    "survival": ("outcome", ["no event", "event"]),
}


def section(groups: Sequence[Group]) -> Section:
    """Build the section on how a simulation's rows are dealt to clients."""
    partitions = apart_by(
        [group for group in groups if not group.at_sites], ["dataset", "partition", "clients"]
    )
    blocks: list[Block] = []
    for label, (first, *_) in partitions[:_MOST_PICTURES]:
        blocks += _blocks(label, first)
    if rest := partitions[_MOST_PICTURES:]:
        blocks.append(
            Text(f"The pictures of {counted(len(rest), 'more partition')} are in their runs' own reports.")
        )
    return Section("The clients' rows", [], blocks)


def _blocks(label: str, group: Group) -> list[Block]:
    """Build the figure and the table of one partition."""
    summary, counts = group.summary, first_fold(group.runs[0])
    kind, classes = _KINDS.get(group.task) or ("class", summary["classes"])
    clients = summary["client_names"]
    named = [f"class {kind_name}" if kind == "class" else kind_name for kind_name in classes]
    train, validation, test = (
        _matrix(counts, split, len(clients), len(classes)) for split in ("train", "validation", "test")
    )
    order = np.argsort(-(train + validation + test).sum(axis=1), kind="stable")
    clients = [clients[at] for at in order]
    train = train[order]
    validation = validation[order]
    test = test[order]
    where = f"fold 0 of seed {seed_of(group.runs[0])}, from the largest client down"
    if HiddenCounts(group.runs[0]).of_outcomes_by_site:
        sizes = (train + validation + test).sum(axis=1).tolist()
        caption = "each client's rows. Their outcomes are in Table 1, which hides small counts."
        by_client = [{"client": client, "rows": size} for client, size in zip(clients, sizes, strict=True)]
        return [tabulate(file_name("partition", label), about(label, caption), by_client)]
    if not (train.any() and test.any()):  # With folds=0 or rounds=0 all rows have one use.
        totals = train + test
        rows = [
            {"client": client, "rows": int(counts.sum())}
            | (dict(zip(named, counts.tolist(), strict=True)) if len(named) <= _MOST_COLOURED else {})
            for client, counts in zip(clients, totals, strict=True)
        ]
        return [tabulate(file_name("partition", label), about(label, "each client's rows."), rows)]
    if len(clients) <= _MOST_BARS and len(classes) <= _MOST_COLOURED:
        caption = f"each client's training and test rows by {kind}, in {where}."
        draw = partial(_draw_bars, train=train, test=test, clients=clients, classes=named)
        size = (7.0, 1.3 + (0.22 if len(clients) <= _MOST_NAMED else 0.15) * len(clients))
    else:
        caption = f"each client's training rows (above) and each {kind}'s share of them (below), in {where}."
        if len(clients) > _MOST_NAMED:
            caption += " All clients are drawn, but only some named."
        draw = partial(_draw_map, train=train, clients=clients, classes=classes, kind=kind)
        size = (7.0, 3.6 if len(classes) <= _MOST_NAMED else 4.6)
    rows = [
        {
            "client": client,
            "training rows": int(train[at].sum()),
            "validation rows": int(validation[at].sum()) if validation.any() else None,
            "test rows": int(test[at].sum()),
            **_mix(kind, train[at]),
        }
        for at, client in enumerate(clients)
    ]
    name = file_name("partition", label)
    return [
        Figure(name, about(label, caption), draw, size),
        tabulate(name, about(label, f"each client's rows in {where}."), rows, collapsed=True),
    ]


def _mix(kind: str, counts: np.ndarray) -> dict[str, Any]:
    """Describe the mix of outcomes in a client's training rows."""
    if kind == "outcome":
        return {"events in training": int(counts[1])}
    return {
        f"{'classes' if kind == 'class' else 'quartiles'} in training": int(np.count_nonzero(counts)),
        f"share of the commonest {kind}": counts.max() / max(counts.sum(), 1),
    }


def _matrix(counts: pd.DataFrame, split: str, clients: int, classes: int) -> np.ndarray:
    """Count one split's rows as (clients, classes)."""
    part, matrix = counts[counts["split"] == split], np.zeros((clients, classes), int)
    matrix[part["client"], part["label"]] = part["rows"]
    return matrix


def _name_ticks(axis: Axis, names: Sequence[str], width: int, most: int = _MOST_NAMED) -> None:
    """Name evenly spaced ticks, at most `most` of them."""
    places = range(0, len(names), -(-len(names) // most))
    axis.set_ticks(places, [safe_text(names[place], width) for place in places])


def _draw_bars(
    canvas: Canvas, train: np.ndarray, test: np.ndarray, clients: Sequence[str], classes: Sequence[str]
) -> None:
    """Draw each client's rows as bars stacked by class."""
    left, right = panels(canvas, 2, sharey=True)
    for axes, rows, title in ((left, train, "training rows"), (right, test, "test rows")):
        starts = rows.cumsum(axis=1) - rows
        for at, name in enumerate(classes):
            style: dict[str, Any] = {"color": categorical_colour(at), "label": safe_text(name)}
            axes.barh(range(len(rows)), rows[:, at], left=starts[:, at], edgecolor="white", lw=0.5, **style)
        axes.set_xlabel(title)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _name_ticks(left.yaxis, clients, 28, _MOST_BARS)
    left.set(ylabel="client", ylim=(len(clients) - 0.5, -0.5))
    right.tick_params(labelleft=False)
    legend_below(canvas)


def _draw_map(
    canvas: Canvas, train: np.ndarray, clients: Sequence[str], classes: Sequence[str], kind: str
) -> None:
    """Draw many clients' sizes, above a heat map of their classes."""
    above, below = canvas.subplots(2, sharex=True, height_ratios=(1, 3))
    sizes = train.sum(axis=1)
    above.stairs(sizes, np.arange(len(sizes) + 1) - 0.5, fill=True, color=GREY)
    above.set_ylabel("training rows")
    shares = train.T / np.maximum(sizes, 1)
    darkest = max(shares.max(), 2 / len(classes))  # An even mix should look even, not extreme.
    image = below.imshow(shares, aspect="auto", cmap="Purples", vmin=0, vmax=darkest, interpolation="none")
    canvas.colorbar(image, ax=below, label="share of the client's rows", pad=0.02)
    _name_ticks(below.xaxis, clients, 14)
    _name_ticks(below.yaxis, classes, 20)
    below.tick_params(axis="x", labelrotation=90 if max(map(len, clients)) > 3 else 0)
    below.set(xlabel="client", ylabel=kind)
