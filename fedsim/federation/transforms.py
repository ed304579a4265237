"""The ordered steps between a client's training and its message."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.federation.attacks import Tamper
from fedsim.federation.compression import Compress
from fedsim.privacy.steps import AddNoise, ClientSteps
from fedsim.settings.client_options import built_option
from fedsim.settings.experiment import ResolvedExperiment
from fedsim.types import ArrayDict, Sender, Transform


def ordered_transforms(experiment: ResolvedExperiment, privacy: ClientSteps) -> tuple[Transform, ...]:
    """Those that the settings ask for, around privacy's own. The plan refuses an unsafe order.

    After the noise, an attack is not held back by the client's own clip, and neither it nor a compressor's
    error can reveal anything more.
    """
    attack, compress = built_option(experiment.attack, "attack"), compression_of(experiment)
    tamper = Tamper(attack) if hasattr(attack, "update") else None
    return (*privacy.transforms, *(each for each in (tamper, compress) if each))


def compression_of(experiment: ResolvedExperiment) -> Compress | None:
    plugin = experiment.compression
    compressor = built_option(plugin, "compression")
    return None if compressor is None else Compress(compressor, plugin.arguments["error_feedback"])


def transformed(
    transforms: Sequence[Transform],
    update: ArrayDict,
    data: LocalData,
    server_round: int,
    states: dict[int, ArrayDict],
) -> ArrayDict:
    """`states` holds each transform's own by its place, and is brought up to date."""
    for place, transform in enumerate(transforms):
        state = states.setdefault(place, {})
        # No other transform can draw the noise again.
        prefix = "" if isinstance(transform, AddNoise) else f"transform {place} "
        draws = partial(_draws, data, server_round, prefix)
        update = transform(update, Sender(data.client, server_round, draws, state))
    return update


def _draws(data: LocalData, server_round: int, prefix: str, purpose: str) -> np.random.Generator:
    return data.draws(prefix + purpose, server_round)
