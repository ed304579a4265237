import itertools
import math
import random
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fedsim import FedsimError, shap_values
from fedsim.models.neural.architectures.mlp import ehms_mlp, logistic, mlp
from fedsim.models.neural.inference import Readout
from fedsim.models.neural.shap.expected_gradients import dense_layers, expected_gradients
from fedsim.models.neural.shap.library import library_values
from fedsim.models.neural.shap.paths import Paths
from fedsim.stats.agreement import median_distance
from fedsim.tasks.classification import Classification

rng = np.random.default_rng


def seeded(model):
    generator = torch.Generator().manual_seed(0)
    for each in model.parameters():
        each.data = (torch.randn(each.shape, generator=generator) / each.shape[-1] ** 0.5).to(each.dtype)
    return model


def data(*shape, rows=12, background=20):
    both = rng(0).normal(size=(rows + background, *shape)).astype(np.float32)
    return both[:rows], both[rows:]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def pairwise(x):
    """With no interaction of more than two features, expected gradients equal Shapley values."""
    return x[:, 0] * x[:, 1] - 2 * x[:, 1] * x[:, 2] + torch.sin(x[:, 3]) + x[:, 0] ** 2


def exact_shapley(rows, background):
    def worth(present):
        mixed = np.where(np.isin(range(4), present), rows[:, None], background[None])
        return pairwise(torch.tensor(mixed.reshape(-1, 4))).numpy().reshape(len(rows), -1).mean(axis=1)

    values = np.zeros(rows.shape)
    for order in itertools.permutations(range(4)):
        for place, feature in enumerate(order):
            values[:, feature] += worth(order[: place + 1]) - worth(order[:place])
    return values / math.factorial(4)


def test_equals_exact_shapley_values():
    rows, background = data(4)
    found = shap_values(Function(pairwise), rows, background, samples=5000)
    np.testing.assert_allclose(found.values, exact_shapley(rows, background), atol=0.01)
    np.testing.assert_allclose(found.values.sum(axis=1) + found.base_value, found.output, atol=0.01)


@pytest.mark.parametrize(("method", "samples"), [("gradient", 1000), ("kernel", 20), ("permutation", 20)])
def test_shaps_explainers_agree_with_ours_and_leave_no_trace(method, samples):
    rows, background = data(4, rows=5)
    model, before = Function(pairwise), np.random.get_state()[1].copy()
    runs = [library_values(method, model, rows, np.zeros(5, int), background, samples, rng(1)) for _ in "ab"]
    assert median_distance(runs[0].values, shap_values(model, rows, background).values) < 0.01
    np.testing.assert_array_equal(runs[0].values, runs[1].values)
    np.testing.assert_array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize("samples", [20, 33, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_linear_model_is_exact_once_every_background_row_is_used(samples, dtype):
    rows, background = data(5)
    model = seeded(nn.Linear(5, 1, dtype=dtype))
    expected = (rows - background.astype(float).mean(axis=0)) * model.weight.detach().numpy()
    found = shap_values(model, torch.tensor(rows), background, samples)
    np.testing.assert_allclose(found.values, expected, atol=1e-5 if dtype == torch.float32 else 1e-12)


def test_fewer_samples_than_background_rows_favour_no_row_and_no_place():
    points = Paths(np.arange(10), 3, rng(0)).points(rng(1).normal(size=(6000, 2)))
    np.testing.assert_allclose(np.bincount(points.start.ravel()) / points.start.size, 0.1, atol=0.01)
    np.testing.assert_allclose(np.quantile(points.along, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.02)


@pytest.mark.parametrize("samples", [7, 600])
@pytest.mark.parametrize(
    ("model", "shape", "classes"),
    [
        (ehms_mlp((9,), 1), (9,), 2),
        (mlp((1, 3, 3), 4), (1, 3, 3), 4),
        (mlp((9,), 3, (11, 5), activation="tanh"), (9,), 3),
        (nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 1)), (3,), 2),
        (logistic((1,), 2), (1,), 2),
        (nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(5, 1), nn.ReLU(), nn.Linear(1, 3)), (3,), 3),
    ],
)
def test_the_fast_path_equals_the_plain_one(model, shape, classes, samples):
    rows, background = data(*shape)
    task = Classification(("",) * classes)
    module, targets = (
        nn.Sequential(seeded(model), Readout(task)),
        task.explained_index(np.arange(12) % classes),
    )
    assert dense_layers(module, shape)
    fast, plain = (
        expected_gradients(module, rows, targets, background, samples, rng(0), fast=each).values
        for each in (True, False)
    )
    assert np.abs(plain).max() > 0
    np.testing.assert_allclose(fast, plain, atol=1e-3 * np.abs(plain).max())


