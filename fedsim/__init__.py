"""fedsim: what federation and differential privacy do to a model's accuracy and its explanations."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim.cli import compose as compose
    from fedsim.data.arrays import Arrays as Arrays
    from fedsim.data.table import Table as Table
    from fedsim.errors import FedsimError as FedsimError
    from fedsim.explain.settings import Explain as Explain
    from fedsim.federation.flower.central_dp import CentralPrivacy as CentralPrivacy
    from fedsim.federation.flower.fednova import FedNova as FedNova
    from fedsim.federation.flower.scaffold import Scaffold as Scaffold
    from fedsim.federation.rules import Batch as Batch
    from fedsim.federation.rules import ClientRule as ClientRule
    from fedsim.federation.rules import Turn as Turn
    from fedsim.models.neural.shap.shap_values import shap_values as shap_values
    from fedsim.models.settings import Optimizer as Optimizer
    from fedsim.privacy.settings import Privacy as Privacy
    from fedsim.report.build import write_report as write_report
    from fedsim.report.sharing import share as share
    from fedsim.results import Run as Run
    from fedsim.results import load as load
    from fedsim.settings.experiment import Experiment as Experiment
    from fedsim.settings.plugins import Plugin as Plugin
    from fedsim.study.run import run as run
    from fedsim.study.sweep import run_all as run_all

# Loaded on first use: torch alone takes seconds to import, and a mistake in the settings should not wait.
_HOMES = {
    "Arrays": "data.arrays",
    "CentralPrivacy": "federation.flower.central_dp",
    "Batch": "federation.rules",
    "ClientRule": "federation.rules",
    "Experiment": "settings.experiment",
    "Explain": "explain.settings",
    "FedNova": "federation.flower.fednova",
    "FedsimError": "errors",
    "Optimizer": "models.settings",
    "Plugin": "settings.plugins",
    "Privacy": "privacy.settings",
    "Run": "results",
    "Scaffold": "federation.flower.scaffold",
    "Table": "data.table",
    "Turn": "federation.rules",
    "compose": "cli",
    "load": "results",
    "run": "study.run",
    "run_all": "study.sweep",
    "shap_values": "models.neural.shap.shap_values",
    "share": "report.sharing",
    "write_report": "report.build",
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
