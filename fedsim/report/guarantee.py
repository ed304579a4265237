"""What the privacy guarantee says, what was spent, and what attacks on it found."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.analysis.intervals import auroc_interval, proportion
from fedsim.report import style
from fedsim.report.blocks import Block, Figure, Section, Table, Text
from fedsim.report.groups import MECHANISMS, Group, seed_of
from fedsim.report.tabulate import Shown, tabulate
from fedsim.report.words import about, counted, epsilon_text, in_sentence, joined
from fedsim.results import Run

_UNITS = {"record": "any one row", "client": "any one client's rows"}
_OBSERVERS = {
    "local": "even the server",
    "central": "anyone who sees the model (but not the server)",
    "secagg": "anyone who sees the model, or the server with its masked messages,",
}
_MOST_PANELS = 9
_WEAK_ABOVE = 10  # There one row may already change the odds of an outcome 22,000-fold.


def bound(value: Any, rounding: str = ROUND_CEILING) -> Shown:
    return Shown(float(value), epsilon_text(float(value), rounding))


def _spent_by(run: Run) -> float:
    return float(run.privacy["epsilon_spent"])


def _audited(groups: Sequence[Group]) -> list[tuple[str, Group, Run]]:
    return [
        (joined(group.label, f"seed {seed_of(run)}" if len(group.runs) > 1 else ""), group, run)
        for group in groups
        for run in group.runs
        if run.privacy.get("epsilon_lower_bound") is not None
    ]


def section(groups: Sequence[Group]) -> Section:
    noisy, audited = [group for group in groups if group.noisy], _audited(groups)
    findings, blocks = [], list[Block]()
    if noisy:
        findings.append(_finding(noisy))
        blocks += _statements(noisy)
        blocks += [_spending(noisy), _ledger(noisy)]
    elif any(group.mechanism != "none" for group in groups):
        findings.append("At ε = ∞ the private protocol runs without clipping and noise: it protects nothing.")
    if audited:
        findings.append(_audit_finding(audited))
        blocks += _audit_blocks(audited)
    return Section("The privacy guarantee", findings, blocks)


def broken_guarantees(groups: Sequence[Group]) -> list[str]:
    return [
        about(label, "the audit's lower bound on ε exceeds the ε stated. Do not rely on this guarantee.")
        for label, _, run in _audited(groups)
        if float(run.privacy["epsilon_lower_bound"]) > float(run.privacy["epsilon_spent"])
    ]


def _finding(noisy: Sequence[Group]) -> str:
    spent = sorted(max(map(_spent_by, group.runs)) for group in noisy)
    amount = " to ".join(dict.fromkeys([bound(spent[0]).text, bound(spent[-1]).text]))
    kinds = {tuple(group.runs[0].privacy[key] for key in ("unit", "trust", "delta")) for group in noisy}
    limit = "The guarantee covers one federated model, not the scores and explanations in this report."
    if spent[-1] > _WEAK_ABOVE:
        limit += f" Above ε = {_WEAK_ABOVE} it promises little."
    if len(kinds) > 1:
        return f"The private models spent ε = {amount}, under guarantees of different kinds. {limit}"
    ((unit, trust, delta),) = kinds
    return (
        f"Noise in training limits what {_OBSERVERS[trust]} can learn about {_UNITS[unit]}: ε = {amount} was "
        f"spent, with δ = {delta:g}. {limit}"
    )


def _statements(noisy: Sequence[Group]) -> list[Block]:
    kinds: dict[tuple[str, ...], Group] = {}
    for group in noisy:
        kinds.setdefault(tuple(group.runs[0].privacy[key] for key in ("mechanism", "unit", "trust")), group)
    blocks: list[Block] = []
    for group in kinds.values():
        lead = f"The guarantee of “{group.label}”:" if group.label else "The guarantee:"
        blocks.append(Text(lead, tuple(max(group.runs, key=_spent_by).privacy["statement"])))
    if len(noisy) > len(kinds):
        blocks.append(
            Text("The other private runs have guarantees of the same kind, with the figures tabled below.")
        )
    gaps = dict.fromkeys(gap for group in noisy for run in group.runs for gap in run.privacy["not_covered"])
    return [*blocks, Text("What ε does not cover:", tuple(gaps))]


def _spending(noisy: Sequence[Group]) -> Table:
    rows = []
    for group in noisy:
        privacy = max(group.runs, key=_spent_by).privacy
        asked, largest = privacy["epsilon_requested"], privacy.get("group")
        rows.append(
            {
                "setting": group.label,
                "mechanism": MECHANISMS[group.mechanism],
                "unit": privacy["unit"],
                "trust": privacy["trust"],
                "neighbours": privacy["neighbouring"],
                "accounting": privacy["accounting"],
                "ε asked": None if asked is None else bound(asked),
                "ε spent": bound(privacy["epsilon_spent"]),
                "δ": bound(privacy["delta"]),
                "noise multiplier": float(privacy["noise_multiplier"]),
                "clip": bound(privacy["clip"]),
                "largest group's rows": largest and largest["rows"],
                "its ε": largest and bound(largest["epsilon"]),
                "its δ": largest and bound(largest["delta"]),
            }
        )
    caption = (
        "What was spent, by the client that spent most, rounded up. The multiplier is noise over sensitivity."
    )
    return tabulate("privacy_spent", caption, rows)


def _ledger(noisy: Sequence[Group]) -> Table:
    rows = []
    for group in noisy:
        ledger = pd.DataFrame([entry for run in group.runs for entry in run.privacy["ledger"]])
        worst = ledger.astype({"epsilon": float}).groupby("client")[["turns", "epsilon"]].max()
        names = group.summary["client_names"]
        if len(noisy) == 1:
            entries = [(names[client], turns, epsilon) for client, turns, epsilon in worst.itertuples()]
        else:
            counts = worst.value_counts(sort=False).items()
            entries = [(counted(count, "client"), turns, epsilon) for (turns, epsilon), count in counts]
        rows += [
            {"setting": group.label, "client": who, "turns": int(turns), "ε spent": bound(epsilon)}
            for who, turns, epsilon in entries
        ]
    caption = (
        "The ledger: the most turns that each client took, and the most ε that it spent, in any fold or seed."
    )
    return tabulate("privacy_ledger", caption, rows, folded=len(rows) > 8)


def _attacks(run: Run) -> list[dict[str, Any]]:
    return [each for each in run.privacy["audit"].get("membership", []) if each["auroc"] is not None]


def _audit_finding(audited: Sequence[tuple[str, Group, Run]]) -> str:
    label, _, run = max(
        audited, key=lambda each: float(each[2].privacy["epsilon_lower_bound"]) / _spent_by(each[2])
    )
    lower, spent = bound(run.privacy["epsilon_lower_bound"], ROUND_FLOOR), bound(_spent_by(run))
    verdict = (
        "this contradicts it" if lower.value > spent.value else "this agrees with it, but cannot prove it"
    )
    which = (
        f"The closest of {len(audited)} audits ({label})" if len(audited) > 1 else about(label, "an audit")
    )
    sentence = (
        f"{which} shows that ε is at least {lower.text}, with {run.privacy['audit']['confidence']:.0%} "
        f"confidence. The ε stated is {spent.text}: {verdict}."
    )
    scores = [
        f"{in_sentence('auroc', auroc_interval(each['auroc'], each['members'], each['non_members']))} "
        f"against the {each['model']} model"
        for each in _attacks(run)
    ]
    if scores:
        sentence += f" Guessing which rows were trained on reaches {' and '.join(scores)}; 0.5 is chance."
    return sentence


def _audit_blocks(audited: Sequence[tuple[str, Group, Run]]) -> list[Block]:
    bounds, attacks = [], []
    for label, _, run in audited:
        audit = run.privacy["audit"]
        bounds.append(
            {
                "setting": label,
                "ε at least": bound(run.privacy["epsilon_lower_bound"], ROUND_FLOOR),
                "ε at most": bound(_spent_by(run)),
                **{key: audit[key] for key in ("confidence", "canaries", "guesses", "correct")},
            }
        )
        attacks += [
            {
                "setting": label,
                "model": each["model"],
                "members": each["members"],
                "others": each["non_members"],
                "AUROC": auroc_interval(each["auroc"], each["members"], each["non_members"]),
                **{
                    f"TPR at FPR {float(rate):.1%}": proportion(found, each["members"])
                    if found is not None and float(rate) * each["non_members"] >= 1
                    else math.nan
                    for rate, found in each["tpr_at"].items()
                },
            }
            for each in _attacks(run)
        ]
    adversaries = tuple(dict.fromkeys(run.privacy["audit"]["adversary"] for _, _, run in audited))
    blocks: list[Block] = [
        Text(
            "The audit plants canaries in one training run and guesses which were used (Steinke, Nasr and "
            "Jagielski, 2023). Its lower bound can expose a false ε; a low bound does not prove a true "
            "one. The adversary:",
            adversaries,
        ),
        tabulate(
            "privacy_audit", "The audit's lower bound on ε, beside the accountant's upper bound.", bounds
        ),
    ]
    if attacks:
        caption = (
            "Membership inference on real rows: the share of training rows found (TPR) while a given share "
            "of other rows is wrongly named (FPR). Intervals are 95%, over the rows attacked, at a fixed "
            "threshold. A dash means too few rows to measure that FPR."
        )
        blocks.append(tabulate("membership", caption, attacks))
        firsts = [
            (label, group, run) for label, group, run in audited if run is group.runs[0] and _attacks(run)
        ]
        shown = firsts[:_MOST_PANELS]
        caption = (
            "The membership attack's ROC curve, on log axes. An attack on the dotted diagonal learns nothing."
        )
        blocks.append(
            Figure(
                "membership_roc",
                caption,
                partial(_draw_roc, audited=shown),
                style.grid_size(len(shown), 3, 2.9),
            )
        )
    return blocks


def _draw_roc(canvas: Canvas, audited: Sequence[tuple[str, Group, Run]]) -> None:
    for axes, (label, group, run) in zip(style.panels(canvas, len(audited)), audited, strict=True):
        decades = min(4, max(1, math.ceil(math.log10(min(each["non_members"] for each in _attacks(run))))))
        ticks = [10.0**-power for power in range(decades + 1)]
        axes.set(xscale="log", yscale="log", xlim=(ticks[-1], 1), ylim=(ticks[-1], 1))
        axes.plot(ticks, ticks, color=style.GREY, linestyle=":", label="chance")
        points = run.table("membership")
        for model, curve in () if points is None else points.groupby("model", sort=False):
            private = model == "private"
            axes.step(
                curve["fpr"],
                curve["tpr"],
                where="post",
                color=style.COLOURS[group.mechanism if private else "none"],
                linestyle="-" if private else "--",
                label=f"private ({MECHANISMS[group.mechanism]})" if private else str(model),
            )
        style.log_axis(axes.xaxis, ticks)
        style.log_axis(axes.yaxis, ticks)
        axes.set(xlabel="false-positive rate", ylabel="true-positive rate", title=style.safe_text(label, 32))
    style.legend_below(canvas)
