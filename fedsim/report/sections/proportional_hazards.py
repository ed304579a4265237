"""The section on whether a GLM's hazard ratios stay the same over time."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedsim.analyses.proportional_hazards import ALL_TERMS
from fedsim.report.render.blocks import Block, Section, Shown, tabulate
from fedsim.report.runs.groups import Group
from fedsim.report.words import about, p_text
from fedsim.stats.intervals import Estimate
from fedsim.wording import file_name, listed

_LEVEL = 0.05
_CAPTION = (
    "score tests of proportional hazards: of a trend in each log hazard ratio over the events' ranks in "
    "time. A single term also has the factor by which its hazard ratio changes from the first event to the "
    "last, with its 95% interval; 1 is no change."
)


def section(groups: Sequence[Group]) -> Section:
    """Build the section, which stands on the first screen where a test has failed."""
    findings, blocks, failed = list[str](), list[Block](), False
    for group in groups:
        if (table := group.runs[0].table("proportional_hazards")) is None:
            continue
        for cause, tests in table.groupby("cause", sort=False) if "cause" in table else [("", table)]:
            sentence, rejected = _finding(tests, f"The hazards of the {cause}" if cause else "The hazards")
            findings.append(about(group.label, sentence))
            failed |= rejected
        rows = [_row(line) for line in table.to_dict("records")]
        name = file_name("proportional_hazards", group.label)
        blocks.append(tabulate(name, about(group.label, _CAPTION), rows))
    return Section("Proportional hazards", findings, blocks, upfront=failed)


def _finding(tests: pd.DataFrame, subject: str) -> tuple[str, bool]:
    """Word one cause's global test, and name the variables that stand out after Bonferroni's correction."""
    is_global = tests["variable"] == ALL_TERMS
    p_value, variables = tests.loc[is_global, "p_value"].item(), tests[~is_global]
    test = f"global test: {p_text(p_value, 'p')}"
    if p_value >= _LEVEL:
        return (
            f"{subject} show no clear departure from proportionality ({test}). That is no proof of it: the "
            "table's intervals show how large a change could have gone unseen."
        ), False
    names = [
        f"“{name}”" for name in variables.loc[variables["p_value"] < _LEVEL / len(variables), "variable"]
    ]
    cause = f"The effect of {listed(names, 8)} changes with time" if names else "No one variable stands out"
    return (
        f"{subject} are not proportional ({test}). {cause}. Read a hazard ratio as an average over this "
        "follow-up, and check the calibration at your horizon."
    ), True


def _row(line: Any) -> dict[str, Any]:
    row = {
        "cause": line.get("cause"),
        "variable": "all together" if line["variable"] == ALL_TERMS else line["variable"],
        "χ²": Shown(line["statistic"], f"{line['statistic']:.2f}"),
        "df": line["df"],
        "p": Shown(line["p_value"], p_text(line["p_value"])),
    }
    if math.isfinite(line["trend"]):
        factor = Estimate(*(math.exp(min(line[key] * line["unit"], 700)) for key in ("trend", "low", "high")))
        row["per"] = Shown(line["unit"], f"{line['unit']:g}")
        row["change of the hazard ratio"] = Shown(factor, "{:.3g} [{:.3g}, {:.3g}]".format(*factor))
    return row
