"""Writing a study's models and tables into its run folder."""

from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.analyses.analysis import Results
from fedsim.store.files import write_json, write_table
from fedsim.store.records import write_weights
from fedsim.study.identity import Identity
from fedsim.study.start_history import history_after
from fedsim.training.encode import EncodedFold
from fedsim.types import FEDERATED, ArrayDict, ModelId


def write_results(folder: Path, results: Results) -> dict[str, Any]:
    """Write the tables and the JSON files, and return what the summary gains."""
    for file, pieces in results.tables.items():
        write_table(folder / file, pd.concat(pieces, ignore_index=True))
    for file, content in (results.documents | {"privacy.json": results.privacy}).items():
        write_json(folder / file, content)
    return results.facts | {"warnings": results.warnings, "tables": sorted(results.tables)}


def record_history(results: Results, final: EncodedFold, run: Identity) -> None:
    """Note which rows an equation has seen: in model.json, or in the summary of a study that scores it."""
    if own_rows := final.design.start_history.own_rows:
        results.facts["apparent_rows"] = own_rows
    if "model.json" in results.documents and not final.design.dataset.at_sites:
        results.documents["model.json"]["history"] = history_after(final.design, final.fold, FEDERATED, run)


def write_model(
    folder: Path, model: ModelId, encoded: EncodedFold, weights: ArrayDict, run: Identity
) -> None:
    """Write a model's weights, and beside them what is needed to rebuild it."""
    fold = "all" if encoded.fold.index == encoded.design.experiment.folds else encoded.fold.index
    stem, plugin = folder / "models" / f"fold{fold}-{model.name}", encoded.plugin
    weights, digest = encoded.fitted | weights, ""
    if encoded.design.frozen_parts and (frozen := getattr(encoded.model, "frozen", None)):
        digest = frozen.stored_in(stem.parent)
        weights = {name: array for name, array in weights.items() if name not in frozen.weights}
    history = history_after(encoded.design, encoded.fold, model, run)
    write_weights(stem.with_suffix(".safetensors"), weights, frozen=digest, history=history)
    about = {
        "model": plugin.name if plugin.is_built_in("model") else f"the user's {plugin.name}",
        "arguments": run.settings["central_model" if encoded.baseline else "model"]["arguments"],
        "input_shape": encoded.encoder.input_shape,
        "encoder": encoded.encoder.to_json(),
        "task": encoded.task.to_json(),
    }
    write_json(stem.with_suffix(".json"), about)
