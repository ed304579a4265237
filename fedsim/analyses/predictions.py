"""One fold's trainings as pieces of the stored tables, and as warnings."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold
from fedsim.training.history import history_table
from fedsim.training.train import Training
from fedsim.types import CENTRAL, SPLIT_NAMES, SUBGROUP, TEST, UNUSED, ModelId

Pieces = Iterator[tuple[str, pd.DataFrame]]
"""Rows of tables, by the file's name."""
_RISING_ROUNDS, _RISE, _STEADY = 3, 1.05, 0.8


def assignments(design: Design, fold: Fold) -> pd.DataFrame:
    dataset = design.dataset
    columns = {
        "fold": fold.index,
        "row_id": dataset.ids,
        "split": pd.array(SPLIT_NAMES, "str")[fold.splits],
        "client": fold.owners,
        **dataset.task.target_columns(dataset.targets),
    }
    columns |= {f"{SUBGROUP}{name}": each for name, each in dataset.subgroups.items()}
    table = pd.DataFrame(columns if dataset.groups is None else {**columns, "group": dataset.groups})
    return table[fold.splits != UNUSED]


def model_tables(encoded: EncodedFold, model: ModelId, training: Training) -> Pieces:
    dataset, fold, task, outputs = encoded.design.dataset, encoded.fold, encoded.task, training.outputs
    positions = fold.positions(TEST, model.client)
    if not len(positions):
        return
    targets, owners = dataset.targets[positions], fold.owners[positions]
    key = {"fold": fold.index, "model": model.label}
    rows = {**key, "row_id": dataset.ids[positions], **task.target_columns(targets)}
    yield "predictions.parquet", pd.DataFrame(rows | task.prediction_columns(outputs))
    client_scores = [
        {**key, "client": client, **task.final_scores(outputs[own], targets[own]), "rows": int(own.sum())}
        for client in np.unique(owners)
        for own in [owners == client]
    ]
    yield "client_scores.csv", pd.DataFrame(client_scores)
    if model.client is None:
        by_subgroup = [
            {**key, "column": column, "value": value}
            | {**task.final_scores(outputs[own], targets[own]), "rows": int(own.sum())}
            for column, subgroups in dataset.subgroups.items()
            for code, value in enumerate(subgroups.categories)
            if (own := subgroups.codes[positions] == code).any()
        ]
        if by_subgroup:
            yield "subgroup_scores.csv", pd.DataFrame(by_subgroup)
        yield "scores.csv", pd.DataFrame([{**key, **task.final_scores(outputs, targets)}])
        yield "history.csv", history_table(encoded.design, fold.index, model, training.rounds.history)
        if training.validation:
            yield "validation_scores.csv", pd.DataFrame([key | training.validation])


def hook_tables(design: Design, fold: Fold, federated: Training) -> Pieces:
    for hook in design.experiment.hooks:
        # The last call, on the model that is kept, takes the place of that round's earlier one.
        arrays = {
            (each.round, each.client, name): array
            for each in federated.rounds.observations
            if each.hook == hook
            for name, array in each.arrays.items()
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


def overfitting_warnings(model: ModelId, training: Training) -> Iterator[str]:
    """Only a steady rise counts, since few rows make a noisy loss. No fold is named, to say it once."""
    losses = np.array([each.validation.get("loss", np.nan) for each in training.rounds.history])
    if not np.isfinite(losses).all():
        return
    rise = losses[losses.argmin() :]
    if len(rise) <= _RISING_ROUNDS or rise[-1] < _RISE * rise[0]:
        return
    if np.corrcoef(np.arange(len(rise)), rise)[0, 1] >= _STEADY:
        kept = (
            "The weights that are kept come from after its lowest point: metric=loss would stop there."
            if training.rounds.kept_round > losses.argmin() + 1
            else "The weights that are kept come from before the rise."
        )
        length = "central_epochs" if model == CENTRAL else "rounds"
        yield (
            f"The {model.kind} model's validation loss keeps rising, as it does when a model overfits (see "
            f"validation_loss in history.csv). {kept} Against overfitting, raise optimizer.weight_decay, "
            f"lower {length}, or take a smaller model."
        )


def training_warnings(design: Design, fold: Fold, federated: Training) -> Iterator[str]:
    if not design.dataset.task.usable(federated.outputs):
        yield (
            f"In fold {fold.index} the federated model's outputs are not finite: noise or the learning rate "
            "destroyed it. Such rows are scored as even guesses."
        )
    yield from round_warnings(design, fold, federated)


def round_warnings(design: Design, fold: Fold, federated: Training) -> Iterator[str]:
    traffic = [each.traffic for each in federated.rounds.history if each.traffic]
    where = f"In fold {fold.index}"
    if (
        federated.path == "newton"
        and not federated.rounds.settled
        and len(traffic) == design.experiment.rounds
    ):
        yield (
            f"The GLM's Newton steps had not converged after rounds={len(traffic)}, so the federated model "
            "is not yet the best fit to its rows. Raise rounds, or leave it out."
        )
    if skipped := sum(not each.released for each in traffic):
        why = "too few clients replied" if design.plan.pooled else "the strategy aggregated nothing"
        yield f"{where}, {skipped} of {len(traffic)} rounds left the model as it was: {why}."
    if refused := sum(each.refused for each in traffic):
        yield f"{where} clients refused {refused} turns that lay beyond their privacy budget."
    if reason := federated.rounds.unstorable:
        yield (
            f"Some state cannot be stored safely ({reason}), so an interrupted run resumes from the last "
            "whole fold."
        )
