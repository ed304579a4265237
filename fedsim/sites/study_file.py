"""The study file: all that the sites agree to. An owner approves its digest, so a change voids that.

It holds plain values only. Models and strategies go by names that both sides have installed.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from fedsim.data.table import Table
from fedsim.data.tables.cells import JOINERS
from fedsim.errors import FedsimError, SettingsError, suggestion
from fedsim.explain.settings import Explain
from fedsim.keys import Place, agreed_keys, keys_placed, refusals_at_sites
from fedsim.models.settings import Optimizer
from fedsim.privacy.settings import Privacy
from fedsim.settings.experiment import Experiment
from fedsim.settings.families import check_arguments, family_class, refuse_idle_keys
from fedsim.settings.one_split import refuse_without_rows
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.sites.roster import check_roster
from fedsim.store.files import strict
from fedsim.tasks.registry import stored_task
from fedsim.validation import AUTO, PositiveInt
from fedsim.wording import study_code

Content = TypeVar("Content")
FORMAT = 1
KINDS = ("number", "date", "yes/no", "category")
_GROUPS = ("model", "strategy", "optimizer", "privacy", "explain")
_KEYS = [name for name in agreed_keys(Experiment) if name not in _GROUPS]
_ADDED_KEYS: dict[str, Any] = {"table_one": False, "split": "random"}
"""The values that stand for the keys which a study file of an earlier release lacks."""
TABLE_KEYS = agreed_keys(Table)
"""The `dataset` keys that hold at every site."""
FILE_KEYS = [name for name in keys_placed(Table, Place.SITE) if name != "path"]
"""Those that say how one site's file is saved, or fix it."""
OWNER_KEYS = [*FILE_KEYS, "missing", "confirm"]
"""Those that an owner can give. Its missing codes and confirmed columns add to the study's."""
_FLOWERS = ("FedAvg", "FedAvgM", "FedAdam", "FedYogi", "FedProx", "FedMedian", "FedTrimmedAvg", "Krum")
STRATEGIES = {name: f"flwr.server.strategy.{name}" for name in _FLOWERS}
STRATEGIES |= {name: f"fedsim.{name}" for name in ("Scaffold", "FedNova")}


@dataclass(frozen=True)
class StudyFile:
    """The content of a study file.

    `rows` are about as many rows, or groups, as all sites have. `target_values` are those that they name.

    `settings` are as the coordinator gave them, and `resolved` is what their "auto" came to there.

    `columns` has each feature's kind, and `values` the common values of those that hold codes. Ranges and
    units are among the `table` keys. A study whose sums are masked has the `roster` of the sites' keys.
    """

    format: int
    sites: list[str]
    rows: PositiveInt
    table: dict[str, Any]
    task: dict[str, Any]
    target_values: list[str]
    columns: dict[str, str]
    settings: dict[str, Any]
    resolved: dict[str, Any]
    values: dict[str, list[str]] = field(default_factory=dict)
    roster: dict[str, str] = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        content = asdict(self)
        for key in ("values", "roster"):
            if not content[key]:  # A study file of an earlier release keeps its digest.
                del content[key]
        return json.dumps(strict(content), indent=2, ensure_ascii=False) + "\n"

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def code(self) -> str:
        return study_code(self.digest)

    @property
    def title(self) -> str:
        return f"{self.resolved['model']['name']} for '{self.table['target']}' at {len(self.sites)} sites"

    @property
    def masked(self) -> bool:
        """Whether the sites' sums leave under masks."""
        return bool(self.resolved["privacy"]["trust"] == "secagg")

    def require_roster(self) -> None:
        """Refuse a study that masks its sums, and has no keys to do so."""
        if self.masked and not self.roster:
            raise SettingsError(
                "The study has privacy.trust=secagg, and no roster of the sites' keys. The coordinator must "
                "write it again, with `python -m fedsim.hub study`."
            )

    @property
    def used_columns(self) -> list[str]:
        roles = (self.table.get(key) for key in ("target", "event", "group_column"))
        return [*self.columns, *(name for name in roles if name is not None)]

    @cached_property
    def experiment(self) -> Experiment:
        """Build and check the study's Experiment. It can name only built-in models and listed strategies."""
        settings = _ADDED_KEYS | self.settings
        (model, for_model), (strategy, for_strategy) = (
            (settings[group]["name"], settings[group]["arguments"]) for group in ("model", "strategy")
        )
        for group, name, known in (
            ("model", model, [AUTO, *BUILT_IN["model"]]),
            ("strategy", strategy, list(STRATEGIES)),
        ):
            if name not in known:
                raise SettingsError(
                    f"A site runs only its installed code, which has no {group} '{name}'. "
                    + suggestion(str(name), known)
                )
        explain = settings["explain"] and {key: settings["explain"][key] for key in agreed_keys(Explain)}
        experiment = Experiment(
            dataset="table",
            partition="natural",
            clients=len(self.sites),
            central_epochs=0,
            patience=None,
            model=Plugin(model, **for_model),
            strategy=Plugin(STRATEGIES[strategy], **for_strategy),
            optimizer=Optimizer(**settings["optimizer"]),
            privacy=Privacy(**settings["privacy"]),
            explain=Explain(**explain, floors=False) if explain else None,
            **{key: settings[key] for key in _KEYS},
        )
        check_arguments(Plugin(model, **for_model))
        if not family_class(model).disclosure:
            raise SettingsError(
                f"model={model} cannot run at real sites: it does not say what would leave them."
            )
        if (
            experiment.split == "site"
            and experiment.privacy.trust == "secagg"
            and not experiment.privacy.noisy
        ):
            raise SettingsError(
                "Under split=site, totals with and without a site would show that site's own exact sums, so "
                "privacy.trust=secagg could not hide them. Give privacy.epsilon, or leave privacy.trust out."
            )
        refuse_idle_keys(experiment)
        refuse_without_rows(experiment)
        refuse_simulation_keys(experiment)
        return experiment

    def resolves_to(self, experiment: Experiment) -> bool:
        """Say whether these resolved settings are those that the coordinator's fedsim made."""
        return plain_settings(experiment) == _ADDED_KEYS | self.resolved


