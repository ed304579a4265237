"""Backgrounds that all clients share, built from summaries of their test rows. No row leaves a client."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fedsim.types import ArrayDict, Rows

FEWEST_ROWS = 5
"""No summary speaks of fewer rows: the mean of one row is that row."""
_MOST_CENTRES = 50
_WIDEST_COVARIANCE = 256


def _flat(rows: Rows) -> np.ndarray:
    return rows.x.reshape(len(rows), -1).astype(np.float64)


def client_moments(rows: Rows, generator: np.random.Generator) -> ArrayDict:
    """Summarise one client's rows by their count, mean and scatter."""
    if len(rows) < FEWEST_ROWS:
        return {"count": np.zeros(1, np.int64)}
    x = _flat(rows)
    centred = x - x.mean(axis=0)
    # A full matrix from very few rows would pin down the space that they span.
    full = x.shape[1] <= _WIDEST_COVARIANCE and len(x) > x.shape[1]
    scatter = centred.T @ centred if full else (centred**2).sum(axis=0)
    return {"count": np.array([len(x)]), "mean": x.mean(axis=0), "scatter": scatter}


def pooled_moments(replies: Sequence[ArrayDict]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of all the rows; only the variances where inputs are very many."""
    counts = np.concatenate([reply["count"] for reply in replies])
    means = np.stack([reply["mean"] for reply in replies])
    mean = counts @ means / counts.sum()
    offsets = (means - mean) * np.sqrt(counts)[:, None]
    scatters = [reply["scatter"] for reply in replies]
    if len(mean) > _WIDEST_COVARIANCE:
        return mean, (sum(scatters) + (offsets**2).sum(axis=0)) / counts.sum()
    within = sum(np.diag(scatter) if scatter.ndim == 1 else scatter for scatter in scatters)
    return mean, (within + offsets.T @ offsets) / counts.sum()


def from_moments(replies: Sequence[ArrayDict], size: int, generator: np.random.Generator) -> np.ndarray:
    """Draw a background from a Gaussian with the clients' pooled moments.

    The draws come in mirrored pairs, so that their mean is the pooled mean exactly.
    """
    mean, covariance = pooled_moments(replies)
    variances = covariance if covariance.ndim == 1 else np.diag(covariance)
    draws = generator.standard_normal((size // 2, len(mean)))
    if covariance.ndim == 1:
        draws *= np.sqrt(variances)
    else:
        spreads, axes = np.linalg.eigh(covariance)
        draws = draws @ (axes * np.sqrt(spreads.clip(0))) @ axes.T
    draws[:, variances <= 1e-20 * (1 + mean**2)] = 0  # a constant input stays one, and so gets no value
    return mean + np.concatenate([draws, -draws, np.zeros((size % 2, len(mean)))])


def client_centres(rows: Rows, generator: np.random.Generator) -> ArrayDict:
    """Summarise one client's rows by k-means centres, each of at least FEWEST_ROWS rows."""
    if len(rows) < FEWEST_ROWS:
        return {"count": np.zeros(1, np.int64)}
    from scipy.cluster.vq import kmeans2, vq

    x = _flat(rows)
    wanted = min(_MOST_CENTRES, len(x) // FEWEST_ROWS, len(np.unique(x, axis=0)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")  # dropped below, with the small
        centres, members = kmeans2(x, wanted, iter=20, minit="++", seed=generator)
    while (counts := np.bincount(members, minlength=len(centres))).min() < FEWEST_ROWS:
        centres = np.delete(centres, counts.argmin(), axis=0)
        members = vq(x, centres)[0]
    return {"count": counts, "centres": np.stack([x[members == k].mean(axis=0) for k in range(len(counts))])}


def from_centres(replies: Sequence[ArrayDict], size: int, generator: np.random.Generator) -> np.ndarray:
    """Make a background of all clients' centres, each repeated in proportion to its rows."""
    edges = np.cumsum(np.concatenate([reply["count"] for reply in replies]))
    centres = np.concatenate([reply["centres"] for reply in replies])
    places = (np.arange(size) + generator.random()) * edges[-1] / size
    return centres[np.searchsorted(edges, places, side="right")]


@dataclass(frozen=True)
class SharedBackground:
    """One way to build a background: each client's summary, how they combine, and what that discloses."""

    summarise: Callable[[Rows, np.random.Generator], ArrayDict]
    combine: Callable[[Sequence[ArrayDict], int, np.random.Generator], np.ndarray]
    discloses: str


SHARED = {
    "moments": SharedBackground(
        client_moments,
        from_moments,
        "Each client's count of test rows and their mean and covariance (only the variances where it has no "
        f"more rows than inputs, or inputs number over {_WIDEST_COVARIANCE}), without noise.",
    ),
    "kmeans": SharedBackground(
        client_centres,
        from_centres,
        f"Up to {_MOST_CENTRES} cluster means of each client's test rows, each of at least {FEWEST_ROWS} "
        "rows, with their sizes, without noise. All clients see them.",
    ),
}
