import random
import threading
from functools import partial

import pandas as pd
import pytest

from fedsim import Explain
from fedsim.federation.flower import client_app
from fedsim.runtime.seeds import generator, seeded_globals
from fedsim.runtime.side_by_side import side_by_side
from fedsim.runtime.threads import spread
from fedsim.training import train


def test_waits_overlap():
    both = threading.Barrier(2, timeout=30)
    assert sorted(side_by_side(lambda _: spread(lambda _: both.wait(), [0], 2)[0], range(2), 2)) == [0, 1]


def test_seeded_globals_see_no_other_training():
    def draws(seed):
        with seeded_globals(generator(seed, "test")):
            return [(spread(abs, range(4), 2), random.random()) for _ in range(50)]

    assert side_by_side(draws, range(4), 3) == [draws(seed) for seed in range(4)]


def test_an_error_ends_the_others():
    def work(fails):
        while not fails:
            spread(abs, range(2), 2)
        raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        side_by_side(work, [True, False, False, False], 3)


def test_floors_and_controls_have_the_same_bits_for_any_workers(study, monkeypatch, tmp_path):
    monkeypatch.setattr(client_app, "THREADED_WORK", 0)
    widths = []
    monkeypatch.setattr(train, "side_by_side", lambda *given: widths.append(given[2]) or side_by_side(*given))
    explain = Explain(rows=20, background=20, samples=20, floors=True)
    run = partial(study, model="mlp", explain=explain, participation=0.5, sampling="random", dropout=0.2)
    one, two = (run(workers=count, output=tmp_path / str(count)) for count in (1, 2))
    assert widths == [1, 3]
    pd.testing.assert_frame_equal(one.table("control_pairs"), two.table("control_pairs"), check_exact=True)
