"""Turns composed settings into the plain objects of an Experiment."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from fedsim.cli.composer import Tree
from fedsim.errors import SettingsError, suggestion
from fedsim.explain.settings import Explain
from fedsim.models.settings import Optimizer
from fedsim.privacy.settings import Privacy
from fedsim.settings.client_options import GROUPS, PLUGIN_GROUPS
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.validation import AUTO, flag, is_auto

_MISPLACED = {
    "experiment": "A preset's file must start with the line '# @package _global_'.",
    "hydra": "fedsim reads Hydra's own settings, and the values to sweep over, from the command line only.",
}


def to_experiment(tree: Tree) -> Experiment:
    """Check the composed settings, and build their Experiment."""
    settings = _checked("", tree, _names(Experiment))
    for group in PLUGIN_GROUPS:
        settings[group] = _group_plugin(group, settings[group])
    settings["hooks"] = _hooks(settings.get("hooks"))
    if settings["on_round"] is not None:
        settings["on_round"] = _plugin("on_round", settings["on_round"])
    settings["optimizer"] = Optimizer(**_checked("optimizer.", tree["optimizer"], _names(Optimizer)))
    settings["privacy"] = Privacy(**_checked("privacy.", tree["privacy"], _names(Privacy)))
    explain = _checked("explain.", tree["explain"], ["enabled", *_names(Explain)])
    enabled = flag("explain.enabled", explain.pop("enabled", True))
    if isinstance(explain.get("method"), dict):
        explain["method"] = _plugin("explain.method", explain["method"])
    checked = Explain(**explain)
    settings["explain"] = checked if enabled else None
    return Experiment(**settings)


def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def _checked(prefix: str, node: Any, names: Collection[str]) -> Tree:
    """Return a copy of a group's settings, refusing any key that is not among `names`."""
    if not isinstance(node, dict):
        raise SettingsError(
            f"{prefix[:-1]} must hold keys such as {prefix}{next(iter(names))}, not {node!r}."
        )
    for key in node:
        if key not in names:
            hint = suggestion(f"{prefix}{key}", [prefix + name for name in names])
            raise SettingsError(f"There is no key '{prefix}{key}'. {_MISPLACED.get(key, hint)}")
    return dict(node)


def _group_plugin(group: str, node: Any) -> Any:
    """Turn a group's settings into a Plugin, or into its bare name if no argument is set."""
    plugin = _plugin(group, node)
    arguments = dict(plugin.arguments)
    arguments.pop("_partial_", None)  # Hydra's mark of a factory, which every target here is
    if group in ("partition", "model", *GROUPS):
        arguments = {key: value for key, value in arguments.items() if not is_auto(value)}
    elif plugin.is_built_in(group):
        # A data set's keys are unset at null, since a column or a file can be called "auto".
        arguments = {key: value for key, value in arguments.items() if value is not None}
        if arguments.get("task") == AUTO:
            del arguments["task"]
    if group in BUILT_IN and "." not in plugin.target and plugin.target not in (AUTO, *BUILT_IN[group]):
        plugin.load(group)  # raises, with the nearest name
    return Plugin(plugin.target, **arguments) if arguments else plugin.target


def _plugin(key: str, node: Any) -> Plugin:
    if isinstance(node, str):
        return Plugin(node)
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        raise SettingsError(f"{key} needs a _target_ that names a class or function, as in my_file.MyClass.")
    arguments = {str(name): _argument(f"{key}.{name}", value) for name, value in node.items()}
    return Plugin(arguments.pop("_target_"), **arguments)


def _argument(key: str, node: Any) -> Any:
    if isinstance(node, list):
        return [_argument(f"{key}.{place}", item) for place, item in enumerate(node)]
    return _plugin(key, node) if isinstance(node, dict) and "_target_" in node else node


def _hooks(node: Any) -> tuple[Plugin, ...] | dict[str, Plugin]:
    if not node:
        return ()
    if isinstance(node, list):
        return tuple(_plugin(f"hooks.{index}", hook) for index, hook in enumerate(node))
    if isinstance(node, dict) and "_target_" not in node:
        return {str(name): _plugin(f"hooks.{name}", hook) for name, hook in node.items()}
    return (_plugin("hooks", node),)
