"""Ways to give each client a model of its own. The weights that make it personal never leave the client."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedsim.errors import SettingsError
from fedsim.models.family import WeightLayout


@dataclass(frozen=True)
class Finetune:
    """Each client goes on from the federated model, for `epochs` on its rows. None takes `local_epochs`."""

    epochs: int | None = None


@dataclass(frozen=True)
class Ditto:
    """Li et al. (ICML 2021): a client also trains its own model, pulled towards the global one."""

    strength: float = 0.1


@dataclass(frozen=True)
class FedPer:
    """Arivazhagan et al. (2019): the last `layers` that have trainable weights stay at the client."""

    layers: int = 1

    def kept_layers(self, module: Any) -> Sequence[str]:
        """Name the last `layers` trainable layers."""
        trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name in trained))
        if self.layers >= len(layers):
            raise SettingsError(
                f"personal=fedper keeps the last {self.layers} of the model's {len(layers)} trainable layers "
                "at each client, which leaves none to share. Take a deeper model, or lower personal.layers."
            )
        return layers[-self.layers :]


@dataclass(frozen=True)
class FedBN:
    """Li et al. (ICLR 2021): the BatchNorm layers stay at the client, with their statistics."""

    def kept_layers(self, module: Any) -> Sequence[str]:
        """Name the BatchNorm layers."""
        from fedsim.models.neural.build import batch_norms  # It imports torch.

        if not (layers := list(batch_norms(module))):
            raise SettingsError(
                "personal=fedbn keeps each client's BatchNorm layers, and this model has none that trains. "
                "Give a model with BatchNorm, or use personal=fedper."
            )
        return layers


def kept_weights(method: Any, module: Any, layout: WeightLayout) -> tuple[str, ...]:
    """Name the weights that stay at the client, with any that are tied to them."""
    layers = method.kept_layers(module) if hasattr(method, "kept_layers") else ()
    tied = {layout.aliases.get(name, name) for name in layout.start if name.rpartition(".")[0] in layers}
    return tuple(name for name in layout.start if layout.aliases.get(name, name) in tied)


def without(layout: WeightLayout, kept: Sequence[str]) -> WeightLayout:
    """Remove the `kept` weights from those that a layout shares with the server."""
    shared, buffers = (
        tuple(name for name in names if name not in kept) for names in (layout.shared, layout.buffers)
    )
    return replace(layout, shared=shared, buffers=buffers) if kept else layout
