"""Ways to bring the clients' explanations closer to the global one."""

from functools import partial

import numpy as np
import pandas as pd

from fedsim.analyses.explanations.explainer import FoldExplainer
from fedsim.analyses.explanations.fold_explanations import FoldExplanations, importance
from fedsim.clients.explanations import BackgroundSummary
from fedsim.explain.backgrounds import FEWEST_ROWS, SHARED
from fedsim.stats.agreement import cosine_distance
from fedsim.stats.comparisons import FEDERATED_LOCAL, FEDERATED_POOLED
from fedsim.types import ArrayDict

_SMALLEST_GAP = 1e-3
_OWN_DISCLOSES = "Each client's mean |SHAP| of each feature and its count of rows, without noise."


def add_shared_backgrounds(explainer: FoldExplainer, found: FoldExplanations, weights: ArrayDict) -> None:
    pooled = found.scenarios[FEDERATED_POOLED].values
    own = _gaps(found.scenarios[FEDERATED_LOCAL].values, pooled, found.clients)

    def add(name: str, gaps: dict[str, float], discloses: str) -> None:
        row = gaps | {
            "closed": _closed(gaps["median"], own["median"]),
            "importance_closed": _closed(gaps["importance_distance"], own["client_importance_distance"]),
        }
        found.add("mending.csv", pd.DataFrame([row]).assign(discloses=discloses), background=name)

    add("own", own, _OWN_DISCLOSES)
    for name, shared in SHARED.items():
        build = partial(_shared_background, explainer, name)
        arrays = explainer.workspace.jobs.once(explainer.key(f"{name}-background"), build)
        if not arrays:
            found.warnings.append(
                f"No client has {FEWEST_ROWS} test rows in fold {found.index}, so there is no shared "
                "background: a summary of fewer rows would give them away. Use fewer clients or folds."
            )
            return
        label = f"{FEDERATED_LOCAL}-{name}"
        values = explainer.local(label, weights, explainer.explained, arrays["background"]).values
        add(name, _gaps(values, pooled, found.clients), shared.discloses)
        found.add_importance(name, importance(values))


def _shared_background(explainer: FoldExplainer, name: str) -> ArrayDict:
    replies = explainer.federation.ask(BackgroundSummary(name), explainer.federated, purpose=name)
    if not (replies := [reply for reply in replies if reply["count"].any()]):
        return {}
    draws = explainer.generator(f"{name} background")
    flat = SHARED[name].combine(replies, explainer.settings.background, draws)
    return {"background": flat.reshape(-1, *explainer.federated.encoder.input_shape).astype(np.float32)}


def _gaps(local: np.ndarray, pooled: np.ndarray, clients: np.ndarray) -> dict[str, float]:
    """Distances to the global explanation: of rows, of the combined importance, and of one client's own."""
    rows, target = pd.Series(cosine_distance(local, pooled)), importance(pooled)
    present, owner = np.unique(clients, return_inverse=True)
    by_client = cosine_distance(np.stack([importance(local[clients == each]) for each in present]), target)
    return {
        "mean": rows.mean(),
        "median": rows.dropna().median(),
        "importance_distance": float(cosine_distance(importance(local), target)),
        "client_importance_distance": pd.Series(by_client[owner]).mean(),
    }


def _closed(left: float, gap: float) -> float:
    return 1 - left / gap if gap >= _SMALLEST_GAP else np.nan
