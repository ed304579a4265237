import os
import threading

import numpy as np
import pandas as pd
import psutil
import pytest

import fedsim
from fedsim import Explain, Privacy
from fedsim.report.render import page
from fedsim.runtime import helpers
from fedsim.study import folds


@pytest.fixture
def helper(monkeypatch):
    monkeypatch.setattr(helpers, "MOST_HELPERS", 1)
    monkeypatch.setattr(helpers, "usable_cores", lambda: 2)
    before = psutil.Process().children()
    with helpers.helpers_started(None, ["os"]):
        [process] = set(psutil.Process().children()) - set(before)
        yield process
    assert not process.is_running()


def patiently(*arguments):
    """Take the first item, and leave the helper time for all others."""
    answers = helpers.from_helpers(*arguments)
    first = next(answers)
    helpers._helpers.get()[0].thread.submit(int).result()
    return [first, *answers]


def test_what_a_helper_cannot_do_falls_to_the_caller(helper, monkeypatch):
    def work(index):
        print("this must not spoil the answer")
        return os.getpid() // (index != 2)

    assert patiently(work, 4)[1:] == [helper.pid, None, helper.pid]
    assert patiently(work, 2, ["no_such_module"]) == [None, None]
    lock, large = threading.Lock(), bytes(2000)
    assert patiently(lambda index: lock.locked(), 2) == [None, None]
    monkeypatch.setattr(helpers, "_MOST_BYTES", 1500)
    assert patiently(lambda index: len(large), 2) == [None, None]
    assert patiently(lambda index: os._exit(1), 3) == [None] * 3
    assert patiently(abs, 3) == [None] * 3


def test_one_worker_has_no_helper(monkeypatch):
    monkeypatch.setattr(helpers, "MOST_HELPERS", 2)
    monkeypatch.setattr(helpers, "usable_cores", lambda: 8)
    with helpers.helpers_started(1, ["os"]):
        assert not helpers._helpers.get()


def test_folds_and_figures_from_a_helper_have_the_same_bits(helper, quick, monkeypatch, tmp_path):
    explain = Explain(rows=20, background=20, samples=20, floors=True)
    settings = {"folds": 2, "model": "mlp", "explain": explain, "participation": 0.5, "sampling": "random"}
    settings["privacy"] = Privacy(epsilon=8, noise_source="secret")
    helped = []

    def noted(*arguments):
        answers = patiently(*arguments)
        helped.append(None not in answers[1:])
        return iter(answers)

    with monkeypatch.context() as patch:
        for module in (folds, page):
            patch.setattr(module, "from_helpers", noted)
        two = fedsim.run(quick(**settings, output=tmp_path / "two"))
    helper.kill()
    one = fedsim.run(quick(**settings, workers=1, output=tmp_path / "one"))
    assert helped == [True, True]
    for table in ("history", "predictions", "shap", "control_pairs", "faithfulness"):
        pd.testing.assert_frame_equal(one.table(table), two.table(table), check_exact=True)
    assert one.privacy == two.privacy
    assert one.summary["timings"].keys() == two.summary["timings"].keys()
    for figure in (one.folder / "figures").iterdir():
        assert figure.read_bytes() == (two.folder / "figures" / figure.name).read_bytes(), figure.name


def test_a_users_code_stays_in_the_users_process(study, monkeypatch):
    monkeypatch.setattr(folds, "from_helpers", None)
    rows = []
    study(folds=2, on_round=rows.append)
    assert {row["fold"] for row in rows} == {0, 1}


@pytest.mark.parametrize(("limit", "asked"), [(2000, False), (3000, True)])
def test_a_tables_size_counts_each_category(study, monkeypatch, limit, asked):
    calls = []
    monkeypatch.setattr(folds, "from_helpers", lambda *given: calls.append(given) or [None, None])
    monkeypatch.setattr(folds, "_MOST_SHARED_INPUTS", limit)
    draws = np.random.default_rng(0)
    rows = {"age": draws.normal(size=200), "ward": draws.choice(list("abcdefghij"), 200)}
    study(folds=2, dataset=fedsim.Table(pd.DataFrame(rows | {"died": draws.integers(2, size=200)}), "died"))
    assert bool(calls) == asked
