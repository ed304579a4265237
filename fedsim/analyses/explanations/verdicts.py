"""The verdicts over all folds, each with the sentences that explain it."""

from collections.abc import Sequence
from dataclasses import asdict, fields

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.fold_explanations import Contest, FoldExplanations
from fedsim.stats import verdict as method
from fedsim.stats.comparisons import CENTRAL_GAP, FLOOR_OF
from fedsim.stats.energy import seed_verdict
from fedsim.stats.verdict import Verdict
from fedsim.stats.wording import ONE_FEATURE, verdict_note


def verdict_tables(
    folds: Sequence[FoldExplanations], features: Sequence[str], seeds: int
) -> dict[str, pd.DataFrame]:
    """Make verdicts.csv and gap_features.csv, for the comparisons that have a floor."""
    rows, gaps = [], []
    for comparison, floor in FLOOR_OF.items():
        contests = [fold.contests[comparison] for fold in folds if comparison in fold.contests]
        if not contests:
            continue
        row = {"comparison": comparison, "floor": floor}
        usable = [each for each in contests if np.isfinite([*each.distances, *each.floors]).all()]
        if len(features) == 1 or not usable:
            note = "Attributions are all zero or not finite, so whether they differ cannot be told."
            replicates = seeds if comparison == CENTRAL_GAP else len(contests[0].floors)
            blank = {"verdict": "undecided", "replicates": replicates}
            rows.append(row | blank | {"note": ONE_FEATURE if len(features) == 1 else note})
            continue
        by_fold = Contest(*map(np.stack, zip(*usable, strict=True)))
        mean = Contest(*(each.mean(axis=0) for each in by_fold))
        if comparison == CENTRAL_GAP:
            verdict = seed_verdict(by_fold.distances, by_fold.floors, seeds)
        else:
            verdict = method.partition_verdict(mean.distances[0], mean.floors)
        shares = pd.Series(method.gap_shares(mean.parts, mean.floor_parts), features)
        shares = shares[shares > 0].sort_values(ascending=False, kind="stable")
        gaps.append(pd.DataFrame({"comparison": comparison, "feature": shares.index, "share": shares.array}))
        sentences = [verdict_note(comparison, verdict, shares)]
        if unusable := len(contests) - len(usable):
            sentences.append(f"{unusable} of {len(contests)} folds had nothing to compare.")
        if len(usable) == 1:
            sentences.append("From one fold, whether this holds for other splits of the data cannot be told.")
        rows.append(row | asdict(verdict) | {"note": " ".join(sentences)})
    if not rows:
        return {}
    columns = ["comparison", "floor", *(each.name for each in fields(Verdict)), "note"]
    verdicts = pd.DataFrame(rows, columns=columns).astype({"more_needed": "Int64"}).assign(level=method.LEVEL)
    return {"verdicts.csv": verdicts} | ({"gap_features.csv": pd.concat(gaps)} if gaps else {})
