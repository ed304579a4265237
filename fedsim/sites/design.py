"""A study's design as one party has it: a site with its own rows, and the hub with none.

Both then use the simulator's encoders, privacy plan, clients and server as they are.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedsim.analyses import listed  # noqa: F401 - it lists the analyses, and the queries that ε pays for
from fedsim.clients.magnitudes import Magnitudes
from fedsim.clients.query import Query, Takes, rows_of
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.bounds import declared_part
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.splitters import folds_of_sites
from fedsim.data.tables.cells import Column, as_text, key_of
from fedsim.data.tables.missing_codes import codes_by_column
from fedsim.federation.sampling import Cohorts
from fedsim.privacy.groups import Records, RowCap
from fedsim.privacy.plan import Over
from fedsim.runtime.seeds import generator
from fedsim.settings.experiment import ResolvedExperiment
from fedsim.settings.plugins import Plugin
from fedsim.settings.resolve import Resolved, resolve
from fedsim.sites.study_file import StudyFile
from fedsim.sites.subgroups import agreed_subgroups
from fedsim.store.files import strict
from fedsim.study.identity import Identity, identify
from fedsim.tasks.registry import stored_task
from fedsim.training.design import Design, Fold, as_studied, plan_privacy, settle
from fedsim.training.encode import EncodedFold


@dataclass(frozen=True, eq=False, kw_only=True)
class DeclaredTable(Dataset):
    """The sites' rows as the study file tells of them: their columns and their number, and no row.

    `files` is a digest of the sites' files, which only a rehearsal has.
    """

    study_file: StudyFile
    files: str

    at_sites: ClassVar[bool] = True

    def __len__(self) -> int:
        return self.study_file.rows

    @property
    def checksum(self) -> str:  # type: ignore[override]
        # A rehearsal's sites have new keys each time, which must not make it another run.
        study_file = replace(self.study_file, roster={}) if self.files else self.study_file
        return hashlib.sha256(f"{study_file.digest}{self.files}".encode()).hexdigest()


@dataclass(frozen=True)
class DeclaredFold(Fold):
    """`splits` and `owners` are of this party's rows. Of the others' it has only `declared` sizes."""

    declared: Sequence[int] = field(kw_only=True)
    own_records: Mapping[Over, Records] = field(default_factory=dict, kw_only=True)

    def records(self, client: int, over: Over = Over.TRAINING) -> Records | None:
        return self.own_records.get(over)

    @property
    def sizes(self) -> np.ndarray:  # type: ignore[override]
        return np.array(self.declared, np.int64)


def declared_table(study_file: StudyFile, files: str = "") -> DeclaredTable:
    """Make the data set that a study file declares, which has columns and no rows."""
    columns = tuple(Column(name, kind) for name, kind in study_file.columns.items())
    bounds, task = study_file.table.get("bounds") or {}, stored_task(study_file.task)
    public = {
        column.name: declared_part(column, bounds[column.name]) for column in columns if column.name in bounds
    }
    used = pd.DataFrame(columns=study_file.used_columns)
    none, missing = np.zeros(0, np.int64), codes_by_column(study_file.table.get("missing"), used, None)
    rows = pd.DataFrame({column.name: np.zeros(0) for column in columns})
    return DeclaredTable(
        name="table",
        rows=rows,
        subgroups=agreed_subgroups(study_file, rows),
        targets=np.zeros((0, 2)) if task.name == "survival" else none,
        task=task,
        features=tuple(study_file.columns),
        ids=none,
        preparation=TablePreparation(columns, public, cuts_outliers=True),
        target=study_file.table["target"],
        spellings={
            name: {
                key_of(as_text(value)): as_text(value)
                for value in bounds.get(name) or study_file.values.get(name, ())
            }
            for name, kind in study_file.columns.items()
            if kind == "category"
        },
        sites=none,
        site_names=tuple(study_file.sites),
        groups=none if study_file.table.get("group_column") else None,
        reading=tuple(
            {"column": name, "read_as": kind, "detail": "as the study file says"}
            for name, kind in study_file.columns.items()
        ),
        for_new_rows={"missing": {name: missing[name] for name in study_file.columns if missing.get(name)}},
        given={"confirm": study_file.table.get("confirm")},
        study_file=study_file,
        files=files,
    )


def resolve_study_file(study_file: StudyFile, **party_settings: Any) -> Resolved:
    """Resolve a study file's settings.

    `party_settings` are the hub's or a site's own, which change no result, such as `workers`.
    """
    return resolve(replace(study_file.experiment, **party_settings), declared_table(study_file))


def held_out_sites(experiment: ResolvedExperiment, fold: int) -> tuple[int, ...]:
    """List the sites that a fold tests and does not train on. No site's size has a part in that."""
    if experiment.split != "site":
        return ()
    tested_in = folds_of_sites(
        np.ones(experiment.clients, int), experiment.folds, generator(experiment.seed, "folds")
    )
    return tuple(np.flatnonzero(tested_in == fold).tolist())


def asked_sites(query: Query, fold: Fold) -> list[int]:
    """List the sites that answer a query in a fold: those that have the rows that it is about."""
    cohorts, over = fold.cohorts, rows_of(query)
    if query.takes == Takes.SITE or isinstance(query, Magnitudes) or over == Over.ALL or not cohorts.held_out:
        return list(range(cohorts.clients))
    return list(cohorts.held_out) if over == Over.TEST else cohorts.members.tolist()


def declared_fold(experiment: ResolvedExperiment, index: int, sizes: Sequence[int]) -> DeclaredFold:
    """Make a fold without rows, in which the sites have these numbers of training records."""
    drawing = {key: getattr(experiment, key) for key in ("clients", "participation", "sampling", "seed")}
    cohorts = Cohorts(**drawing, fold=index, held_out=held_out_sites(experiment, index))
    sizes = [0 if site in cohorts.held_out else size for site, size in enumerate(sizes)]
    return DeclaredFold(index, np.zeros(0, np.int8), np.zeros(0, np.int64), cohorts, declared=sizes)


def design_of(resolved: Resolved, dataset: Dataset, folds: list[Fold]) -> Design:
    experiment = resolved.experiment
    dataset = as_studied(dataset, experiment)
    return settle(resolved, dataset, folds, plan_privacy(experiment, dataset, folds))


def identity_of(design: Design, study_file: StudyFile) -> Identity:
    return identify(design.resolved, Plugin("table", **study_file.table), design.dataset)


def preparation_of(encoded: EncodedFold) -> dict[str, Any]:
    """Turn what the hub has fitted for a fold into the plain values that it sends the sites."""
    plain = {"encoder": encoded.encoder.to_json(), "task": encoded.task.to_json()}
    return {
        **strict(plain),
        "fitted": encoded.fitted,
        "loss_weight": float(encoded.loss_weight),
        "cap": list(encoded.cap),
        "class_weights": encoded.class_weights,
    }


def prepared(design: Design, fold: Fold, preparation: dict[str, Any]) -> EncodedFold:
    """Rebuild an encoded fold from what `preparation_of` made."""
    experiment = design.experiment
    task = stored_task(preparation["task"]).judged_by(
        experiment.metric, experiment.threshold, experiment.balance_classes
    )
    rows, fill = preparation["cap"]
    fitted = {
        "fitted": preparation["fitted"],
        "loss_weight": preparation["loss_weight"],
        "cap": RowCap(int(rows), float(fill)),
        # Under privacy class weights must be public, and not the hub's choice.
        "class_weights": None if design.plan.enabled else preparation["class_weights"],
    }
    return EncodedFold(design, fold, encoder_from_json(preparation["encoder"]), task, **fitted)
