"""Fitting a fold's encoder and task at the hub, from the sites' sums, and telling the sites of them."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from fedsim.data.dataset import Release
from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.data.encoding.task_fitting import fit_task
from fedsim.federation.queries import NoisedSum
from fedsim.runtime.seeds import generator
from fedsim.sites.design import preparation_of
from fedsim.sites.hub.sites import Sites
from fedsim.sites.scaling import pooled_encoder, pooled_spellings, scaling_warnings
from fedsim.training.design import Design, Fold
from fedsim.training.encode import EncodedFold, capped, centred, encode_privately
from fedsim.types import ArrayDict, Request


@dataclass(frozen=True)
class _Sums:
    design: Design
    fold: Fold
    sites: Sites

    def __call__(self, kind: str, summed: Any, partly: EncodedFold | None) -> Release:
        """Under privacy each site has added its own noise."""
        plan, fold, numbers = self.design.plan, self.fold, count(1)
        more: dict[str, Any] = {} if partly is None else {"partly": preparation_of(partly)}

        def release(arrays: ArrayDict) -> tuple[np.ndarray, float]:
            replies = self.sites.ask(kind, fold.index, [next(numbers)], arrays=arrays, **more)
            if not plan.enabled:
                return np.sum([each["sum"] for each in replies], axis=0), 0.0
            planned = NoisedSum(summed, kind, plan, fold.sizes.mean()).release(Request(0, 0, arrays=arrays))
            return planned.at_server(replies, generator(0, "no noise at the hub"))

        return release


def encode_at_sites(design: Design, fold: Fold, sites: Sites) -> tuple[EncodedFold, list[str]]:
    """The fold as every site now has it, and warnings."""
    summing, dataset, rows = _Sums(design, fold, sites), design.dataset, int(fold.sizes.sum())
    if design.plan.enabled:
        encoded = capped(encode_privately(design, fold, summing), summing)
        sites.ask("prepare", fold.index, told=preparation_of(encoded))
        return encoded, []
    replies = sites.ask("scaling", fold.index)
    summaries, weights = [each["columns"] for each in replies], None
    assert isinstance(dataset.preparation, TablePreparation)
    design = replace(design, dataset=replace(dataset, spellings=pooled_spellings(summaries)))
    task = fit_task(dataset.task, summing("target", None, None), rows)
    encoded = EncodedFold(design, fold, pooled_encoder(dataset.preparation, summaries), own_task=task)
    encoded = centred(encoded, summing, rows)
    if "classes" in replies[0]:
        counts = np.sum([each["classes"] for each in replies], axis=0)
        weights = task.balanced_weights(np.repeat(np.arange(len(counts)), counts))
    sites.ask("prepare", fold.index, told=preparation_of(encoded) | {"class_weights": weights})
    return encoded, list(scaling_warnings(summaries, dataset.site_names))
