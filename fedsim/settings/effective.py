"""Settings that others override or leave without effect: the values that count, and what the user is told."""

import math
from dataclasses import replace
from typing import Any

from fedsim.explain.settings import Explain
from fedsim.models.settings import Optimizer
from fedsim.privacy.settings import ADAPTIVE, Privacy
from fedsim.settings.experiment import Experiment, ResolvedExperiment
from fedsim.validation import is_auto

DEFAULT_EPSILON = 10.0


def effective_privacy(privacy: Privacy, summed: bool, notices: list[str]) -> Privacy:
    if not privacy.enabled:
        # Exact sums can be masked without any noise.
        masked = summed and privacy.trust == "secagg"
        kept = Privacy(trust="secagg", colluding=privacy.colluding) if masked else Privacy()
        if is_auto(privacy.mechanism) and privacy != kept:
            notices.append(
                "The privacy settings have no effect until privacy.epsilon or a mechanism is given."
            )
        return replace(kept, mechanism="none")
    epsilon = DEFAULT_EPSILON if privacy.epsilon is None else privacy.epsilon
    privacy = replace(
        privacy,
        mechanism="gaussian" if is_auto(privacy.mechanism) else privacy.mechanism,
        epsilon=epsilon,
        colluding=privacy.colluding if privacy.trust == "secagg" else 0,
        quantile=privacy.quantile if privacy.clip == ADAPTIVE and privacy.noisy else Privacy.quantile,
        neighbours=privacy.neighbours if privacy.unit == "record" else "replace",
        half_weight=privacy.half_weight if (privacy.unit, privacy.trust) == ("record", "local") else 0,
    )
    if privacy.noise_multiplier is not None:
        return replace(privacy, epsilon=None, accounting="tight")
    if epsilon == math.inf:
        return replace(privacy, mechanism="gaussian", clip=1.0, accounting="tight")
    return privacy


def under_privacy(resolved: ResolvedExperiment, given: Experiment, notices: list[str]) -> ResolvedExperiment:
    privacy = resolved.privacy
    if resolved.patience is not None:
        notices.append(
            f"Privacy turns patience off, since stopping would depend on private rows: all {resolved.rounds} "
            "rounds run."
        )
        resolved = replace(resolved, patience=None)
    if privacy.unit == "record" and privacy.trust != "local":
        if resolved.local_epochs != 1 or resolved.optimizer.batch_size is not None:
            notices.append(
                f"Under privacy.trust={privacy.trust} a client sends one gradient sum over all its rows a "
                "round, so local_epochs and optimizer.batch_size do not apply to the federated model."
            )
        resolved = replace(resolved, local_epochs=1, optimizer=replace(resolved.optimizer, batch_size=None))
        if not resolved.optimizer.keep_state:
            notices.append(
                f"optimizer.keep_state has no effect under privacy.trust={privacy.trust}: the server holds "
                "the only optimizer."
            )
            resolved = replace(resolved, optimizer=replace(resolved.optimizer, keep_state=True))
    if given.privacy.colluding and privacy.trust != "secagg":
        notices.append("privacy.colluding has no effect without privacy.trust=secagg.")
    if not is_auto(given.privacy.quantile) and given.privacy.clip != ADAPTIVE:
        notices.append("privacy.quantile has no effect without privacy.clip=adaptive.")
    if given.privacy.neighbours != privacy.neighbours:
        notices.append(
            "privacy.neighbours has no effect with privacy.unit=client, where privacy.trust decides."
        )
    if not is_auto(given.privacy.half_weight) and given.privacy.half_weight != privacy.half_weight:
        notices.append("privacy.half_weight has no effect without privacy.trust=local and unit=record.")
    if given.privacy.epsilon is not None and privacy.epsilon is None:
        notices.append("privacy.noise_multiplier takes the place of privacy.epsilon.")
    return resolved


def without_idle_settings(experiment: ResolvedExperiment, notices: list[str]) -> ResolvedExperiment:
    """So that studies which differ only in a setting without effect are one run."""
    changes: dict[str, Any] = {}
    if experiment.participation == 1:
        changes["sampling"] = "turn"
    if experiment.patience is None:
        changes["stop_on"] = "validation"
    elif experiment.validation and experiment.stop_on == "validation":
        notices.append(
            "validation has no effect, since patience already holds a tenth of the training rows out, and "
            "those get the validation scores. For your share, add patience=null."
        )
        changes["validation"] = 0.0
    if experiment.explain and not experiment.explain.floors:
        changes["explain"] = replace(experiment.explain, seeds=Explain.seeds)
    optimizer: Optimizer = experiment.optimizer
    if optimizer.name == "adam" and optimizer.momentum:
        notices.append("optimizer.momentum has no effect with Adam.")
        changes["optimizer"] = replace(optimizer, momentum=0.0)
    return replace(experiment, **changes)
