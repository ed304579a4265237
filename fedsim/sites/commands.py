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


class Parser(argparse.ArgumentParser):
    """A parser whose usage errors are fedsim's own."""

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def print_help(self, file: Any = None) -> None:
        print_result(self.format_help().rstrip())  # argparse's own fails where the code page has no ε.


def add_command(commands: Any, function: Callable[..., str], *parents: Parser) -> Parser:
    """Add a subcommand with the function's name, and its docstring as the help."""
    about = function.__doc__
    parser: Parser = commands.add_parser(function.__name__, help=about, description=about, parents=parents)
    parser.set_defaults(command=function)
    return parser


def folder_option(party: str) -> Parser:
    """Make a parent parser with the --folder of the "hub" or the "site"."""
    parser, about = Parser(add_help=False), f"the {party}'s folder (default: %(default)s)"
    parser.add_argument("--folder", type=Path, default=f"fedsim-{party}", help=about)
    return parser


def run_command(parser: Parser, arguments: Sequence[str] | None) -> int:
    """Call the subcommand's function with its options, print what it returns, and give the exit status."""
    try:
        parsed, rest = parser.parse_known_args(arguments)
        if rest and ("words" not in parsed or any(word.startswith("-") for word in rest)):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        if rest:  # argparse leaves over the words that follow an option.
            parsed.words += rest
        options = vars(parsed)
        command = options.pop("command")
        with collected_seldom(), tidy_when_terminated():
            text = command(**options)
    except FedsimError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except KeyboardInterrupt:
        print("\nStopped. Stored work is kept: run the same command again to go on.", file=sys.stderr)
        return 130
    print_result(text)
    return 0


def files_and_keys(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Split a command's words into files and KEY=VALUE settings."""
    keys = [word for word in words if "=" in word and not Path(word).is_file()]
    return [Path(word).expanduser() for word in words if word not in keys], keys


def compose_for_table(words: Sequence[str]) -> tuple["Experiment", dict[str, Any]]:
    """Compose the experiment for the sites' tables, and return it with the given `dataset` keys."""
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
    """Refuse any word that sets none of the `allowed` keys, or groups of keys."""
    for word in words:
        key = word.partition("=")[0].lstrip("+~")
        if "=" not in word or not any(f"{key}.".startswith(f"{name}.") for name in allowed):
            raise SettingsError(f"This command does not take '{word}'. {remedy}")
