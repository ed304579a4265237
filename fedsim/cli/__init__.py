"""From Hydra's overrides and YAML files to an Experiment."""

import os
from collections.abc import Iterable

from fedsim.cli.composer import Composer, is_hydras
from fedsim.cli.conversion import to_experiment
from fedsim.errors import SettingsError
from fedsim.settings.experiment import Experiment


def compose(overrides: Iterable[str] = (), config_dir: str | os.PathLike[str] | None = None) -> Experiment:
    """Compose the experiment that `python -m fedsim` would run with these overrides.

    It trains nothing, and leaves a caller's own Hydra application as it is.

    Parameters
    ----------
    overrides : iterable of str, default=()
        The command line's KEY=VALUE words, one to an item. docs/reference.md lists the keys.
    config_dir : path or None, default=None
        A folder of your own options and presets, as for `--config-dir`.

    Returns
    -------
    Experiment
        The settings. Those that nothing set are at their defaults.

    Raises
    ------
    FedsimError
        For an unknown key, a wrong value, a sweep, or one of Hydra's own settings.

    Examples
    --------
    >>> import fedsim
    >>> experiment = fedsim.compose(["+experiment=mnist_dp", "privacy.epsilon=1"])
    >>> experiment.clients, experiment.privacy.epsilon
    (100, 1.0)
    """
    if isinstance(overrides, str):
        raise SettingsError(f"compose takes a list of overrides, such as {overrides.split()!r}.")
    words = list(overrides)
    if any(map(is_hydras, words)):
        raise SettingsError("Hydra's own settings, such as its launcher, work only on the command line.")
    ((_, config),) = Composer(config_dir).combinations(words, sweep=False)
    return to_experiment(config)
