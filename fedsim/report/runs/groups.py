"""Groups of runs that differ only by seed, and their labels."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

from fedsim.results import Run
from fedsim.settings import client_options
from fedsim.types import FEDERATED, WITHOUT, ModelId

BUDGET = ("privacy.mechanism", "privacy.epsilon", "privacy.noise_multiplier")
MECHANISMS = {"none": "no privacy", "gaussian": "Gaussian", "laplace": "Laplace"}
_FIRST = (
    "dataset",
    "partition",
    "strategy",
    *client_options.GROUPS,
    *BUDGET,
    "privacy.trust",
    "privacy.unit",
    "model",
)
_PARTITIONS = {"uni": "Uni", "nonuni": "NonUni"}


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only by seed. `settings` has dotted keys, as on the command line; ε is a float.

    `label` is empty when the report has no other group.
    """

    label: str
    runs: tuple[Run, ...]
    settings: dict[str, Any]

    @property
    def summary(self) -> dict[str, Any]:
        return self.runs[0].summary

    @property
    def at_sites(self) -> bool:
        """Whether it ran at real sites, and so stores what they sent in place of rows."""
        return "sites" in self.summary

    @property
    def clients_are_sites(self) -> bool:
        """Whether its clients are the data's own sites, and not made up by a partition."""
        return bool(self.settings["partition"] == "natural")

    @property
    def owner(self) -> int | None:
        """In a site owner's folder, that site's number."""
        return self.summary.get("owner")

    @property
    def has_explained_rows(self) -> bool:
        """Whether it stores single rows' explanations, and the distances between them."""
        return bool(self.summary.get("explanations")) and not self.at_sites

    @property
    def folds(self) -> int:
        return int(self.settings["folds"])

    @property
    def is_frozen(self) -> bool:
        """Whether it only scored a given model, as with `rounds=0`."""
        return bool(self.settings["rounds"] == 0)

    @property
    def is_apparent(self) -> bool:
        """Whether it scored an equation on rows that it was fitted to, which validates nothing."""
        return "apparent_rows" in self.summary

    @property
    def model_name(self) -> str:
        """What a sentence calls the model that is judged."""
        if not self.is_frozen:
            return "federated model"
        return "equation" if self.settings.get("model.equation") else "stored model"

    @property
    def mechanism(self) -> str:
        return str(self.settings["privacy.mechanism"])

    @property
    def faults(self) -> list[str]:
        """List which of compression, stragglers and attack it has."""
        return [key for key in WITHOUT if self.settings[key] not in (0, "none")]

    @property
    def classes(self) -> list[str]:
        return list(self.summary["classes"])

    @property
    def task(self) -> str:
        return str(self.summary.get("task", "classification"))

    @property
    def has_risks(self) -> bool:
        """Whether each row gets one risk: of the positive class, or of the event by the horizon."""
        return len(self.classes) == 2 or self.task == "survival"

    @property
    def outcome(self) -> str:
        """Word what is predicted."""
        if self.task == "survival":
            return f"the time to “{self.summary['event']}”"
        return (
            f"predicting “{self.summary['target']}”" if not self.classes else f"{len(self.classes)} classes"
        )

    @property
    def metric(self) -> str:
        return str(self.settings["metric"])

    @property
    def by_risks(self) -> bool:
        """Whether findings go by discrimination and calibration both."""
        return self.metric == "auto" and self.has_risks

    @property
    def data_name(self) -> str:
        """The data set's name, or for a user's table its file's."""
        path = str(self.settings.get("dataset.path") or "<none>")
        named = self.settings["dataset"] == "table" and not path.startswith("<")
        return PureWindowsPath(path).name if named else str(self.summary["data"]["name"])

    @cached_property
    def epsilon(self) -> float:
        """The ε asked for, or spent where noise was given or stages add up; infinite without noise."""
        asked = math.inf if self.mechanism == "none" else self.settings.get("privacy.epsilon")
        in_stages = self.summary["settings"].get("start") and "earlier_stages" in self.runs[0].privacy
        return max(map(spent_by, self.runs)) if asked is None or in_stages else float(asked)

    @property
    def noisy(self) -> bool:
        return math.isfinite(self.epsilon)

    @cached_property
    def chosen(self) -> frozenset[str]:
        """The settings that no recipe filled in."""
        listed = {key for run in self.runs for key in run.summary["chosen"]}
        given = {key for key in self.settings if key.partition(".")[0] in ("dataset", "strategy")}
        return frozenset(listed | given | {"partition", "explain.arguments"}) - {"seed"}

    def table(self, name: str) -> pd.DataFrame | None:
        """The runs' tables of this name as one, with a `seed` column; None if no run has it."""
        stored = [(run.table(name), seed_of(run)) for run in self.runs]
        tables = [table.assign(seed=seed) for table, seed in stored if table is not None]
        return pd.concat(tables, ignore_index=True) if tables else None

    @cached_property
    def _scores(self) -> pd.DataFrame:
        return pd.concat([run.scores.assign(seed=seed_of(run)) for run in self.runs], ignore_index=True)

    @cached_property
    def _history(self) -> pd.DataFrame:
        return pd.concat([run.history.assign(seed=seed_of(run)) for run in self.runs], ignore_index=True)

    def scores(self, model: ModelId = FEDERATED) -> pd.DataFrame:
        """A model's test scores, indexed by seed and fold."""
        return self._scores[self._scores["model"] == model.label].set_index(["seed", "fold"])

    def history(self, model: ModelId = FEDERATED) -> pd.DataFrame:
        """A model's scores by round. A frozen model has none."""
        return self._history[self._history["model"] == model.label] if len(self._history) else self._history


