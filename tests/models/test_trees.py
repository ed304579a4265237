"""Boosted trees against the pooled ones, scikit-learn and shap."""

import numpy as np
import pandas as pd
import pytest
import shap
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import fedsim
from fedsim import Explain, Optimizer, Plugin, Privacy, Table
from fedsim.data.encoding.stored import encoder_from_json
from fedsim.data.encoding.table_encoder import CUTS
from fedsim.federation.flower.grids import LocalGrid
from fedsim.federation.flower.stages import STAGE
from fedsim.models.trees.shapley import library_values, tree_values
from fedsim.store.files import read_json
from fedsim.study.run import prepare

N = 1200


def patients():
    draws = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "age": draws.integers(20, 90, N).astype(float),
            "potassium": draws.normal(4, 0.8, N).round(1),
            "smoker": draws.integers(0, 2, N),
            "ward": draws.choice(["Acute", "ICU", "Surgical"], N),
            "site": np.repeat(["north", "south", "west"], N // 3),
        }
    )
    score = 3 * (abs(frame.potassium - 4) > 0.7) + frame.smoker * (frame.age > 60) + (frame.ward == "ICU") - 2
    frame["died"] = (draws.random(N) < expit(score)).astype(int)
    frame["grade"] = np.array(list("abc"))[(score + draws.logistic(size=N)).clip(-1, 1).round().astype(int)]
    frame["stay"] = 8 + 2 * score + draws.normal(0, 1, N)
    frame["days"] = np.ceil(draws.exponential(100 * np.exp(-score / 2)))
    frame["event"] = (draws.random(N) < 0.7).astype(int)
    return frame


FRAME = patients()
GAPPY = FRAME.assign(age=FRAME.age.mask((FRAME.index % 5 == 0) & (FRAME.died == 1)))
FEATURES = ["age", "potassium", "smoker", "ward"]
TARGETS = [{"target": "died"}, {"target": "grade"}, {"target": "stay"}, {"target": "days", "event": "event"}]


def table(frame=GAPPY, features=FEATURES, target="died", **keys):
    return Table(frame[[*features, target, *keys.values()]], target=target, **keys)


def inputs(run, frame, name="MF"):
    return encoder_from_json(read_json(run.folder / f"models/fold0-{name}.json")["encoder"]).encode(frame)


@pytest.fixture
def trees(study):
    usual = {"model": "trees", "rounds": 8, "central_epochs": "auto", "alone": False, "dataset": table()}
    return lambda **more: study(**usual | more)


@pytest.mark.parametrize("partition", ["uni", "shards", "dirichlet", "natural"])
def test_federated_trees_are_the_central_ones(trees, partition):
    run = trees(dataset=table(client_column="site"), partition=partition)
    np.testing.assert_array_equal(run.model().nodes, run.model(name="MC").nodes)
    np.testing.assert_array_equal(run.predict(GAPPY, 0), run.predict(GAPPY, name="MC"))
    assert run.scores.auroc.min() > 0.8


@pytest.mark.parametrize("keys", TARGETS[1:], ids=str)
def test_so_are_they_for_every_task_and_their_shap_values_add_up(trees, keys):
    run = trees(dataset=table(**keys), partition="shards", explain=Explain(floors=False, rows=30))
    np.testing.assert_array_equal(run.predict(GAPPY, 0), run.predict(GAPPY, name="MC"))
    score, least = {"grade": ("accuracy", 0.6), "stay": ("r2", 0.7), "days": ("c_index", 0.62)}[
        keys["target"]
    ]
    assert run.scores[score].min() > least
    explained = run.table("shap").query("scenario == 'MF_DT'")
    total = np.stack(explained["values"]).sum(axis=1) + explained.base_value
    np.testing.assert_allclose(total, explained.output, atol=1e-4)
    if keys["target"] == "stay":
        np.testing.assert_allclose(total, run.predict(GAPPY.loc[explained.row_id], 0), atol=1e-4)


