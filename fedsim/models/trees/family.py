"""Gradient-boosted trees as a model family, and the stumps that take their place under privacy."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from fedsim.models.arguments import between
from fedsim.models.family import Centring, Family, Model, ModelSpec
from fedsim.models.neural.family import CentredLogistic
from fedsim.models.recipes import Recipe, Situation
from fedsim.types import ArrayDict
from fedsim.validation import number, whole


@dataclass(frozen=True)
class Trees(Family):
    """The family of gradient-boosted trees. docs/trees.md describes the arguments."""

    depth: int = 6
    rate: float = 0.15
    min_leaf: int = 20
    min_gain: float = 9.0
    l2: float = 1.0
    bins: int = 255

    arguments: ClassVar = {
        "depth": partial(between, least=1, most=12),
        "rate": partial(number, high=1, ends="(]"),
        "min_leaf": whole,
        "min_gain": partial(number, ends="[)"),
        "l2": partial(number, ends="[)"),
        "bins": partial(between, least=2, most=255),
    }
    learns_from_sums = seedless = has_exact_shap = True
    why_no_start = "whose bins come from the rows"
    under_privacy = (
        "stumps",
        "Under privacy the federated model is stumps: trees of one split each, at fixed cuts, since choosing "
        "splits would spend ε. The central and local-only models stay boosted trees, and the keys under "
        "`model` are theirs.",
    )
    disclosure = (
        "the count and summed gradients of the rows in each bin of each column and each node of a tree. A "
        "bin can hold one row, and shows its value to two digits"
    )
    small_sums = "the nodes and bins of trees"

    @classmethod
    def defaults(cls, at: Situation) -> Iterator[Recipe]:
        rounds = at.given.get("rounds", 100)  # They end by themselves, when no split pays.
        yield {"rounds": rounds, "central_epochs": rounds}
        if at.dataset == "ehms":  # Spoofed flows show only in many weak splits.
            yield {"model.min_gain": 0.0}

    def settled(self, before: ArrayDict, after: ArrayDict) -> bool:
        """Whether no tree of the round found a split that is worth making."""
        from fedsim.models.trees.ensemble import INPUT

        return bool(np.all(after["nodes"][len(before["nodes"]) :, INPUT] < 0))

    def build(self, spec: ModelSpec, generator: np.random.Generator) -> Model:
        """Make the boosted-trees model, with these arguments as its rules of growth."""
        from fedsim.models.trees.growth import Growth  # They import Numba and pandas.
        from fedsim.models.trees.histograms import classes_of
        from fedsim.models.trees.model import TreesModel

        causes = getattr(spec.task, "causes", 1)
        return TreesModel(spec, Growth(classes=classes_of(spec.task), causes=causes, **asdict(self)))


class Stumps(Family):
    """An additive model of stumps at fixed cuts.

    A split that is chosen from the rows would be a release of its own. So every number is cut at the same
    places on its scale, and only the stumps' values are learnt. That is a linear model of `Stepped` inputs.
    """

    is_linear = has_exact_shap = True
    disclosure = CentredLogistic.disclosure

    @classmethod
    def centring(cls, private: bool) -> Centring:
        return Centring.STEPS

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        return CentredLogistic.private_defaults(at)

    def build(self, spec: ModelSpec, generator: np.random.Generator) -> Model:
        from fedsim.models.trees.stumps import centred_linear  # It imports torch.

        return centred_linear(spec, generator)
