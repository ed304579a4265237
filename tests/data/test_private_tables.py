import json

import numpy as np
import pandas as pd
import pytest

from fedsim.clients.local_data import LocalData
from fedsim.clients.private_scaling import private_encoder
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.table import Table


def patients(rows=800):
    draws = np.random.default_rng(0)
    columns = {
        "age": draws.normal(55, 10, rows),
        "trace": draws.lognormal(-7, 0.4, rows),
        "change": draws.normal(0, 2, rows),
        "debt": np.where(draws.random(rows) < 0.1, np.nan, draws.normal(-4e6, 6e5, rows)),
        "ward": draws.choice(["a", "b", "c"], rows),
        "smoker": draws.random(rows) < 0.3,
        "y": draws.integers(2, size=rows),
    }
    return pd.DataFrame(columns)


def fitted(frame, multiplier=0.0, seed=0, replay=None, **keys):
    """The encoder, and for each stage its exact sum, its bounds, its query and what was released."""
    data, stages, draws = Table(frame, "y", **keys).load(0, None), [], np.random.default_rng(seed)

    def summing(histograms):
        l2, l1 = histograms.sensitivity()

        def query(positions):
            rows = data.raw_rows(positions)
            return histograms.run(LocalData(0, 0, 0, rows, rows, table=data.preparation), draws)

        exact = query(np.arange(len(data)))
        noised = replay[len(stages)][-1] if replay else exact + draws.normal(0, multiplier * l2, exact.shape)
        stages.append((exact, l2, l1, query, noised))
        return noised, multiplier * l2

    encoder = private_encoder(data, summing, len(data))
    assert len(stages) <= 2
    return encoder, stages


@pytest.mark.parametrize("extreme", [1e100, -1e-100, 0.0, np.nan])
def test_a_neighbour_moves_each_release_within_its_bounds_and_nothing_else(extreme):
    frame = patients()
    encoder, stages = fitted(frame, 8.5)
    neighbour = frame.copy()
    neighbour.loc[0, ["age", "trace", "change", "debt", "ward"]] = [*[extreme] * 4, "a rare disease"]
    other, other_stages = fitted(neighbour, 8.5, replay=stages)
    assert len(stages) == 2
    for (exact, l2, l1, *_), (moved, _, _, query, _) in zip(stages, other_stages, strict=True):
        assert np.any(moved != exact)
        for vector in (moved - exact, query(np.array([0]))):
            assert np.linalg.norm(vector.ravel()) <= l2 + 1e-9 and np.abs(vector).sum() <= l1
        assert np.array_equal(query(np.arange(300)) + query(np.arange(300, 800)), moved)
    assert other.to_json() == encoder.to_json()


@pytest.mark.parametrize(("multiplier", "tolerance"), [(0, 0.1), (8.5, 0.5)])
def test_columns_of_any_magnitude_come_out_near_standard(multiplier, tolerance):
    frame = patients()
    inputs = np.array([fitted(frame, multiplier, seed)[0].encode(frame)[:, 0:8:2] for seed in range(9)])
    assert np.median(np.abs(inputs.mean(axis=1)), axis=0).max() < tolerance
    assert np.median(np.abs(inputs.std(axis=1) - 1), axis=0).max() < tolerance


def test_inputs_stay_bounded_when_noise_swamps_the_counts():
    frame = patients()
    for seed in range(5):
        encoder = fitted(frame, 1e4, seed)[0]
        inputs = encoder_from_json(json.loads(json.dumps(encoder.to_json()))).encode(frame)
        assert np.abs(inputs).max() <= 3 and np.array_equal(inputs, encoder.encode(frame))
        assert len(np.unique(inputs[:, 8:40], axis=0)) == 3


def test_declared_bounds_cost_nothing():
    bounds = {"Age": [20, 100], "ward": ["A", "b"]}
    encoder, stages = fitted(patients(), bounds=bounds, drop=["trace", "change", "debt", "smoker"])
    assert not stages
    inputs = encoder.encode(pd.DataFrame({"age": [40, 500, None], "ward": ["a", "c", None]}))
    assert inputs.tolist() == [[-1, 0, 0, 1, 0], [2, 0, 0, 0, 0], [0, 1, 1, 0, 0]]
