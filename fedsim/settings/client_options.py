"""The settings that change what clients do: `personal`, `attack`, `compression` and `stragglers`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fedsim.errors import SettingsError
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.validation import MOST_ROUNDS, Check, choice, flag, number, optional, whole

NONE = "none"
GROUPS = ("personal", "attack", "compression")
PLUGIN_GROUPS = ("dataset", "partition", "model", "strategy", *GROUPS)
"""All settings that each name one plug-in."""
SHARED_KEYS: dict[str, dict[str, Any]] = {"attack": {"share": 0.25}, "compression": {"error_feedback": True}}
"""With their defaults. fedsim reads these itself, for a user's class too, which does not get them."""
WITHOUT_FAULTS: dict[str, Any] = {"compression": Plugin(NONE), "stragglers": 0.0, "attack": Plugin(NONE)}
"""What keeps a client's message from being its whole, honest update, with the value that turns it off."""
_MOST_BITS = 16


def _bits(key: str, value: Any) -> int:
    if whole(key, value) > _MOST_BITS:
        raise SettingsError(f"{key} must be at most {_MOST_BITS}, not {value!r}.")
    return int(value)


_CHECKS: dict[str, Check] = {
    "attack.share": partial(number, high=1, ends="[]"),
    "attack.scale": number,
    "personal.epochs": optional(partial(whole, most=MOST_ROUNDS)),
    "personal.layers": whole,
    "personal.strength": partial(number, ends="[)"),
    "compression.share": partial(number, high=1, ends="(]"),
    "compression.bits": _bits,
    "compression.error_feedback": flag,
}


def given_option(experiment: Experiment, group: str) -> Plugin:
    """Return a group's option as a Plugin, unchecked. None stands for "none"."""
    part = getattr(experiment, group)
    return Plugin.of(NONE if part is None else part)


def checked_option(experiment: Experiment, group: str) -> Plugin:
    """Return a group's option as a Plugin, with the arguments that were given.

    They are checked even where the option has no use for them.
    """
    plugin = given_option(experiment, group)
    if group == "personal":
        choice(group, plugin.target, list(BUILT_IN[group]))
    plugin.find(group)
    arguments = plugin.given_arguments
    for key, value in arguments.items():
        is_ours = plugin.is_built_in(group) or key in SHARED_KEYS.get(group, {})
        if is_ours and (check := _CHECKS.get(f"{group}.{key}")):
            arguments[key] = check(f"{group}.{key}", value)
    return Plugin(plugin.target, **arguments)


def chosen_options(
    experiment: Experiment, spelt_out: Callable[..., Plugin], notices: list[str]
) -> dict[str, Plugin]:
    """Return each group's option with all the arguments that it uses, and no others."""
    chosen = {}
    for group in GROUPS:
        given, defaults = checked_option(experiment, group), SHARED_KEYS.get(group, {})
        option = spelt_out(own_part(given, group), group, NONE, notices)
        if option.is_built_in(group):
            option.checked_arguments(group)
        shared = {key: given.arguments.get(key, default) for key, default in defaults.items()}
        if option.target == NONE:
            idle = defaults.keys() & given.arguments.keys()
            notices += [f"{group}.{key} has no effect with {group}=none." for key in idle]
        elif group == "attack" and not shared["share"]:
            notices.append("With attack.share=0 no client attacks.")
            option = Plugin(NONE)
        chosen[group] = (
            option if option.target == NONE else Plugin(option.target, **shared, **option.arguments)
        )
    return chosen


def own_part(plugin: Plugin, group: str) -> Plugin:
    """Return the plug-in without the keys that fedsim reads itself."""
    shared = SHARED_KEYS.get(group, {})
    return Plugin(
        plugin.target, **{key: value for key, value in plugin.arguments.items() if key not in shared}
    )


def built_option(plugin: Plugin, group: str) -> Any:
    """Build the object that does the option's work, or return None if the option is off."""
    return None if plugin.target == NONE else own_part(plugin, group).instance(group)


def faults_of(experiment: Experiment) -> list[str]:
    """List the keys of `WITHOUT_FAULTS` that a resolved experiment has turned on, in that order."""
    return [key for key, off in WITHOUT_FAULTS.items() if getattr(experiment, key) != off]
