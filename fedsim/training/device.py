"""Where torch computes."""

import torch

from fedsim.checks import choice
from fedsim.errors import SettingsError


def resolve_device(name: str) -> str:
    """Either "cpu" or "cuda"."""
    if choice("device", name, ("cpu", "cuda", "auto")) == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    if name == "auto":
        return "cpu"
    cause = "it finds no GPU" if torch.version.cuda else "this build of it has no CUDA support"
    raise SettingsError(f"device=cuda needs a GPU that torch can use, but {cause}. Use device=cpu or auto.")
