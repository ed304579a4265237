"""A simulation's predictions for its test rows, and their scores."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.analyses.analysis import Analysis, TrainedFold, listed_analysis
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold
from fedsim.training.train import Training
from fedsim.types import FEDERATED, SPLIT_NAMES, SUBGROUP, TEST, UNUSED, ModelId

Pieces = Iterator[tuple[str, pd.DataFrame]]
"""Rows of tables, by the file's name."""


@listed_analysis
class RowPredictions(Analysis):
    """Stores each row's split and client, each model's predictions and scores, and the hooks' arrays."""

    needs_pooled_rows, needs_test_rows = True, False

    def add_fold(self, trained: TrainedFold) -> None:
        """Add the fold's assignments, predictions, scores and hooks' arrays to the tables."""
        design, fold, federated = self.design, trained.fold, trained.trainings[FEDERATED][0]
        pieces = [("assignments.parquet", assignments(design, fold))]
        for model, (training, *_) in trained.trainings.items():
            pieces += model_tables(trained.encodings[model], model, training)
        for file, piece in (*pieces, *hook_tables(design, fold, federated)):
            self.results.tables[file].append(piece)
        if len(federated.outputs) and not design.dataset.task.usable(federated.outputs):
            self.results.warnings.append(
                f"In fold {fold.index} the federated model's outputs are not finite: noise or the learning "
                "rate destroyed it. Such rows are scored as even guesses."
            )

    def finish(self) -> None:
        """Store the rows' digests, by which a study that starts from these models knows what they saw."""
        dataset = self.design.dataset
        digests = pd.DataFrame({"row_id": dataset.ids, "digest": dataset.row_digests})
        self.results.tables["row_digests.parquet"].append(digests)


def assignments(design: Design, fold: Fold) -> pd.DataFrame:
    """Make a fold's rows of assignments.parquet: each row's split, client and target."""
    dataset = design.dataset
    columns = {
        "fold": fold.index,
        "row_id": dataset.ids,
        "split": pd.array(SPLIT_NAMES, "str")[fold.splits],
        "client": fold.owners,
        **dataset.task.target_columns(dataset.targets),
    }
    columns |= {f"{SUBGROUP}{name}": subgroups for name, subgroups in dataset.subgroups.items()}
    if dataset.sites is not None:
        columns["site"] = dataset.sites
    table = pd.DataFrame(columns if dataset.groups is None else {**columns, "group": dataset.groups})
    return table[fold.splits != UNUSED]


def model_tables(encoded: EncodedFold, model: ModelId, training: Training) -> Pieces:
    """Yield one model's predictions, and its scores overall, by client and by subgroup."""
    dataset, fold, task, outputs = encoded.design.dataset, encoded.fold, encoded.task, training.outputs
    positions = fold.positions(TEST, model.client)
    if not len(positions):
        return
    targets, owners = dataset.targets[positions], fold.owners[positions]
    key = {"fold": fold.index, "model": model.label}
    rows = {**key, "row_id": dataset.ids[positions], **task.target_columns(targets)}
    yield "predictions.parquet", pd.DataFrame(rows | task.prediction_columns(outputs))
    client_scores = [
        {
            **key,
            "client": client,
            **task.final_scores(outputs[in_part], targets[in_part]),
            "rows": int(in_part.sum()),
        }
        for client in np.unique(owners)
        for in_part in [owners == client]
    ]
    yield "client_scores.csv", pd.DataFrame(client_scores)
    if model.client is None:
        by_subgroup = [
            {**key, "column": column, "value": value}
            | {**task.final_scores(outputs[in_part], targets[in_part]), "rows": int(in_part.sum())}
            for column, subgroups in dataset.subgroups.items()
            for code, value in enumerate(subgroups.categories)
            if (in_part := subgroups.codes[positions] == code).any()
        ]
        if by_subgroup:
            yield "subgroup_scores.csv", pd.DataFrame(by_subgroup)
        yield "scores.csv", pd.DataFrame([{**key, **task.final_scores(outputs, targets)}])
        if training.validation:
            yield "validation_scores.csv", pd.DataFrame([key | training.validation])


def hook_tables(design: Design, fold: Fold, federated: Training) -> Pieces:
    """Yield a fold's rows of hooks.parquet: each array that a hook returned."""
    for hook in design.experiment.hooks:
        # The last call, on the model that is kept, takes the place of that round's earlier one.
        arrays = {
            (observation.round, observation.client, name): array
            for observation in federated.rounds.observations
            if observation.hook == hook
            for name, array in observation.arrays.items()
        }
        entries = [
            {
                "fold": fold.index,
                "hook": hook,
                "round": server_round,
                "final": server_round == federated.rounds.kept_round,
                "client": client,
                "name": name,
                "shape": np.array(array.shape, np.int64),
                "values": array.ravel().astype(np.float64),
            }
            for (server_round, client, name), array in arrays.items()
        ]
        if entries:
            yield "hooks.parquet", pd.DataFrame(entries)
