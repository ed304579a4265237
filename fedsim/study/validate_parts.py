"""The checks that need torch or Flower, made before anything trains."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fedsim.clients.explanations import EXPLAINER_INTERFACE, method_of
from fedsim.clients.local_data import LocalData
from fedsim.clients.private_scaling import OCTAVE_BINS, NumberHistograms, private_encoder
from fedsim.clients.query import Released, SumQuery
from fedsim.clients.target import TargetHistogram
from fedsim.data.lazy_rows import LazyRows
from fedsim.errors import SettingsError
from fedsim.explain.settings import SHAP_METHODS
from fedsim.federation.attacks import Tamper, attackers, poisoned
from fedsim.federation.flower.engines import open_engine
from fedsim.federation.flower.refusals import check_strategy, refuse_idle_strategy
from fedsim.federation.flower.strategies import build_strategy, client_rule
from fedsim.federation.personal import kept_weights
from fedsim.federation.rules import needs_autograd
from fedsim.federation.transforms import compression_of
from fedsim.models.family import AuditedModel, Model, PrivateModel
from fedsim.runtime.process import borrowed_process
from fedsim.runtime.seeds import generator
from fedsim.settings.client_options import NONE, built_option
from fedsim.settings.families import family_class
from fedsim.settings.model_choice import start_model
from fedsim.settings.parts import callable_part
from fedsim.settings.plugins import Plugin
from fedsim.study.questions import hides_target
from fedsim.training.design import Design
from fedsim.training.encode import EncodedFold
from fedsim.training.federate import offered_clients, round_steps
from fedsim.training.final import stored_model
from fedsim.training.prepare import scale_exactly
from fedsim.training.simulated import SimulatedClients
from fedsim.types import TEST, TRAIN, ArrayDict, Rows, Sender
from fedsim.validation import whole

_HOOK_INTERFACE = "(model, rows, request, generator)"

_TRIAL_ROWS = 16
_USELESS_COUNT = 0.5


def check_parts(design: Design) -> tuple[list[str], list[str]]:
    """Build each part once, and refuse what cannot work. Returns notices and warnings."""
    experiment, dataset = design.experiment, design.dataset
    if not family_class(experiment.model).learns_from_sums:
        import torch  # noqa: F401 - so that `borrowed_process` sets its state
    with borrowed_process(experiment.seed, experiment.device), open_engine("local", 1):
        if not experiment.rounds:
            return [], [*_check_stored(design), *dataset.warnings]
        encoded, warnings = _build_parts(design)
        notices = [*_frozen_part(encoded), *_slow_path(encoded)]
    return notices, [*warnings, *design_warnings(design), *dataset.warnings]


def _check_stored(design: Design) -> list[str]:
    """Try the model that `rounds=0` scores, and its explainer, on a few rows. Returns warnings."""
    encoded, weights = stored_model(design, design.folds[0])
    encoded.model.outputs(weights, encoded.rows([np.arange(min(_TRIAL_ROWS, len(design.dataset)))])[0].x)
    warnings = check_module(encoded)
    _check_explainer(encoded)
    return warnings


def _trial_rows(encoded: EncodedFold) -> Rows:
    """Encode a few training rows, or test rows where nothing trains."""
    split = TRAIN if encoded.design.experiment.rounds else TEST
    return encoded.rows([encoded.fold.positions(split)[:_TRIAL_ROWS]])[0]


def _frozen_part(encoded: EncodedFold) -> list[str]:
    """Return a notice that says how often a module's frozen part runs."""
    if not (frozen := getattr(encoded.model, "frozen", None)):
        return []
    subject = f"The frozen part of the model {encoded.plugin.name}"
    if frozen.cut:
        return [f"{subject}, up to '{frozen.cut.first}', runs once for each row, with its dropout off."]
    return [f"{subject} runs in each step, since {frozen.why_not_cached} (docs/pretrained.md)."]


def _slow_path(encoded: EncodedFold) -> list[str]:
    """Return a notice if a network cannot use the fast kernels although the settings allow them."""
    experiment, model = encoded.design.experiment, encoded.model
    if not (experiment.fast and experiment.device == "cpu" and hasattr(model, "why_slow")):
        return []
    start = encoded.start(model, experiment.seed, warm=False)
    rule = client_rule(
        build_strategy(experiment.strategy, model.layout(start).shared_of(start), experiment.clients)
    )
    why = model.why_slow
    if isinstance(encoded.design.dataset.rows, LazyRows) and not getattr(model, "cut", None):
        why = "its rows are augmented, or read as they are needed"
    elif not why and needs_autograd(rule):
        why = f"the client rule of {experiment.strategy.name} changes the loss or the gradients"
    if not why:
        return []
    return [
        f"The model {encoded.plugin.name} takes the slow path, plain PyTorch, since {why} (docs/models.md)."
    ]


