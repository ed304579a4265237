"""Each model's explanations against its control's, over all pairs of seeds."""

from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.fold_explanations import FoldExplanations
from fedsim.settings.client_options import faults_of
from fedsim.settings.experiment import Experiment
from fedsim.stats.agreement import distance_parts, median_distance
from fedsim.stats.energy import floor_of
from fedsim.types import ALIKE, CENTRAL, CLIPPED, FEDERATED, MATCHED, UNCLIPPED, WITHOUT, ModelId


def add_controls(
    found: FoldExplanations, values: Mapping[ModelId, Sequence[np.ndarray]], experiment: Experiment
) -> None:
    """`values` holds each model's explanations of the floors' rows, by seed."""
    faults = faults_of(experiment)
    chain = [*(WITHOUT[fault] for fault in faults), FEDERATED]
    real = UNCLIPPED if experiment.privacy.noisy else chain[0]
    subjects = {
        "federation": (MATCHED, real),
        "schedule": (CENTRAL, MATCHED),
        "averaging": (MATCHED, ALIKE),
        "heterogeneity": (ALIKE, real),
        "clipping": (UNCLIPPED, CLIPPED),
        "noise": (CLIPPED, chain[0]),
        **dict(zip(faults, pairwise(chain), strict=True)),
    }
    for subject, (control, model) in subjects.items():
        if control in values and model in values:
            _add_subject(found, subject, values[control], values[model])


def _add_subject(
    found: FoldExplanations, subject: str, control: Sequence[np.ndarray], model: Sequence[np.ndarray]
) -> None:
    """Two models of one seed share their initial weights, so only those of different seeds are compared."""
    rows, excess = [], []
    for one, other in combinations(range(len(control)), 2):
        crossed = [(model[one], control[other]), (control[one], model[other])]
        pairs = [*crossed, (control[one], control[other]), (model[one], model[other])]
        there, back, *floors = (median_distance(*pair) for pair in pairs)
        rows.append((one, other, (there + back) / 2, *floors))
        there, back, *floors = (np.nan_to_num(distance_parts(*pair)).mean(axis=0) for pair in pairs)
        excess.append((there + back) / 2 - floor_of(subject, *floors))
    columns = ["first", "second", "distance", "control_floor", "model_floor"]
    found.add("control_pairs.csv", pd.DataFrame(rows, columns=columns), subject=subject)
    by_feature = pd.DataFrame({"feature": found.features, "excess": np.mean(excess, axis=0)})
    found.add("control_features.csv", by_feature, subject=subject)
