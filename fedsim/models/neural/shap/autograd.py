"""Expected gradients by autograd, for any differentiable module on any device."""

from itertools import chain

import numpy as np
import torch
from torch import nn

from fedsim.errors import SettingsError
from fedsim.models.neural.batches import chunks
from fedsim.models.neural.shap.paths import Points

_BATCH_NUMBERS = 2**15
_BATCH_POINTS = (16, 2048)


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """Give the device and the type for a model's inputs. One with no weights takes any type."""
    weights = (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())
    first = next(weights, None)
    return (torch.device("cpu"), None) if first is None else (first.device, first.dtype)


class Autograd:
    """Takes the model's gradients in batches of bounded size, however many rows and samples there are."""

    def __init__(self, model: nn.Module, background: np.ndarray) -> None:
        self._model = model
        self._background = background
        self._device, self._dtype = placement(model)
        self.batch = int(np.clip(_BATCH_NUMBERS // background[0].size, *_BATCH_POINTS))
        if self._device.type != "cpu":
            self.batch *= 32
        # A user's own layer may keep state on itself between two lines of `forward`.
        self.thread_safe = all(
            type(module).__module__.startswith(("torch.nn.modules.", "fedsim.")) for module in model.modules()
        )

    def outputs(self, rows: np.ndarray) -> np.ndarray:
        """Compute the model's outputs, (rows, outputs)."""
        with torch.no_grad():
            batches = (rows[part] for part in chunks(len(rows), self.batch))
            return torch.cat([self._forward(self._tensor(batch)).cpu().double() for batch in batches]).numpy()

    def values(self, rows: np.ndarray, targets: np.ndarray, points: Points) -> np.ndarray:
        """Compute the rows' expected gradients at these points, in batches."""
        count, samples = points.along.shape
        values = np.zeros(rows.shape)
        width = min(samples, self.batch)
        for down in chunks(count, self.batch // width):
            for across in chunks(samples, width):
                part = Points(points.start[down, across], points.along[down, across], points.weight[across])
                values[down] += self._weighted_sum(rows[down], targets[down], part)
        return values

    def _weighted_sum(self, rows: np.ndarray, targets: np.ndarray, points: Points) -> np.ndarray:
        """Sum each point's gradient times (row - background row), by the points' weights."""
        input_axes = (1,) * (rows.ndim - 1)
        with torch.inference_mode(False), torch.enable_grad():
            starts = self._tensor(self._background[points.start])
            differences = self._tensor(rows)[:, None] - starts
            along = self._tensor(points.along).to(differences.dtype).reshape(*points.along.shape, *input_axes)
            inputs = torch.addcmul(starts, along, differences).requires_grad_()
            # The copy lets a first layer work in place.
            outputs = self._forward(inputs.flatten(0, 1).clone())
            chosen = torch.tensor(np.repeat(targets, len(points.weight)), device=outputs.device)
            total = outputs.gather(1, chosen[:, None]).sum()
            gradients = (
                torch.autograd.grad(total, inputs, allow_unused=True)[0] if total.requires_grad else None
            )
            if gradients is None:
                raise SettingsError(
                    "The model's output has no gradient with respect to its input. Expected gradients needs "
                    "one: look for detach(), no_grad() or argmax in its forward()."
                )
            weight = self._tensor(points.weight).to(differences.dtype).reshape(-1, *input_axes)
            return (gradients * differences * weight).sum(1).cpu().double().numpy()

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array, dtype=self._dtype, device=self._device)

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Run the model, and check that it returns (rows,) or (rows, outputs)."""
        outputs = self._model(inputs)
        if not isinstance(outputs, torch.Tensor) or outputs.numel() % len(inputs) or outputs.ndim > 2:
            got = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            raise SettingsError(
                f"For {len(inputs)} rows the model must return a tensor of shape ({len(inputs)},) or "
                f"({len(inputs)}, outputs), not {got}. Wrap it in a module that does."
            )
        return outputs.reshape(len(inputs), -1)
