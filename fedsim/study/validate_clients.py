"""Refusing an attack, a compressor or stragglers where the model or the privacy plan leaves no room."""

from fedsim.clients.local_data import LocalData
from fedsim.errors import SettingsError
from fedsim.federation.attacks import Tamper, attackers, poisoned
from fedsim.federation.personal import kept_weights
from fedsim.federation.transforms import compression_of
from fedsim.models.family import Model
from fedsim.runtime.seeds import generator
from fedsim.settings.client_options import built_option
from fedsim.training.design import Design
from fedsim.types import TRAIN, ArrayDict, Sender


def check_clients(design: Design, model: Model, shared: ArrayDict) -> None:
    """A user's attack or compressor is tried once, on the `shared` start weights as an update."""
    sender = Sender(0, 0, lambda purpose: generator(0, purpose), {})
    _check_attack(design, model, shared, sender)
    _check_compression(design, model, shared, sender)
    _check_stragglers(design, model)


def check_personal(design: Design, model: Model, start: ArrayDict, has_rule: bool) -> None:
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
    """For a setting that needs clients who train, and send an update."""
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
    if design.plan.enabled and design.plan.settings.trust == "secagg":
        raise SettingsError(
            f"{setting} cannot apply under privacy.trust=secagg: {reason}. Use privacy.trust=local or "
            "central."
        )


def _check_attack(design: Design, model: Model, update: ArrayDict, sender: Sender) -> None:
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
