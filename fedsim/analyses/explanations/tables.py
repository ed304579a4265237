"""The stored tables of a run's explanations, and what the summary says of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.directions import directions
from fedsim.analyses.explanations.fold_explanations import FoldExplanations
from fedsim.analyses.explanations.verdicts import ONE_FEATURE, verdict_tables
from fedsim.data.dataset import Dataset
from fedsim.explain.settings import Explain
from fedsim.stats.energy import energy_verdict
from fedsim.stats.verdict import METHOD

_LARGE_RESIDUAL = 0.05


def explanation_tables(
    settings: Explain, dataset: Dataset, folds: Sequence[FoldExplanations]
) -> tuple[dict[str, pd.DataFrame], dict[str, Any], list[str]]:
    """Tables by file name, the facts for the summary, and warnings."""
    tables = {"shap.parquet": _shap_table(dataset, folds)}
    for file in dict.fromkeys(file for fold in folds for file in fold.tables):
        parts = [part for fold in folds for part in fold.tables.get(file, ())]
        tables[file] = pd.concat(parts, ignore_index=True)
    tables |= verdict_tables(folds, dataset.features, settings.seeds)
    if "control_pairs.csv" in tables:
        by_subject = tables["control_pairs.csv"].groupby("subject", sort=False)
        judged = [{"subject": name, **energy_verdict(str(name), own)._asdict()} for name, own in by_subject]
        tables["controls.csv"] = pd.DataFrame(judged).astype({"seeds_needed": "Int64"})
    # Where each row is explained on a class of its own, a feature has no one direction.
    if dataset.kind == "table" and not dataset.task.explained_index(dataset.targets).any():
        tables["directions.csv"] = directions(dataset, folds)
    if settings.show_rows:
        positions = np.sort(np.concatenate([fold.positions for fold in folds]))
        values = list(dataset.preparation.display(dataset.take(positions)).astype(np.float32))
        tables["feature_values.parquet"] = pd.DataFrame({"row_id": dataset.ids[positions], "values": values})

    warnings = [warning for fold in folds for warning in fold.warnings] + _unexplained(folds)
    residual = _median_residual_share(folds)
    if residual is not None and residual > _LARGE_RESIDUAL:
        warnings.append(
            f"SHAP values and base value miss the model's output by a median {residual:.0%} of the outputs' "
            "standard deviation. Raise explain.samples for more exact values. If that does not help, the "
            "model has a step with no gradient, such as an embedding: use explain.method=permutation."
        )
    facts = dataset.task.explained_words() | {
        "method": settings.method,
        "samples": settings.samples,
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
    warnings = []
    for name in folds[0].scenarios:
        parts = [fold.scenarios[name] for fold in folds]
        total = sum(len(part.values) for part in parts)
        if broken := sum(np.sum(~part.finite) for part in parts):
            warnings.append(
                f"In {name}, the model's outputs or gradients are not finite for {broken:,} of {total:,} "
                "rows. Their SHAP values are stored as zeros, and how they differ cannot be told."
            )
        if zeros := sum(np.sum(part.finite & ~part.values.any(axis=1)) for part in parts):
            warnings.append(
                f"In {name}, all attributions are zero for {zeros:,} of {total:,} rows: the model is flat "
                "there, or the background is the row itself. How they differ cannot be told."
            )
    return warnings


def _median_residual_share(folds: Sequence[FoldExplanations]) -> float | None:
    """How far values and base value miss the output, in standard deviations of that model's outputs."""
    shares = []
    for each in (explained for fold in folds for explained in fold.scenarios.values()):
        outputs = each.outputs[each.finite]
        if len(outputs) and outputs.std() > 1e-6 * np.abs(outputs).max():
            rebuilt = (each.values.sum(axis=1, dtype=np.float64) + each.base_values)[each.finite]
            shares.append(np.abs(rebuilt - outputs) / outputs.std())
    return float(np.median(np.concatenate(shares))) if shares else None
