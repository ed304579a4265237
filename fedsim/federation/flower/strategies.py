"""Building a user's Flower strategy, and looking into it."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import Bulyan, FedAvgM, Strategy
from flwr.serverapp.strategy import Strategy as MessageStrategy

from fedsim.errors import SettingsError
from fedsim.federation.flower.message_api import MessageBridge, too_few_clients
from fedsim.federation.rules import ClientRule
from fedsim.settings.plugins import Plugin
from fedsim.types import ArrayDict

_MINIMUMS = [
    f"min_{job}_{who}" for job in ("fit", "train", "evaluate", "available") for who in ("clients", "nodes")
]
_FLOWERS_MINIMUM = 2
_XGBOOST = "it passes XGBoost models around, and fedsim's clients send arrays. Use strategy=fedavg"
_DEPRECATED = (
    "it is deprecated, and its clients must clip for themselves. Use privacy.unit=client, or Flower's "
    "DifferentialPrivacyClientSideFixedClipping or DifferentialPrivacyClientSideAdaptiveClipping"
)
_FOR_OTHER_CLIENTS = {
    "DPFedAvgFixed": _DEPRECATED,
    "DPFedAvgAdaptive": _DEPRECATED,
    "FedAvgAndroid": "it reads the raw bytes that Android clients send. Its rule is that of strategy=fedavg",
    "FedXgbBagging": _XGBOOST,
    "FedXgbCyclic": _XGBOOST,
    "FedXgbNnAvg": _XGBOOST,
}
_handed_out: WeakValueDictionary[int, Any] = WeakValueDictionary()


def as_legacy(strategy: object, names: Sequence[str] | None = None) -> Strategy:
    """Return the strategy with the interface of flwr.server.strategy, bridged if it uses the Message API."""
    if isinstance(strategy, MessageStrategy):
        return MessageBridge(strategy, names)
    if not isinstance(strategy, Strategy):
        raise SettingsError(
            f"The strategy {type(strategy).__name__} is not a Flower strategy. Subclass one from "
            "flwr.server.strategy or flwr.serverapp.strategy, such as FedAvg."
        )
    return strategy


def nested_strategies(strategy: object) -> Iterator[Any]:
    """Yield a strategy and those that it wraps."""
    yield strategy
    for value in vars(strategy).values():
        if isinstance(value, Strategy | MessageStrategy):
            yield from nested_strategies(value)


def flower_names(nested: object) -> set[str]:
    """Name the Flower classes that a strategy, or its class, inherits from."""
    kind = nested if isinstance(nested, type) else type(nested)
    return {base.__name__ for base in kind.__mro__ if base.__module__.startswith("flwr.")}


def inherited_names(strategy: object) -> set[str]:
    """Name the Flower classes that a strategy, and those that it wraps, inherit from."""
    return {name for nested in nested_strategies(strategy) for name in flower_names(nested)}


def refuse_other_clients(nested: object) -> None:
    """Refuse a strategy, or its class, that Flower wrote for clients of another kind."""
    for name in sorted(flower_names(nested) & _FOR_OTHER_CLIENTS.keys()):
        raise SettingsError(f"fedsim cannot run Flower's {name}: {_FOR_OTHER_CLIENTS[name]}.")


def build_strategy(plugin: Plugin, parameters: ArrayDict, offered_clients: int) -> Strategy:
    """Build a new strategy that starts from `parameters`, and waits for no more clients than it gets."""
    initial = ndarrays_to_parameters(list(parameters.values()))
    target = plugin.load("strategy")
    if isinstance(target, Strategy | MessageStrategy):
        made = copy.deepcopy(target)
    elif getattr(target, "__abstractmethods__", None):
        missing = ", ".join(sorted(target.__abstractmethods__))
        raise SettingsError(f"The strategy {plugin.name} lacks these methods: {missing}.")
    else:
        # An argument, such as a wrapped strategy, must not carry one training's state into the next.
        made = copy.deepcopy(plugin).call("strategy", initial_parameters=initial)
    try:
        strategy = as_legacy(made, list(parameters))
    except SettingsError as error:
        raise SettingsError(str(error).replace(type(made).__name__, plugin.name, 1)) from None
    for nested in nested_strategies(strategy):
        if _handed_out.get(id(nested)) is nested:
            raise SettingsError(
                f"The strategy {plugin.name} hands out the same {type(nested).__name__} each time, which "
                "would carry one fold's state into the next. Make a new one inside it."
            )
        _handed_out[id(nested)] = nested
        refuse_other_clients(nested)
        if getattr(nested, "initial_parameters", initial) is None:
            nested.initial_parameters = initial
        _complete(nested, parameters, offered_clients)
        for name in _MINIMUMS:
            if getattr(nested, name, 0) > offered_clients:
                if getattr(nested, name) != _FLOWERS_MINIMUM or name in plugin.arguments:
                    raise too_few_clients(offered_clients)
                setattr(nested, name, offered_clients)
    return strategy


def _complete(nested: object, parameters: ArrayDict, offered_clients: int) -> None:
    """Fill in what some of Flower's strategies count on, and would miss only in the middle of a round."""
    if isinstance(nested, FedAvgM) and nested.momentum_vector is None:  # Round 1 may have no replies.
        nested.momentum_vector = [np.zeros_like(array) for array in parameters.values()]
    if isinstance(nested, Bulyan) and nested.first_aggregation_rule.__name__ == "aggregate_krum":
        nested.aggregation_rule_kwargs.setdefault("to_keep", 0)
    if "Bulyan" in flower_names(nested):
        attackers = vars(nested).get("num_malicious_clients", vars(nested).get("num_malicious_nodes", 0))
        if offered_clients < 4 * attackers + 3:
            raise SettingsError(
                f"Bulyan needs {4 * attackers + 3} clients in a round to withstand {attackers}, and a round "
                f"here has {offered_clients}. Raise clients or participation."
            )


def client_rule(strategy: Strategy) -> ClientRule | None:
    """Find the `ClientRule` of a strategy, or of one that it wraps."""
    for nested in nested_strategies(strategy):
        rule = getattr(nested, "client_rule", None)
        if isinstance(rule, ClientRule):
            return rule
        if rule is not None:
            raise SettingsError(
                f"The client_rule of {type(nested).__name__} must be an instance of fedsim.ClientRule, not "
                f"{rule!r}."
            )
    return None


def defines(strategy: Strategy, *methods: str) -> bool:
    """Say whether the user's own code defines one of these methods."""
    return any(
        not getattr(nested, method).__module__.startswith(("flwr.", "fedsim."))
        for nested in nested_strategies(strategy)
        for method in methods
        if callable(getattr(nested, method, None))
    )


def wants_client_scores(strategy: Strategy) -> bool:
    """Say whether the strategy uses the clients' scores.

    Flower's own strategies only log federated evaluation, so it runs just for those that use it.
    """
    return defines(strategy, "aggregate_evaluate") or any(
        getattr(nested, "evaluate_metrics_aggregation_fn", None) for nested in nested_strategies(strategy)
    )


def lacking_evaluate_fn(strategy: Strategy) -> list[Any]:
    """List the nested strategies that cannot aggregate without an `evaluate_fn`."""
    return [
        nested
        for nested in nested_strategies(strategy)
        if "QFedAvg" in flower_names(nested) and getattr(nested, "evaluate_fn", True) is None
    ]
