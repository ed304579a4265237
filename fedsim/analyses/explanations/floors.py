"""How far explanations move by chance alone, and how far each model's lie from its control's."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.explainer import (
    POOLED,
    FoldExplainer,
    FoldExplanations,
    GapAndFloor,
    Pair,
    importance,
)
from fedsim.explain.attributions import sample
from fedsim.settings.client_options import faults_of
from fedsim.settings.experiment import Experiment
from fedsim.stats import comparisons
from fedsim.stats.agreement import distance_parts, median_distance
from fedsim.stats.comparisons import CENTRAL_GAP, FEDERATED_LOCAL, FEDERATED_POOLED, LOCAL_GAP
from fedsim.stats.energy import floor_of
from fedsim.stats.verdict import PARTITIONS_PER_SEED
from fedsim.training.controls import Controls
from fedsim.training.train import Trainings
from fedsim.types import CENTRAL, CLIPPED, FEDERATED, IID, MATCHED, UNCLIPPED, WITHOUT, ArrayDict, ModelId


def add_floors(
    explainer: FoldExplainer, explanations: FoldExplanations, trainings: Trainings, controls: Controls
) -> None:
    """Measure how far explanations move by chance, and compare the scenarios and controls with that."""
    places, weights = explainer.sampled, trainings[FEDERATED][0].weights
    pooled = explanations.scenarios[FEDERATED_POOLED].at(places)
    again = explainer.pooled(f"{FEDERATED_POOLED}-again", FEDERATED, weights, places, "floors")
    explanations.add_agreement(comparisons.ESTIMATOR_FLOOR, places, [(again.values, pooled)])

    partitions = range(PARTITIONS_PER_SEED * explainer.settings.seeds)
    repartitioned = [(_repartitioned(explainer, weights, partition), pooled) for partition in partitions]
    explanations.add_agreement(comparisons.BACKGROUND_FLOOR, places, repartitioned)
    local = explanations.scenarios[FEDERATED_LOCAL].at(places)
    explanations.gaps[LOCAL_GAP] = _gap_and_floor([(local, pooled)], repartitioned)

    explanations.warnings += controls.warnings
    by_seed = {
        model: [training.weights for training in trainings[model]] for model in POOLED if model in trainings
    }
    explanations.by_seed = values = {
        model: [_replicate(explainer, explanations, model, *numbered) for numbered in enumerate(seed_weights)]
        for model, seed_weights in (by_seed | controls.weights).items()
    }
    if len(explanations.features) > 1:
        add_controls(explanations, values, explainer.design.experiment)
    for model in by_seed:
        for replicate, seed_values in enumerate(values[model]):
            rows = pd.DataFrame({"feature": explanations.features, "importance": importance(seed_values)})
            explanations.add("seed_importance.csv", rows, source=POOLED[model], replicate=replicate)

    federated, central = values[FEDERATED], values.get(CENTRAL)
    federated_floor = _cyclic_pairs(federated)
    floor = _cyclic_pairs(central) if central else federated_floor
    explanations.add_agreement(comparisons.SEED_FLOOR, places, floor)
    explanations.add_agreement(comparisons.FEDERATED_FLOOR, places, federated_floor)
    if central:
        explanations.gaps[CENTRAL_GAP] = _seed_gap(federated, central)


def random_partition(
    clients: np.ndarray, groups: np.ndarray | None, generator: np.random.Generator
) -> np.ndarray:
    """Assign the rows at random to clients of the same sizes. Grouped rows stay together."""
    if groups is None:
        return generator.permutation(clients)
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return generator.permutation(clients[first])[group]


def _repartitioned(explainer: FoldExplainer, weights: ArrayDict, partition: int) -> np.ndarray:
    """Explain the rows as `MF_DL` would if the clients differed by chance alone.

    Small clients have small backgrounds, which stray from the pooled one whatever the partition. A floor
    from two full-sized draws would blame that on heterogeneity, and be 0 where both hold the whole fold.
    """
    groups = explainer.dataset.groups
    groups = None if groups is None else groups[explainer.positions]
    owners = random_partition(explainer.clients, groups, explainer.generator("random partition", partition))
    backgrounds = []
    for owner in range(explainer.fold.cohorts.clients):
        owned = np.flatnonzero(owners == owner)
        draws = explainer.generator("random client's background", partition, owner)
        backgrounds.append(owned[sample(len(owned), explainer.settings.background, draws)])
    key = explainer.key(f"partition{partition}", "floors")
    return explainer.by_owner(key, FEDERATED, weights, explainer.sampled, owners, backgrounds).values


def _replicate(
    explainer: FoldExplainer,
    explanations: FoldExplanations,
    model: ModelId,
    replicate: int,
    weights: ArrayDict,
) -> np.ndarray:
    """Explain the floors' rows under one seed's model. The reported models have theirs already."""
    if model in POOLED and not replicate:
        return explanations.scenarios[POOLED[model]].at(explainer.sampled)
    label, timed_as = (POOLED[model], "floors") if model in POOLED else (model.name, "controls")
    explained = explainer.pooled(f"{label}-seed{replicate}", model, weights, explainer.sampled, timed_as)
    if not explained.finite.all():
        explanations.warnings.append(
            f"A retraining of the {model.kind_in_words} model has outputs that are not finite in fold "
            f"{explanations.index}. The floors and controls leave those rows out."
        )
    return explained.values


def _cyclic_pairs(by_seed: list[np.ndarray]) -> list[Pair]:
    """Pair each seed's explanations with the next seed's, and the last with the first."""
    return list(zip(by_seed, [*by_seed[1:], by_seed[0]], strict=True))


def _seed_gap(federated: list[np.ndarray], central: list[np.ndarray]) -> GapAndFloor:
    """Measure the gap between the federated and central models, and its floor, for each pair of seeds.

    Two models of one seed share their initial weights, so only those of different seeds are compared.
    """
    crossed = []
    for one, other in combinations(range(len(central)), 2):
        crossed += [(federated[one], central[other]), (federated[other], central[one])]
    gap = _gap_and_floor(crossed, list(combinations(central, 2)))
    return gap._replace(distances=gap.distances.reshape(-1, 2).mean(axis=1))


def _gap_and_floor(pairs: Sequence[Pair], floor_pairs: Sequence[Pair]) -> GapAndFloor:
    """Measure the median distances of the pairs and of the floor's pairs, and each feature's part in them."""

    def medians(group: Sequence[Pair]) -> np.ndarray:
        return np.array([median_distance(*pair) for pair in group])

    def parts(group: Sequence[Pair]) -> np.ndarray:
        return np.mean([np.nan_to_num(distance_parts(*pair)).mean(axis=0) for pair in group], axis=0)

    return GapAndFloor(medians(pairs), medians(floor_pairs), parts(pairs), parts(floor_pairs))


def add_controls(
    explanations: FoldExplanations, values: Mapping[ModelId, Sequence[np.ndarray]], experiment: Experiment
) -> None:
    """Compare each control's explanations with the next model's in the chain.

    `values` holds each model's explanations of the floors' rows, by seed.
    """
    faults = faults_of(experiment)
    chain = [*(WITHOUT[fault] for fault in faults), FEDERATED]
    real = UNCLIPPED if experiment.privacy.noisy else chain[0]
    subjects = {
        "federation": (MATCHED, real),
        "schedule": (CENTRAL, MATCHED),
        "averaging": (MATCHED, IID),
        "heterogeneity": (IID, real),
        "clipping": (UNCLIPPED, CLIPPED),
        "noise": (CLIPPED, chain[0]),
        **dict(zip(faults, pairwise(chain), strict=True)),
    }
    for subject, (control, model) in subjects.items():
        if control in values and model in values:
            _add_subject(explanations, subject, values[control], values[model])


def _add_subject(
    explanations: FoldExplanations, subject: str, control: Sequence[np.ndarray], model: Sequence[np.ndarray]
) -> None:
    """Add the distances between a model and its control, with both their floors, for each pair of seeds.

    Two models of one seed share their initial weights, so only those of different seeds are compared.
    """
    rows, excess = [], []
    for one, other in combinations(range(len(control)), 2):
        crossed = [(model[one], control[other]), (control[one], model[other])]
        pairs = [*crossed, (control[one], control[other]), (model[one], model[other])]
        there, back, *floors = (median_distance(*pair) for pair in pairs)
        rows.append((one, other, (there + back) / 2, *floors))
        there, back, *floors = (np.nan_to_num(distance_parts(*pair)).mean(axis=0) for pair in pairs)
        excess.append((there + back) / 2 - floor_of(subject, *floors))
    columns = ["first", "second", "distance", "control_floor", "model_floor"]
    explanations.add("control_pairs.csv", pd.DataFrame(rows, columns=columns), subject=subject)
    by_feature = pd.DataFrame({"feature": explanations.features, "excess": np.mean(excess, axis=0)})
    explanations.add("control_features.csv", by_feature, subject=subject)
