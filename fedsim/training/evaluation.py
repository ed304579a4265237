"""From logits to probabilities and scores."""

import numpy as np
import torch
from torch import nn

from fedsim.modules import evaluating
from fedsim.training.batches import chunks

_CHUNK_ROWS = 256


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities (n, classes). A single logit is that of class 1 against class 0."""
    if logits.shape[1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=1)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def from_logits(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Probabilities, their logarithms, and whether all were finite. Other rows become uniform."""
    with np.errstate(all="ignore"):
        logs = log_softmax(logits.astype(np.float32))
    finite = np.isfinite(logs).all(axis=1)
    logs[~finite] = -np.log(logs.shape[1])
    return np.exp(logs), logs, bool(finite.all())


@torch.no_grad()
def model_logits(model: nn.Module, x: np.ndarray) -> np.ndarray:
    """(n, outputs) in evaluation mode. The model is handed back in the mode that it came in."""
    device = next(model.parameters()).device
    with evaluating(model):
        # With no rows, one row of zeros tells how many outputs there are.
        rows = x if len(x) else np.zeros((1, *x.shape[1:]))
        parts = []
        for part in chunks(len(rows), _CHUNK_ROWS):
            batch = torch.from_numpy(np.array(rows[part], np.float32)).to(device)
            parts.append(model(batch).reshape(len(batch), -1).cpu().numpy())
        return np.concatenate(parts)[: len(x)]


def model_probabilities(model: nn.Module, x: np.ndarray) -> np.ndarray:
    return from_logits(model_logits(model, x))[0]


def score(labels: np.ndarray, log_probabilities: np.ndarray) -> dict[str, float]:
    """Macro-F1 is over the classes that occur or are predicted, as in scikit-learn. No rows give NaN."""
    if not len(labels):
        return dict.fromkeys(("accuracy", "f1_macro", "loss"), float("nan"))
    classes = log_probabilities.shape[1]
    predicted = log_probabilities.argmax(axis=1)
    hits = np.bincount(labels[predicted == labels], minlength=classes)
    claims = np.bincount(labels, minlength=classes) + np.bincount(predicted, minlength=classes)
    return {
        "accuracy": float(hits.sum() / len(labels)),
        "f1_macro": float(np.mean(2 * hits[claims > 0] / claims[claims > 0])),
        "loss": float(-log_probabilities[np.arange(len(labels)), labels].mean(dtype=np.float64)),
    }


def balanced_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    """Weights that give each class present the same total. Two classes: [1, negatives / positives]."""
    counts = np.bincount(labels, minlength=classes)
    present = counts > 0
    weights = np.ones(classes, np.float32)
    if present.sum() > 1:
        total = counts[0] if classes == 2 else len(labels) / present.sum()
        weights[present] = total / counts[present]
    return weights
