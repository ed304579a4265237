"""Each distance beside its floor: the verdicts in words, in tables and in one figure."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.analysis.intervals import Estimate
from fedsim.analysis.measures import TOPS
from fedsim.report.blocks import Block, Figure, Table, Text
from fedsim.report.explanations.marks import BAND_NOTE, DISTANCE, floor_style, title
from fedsim.report.explanations.stored import (
    CENTRAL_GAP,
    ESTIMATOR_FLOOR,
    FLOOR_OF,
    LOCAL_GAP,
    NAMES,
    REPEAT,
    Explained,
    gaps_in,
    interval_note,
    seed_cell,
    where,
)
from fedsim.report.style import COLOURS, legend_below, safe_text, with_bars
from fedsim.report.tabulate import signed, tabulate
from fedsim.report.words import about, counted, joined, listed, number

_SPELT_OUT = 2
_GAP_SHARE, _GAP_FEATURES = 0.5, 5
_QUESTIONS = {
    CENTRAL_GAP: "Does the federated model give other reasons for its predictions (SHAP values) than a model "
    "trained on all rows in one place?",
    LOCAL_GAP: "Does a client that explains the federated model with its own rows alone see other reasons?",
}
_CAUSES = {CENTRAL_GAP: "another training seed", LOCAL_GAP: "another draw of the reference rows"}
_ANSWERS = {
    "beyond": "yes, beyond chance",
    "within": "no, within chance",
    "undecided": "too little data to tell",
    "mixed": "the seeds disagree",
    "unmeasured": "cannot be told without floors",
    "undefined": "cannot be told",
}
_SHORT = {"unmeasured": "no floor", "undefined": "cannot be told", "mixed": "seeds disagree"}
_SCALE = "Distances are cosine: 0 for the same reasons, 1 for unrelated ones."


def verdict_of(setting: Explained, gap: str) -> str:
    """The verdict that all of a setting's seeds share, or why there is none."""
    if not setting.has(gap):
        return "undefined"
    stored = where(setting.verdicts, comparison=gap)
    if stored.empty:
        return "unmeasured"
    return str(stored["verdict"].iloc[0]) if stored["verdict"].nunique() == 1 else "mixed"


def _judged(setting: Explained, gap: str) -> tuple[float, float]:
    """The distance and the floor that the verdict rests on; without one, the plain distance and NaN."""
    stored = where(setting.verdicts, comparison=gap)
    if stored.empty or stored["distance"].isna().all():
        return setting.distance(gap).mean, np.nan
    return float(stored["distance"].mean()), float(stored["floor_distance"].mean())


def gap_features(setting: Explained, gap: str) -> pd.Series:
    """The fewest features, up to five, that make up half of a real gap; none unless a seed found it real."""
    real = where(setting.verdicts, comparison=gap, verdict="beyond")
    stored = where(setting.table("gap_features"), comparison=gap) if len(real) else real
    if stored.empty:
        return pd.Series(dtype=float)
    stored = stored[stored["seed"].isin(real["seed"])]
    shares = stored.groupby("feature", sort=False)["share"].sum() / len(real)
    shares = shares[shares > 0].sort_values(ascending=False, kind="stable")
    return shares[shares.cumsum() - shares < _GAP_SHARE].head(_GAP_FEATURES)


def verdict_findings(settings: Sequence[Explained]) -> list[str]:
    findings = []
    for gap, question in _QUESTIONS.items():
        asked = [each for each in settings if gap == LOCAL_GAP or each.group.settings["central_epochs"]]
        if any(each.has(gap) for each in asked):
            few = len(asked) <= _SPELT_OUT
            answer = " ".join(_answer(each, gap) for each in asked) if few else _tally(asked, gap)
            findings.append(" ".join([question, answer, *([] if findings else [_SCALE])]))
    if not findings:
        return ["The explanations cannot be compared: in every row, one side's SHAP values are all zero."]
    if all(len(each.features) == 1 for each in settings):
        return ["With one feature, explanations can differ only in sign: their ranking cannot be compared."]
    return findings


def _answer(setting: Explained, gap: str) -> str:
    verdict = verdict_of(setting, gap)
    distance, floor = _judged(setting, gap)
    if verdict == "undefined":
        return about(setting.label, "cannot be told, since one side's SHAP values are all zero.")
    if verdict == "unmeasured":
        return about(
            setting.label,
            f"they lie {number(distance)} apart; whether that is more than chance needs explain.floors=true.",
        )
    against = "" if np.isnan(floor) else f", where {_CAUSES[gap]} alone gives {number(floor)}"
    sentence = f"{_ANSWERS[verdict]} ({number(distance)} apart{against})"
    stored = where(setting.verdicts, comparison=gap)
    if verdict == "undecided" and stored["more_needed"].notna().all():
        sentence += f"; about {int(stored['more_needed'].max())} more explain.seeds should settle it"
    if verdict == "mixed":
        counts = stored["verdict"].value_counts().items()
        sentence += f": {listed([f'{word} in {count}' for word, count in counts])}"
    if len(shares := gap_features(setting, gap)) and not setting.image_shape:
        verb = "makes" if len(shares) == 1 else "make"
        sentence += f"; {listed(list(shares.index))} {verb} up {shares.sum():.0%} of the gap"
    return about(setting.label, f"{sentence}.")


