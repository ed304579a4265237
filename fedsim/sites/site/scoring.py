"""What a site works out on its test rows, and the summaries of it that may leave."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.analyses.scores.bootstrap import ByTraining
from fedsim.analyses.scores.summaries import summarise_scores
from fedsim.explain.attributions import sample
from fedsim.explain.backgrounds import FEWEST_ROWS
from fedsim.runtime.seeds import generator
from fedsim.sites.site.review import Review
from fedsim.sites.small_groups import group_size, nearly_constant, without_small_inputs
from fedsim.stats.agreement import cosine_distance
from fedsim.stats.resampling import Predictions
from fedsim.training.encode import EncodedFold
from fedsim.types import FEDERATED, LOCAL_ONLY, TEST, ArrayDict, Rows


@dataclass(frozen=True)
class Trained:
    """One fold's model."""

    encoded: EncodedFold
    weights: ArrayDict

    @property
    def tested(self) -> np.ndarray:
        return self.encoded.fold.positions(TEST)

    @cached_property
    def rows(self) -> Rows:
        """The encoded test rows. Those of all folds together are the site's rows once."""
        return self.encoded.rows([self.tested])[0]


def _with_test_rows(models: Sequence[Trained]) -> list[Trained]:
    """Keep the folds that test this site. Under split=site the others only train on it."""
    return [model for model in models if len(model.tested)]


def _predictions(review: Review, models: Sequence[Trained]) -> ByTraining:
    predictions = {}
    for model in _with_test_rows(models):
        task, rows, units = model.encoded.task, model.rows, review.units[model.tested]
        columns = task.prediction_columns(model.encoded.model.outputs(model.weights, rows.x))
        columns = {name: np.array(values) for name, values in (task.target_columns(rows.y) | columns).items()}
        settings = (review.design.experiment.threshold, task.to_json().get("horizon"))
        predictions[0, model.encoded.fold.index] = Predictions.of_columns(units, columns, *settings)
    return predictions


def score_summary(
    review: Review, federated: Sequence[Trained], alone: Sequence[Trained], least: int
) -> dict[str, Any]:
    """Compute the scores with their variances, and bins of risk of at least `least` rows or groups."""
    ours = _predictions(review, federated)
    lines, bins = summarise_scores(ours, _predictions(review, alone), least)
    informative = int(Predictions.joined(list(ours.values())).informative.sum())
    summary = {"scores": lines, "risk_bins": bins, "informative": informative}
    return summary | _subgroup_summaries(review, _with_test_rows(federated), ours, least)


def _subgroup_summaries(
    review: Review, federated: Sequence[Trained], predictions: ByTraining, least: int
) -> dict[str, list[dict[str, Any]]]:
    """Summarise the scores in each subgroup that may show. For the owner, `least` is 1 and all do."""
    summaries = defaultdict[str, list[dict[str, Any]]](list)
    tested = np.concatenate([model.tested for model in federated])
    for column, subgroups in review.design.dataset.subgroups.items():
        present = np.unique(subgroups.codes[tested]).tolist()
        for code in review.shown_subgroups(column, tested) if least > 1 else present:
            in_subgroup = {
                key: rows.take(kept)
                for (key, rows), model in zip(predictions.items(), federated, strict=True)
                if (kept := subgroups.codes[model.tested] == code).any()
            }
            lines, bins = summarise_scores(in_subgroup, {}, least)
            rows = Predictions.joined(list(in_subgroup.values()))
            name = {"column": column, "subgroup": subgroups.categories[code]}
            sizes = {"place": code, "tested": len(rows.labels), "informative": int(rows.informative.sum())}
            summaries["subgroup_scores"] += [name | sizes | line for line in lines]
            summaries["subgroup_risk_bins"] += [name | line for line in bins]
    return dict(summaries)


def input_moments(review: Review, model: Trained) -> ArrayDict:
    """Compute the count, mean and scatter of the test rows' inputs, for the shared background.

    The result is empty if there are too few rows.
    """
    units, least = review.units[model.tested], review.policy.min_cell
    if group_size(units) < max(least, FEWEST_ROWS):
        return {}
    x = without_small_inputs(model.rows.x, units, least).astype(np.float64)
    return {"count": np.array([len(x)]), "mean": x.mean(axis=0), "scatter": x.var(axis=0) * len(x)}


