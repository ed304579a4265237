import copy
import os
import subprocess
import sys
from itertools import product

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim.models.neural.kernels import chunked as dense
from fedsim.models.neural.kernels import compilation, convolutions
from fedsim.models.neural.kernels.dropout import draw_mask
from fedsim.models.neural.kernels.layers import read_layers
from fedsim.privacy.mechanism import Mechanism
from fedsim.runtime.threads import spread
from fedsim.tasks import cross_entropy
from fedsim.types import Rows

ADAM = {"name": "adam", "lr": 1e-3, "batch_size": 140, "weight_decay": 1e-2, "decay": 0.5}
ADAMW = ADAM | {"name": "adamw", "weight_decay": 5.0}
MOMENTUM = {"lr": 0.05, "batch_size": 37, "momentum": 0.8, "weight_decay": 1e-2}
GAUSSIAN = Mechanism("gaussian", 0.3, 0.2)
LAPLACE = Mechanism("laplace", 2.0, 0.1)


def test_each_model_takes_its_path_unless_told_not_to(known):
    assert known.trainer().path == known.trainer(GAUSSIAN).path == known.path
    assert known.trainer(fast=False).path == known.trainer(custom=True).path == "plain"


@pytest.mark.parametrize(
    ("mechanism", "settings"), [(None, ADAM), (None, MOMENTUM), (GAUSSIAN, ADAM), (LAPLACE, MOMENTUM)]
)
def test_steps_equal_the_plain_path(known, mechanism, settings, flat):
    known.without_dropout()
    fast, plain = (
        known.fit(known.trainer(mechanism, fast, **settings), turn=1, proximal_mu=2.0)
        for fast in (True, False)
    )
    assert list(fast.weights) == list(plain.weights)
    moved = np.linalg.norm(flat(plain.weights) - flat(known.weights))
    assert np.linalg.norm(flat(fast.weights) - flat(plain.weights)) < 2e-3 * moved
    assert (fast.steps, fast.loss) == (plain.steps, pytest.approx(plain.loss, rel=1e-4))


@pytest.mark.parametrize(("known", "batch_size"), [("ehms_mlp", 64), ("wide_mlp", 16)], indirect=["known"])
def test_adamw_in_the_kernels_equals_the_plain_path(known, batch_size, flat):
    test_steps_equal_the_plain_path(known, None, ADAMW | {"batch_size": batch_size}, flat)


def test_probabilities_equal_the_plain_path_for_any_number_of_workers(known):
    x = np.tile(known.rows.x, (8, *[1] * (known.rows.x.ndim - 1)))
    one, three = (known.trainer().outputs(known.weights, x, workers) for workers in (1, 3))
    np.testing.assert_array_equal(one, three)
    np.testing.assert_allclose(one, known.trainer(fast=False).outputs(known.weights, x, 1), atol=1e-5)


@pytest.mark.parametrize("mechanism", [None, GAUSSIAN])
def test_threads_and_copies_give_the_same_bits(known, mechanism, flat):
    trainer = known.trainer(mechanism, **MOMENTUM)
    expected = [flat(known.fit(trainer, [seed]).weights) for seed in range(4)]
    shipped = cloudpickle.loads(cloudpickle.dumps(trainer))
    np.testing.assert_array_equal(
        spread(lambda seed: flat(known.fit(shipped, [seed]).weights), range(4), 3), expected
    )


@pytest.mark.parametrize("mechanism", [None, Mechanism("gaussian")])
def test_the_gradient_under_dropout_is_the_slope_of_the_loss(known, mechanism):
    trainer = known.trainer(mechanism)
    stepped = known.fit(trainer).weights
    gradient = {name: array - stepped[name] for name, array in known.weights.items()}
    length = np.sqrt(sum((array**2).sum() for array in gradient.values()))
    up, down = (
        known.fit(
            trainer,
            weights={name: each + shift / length * gradient[name] for name, each in known.weights.items()},
        )
        for shift in (3e-3, -3e-3)
    )
    assert (up.loss - down.loss) / 6e-3 == pytest.approx(length, rel=0.02)


