"""Differential privacy at a trusted server, as a wrapper around a Flower strategy."""

import secrets
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from flwr.common import Code, FitRes, Parameters, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import Strategy

from fedsim.errors import SettingsError
from fedsim.federation.flower.refusals import require_mean_only
from fedsim.federation.flower.strategies import as_legacy
from fedsim.models.family import ServerStep
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import NoisedMean
from fedsim.runtime.seeds import Seed, generator
from fedsim.types import ArrayDict
from fedsim.validation import choice, number

_EVERYONE: Any = SimpleNamespace(cid="0", node_id=0)
"""Stands in for the sender of the mean."""


class PrivateMean(Strategy):
    """Hands the inner strategy one reply a round, made from the noised mean, so its state is noised too.

    With a `server_step`, replies are sums over rows, and it steps on their mean. Without one they are
    weights, and `mean` gets their updates. `names` label the model's arrays.
    """

    def __init__(
        self,
        strategy: Strategy,
        mean: NoisedMean,
        *,
        seed: Seed,
        fold: int = 0,
        server_step: ServerStep | None = None,
        names: Sequence[str] = (),
    ) -> None:
        require_mean_only(strategy)
        self.strategy = strategy
        self.mean = mean
        self.seed = seed
        self.fold = fold
        self.server_step = server_step
        self.names = names
        self.current: ArrayDict = {}
        self.step_state: ArrayDict = {}
        self.releases = 0
        self.clip: float | None = None  # This round's, where it is adaptive.

    def initialize_parameters(self, client_manager: Any) -> Parameters | None:
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> list:
        """Remember the global weights, and let the inner strategy configure the round."""
        arrays = parameters_to_ndarrays(parameters)
        self.current = dict(zip(self.names or map(str, range(len(arrays))), arrays, strict=True))
        return self.strategy.configure_fit(server_round, parameters, client_manager)

    def aggregate_fit(
        self, server_round: int, results: list, failures: list
    ) -> tuple[Parameters | None, dict]:
        """Turn the replies into one noised mean, and let the inner strategy aggregate that."""
        current, step = self.current, self.server_step
        if step and not results:
            return None, {}
        like = step.sums_like(current) if step else current
        takes_mean = step and not getattr(step, "takes_totals", False)
        size = sum(result.num_examples for _, result in results) if takes_mean else 1
        messages = (
            dict(zip(like, parameters_to_ndarrays(result.parameters), strict=True)) for _, result in results
        )
        draws = generator(self.seed, "server noise", self.fold, self.releases)
        if step:
            mean = self.mean.at(self.clip)(messages, like, size, draws)
            weights, self.step_state = step(current, mean, self.step_state, self.releases)
        else:
            updates = ({name: sent[name] - current[name].astype(float) for name in sent} for sent in messages)
            mean = self.mean.at(self.clip)(updates, like, size, draws)
            weights = {name: array + mean[name] for name, array in current.items()}
        self.releases += 1
        # Neither the clients' metrics nor who replied, or failed to, may reach the inner strategy.
        reply = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(list(weights.values())), size, {})
        return self.strategy.aggregate_fit(server_round, [(_EVERYONE, reply)], [])

    def configure_evaluate(self, server_round: int, parameters: Parameters, client_manager: Any) -> list:
        """Ask no client for scores, which would be a release without noise."""
        return []

    def aggregate_evaluate(self, server_round: int, results: list, failures: list) -> tuple[None, dict]:
        return None, {}

    def evaluate(self, server_round: int, parameters: Parameters) -> Any:
        return self.strategy.evaluate(server_round, parameters)


class CentralPrivacy(PrivateMean):
    """Client-level differential privacy around a Flower strategy, for use in your own Flower app.

    The server clips each client's update, gives all the same weight, and adds noise to their sum. The inner
    strategy sees only the noised mean. Neighbours add or remove one client's update, and the accounting is
    yours. Inside fedsim, use `Privacy(unit="client", trust="central")`, which also does the accounting.

    Parameters
    ----------
    strategy : Flower strategy
        The strategy object to wrap. One that needs single updates, such as `FedMedian`, is refused.
    noise_multiplier : float
        The noise on the sum has the scale `noise_multiplier * clip`. 0 only clips.
    clip : float
        Bound on the norm of one client's update.
    clients_per_round : float
        What the noised sum is divided by, however many clients replied.
    mechanism : {"gaussian", "laplace"}, default="gaussian"
        The noise. Gaussian clips in L2 and Laplace in L1.
    seed : int or None, default=None
        Makes the noise repeat, for simulations only. None draws a secret seed.

    Examples
    --------
    >>> import fedsim
    >>> from flwr.server import ServerAppComponents
    >>> from flwr.server.strategy import FedAvg
    >>> strategy = fedsim.CentralPrivacy(FedAvg(), noise_multiplier=1.1, clip=1.0, clients_per_round=100)
    >>> components = ServerAppComponents(strategy=strategy)  # what a Flower app's server_fn returns
    >>> strategy.configure_evaluate(1, None, None)  # no client is asked for scores, which have no noise
    []
    """

    def __init__(
        self,
        strategy: Any,
        *,
        noise_multiplier: float,
        clip: float,
        clients_per_round: float,
        mechanism: str = "gaussian",
        seed: int | None = None,
    ) -> None:
        scale = number("noise_multiplier", noise_multiplier, ends="[)") * number("clip", clip)
        if isinstance(strategy, type):
            raise SettingsError(f"CentralPrivacy wraps a strategy object: write {strategy.__name__}(...).")
        noise = Mechanism(choice("mechanism", mechanism, ("gaussian", "laplace")), clip, scale)
        mean = NoisedMean(noise, number("clients_per_round", clients_per_round))
        super().__init__(as_legacy(strategy), mean, seed=secrets.token_bytes(32) if seed is None else seed)
