"""The model of stumps at fixed cuts: a linear torch model of stepped inputs."""

from dataclasses import dataclass

import numpy as np

from fedsim.data.encoding.unscaled import Unscaled
from fedsim.explain.attributions import Explainer, UserMethod
from fedsim.models.family import ModelSpec
from fedsim.models.glm.model import GlmModel
from fedsim.models.neural.architectures.mlp import logistic
from fedsim.models.neural.build import load_weights, weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.runtime.seeds import seeded_globals
from fedsim.types import ArrayDict


@dataclass(frozen=True)
class CentredLinear(NeuralModel):
    """A linear torch model with exact SHAP values."""

    def explainer(self, weights: ArrayDict, method: str | UserMethod, samples: int) -> Explainer:
        linear = GlmModel(self.spec.task, Unscaled(self.spec.input_shape, self.spec.dtype))
        return linear.explainer(weights, method, samples)


def centred_linear(spec: ModelSpec, generator: np.random.Generator) -> CentredLinear:
    """Make the linear model that trains under privacy, with the spec's fitted weights."""
    with seeded_globals(generator):
        module = logistic(spec.input_shape, spec.task.model_arguments["n_outputs"])
    load_weights(module, weights_of(module) | spec.fitted)
    return CentredLinear(module, spec)
