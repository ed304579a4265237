"""The blocks on whether explanations differ: the method, each cause, and each distance beside its floor."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from fedsim.report.findings.controls import CAUSES, effects, main_shares
from fedsim.report.findings.explanations import Gap, gap_features, gap_finding
from fedsim.report.findings.finding import Answer
from fedsim.report.render import style
from fedsim.report.render.blocks import Block, Figure, TableBlock, Text, signed, tabulate
from fedsim.report.render.style import COLOURS, legend_below, name_rows, safe_text, with_bars
from fedsim.report.runs.explanations import REPEAT, Explained, gaps_in, seed_entry
from fedsim.report.sections.captions import interval_note
from fedsim.report.sections.explanations.marks import BAND_NOTE, DISTANCE, Style, dots, floor_style, title
from fedsim.report.words import about, capitalised, joined, notes_once, number
from fedsim.stats.comparisons import CENTRAL_GAP, ESTIMATOR_FLOOR, FLOOR_OF, NAMES
from fedsim.stats.energy import Effect
from fedsim.stats.intervals import Estimate
from fedsim.stats.verdict import LEVEL, MARGIN, RESOLUTION
from fedsim.stats.wording import ANSWERS, MAIN_FEATURES
from fedsim.wording import listed

_SCENARIOS = Text(
    "An explanation, such as SHAP, credits the features with a model's output for one row. It starts from "
    "the base value: the output over some reference rows, the background. The same test rows are explained "
    "in up to three ways:",
    (
        "Central (MC_DT): the model trained on all rows in one place, with a background from all test rows.",
        "Federated (MF_DT): the federated model, with that same background.",
        "Local (MF_DL): the same federated model on each client, with a background from that client's test "
        "rows. Local vs global compares it with the one before.",
    ),
)
_COSINE = (
    "Two explanations of a row are compared by cosine distance: 0 for the same direction, 1 for unrelated, "
    "2 for opposite."
)
_FLOORS = Text(
    f"{_COSINE} Chance alone gives some distance, so each stands beside a floor:",
    (
        "Seed floor: the model is trained again with another seed. It is the yardstick for federated vs "
        "central.",
        "Background floor: the same test rows are assigned at random to clients of the same sizes. It is the "
        "yardstick for local vs global.",
        "Estimator floor: only the explainer's own random draws differ.",
    ),
)
_NO_FLOORS = Text(
    f"{_COSINE} No floors were measured, so it cannot be told how much of a distance is chance: another "
    "training seed alone can move explanations as far. explain.floors=true measures them."
)
_NO_CENTRAL = "With central_epochs=0 there is no central model, so nothing is compared with one."
_COLOURS = {Answer.BEYOND.value: style.VERMILION, Answer.WITHIN.value: style.BLUE}
_MOST_PANELS = 12
_CAUSES_METHOD = (
    "A federated model differs from the central one in more than federation, so each cause is set against a "
    "control that lacks only that cause. Every model is trained from several seeds. The excess is the "
    "distance between the two kinds of model, less the distance between two seeds of one kind. It is "
    f"“beyond” chance if it reaches {RESOLUTION} and its {LEVEL:.0%} interval lies above 0. Otherwise it is "
    f"“within” if the interval lies below the margin ({MARGIN:.0%} of what chance gives, and at least "
    f"{RESOLUTION}), and else undecided. Excesses need not add up, since two causes can pull opposite ways."
)
_SHORT = {Answer.UNMEASURED: "no floor", Answer.UNDEFINED: "cannot be told", Answer.MIXED: "seeds disagree"}
_BAND_HEIGHT = 0.7
_SPELT_OUT = 2
_MEASURES = {"overlap@5": 5, "sign@5": 5, "sign_fraction@5": 1, "overlap@15": 15}
_QUESTION = (
    "Does the federated model give other reasons for its predictions than the model trained on "
    "all rows in one place?"
)
_NOT_THE_CAUSE = (
    "Distances are cosine: 0 for the same reasons, 1 for unrelated ones. The two models also differ in their "
    "steps and stopping{}, so this does not tell what federation does."
)


def method_texts(settings: Sequence[Explained]) -> list[Text]:
    """Explain SHAP, the floors, and how these settings were explained."""
    points = notes_once(
        [(fact, setting.label) for setting in settings for fact in _facts(setting)], len(settings)
    )
    floors = any(setting.has(ESTIMATOR_FLOOR) for setting in settings)
    return [_SCENARIOS, _FLOORS if floors else _NO_FLOORS, Text("In this report:", tuple(points))]


def _facts(setting: Explained) -> list[str]:
    """List the facts of one setting's explanations: unit, rows, method and error."""
    facts = setting.facts
    explained, total = facts["rows_explained"], facts["rows_total"]
    rows = f"All {total:,}" if explained == total else f"A random sample of {explained:,} of the {total:,}"
    samples = f"{facts['samples']:,} samples a row" if facts["samples"] else ""
    budget = joined(samples, f"up to {facts['background']:,} background rows")
    sampled = facts.get("floor_rows") or 0
    residuals = [run.summary["explanations"].get("median_residual_share") for run in setting.group.runs]
    worst = max((share for share in residuals if isinstance(share, float)), default=None)
    return [
        f"{capitalised(setting.term)} values are in {facts['unit']}. {facts['output_rule']}",
        f"{rows} test rows are explained, by {facts['method'].replace('_', ' ')} ({budget}).",
        *([f"Floors and drift use {sampled:,} of those rows."] if 0 < sampled < explained else []),
        *([] if setting.group.settings["central_epochs"] else [_NO_CENTRAL]),
        *([] if worst is None else [_residual(worst)]),
        *(note for run in setting.group.runs for note in run.summary["explanations"].get("notes", [])),
    ]


