"""Flower's own wrappers for differential privacy: the mods that they count on, and what fedsim says."""

from typing import Any

from flwr.client.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.server.strategy import Strategy

from fedsim.errors import SettingsError
from fedsim.federation.flower.strategies import inherited_names
from fedsim.privacy.plan import PrivacyPlan

# These read the config alone, so they serve the wrappers of both of Flower's interfaces.
_MODS = {
    "DifferentialPrivacyClientSideFixedClipping": fixedclipping_mod,
    "DifferentialPrivacyClientSideAdaptiveClipping": adaptiveclipping_mod,
}


def clipping_mods(strategy: Strategy) -> list[Any]:
    """List the client mods that the strategy's DP wrappers need.

    A client-side wrapper only puts its bound in the config. Without its mod, nothing is clipped.
    """
    return [mod for name, mod in _MODS.items() if name in inherited_names(strategy)]


def check_dp_wrappers(strategy: Strategy, plan: PrivacyPlan, compressed: bool) -> list[str]:
    """Refuse a mod that would get more than weights to clip; return warnings."""
    if clipping_mods(strategy) and (plan.pooled or plan.adaptive):
        raise SettingsError(
            "Flower's client-side wrappers clip the weights that a client sends. Under privacy.trust=central "
            "or secagg, or privacy.clip=adaptive, its message is fedsim's to clip. Use one of the two."
        )
    if clipping_mods(strategy) and compressed:
        raise SettingsError(
            "Flower's client-side wrappers clip the weights that a client sends, and a compressed message "
            "holds none. Use a server-side wrapper, or privacy.unit=client."
        )
    return [
        f"Flower's {name} clips and adds noise by its own rules. fedsim's ε does not cover it, and "
        "privacy.json does not count it. For a stated ε, use privacy.epsilon with privacy.unit=client."
        for name in sorted(inherited_names(strategy))
        if name.startswith("DifferentialPrivacy") and name.endswith("Clipping")
    ]
