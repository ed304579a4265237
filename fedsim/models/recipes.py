"""Recipes: the values that "auto" stands for, and the situation on which they depend.

Choose values with benchmarks/tuning.py, which scores them on held-out training rows, or on other data sets;
never by the test rows that are reported.
"""

from dataclasses import dataclass
from typing import Any

from fedsim.privacy.settings import Privacy

Recipe = dict[str, Any]
"""Values by dotted key."""
IMAGE_SETS = ("mnist", "fashion_mnist", "femnist")
PUBLISHED = ("breast_cancer", "digits", "ehms", *IMAGE_SETS)
WITHOUT_LOCAL_STEPS: Recipe = {
    "optimizer.name": "sgd",
    "optimizer.lr": 1.0,
    "optimizer.batch_size": None,
    "optimizer.momentum": 0.0,
    "optimizer.weight_decay": 0.0,
    "optimizer.decay": 1.0,
    "local_epochs": 1,
}
"""For clients that send sums: the server takes its whole step, once a round, from all rows."""


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What a recipe depends on. `given` has those of the schedule's settings that the user chose."""

    dataset: str
    rows: int
    training_rows: int
    sites: int
    own_split: bool
    pixel_scaling: tuple[float, float]
    model: str
    columns: int
    privacy: Privacy
    given: Recipe
    task: str = "classification"
    split: str = "random"
    integers: bool = False
    personal: bool = False
    groups: int | None = None
    """Their number, where rows are grouped."""

    @property
    def own_data(self) -> bool:
        """Whether the rows are the user's, and not those of a published data set."""
        return self.dataset not in PUBLISHED

    @property
    def records(self) -> int:
        """How many rows a private sum over all of them holds: under noise, one for each group."""
        return self.groups if self.groups and self.privacy.noisy else self.rows

    @property
    def pooled(self) -> bool:
        """Whether the clients' private sums are added up before the server takes a step."""
        return self.privacy.trust != "local"


def adam(lr: float, batch_size: int | None, weight_decay: float = 0.0) -> Recipe:
    """Make a recipe for Adam."""
    return optimizer("adam", lr, batch_size, 0.0, weight_decay)


def sgd(lr: float, batch_size: int | None, momentum: float = 0.0) -> Recipe:
    """Make a recipe for SGD."""
    return optimizer("sgd", lr, batch_size, momentum, 0.0)


def optimizer(*values: Any) -> Recipe:
    """Make a recipe from an optimizer's name, rate, batch size, momentum and weight decay."""
    keys = ("name", "lr", "batch_size", "momentum", "weight_decay")
    return {f"optimizer.{key}": value for key, value in zip(keys, values, strict=True)}


def schedule(rounds: int, local_epochs: int, central_epochs: int) -> Recipe:
    """Make a recipe for the length of training."""
    return {"rounds": rounds, "local_epochs": local_epochs, "central_epochs": central_epochs}


def rounded(value: float) -> float:
    """Round to two significant digits."""
    return float(f"{value:.2g}")
