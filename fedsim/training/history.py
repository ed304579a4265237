"""The rows of history.csv, and the user's `on_round`, which gets each of them."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.errors import SettingsError
from fedsim.federation.loop import Round
from fedsim.settings.plugins import Plugin
from fedsim.training.design import Design
from fedsim.types import ModelId

HistoryRow = dict[str, Any]
_TRAFFIC = ("clients", "bytes_up", "bytes_down")


def history_row(design: Design, fold: int, model: ModelId, done: Round) -> HistoryRow:
    """Make one round's row of history.csv."""
    scores = sorted(done.scores, key=lambda name: name not in ("accuracy", "loss"))
    row: HistoryRow = {"fold": fold, "model": model.label, "round": done.number}
    row |= {name: done.scores[name] for name in scores}
    row |= {f"validation_{name.removesuffix('_macro')}": done.validation.get(name) for name in scores}
    if not design.plan.enabled:
        row["train_loss"] = done.train_loss
    row |= {name: getattr(done.traffic, name, None) for name in _TRAFFIC}
    if done.traffic and done.traffic.clip:
        row["clip"] = done.traffic.clip
    return row | done.strategy_metrics


def history_table(design: Design, fold: int, model: ModelId, history: Sequence[Round]) -> pd.DataFrame:
    """Make one training's rows of history.csv."""
    table = pd.DataFrame([history_row(design, fold, model, done) for done in history])
    kinds = {name: "Int64" if name in _TRAFFIC else "float64" for name in table.columns[3:]}
    return table.astype(kinds)


class RoundListener:
    """Hands `on_round` each row once: as its round ends, or from the store if it was computed earlier."""

    def __init__(self, design: Design, folder: Path) -> None:
        self._design = design
        given = design.experiment.on_round
        self._callback = None if given is None else _callback(Plugin.of(given), folder)
        self._rounds_passed: Counter[tuple[int, str]] = Counter()

    def catch_up(self, fold: int, model: ModelId, history: Sequence[Round]) -> None:
        """Pass on the rounds of this training that `on_round` has not had yet."""
        if self._callback:
            new = history[self._rounds_passed[fold, model.label] :]
            self._pass_on(history_row(self._design, fold, model, done) for done in new)

    def replay(self, stored: pd.DataFrame) -> None:
        """Pass on the stored history of a run that has nothing left to train."""
        if self._callback:
            self._pass_on(stored.astype(dict.fromkeys(_TRAFFIC, "Int64")).to_dict("records"))

    def _pass_on(self, rows: Iterable[Any]) -> None:
        """Call `on_round` with each row, without its missing values."""
        assert self._callback
        for row in rows:
            self._rounds_passed[row["fold"], row["model"]] += 1
            self._callback({name: value for name, value in row.items() if not pd.isna(value)})


def _callback(plugin: Plugin, folder: Path) -> Callable[[HistoryRow], object]:
    """Build the user's `on_round`, and check that it can be called with a row.

    A class is instantiated. It, or a function, gets the run's `folder` if it has that parameter.
    """
    target = plugin.load("on_round")
    callback = plugin.call("on_round", folder=folder) if inspect.isclass(target) else target
    try:
        if not inspect.isclass(target):
            callback = partial(target, **plugin.arguments)
        with suppress(ValueError):  # Some built-in functions have no signature.
            if "folder" in inspect.signature(callback).parameters and "folder" not in plugin.arguments:
                callback = partial(callback, folder=folder)
            inspect.signature(callback).bind({})
    except TypeError as error:
        raise SettingsError(
            f"on_round ({plugin.name}) has the wrong interface ({error}): it is called with one dict, a "
            "row of the history."
        ) from None
    return callback
