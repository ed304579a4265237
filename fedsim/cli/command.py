"""The command: its flags, its help, and what it prints."""

import argparse
import atexit
import gc
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from omegaconf import OmegaConf

from fedsim.cli.composer import Composer, is_hydras, names_foreign_code
from fedsim.cli.conversion import to_experiment
from fedsim.cli.launcher import JoblibLauncher, chosen_launcher
from fedsim.errors import FedsimError, SettingsError, suggestion
from fedsim.runtime.lifetime import collected_seldom
from fedsim.runtime.progress import notice, print_result
from fedsim.settings.experiment import Experiment

_FLAGS = ["--multirun", "--config-dir", "--cfg", "--help"]
_HELP = """\
usage: fedsim [-m] [--config-dir FOLDER] [--cfg job] [KEY=VALUE ...]

What federation and differential privacy do to a model's accuracy and its SHAP explanations.

  fedsim                                    the whole study on embedded data
  fedsim +experiment=ehms_nonuni seed=1     a preset, with one setting changed
  fedsim -m privacy.epsilon=1,10,inf        a sweep, with one report
  fedsim dataset=table dataset.path=patients.csv dataset.target=outcome
  python -m fedsim.report FOLDER...         one report over stored runs

  -m, --multirun        run every combination of the comma-separated values
  --config-dir FOLDER   add your own YAML files, such as FOLDER/strategy/my_rule.yaml
  --cfg job             print the settings and run nothing
  -h, --help            print this help

Groups (GROUP=OPTION):
{groups}

Keys (KEY=VALUE, GROUP.KEY=VALUE). "auto" takes what suits the data set, the model and privacy:
{keys}
FEDSIM_DATA names the folder of the data sets; FEDSIM_OFFLINE=1 forbids downloads.
docs/reference.md describes every key. Run the same command again to resume a run."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message[0].upper()}{message[1:]}. See --help.")


def _arguments(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Split the command line into its flags and its KEY=VALUE words."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-h", "--help", action="store_true")
    flags, words = parser.parse_known_args(argv)
    for word in words:
        if word.startswith("-"):
            name = word.partition("=")[0]
            raise SettingsError(
                f"There is no option {name}. {suggestion(name, _FLAGS)} Settings take no dashes: rounds=10."
            )
    return flags, words


def _help(composer: Composer, words: Sequence[str], sweep: bool) -> str:
    """Make the text of --help, with the groups' options and the keys' values."""
    groups = "\n".join(
        textwrap.fill(
            ", ".join(composer.files.options(group)),
            width=100,
            initial_indent=f"  {'+experiment' if group == 'experiment' else group:13}",
            subsequent_indent=" " * 15,
        )
        for group in composer.files.groups()
    )
    _, tree = next(composer.combinations(words, sweep))
    return _HELP.format(groups=groups, keys=textwrap.indent(OmegaConf.to_yaml(tree), "  "))


def _run_one(experiment: Experiment) -> tuple[str, int]:
    from fedsim.study.run import run

    result = run(experiment)
    if not experiment.report:
        from fedsim.report.headline import headline

        return f"{headline(result)}\nRun: {result.folder}", 0
    from fedsim.report.build import closing_summary

    return f"{closing_summary(result.folder)}\nReport: {result.folder / 'report.html'}", 0


def _run_many(studies: Sequence[tuple[str, Experiment]], launcher: JoblibLauncher | None) -> tuple[str, int]:
    from fedsim.study.sweep import report_sweep, run_sweep

    outcome = run_sweep(studies, launcher)
    lines = outcome.failure_lines()
    if outcome.runs:
        from fedsim.report.build import closing_summary

        page = report_sweep(outcome, studies[0][1].workers)
        lines = [closing_summary(page.parent), *lines, f"Report: {page}"]
    return "\n".join(lines), 1 if outcome.failures else 0


def _command(argv: Sequence[str] | None) -> tuple[str, int]:
    """Do what the command line asks, and return the text to print and the exit status."""
    flags, words = _arguments(argv)
    composer = Composer(flags.config_dir)
    if flags.help:
        return _help(composer, words, flags.multirun), 0
    launcher = chosen_launcher(composer.files, [word for word in words if is_hydras(word)], flags.multirun)
    trees, combinations = [], []
    for label, tree in composer.combinations(words, flags.multirun):
        combinations.append((label, to_experiment(tree)))
        trees.append(tree)
    if flags.cfg:
        return "---\n".join(OmegaConf.to_yaml(tree) for tree in trees).rstrip(), 0
    if not any(map(names_foreign_code, trees)):
        # Spares the second that Python takes to dismantle torch. A plug-in may need that to flush its files.
        atexit.register(gc.freeze)
    asks_to_explain = any(word.startswith("explain.") and "enabled" not in word for word in words)
    if (
        asks_to_explain
        and "explain=none" not in words
        and not any(experiment.explain for _, experiment in combinations)
    ):
        notice("Explanations are off here, so the explain keys have no effect. Add explain=default.")
    return _run_many(combinations, launcher) if flags.multirun else _run_one(combinations[0][1])


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        with collected_seldom(), redirect_stdout(sys.stderr):
            text, status = _command(argv)
    except FedsimError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except KeyboardInterrupt:
        print("\nInterrupted. Stored work is kept: run the same command again to resume.", file=sys.stderr)
        return 130
    print_result(text)
    return status
