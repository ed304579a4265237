"""Which rows a study's start weights have seen, and what that means for its scores and its ε.

A file of weights, or a model.json, lists the trainings behind it. Which rows each took is in that run's
folder, which stays with the data's owner. Without the folder, digests in the file still tell the very same
data.
"""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import bdtrc

from fedsim.analyses.privacy_spent import ledger_entries
from fedsim.errors import SettingsError, StoreError
from fedsim.privacy import secret
from fedsim.privacy.stages import Guarantee, Stage, StartHistory
from fedsim.privacy.statement import privacy_record
from fedsim.results import Run
from fedsim.store.files import read_json
from fedsim.store.folder import SUMMARY
from fedsim.store.records import read_header
from fedsim.study.identity import Identity
from fedsim.training.design import Design, Fold
from fedsim.types import FEDERATED, LOCAL_ONLY, SPLIT_NAMES, TEST, TRAIN, VALIDATION, ModelId

_STORED_MODEL = re.compile(r"fold(\d+)-([A-Za-z]+)(\d*)")
_CHANCE = 1e-4


def history_after(design: Design, fold: Fold, model: ModelId, run: Identity) -> list[dict[str, Any]] | None:
    """List the stages behind a model that this study stores. Real sites' runs say it in their folder."""
    if design.dataset.at_sites:
        return None
    stages = design.start_history.stages
    if design.experiment.rounds:
        # A personal model has seen every client's rows.
        client = model.client if model.kind == LOCAL_ONLY.kind else None
        stage = Stage(
            f"{run.name}-{run.id}",
            fold.index if len(fold.positions(TEST)) else None,
            model.name,
            client,
            _planned_guarantee(design, fold, run) if model == FEDERATED else None,
            keyed=design.key is not None,
        )
        data, rows = _digest(stage, design.dataset.row_digests), _digest(stage, _trained(fold, client))
        stages = (*stages, replace(stage, data=data, rows=rows))
    return [asdict(stage) for stage in stages]


def _planned_guarantee(design: Design, fold: Fold, run: Identity) -> Guarantee | None:
    """Work out a fold's guarantee if every client takes all its turns."""
    if not design.plan.adds_noise:
        return None
    budgets = fold.cohorts.budgets(design.experiment.rounds)
    turns = {int(client): int(budgets[client]) for client in fold.cohorts.members}
    return Guarantee.of(
        privacy_record(design.plan, ledger_entries(design, fold, turns), None, ()), run.settings
    )


def _trained(fold: Fold, client: int | None) -> np.ndarray:
    """Mark the rows that a fold's model trains or stops on: all clients', or one's."""
    return np.isin(fold.splits, (TRAIN, VALIDATION)) & (client is None or fold.owners == client)


def _digest(stage: Stage, array: np.ndarray) -> str:
    """Digest an array. With a plain digest, whoever knows all rows but one could test guesses of the last."""
    digest = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
    if not stage.keyed:
        return digest[:16]
    has_secret = secret.secret_file().exists()
    return secret.derived_key(secret.user_secret(), f"{stage.run} {digest}").hex()[:16] if has_secret else ""


def with_start_history(
    design: Design, start: str | os.PathLike[str] | None, run: Identity
) -> tuple[Design, list[str]]:
    """Refuse start weights that saw test rows, or private rows without noise. Also returns warnings."""
    if not start:
        return design, []
    path, charged, warnings = Path(start).expanduser().resolve(), [], []
    if _is_equation(path) and design.experiment.rounds:  # Its formula is fitted anew.
        return design, []
    stages, own_rows = _stages_of(path), 0
    guarantee = _planned_guarantee(design, design.folds[0], run) if stages else None
    for stage in stages:
        seen = _seen_rows(stage, design, path)
        if seen is None:
            warnings.append(
                f"fedsim cannot tell whether the start weights saw any of these rows, in the run "
                f"{stage.run}. If they did, the scores are too good, and an ε may be false."
            )
        elif not seen.any():
            continue
        elif _is_equation(path):
            own_rows = int(seen.sum())
            warnings.append(
                f"The equation was fitted to {own_rows:,} of these {len(seen):,} rows, so its scores are "
                "apparent ones, and too good. They validate nothing."
            )
            _refuse_without_noise(stage, guarantee, start)
        else:
            _refuse_test_rows(stage, seen, design, start)
            _refuse_without_noise(stage, guarantee, start)
        if guarantee and stage.guarantee and stage.guarantee.protects == guarantee.protects:
            charged.append(stage)
    return replace(design, start_history=StartHistory(stages, tuple(charged), own_rows)), warnings


