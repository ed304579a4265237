"""Which way each feature moves the federated model's output. No single row's value is stored."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.fold_explanations import FoldExplanations
from fedsim.data.dataset import Dataset
from fedsim.stats.comparisons import FEDERATED_POOLED
from fedsim.stats.ranks import gini_correlation
from fedsim.stats.support import count_units, units_off_the_mode

# A category of fewer rows would give those rows away, and would lead by chance.
_FEWEST_ROWS = 20


def directions(dataset: Dataset, folds: Sequence[FoldExplanations]) -> pd.DataFrame:
    """A number's `correlation` with its SHAP value; of categories, the `highest` and the `lowest`.

    `support` counts the rows, or groups, that a line rests on: those that differ from a number's commonest
    value, or those of the rarer of the two categories.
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
                named = [(cells[feature] == each).to_numpy() for each in (means.idxmax(), means.idxmin())]
                row["support"] = min(count_units(units[own]) for own in named)
        else:
            by_fold = [gini_correlation(numbers[own, at], values[own, at]) for own in fold_rows]
            row["correlation"] = pd.Series(by_fold).mean()
            row["support"] = units_off_the_mode(numbers[:, at], units)
        rows.append(row)
    table = pd.DataFrame(rows, columns=["feature", "correlation", "highest", "lowest", "support"])
    return table.astype({"support": "Int64"})
