"""The settings that only a simulation has. Each is refused with its reason, before any file is read."""

from collections.abc import Mapping
from typing import Any

from fedsim.data.table import Table
from fedsim.errors import SettingsError
from fedsim.keys import refusals_at_sites
from fedsim.settings.experiment import OWN_CODE, Experiment
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.sites.study_file import STRATEGIES, refuse_simulation_keys
from fedsim.validation import AUTO


def refuse_at_sites(experiment: Experiment, table: Mapping[str, Any]) -> None:
    """Refuse the settings that cannot run at real sites. `table` has the given `dataset` keys."""
    refuse_simulation_keys(experiment)
    for refusal in refusals_at_sites(Table, "dataset.", table):
        raise SettingsError(refusal)
    for group, known in (("model", [AUTO, *BUILT_IN["model"]]), ("strategy", STRATEGIES.values())):
        plugin = Plugin.of(getattr(experiment, group))
        if plugin.target not in known or "Plugin(" in repr(plugin.arguments):
            raise SettingsError(
                f"The {group} {plugin.name} cannot run at real sites: {OWN_CODE}. Take one of fedsim's "
                f"options for `{group}`."
            )
