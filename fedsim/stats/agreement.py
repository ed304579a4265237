"""Measures that compare explanations: row by row, by the features' ranks, and against a feature's values.

A row whose explanation is all zeros (or not finite) on either side has no direction and no top features:
every row measure of it is NaN, and summaries leave it out.
"""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

TOPS = (5, 10, 15)


def directions(values: np.ndarray) -> np.ndarray:
    """Each row scaled to length 1, or NaN where it has no direction."""
    values = np.asarray(values, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        values = values / np.abs(values).max(axis=-1, keepdims=True)  # so that squares stay in range
        return values / np.linalg.norm(values, axis=-1, keepdims=True)


def distance_parts(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each feature's part of the cosine distance, (n, features): a row's parts add up to its distance."""
    return (directions(a) - directions(b)) ** 2 / 2


def cosine_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """1 - cosine of each pair of rows: 0 for the same direction, 2 for opposite ones."""
    return np.minimum(distance_parts(a, b).sum(axis=-1), 2.0)


def ranks(values: np.ndarray) -> np.ndarray:
    """Each feature's place by |value|, from 0. Of tied features the earlier column comes first."""
    return np.argsort(np.argsort(-np.abs(values), axis=-1, kind="stable"), axis=-1)


def row_measures(a: np.ndarray, b: np.ndarray) -> pd.DataFrame:
    """Measure how far two explanations, each (rows, features), agree in each row.

    The columns are `cosine`, and for each l `overlap@l`, `sign@l` and `sign_fraction@l`.

    A feature whose value is 0 is never among the top l, so the overlap is at most the number of features
    that have a value. With an empty overlap `sign@l` is 0 and `sign_fraction@l` is NaN.
    """
    a, b = np.asarray(a), np.asarray(b)
    cosine = cosine_distance(a, b)
    undefined = np.isnan(cosine)
    worse_rank = np.where((a != 0) & (b != 0), np.maximum(ranks(a), ranks(b)), max(TOPS))
    same_sign = (a > 0) == (b > 0)
    columns = {"cosine": cosine}
    for top in TOPS:
        shared = worse_rank < top
        overlap = np.where(undefined, np.nan, shared.sum(axis=1))
        agreeing = np.where(undefined, np.nan, (shared & same_sign).sum(axis=1))
        columns[f"overlap@{top}"] = overlap
        columns[f"sign@{top}"] = agreeing
        columns[f"sign_fraction@{top}"] = agreeing / np.where(overlap > 0, overlap, np.nan)
    return pd.DataFrame(columns)


def summarise(measures: pd.DataFrame) -> pd.DataFrame:
    """Give each measure's `mean`, `median` and count of `rows`, over the rows where it is defined."""
    defined = measures.dropna(axis="columns", how="all")
    summary = {"mean": defined.mean(), "median": defined.median(), "rows": defined.count()}
    return pd.DataFrame(summary).rename_axis("metric").reset_index()


def median_distance(a: np.ndarray, b: np.ndarray) -> float:
    """The median cosine distance over the rows that have one; NaN if none has."""
    distances = cosine_distance(a, b)
    defined = distances[~np.isnan(distances)]
    return float(np.median(defined)) if len(defined) else np.nan


def rank_intervals(importances: pd.DataFrame, features: list[str]) -> pd.DataFrame:
    """Rank `features` by mean importance, and give each rank an interval.

    `importances` has a row for each model and a column for each feature. The result has the columns
    `importance`, `rank`, `best` and `worst`.

    A feature ranks below all that are surely above it, and above all that are surely below. Those are paired
    t tests with Bonferroni's allowance, so that each feature's interval holds its rank 95 times in 100.
    """
    models, count = importances.shape
    mean = importances.mean()
    quantile = stdtrit(models - 1, 1 - 0.025 / max(count - 1, 1))
    rows = []
    for feature in features:
        leads = importances.sub(importances[feature], axis="index")
        half_width = quantile * leads.std() / np.sqrt(models)
        rows.append((1 + (leads.mean() > half_width).sum(), count - (leads.mean() < -half_width).sum()))
    ranks = mean.rank(ascending=False, method="first").astype(int)
    intervals = pd.DataFrame(rows, index=features, columns=["best", "worst"])
    return intervals.assign(importance=mean, rank=ranks)


def gini_correlation(feature: np.ndarray, shap: np.ndarray) -> float:
    """Measure how steadily a feature's SHAP values rise or fall with its value.

    1 if SHAP values rise with the feature, in any shape, and -1 if they fall. NaN if either is constant.

    Rows count by the size of their value: Spearman's would be led by the many whose values are all but 0.
    """
    both = pd.DataFrame({"feature": feature, "shap": shap}, dtype=float).dropna()
    if both.nunique().min() < 2:
        return np.nan
    by_feature, by_itself = both.rank().T @ (both["shap"] - both["shap"].mean())
    return float(by_feature / by_itself)
