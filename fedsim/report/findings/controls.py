"""What changes the explanations: a finding for each cause, against the control that lacks only that cause."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from fedsim.report.findings.explanations import gap_features
from fedsim.report.findings.finding import Answer, Conclusion
from fedsim.report.findings.protocol import learns_from_sums, why_pooled
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scoreboard, trained
from fedsim.report.words import capitalised, number
from fedsim.stats.comparisons import CENTRAL_GAP, LOCAL_GAP
from fedsim.stats.energy import Effect, energy_verdict
from fedsim.stats.intervals import Estimate
from fedsim.stats.verdict import LEVEL
from fedsim.stats.wording import main_features
from fedsim.types import WITHOUT
from fedsim.validation import MOST_SEEDS
from fedsim.wording import listed


class Cause(NamedTuple):
    """A subject in words: its `name`, and what it is `measured` by."""

    name: str
    measured: str


CAUSES = {
    "federation": Cause(
        "federation itself", "the federated model against a central one with the same steps and stopping"
    ),
    "schedule": Cause(
        "the training schedule", "the central model against one with the federation's steps and stopping"
    ),
    "averaging": Cause(
        "averaging over clients", "clients drawn alike against a central model with their steps and stopping"
    ),
    "heterogeneity": Cause("the mix of rows at each client", "the real clients against clients drawn alike"),
    "clipping": Cause("clipping", "a federation that only clips against one at ε = ∞"),
    "noise": Cause("privacy noise", "the private model against one that only clips"),
    "compression": Cause("compression", "a federation that compresses its updates against one that does not"),
    "stragglers": Cause("straggling", "a federation with stragglers against one without"),
    "attack": Cause("the attack", "the attacked model against one whose clients are all honest"),
    "local": Cause(
        "a client's own background", "each client explaining with its own rows against all rows pooled"
    ),
}
_UNDER_PRIVACY = ("clipping", "noise")
_OF_LOCAL_STEPS = ("federation", "averaging", "heterogeneity")


def effects(setting: Explained) -> dict[str, Effect]:
    """Measure each cause that applies, over all folds of the setting's runs."""
    group, by_cause = setting.group, {}
    if len(setting.table("control_pairs")):
        for subject in filter(lambda cause: cause != "local", CAUSES):
            if _cannot_show(group, subject):
                by_cause[subject] = Effect()
            elif len(pairs := setting.table("control_pairs", subject=subject)):
                by_cause[subject] = energy_verdict(subject, pairs)
            elif _applies(subject, group):
                by_cause[subject] = Effect()
    return (by_cause or {"federation": Effect()}) | {"local": _local_effect(setting)}


def _cannot_show(group: Group, subject: str) -> str:
    """Say why the protocol leaves a cause no way to act; empty if it has one.

    A GLM or trees have no other protocol, so there it is a finding that federation changes nothing.
    """
    return why_pooled(group) if subject in _OF_LOCAL_STEPS and not learns_from_sums(group) else ""


def _applies(subject: str, group: Group) -> bool:
    """Whether a group's training has this cause at all."""
    if subject in WITHOUT:
        return subject in group.faults
    return (
        group.noisy
        if subject in _UNDER_PRIVACY
        else group.settings["central_epochs"] or subject != "schedule"
    )


def _local_effect(setting: Explained) -> Effect:
    """Combine the runs' verdicts on a client's own background.

    Each run has a verdict of its own, on its own clients. Several must agree, and span their intervals.
    """
    stored = setting.table("verdicts", comparison=LOCAL_GAP)
    if stored.empty or stored["distance"].isna().all():
        return Effect()
    verdicts, more = set(stored["verdict"]), stored["more_needed"]
    seeds = setting.group.settings["explain.seeds"] + int(more.max()) if more.notna().any() else None
    verdict = verdicts.pop() if len(verdicts) == 1 else Answer.MIXED
    distance, floor, effect = stored[["distance", "floor_distance", "effect"]].mean()
    low, high, margin = stored["low"].min(), stored["high"].max(), stored["margin"].max()
    return Effect(verdict, distance, floor, effect, low, high, margin, seeds)


def main_shares(setting: Explained, subject: str, effect: Effect) -> pd.Series:
    """The main features' shares of an effect that is beyond its floor."""
    if effect.verdict != Answer.BEYOND:
        return pd.Series(dtype=float)
    if subject == "local":
        return gap_features(setting, LOCAL_GAP)
    stored = setting.table("control_features", subject=subject)
    excess = stored.groupby("feature", sort=False)["excess"].mean().clip(lower=0)
    return main_features(excess / excess.sum())


def explanations(board: Scoreboard) -> Iterator[Conclusion]:
    """Answer for each setting what changes its explanations."""
    for group in trained(board):
        if group.has_explained_rows:
            yield from conclusions(Explained(group))


