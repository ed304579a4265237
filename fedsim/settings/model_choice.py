"""Which model a study gets, from its data, its privacy and the run that its start weights come from."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import SettingsError, StoreError
from fedsim.models.neural.family import NETWORKS
from fedsim.models.recipes import PUBLISHED
from fedsim.settings.client_options import given_option
from fedsim.settings.defaults import default_model
from fedsim.settings.experiment import Experiment
from fedsim.settings.families import family_class, refuse_idle_keys
from fedsim.settings.glm_choice import glm_arguments, private_glm
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.store.files import read_json
from fedsim.store.folder import check_if_stored
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from fedsim.data.dataset import Dataset


def chosen_model(experiment: Experiment, dataset: "Dataset", notices: list[str]) -> Plugin:
    """Choose the federated model, and add a notice where that may surprise."""
    model, privacy = Plugin.of(experiment.model), experiment.privacy
    arguments = model.given_arguments
    stored = start_model(experiment)
    if stored and model.target == "whitened" and stored.target == "scattering":
        notices.append("The start weights are those of model=scattering, which takes the place of whitened.")
        return Plugin("scattering", **{**stored.arguments, **arguments})
    if stored and experiment.rounds == 0 and (is_auto(model.target) or model.target == stored.target):
        for key, value in glm_arguments(model).items():
            if value != stored.arguments.get(key):
                raise SettingsError(f"model.{key} cannot apply, since the stored model settles it.")
        if is_auto(model.target):  # Only now is its family known.
            refuse_idle_keys(replace(experiment, model=stored))
        return stored
    if privacy.enabled and model.target == "glm":
        return private_glm(experiment, dataset, notices)
    if privacy.enabled and (substitute := family_class(model).under_privacy):
        target, notice = substitute
        notices.append(notice)
        return Plugin(target)
    if not is_auto(model.target):
        return Plugin(model.target, **arguments)

    usual = _usual_model(experiment, dataset, bool(arguments))
    # The other families refuse some keys before the model is chosen, so the user has to name them.
    if stored and stored.target in NETWORKS:
        if stored.target != usual:
            notices.append(f"The start weights are those of model={stored.target}, so the study trains that.")
        return Plugin(stored.target, **{**stored.arguments, **arguments})
    # One start must fit all models, so with one the federated model cannot be another than the central.
    clips_examples = privacy.enabled and privacy.unit == "record"
    if usual != "near_linear" or dataset.name in PUBLISHED or experiment.start or not clips_examples:
        return Plugin(usual, **arguments)
    notices.append(
        "Under privacy the federated model is centred_logistic, for which the private defaults are made, and "
        "not near_linear. The central and local-only models stay near_linear. Give model=NAME to choose one "
        "for all."
    )
    return Plugin("centred_logistic")


def _usual_model(experiment: Experiment, dataset: "Dataset", has_arguments: bool) -> str:
    """Name the model that `model=auto` stands for without privacy."""
    model = default_model(dataset.name, dataset.kind)
    # The two simplest have no widths, dropout or activation to set.
    if has_arguments and model in ("near_linear", "logistic"):
        return "mlp"
    # FedPer keeps the last layer at each client, and shares those below it.
    if model == "logistic" and given_option(experiment, "personal").target == "fedper":
        return "mlp"
    return model


def start_model(experiment: Experiment) -> Plugin | None:
    """Read the built-in model that a run stored beside the start weights; None if there is none."""
    if not experiment.start:
        return None
    file = Path(experiment.start).expanduser().with_suffix(".json")
    if not file.is_file():
        return None
    check_if_stored(file)
    try:
        about = read_json(file)
    except StoreError:  # Outside a run, a file of that name may be anything.
        return None
    name, arguments = about.get("model"), about.get("arguments")
    if isinstance(name, str) and name in BUILT_IN["model"] and isinstance(arguments, dict):
        return Plugin(name, **arguments)
    return None
