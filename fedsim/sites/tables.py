"""The stored tables of a study at sites: the hub's, from what the sites sent, and a site's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fedsim.analyses.scores.bootstrap import task_metrics
from fedsim.analyses.scores.pooling import WITHHELD, overall_scores, read_sites, read_subgroups
from fedsim.analyses.scores.score import Scores
from fedsim.tasks.metrics import METRICS
from fedsim.training.design import Design
from fedsim.types import FEDERATED

Answers = Mapping[int, Mapping[str, Any]]
"""By site."""


def site_facts(names: Sequence[str], joined: Answers, scored: Answers) -> list[dict[str, Any]]:
    """Make the summary's `sites`: each one's name, its sizes, and why it withheld scores, if it did."""
    return [
        {"name": names[site], "rows": joined[site]["rows"], "tested": joined[site]["tested"]}
        | {"informative": answer.get("informative", 0), "withheld": answer.get("withheld", "")}
        for site, answer in scored.items()
    ]


def withheld_warnings(sites: Sequence[Mapping[str, Any]]) -> list[str]:
    """Write a warning for each site that withheld its scores.

    Under an ε no site sends scores, which the report says once instead.
    """
    return [
        f"{site['name']} {WITHHELD[site['withheld']]}. Its rows trained the model, but are in no score or "
        "explanation."
        for site in sites
        if site["tested"] and site["withheld"] not in ("", "privacy")
    ]


def _by_site(answers: Answers, key: str) -> pd.DataFrame:
    """Make a table of the rows that the sites gave under `key`, with their `client`."""
    lines = [{"client": site, **line} for site, answer in answers.items() for line in answer.get(key, ())]
    return pd.DataFrame(lines or {"client": []})


def explanation_tables(explained: Answers) -> dict[str, pd.DataFrame]:
    return {f"site_{name}.csv": _by_site(explained, name) for name in ("importance", "distances")}


def score_tables(
    design: Design, facts: Sequence[Mapping[str, Any]], scored: Answers
) -> dict[str, pd.DataFrame]:
    """Make the tables of scores from the sites' answers, by file name.

    Several folds leave a site as one, whose number is -1.
    """
    task, fold = design.dataset.task, 0 if len(design.folds) == 1 else -1
    binary = task.model_arguments.get("n_classes") == 2
    spreads, bins = _by_site(scored, "scores"), _by_site(scored, "risk_bins")
    sites = read_sites(dict(zip(scored, facts, strict=True)), task.name, binary, spreads, bins)
    metrics, overall = task_metrics(task.name, binary), overall_scores(sites, binary, bins)
    per_site = [
        {"fold": fold, "model": model.label, "client": site.client}
        | {metric.name: scores[metric].value for metric in metrics}
        | {"rows": site.rows}
        for site in sites
        for model, scores in (site.scores or {FEDERATED: Scores()}).items()
    ]
    line = {"fold": fold, "model": FEDERATED.label} | {
        metric.name: overall[metric].value for metric in metrics
    }
    return {
        "scores.csv": pd.DataFrame([line]),
        "client_scores.csv": pd.DataFrame(per_site),
        "site_scores.csv": spreads,
        "risk_bins.csv": bins,
    } | _subgroup_tables(design, scored, line)


def _subgroup_tables(design: Design, scored: Answers, overall: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """Tabulate what the sites sent of each subgroup, and its scores in the `overall` line's columns."""
    task, records, bins = (
        design.dataset.task,
        *(_by_site(scored, f"subgroup_{name}") for name in ("scores", "risk_bins")),
    )
    if records.empty:
        return {}
    by_column = read_subgroups(task.name, task.model_arguments.get("n_classes") == 2, records, bins)
    lines = [
        {"fold": overall["fold"], "model": FEDERATED.label, "column": column, "value": part.name}
        | {name: part.scores[FEDERATED][METRICS[name]].value for name in overall if name in METRICS}
        | {"rows": part.rows}
        for column, parts in by_column.items()
        for part in parts
    ]
    return {
        "subgroup_scores.csv": pd.DataFrame(lines),
        "site_subgroup_scores.csv": records,
        "subgroup_risk_bins.csv": bins,
    }


def with_private_scores(by_file: dict[str, pd.DataFrame], private: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Fill scores.csv and client_scores.csv, which are blank under an ε, from private_scores.csv."""
    overall, by_site = by_file["scores.csv"].copy(), by_file["client_scores.csv"].copy()
    for client, metric, value in private[["client", "metric", "estimate"]].itertuples(index=False):
        if metric in overall and pd.isna(client):
            overall[metric] = value
        elif metric in overall:
            by_site.loc[by_site["client"] == client, metric] = value
    return by_file | {"scores.csv": overall, "client_scores.csv": by_site}
