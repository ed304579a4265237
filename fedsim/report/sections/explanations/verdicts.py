"""Each distance beside its floor: the verdicts in words and in tables."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsim.report.findings.explanations import Gap, gap_features, gap_finding
from fedsim.report.findings.finding import Answer
from fedsim.report.render.blocks import Block, TableBlock, Text
from fedsim.report.render.tabulate import signed, tabulate
from fedsim.report.runs.explanations import REPEAT, Explained, gaps_in, seed_entry
from fedsim.report.sections.captions import interval_note
from fedsim.report.words import about, joined, number
from fedsim.stats.comparisons import CENTRAL_GAP, FLOOR_OF, NAMES
from fedsim.stats.intervals import Estimate
from fedsim.stats.wording import ANSWERS, MAIN_FEATURES
from fedsim.wording import listed

_SPELT_OUT = 2
_MEASURES = {"overlap@5": 5, "sign@5": 5, "sign_fraction@5": 1, "overlap@15": 15}
_QUESTION = (
    "Does the federated model give other reasons for its predictions (SHAP values) than the model trained on "
    "all rows in one place?"
)
_NOT_THE_CAUSE = (
    "Distances are cosine: 0 for the same reasons, 1 for unrelated ones. The two models also differ in their "
    "steps and stopping{}, so this does not tell what federation does."
)


def verdict_findings(settings: Sequence[Explained]) -> list[str]:
    """The comparison of the two reported models, as Trindade et al. make it. It names no cause."""
    if not gaps_in(settings):
        return ["The explanations cannot be compared: in every row, one side's SHAP values are all zero."]
    if all(len(each.features) == 1 for each in settings):
        return ["With one feature, explanations can differ only in sign: their ranking cannot be compared."]
    asked = [each for each in settings if each.group.settings["central_epochs"]]
    if not any(each.has(CENTRAL_GAP) for each in asked):
        return []
    answer = " ".join(map(_answer, asked)) if len(asked) <= _SPELT_OUT else _tally(asked)
    private = ", and in privacy" if any(each.group.noisy for each in asked) else ""
    return [f"{_QUESTION} {answer} {_NOT_THE_CAUSE.format(private)}"]


def _answer(setting: Explained) -> str:
    found = gap_finding(setting, CENTRAL_GAP)
    distance = number(found.estimate.mean)
    if found.verdict == Answer.UNDEFINED:
        return about(setting.label, "cannot be told, since one side's SHAP values are all zero.")
    if found.verdict == Answer.UNMEASURED:
        need = "whether that is more than chance needs explain.floors=true"
        return about(setting.label, f"they lie {distance} apart; {need}.")
    sentence = f"{ANSWERS[found.verdict]} ({distance} apart{_chance([found])})"
    if found.seeds_needed:
        sentence += f"; explain.seeds={found.seeds_needed} should settle it"
    if found.verdict == Answer.MIXED:
        sentence += f": {listed([f'{word} in {count}' for word, count in found.by_seed.items()])}"
    if len(shares := gap_features(setting, CENTRAL_GAP)) and not setting.image_shape:
        verb = "makes" if len(shares) == 1 else "make"
        sentence += f"; {listed(list(shares.index))} {verb} up {shares.sum():.0%} of the excess"
    return about(setting.label, f"{sentence}.")


def _tally(settings: Sequence[Explained]) -> str:
    found = [gap_finding(each, CENTRAL_GAP) for each in settings]
    counts = Counter[str](each.verdict for each in found)
    parts = [f"{words}, in {counts[verdict]}" for verdict, words in ANSWERS.items() if counts[verdict]]
    tally = f"Of {len(settings)} settings: {'; '.join(parts)}."
    if len(counts) == 1:
        tally = f"In all {len(settings)} settings: {ANSWERS[found[0].verdict]}."
    return f"{tally} They lie {_span([each.estimate.mean for each in found])} apart{_chance(found)}."


def _chance(found: Sequence[Gap]) -> str:
    floors = [each.floor for each in found]
    return "" if np.isnan(floors).all() else f", where another training seed alone gives {_span(floors)}"


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys([number(np.nanmin(values)), number(np.nanmax(values))]))


def verdict_blocks(settings: Sequence[Explained], detailed: bool) -> list[Block]:
    if not gaps_in(settings):
        return []
    blocks: list[Block] = []
    judged = [(each, row) for each in settings for row in each.table("verdicts").to_dict("records")]
    if judged:
        blocks.append(_verdict_table(judged))
        notes = [
            f"{joined(each.label, _seed(each, row['seed']), NAMES[row['comparison']])}: {row['note']}"
            for each, row in judged
            if isinstance(row["note"], str)
        ]
        methods = dict.fromkeys(each.facts["verdict_method"] for each, _ in judged)
        blocks.append(Text(" ".join(methods), tuple(notes) if detailed else ()))
    return [*blocks, *_gap_table(settings), _measures_table(settings)]


def _seed(setting: Explained, seed: int) -> str:
    return "" if seed_entry(setting, seed) is None else f"seed {seed}"


def _verdict_table(judged: Sequence[tuple[Explained, dict]]) -> TableBlock:
    rows = [
        {
            "Setting": each.label,
            "Seed": seed_entry(each, row["seed"]),
            "Comparison": NAMES[row["comparison"]],
            "Floor": NAMES[row["floor"]],
            "Distance": row["distance"],
            "Floor's distance": row["floor_distance"],
            "Effect": signed(Estimate(row["effect"], row["low"], row["high"])),
            "Verdict": row["verdict"],
            "More seeds needed": None if pd.isna(row["more_needed"]) else int(row["more_needed"]),
        }
        for each, row in judged
    ]
    levels = listed([f"{level:.0%}" for level in {row["level"] for _, row in judged} if pd.notna(level)])
    caption = (
        "The reported models' verdicts. The effect is distance less "
        f"floor{f', with its {levels} interval' if levels else ''}. These distances come from the floors' "
        "sample of rows, and pair models of different seeds as the seed floor does. They can exceed those "
        "in the tables and figures below, whose two models start from the same weights."
    )
    return tabulate("verdicts", caption, rows)


def _gap_table(settings: Sequence[Explained]) -> list[TableBlock]:
    rows = [
        {"Setting": each.label, "Comparison": NAMES[gap], "Feature": feature, "Share of the excess": share}
        for each in settings
        for gap in FLOOR_OF
        for feature, share in gap_features(each, gap).items()
    ]
    caption = (
        f"The features behind each gap that is beyond its floor: the fewest, up to {MAIN_FEATURES}, that "
        "make up half of the excess."
    )
    return [tabulate("gap_features", caption, rows)] if rows else []


def _measures_table(settings: Sequence[Explained]) -> TableBlock:
    rows = []
    for each in settings:
        stored = each.table("agreement")
        means = stored.groupby(["comparison", "metric", *REPEAT])["mean"].mean() if stored.size else {}
        for comparison in filter(each.has, NAMES):
            found = {
                name: each.estimate(means.get((comparison, name), [])).within(0, most)
                for name, most in _MEASURES.items()
            }
            place = {"Setting": each.label, "Comparison": NAMES[comparison]}
            rows.append(place | {"Distance": each.distance(comparison)} | found)
    caption = (
        "The three measures for each comparison and floor: the rows' median distance, and their mean "
        "number of top features shared (overlap) and shared with the same sign, as a count and as a "
        f"fraction of those shared. {interval_note(settings)}"
    )
    return tabulate("measures", caption, rows, collapsed=True)