def _build_parts(design: Design) -> tuple[EncodedFold, list[str]]:
    """Build and check the hooks, the model and the federation. Returns the first fold and warnings."""
    for name, plugin in dict(design.experiment.hooks).items():
        _check_hook(name, callable_part(plugin, "hook", _HOOK_INTERFACE))
    encoded = _federated_encoding(design)
    _check_start(encoded)
    warnings = check_module(encoded) + check_federation(encoded)
    _check_explainer(encoded)
    return encoded, warnings


def _check_explainer(encoded: EncodedFold) -> None:
    """Try an explainer that may not suit the model, on two rows and the start weights."""
    experiment, model = encoded.design.experiment, encoded.model
    if not experiment.explain or experiment.explain.method in SHAP_METHODS:
        return
    if callable(method := method_of(experiment.explain)):
        _check_interface(
            f"The explainer {Plugin.of(experiment.explain.method).name}", method, EXPLAINER_INTERFACE
        )
    rows = _trial_rows(encoded)
    explain = model.explainer(encoded.fitted | encoded.start(model, experiment.seed, warm=False), method, 2)
    explain(rows[:2], rows.x[: experiment.explain.background], generator(0, "explainer's trial"))


def _check_start(encoded: EncodedFold) -> None:
    """Refuse start weights that do not fit the model, and say which model they need."""
    experiment, model = encoded.design.experiment, encoded.model
    if not experiment.start:
        return
    try:
        encoded.start(model, experiment.seed, warm=False)
    except SettingsError as error:
        if stored := start_model(experiment):
            keys = [f"model.{key}={value}" for key, value in stored.arguments.items() if value is not None]
            words = " ".join([f"model={stored.name}", *(key.replace(" ", "") for key in keys)])
            remedy = f"They were trained with {words}."
        else:
            remedy = "Name the model, as in model=mlp model.hidden=[64,32]."
        raise SettingsError(
            f"model={encoded.plugin.name} cannot start from {experiment.start}. {error} {remedy}"
        ) from error


def check_federation(encoded: EncodedFold) -> list[str]:
    """Check the model, the clients' options and the strategy against each other and the privacy plan."""
    design, model = encoded.design, encoded.model
    experiment, plan = design.experiment, design.plan
    start = encoded.start(model, experiment.seed, warm=False)
    shared = model.layout(start).shared_of(start)
    check_clients(design, model, shared)
    at_client, at_server = round_steps(encoded, plan, model)
    if plan.enabled:
        if not isinstance(model, AuditedModel if experiment.privacy.audit else PrivateModel):
            need = "be audited" if experiment.privacy.audit else "train under privacy"
            raise SettingsError(f"The model {encoded.plugin.name} cannot {need}. Choose another model.")
        model.check_private(experiment.optimizer, at_client.sgd)
    offered = min(offered_clients(fold, at_server) for fold in design.folds)
    build_strategy(experiment.strategy, shared, offered)  # a second must be a new one
    strategy = build_strategy(experiment.strategy, shared, offered)
    if model.trains_on_sums and not plan.enabled:
        refuse_idle_strategy(strategy, experiment.strategy.name)
    check_personal(design, model, start, client_rule(strategy) is not None)
    compressed = experiment.compression.target != NONE
    return check_strategy(strategy, experiment.strategy.name, plan, compressed)


def design_warnings(design: Design) -> list[str]:
    """Warn of settings that will run, but may give misleading results."""
    experiment, plan, dataset, warnings = design.experiment, design.plan, design.dataset, []
    cohorts = design.folds[0].cohorts
    if plan.enabled and experiment.balance_classes and dataset.class_weights is None:
        warnings.append(
            "Under privacy, class weights must be public constants, and this data set has none: the "
            "federated model trains without balance_classes."
        )
    if plan.multiplier and plan.by_record and plan.settings.delta * design.folds[0].sizes.sum() >= 1:
        warnings.append(
            f"δ = {plan.settings.delta:g} is not below one over the number of training rows, so the "
            "guarantee would allow some rows to be published whole. Lower privacy.delta."
        )
    if hides_target(design.plan, design.folds[0]):
        warnings.append(
            "At this ε, noise hides even the magnitude of the target, so the federated model may be off by "
            "any factor. Give the target's public range in dataset.bounds."
        )
    if plan.count_error > _USELESS_COUNT:
        warnings.append(
            f"Noise of ±{plan.count_error:.0%} hides the share of norms within the clip, so "
            "privacy.clip=adaptive can hardly follow them. Give a number, or use more rows or clients, a "
            "larger ε or privacy.trust=central."
        )
    if idle := int(np.sum(cohorts.budgets(experiment.rounds or 1)[cohorts.members] == 0)):
        warnings.append(
            f"{idle} of {experiment.clients} clients never take part: raise rounds or participation."
        )
    if unused := max(fold.unowned for fold in design.folds):
        warnings.append(
            f"The partition {experiment.partition.name} gives up to {unused:,} of a fold's training rows to "
            "no client. No model trains on those, the central one included."
        )
    if experiment.stop_on == "test":
        warnings.append(
            "Early stopping watches the test rows (stop_on=test), so the test scores are too optimistic. "
            "Use stop_on=validation."
        )
    return warnings


