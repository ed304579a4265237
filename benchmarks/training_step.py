"""One training step of the EHMS network: fedsim beside a plain PyTorch loop, on one core.

Both take Adam steps on batches of 256 of the same random rows, with dropout and a weighted positive class.
"""

import math
import time

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn

import fedsim
from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import build_model, weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.tasks.classification import Classification
from fedsim.types import Rows

ROWS, FEATURES, BATCH, EPOCHS = 11_750, 35, 256, 10
TASK = Classification(("normal", "attack"))
ADAM = {"lr": 1e-3, "weight_decay": 1e-4}


def fedsim_epochs(model, rows, class_weights):
    optimizer = fedsim.Optimizer(name="adam", batch_size=BATCH, momentum=0, decay=1, **ADAM)
    trainer = NeuralModel(model, ModelSpec(TASK, (FEATURES,))).trainer(optimizer)
    weights, state, generator = weights_of(model), {}, np.random.default_rng(0)

    def train():
        nonlocal weights, state
        epochs = generator.spawn(EPOCHS)
        weights, state, _, _ = trainer.fit(weights, state, rows, epochs, turn=0, class_weights=class_weights)

    return train


def pytorch_epochs(model, rows, class_weights):
    """Tensors are indexed directly: a DataLoader would make this peer slower."""
    x, y = torch.from_numpy(rows.x), torch.from_numpy(rows.y).float()
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(class_weights[1]))

    def train():
        for _ in range(EPOCHS):
            for batch in torch.randperm(ROWS).split(BATCH):
                optimizer.zero_grad()
                criterion(model(x[batch]).squeeze(1), y[batch]).backward()
                optimizer.step()

    return train


def measure(repeats: int = 7) -> dict[str, list[float]]:
    """Wall-clock seconds for one step, by side. A first pass, which may compile, is left out."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(ROWS, FEATURES)).astype(np.float32)
    rows = Rows(x, (x[:, 0] + x[:, 1] * x[:, 2] > 1.5).astype(np.int64), np.arange(ROWS))
    model = build_model(fedsim.Plugin("ehms_mlp"), (FEATURES,), TASK, generator)
    problem = model, rows, TASK.balanced_weights(rows.y)
    sides = {"fedsim": fedsim_epochs(*problem), "pytorch": pytorch_epochs(*problem)}
    seconds = {side: [] for side in sides}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for _ in range(repeats + 1):
            for side, train in sides.items():
                start = time.perf_counter()
                train()
                seconds[side].append((time.perf_counter() - start) / (EPOCHS * math.ceil(ROWS / BATCH)))
    torch.set_num_threads(threads)
    return {side: times[1:] for side, times in seconds.items()}
