"""Taking a model as Hugging Face's libraries make it. Hooks do that, so that its layers keep their names."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def prepare_inputs(model: nn.Module, dtype: str) -> None:
    """Widen half-precision weights, and have a model of tokens ignore their padding."""
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
        model.float()
    padding = getattr(getattr(model, "config", None), "pad_token_id", None)
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if dtype != "float32" and takes_mask and padding is not None:
        model.register_forward_pre_hook(partial(_mask_padding, padding), with_kwargs=True)


def _mask_padding(
    padding: int, model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Add the attention mask to a call that gives only tokens."""
    if len(arguments) != 1:
        return arguments, options
    tokens = arguments[0].long()
    return (tokens,), {"attention_mask": (tokens != padding).long(), **options}


def take_logits(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    """Reduce a model's output to its `logits`, as a forward hook."""
    return output.logits
