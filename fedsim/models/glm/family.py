"""GLMs as a model family: logistic, multinomial, linear and proportional hazards models."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fedsim.errors import SettingsError
from fedsim.models.family import Family, Model, ModelSpec
from fedsim.models.recipes import WITHOUT_LOCAL_STEPS, Recipe, Situation
from fedsim.types import ArrayDict
from fedsim.validation import number, one_of, optional

MOST_COEFFICIENTS = 4000
"""A Hessian then takes 128 MB."""
MOST_PRIVATE_TERMS = 300
DEFAULT_L2 = 1.0


def _formula(key: str, value: Any) -> None:
    from fedsim.data.formula import parse_formula  # It imports pandas.

    if not isinstance(value, str):
        raise SettingsError(f"{key} must be text, such as 'age + C(sex)', not {value!r}.")
    parse_formula(value)


def _equation(key: str, value: Any) -> None:
    from fedsim.models.glm.equation import Equation  # It imports pandas.

    Equation.of(value, key)


@dataclass(frozen=True)
class Glm(Family):
    """The family of generalised linear models. In each argument None stands for "auto".

    `l2` weighs half the slopes' squared norm against the loss summed over all rows. With None, the folds'
    models take a light penalty, and the final model none. `equation` is the content of a model.json to score.
    """

    l2: float | None = None
    formula: str | None = None
    site_effect: str | None = None
    missing: str | None = None
    equation: Mapping[str, Any] | None = None

    arguments: ClassVar = {
        "l2": optional(partial(number, ends="[)")),
        "formula": optional(_formula),
        "site_effect": optional(one_of("fixed", "none")),
        "missing": optional(one_of("impute", "complete", "indicator")),
        "equation": optional(_equation),
    }
    learns_from_sums = seedless = is_linear = has_exact_shap = has_coefficients = True
    cuts_outliers = False  # Its estimates are those of the values as they are.
    disclosure = "the sum of the rows' losses, gradients and Hessians"

    def gaps(self, private: bool) -> str:
        """Say how gaps are treated."""
        return self.missing or ("complete" if private else "impute")

    def adjusts_for(self, sites: Sized) -> bool:
        """Say whether each of these sites gets an intercept."""
        return len(sites) > 1 and self.site_effect != "none"

    @classmethod
    def defaults(cls, at: Situation) -> Iterator[Recipe]:
        yield {"rounds": 50, "central_epochs": 50}  # Newton steps end by themselves, mostly within ten.

    @classmethod
    def private_defaults(cls, at: Situation) -> Iterator[Recipe]:
        yield WITHOUT_LOCAL_STEPS | {"rounds": 16, "balance_classes": False}

    def build(self, spec: ModelSpec, generator: np.random.Generator) -> Model:
        from fedsim.data.encoding.unscaled import Unscaled  # These import pandas and SciPy.
        from fedsim.models.glm.model import GlmModel

        encoder = spec.encoder or Unscaled(spec.input_shape, spec.dtype)
        model = GlmModel(spec.task, encoder, DEFAULT_L2 if self.l2 is None else self.l2)
        size, most = sum(array.size for array in model.zeros.values()), MOST_COEFFICIENTS
        if spec.private and self.equation is None and len(model.terms) > MOST_PRIVATE_TERMS:
            size, most = len(model.terms), MOST_PRIVATE_TERMS
        if size > most:
            raise SettingsError(
                f"model=glm would have {size:,} coefficients here, more than the limit of {most:,} for "
                "Newton steps. Choose columns with model.formula or dataset.drop, or use model=logistic, "
                "which takes gradient steps."
            )
        return model

    def settled(self, before: ArrayDict, after: ArrayDict) -> bool:
        from fedsim.models.glm import newton

        return newton.settled(before, after)
