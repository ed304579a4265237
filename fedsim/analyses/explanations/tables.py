"""The stored tables of a run's explanations: importances, directions and verdicts, over all folds."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.explainer import FoldExplanations, GapAndFloor
from fedsim.data.dataset import Dataset
from fedsim.explain.settings import SHAP_METHODS, Explain, built_in_method
from fedsim.settings.plugins import Plugin
from fedsim.stats import verdict as method
from fedsim.stats.agreement import gini_correlation
from fedsim.stats.comparisons import CENTRAL_GAP, FEDERATED_POOLED, FLOOR_OF
from fedsim.stats.energy import energy_verdict, seed_verdict
from fedsim.stats.support import count_units, units_off_the_mode
from fedsim.stats.verdict import METHOD, Verdict
from fedsim.stats.wording import ONE_FEATURE, verdict_note

_LARGE_RESIDUAL = 0.05


def explanation_tables(
    settings: Explain, dataset: Dataset, folds: Sequence[FoldExplanations]
) -> tuple[dict[str, pd.DataFrame], dict[str, Any], list[str]]:
    """Join the folds' explanations into tables by file name, facts for the summary, and warnings."""
    tables = {"shap.parquet": _shap_table(dataset, folds)}
    for file in dict.fromkeys(file for fold in folds for file in fold.tables):
        parts = [part for fold in folds for part in fold.tables.get(file, ())]
        tables[file] = pd.concat(parts, ignore_index=True)
    tables |= verdict_tables(folds, dataset.features, settings.seeds)
    if "control_pairs.csv" in tables:
        by_subject = tables["control_pairs.csv"].groupby("subject", sort=False)
        judged = [
            {"subject": name, **energy_verdict(str(name), pairs)._asdict()} for name, pairs in by_subject
        ]
        tables["controls.csv"] = pd.DataFrame(judged).astype({"seeds_needed": "Int64"})
    # Where each row is explained on a class of its own, a feature has no one direction. And the sign of a
    # user's values, such as a saliency's, need not say which way the output moves.
    has_directions = built_in_method(settings) and not dataset.task.explained_index(dataset.targets).any()
    if dataset.kind == "table" and has_directions:
        tables["directions.csv"] = directions(dataset, folds)
    if settings.show_rows:
        positions = np.sort(np.concatenate([fold.positions for fold in folds]))
        values = list(dataset.preparation.display(dataset.take(positions)).astype(np.float32))
        tables["feature_values.parquet"] = pd.DataFrame({"row_id": dataset.ids[positions], "values": values})

    warnings = [warning for fold in folds for warning in fold.warnings] + _unexplained(folds)
    # A user's values need not add up to anything.
    residual = _median_residual_share(folds) if built_in_method(settings) else None
    if residual is not None and residual > _LARGE_RESIDUAL:
        warnings.append(
            f"Attributions and base value miss the model's output by a median {residual:.0%} of the outputs' "
            "standard deviation. Raise explain.samples for more exact values. If that does not help, the "
            "model has a step with no gradient, such as an embedding: use explain.method=permutation."
        )
    words = dataset.task.explained_words() | (
        {} if built_in_method(settings) else {"unit": "the explainer's units"}
    )
    facts = words | {
        "method": Plugin.of(settings.method).name,
        "is_shap": settings.method in SHAP_METHODS,
        "samples": settings.samples if built_in_method(settings) else None,
        "background": max(fold.background_rows for fold in folds),
        "rows_explained": sum(len(fold.positions) for fold in folds),
        "rows_total": sum(len(fold.test_rows) for fold in folds),
        "floor_rows": sum(fold.floor_rows for fold in folds) if settings.floors or settings.every else None,
        "median_residual_share": residual,
        "verdict_method": METHOD if settings.floors else None,
        "controls": settings.floors,
        "notes": [ONE_FEATURE] if len(dataset.features) == 1 else [],
    }
    return tables, facts, warnings


def _shap_table(dataset: Dataset, folds: Sequence[FoldExplanations]) -> pd.DataFrame:
    """Make shap.parquet: the SHAP values of each explained row under each scenario."""
    parts = [
        pd.DataFrame(
            {
                "fold": fold.index,
                "scenario": name,
                "client": fold.clients,
                "row_id": dataset.ids[fold.positions],
                "base_value": explained.base_values,
                "output": explained.outputs,
                "values": list(explained.values),
                **dataset.task.explained_columns(dataset.targets[fold.positions]),
            }
        )
        for fold in folds
        for name, explained in fold.scenarios.items()
    ]
    return pd.concat(parts, ignore_index=True)


def _unexplained(folds: Sequence[FoldExplanations]) -> list[str]:
    """Warn of rows whose SHAP values are not finite, or are all zero."""
    warnings = []
    for name in folds[0].scenarios:
        parts = [fold.scenarios[name] for fold in folds]
        total = sum(len(part.values) for part in parts)
        if broken := sum(np.sum(~part.finite) for part in parts):
            warnings.append(
                f"In {name}, the model's outputs or gradients are not finite for {broken:,} of {total:,} "
                "rows. Their SHAP values are stored as zeros, so they cannot be compared."
            )
        if zeros := sum(np.sum(part.finite & ~part.values.any(axis=1)) for part in parts):
            warnings.append(
                f"In {name}, all attributions are zero for {zeros:,} of {total:,} rows: the model is flat "
                "there, or the background is the row itself. These rows cannot be compared."
            )
    return warnings