def plain_settings(experiment: Experiment) -> dict[str, Any]:
    """Return the settings that a study file holds, as plain values."""
    parts = {group: Plugin.of(getattr(experiment, group)) for group in ("model", "strategy")}
    groups = {group: getattr(experiment, group) for group in ("optimizer", "privacy", "explain")}
    plain = {group: {"name": part.name, "arguments": part.arguments} for group, part in parts.items()}
    plain |= {name: getattr(experiment, name) for name in _KEYS}
    for group, settings in groups.items():
        plain[group] = settings and {name: getattr(settings, name) for name in agreed_keys(settings)}
    return dict(strict(plain))


def refuse_simulation_keys(experiment: Experiment) -> None:
    """Refuse the first setting that only a simulation can have, with its reason."""
    groups = {"": experiment, "privacy.": experiment.privacy, "explain.": experiment.explain}
    for prefix, settings in groups.items():
        for refusal in refusals_at_sites(settings, prefix, vars(settings)) if settings else ():
            raise SettingsError(refusal)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | Mapping):
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts(item)


def require_printable(content: Any) -> None:
    """Refuse text with a control character, which could hide from an owner a line of what they approve."""
    for text in _texts(content):
        if not all(char.isprintable() or char in JOINERS for char in text):
            raise ValueError(f"{text!r} holds a control character")


def parse_json(text: str | bytes, kind: type[Content]) -> Content:
    """Make a dataclass from JSON that has just its fields, with their types. Raises `ValueError` if not."""
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text))  # An editor may have saved it with a byte order mark.
    try:
        return TypeAdapter(kind).validate_json(text, strict=True, extra="forbid")
    except ValidationError as error:
        fault = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None


def parse_study_file(text: str | bytes, source: str) -> StudyFile:
    """Parse and check a study file's text. An error names its `source`."""
    try:
        content = json.loads(text)
        if content["format"] != FORMAT:
            raise SettingsError(f"It has format {content['format']!r}. Install the coordinator's fedsim.")
        require_printable(content | {"roster": None})  # A key has line breaks, and a check of its own.
        study_file = parse_json(text, StudyFile)
        if study_file.roster:
            check_roster(study_file.roster, study_file.sites)
        if len(set(study_file.sites)) < max(len(study_file.sites), 2):
            raise ValueError("it needs two or more sites with different names")
        if unknown := {*study_file.columns.values()} - {*KINDS} | {*study_file.table} - {*TABLE_KEYS}:
            raise ValueError(f"it has the unknown entry {min(unknown)!r}")
        # Each of these raises if its part is damaged.
        _ = study_file.experiment, study_file.title, study_file.masked, stored_task(study_file.task)
    except FedsimError as error:
        raise SettingsError(f"The study {source} cannot be used. {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SettingsError(
            f"{source} is not a study file, or is damaged ({error!r}). `python -m fedsim.hub study` writes "
            "one."
        ) from None
    return study_file


def read_study_file(path: Path) -> StudyFile:
    try:
        return parse_study_file(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"Cannot read the study {path}: {error.strerror}.") from None
