"""The curves against a closed form, and each finding where its effect is absent and where it is planted."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr

import fedsim
from fedsim import Explain, Privacy
from fedsim.explain.faithfulness import (
    Deleter,
    deleted_shares,
    gains_over_chance,
    occlusion_blocks,
    rank_distance,
)
from fedsim.report.findings import faithfulness
from fedsim.report.findings.questions import answers, as_json
from fedsim.report.render.blocks import Figure
from fedsim.report.render.page import draw
from fedsim.report.runs.scores import scoreboard
from fedsim.report.sections.explanations.faithfulness import faithfulness_section
from fedsim.stats.intervals import crossed_mean

DRAWS = np.random.default_rng(0)
X = DRAWS.normal(size=(1500, 20))
PLANTED = np.zeros(20)
PLANTED[[4, 11, 17]] = 3, -2, 1.5
Y = (X @ PLANTED + DRAWS.logistic(size=len(X)) > 0).astype(int)


def linear(weights, x):
    features = np.arange(x.shape[1])
    zeros, draws = np.zeros((1, x.shape[1])), np.zeros((len(x), 1), int)
    return Deleter(lambda inputs, _: inputs @ weights, x, zeros, draws, draws, features, features)


def test_the_curves_of_a_linear_model_are_its_sorted_terms():
    [(explained, _, occluded)] = linear(np.array([1.0, 4, 2, 3]), np.ones((1, 4))).curves(
        np.array([[-9.0, 1, 5, 2]]), DRAWS
    )
    np.testing.assert_allclose(explained, [[0, 0.1, 0.3, 0.6, 1]] * 2)
    np.testing.assert_allclose(occluded, [[0, 0.4, 0.7, 0.9, 1]] * 2)


@pytest.mark.parametrize("features", [2, 7, 90])
def test_tied_values_gain_nothing_from_the_order_of_the_columns(features):
    x, weights = DRAWS.normal(size=(1000, features)), 0.3 ** np.arange(features)
    curves = linear(weights, x).curves(np.zeros(x.shape), DRAWS)
    gains = gains_over_chance(curves, deleted_shares(features))
    assert abs(gains["deletion"].mean()) < 0.03 and abs(gains["insertion"].mean()) < 0.03
    assert gains["occlusion"].mean() > 0.1


def test_blocks_and_rank_distances():
    assert occlusion_blocks(256, (16, 16)).reshape(16, 16)[:3, :3].tolist() == [
        [0, 0, 1],
        [0, 0, 1],
        [8, 8, 9],
    ]
    assert len(set(occlusion_blocks(1000, None))) == 64
    first, second = DRAWS.integers(-3, 4, (2, 1, 30))
    expected = 1 - spearmanr(abs(first[0]), abs(second[0])).statistic
    assert rank_distance(first, second).item() == pytest.approx(expected)


@pytest.mark.parametrize(("of_rows", "of_trainings"), [(1, 0), (0.3, 1), (1, 0.2)])
def test_the_interval_covers_rows_and_trainings(of_rows, of_trainings):
    rows, trainings = np.indices((40, 3)).reshape(2, -1)
    draws, covered = np.random.default_rng(1), 0
    for _ in range(400):
        shared = of_rows * draws.normal(size=40)[rows] + of_trainings * draws.normal(size=3)[trainings]
        covered += not crossed_mean(shared + draws.normal(size=120), rows, trainings).excludes(0)
    assert 0.91 <= covered / 400 < 1


def true_ranking(model, rows, background, target, generator):
    return (rows - background.mean(0)) * torch.tensor(PLANTED)


def random_ranking(model, rows, background, target, generator):
    return generator.normal(size=rows.shape)


@pytest.fixture
def planted(study):
    sgd = fedsim.Optimizer(name="sgd", lr=1, batch_size=None, momentum=0, weight_decay=0)
    settings = {
        "dataset": fedsim.Arrays(X, Y),
        "model": "logistic",
        "optimizer": sgd,
        "clients": 2,
        "rounds": 8,
    }
    return lambda **changes: study(**settings | changes)


def findings(question, *runs):
    return [entry for entry in as_json(answers(scoreboard(runs))) if entry["question"] == question]


@pytest.mark.parametrize(
    ("method", "verdict", "ignores_the_model"),
    [("expected_gradients", "yes", False), (true_ranking, "yes", True), (random_ranking, "no", False)],
)
def test_the_true_ranking_is_faithful_and_a_random_one_is_not(planted, method, verdict, ignores_the_model):
    run = planted(
        explain=Explain(method=method, floors=False, faithfulness=True, rows=100), folds=5, central_epochs=8
    )
    [finding] = findings("faithfulness", run)
    assert finding["verdict"] == verdict
    assert ("ignore the model" in finding["text"]) == ignores_the_model
    table = run.table("faithfulness")
    assert list(table) == ["fold", "scenario", "metric", "value"] and len(table.dropna()) == 5 * 3 * 3
    gains = table.query("scenario == 'MF_DT' and metric != 'randomisation'")["value"]
    assert gains.mean() == pytest.approx(finding["estimate"])


def test_noise_leaves_exact_explanations_faithful_but_less_stable(planted):
    privacy = Privacy(epsilon=0.3, noise_source="seed", preprocessing="exact")
    [finding] = findings(
        "privacy_faithfulness", planted(explain=Explain(samples=100), privacy=privacy, folds=2)
    )
    assert finding["verdict"] == "same" and "only less stable" in finding["text"]


def test_noise_makes_a_ranking_of_the_true_features_less_faithful_to_the_model(planted):
    explain = Explain(method=true_ranking, floors=False, faithfulness=True, rows=80)
    runs = [
        planted(
            explain=explain,
            privacy=Privacy(epsilon=epsilon, noise_source="seed", preprocessing="exact"),
            folds=4,
        )
        for epsilon in (0.05, np.inf)
    ]
    [alone], [compared] = (findings("privacy_faithfulness", *given) for given in (runs[:1], runs))
    assert alone["verdict"] == "undecided" and "privacy.epsilon=inf" in alone["text"]
    assert compared["verdict"] == "worse"
    [section] = faithfulness_section(faithfulness.tested(scoreboard(runs)))
    figures = [block for block in section.blocks if isinstance(block, Figure)]
    assert figures[-1].name == "faithfulness_by_epsilon" and draw(figures[-1]).png
    assert section.blocks[-1].frame["Verdict"].tolist() == ["worse"]


@pytest.mark.parametrize("settings", [{"model": "glm"}, {"model": "trees"}, {"personal": "finetune"}])
def test_each_family_and_personal_models_are_tested(study, settings):
    explain = Explain(rows=30, background=20, floors=False, faithfulness=True)
    table = study(explain=explain, **settings).table("faithfulness").set_index("metric")
    assert table.loc[["deletion", "insertion"], "value"].min() > 0.05
    assert table["scenario"].nunique() == 2 + ("personal" in settings)


def test_a_term_of_two_columns_is_deleted_by_column(study):
    frame = pd.DataFrame(X[:400, [4, 11, 17]], columns=["a", "b", "c"]).assign(
        y=Y[:400], site=["n", "s"] * 200
    )
    table, explain = fedsim.Table(frame, "y", client_column="site"), Explain(floors=False, faithfulness=True)
    scores = [
        study(dataset=table, model=fedsim.Plugin("glm", formula=formula), explain=explain, alone=False).table(
            "faithfulness_rows"
        )["occlusion"]
        for formula in ("a + b + c", "I(a + b) + I(a - b) + c")  # One model, but for the light penalty.
    ]
    assert scores[0].mean() > 0.05
    assert (scores[0] - scores[1]).abs().median() < 0.01
