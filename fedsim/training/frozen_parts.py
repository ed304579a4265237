"""One frozen part for all of a study's models, whatever their fold and seed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fedsim.data.lazy_rows import LazyRows
from fedsim.federation.flower.strategies import build_strategy, client_rule
from fedsim.federation.rules import is_built_in
from fedsim.models.family import Model
from fedsim.models.neural.build import trainable
from fedsim.models.neural.frozen import adopt, frozen_names, frozen_part
from fedsim.models.neural.model import NeuralModel
from fedsim.store.records import read_weights
from fedsim.training.design import Design


def with_frozen_part(model: Model, build_first: Callable[[], Model], design: Design, baseline: bool) -> Model:
    """Give a new model the study's frozen part, which is that of the model from `build_first`.

    A frozen part stands for a pretrained one, so even one with random weights is drawn only once.
    """
    if not isinstance(model, NeuralModel) or not frozen_names(model.module):
        return model
    experiment, dataset, spec = design.experiment, design.dataset, model.spec
    shapes = repr([spec.input_shape, *(tensor.shape for tensor in model.module.state_dict().values())])
    if shapes not in design.frozen_parts:
        first = build_first()
        assert isinstance(first, NeuralModel)
        given = read_weights(Path(experiment.start).expanduser()) if experiment.start else {}
        augmented = isinstance(dataset.rows, LazyRows) and dataset.rows.augmented
        obstacle = "the rows are augmented" if augmented else "" if experiment.fast else "fast=false"
        inputs = (spec.input_shape, spec.dtype, len(dataset))
        design.frozen_parts[shapes] = frozen_part(first.module, given, *inputs, obstacle)
    part = design.frozen_parts[shapes]
    has_rule = not baseline and _has_own_rule(model, design)
    adopt(model.module, part, marked=not has_rule)
    if has_rule:
        part = replace(part, cut=None, why_not_cached="a client rule gets the whole model")
    # Cached features lie in memory, where the kernels can take them.
    return replace(model, frozen=part, spec=replace(spec, fast=True) if part.cut else spec)


def _has_own_rule(model: NeuralModel, design: Design) -> bool:
    """Say whether the strategy has a client rule of the user's, which may read or edit any layer."""
    shared = {name: weight.detach().numpy() for name, weight in trainable(model.module).items()}
    rule = client_rule(build_strategy(design.experiment.strategy, shared, design.experiment.clients))
    return rule is not None and not is_built_in(rule)
