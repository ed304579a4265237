import gc

import pytest

from fedsim.runtime.lifetime import collected_seldom


@pytest.fixture(autouse=True)
def restored():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


@pytest.mark.parametrize(("callers", "inside"), [(700, 50_000), (10**6, 10**6), (0, 0)])
def test_the_threshold_only_rises_and_comes_back_after_a_failure(callers, inside):
    gc.set_threshold(callers, 9, 8)
    before = gc.get_threshold()
    with pytest.raises(ZeroDivisionError), collected_seldom():
        assert gc.get_threshold()[0] == inside
        raise ZeroDivisionError
    assert gc.get_threshold() == before
