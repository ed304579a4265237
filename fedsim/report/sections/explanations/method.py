"""Paragraphs on what was explained, and by which method."""

from collections.abc import Sequence

from fedsim.report.render.blocks import Text
from fedsim.report.runs.explanations import Explained
from fedsim.report.words import joined, notes_once
from fedsim.stats.comparisons import ESTIMATOR_FLOOR

_SCENARIOS = Text(
    "SHAP splits a model's output for one row among the features, starting from the base value: the mean "
    "output over some reference rows, the background. The same test rows are explained in up to three ways:",
    (
        "Central (MC_DT): the model trained on all rows in one place, with a background from all test rows.",
        "Federated (MF_DT): the federated model, with that same background.",
        "Local (MF_DL): the same federated model on each client, with a background from that client's test "
        "rows. Local vs global compares it with the one before.",
    ),
)
_FLOORS = Text(
    "Two explanations of a row are compared by cosine distance: 0 for the same direction, 1 for unrelated, "
    "2 for opposite. Chance alone gives some distance, so each stands beside a floor:",
    (
        "Seed floor: the model is trained again with another seed. It is the yardstick for federated vs "
        "central.",
        "Background floor: the same test rows are assigned at random to clients of the same sizes. It is the "
        "yardstick for local vs global.",
        "Estimator floor: only the SHAP estimator's own random draws differ.",
    ),
)
_NO_FLOORS = Text(
    "Two explanations of a row are compared by cosine distance: 0 for the same direction, 1 for unrelated, "
    "2 for opposite. No floors were measured, so it cannot be told how much of a distance is chance: another "
    "training seed alone can move explanations as far. explain.floors=true measures them."
)
_NO_CENTRAL = "With central_epochs=0 there is no central model, so nothing is compared with one."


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
    budget = joined(f"{facts['samples']:,} samples a row", f"up to {facts['background']:,} background rows")
    sampled = facts.get("floor_rows") or 0
    residuals = [run.summary["explanations"].get("median_residual_share") for run in setting.group.runs]
    worst = max((share for share in residuals if isinstance(share, float)), default=None)
    return [
        f"SHAP values are in {facts['unit']}. {facts['output_rule']}",
        f"{rows} test rows are explained, by {facts['method'].replace('_', ' ')} ({budget}).",
        *([f"Floors and drift use {sampled:,} of those rows."] if 0 < sampled < explained else []),
        *([] if setting.group.settings["central_epochs"] else [_NO_CENTRAL]),
        *([] if worst is None else [_residual(worst)]),
        *(note for run in setting.group.runs for note in run.summary["explanations"].get("notes", [])),
    ]


def _residual(share: float) -> str:
    """Word the estimator's error in coarse steps, so that a sweep's settings can share the sentence."""
    bound = next((f"under {limit:.0%}" for limit in (0.01, 0.05) if share < limit), f"{share:.0%}")
    return f"Base value plus SHAP values misses the output by a median of {bound} of the outputs' SD."
