"""GLMs as a model family: logistic, multinomial, linear and discrete-time hazard models."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from fedsim.errors import SettingsError
from fedsim.models.family import Centring, Family, Model, ModelSpec
from fedsim.models.neural.family import CentredLogistic
from fedsim.models.recipes import Recipe, Situation
from fedsim.types import ArrayDict
from fedsim.validation import number, optional

MOST_COEFFICIENTS = 4000
"""A Hessian then takes 128 MB."""
DEFAULT_L2 = 1.0


@dataclass(frozen=True)
class Glm(Family):
    """The family of generalised linear models.

    `l2` weighs half the slopes' squared norm against the loss summed over all rows.

    With None, the folds' models take a light penalty, and the coefficients are fitted without one.
    """

    l2: float | None = None

    arguments: ClassVar = {"l2": optional(partial(number, ends="[)"))}
    learns_from_sums = seedless = is_linear = has_exact_shap = has_coefficients = True
    cuts_outliers = False  # Its estimates are those of the values as they are.
    disclosure = "the sum of the rows' losses, gradients and Hessians"

    @classmethod
    def centring(cls, private: bool) -> Centring:
        return Centring.TABLE if private else Centring.NONE

    @classmethod
    def defaults(cls, at: Situation) -> Iterator[Recipe]:
        if not at.privacy.enabled:  # Newton steps end by themselves, mostly within ten.
            yield {"rounds": 50, "central_epochs": 50}

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        return CentredLogistic.private_defaults(at)

    def build(self, spec: ModelSpec, generator: np.random.Generator) -> Model:
        """Make a GLM that takes Newton steps, or under privacy a linear model of centred rows."""
        if spec.private:
            from fedsim.models.glm.private import centred_linear  # It imports torch.

            return centred_linear(spec, generator)
        from fedsim.models.glm.model import GlmModel  # It imports SciPy.

        model = GlmModel(spec.task, math.prod(spec.input_shape), DEFAULT_L2 if self.l2 is None else self.l2)
        if (size := sum(array.size for array in model.zeros.values())) > MOST_COEFFICIENTS:
            raise SettingsError(
                f"model=glm would have {size:,} coefficients here, more than the limit of "
                f"{MOST_COEFFICIENTS:,} for Newton steps. Leave out category columns with dataset.drop, or "
                "use model=logistic, which takes gradient steps."
            )
        return model

    def settled(self, before: ArrayDict, after: ArrayDict) -> bool:
        from fedsim.models.glm import newton

        return newton.settled(before, after)
