"""What a page opens with: its title, the lead paragraph and the warnings."""

from collections.abc import Sequence

from fedsim.report.guarantee import is_seeded
from fedsim.report.runs.groups import Group, model_name, seed_of
from fedsim.report.runs.selection import LeftOut, caveats
from fedsim.report.runs.series import by_data, find_panels
from fedsim.report.sections.guarantee import broken_guarantees, counted_records
from fedsim.report.sections.privacy_cost import reference_notes
from fedsim.report.words import notes_once
from fedsim.wording import counted, listed

_TESTED_ON = {"site": "tests at sites that took no part", "time": "tests on later rows"}
_SENT_UNCOVERED = (
    "The sites sent scores and risk groups without noise, from which the test patients' outcomes can be "
    "worked out. No ε covers them. Treat risk_groups.csv, and this run's folder, as patients' rows."
)
_NOT_FITTED = "Nothing was fitted or recalibrated: the scores are those of the model as it was given."
_EPSILON = " ε is the privacy budget: a smaller ε means more noise and more privacy"


def title(groups: Sequence[Group]) -> str:
    """The page's title."""
    first, subject = groups[0], "Federated learning"
    if all(group.is_frozen for group in groups):
        kind = "Apparent scores" if any(group.is_apparent for group in groups) else "Validation"
        subject = f"{kind} of a frozen {'equation' if model_name(groups) == 'equation' else 'model'}"
    if first.owner is not None:
        return f"The {first.model_name} at {first.summary['sites'][0]['name']}"
    if first.at_sites:
        return f"{subject} at {counted(len(first.summary['sites']), 'site')}"
    return f"{subject} on {listed(list(dict.fromkeys(group.data_name for group in groups)))}"


def lead(groups: Sequence[Group]) -> str:
    """The paragraph that says who trained what on which rows, and how to read the page."""
    first = groups[0]
    if first.owner is not None:
        return _owners_lead(first)
    return _hubs_lead(first) if first.at_sites else _simulations_lead(groups)


def copys_lead(group: Group) -> str:
    """The lead of a copy for sharing, from only what the copy holds."""
    summary, outcome = group.summary, group.outcome
    if len(group.classes) == 2:
        outcome = f"the risk of “{group.classes[1]}” against “{group.classes[0]}”"
        if target := group.settings.get("dataset.target"):
            outcome += f" in the column “{target}”"
    data = f"{summary['data']['rows']:,} rows, {outcome}" if "rows" in summary["data"] else outcome
    return (
        f"{_kind(group)}, in which {counted(len(summary['client_names']), 'client')} {_work(group)} "
        f"without sharing their rows ({data}), with {_folds([group])}."
    )


def warnings(groups: Sequence[Group], left_out: LeftOut) -> list[str]:
    """What a reader must know before trusting the page, the gravest first."""
    runs, notes = [run for group in groups for run in group.runs], broken_guarantees(groups)
    if any("risk_groups.csv" in run.summary["tables"] for run in runs):
        notes.append(_SENT_UNCOVERED)
    if left_out:
        notes.append(
            f"This report leaves out {counted(len(left_out), 'run')}; its last section says which and why."
        )
    stored = [
        (warning, group.label)
        for group in groups
        for run in group.runs
        for warning in run.summary["warnings"]
    ]
    scored = [group for group in groups if group.folds and not group.is_frozen]
    return [*notes, *caveats(runs), *notes_once(stored, len(groups)), *reference_notes(find_panels(scored))]


def _kind(group: Group) -> str:
    """Name the kind of study."""
    if not group.at_sites:
        return "A simulation"
    return "A rehearsal on one machine" if group.summary.get("rehearsal") else "A study at real sites"


def _work(group: Group) -> str:
    """Say what the clients did."""
    if group.is_apparent:
        return "scored an equation on rows that it was fitted to,"
    if group.is_frozen:
        return f"validated a frozen {group.model_name.removeprefix('stored ')}"
    return f"trained one model ({group.settings['model']}) together"


def _count_range(counts: set[int], noun: str) -> str:
    """Word one count, or several as in "2 to 5 folds"."""
    most = counted(max(counts), noun)
    return f"{min(counts):,} to {most}" if len(counts) > 1 else most


def _folds(groups: Sequence[Group]) -> str:
    """Word how the rows were split for testing."""
    if all(group.is_frozen for group in groups):
        return "all rows as test rows"
    if (folds := {group.folds for group in groups}) == {0}:
        return "all rows in the fit"
    return "one train/test split" if folds == {1} else _count_range(folds, "fold")


def _simulations_lead(groups: Sequence[Group]) -> str:
    """Write the opening paragraph of a report on simulations."""
    data = "; ".join(
        f"{first.data_name}: {first.summary['data']['rows']:,} rows, {first.outcome}"
        for _, (first, *_) in by_data(groups)
    )
    clients = _count_range({len(group.summary["client_names"]) for group in groups}, "client")
    design = [counted(len(groups), "setting")] if len(groups) > 1 else []
    design.append(_folds(groups))
    splits = {group.settings["split"] for group in groups}
    design += [words for split, words in _TESTED_ON.items() if splits == {split}]
    design.append(counted(len({seed_of(run) for group in groups for run in group.runs}), "seed"))
    frozen = all(group.is_frozen for group in groups)
    work = _work(max(groups, key=lambda group: group.is_apparent)) if frozen else "train one model together"
    text = (
        f"A simulation in which {clients} {work} without sharing their rows ({data}), with {listed(design)}. "
        "Brackets hold 95% intervals; a verdict on one of many clients or settings allows for their number."
    )
    if frozen:
        text += f" {_NOT_FITTED}"
    if any(group.mechanism != "none" for group in groups):
        text += f"{_EPSILON}, and ∞ means none."
    if any(is_seeded(group) for group in groups if group.noisy):
        text += (
            " Noise that comes from the seed, as here, protects nothing: it shows what privacy would cost."
        )
    return text


def _hubs_lead(group: Group) -> str:
    """Write the opening paragraph of the hub's report on a study at sites."""
    sites = group.summary["sites"]
    text = (
        f"{_kind(group)}, in which {listed([site['name'] for site in sites], 12)} {_work(group)}, "
        "each with its file in a process of its own "
        f"({sum(site['rows'] for site in sites):,} {counted_records(group)}, {group.outcome}), with "
        f"{_folds([group])}. This page is made from what the sites sent."
    )
    if group.is_frozen:
        text += f" {_NOT_FITTED}"
    if not group.folds:
        text += " Brackets hold 95% intervals."
    elif "private_scores" in group.summary or any(not site["withheld"] for site in sites):
        text += " Brackets hold 95% intervals; a verdict on one of many sites allows for their number."
    if group.noisy:
        text += f"{_EPSILON}."
    return text


def _owners_lead(group: Group) -> str:
    """Write the opening paragraph of the report for a site's owner."""
    [site], names = group.summary["sites"], group.summary["client_names"]
    return (
        f"For the owner of {site['name']} alone. In study {group.summary['study']}, {listed(names, 12)} "
        f"{_work(group)}, with {_folds([group])}. This page shows "
        f"how it does on this site's own test rows ({site['rows']:,} rows in all, {group.outcome}). None of "
        "its figures has left the site. They have no noise, and no ε covers them: keep this folder as you "
        "keep the table. Brackets hold 95% intervals."
    )
