"""A GLM as a `Model`: its weights, its design matrix, its Newton steps and its exact SHAP values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from fedsim.data.dataset import Encoder
from fedsim.data.encoding.glm_encoder import GlmEncoder
from fedsim.errors import SettingsError
from fedsim.explain.attributions import Attributions, Explainer, UserMethod
from fedsim.models.family import WeightLayout
from fedsim.models.glm import newton, sums
from fedsim.models.glm.sums import INTERCEPTS, SITE_SHARES, SITES, SLOPES
from fedsim.models.glm.terms import Terms, subsets, terms_of
from fedsim.models.settings import Optimizer
from fedsim.models.trainer import Fit
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Rows


@dataclass(frozen=True)
class GlmModel:
    """A GLM of the inputs that an `encoder` gives. Those of a table have terms; any others are the terms."""

    task: Task
    encoder: Encoder
    l2: float = 0.0

    trains_on_sums: ClassVar[bool] = True

    @property
    def table(self) -> GlmEncoder | None:
        return self.encoder if isinstance(self.encoder, GlmEncoder) else None

    @cached_property
    def terms(self) -> Terms:
        return terms_of(self.encoder)

    @property
    def site_shares(self) -> ArrayDict:
        """The sites' shares of the rows, as weights. Empty where the rows have no sites."""
        rows = np.array(list(self.table.sites.values()) if self.table else [], np.float64)
        return {SITE_SHARES: rows / rows.sum()} if len(rows) else {}

    @property
    def zeros(self) -> ArrayDict:
        """The weights of a model that knows no input."""
        baseline = getattr(self.task, "baseline", None)
        intercepts = np.zeros(self.task.outputs[0]) if baseline is None else np.array(baseline)
        rows = getattr(self.task, "causes", len(intercepts))
        weights = {SLOPES: np.zeros((rows, len(self.terms))), INTERCEPTS: intercepts}
        if self.table and self.table.site_intercepts:
            weights |= {SITES: np.zeros((len(self.table.sites), rows)), **self.site_shares}
        return weights

    def start(self, given: ArrayDict | None, warmup: int, generator: np.random.Generator) -> ArrayDict:
        """Give zero weights, or the slopes and intercepts `given`, after checking their shapes."""
        zeros = self.zeros
        if given is None:
            return zeros
        if self.table and not self.table.formula and SLOPES in given and INTERCEPTS in given:
            given = self._by_term(given)
        shapes = {name: zeros[name].shape for name in (SLOPES, INTERCEPTS)}
        given_shapes = {
            name: array.shape for name, array in given.items() if name not in (SITES, SITE_SHARES)
        }
        if given_shapes != shapes:
            raise SettingsError(
                f"The weights in start do not fit this GLM: it has {shapes}, not {given_shapes}."
            )
        return zeros | {name: given[name].astype(np.float64) for name in shapes}

    def _by_term(self, weights: ArrayDict) -> ArrayDict:
        """Turn a linear layer, which has a slope for each input, into one that has a slope for each term."""
        assert self.table is not None
        slopes, terms = weights[SLOPES].astype(np.float64), self.terms.fitted
        if slopes.shape[1:] != (len(self.table.names),) or len(weights[INTERCEPTS]) % len(slopes):
            return weights
        against = [term.reference_input for term in terms]
        of_references = np.column_stack([slopes[:, 0] * 0 if at is None else slopes[:, at] for at in against])
        shifts = slopes[:, [at for at in set(against) if at is not None]].sum(axis=1)
        return weights | {
            SLOPES: slopes[:, self.terms.first_inputs] - of_references,
            INTERCEPTS: weights[INTERCEPTS] + np.repeat(shifts, len(weights[INTERCEPTS]) // len(slopes)),
        }

    def layout(self, start: ArrayDict) -> WeightLayout:
        return WeightLayout(start, tuple(name for name in start if name != SITE_SHARES))

    def design(self, x: np.ndarray) -> np.ndarray:
        """Make the design matrix from model inputs. A table's ends in the two columns that `sums` names."""
        if (table := self.table) is None:
            return x.reshape(len(x), math.prod(self.encoder.input_shape))
        matrix = np.empty((len(x), len(self.terms) + 2), x.dtype)
        matrix[:, :-2] = self.terms.matrix(x)
        matrix[:, -2] = x[:, -1] if table.sites else -1
        matrix[:, -1] = ~table.incomplete(x) if table.missing == "complete" else 1
        return matrix

    def features(self, encode: Callable[[np.ndarray | slice], np.ndarray], positions: np.ndarray) -> Any:
        return sums.design_matrix(self.design(encode(positions)))

    def trainer(self, optimizer: Optimizer, sgd: object = None, custom: bool = False) -> "NewtonTrainer":
        return NewtonTrainer(self.task, self.server_step(optimizer))

    def server_step(self, optimizer: Optimizer) -> newton.NewtonStep:
        return newton.NewtonStep(self.l2)

    def check_private(self, optimizer: Optimizer, sgd: object) -> None:
        """Refuse nothing: under privacy a GLM is fitted from sums that bound each row themselves."""

    def outputs(self, weights: ArrayDict, x: np.ndarray) -> np.ndarray:
        return sums.linear(weights, self.design(x))

    def explainer(self, weights: ArrayDict, method: str | UserMethod, samples: int) -> Explainer:
        return partial(self._explain, weights)

    def _explain(
        self, weights: ArrayDict, rows: Rows, background: np.ndarray, generator: np.random.Generator
    ) -> Attributions:
        """Compute exact SHAP values. A site's intercept is no column's doing, and lies in the base value."""
        task, terms, count = self.task, self.terms, len(weights[INTERCEPTS])
        x, index = rows.x.reshape(len(rows), -1), task.explained_index(rows.y)
        background = background.reshape(len(background), -1).astype(np.float64)
        by_output = np.repeat(weights[SLOPES], count // len(weights[SLOPES]), axis=0)
        slopes = task.explained(by_output.T.astype(np.float64)).T[index]
        design, centre = self.design(x), terms.matrix(background).mean(axis=0)
        values, plain = np.zeros(x.shape), np.setdiff1d(np.arange(len(terms)), terms.products)
        with np.errstate(all="ignore"):  # noise may have destroyed the weights
            values[:, terms.first_inputs[plain]] = (design[:, plain] - centre[plain]) * slopes[:, plain]
            for place in terms.products:
                shares = _shapley_of_product(terms.factors(place, x), terms.factors(place, background))
                values[:, list(terms.fitted[place].inputs)] += shares * slopes[:, [place]]
            at_centre = np.hstack([np.tile(centre, (len(x), 1)), design[:, len(terms) :]])
            base, outputs = (
                task.explained(sums.linear(weights, matrix))[np.arange(len(x)), index]
                for matrix in (at_centre, design)
            )
        return Attributions(values.reshape(rows.x.shape), base, outputs).shifted(task.explained_offset(count))

    def restored(self, weights: ArrayDict, training: bool = False) -> Any:
        """Copy the weights into a torch module that takes the model's inputs."""
        from fedsim.models.glm.module import glm_module  # It imports torch.

        return glm_module(self.terms, weights, math.prod(self.encoder.input_shape))


def _shapley_of_product(factors: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Share a product's distance from its mean over the background among its factors, (rows, factors)."""
    count = factors.shape[1]
    worth = {
        known: factors[:, known].prod(axis=1) * np.delete(background, known, axis=1).prod(axis=1).mean()
        for known in subsets(range(count))
    }
    values = np.zeros(factors.shape)
    for known in worth:
        for factor in set(range(count)) - set(known):
            gain = worth[tuple(sorted((*known, factor)))] - worth[known]
            values[:, factor] += gain / (count * math.comb(count - 1, len(known)))
    return values


@dataclass
class NewtonTrainer:
    """Trains a GLM by Newton steps.

    A client sends its derivatives. One set of rows takes the server's step itself, once an epoch.
    """

    task: Task
    step: newton.NewtonStep
    path: str = "newton"
    thread_safe: bool = True

    def gradient_sum(
        self, weights: ArrayDict, rows: Rows, generator: np.random.Generator, class_weights: np.ndarray | None
    ) -> ArrayDict:
        return sums.derivatives(self.task, weights, rows, class_weights)

    def fit(
        self,
        weights: ArrayDict,
        state: ArrayDict,
        rows: Rows,
        epochs: Sequence[np.random.Generator],
        *,
        class_weights: np.ndarray | None,
        **unused: Any,
    ) -> Fit:
        """Take one Newton step on these rows for each epoch."""
        for generator in epochs:
            totals = self.gradient_sum(weights, rows, generator, class_weights)
            weights, state = self.step(weights, totals, state)
        return Fit(weights, state, state["loss"].item() / len(rows), len(epochs))

    def outputs(self, weights: ArrayDict, x: np.ndarray, workers: int) -> np.ndarray:
        return sums.linear(weights, x)
