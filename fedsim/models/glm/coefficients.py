"""The rows of coefficients.csv, and the messages that go with them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use: scipy.stats takes most of a second.

from fedsim.data.dataset import Encoder
from fedsim.data.encoding.table_encoder import Scaled, TableEncoder
from fedsim.models.glm import inference, sums
from fedsim.models.glm.inference import Estimates, Totals
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.sums import INTERCEPTS, SLOPES
from fedsim.models.glm.terms import Term, contrasts, terms_of
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, ModelId

INTERCEPT = "intercept"
_MOST_NAMED = 8
_FEWEST_CLUSTERS = 30


@dataclass(frozen=True)
class Specification:
    """Which coefficients a GLM has. `collinear` gives, for each term that others determine, their names."""

    task: Task
    encoder: Encoder
    terms: tuple[Term, ...]
    collinear: Mapping[str, Sequence[str]]
    l2: float = 0.0
    clustered: bool = False

    @classmethod
    def of(
        cls,
        totals: Totals,
        task: Task,
        encoder: Encoder,
        features: Sequence[str],
        spellings: Mapping[str, Mapping[str, str]],
        clustered: bool = False,
    ) -> "Specification":
        """Find the terms, and which are collinear, from `totals` over all rows without privacy."""
        gram = totals(sums.moments, _zero_weights(task, encoder))["gram"]
        terms = terms_of(encoder, gram[0], features, spellings)
        collinear = {
            terms[place].name: [terms[other].name for other in others]
            for place, others in inference.dependencies(gram, terms).items()
        }
        return cls(task, encoder, tuple(terms), collinear, clustered=clustered)

    @cached_property
    def _fitted(self) -> list[Term]:
        """The terms that get a coefficient.

        A penalty shares an effect among collinear terms. Without one, the later ones are left out.
        """
        return [term for term in self.terms if self.l2 or term.name not in self.collinear]

    @cached_property
    def _contrasts(self) -> np.ndarray:
        """The matrix that maps the flat weights to the coefficients."""
        return inference.weight_contrasts(
            _zero_weights(self.task, self.encoder), *contrasts(self.encoder, self._fitted)
        )

    def estimate(self, totals: Totals) -> Estimates:
        """Fit the GLM to the rows behind `totals`: those of all clients, or of one."""
        return inference.estimate(
            totals,
            _zero_weights(self.task, self.encoder),
            self._contrasts,
            [term.input_index for term in self._fitted],
            l2=self.l2,
            gaussian=self.task.name == "regression",
            clustered=self.clustered,
        )

    def of_trained(self, task: Task, encoder: Encoder, weights: ArrayDict, model: ModelId) -> pd.DataFrame:
        """Tabulate a trained model's coefficients, by its encoder and task, without standard errors."""
        encoded = replace(
            self, task=task, encoder=encoder, terms=_as_encoded(self.terms, encoder), collinear={}
        )
        zeros = _zero_weights(task, encoder)
        if len(weights[INTERCEPTS]) < len(zeros[INTERCEPTS]):  # one score, on top of the life table
            weights = {SLOPES: weights[SLOPES], INTERCEPTS: weights[INTERCEPTS] + zeros[INTERCEPTS]}
        values = encoded._contrasts @ sums.flat(weights)
        unmarked = np.zeros(len(values), bool)
        return encoded.table(Estimates(values, np.full(len(values), np.nan), unmarked, unmarked), model)

    @cached_property
    def _labels(self) -> pd.DataFrame:
        """A row of labels for each contrast. `step` is the change that `standardised` is for."""
        task, parts = self.task, getattr(self.encoder, "parts", ())
        taken = any(term.name == INTERCEPT for term in self.terms)
        intercepts = [f"({INTERCEPT})" if taken else INTERCEPT]
        if edges := getattr(task, "edges", ()):
            spans = zip((0, *edges), edges, strict=False)
            intercepts = [f"{intercepts[0]} ({start:g} to {end:g})" for start, end in spans]
        labels = [{"term": name, "reference": "", "step": np.nan} for name in intercepts]
        for term in self._fitted:
            part = parts[term.feature] if parts else None
            step = part.scale if isinstance(part, Scaled) and term.level is None else 1.0
            labels.append({"term": term.name, "reference": term.reference_name, "step": step})
        classes = getattr(task, "classes", ())
        if len(classes) > 2:
            labels = [label | {"class": name} for name in classes[1:] for label in labels]
        return pd.DataFrame(labels)

    def table(self, estimates: Estimates, model: ModelId) -> pd.DataFrame:
        """Tabulate estimates with intervals, in the columns' and the target's own units.

        A term with no finite estimate is left out.
        """
        labels, scale = self._labels, getattr(self.task, "scale", 1.0)
        values = (
            scale * estimates.values + getattr(self.task, "centre", 0.0) * labels["step"].isna().to_numpy()
        )
        errors = scale * estimates.errors
        half_width = scipy.stats.t.ppf(0.975, estimates.freedom) * errors
        with np.errstate(all="ignore"):
            table = pd.DataFrame(
                {
                    "model": model.label,
                    "term": labels["term"],
                    "estimate": values,
                    "standard_error": errors,
                    "low": values - half_width,
                    "high": values + half_width,
                    "p_value": 2 * scipy.stats.t.sf(np.abs(values / errors), estimates.freedom),
                    "standardised": values * labels["step"],
                    "reference": labels["reference"],
                    **({"class": labels["class"]} if "class" in labels else {}),
                    "client": pd.array([model.client] * len(values), "Int64"),
                }
            )
        # With a penalty the federation has every term, and a site only those on which its rows bear.
        unidentified = estimates.unidentified & (not self.l2 or model.client is not None)
        return table[np.isfinite(values) & ~unidentified & ~estimates.separated]

    def wholly_separated(self, estimates: Estimates) -> bool:
        """Whether separation is complete, so that no slope has a finite estimate."""
        return bool(estimates.separated.any() and estimates.separated[self._labels["step"].notna()].all())

    def warnings(self, estimates: Estimates) -> Iterator[str]:
        """Warn of collinearity, separation, no convergence or few clusters in the fit to all rows."""
        if self.collinear:
            causes = [
                f"'{name}' " + (f"follows from {_quoted_list(others, 3)}" if others else "is constant")
                for name, others in self.collinear.items()
            ]
            more = f"; and {len(causes) - _MOST_NAMED} more" if len(causes) > _MOST_NAMED else ""
            outcome = (
                "The penalty shares their effect among them, so none can be read by itself."
                if self.l2
                else "These have no coefficient, and the terms that they follow from carry their effect."
            )
            yield (
                f"Some of the GLM's terms are collinear: {'; '.join(causes[:_MOST_NAMED])}{more}. {outcome} "
                "Choose which columns to leave out with dataset.drop."
            )
        if self.wholly_separated(estimates):
            yield (
                "Complete separation: the columns together predict the outcome without error, so no "
                "maximum-likelihood estimate exists, and no standard error. Look for a column that gives the "
                "outcome away, use fewer columns, or take a penalty, such as model.l2=1."
            )
        elif infinite := list(self._labels["term"][estimates.separated].unique()):
            yield (
                f"Separation: the estimates of {_quoted_list(infinite)} are infinite, as when all rows of a "
                "category have one outcome. They are not in coefficients.csv; the other estimates hold. "
                "Merge rare categories, or take a penalty, such as model.l2=1, which gives no standard "
                "errors."
            )
        if not estimates.converged:
            yield "The fit behind coefficients.csv did not converge. Do not rely on its estimates."
        if self.clustered and estimates.freedom + 1 < _FEWEST_CLUSTERS:
            yield (
                f"The cluster-robust standard errors rest on only {estimates.freedom + 1:.0f} groups, and "
                f"with fewer than {_FEWEST_CLUSTERS} tend to be too small."
            )

    def facts(self, fit: str) -> dict[str, Any]:
        """Describe the fit for summary.json. `fit` says where the estimates come from."""
        errors = None
        if fit == "all rows" and not self.l2:
            errors = "cluster-robust" if self.clustered else "model-based"
        return {"fit": fit, "errors": errors, "l2": self.l2}


def _zero_weights(task: Task, encoder: Encoder) -> ArrayDict:
    return GlmModel(task, int(np.prod(encoder.input_shape)), 0).zeros


def _as_encoded(terms: Sequence[Term], encoder: Encoder) -> tuple[Term, ...]:
    """Rename the terms that the encoder takes the asinh of.

    Under privacy it does so for a number whose size it could not find.
    """
    if not isinstance(encoder, TableEncoder):
        return tuple(terms)
    squashed = [isinstance(part, Scaled) and part.squash for part in encoder.parts]
    return tuple(
        replace(term, name=f"asinh({term.name})") if squashed[term.feature] and term.level is None else term
        for term in terms
    )


def _quoted_list(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    """Quote the first `most` names, and count the others."""
    shown = ", ".join(f"'{name}'" for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
