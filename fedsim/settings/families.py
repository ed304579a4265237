"""Finding a model's family, and refusing the settings that the family cannot take."""

from typing import Any

from fedsim.errors import SettingsError, suggestion
from fedsim.explain.settings import Explain
from fedsim.keys import conflicting_keys
from fedsim.models.family import Family
from fedsim.models.neural.family import NETWORKS, Network
from fedsim.models.recipes import WITHOUT_LOCAL_STEPS
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import BUILT_IN, Plugin

_NO_STEPS = "its clients send sums over their rows, and take no steps of an optimizer"
_ALL_CLIENTS = "each round needs the sums of all clients"
_IDLE: dict[str, dict[str, Any]] = {
    _NO_STEPS: {**WITHOUT_LOCAL_STEPS, "optimizer.keep_state": True, "warmup": 0},
    _ALL_CLIENTS: {"participation": 1.0, "dropout": 0.0},
}
"""By reason, the only values of some keys that a family which learns from sums takes."""


def family_class(model: Any) -> type[Family]:
    """Find the family of a built-in model, or of a `Family` given as a class. Any other model is a network.

    It imports none of the user's code.
    """
    plugin = Plugin.of(model)
    if plugin.is_built_in("model"):
        return NETWORKS.get(plugin.target) or plugin.load("model")
    if isinstance(plugin.target, type) and issubclass(plugin.target, Family):
        return plugin.target
    return Network


def family_of(plugin: Plugin) -> Family:
    """Make a model's family, with the model's arguments."""
    kind = family_class(plugin)
    family: Family = kind(plugin) if issubclass(kind, Network) else plugin.call("model")
    return family


def learns_from_sums(experiment: Experiment) -> bool:
    """Return whether the model learns from exact sums.

    Under privacy each family has a recipe of its own instead.
    """
    return family_class(experiment.model).learns_from_sums and not experiment.privacy.enabled


def check_arguments(model: Plugin) -> None:
    """Check a built-in model's arguments. One that only another family has gets a notice later."""
    checks = {key: check for name in BUILT_IN["model"] for key, check in family_class(name).arguments.items()}
    checks |= family_class(model).arguments
    for name, value in model.given_arguments.items():
        if name not in checks:
            raise SettingsError(f"The built-in models have no argument '{name}'. {suggestion(name, checks)}")
        checks[name](f"model.{name}", value)


def check_input(model: Plugin, input_shape: tuple[int, ...], private: bool = False) -> None:
    """Refuse rows of a shape that the model cannot take."""
    family_class(model).check_input(model.name, input_shape, private)


def refuse_idle_keys(experiment: Experiment) -> None:
    """Refuse a key that would have no effect with the model's family."""
    model, family, explain = Plugin.of(experiment.model), family_class(experiment.model), experiment.explain
    if experiment.start and experiment.rounds != 0 and family.why_no_start:
        raise SettingsError(f"start cannot apply to model={model.name}, {family.why_no_start}. Leave it out.")
    for key in ("method", "samples"):
        if explain and family.has_exact_shap and (value := getattr(explain, key)) != getattr(Explain(), key):
            value = Plugin.of(value).name if key == "method" else value
            raise SettingsError(
                f"explain.{key}={value} cannot apply to model={model.name}, whose SHAP values are exact. "
                f"Leave explain.{key} out."
            )
    if not learns_from_sums(experiment):
        return
    for reason, only_values in _IDLE.items():
        for key, value in conflicting_keys(experiment, only_values).items():
            raise SettingsError(
                f"{key}={value} cannot apply to model={model.name}: {reason}. Leave "
                f"{key} out, or take a network, such as model=logistic or model=mlp."
            )