def test_secure_aggregation_changes_no_tree(trees):
    plain, masked = (
        trees(rounds=2, clients=3, privacy=each) for each in (Privacy(), Privacy(trust="secagg"))
    )
    np.testing.assert_array_equal(plain.model().nodes, masked.model().nodes)
    np.testing.assert_allclose(plain.predict(GAPPY), masked.predict(GAPPY), atol=1e-7)
    assert masked.history.bytes_up.sum() > plain.history.bytes_up.sum()


@pytest.mark.parametrize("target", ["died", "stay"])
def test_they_are_scikit_learns_where_every_value_has_a_bin(trees, target):
    features = FEATURES[:3]
    model = Plugin("trees", depth=3, rate=0.2, min_gain=0, min_leaf=30, l2=1)
    run = trees(dataset=table(GAPPY, features, target), model=model)
    train = run.table("assignments").query("split == 'train'").row_id
    peer = {"died": HistGradientBoostingClassifier, "stay": HistGradientBoostingRegressor}[target](
        max_iter=8, max_depth=3, learning_rate=0.2, min_samples_leaf=30, l2_regularization=1
    ).fit(GAPPY.loc[train, features], GAPPY.loc[train, target])
    expected = getattr(peer, "predict_proba" if target == "died" else "predict")(GAPPY.loc[train, features])
    np.testing.assert_allclose(run.predict(GAPPY.loc[train], 0), expected, atol=1e-5)


@pytest.mark.parametrize("target", ["died", "grade"])
def test_shap_values_are_those_of_shaps_tree_explainer(trees, target):
    run = trees(dataset=table(target=target), model=Plugin("trees", min_gain=1), central_epochs=0)
    x, ensemble = inputs(run, GAPPY), run.model()
    work = (ensemble, x[:25], x[500:650], np.random.default_rng(0).normal(size=(25, len(ensemble.base))))
    np.testing.assert_allclose(tree_values(*work), library_values(*work), atol=1e-6)


def test_they_stop_growing_on_shuffled_labels(trees):
    run = trees(dataset=table(FRAME.assign(died=np.roll(FRAME.died, 7))), rounds="auto")
    assert run.history["round"].max() < 20
    assert run.scores.loss.max() < 0.71


@pytest.mark.parametrize("trust", ["local", "central", "secagg"])
def test_private_stumps_find_a_curve_that_a_linear_model_cannot(study, trust):
    settings = {"dataset": table(FRAME), "rounds": "auto", "privacy": Privacy(epsilon=8, trust=trust)}
    stumps, linear = (study(model=name, alone=False, clients=3, **settings) for name in ("trees", "glm"))
    assert stumps.privacy["epsilon_spent"] <= 8
    assert stumps.scores.auroc.item() > max(0.72, linear.scores.auroc.item() + 0.1)


