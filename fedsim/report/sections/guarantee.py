"""The section on the privacy guarantee: its statement, and the ε spent."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from fedsim.privacy.settings import ADAPTIVE
from fedsim.report.findings.audit import audits
from fedsim.report.guarantee import guarantee
from fedsim.report.render.blocks import Block, Section, TableBlock, Text
from fedsim.report.render.tabulate import Shown, bound, tabulate
from fedsim.report.runs.groups import MECHANISMS, Group, spent_by
from fedsim.report.sections.audit import audit_blocks, membership_findings
from fedsim.wording import counted

_KIND = ("mechanism", "unit", "trust", "neighbouring")


def section(groups: Sequence[Group]) -> Section:
    """Build the section on the privacy guarantee and its audit."""
    noisy, audited = [group for group in groups if group.noisy], audits(groups)
    findings, blocks = [], list[Block]()
    if noisy:
        findings.append(guarantee(noisy))
        blocks += [*_statements(noisy), _spending(noisy), _ledger(noisy)]
    elif any(group.mechanism != "none" for group in groups):
        findings.append("At ε = ∞ the private protocol runs without clipping and noise: it protects nothing.")
    if audited:
        findings += membership_findings(audited)
        blocks += audit_blocks(audited)
    return Section("The privacy guarantee", findings, blocks, upfront=True, questions=("audit",))


def _statements(noisy: Sequence[Group]) -> list[Block]:
    """Quote the guarantee of each kind, and what it does not cover."""
    kinds: dict[tuple[str, ...], Group] = {}
    for group in noisy:
        kinds.setdefault(tuple(group.runs[0].privacy[key] for key in _KIND), group)
    blocks: list[Block] = []
    for group in kinds.values():
        lead = f"The guarantee of “{group.label}”:" if group.label else "The guarantee:"
        blocks.append(Text(lead, tuple(max(group.runs, key=spent_by).privacy["statement"])))
    if len(noisy) > len(kinds):
        blocks.append(
            Text("The other private runs have guarantees of the same kind, with the figures tabled below.")
        )
    gaps = dict.fromkeys(gap for group in noisy for run in group.runs for gap in run.privacy["not_covered"])
    return [*blocks, Text("What ε does not cover:", tuple(gaps))]


def _other(privacy: dict[str, Any], key: str) -> Shown | None:
    """The ε for other neighbours than the run's own, if it stores one."""
    return None if privacy.get(key) in (None, privacy["epsilon_spent"]) else bound(privacy[key])


def _spending(noisy: Sequence[Group]) -> TableBlock:
    """Tabulate what each setting spent."""
    rows = []
    for group in noisy:
        privacy = max(group.runs, key=spent_by).privacy
        asked = privacy["epsilon_requested"]
        largest = None if "record" in privacy else privacy.get("group")  # Its ε was not a row's.
        rows.append(
            {
                "setting": group.label,
                "mechanism": MECHANISMS[group.mechanism],
                "unit": "group" if privacy.get("record") == "group" else privacy["unit"],
                "trust": privacy["trust"],
                "neighbours": privacy["neighbouring"],
                "accounting": privacy["accounting"],
                "ε asked": None if asked is None else bound(asked),
                "ε spent": bound(privacy["epsilon_spent"]),
                "ε, replace-one": _other(privacy, "epsilon_replace_one"),
                "ε, zero-out": _other(privacy, "epsilon_zero_out"),
                "δ": bound(privacy["delta"]),
                "noise multiplier": float(privacy["noise_multiplier"]),
                "clip": ADAPTIVE if privacy["clip"] == ADAPTIVE else bound(privacy["clip"]),
                "largest group's rows": largest and largest["rows"],
                "its ε": largest and bound(largest["epsilon"]),
                "its δ": largest and bound(largest["delta"]),
            }
        )
    caption = (
        "What was spent, by the client that spent most, rounded up. The multiplier is noise over "
        "sensitivity, at the client that adds most."
    )
    return tabulate("privacy_spent", caption, rows)


def _ledger(noisy: Sequence[Group]) -> TableBlock:
    """Tabulate what each client spent."""
    rows = []
    for group in noisy:
        ledger = pd.DataFrame([entry for run in group.runs for entry in run.privacy["ledger"]])
        columns = ledger.columns.intersection(["turns", "epsilon", "noise_multiplier"])
        worst = ledger.astype({"epsilon": float}).groupby("client")[columns].max()
        if len(noisy) == 1:
            entries = worst.rename(index=dict(enumerate(group.summary["client_names"])))
        else:
            entries = worst.value_counts(sort=False).reset_index().set_index("count")
            entries = entries.rename(index=lambda count: counted(count, "client"))
        rows += [
            {
                "setting": group.label,
                "client": who,
                "turns": int(entry["turns"]),
                "ε spent": bound(entry["epsilon"]),
                "noise multiplier": entry.get("noise_multiplier"),
            }
            for who, entry in entries.iterrows()
        ]
    caption = "The ledger: each client's most turns, most ε spent and largest noise, in any fold or seed."
    return tabulate("privacy_ledger", caption, rows, collapsed=len(rows) > 8)
