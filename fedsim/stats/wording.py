"""The verdicts on explanations in words, for the stored notes and for the report."""

import pandas as pd

from fedsim.stats.comparisons import CENTRAL_GAP, LOCAL_GAP
from fedsim.stats.verdict import FEWEST_SEEDS, PARTITIONS_PER_SEED, Verdict
from fedsim.validation import MOST_SEEDS

MAIN_FEATURES = 5
ONE_FEATURE = (
    "With one feature, two explanations can only agree or differ in sign, so how far they differ cannot be "
    "told."
)
ANSWERS = {
    "beyond": "yes, beyond chance",
    "within": "no, hardly more than chance",
    "undecided": "too little data to tell",
    "mixed": "the seeds disagree",
    "unmeasured": "cannot be told without floors",
    "undefined": "cannot be told",
}
_CHANCE = {
    CENTRAL_GAP: "a change of training seed",
    LOCAL_GAP: "dealing the same rows to the clients at random",
}


def main_features(shares: pd.Series) -> pd.Series:
    """The fewest features, up to MAIN_FEATURES, whose shares make up half of a gap's excess."""
    shares = shares[shares > 0].sort_values(ascending=False, kind="stable")
    return shares[shares.cumsum() - shares < 0.5].head(MAIN_FEATURES)


def verdict_note(comparison: str, verdict: Verdict, shares: pd.Series) -> str:
    """The sentence that verdicts.csv stores. `shares` are the features' shares of the excess."""
    cause = _CHANCE[comparison]
    if verdict.verdict == "within":
        note = f"The gap exceeds that of {cause} by less than {verdict.margin:.2g}, if at all."
        if comparison == CENTRAL_GAP:
            note += " That bounds the gap's size; a steady shift can still lie inside it."
        return note
    if verdict.verdict == "beyond":
        named = main_features(shares)
        source = f" {named.sum():.0%} of the excess is in {', '.join(named.index)}." if len(named) else ""
        return f"The gap is larger than that of {cause}.{source}"
    opening = f"Whether the gap is larger than that of {cause} cannot be told"
    if verdict.replicates < FEWEST_SEEDS:
        return f"{opening}: that needs explain.seeds={FEWEST_SEEDS} or more."
    if verdict.more_needed:
        seeds = verdict.replicates // (1 if comparison == CENTRAL_GAP else PARTITIONS_PER_SEED)
        return (
            f"{opening}. If the estimate holds, explain.seeds={seeds + verdict.more_needed} would settle it."
        )
    remedy = ": larger backgrounds or more folds would narrow the floor" if comparison == LOCAL_GAP else ""
    return f"{opening}, and {MOST_SEEDS} seeds would not settle it{remedy}."