def _is_equation(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _refuse_test_rows(stage: Stage, seen: np.ndarray, design: Design, start: object) -> None:
    """Refuse weights that trained on a test row, or on another row of its group."""
    groups = design.dataset.groups
    seen = seen if groups is None else np.isin(groups, groups[seen])
    tested = np.any([fold.splits == TEST for fold in design.folds], axis=0)
    if not (count := int(np.sum(seen & tested))):
        return
    remedy = "Test them on other rows."
    if stage.fold is not None and design.experiment.rounds:
        remedy = (
            "Train both stages with folds=1 and the same seed, split and partition, or start from other data."
        )
    raise SettingsError(
        f"The weights in start={start} were trained on {count:,} of this study's {tested.sum():,} test "
        f"rows, in the run {stage.run}. The scores would be too good. {remedy}"
    )


def _refuse_without_noise(stage: Stage, guarantee: Guarantee | None, start: object) -> None:
    """Refuse weights that saw the rows under less protection than this study states."""
    if guarantee and (why := stage.guarantee.shortfall(guarantee) if stage.guarantee else "without noise"):
        raise SettingsError(
            f"The weights in start={start} were trained on this study's rows {why}, as {stage.model} of "
            f"the run {stage.run}. No ε would hold. Start from public data, or from the MF of a run with the "
            "same kind of privacy."
        )


def _stages_of(path: Path) -> tuple[Stage, ...]:
    """Read the stages from a file's header, or else from the run that it lies in. Other weights have none."""
    header = read_json(path) if _is_equation(path) else read_header(path)
    if (history := header.get("history")) is not None:
        try:
            return tuple(
                Stage(**stage | {"guarantee": stage["guarantee"] and Guarantee(**stage["guarantee"])})
                for stage in history
            )
        except (KeyError, TypeError) as error:
            raise StoreError(f"The history in {path} is damaged, or from a later fedsim: {error}") from error
    named, folder = _STORED_MODEL.fullmatch(path.stem), path.parent.parent
    if not (named and (folder / SUMMARY).is_file()):
        return ()
    run, (fold, label, client) = Run(folder), named.groups()
    guarantee = Guarantee.of(run.privacy, run.summary["settings"]) if label == FEDERATED.label else None
    own_rows = int(client) if label == LOCAL_ONLY.label else None
    return (Stage(_folder_name(run.summary), int(fold), label + client, own_rows, guarantee),)


def _folder_name(summary: Mapping[str, Any]) -> str:
    return f"{summary['name']}-{summary.get('id')}"


def _run_of(stage: Stage, design: Design, path: Path) -> Run | None:
    """Find a stage's run: around the weights, beside that folder, or in this study's output."""
    around, name = path.parent if _is_equation(path) else path.parent.parent, Path(stage.run).name
    for folder in (around, around.parent / name, Path(design.experiment.output).expanduser() / name):
        with suppress(StoreError):
            if _folder_name((run := Run(folder)).summary) == stage.run:
                return run
    return None


def _seen_rows(stage: Stage, design: Design, path: Path) -> np.ndarray | None:
    """Mark the study's rows that a stage trained on. None if that cannot be told."""
    if (run := _run_of(stage, design, path)) and "sites" not in run.summary:
        return _seen_in_run(stage, design, run)
    if not stage.data or stage.data != _digest(stage, design.dataset.row_digests):
        return None
    if _is_equation(path):  # Even a fold's fit saw most of them.
        return np.ones(len(design.dataset), bool)
    for fold in design.folds:
        if _digest(stage, trained := _trained(fold, stage.client)) == stage.rows:
            return trained
    raise SettingsError(
        f"The weights in {path} were trained on these very data, but split in another way, so they have seen "
        f"test rows or private ones. Use the folds, seed and partition of their run, {stage.run}."
    )


def _seen_in_run(stage: Stage, design: Design, run: Run) -> np.ndarray | None:
    """Match the rows that trained in a stored run with this study's: by their ids, or else by content."""
    dataset, settings = design.dataset, run.summary["settings"]
    digests, assigned = run.table("row_digests"), run.table("assignments")
    if stage.fold is None and digests is not None:
        ids = digests["row_id"]
    elif assigned is None:
        return None
    else:
        rows = assigned[assigned["fold"] == stage.fold]
        rows = rows if settings["stop_on"] == "test" else rows[rows["split"] != SPLIT_NAMES[TEST]]
        ids = rows["row_id"] if stage.client is None else rows.loc[rows["client"] == stage.client, "row_id"]
    data = run.summary["data"]
    same_file = dataset.file_sha256 and (data.get("file_sha256"), data["rows"]) == (
        dataset.file_sha256,
        len(dataset),
    )
    if data["checksum"] == dataset.checksum or (
        same_file and not settings["dataset"]["arguments"].get("sheet")
    ):
        return np.isin(dataset.ids, ids)
    if digests is None:
        return None
    stored, trained = digests["digest"].to_numpy(), digests["row_id"].isin(ids).to_numpy()
    if np.array_equal(stored, dataset.row_digests):
        return trained
    equal = np.isin(dataset.row_digests, stored[trained])
    return equal if not equal.any() or _beyond_chance(equal, stored[trained]) else None


def _beyond_chance(equal: np.ndarray, trained: np.ndarray) -> bool:
    """Say whether more rows equal a trained one than other patients' would, in a table of few patterns.

    The chance of that is about the share of the trained rows that have a twin among themselves.
    """
    counts = np.unique(trained, return_counts=True)[1]
    share = counts[counts > 1].sum() / len(trained)
    at_most = min(1.0, share + 3 * math.sqrt((2 * share + 1 / len(trained)) / len(trained)))
    return bool(bdtrc(equal.sum() - 1, len(equal), at_most) < _CHANCE)
