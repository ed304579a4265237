"""How a strategy changes what its clients do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.errors import SettingsError
from fedsim.types import ArrayDict, Scalar

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Turn:
    """One client's turn in one round. fedsim makes it, and hands it to each method of a `ClientRule`.

    Parameters
    ----------
    client : int
        The client's number, from 0.
    round : int
        The round, from 1.
    config : mapping of str to bool, bytes, float, int or str
        What the strategy sent to this client.
    start : dict of str to ndarray
        The global model's trainable parameters at the start of the turn, by name.
    state : dict of str to ndarray
        The client's own arrays. What a rule puts here lasts until the client's next turn, and the strategy
        does not see it.
    mean_gradient : dict of str to ndarray, default={}
        For `finish` of a rule with a `gradient_shift`: the mean of the turn's gradients before the shift.

    Examples
    --------
    A turn made by hand, to try a rule out:

    >>> import fedsim
    >>> import numpy as np
    >>> class CountTurns(fedsim.ClientRule):
    ...     def begin(self, model, turn):
    ...         turn.state["turns"] = turn.state.get("turns", np.zeros(1)) + 1
    >>> turn = fedsim.Turn(client=0, round=1, config={}, start={}, state={})
    >>> CountTurns().begin(None, turn)
    >>> turn.state
    {'turns': array([1.])}
    """

    client: int
    round: int
    config: Mapping[str, Scalar]
    start: ArrayDict
    state: ArrayDict
    mean_gradient: ArrayDict = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    """The rows of one training step. fedsim makes it, and hands it to `ClientRule.batch_penalty`.

    Parameters
    ----------
    model : torch.nn.Module
        The model in training.
    x : Tensor of shape (rows, ...)
        The rows, as the model took them.
    y : Tensor of shape (rows,)
        Each row's target, such as its class number.
    outputs : Tensor
        The model's outputs.
    features : Tensor or None
        The input of the model's last `Linear` layer, with its gradient. None if it has no such layer.

    Examples
    --------
    >>> import fedsim, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    >>> x = torch.ones(4, 2)
    >>> batch = fedsim.Batch(model, x, torch.zeros(4), model(x), model[0](x))
    >>> batch.features_under({"0.weight": torch.ones(3, 2), "0.bias": torch.zeros(3)})[0].tolist()
    [2.0, 2.0, 2.0]
    """

    model: nn.Module
    x: Tensor
    y: Tensor
    outputs: Tensor
    features: Tensor | None

    def features_under(self, weights: Mapping[str, Any]) -> Tensor | None:
        """Compute the rows' features under other weights, in evaluation mode and with no gradient.

        Parameters
        ----------
        weights : mapping of str to ndarray or Tensor
            By name, as in `turn.start`. Those that it lacks are the model's own.

        Returns
        -------
        Tensor or None
            What `features` would be. The model stays as it is.
        """
        from fedsim.models.neural.inference import features_under  # It imports torch.

        return features_under(self.model, weights, self.x)


class ClientRule:
    """A strategy's part on the client.

    Override some of its methods, and give the strategy an instance as its `client_rule` attribute. Each turn
    gets a copy of the rule, so keep what must last in `turn.state`.

    Only `losses` and `batch_penalty` see rows. Record-level privacy with local noise therefore refuses a rule
    that overrides them, and allows the other methods, which see only what comes from noised gradients.
    docs/privacy.md lists what the other guarantees refuse. A rule that overrides those two, `penalty` or
    `gradients` trains by autograd; the other methods keep the fast paths.

    Examples
    --------
    >>> import fedsim
    >>> from flwr.server.strategy import FedAvg
    >>> class Lasso(fedsim.ClientRule):
    ...     def penalty(self, model, turn):
    ...         return 0.1 * sum(weight.abs().sum() for weight in model.parameters())
    >>> class SparseAvg(FedAvg):
    ...     client_rule = Lasso()
    >>> def size_of_weights(strategy):
    ...     experiment = fedsim.Experiment(strategy=strategy, folds=1, rounds=2, explain=None, report=False)
    ...     return sum(weight.abs().sum().item() for weight in fedsim.run(experiment).model().parameters())
    >>> size_of_weights(SparseAvg) < size_of_weights(FedAvg)
    True
    """

    def begin(self, model: nn.Module, turn: Turn) -> None:
        """Called before the turn's first step.

        Parameters
        ----------
        model : torch.nn.Module
            The model, with the global weights. The turn trains from the weights that this leaves in it.
        turn : Turn
            The client, the round, and the client's state.
        """

    def gradient_shift(self, turn: Turn) -> Mapping[str, np.ndarray] | None:
        """Called once, after `begin`, to add a constant to the gradient of each of the turn's steps.

        Parameters
        ----------
        turn : Turn
            The client, the round, and the client's state.

        Returns
        -------
        mapping of str to ndarray, or None
            An array for each parameter in `turn.start`; by default None, for no shift.
        """
        return None

    def losses(self, losses: Tensor, outputs: Tensor, labels: Tensor, turn: Turn) -> Tensor:
        """Called for each batch, to give its examples another loss.

        Parameters
        ----------
        losses : Tensor of shape (rows,)
            The usual loss of each example.
        outputs : Tensor
            The model's logits for the batch.
        labels : Tensor of shape (rows,)
            Each example's class number.
        turn : Turn
            The client, the round, and the client's state.

        Returns
        -------
        Tensor of shape (rows,)
            The loss of each example; by default, `losses`.
        """
        return losses

    def batch_penalty(self, batch: Batch, turn: Turn) -> Tensor | None:
        """Called for each batch, to add a term that depends on its rows or features to its mean loss.

        Parameters
        ----------
        batch : Batch
            The model, the rows, and its outputs and features for them.
        turn : Turn
            The client, the round, and the client's state.

        Returns
        -------
        Tensor or None
            A scalar to differentiate; by default None, for no term.
        """
        return None

    def penalty(self, model: nn.Module, turn: Turn) -> Tensor | None:
        """Called for each batch, to add a term that does not depend on rows to its loss.

        Parameters
        ----------
        model : torch.nn.Module
            The model in training.
        turn : Turn
            The client, the round, and the client's state.

        Returns
        -------
        Tensor or None
            A scalar to differentiate; by default None, for no term.
        """
        return None

    def gradients(self, model: nn.Module, turn: Turn) -> None:
        """Called just before each step of the optimizer, to edit the parameters' `.grad` in place.

        Parameters
        ----------
        model : torch.nn.Module
            The model in training.
        turn : Turn
            The client, the round, and the client's state.
        """

    def finish(self, model: nn.Module, turn: Turn) -> Mapping[str, Scalar]:
        """Called after the turn's last step.

        Parameters
        ----------
        model : torch.nn.Module
            The model, with the trained weights. The client sends the weights that this leaves in it.
        turn : Turn
            The client, the round, and the client's state.

        Returns
        -------
        mapping of str to bool, bytes, float, int or str
            Metrics for the reply to the strategy; by default none. Arrays travel as bytes.
        """
        return {}


def overrides(rule: ClientRule, method: str) -> bool:
    """Say whether the rule, or its class, overrides this method of `ClientRule`."""
    return method in vars(rule) or getattr(type(rule), method) is not getattr(ClientRule, method)


def is_built_in(rule: ClientRule) -> bool:
    """Say whether the rule is one of fedsim's.

    Those touch no module and no global generator, so they are safe in threads.
    """
    return type(rule).__module__.startswith("fedsim.")


def needs_autograd(rule: ClientRule | None) -> bool:
    """Say whether the rule changes losses or gradients, which the fast kernels cannot do."""
    methods = ("losses", "batch_penalty", "penalty", "gradients")
    return rule is not None and any(overrides(rule, method) for method in methods)


@dataclass(frozen=True)
class BoundRule:
    """A rule in one turn, as the trainer calls it."""

    rule: ClientRule
    turn: Turn

    def edit(self, method: str, model: nn.Module) -> tuple[ArrayDict, Any]:
        """Call `begin` or `finish`, and return the model's weights afterwards and the method's result."""
        from fedsim.models.neural.build import trainable, weights_of  # They import torch.
        from fedsim.models.neural.torch_compat import count_hooks

        trained, hooks = list(trainable(model)), count_hooks(model)
        returned = getattr(self.rule, method)(model, self.turn)
        if method == "begin" and list(trainable(model)) != trained:
            raise SettingsError(
                f"{type(self.rule).__name__}.begin changes which parameters train, and only their values "
                "carry over to the training. To hold one still, set its .grad to None in `gradients`."
            )
        if method == "begin" and count_hooks(model) > hooks:
            raise SettingsError(
                f"{type(self.rule).__name__}.begin sets a hook, which would never run: only the weights' "
                "values carry over to the training. Edit gradients in `gradients`, and the loss in `losses` "
                "or `penalty`."
            )
        return weights_of(model), returned

    def correction(self) -> ArrayDict | None:
        """Get the rule's gradient shift, and check its names and shapes."""
        if (given := self.rule.gradient_shift(self.turn)) is None:
            return None
        shapes = {name: array.shape for name, array in self.turn.start.items()}
        if (
            not isinstance(given, Mapping)
            or {name: np.shape(array) for name, array in given.items()} != shapes
        ):
            raise SettingsError(
                f"{type(self.rule).__name__}.gradient_shift must give an array for each of turn.start, of "
                f"these shapes: {shapes}."
            )
        return {name: np.asarray(given[name], like.dtype) for name, like in self.turn.start.items()}

    def set_mean_gradient(self, mean_gradient: ArrayDict) -> None:
        """Give the rule the turn's mean gradient, for its `finish`."""
        self.turn.mean_gradient.update({name: mean_gradient[name] for name in self.turn.start})

    def losses(self, losses: Tensor, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.rule.losses(losses, outputs, labels, self.turn)

    def batch_penalty(
        self, model: nn.Module, x: Tensor, y: Tensor, outputs: Tensor, features: Tensor | None
    ) -> Tensor | None:
        """Get the rule's term for this batch, and check that it is one number."""
        term = self.rule.batch_penalty(Batch(model, x, y, outputs, features), self.turn)
        if term is not None and getattr(term, "shape", None) != ():
            raise SettingsError(
                f"{type(self.rule).__name__}.batch_penalty must return a tensor with one number, or None, "
                f"not {getattr(term, 'shape', type(term).__name__)}. Take the mean over the rows."
            )
        return term

    def penalty(self, model: nn.Module) -> Tensor | None:
        return self.rule.penalty(model, self.turn)

    def gradients(self, model: nn.Module) -> None:
        self.rule.gradients(model, self.turn)
