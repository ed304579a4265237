"""Trying a torch module on a few of the study's own rows, before anything trains."""

import copy

import numpy as np

from fedsim.data.lazy_rows import LazyRows
from fedsim.errors import SettingsError
from fedsim.training.encode import EncodedFold
from fedsim.types import TRAIN

_TRIAL_ROWS = 16


def check_module(encoded: EncodedFold) -> list[str]:
    """Returns warnings."""
    design, model, name = encoded.design, encoded.model, encoded.plugin.name
    dataset, explain = design.dataset, design.experiment.explain
    _refuse_for_rows(encoded)
    if encoded.plugin.is_built_in("model") or not hasattr(model, "module"):
        return []
    from fedsim.models.neural import module_checks  # Other families need no torch.

    [rows] = encoded.rows([encoded.fold.positions(TRAIN)[:_TRIAL_ROWS]])
    x, module = np.asarray(rows.x), copy.deepcopy(model.module)  # A module can keep the rows that it meets.
    if dataset.holds_integers:
        lazy = isinstance(dataset.rows, LazyRows)
        extremes = dataset.rows.extremes if lazy else (dataset.rows.min(), dataset.rows.max())
        module_checks.check_tokens(module, name, x[:2], extremes)
    warnings = module_checks.check_ending(module, name, encoded.task, x)
    if explain and explain.method in ("expected_gradients", "gradient"):
        blind = encoded.encoder.to_columns(module_checks.without_gradient(module, x)[None])[0]
        if names := [f"'{dataset.features[place]}'" for place in np.flatnonzero(blind)]:
            warnings.append(
                f"The model {name} uses {', '.join(names[:5])}{' and more' * (len(names) > 5)} through an "
                "embedding, a comparison or another step with no gradient. So gradients give them an "
                "importance of 0, which is wrong, and more samples cannot help. Use "
                "explain.method=permutation."
            )
    return warnings


def _refuse_for_rows(encoded: EncodedFold) -> None:
    experiment, dataset, model = encoded.design.experiment, encoded.design.dataset, encoded.model
    lazy, explain = isinstance(dataset.rows, LazyRows), experiment.explain
    if not (lazy or dataset.holds_integers):
        return
    plain_module = hasattr(model, "module") and not hasattr(model.module, "precomputed")
    asked = {
        f"model={experiment.model.name}": not plain_module,
        "warmup": experiment.warmup,
        "privacy.audit": experiment.privacy.audit,
        "explain.mend": explain and explain.mend,
        "explain.private_importance": explain and explain.private_importance,
        "explain.method=gradient": explain and explain.method == "gradient" and dataset.holds_integers,
    }
    if key := next(filter(asked.get, asked), None):
        rows = "integers" if dataset.holds_integers else "augmented, or too many to hold in memory"
        raise SettingsError(
            f"{key} needs rows of real numbers in memory, and these are {rows}. Leave it out."
        )
