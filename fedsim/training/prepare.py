"""Preparing a fold for its models: the scaling, the task, the centring and the cap on a group's rows.

All of it comes from the clients' answers. A central or a local-only model asks a federation of one.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fedsim.clients.centring import centre_table, whiten
from fedsim.clients.group_sizes import GroupSizes
from fedsim.clients.private_scaling import LIMIT, private_encoder
from fedsim.clients.protocol import Clients
from fedsim.clients.scaling import ColumnSummaries, pooled_encoder, pooled_spellings, scaling_warnings
from fedsim.clients.target import ClassCounts, fit_task, fit_task_privately
from fedsim.data.cache import data_folder
from fedsim.data.dataset import Encoder
from fedsim.data.encoding.table_encoder import Scaled, Stepped, TableEncoder
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.models.family import Centring
from fedsim.privacy.groups import choose_cap
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.simulated import SimulatedClients
from fedsim.types import CENTRAL, FEDERATED, TRAIN


def prepare_fold(design: Design, fold: Fold, clients: Clients) -> Encodings:
    """Prepare each model from what it may know: a local-only one from its rows, a private one from none."""
    if design.private_preprocessing:
        federated = prepare_privately(design, fold, clients)
    else:
        federated = prepare_exactly(design, fold, clients.merged())
    encodings = {}
    for model in design.models(fold):
        if model == FEDERATED:
            encodings[model] = _with_cap(federated, clients)
        elif model == CENTRAL:
            encodings[model] = prepare_exactly(design, fold, clients.merged(), baseline=True)
        else:
            encodings[model] = prepare_local_only(design, fold, model.client)
    return encodings


def prepare_local_only(design: Design, fold: Fold, client: int | None) -> EncodedFold:
    """Prepare a model from one client's rows alone."""
    return prepare_exactly(design, fold, SimulatedClients.of_one(design, fold, client), True, client)


def prepare_exactly(
    design: Design, fold: Fold, clients: Clients, baseline: bool = False, client: int | None = None
) -> EncodedFold:
    """Prepare a model from the exact answers of clients that hold all training rows, or one `client`'s."""
    encoded = scale_exactly(design, fold, clients, baseline, client)
    if (
        design.experiment.balance_classes
        and not (baseline or encoded.private)
        and encoded.model.trains_on_sums
    ):
        counts = clients.sum(ClassCounts()).total.round().astype(int)
        labels = np.repeat(np.arange(len(counts)), counts)
        encoded = replace(encoded, class_weights=encoded.task.balanced_weights(labels))
    return _centred(encoded, clients, _training_rows(design, fold, client))


def scale_exactly(
    design: Design, fold: Fold, clients: Clients, baseline: bool = False, client: int | None = None
) -> EncodedFold:
    """Fit only the encoder and the task, as `prepare_exactly` does."""
    dataset = design.dataset
    if dataset.at_sites and client is None:
        assert isinstance(dataset.preparation, TablePreparation)
        summaries = clients.ask(ColumnSummaries())
        warnings = tuple(scaling_warnings(summaries, dataset.site_names))
        encoder: Encoder = pooled_encoder(dataset.preparation, summaries)
        dataset = replace(dataset, spellings=pooled_spellings(summaries), warnings=warnings)
        design = replace(design, dataset=dataset)
    else:
        encoder = dataset.fit_encoder(fold.positions(TRAIN, client))
    task = fit_task(dataset.task, clients.sum, _training_rows(design, fold, client))
    return EncodedFold(design, fold, encoder, task, baseline)


def _training_rows(design: Design, fold: Fold, client: int | None) -> int:
    if design.dataset.at_sites and client is None:
        return int(fold.sizes.sum())
    return len(fold.positions(TRAIN, client))


def prepare_privately(design: Design, fold: Fold, clients: Clients) -> EncodedFold:
    """Prepare a model from the sums that the budget pays for, and from no row."""
    dataset, rows = design.dataset, int(fold.sizes.sum())
    encoder = private_encoder(dataset, clients.sum, rows)
    task = fit_task_privately(dataset.task, clients.sum, rows)
    return _centred(EncodedFold(design, fold, encoder, task), clients, rows)


def _with_cap(encoded: EncodedFold, clients: Clients) -> EncodedFold:
    """Choose the cap on a group's rows, where privacy needs one, from a noised histogram of their sizes."""
    plan, fold = encoded.design.plan, encoded.fold
    if not plan.grouped:
        return encoded
    histogram, noise = clients.sum(GroupSizes())
    turns = int(fold.cohorts.budgets(encoded.design.experiment.rounds).max())
    in_training = plan.noise_in_mean(fold.sizes[fold.cohorts.members].tolist(), turns)
    return replace(encoded, cap=choose_cap(histogram, noise, in_training))


def _centred(encoded: EncodedFold, clients: Clients, rows: int) -> EncodedFold:
    """Add what a centred model takes from sums over so many `rows`. Any other stays as it is."""
    centring = encoded.family.centring(encoded.private)
    if centring == Centring.NONE:
        return encoded
    if centring == Centring.WHITENING:
        return _whitened(encoded, clients, rows)
    return _centred_table(encoded, clients, rows, stepped=centring == Centring.STEPS)


def _whitened(encoded: EncodedFold, clients: Clients, rows: int) -> EncodedFold:
    from fedsim.models.neural.architectures.whitened import drawn_components  # It imports torch.

    arguments, cache = encoded.plugin.arguments, data_folder() / "features"
    drawings, channels, normalise = (arguments[key] for key in ("drawings", "channels", "normalise"))
    shape, workers = encoded.encoder.input_shape, encoded.design.workers
    drawn = drawn_components(shape, drawings, channels, normalise, cache, workers)
    inputs = min(int(arguments["components"]), drawn["fixed.0.axes"].shape[1])
    centre, matrix = whiten(inputs, partial(clients.sum, encoding=replace(encoded, fitted=drawn)), rows)
    return replace(encoded, fitted=drawn | {"fixed.1.centre": centre, "fixed.1.matrix": matrix})


def _centred_table(encoded: EncodedFold, clients: Clients, rows: int, stepped: bool) -> EncodedFold:
    assert isinstance(encoded.encoder, TableEncoder)
    parts = []
    for part in encoded.encoder.parts:
        if isinstance(part, Scaled):
            part = replace(part, limit=min(part.limit, LIMIT))
            if stepped and part.column.kind != "yes/no":
                part = Stepped(**vars(part))
        parts.append(part)
    uncentred = replace(encoded, encoder=TableEncoder(tuple(parts)))
    found = centre_table(len(parts), partial(clients.sum, encoding=uncentred), rows)
    classes, logits = (
        encoded.task.model_arguments.get("n_classes", 0),
        np.log(found.shares).astype(np.float32),
    )
    fitted = {"0.bias": np.diff(logits) if classes == 2 else logits} if classes else {}
    encoder = TableEncoder(tuple(parts), tuple(found.centre.tolist()), found.gain)
    return replace(encoded, encoder=encoder, fitted=fitted, loss_weight=found.loss_weight)
