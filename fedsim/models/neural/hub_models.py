"""Taking a model as Hugging Face's libraries make it. Hooks do that, so that its layers keep their names."""

import inspect
import sys
from contextlib import suppress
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


def model_vocabulary(model: nn.Module | None) -> tuple[str, ...]:
    """Name a Hugging Face model's tokens, by its tokenizer if that is on this machine, or else by number.

    Any other model has none.
    """
    config = getattr(model, "config", None)
    if not (size := getattr(config, "vocab_size", 0)):
        return ()
    names: dict[int, str] = {}
    if (source := getattr(config, "name_or_path", "")) and "transformers" in sys.modules:
        with suppress(OSError, ValueError, TypeError, ImportError):
            options = {"local_files_only": True, "trust_remote_code": False}
            tokenizer = sys.modules["transformers"].AutoTokenizer.from_pretrained(source, **options)
            if len(tokenizer) > len(tokenizer.all_special_ids):  # Without its files it makes up a few.
                names = {number: token for token, number in tokenizer.get_vocab().items()}
    return tuple(names.get(number, f"token {number}") for number in range(size))
