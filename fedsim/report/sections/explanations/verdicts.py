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
    """Word how the two reported models' explanations compare, as Trindade et al. do, with no cause."""
    if not gaps_in(settings):
        return ["The explanations cannot be compared: in every row, one side's SHAP values are all zero."]
    if all(len(setting.features) == 1 for setting in settings):
        return ["With one feature, explanations can differ only in sign: their ranking cannot be compared."]
    asked = [setting for setting in settings if setting.group.settings["central_epochs"]]
    if not any(setting.has(CENTRAL_GAP) for setting in asked):
        return []
    answer = " ".join(map(_answer, asked)) if len(asked) <= _SPELT_OUT else _tally(asked)
    private = ", and in privacy" if any(setting.group.noisy for setting in asked) else ""
    return [f"{_QUESTION} {answer} {_NOT_THE_CAUSE.format(private)}"]


def _answer(setting: Explained) -> str:
    """Word one setting's verdict on the federated against the central model."""
    gap = gap_finding(setting, CENTRAL_GAP)
    distance = number(gap.estimate.mean)
    if gap.verdict == Answer.UNDEFINED:
        return about(setting.label, "cannot be told, since one side's SHAP values are all zero.")
    if gap.verdict == Answer.UNMEASURED:
        need = "whether that is more than chance needs explain.floors=true"
        return about(setting.label, f"they lie {distance} apart; {need}.")
    sentence = f"{ANSWERS[gap.verdict]} ({distance} apart{_chance([gap])})"
    if gap.seeds_needed:
        sentence += f"; explain.seeds={gap.seeds_needed} should settle it"
    if gap.verdict == Answer.MIXED:
        sentence += f": {listed([f'{word} in {count}' for word, count in gap.by_seed.items()])}"
    if len(shares := gap_features(setting, CENTRAL_GAP)) and not setting.image_shape:
        verb = "makes" if len(shares) == 1 else "make"
        sentence += f"; {listed(list(shares.index))} {verb} up {shares.sum():.0%} of the excess"
    return about(setting.label, f"{sentence}.")


def _tally(settings: Sequence[Explained]) -> str:
    """Count many settings' verdicts in a sentence."""
    gaps = [gap_finding(setting, CENTRAL_GAP) for setting in settings]
    counts = Counter[str](gap.verdict for gap in gaps)
    parts = [f"{words}, in {counts[verdict]}" for verdict, words in ANSWERS.items() if counts[verdict]]
    tally = f"Of {len(settings)} settings: {'; '.join(parts)}."
    if len(counts) == 1:
        tally = f"In all {len(settings)} settings: {ANSWERS[gaps[0].verdict]}."
    return f"{tally} They lie {_span([gap.estimate.mean for gap in gaps])} apart{_chance(gaps)}."


def _chance(gaps: Sequence[Gap]) -> str:
    """Word what another seed alone gives; empty if that was not measured."""
    floors = [gap.floor for gap in gaps]
    return "" if np.isnan(floors).all() else f", where another training seed alone gives {_span(floors)}"


def _span(values: Sequence[float]) -> str:
    """Word the range of some distances."""
    return " to ".join(dict.fromkeys([number(np.nanmin(values)), number(np.nanmax(values))]))


def verdict_blocks(settings: Sequence[Explained], detailed: bool) -> list[Block]:
    """Build the tables of verdicts, of the features behind a gap, and of the measures."""
    if not gaps_in(settings):
        return []
    blocks: list[Block] = []
    judged = [(setting, row) for setting in settings for row in setting.table("verdicts").to_dict("records")]
    if judged:
        blocks.append(_verdict_table(judged))
        notes = [
            f"{joined(setting.label, _seed(setting, row['seed']), NAMES[row['comparison']])}: {row['note']}"
            for setting, row in judged
            if isinstance(row["note"], str)
        ]
        methods = dict.fromkeys(setting.facts["verdict_method"] for setting, _ in judged)
        blocks.append(Text(" ".join(methods), tuple(notes) if detailed else ()))
    return [*blocks, *_gap_table(settings), _measures_table(settings)]


def _seed(setting: Explained, seed: int) -> str:
    """Name the seed, where a setting has several."""
    return "" if seed_entry(setting, seed) is None else f"seed {seed}"


def _verdict_table(judged: Sequence[tuple[Explained, dict]]) -> TableBlock:
    rows = [
        {
            "Setting": setting.label,
            "Seed": seed_entry(setting, row["seed"]),
            "Comparison": NAMES[row["comparison"]],
            "Floor": NAMES[row["floor"]],
            "Distance": row["distance"],
            "Floor's distance": row["floor_distance"],
            "Effect": signed(Estimate(row["effect"], row["low"], row["high"])),
            "Verdict": row["verdict"],
            "More seeds needed": None if pd.isna(row["more_needed"]) else int(row["more_needed"]),
        }
        for setting, row in judged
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
        {"Setting": setting.label, "Comparison": NAMES[gap], "Feature": feature, "Share of the excess": share}
        for setting in settings
        for gap in FLOOR_OF
        for feature, share in gap_features(setting, gap).items()
    ]
    caption = (
        f"The features behind each gap that is beyond its floor: the fewest, up to {MAIN_FEATURES}, that "
        "make up half of the excess."
    )
    return [tabulate("gap_features", caption, rows)] if rows else []


def _measures_table(settings: Sequence[Explained]) -> TableBlock:
    rows = []
    for setting in settings:
        stored = setting.table("agreement")
        means = stored.groupby(["comparison", "metric", *REPEAT])["mean"].mean() if stored.size else {}
        for comparison in filter(setting.has, NAMES):
            measures = {
                name: setting.estimate(means.get((comparison, name), [])).within(0, most)
                for name, most in _MEASURES.items()
            }
            place = {"Setting": setting.label, "Comparison": NAMES[comparison]}
            rows.append(place | {"Distance": setting.distance(comparison)} | measures)
    caption = (
        "The three measures for each comparison and floor: the rows' median distance, and their mean "
        "number of top features shared (overlap) and shared with the same sign, as a count and as a "
        f"fraction of those shared. {interval_note(settings)}"
    )
    return tabulate("measures", caption, rows, collapsed=True)
