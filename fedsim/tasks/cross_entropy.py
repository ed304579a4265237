"""Cross-entropy of logits, in the arithmetic of each training path: torch, NumPy and a compiled kernel.

Autograd needs tensors and numba needs loops, so none can call another. A test holds them to one closed form.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities (n, classes). A single logit is that of class 1 against class 0."""
    if logits.shape[1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], axis=1)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def of_tensors(logits: "Tensor", labels: "Tensor") -> "Tensor":
    """Each row's cross-entropy, in torch."""
    from torch.nn import functional

    logits = logits.reshape(len(labels), -1)
    if logits.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits), reduction="none")
    return functional.cross_entropy(logits, labels.long(), reduction="none")


def of_arrays(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cross-entropy and its gradient at the logits, in NumPy."""
    logs = log_softmax(logits)
    chosen = np.arange(len(labels)), labels
    gradients = np.exp(logs)
    gradients[chosen] = np.expm1(logs[chosen])
    return -logs[chosen], gradients[:, -logits.shape[1] :]


def in_kernel(
    values: Any, gradients: Any, first: int, outputs: int, row: int, label: int, weight: float
) -> float:
    """For numba to compile: one row's loss, from the logits in `values[first:][:outputs, row]`.

    Its gradient times `weight` goes to the same places in `gradients`.
    """
    if outputs == 1:
        sign, one = np.float32(1 - 2 * label), np.float32(1)
        margin = sign * values[first, row]
        small = math.exp(-abs(margin))
        gradients[first, row] = sign * weight * (small if margin < 0 else one) / (one + small)
        return (0 if margin < 0 else margin) + math.log(one + small)
    largest, mass = values[first, row], np.float32(0)
    for unit in range(first, first + outputs):
        largest = values[unit, row] if values[unit, row] > largest else largest
    for unit in range(first, first + outputs):
        gradients[unit, row] = math.exp(values[unit, row] - largest)
        mass += gradients[unit, row]
    for unit in range(first, first + outputs):
        gradients[unit, row] = weight * (gradients[unit, row] / mass - np.float32(unit == first + label))
    return math.log(mass) + (largest - values[first + label, row])
