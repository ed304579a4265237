"""Regression and survival: metrics against scikit-learn and lifelines, losses against autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from lifelines import AalenJohansenFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from sklearn import metrics as sk

from fedsim.analyses.scores.bootstrap import model_scores
from fedsim.clients import target as task_fitting
from fedsim.clients.local_data import LocalData
from fedsim.clients.query import Released
from fedsim.report.runs.curves import RiskGroup
from fedsim.stats import censoring
from fedsim.stats.resampling import Predictions, curve_times, resample
from fedsim.tasks import metrics
from fedsim.tasks.classification import Classification
from fedsim.tasks.registry import stored_task
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival
from fedsim.types import Rows

SURVIVAL = Survival("t", "e", 1.0, edges=(0.3, 1.0, 2.5), baseline=(-1.0, -0.5, 0.2))
COMPETING = replace(SURVIVAL, baseline=(-1.0, -0.5, 0.2, -2.0, 0.1, -0.3), causes=2)


def censored(seed, rows=300, digits=8):
    """Exponential times, their events, and the true risks up to a horizon of 1."""
    draws = np.random.default_rng(seed)
    rates = np.exp(draws.normal(size=rows).round(digits) - 0.5)
    failure, end = draws.exponential(1 / rates), draws.uniform(0, 3, rows)
    times, events = np.minimum(failure, end).round(digits), (failure <= end).astype(float)
    risks = -np.expm1(-rates[:, None] * curve_times(1.0))
    return Predictions.of_times(np.arange(rows), times, events, risks, 1.0)


def test_errors_equal_scikit_learns():
    draws = np.random.default_rng(0)
    y = 1e6 + draws.normal(size=200)
    said = y + draws.normal(0.3, 0.5, 200)
    expected = [sk.root_mean_squared_error(y, said), sk.mean_absolute_error(y, said), sk.r2_score(y, said)]
    found = metrics.score_rows(Predictions(np.arange(200), y, said))
    assert found == pytest.approx(dict(zip(("rmse", "mae", "r2"), expected, strict=True)))


@pytest.mark.parametrize("digits", [0, 1, 8])
@pytest.mark.parametrize("size", [9, 64, 301])
def test_the_c_index_equals_lifelines_whatever_the_ties(size, digits):
    rows = censored(size, size, digits)
    expected = concordance_index(rows.labels, -rows.predicted, rows.events)
    assert metrics.score_rows(rows)["c_index"] == pytest.approx(expected)


def test_the_integrated_brier_score_is_grafs():
    rows = censored(1)
    followed, scores = KaplanMeierFitter().fit(rows.labels, 1 - rows.events).predict, []
    for time, risks in zip(curve_times(1.0), rows.risks.T, strict=True):
        failed = (rows.labels <= time) * rows.events * (1 - risks) ** 2 / followed(rows.labels - 1e-10).values
        scores.append(np.mean(failed + (rows.labels > time) * risks**2 / followed(time)))
    assert metrics.score_rows(rows)["integrated_brier"] == pytest.approx(np.mean(scores))


def test_kaplan_meier_and_its_band_equal_lifelines():
    rows, times = censored(2, digits=1), np.array([0.1, 0.5, 1.0])
    expected = KaplanMeierFitter().fit(rows.labels, rows.events, timeline=times)
    share, *band = RiskGroup("all", rows).survival(times)
    np.testing.assert_allclose(share, expected.predict(times))
    np.testing.assert_allclose(np.transpose(band), expected.confidence_interval_)
    assert model_scores({(0, 0): rows}, [])[metrics.OBSERVED].value == pytest.approx(1 - share[-1])


def competing(seed, rows=300):
    rows = censored(seed, rows)
    return replace(rows, events=rows.events * np.random.default_rng(seed).integers(1, 3, len(rows.events)))


def test_the_cumulative_incidence_and_its_variance_equal_lifelines():
    rows, times = competing(6), np.array([0.1, 0.5, 1.0])
    expected = AalenJohansenFitter().fit(rows.labels, rows.events, 1)
    risk, variance = censoring.cumulative_incidence(rows.labels, rows.events, times)
    np.testing.assert_allclose(risk, expected.predict(times))
    np.testing.assert_allclose(variance, expected.variance_.asof(times))
    assert model_scores({(0, 0): rows}, [])[metrics.OBSERVED].value == pytest.approx(risk[-1])


def test_in_the_c_index_a_competing_event_outlasts_every_event():
    rows = competing(7, 80)
    times, risks, rival = rows.labels, rows.predicted, rows.events == 2
    pairs = (rows.events == 1)[:, None] & ((times[:, None] < times) | rival)
    assert metrics.score_rows(rows)["c_index"] == pytest.approx((risks[:, None] > risks)[pairs].mean())


def test_censoring_is_weighed_within_sites():
    long, short = censored(8), censored(9)
    short = replace(short, labels=np.minimum(short.labels, 0.4), events=short.events * (short.labels < 0.4))
    both = replace(Predictions.joined([long, short]), sites=np.repeat([0, 1], 300))
    times = np.array([0.3, 1.0])
    expected = np.concatenate([rows.outcomes_by(times)[1] for rows in (long, short)])
    np.testing.assert_array_equal(both.outcomes_by(times)[1], expected)
    assert np.isnan(expected[300:, 1]).all()
    alone, together = (model_scores({(0, 0): rows}, []) for rows in (long, both))
    for metric in (metrics.OBSERVED, metrics.MEAN_RISK, metrics.SLOPE):
        assert together[metric].value == pytest.approx(alone[metric].value)


@pytest.mark.parametrize("metric", [metrics.C_INDEX, metrics.INTEGRATED_BRIER], ids=lambda each: each.name)
def test_resamples_spread_as_new_samples_do(metric):
    lines = np.array([metric.of(resample(censored(seed))) for seed in range(100)])
    assert lines[:, 1:].std(axis=1).mean() == pytest.approx(lines[:, 0].std(), rel=0.25)


def test_calibration_is_not_judged_from_a_few_rows_that_were_followed_so_long():
    rows = censored(3)
    short = np.flatnonzero(rows.labels < 1)
    assert metrics.OBSERVED in model_scores({(0, 0): rows}, [])
    assert metrics.OBSERVED not in model_scores(
        {(0, 0): rows.take(np.append(short, rows.labels.argmax()))}, []
    )


@pytest.mark.parametrize(
    ("task", "outputs"),
    [
        (Classification(("a", "b")), 1),
        (Classification(("a", "b", "c")), 3),
        (Regression("y", centre=3.0, scale=2.0), 1),
        (SURVIVAL, 1),
        (SURVIVAL, 3),
        (replace(SURVIVAL, link="cloglog"), 1),
        (replace(SURVIVAL, link="cloglog"), 3),
        (COMPETING, 2),
        (replace(COMPETING, link="cloglog"), 6),
    ],
)
def test_gradients_and_curvatures_equal_autograds(task, outputs):
    rows, given = censored(4, 12), np.random.default_rng(0).normal(size=(12, outputs))
    targets = task.made_up_targets(12)
    if isinstance(task, Survival):
        targets = np.stack([np.append(rows.labels[:-2], (0, 9)), np.arange(2, 14) % (task.causes + 1)], 1)

    def loss(at):
        return task.losses(at, torch.from_numpy(targets)).sum()

    at = torch.from_numpy(given)
    gradients, curvatures = task.gradients_and_curvatures(given, targets)
    np.testing.assert_allclose(gradients, torch.autograd.functional.jacobian(loss, at), atol=1e-7)
    hessian = torch.autograd.functional.hessian(loss, at).reshape(given.size, -1)
    np.testing.assert_allclose(curvatures.ravel(), hessian.diag(), atol=1e-7)
    if isinstance(task, Survival):
        np.testing.assert_allclose(hessian, hessian.diag().diag(), atol=1e-12)
    assert task.losses_and_gradients(given, targets)[0].sum() == pytest.approx(loss(at).item())


def totals(task, parts, noise=0.0):
    clients = [LocalData(0, 0, 0, *[Rows(part, part, np.arange(len(part)))] * 2, task=task) for part in parts]
    draws = np.random.default_rng(0)

    def summing(query):
        total = sum(query.run(each, draws) for each in clients)
        return Released(total + draws.normal(0, noise, total.shape), noise)

    return summing


def test_a_task_is_fitted_from_sums_under_any_partition():
    rows = censored(5, 4000)
    times, task = np.stack([rows.labels, rows.events], 1), Survival("t", "e", 1.0)
    whole, parted = (
        task_fitting.fit_task(task, totals(task, parts), 4000)
        for parts in ([times], [times[rows.events == 0], times[rows.events == 1]])
    )
    assert parted.edges == whole.edges
    np.testing.assert_allclose(parted.baseline, whole.baseline)
    at = np.array([0.2, 0.7, 1.5])
    expected = 1 - KaplanMeierFitter().fit(rows.labels, rows.events).predict(at)
    np.testing.assert_allclose(whole.risks(np.zeros((1, 1)), at)[0], expected, atol=0.01)

    task, values = Regression("y"), 1e9 + rows.labels
    fitted = task_fitting.fit_task(task, totals(task, np.split(values, 4)), 4000)
    assert (fitted.centre - 1e9, fitted.scale) == pytest.approx((rows.labels.mean(), values.std()), rel=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_every_interval_has_an_event_of_each_cause_and_a_finite_hazard(seed):
    draws = np.random.default_rng(seed)
    rows, causes = int(draws.integers(1, 400)), 1 + seed % 2
    times = draws.exponential(draws.choice([1, 3, 300]), rows).round()
    events = draws.choice(causes + 1, rows, p=draws.dirichlet(np.ones(causes + 1)))
    targets, task = np.stack([times, events], 1), Survival("t", "e", 1.0, causes=causes)
    fitted = task_fitting.fit_task(task, totals(task, [targets]), rows)
    assert np.isfinite(fitted.baseline).all() and stored_task(fitted.to_json()) == fitted
    gradients = fitted.losses_and_gradients(np.array([fitted.baseline] * rows), targets)[1].sum(axis=0)
    if min(len(set(times[(events == cause) & (times > 0)])) for cause in range(1, causes + 1)) > 12:
        np.testing.assert_allclose(gradients, 0, atol=1e-9)


def test_risks_equal_the_closed_forms_of_constant_hazards():
    widths, times = np.diff(SURVIVAL.edges, prepend=0), np.array([0, 0.1, 0.3, 2.0, 2.5])
    outputs = np.log([[*(0.4 * widths), *(1.1 * widths)]])
    np.testing.assert_allclose(SURVIVAL.risks(outputs[:, :3], times)[0], 1 - np.exp(-0.4 * times))
    np.testing.assert_allclose(COMPETING.risks(outputs, times)[0], 0.4 / 1.5 * (1 - np.exp(-1.5 * times)))
    extreme = COMPETING.risks(np.array([[1e9, 0], [-1e9, -1e9], [1e9, 1e9], [np.nan, 0]]), times[-1:])[:, 0]
    np.testing.assert_allclose(
        extreme, [1, 0, 0.5, COMPETING.risks(np.zeros((1, 2)), times)[0, -1]], atol=1e-9
    )


def test_a_stored_model_of_logit_hazards_predicts_what_it_did():
    stored = {key: value for key, value in SURVIVAL.to_json().items() if key != "link"}
    first, second, third = np.exp(0.7 + np.array(SURVIVAL.baseline))
    spared = [1 + first / 3, (1 + first) * (1 + second), (1 + first) * (1 + second) * (1 + third)]
    risks = stored_task(stored).risks(np.array([[0.7]]), np.array([0.1, 1, 9]))
    np.testing.assert_allclose(risks[0], 1 - 1 / np.array(spared))


@pytest.mark.parametrize(("mean", "sd"), [(120, 20), (-3e6, 1e6), (0, 0.01), (37, 2)])
def test_noised_histograms_find_a_targets_scale_whatever_its_units(mean, sd):
    values = np.random.default_rng(0).normal(mean, sd, 4000)
    values[0] = 1e30
    release = totals(None, [values], noise=30)
    fitted = task_fitting.fit_task_privately(Regression("y"), release, 4000)
    assert abs(fitted.centre - mean) < sd and 0.5 < fitted.scale / sd < 2


@pytest.mark.parametrize(
    "arrays", [{}, {"ends": np.array([0.0, 2]), "bins": np.array(12)}, {"edges": [1, 2]}]
)
def test_a_row_adds_one_to_one_bin_of_a_targets_histogram(arrays):
    for time in (0, 1e-300, 1, 2, 1e149):
        counts = totals(COMPETING, [np.array([[time, 2.0]])])(task_fitting.TargetHistogram(**arrays)).total
        assert np.abs(counts).sum() == counts.max() == 1
