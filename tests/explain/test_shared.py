import numpy as np
import pytest
import torch
from torch import nn

from fedsim import Explain
from fedsim.clients.explanations import ImportanceShares, LocalShap
from fedsim.clients.local_data import LocalData
from fedsim.explain.backgrounds import FEWEST_ROWS, SHARED, client_centres, client_moments, pooled_moments
from fedsim.explain.private_importance import L1_BOUND, L2_BOUND
from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import weights_of
from fedsim.models.neural.model import NeuralModel
from fedsim.tasks.classification import Classification
from fedsim.types import Rows

rng = np.random.default_rng


def client(x):
    rows = Rows(np.asarray(x, np.float32), np.zeros(len(x), int), np.arange(len(x)))
    return LocalData(0, 0, 0, rows, rows)


def installed(module):
    return NeuralModel(module, ModelSpec(Classification(("no", "yes")), (3,)))


def linear(*weights):
    model = nn.Linear(len(weights), 1, bias=False)
    model.weight.data = torch.tensor([weights])
    return model


def sites():
    return [client(rng(size).normal(size / 50, (1, 2, 0), (size, 3)) * (1, 1, 0) + 0.3) for size in (20, 180)]


def test_federated_moments_are_the_pooled_ones():
    mean, covariance = pooled_moments([client_moments(each.test, rng(0)) for each in sites()])
    pooled = np.concatenate([each.test.x for each in sites()]).astype(float)
    np.testing.assert_allclose(mean, pooled.mean(axis=0))
    np.testing.assert_allclose(covariance, np.cov(pooled.T, bias=True), atol=1e-12)


@pytest.mark.parametrize("shared", SHARED.values(), ids=SHARED)
def test_a_shared_background_resembles_the_pooled_rows_and_holds_none(shared):
    replies = [shared.summarise(each.test, rng(0)) for each in sites()]
    background = shared.combine(replies, 2001, rng(1)).astype(np.float32)
    pooled = np.concatenate([each.test.x for each in sites()])
    np.testing.assert_allclose(background.mean(axis=0), pooled.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(background.std(axis=0)[:2], pooled.std(axis=0)[:2], rtol=0.15)
    assert (background[:, 2] == pooled[0, 2]).all()
    assert not (background[:, None] == pooled).all(axis=2).any()
    assert list(shared.summarise(client(pooled[: FEWEST_ROWS - 1]).test, rng(0))) == ["count"]


def test_an_outlier_gets_no_cluster_of_its_own():
    x = np.vstack([rng(0).normal(size=(40, 2)), [[1000, 1000]]])
    counts = client_centres(client(x).test, rng(0))["count"]
    assert counts.min() >= FEWEST_ROWS and counts.sum() == 41


def test_a_client_explains_the_named_rows_against_its_own():
    rows = sites()[0]
    module = linear(1.0, 2.0, 3.0)
    settings = Explain(samples=20, background=100)
    query = LocalShap(installed(module), settings, weights_of(module), np.array([3, 7, 99]))
    found = query.run(rows, rng(0))
    expected = (rows.test.x[[3, 7]] - rows.test.x.mean(axis=0)) * (1, 2, 3)
    np.testing.assert_allclose(found["values"], expected, atol=1e-5)
    assert not len(query.run(client(np.empty((0, 3))), rng(0))["ids"])


@pytest.mark.parametrize("share", [1, 0.5])
def test_replacing_a_row_moves_private_importance_up_to_its_bounds_and_no_further(share):
    model = nn.Sequential(linear(4.0, 4.0, 4.0), nn.ReLU(), linear(1.0))
    query = ImportanceShares(installed(model), weights_of(model), lambda values: values, share)
    assert query.sensitivity() == (L2_BOUND, L1_BOUND)
    x = np.tile([1.0, 0, 0], (6, 1))
    total, moves = query.run(client(x), rng(0)), []
    for place in range(len(x)):
        for other in ([0, 1e9, 0], [0, 0, 0], [3e38, 3e38, 1], *rng(place).normal(size=(3, 3))):
            moves.append(query.run(client([*x[:place], other, *x[place + 1 :]]), rng(0)) - total)
    assert np.linalg.norm(moves, axis=1).max() == pytest.approx(L2_BOUND)
    assert np.abs(moves).sum(axis=1).max() == pytest.approx(L1_BOUND)
