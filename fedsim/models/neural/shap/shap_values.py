"""`fedsim.shap_values`: the estimator behind checks of a caller's input."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedsim.errors import DataError, SettingsError
from fedsim.models.neural.inference import evaluating
from fedsim.models.neural.shap.autograd import Autograd, placement
from fedsim.models.neural.shap.expected_gradients import expected_gradients
from fedsim.runtime import seeds
from fedsim.validation import MOST_SAMPLES, whole

DEFAULT_SAMPLES = 1000


@dataclass(frozen=True)
class ShapValues:
    """What `shap_values` returns.

    A row's `values` and the `base_value` add up to its `output`, but for the estimator's error.

    Attributes
    ----------
    values : ndarray
        The SHAP values, in the shape of the rows.
    base_value : float or ndarray of shape (rows,)
        The explained output's mean over the background: an array where each row has an output of its own.
    output : ndarray of shape (rows,)
        The model's explained output at each row.
    output_index : ndarray of int of shape (rows,)
        Which of the model's outputs that is.

    Examples
    --------
    >>> import fedsim, torch
    >>> model, rows = torch.nn.Linear(4, 3), torch.eye(4)
    >>> result = fedsim.shap_values(model, rows[:2], background=rows, output=1)
    >>> result.output_index.tolist()
    [1, 1]
    >>> bool(abs(result.values.sum(axis=1) + result.base_value - result.output).max() < 1e-5)
    True
    """

    values: np.ndarray
    base_value: float | np.ndarray
    output: np.ndarray
    output_index: np.ndarray


def shap_values(
    model: nn.Module,
    rows: Any,
    background: Any,
    samples: int | None = None,
    seed: int = 0,
    *,
    output: Any = None,
    workers: int = 1,
) -> ShapValues:
    """Compute the SHAP values of a differentiable module, by expected gradients.

    The model is explained in evaluation mode, and handed back as it came. No global random state is used.

    Parameters
    ----------
    model : torch.nn.Module
        The model, in any precision and on any device.
    rows : array, Tensor or DataFrame of shape (rows, features, ...)
        The inputs to explain, as the model takes them.
    background : array, Tensor or DataFrame of shape (background rows, features, ...)
        The inputs to compare with. Two DataFrames are matched by their columns' names.
    samples : int or None, default=None
        Gradients taken for each row. None takes 1,000, or one for each background row if that is more.
    seed : int, default=0
        With a row's own content, it decides that row's draws.
    output : int, array of int of shape (rows,) or None, default=None
        Which of several outputs to explain, for all rows or for each. None takes each row's largest.
    workers : int, default=1
        Threads to use. It changes no result.

    Returns
    -------
    ShapValues
        With `values` in the shape of `rows`, `base_value`, `output` and `output_index`.

    Raises
    ------
    FedsimError
        If the inputs do not fit the model, or if they, its outputs or its gradients are not finite.

    Examples
    --------
    For a linear model, a value is the weight times the distance from the background's mean:

    >>> import fedsim, torch
    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> model.weight.data = torch.tensor([[2.0, -1.0]])
    >>> result = fedsim.shap_values(model, [[3.0, 5.0]], background=[[0.0, 0.0], [2.0, 4.0]])
    >>> result.values.round(3).tolist(), round(result.base_value, 3)
    ([[4.0, -3.0]], 0.0)
    """
    if not isinstance(model, nn.Module):
        raise SettingsError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    generator = seeds.generator(whole("seed", seed, least=0), "shap-values")
    workers = whole("workers", workers)
    precision = placement(model)[1]
    x = _numbers("rows", rows, precision)
    reference = _numbers("background", _in_order_of(rows, background), precision).astype(x.dtype, copy=False)
    if x.shape[1:] != reference.shape[1:]:
        raise DataError(
            f"Each of rows has shape {x.shape[1:]} and each of background {reference.shape[1:]}. "
            "Give both the same columns."
        )
    samples = (
        max(DEFAULT_SAMPLES, len(reference))
        if samples is None
        else whole("samples", samples, most=MOST_SAMPLES)
    )
    targets, shared = _targets(model, x, output)
    estimate = expected_gradients(model, x, targets, reference, samples, generator, workers=workers)
    if not estimate.finite.all():
        raise DataError(
            f"The model's outputs or gradients are not finite for {np.sum(~estimate.finite)} of {len(x)} "
            "rows, or on the way to them from the background. Check its weights and the scale of the rows."
        )
    base_value = float(estimate.base_values[0]) if shared else estimate.base_values
    return ShapValues(estimate.values, base_value, estimate.outputs, targets)


def _in_order_of(rows: Any, background: Any) -> Any:
    """Put the background's columns in the rows' order, if both are DataFrames."""
    frames = isinstance(rows, pd.DataFrame) and isinstance(background, pd.DataFrame)
    if not frames or rows.columns.equals(background.columns):
        return background
    if odd := list(rows.columns.symmetric_difference(background.columns, sort=False)):
        raise DataError(f"rows and background must have the same columns, but only one has {odd}.")
    return background[rows.columns]


def _numbers(name: str, given: Any, precision: torch.dtype | None) -> np.ndarray:
    """Convert a caller's rows to a finite array in the model's precision, or refuse them."""
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu()
        given = (given if given.dtype == torch.float64 else given.float()).numpy()
    dtype = np.float64 if precision in (None, torch.float64) else np.float32
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(given, dtype, order="C")
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must hold numbers only, encoded as the model takes them: {error}") from None
    if array.ndim < 2 or not array.size:
        raise DataError(
            f"{name} must have shape (rows, features, ...) with at least one of each, not {array.shape}. "
            f"For a single row, pass {name}[None]."
        )
    if not np.isfinite(array).all():
        first = np.argwhere(~np.isfinite(array))[0, 0]
        raise DataError(f"{name} has a missing or infinite value in row {first}. Fill or drop such values.")
    return array


def _targets(model: nn.Module, rows: np.ndarray, output: Any) -> tuple[np.ndarray, bool]:
    """Choose each row's explained output, and say whether it is one for all rows."""
    with evaluating(model):
        try:
            outputs = Autograd(model, rows).outputs(rows)
        except RuntimeError as error:
            raise DataError(f"The model fails on rows of shape {rows.shape[1:]}: {error}") from error
    count = outputs.shape[1]
    if output is None:
        return outputs.argmax(axis=1), count == 1
    chosen = np.asarray(output.cpu() if isinstance(output, torch.Tensor) else output)
    fits = chosen.dtype.kind in "iu" and chosen.shape in ((), (len(rows),))
    if not fits or chosen.min() < 0 or chosen.max() >= count:
        raise SettingsError(
            f"output must be a whole number from 0 to {count - 1}, or one for each of the {len(rows)} rows."
        )
    return np.broadcast_to(chosen, len(rows)).astype(np.int64), chosen.ndim == 0