def blank_histograms(query: SumQuery, causes: int = 1) -> Released:
    """Answer a query for histograms with zeros, so that a check gets its shapes and spends no budget."""
    if isinstance(query, NumberHistograms):
        return Released(np.zeros((len(query.columns), query.bins or OCTAVE_BINS)), 1.0)
    assert isinstance(query, TargetHistogram)
    if query.edges is not None:
        return Released(np.zeros((causes + 1, len(query.edges) + 1)), 1.0)
    return Released(np.zeros(query.bins or OCTAVE_BINS), 1.0)


def _federated_encoding(design: Design) -> EncodedFold:
    """Prepare the first fold with an encoder of the federated model's shape, at no privacy cost."""
    experiment, fold = design.experiment, design.folds[0]
    exact = scale_exactly(design, fold, SimulatedClients.of_one(design, fold, None))
    if not design.private_preprocessing or design.plan.training_sums:
        return exact
    private = private_encoder(design.dataset, blank_histograms, int(fold.sizes.sum()))
    if (
        experiment.start
        and (experiment.central_epochs or experiment.alone)
        and private.input_shape != exact.encoder.input_shape
    ):
        raise SettingsError(
            "Under privacy this table is encoded in more inputs than for the central model and the "
            "local-only ones, so one start cannot fit them all. Add central_epochs=0 alone=false."
        )
    return replace(exact, encoder=private)


def _check_interface(subject: str, part: Callable[..., object], interface: str) -> None:
    """Refuse a callable that cannot take the arguments of an interface."""
    try:
        inspect.signature(part).bind(*interface.split(","))
    except TypeError as error:
        raise SettingsError(
            f"{subject} has the wrong interface ({error}): it is called with {interface}."
        ) from None


def _check_hook(name: str, hook: Callable[..., object]) -> None:
    """Refuse a hook with the wrong signature, or a wrong `every`."""
    _check_interface(f"The hook {name}", hook, _HOOK_INTERFACE)
    if (every := getattr(hook, "every", None)) is not None:
        whole(f"The attribute `every` of the hook {name}", every)


def check_clients(design: Design, model: Model, shared: ArrayDict) -> None:
    """Check the attack, the compression and the stragglers.

    A user's attack or compressor is tried once, on the `shared` start weights as an update.
    """
    sender = Sender(0, 0, lambda purpose: generator(0, purpose), {})
    _check_attack(design, model, shared, sender)
    _check_compression(design, model, shared, sender)
    _check_stragglers(design, model)


def check_personal(design: Design, model: Model, start: ArrayDict, has_rule: bool) -> None:
    """Refuse personal models that cannot work with this model, split, strategy or privacy."""
    experiment = design.experiment
    if (method := built_option(experiment.personal, "personal")) is None:
        return
    setting = f"personal={experiment.personal.name}"
    if model.trains_on_sums or not hasattr(model, "module"):
        raise SettingsError(f"{setting} needs a network, which a client can train on. Take model=logistic.")
    if experiment.split == "site":
        raise SettingsError(
            f"{setting} cannot apply under split=site, where a tested site has no training rows."
        )
    if not kept_weights(method, model.module, model.layout(start)):
        return
    if design.plan.enabled:
        raise SettingsError(
            f"{setting} trains a second federation, which would spend ε again. Under privacy use "
            "personal=finetune or personal=ditto, which send nothing more."
        )
    if has_rule:
        raise SettingsError(
            f"{setting} keeps layers from the server, and the client rule of {experiment.strategy.name} "
            "counts on all of them. Use a strategy without one, or personal=ditto."
        )


def refuse_without_steps(design: Design, model: Model, setting: str) -> None:
    """Refuse a setting that needs local training, where clients send only sums."""
    if model.trains_on_sums:
        raise SettingsError(
            f"{setting} cannot apply to model={design.experiment.model.name}: its clients send sums over "
            "their rows, and have no local training or update. Take a network, such as model=logistic."
        )
    if design.plan.by_record and design.plan.pooled:
        raise SettingsError(
            f"{setting} cannot apply under privacy.trust={design.plan.settings.trust} with "
            "privacy.unit=record: clients take no steps, and send one sum of clipped gradients, which must "
            "stay as it is. Use privacy.trust=local."
        )


