"""The settings that suit a data set, a model and a kind of privacy: what "auto" stands for.

Rules apply in order, and later ones win: the general ones, a published data set's, and the model family's.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fedsim.models.family import Family
from fedsim.models.recipes import (
    IMAGE_SETS,
    WITHOUT_LOCAL_STEPS,
    Recipe,
    Situation,
    adam,
    rounded,
    schedule,
    sgd,
)

_MODELS = {
    "digits": "logistic",
    "ehms": "ehms_mlp",
    "mnist": "mnist_cnn",
    "fashion_mnist": "mnist_cnn",
    "femnist": "femnist_cnn",
}


@dataclass(frozen=True)
class _PrivateSteps:
    """How a built-in data set trains under record-level privacy, at every ε.

    Both mechanisms share the schedule, so that a grid over them varies one thing. Laplace noise clips in L1,
    where a gradient is many times as long as in L2, so it has a clip and a rate of its own.
    """

    optimizer: Recipe
    rounds: int
    local_epochs: int
    clip: float
    laplace_clip: float
    laplace_lr: float

    def recipe(self, mechanism: str) -> Recipe:
        recipe = self.optimizer | {"rounds": self.rounds, "local_epochs": self.local_epochs}
        if mechanism == "laplace":
            return recipe | {"privacy.clip": self.laplace_clip, "optimizer.lr": self.laplace_lr}
        return recipe | {"privacy.clip": self.clip}


_IMAGE_STEPS = _PrivateSteps(sgd(1.0, 2048, 0.5), 10, 2, clip=1.0, laplace_clip=50.0, laplace_lr=0.5)
_DIGITS_NETWORK = _PrivateSteps(sgd(0.5, None, 0.5), 20, 2, clip=2.0, laplace_clip=40.0, laplace_lr=0.5)
# With one step a round a federation is pooled gradient descent, and neither partition nor strategy matters.
_LOCAL_STEPS = {
    "breast_cancer": _PrivateSteps(sgd(0.2, None, 0.5), 3, 4, clip=2.0, laplace_clip=12.0, laplace_lr=0.2),
    "digits": _PrivateSteps(sgd(1.0, None, 0.8), 2, 2, clip=5.0, laplace_clip=25.0, laplace_lr=1.0),
    # A small clip would undo the rare class's weight.
    "ehms": _PrivateSteps(sgd(0.02, 512), 30, 2, clip=10.0, laplace_clip=200.0, laplace_lr=0.02),
    "mnist": _IMAGE_STEPS,
    "fashion_mnist": _IMAGE_STEPS,
    "femnist": _PrivateSteps(sgd(0.5, None, 0.5), 20, 2, clip=1.0, laplace_clip=200.0, laplace_lr=0.5),
}
# The server's steps under trust=central or secagg. The larger images take the general recipe.
_POOLED_STEPS = {
    "breast_cancer": _PrivateSteps(adam(0.02, None), 20, 1, clip=1.0, laplace_clip=1.0, laplace_lr=0.02),
    "digits": _PrivateSteps(adam(0.05, None), 30, 1, clip=1.0, laplace_clip=1.0, laplace_lr=0.05),
    "ehms": _PrivateSteps(adam(0.01, None), 100, 1, clip=3.0, laplace_clip=200.0, laplace_lr=0.01),
}

_CURVATURES = {"regression": 4, "survival": 4}
"""How much more sharply a task's loss bends than the logistic one. Plain steps must be as much shorter."""
_CLIPPED_CURVATURES = _CURVATURES | {"survival": 2}
_MOST_SITES_IN_TURN = 8
_LARGE_ROW = 700


def default_model(dataset: str, kind: str) -> str:
    """Name the model of a built-in data set, or else the one for its kind of rows."""
    return _MODELS.get(dataset, "near_linear" if kind == "table" else "mlp")


def recipe_for(situation: Situation, family: type[Family]) -> Recipe:
    """Find the value of each "auto", by dotted key."""
    recipe: Recipe = {}
    for rule in _plain(situation, family):
        recipe |= rule
    if situation.privacy.enabled:
        for rule in _private(situation, family):
            recipe |= rule
    curvatures = _CLIPPED_CURVATURES if situation.privacy.enabled else _CURVATURES
    if curvature := curvatures.get(situation.task):
        recipe["rate of sgd"] = rounded(recipe["rate of sgd"] / curvature)
        if recipe["optimizer.name"] == "sgd":
            recipe["optimizer.lr"] = rounded(recipe["optimizer.lr"] / curvature)
    return recipe


