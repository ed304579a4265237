"""Which task a target gives, and what is said about a doubtful one."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.data.doubts import OpenQuestions

draws = np.random.default_rng(0)
DIED = (draws.random(200) < 0.3).astype(int)
FRAME = pd.DataFrame(
    {
        "age": draws.integers(30, 90, 200),
        "pressure": draws.normal(120, 15, 200).round(2),
        "stay": draws.geometric(0.3, 200).clip(1, 14),
        "TD": np.where(DIED, draws.integers(0, 60, 200), draws.integers(170, 200, 200)),
        "died": DIED,
    }
)
TIMES = {"target": "TD", "event": "died"}


def load(frame=FRAME, **keys):
    return fedsim.Table(frame, **keys).load(0, None)


def asked(words, frame=FRAME, **keys):
    return words in str(OpenQuestions(load(frame, **keys).questions, {}))


@pytest.mark.parametrize(
    ("keys", "task"),
    [
        ({"target": "pressure"}, "regression"),
        ({"target": "age"}, "regression"),
        ({"target": "age", "task": "classification"}, "classification"),
        ({"target": "age", "categories": "age"}, "classification"),
        ({"target": "stay"}, "classification"),
        ({"target": "stay", "task": "regression"}, "regression"),
        (TIMES, "survival"),
    ],
)
def test_the_task_follows_the_keys_and_the_target(keys, task):
    assert load(**keys).task.name == task


@pytest.mark.parametrize("keys", [{"target": "pressure"}, {"target": "pressure", "event": "died"}])
def test_decimal_commas_and_words_for_gaps_give_the_same_targets(tmp_path, keys):
    gappy = FRAME.assign(pressure=FRAME.pressure.mask(FRAME.index < 3).round(3) + 0.001, age=FRAME.age / 99)
    gappy.to_csv(tmp_path / "a.csv", sep=";", decimal=",", na_rep="-", index=False, float_format="%.3f")
    with pytest.raises(fedsim.FedsimError, match="decimals or thousands"):
        load(gappy.assign(pressure=gappy.pressure.map("{:.3f}".format).str.replace(".", ",")), **keys)
    np.testing.assert_allclose(load(tmp_path / "a.csv", **keys).targets, load(gappy, **keys).targets)


@pytest.mark.parametrize(
    ("values", "positive"),
    [(("no", "yes"), None), ((False, True), None), ((1, 2), 2), ((1, 0), 0), (("Dead?", "Alive"), "alive")],
)
def test_the_event_is_read_in_any_spelling_and_is_no_feature(values, positive):
    data = load(FRAME.assign(died=np.array(values)[DIED]), positive=positive, **TIMES)
    np.testing.assert_array_equal(data.targets, FRAME[["TD", "died"]])
    assert data.features == ("age", "pressure", "stay")


@pytest.mark.parametrize(
    ("changes", "keys", "words"),
    [
        ({"TD": FRAME.TD - 5}, TIMES, "'TD' is negative"),
        ({"died": DIED + (FRAME.age > 70)}, TIMES, "'0', '1', '2'.*dataset.positive"),
        ({"died": DIED + 1}, TIMES, "cannot tell which is the event"),
        ({"died": 0}, TIMES, "no event"),
        ({"TD": FRAME.TD.astype(str).mask(FRAME.index == 3, ">180")}, TIMES, "'>180'"),
        ({}, {"target": "died", "event": "TD"}, "dataset.target must name the time"),
        ({}, {"target": "TD", "event": "TD"}, "is dataset.event"),
        ({}, {"target": "TD", "task": "survival"}, "needs dataset.event"),
        ({}, {**TIMES, "task": "regression"}, "is for survival"),
        ({}, {**TIMES, "horizon": 5000}, "outside what can be scored"),
        ({}, {"target": "TD", "horizon": 30}, "is for survival"),
        ({}, {"target": "stay", "task": "regression", "positive": 1}, "makes two classes"),
        ({}, {"target": "pressure", "bounds": {"pressure": [200, 50]}}, r"\[low, high\]"),
    ],
)
def test_a_target_that_cannot_be_read_names_its_fault(changes, keys, words):
    with pytest.raises(fedsim.FedsimError, match=words):
        load(FRAME.assign(**changes), **keys)


def test_a_count_and_a_follow_up_time_get_a_question():
    assert asked("looks like a count", target="stay")
    assert not asked("looks like a count", target="stay", task="classification")
    assert not asked("looks like a count", FRAME.assign(digit=np.arange(200) % 10), target="digit")
    assert asked("dataset.target=TD dataset.event=died", target="died")
    assert asked("dataset.event=died", target="TD")
    assert not asked("follow-up", target="died", drop="TD")
    assert not asked("follow-up", target="pressure")
    for name, expected in {
        "OS_MONTHS": True,
        "followUpDays": True,
        "time": True,
        "time_in_hospital": False,
    }.items():
        assert (
            asked("follow-up", FRAME.assign(**{name: FRAME.age - 20 * DIED}), target="died", drop="TD")
            == expected
        )
    assert not asked("follow-up", FRAME.assign(days=FRAME.age), target="died", drop="TD")
    assert asked("'months' gives 'TD' away", FRAME.assign(months=FRAME.TD / 30.4), **TIMES)
    assert asked("competing event", FRAME.assign(died=DIED + (FRAME.age > 70)), positive=1, **TIMES)
