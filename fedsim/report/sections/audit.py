"""Text, tables and a figure for the privacy audit and the membership attack."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR
from functools import partial
from typing import Any

from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.audit import Audit, audits
from fedsim.report.findings.finding import Answer
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, Text
from fedsim.report.render.tabulate import bound, tabulate
from fedsim.report.runs.groups import MECHANISMS, Group, spent_by
from fedsim.report.words import about, in_sentence
from fedsim.results import Run
from fedsim.stats.intervals import auroc_interval, proportion
from fedsim.tasks.metrics import AUROC

_MOST_PANELS = 9


def broken_guarantees(groups: Sequence[Group]) -> list[str]:
    """Warn of each run whose audit refutes its ε."""
    warning = "the audit's lower bound on ε exceeds the ε stated. Do not rely on this guarantee."
    return [about(result.label, warning) for result in audits(groups) if result.verdict == Answer.REFUTED]


def _attacks(run: Run) -> list[dict[str, Any]]:
    """List a run's membership attacks that have an AUROC."""
    return [attack for attack in run.privacy["audit"].get("membership", []) if attack["auroc"] is not None]


def _attack_sentence(result: Audit) -> str:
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