def explanation_summary(
    review: Review,
    federated: Sequence[Trained],
    alone: Sequence[Trained],
    shared: Sequence[np.ndarray] | None,
    least: int,
) -> dict[str, Any]:
    """Average the SHAP values' sizes, and the distances between explanations, over all folds.

    Each mean is of at least `least` rows or groups.

    `shared` has each fold's background. Without it the site's own test rows serve.
    """
    dataset = review.design.dataset
    shared = shared and [
        background for model, background in zip(federated, shared, strict=True) if len(model.tested)
    ]
    federated = _with_test_rows(federated)
    positions = np.concatenate(
        [fold_model.tested[_rows_to_explain(review, fold_model)] for fold_model in federated]
    )
    if group_size(units := review.units[positions]) < max(least, FEWEST_ROWS):
        return {"importance": [], "distances": []}
    against_own = np.concatenate([_shap_values(review, fold_model, None) for fold_model in federated])
    sizes, distances = {FEDERATED.label: np.abs(against_own)}, {}
    if shared is not None:
        values = np.concatenate([_shap_values(review, *pair) for pair in zip(federated, shared, strict=True)])
        sizes[FEDERATED.label], distances["background"] = np.abs(values), cosine_distance(values, against_own)
    if alone:
        of_local_model = np.concatenate([_shap_values(review, fold_model, None) for fold_model in alone])
        sizes[LOCAL_ONLY.label], distances["model"] = (
            np.abs(of_local_model),
            cosine_distance(against_own, of_local_model),
        )
    cells = np.nan_to_num(dataset.preparation.display(dataset.take(positions)), nan=np.inf)
    small = nearly_constant(cells, units, least)
    return {
        "importance": [
            {"model": model, "feature": feature, **mean}
            for model, model_sizes in sizes.items()
            for feature, column, hidden in zip(dataset.features, model_sizes.T, small, strict=True)
            if not hidden and (mean := _mean_with_error(column, units, least))
        ],
        "distances": [
            {"between": name, **mean}
            for name, by_row in distances.items()
            if (mean := _mean_with_error(by_row, units, least))
        ],
    }


def _rows_to_explain(review: Review, model: Trained) -> np.ndarray:
    """Draw this site's share of `explain.rows`, as positions among the fold's test rows."""
    experiment = review.design.experiment
    assert experiment.explain
    most = experiment.explain.rows and max(FEWEST_ROWS, experiment.explain.rows // experiment.clients)
    return sample(
        len(model.tested), most, generator(experiment.seed, "site's rows", model.encoded.fold.index)
    )


def _shap_values(review: Review, model: Trained, background: np.ndarray | None) -> np.ndarray:
    """Compute SHAP values as (rows, features), against `background` or else the site's own test rows."""
    experiment, encoded, rows = review.design.experiment, model.encoded, model.rows
    settings, draws = (
        experiment.explain,
        generator(experiment.seed, "site's explanations", encoded.fold.index),
    )
    assert settings
    site_background = rows.x[sample(len(rows), settings.background, draws)]
    explain = encoded.model.explainer(model.weights, settings.method, settings.samples)
    explanation = explain(
        rows[_rows_to_explain(review, model)], site_background if background is None else background, draws
    )
    return encoded.encoder.to_columns(explanation.values)


def _mean_with_error(values: np.ndarray, units: np.ndarray, least: int) -> dict[str, Any]:
    """Compute a mean and a standard error that allows for groups; empty if too few rows have a value.

    The mean has three digits: from more, a hub that knows the model could work out each category's count.
    """
    known = np.isfinite(values)
    if (count := group_size(units[known])) < max(least, 2):
        return {}
    values = values[known].astype(np.float64)
    residuals = np.bincount(np.unique(units[known], return_inverse=True)[1], values - values.mean())
    error = np.linalg.norm(residuals) * np.sqrt(count / (count - 1)) / len(values)
    return {
        "mean": float(f"{values.mean():.3g}"),
        "standard_error": float(f"{error:.2g}"),
        "rows": len(values),
    }