def conclusions(setting: Explained) -> Iterator[Conclusion]:
    """Conclude on each cause that applies to a setting."""
    for subject, effect in effects(setting).items():
        shares = main_shares(setting, subject, effect)
        yield Conclusion(
            Answer(effect.verdict),
            Estimate(effect.effect, effect.low, effect.high),
            group=setting.group,
            subject=subject,
            metric="excess_cosine_distance",
            text=_text(setting, subject, effect, shares),
            features=tuple(shares.index),
            name=CAUSES[subject].name,
            brief=_brief(setting.group, subject, effect),
            obstacle=_cannot_show(setting.group, subject),
        )


def causes_in_short(conclusions: Sequence[Conclusion]) -> list[str]:
    """Answer in one sentence what changes the explanations."""
    names: dict[Answer, dict[str, None]] = {Answer.BEYOND: {}, Answer.WITHIN: {}, Answer.UNDECIDED: {}}
    for conclusion in conclusions:
        names[conclusion.verdict][conclusion.name] = None
    if beyond := list(names[Answer.BEYOND]):
        several = len({conclusion.group for conclusion in conclusions}) > 1
        return [
            f"{capitalised(listed(beyond, len(CAUSES)))}{', in some settings or all' if several else ''}."
        ]
    if not names[Answer.UNDECIDED]:
        return ["Nothing that was measured."]
    if all(math.isnan(conclusion.estimate.mean) for conclusion in conclusions):
        return ["That was not measured."]
    return ["Nothing is shown to, but not all is settled."]


def _signed(value: float) -> str:
    return number(round(value, 3) + 0.0, signed=True)


def _brief(group: Group, subject: str, effect: Effect) -> str:
    """Give a cause's effect for a list of many."""
    if _cannot_show(group, subject):
        return "this protocol cannot show it"
    return "" if math.isnan(effect.effect) else _signed(effect.effect)


def _text(setting: Explained, subject: str, effect: Effect, shares: pd.Series) -> str:
    """Word a cause's verdict and its evidence."""
    name, measured = CAUSES[subject]
    if reason := _cannot_show(setting.group, subject):
        return f"This protocol cannot show an effect of {name}, so there is no verdict: {reason}."
    unknown = f"Whether {name} changes the explanations cannot be told"
    if math.isnan(effect.effect):
        return f"{unknown}: {_obstacle(setting, subject)}."
    if setting.group.noisy and subject not in (*_UNDER_PRIVACY, *WITHOUT, "local"):
        measured += ", with no clipping and no noise"
    if setting.group.faults and subject not in (*WITHOUT, "local"):
        measured += f", without the {listed(setting.group.faults)}"
    spread = ""
    if math.isfinite(effect.low):
        spread = f" ({LEVEL:.0%} interval {_signed(effect.low)} to {_signed(effect.high)})"
    evidence = (
        f"{capitalised(measured)}: a distance of {number(effect.distance)} where chance gives "
        f"{number(effect.floor)}, an excess of {_signed(effect.effect)}{spread}."
    )
    if effect.verdict == Answer.WITHIN:
        bound = f"adds less than {number(effect.margin)} to the distance between explanations, if anything"
        return f"{capitalised(name)} {bound}. {evidence}"
    if effect.verdict == Answer.BEYOND:
        named = len(shares) and not setting.image_shape
        source = f" {shares.sum():.0%} of it is in {listed(list(shares.index))}." if named else ""
        return f"{capitalised(name)} changes the explanations beyond chance. {evidence}{source}"
    return f"{unknown}. {evidence} {_remedy(subject, effect)}"


def _obstacle(setting: Explained, subject: str) -> str:
    """Say why a cause could not be measured."""
    if len(setting.features) == 1:
        return "with one feature, explanations can differ only in sign"
    if not setting.group.settings["explain.floors"]:
        return "that needs explain.floors=true"
    if subject == "local" or len(setting.table("control_pairs", subject=subject)):
        return "one side's attributions are all zero"
    if setting.facts["controls"]:
        return "a control could not be trained, as the warnings say"
    gap = setting.distance(CENTRAL_GAP).mean
    apart = f"they lie {number(gap)} from the central model's, but that differs in steps and stopping too. "
    lacking = "this run was stored without controls; running it again trains them"
    return apart + capitalised(lacking) if math.isfinite(gap) else lacking


def _remedy(subject: str, effect: Effect) -> str:
    """Say what would settle an undecided cause."""
    if effect.verdict == Answer.MIXED:
        return "The seeds' runs disagree, and each has clients of its own: read their verdicts one by one."
    if math.isnan(effect.low):
        return f"A verdict needs explain.seeds={effect.seeds_needed} or more."
    if effect.seeds_needed:
        return f"If the estimate holds, explain.seeds={effect.seeds_needed} would settle it."
    other = "a larger explain.background, or more folds" if subject == "local" else "more folds"
    return f"{MOST_SEEDS} seeds would not settle it; {other} might."
