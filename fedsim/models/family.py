"""The model family: all that a study needs to know of one kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from fedsim.errors import SettingsError, TrainingError
from fedsim.explain.attributions import Explainer, UserMethod
from fedsim.models.recipes import Recipe, Situation
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Trainer
from fedsim.privacy.steps import PrivateSgd
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict
from fedsim.validation import Check

if TYPE_CHECKING:
    from fedsim.data.dataset import Encoder  # It imports pandas.

PROBE = "probe.weight"
"""The audit's weights, (1, canaries), in a model from `with_canaries`."""


@dataclass(frozen=True)
class ModelSpec:
    """What a model is built for, and where it computes. `fitted` weights replace its initial ones.

    A `private` one will train by a privacy plan. A stored model is opened without that mark. Its rows come
    from the `encoder`.
    """

    task: Task
    input_shape: tuple[int, ...]
    device: str = "cpu"
    fast: bool = True
    workers: int = 1
    fitted: ArrayDict = field(default_factory=dict)
    private: bool = False
    encoder: "Encoder | None" = None
    dtype: str = "float32"


@dataclass(frozen=True)
class WeightLayout:
    """Which of a model's weights clients and server exchange. The others keep their value in `start`.

    Strategies see only the `shared` ones, so that no server optimizer steps one of the `buffers`. Tied
    weights travel once, under the name that `aliases` gives.
    """

    start: ArrayDict
    shared: tuple[str, ...]
    buffers: tuple[str, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)

    def shared_of(self, weights: ArrayDict) -> ArrayDict:
        return {name: weights[name] for name in self.shared}

    def buffers_of(self, weights: ArrayDict) -> ArrayDict:
        return {name: weights[name] for name in self.buffers}

    def assembled(self, shared: Sequence[np.ndarray], buffers: ArrayDict) -> ArrayDict:
        """Join shared weights and buffers into a model's whole weights.

        They get the model's own types, since strategies often hand back float64.
        """
        shapes = [self.start[name].shape for name in self.shared]
        if [np.shape(array) for array in shared] != shapes:
            raise TrainingError(
                f"The strategy gave arrays of shapes {[np.shape(array) for array in shared]}, and the "
                f"model's trainable parameters have {shapes}."
            )
        given = {**self.start, **buffers, **dict(zip(self.shared, shared, strict=True))}
        return {
            name: np.asarray(given[self.aliases.get(name, name)], initial.dtype)
            for name, initial in self.start.items()
        }


class ServerStep(Protocol):
    """The server's step in a round where clients send sums over their rows. Its attributes are plain data.

    One with a true attribute `takes_totals` gets the sums' totals in place of their mean.
    """

    def sums_like(self, shared: ArrayDict) -> ArrayDict:
        """Give arrays with the names and shapes of those that `Trainer.gradient_sum` returns."""

    def __call__(
        self, shared: ArrayDict, mean: ArrayDict, state: ArrayDict, turn: int, /
    ) -> tuple[ArrayDict, ArrayDict]:
        """Compute new shared weights and state from the sums' mean. `state` is empty at first."""


@runtime_checkable
class StagedStep(ServerStep, Protocol):
    """A step whose round takes several exchanges. It gets each one's exact totals, in place of means.

    All clients must reply. Its state lasts for one round.
    """

    def unfinished(self, shared: ArrayDict) -> bool:
        """Whether the round needs another exchange."""

    def require_room(self, shared: ArrayDict, rows: int, masked_clients: int = 1) -> None:
        """Refuse a training on so many rows whose sums could grow too large. Masked ones are all held."""


class Model(Protocol):
    """One architecture for one spec. All that it learns is in its weights, which are saved as they are."""

    @property
    def trains_on_sums(self) -> bool:
        """Whether clients send sums for the server's step even without privacy, in place of training."""

    def start(self, given: ArrayDict | None, warmup: int, generator: np.random.Generator) -> ArrayDict:
        """Give the initial weights, or those `given`, after `warmup` epochs on synthetic rows."""

    def layout(self, start: ArrayDict) -> WeightLayout:
        """Say which weights are shared, which are buffers, and which are tied."""

    def features(
        self, encode: Callable[[np.ndarray | slice], np.ndarray], positions: np.ndarray
    ) -> np.ndarray:
        """Give the trainer's inputs for the rows at `positions`: mostly just `encode(positions)`."""

    def trainer(self, optimizer: Optimizer, sgd: PrivateSgd | None = None, custom: bool = False) -> Trainer:
        """Make the trainer for this model.

        With `sgd`, every step is private for records. With `custom`, `fit` calls all of a `StepRule`.
        """

    def server_step(self, optimizer: Optimizer) -> ServerStep:
        """Make the step that the server takes on the clients' sums."""

    def outputs(self, weights: ArrayDict, x: np.ndarray) -> np.ndarray:
        """Compute the raw outputs, (rows, outputs), for encoded rows."""

    def explainer(self, weights: ArrayDict, method: str | UserMethod, samples: int) -> Explainer:
        """Make the function that computes SHAP values at these weights."""

    def restored(self, weights: ArrayDict, training: bool = False) -> Any:
        """Copy the model for the user's code: hooks and `Run.model`, or with `training` a client rule."""