def model_name(groups: Iterable[Group]) -> str:
    """What a sentence calls the models of all these groups."""
    names = {group.model_name for group in groups}
    return names.pop() if len(names) == 1 else "federated model"


def seed_of(run: Run) -> int:
    return int(run.summary["settings"]["seed"])


def spent_by(run: Run) -> float:
    """The ε that a run spent."""
    return float(run.privacy["epsilon_spent"])


def flat_settings(run: Run) -> dict[str, Any]:
    """A run's settings by dotted key, without the seed."""
    flat: dict[str, Any] = {}
    for name, value in run.summary["settings"].items():
        if name in client_options.PLUGIN_GROUPS:
            flat[name], value = value["name"], value["arguments"]
        if isinstance(value, Mapping):
            flat.update({f"{name}.{key}": item for key, item in value.items()})
        elif name != "seed":
            flat[name] = value
    if flat["privacy.mechanism"] == "none":
        flat = {key: value for key, value in flat.items() if not key.startswith("privacy.")}
        flat["privacy.mechanism"] = "none"
    elif flat["privacy.epsilon"] is not None:
        flat["privacy.epsilon"] = float(flat["privacy.epsilon"])
    # In femnist the seed draws the writers, so repeats hold other rows. A copy for sharing has no checksum.
    if flat["dataset"] != "femnist" and "data_checksum" in run.summary:
        flat["dataset.checksum"] = run.summary["data_checksum"][:12]
    return flat


def settings_key(value: Any) -> str:
    """Serialise settings, or one value, so that equal ones give equal text."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def varying(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys whose values are not the same throughout, the most telling first."""
    keys = dict.fromkeys([*_FIRST, *(key for flat in settings for key in flat)])
    return [key for key in keys if len({settings_key(flat.get(key)) for flat in settings}) > 1]


def value_text(value: Any) -> str:
    """Format a setting's value as on the command line."""
    if isinstance(value, float):
        return "inf" if value == math.inf else f"{value:.10g}"
    return value if isinstance(value, str) else settings_key(value)


def phrase(key: str, settings: Mapping[str, Any]) -> str:
    """Word one setting for a label; empty if it needs no mention."""
    if key not in settings or (key in BUDGET and settings[key] is None):
        return ""
    value = settings[key]
    if key == "privacy.mechanism":
        return "" if settings.get("privacy.epsilon") == math.inf else MECHANISMS[value]
    if key == "privacy.epsilon":
        return f"ε = {'∞' if value == math.inf else value_text(value)}"
    if key == "partition":
        return _PARTITIONS.get(value, value)
    if key in client_options.GROUPS and value == "none":
        return "no personal models" if key == "personal" else f"no {key}"
    if key in client_options.PLUGIN_GROUPS:
        return str(value)
    if key == "model.equation":  # All its coefficients would be too long a name.
        return f"equation {hashlib.sha256(settings_key(value).encode()).hexdigest()[:6]}" if value else ""
    return f"{key.removeprefix('privacy.').removeprefix('partition.')}={value_text(value)}"


def labels(groups: Sequence[Group], without: Iterable[str] = ()) -> list[str]:
    """The shortest names that tell groups apart: a key that only follows others is not named."""
    chosen = {*_FIRST[:-1], *(key for group in groups for key in group.chosen)}
    keys = [key for key in varying([group.settings for group in groups]) if key not in set(without)]
    names: list[tuple[str, ...]] = [() for _ in groups]
    for key in sorted(keys, key=lambda key: (key not in chosen, key == "dataset.checksum")):
        longer = [(*name, phrase(key, group.settings)) for name, group in zip(names, groups, strict=True)]
        if len(set(longer)) > len(set(names)) or key in BUDGET:
            names = longer
    return [", ".join(filter(None, name)) or ("default" if len(groups) > 1 else "") for name in names]


def _place(value: Any) -> tuple[int, float, str]:
    """The sort key of a setting's value: baselines, then other words, then numbers."""
    if isinstance(value, int | float):
        return (2, value, "")
    return (0 if value in (None, "none", "uni", "FedAvg") else 1, 0, settings_key(value))


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Group the runs that differ only by seed, and sort and label the groups."""
    repeats: dict[str, list[Run]] = {}
    for run in sorted(runs, key=seed_of):
        repeats.setdefault(settings_key(flat_settings(run)), []).append(run)
    groups = [Group("", tuple(same), flat_settings(same[0])) for same in repeats.values()]
    keys = sorted(varying([group.settings for group in groups]), key=lambda key: key == "dataset.checksum")
    groups.sort(key=lambda group: [_place(group.settings.get(key)) for key in keys])
    return [replace(group, label=name) for name, group in zip(labels(groups), groups, strict=True)]
