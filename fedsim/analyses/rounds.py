"""The course of each training: its history, the round that is kept, and what went wrong on the way."""

from collections.abc import Iterator

import numpy as np

from fedsim.analyses.analysis import Analysis, TrainedFold, listed_analysis
from fedsim.training.design import Design, Fold
from fedsim.training.history import history_table
from fedsim.training.train import Training
from fedsim.types import CENTRAL, FEDERATED, ModelId

_RISING_ROUNDS, _RISE, _STEADY = 3, 1.05, 0.8


@listed_analysis
class RoundHistory(Analysis):
    """Stores history.csv, for the central model and the federated one."""

    needs_test_rows = False

    def add_fold(self, trained: TrainedFold) -> None:
        """Add the fold's history and kept rounds, and any warnings about its trainings."""
        design, fold, results = self.design, trained.fold, self.results
        for model, (training, *_) in trained.trainings.items():
            if model.client is not None or not training.rounds.history:
                continue
            results.tables["history.csv"].append(
                history_table(design, fold.index, model, training.rounds.history)
            )
            kept = results.facts.setdefault("kept_rounds", {}).setdefault(model.name, [])
            kept.append(training.rounds.kept_round)
            results.facts.setdefault("paths", {})[model.kind] = training.path
            results.warnings += overfitting_warnings(model, training)
        if fold.index == 0:
            results.warnings += trained.encodings[FEDERATED].warnings
        results.warnings += round_warnings(design, fold, trained.trainings[FEDERATED][0])


def overfitting_warnings(model: ModelId, training: Training) -> Iterator[str]:
    """Warn if the validation loss keeps rising.

    Only a steady rise counts, since few rows make a noisy loss. The warning names no fold, so it is shown
    once.
    """
    losses = np.array([done.validation.get("loss", np.nan) for done in training.rounds.history])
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


def round_warnings(design: Design, fold: Fold, federated: Training) -> Iterator[str]:
    """Warn of a GLM that did not converge, idle rounds, refused turns and missing checkpoints."""
    traffic = [done.traffic for done in federated.rounds.history if done.traffic]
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
    if skipped := sum(not exchange.released for exchange in traffic):
        why = "too few clients replied" if design.plan.pooled else "the strategy aggregated nothing"
        yield f"{where}, {skipped} of {len(traffic)} rounds left the model as it was: {why}."
    if refused := sum(exchange.refused for exchange in traffic):
        yield f"{where} clients refused {refused} turns that lay beyond their privacy budget."
    if reason := federated.rounds.unstorable:
        yield (
            f"Some state cannot be stored safely ({reason}), so an interrupted run resumes from the last "
            "whole fold."
        )