@runtime_checkable
class PrivateModel(Model, Protocol):
    """A model that can train under privacy."""

    def check_private(self, optimizer: Optimizer, sgd: PrivateSgd | None) -> None:
        """Refuse a model of which clipping and noise would not cover all that it learns."""


@runtime_checkable
class AuditedModel(PrivateModel, Protocol):
    """A model whose private training can be audited."""

    def without_dropout(self) -> Model:
        """Give this model on the same training path, but so that equal rows have equal gradients."""

    def with_canaries(
        self, start: ArrayDict, feature_shape: tuple[int, ...], count: int
    ) -> tuple[Model, ArrayDict]:
        """Give the audit's model and its start: this one, with a weight in PROBE for each canary.

        It takes flat features, then a canary's number (-1 for other rows) and gradient magnitude. A
        canary's gradient has that signed magnitude, and lies on its own weight alone.
        """


class Centring(Enum):
    """What a model takes from two sums over the rows, before it trains."""

    NONE = auto()
    TABLE = auto()
    """A table's centre, its rows' mean norm and its classes' shares."""
    STEPS = auto()
    """The same, with each number as steps at fixed cuts."""
    WHITENING = auto()
    """The centre and the main directions of fixed features."""


class Family(ABC):
    """One kind of model. Its class has all that the settings, the preparation and a site's owner need of it.

    Its module must import neither torch nor pandas, so that a mistake is answered at once. Its instance holds
    the model's arguments.
    """

    arguments: ClassVar[Mapping[str, Check]] = {}
    """The check of each of its arguments."""
    learns_from_sums: ClassVar[bool] = False
    """Without privacy it learns from exact sums over all clients, and so equals the pooled model."""
    seedless: ClassVar[bool] = False
    """Without privacy its training draws nothing at random, so one training serves for every seed."""
    is_linear: ClassVar[bool] = False
    has_exact_shap: ClassVar[bool] = False
    has_coefficients: ClassVar[bool] = False
    cuts_outliers: ClassVar[bool] = True
    follows_client_rows: ClassVar[bool] = False
    """Whether a local-only model gets the defaults for its own number of rows."""
    why_no_start: ClassVar[str] = ""
    """Set if it cannot start from given weights."""
    under_privacy: ClassVar[tuple[str, str] | None] = None
    """The built-in model that takes its place under privacy, and the notice that says so."""
    disclosure: ClassVar[str] = ""
    """What a client sends in a round without privacy, for a site's owner. Real sites need it."""
    small_sums: ClassVar[str] = ""
    """What that holds of a few rows, however many the site has."""

    @classmethod
    def centring(cls, private: bool) -> Centring:
        """Say which statistics of the rows the model needs before it trains."""
        return Centring.NONE

    @classmethod
    def check_input(cls, name: str, input_shape: tuple[int, ...], private: bool) -> None:
        """Refuse rows of a shape that the model of this `name` cannot take."""
        if cls.centring(private) in (Centring.TABLE, Centring.STEPS) and len(input_shape) != 1:
            under = " under privacy" if private else ""
            raise SettingsError(f"The model {name} takes a table{under}, not images. Use model=logistic.")

    @classmethod
    def defaults(cls, at: Situation) -> Iterator[Recipe]:
        """Give the family's default settings, which win over the general ones."""
        return iter(())

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        """Give the family's defaults for record-level privacy, which win over all others."""
        return iter(())

    def settled(self, before: ArrayDict, after: ArrayDict) -> bool:
        """Whether training without privacy has converged, given the weights around the last round."""
        return False

    @abstractmethod
    def build(self, spec: ModelSpec, generator: np.random.Generator) -> Model:
        """Make a new model, whose initial weights come from `generator`."""
