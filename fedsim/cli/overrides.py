"""KEY=VALUE words: Hydra's grammar, but with paths and column names as a shell passes them."""

import os
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.errors import HydraException

from fedsim.errors import SettingsError
from fedsim.validation import check_sweep_size

_PATHS = {"dataset.path", "output", "start"}
_LISTS = {
    f"dataset.{name}"
    for name in ("drop", "positive", "competing", "categories", "subgroups", "features", "confirm")
}
_NAMES = {
    "target",
    "event",
    "time_column",
    "client_column",
    "group_column",
    "encoding",
    "sheet",
    "delimiter",
    "decimal",
}
_TEXT = _PATHS | _LISTS | {f"dataset.{name}" for name in _NAMES} | {"ray_address", "model.formula"}

_WORD = re.compile(r"(?P<sign>\+{0,2}|~)(?P<key>\w[^=]*)(?:=(?P<value>.*))?", re.DOTALL)
_QUOTED = re.compile(r"""\s*(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*(?=[,:\]}]|$)""")


@dataclass(frozen=True)
class Setting:
    """One value for one key. `sign` is Hydra's: "+" and "++" add the key, and "~" removes it."""

    sign: str
    key: str
    value: Any
    typed: str

    def __str__(self) -> str:
        return f"{self.sign}{self.key}={self.typed}"


def read_word(word: str, sweep: bool, loader: ConfigLoader) -> list[Setting]:
    """Parse one KEY=VALUE word into a Setting, or in a sweep into one for each value."""
    parts = _WORD.fullmatch(word)
    if not parts or (parts["value"] is None and parts["sign"] != "~"):
        raise SettingsError(
            f"Cannot read '{word}': a setting is KEY=VALUE, such as rounds=10 or +experiment=ehms_uni. "
            'Put quotes around one that holds spaces: "dataset.target=Attack Category".'
        )
    sign, key, typed = parts["sign"], parts["key"], parts["value"] or ""
    override = None if key in _TEXT else _parse(key, typed, loader)
    if override is None:
        pieces = _split(typed)
        one_value = not sweep or not all(pieces) or (key in _PATHS and os.path.exists(typed))  # noqa: PTH110
        return [
            Setting(sign, key, _text(key, piece) if key in _TEXT else _value(piece), piece)
            for piece in ([typed] if one_value else pieces)
        ]
    if not override.is_sweep_override():
        return [Setting(sign, key, override.value(), typed)]
    if not sweep:
        raise SettingsError(
            f"{word} gives several values. To sweep over them, add -m to the command line; for a list, "
            f"write {key}=[{typed}]."
        )
    if not override.is_discrete_sweep():
        raise SettingsError(f"{word} is an interval. List the values, as in {key}=1,2,3, or use range().")
    try:
        if isinstance(span := override.value(), RangeSweep) and span.step:  # a shuffled one is listed whole
            check_sweep_size(((span.stop or 0) - (span.start or 0)) / span.step, f"The sweep over {word}")
        pieces = list(override.sweep_string_iterator())
    except (HydraException, ValueError) as error:
        raise SettingsError(f"Cannot list the values of {word}: {error}.") from None
    if not pieces:
        raise SettingsError(f"{word} gives no value to sweep over.")
    return [Setting(sign, key, _value(piece), piece) for piece in pieces]


def _parse(key: str, typed: str, loader: ConfigLoader | None = None) -> Override | None:
    """Parse a value by Hydra's grammar, or return None where that fails, as for accents.

    Only `glob()` looks at the key.
    """
    name = key if key.isascii() and key.isidentifier() else "key"
    try:
        return OverridesParser.create(loader).parse_overrides([f"{name}={typed}"])[0]
    except HydraException:
        return None


def _value(typed: str) -> Any:
    """Convert typed text to a value, as Hydra does.

    Where Hydra cannot, lists and dicts are read item by item, and the rest is text.
    """
    override = _parse("key", typed)
    if override and not override.is_sweep_override():
        return override.value()
    if typed.startswith("[") and typed.endswith("]"):
        return [_value(item) for item in _items(typed)]
    if typed.startswith("{") and typed.endswith("}"):
        pairs = [_split(item, ":") for item in _items(typed)]
        if all(len(pair) > 1 for pair in pairs):
            return {_unquoted(":".join(name).strip()): _value(value.strip()) for *name, value in pairs}
    return _literal(typed)


def _text(key: str, typed: str) -> Any:
    """Read a path, a name or a list of names as it was typed, without converting it to a number."""
    if typed == "null":
        return None
    if key in _LISTS and typed.startswith("[") and typed.endswith("]"):
        return [_literal(_unquoted(item)) for item in _items(typed)]
    return _literal(_unquoted(typed))


def _items(bracketed: str) -> list[str]:
    return [item.strip() for item in _split(bracketed[1:-1]) if item.strip()]


def _unquoted(typed: str) -> str:
    override = _parse("key", typed.strip()) if _QUOTED.fullmatch(typed) else None
    return str(override.value()) if override else typed


def _literal(text: str) -> str:
    """Escape what OmegaConf would interpolate."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def _split(text: str, mark: str = ",") -> list[str]:
    """Cut at the marks that lie outside brackets and quotes. An apostrophe inside a name opens nothing."""
    pieces, start, depth, at = [], 0, 0, 0
    while at < len(text):
        if (at == 0 or text[at - 1] in ",[{") and (quoted := _QUOTED.match(text, at)):
            at = quoted.end()
            continue
        if text[at] == "`" and (closing := text.find("`", at + 1)) > 0:  # A column's name in a formula.
            at = closing
        elif text[at] in "([{":
            depth += 1
        elif text[at] in ")]}":
            depth = max(depth - 1, 0)
        elif text[at] == mark and depth == 0:
            pieces.append(text[start:at])
            start = at + 1
        at += 1
    return [*pieces, text[start:]]
