import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from fedsim.analyses.scores.bootstrap import resampled_scores
from fedsim.stats.budgets import break_even, recommended_range, usefulness_bar
from fedsim.stats.intervals import Estimate, auroc_interval, mean_interval, proportion
from fedsim.stats.resampling import Predictions
from fedsim.tasks.metrics import ACCURACY, AUROC, METRICS, SLOPE


def from_risks(labels, positive, units=None):
    positive = np.clip(positive, 1e-9, 1 - 1e-9)
    units = np.arange(len(labels)) if units is None else units
    return Predictions.of(units, labels, np.log(np.stack([1 - positive, positive], axis=1)))


def binary(source, rows, shift=1.2, decimals=8, share=0.4):
    labels = (source.random(rows) < share).astype(int)
    positive = stats.norm.cdf(source.normal(shift * (labels - 0.5))).round(decimals)
    return from_risks(labels, positive, source.integers(2**62, size=rows))


def scores_of(*by_seed, folds=1, metrics=None):
    trainings = {
        (seed, fold): rows.take(np.argsort(rows.labels, kind="stable")[fold::folds])
        for seed, rows in enumerate(by_seed)
        for fold in range(folds)
    }
    return {
        metric.name: each for metric, each in resampled_scores(trainings, metrics or METRICS.values()).items()
    }


def test_seeds_get_students_interval_and_folds_the_corrected_one():
    values = [0.8, 0.83, 0.79, 0.85, 0.81]
    plain = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values)[1:] == pytest.approx(tuple(plain))
    corrected = mean_interval(values, folds=5)
    assert (corrected.high - corrected.low) / (plain.high - plain.low) == pytest.approx(1.5)
    assert not mean_interval([0.8]).has_interval


@pytest.mark.parametrize("hits, rows", [(0, 7), (7, 7), (40, 114)])
def test_wilson_matches_scipy(hits, rows):
    expected = stats.binomtest(hits, rows).proportion_ci(method="wilson")
    assert proportion(hits / rows, rows)[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize("rows, decimals", [(30, 8), (150, 1), (5000, 8), (5000, 2)])
def test_two_class_scores_match_sklearn(rows, decimals):
    answers = binary(np.random.default_rng(rows), rows, decimals=decimals)
    truth, said, positive = answers.labels, answers.predicted, answers.positive
    assert {name: score.value for name, score in scores_of(answers).items()} == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, said),
            "f1_macro": metrics.f1_score(truth, said, average="macro"),
            "sensitivity": metrics.recall_score(truth, said),
            "specificity": metrics.recall_score(truth, said, pos_label=0),
            "auroc": metrics.roc_auc_score(truth, positive),
            "auprc": metrics.average_precision_score(truth, positive),
            "brier": metrics.brier_score_loss(truth, positive),
            "calibration": positive.mean() - truth.mean(),
            "loss": metrics.log_loss(truth, positive),
            "calibration_slope": LogisticRegression(C=np.inf, tol=1e-12)
            .fit(logit(positive)[:, None], truth)
            .coef_.item(),
            "mean_predicted": positive.mean(),
            "observed": truth.mean(),
        },
        rel=1e-5,
    )


def test_macro_f1_with_absent_classes_matches_sklearn():
    source = np.random.default_rng(0)
    truth, said = source.choice([0, 2, 5], 80), source.choice([0, 2, 3], 80)
    found = scores_of(Predictions.of(np.arange(80), truth, np.eye(6)[said]))["f1_macro"]
    assert found.value == pytest.approx(metrics.f1_score(truth, said, average="macro"))


@pytest.mark.parametrize("rows", [120, 3000])
def test_intervals_cover_the_truth_at_about_their_rate(rows):
    source = np.random.default_rng(1)
    truths = {"accuracy": stats.norm.cdf(0.6), "auroc": stats.norm.cdf(1.2 / math.sqrt(2))}
    trials = [scores_of(binary(source, rows), metrics=[ACCURACY, AUROC]) for _ in range(120)]
    closed = {
        "accuracy": proportion(truths["accuracy"], rows),
        "auroc": auroc_interval(truths["auroc"], int(0.4 * rows), int(0.6 * rows)),
    }
    for name, truth in truths.items():
        estimates = [trial[name].estimate() for trial in trials]
        assert np.mean([each.low <= truth <= each.high for each in estimates]) >= 0.89
        width = np.mean([each.high - each.low for each in estimates])
        assert width == pytest.approx(closed[name].high - closed[name].low, rel=0.1)


@pytest.mark.parametrize(("rows", "share", "folds"), [(150, 0.1, 5), (1000, 0.4, 2)])
def test_the_interval_of_a_difference_in_auroc_holds_within_folds(rows, share, folds):
    source, missed = np.random.default_rng(4), 0
    for _ in range(150):
        first = binary(source, rows, share=share)
        second = from_risks(
            first.labels, stats.norm.cdf(source.normal(1.2 * (first.labels - 0.5))), first.units
        )
        ours, theirs = (scores_of(each, folds=folds, metrics=[AUROC])["auroc"] for each in (first, second))
        missed += (ours - theirs).estimate().excludes(0)
    assert 1 <= missed <= 13