def _refuse_masked(design: Design, setting: str, reason: str) -> None:
    """Refuse a setting under secure aggregation."""
    if design.plan.enabled and design.plan.settings.trust == "secagg":
        raise SettingsError(
            f"{setting} cannot apply under privacy.trust=secagg: {reason}. Use privacy.trust=local or "
            "central."
        )


def _check_attack(design: Design, model: Model, update: ArrayDict, sender: Sender) -> None:
    """Try the attack once, and refuse it where it cannot apply."""
    plugin, fold = design.experiment.attack, design.folds[0]
    if (attack := built_option(plugin, "attack")) is None:
        return
    setting = f"attack={plugin.name}"
    if not hasattr(attack, "labels") and not hasattr(attack, "update"):
        raise SettingsError(
            f"The attack {plugin.name} has the wrong interface: it needs a method labels(labels, n_classes, "
            "generator), or update(update, generator), or both."
        )
    client = attackers(plugin, fold.cohorts)[0]
    rows = design.dataset.raw_rows(fold.positions(TRAIN, client))
    poisoned(
        LocalData(client, fold.index, design.experiment.seed, rows, rows[:0]), attack, design.dataset.task
    )
    if hasattr(attack, "update"):
        refuse_without_steps(design, model, setting)
        _refuse_masked(design, setting, "ε counts on every client's share of the noise, an attacker's too")
        Tamper(attack)(update, sender)


def _check_compression(design: Design, model: Model, update: ArrayDict, sender: Sender) -> None:
    """Try the compressor once, and refuse it where it cannot apply."""
    if (compress := compression_of(design.experiment)) is None:
        return
    name = design.experiment.compression.name
    if not hasattr(compress.compressor, "encode") or not hasattr(compress.compressor, "decode"):
        raise SettingsError(
            f"The compressor {name} has the wrong interface: it needs the methods encode(vector, generator) "
            "and decode(message, size)."
        )
    refuse_without_steps(design, model, f"compression={name}")
    _refuse_masked(design, f"compression={name}", "a masked message is random throughout, and cannot shrink")
    compress.restored(list(compress(update, sender).values()), list(update.values()))


def _check_stragglers(design: Design, model: Model) -> None:
    """Refuse stragglers where a turn has no work that could be cut short."""
    experiment = design.experiment
    if not experiment.stragglers:
        return
    refuse_without_steps(design, model, "stragglers")
    most_rows = max(int(fold.sizes.max()) for fold in design.folds)
    if experiment.local_epochs == 1 and (experiment.optimizer.batch_size or most_rows) >= most_rows:
        raise SettingsError(
            "stragglers finish only part of their work, and a turn here is a single step. Raise "
            "local_epochs, or lower optimizer.batch_size."
        )


def check_module(encoded: EncodedFold) -> list[str]:
    """Try a user's torch module on a few rows, and return warnings."""
    design, model, name = encoded.design, encoded.model, encoded.plugin.name
    dataset, explain = design.dataset, design.experiment.explain
    _refuse_for_rows(encoded)
    if encoded.plugin.is_built_in("model") or not hasattr(model, "module"):
        return []
    from fedsim.models.neural import module_checks  # Other families need no torch.

    x = np.asarray(_trial_rows(encoded).x)
    module = copy.deepcopy(model.module)  # A module can keep the rows that it meets.
    if dataset.holds_integers:
        lazy = isinstance(dataset.rows, LazyRows)
        extremes = dataset.rows.extremes if lazy else (dataset.rows.min(), dataset.rows.max())
        module_checks.check_tokens(module, name, x[:2], extremes)
    module_checks.check_ending(module, name, x)
    warnings = []
    by_gradients = explain and explain.method in ("expected_gradients", "gradient", "integrated_gradients")
    if by_gradients and not dataset.holds_integers:
        blind = encoded.encoder.to_columns(module_checks.without_gradient(module, x)[None])[0]
        if names := [f"'{dataset.features[place]}'" for place in np.flatnonzero(blind)]:
            shown = ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
            warnings.append(
                f"The model {name} uses {shown} through an "
                "embedding, a comparison or another step with no gradient. So gradients give them an "
                "importance of 0, which is wrong, and more samples cannot help. Use "
                "explain.method=permutation."
            )
    return warnings


def _refuse_for_rows(encoded: EncodedFold) -> None:
    """Refuse settings that need real numbers in memory, where the rows are integers or read lazily."""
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
