"""The section on what left the sites of a real study."""

from collections.abc import Sequence

from fedsim.report.render.blocks import Block, Section, Text
from fedsim.report.render.tabulate import tabulate
from fedsim.report.runs.groups import Group

_TITLE = "What was released"
_ONLY_IN_SIMULATION = (
    "How the federated model compares with one trained on the pooled rows.",
    "What privacy costs, since each further ε would spend the sites' budgets again; and an audit of the ε.",
    "Whether explanations differ beyond chance, which takes models from other seeds and re-dealt rows.",
    "Scores during training, early stopping, and figures of single rows.",
)
_UNPROTECTED = (
    "This study has no noise. No row was sent as such, but no ε bounds what its sums, weights and scores "
    "tell of single rows."
)


def section(groups: Sequence[Group]) -> Section:
    """Build the section on what left the sites; empty for a simulation."""
    group = groups[0]
    if not group.at_sites:
        return Section(_TITLE)
    blocks: list[Block] = [Text("What left each site:", tuple(group.summary["released"]))]
    if group.owner is None:
        records = counted_records(group)
        rows = [
            {"site": site["name"], records: site["rows"], f"test {records}": site["tested"]}
            | {"scores": "stayed at the site" if site["withheld"] else "sent"}
            for site in group.summary["sites"]
        ]
        blocks.append(tabulate("sites", "The sites.", rows))
    blocks.append(Text("What only a simulation on pooled rows can show:", _ONLY_IN_SIMULATION))
    return Section(_TITLE, [] if group.noisy else [_UNPROTECTED], blocks, upfront=True)


def counted_records(group: Group) -> str:
    """Say whether the sites' sizes count rows or groups."""
    by_group = group.runs[0].privacy.get("record") == "group" and group.owner is None
    return "groups" if by_group else "rows"