def _median_residual_share(folds: Sequence[FoldExplanations]) -> float | None:
    """Measure how far SHAP values and base value miss the output, in SDs of that model's outputs."""
    shares = []
    for scenario in (explained for fold in folds for explained in fold.scenarios.values()):
        outputs = scenario.outputs[scenario.finite]
        if len(outputs) and outputs.std() > 1e-6 * np.abs(outputs).max():
            rebuilt = (scenario.values.sum(axis=1, dtype=np.float64) + scenario.base_values)[scenario.finite]
            shares.append(np.abs(rebuilt - outputs) / outputs.std())
    return float(np.median(np.concatenate(shares))) if shares else None


# A category of fewer rows would give those rows away, and would lead by chance.
_FEWEST_ROWS = 20


def directions(dataset: Dataset, folds: Sequence[FoldExplanations]) -> pd.DataFrame:
    """Make directions.csv: which way each feature moves the prediction.

    A number has its `correlation` with its SHAP value, and a category the `highest` and the `lowest`.
    `support` counts the rows, or groups, behind an entry: those that differ from a number's commonest value,
    or those of the rarer of the two categories.
    """
    positions = np.concatenate([fold.positions for fold in folds])
    cells, rows = dataset.take(positions), []
    units = positions if dataset.groups is None else dataset.groups[positions]
    values = np.concatenate([fold.scenarios[FEDERATED_POOLED].values for fold in folds])
    fold_rows = np.split(np.arange(len(values)), np.cumsum([len(fold.positions) for fold in folds])[:-1])
    numbers = dataset.preparation.display(cells)
    for at, feature in enumerate(dataset.features):
        row: dict[str, object] = {"feature": feature}
        if isinstance(cells[feature].dtype, pd.CategoricalDtype):
            by_category = pd.Series(values[:, at]).groupby(cells[feature].array, observed=True)
            means = by_category.mean()[by_category.size() >= _FEWEST_ROWS]
            if means.nunique() > 1:
                row |= {"highest": f"{feature} = {means.idxmax()}", "lowest": f"{feature} = {means.idxmin()}"}
                named = [
                    (cells[feature] == category).to_numpy() for category in (means.idxmax(), means.idxmin())
                ]
                row["support"] = min(count_units(units[in_category]) for in_category in named)
        else:
            by_fold = [gini_correlation(numbers[in_fold, at], values[in_fold, at]) for in_fold in fold_rows]
            row["correlation"] = pd.Series(by_fold).mean()
            row["support"] = units_off_the_mode(numbers[:, at], units)
        rows.append(row)
    table = pd.DataFrame(rows, columns=["feature", "correlation", "highest", "lowest", "support"])
    return table.astype({"support": "Int64"})


def verdict_tables(
    folds: Sequence[FoldExplanations], features: Sequence[str], seeds: int
) -> dict[str, pd.DataFrame]:
    """Make verdicts.csv and gap_features.csv, for the comparisons that have a floor."""
    rows, feature_shares = [], []
    for comparison, floor in FLOOR_OF.items():
        gaps = [fold.gaps[comparison] for fold in folds if comparison in fold.gaps]
        if not gaps:
            continue
        row = {"comparison": comparison, "floor": floor}
        usable = [gap for gap in gaps if np.isfinite([*gap.distances, *gap.floors]).all()]
        if len(features) == 1 or not usable:
            note = "Attributions are all zero or not finite, so whether they differ cannot be told."
            replicates = seeds if comparison == CENTRAL_GAP else len(gaps[0].floors)
            blank = {"verdict": "undecided", "replicates": replicates}
            rows.append(row | blank | {"note": ONE_FEATURE if len(features) == 1 else note})
            continue
        by_fold = GapAndFloor(*map(np.stack, zip(*usable, strict=True)))
        mean = GapAndFloor(*(stacked.mean(axis=0) for stacked in by_fold))
        if comparison == CENTRAL_GAP:
            verdict = seed_verdict(by_fold.distances, by_fold.floors, seeds)
        else:
            verdict = method.partition_verdict(mean.distances[0], mean.floors)
        shares = pd.Series(method.gap_shares(mean.parts, mean.floor_parts), features)
        shares = shares[shares > 0].sort_values(ascending=False, kind="stable")
        feature_shares.append(
            pd.DataFrame({"comparison": comparison, "feature": shares.index, "share": shares.array})
        )
        sentences = [verdict_note(comparison, verdict, shares)]
        if unusable := len(gaps) - len(usable):
            sentences.append(f"{unusable} of {len(gaps)} folds had nothing to compare.")
        if len(usable) == 1:
            sentences.append("From one fold, whether this holds for other splits of the data cannot be told.")
        rows.append(row | asdict(verdict) | {"note": " ".join(sentences)})
    if not rows:
        return {}
    columns = ["comparison", "floor", *(column.name for column in fields(Verdict)), "note"]
    verdicts = pd.DataFrame(rows, columns=columns).astype({"more_needed": "Int64"}).assign(level=method.LEVEL)
    return {"verdicts.csv": verdicts} | (
        {"gap_features.csv": pd.concat(feature_shares)} if feature_shares else {}
    )
