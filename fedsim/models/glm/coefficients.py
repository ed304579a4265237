"""Which coefficients a GLM has, and the rows of coefficients.csv."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit  # scipy.stats takes most of a second to import.

from fedsim.data.encoding.glm_encoder import OTHER, SITE
from fedsim.models.glm import inference, small_sites, sums
from fedsim.models.glm.inference import Estimates, Fit, Totals
from fedsim.models.glm.model import GlmModel
from fedsim.models.glm.sums import INTERCEPTS, SITE_SHARES, SITES, SLOPES
from fedsim.models.glm.terms import Term, terms_of
from fedsim.types import ArrayDict, ModelId
from fedsim.wording import listed

INTERCEPT = "intercept"
CONSTANT, OF_SITES = "is constant", "is constant within each site"
SEPARATED = "has an infinite estimate"
_BETWEEN_SITES = 0.9
"""With so much of its variance between the sites, a term belongs to them."""


@dataclass(frozen=True)
class Specification:
    """A GLM's coefficients: for each row of slopes the intercepts, the terms, and each site's shift.

    `collinear` says for each term that the rows cannot tell why. `of_sites` are the places of the terms that
    vary almost only between sites, in a model without their intercepts. `site_rows` counts each site's rows
    in the fit, which are fewer than it has where only the complete ones count.
    """

    model: GlmModel
    features: Sequence[str] = ()
    collinear: Mapping[str, str] = field(default_factory=dict)
    of_sites: Sequence[int] = ()
    site_rows: Sequence[float] = ()

    @classmethod
    def of(cls, totals: Totals, model: GlmModel, features: Sequence[str]) -> "Specification":
        """Find the terms that are collinear or belong to the sites, from exact `totals` over all rows."""
        moments = totals(sums.moments, model.zeros | model.site_shares)
        gram, terms = moments["gram"], terms_of(model.encoder, features).fitted
        sizes, names = np.diag(gram)[1:], [term.name for term in terms]
        overall, within = (_centred(gram, means) for means in (gram[:1], moments.get("by_site", gram[:1])))
        adjusted = SITES in model.zeros
        collinear = {}
        for place, others in inference.dependencies(within if adjusted else overall, sizes).items():
            cause = OF_SITES if overall[place, place] > 1e-9 * sizes[place] else CONSTANT
            causes = listed([repr(names[other]) for other in others], 4)
            collinear[names[place]] = f"follows from {causes}" if others else cause
        between = np.diag(within) < (1 - _BETWEEN_SITES) * np.diag(overall)
        of_sites = [at for at in np.flatnonzero(between).tolist() if names[at] not in collinear]
        site_rows = moments["by_site"][:, 0].round().tolist() if "by_site" in moments else []
        return cls(model, features, collinear, () if adjusted else of_sites, site_rows)

    @property
    def start(self) -> ArrayDict:
        """Zero weights, with the sites' shares of the rows in the fit."""
        zeros, rows = self.model.zeros, np.array(self.site_rows)
        return zeros | {SITE_SHARES: rows / rows.sum()} if SITES in zeros and rows.any() else zeros

    @cached_property
    def terms(self) -> list[Term]:
        return terms_of(self.model.encoder, self.features).fitted

    @property
    def has_classes(self) -> bool:
        """Whether each later class is set against the first."""
        return len(getattr(self.model.task, "classes", ())) > 2

    def fitter(self, l2: float, clustered: bool) -> inference.Fitter:
        """Make the fitter. A penalty shares an effect among collinear terms; else the later are left out."""
        model, reasons = self.model, [self.collinear.get(term.name) for term in self.terms]
        free = [at for at, why in enumerate(reasons) if not why or (l2 and why not in (CONSTANT, OF_SITES))]
        sites = int(np.count_nonzero(self.site_rows))
        gaussian = model.task.name == "regression"
        remedy = small_sites.remedy(model.task, self.site_rows) if SITES in model.zeros and not l2 else ""
        return inference.Fitter(free, self.has_classes, l2, gaussian, clustered, self.of_sites, sites, remedy)

    @cached_property
    def outputs(self) -> dict[str, np.ndarray]:
        """By class or cause, the mix of the rows of slopes that is reported. A single row has no name."""
        task, rows = self.model.task, np.eye(len(self.model.zeros[SLOPES]))
        if self.has_classes:
            return dict(zip(task.to_json()["classes"][1:], rows[1:] - rows[0], strict=True))
        return (
            dict(zip(getattr(task, "cause_names", ()), rows, strict=True)) if len(rows) > 1 else {"": rows[0]}
        )

    def output_column(self, names: Sequence[str] | pd.Series) -> dict[str, list[str]]:
        """Make the column that names each line's class or cause, where there are several."""
        return {} if "" in self.outputs else {"class" if self.has_classes else "cause": list(names)}

    def contrasts(
        self,
        mix: np.ndarray,
        slopes: np.ndarray,
        intercepts: np.ndarray | None = None,
        sites: np.ndarray | None = None,
    ) -> np.ndarray:
        """Turn contrasts of one output's slopes, intercepts and sites into contrasts of all weights."""
        zeros, count = self.model.zeros, len(slopes)
        if intercepts is None:
            intercepts = np.zeros((count, len(zeros[INTERCEPTS]) // len(mix)))
        if sites is None:
            sites = np.zeros((count, len(zeros.get(SITES, ()))))
        whole = np.hstack([np.kron(mix, intercepts), np.kron(mix, slopes), np.kron(sites, mix)])
        return whole * (getattr(self.model.task, "scale", None) or 1.0)

    @cached_property
    def intercept_names(self) -> list[str]:
        name = f"({INTERCEPT})" if any(term.name == INTERCEPT for term in self.terms) else INTERCEPT
        edges = getattr(self.model.task, "edges", ())
        return [f"{name} ({start:g} to {end:g})" for start, end in zip((0, *edges), edges, strict=False)] or [
            name
        ]

    @cached_property
    def site_names(self) -> list[str]:
        table = self.model.table
        return list(table.sites) if table and table.site_intercepts else []

    def all_contrasts(self, weights: ArrayDict) -> np.ndarray:
        """Give each coefficient's contrast. An intercept is that of the sites' mean, by their shares."""
        to_units, sites = self.model.terms.to_own_units, len(self.site_names)
        shares = weights.get(SITE_SHARES, np.zeros(0))
        count, terms = len(self.intercept_names), len(self.terms)
        slopes = np.vstack([np.tile(to_units[0, 1:], (count, 1)), to_units[1:, 1:], np.zeros((sites, terms))])
        by_site = np.vstack([np.tile(shares, (count, 1)), np.zeros((terms, sites)), np.eye(sites) - shares])
        intercepts = np.eye(len(slopes), count)
        return np.vstack([self.contrasts(mix, slopes, intercepts, by_site) for mix in self.outputs.values()])

    @cached_property
    def labels(self) -> pd.DataFrame:
        """A row for each coefficient. `step` is the change that `standardised` is for."""
        lines: list[dict[str, object]] = [
            {"term": name, "role": INTERCEPT, "reference": ""} for name in self.intercept_names
        ]
        lines += [
            {"term": term.name, "role": "spline" if term.in_spline else "term", "reference": term.reference}
            | {"variable": term.group, "step": term.step, "unit": term.unit}
            for term in self.terms
        ]
        lines += [
            {"term": f"{SITE}={name}", "role": "site", "reference": "all sites"} for name in self.site_names
        ]
        table = pd.DataFrame([line | {"output": name} for name in self.outputs for line in lines])
        return table.reindex(columns=["term", "role", "reference", "variable", "step", "unit", "output"])

    def estimates(self, fit: Fit) -> Estimates:
        """Estimate each coefficient, in the columns' and the target's own units."""
        estimates, roles = fit.estimates(self.all_contrasts(fit.weights)), self.labels["role"].to_numpy()
        values = estimates.values + getattr(self.model.task, "centre", 0.0) * (roles == INTERCEPT)
        separated = estimates.separated
        if (shrunken := self.shrunken_sites(fit)).any() and (
            shares := fit.weights[SITE_SHARES] * ~shrunken
        ).any():
            of_others = self.all_contrasts({SITE_SHARES: shares / shares.sum()})
            separated = fit.estimates(of_others).separated & (roles != "site")
        return estimates._replace(values=values, separated=separated)

    def shrunken_sites(self, fit: Fit) -> np.ndarray:
        """Mark the sites whose intercepts would be infinite, as where all rows have one outcome."""
        if not (self.site_names and fit.separated.size):
            return np.zeros(len(self.site_names), bool)
        shifts = fit.separated[-fit.weights[SITES].size :].reshape(len(self.site_names), -1)
        in_fit = fit.weights[SITE_SHARES] > 0
        return np.asarray(in_fit & (np.abs(shifts - np.median(shifts[in_fit], axis=0)).max(axis=1) > 1e-4))

    def table(self, fit: Fit, model: ModelId, penalised: bool = False) -> pd.DataFrame:
        """Tabulate the estimates that mean something, with their intervals."""
        labels, estimates = self.labels, self.estimates(fit)
        if penalised and model.client is None:  # The penalty settles what the rows leave open.
            estimates = estimates._replace(unidentified=np.zeros(len(labels), bool))
        values, errors = estimates.values, estimates.errors
        half_width = stdtrit(estimates.freedom, 0.975) * errors
        with np.errstate(all="ignore"):
            table = pd.DataFrame(
                {
                    "model": model.label,
                    "term": labels["term"],
                    "estimate": values,
                    "standard_error": errors,
                    "low": values - half_width,
                    "high": values + half_width,
                    "p_value": 2 * stdtr(estimates.freedom, -np.abs(values / errors)),
                    "standardised": values * labels["step"],
                    "reference": labels["reference"],
                    **self.output_column(labels["output"]),
                    "client": pd.array([model.client] * len(values), "Int64"),
                    **{name: labels[name] for name in ("role", "variable", "unit")},
                }
            )
        fitted = {self.terms[at].name for at in self.fitter(float(penalised), False).terms}
        return table[estimates.usable & (labels["term"].isin(fitted) | labels["step"].isna())]

    def omitted(self, fit: Fit, doubt: str, penalised: bool = False) -> dict[str, str]:
        """Say for each term that has no line why not. `doubt` is the reason for a doubtful one."""
        estimates, reasons = self.estimates(fit), dict[str, str]()
        is_term = self.labels["step"].notna().to_numpy()
        for marks, reason in ((estimates.doubtful, doubt), (estimates.separated, SEPARATED)):
            reasons |= dict.fromkeys(self.labels["term"][marks & is_term], reason)
        for name, reason in self.collinear.items():
            unused_other = reason == CONSTANT and f"={OTHER}" in name
            if not unused_other and (not penalised or reason in (CONSTANT, OF_SITES)):
                reasons[name] = reason
        return reasons

    def wholly_separated(self, fit: Fit) -> bool:
        """Whether separation is complete, so that no slope has a finite estimate."""
        fitted = self.labels["step"].notna() & ~self.labels["term"].isin(self.collinear)
        return bool(fitted.any() and self.estimates(fit).separated[fitted].all())


def _centred(gram: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Centre a Gram matrix within groups, from each one's count and sums."""
    totals = totals[totals[:, 0] > 0.5]
    return np.asarray(gram[1:, 1:] - (totals[:, 1:].T / totals[:, 0]) @ totals[:, 1:])
