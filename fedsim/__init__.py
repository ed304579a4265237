"""fedsim: what federation and differential privacy do to a model's accuracy and its explanations."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim.config import compose as compose
    from fedsim.data.arrays import Arrays as Arrays
    from fedsim.data.table import Table as Table
    from fedsim.errors import FedsimError as FedsimError
    from fedsim.experiment import Experiment as Experiment
    from fedsim.explain.values import shap_values as shap_values
    from fedsim.federation.central import CentralPrivacy as CentralPrivacy
    from fedsim.federation.rules import ClientRule as ClientRule
    from fedsim.federation.rules import Turn as Turn
    from fedsim.federation.scaffold import Scaffold as Scaffold
    from fedsim.plugins import Plugin as Plugin
    from fedsim.results import Run as Run
    from fedsim.results import load as load
    from fedsim.settings import Explain as Explain
    from fedsim.settings import Optimizer as Optimizer
    from fedsim.settings import Privacy as Privacy
    from fedsim.study.cell import run as run

# Loaded on first use: torch alone takes seconds to import, and a mistake in the settings should not wait.
_HOMES = {
    "Arrays": "data.arrays",
    "CentralPrivacy": "federation.central",
    "ClientRule": "federation.rules",
    "Experiment": "experiment",
    "Explain": "settings",
    "FedsimError": "errors",
    "Optimizer": "settings",
    "Plugin": "plugins",
    "Privacy": "settings",
    "Run": "results",
    "Scaffold": "federation.scaffold",
    "Table": "data.table",
    "Turn": "federation.rules",
    "compose": "config",
    "load": "results",
    "run": "study.cell",
    "shap_values": "explain.values",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedsim' has no attribute '{name}'")
    state = random.getstate()  # some libraries draw from it on import
    try:
        return getattr(import_module(f"fedsim.{_HOMES[name]}"), name)
    finally:
        random.setstate(state)


def __dir__() -> list[str]:
    return __all__