def _tally(settings: Sequence[Explained], gap: str) -> str:
    counts = Counter(verdict_of(each, gap) for each in settings)
    parts = [f"{words} ({counts[verdict]})" for verdict, words in _ANSWERS.items() if counts[verdict]]
    distances, floors = np.array([_judged(each, gap) for each in settings]).T
    floor = "" if np.isnan(floors).all() else f", where {_CAUSES[gap]} alone gives {_span(floors)}"
    tally = f"Of {counted(len(settings), 'setting')}: {'; '.join(parts)}."
    return f"{tally} They lie {_span(distances)} apart{floor}."


def _span(values: np.ndarray) -> str:
    return " to ".join(dict.fromkeys([number(np.nanmin(values)), number(np.nanmax(values))]))


def verdict_blocks(settings: Sequence[Explained], detailed: bool) -> list[Block]:
    gaps = gaps_in(settings)
    if not gaps:
        return []
    blocks: list[Block] = [_figure(settings, gaps)]
    judged = [(each, row) for each in settings for row in each.verdicts.to_dict("records")]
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
    return "" if seed_cell(setting, seed) is None else f"seed {seed}"


def _figure(settings: Sequence[Explained], gaps: Sequence[str]) -> Figure:
    def draw(canvas: Canvas) -> None:
        line = canvas.subplots(1, len(gaps), sharex=True, sharey=True, squeeze=False)[0]
        for axes, gap in zip(line, gaps, strict=True):
            for floor in (FLOOR_OF[gap], ESTIMATOR_FLOOR):
                bands = [(at, each.medians(floor)) for at, each in enumerate(settings) if each.has(floor)]
                if bands:
                    places, low, high = np.array([(at, own.min(), own.max()) for at, own in bands]).T
                    axes.barh(places, high - low, 0.7, low, **floor_style(floor))
            style = {"color": COLOURS[gap], "marker": "o", "linestyle": "", "label": NAMES[gap]}
            with_bars(axes, range(len(settings)), [each.distance(gap) for each in settings], True, **style)
            verdicts = [verdict_of(each, gap) for each in settings]
            right = axes.secondary_yaxis("right")
            right.set_yticks(range(len(settings)), [_SHORT.get(word, word) for word in verdicts])
            right.tick_params(length=0, labelsize="small")
            right.spines[:].set_visible(False)
            axes.use_sticky_edges = False
            axes.set_xlabel(DISTANCE)
            axes.tick_params("y", length=0)
            axes.grid(axis="x")
            title(axes, NAMES[gap], gap)
        line[0].set_yticks(range(len(settings)), [safe_text(each.label, 36) for each in settings])
        line[0].set(ylim=(len(settings) - 0.4, -0.6), xlim=(0, None))
        legend_below(canvas)

    caption = f"Each distance beside its floors, with its verdict. {interval_note(settings)} {BAND_NOTE}"
    return Figure("distances", caption, draw, (7.0, 1.55 + 0.24 * len(settings)))


def _verdict_table(judged: Sequence[tuple[Explained, dict]]) -> Table:
    rows = [
        {
            "Setting": each.label,
            "Seed": seed_cell(each, row["seed"]),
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
        "The verdicts. The effect is distance less "
        f"floor{f', with its {levels} interval' if levels else ''}. These distances come from the floors' "
        "sample of rows, and pair models of different seeds as the seed floor does. They can exceed the "
        "figures', whose two models start from the same weights."
    )
    return tabulate("verdicts", caption, rows)


def _gap_table(settings: Sequence[Explained]) -> list[Table]:
    rows = [
        {"Setting": each.label, "Comparison": NAMES[gap], "Feature": feature, "Share of the gap": share}
        for each in settings
        for gap in FLOOR_OF
        for feature, share in gap_features(each, gap).items()
    ]
    caption = (
        f"The features behind each gap that is beyond its floor: the fewest, up to {_GAP_FEATURES}, that "
        "make up half of it."
    )
    return [tabulate("gap_features", caption, rows)] if rows else []


def _measures_table(settings: Sequence[Explained]) -> Table:
    rows = []
    for each in settings:
        means = (
            each.agreement.groupby(["comparison", "metric", *REPEAT])["mean"].mean()
            if each.agreement.size
            else {}
        )
        for comparison in filter(each.has, NAMES):
            metrics = [f"{measure}@{TOPS[0]}" for measure in ("overlap", "sign", "sign_fraction")]
            metrics += [f"overlap@{TOPS[-1]}"]
            found = {name: each.estimate(means.get((comparison, name), [])) for name in metrics}
            place = {"Setting": each.label, "Comparison": NAMES[comparison]}
            rows.append(place | {DISTANCE: each.distance(comparison)} | found)
    caption = (
        "The three measures for each comparison and floor: the rows' median distance, and their mean "
        "number of top features shared (overlap) and shared with the same sign, as a count and as a "
        f"fraction of those shared. {interval_note(settings)}"
    )
    return tabulate("measures", caption, rows, folded=True)
