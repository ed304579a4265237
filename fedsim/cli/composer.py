"""Puts the settings of each study together: config.yaml, then the preset, then the command line."""

import copy
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedsim.cli.config_files import ConfigFiles
from fedsim.cli.overrides import Setting, read_word
from fedsim.errors import SettingsError, suggestion
from fedsim.settings.client_options import PLUGIN_GROUPS, SHARED_KEYS
from fedsim.settings.plugins import BUILT_IN
from fedsim.validation import check_sweep_size, is_auto

_GROUPS = (*PLUGIN_GROUPS, "optimizer", "privacy", "explain")

Tree = dict[str, Any]


def is_hydras(word: str) -> bool:
    return word.lstrip("+~").startswith(("hydra.", "hydra/"))


class Composer:
    """Composes the settings of each study from the YAML files and the command line.

    Hydra composes the files, once for each choice of options; the values are then set on a copy.
    """

    def __init__(self, config_dir: str | os.PathLike[str] | None = None) -> None:
        self.files = ConfigFiles(config_dir)
        self._groups = self.files.groups()

    def combinations(self, words: Iterable[str], sweep: bool) -> Iterator[tuple[str, Tree]]:
        """Yield each study's label and settings. The label names the values that a sweep varies."""
        axes = {}
        for word in words:
            if not is_hydras(word):
                values = read_word(word, sweep, self.files.loader)
                axes[values[0].key] = values  # the last word on a key holds
        check_sweep_size(math.prod(map(len, axes.values())))
        for setting in itertools.chain(*axes.values()):
            if self._is_choice(setting):
                self._check_choice(setting)
        for combination in itertools.product(*axes.values()):
            label = " ".join(str(setting) for setting in combination if len(axes[setting.key]) > 1)
            yield label, _resolved(self._compose(combination, axes))

    def _is_choice(self, setting: Setting) -> bool:
        gives_keys = isinstance(setting.value, dict | list) and setting.key != "experiment"
        return setting.key in self._groups and (setting.sign == "~" or not gives_keys)

    def _check_choice(self, choice: Setting) -> None:
        """Refuse a GROUP=OPTION whose option does not exist."""
        group, name = choice.key, str(choice.value)
        options = self.files.options(group)
        if choice.sign == "~":
            raise SettingsError(f"{group} cannot be removed. Choose from: {', '.join(options)}.")
        if name not in options:
            hint = suggestion(name, options)
            if "." in name and group == "dataset":
                hint += f" For a table of your own, write dataset=table dataset.path={name}."
            elif "." in name and group in PLUGIN_GROUPS:
                hint += f" For a class of your own, write {group}._target_={name}."
            noun = "preset" if group == "experiment" else group
            raise SettingsError(f"There is no {noun} '{choice.typed}'. {hint}")

    def _compose(self, combination: Sequence[Setting], axes: dict[str, list[Setting]]) -> Tree:
        """Compose one study's settings: load the chosen options' files, then set the other values."""
        choices = {choice.key: str(choice.value) for choice in combination if self._is_choice(choice)}
        added = {group: option for group, option in choices.items() if group not in _GROUPS}
        words = [
            f"+{group}={option}" if group in added else f"{group}={option}"
            for group, option in choices.items()
        ]
        tree = self.files.load("config", words)
        if added:
            for group in choices.keys() - added.keys():
                self._restore_choice(tree, group, choices[group])

        values = [setting for setting in combination if not self._is_choice(setting)]
        if any(setting.key.startswith("explain.method.") for setting in values):
            values = _with_method_as_target(tree, values)
        for setting in sorted(values, key=lambda setting: not _names_target(setting)):
            adds = setting.sign.startswith("+") and setting.key.partition(".")[0] in tree
            if adds or _has(tree, setting.key) or _names_target(setting):
                _apply(tree, setting)
                continue
            swept = {str(choice.value) for choice in axes.get(setting.key.partition(".")[0], [])}
            if len(swept) < 2 or swept.isdisjoint(self._options_with_key(setting.key)):
                raise SettingsError(self._unknown_key_message(tree, setting))
        return tree

    def _option(self, group: str, option: str) -> Tree:
        return dict(self.files.load(f"{group}/{option}").get(group, {}))

    def _restore_choice(self, tree: Tree, group: str, option: str) -> None:
        """Put back the values of an option chosen on the command line, which Hydra lets a preset beat."""
        option_keys = self._option(group, option)
        if "_target_" in option_keys and not (_is_ours(group, option_keys) and _is_ours(group, tree[group])):
            tree[group] = _shared_keys(tree, group) | option_keys
            return
        for key, value in option_keys.items():
            unset = key != "_target_" and (is_auto(value) or (value is None and group == "dataset"))
            if not unset:
                tree[group][key] = value

    def _options_with_key(self, key: str) -> list[str]:
        """List the options that have this key.

        In a sweep over their group, the other studies go without it.
        """
        group, _, name = key.partition(".")
        options = self.files.options(group) if group in ("dataset", "strategy") else []
        return [option for option in options if _has(self._option(group, option), name)]

    def _unknown_key_message(self, tree: Tree, setting: Setting) -> str:
        """Write the error for a key that does not exist, with the likeliest fix."""
        key = setting.key
        group, _, name = key.partition(".")
        if group in ("hooks", "on_round"):
            return f"There is no key '{key}' yet. To add it, write +{setting}."
        if owners := self._options_with_key(key):
            choices = " or ".join(
                f"{group}={owner}" for owner in sorted(owners, key=lambda option: option != "table")
            )
            return f"This {group} has no key '{name}'. {key} goes with {choices}."
        keys = [*_keys(tree), *self._groups]
        same_name = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
        close = same_name or get_close_matches(key, keys, n=1, cutoff=0.8)
        if close:
            hint = f"Did you mean '{close[0]}'?"
        elif name and isinstance(tree.get(group), dict):
            hint = suggestion(name, tree[group])
        else:
            hint = suggestion(key, [*tree, *self._groups])
        if (name and group in PLUGIN_GROUPS) or key.startswith("explain.method."):
            hint += f" To pass a new argument, write +{setting}."
        return f"There is no key '{key}'. {hint}"


