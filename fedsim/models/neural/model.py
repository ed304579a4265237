"""A torch module as a model: its warm-up, its trainer, its outputs, its explainer and its audit."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from fedsim.data.cache import data_folder
from fedsim.explain.attributions import Attributions, Explainer, UserMethod
from fedsim.models.family import Model, ModelSpec, ServerStep, WeightLayout
from fedsim.models.neural.autograd import AutogradTrainer
from fedsim.models.neural.baseline import TrainedBaseline
from fedsim.models.neural.build import (
    frozen_layers,
    in_training,
    load_weights,
    trainable,
    unpenalised,
    weights_of,
)
from fedsim.models.neural.cut import Cut, Head
from fedsim.models.neural.fixed_features import FixedFeatures, fixed_features
from fedsim.models.neural.frozen import FrozenPart, cached_features
from fedsim.models.neural.inference import AsType, Readout, module_outputs, read_out
from fedsim.models.neural.kernels.chunked import ChunkedTrainer
from fedsim.models.neural.kernels.layers import Network, read_layers
from fedsim.models.neural.per_example import METHOD_NAMES
from fedsim.models.neural.per_example_checks import refuse_running_statistics
from fedsim.models.neural.shap.expected_gradients import expected_gradients
from fedsim.models.neural.shap.integrated_gradients import embedded_gradients, integrated_gradients
from fedsim.models.neural.shap.library import library_values
from fedsim.models.neural.shap.user_explainer import user_values
from fedsim.models.neural.torch_compat import is_dropout
from fedsim.models.neural.tracing import NoFastPath
from fedsim.models.optimizers import GradientStep
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Trainer
from fedsim.privacy.steps import PrivateSgd
from fedsim.tasks.classification import Classification
from fedsim.tasks.survival import SHIFTS
from fedsim.types import ArrayDict, Rows

_FUSED_WIDTH = 256


@dataclass(frozen=True)
class NeuralModel:
    """A torch module as a `Model`. `module` is a template on the CPU, which is never changed.

    Where it has a `baseline`, that trains with the module, and its shifts are among the weights.
    A study's models leave their `frozen` part in the template, and out of their weights.
    """

    module: nn.Module
    spec: ModelSpec
    baseline: TrainedBaseline | None = None
    frozen: FrozenPart | None = None

    trains_on_sums = False

    @property
    def cut(self) -> Cut | None:
        """Where the cached features of the frozen part end, if it has any."""
        return self.frozen.cut if self.frozen else None

    @property
    def _layers(self) -> nn.Module:
        """The module without its fixed or cached stage."""
        if self.cut:
            return Head(self.module, self.cut)
        return self.module.precomputed() if isinstance(self.module, FixedFeatures) else self.module

    @property
    def _trained_part(self) -> nn.Module:
        return self.baseline.added_to(self._layers) if self.baseline else self._layers

    def _with_shifts(self, weights: ArrayDict, given: ArrayDict) -> ArrayDict:
        """Add the baseline's shifts to the module's weights: those `given` if they fit, or else zeros."""
        if not self.baseline:
            return weights
        zeros = np.zeros(len(self.baseline.task.baseline), np.float32)
        return weights | {SHIFTS: given[SHIFTS] if np.shape(given.get(SHIFTS, 0)) == zeros.shape else zeros}

    @property
    def _trained_inputs(self) -> tuple[tuple[int, ...], str]:
        """The shape and the type of the rows that the trained part takes."""
        return (self.cut.feature_shape, "float32") if self.cut else (self.spec.input_shape, self.spec.dtype)

    def start(self, given: ArrayDict | None, warmup: int, generator: np.random.Generator) -> ArrayDict:
        """Give the trained part's initial weights, or those `given`, after any warm-up."""
        weights = weights_of(self.module if given is None else self.restored(given))
        if warmup:
            weights = warm_up(self.module, weights, self.spec, warmup, generator)
        weights = self._with_shifts(weights, given or {})
        return {name: weights[name] for name in self._trained_part.state_dict() if name in weights}

    def layout(self, start: ArrayDict) -> WeightLayout:
        """Sort the weights into trainable ones, buffers that change, and aliases of tied ones."""
        first: dict[int, str] = {}
        tensors = self.module.state_dict(keep_vars=True)
        aliases = {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}
        frozen = frozen_layers(self.module)
        kept = (name for name, _ in self.module.named_buffers() if name.rpartition(".")[0] not in frozen)
        buffers = tuple(name for name in kept if name in start)
        shared = tuple(trainable(self.module))
        if self.baseline:
            shared, aliases = (*shared, SHIFTS), aliases | {SHIFTS: SHIFTS}
        return WeightLayout(start, shared, buffers, aliases)

    def features(
        self, encode: Callable[[np.ndarray | slice], np.ndarray], positions: np.ndarray
    ) -> np.ndarray:
        """Encode the rows, and pass them through the model's fixed or frozen stage if it has one."""
        if self.frozen and self.cut:
            x, spec = encode(slice(None)), self.spec
            return cached_features(self.module, self.frozen, x, spec.device, spec.workers)[positions]
        if not isinstance(self.module, FixedFeatures):
            return encode(positions)
        cache = data_folder() / "features"
        return fixed_features(self.module, encode(slice(None)), positions, cache, self.spec.workers)

    def trainer(self, optimizer: Optimizer, sgd: PrivateSgd | None = None, custom: bool = False) -> Trainer:
        """Choose the fastest trainer that can train the module, or else autograd."""
        module, task, device = self._trained_part, self.spec.task, self.spec.device
        if self.spec.fast and not custom and device != "cpu" and self.goes_together:
            from fedsim.models.neural.together import TogetherTrainer

            return TogetherTrainer(module, task, optimizer, sgd, device)
        if custom or not self.spec.fast or device != "cpu" or isinstance(network := self._network, str):
            return AutogradTrainer(module, task, optimizer, sgd, device)
        # The fused kernels have cross-entropy compiled in. BLAS is faster for wide layers, but for few rows.
        if type(task) is Classification and not any(layer.is_convolution for layer in network.layers):
            from fedsim.models.neural.kernels import fused

            if max(max(layer.shape) for layer in network.layers) <= _FUSED_WIDTH:
                return fused.FusedTrainer(network, task, optimizer, sgd)
            if not sgd and (optimizer.batch_size or math.inf) <= fused.MOST_ROWS:
                return fused.WideTrainer(network, task, optimizer, sgd)
        return ChunkedTrainer(network, task, optimizer, sgd, self.baseline)

    @cached_property
    def _network(self) -> Network | str:
        """Its layers, or why the kernels cannot train it."""
        input_shape, dtype = self._trained_inputs
        if dtype != "float32":
            return "its rows are integers"
        try:
            return read_layers(self._layers, input_shape, type(self.spec.task) is Classification)
        except NoFastPath as reason:
            return str(reason)

    @cached_property
    def goes_together(self) -> bool:
        """Whether a GPU can train a round's clients at once."""
        from fedsim.models.neural.together import can_go_together

        spec, whole = self.spec, not isinstance(self.module, FixedFeatures | WithCanaries)
        if not whole or spec.dtype != "float32":
            return False
        return can_go_together(self._trained_part, spec.task, spec.input_shape)

    @cached_property
    def operations(self) -> int:
        """About how many FLOPs a row takes in a step. The backward pass has twice the forward's."""
        from torch.utils.flop_counter import FlopCounterMode

        if self.cut or isinstance(self.module, FixedFeatures):
            return 6 * sum(weight.numel() for weight in trainable(self.module).values())
        with FlopCounterMode(display=False) as counter:
            module_outputs(self.module, np.zeros((1, *self.spec.input_shape), self.spec.dtype))
        return 3 * counter.get_total_flops()

    @property
    def why_slow(self) -> str:
        """Why the kernels cannot train the module; empty if they can."""
        return self._network if isinstance(self._network, str) else ""

    def server_step(self, optimizer: Optimizer) -> ServerStep:
        return GradientStep(optimizer, (*unpenalised(self.module), SHIFTS))

    def check_private(self, optimizer: Optimizer, sgd: PrivateSgd | None) -> None:
        """Refuse a module that keeps statistics of the rows, or that cannot be clipped by example."""
        refuse_running_statistics(self.module)
        if sgd:
            self.clipping(optimizer, sgd)

    def clipping(self, optimizer: Optimizer, sgd: PrivateSgd) -> str:
        """Name the method for per-example gradients. The trial behind it refuses a module that mixes rows."""
        trainer = self.trainer(optimizer, sgd)
        if isinstance(trainer, AutogradTrainer) and not isinstance(self.module, FixedFeatures):
            return METHOD_NAMES[trainer.clipping_method(*self._trained_inputs)]
        return "vmap" if trainer.path == "together" else "per layer"

    def outputs(self, weights: ArrayDict, x: np.ndarray) -> np.ndarray:
        outputs = module_outputs(self.restored(weights), x)
        if not self.baseline:
            return outputs
        return self.baseline.log_hazards(outputs, self._with_shifts({}, weights)[SHIFTS])

    def explainer(self, weights: ArrayDict, method: str | UserMethod, samples: int) -> Explainer:
        """Make the explainer: by expected or integrated gradients, by one of shap's, or by the user's."""
        spec, module = self.spec, self.restored(weights)
        no_rows = np.zeros((0, *spec.input_shape), spec.dtype)
        offset = spec.task.explained_offset(module_outputs(module, no_rows).shape[1])
        takes_rows_as_they_are = callable(method) or (
            method == "integrated_gradients" and spec.dtype != "float32"
        )
        if takes_rows_as_they_are:  # A hook keeps the layers' names, by which Grad-CAM finds its own.
            module.register_forward_hook(partial(read_out, spec.task))
        else:
            before = [] if spec.dtype == "float32" else [AsType(spec.dtype)]
            module = nn.Sequential(*before, module, Readout(spec.task))

        def attributions(rows: Rows, background: np.ndarray, generator: np.random.Generator) -> Attributions:
            dtype = spec.dtype if takes_rows_as_they_are else "float32"
            x, background = (np.asarray(array, dtype) for array in (rows.x, background))
            given = (module, x, spec.task.explained_index(rows.y), background)
            if callable(method):
                return user_values(method, *given, generator)
            if takes_rows_as_they_are:
                return embedded_gradients(*given, samples)
            if method == "integrated_gradients":
                return integrated_gradients(*given, samples, workers=spec.workers, fast=spec.fast)
            if method == "expected_gradients":
                return expected_gradients(*given, samples, generator, workers=spec.workers, fast=spec.fast)
            return library_values(method, *given, samples, generator)

        return lambda rows, background, generator: attributions(rows, background, generator).shifted(offset)

    def randomised(self, weights: ArrayDict, generator: np.random.Generator) -> ArrayDict:
        """Draw each trained matrix and filter anew, at its own scale. Biases and frozen weights stay."""
        layout = self.layout(weights)
        drawn = [
            generator.normal(0, np.sqrt(np.mean(array**2, dtype=float)), array.shape)
            if array.ndim > 1
            else array
            for array in layout.shared_of(weights).values()
        ]
        return layout.assembled(drawn, {})

    def restored(self, weights: ArrayDict, training: bool = False) -> nn.Module:
        """Copy the module with these weights onto the device; with `training`, only its trained part."""
        module = copy.deepcopy(self._trained_part if training else self.module)
        if not training:
            weights = {name: array for name, array in weights.items() if name != SHIFTS}
        fixed = weights_of(module) if isinstance(module, FixedFeatures) else {}
        load_weights(module, {name: fixed[name] for name in fixed if name.startswith("fixed.")} | weights)
        module.to(self.spec.device)
        return in_training(module) if training else module.eval()

    def without_dropout(self) -> Model:
        module = copy.deepcopy(self.module)
        for layer in filter(is_dropout, module.modules()):
            vars(layer)["p"] = 0.0
        frozen = (
            replace(self.frozen, cut=self.cut.without_dropout()) if self.frozen and self.cut else self.frozen
        )
        return replace(self, module=module, frozen=frozen)

    def with_canaries(
        self, start: ArrayDict, feature_shape: tuple[int, ...], count: int
    ) -> tuple[Model, ArrayDict]:
        module = WithCanaries(self._trained_part, feature_shape, count)
        weights = weights_of(module) | {f"model.{name}": array for name, array in start.items()}
        return replace(self, module=module, frozen=None), weights


