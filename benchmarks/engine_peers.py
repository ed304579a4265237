"""The job of engine_job.py for the peers: python engine_peers.py flower|pfl CLIENTS ROUNDS"""

import os
import sys

import torch
from engine_job import BATCH, FEATURES, HIDDEN, RATE, ROWS, mark, marking_fedavg, pooled, rows_of
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(FEATURES, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def loss(self, x, y):
        return nn.functional.binary_cross_entropy_with_logits(self(x).squeeze(1), y.float())

    def set_arrays(self, arrays):
        self.load_state_dict(dict(zip(self.state_dict(), map(torch.tensor, arrays), strict=True)))
        return self

    def arrays(self):
        return [each.numpy() for each in self.state_dict().values()]


def scorer(clients):
    x, y, test = map(torch.from_numpy, pooled(clients))
    x, y = x[test], y[test]
    return torch.no_grad()(lambda net: net.loss(x, y).item())


def with_flower(clients, rounds):
    from flwr.client import ClientApp, NumPyClient
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerApp, ServerAppComponents, ServerConfig
    from flwr.simulation import run_simulation

    class Client(NumPyClient):
        def __init__(self, client):
            self.x, self.y = (torch.from_numpy(each[:ROWS]) for each in rows_of(client))

        def fit(self, parameters, config):
            net = Net().set_arrays(parameters)
            optimizer = torch.optim.SGD(net.parameters(), lr=RATE)
            for batch in torch.randperm(ROWS).split(BATCH):
                optimizer.zero_grad()
                net.loss(self.x[batch], self.y[batch]).backward()
                optimizer.step()
            return net.arrays(), ROWS, {}

    score = scorer(clients)
    strategy = marking_fedavg(
        fraction_evaluate=0,
        min_fit_clients=clients,
        min_available_clients=clients,
        initial_parameters=ndarrays_to_parameters(Net().arrays()),
        evaluate_fn=lambda server_round, arrays, config: (score(Net().set_arrays(arrays)), {}),
    )
    run_simulation(
        ServerApp(
            server_fn=lambda context: ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))
        ),
        ClientApp(lambda context: Client(context.node_config["partition-id"]).to_client()),
        clients,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": 0},
            "init_args": {"address": "local", "num_cpus": os.cpu_count()},
        },
    )


def with_pfl(clients, rounds):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    net, score = Net(), scorer(clients)
    net.metrics = lambda x, y: {}

    class Mark(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            mark()
            score(net)
            return False, Metrics()

    data = {client: [torch.from_numpy(each[:ROWS]) for each in rows_of(client)] for client in range(clients)}
    users = FederatedDataset.from_slices(data, get_user_sampler("minimize_reuse", list(data)))
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds + 1,
            train_cohort_size=clients,
            val_cohort_size=None,
        ),
        SimulatedBackend(users, None),
        PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=BATCH),
        NNEvalHyperParams(local_batch_size=None),
        [Mark()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    {"flower": with_flower, "pfl": with_pfl}[sys.argv[1]](*map(int, sys.argv[2:]))