def _residual(share: float) -> str:
    """Word the estimator's error in coarse steps, so that a sweep's settings can share the sentence."""
    bound = next((f"under {limit:.0%}" for limit in (0.01, 0.05) if share < limit), f"{share:.0%}")
    return f"Base value plus attributions misses the output by a median of {bound} of the outputs' SD."


def cause_blocks(settings: Sequence[Explained]) -> list[Block]:
    """Build the text, figure and table of what each cause adds to the distance."""
    measured = {
        setting: {
            subject: effect for subject, effect in effects(setting).items() if math.isfinite(effect.effect)
        }
        for setting in settings
        if len(setting.table("control_pairs"))
    }
    if not (measured := {setting: by_subject for setting, by_subject in measured.items() if by_subject}):
        return []
    subjects = [
        subject for subject in CAUSES if any(subject in by_subject for by_subject in measured.values())
    ]
    points = tuple(f"{capitalised(CAUSES[cause].name)}: {CAUSES[cause].measured}." for cause in subjects)
    rows = [
        {
            "Setting": setting.label,
            "Cause": subject,
            "Distance": effect.distance,
            "By chance": effect.floor,
            "Excess": signed(Estimate(effect.effect, effect.low, effect.high)),
            "Margin": effect.margin,
            "Verdict": _verdict_word(effect),
            "Seeds needed": effect.seeds_needed,
            "Features behind it": ", ".join(
                f"{name} {share:.0%}" for name, share in main_shares(setting, subject, effect).items()
            ),
        }
        for setting, by_subject in measured.items()
        for subject, effect in by_subject.items()
    ]
    caption = (
        f"What each cause adds to the median cosine distance, with its {LEVEL:.0%} interval. The features "
        "are the fewest that make up half of an excess, with their shares of it."
    )
    figure = [_causes_figure(measured, subjects)] if len(measured) <= _MOST_PANELS else []
    return [Text(_CAUSES_METHOD, points), *figure, tabulate("causes", caption, rows)]


def _verdict_word(effect: Effect) -> str:
    """Word a cause's verdict."""
    return "seeds disagree" if effect.verdict == Answer.MIXED else effect.verdict


def _causes_figure(measured: dict[Explained, dict[str, Effect]], subjects: Sequence[str]) -> Figure:
    """Make the figure of what each cause adds to the distance between explanations."""
    columns = min(2, len(measured))

    def draw(canvas: Canvas) -> None:
        layout = style.panels(canvas, len(measured), columns, sharey=True)
        for axes, (setting, by_subject) in zip(layout, measured.items(), strict=True):
            for subject, effect in by_subject.items():
                _draw_cause(axes, subjects.index(subject), effect)
            axes.axvline(0, color="black", linewidth=0.8)
            axes.use_sticky_edges = False
            axes.set_xlabel("Cosine distance beyond chance")
            axes.tick_params("y", length=0)
            axes.grid(axis="x")
            title(axes, setting.label)
        ends = [end for axes in layout for end in axes.get_xlim()]
        for axes in layout:
            axes.set_xlim(min(ends), max(ends))
        names = [capitalised(CAUSES[subject].name) for subject in subjects]
        for first in range(0, len(layout), columns):
            style.name_rows(layout[first : first + columns], names, 0.6)
        style.legend_below(canvas)

    caption = (
        f"What each cause adds to the distance between explanations, with its {LEVEL:.0%} interval and its "
        "verdict. A band reaches from 0 to the margin."
    )
    height = 0.4 + math.ceil(len(measured) / columns) * (0.8 + 0.26 * len(subjects))
    return Figure("causes", caption, draw, (7.0, height))


