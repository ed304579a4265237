import numpy as np
import pytest
from scipy.stats import ks_2samp

from fedsim.errors import SettingsError
from fedsim.partition.built_in import Dirichlet, Labels, Natural, Shards, Uni
from fedsim.partition.nonuni import NonUni
from fedsim.partition.partitioner import partition_rows
from fedsim.types import TEST, TRAIN, VALIDATION


def rows(count, shares, seed=0):
    draws = np.random.default_rng(seed)
    return draws.choice(len(shares), count, p=shares), draws.choice(3, count, p=[0.72, 0.08, 0.2])


def dealt(partitioner, labels, splits, clients, seed=0, sites=None, groups=None):
    return partition_rows(
        partitioner, "mine", labels, splits, sites, groups, clients, np.random.default_rng(seed)
    )


def counts(owners, labels, chosen):
    table = np.zeros((owners.max() + 1, labels.max() + 1), int)
    np.add.at(table, (owners[chosen], labels[chosen]), 1)
    return table


@pytest.mark.parametrize("seed", range(60))
def test_every_row_is_dealt_once_for_any_shape_and_alpha(seed):
    draws = np.random.default_rng(seed)
    shares = draws.dirichlet(np.full(draws.choice([2, 3, 10, 62]), 0.5))
    labels, splits = rows(draws.choice([30, 300, 3000]), shares, seed)
    training = (splits == TRAIN).sum()
    clients = int(min(draws.choice([1, 2, 7, 100, 300]), training))
    alphas = draws.choice([1e-300, 1e-3, 0.8, 100, 1e300], 2)
    for partitioner in (Uni(), NonUni(*alphas, separate_test_draw=seed % 2 == 0), Shards(1)):
        owners = dealt(partitioner, labels, splits, clients, seed)
        assert owners.shape == labels.shape
        assert set(owners) == set(owners[splits == TRAIN]) == set(range(clients))
        assert np.array_equal(owners, dealt(partitioner, labels, splits, clients, seed))


def test_uni_is_equal_to_within_a_row():
    labels, splits = rows(1003, [0.6, 0.3, 0.1])
    owners = dealt(Uni(), labels, splits, 7)
    for split in (TRAIN, VALIDATION, TEST):
        table = counts(owners, labels, splits == split)
        assert np.ptp(table, axis=0).max() <= 1 and np.ptp(table.sum(axis=1)) <= 1


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("alpha", [1e-4, 0.1, 0.8])
def test_nonuni_keeps_the_minimums_of_the_study(alpha, separate):
    labels, splits = rows(16_318, [0.875, 0.125])
    for seed in range(5):
        owners = dealt(NonUni(alpha, alpha, separate), labels, splits, 4, seed)
        for split, least, least_of_class in ((TRAIN, 200, 20), (TEST, 40, 5)):
            table = counts(owners, labels, splits == split)
            assert table.sum(axis=1).min() >= least and table.min() >= least_of_class


def test_nonuni_gives_each_client_two_of_many_classes():
    labels, splits = rows(5000, [0.1] * 10)
    owners = dealt(NonUni(1e-3, 1e-3), labels, splits, 30)
    assert ((counts(owners, labels, splits == TRAIN) > 0).sum(axis=1) >= 2).all()


def test_each_alpha_moves_its_own_kind_of_inequality():
    labels, splits = rows(20_000, [0.5, 0.5])

    def spread(partitioner):
        table = counts(dealt(partitioner, labels, splits, 10), labels, splits == TRAIN)
        sizes = table.sum(axis=1)
        return sizes.std() / sizes.mean(), (table[:, 1] / sizes).std()

    sizes, mixes = spread(NonUni(0.3, 1e6))
    assert sizes > 0.5 and mixes < 0.01
    sizes, mixes = spread(NonUni(1e6, 0.3))
    assert sizes < 0.01 and mixes > 0.2


def test_test_rows_resemble_training_rows_unless_drawn_apart():
    labels, splits = rows(20_000, [0.5, 0.5])

    def gap(separate):
        owners = dealt(NonUni(separate_test_draw=separate), labels, splits, 4)
        train, test = (counts(owners, labels, splits == split) for split in (TRAIN, TEST))
        return np.abs(train / train.sum() - test / test.sum()).max()

    assert gap(False) < 0.02 < gap(True)


def test_shards_hold_few_classes_and_test_rows_follow():
    labels, splits = np.tile(np.arange(10), 120), np.repeat([TRAIN, TEST], [1000, 200])
    owners = dealt(Shards(), labels, splits, 10)
    train, test = (counts(owners, labels, splits == split) for split in (TRAIN, TEST))
    assert (train.sum(axis=1) == 100).all() and (train > 0).sum(axis=1).max() == 2
    assert np.array_equal(train, 5 * test)


