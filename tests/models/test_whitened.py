"""The whitened scattering model: its drawings, its two releases, and its stored weights."""

import math

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import fedsim
from fedsim import Plugin, Privacy
from fedsim.clients.centring import WhiteningSums, whiten
from fedsim.clients.local_data import LocalData
from fedsim.clients.protocol import Clients
from fedsim.clients.query import Released
from fedsim.models.neural.architectures import whitened
from fedsim.models.neural.architectures.drawings import DRAWINGS
from fedsim.privacy.plan import PrivacyPlan, SideBudget
from fedsim.store.records import read_weights
from fedsim.types import Rows


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSIM_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setattr(whitened, "_DRAWINGS", 1000)
        yield


def total(x, **asked):
    rows = Rows(np.asarray(x, np.float32), np.zeros(len(x), int), np.arange(len(x)))
    query = WhiteningSums(rows.x.shape[1], **asked)
    return query.run(LocalData(0, 0, 0, rows, rows), None), query.sensitivity()


@pytest.mark.parametrize("kind", DRAWINGS)
def test_drawings_are_different_images_on_a_dark_ground(kind):
    images = DRAWINGS[kind](50, 20, 28, np.random.default_rng(0))
    assert images.shape == (50, 20, 28) and images.min() == 0 and images.max() <= 1
    assert np.median(images[:, 0, 0]) == 0 and images[:, 5:15, 9:19].mean(axis=(1, 2)).min() > 0.05
    assert len(np.unique(images.reshape(50, -1), axis=0)) == 50


def test_the_axes_are_scikit_learns_principal_components():
    features = np.random.default_rng(0).normal(size=(2000, 6)) * [9, 6, 4, 3, 2, 1] + 5
    origin, *axes = whitened._principal_axes(features)
    pca = PCA().fit(features)
    expected = pca.transform(features) / pca.explained_variance_**0.3
    np.testing.assert_allclose(np.abs((features - origin) @ np.transpose(axes)), np.abs(expected), atol=5e-3)


@pytest.mark.parametrize("asked", [{}, {"centre": np.zeros(4)}])
def test_one_row_moves_the_moments_up_to_their_bounds_and_no_further(asked):
    extremes = 1e6 * np.array([[1, 1, 1, 1], [-1, -1, -1, -1], [1, -1, 1, -1], [1, 0, 0, 0], [0, 0, 0, 0]])
    others = np.random.default_rng(0).normal(size=(5, 4))
    found = [total([row, *others], **asked) for row in [*extremes, np.full(4, np.nan)]]
    moves = np.array([(first - second).ravel() for first, _ in found for second, _ in found])
    l2, l1 = found[0][1]
    assert np.linalg.norm(moves, axis=1).max() == pytest.approx(l2, rel=1e-5)
    assert np.abs(moves).sum(axis=1).max() <= l1 * (1 + 1e-5)


@pytest.mark.parametrize(("mechanism", "order"), [("gaussian", 2), ("laplace", 1)])
@pytest.mark.parametrize("asked", [{}, {"centre": np.zeros(4)}])
def test_the_noise_under_zero_out_covers_a_whole_row(asked, mechanism, order):
    settings = Privacy(mechanism=mechanism, epsilon=1, trust="central", neighbours="zero_out")
    plan = PrivacyPlan(
        settings=settings,
        side={"centring": SideBudget(2, 1, WhiteningSums.zeroed[mechanism])},
        side_multipliers={"centring": 1.0},
    )
    part, bounds = total(np.full((1, 4), 1e6), **asked)
    assert np.linalg.norm(part.ravel(), order) <= plan.side_release("centring", *bounds, 1).server_noise.scale


