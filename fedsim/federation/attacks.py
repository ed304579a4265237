"""Clients that poison their labels or their updates, whatever the strategy."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsim.clients.local_data import LocalData
from fedsim.errors import SettingsError
from fedsim.federation.sampling import Cohorts
from fedsim.runtime.seeds import generator
from fedsim.settings.plugins import Plugin
from fedsim.tasks.task import Task
from fedsim.types import ArrayDict, Sender


class LabelFlip:
    """An attack that flips labels: class y becomes class K - 1 - y, so two classes swap."""

    def labels(self, labels: np.ndarray, n_classes: int, generator: np.random.Generator) -> np.ndarray:
        return n_classes - 1 - labels


@dataclass(frozen=True)
class SignFlip:
    """An attack that reverses the update and multiplies it by `scale`."""

    scale: float = 1.0

    def update(self, update: ArrayDict, generator: np.random.Generator) -> ArrayDict:
        return {name: -self.scale * array for name, array in update.items()}


@dataclass(frozen=True)
class Noise:
    """An attack that adds Gaussian noise of SD `scale` to the update."""

    scale: float = 1.0

    def update(self, update: ArrayDict, generator: np.random.Generator) -> ArrayDict:
        return {name: array + generator.normal(0, self.scale, array.shape) for name, array in update.items()}


def attackers(attack: Plugin, cohorts: Cohorts) -> list[int]:
    """Draw the clients that attack.

    Only the seed decides, so all attacks and strategies meet the same attackers, and a larger share adds
    more.
    """
    if not (share := attack.arguments.get("share")):
        return []
    order = generator(cohorts.seed, "attackers").permutation(cohorts.clients)
    count = max(1, int(share * len(cohorts.members) + 0.5))
    return sorted(order[np.isin(order, cohorts.members)][:count].tolist())


def poisoned(data: LocalData, attack: Any, task: Task) -> LocalData:
    """Return the client's data with the attack's labels, if the attack changes labels."""
    if not hasattr(attack, "labels"):
        return data
    true_labels, n_classes = data.train.y, task.model_arguments.get("n_classes")
    if not n_classes:
        raise SettingsError(
            f"The attack {type(attack).__name__} changes classes, and this target has none. Use "
            "attack=sign_flip or attack=noise."
        )
    labels = np.asarray(attack.labels(true_labels.copy(), n_classes, data.draws("poisoned labels")))
    if labels.shape != true_labels.shape or not np.isin(labels, np.arange(n_classes)).all():
        raise SettingsError(
            f"The attack {type(attack).__name__} must return a class number from 0 to {n_classes - 1} for "
            f"each of the {len(true_labels)} labels that it gets."
        )
    return replace(data, train=replace(data.train, y=labels.astype(true_labels.dtype)))


@dataclass(frozen=True)
class Tamper:
    """The transform of a client that attacks with its update."""

    attack: Any

    def __call__(self, update: ArrayDict, sender: Sender) -> ArrayDict:
        """Apply the attack to the update, and check the names and shapes of its result."""
        with np.errstate(all="ignore"):  # An attack may have destroyed the model.
            sent = self.attack.update(dict(update), sender.draws("attack"))
            shapes = {name: array.shape for name, array in update.items()}
            if (
                not isinstance(sent, dict)
                or {name: np.shape(array) for name, array in sent.items()} != shapes
            ):
                raise SettingsError(
                    f"The attack {type(self.attack).__name__} must return a dict of arrays with the names "
                    "and shapes of the update that it gets."
                )
            return {name: np.asarray(sent[name], like.dtype) for name, like in update.items()}
