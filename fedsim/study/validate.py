"""The checks that need neither the data nor torch, which take seconds to load."""

import os
import tempfile
from pathlib import Path

from fedsim.errors import SettingsError, StoreError
from fedsim.explain.settings import built_in_method
from fedsim.settings import client_options
from fedsim.settings.experiment import Experiment
from fedsim.settings.families import check_arguments, refuse_idle_keys
from fedsim.settings.glm_choice import with_implied_glm
from fedsim.settings.one_split import refuse_without_rows
from fedsim.settings.parts import partitioner_of
from fedsim.settings.plugins import Plugin
from fedsim.settings.resolve import chosen_partition, named_hooks
from fedsim.store.folder import check_if_stored
from fedsim.study.identity import start_digest
from fedsim.validation import is_auto


def check_settings(experiment: Experiment) -> Experiment:
    """Refuse settings that are wrong whatever the data, and return them with the model that they imply."""
    if not isinstance(experiment, Experiment):
        raise SettingsError(f"Give a fedsim.Experiment, or what fedsim.compose returns, not {experiment!r}.")
    experiment = with_implied_glm(experiment)
    refuse_without_rows(experiment)
    if experiment.explain and experiment.explain.private_importance and not experiment.privacy.enabled:
        raise SettingsError(
            "explain.private_importance is paid from the privacy budget: give privacy.epsilon."
        )
    if experiment.privacy.audit and not experiment.privacy.enabled:
        raise SettingsError(
            "privacy.audit tests a stated ε, and this study has none. Give privacy.epsilon; with "
            "privacy.epsilon=inf the audit attacks a model without noise."
        )
    partitioner_of(chosen_partition(experiment, False, []))
    model = Plugin.of(experiment.model)
    if is_auto(model.target) or model.is_built_in("model"):
        check_arguments(model)
    model.find("model")
    refuse_idle_keys(experiment)
    for group in client_options.GROUPS:
        client_options.checked_option(experiment, group)
    for hook in named_hooks(experiment.hooks).values():
        hook.find("hook")
    if experiment.explain and not built_in_method(experiment.explain):
        if experiment.explain.private_importance:
            raise SettingsError(
                "explain.private_importance releases fedsim's own SHAP values, and not those of the "
                "explainer in explain.method. Leave one of the two out."
            )
        Plugin.of(experiment.explain.method).find("explainer")
    if experiment.on_round is not None:
        Plugin.of(experiment.on_round).find("on_round")
    if start_digest(experiment.start):
        check_if_stored(Path(str(experiment.start)).expanduser())
    _require_writable(Path(experiment.output).expanduser())
    if experiment.engine == "ray":
        from fedsim.federation.flower.ray_session import check_ray

        check_ray(experiment.ray_address)
    if experiment.strategy != Experiment.strategy:
        from fedsim.federation.flower.refusals import screen_strategy

        screen_strategy(Plugin.of(experiment.strategy), experiment.privacy)
    return experiment


def _require_writable(output: Path) -> None:
    """Refuse an output folder that cannot be written."""
    nearest = next(folder for folder in (output, *output.absolute().parents) if os.path.lexists(folder))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise StoreError(
            f"Cannot write to the output folder {output} ({nearest}: {error.strerror}). Choose another with "
            "output=FOLDER."
        ) from None
