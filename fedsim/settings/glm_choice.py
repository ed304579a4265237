"""The settings that make a study a GLM's, and those under which a private GLM cannot be fitted."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import SettingsError
from fedsim.keys import conflicting_keys
from fedsim.models.glm.family import Glm
from fedsim.models.recipes import WITHOUT_LOCAL_STEPS
from fedsim.settings.client_options import GROUPS, NONE, given_option
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import Plugin
from fedsim.validation import is_auto

if TYPE_CHECKING:
    from fedsim.data.dataset import Dataset

_OWN_KEYS = ("formula", "site_effect", "missing")
_MOST_EQUATION_BYTES = 100_000_000
_WITHOUT_STEPS = {
    **WITHOUT_LOCAL_STEPS,
    "participation": 1.0,
    "dropout": 0.0,
    "stragglers": 0.0,
    "warmup": 0,
    "balance_classes": False,
    "start": None,
    "privacy.mechanism": "gaussian",
    "privacy.unit": "record",
    "privacy.clip": 1.0,
    "privacy.half_weight": 0,
    "privacy.noise_multiplier": None,
}
"""By key, the only value with which a private GLM is fitted from sums."""


def glm_arguments(model: Any) -> dict[str, Any]:
    """Give the GLM's arguments that were set. Empty for any other model."""
    plugin = Plugin.of(model)
    if plugin.target != "glm":
        return {}
    given = plugin.given_arguments
    return {key: value for key, value in given.items() if value is not None and key in Glm.arguments}


def with_implied_glm(experiment: Experiment) -> Experiment:
    """Choose `model=glm` for a formula, and move the equation of `start=model.json` into the model."""
    model, start = Plugin.of(experiment.model), Path(experiment.start or "").expanduser()
    has_own_key = any(model.given_arguments.get(key) for key in _OWN_KEYS)
    if is_auto(model.target) and (has_own_key or start.suffix.lower() == ".json"):
        experiment = replace(experiment, model=(model := Plugin("glm", **model.arguments)))
    if start.suffix.lower() != ".json":
        return experiment
    if model.target != "glm":
        raise SettingsError(f"start={start} is a GLM's equation, and cannot apply to model={model.name}.")
    given, content = glm_arguments(model), _read_equation(start)
    if fixed := [key for key in given if key == "formula" or experiment.rounds == 0]:
        raise SettingsError(f"model.{fixed[0]} cannot apply, since start={start} settles it. Leave it out.")
    arguments = {"formula": content["formula"], "equation": content}
    return replace(experiment, start=None, model=Plugin("glm", **given, **arguments))


def _read_equation(path: Path) -> dict[str, Any]:
    """Read and check the entries of a model.json that a prediction needs."""
    from fedsim.models.glm.equation import FOR_READERS, Equation  # It imports pandas.

    try:
        if path.stat().st_size > _MOST_EQUATION_BYTES:
            raise ValueError(f"it is larger than the limit of {_MOST_EQUATION_BYTES:,} bytes")
        content = json.loads(path.read_bytes(), object_pairs_hook=_each_once)
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(
            f"Cannot read start={path} as JSON: {getattr(error, 'strerror', error)}."
        ) from None
    if not isinstance(content, dict) or "encoder" in content:
        raise SettingsError(f"start={path} is no equation. Name a run's model.json, or a .safetensors file.")
    content = {key: value for key, value in content.items() if key not in FOR_READERS}
    Equation.of(content, f"start={path}")
    return content


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, and refuse a name that it has twice, of which Python would keep the last."""
    entries: dict[str, Any] = {}
    for name, value in pairs:
        if name in entries:
            raise ValueError(f"it has '{name}' twice")
        entries[name] = value
    return entries


def table_keys(model: Any, keys: dict[str, Any]) -> dict[str, Any]:
    """Give the `features` and `categories` of a table with these `keys`, as a GLM's formula has them."""
    if not (arguments := glm_arguments(model)).get("formula"):
        return {}
    from fedsim.data.formula import parse_formula  # These import pandas.
    from fedsim.data.tables.cells import as_list, as_text, canonical
    from fedsim.models.glm.equation import Equation

    formula = parse_formula(arguments["formula"])
    chosen = {canonical(as_text(name)): name for name in as_list(keys.get("features"))}
    used = {canonical(name): name for name in formula.columns}
    if chosen and (odd := [(used | chosen)[name] for name in sorted(chosen.keys() ^ used.keys())]):
        raise SettingsError(
            f"'{odd[0]}' is in only one of model.formula and dataset.features. Leave the second out."
        )
    for role in ("target", "event", "client_column", "group_column", "time_column", "drop"):
        for name in as_list(keys.get(role)):
            if canonical(as_text(name)) in used:
                why = (
                    " Each site has an intercept by default (model.site_effect)."
                    if role == "client_column"
                    else ""
                )
                raise SettingsError(f"model.formula cannot use '{name}', which is in dataset.{role}.{why}")
    categories = formula.categories
    if equation := arguments.get("equation"):
        categories = list(Equation.of(equation, "model.equation").levels)
    return {
        "features": formula.columns,
        "categories": [*as_list(keys.get("categories")), *categories] or None,
    }


def why_no_private_glm(experiment: Experiment, dataset: "Dataset") -> str:
    """Name what keeps a GLM from being fitted by noised sums; empty if nothing does."""
    if experiment.rounds == 0:
        return ""
    if dataset.task.model_arguments.get("n_classes", 2) > 2:
        return "an outcome of more than two classes"
    if getattr(dataset.task, "causes", 1) > 1:
        return "competing events"
    if experiment.privacy.audit:
        return "privacy.audit"
    for key, value in conflicting_keys(experiment, _WITHOUT_STEPS).items():
        return f"{key}={value}"
    if (strategy := Plugin.of(experiment.strategy)) != Plugin(Experiment.strategy):
        return f"strategy={strategy.name}"
    for group in GROUPS:
        if (part := given_option(experiment, group)).target != NONE:
            return f"{group}={part.name}"
    return ""


def private_glm(experiment: Experiment, dataset: "Dataset", notices: list[str]) -> Plugin:
    """Choose the federated model of a private study with `model=glm`, and refuse keys that cannot apply."""
    given = glm_arguments(experiment.model)
    if not (why := why_no_private_glm(experiment, dataset)):
        if given.get("missing", "complete") != "complete":
            raise SettingsError(
                f"model.missing={given['missing']} cannot apply under privacy, where a GLM takes the "
                "complete rows. Leave it out."
            )
        if given.get("l2"):
            notices.append(
                "model.l2 applies only to the central and local-only models: the private one has none."
            )
        return Plugin("glm", **given)
    if own := [key for key in _OWN_KEYS if key in given]:
        raise SettingsError(
            f"model.{own[0]} needs the private GLM, which cannot be fitted with {why}. It takes Gaussian "
            "noise on all clients' sums, for two classes, a number or one kind of event."
        )
    notices.append(
        f"The private GLM cannot be fitted with {why}, so the federated model is centred_logistic, which "
        "predicts and has no coefficients. The central and local-only models stay GLMs."
    )
    return Plugin("centred_logistic")
