"""The families of torch modules: any network, and those built-in ones that have rules of their own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fedsim.errors import SettingsError
from fedsim.models.arguments import MOST_COMPONENTS, between, channels, pixel_spread, widths
from fedsim.models.family import Centring, Family, Model, ModelSpec
from fedsim.models.recipes import IMAGE_SETS, Recipe, Situation, optimizer, rounded, schedule, sgd
from fedsim.privacy.settings import Privacy
from fedsim.validation import number, one_of

if TYPE_CHECKING:
    from fedsim.models.neural.build import Factory

_MOST_WHITENED_VALUES = 64 * 64  # The drawings' features then take 0.5 GB.


@dataclass(frozen=True)
class Network(Family):
    """Any torch module, which its `factory` makes."""

    factory: "Factory"

    arguments: ClassVar = {
        "hidden": widths,
        "dropout": partial(number, high=1, ends="[)"),
        "activation": one_of("relu", "tanh"),
    }
    disclosure = "the model's weights after training on the rows, and their mean loss"

    def build(self, spec: ModelSpec, generator: np.random.Generator) -> Model:
        """Make the module with the factory, and load the spec's fitted weights."""
        from fedsim.models.neural.baseline import baseline_for  # They import torch.
        from fedsim.models.neural.build import build_model, load_weights, weights_of
        from fedsim.models.neural.model import NeuralModel

        module = build_model(self.factory, spec.input_shape, spec.task, generator, spec.dtype)
        if spec.fitted:
            load_weights(module, weights_of(module) | spec.fitted)
        return NeuralModel(module, spec, baseline_for(module, spec))


class NearLinear(Network):
    """The nearly linear network that is the default for tables."""

    follows_client_rows = True

    @classmethod
    def defaults(cls, at: Situation) -> Iterator[Recipe]:
        """Choose the schedule and the optimizer from a table's rows and columns.

        docs/recipes.md says how the recipe was chosen, and what it reaches.
        """
        rows, batch_size, momentum, against_noise = at.training_rows, None, 0.85, 0.05
        # With full batches all clients take as many steps, so that every row counts the same.
        if rows < 5000:
            yield schedule(40, 2, 80)
        elif rows < 30_000 or at.given.get("batch_size", 0) is None:
            momentum = 0.9  # More rows can tell the effects of rarer categories, which take longer to reach.
            yield schedule(30, 4, 120)
        else:
            batch_size, against_noise = min(1024, 2 ** int(math.log2(rows / 400))), 0.03
            yield schedule(20, 1, 20) | {"optimizer.decay": 0.85}
        # Correlated columns make the loss steeper, at worst in proportion to their number.
        rate = min(0.4, 10 / at.columns)
        # A user's smaller batch brings more steps, and so shorter ones.
        rate *= min(1, (at.given.get("batch_size") or math.inf) / (batch_size or rows / 4))
        # A prior, which the rows outweigh; and at least enough that chance patterns do not bend the network.
        prior = max(5, at.columns / 5) / rows
        penalty = min(0.1, max(prior, against_noise * math.sqrt(at.columns / rows)))
        yield optimizer("sgd", rounded(rate), batch_size, momentum, rounded(penalty)) | {"rate of adam": 0.01}


class EhmsMlp(Network):
    """The deep, narrow network of the SHAP study."""

    arguments: ClassVar = {"init": one_of("mirrored", "torch")}


class Logistic(Network):
    """Logistic regression, trained by gradient steps."""

    is_linear = True


class CentredLogistic(Logistic):
    """A linear model of centred rows, which is the default for tables under privacy."""

    @classmethod
    def centring(cls, private: bool) -> Centring:
        return Centring.TABLE

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        """Choose full-batch steps that end before noise, or chance in few rows, makes risks too extreme.

        Rows have a mean norm of 4, and so has the clip. The steps' total length is such that the noise moves
        each weight by about 0.2, which is what a prior of that spread would allow.
        """
        privacy, laplace = at.privacy, at.privacy.mechanism == "laplace"
        clip, rounds, momentum = (4 * math.sqrt(at.columns), 10, 0.6) if laplace else (4.0, 40, 0.6)
        rows, clients = 0.8 * at.records, at.given.get("clients", at.sites or 4)
        steps = at.given.get("rounds", rounds)
        if not at.pooled:
            batches = math.ceil(rows / clients / (at.given.get("batch_size") or rows))
            steps *= at.given.get("local_epochs", 1) * batches
        multiplier = _overall_multiplier(privacy, steps)
        sensitivity = clip if privacy.neighbours == "zero_out" else 2 * clip
        whole_noises = 1 if at.pooled else clients
        noise = sensitivity * multiplier * math.sqrt(whole_noises) / rows
        length = min(0.2 / noise if noise else math.inf, rows / 8)
        yield sgd(rounded(min(0.6, length * (1 - momentum) / steps)), None, momentum) | {
            "rounds": rounds,
            "local_epochs": 1,
            "balance_classes": False,
            "privacy.clip": round(clip, 1),
            "privacy.half_weight": round(min(rows / clients, 400 * multiplier**2)),
        }