def test_the_slopes_interval_is_as_wide_as_walds():
    source = np.random.default_rng(5)
    log_odds = source.normal(-1, 1.5, 4000)
    risks = expit(log_odds)
    found = scores_of(from_risks((source.random(4000) < risks).astype(int), risks), metrics=[SLOPE])
    x = np.stack([np.ones(4000), log_odds])
    error = np.linalg.inv(x * risks * (1 - risks) @ x.T)[1, 1] ** 0.5
    _, low, high = found["calibration_slope"].estimate()
    assert low < 1 < high and high - low == pytest.approx(2 * 1.96 * error, rel=0.15)


def test_a_shift_between_two_folds_models_does_not_lower_their_auroc():
    labels = np.arange(400) % 2
    trainings = {(0, fold): from_risks(labels, 0.1 + 0.5 * fold + 0.1 * labels) for fold in (0, 1)}
    assert resampled_scores(trainings, [AUROC])[AUROC].value == 1


def test_many_tests_widen_an_interval_as_bonferroni_says():
    score = scores_of(binary(np.random.default_rng(6), 3000))["brier"]
    one, many = (score.estimate(tests).high - score.value for tests in (1, 36))
    assert many / one == pytest.approx(stats.norm.isf(0.025 / 36) / 1.96, rel=0.07)


def test_seeds_that_disagree_get_students_interval():
    labels, shares = np.arange(20_000) % 2, (0.7, 0.8, 0.84)
    wrong = np.random.default_rng(7).permutation(20_000) / 20_000
    found = scores_of(
        *(from_risks(labels, labels ^ (wrong >= share)) for share in shares), metrics=[ACCURACY]
    )
    assert found["accuracy"].estimate() == pytest.approx(mean_interval(shares), abs=0.003)


def test_repeats_of_a_patient_or_of_a_seed_do_not_narrow_the_interval():
    once = binary(np.random.default_rng(2), 150)
    expected = scores_of(once)["f1_macro"].estimate()
    assert scores_of(once.take(np.repeat(np.arange(150), 9)))["f1_macro"].estimate() == pytest.approx(
        expected
    )
    assert scores_of(once, once, once)["f1_macro"].estimate() == pytest.approx(expected)


def test_pairing_cancels_the_rows_that_both_models_share():
    first = binary(np.random.default_rng(3), 1000)
    said = first.predicted.copy()
    said[np.flatnonzero(said != first.labels)[:15]] ^= 1
    better = scores_of(from_risks(first.labels, said, first.units))["accuracy"]
    gain = (better - scores_of(first)["accuracy"]).estimate()
    assert gain.mean == pytest.approx(0.015)
    assert gain.low > 0 and better.estimate().low < scores_of(first)["accuracy"].value


def test_a_perfect_score_is_not_certain_and_one_class_has_no_auroc():
    ones = np.ones(12, int)
    scores = scores_of(from_risks(ones, np.linspace(0.6, 0.9, 12)))
    assert scores["accuracy"].estimate().low < 0.8
    assert all(
        math.isnan(scores[name].estimate().mean)
        for name in ("auroc", "auprc", "specificity", "calibration_slope")
    )


def test_hanley_mcneil_is_mann_whitneys_variance_at_chance():
    half = 1.959964 * math.sqrt((30 + 70 + 1) / (12 * 30 * 70))
    assert auroc_interval(0.5, 30, 70) == pytest.approx((0.5, 0.5 - half, 0.5 + half))


@pytest.mark.parametrize(
    "means, expected",
    [
        ([0.2, 0.83, 0.88, 0.885], (5, 10, 10)),
        ([0.2, 0.5, 0.83, 0.88], (10, None, 20)),
        ([0.85, 0.5, 0.83, 0.83], (10, 10, None)),
        ([0.2, 0.2, 0.9, 0.2], None),
    ],
)
def test_recommended_range(means, expected):
    scores = [Estimate(mean, mean - 0.02, mean + 0.02) for mean in means]
    assert recommended_range([1, 5, 10, 20], scores, usefulness_bar(0.9, 0.1, 0.01), 0.01) == expected


def test_a_reference_that_learns_nothing_sets_no_bar():
    assert usefulness_bar(0.51, 0.5, 0.01) is None


def test_break_even_passes_over_a_lucky_small_epsilon():
    gains = [Estimate(mean, mean - 0.02, mean + 0.02) for mean in (0.05, -0.01, 0.01, 0.04)]
    assert break_even([1, 3, 10, math.inf], gains) == (10, math.inf)
    assert all(map(math.isnan, break_even([1, 3], gains[:2])))
