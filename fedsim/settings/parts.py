"""From plug-ins to the parts that a study uses: its data set, and its callables."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fedsim.errors import DataError, SettingsError
from fedsim.partition.flower_datasets import FlowerPartitioner, is_flower_partitioner
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.settings.experiment import Experiment
from fedsim.settings.glm_choice import table_keys
from fedsim.settings.model_choice import start_model
from fedsim.settings.plugins import Plugin
from fedsim.settings.resolve import chosen_plugin
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from fedsim.data.dataset import Dataset


def load_dataset(experiment: Experiment) -> tuple[Plugin, "Dataset", list[str]]:
    """Load the data set, and return its plug-in with all arguments, its rows, and notices."""
    notices: list[str] = []
    source = chosen_plugin(experiment.dataset, "dataset", "breast_cancer", notices)
    loader = source.load("dataset")
    if callable(loader):
        with seeded_globals(generator(experiment.seed, "making the data set")):
            loader = source.call("dataset")
    if hasattr(loader, "__getitem__"):
        from fedsim.data.torch_data import TorchData, torch_parts  # It imports pandas.

        loader = TorchData(parts) if (parts := torch_parts(loader)) else loader
    if not hasattr(loader, "load"):
        raise SettingsError(
            f"The dataset {source.name} is not a data set. Give a built-in's name, fedsim.Table(frame, "
            "target=...), fedsim.Arrays(x, y), a torch Dataset, or a function that returns one of these."
        )
    return source, _loaded(loader, experiment), notices


def _loaded(loader: Any, experiment: Experiment) -> "Dataset":
    """Load a data set. A GLM's formula decides which of a table's columns are read, and how."""
    model = (start_model(experiment) if experiment.rounds == 0 else None) or experiment.model
    from_formula = table_keys(model, vars(loader)) if getattr(loader, "name", "") == "table" else {}
    loader = replace(loader, **from_formula) if from_formula else loader
    try:
        return loader.load(experiment.seed, None if is_auto(experiment.clients) else experiment.clients)  # type: ignore[no-any-return]
    except DataError as error:
        if from_formula and "(dataset.features)" in str(error):
            raise DataError(str(error).replace("(dataset.features)", "(model.formula)")) from None
        raise


def partitioner_of(plugin: Plugin) -> Any:
    """Build the partitioner that a plug-in names, wrapping one of Flower Datasets."""
    target = plugin.load("partition")
    if not is_flower_partitioner(target):
        return callable_part(plugin, "partition", "(labels, splits, sites, clients, generator)")
    # Such a partitioner takes one data set only, so each fold gets a new one.
    make = partial(plugin.call, "partition") if isinstance(target, type) else lambda **_: deepcopy(target)
    return FlowerPartitioner(plugin.name, make)


def callable_part(plugin: Plugin, group: str, interface: str) -> Any:
    """Build a plug-in, and refuse it if the result cannot be called."""
    part = plugin.instance(group)
    if not callable(part):
        raise SettingsError(
            f"The {group} {plugin.name} has the wrong interface: it needs __call__{interface}."
        )
    return part
