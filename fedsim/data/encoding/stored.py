"""Making an encoder again from the JSON that is stored with a model."""

from collections.abc import Mapping
from typing import Any

from fedsim.data.dataset import Encoder
from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.data.encoding.images import ImageEncoder
from fedsim.data.encoding.table_encoder import Hashed, OneHot, Scaled, Stepped, TableEncoder
from fedsim.data.encoding.unscaled import Unscaled
from fedsim.data.tables.cells import Column

_PARTS: dict[str, Any] = {"Scaled": Scaled, "OneHot": OneHot, "Hashed": Hashed, "Stepped": Stepped}


def encoder_from_json(stored: Mapping[str, Any]) -> Encoder:
    """Rebuild the encoder that a run stored."""
    if stored["kind"] == "image":
        return ImageEncoder(**{key: value for key, value in stored.items() if key != "kind"})
    if stored["kind"] == "unscaled":
        return Unscaled(tuple(stored["input_shape"]), stored["dtype"])
    parts = []
    for part in stored["parts"]:
        fields = {key: tuple(value) if key == "levels" else value for key, value in part.items()}
        parts.append(_PARTS[str(fields.pop("part"))](**{**fields, "column": Column(**part["column"])}))
    if stored["kind"] == "glm":
        return GlmEncoder(tuple(parts), **{key: stored[key] for key in stored.keys() - {"kind", "parts"}})
    return TableEncoder(tuple(parts), tuple(stored.get("centre", ())), stored.get("gain", 1.0))
