"""Tables of row counts, clients by classes, and assigning rows to match them."""

import numpy as np

from fedsim.types import TEST, TRAIN, VALIDATION


def apportion(weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Share each class's total among the clients in proportion to `weights`, by largest remainders.

    A class that has no weight at any client follows the clients' sizes.
    """
    weights = np.where(weights.sum(axis=0) > 0, weights, weights.sum(axis=1, keepdims=True))
    exact = weights / weights.sum(axis=0) * totals
    counts = np.floor(exact).astype(np.int64)
    rank = np.argsort(np.argsort(counts - exact, axis=0, kind="stable"), axis=0)
    return counts + (rank < totals - counts.sum(axis=0))


def hand_out(labels: np.ndarray, counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The client of each row, drawn so that client k gets counts[k, c] rows of class c."""
    clients, classes = counts.shape
    owners = np.empty(len(labels), np.int64)
    owners[by_label(labels, generator)] = np.repeat(np.tile(np.arange(clients), classes), counts.T.ravel())
    return owners


def by_label(labels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Positions sorted by label, in random order within a label."""
    shuffled = generator.permutation(len(labels))
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


def follow_training(
    owners: np.ndarray, labels: np.ndarray, splits: np.ndarray, clients: int, generator: np.random.Generator
) -> np.ndarray:
    """Fill in `owners` for held-out rows, sharing each class among the clients as its training rows are."""
    rows = np.flatnonzero((splits == TRAIN) & (owners >= 0))
    held = np.zeros((clients, labels.max() + 1))
    np.add.at(held, (owners[rows], labels[rows]), 1)
    for split in (VALIDATION, TEST):
        split_labels = labels[splits == split]
        counts = apportion(held, np.bincount(split_labels, minlength=held.shape[1]))
        owners[splits == split] = hand_out(split_labels, counts, generator)
    return owners


def assigned(
    counts: np.ndarray, labels: np.ndarray, splits: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Assign every row to a client, given the training rows' `counts` by client and class."""
    owners = np.empty(len(labels), np.int64)
    owners[splits == TRAIN] = hand_out(labels[splits == TRAIN], counts, generator)
    return follow_training(owners, labels, splits, len(counts), generator)