def test_whitening_levels_the_strong_directions_unless_noise_hides_them():
    x = np.random.default_rng(0).normal(size=(4000, 40)) * [8, 5, *[1] * 38] + 2
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    centre, matrix = whiten(40, lambda query: Released(total(x, centre=query.centre)[0], 0.0), len(x))
    np.testing.assert_allclose(centre, x.mean(axis=0), atol=1e-6)
    directions = (x - centre) / np.linalg.norm(x - centre, axis=1, keepdims=True)
    variances = np.linalg.svd(directions @ matrix, compute_uv=False) ** 2 / len(x)
    np.testing.assert_allclose(variances[:2], 2 / 40, rtol=1e-3)
    _, hidden = whiten(40, lambda query: Released(total(x, centre=query.centre)[0], len(x)), len(x))
    np.testing.assert_allclose(hidden, np.eye(40), atol=1e-6)


def test_a_private_run_pays_for_its_moments_and_stores_them(study, cache, monkeypatch):
    errors, release = [], Clients.sum

    def watched(clients, query, encoding=None):
        noised, stated = release(clients, query, encoding)
        if not clients.terms.plan.enabled:
            return Released(noised, stated)
        # The true moments are symmetric, so what is not is noise.
        errors.append(
            (noised - noised.T)[np.triu_indices(60, 1)].std() / math.sqrt(2) if noised.ndim > 1 else 0
        )
        return Released(noised, stated)

    monkeypatch.setattr(Clients, "sum", watched)
    digits = load_digits()
    data = fedsim.Arrays(digits.images / 16, digits.target)
    settings = {"dataset": data, "model": Plugin("whitened", components=60), "clients": 4}
    run = study(**settings, privacy=Privacy(epsilon=8), rounds="auto", central_epochs=1)
    paid = run.privacy["side_releases"]["centring"]
    assert len(errors) == paid["count"] == 2 and run.privacy["epsilon_spent"] <= 8
    assert errors[1] == pytest.approx(paid["noise_multiplier"] * math.sqrt(2) * math.sqrt(4), rel=0.05)
    assert run.scores.accuracy.min() > 0.8

    monkeypatch.setattr(whitened, "_drawn_features", None)  # Opening a run must not draw again.
    for name in ("MF", "MC"):
        stored = run.table("predictions").query("model == @name")
        again = run.predict(digits.images[stored["row_id"]] / 16, name=name)
        np.testing.assert_allclose(again, np.stack(stored["probabilities"]), atol=2e-3)


def test_it_can_start_from_its_own_weights_and_be_explained(study, cache):
    settings = {"dataset": "digits", "model": Plugin("whitened", components=40)}
    first = study(**settings, rounds=2)
    explain = fedsim.Explain(rows=2, background=4, samples=50, floors=False)
    start = first.folder / "models" / "fold0-MF.safetensors"
    second = study(**settings, rounds=1, start=start, optimizer=fedsim.Optimizer(lr=1e-6), explain=explain)
    assert second.scores.loss.item() == pytest.approx(first.scores.loss.item(), rel=1e-3)
    assert np.abs(np.stack(second.table("shap")["values"])).sum(axis=1).min() > 0


def test_it_takes_the_keys_of_scattering(study, cache):
    run = study(dataset="digits", model=Plugin("whitened", channels=17, normalise="l1"), rounds=2)
    assert read_weights(run.folder / "models" / "fold0-MF.safetensors")["fixed.0.axes"].shape == (68, 68)
    assert run.scores.accuracy.item() > 0.7


def test_its_axes_tell_colours_apart(tmp_path):
    axes = whitened.drawn_components((2, 8, 8), "strokes", 17, "group", tmp_path, 1)["fixed.0.axes"]
    directions = (axes / np.linalg.norm(axes, axis=0))[:, :20]
    assert np.linalg.norm(directions[:68] - directions[68:], axis=0).max() > 1


def test_a_scattering_models_weights_bring_that_model(study, cache):
    first = study(dataset="digits", model="scattering", rounds=1)
    start = first.folder / "models" / "fold0-MF.safetensors"
    second = study(dataset="digits", model="whitened", rounds=1, start=start)
    assert second.summary["settings"]["model"]["name"] == "scattering"
    assert second.scores.loss.item() < first.scores.loss.item()