def test_private_stumps_are_explained_as_shap_explains_those_trees(study):
    numbers = FEATURES[:2]
    run = study(
        dataset=table(FRAME, numbers),
        model="trees",
        central_epochs=2,
        privacy=Privacy(epsilon=8),
        explain=Explain(floors=False, rows=None),
    )
    assert run.model(name="MC").trees == 2
    encoder = encoder_from_json(read_json(run.folder / "models/fold0-MF.json")["encoder"])
    explained = run.table("shap").query("scenario == 'MF_DT'")
    stumps, rows = [], FRAME.loc[explained.row_id, numbers]
    for feature, part in enumerate(encoder.parts):
        for cut in part.centre + part.scale * CUTS:
            around = rows.iloc[[0, 0]].assign(**{numbers[feature]: cut + np.array([-1e-3, 1e-3])})
            jump = np.diff(np.log(run.predict(around, 0)), axis=1)[:, 0]
            links = {
                "children_left": [1, -1, -1],
                "children_right": [2, -1, -1],
                "features": [feature, -1, -1],
            }
            stump = links | {"children_default": [1, -1, -1], "thresholds": [cut, 0, 0]}
            stump |= {"values": [[0], [0], [jump[1] - jump[0]]], "node_sample_weight": [2.0, 1, 1]}
            stumps.append({key: np.array(each) for key, each in stump.items()})
    masker = shap.maskers.Independent(rows.to_numpy(), len(rows))
    expected = shap.TreeExplainer({"trees": stumps}, masker).shap_values(rows.to_numpy())
    np.testing.assert_allclose(np.stack(explained["values"]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": Optimizer(lr=0.1)}, "optimizer.lr=0.1 cannot apply"),
        ({"participation": 0.5}, "sums of all clients"),
        ({"strategy": "fedsim.Scaffold"}, "trains on sums"),
        ({"start": "weights.safetensors"}, "start cannot apply"),
        ({"model": Plugin("trees", depth=40)}, "model.depth"),
        ({"explain": Explain(method="kernel")}, "explain.method"),
    ],
)
def test_what_cannot_apply_is_refused(quick, settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(quick(**{"model": "trees", "dataset": table(), **settings}))


def test_a_sweep_over_families_gives_one_comparison(quick, tmp_path):
    settings = {"dataset": table(FRAME), "rounds": "auto", "alone": False, "report": False, "folds": 2}
    explain = Explain(floors=False, rows=50)
    runs = fedsim.run_all(
        [quick(model=name, explain=explain, **settings) for name in ("glm", "trees", "mlp")]
    )
    tables = fedsim.write_report(runs, tmp_path / "all").parent / "tables"
    gaps = pd.read_csv(tables / "model_differences.csv").set_index(["model", "against"])
    expected = runs[1].scores.auroc.mean() - runs[0].scores.auroc.mean()
    assert gaps.loc[("trees", "glm"), "difference in AUROC"] == pytest.approx(expected)
    assert gaps.verdict["trees", "glm"] == "better" and len(gaps) == 3
    apart = pd.read_csv(tables / "model_agreement.csv").set_index(["model", "against"])["cosine distance"]
    assert apart["trees", "mlp"] < apart["trees", "glm"], "only the GLM misses the curve in potassium"


def test_large_replies_are_added_up_a_few_at_a_time_to_the_same_trees(trees, tmp_path, monkeypatch):
    settings = {"clients": 5, "rounds": 2, "central_epochs": 0}
    at_once, held, deliver = trees(**settings), [], LocalGrid.deliver

    def delivering(grid, messages):
        replies = deliver(grid, messages)
        held.append([len(reply.content[STAGE]["sums"]) for reply in replies if STAGE in reply.content])
        return replies

    monkeypatch.setattr(LocalGrid, "deliver", delivering)
    monkeypatch.setattr("fedsim.federation.flower.stages.MOST_HELD_BYTES", 20_000)
    in_parts = trees(**settings, output=tmp_path / "in parts")
    assert {1, 2, 5} <= set(map(len, held)) and all(len(sizes) <= 1 or sum(sizes) < 21_000 for sizes in held)
    np.testing.assert_array_equal(in_parts.predict(GAPPY), at_once.predict(GAPPY))


@pytest.mark.parametrize(
    ("limit", "trust", "cause"), [(1000, "local", r"\d+ nodes x"), (5000, "secagg", "x 5 clients under")]
)
def test_trees_whose_levels_could_be_too_large_are_refused_before_the_first(
    trees, monkeypatch, limit, trust, cause
):
    monkeypatch.setattr("fedsim.models.trees.growth.MOST_TREE_BINS", limit)
    monkeypatch.setattr("fedsim.models.trees.growth._best_splits", None)
    with pytest.raises(fedsim.FedsimError, match=f"{cause}.*above the limit of {limit:,}"):
        trees(clients=5, central_epochs=0, privacy=Privacy(trust=trust))
