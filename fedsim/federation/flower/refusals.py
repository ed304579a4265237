"""The strategies that a study refuses, or warns of."""

from flwr.server.strategy import Strategy

from fedsim.errors import SettingsError
from fedsim.federation.flower.dp_wrappers import check_dp_wrappers
from fedsim.federation.flower.fednova import FedNova
from fedsim.federation.flower.strategies import (
    client_rule,
    defines,
    flower_names,
    inherited_names,
    nested_strategies,
    refuse_other_clients,
    wants_client_scores,
)
from fedsim.federation.rules import overrides
from fedsim.privacy.plan import PrivacyPlan
from fedsim.privacy.settings import Privacy
from fedsim.settings.plugins import Plugin

_NEED_SINGLE_UPDATES = {"Bulyan", "FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "QFedAvg"}


def screen_strategy(plugin: Plugin, privacy: Privacy) -> None:
    """Refuse a strategy by its class and arguments alone, before there is a model to build it for."""
    target = plugin.load("strategy")
    if isinstance(target, type) and flower_names(target):
        refuse_other_clients(target)
        plugin.checked_arguments("strategy", initial_parameters=None)
        # A user's class may decide this when it is built.
        if PrivacyPlan(settings=privacy).pooled and target.__module__.startswith("flwr."):
            _refuse_single_updates(target, target.__name__)


def _refuse_single_updates(nested: object, name: str) -> None:
    """Refuse a strategy, or its class, if it needs each client's update."""
    if getattr(nested, "needs_single_updates", flower_names(nested) & _NEED_SINGLE_UPDATES):
        raise SettingsError(
            f"The strategy {name} needs each client's update, and under privacy.trust=central or secagg it "
            "would see only their noised mean and turn into FedAvg. Use privacy.trust=local."
        )


def require_mean_only(strategy: Strategy) -> None:
    """Refuse a strategy unless it, and all that it wraps, can work from the mean update alone."""
    for nested in nested_strategies(strategy):
        _refuse_single_updates(nested, type(nested).__name__)


def refuse_idle_strategy(strategy: Strategy, name: str) -> None:
    """Refuse any strategy but plain FedAvg, for a model that trains on sums.

    Its clients take no steps, and the strategy gets one reply.
    """
    inherited = inherited_names(strategy)
    is_custom = client_rule(strategy) or defines(strategy, "aggregate_fit", "aggregate_train")
    shares = [
        getattr(nested, key, 1)
        for nested in nested_strategies(strategy)
        for key in ("fraction_fit", "fraction_train")
    ]
    needs_single_updates = any(
        getattr(nested, "needs_single_updates", False) for nested in nested_strategies(strategy)
    )
    if is_custom or needs_single_updates or inherited - {"FedAvg", "Strategy"} or min(shares) < 1:
        raise SettingsError(
            f"This model trains on sums over all clients, and makes its own step from them. {name}, as it is "
            "set, would have no effect or break that step. Use strategy=fedavg."
        )


def check_strategy(strategy: Strategy, name: str, plan: PrivacyPlan, compressed: bool) -> list[str]:
    """Refuse what cannot work under this plan; return warnings."""
    warnings = [*check_dp_wrappers(strategy, plan, compressed), *_check_against_privacy(strategy, name, plan)]
    if defines(strategy, "start"):
        warnings.append(
            f"The start() of {name} is skipped: fedsim runs the rounds, and calls the strategy's "
            "configure_* and aggregate_* methods. Move what start() does into those, or into __init__."
        )
    return warnings


def _check_against_privacy(strategy: Strategy, name: str, plan: PrivacyPlan) -> list[str]:
    """Refuse what would make ε false, or the strategy a different one; return warnings."""
    if not plan.enabled:
        return []
    rule = client_rule(strategy)
    inherited = inherited_names(strategy)
    warnings = []
    if "QFedAvg" in inherited:
        raise SettingsError(
            f"The strategy {name} needs the clients' losses, a release that ε does not cover."
        )
    if not plan.by_record and any(isinstance(nested, FedNova) for nested in nested_strategies(strategy)):
        raise SettingsError(
            f"The strategy {name} needs each client's number of steps, which tells its size, and under "
            "privacy.unit=client that is a secret. Use privacy.unit=record with privacy.trust=local."
        )
    if plan.pooled:
        require_mean_only(strategy)
        if defines(strategy, "aggregate_fit", "aggregate_train"):
            warnings.append(
                f"Under privacy.trust={plan.settings.trust}, {name} is handed one reply a round: the noised "
                "mean. A rule that weighs or compares single updates has no effect there; use "
                "privacy.trust=local."
            )
    if plan.pooled and plan.by_record:
        if rule:
            raise SettingsError(
                f"The strategy {name} changes the clients' steps, and under "
                f"privacy.trust={plan.settings.trust} with privacy.unit=record clients take none: each "
                "sends one gradient sum. Use privacy.trust=local."
            )
        if "FedProx" in inherited:
            warnings.append(
                "FedProx equals FedAvg here: clients send one gradient sum, taken at the global model."
            )
    if rule and plan.by_record and overrides(rule, "losses"):
        raise SettingsError(
            f"The client rule of {name} changes the losses of a batch, which could tie one example's "
            "gradient to another's and make ε false. Use `penalty` or `gradients`, or privacy.unit=client."
        )
    if rule and plan.by_record and overrides(rule, "batch_penalty"):
        raise SettingsError(
            f"The client rule of {name} sees a batch's rows, and could keep them or tie one example's "
            "gradient to another's, which would make ε false. Use `penalty` or `gradients`, or "
            "privacy.unit=client."
        )
    if rule and not plan.by_record and overrides(rule, "finish"):
        raise SettingsError(
            f"The clients of {name} send more than their update, and under privacy.unit=client that would "
            "be a release without noise. Use privacy.unit=record with privacy.trust=local."
        )
    if wants_client_scores(strategy):
        warnings.append(
            f"{name} gets no federated evaluation: the clients' scores would be a release without noise."
        )
    return warnings
