"""The YAML files, fedsim's and the user's, as Hydra composes them.

Every private name of Hydra that fedsim uses is here. The public `hydra.initialize` and `hydra.compose` work
on one global instance, so they would refuse to run inside a caller's own Hydra application.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fedsim.errors import SettingsError

# An installed fedsim holds conf/; a clone has it one level up, and shadows the installed one in its own root.
_PACKAGE = Path(__file__).resolve().parents[1]
PACKAGED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


class ConfigFiles:
    """Lists and loads the YAML files.

    It has a loader of its own, so that a caller's Hydra application is left as it is.
    """

    def __init__(self, config_dir: str | os.PathLike[str] | None) -> None:
        search_path = create_config_search_path(f"file://{PACKAGED}")
        if config_dir is not None:
            folder = Path(config_dir).expanduser().resolve()
            _check_folder(folder)
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search_path)
        self._loaded: dict[tuple[str, ...], DictConfig] = {}

    def options(self, group: str) -> list[str]:
        """List a group's options, or none if there is no such group."""
        return self.loader.repository.get_group_options(group)

    def groups(self) -> list[str]:
        return [group for group in self.loader.list_groups("") if self.options(group) and group != "hydra"]

    def load(self, name: str, choices: Sequence[str] = ()) -> dict[str, Any]:
        """Load one file with all that it includes, leaving interpolations unresolved.

        Leaving out Hydra's own settings saves 0.2 s.
        """
        key = (name, *choices)
        if key not in self._loaded:
            with _composing():
                files = CachingConfigRepository(self.loader.repository)  # anew: merging changes what it holds
                parsed = OverridesParser.create().parse_overrides(list(choices))
                listing = create_defaults_list(files, name, parsed, prepend_hydra=False, skip_missing=False)
                self._loaded[key] = self.loader._compose_config_from_defaults_list(listing.defaults, files)
        tree: Any = OmegaConf.to_container(self._loaded[key])
        return dict(tree)

    def launcher(self, words: Sequence[str]) -> tuple[str, dict[str, Any]]:
        """Return the name and the keys of the launcher that these overrides of Hydra's settings choose."""
        with _composing():
            hydra = self.loader.load_configuration("config", list(words), RunMode.RUN).hydra
            keys: Any = OmegaConf.to_container(hydra.launcher, resolve=True)
        return hydra.runtime.choices["hydra/launcher"], dict(keys)


@contextmanager
def _composing() -> Iterator[None]:
    """Switch Hydra to its behaviour of 1.3 for the block, and turn its errors into fedsim's."""
    holder = version.VersionBase.instance()
    before = holder.version_base
    version.setbase("1.3")
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, OSError) as error:
        cause = (str(error) or str(error.__cause__)).partition("Config search path")[0]
        raise SettingsError(f"Cannot compose the settings: {' '.join(cause.split())}") from None
    finally:
        holder.version_base = before


def _check_folder(folder: Path) -> None:
    """Refuse a --config-dir that is no folder, or that has a file named like one of fedsim's."""
    if not folder.is_dir():
        raise SettingsError(f"--config-dir needs a folder of YAML files, and {folder} is not a folder.")
    if folder == PACKAGED:
        return
    for packaged in sorted(PACKAGED.rglob("*.yaml")):
        namesake = folder / packaged.relative_to(PACKAGED)
        if namesake.exists():
            raise SettingsError(
                f"{namesake} has the name of one of fedsim's own files, so Hydra would ignore it. Rename it."
            )