def _draw_cause(axes: Axes, at: int, effect: Effect) -> None:
    """Draw one cause's excess, margin and verdict."""
    axes.barh(at, effect.margin, 0.7, color=(style.GREY, 0.3), label="margin for “within”")
    colour = _COLOURS.get(effect.verdict, style.BLACK)
    style.with_bars(axes, [at], [Estimate(effect.effect, effect.low, effect.high)], True, **dots(colour))
    place = axes.get_yaxis_transform()
    axes.text(1.03, at, _verdict_word(effect), transform=place, va="center", fontsize="small", color=colour)


def overview_figure(settings: Sequence[Explained]) -> list[Figure]:
    """Build the figure of every distance beside its floors, with its verdict."""
    gaps = gaps_in(settings)
    if not gaps:
        return []

    def draw(canvas: Canvas) -> None:
        line = canvas.subplots(1, len(gaps), sharey=True, squeeze=False)[0]
        for axes, gap in zip(line, gaps, strict=True):
            for at, setting in enumerate(settings):
                _draw_distance(axes, setting, gap, at)
                verdict = gap_finding(setting, gap).verdict
                place = {"transform": axes.get_yaxis_transform(), "va": "center", "fontsize": "small"}
                axes.text(1.03, at, _SHORT.get(verdict, verdict), **place)
            axes.use_sticky_edges = False
            axes.set(xlabel=DISTANCE, xlim=(0, None))
            axes.tick_params("y", length=0)
            axes.grid(axis="x")
            title(axes, NAMES[gap])
        name_rows(line, [safe_text(setting.label, 36) for setting in settings], 0.6)
        legend_below(canvas)

    if any(len(setting.table("verdicts")) for setting in settings):
        caption = (
            "The reported models' distances beside their floors; a mark for each seed. Its line is the "
            f"verdict's interval, to be held against the black tick at the floor's mean. {BAND_NOTE}"
        )
    else:
        caption = f"The distances, with no floors to judge them by. {interval_note(settings)}"
    return [Figure("distances", caption, draw, (7.0, 1.6 + 0.24 * len(settings)))]


def _draw_distance(axes: Axes, setting: Explained, gap: str, at: int) -> None:
    """Draw one setting's distance and floors."""
    for floor in filter(setting.has, (FLOOR_OF[gap], ESTIMATOR_FLOOR)):
        low, high = setting.medians(floor).agg(["min", "max"])
        axes.barh(at, high - low, _BAND_HEIGHT, low, **floor_style(floor))
    style = dots(COLOURS[gap], NAMES[gap])
    judged = setting.table("verdicts", comparison=gap)
    judged = judged.dropna(subset="distance") if len(judged) else judged
    if judged.empty:
        with_bars(axes, [at], [setting.distance(gap)], True, **style)
        return
    edges = at + _BAND_HEIGHT * np.linspace(-0.5, 0.5, len(judged) + 1)
    axes.vlines(judged["floor_distance"], edges[:-1], edges[1:], color="black", linewidth=1)
    estimates = [
        Estimate(row["distance"], row["floor_distance"] + row["low"], row["floor_distance"] + row["high"])
        for row in judged.to_dict("records")
    ]
    with_bars(axes, (edges[:-1] + edges[1:]) / 2, estimates, True, **style)
    if gap == CENTRAL_GAP:
        hollow: Style = {"marker": "D", "markerfacecolor": "white", "label": "from the same first weights"}
        axes.plot(setting.distance(gap).mean, at, **style | hollow)


def verdict_findings(settings: Sequence[Explained]) -> list[str]:
    """Word how the two reported models' explanations compare, as Trindade et al. do, with no cause."""
    if not gaps_in(settings):
        return ["The explanations cannot be compared: in every row, one side's attributions are all zero."]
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
        return about(setting.label, "cannot be told, since one side's attributions are all zero.")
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
    """Tabulate each gap's distance, floor, effect and verdict."""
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
    """Tabulate the features behind the gaps that are beyond their floors, if there are any."""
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
    """Tabulate the distance, overlap and sign agreement of each comparison."""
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
