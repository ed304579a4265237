"""Start weights that saw test rows or private rows are refused, and ε adds up over stages."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import fedsim
from fedsim import Arrays, FedsimError, Privacy
from fedsim.privacy import secret
from fedsim.report.guarantee import guarantee
from fedsim.report.runs.groups import group_runs
from fedsim.study.run import prepare

DRAWS = np.random.default_rng(0)
X = DRAWS.normal(size=(600, 4))
Y = (X[:, 0] + DRAWS.normal(size=600) > 0).astype(int)
OURS, OTHERS = (Arrays(X[part], Y[part], scale=False) for part in (slice(300), slice(300, None)))
PRIVATE = Privacy(epsilon=1)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    short = {"folds": 1, "rounds": 1, "central_epochs": 0, "alone": False, "explain": None, "report": False}
    return short | {"dataset": OURS, "model": "logistic", "output": tmp_path_factory.mktemp("stages")}


@pytest.fixture
def train(settings):
    return lambda **changes: fedsim.run(fedsim.Experiment(**settings | changes))


@pytest.fixture
def check(settings):
    return lambda **changes: prepare(fedsim.Experiment(**settings | changes))


def weights(run, name="MF"):
    return run.folder / f"models/fold0-{name}.safetensors"


@pytest.mark.parametrize(
    "other",
    [
        {"folds": 3},
        {"seed": 1},
        {"dataset": Arrays(X[::-1], Y[::-1], scale=False)},
        {"dataset": Arrays(X[250:], 1 - Y[250:], scale=False), "folds": 2},
    ],
    ids=["folds", "seed", "more rows, reordered", "a few shared rows"],
)
def test_weights_that_saw_test_rows_are_refused(train, check, other):
    start = weights(train(central_epochs=1), "MC")
    with pytest.raises(FedsimError, match=r"trained on \d+ of this study's \d+ test rows"):
        check(start=start, **other)


def test_the_same_split_and_other_rows_pass_without_a_word(train, check):
    start = weights(train())
    assert not check(start=start).warnings
    assert not check(start=start, dataset=OTHERS, folds=3, privacy=PRIVATE).warnings


def test_equal_rows_by_chance_are_not_refused_and_a_patients_other_visits_are(train, check):
    few_patterns = [Arrays(X[part] > 0, Y[part]) for part in (slice(300), slice(300, None))]
    warnings = check(start=weights(train(dataset=few_patterns[0])), dataset=few_patterns[1]).warnings
    assert any("cannot tell" in warning for warning in warnings)

    first = train(dataset=Arrays(X[:300], Y[:300], test=np.arange(300) >= 200))
    with pytest.raises(FedsimError, match="test rows"):
        check(start=weights(first), dataset=Arrays(X[:300], Y[:300], groups=np.arange(300) % 100))


def test_a_later_stage_remembers_the_rows_of_an_earlier_one(train, check):
    second = train(start=weights(train()), dataset=OTHERS)
    with pytest.raises(FedsimError, match="test rows"):
        check(start=weights(second), folds=2)


@pytest.mark.parametrize(
    ("earlier", "name", "cause"),
    [
        ({}, "MF", "without noise"),
        ({"privacy": Privacy(epsilon=np.inf)}, "MF", "without noise"),
        ({"privacy": PRIVATE, "central_epochs": 1}, "MC", "without noise"),
        ({"privacy": PRIVATE, "personal": "finetune"}, "personal0", "without noise"),
        ({"privacy": Privacy(epsilon=1, noise_source="seed")}, "MF", "from the seed"),
        ({"privacy": Privacy(epsilon=1, preprocessing="exact")}, "MF", "scaled without noise"),
        ({"privacy": Privacy(epsilon=1, unit="client")}, "MF", "for one of 4 clients"),
    ],
)
def test_weights_that_saw_private_rows_with_less_protection_are_refused(train, check, earlier, name, cause):
    with pytest.raises(FedsimError, match=f"{cause}.*No ε would hold"):
        check(start=weights(train(**earlier), name), privacy=PRIVATE)


def test_epsilon_adds_up_over_stages_on_the_same_rows_only(train):
    runs = [train(privacy=PRIVATE)]
    for _ in range(2):
        runs.append(train(privacy=PRIVATE, start=weights(runs[-1])))
    for stages, run in enumerate(runs, 1):
        for key in ("epsilon_spent", "epsilon_zero_out", "delta"):
            assert run.privacy[key] == pytest.approx(stages * runs[0].privacy[key])
    assert runs[2].privacy["epsilon_this_stage"] == runs[0].privacy["epsilon_spent"] <= 1
    [group] = group_runs(runs[1:2])
    assert group.epsilon == pytest.approx(2, abs=0.02) and "ε = 1 was" not in guarantee([group])
    elsewhere = train(privacy=PRIVATE, start=weights(runs[2]), dataset=OTHERS)
    assert elsewhere.privacy["epsilon_spent"] <= 1


@pytest.mark.parametrize("privacy", [Privacy(), PRIVATE])
def test_a_copied_file_still_knows_its_data(train, check, tmp_path, privacy):
    away = {"start": shutil.copy(weights(train(privacy=privacy)), tmp_path), "output": tmp_path}
    same = check(**away, privacy=privacy)
    assert not same.warnings and len(same.design.start_history.charged) == privacy.enabled
    with pytest.raises(FedsimError, match="split in another way"):
        check(**away, seed=1)
    assert "cannot tell" in check(**away, dataset=OTHERS).warnings[0]


def test_a_private_models_history_tells_nothing_without_the_secret(train, check, tmp_path, monkeypatch):
    file = weights(train(privacy=PRIVATE))
    with safe_open(file, "np") as opened:
        [stage] = json.loads(opened.metadata()["fedsim"])["history"]
    assert stage["keyed"] and len(json.dumps(stage)) < 500
    monkeypatch.setattr(secret, "user_secret", lambda: b"another user's secret")
    assert "cannot tell" in check(start=shutil.copy(file, tmp_path), output=tmp_path).warnings[0]


def test_a_run_of_an_earlier_release_has_a_history_too(check):
    stored = Path(__file__).parents[1] / "format1"
    run = fedsim.load(stored / "run")
    given = run.summary["settings"]["dataset"]["arguments"] | {"path": stored / "synthetic.csv"}
    table = fedsim.Plugin("table", **{key: value for key, value in given.items() if value is not None})
    with pytest.raises(FedsimError, match="test rows"):
        check(start=weights(run, "MC"), dataset=table, model="auto", folds=2)


def test_a_final_model_has_seen_every_row(train, check):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
    folder = train(dataset=fedsim.Table(frame[:300], "y"), model="glm", rounds="auto").folder
    final, scoring = folder / "models/foldall-MF.safetensors", {"rounds": 0, "folds": "auto", "model": "auto"}
    overlapping, others = fedsim.Table(frame[200:400], "y"), fedsim.Table(frame[300:], "y")
    with pytest.raises(FedsimError, match="on 100 of this study's 200 test rows"):
        check(start=final, dataset=overlapping, **scoring)
    assert (
        "100 of these 200" in check(start=folder / "model.json", dataset=overlapping, **scoring).warnings[0]
    )
    assert not check(start=final, dataset=others, **scoring).warnings


def test_a_private_model_can_be_scored_under_an_epsilon_and_only_its_own_rows_are_charged(train):
    scored = train(start=weights(train(privacy=PRIVATE)), dataset=OTHERS, rounds=0, privacy=PRIVATE)
    assert scored.privacy["epsilon_spent"] <= 1 and "earlier_stages" not in scored.privacy
