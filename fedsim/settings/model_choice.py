"""Which model a study gets, from its data, its privacy and its start weights."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.settings.defaults import default_model
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import Plugin
from fedsim.store.records import read_weights
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from fedsim.data.dataset import Dataset


def chosen_model(experiment: Experiment, dataset: "Dataset", notices: list[str]) -> Plugin:
    model, privacy = Plugin.of(experiment.model), experiment.privacy
    arguments = {key: value for key, value in model.arguments.items() if not is_auto(value)}
    if model.target == "whitened" and experiment.start and _start_names(experiment) == {"head.weight"}:
        notices.append("The start weights are those of model=scattering, which takes the place of whitened.")
        return Plugin("scattering", **arguments)
    if model.target == "trees" and privacy.enabled:
        notices.append(
            "Under privacy the federated model is stumps: trees of one split each, at fixed cuts, since "
            "choosing splits would spend ε. The central and local-only models stay boosted trees, and the "
            "keys under `model` are theirs."
        )
        return Plugin("stumps")
    if not is_auto(model.target):
        return Plugin(model.target, **arguments)
    clips_examples = privacy.enabled and privacy.unit == "record"
    is_plain_table = dataset.kind == "table" and not arguments
    near_linear = is_plain_table and _may_have(experiment, 2)
    general = "near_linear" if near_linear else "mlp"
    usual = default_model(dataset.name, False, general)
    for_privacy = "mlp" if privacy.enabled and not experiment.start else general
    target = default_model(dataset.name, clips_examples, for_privacy)
    if clips_examples and is_plain_table and _may_have(experiment, 1):
        target = "centred_logistic"
    if target != usual:
        others = "" if experiment.start else f" The central and local-only models stay {usual}."
        notices.append(
            f"Under privacy the federated model is {target}, for which the private defaults are made, and "
            f"not {usual}.{others} Give model=NAME to choose one for all."
        )
    return Plugin(target, **arguments)


def _may_have(experiment: Experiment, layers: int) -> bool:
    """Whether the start weights, if there are any, are those of so many linear layers with no dropout."""
    names = {f"{2 * layer}.{name}" for layer in range(layers) for name in ("weight", "bias")}
    return not experiment.start or _start_names(experiment) == names


def _start_names(experiment: Experiment) -> set[str]:
    assert experiment.start
    return set(read_weights(Path(experiment.start).expanduser()))
