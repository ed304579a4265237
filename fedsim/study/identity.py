"""A run's settings as plain data, its id and its name."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from fedsim.errors import SettingsError
from fedsim.explain.settings import Explain, built_in_method
from fedsim.keys import Decides, keys_deciding
from fedsim.privacy import secret
from fedsim.privacy.settings import ADAPTIVE, Privacy
from fedsim.settings.client_options import GROUPS, NONE
from fedsim.settings.plugins import Plugin
from fedsim.settings.resolve import Resolved
from fedsim.study.fingerprint import Unreadable, plugin_digests
from fedsim.study.source import deciding_code, digest_of, fedsim_digest

if TYPE_CHECKING:
    from fedsim.data.dataset import Dataset


@dataclass(frozen=True)
class Identity:
    """What tells a run from all others.

    `central_id` covers only what decides the central model, so that a sweep's studies can share it.
    `controls_id` does so for the controls, which no attack and no amount of noise changes.
    `decided_by` has a digest of each part of the id that the settings do not show, for a rerun to say why.
    """

    id: str
    central_id: str
    controls_id: str
    name: str
    settings: dict[str, Any]
    plugin_code: dict[str, str]
    decided_by: dict[str, str]
    warnings: tuple[str, ...]


def _plain(value: Any) -> Any:
    """Convert a setting's value to JSON data. Any other object becomes its name."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Plugin):
        return {"name": value.name, "arguments": _plain(value.arguments)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def _described(plugin: Plugin) -> dict[str, Any]:
    """Describe a plug-in as JSON data: its name, target and arguments.

    An object that the user built shows its plain attributes as its arguments.
    """
    described = dict(_plain(plugin))
    target = plugin.target
    module = getattr(target, "__module__", type(target).__module__)
    described["target"] = target if isinstance(target, str) else f"{module}.{plugin.name}"
    if not isinstance(target, str | type) and not hasattr(target, "__code__"):
        plain = {
            key: _plain(value) for key, value in getattr(target, "__dict__", {}).items() if key[0] != "_"
        }
        described["arguments"] = {key: value for key, value in plain.items() if len(str(value)) <= 200}
    return described


def _explain_settings(explain: Explain) -> dict[str, Any]:
    """Describe the `explain` keys as JSON data. A user's explainer has its name and its `arguments`."""
    if built_in_method(explain):
        return asdict(explain)
    described = _described(Plugin.of(explain.method))
    return {**vars(explain), "method": described["name"], "arguments": described["arguments"]}


def _digest(content: Any) -> str:
    """Hash JSON data to ten hex digits."""
    # Through text and back, so that 1 and 1.0 are one value.
    same_numbers = json.loads(
        json.dumps(content), parse_int=lambda text: float(text) if len(text) < 15 else text
    )
    return hashlib.sha256(json.dumps(same_numbers, sort_keys=True).encode()).hexdigest()[:10]


def identify(resolved: Resolved, source: Plugin, dataset: "Dataset") -> Identity:
    """Work out a run's ids and name from its settings, data and code."""
    experiment, baseline = resolved.experiment, resolved.baseline
    parts = {group: getattr(experiment, group) for group in ("partition", "model", "strategy", *GROUPS)}
    settings: dict[str, Any] = {
        setting.name: getattr(experiment, setting.name)
        for setting in fields(experiment)
        if setting.name not in keys_deciding(experiment, Decides.NOTHING)
    }
    settings |= {
        "dataset": {**_described(source), "name": dataset.name},
        **{group: _described(plugin) for group, plugin in parts.items()},
        "hooks": {name: _described(hook) for name, hook in dict(experiment.hooks).items()},
        "optimizer": asdict(experiment.optimizer),
        "central_model": _described(baseline.model),
        "central_optimizer": asdict(baseline.optimizer) | {"keep_state": True},
        "central_balance_classes": baseline.balance_classes,
        "alone_epochs": baseline.rounds * baseline.local_epochs if experiment.alone else 0,
        "privacy": asdict(experiment.privacy),
        "explain": experiment.explain and _explain_settings(experiment.explain),
    }

    code: dict[str, str] = {}
    decided = {
        **settings,
        "dataset": [dataset.name, dataset.checksum],
        "subgroups": {
            name: digest_of([list(subgroup.categories), subgroup.codes.tolist()])
            for name, subgroup in dataset.subgroups.items()
        },
        "start": start_digest(experiment.start),
        "secret": _secret_digest(experiment.privacy, dataset),
        "alone": experiment.alone and _local_only_choices(resolved),
    }
    warnings = []
    parts |= {f"hooks.{name}": hook for name, hook in dict(experiment.hooks).items()}
    if experiment.explain and not built_in_method(experiment.explain):
        parts["explain.method"] = Plugin.of(experiment.explain.method)
    for key, plugin in parts.items():
        group = "explainer" if key == "explain.method" else key.partition(".")[0]
        if plugin.is_built_in(group):
            continue
        try:
            code[key], decided[key] = plugin_digests(plugin, group)
        except Unreadable as unreadable:
            code[key], decided[key] = "unreadable", uuid.uuid4().hex
            warnings.append(
                f"fedsim cannot read {unreadable}, on which the {group.removesuffix('s')} {plugin.name} "
                "depends. It cannot detect changes to that, so this run is never reused or resumed. Code in "
                "a module file can be read."
            )
    if not experiment.model.is_built_in("model"):
        decided["central_model"] = decided["model"]
    central = [decided[key] for key in keys_deciding(experiment, Decides.ALL_MODELS)]
    central += [decided[f"central_{key}"] for key in keys_deciding(experiment, Decides.BASELINE)]
    # An adaptive clip follows more slowly under more noise, and so does the control that only clips.
    idle = () if experiment.privacy.clip == ADAPTIVE else keys_deciding(Privacy, Decides.NOISE)
    noiseless = decided | {
        "privacy": settings["privacy"] | dict.fromkeys(idle),
        "secret": None,
        "attack": None,
        "personal": None,
    }
    return Identity(
        id=_digest([decided, fedsim_digest()]),
        central_id=_digest([central, fedsim_digest()]),
        controls_id=_digest([noiseless, fedsim_digest()]),
        name=_name(settings),
        settings=settings,
        plugin_code={key: digest for key, digest in code.items() if digest},
        decided_by={f"fedsim.{package}": digest for package, digest in deciding_code().items()}
        | {key: digest_of(decided[key]) for key in ("start", "secret", *code)},
        warnings=tuple(warnings),
    )


def _secret_digest(privacy: Privacy, dataset: "Dataset") -> str | None:
    """Digest the user's secret, if the run's noise comes from it.

    Another secret gives other noise, and so another run. Real sites have secrets of their own.
    """
    if not privacy.needs_secret or dataset.at_sites:
        return None
    return secret.derived_key(secret.user_secret(), "id").hex()


def _local_only_choices(resolved: Resolved) -> Any:
    """Return the settings that decide the local-only models, for the id.

    Where "auto" follows each client's rows, spelling out the pooled rows' value makes another run.
    """
    given = resolved.given
    return not resolved.follows_client_rows or [asdict(given.optimizer), given.rounds, given.local_epochs]


def start_digest(path: str | os.PathLike[str] | None) -> str | None:
    """Hash the file of start weights, if there is one."""
    if path is None:
        return None
    try:
        with Path(path).expanduser().open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SettingsError(
            f"Cannot read start={path}: {error.strerror}. Name a safetensors file of weights, such as a "
            "run's models/fold0-MF.safetensors."
        ) from None


def _name(settings: dict[str, Any]) -> str:
    """Make the readable part of a run folder's name from the main settings."""
    words = [settings[group]["name"] for group in ("dataset", "partition", "strategy")]
    words += [name for group in GROUPS if (name := settings[group]["name"]) != NONE]
    privacy = settings["privacy"]
    if privacy["mechanism"] != "none":
        epsilon = privacy["epsilon"]
        words += [
            privacy["mechanism"],
            f"eps{epsilon:g}" if epsilon else f"noise{privacy['noise_multiplier']:g}",
        ]
    words.append(f"seed{settings['seed']}")
    return "-".join(re.sub(r"[^a-z0-9_.]+", "", word.lower())[:24] for word in words)