@pytest.mark.parametrize("mechanism", [None, GAUSSIAN])
@pytest.mark.parametrize("known", ["classic", "wide_looped", "mnist_cnn"], indirect=True)
def test_autograd_gives_the_same_sum_when_handed_the_masks(known, mechanism, assert_close, monkeypatch):
    known.rows, drawn = known.rows[:30], []

    def record(masks, shape, rate):
        drawn.append((draw_mask(masks, shape, rate), rate))
        return drawn[-1][0]

    def replay(x, p=0.5, training=True, inplace=False):
        mask, rate = masks_of_row.pop(0)
        assert rate == p
        return x * torch.from_numpy(mask).reshape(1, -1, *[1] * (x.ndim - 2))

    for module in (dense, convolutions):
        monkeypatch.setattr(module, "draw_mask", record)
    found = known.gradient_sum(known.trainer(mechanism))
    assert len(drawn) == 2
    for name in ("dropout", "dropout2d"):
        monkeypatch.setattr(functional, name, replay)
    by_row = []
    for row in range(len(known.rows)):
        masks_of_row = [(mask[row], rate) for mask, rate in drawn]
        gradients = torch.autograd.grad(known.losses(known.model.train(), [row]), [*known.model.parameters()])
        norm = torch.cat([each.ravel() for each in gradients]).norm().item()
        factor = min(1, mechanism.clip / norm) if mechanism else 1
        by_row.append([factor * each.numpy() for each in gradients])
    sums = (np.sum(each, axis=0) for each in zip(*by_row, strict=True))
    assert_close(found, dict(zip(known.weights, sums, strict=True)), 1e-4)


@pytest.mark.parametrize("mechanism", [None, Mechanism("gaussian", 0.3)])
@pytest.mark.parametrize("known", ["looped", "ehms_mlp"], indirect=True)
def test_the_fused_kernels_mean_step_under_dropout_is_the_plain_paths(known, mechanism, flat):
    known.rows = known.rows[np.arange(40_000) % 2]
    fast, plain = (flat(known.fit(known.trainer(mechanism, fast)).weights) for fast in (True, False))
    undropped = flat(known.fit(known.without_dropout().trainer(mechanism)).weights)
    assert np.linalg.norm(fast - plain) < 0.15 * np.linalg.norm(undropped - plain)


@pytest.mark.parametrize(
    ("path", "mechanism"),
    [*product(["fused", "dense", "cnn"], [None, Mechanism("gaussian")]), ("wide", None)],
)
def test_dropout_is_independent_by_row_and_unit_and_keeps_the_mean(problem_of, path, mechanism):
    units, rows, rate = 250, 400, 0.3
    inputs = 300 if path in ("dense", "wide") else 2

    def factory():
        first = [nn.Linear(inputs, units), nn.ReLU(), nn.Dropout(rate)]
        if path == "cnn":
            first = [nn.Conv2d(1, units, 1), nn.Dropout2d(rate), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*first, nn.Linear(units, 1, bias=False))

    problem = problem_of(factory, (1, 2, 2) if path == "cnn" else (inputs,), 2, rows=rows)
    first, bias, last = problem.weights
    problem.weights[first][:], problem.weights[bias][:], problem.weights[last][:] = 0, 1, 0
    problem.rows.y[:] = 1
    lr = 1e-7  # So small that the outputs stay at 0 through all steps.
    trainer = problem.trainer(mechanism, lr=lr, batch_size=16 if path == "wide" else None)
    # Every row's slope is -1/2, so the last layer's step is half the mean of each unit's masks.
    fits = [problem.fit(trainer, [seed], class_weights=None) for seed in (0, 1)]
    means = [2 * fit.weights[last][0] / (lr * fit.steps) for fit in fits]
    assert trainer.path == path
    assert means[0].mean() == pytest.approx(1, abs=0.01)
    assert means[0].std() == pytest.approx(np.sqrt(rate / (1 - rate) / rows), rel=0.15)
    assert abs(np.corrcoef(means)[0, 1]) < 0.2


def test_the_kernels_tanh_is_exact_to_float32(problem_of):
    problem = problem_of(lambda: nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1)), (1,), 2)
    weights = {name: np.full_like(array, name == "0.weight") for name, array in problem.weights.items()}
    for x in np.float32([-1e30, -9.5, -4, -1e-6, 0, 0.3, 2, 7, 8.9, 50]):
        row = Rows(np.array([[x]]), np.array([1]), np.array([0]))
        fit = problem.fit(problem.trainer(), weights=weights, rows=row, class_weights=None)
        assert 2 * fit.weights["2.weight"].item() == pytest.approx(np.tanh(x), rel=5e-7)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def frozen():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
    model[0].bias.requires_grad = False
    return model


def used_twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.ReLU(), layer, nn.ReLU(), nn.Linear(4, 1))


def hooked():
    layer = nn.Linear(4, 1)
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


def cnn(convolution, *after):
    layers = nn.Sequential(convolution, *after, nn.Flatten())
    return nn.Sequential(*layers, nn.Linear(layers(torch.zeros(1, 1, 8, 8)).shape[1], 1))


