"""Studies whose rows all have one split: `folds=0` tests none, and `rounds=0` trains on none."""

from dataclasses import replace
from typing import Any

from fedsim.errors import SettingsError
from fedsim.keys import conflicting_keys
from fedsim.models.recipes import WITHOUT_LOCAL_STEPS
from fedsim.settings.client_options import GROUPS, NONE, given_option
from fedsim.settings.experiment import Experiment, ResolvedExperiment
from fedsim.settings.families import family_class
from fedsim.settings.glm_choice import glm_arguments
from fedsim.settings.plugins import Plugin
from fedsim.validation import is_auto

_NEED_BOTH: dict[str, Any] = {
    "split": "random",
    "patience": None,
    "validation": 0,
    "target_score": None,
    "on_round": None,
}
"""By key, the only value that a study with one split can have."""
_NEED_TRAINING: dict[str, Any] = {
    **dict.fromkeys(WITHOUT_LOCAL_STEPS, "auto"),
    "folds": 1,
    "central_epochs": 0,
    "alone": False,
    "warmup": 0,
    "participation": 1,
    "dropout": 0,
    "stragglers": 0,
}
_EXPLAINS_TRAINING = {"explain.floors": False, "explain.every": None, "explain.private_importance": False}


def refuse_without_rows(experiment: Experiment) -> None:
    """Refuse a key that needs the test rows that `folds=0` lacks, or the training that `rounds=0` lacks."""
    if 0 not in (experiment.folds, experiment.rounds):
        return
    scores = experiment.rounds == 0
    if scores and not (experiment.start or glm_arguments(experiment.model).get("equation")):
        raise SettingsError(
            "rounds=0 scores a stored model, and needs start: a model.json, or a run's weights."
        )
    only_values = _NEED_BOTH | (_NEED_TRAINING if scores else {})
    if scores and experiment.explain:
        only_values |= _EXPLAINS_TRAINING
    refused = list(conflicting_keys(experiment, only_values))
    groups = GROUPS if scores else ("personal",)
    refused += [group for group in groups if given_option(experiment, group).target != NONE]
    if scores and Plugin.of(experiment.strategy).name != Plugin.of(Experiment.strategy).name:
        refused.append("strategy")
    if experiment.hooks:
        refused.append("hooks")
    if experiment.privacy.audit:
        refused.append("privacy.audit")
    if refused:
        lack = "rounds=0, where nothing trains" if scores else "folds=0, where no row is tested"
        raise SettingsError(f"{refused[0]} cannot apply with {lack}. Leave it out.")


def for_one_split(resolved: ResolvedExperiment, given: Experiment, notices: list[str]) -> ResolvedExperiment:
    """Turn off what "auto" chose, and such a study cannot have."""
    if not resolved.rounds:
        faithfulness = given.explain is not None and given.explain.faithfulness is True
        explain = resolved.explain and replace(resolved.explain, floors=False, faithfulness=faithfulness)
        changes = {"folds": 1, "central_epochs": 0, "alone": False, "participation": 1.0}
        return replace(resolved, patience=None, explain=explain, **changes)  # type: ignore[arg-type]
    if resolved.folds:
        return resolved
    if resolved.explain:
        notices.append("With folds=0 no row is tested, so none is explained.")
    if family_class(resolved.model).has_coefficients:  # The central and the clients' fits stand beside them.
        return replace(resolved, patience=None, explain=None)
    if given.alone is True or (not is_auto(given.central_epochs) and given.central_epochs):
        notices.append(
            "With folds=0 only the federated model trains: alone and central_epochs have no effect."
        )
    return replace(resolved, patience=None, explain=None, alone=False, central_epochs=0)
