"""The sections on privacy: the guarantee, the ε spent, the audit, and what left real sites."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.privacy.settings import ADAPTIVE
from fedsim.report.findings.audit import Audit, audits
from fedsim.report.findings.finding import Answer
from fedsim.report.guarantee import guarantee
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Section, Shown, TableBlock, Text, bound, tabulate
from fedsim.report.runs.groups import MECHANISMS, Group, spent_by
from fedsim.report.words import about, in_sentence
from fedsim.results import Run
from fedsim.stats.intervals import auroc_interval, proportion
from fedsim.tasks.metrics import AUROC
from fedsim.wording import counted

_KIND = ("mechanism", "unit", "trust", "neighbouring")
_MOST_PANELS = 9
_RELEASED = "What was released"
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


def broken_guarantees(groups: Sequence[Group]) -> list[str]:
    """Warn of each run whose audit refutes its ε."""
    warning = "the audit's lower bound on ε exceeds the ε stated. Do not rely on this guarantee."
    return [about(result.label, warning) for result in audits(groups) if result.verdict == Answer.REFUTED]


def _attacks(run: Run) -> list[dict[str, Any]]:
    """List a run's membership attacks that have an AUROC."""
    return [attack for attack in run.privacy["audit"].get("membership", []) if attack["auroc"] is not None]


def _attack_sentence(result: Audit) -> str:
    """State the AUROC of the membership inference attack on each model."""
    scores = [
        f"{in_sentence(AUROC, auroc_interval(attack['auroc'], attack['members'], attack['non_members']))} "
        f"against the {attack['model']} model"
        for attack in _attacks(result.run)
    ]
    sentence = f"guessing which rows were trained on reaches {' and '.join(scores)}; 0.5 is chance."
    return about(result.label, sentence)


def membership_findings(audited: Sequence[Audit]) -> list[str]:
    """Word the membership attack on the run with the weakest guarantee."""
    attacked = [result for result in audited if _attacks(result.run)]
    return [_attack_sentence(max(attacked, key=lambda result: spent_by(result.run)))] if attacked else []


def audit_blocks(audited: Sequence[Audit]) -> list[Block]:
    """Build the text, tables and figure of the audits and the membership attacks."""
    bounds, attacks = [], []
    for result in audited:
        label, audit, fit = result.label, result.run.privacy["audit"], result.fit
        bounds.append(
            {
                "setting": label,
                "verdict": result.verdict.value,
                "ε at most": bound(spent_by(result.run)),
                "ε estimated (parametric)": result.estimate if fit else None,
                "noise found / stated": fit.get("noise_ratio"),
                "path": fit.get("path"),
                "ε at least": bound(result.run.privacy["epsilon_lower_bound"], ROUND_FLOOR),
                **{key: audit[key] for key in ("confidence", "canaries", "guesses", "correct")},
            }
        )
        attacks += [
            {
                "setting": label,
                "model": attack["model"],
                "members": attack["members"],
                "others": attack["non_members"],
                AUROC.label: auroc_interval(attack["auroc"], attack["members"], attack["non_members"]),
                **{
                    f"TPR at FPR {float(rate):.1%}": proportion(share, attack["members"])
                    if share is not None and float(rate) * attack["non_members"] >= 1
                    else math.nan
                    for rate, share in attack["tpr_at"].items()
                },
            }
            for attack in _attacks(result.run)
        ]
    adversaries = tuple(dict.fromkeys(result.run.privacy["audit"]["adversary"] for result in audited))
    blocks: list[Block] = [
        Text(
            "The estimate comes from a few rounds that are played twice through the code that trained the "
            "model, with loud canaries and with silent ones. A Gaussian fit to their scores (after Andrew et "
            "al., 2024) gives the noise that hides one, and the accountant turns that into ε. It is "
            "parametric, its limits are 99% on each side, and it takes releases beside training as stated."
        ),
        Text(
            "The lower bound assumes no distribution, and is far weaker. It plants canaries in one more "
            "training, on autograd, and guesses their signs (Steinke, Nasr and Jagielski, 2023). Its "
            "adversary:",
            adversaries,
        ),
        tabulate("privacy_audit", "The accountant's upper bound on ε, beside what the audit found.", bounds),
    ]
    if not any(result.fit for result in audited):
        del blocks[0]
    if attacks:
        caption = (
            "Membership inference on real rows: the share of training rows found (TPR) while a given share "
            "of other rows is wrongly named (FPR). Intervals are 95%, over the rows attacked, at a fixed "
            "threshold. A dash means too few rows to measure that FPR."
        )
        blocks.append(tabulate("membership", caption, attacks))
        shown = [result for result in audited if result.run is result.group.runs[0] and _attacks(result.run)]
        del shown[_MOST_PANELS:]
        caption = (
            "The membership attack's ROC curve, on log axes. An attack on the dotted diagonal learns nothing."
        )
        size = style.panels_size(len(shown), 3, 2.9)
        blocks.append(Figure("membership_roc", caption, partial(_draw_roc, audited=shown), size))
    return blocks


def _draw_roc(canvas: Canvas, audited: Sequence[Audit]) -> None:
    """Draw the membership inference attacks' ROC curves on log axes."""
    for axes, result in zip(style.panels(canvas, len(audited)), audited, strict=True):
        label, group, run = result.label, result.group, result.run
        decades = min(
            4, max(1, math.ceil(math.log10(min(attack["non_members"] for attack in _attacks(run)))))
        )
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


def released_section(groups: Sequence[Group]) -> Section:
    """Build the section on what left the sites; empty for a simulation."""
    group = groups[0]
    if not group.at_sites:
        return Section(_RELEASED)
    blocks: list[Block] = [Text("What left each site:", tuple(group.summary["released"]))]
    if group.owner is None:
        records = counted_records(group)
        kept = "sent with noise" if "private_scores" in group.summary else "stayed at the site"
        rows = [
            {"site": site["name"], records: site["rows"], f"test {records}": site["tested"]}
            | {"scores": None if not group.folds else kept if site["withheld"] else "sent"}
            for site in group.summary["sites"]
        ]
        blocks.append(tabulate("sites", "The sites.", rows))
    blocks.append(Text("What only a simulation on pooled rows can show:", _ONLY_IN_SIMULATION))
    return Section(_RELEASED, [] if group.noisy else [_UNPROTECTED], blocks, upfront=True)


def counted_records(group: Group) -> str:
    """Say whether the sites' sizes count rows or groups."""
    by_group = group.runs[0].privacy.get("record") == "group" and group.owner is None
    return "groups" if by_group else "rows"
