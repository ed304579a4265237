"""The reports of a study at real sites: the hub's, from what the sites sent, and a site's for its owner."""

from pathlib import Path

from fedsim.errors import SettingsError, StoreError
from fedsim.report.findings.questions import QUESTIONS, answers
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Section, Text
from fedsim.report.render.page import write_page
from fedsim.report.render.tabulate import measured, tabulate
from fedsim.report.runs.groups import Group, group_runs
from fedsim.report.runs.real_sites import ScoredAtSites
from fedsim.report.runs.scores import Scoreboard, tabled_metrics
from fedsim.report.runs.selection import LeftOut, caveats
from fedsim.report.sections import coefficients, guarantee, joining, provenance, scores, site_importance
from fedsim.report.sections.learning_curves import Curve
from fedsim.report.sections.risk_curves import risk_figures
from fedsim.report.words import MODELS
from fedsim.results import Run
from fedsim.types import FEDERATED, LOCAL_ONLY
from fedsim.wording import counted, listed

_ASKED = ("useful", "calibration", "joining")
_ONLY_IN_SIMULATION = (
    "How the federated model compares with one trained on the pooled rows.",
    "What privacy costs, since each further ε would spend the sites' budgets again; and an audit of the ε.",
    "Whether explanations differ beyond chance, which takes models from other seeds and re-dealt rows.",
    "Scores during training, early stopping, and figures of single rows.",
)
_SCORES_STAY = (
    "This page has no scores and no explanations. They would have no noise, so under an ε they stay at the "
    "sites: each owner has a report of how well the model does on their own patients, and whether joining "
    "paid. To see scores over all rows, simulate the study, or run it without noise."
)
_SENT_UNCOVERED = (
    "The sites sent scores and risk groups without noise, from which the test patients' outcomes can be "
    "worked out. No ε covers them. Treat risk_groups.csv, and this run's folder, as patients' rows."
)
_OVERALL = {
    "two classes": (
        "AUROC, AUPRC, the slope and the curves come from the sites' counts by outcome and predicted risk, "
        "and so lie a little off those of the rows themselves. The other scores are exact."
    ),
    "classification": (
        "Macro-F1 is the mean of the sites' own, by rows, and guessing means each site's own best guess."
    ),
    "regression": "They are those of all these rows together, from each site's sums.",
    "survival": (
        "The C-index compares rows within a site only, and is the sites' mean by events; the integrated "
        "Brier score is their mean by rows."
    ),
}


def write_report(run: Run, out: Path, workers: int, failed: LeftOut, target_score: float | None) -> Path:
    if not run.summary["sites"]:
        raise StoreError(f"{run.folder} is a site's copy of the models. The hub's run folder has the report.")
    if target_score is not None:
        raise SettingsError(
            "No score leaves a real site during training, so there are no rounds to a target."
        )
    [group] = group_runs([run])
    scored = ScoredAtSites(group)
    board: Scoreboard = {group: scored} if any(site.scores for site in scored.sites) else {}
    sections = [
        *([_scores(scored), joining.section(board)] if board else []),
        *([Section("Scores", [_SCORES_STAY], upfront=True)] if group.noisy and not board else []),
        coefficients.section([group]),
        site_importance.section(group),
        guarantee.section([group]),
        _released(group),
        provenance.section([group], ()),
    ]
    answered = answers(board, [each for each in QUESTIONS if each.name in _ASKED])
    if "owner" in run.summary:
        title, lead = f"The federated model at {scored.sites[0].name}", _owners_lead(group)
    else:
        title, lead = f"Federated learning at {counted(len(scored.sites), 'site')}", _lead(group)
    warnings = [*caveats([run]), *run.summary["warnings"]]
    if "risk_groups.csv" in run.summary["tables"]:
        warnings.insert(0, _SENT_UNCOVERED)
    return write_page(out, title, lead, answered, sections, warnings, failed, workers)


