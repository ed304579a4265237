"""The explainability study as a plain PyTorch and shap script: the peer of study_a.py.

It trains the same models for the same epochs, explains the rows in the three scenarios with shap's defaults
(200 samples), and measures their agreement. It draws no figure and stores nothing. It prints the
seconds of one fold, without the imports and the reading.

    python benchmarks/study_a_peer.py FILE FOLD
"""

import copy
import sys
import time

import numpy as np
import pandas as pd
import shap
import torch
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler
from torch import nn

CLIENTS, ROUNDS, LOCAL_EPOCHS, CENTRAL_EPOCHS = 4, 30, 10, 50
rng = np.random.default_rng(0)


def network():
    layers = []
    for index, (inputs, outputs) in enumerate(
        zip([35, 40, 40, 20, 10, 10, 10], [40, 40, 20, 10, 10, 10, 10], strict=True)
    ):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), *([nn.Dropout(0.2)] if index < 2 else [])]
    return nn.Sequential(*layers, nn.Linear(10, 1))


class Learner:
    def __init__(self, model, x, y):
        self.model, self.x, self.y = copy.deepcopy(model), x, y
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3, weight_decay=1e-4)
        self.criterion = nn.BCEWithLogitsLoss(pos_weight=(1 - y).sum() / y.sum().clamp(min=1))

    def train(self, epochs):
        self.model.train()
        for _ in range(epochs):
            for batch in torch.randperm(len(self.y)).split(256):
                self.optimizer.zero_grad()
                self.criterion(self.model(self.x[batch]).squeeze(1), self.y[batch]).backward()
                self.optimizer.step()


def macro_f1(model, x, y):
    with torch.no_grad():
        return f1_score(y, model.eval()(x).squeeze(1) > 0, average="macro")


def explain(model, x, background):
    return shap.GradientExplainer(model.eval(), background).shap_values(x)[..., 0]


def median_cosine(a, b):
    return np.median(1 - (a * b).sum(1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1) + 1e-30))


def one_fold(x, y, train, test):
    x = torch.tensor(StandardScaler().fit(x[train]).transform(x), dtype=torch.float32)
    shares = rng.dirichlet([0.8] * CLIENTS, size=2) * 0.8 + 0.2 / CLIENTS
    owner = np.where(y == 1, *(rng.choice(CLIENTS, len(y), p=share) for share in shares))
    y = torch.tensor(y, dtype=torch.float32)

    federated = network()
    central = Learner(federated, x[train], y[train])
    for _ in range(CENTRAL_EPOCHS):
        central.train(1)
        central_f1 = macro_f1(central.model, x[test], y[test])
    clients = [
        Learner(federated, x[own], y[own]) for own in (train[owner[train] == k] for k in range(CLIENTS))
    ]
    for _ in range(ROUNDS):
        for client in clients:
            client.model.load_state_dict(federated.state_dict())
            client.train(LOCAL_EPOCHS)
        states = [(client.model.state_dict(), len(client.y) / len(train)) for client in clients]
        federated.load_state_dict(
            {name: sum(state[name] * share for state, share in states) for name in states[0][0]}
        )
        federated_f1 = macro_f1(federated, x[test], y[test])

    rows, background = test, x[rng.permutation(test)[:500]]
    by_central, by_federated = (explain(model, x[rows], background) for model in (central.model, federated))
    by_clients = np.empty_like(by_federated)
    for k in np.unique(owner[rows]):
        own_background = x[rng.permutation(test[owner[test] == k])[:500]]
        by_clients[owner[rows] == k] = explain(federated, x[rows[owner[rows] == k]], own_background)
    distances = median_cosine(by_federated, by_central), median_cosine(by_clients, by_federated)
    print(central_f1, federated_f1, *distances)


if __name__ == "__main__":
    torch.set_num_threads(1)  # a second thread only adds overhead to a network this small
    table = pd.read_csv(sys.argv[1])
    features = table.select_dtypes("number").drop(columns=["Packet_num", "Label"]).to_numpy(float)
    labels = table.Label.to_numpy()
    folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(features, labels))
    start = time.perf_counter()
    one_fold(features, labels, *folds[int(sys.argv[2])])
    print("seconds", time.perf_counter() - start)
