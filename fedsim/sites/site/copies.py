"""A site's own run folder for a study: the models, for `predict`, and the scores that stay with its owner."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.data.encoding.table_encoder import TableEncoder
from fedsim.runtime.children import run_module
from fedsim.sites import tables
from fedsim.sites.design import identity_of
from fedsim.sites.disclosure import privacy_at_sites, what_leaves
from fedsim.sites.site import scoring
from fedsim.sites.site.review import Review
from fedsim.sites.site.scoring import Trained
from fedsim.store.checksums import checksums
from fedsim.store.files import write_json, write_table
from fedsim.store.folder import write_summary
from fedsim.study.outputs import write_model
from fedsim.study.summary import first_summary
from fedsim.types import FEDERATED, ModelId


def write_copy(review: Review, folder: Path, federated: Sequence[Trained], alone: Sequence[Trained]) -> None:
    """Store the models, so that they read new rows as this site's file spells them."""
    _write_run(review, folder, federated, alone, {}, {"sites": []})


def write_owners_report(
    review: Review, folder: Path, federated: Sequence[Trained], alone: Sequence[Trained]
) -> Path:
    """Store the models with this site's exact scores and explanations, and draw their report."""
    design, client = review.design, review.client
    scored = {client: scoring.score_summary(review, federated, alone, least=1)}
    sizes = {"rows": len(design.dataset), "tested": sum(len(model.tested) for model in federated)}
    sites = tables.site_facts(review.study_file.sites, {client: sizes}, scored)
    by_file = tables.score_tables(design, sites, scored)
    if design.experiment.explain:
        explained = scoring.explanation_summary(review, federated, alone, shared=None, least=1)
        by_file |= tables.explanation_tables({client: explained})
    facts = {
        "sites": sites,
        "owner": client,
        "released": what_leaves(design),
        "explanations": federated[0].encoded.task.explained_words(),
    }
    _write_run(
        review,
        folder,
        federated,
        alone,
        {file: table for file, table in by_file.items() if len(table)},
        facts,
    )
    # In a process of its own: nothing that answers a hub imports the report, whose code is in no run's id.
    run_module("fedsim.report", str(folder.absolute()))
    return folder / "report.html"


def _write_run(
    review: Review,
    folder: Path,
    federated: Sequence[Trained],
    alone: Sequence[Trained],
    stored: dict[str, pd.DataFrame],
    facts: dict[str, Any],
) -> None:
    """Write a run folder with the models, these tables, the privacy record and the summary."""
    design, identity = review.design, identity_of(review.design, review.study_file)
    for model, trained in ((FEDERATED, federated), (ModelId("local_only", review.client), alone)):
        for fold_model in trained:
            encoder = fold_model.encoded.encoder
            assert isinstance(encoder, TableEncoder)
            parts = tuple(replace(part, column=review.notation[part.column.name]) for part in encoder.parts)
            encoded = replace(fold_model.encoded, encoder=replace(encoder, parts=parts))
            write_model(folder, model, encoded, fold_model.weights, identity)
    for file, table in stored.items():
        write_table(folder / file, table)
    ledger = [
        {"fold": fold, "client": review.client, "rows": rows, "budget": turns, "turns": turns}
        for fold, (_, rows, turns) in enumerate(review.plans)
    ]
    write_json(folder / "privacy.json", privacy_at_sites(design, ledger))
    models = [f"models/{path.name}" for path in sorted((folder / "models").glob("fold*"))]
    done = {
        "status": "complete",
        "study": review.study_file.code,
        "tables": sorted(stored),
        "checksums": checksums(folder, ["privacy.json", *models, *stored]),
    }
    summary = first_summary(design, identity, (), design.dataset.warnings)
    summary["data"]["for_new_rows"] = {
        **design.dataset.for_new_rows,
        "own_site": review.study_file.sites[review.client],
    }
    write_summary(folder, summary | done | facts)