def _tested(group: Group) -> str:
    return "one train/test split" if group.folds == 1 else counted(group.folds, "fold")


def _records(group: Group) -> str:
    """What the sites' sizes count."""
    by_group = group.runs[0].privacy.get("record") == "group" and "owner" not in group.summary
    return "groups" if by_group else "rows"


def _lead(group: Group) -> str:
    sites = group.summary["sites"]
    kind = "A rehearsal on one machine" if group.summary["rehearsal"] else "A study at real sites"
    text = (
        f"{kind}, in which {listed([each['name'] for each in sites], 12)} trained one model "
        f"({group.settings['model']}) together, each with its file in a process of its own "
        f"({sum(each['rows'] for each in sites):,} {_records(group)}, {group.outcome}), with "
        f"{_tested(group)}. This page is made from what the sites sent."
    )
    if any(not each["withheld"] for each in sites):
        text += " Brackets hold 95% intervals; a verdict on one of many sites allows for their number."
    if group.noisy:
        text += " ε is the privacy budget: a smaller ε means more noise and more privacy."
    return text


def _owners_lead(group: Group) -> str:
    [site], names = group.summary["sites"], group.summary["client_names"]
    return (
        f"For the owner of {site['name']} alone. In study {group.summary['study']}, {listed(names, 12)} "
        f"trained one model ({group.settings['model']}) together, with {_tested(group)}. This page shows how "
        f"it does on this site's own test rows ({site['rows']:,} rows in all, {group.outcome}). None of its "
        "figures has left the site. They have no noise, and no ε covers them: keep this folder as you keep "
        "the table. Brackets hold 95% intervals."
    )


def _scores(scored: ScoredAtSites) -> Section:
    group, told = scored.group, [site for site in scored.sites if site.scores]
    metrics, binary = tabled_metrics([group]), len(group.classes) == 2
    if "owner" in group.summary:
        whose = told[0].who
        opening = (
            f"The federated model on the {told[0].rows:,} test rows of {whose}, which it did not train on."
        )
    else:
        whose = "all sites"
        opening = (
            "Each site scored the federated model on test rows that it did not train on. The overall scores "
            f"are over the {sum(site.rows for site in told):,} test rows of "
            f"{listed([site.who for site in told], 12)}. {_OVERALL['two classes' if binary else group.task]}"
        )
    opening += scores.meanings(metrics)
    rows = [{"score": each.label, whose: measured(scored.scores()[each])} for each in metrics]
    caption = (
        "The federated model's test scores. Intervals are 95%, and leave out the randomness of training."
    )
    blocks: list[Block] = [Text(opening), tabulate("scores", caption, rows)]
    if binary and scored.has_bins:
        curve = Curve(MODELS[FEDERATED], group, style.COLOURS[FEDERATED], FEDERATED, "-")
        blocks += risk_figures("risk_curves", "", [curve], {group: scored})
    if not scored.has(LOCAL_ONLY):
        blocks.append(joining.client_scores(group, scored.sites, False))
    return Section("Scores", [], blocks, questions=("useful", "calibration"))


def _released(group: Group) -> Section:
    records, owners = _records(group), "owner" in group.summary
    blocks: list[Block] = [Text("What left each site:", tuple(group.summary["released"]))]
    if not owners:
        rows = [
            {"site": each["name"], records: each["rows"], f"test {records}": each["tested"]}
            | {"scores": "stayed at the site" if each["withheld"] else "sent"}
            for each in group.summary["sites"]
        ]
        blocks.append(tabulate("sites", "The sites.", rows))
    blocks.append(Text("What only a simulation on pooled rows can show:", _ONLY_IN_SIMULATION))
    unprotected = (
        "This study has no noise. No row was sent as such, but no ε bounds what its sums, weights and scores "
        "tell of single rows."
    )
    return Section("What was released", [] if group.noisy else [unprotected], blocks, upfront=True)
