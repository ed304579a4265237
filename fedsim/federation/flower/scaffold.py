"""SCAFFOLD (Karimireddy et al., ICML 2020), written on Flower and fedsim's public ClientRule alone."""

from typing import Any

import numpy as np
from flwr.common import FitIns, Parameters, bytes_to_ndarray, ndarray_to_bytes, parameters_to_ndarrays
from flwr.server.strategy import FedAvg

from fedsim.federation.rules import ClientRule, Turn


class CorrectDrift(ClientRule):
    """Adds (server's control - own control) to each gradient.

    A client's new control is the mean of its raw gradients over the turn. Under plain SGD that is the
    paper's option II, and it keeps its meaning under any other optimizer.
    """

    def gradient_shift(self, turn: Turn) -> dict[str, np.ndarray]:
        """Return the server's control variate less the client's, by parameter."""
        server = bytes_to_ndarray(turn.config["control"])  # type: ignore[arg-type]
        ends = np.cumsum([array.size for array in turn.start.values()])
        parts = np.split(server - turn.state.get("control", np.float32(0)), ends[:-1])
        return {
            name: part.reshape(like.shape)
            for (name, like), part in zip(turn.start.items(), parts, strict=True)
        }

    def finish(self, model: Any, turn: Turn) -> dict[str, bytes]:
        """Keep the turn's mean gradient as the client's control variate, and send it."""
        turn.state["control"] = np.concatenate([array.ravel() for array in turn.mean_gradient.values()])
        return {"control": ndarray_to_bytes(turn.state["control"])}


class Scaffold(FedAvg):
    """SCAFFOLD: FedAvg whose clients correct their drift with control variates.

    Each client adds the server's control less its own to every gradient. The server's control is the mean,
    weighted by size, of the latest controls that the clients sent. The clients' part is a `ClientRule`, so
    this strategy runs inside fedsim only. Of the privacy settings, it goes with `unit="record"` and
    `trust="local"`.

    Parameters
    ----------
    **options : object
        The arguments of Flower's `FedAvg`.

    Examples
    --------
    >>> import fedsim
    >>> experiment = fedsim.Experiment(
    ...     strategy=fedsim.Scaffold, partition="nonuni", folds=1, rounds=2, explain=None, report=False
    ... )
    >>> fedsim.run(experiment).history.query("model == 'MF'")["round"].tolist()
    [1, 2]
    """

    client_rule = CorrectDrift()

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.latest: dict[str, tuple[np.ndarray, int]] = {}

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> list:
        """Configure the round as FedAvg does, and send the server's control variate along."""
        if self.latest:
            controls, sizes = zip(*self.latest.values(), strict=True)
            control = np.average(controls, axis=0, weights=sizes)
        else:
            control = np.zeros(sum(array.size for array in parameters_to_ndarrays(parameters)))
        config = {"control": ndarray_to_bytes(control.astype(np.float32))}
        chosen = super().configure_fit(server_round, parameters, client_manager)
        return [(client, FitIns(ins.parameters, {**ins.config, **config})) for client, ins in chosen]

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> Any:
        """Keep each client's new control variate, and average the weights."""
        for client, reply in results:
            self.latest[client.cid] = (bytes_to_ndarray(reply.metrics["control"]), reply.num_examples)
        return super().aggregate_fit(server_round, results, failures)
