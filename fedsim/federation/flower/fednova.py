"""FedNova (Wang et al., NeurIPS 2020): averaging that does not favour the clients that take more steps."""

from dataclasses import replace
from typing import Any

import numpy as np
from flwr.common import FitIns, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import FedAvg

from fedsim.federation.workload import EFFECTIVE_STEPS


class FedNova(FedAvg):
    """FedNova: FedAvg on updates that are first divided by the steps that made them.

    The server moves by the size-weighted mean of the clients' updates per step, times the size-weighted mean
    of their steps. Under SGD's momentum a step counts as the gradients that it carries. Where all clients
    take as many steps, this is FedAvg. It needs fedsim's clients, which report their steps. Of the privacy
    settings, it goes with `unit="record"` and `trust="local"`.

    Parameters
    ----------
    **options : object
        The arguments of Flower's `FedAvg`.

    Examples
    --------
    >>> import fedsim
    >>> experiment = fedsim.Experiment(
    ...     strategy=fedsim.FedNova, stragglers=0.5, folds=1, rounds=2, explain=None, report=False
    ... )
    >>> fedsim.run(experiment).history.query("model == 'MF'")["round"].tolist()
    [1, 2]
    """

    needs_single_updates = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.current: list[np.ndarray] = []

    def configure_fit(self, server_round: int, parameters: Parameters, client_manager: Any) -> list:
        """Configure the round as FedAvg does, and ask each client to report its steps."""
        self.current = parameters_to_ndarrays(parameters)
        chosen = super().configure_fit(server_round, parameters, client_manager)
        return [
            (client, FitIns(ins.parameters, {**ins.config, EFFECTIVE_STEPS: True})) for client, ins in chosen
        ]

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> Any:
        """Rescale each update to the mean number of steps, and average them."""
        if not results:
            return None, {}
        steps = [reply.metrics[EFFECTIVE_STEPS] for _, reply in results]
        mean_steps = float(np.average(steps, weights=[reply.num_examples for _, reply in results]))
        rescaled = [
            (client, replace(reply, parameters=self._scaled(reply.parameters, mean_steps / client_steps)))
            for (client, reply), client_steps in zip(results, steps, strict=True)
        ]
        return super().aggregate_fit(server_round, rescaled, failures)

    def _scaled(self, sent: Parameters, factor: float) -> Parameters:
        """Multiply a client's update by `factor`, and return it as weights."""
        pairs = zip(self.current, parameters_to_ndarrays(sent), strict=True)
        return ndarrays_to_parameters([start + factor * (end - start) for start, end in pairs])
