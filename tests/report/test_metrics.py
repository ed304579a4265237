"""The table of metrics, as training, the stored files and the report use it."""

import math

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from fedsim.analyses.scores.bootstrap import resampled_scores
from fedsim.report.render.blocks import TableBlock
from fedsim.report.runs.groups import group_runs
from fedsim.report.runs.scores import ScoredFromRows
from fedsim.report.sections import joining, scores
from fedsim.stats.resampling import Predictions, Resamples
from fedsim.tasks.metrics import METRICS, Metric, score


def answers(seed, rows, classes):
    """Some classes neither occur nor are predicted."""
    source = np.random.default_rng(seed)
    present = source.choice(classes, max(2, 2 * classes // 3), replace=False)
    logits = np.full((rows, classes), -9.0)
    logits[:, present] = source.normal(size=(rows, len(present)))
    return source.choice(present, rows), log_softmax(logits, axis=1).astype(np.float32)


@pytest.mark.parametrize("classes", [2, 10, 62, 300])
def test_scores_keep_the_order_of_their_sums(classes):
    """A last bit can decide the round at which training stops."""
    for seed in range(20):
        labels, logs = answers(seed, 1 + 500 * seed, classes)
        said = logs.argmax(axis=1)
        assert score(labels, logs, ["accuracy", "f1_macro", "loss"]) == {
            "accuracy": metrics.accuracy_score(labels, said),
            "f1_macro": np.mean(metrics.f1_score(labels, said, average=None)),
            "loss": -logs[np.arange(len(labels)), labels].mean(dtype=np.float64),
        }


@pytest.mark.parametrize("classes", [2, 62])
def test_the_bootstrap_is_centred_on_the_point_score(classes):
    labels, logs = answers(0, 900, classes)
    rows = Predictions.of(np.arange(900), labels, logs)
    found = {
        metric.name: each.value for metric, each in resampled_scores({(0, 0): rows}, METRICS.values()).items()
    }
    point = score(labels, logs, list(METRICS))
    assert set(point) == set(found) and len(found) == (12 if classes == 2 else 3)
    assert found == pytest.approx({name: point[name] for name in found}, abs=1e-12)


def test_no_rows_give_nan():
    found = score(np.zeros(0, int), np.zeros((0, 3), np.float32))
    assert list(found) == ["accuracy", "f1_macro", "loss"] and all(map(math.isnan, found.values()))


@pytest.mark.parametrize("counts", [[70, 30], [5, 95], [10, 0, 25, 3]])
def test_guessing_scores_are_the_best_of_scikit_learns_dummies(counts):
    labels = np.repeat(np.arange(len(counts)), np.multiply(counts, 500))
    prior, drawn = (
        DummyClassifier(strategy=name, random_state=0).fit(labels, labels) for name in ("prior", "stratified")
    )
    risks = prior.predict_proba(labels)
    expected = {"accuracy": prior.score(labels, labels), "loss": metrics.log_loss(labels, risks)}
    if len(counts) == 2:
        expected |= {
            "auroc": 0.5,
            "auprc": metrics.average_precision_score(labels, risks[:, 1]),
            "brier": metrics.brier_score_loss(labels, risks[:, 1]),
        }
    rows = Resamples(Predictions(labels, labels, labels, labels))
    assert {name: METRICS[name].guessing.of(rows).item() for name in expected} == pytest.approx(expected)
    constant, by_shares = (
        metrics.f1_score(labels, each.predict(labels), average="macro") for each in (prior, drawn)
    )
    assert constant < METRICS["f1_macro"].guessing.of(rows).item() == pytest.approx(by_shares, abs=0.01)


@pytest.mark.parametrize("risks", [[0.1, 0.2, 0.7, 0.8], [0.8, 0.7, 0.2, 0.1], [0.3, 0.3, 0.3, 0.3]])
def test_risks_that_separate_the_classes_or_do_not_vary_have_no_slope(risks):
    logs = np.log(np.stack([np.subtract(1, risks), risks], axis=1))
    assert math.isnan(score(np.array([0, 0, 1, 1]), logs)["calibration_slope"])


def test_a_new_metric_needs_only_its_line_in_the_table(stored, monkeypatch):
    errors = Metric(
        "errors",
        "error rate",
        False,
        lambda counts: 1 - counts.true_positives.sum(axis=1) / counts.total,
        guess=lambda counts: 1 - counts.shares.max(axis=1),
    )
    monkeypatch.setitem(METRICS, "errors", errors)
    run = stored(accuracy={"MF": 0.9, "MC": 0.95, "alone": 0.7})
    board = {group: ScoredFromRows(group) for group in group_runs([run])}
    blocks = [*scores.section(board, set()).blocks, *joining.section(board).blocks]
    tables = {block.name: block.numbers for block in blocks if isinstance(block, TableBlock)}
    assert tables["scores"]["error rate"].tolist() == pytest.approx([0.05, 0.1])
    assert tables["federated_minus_central"]["error rate"].tolist() == pytest.approx([0.05])
    gains = tables["joining_gain"].query("client != '(all)'")
    assert gains["gain in error rate"].tolist() == pytest.approx((-gains["gain in accuracy"]).tolist())
