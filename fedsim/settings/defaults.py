"""The settings that suit a data set, a model and a kind of privacy: what "auto" stands for.

Rules apply in order, and later ones win. Choose values with benchmarks/tuning.py, which scores them on
held-out training rows, or on other data sets; never by the test rows that are reported.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedsim.models.arguments import SUMMED
from fedsim.privacy.settings import Privacy

Recipe = dict[str, Any]

_MODELS = {
    "ehms": "ehms_mlp",
    "mnist": "mnist_cnn",
    "fashion_mnist": "mnist_cnn",
    "femnist": "femnist_cnn",
}
_CURVATURES = {"regression": 4, "survival": 2}
"""How much more sharply a task's loss bends than the logistic one. Plain steps must be as much shorter."""
_MOST_SITES_IN_TURN = 8
_IMAGE_SETS = ("mnist", "fashion_mnist", "femnist")
_PUBLISHED = ("breast_cancer", "digits", "ehms", *_IMAGE_SETS)
_LARGE_ROW = 700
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
    at_sites: bool = False
    groups: int | None = None
    """Their number, where rows are grouped."""

    @property
    def own_data(self) -> bool:
        """Whether the rows are the user's, and not those of a published data set."""
        return self.dataset not in _PUBLISHED

    @property
    def records(self) -> int:
        """How many rows a private sum over all of them holds: under noise, one for each group."""
        return self.groups if self.groups and self.privacy.noisy else self.rows


def default_model(dataset: str, clips_examples: bool, general: str = "mlp") -> str:
    """The model of a published study, or else the `general` one.

    Under per-example clipping the EHMS study's deep, narrow network learns only the commonest class.
    """
    return "mlp" if dataset == "ehms" and clips_examples else _MODELS.get(dataset, general)


def recipe_for(situation: Situation) -> Recipe:
    """Values by dotted key."""
    recipe: Recipe = {}
    for rule in _plain(situation):
        recipe |= rule
    if situation.privacy.enabled:
        for rule in _private(situation):
            recipe |= rule
    if curvature := _CURVATURES.get(situation.task):
        for key in ["rate of sgd"] + ["optimizer.lr"] * (recipe["optimizer.name"] == "sgd"):
            recipe[key] = _rounded(recipe[key] / curvature)
    return recipe


def _adam(lr: float, batch_size: int | None, weight_decay: float = 0.0) -> Recipe:
    return _optimizer("adam", lr, batch_size, 0.0, weight_decay)


def _sgd(lr: float, batch_size: int | None, momentum: float = 0.0) -> Recipe:
    return _optimizer("sgd", lr, batch_size, momentum, 0.0)


def _optimizer(*values: Any) -> Recipe:
    keys = ("name", "lr", "batch_size", "momentum", "weight_decay")
    return {f"optimizer.{key}": value for key, value in zip(keys, values, strict=True)}


def _schedule(rounds: int, local_epochs: int, central_epochs: int) -> Recipe:
    return {"rounds": rounds, "local_epochs": local_epochs, "central_epochs": central_epochs}


