"""A GLM under privacy. A noised Hessian would cost more ε than it saves, so it trains as centred_logistic."""

from dataclasses import dataclass

import numpy as np

from fedsim.explain.attributions import Explainer, UserMethod
from fedsim.models.family import ModelSpec
from fedsim.models.glm.model import linear_explainer
from fedsim.models.neural.architectures.mlp import logistic
from fedsim.models.neural.build import load_weights, weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.runtime.seeds import seeded_globals
from fedsim.types import ArrayDict


@dataclass(frozen=True)
class CentredLinear(NeuralModel):
    """A linear torch model with exact SHAP values."""

    def explainer(self, weights: ArrayDict, method: str | UserMethod, samples: int) -> Explainer:
        return linear_explainer(self.spec.task, weights)


def centred_linear(spec: ModelSpec, generator: np.random.Generator) -> CentredLinear:
    """Make the linear model that trains under privacy, with the spec's fitted weights."""
    with seeded_globals(generator):
        module = logistic(spec.input_shape, spec.task.model_arguments["n_outputs"])
    load_weights(module, weights_of(module) | spec.fitted)
    return CentredLinear(module, spec)
