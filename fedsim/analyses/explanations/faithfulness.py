"""Tests one fold's explanations against their own models, and against models with random weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.explainer import POOLED, FoldExplainer, FoldExplanations
from fedsim.data.encoding.unscaled import Unscaled
from fedsim.explain.faithfulness import (
    CURVES,
    ORDERS,
    Deleter,
    deleted_shares,
    gains_over_chance,
    occlusion_blocks,
    rank_distance,
)
from fedsim.stats.comparisons import FEDERATED_LOCAL, PERSONAL_LOCAL, WITHOUT_NOISE
from fedsim.training.controls import Controls
from fedsim.training.encode import EncodedFold
from fedsim.training.train import Trainings
from fedsim.types import FEDERATED, PERSONAL, UNCLIPPED, ArrayDict, ModelId

_MOST_ROWS = 200
_DRAWS = {"table": (4, 16), "array": (2, 2), "image": (2, 2)}
"""Background rows that replace a row's features: for the curves, and for occlusion."""
_INPUTS_AT_ONCE = 256
_TIMED_AS = "faithfulness"


@dataclass(frozen=True)
class _Explained:
    """One training's explanations of some rows. `weights` has one entry, or one for each client."""

    scenario: str
    model: ModelId
    weights: Sequence[ArrayDict]
    values: np.ndarray
    replicate: int = 0

    @property
    def is_local(self) -> bool:
        return self.scenario in (FEDERATED_LOCAL, PERSONAL_LOCAL)


def add_faithfulness(
    explainer: FoldExplainer, explanations: FoldExplanations, trainings: Trainings, controls: Controls
) -> None:
    """Add the fold's curves and scores: of each scenario, and of the control without noise."""
    # The floors' retrainings have explained only some of the rows.
    available = explainer.sampled if explainer.settings.floors else explainer.explained
    chosen = np.sort(explainer.generator("faithfulness rows").permutation(len(available))[:_MOST_ROWS])
    places, shares = available[chosen], deleted_shares(len(explanations.features))
    units = explainer.dataset.unit_ids[explainer.positions[places]]
    about = {"row_id": explainer.ids[places], "group": units}
    scores: dict[str, list[pd.DataFrame]] = {}
    mean_curves: dict[str, list[np.ndarray]] = {}
    for explained in _all_explained(explainer, explanations, available, trainings, controls):
        key = explainer.key(f"{explained.scenario}-curves{explained.replicate}", _TIMED_AS)
        values = explained.values[chosen]
        curves = explainer.workspace.jobs.once(key, partial(_curves, explainer, explained, places, values))
        by_row = pd.DataFrame(about | gains_over_chance(curves, shares) | {"randomisation": np.nan})
        if not explained.replicate and explained.scenario in explanations.scenarios:
            by_row["randomisation"] = _randomisation(explainer, explained, places, values)
        labels = {"scenario": explained.scenario, "replicate": explained.replicate}
        explanations.add("faithfulness_rows.parquet", by_row, **labels)
        scores.setdefault(explained.scenario, []).append(by_row)
        mean_curves.setdefault(explained.scenario, []).append(curves.reshape(len(curves), -1))

    points = pd.MultiIndex.from_product([ORDERS, CURVES, shares], names=["order", "curve", "share"])
    for scenario in explanations.scenarios:
        means = pd.concat(scores[scenario])[[*CURVES, "randomisation"]].mean()
        by_metric = pd.DataFrame({"metric": means.index, "value": means.array})
        explanations.add("faithfulness.csv", by_metric, scenario=scenario)
        curve = pd.DataFrame(np.concatenate(mean_curves[scenario]), columns=points).mean()
        explanations.add("faithfulness_curves.csv", curve.reset_index(name="value"), scenario=scenario)


def _all_explained(
    explainer: FoldExplainer,
    explanations: FoldExplanations,
    places: np.ndarray,
    trainings: Trainings,
    controls: Controls,
) -> list[_Explained]:
    """List each scenario's reported model, and the floors' retrainings that tell what privacy does."""
    federated = [training.weights for training in trainings[FEDERATED]]
    personal = [by_seed[0].weights for model, by_seed in trainings.items() if model.kind == PERSONAL.kind]
    models = {FEDERATED_LOCAL: (FEDERATED, federated[:1]), PERSONAL_LOCAL: (FEDERATED, personal)}
    models |= {
        POOLED[model]: (model, [trainings[model][0].weights]) for model in POOLED if model in trainings
    }
    listed = [
        _Explained(scenario, *models[scenario], values.at(places))
        for scenario, values in explanations.scenarios.items()
    ]
    by_seed = explanations.by_seed
    if FEDERATED in by_seed and not explainer.federated.seedless:
        listed += [
            _Explained(POOLED[FEDERATED], FEDERATED, [federated[seed]], by_seed[FEDERATED][seed], seed)
            for seed in range(1, len(federated))
        ]
    return listed + [
        _Explained(WITHOUT_NOISE, UNCLIPPED, [controls.weights[UNCLIPPED][seed]], values, seed)
        for seed, values in enumerate(by_seed.get(UNCLIPPED, ()))
    ]


