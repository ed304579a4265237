import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from fedsim.data.arrays import Arrays
from fedsim.data.builtin.embedded import BreastCancer
from fedsim.data.splitters import split_folds
from fedsim.errors import FedsimError
from fedsim.types import TEST, TRAIN, VALIDATION


def arrays(rows=600, **more):
    draws = np.random.default_rng(0)
    return Arrays(draws.normal(size=(rows, 3)), draws.random(rows) < 0.2, **more).load(0, None)


def test_each_row_is_tested_once_and_folds_are_stratified_by_class_and_site():
    data = arrays(sites=np.repeat(list("abc"), [400, 193, 7]))
    tests = np.array(split_folds(data, 5, 0.1, 0)) == TEST
    assert (tests.sum(axis=0) == 1).all()
    for stratum in np.unique(data.sites * 2 + data.targets):
        assert np.ptp(tests[:, data.sites * 2 + data.targets == stratum].sum(axis=1)) <= 1
    assert np.array_equal(tests, np.array(split_folds(data, 5, 0, 0)) == TEST)
    assert not np.array_equal(tests, np.array(split_folds(data, 5, 0, 1)) == TEST)


def test_one_fold_is_the_publishers_split_or_a_fifth():
    assert np.bincount(split_folds(arrays(), 1, 0.1, 0)[0]).tolist() == [432, 48, 120]
    test = np.arange(600) >= 550
    assert np.array_equal(split_folds(arrays(test=test), 1, 0.1, 0)[0] == TEST, test)


def test_a_group_is_never_split():
    groups = np.random.default_rng(1).integers(150, size=600)
    for split in split_folds(arrays(groups=groups), 5, 0.1, 0):
        assert set(split) == {TRAIN, VALIDATION, TEST}
        assert all(len(set(split[groups == group])) == 1 for group in set(groups))


def test_scaling_is_scikit_learns_on_the_training_rows_alone():
    data = BreastCancer().load(0, None)
    train = np.flatnonzero(split_folds(data, 5, 0.1, 0)[0] == TRAIN)
    expected = StandardScaler().fit(data.take(train)).transform(data.rows)
    np.testing.assert_allclose(data.fit_encoder(train).encode(data.rows), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: split_folds(arrays(groups=np.arange(600) % 3), 5, 0, 0), "at most folds=3"),
        (lambda: Arrays(np.zeros((5, 2)), [0, 1]), "one value of y for each"),
        (lambda: Arrays([["a"], ["b"]], [0, 1]), "fedsim.Table"),
        (lambda: Arrays(np.zeros((3, 2)), [0, 1, np.nan]).load(0, None), "missing values in y"),
        (lambda: Arrays(np.full((2, 4, 4), 7.0), [0, 1]).load(0, None), "uint8"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(FedsimError, match=message):
        make()


def test_more_folds_than_fit_in_memory_are_refused():
    with pytest.raises(FedsimError, match=r"above the limit of 100,000,000 .* at most folds=500\."):
        split_folds(arrays(200_000), 501, 0, 0)
