"""The study file: all that the sites agree to. An owner approves its digest, so a change voids that.

It holds plain values only. Models and strategies go by names that both sides have installed.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedsim.errors import FedsimError, SettingsError, suggestion
from fedsim.explain.settings import Explain
from fedsim.models.arguments import check_arguments
from fedsim.models.settings import Optimizer
from fedsim.privacy.settings import Privacy
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.settings.summed import refuse_idle_keys
from fedsim.store.files import strict
from fedsim.tasks.registry import stored_task
from fedsim.validation import AUTO, is_auto, whole

FORMAT = 1
KINDS = ("number", "date", "yes/no", "category")
KEYS = (
    *("participation", "sampling", "rounds", "local_epochs", "folds", "metric", "threshold"),
    *("balance_classes", "alone", "warmup", "seed", "fast"),
)
EXPLAIN_KEYS = ("method", "samples", "background", "rows")
TABLE_KEYS = ("target", "positive", "event", "group_column", "bounds", "missing", "categories")
"""The `dataset` keys that hold at every site."""
READING_KEYS = ("encoding", "sheet", "delimiter", "header_row", "decimal", "date_order", "missing")
"""Those that say how one site's file is saved."""
_FLOWERS = ("FedAvg", "FedAvgM", "FedAdam", "FedYogi", "FedProx", "FedMedian", "FedTrimmedAvg", "Krum")
STRATEGIES = {name: f"flwr.server.strategy.{name}" for name in _FLOWERS}
STRATEGIES |= {name: f"fedsim.{name}" for name in ("Scaffold", "FedNova")}
_NOT_AT_SITES = {
    "trust": ("central", "the hub would see every site's sums before any noise. Use local or secagg"),
    "unit": ("client", "the hub knows each site by name and size. Use privacy.unit=record"),
    "preprocessing": (
        "exact",
        "scaling would leave without noise, and ε would be false. Give dataset.bounds",
    ),
    "noise_source": ("seed", "the hub knows the seed, and could take the noise out. Leave it out"),
    "audit": (True, "it trains on the rows without noise. Audit the study in simulation"),
}


@dataclass(frozen=True)
class Agreement:
    """`rows` are about as many rows, or groups, as all sites have. `target_values` are those that they name.

    `settings` are as the coordinator gave them, and `resolved` is what their "auto" came to there.
    """

    format: int
    sites: list[str]
    rows: int
    table: dict[str, Any]
    task: dict[str, Any]
    target_values: list[str]
    columns: dict[str, str]
    settings: dict[str, Any]
    resolved: dict[str, Any]

    @cached_property
    def text(self) -> str:
        return json.dumps(strict(asdict(self)), indent=2, ensure_ascii=False) + "\n"

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @property
    def code(self) -> str:
        """The digest as people compare it."""
        return self.digest[:16]

    @property
    def title(self) -> str:
        return f"{self.resolved['model']['name']} for '{self.table['target']}' at {len(self.sites)} sites"

    @property
    def used_columns(self) -> list[str]:
        roles = (self.table.get(key) for key in ("target", "event", "group_column"))
        return [*self.columns, *(name for name in roles if name is not None)]

    @cached_property
    def experiment(self) -> Experiment:
        """Nothing that a study file says can name code that is not in these tables."""
        settings = self.settings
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
        explain = settings["explain"] and {key: settings["explain"][key] for key in EXPLAIN_KEYS}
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
            **{key: settings[key] for key in KEYS},
        )
        check_arguments({key: value for key, value in for_model.items() if not is_auto(value)})
        refuse_idle_keys(experiment)
        refuse_unsafe(experiment.privacy)
        return experiment


def plain_settings(experiment: Experiment) -> dict[str, Any]:
    """Those of an experiment's settings that a study file holds."""
    parts = {group: Plugin.of(getattr(experiment, group)) for group in ("model", "strategy")}
    explain, privacy = experiment.explain, asdict(experiment.privacy)
    del privacy["noise_source"]  # A site's noise is always its own.
    return dict(
        strict(
            {
                **{group: {"name": each.name, "arguments": each.arguments} for group, each in parts.items()},
                **{key: getattr(experiment, key) for key in KEYS},
                "optimizer": asdict(experiment.optimizer),
                "privacy": privacy,
                "explain": explain and {key: getattr(explain, key) for key in EXPLAIN_KEYS},
            }
        )
    )


def refuse_unsafe(privacy: Privacy) -> None:
    for key, (value, reason) in _NOT_AT_SITES.items():
        if getattr(privacy, key) == value:
            raise SettingsError(f"privacy.{key}={str(value).lower()} cannot run at real sites: {reason}.")
    if privacy.noise_multiplier is not None:
        raise SettingsError(
            "privacy.noise_multiplier cannot run at real sites: an owner approves an ε. Give privacy.epsilon."
        )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | Mapping):
        for each in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts(each)


def require_printable(content: Any) -> None:
    """A control character could hide from an owner a line of what they approve."""
    for text in _texts(content):
        if not text.isprintable():
            raise ValueError(f"{text!r} holds a control character")


def parse_agreement(text: str | bytes, source: str) -> Agreement:
    try:
        content = json.loads(text)
        if content["format"] != FORMAT:
            raise SettingsError(f"It has format {content['format']!r}. Install the coordinator's fedsim.")
        require_printable(content)
        agreement = Agreement(**content)
        whole("Its rows", agreement.rows)
        if len(set(agreement.sites)) < max(len(agreement.sites), 2):
            raise ValueError("it needs two or more sites with different names")
        if unknown := {*agreement.columns.values()} - {*KINDS} | {*agreement.table} - {*TABLE_KEYS}:
            raise ValueError(f"it has the unknown entry {min(unknown)!r}")
        _ = (
            agreement.experiment,
            agreement.title,
            stored_task(agreement.task),
        )  # Each raises if it is damaged.
    except FedsimError as error:
        raise SettingsError(f"The study {source} cannot be used. {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SettingsError(
            f"{source} is not a study file, or is damaged ({error!r}). `python -m fedsim.hub study` writes "
            "one."
        ) from None
    return agreement


def read_agreement(path: Path) -> Agreement:
    try:
        return parse_agreement(path.read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"Cannot read the study {path}: {error.strerror}.") from None
