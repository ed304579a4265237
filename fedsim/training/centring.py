"""What the centred models take from the rows before they train."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fedsim.data.cache import data_folder
from fedsim.data.client_data import BoundedSum
from fedsim.data.dataset import Encoder, Release
from fedsim.data.encoding.centring import Moments, centre_table, table_sums, whiten
from fedsim.data.encoding.private_scaling import LIMIT
from fedsim.data.encoding.table_encoder import Scaled, Stepped, TableEncoder
from fedsim.settings.plugins import Plugin
from fedsim.training.design import Design
from fedsim.types import ArrayDict


@dataclass(frozen=True)
class Centring:
    """A model's encoder, the weights that are `fitted` before it trains, and a factor for each row's loss."""

    encoder: Encoder
    fitted: ArrayDict = field(default_factory=dict)
    loss_weight: float = 1.0


Releases = Callable[[Centring, BoundedSum], Release]
"""The releases of a sum over the rows, as a model with that centring takes them."""


def centre_whitened(
    design: Design, plugin: Plugin, encoder: Encoder, releases: Releases, rows: int
) -> Centring:
    from fedsim.models.neural.architectures.whitened import drawn_components

    drawings, channels, normalise = (plugin.arguments[key] for key in ("drawings", "channels", "normalise"))
    cache = data_folder() / "features"
    drawn = drawn_components(encoder.input_shape, drawings, channels, normalise, cache, design.workers)
    moments = Moments(min(int(plugin.arguments["components"]), drawn["fixed.0.axes"].shape[1]))
    centre, matrix = whiten(releases(Centring(encoder, drawn), moments), rows)
    return Centring(encoder, drawn | {"fixed.1.centre": centre, "fixed.1.matrix": matrix})


def centre_logistic(
    design: Design, plugin: Plugin, encoder: Encoder, releases: Releases, rows: int
) -> Centring:
    assert isinstance(encoder, TableEncoder)
    parts = tuple(
        replace(part, limit=min(part.limit, LIMIT)) if isinstance(part, Scaled) else part
        for part in encoder.parts
    )
    if plugin.target == "stumps":
        parts = tuple(
            Stepped(**vars(part)) if isinstance(part, Scaled) and part.column.kind != "yes/no" else part
            for part in parts
        )
    classes = design.dataset.task.model_arguments.get("n_classes", 0)
    sums = table_sums(len(parts), classes)
    found = centre_table(sums, releases(Centring(TableEncoder(parts)), sums), rows)
    logits = np.log(found.shares).astype(np.float32)
    fitted = {"0.bias": np.diff(logits) if classes == 2 else logits} if classes else {}
    return Centring(TableEncoder(parts, tuple(found.centre.tolist()), found.gain), fitted, found.loss_weight)
