"""Preparing a fold for its models: the scaling, the task, the centring and the cap on a group's rows.

All of it comes from the clients' answers. A central or a local-only model asks a federation of one.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from fedsim.clients.centring import centre_table, whiten
from fedsim.clients.group_sizes import GroupSizes
from fedsim.clients.private_scaling import LIMIT, private_encoder
from fedsim.clients.protocol import Clients
from fedsim.clients.query import SumQuery
from fedsim.clients.scaling import ColumnRanges, ColumnSummaries, pooled_spellings, scaling_warnings
from fedsim.clients.target import ClassCounts, TargetHistogram, fit_task, fit_task_privately
from fedsim.data.cache import data_folder
from fedsim.data.dataset import Dataset, Encoder
from fedsim.data.encoding.table_encoder import Scaled, Stepped, TableEncoder
from fedsim.data.encoding.table_fitting import ByColumn, TablePreparation, usual_ranges
from fedsim.models.family import Centring
from fedsim.privacy.groups import choose_cap
from fedsim.privacy.plan import PrivacyPlan
from fedsim.training import glm
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, Encodings
from fedsim.training.simulated import SimulatedClients
from fedsim.types import CENTRAL, TRAIN

Scaling = tuple[EncodedFold, list[ByColumn]]
"""A fold with its exact scaling, and the clients' summaries of their columns."""


def prepare_fold(design: Design, fold: Fold, clients: Clients) -> Encodings:
    """Prepare each model from what it may know: a local-only one from its rows, a private one from none."""
    merged, encodings = clients.merged(), {}
    scaled = cache(partial(_scaled, design, fold, merged))
    for model in design.models(fold):
        if model.client is not None:
            encodings[model] = prepare_local_only(design, fold, model.client)
        elif model == CENTRAL:
            central = _with_terms(*scaled(), merged, baseline=True)
            encodings[model] = _centred(central, merged, _training_rows(fold))
        else:
            encodings[model] = prepare_federated(design, fold, clients, scaled)
    return encodings


def prepare_federated(
    design: Design, fold: Fold, clients: Clients, scaled: Callable[[], Scaling] | None = None
) -> EncodedFold:
    """Prepare the federated model. `scaled` gives the exact scaling, where another model has it too."""
    if design.private_preprocessing:
        return _with_cap(prepare_privately(design, fold, clients), clients)
    merged = clients.merged()
    encoded = _with_terms(*(scaled() if scaled else _scaled(design, fold, merged)), merged)
    if design.plan.training_sums:
        return glm.whitened(encoded, clients)
    return _with_cap(_centred(_with_class_weights(encoded, merged), merged, _training_rows(fold)), clients)


def prepare_local_only(design: Design, fold: Fold, client: int) -> EncodedFold:
    """Prepare a model from one client's rows alone."""
    alone, rows = SimulatedClients.of_one(design, fold, client), len(fold.positions(TRAIN, client))
    encoder, summaries = _exact_encoder(design.dataset, alone)
    task = fit_task(design.dataset.task, alone.sum, rows)
    encoded = EncodedFold(design, fold, encoder, task, baseline=True)
    if glm.takes_terms(encoded):
        return glm.with_exact_terms(encoded, summaries, alone, alone=True)
    return _centred(encoded, alone, rows)


def scale_exactly(design: Design, fold: Fold, clients: Clients) -> EncodedFold:
    """Fit the federated model's encoder and task to all training rows, from the clients' exact answers."""
    return _with_terms(*_scaled(design, fold, clients), clients)


def _scaled(design: Design, fold: Fold, clients: Clients) -> Scaling:
    """Fit the scaling and the task, which all families share."""
    dataset, warnings = design.dataset, list[str]()
    encoder, summaries = _exact_encoder(dataset, clients)
    if dataset.at_sites:  # A simulation has learnt all this from reading its table.
        design = replace(design, dataset=replace(dataset, spellings=pooled_spellings(summaries)))
        warnings += scaling_warnings(summaries, [dataset.site_names[site] for site in fold.cohorts.members])
    task = fit_task(dataset.task, clients.sum, _training_rows(fold))
    return EncodedFold(design, fold, encoder, task, warnings=tuple(warnings)), summaries


def _with_terms(
    encoded: EncodedFold, summaries: list[ByColumn], clients: Clients, baseline: bool = False
) -> EncodedFold:
    """Give a GLM of a table its own encoder. Any other model keeps the scaling as it is."""
    encoded = replace(encoded, baseline=baseline)
    return glm.with_exact_terms(encoded, summaries, clients) if glm.takes_terms(encoded) else encoded


def _exact_encoder(dataset: Dataset, clients: Clients) -> tuple[Encoder, list[ByColumn]]:
    """Fit the encoder from exact statistics, and return it with each client's column summaries.

    Only a table's encoder depends on the rows.
    """
    table = dataset.preparation
    if not isinstance(table, TablePreparation):
        return dataset.fit_encoder(np.zeros(0, np.int64)), []
    usual = usual_ranges(clients.ask(ColumnRanges())) if table.cuts_outliers else {}
    summaries = clients.ask(ColumnSummaries(usual))
    return table.encoder(summaries, usual), summaries


