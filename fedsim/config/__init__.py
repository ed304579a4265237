"""From Hydra's overrides and YAML files to an Experiment."""

import os
from collections.abc import Iterable

from fedsim.config.build import to_experiment
from fedsim.config.composer import Composer
from fedsim.errors import SettingsError
from fedsim.experiment import Experiment


def compose(overrides: Iterable[str] = (), config_dir: str | os.PathLike[str] | None = None) -> Experiment:
    """The experiment that `python -m fedsim` runs with these overrides, and with `--config-dir`."""
    if isinstance(overrides, str):
        raise SettingsError(f"compose takes a list of overrides, such as {overrides.split()!r}.")
    ((_, config),) = Composer(config_dir).cells(overrides, sweep=False)
    return to_experiment(config)