class WithCanaries(nn.Module):
    """A model with one more weight for each canary, which changes no output.

    A row's last two inputs are its canary's number and gradient magnitude. That gradient lies on the
    canary's own weight and is far too long, so the real clipping has to cut it, and only the real noise can
    hide its sign.
    """

    def __init__(self, model: nn.Module, input_shape: tuple[int, ...], canaries: int) -> None:
        super().__init__()
        self.model = model
        self.input_shape = input_shape
        self.probe = nn.utils.skip_init(nn.Linear, canaries, 1, bias=False)
        nn.init.zeros_(self.probe.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Give the model's outputs for real rows, and for canaries zeros with a gradient on the probe."""
        number, magnitude = x[:, -2:-1], x[:, -1:]
        outputs = self.model(x[:, :-2].reshape(len(x), *self.input_shape)).reshape(len(x), -1)
        signal = self.probe(magnitude * (number == torch.arange(self.probe.in_features, device=x.device)))
        # A canary's outputs are zero and its target is fixed, so its gradient never fades.
        return outputs * (number < 0) + nn.functional.pad(signal - signal.detach(), (outputs.shape[1] - 1, 0))


_ROWS = 1024
_OPTIMIZER = Optimizer(name="adam", lr=1e-3, batch_size=64, momentum=0, weight_decay=0, decay=1)


def warm_up(
    model: nn.Module, weights: ArrayDict, spec: ModelSpec, epochs: int, generator: np.random.Generator
) -> ArrayDict:
    """Pretrain on synthetic rows: a random pattern for each stratum, plus noise. Images are blurred."""
    from scipy.ndimage import gaussian_filter

    task, input_shape = spec.task, spec.input_shape
    targets = task.made_up_targets(_ROWS)
    strata = task.strata(targets)
    patterns = generator.normal(size=(strata.max() + 1, *input_shape))
    x = patterns[strata] + generator.normal(size=(_ROWS, *input_shape))
    if len(input_shape) > 1:
        x = gaussian_filter(x, sigma=1, axes=(-2, -1))
    rows = Rows((x / x.std()).astype(np.float32), targets, np.arange(_ROWS))
    trainer = AutogradTrainer(model, task, _OPTIMIZER, None, "cpu")
    return trainer.fit(weights, {}, rows, generator.spawn(epochs), turn=0, class_weights=None).weights