def _training_rows(fold: Fold) -> int:
    """Count a fold's training rows. Where privacy protects groups, a simulated fold's `sizes` count those."""
    return int(fold.sizes.sum()) if fold.groups is None else len(fold.positions(TRAIN))


def _with_class_weights(encoded: EncodedFold, clients: Clients) -> EncodedFold:
    """Give all clients the same class weights, if the model learns from their sums."""
    if encoded.private or not encoded.design.experiment.balance_classes or not encoded.model.trains_on_sums:
        return encoded
    counts = clients.sum(ClassCounts()).total.round().astype(int)
    labels = np.repeat(np.arange(len(counts)), counts)
    return replace(encoded, class_weights=encoded.task.balanced_weights(labels))


def prepare_privately(design: Design, fold: Fold, clients: Clients) -> EncodedFold:
    """Fit the encoder, the task and the centring from DP statistics only."""
    dataset, rows = design.dataset, int(fold.sizes.sum())
    encoder = private_encoder(dataset, clients.sum, rows)
    noise = count_noise(TargetHistogram(), design.plan, fold)
    task = fit_task_privately(dataset.task, clients.sum, rows, noise)
    encoded = EncodedFold(design, fold, encoder, task)
    if design.plan.training_sums:
        return glm.whitened(glm.with_public_terms(encoded), clients)
    return _centred(encoded, clients, rows)


def count_noise(histogram: SumQuery, plan: PrivacyPlan, fold: Fold) -> float:
    """Compute the SD of the noise in each count of a histogram over all clients; 0 if none is released."""
    if not plan.side_counts.get(histogram.budget_key()) or not (bounds := histogram.sensitivity()):
        return 0.0
    sizes = fold.sizes[fold.cohorts.members]
    return plan.side_release(histogram.budget_key(), *bounds, sizes.mean()).noise_sd(len(sizes))


def _with_cap(encoded: EncodedFold, clients: Clients) -> EncodedFold:
    """Choose the cap on a group's rows, where privacy needs one, from a noised histogram of their sizes."""
    plan, fold = encoded.design.plan, encoded.fold
    if not plan.grouped or plan.training_sums:
        return encoded
    histogram, noise = clients.sum(GroupSizes())
    turns = int(fold.cohorts.budgets(encoded.design.experiment.rounds).max())
    in_training = plan.noise_in_mean(fold.sizes[fold.cohorts.members].tolist(), turns)
    return replace(encoded, cap=choose_cap(histogram, noise, in_training))


def _centred(encoded: EncodedFold, clients: Clients, rows: int) -> EncodedFold:
    """Add the centring or whitening that the model asks for, from sums over `rows` training rows."""
    centring = encoded.family.centring(encoded.private)
    if centring == Centring.NONE:
        return encoded
    if centring == Centring.WHITENING:
        return _whitened(encoded, clients, rows)
    return _centred_table(encoded, clients, rows, stepped=centring == Centring.STEPS)


def _whitened(encoded: EncodedFold, clients: Clients, rows: int) -> EncodedFold:
    """Fit the centre and the whitening matrix of an image model's fixed features."""
    from fedsim.models.neural.architectures.whitened import drawn_components  # It imports torch.

    arguments, cache = encoded.plugin.arguments, data_folder() / "features"
    drawings, channels, normalise = (arguments[key] for key in ("drawings", "channels", "normalise"))
    shape, workers = encoded.encoder.input_shape, encoded.design.workers
    drawn = drawn_components(shape, drawings, channels, normalise, cache, workers)
    inputs = min(int(arguments["components"]), drawn["fixed.0.axes"].shape[1])
    centre, matrix = whiten(inputs, partial(clients.sum, encoding=replace(encoded, fitted=drawn)), rows)
    return replace(encoded, fitted=drawn | {"fixed.1.centre": centre, "fixed.1.matrix": matrix})


def _centred_table(encoded: EncodedFold, clients: Clients, rows: int, stepped: bool) -> EncodedFold:
    """Centre and rescale a table's inputs, and start the bias at the classes' base rates."""
    assert isinstance(encoded.encoder, TableEncoder)
    parts = []
    for part in encoded.encoder.parts:
        if isinstance(part, Scaled):
            part = replace(part, limit=min(part.limit, LIMIT))
            if stepped and part.column.kind != "yes/no":
                part = Stepped(**vars(part))
        parts.append(part)
    uncentred = replace(encoded, encoder=TableEncoder(tuple(parts)))
    centring = centre_table(len(parts), partial(clients.sum, encoding=uncentred), rows)
    classes = encoded.task.model_arguments.get("n_classes", 0)
    logits = np.log(centring.shares).astype(np.float32)
    fitted = {"0.bias": np.diff(logits) if classes == 2 else logits} if classes else {}
    encoder = TableEncoder(tuple(parts), tuple(centring.centre.tolist()), centring.gain)
    return replace(encoded, encoder=encoder, fitted=fitted, loss_weight=centring.loss_weight)