def _plain(at: Situation) -> Iterator[Recipe]:
    yield {
        "clients": at.sites or 4,
        "participation": 1.0,
        "sampling": "random",
        "folds": 1 if at.own_split or at.rows > 200_000 else 5,
        "metric": "auto",  # The task knows what suits its classes.
        "patience": None,
        "balance_classes": False,
        "alone": (at.dataset == "table" or at.personal) and at.split != "site",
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
    yield _adam(1e-3 if at.rows < 2000 else 3e-3, batch_size, 1e-4)
    yield _schedule(rounds, local_epochs, rounds * local_epochs)
    if at.model in ("logistic", "centred_logistic", "glm", "stumps"):
        yield {"optimizer.lr": 0.01}

    if at.dataset in ("arrays", "torch") and (at.integers or at.columns > _LARGE_ROW):
        yield {"explain.rows": 50, "explain.samples": 200, "explain.floors": False}
        # A permutation sets every input against every background row.
        yield {"explain.background": 10 if at.integers else 50, "optimizer.batch_size": min(batch_size, 64)}
        yield {"folds": 1} if at.rows > 10_000 else {}
    if at.dataset == "digits":
        yield _adam(3e-3, 32, 1e-4) | {"explain.rows": 100, "explain.background": 100}
    elif at.dataset == "ehms":
        yield _adam(1e-3, 256, 1e-4) | _schedule(100, 10, 150)
        yield {"metric": "f1_macro", "patience": 10, "balance_classes": True, "explain.rows": None}
    elif at.dataset in _IMAGE_SETS:
        yield _sgd(0.05, 64, 0.5) | _schedule(20, 1, 5) | {"clients": at.sites or 10}
        yield {"explain.rows": 50, "explain.background": 50, "explain.samples": 200, "explain.floors": False}
        if at.dataset == "femnist":
            yield _sgd(0.05, 32, 0.5) | _schedule(50, 2, 10) | {"participation": 0.2}
    if at.model in ("scattering", "whitened"):
        mean, std = at.pixel_scaling if at.dataset in _IMAGE_SETS else (0.0, 1.0)
        yield _sgd(10.0, 64, 0.5) | {"model.mean": mean, "model.std": std}
        yield {"explain.rows": 20, "explain.samples": 100}
    if at.model == "whitened" and at.dataset == "femnist":  # Its ink is dark, and the drawings' is light.
        yield {"model.mean": 1 - mean, "model.std": -std}
    if at.model == "whitened" and at.dataset == "fashion_mnist":
        yield {"model.drawings": "shapes"}
    if at.model == "near_linear":
        yield from _near_linear(at)
    if at.model in SUMMED and not at.privacy.enabled:
        yield WITHOUT_LOCAL_STEPS | {"participation": 1.0, "patience": None, "balance_classes": False}
        if at.model == "trees" and at.dataset == "ehms":  # Spoofed flows show only in many weak splits.
            yield {"model.min_gain": 0.0}
        # Both end by themselves: Newton steps mostly within ten, and trees when no split pays.
        rounds = 50 if at.model == "glm" else at.given.get("rounds", 100)
        yield {"rounds": rounds, "central_epochs": rounds}


def _near_linear(at: Situation) -> Iterator[Recipe]:
    """One recipe for all tables. docs/models.md says how it was chosen, and what it reaches."""
    rows, batch_size, momentum, against_noise = at.training_rows, None, 0.85, 0.05
    # With full batches all clients take as many steps, so that every row counts the same.
    if rows < 5000:
        yield _schedule(40, 2, 80)
    elif rows < 30_000 or at.given.get("batch_size", 0) is None:
        momentum = 0.9  # More rows can tell the effects of rarer categories, which take longer to reach.
        yield _schedule(30, 4, 120)
    else:
        batch_size, against_noise = min(1024, 2 ** int(math.log2(rows / 400))), 0.03
        yield _schedule(20, 1, 20) | {"optimizer.decay": 0.85}
    # Correlated columns make the loss steeper, at worst in proportion to their number.
    rate = min(0.4, 10 / at.columns)
    # A user's smaller batch brings more steps, and so shorter ones.
    rate *= min(1, (at.given.get("batch_size") or math.inf) / (batch_size or rows / 4))
    # A prior, which the rows outweigh; and at least enough that chance patterns do not bend the network.
    prior = max(5, at.columns / 5) / rows
    penalty = min(0.1, max(prior, against_noise * math.sqrt(at.columns / rows)))
    yield _optimizer("sgd", _rounded(rate), batch_size, momentum, _rounded(penalty)) | {"rate of adam": 0.01}


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _private(at: Situation) -> Iterator[Recipe]:
    if at.privacy.unit == "client":
        return
    pooled = at.privacy.trust != "local"
    yield {"sampling": "turn", "participation": 1.0, "local_epochs": 1, "optimizer.decay": 1.0}
    # Most rows are soon fitted and have hardly any gradient, so a clip at their median would fall to zero.
    yield {"privacy.quantile": 0.95}
    # Noise per row falls with the batch, so private steps are few and large.
    if pooled:
        yield _adam(0.02, None) | {"rounds": 60}
    elif at.records < 10_000:
        yield _sgd(0.25, None, 0.5) | {"rounds": 40}
    else:
        yield _sgd(0.25, 2048, 0.5) | {"rounds": 40 if at.records < 50_000 else 10}

    if at.dataset == "ehms":
        # A small clip would undo the rare class's weight.
        local = _sgd(0.3, 1024) | {"privacy.clip": 5.0}
        yield _adam(0.01, None) | {"rounds": 100, "privacy.clip": 3.0} if pooled else local
        if at.model == "logistic":
            yield _adam(0.04, None) | {"rounds": 200, "privacy.clip": 1.0, "balance_classes": False}
    if at.model in ("centred_logistic", "glm", "stumps"):
        yield _centred_logistic(at, pooled)
    if at.model == "tanh_cnn":
        yield _sgd(2.0 if pooled else 1.0, None) | {"rounds": 100, "participation": 0.2}
    if at.model == "scattering":
        yield from _scattering(at, pooled)
    if at.model == "whitened":
        yield _whitened(at, pooled)


def _centred_logistic(at: Situation, pooled: bool) -> Recipe:
    """Full-batch steps that stop before the noise, or chance in few rows, makes the risks too extreme.

    Rows have a mean norm of 4, and so has the clip. The steps' total length is such that the noise moves each
    weight by about 0.2, which is what a prior of that spread would allow.
    """
    privacy, laplace = at.privacy, at.privacy.mechanism == "laplace"
    clip, rounds, momentum = (4 * math.sqrt(at.columns), 10, 0.6) if laplace else (4.0, 40, 0.6)
    rows, clients = 0.8 * at.records, at.given.get("clients", at.sites or 4)
    steps = at.given.get("rounds", rounds)
    if not pooled:
        batches = math.ceil(rows / clients / (at.given.get("batch_size") or rows))
        steps *= at.given.get("local_epochs", 1) * batches
    multiplier = _whole_multiplier(privacy, steps)
    sensitivity = clip if privacy.neighbours == "zero_out" else 2 * clip
    whole_noises = 1 if pooled and not at.at_sites else clients
    noise = sensitivity * multiplier * math.sqrt(whole_noises) / rows
    length = min(0.2 / noise if noise else math.inf, rows / 8)
    return _sgd(_rounded(min(0.6, length * (1 - momentum) / steps)), None, momentum) | {
        "rounds": rounds,
        "balance_classes": False,
        "privacy.clip": round(clip, 1),
        "privacy.half_weight": round(min(rows / clients, 400 * multiplier**2)),
    }


def _whole_multiplier(privacy: Privacy, steps: int) -> float:
    """Roughly the SD of the noise in the mean of all steps' sums, over the sensitivity."""
    laplace = privacy.mechanism == "laplace"
    if privacy.noise_multiplier:
        return privacy.noise_multiplier * math.sqrt((2 if laplace else 1) / steps)
    assert privacy.epsilon
    # A power law through the Gaussian accountant's values at δ = 1e-5, after the releases beside training.
    return math.sqrt(2 * steps) / (0.7 * privacy.epsilon) if laplace else 4.35 / privacy.epsilon**0.88


def _whitened(at: Situation, pooled: bool) -> Recipe:
    """Most gradients are clipped, so the rate is a step length over the clip."""
    components, clip, rounds, step, momentum = (500, 0.1, 40, 45, 0.8) if pooled else (150, 0.05, 30, 10, 0.7)
    if at.dataset == "fashion_mnist" and pooled:  # Its classes overlap: a small clip makes it too sure.
        clip = 0.4
    if at.privacy.mechanism == "laplace":
        components, clip, rounds, step, momentum = 80, 0.9, 8, 540, 0.6
    rate = step / clip if at.privacy.noisy else step
    return _sgd(rate, None, momentum) | {
        "rounds": rounds,
        "privacy.clip": clip,
        "model.components": components,
    }


def _scattering(at: Situation, pooled: bool) -> Iterator[Recipe]:
    """Nearly every gradient is clipped, so the rate is a step length over the clip."""
    clip, rounds, step, momentum = (0.05, 80, 30, 0.9) if pooled else (0.05, 40, 20, 0.6)
    if at.privacy.mechanism == "laplace":
        clip, rounds, step, momentum = 0.3, 6, 28_000, 0.8
        yield {"model.channels": 17, "model.normalise": "l1"}
    yield _sgd(step / clip if at.privacy.noisy else step, None, momentum) | {
        "rounds": rounds,
        "privacy.clip": clip,
    }
