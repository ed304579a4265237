"""Models and client options that must keep the fast paths. Each measure gives seconds by side."""

import tempfile
import time

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import build_model, weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.tasks.classification import Classification
from fedsim.types import Rows

EHMS = "+experiment=ehms_nonuni folds=1 patience=null rounds=30 central_epochs=0 alone=false explain=none"
OPTIONS = (
    *("strategy=scaffold", "strategy=fednova", "attack=sign_flip", "attack=label_flip", "compression=topk"),
    *("compression=quantize", "personal=finetune", "personal=fedper", "personal=ditto"),
)


class Cnn(nn.Module):
    """`mnist_cnn`, as a class."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.drop = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5), nn.Dropout2d()
        self.fc1, self.fc2 = nn.Linear(320, 50), nn.Linear(50, 10)

    def forward(self, x):
        x = functional.relu(functional.max_pool2d(self.conv1(x), 2))
        x = functional.relu(functional.max_pool2d(self.drop(self.conv2(x)), 2))
        x = functional.relu(self.fc1(x.view(-1, 320)))
        return self.fc2(functional.dropout(x, training=self.training))


def training_seconds(words):
    """Of the federated model and any personal ones, with their scores."""
    with tempfile.TemporaryDirectory() as output:
        run = fedsim.run(fedsim.compose([*words.split(), f"output={output}", "report=false"]))
    return sum(run.summary["timings"].get(kind, 0) for kind in ("federated", "personal"))


def in_turns(sides, repeats):
    """A first turn, which may compile, is left out."""
    turns = [{side: training_seconds(words) for side, words in sides.items()} for _ in range(repeats + 1)]
    return {side: [turn[side] for turn in turns[1:]] for side in sides}


def measure_class(repeats=3):
    mnist = "dataset=mnist rounds=1 central_epochs=0 explain=none"
    return in_turns({"fedsim": f"{mnist} model._target_=fast_paths.Cnn", "a Sequential": mnist}, repeats)


def measure_options(repeats=3):
    return in_turns({f"fedsim, {each}": f"{EHMS} {each}" for each in OPTIONS} | {"FedAvg": EHMS}, repeats)


def measure_wide(repeats=5, count=3000, batch=10):
    """One step of SGD on McMahan et al.'s 784-200-200-10 network, on one core."""
    draws, task = np.random.default_rng(0), Classification(tuple("0123456789"))
    rows = Rows(draws.random((count, 784), np.float32), draws.integers(10, size=count), np.arange(count))
    model = build_model(fedsim.Plugin("mlp", hidden=[200, 200], dropout=0), (784,), task, draws)
    settings = fedsim.Optimizer(name="sgd", lr=0.05, batch_size=batch, momentum=0, weight_decay=0, decay=1)
    trainer, start = NeuralModel(model, ModelSpec(task, (784,))).trainer(settings), weights_of(model)
    x, y = torch.from_numpy(rows.x), torch.from_numpy(rows.y)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def plain():
        for part in torch.randperm(count).split(batch):
            optimizer.zero_grad()
            functional.cross_entropy(model(x[part]), y[part]).backward()
            optimizer.step()

    sides = {
        "fedsim": lambda: trainer.fit(start, {}, rows, [draws], turn=0, class_weights=None),
        "PyTorch": plain,
    }
    seconds = {side: [] for side in sides}
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for _ in range(repeats + 1):
            for side, train in sides.items():
                began = time.perf_counter()
                train()
                seconds[side].append((time.perf_counter() - began) * batch / count)
    return {side: times[1:] for side, times in seconds.items()}