@pytest.mark.parametrize(
    "factory",
    [
        frozen,
        used_twice,
        hooked,
        lambda: Doubled(4, 1),
        lambda: nn.Sequential(nn.Linear(4, 1), nn.Tanh()),
        lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 1)),
        lambda: nn.Sequential(nn.Linear(4, 3), nn.GELU(), nn.Linear(3, 1)),
        lambda: nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.Tanh(), nn.Linear(3, 1)),
    ],
)
def test_unknown_dense_models_take_the_plain_path(problem_of, factory):
    assert problem_of(factory, (4,), 2).trainer().path == "plain"


@pytest.mark.parametrize(
    "layers",
    [
        (nn.Conv2d(1, 2, 3), nn.ReLU()),
        (nn.Conv2d(1, 2, 3, stride=2), nn.ReLU(), nn.MaxPool2d(2)),
        (nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"), nn.ReLU(), nn.MaxPool2d(2)),
        (nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2, stride=1)),
        (nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)),
        (nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2)),
        (nn.Conv2d(1, 2, 3), nn.ReLU(), nn.AvgPool2d(2)),
    ],
)
def test_unknown_convolutions_take_the_plain_path(problem_of, layers):
    assert problem_of(lambda: cnn(*copy.deepcopy(layers)), (1, 8, 8), 2).trainer().path == "plain"


def test_rows_that_do_not_fit_never_reach_a_kernel(known):
    rows = known.rows
    with pytest.raises(ValueError):
        known.fit(known.trainer(), rows=Rows(np.concatenate([rows.x, rows.x], axis=1), rows.y, rows.ids))
    with pytest.raises((ValueError, IndexError)):
        known.fit(known.trainer(), rows=Rows(rows.x, rows.y + 10, rows.ids), class_weights=None)


def test_kernels_compile_where_no_cache_can_be_written():
    # As in a read-only folder with a read-only home.
    code = (
        "from numba.core import caching; caching.CacheImpl._locator_classes = []\n"
        "import fedsim.models.neural.shap.dense_kernel\n"
        "from fedsim.models.neural.kernels import conv_kernels, mlp_kernel\n"
        "from fedsim.models.neural.kernels.compilation import kernel; print(kernel(lambda x: x + 1)(2))"
    )
    result = subprocess.run([sys.executable, "-"], input=code, capture_output=True, text=True, env=os.environ)
    assert result.stdout.strip() == "3", result.stderr


def test_a_change_in_what_a_kernel_inlines_is_not_served_from_the_cache(tmp_path, monkeypatch):
    def cached_as():
        compilation._helpers_digest.cache_clear()
        return compilation.kernel(lambda x: x).py_func.__qualname__

    before = cached_as()
    assert cached_as() == before
    (tmp_path / "changed.py").write_text("changed")
    monkeypatch.setattr(cross_entropy, "__file__", tmp_path / "changed.py")
    assert cached_as() != before
    compilation._helpers_digest.cache_clear()


@pytest.mark.parametrize("name", ["neural/kernels/mlp_passes.py", "neural/kernels/lanes.py", "own/helper.py"])
def test_a_kernel_is_keyed_on_the_shared_helpers_and_on_its_own_folder(name, tmp_path, monkeypatch):
    for file in ("neural/kernels/compilation.py", "own/kernel.py", name):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("x = 1")
    monkeypatch.setattr(compilation, "__file__", tmp_path / "neural/kernels/compilation.py")
    before = compilation._helpers_digest.__wrapped__(tmp_path / "own")
    (tmp_path / name).write_text("x = 2")
    assert compilation._helpers_digest.__wrapped__(tmp_path / "own") != before


@pytest.mark.parametrize("channels", [3, 12, 20, 37, 70])
@pytest.mark.parametrize("size", [(4, 4), (8, 12), (6, 8)], ids=["1 pool", "15 pools", "6 pools"])
def test_every_width_of_a_block_of_channels_convolves_as_torch_does(channels, size):
    torch.manual_seed(0)
    features = nn.Sequential(nn.Conv2d(2, channels, 3), nn.MaxPool2d(2), nn.ReLU())
    x = torch.randn(3, 2, *size)
    expected = features(x).detach().permute(0, 2, 3, 1).flatten(1)
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(expected.shape[1], 2))
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    first = read_layers(model, (2, *size), has_softmax=True).layers[:1]
    found = convolutions.Convolutions(first, weights, (2, *size), 3, learning=False).forward(x.numpy(), None)
    np.testing.assert_allclose(found, expected, atol=1e-5)
