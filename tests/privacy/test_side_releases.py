"""The noise in the releases beside training, against what privacy.json says of it."""

import json
import math
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats
from torch import nn

from fedsim import Arrays, Explain, Privacy
from fedsim.clients.protocol import Clients
from fedsim.clients.query import Bounds, SumQuery
from fedsim.federation.flower.grids import LocalEngine
from fedsim.privacy.steps import BudgetSpent
from fedsim.study.run import prepare
from fedsim.training.simulated import SimulatedClients

CLIENTS = 2
SETUPS = pytest.mark.parametrize(
    ("mechanism", "trust", "unit"),
    [
        (mechanism, trust, unit)
        for mechanism in ("gaussian", "laplace")
        for trust in ("local", "central", "secagg")
        for unit in ("record", "client")
        if (mechanism, trust) != ("laplace", "secagg")
    ],
)


def two_sites(train):
    """The training rows at sites of unequal size, and a few copies to test on."""
    x = np.concatenate([train, train[:8]])
    place = np.arange(len(x))
    return Arrays(x, place // 4 % 2, sites=place % 4 == 0, test=place >= len(train))


def promised(run, kind, rows, l2, l1):
    """The SD of the noise in a released sum, and the distribution function of its size."""
    privacy = run.privacy
    gaussian = privacy["mechanism"] == "gaussian"
    scale = privacy["side_releases"][kind]["noise_multiplier"] * (l2 if gaussian else l1)
    if privacy["unit"] == "client":
        scale *= rows / CLIENTS
    draws = {"central": 1, "local": CLIENTS, "secagg": CLIENTS / (CLIENTS - 1)}[privacy["trust"]]
    if gaussian:
        return scale * math.sqrt(draws), stats.halfnorm(scale=scale * math.sqrt(draws)).cdf
    if draws == 1:
        return scale * math.sqrt(2), stats.expon(scale=scale).cdf
    return scale * 2, lambda x: 1 - (1 + x / (2 * scale)) * np.exp(-x / scale)  # two Laplace draws


def assert_sizes_follow(sizes, sd, cdf):
    assert np.sqrt(np.mean(sizes**2)) == pytest.approx(sd, rel=0.1)
    assert stats.kstest(sizes, cdf).pvalue > 1e-4


@SETUPS
def test_both_histograms_hold_the_promised_noise(study, monkeypatch, mechanism, trust, unit):
    rows, columns = 400, 40
    dataset = two_sites(np.random.default_rng(0).uniform(1.3, 1.3 + 1e-6, (rows, columns)))

    # No file holds the histograms, so listen to what the encoder is given.
    released, summing = [], Clients.sum

    def listening(clients, query):
        total, sd = summing(clients, query)
        released.append((total.copy(), sd))
        # Noise that hides the columns would leave no second histogram to measure.
        return exact(total.shape, len(released)), 0.0

    def exact(shape, stage):
        """All rows lie in one bin: the octave from 2**0, counted from 2**-20; then 0.3 along that octave."""
        counts = np.zeros(shape)
        counts[:, 20 if stage == 1 else int(0.3 * shape[1])] = rows
        return counts

    monkeypatch.setattr(Clients, "sum", listening)
    privacy = Privacy(mechanism=mechanism, epsilon=10, trust=trust, unit=unit)
    run = study(dataset=dataset, model="logistic", rounds=1, privacy=privacy)
    assert len(released) == run.privacy["side_releases"]["statistics"]["count"] == 2
    sd, cdf = promised(run, "statistics", rows, l2=math.sqrt(2 * columns), l1=2 * columns)
    noises = [(total - exact(total.shape, stage)).ravel() for stage, (total, _) in enumerate(released, 1)]
    for noise, (_, stated) in zip(noises, released, strict=True):
        assert stated == pytest.approx(sd)
        assert abs(noise.mean()) < 4 * sd / math.sqrt(len(noise))
        assert_sizes_follow(np.abs(noise), sd, cdf)
    # Noise that was used twice would cancel in the difference.
    assert abs(np.corrcoef(noises[0], noises[1][: len(noises[0])])[0, 1]) < 0.06


@pytest.mark.parametrize("trust", ["local", "central"])
def test_the_stored_scaling_comes_from_the_noised_histogram(study, trust):
    rows, columns, bins = 5120, 100, 256
    even = 1 + (np.arange(rows) + 0.5) / rows
    dataset = two_sites(np.tile(even[:, None], columns))
    run = study(dataset=dataset, model="logistic", rounds=1, privacy=Privacy(epsilon=500, trust=trust))
    parts = json.loads((run.folder / "models" / "fold0-MF.json").read_text())["encoder"]["parts"]
    errors = np.array([part["centre"] for part in parts]) - 1.5
    sd, _ = promised(run, "statistics", rows, l2=math.sqrt(2 * columns), l1=2 * columns)
    # Each bin's noise moves the mean by its distance from the middle, over the rows.
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(sd * math.sqrt(bins / 12) / rows, rel=0.25)


@pytest.mark.parametrize(("trust", "whole_noises"), [("local", 4), ("central", 1), ("secagg", 4 / 3)])
def test_a_total_has_its_noise_once_and_each_clients_own_sum_has_the_whole(quick, trust, whole_noises):
    @dataclass(frozen=True)
    class Rows(SumQuery):
        name, by_client = "statistics", True

        def run(self, local, draws):
            return np.full(20_000, len(local.train))

        def sensitivity(self):
            return Bounds(1, 1)

    x = np.random.default_rng(0).normal(size=(200, 2))
    privacy = Privacy(epsilon=3, trust=trust)
    design = prepare(quick(dataset=Arrays(x, x[:, 0] > 0), clients=4, privacy=privacy, alone=False)).design
    fold, whole = design.folds[0], design.plan.side_multipliers["statistics"]
    clients = SimulatedClients.of_fold(design, fold, LocalEngine())
    total, each = clients.sum(Rows()), clients.each(Rows())
    assert total.noise_sd == pytest.approx(whole * math.sqrt(whole_noises))
    assert [own.noise_sd for own in each] == [whole] * 4
    for released, rows in zip([total, *each], [fold.sizes.sum(), *fold.sizes], strict=True):
        assert np.sqrt(np.mean((released.total - rows) ** 2)) == pytest.approx(released.noise_sd, rel=0.02)
    with pytest.raises(BudgetSpent, match="sum 3"):
        clients.each(Rows())


class Blind(nn.Linear):
    """No input moves its output, so all its importance is noise."""

    def __init__(self, n_features):
        super().__init__(n_features, 1)

    def forward(self, x):
        return 0 * super().forward(x.flatten(1))


@SETUPS
def test_private_importance_holds_the_promised_noise(study, mechanism, trust, unit):
    rows, side = 24, 64
    run = study(
        dataset=two_sites(np.random.default_rng(0).random((rows, side, side))),
        model=Blind,
        rounds=1,
        privacy=Privacy(mechanism=mechanism, epsilon=10, trust=trust, unit=unit),
        explain=Explain(samples=4, background=4, rows=2, floors=False, private_importance=True),
    )
    assert run.privacy["side_releases"]["importance"]["count"] == 1
    released = run.table("importance").query("source == 'private'")
    sd, cdf = promised(run, "importance", rows, l2=math.sqrt(2), l1=2)
    np.testing.assert_allclose(released.noise_sd, sd / rows)
    # The file holds the sum over the rows, with the negative half set to 0.
    sums = released.importance.to_numpy() * rows
    assert len(sums) == side**2 and np.mean(sums > 0) == pytest.approx(0.5, abs=0.04)
    assert_sizes_follow(sums[sums > 0], sd, cdf)
