"""The histogram of the groups' sizes, from which the cap on a group's rows follows."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.clients.query import HISTOGRAM_ZEROED, Bounds, Scope, SumQuery, Takes, listed_query
from fedsim.data.dataset import Dataset
from fedsim.privacy.settings import Privacy


def protects_groups(privacy: Privacy, dataset: Dataset) -> bool:
    """Say whether the protected record is a group. At ε = inf nothing is bounded, so every row counts."""
    return privacy.noisy and privacy.unit == "record" and dataset.groups is not None


@listed_query
@dataclass(frozen=True)
class GroupSizes(SumQuery):
    """Count a client's groups by their number of rows."""

    name, takes = "groups", Takes.TARGETS
    shares: ClassVar = {"gaussian": 0.1, "laplace": 0.03}
    zeroed = HISTOGRAM_ZEROED

    def run(self, local: LocalData, draws: np.random.Generator) -> np.ndarray:
        assert local.records is not None
        return local.records.histogram()

    def sensitivity(self) -> Bounds:
        return Bounds(math.sqrt(2), 2.0)

    @classmethod
    def allowance(cls, scope: Scope) -> int:
        # A GLM's sums each take one row of every group, and need no cap.
        capped = (
            protects_groups(scope.experiment.privacy, scope.dataset) and not scope.family.has_coefficients
        )
        return 1 if capped else 0

    @classmethod
    def disclosure(cls, scope: Scope) -> str:
        return "a histogram of the groups' numbers of rows, from which the cap on a group's rows follows"
