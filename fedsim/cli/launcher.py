"""`hydra/launcher=joblib`: spreads a sweep's runs over processes.

Hydra's plug-in of that name supplies the keys and their types, and joblib does the work.
"""

import inspect
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedsim.cli.config_files import ConfigFiles
from fedsim.errors import SettingsError, TrainingError, suggestion
from fedsim.runtime.lifetime import end_with
from fedsim.runtime.progress import notice

if TYPE_CHECKING:
    from joblib import Parallel

_TARGET = "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher"
# Always processes: runs in threads would share the global generators and torch's settings.
_FIXED = {"backend": "loky", "prefer": "processes", "return_as": "list"}
_COUNTS = ("pre_dispatch", "batch_size", "max_nbytes")  # typed as text, since they may be "auto" or "1M"
_OF_LOKY = ("idle_worker_timeout",)


@dataclass(frozen=True)
class JoblibLauncher:
    parallel: "Parallel"
    processes: int

    def map(self, task: Callable[[int], Any], count: int) -> list[Any]:
        """Run `task` on each number below `count`, in joblib's processes.

        The runs are composed and checked already, so a job carries only its number.
        """
        from joblib import delayed

        try:
            return list(self.parallel(delayed(task)(index) for index in range(count)))
        except BrokenExecutor:
            raise TrainingError(
                "One of the sweep's processes died, most likely for lack of memory. Lower "
                "hydra.launcher.n_jobs and run the command again: stored work is kept."
            ) from None
        except multiprocessing.TimeoutError:
            raise TrainingError(
                f"A run took longer than hydra.launcher.timeout={self.parallel.timeout:g} seconds. Raise it "
                "and run the command again: stored work is kept."
            ) from None


def chosen_launcher(files: ConfigFiles, words: Sequence[str], sweep: bool) -> JoblibLauncher | None:
    """Make the launcher that the overrides of Hydra's settings choose, or None to run one after another."""
    if not words:
        return None
    name, keys = files.launcher(words)
    for word in words:
        key = word.lstrip("+~")
        if not key.startswith(("hydra/launcher", "hydra.launcher")):
            notice(f"{word} has no effect: Hydra only composes fedsim's settings. Runs go to output=FOLDER.")
        elif name == "basic" and key.startswith("hydra.launcher"):
            notice(f"{word} has no effect without hydra/launcher=joblib.")
    if name == "basic":
        return None
    if name != "joblib" or keys.pop("_target_", None) != _TARGET:
        other = f"hydra/launcher={name}" if name != "joblib" else "another hydra.launcher._target_"
        raise SettingsError(f"fedsim cannot use {other}. Choose hydra/launcher=joblib, or engine=ray.")
    if not sweep:
        raise SettingsError("hydra/launcher=joblib spreads the runs of a sweep: add -m, or leave it out.")
    return _joblib_launcher(keys)


def _joblib_launcher(keys: dict[str, Any]) -> JoblibLauncher:
    """Check the `hydra.launcher` keys, and make a joblib launcher from them."""
    from joblib import Parallel, effective_n_jobs

    known = [*inspect.signature(Parallel).parameters, *_OF_LOKY]
    for key in keys.keys() - known:
        raise SettingsError(f"There is no key 'hydra.launcher.{key}'. {suggestion(key, known)}")
    if not keys.get("n_jobs"):
        raise SettingsError("hydra.launcher.n_jobs must be a number of processes, or -1 for one a core.")
    for key, value in _FIXED.items():
        if keys.get(key) not in (None, value):
            notice(f"hydra.launcher.{key}={keys[key]} has no effect: a sweep always takes {key}={value}.")
    counts = {key: int(keys[key]) for key in _COUNTS if str(keys.get(key)).isdecimal()}
    try:
        parallel = Parallel(**(keys | counts | _FIXED), initializer=end_with, initargs=(os.getpid(),))
    except ValueError as error:
        raise SettingsError(f"joblib cannot use the hydra.launcher keys: {error}") from None
    return JoblibLauncher(parallel, effective_n_jobs(keys["n_jobs"]))
