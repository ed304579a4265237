"""What the hub's and the site's commands share. It imports little, so that --help answers at once."""

import argparse
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from fedsim.errors import FedsimError, SettingsError
from fedsim.runtime.lifetime import collected_seldom, tidy_when_terminated
from fedsim.runtime.progress import print_result

if TYPE_CHECKING:
    from fedsim.settings.experiment import Experiment

Action = Callable[[argparse.Namespace], str]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


class Commands:
    """Each is a function of its options, whose docstring is its help, and which returns what to print."""

    def __init__(self, module: str, description: str) -> None:
        self._parser = _Parser(f"python -m fedsim.{module}", description=description)
        self._commands = self._parser.add_subparsers(required=True, metavar="COMMAND")
        self._module = module

    def add(self, action: Action, *positionals: str, words: str = "", folder: bool = True) -> _Parser:
        """`words` names what may follow the `positionals`, in any number."""
        parser = self._commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        parser.set_defaults(action=action)
        for name in positionals:
            parser.add_argument(name, metavar=name.upper())
        if words:
            parser.add_argument("words", nargs="*", metavar=words)
        if folder:
            default = Path(f"fedsim-{self._module}")
            about = f"the {self._module}'s folder (default: {default})"
            parser.add_argument("--folder", type=Path, default=default, help=about)
        return parser

    def run(self, arguments: Sequence[str] | None) -> int:
        try:
            options, rest = self._parser.parse_known_args(arguments)
            if rest and ("words" not in options or any(word.startswith("-") for word in rest)):
                self._parser.error(f"unrecognized arguments: {' '.join(rest)}")
            if rest:  # argparse takes no words after an option
                options.words += rest
            with collected_seldom(), tidy_when_terminated():
                text = options.action(options)
        except FedsimError as error:
            print(f"Error: {error}", file=sys.stderr)
            return 2 if isinstance(error, SettingsError) else 1
        except KeyboardInterrupt:
            print("\nStopped. Stored work is kept: run the same command again to go on.", file=sys.stderr)
            return 130
        print_result(text)
        return 0


def files_and_keys(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    keys = [word for word in words if "=" in word and not Path(word).is_file()]
    return [Path(word).expanduser() for word in words if word not in keys], keys


def compose_for_table(words: Sequence[str]) -> tuple["Experiment", dict[str, Any]]:
    """The experiment, and those of the `dataset` keys that are given."""
    from fedsim.cli import compose
    from fedsim.settings.plugins import Plugin

    experiment = compose(["dataset=table", *(word for word in words if word != "dataset=table")])
    source = Plugin.of(experiment.dataset)
    if source.target != "table" or "path" in source.arguments:
        raise SettingsError(
            "At real sites each site names its own table. Leave out dataset and dataset.path."
        )
    return experiment, dict(source.arguments)


def require_only(words: Sequence[str], allowed: Collection[str], remedy: str) -> None:
    """`allowed` are keys, or groups of them."""
    for word in words:
        key = word.partition("=")[0].lstrip("+~")
        if "=" not in word or not any(f"{key}.".startswith(f"{each}.") for each in allowed):
            raise SettingsError(f"This command does not take '{word}'. {remedy}")
