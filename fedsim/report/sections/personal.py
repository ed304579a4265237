"""Each client's personal model, beside the federated one and the one that it trains alone."""

from typing import Any

import numpy as np

from fedsim.analyses.scores.parts import FEWEST_SHOWN
from fedsim.report.findings.finding import Answer, compare
from fedsim.report.render.blocks import Block, Section, TableBlock, measured, signed, tabulate
from fedsim.report.runs.explanations import Explained, matrix
from fedsim.report.runs.scores import Scoreboard, Scored
from fedsim.report.words import about, by_verdict, change, interval
from fedsim.stats.comparisons import ESTIMATOR_FLOOR, FEDERATED_LOCAL, PERSONAL_GAP, PERSONAL_LOCAL
from fedsim.stats.intervals import Estimate
from fedsim.types import FEDERATED, LOCAL_ONLY, PERSONAL
from fedsim.wording import file_name, listed

_OTHERS = {FEDERATED: "federated", LOCAL_ONLY: "alone"}
_LEADS = {
    Answer.BETTER: "Better at",
    Answer.WORSE: "Worse at",
    Answer.SAME: "The same at",
    Answer.UNDECIDED: "Undecided at",
}
_TOP = 3


def section(board: Scoreboard) -> Section:
    """Build the section on personal models."""
    findings: list[str] = []
    blocks: list[Block] = []
    for group, scored in board.items():
        if not scored.has(PERSONAL):
            continue
        findings.append(about(group.label, _finding(scored)))
        blocks.append(_scores(scored))
        if group.has_explained_rows and (explained := Explained(group)).has(PERSONAL_GAP):
            floor = explained.distance(ESTIMATOR_FLOOR).mean
            sentence = (
                "against the same backgrounds, the personal models' explanations lie "
                f"{interval(explained.distance(PERSONAL_GAP))} from the federated model's in cosine distance"
            )
            if np.isfinite(floor):
                sentence += f", of which the estimator alone gives {floor:.3f}"
            findings.append(about(group.label, f"{sentence}."))
            blocks.append(_explanations(explained))
    return Section("Personal models", findings, blocks, upfront=True)


def _finding(scored: Scored) -> str:
    """Word at which clients the personal model beats the federated one."""
    metric = scored.main_metric
    margin, sites = scored.margin(metric), [site for site in scored.sites if not site.too_few]
    if not sites:
        return "no client has enough test rows to judge its personal model."
    items, tests = [], scored.settings * len(sites)
    for site in sites:
        gain = compare(site.scores[PERSONAL][metric], site.scores[FEDERATED][metric], margin, tests)
        items.append((gain.verdict, f"{site.who} ({change(metric, Estimate(gain.estimate.mean))})"))
    method = scored.group.settings["personal"]
    return (
        f"each client's personal model ({method}) against the federated one, in {metric.label} on its own "
        f"test rows, allowing for their number. {by_verdict(_LEADS, items, 4, '')}"
    )


def _scores(scored: Scored) -> TableBlock:
    """Tabulate each client's personal, federated and own model."""
    metric, rows = scored.main_metric, []
    for site in scored.sites:
        row: dict[str, Any] = {"client": site.name, "test rows": site.rows}
        if PERSONAL in site.scores:
            personal = site.scores[PERSONAL][metric]
            others = {
                name: site.scores[model][metric] for model, name in _OTHERS.items() if model in site.scores
            }
            row |= {name: measured(score) for name, score in ({"personal": personal} | others).items()}
            row |= {
                f"personal less {name}": signed(compare(personal, score)) for name, score in others.items()
            }
        rows.append(row | {"caution": site.too_few})
    caption = f"{metric.label} on each client's own test rows. Differences are paired on those rows."
    return tabulate(
        file_name("personal_scores", scored.group.label), about(scored.group.label, caption), rows
    )


def _explanations(explained: Explained) -> TableBlock:
    """Tabulate how each client's personal model explains its rows, beside the federated one."""

    def leading(scenario: str, client: int) -> str:
        client_rows = explained.table("shap", scenario=scenario, client=client)
        order = np.argsort(-np.abs(matrix(client_rows)).mean(axis=0), kind="stable")[:_TOP]
        return "" if explained.image_shape else listed([explained.features[place] for place in order])

    distances = explained.table("row_agreement", comparison=PERSONAL_GAP).groupby("client")["cosine"]
    rows = [
        {
            "client": name,
            "explained rows": int(distances.size()[client]),
            "distance from the federated model": float(distances.median()[client]),
            "personal model leans on": leading(PERSONAL_LOCAL, client),
            "federated model leans on": leading(FEDERATED_LOCAL, client),
        }
        for client, name in explained.clients.items()
        if distances.size().get(client, 0) >= FEWEST_SHOWN
    ]
    caption = "both models' explanations against each client's own background: the median cosine distance."
    return tabulate(
        file_name("personal_explanations", explained.label), about(explained.label, caption), rows
    )
