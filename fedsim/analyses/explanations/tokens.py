"""Explanations of text by token. A position means nothing from one text to the next."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.explainer import FoldExplanations
from fedsim.data.dataset import Dataset
from fedsim.training.encode import EncodedFold

_FEWEST_ROWS = 3
"""A rarer token, such as a name, could give its text away."""


def vocabulary_of(encoded: EncodedFold) -> Sequence[str]:
    """Give the tokens' names: the data's, or else those of a Hugging Face model. Empty if there are none."""
    dataset = encoded.design.dataset
    if dataset.vocabulary or not (dataset.holds_integers and len(dataset.row_shape) == 1):
        return dataset.vocabulary
    from fedsim.models.neural.hub_models import model_vocabulary  # It imports torch.

    return model_vocabulary(getattr(encoded.model, "module", None))


def token_importance(
    dataset: Dataset, folds: Sequence[FoldExplanations], vocabulary: Sequence[str], show_rows: bool
) -> pd.DataFrame:
    """Make token_importance.csv: by scenario, each token's mean value and its part in a text's |values|."""
    tokens = np.concatenate([np.asarray(dataset.take(fold.positions)) for fold in folds])
    texts = np.repeat(np.arange(len(tokens)), tokens.shape[1])
    tables = []
    for scenario in folds[0].scenarios:
        values = np.concatenate([fold.scenarios[scenario].values for fold in folds]).ravel()
        uses = pd.DataFrame({"text": texts, "value": values, "part": np.abs(values) / len(tokens)})
        by_token = uses.groupby(tokens.ravel()).agg(
            importance=("part", "sum"), mean_value=("value", "mean"), rows=("text", "nunique")
        )
        by_token = by_token[by_token["rows"] >= (1 if show_rows else _FEWEST_ROWS)]
        by_token.insert(0, "token", [vocabulary[number] for number in by_token.index])
        by_token.insert(0, "scenario", scenario)
        tables.append(by_token.sort_values("importance", ascending=False, kind="stable"))
    return pd.concat(tables, ignore_index=True)
