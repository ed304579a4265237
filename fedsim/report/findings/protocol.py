"""When a protocol cannot show an effect, so that a comparison under it gets no verdict."""

import numpy as np

from fedsim.report.runs.groups import Group
from fedsim.settings.families import family_class

_BY_THE_MEAN = ("FedAvg", "FedAvgM", "FedAdam", "FedYogi", "FedProx", "FedNova", "Scaffold")
"""The strategies whose round, after one step at each client, follows from the mean of those steps."""


def why_pooled(group: Group) -> str:
    """Say why a federation trains as its pooled rows would, however they are divided; empty if it does not.

    The text is a clause, such as "with one step a round on all rows, ...".
    """
    settings = group.settings
    if settings["participation"] < 1 or settings["dropout"] or group.faults or settings["personal"] != "none":
        return ""
    if learns_from_sums(group):
        return f"model={settings['model']} learns from sums over all rows, which no partition changes"
    if settings.get("privacy.unit") == "client" and group.noisy:
        return ""
    if settings.get("privacy.unit") == "record" and settings["privacy.trust"] != "local":
        return (
            f"under privacy.trust={settings['privacy.trust']} the server takes one step a round, from all "
            "rows, as it would if they were pooled (privacy.trust=local has local steps)"
        )
    if _takes_one_plain_step(group):
        weights = ", but for privacy.half_weight" if settings.get("privacy.half_weight") else ""
        return (
            "with one step a round on all their rows, the clients together step as the pooled rows would"
            f"{weights} (local_epochs=2 gives local steps)"
        )
    return ""


def learns_from_sums(group: Group) -> bool:
    """Whether the model is a GLM or trees, which equal the pooled model by design."""
    return family_class(group.settings["model"]).learns_from_sums


def _takes_one_plain_step(group: Group) -> bool:
    """Whether each round is the weighted mean of one full-batch SGD step at each client."""
    settings = group.settings
    if settings["local_epochs"] != 1 or settings["optimizer.name"] != "sgd":
        return False
    if settings["strategy"] not in _BY_THE_MEAN or settings.get("privacy.unit") == "client":
        return False
    if settings["balance_classes"] and group.mechanism == "none":  # Each client has weights of its own.
        return False
    if (batch_size := settings["optimizer.batch_size"]) is None:
        return True
    rows = group.table("assignments")
    if rows is None:
        return False
    return bool(batch_size >= rows[rows["split"] == "train"].value_counts(["seed", "fold", "client"]).max())


def trained_the_same(first: Group, second: Group) -> bool:
    """Whether two settings gave one model: the same test loss in each shared fold, to within rounding."""
    ours, theirs = first.scores()["loss"].align(second.scores()["loss"], join="inner")
    return len(ours) > 0 and bool(np.allclose(ours, theirs, rtol=1e-6, atol=0))