def row_by_row(totals, clients, alpha, draws):
    """NIID-Bench's definition: shares for all clients, of which the full ones' are struck out."""
    table = np.zeros((clients, len(totals)), int)
    while table.sum(axis=1).min() < 10:
        table[:] = 0
        for label, total in enumerate(totals):
            shares = draws.dirichlet([alpha] * clients) * (table.sum(axis=1) < sum(totals) / clients)
            cuts = np.floor(np.cumsum(shares / shares.sum())[:-1] * total)
            table[:, label] = np.bincount(np.searchsorted(cuts, np.arange(total), "right"), minlength=clients)
    return table


@pytest.mark.parametrize("alpha", [0.1, 0.5])
def test_dirichlet_draws_as_its_definition_does(alpha):
    labels, splits = np.tile(np.arange(10), 200), np.full(2000, TRAIN)
    ours = [
        counts(dealt(Dirichlet(alpha), labels, splits, 8, seed), labels, splits == 0) for seed in range(200)
    ]
    plain = [row_by_row([200] * 10, 8, alpha, np.random.default_rng(seed)) for seed in range(200, 400)]
    assert min(table.sum(axis=1).min() for table in ours) >= 10
    for measure in (lambda t: t.sum(axis=1).std(), lambda t: t[:, 0].max(), lambda t: t[:, -1].max()):
        assert ks_2samp([*map(measure, ours)], [*map(measure, plain)]).pvalue > 0.005


@pytest.mark.parametrize(("clients", "per_client"), [(10, 1), (10, 2), (5, 2), (4, 3), (23, 3), (3, 10)])
def test_each_client_holds_so_many_labels_in_equal_shares(clients, per_client):
    labels, splits = rows(3000, [0.1] * 10)
    for seed in range(10):
        owners = dealt(Labels(per_client), labels, splits, clients, seed)
        train, test = (counts(owners, labels, splits == split) for split in (TRAIN, TEST))
        assert ((train > 0).sum(axis=1) == per_client).all() and not test[train == 0].any()
        assert train[np.arange(clients), np.arange(clients) % 10].all()
        assert all(np.ptp(column[column > 0]) <= 1 for column in train.T)


def test_natural_follows_sites_and_groups_stay_together():
    labels, splits = (np.repeat(each, 3) for each in rows(200, [0.5, 0.5]))
    groups = np.arange(600) // 3
    assert np.array_equal(dealt(Natural(), labels, splits, 4, sites=groups % 4, groups=groups), groups % 4)
    assert np.ptp(dealt(NonUni(), labels, splits, 4, groups=groups).reshape(200, 3), axis=1).max() == 0


def test_a_list_of_parts_is_accepted():
    labels, splits = rows(100, [0.5, 0.5])
    owners = dealt(lambda *_: [range(0, 100, 2), np.arange(1, 100, 2)], labels, splits, 2)
    assert np.array_equal(owners, np.arange(100) % 2)


@pytest.mark.parametrize(
    ("partitioner", "clients", "message"),
    [
        (lambda labels: labels, 2, "mine has the wrong interface"),
        (lambda *_: None, 2, "mine returned NoneType"),
        (lambda *_: [np.arange(60), np.arange(50, 100)], 2, "mine returned overlapping rows"),
        (lambda *_: [np.arange(40), np.arange(50, 100)], 2, "mine left rows out"),
        (lambda *_: np.zeros(100), 2, "integers"),
        (lambda *_: np.zeros(99, int), 2, "99 client numbers for 100 rows"),
        (lambda *_: np.arange(100), 2, "from 0 to 1"),
        (lambda *_: np.zeros(100, int), 2, "no training rows"),
        (Uni(), 500, "at most clients="),
        (Natural(), 2, "client_column"),
        (Dirichlet(1e-3), 6, "Raise partition.alpha"),
        (Dirichlet(), 20, "at most partition.min_rows="),
        (Labels(3), 4, "at most partition.per_client=2"),
        (Labels(1), 1, "at least partition.per_client=2"),
        (Labels(2), 50, "too few for the 50 clients"),
        (Shards(50), 4, "at most partition.per_client="),
        (NonUni(min_rows=200), 4, "at most partition.min_rows="),
        (NonUni(min_class_rows=20), 4, "Use partition.min_class_rows="),
    ],
)
def test_what_cannot_be_dealt_is_named(partitioner, clients, message):
    with pytest.raises(SettingsError, match=message):
        dealt(partitioner, *rows(100, [0.5, 0.5]), clients)
