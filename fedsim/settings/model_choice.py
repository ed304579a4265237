"""Which model a study gets, from its data, its privacy and the run that its start weights come from."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import StoreError
from fedsim.models.neural.family import NETWORKS
from fedsim.settings.defaults import default_model
from fedsim.settings.experiment import Experiment
from fedsim.settings.families import family_class
from fedsim.settings.plugins import BUILT_IN, Plugin
from fedsim.store.files import read_json
from fedsim.store.folder import check_if_stored
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from fedsim.data.dataset import Dataset


def chosen_model(experiment: Experiment, dataset: "Dataset", notices: list[str]) -> Plugin:
    """Choose the federated model, and add a notice where that may surprise."""
    model, privacy = Plugin.of(experiment.model), experiment.privacy
    arguments = {key: value for key, value in model.arguments.items() if not is_auto(value)}
    stored = start_model(experiment)
    if stored and model.target == "whitened" and stored.target == "scattering":
        notices.append("The start weights are those of model=scattering, which takes the place of whitened.")
        return Plugin("scattering", **{**stored.arguments, **arguments})
    if privacy.enabled and (substitute := family_class(model).under_privacy):
        target, notice = substitute
        notices.append(notice)
        return Plugin(target)
    if not is_auto(model.target):
        return Plugin(model.target, **arguments)

    is_plain_table = dataset.kind == "table" and not arguments
    usual = default_model(dataset.name, False, "near_linear" if is_plain_table else "mlp")
    # The other families refuse some keys before the model is chosen, so the user has to name them.
    if stored and stored.target in NETWORKS:
        if stored.target != usual:
            notices.append(f"The start weights are those of model={stored.target}, so the study trains that.")
        return Plugin(stored.target, **{**stored.arguments, **arguments})
    # One start must fit all models, so with one the federated model cannot be another than the central.
    if experiment.start or not privacy.enabled:
        return Plugin(usual, **arguments)

    clips_examples = privacy.unit == "record"
    if clips_examples and is_plain_table:
        target = "centred_logistic"
    else:
        target = default_model(dataset.name, clips_examples)
    if target != usual:
        notices.append(
            f"Under privacy the federated model is {target}, for which the private defaults are made, and "
            f"not {usual}. The central and local-only models stay {usual}. Give model=NAME to choose one for "
            "all."
        )
    return Plugin(target, **arguments)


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