def _overall_multiplier(privacy: Privacy, steps: int) -> float:
    """Estimate the SD of the noise in the mean of all steps' sums, over the sensitivity."""
    laplace = privacy.mechanism == "laplace"
    if privacy.noise_multiplier:
        return privacy.noise_multiplier * math.sqrt((2 if laplace else 1) / steps)
    assert privacy.epsilon
    # A power law through the Gaussian accountant's values at δ = 1e-5, after the releases beside training.
    return math.sqrt(2 * steps) / (0.7 * privacy.epsilon) if laplace else 4.35 / privacy.epsilon**0.88


class Cnn(Network):
    """A network for images of at least `least_side` pixels each way."""

    least_side: ClassVar[int] = 16

    @classmethod
    def check_input(cls, name: str, input_shape: tuple[int, ...], private: bool) -> None:
        """Refuse rows that are not images, or are too small."""
        if len(input_shape) != 3 or min(input_shape[1:]) < cls.least_side:
            raise SettingsError(
                f"The model {name} takes images (channels, height, width) of at least {cls.least_side} x "
                f"{cls.least_side} pixels, but a row of this data set has the shape {tuple(input_shape)}. "
                "Use model=mlp or model=logistic."
            )


class FemnistCnn(Cnn):
    least_side = 4


class TanhCnn(Cnn):
    """The CNN with tanh units, which is tuned for privacy."""

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        yield sgd(2.0 if at.pooled else 1.0, None) | {"rounds": 100, "local_epochs": 1, "participation": 0.2}


class Scattering(Cnn):
    """A linear model of fixed wavelet features."""

    arguments: ClassVar = {
        "channels": channels,
        "normalise": one_of("group", "l1"),
        "mean": partial(number, low=-math.inf),
        "std": pixel_spread,
    }
    least_side = 8

    @classmethod
    def defaults(cls, at: Situation) -> Iterator[Recipe]:
        mean, std = at.pixel_scaling if at.dataset in IMAGE_SETS else (0.0, 1.0)
        yield sgd(10.0, 64, 0.5) | {"model.mean": mean, "model.std": std}
        yield {"explain.rows": 20, "explain.samples": 100}

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        """Choose the clip, the rounds and the rate for the mechanism and the trust model.

        Nearly every gradient is clipped, so the rate is a step length over the clip.
        """
        clip, rounds, step, momentum = (0.05, 80, 30, 0.9) if at.pooled else (0.05, 40, 20, 0.6)
        if at.privacy.mechanism == "laplace":
            clip, rounds, step, momentum = 0.3, 6, 28_000, 0.8
            yield {"model.channels": 17, "model.normalise": "l1"}
        yield sgd(step / clip if at.privacy.noisy else step, None, momentum) | {
            "rounds": rounds,
            "local_epochs": 1,
            "privacy.clip": clip,
        }


class Whitened(Scattering):
    """A linear model of the wavelet features' main components, whitened."""

    arguments: ClassVar = {
        **Scattering.arguments,
        "components": partial(between, least=2, most=MOST_COMPONENTS),
        "drawings": one_of("strokes", "shapes"),
    }

    @classmethod
    def centring(cls, private: bool) -> Centring:
        return Centring.WHITENING

    @classmethod
    def check_input(cls, name: str, input_shape: tuple[int, ...], private: bool) -> None:
        """Refuse also images that are too large."""
        super().check_input(name, input_shape, private)
        if math.prod(input_shape) > _MOST_WHITENED_VALUES:
            raise SettingsError(
                f"The model whitened takes images of at most {_MOST_WHITENED_VALUES:,} values, but a row of "
                f"this data set has the shape {tuple(input_shape)}. Shrink the images, or use "
                "model=scattering."
            )

    @classmethod
    def defaults(cls, at: Situation) -> Iterator[Recipe]:
        """Add the pixel scaling and the kind of drawings that suit a built-in data set."""
        yield from super().defaults(at)
        if at.dataset == "femnist":  # Its ink is dark, and the drawings' is light.
            mean, std = at.pixel_scaling
            yield {"model.mean": 1 - mean, "model.std": -std}
        if at.dataset == "fashion_mnist":
            yield {"model.drawings": "shapes"}

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        """Choose the components, the clip, the rounds and the rate for private training.

        Most gradients are clipped, so the rate is a step length over the clip.
        """
        components, clip, rounds, step, momentum = (
            (500, 0.1, 40, 45, 0.8) if at.pooled else (150, 0.05, 30, 10, 0.7)
        )
        if at.dataset == "fashion_mnist" and at.pooled:
            clip = 0.4  # Its classes overlap: a small clip makes it too sure.
        if at.privacy.mechanism == "laplace":
            components, clip, rounds, step, momentum = 80, 0.9, 8, 540, 0.6
        rate = step / clip if at.privacy.noisy else step
        yield sgd(rate, None, momentum) | {
            "rounds": rounds,
            "local_epochs": 1,
            "privacy.clip": clip,
            "model.components": components,
        }


NETWORKS: dict[str, type[Network]] = {
    "near_linear": NearLinear,
    "mlp": Network,
    "ehms_mlp": EhmsMlp,
    "logistic": Logistic,
    "centred_logistic": CentredLogistic,
    "mnist_cnn": Cnn,
    "femnist_cnn": FemnistCnn,
    "lenet": Cnn,
    "tanh_cnn": TanhCnn,
    "scattering": Scattering,
    "whitened": Whitened,
}
"""The family of each built-in architecture."""
