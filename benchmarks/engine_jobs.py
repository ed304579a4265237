"""One federated job, written three times: python engine_jobs.py fedsim|flower|pfl CLIENTS ROUNDS

Every client has 20 rows and takes part in every round, with two steps of SGD on a small MLP. The server
averages by FedAvg and scores the test rows. The last line printed holds the seconds that each round took.
"""

import itertools
import json
import os
import sys
import tempfile
import time

import numpy as np
import torch
from torch import nn

ROWS, TEST_ROWS, FEATURES, HIDDEN, BATCH, RATE = 20, 2, 20, 32, 10, 0.1


def rows_of(client):
    """Training rows, then test rows."""
    x = np.random.default_rng(client).normal(size=(ROWS + TEST_ROWS, FEATURES)).astype(np.float32)
    return x, (x[:, :5].sum(axis=1) > 0).astype(np.int64)


def pooled(clients):
    x, y = (np.concatenate(parts) for parts in zip(*map(rows_of, range(clients)), strict=True))
    return x, y, np.arange(len(y)) % (ROWS + TEST_ROWS) >= ROWS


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


def timed_fedavg(marks):
    from flwr.server.strategy import FedAvg

    class TimedFedAvg(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            if failures:
                raise RuntimeError(f"Clients failed: {failures[0]}")
            marks.append(time.perf_counter())
            return super().aggregate_fit(server_round, results, failures)

    return TimedFedAvg


def with_fedsim(clients, rounds, marks, report=False):
    import fedsim
    from fedsim.study.cell import prepare

    x, y, test = pooled(clients)
    with tempfile.TemporaryDirectory() as output:
        experiment = fedsim.Experiment(
            dataset=fedsim.Arrays(x, y, sites=np.arange(len(y)) // (ROWS + TEST_ROWS), test=test),
            partition="natural",
            model=fedsim.Plugin("mlp", hidden=[HIDDEN], dropout=0),
            strategy=timed_fedavg(marks),
            optimizer=fedsim.Optimizer(name="sgd", lr=RATE, batch_size=BATCH, momentum=0, weight_decay=0),
            explain=None,
            participation=1,
            rounds=rounds,
            local_epochs=1,
            central_epochs=0,
            folds=1,
            patience=None,
            alone=False,
            output=output,
        )
        prepare(experiment).execute(report=report)


def with_flower(clients, rounds, marks):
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
    strategy = timed_fedavg(marks)(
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


def with_pfl(clients, rounds, marks):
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
            marks.append(time.perf_counter())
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


JOBS = {
    "fedsim": with_fedsim,
    "fedsim_with_report": lambda *arguments: with_fedsim(*arguments, report=True),
    "flower": with_flower,
    "pfl": with_pfl,
}

if __name__ == "__main__":
    side, clients, rounds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    marks = []
    JOBS[side](clients, rounds, marks)
    if len(marks) != rounds:
        sys.exit(f"{side} ran {len(marks)} of {rounds} rounds.")
    print(json.dumps([end - start for start, end in itertools.pairwise(marks)]))