def test_a_hooked_model_is_explained_with_its_hook():
    rows, background = data(3)
    model = seeded(mlp((3,), 1))
    single = shap_values(model, rows, background).values
    model[-1].register_forward_hook(lambda module, inputs, output: 2 * output)
    np.testing.assert_allclose(shap_values(model, rows, background).values, 2 * single, atol=1e-3)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_a_row_depends_on_neither_workers_nor_neighbours(activation):
    rows, background = data(6, rows=50)
    model = seeded(mlp((6,), 1, activation=activation))
    one = shap_values(model, rows, background).values
    np.testing.assert_array_equal(shap_values(model, rows, background, workers=3).values, one)
    np.testing.assert_allclose(shap_values(model, rows[::-7], background).values, one[::-7], atol=1e-6)
    assert not np.array_equal(shap_values(model, rows, background, seed=1).values, one)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_image_model_comes_back_as_it_was(mode):
    layers = [nn.ReLU(inplace=True), nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten()]
    model = seeded(nn.Sequential(*layers, nn.Linear(8, 3)))
    model[3].eval()
    model[1].weight.requires_grad_(False)
    rows, background = data(1, 4, 4)
    before = torch.get_rng_state(), random.getstate(), [each.training for each in model.modules()]
    with mode():
        found = shap_values(model, rows, background)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (random.getstate(), [each.training for each in model.modules()]) == before[1:]
    assert all(each.grad is None for each in model.parameters())
    assert not model[1].weight.requires_grad and model[2].num_batches_tracked == 0
    logits = model.eval()(torch.tensor(rows)).detach().numpy()
    np.testing.assert_array_equal(found.output_index, logits.argmax(axis=1))
    np.testing.assert_allclose(found.values.sum(axis=(1, 2, 3)) + found.base_value, logits.max(1), atol=0.02)


def test_batches_are_bounded():
    sizes = []
    model = Function(lambda x: sizes.append(len(x)) or x.sum(dim=1))
    shap_values(model, *data(2, rows=2), samples=20_000)
    assert max(sizes) <= 2048


def test_frames_are_matched_by_column_and_an_output_can_be_named():
    rows, background = (pd.DataFrame(each, columns=list("abc")) for each in data(3))
    model = seeded(nn.Linear(3, 2))
    found = shap_values(model, rows, background[list("cab")], output=1)
    expected = (rows - background.mean()) * model.weight[1].detach().numpy()
    np.testing.assert_allclose(found.values, expected, atol=1e-5)
    assert isinstance(found.base_value, float)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": print}, "torch.nn.Module"),
        ({"model": nn.Linear(4, 1)}, "fails on rows"),
        ({"model": Function(lambda x: x.detach().sum(1))}, "no gradient"),
        ({"model": Function(lambda x: (x, x))}, "not tuple"),
        ({"model": Function(lambda x: x.sum(1) * np.inf)}, "not finite"),
        ({"rows": np.ones(3)}, "single row"),
        ({"rows": [["a", "b", "c"]]}, "numbers only"),
        ({"rows": [[1, 2, 3], [1, np.nan, 3]]}, "in row 1"),
        ({"background": np.ones((0, 3))}, "at least one"),
        ({"background": np.ones((2, 4))}, "same columns"),
        ({"samples": 0}, "samples must"),
        ({"output": 1}, "from 0 to 0"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"model": nn.Linear(3, 1), "rows": np.ones((2, 3)), "background": np.zeros((2, 3))}
    with pytest.raises(FedsimError, match=message):
        shap_values(**arguments | change)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_values():
    rows, background = data(5)
    model = seeded(mlp((5,), 1))
    on_cpu = shap_values(model, rows, background).values
    np.testing.assert_allclose(shap_values(model.cuda(), rows, background).values, on_cpu, atol=1e-3)


def test_shaps_gradient_explainer_keeps_the_modes_that_cudnn_needs(monkeypatch):
    modes = set()
    model = torch.nn.Linear(2, 1).train()
    model.register_forward_pre_hook(lambda layer, _: modes.add(layer.training))
    # On a GPU, `evaluating` leaves an RNN in training mode.
    monkeypatch.setattr("fedsim.models.neural.shap.library.evaluating", nullcontext)
    rows = np.eye(2, dtype=np.float32)
    library_values("gradient", model, rows, np.zeros(2, int), rows, 4, np.random.default_rng(0))
    assert modes == {True}
