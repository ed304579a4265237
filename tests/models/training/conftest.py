from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import build_model, weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.models.settings import Optimizer
from fedsim.privacy.steps import PrivateSgd
from fedsim.settings.plugins import Plugin
from fedsim.tasks.classification import Classification
from fedsim.types import Rows


def odd_cnn():
    """Oblong filters, pixels that no pool covers, and channel counts that fill no vector."""
    return nn.Sequential(
        *(nn.Conv2d(3, 1, (2, 3), padding=(1, 0)), nn.Tanh(), nn.MaxPool2d(2)),
        *(nn.Conv2d(1, 37, 1, padding=(0, 2)), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(37 * 3 * 4, 1, bias=False)),
    )


def odd_mlp():
    return nn.Sequential(nn.Linear(7, 3, bias=False), nn.Tanh(), nn.Sequential(nn.Linear(3, 2)))


class Classic(nn.Module):
    """As most people write a CNN, with its layers declared out of order."""

    def __init__(self):
        super().__init__()
        self.last, self.hidden, self.rate = nn.Linear(12, 4), nn.Linear(24, 12), 0.2
        self.first, self.second, self.channels = nn.Conv2d(1, 5, 3), nn.Conv2d(5, 6, 2), nn.Dropout2d(0.3)

    def forward(self, x):
        x = functional.relu(functional.max_pool2d(self.first(x), 2))
        x = functional.max_pool2d(torch.relu(self.channels(self.second(x))), 2)
        x = functional.dropout(self.hidden(x.view(-1, 24)).tanh(), self.rate, training=self.training)
        return self.last(x)


class Looped(nn.Module):
    def __init__(self, n_features):
        super().__init__()
        self.widths = [n_features, 9, 7]
        self.layers = nn.ModuleList(nn.Linear(*each) for each in pairwise(self.widths))
        self.drop, self.act, self.head = nn.Dropout(0.25), functional.relu, nn.Sequential(nn.Linear(7, 1))

    def forward(self, x):
        x = x.reshape(len(x), -1)
        for layer in self.layers:
            x = self.drop(self.act(layer(x)))
        return self.head(x).squeeze(-1)


FAST_MODELS = {
    "classic": (Plugin(Classic), (1, 12, 12), 4, "cnn"),
    "looped": (Plugin(Looped), (2, 3), 2, "fused"),
    "wide_looped": (Plugin(Looped), (270,), 2, "dense"),
    "ehms_mlp": (Plugin("ehms_mlp"), (35,), 2, "fused"),
    "tanh_mlp": (Plugin("mlp", activation="tanh", hidden=[9, 6]), (1, 4, 4), 5, "fused"),
    "logistic": (Plugin("logistic"), (6,), 2, "fused"),
    "odd_mlp": (Plugin(odd_mlp), (7,), 2, "fused"),
    "wide_mlp": (Plugin("mlp", hidden=[12]), (300,), 2, "dense"),
    "wide_linear": (Plugin(nn.Linear, in_features=4100, out_features=3, bias=False), (4100,), 3, "dense"),
    "mnist_cnn": (Plugin("mnist_cnn"), (1, 20, 20), 10, "cnn"),
    "tanh_cnn": (Plugin("tanh_cnn"), (1, 16, 21), 4, "cnn"),
    "femnist_cnn": (Plugin("femnist_cnn"), (1, 8, 8), 7, "cnn"),
    "odd_cnn": (Plugin(odd_cnn), (3, 13, 11), 2, "cnn"),
}


@dataclass
class Problem:
    """A model, its initial weights and some random rows."""

    model: nn.Module
    task: Classification
    weights: dict
    rows: Rows
    class_weights: np.ndarray
    path: str = "plain"

    @staticmethod
    def optimizer(**settings):
        defaults = {"name": "sgd", "lr": 1, "batch_size": None, "momentum": 0, "weight_decay": 0, "decay": 1}
        return Optimizer(**defaults | settings)

    def trainer(self, mechanism=None, fast=True, custom=False, device="cpu", **settings):
        optimizer = self.optimizer(**settings)
        sgd = mechanism and PrivateSgd(**vars(mechanism), batch_size=optimizer.batch_size)
        model = NeuralModel(self.model, ModelSpec(self.task, self.rows.x.shape[1:], device, fast))
        if sgd:
            model.check_private(optimizer, sgd)
        return model.trainer(optimizer, sgd, custom)

    def fit(self, trainer, seeds=(0,), **changes):
        arguments = {"weights": self.weights, "state": {}, "rows": self.rows, "turn": 0}
        arguments["epochs"] = [np.random.default_rng(seed) for seed in seeds]
        return trainer.fit(**arguments | {"class_weights": self.class_weights} | changes)

    def gradient_sum(self, trainer, rows=None):
        rows = self.rows if rows is None else rows
        generator = np.random.default_rng(0)
        return trainer.gradient_sum(self.weights, rows, generator, class_weights=self.class_weights)

    def losses(self, model, index=slice(None)):
        """The weighted loss of each row, in torch's own terms."""
        labels = torch.tensor(self.rows.y[index])
        logits = model(torch.tensor(self.rows.x[index])).reshape(len(labels), -1)
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
        return nn.functional.cross_entropy(logits, labels, torch.tensor(self.class_weights), reduction="none")

    def without_dropout(self):
        for layer in self.model.modules():
            if isinstance(layer, nn.Dropout | nn.Dropout2d):
                layer.p = 0.0
            if isinstance(layer, Classic):
                layer.rate = 0.0
        return self


def make_problem(plugin, input_shape, classes, path="plain", rows=150):
    generator = np.random.default_rng(0)
    task = Classification(tuple(map(str, range(classes))))
    model = build_model(Plugin.of(plugin), input_shape, task, generator)
    x = generator.normal(size=(rows, *input_shape)).astype(np.float32)
    data = Rows(x, generator.integers(classes, size=rows), np.arange(rows))
    return Problem(model, task, weights_of(model), data, np.linspace(0.5, 2, classes, dtype=np.float32), path)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def problem_of():
    return make_problem


@pytest.fixture(params=FAST_MODELS)
def known(request):
    """Each model that a fast path knows."""
    return make_problem(*FAST_MODELS[request.param])


@pytest.fixture(params=["plain", "fused", "dense", "cnn"])
def on_each_path(request):
    """A problem without dropout, and whether to ask for a fast path."""
    name = {"plain": "tanh_cnn", "fused": "ehms_mlp", "dense": "wide_mlp", "cnn": "tanh_cnn"}[request.param]
    return make_problem(*FAST_MODELS[name], rows=40).without_dropout(), request.param != "plain"


@pytest.fixture
def flat():
    return lambda arrays: np.concatenate([np.ravel(array) for array in arrays.values()])


@pytest.fixture
def assert_close():
    def check(found, expected, tolerance=2e-4):
        assert list(found) == list(expected)
        for name, array in expected.items():
            assert found[name].dtype == array.dtype
            margin = tolerance * np.abs(array).max() + 1e-9
            np.testing.assert_allclose(found[name], array, rtol=0, atol=margin, equal_nan=False, err_msg=name)

    return check