def _curves(
    explainer: FoldExplainer, explained: _Explained, places: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Compute the rows' curves. A local explanation's features are replaced from its client's own rows.

    The draws depend on the fold and the replicate alone, so runs that differ in ε are compared alike.
    """
    encoded, dataset = explainer.encodings[explained.model], explainer.dataset
    rows = explainer.test_rows(explained.model)
    generator = explainer.generator(_TIMED_AS, explained.replicate)
    owners = explainer.clients[places]
    pools = [
        np.flatnonzero(explainer.clients == owner) if explained.is_local else explainer.background
        for owner in owners
    ]
    for_curves = _DRAWS[dataset.kind][0]
    drawn = np.stack([generator.choice(pool, sum(_DRAWS[dataset.kind])) for pool in pools])
    used, draws = np.unique(drawn, return_inverse=True)
    feature_of_input = _feature_of_input(encoded)
    by_cell = feature_of_input is None
    if feature_of_input is None:  # Each cell then stands as its row's position, until it is encoded.
        feature_of_input = np.arange(len(dataset.features))
        x, background = (
            np.tile(explainer.positions[part, None], len(dataset.features)) for part in (places, used)
        )
    else:
        x, background = np.asarray(rows.x[places]), np.asarray(rows.x[used])
    targets = encoded.task.explained_index(rows.y[places])
    models = owners if explained.scenario == PERSONAL_LOCAL else np.zeros_like(owners)

    def predict(inputs: np.ndarray, sources: np.ndarray) -> np.ndarray:
        outputs = np.empty(len(inputs))
        if by_cell:
            inputs = _encoded_cells(encoded, x[sources, 0], inputs)
        for number in np.unique(models[sources]):
            part = models[sources] == number if explained.scenario == PERSONAL_LOCAL else slice(None)
            by_output = encoded.task.explained(encoded.model.outputs(explained.weights[number], inputs[part]))
            outputs[part] = by_output[np.arange(len(by_output)), targets[sources[part]]]
        return outputs

    blocks = occlusion_blocks(len(dataset.features), dataset.image_shape)
    replacements, occluders = np.hsplit(draws.reshape(drawn.shape), [for_curves])
    deleter = Deleter(predict, x, background, replacements, occluders, feature_of_input, blocks)
    with np.errstate(invalid="ignore", over="ignore"):  # Noise may have destroyed the model.
        return deleter.curves(values, generator)


def _feature_of_input(encoded: EncodedFold) -> np.ndarray | None:
    """Number each model input by its feature, in a row's shape. A site's has none, and gets -1.

    None if an input is computed from several features, as a formula's `I(weight / height)` is.
    """
    encoder, numbers = encoded.encoder, np.arange(len(encoded.design.dataset.features))
    if isinstance(encoder, Unscaled):
        return encoder.from_columns(numbers)
    if encoded.design.dataset.kind != "table":
        return numbers.reshape(encoder.input_shape)
    [inputs], parts = encoder.input_shape, []
    for first in range(0, inputs, _INPUTS_AT_ONCE):
        belongs = encoder.to_columns(np.eye(min(_INPUTS_AT_ONCE, inputs - first), inputs, first)) > 0
        if belongs.sum(axis=1).max() > 1:
            return None
        parts.append(np.where(belongs.any(axis=1), belongs.argmax(axis=1), -1))
    return np.concatenate(parts)


def _encoded_cells(encoded: EncodedFold, positions: np.ndarray, cells_from: np.ndarray) -> np.ndarray:
    """Encode the table's rows at `positions`, with each feature's cell from the row in `cells_from`."""
    dataset = encoded.design.dataset
    rows = dataset.take(positions).reset_index(drop=True)
    for name, sources in zip(dataset.features, cells_from.T, strict=True):
        rows[name] = dataset.rows[name].array.take(sources)
    return encoded.encoder.encode(rows)


def _randomisation(
    explainer: FoldExplainer, explained: _Explained, places: np.ndarray, values: np.ndarray
) -> np.ndarray | float:
    """Measure how far the explanations move when a network's trained weights are drawn at random."""
    model, label = explainer.encodings[explained.model].model, f"{explained.scenario}-random"
    if not hasattr(model, "randomised"):  # The other families' SHAP values are exact.
        return np.nan
    weights = [
        model.randomised(trained, explainer.generator("random weights")) for trained in explained.weights
    ]
    if explained.scenario == PERSONAL_LOCAL:
        of_random = explainer.personal(label, weights, places, _TIMED_AS)
    elif explained.is_local:
        of_random = explainer.local(label, weights[0], places, timed_as=_TIMED_AS)
    else:
        of_random = explainer.pooled(label, explained.model, weights[0], places, _TIMED_AS)
    return rank_distance(values, of_random.values)