def _plain(at: Situation, family: type[Family]) -> Iterator[Recipe]:
    yield {
        "clients": at.sites or 4,
        "participation": 1.0,
        "sampling": "random",
        "folds": 1 if at.own_split or at.rows > 200_000 else 5,
        "metric": "auto",  # The task knows what suits its classes.
        "patience": None,
        "balance_classes": False,
        "alone": (at.dataset == "table" or at.personal) and at.split != "site",
        "table_one": at.dataset == "table" and not at.privacy.enabled,
        "optimizer.decay": 1.0,
        # For a user who names another optimizer than the recipe does.
        "rate of adam": 1e-3,
        "rate of sgd": 0.1,
        "privacy.clip": 1.0,
        "privacy.quantile": 0.5,
        "privacy.half_weight": 0,
        "privacy.noise_source": "secret" if at.own_data else "seed",
        "explain.samples": 500,
        "explain.background": 500,
        "explain.rows": 2000,
        "explain.floors": at.rows <= 200_000,
        "explain.show_rows": not at.own_data,
    }
    if at.split == "site":
        yield {"folds": at.sites if at.sites <= _MOST_SITES_IN_TURN else 5}
    # About the same number of steps, whatever the size of the table.
    batch_size = min(1024, max(32, 2 ** round(math.log2(at.rows / 64))))
    local_epochs = 2 if at.rows < 20_000 else 1
    rounds = 20 if at.rows < 200_000 else 10
    yield adam(1e-3 if at.rows < 2000 else 3e-3, batch_size, 1e-4)
    yield schedule(rounds, local_epochs, rounds * local_epochs)
    if family.is_linear:
        yield {"optimizer.lr": 0.01}

    if at.dataset in ("arrays", "torch") and (at.integers or at.columns > _LARGE_ROW):
        yield {"explain.rows": 50, "explain.samples": 200, "explain.floors": False}
        # A permutation sets every input against every background row.
        yield {"explain.background": 10 if at.integers else 50, "optimizer.batch_size": min(batch_size, 64)}
        yield {"folds": 1} if at.rows > 10_000 else {}
    if at.dataset == "digits":
        yield adam(0.01 if family.is_linear else 3e-3, 32, 1e-4) | {
            "explain.rows": 100,
            "explain.background": 100,
        }
    elif at.dataset == "ehms":
        yield adam(1e-3, 256, 1e-4) | schedule(100, 10, 150)
        yield {"metric": "f1_macro", "patience": 10, "balance_classes": True, "explain.rows": None}
    elif at.dataset in IMAGE_SETS:
        yield sgd(0.05, 64, 0.5) | schedule(20, 1, 5) | {"clients": at.sites or 10}
        yield {"explain.rows": 50, "explain.background": 50, "explain.samples": 200, "explain.floors": False}
        if at.dataset == "femnist":
            yield sgd(0.05, 32, 0.5) | schedule(50, 2, 10) | {"participation": 0.2}
    if family.learns_from_sums and not at.privacy.enabled:
        yield WITHOUT_LOCAL_STEPS | {"participation": 1.0, "patience": None, "balance_classes": False}
    yield from family.defaults(at)


def _private(at: Situation, family: type[Family]) -> Iterator[Recipe]:
    if at.privacy.unit == "client":
        return
    yield {"sampling": "turn", "participation": 1.0, "local_epochs": 1, "optimizer.decay": 1.0}
    # Most rows are soon fitted and have hardly any gradient, so a clip at their median would fall to zero.
    yield {"privacy.quantile": 0.95}
    # Noise per row falls with the batch, so private steps are few and large.
    if at.pooled:
        yield adam(0.02, None) | {"rounds": 60}
    elif at.records < 10_000:
        yield sgd(0.25, None, 0.5) | {"rounds": 40}
    else:
        yield sgd(0.25, 2048, 0.5) | {"rounds": 40 if at.records < 50_000 else 10}
    if steps := (_POOLED_STEPS if at.pooled else _LOCAL_STEPS).get(at.dataset):
        yield steps.recipe(at.privacy.mechanism)
    if at.dataset == "digits" and not at.pooled and not family.is_linear:
        yield _DIGITS_NETWORK.recipe(at.privacy.mechanism)
    if at.dataset == "ehms" and at.model == "logistic":
        rounds = 200 if at.pooled else 100  # 200 steps either way, as a client takes two a round.
        yield adam(0.04, None) | {"rounds": rounds, "privacy.clip": 1.0, "balance_classes": False}
    yield from family.private_defaults(at)