def _resolved(tree: Tree) -> Tree:
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.create(tree), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise SettingsError(f"Cannot work out the value of {error.full_key}: {cause}") from None
    return dict(resolved)


def _keys(tree: Tree) -> Iterator[str]:
    for key, value in tree.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _keys(value))


def _has(node: Any, key: str) -> bool:
    for name in key.split("."):
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        if not isinstance(node, dict) or name not in node:
            return False
        node = node[name]
    return True


def _shared_keys(tree: Tree, group: str) -> Tree:
    """Return the keys that every option of a group has, a user's own too, with their values."""
    return {key: value for key, value in tree[group].items() if key in SHARED_KEYS.get(group, {})}


def _is_ours(group: str, node: Any) -> bool:
    target = str(node.get("_target_")) if isinstance(node, dict) else ""
    return is_auto(target) or target in BUILT_IN.get(group, {}) or target.startswith(("flwr.", "fedsim."))


def names_foreign_code(tree: Tree) -> bool:
    nested = any(key.count(".") > 1 and key.endswith("._target_") for key in _keys(tree))
    callbacks = bool(tree.get("hooks") or tree.get("on_round") or "." in str(tree["explain"].get("method")))
    return nested or callbacks or not all(_is_ours(group, tree[group]) for group in PLUGIN_GROUPS)


def _with_method_as_target(tree: Tree, values: list[Setting]) -> list[Setting]:
    """Make `explain.method` a group with a `_target_`, so that it can take arguments."""
    if not isinstance(method := tree["explain"]["method"], dict):
        tree["explain"]["method"] = {"_target_": method}
    return [
        replace(setting, key="explain.method._target_")
        if setting.key == "explain.method" and isinstance(setting.value, str)
        else setting
        for setting in values
    ]


def _names_target(setting: Setting) -> bool:
    group, _, name = setting.key.partition(".")
    in_value = not name and isinstance(setting.value, dict) and "_target_" in setting.value
    return group in (*PLUGIN_GROUPS, "on_round") and setting.sign != "~" and (name == "_target_" or in_value)


def _apply(tree: Tree, setting: Setting) -> None:
    """Set, merge or remove one key of the tree, in place."""
    *path, name = setting.key.split(".")
    value = copy.deepcopy(setting.value)
    if _names_target(setting):
        group = setting.key.partition(".")[0]
        target = value if path else value["_target_"]
        is_built_in = str(target) in BUILT_IN.get(group, {})
        if _is_ours(group, tree[group]) and not is_built_in and str(target) != tree[group]["_target_"]:
            # Another class does not inherit a built-in's arguments.
            tree[group] = _shared_keys(tree, group)
    node: Any = tree
    for step in path:
        place = _key_or_index(node, step, setting)
        if isinstance(node, dict) and node.get(place) is None:
            node[place] = {}
        node = node[place]
    place = _key_or_index(node, name, setting)
    if setting.sign == "~":
        del node[place]
    elif isinstance(value, dict) and isinstance(node, dict) and isinstance(node.get(place), dict):
        node[place].update(value)
    else:
        node[place] = value


def _key_or_index(node: Any, name: str, setting: Setting) -> Any:
    if isinstance(node, dict):
        return name
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return int(name)
    raise SettingsError(f"Cannot set {setting.key}: {node!r} has no part '{name}'.")
