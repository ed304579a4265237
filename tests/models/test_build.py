import numpy as np
import pytest
from torch import nn

from fedsim.errors import SettingsError
from fedsim.models.neural.build import build_model, load_weights, trainable, weights_of
from fedsim.settings.families import check_arguments, check_input
from fedsim.settings.plugins import Plugin
from fedsim.tasks.classification import Classification


def build(plugin, input_shape=(4,), classes=3, seed=0):
    if (plugin := Plugin.of(plugin)).is_built_in("model"):
        check_arguments(plugin)
        check_input(plugin, input_shape)
    return build_model(plugin, input_shape, Classification(("",) * classes), np.random.default_rng(seed))


@pytest.mark.parametrize(
    ("name", "input_shape", "classes", "parameters"),
    [
        ("ehms_mlp", (35,), 2, 36 * 40 + 41 * 40 + 41 * 20 + 21 * 10 + 3 * 110 + 11),
        ("mlp", (1, 8, 8), 10, 65 * 64 + 65 * 32 + 33 * 10),
        ("logistic", (30,), 2, 31),
        ("mnist_cnn", (1, 28, 28), 10, 21_840),
        ("tanh_cnn", (1, 28, 28), 10, 21_840),
        ("femnist_cnn", (1, 28, 28), 62, 50 * 32 + 289 * 64 + 3137 * 62),
        ("scattering", (1, 28, 28), 10, 81 * 7 * 7 * 10),
    ],
)
def test_the_models_have_the_published_sizes(name, input_shape, classes, parameters):
    assert sum(each.size for each in weights_of(build(name, input_shape, classes)).values()) == parameters


def test_the_initial_weights_follow_the_generator():
    first, again, other = (weights_of(build("mlp", seed=seed))["0.weight"] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_factory_gets_the_sizes_that_it_names():
    model = build(lambda n_features, n_classes: nn.Linear(n_features, n_classes), classes=2)
    assert model.weight.shape == (2, 4)


@pytest.mark.parametrize(
    ("plugin", "input_shape", "message"),
    [
        ("mnist_cnn", (1, 8, 8), "at least 16 x 16.*model=mlp"),
        ("femnist_cnn", (30,), "takes images"),
        ("scattering", (30,), "takes images"),
        (Plugin("scattering", channels=20), (1, 8, 8), "model.channels"),
        (Plugin("scattering", normalise="L2"), (1, 8, 8), "model.normalise"),
        (Plugin("scattering", std=0), (1, 8, 8), "model.std"),
        ("whitened", (3, 64, 64), "at most 4,096 values.*model=scattering"),
        (Plugin("whitened", components=501), (1, 8, 8), "model.components"),
        (Plugin("mlp", hidden=64), (4,), "list of layer widths"),
        (Plugin("mlp", hidden=[8, 0]), (4,), "model.hidden"),
        (Plugin("mlp", dropout=1), (4,), "model.dropout"),
        (Plugin("mlp", activation="tahn"), (4,), "Did you mean 'tanh'"),
        (nn.Linear(4, 3), (4,), "already built"),
        (lambda: "text", (4,), "made a str"),
        (lambda: nn.Linear(5, 3), (4,), r"rows of the shape \(4,\)"),
        (lambda: nn.Linear(4, 1), (4,), "must return 3 outputs"),
        (lambda: nn.RNN(4, 3), (4,), "returned a tuple"),
        (lambda: nn.Linear(4, 3).requires_grad_(False), (4,), "no trainable"),
    ],
)
def test_an_unusable_model_gets_a_message(plugin, input_shape, message):
    with pytest.raises(SettingsError, match=message):
        build(plugin, input_shape)


def test_weights_are_copies_and_load_back():
    model, other = build("mlp"), build("mlp", seed=1)
    weights = weights_of(other)
    load_weights(model, weights)
    weights["0.bias"] += 1
    np.testing.assert_equal(weights_of(model), weights_of(other))
    assert not np.array_equal(weights_of(model)["0.bias"], weights["0.bias"])


def test_weights_of_another_model_get_a_message():
    with pytest.raises(SettingsError, match=r"'0.weight' has the shape \(3, 5\) and not \(3, 4\)"):
        load_weights(build("logistic"), weights_of(build("logistic", (5,))))


def test_tied_weights_have_one_name():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    assert list(trainable(model)) == ["0.weight"]
