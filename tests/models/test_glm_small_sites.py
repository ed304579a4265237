"""A GLM among many small sites, against statsmodels' conditional logistic and stratified Cox fits."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logsumexp
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import fedsim
from fedsim.models.glm import small_sites
from fedsim.models.glm.inference import Fitter
from fedsim.models.glm.sums import INTERCEPTS, SITE_SHARES, SITES, SLOPES
from fedsim.tasks.survival import CLOGLOG, Survival
from fedsim.types import Rows

TERMS = ["severity", "treated"]
pytestmark = pytest.mark.filterwarnings("ignore:Dropped .* groups")


def patients(sizes):
    """Sites differ in risk and in severity. Both terms have a true log ratio of 1."""
    draws, site = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    level = draws.normal(size=len(sizes))[site]
    frame = pd.DataFrame({"site": site, "severity": draws.normal(level / 2)})
    frame["treated"] = draws.integers(0, 2, len(site))
    score = level + frame.severity + frame.treated - 0.5
    days, end = draws.exponential(100 * np.exp(-score)), draws.exponential(200, len(site))
    return frame.assign(
        died=1 * (draws.random(len(site)) < expit(score)),
        days=np.minimum(days, end).round() + 1,
        event=np.where(days < end, 1, draws.choice([0, 2], len(site))),
    )


FRAME = patients([1, 2, 60, *range(4, 13), *range(4, 13), *range(4, 13)])


@pytest.fixture
def fit(tmp_path):
    def fitted(frame, target, **keys):
        table = fedsim.Table(frame, target, client_column="site", confirm=list(frame), **keys)
        model = fedsim.Plugin("glm", formula="severity + treated")
        alone = {"folds": 0, "alone": False, "explain": None, "report": False, "table_one": False}
        return fedsim.run(fedsim.Experiment(dataset=table, model=model, output=tmp_path, workers=1, **alone))

    return fitted


def slopes(run):
    return run.table("coefficients").query("model == 'MF' and role == 'term'")


def test_odds_ratios_are_those_of_conditional_logistic_regression(fit):
    run = fit(FRAME, "died")
    expected = ConditionalLogit(FRAME.died, FRAME[TERMS], groups=FRAME.site).fit(method="newton")
    np.testing.assert_allclose(slopes(run).estimate, expected.params, rtol=1e-6)
    np.testing.assert_allclose(slopes(run).standard_error, expected.bse, rtol=1e-5)
    assert run.summary["coefficients"]["small_sites"] == "conditional" and not run.summary["warnings"]
    by_site = FRAME.assign(risk=run.predict(FRAME)[:, 1]).groupby("site")[["died", "risk"]].mean()
    mixed = by_site.query("0 < died < 1")
    np.testing.assert_allclose(mixed.risk, mixed.died, atol=1e-6)


def test_hazard_ratios_of_each_cause_are_those_of_a_stratified_cox_model(fit):
    found = slopes(fit(FRAME, "days", event="event", competing=[2]))
    for cause, (_, lines) in enumerate(found.groupby("cause", sort=False), 1):
        failed = FRAME.event == cause
        expected = sm.PHReg(FRAME.days, FRAME[TERMS], failed, strata=FRAME.site, ties="efron").fit()
        np.testing.assert_allclose(lines.estimate, expected.params, rtol=1e-6)
        np.testing.assert_allclose(lines.standard_error, expected.bse, rtol=1e-6)
    assert cause == 2


def test_a_patients_rows_share_one_score_in_a_stratified_cox_model(fit):
    frame = patients([20] * 9).assign(patient=np.arange(180) // 2, event=lambda rows: rows.event == 1)
    frame["days"] += np.linspace(0, 0.5, len(frame))  # statsmodels' residuals ignore ties.
    found = slopes(fit(frame, "days", event="event", group_column="patient"))
    expected = sm.PHReg(frame.days, frame[TERMS], frame.event, strata=frame.site).fit()

    def score(patient):
        """Differentiate the partial likelihood's gradient by the weight of one patient's rows."""
        x, risks = frame[TERMS].to_numpy(), np.exp(frame[TERMS].to_numpy() @ expected.params)
        days, site = frame.days.to_numpy(), frame.site.to_numpy()
        weights = 1 + 1e-20j * (frame.patient == patient).to_numpy()
        at_risk = (days >= days[:, None]) * (site == site[:, None]) * risks * weights
        return (
            weights * frame.event.to_numpy() @ (x - at_risk @ x / at_risk.sum(axis=1)[:, None])
        ).imag * 1e20

    moves = np.array([score(patient) for patient in range(90)]) @ expected.cov_params()
    ratios = found.standard_error / np.sqrt((moves**2).sum(axis=0))
    assert ratios.iloc[0] == pytest.approx(ratios.iloc[1]) and 1 < ratios.iloc[0] < 1.07  # The small sample.


def test_a_planted_odds_ratio_is_found_where_an_intercept_for_each_site_misses_it(fit):
    frame = patients([4] * 150)
    line = slopes(fit(frame, "died")).iloc[0]
    mixed = frame[frame.groupby("site").died.transform("nunique") == 2]
    dummies = sm.Logit(mixed.died, mixed[TERMS].join(pd.get_dummies(mixed.site, dtype=float))).fit(disp=0)
    assert line.low < 1 < line.high < dummies.params["severity"]


def test_times_known_by_interval_are_corrected_with_no_more_requests():
    task = Survival("years", "event", 5, edges=(1, 2, 3, 4, 5), baseline=(-1.5,) * 5, link=CLOGLOG)
    draws, site = np.random.default_rng(0), np.repeat(np.arange(40), 6)
    start = {SLOPES: np.zeros((1, 1)), INTERCEPTS: np.array(task.baseline), SITES: np.zeros((40, 1))}
    start[SITE_SHARES], remedies = np.full(40, 1 / 40), ("", small_sites.remedy(task, [6] * 40))
    estimates, requests = {remedy: [] for remedy in remedies}, Counter()

    def totals(remedy, rows, kind, weights):
        requests[remedy] += 1
        return kind(task, weights, rows)

    for _ in range(10):
        level = draws.normal(0, 0.5, 40)[site]
        severity = draws.normal(level)
        years = np.ceil(draws.exponential(4 * np.exp(-level - severity)))
        x, y = (
            np.column_stack([severity, site, np.ones(240)]),
            np.column_stack([years.clip(1, 5), years <= 5]),
        )
        for remedy in remedies:
            fitted = Fitter([0], remedy=remedy).fit(
                [partial(totals, remedy, Rows(x, y, np.arange(240)))], start
            )
            estimates[remedy].append(fitted.weights[SLOPES].item())
    bias = {remedy: np.mean(values) - 1 for remedy, values in estimates.items()}
    assert bias[""] > 0.15 and abs(bias["corrected"]) < bias[""] / 2
    assert requests["corrected"] == requests[""]


def test_three_classes_have_the_chance_of_their_order_among_all_orders(monkeypatch):
    draws, y = np.random.default_rng(0), np.array([0, 0, 0, 1, 1, 1, 3, 3])  # The site lacks one class.
    x, point = draws.normal(size=(8, 2)), draws.normal(0, 0.5, 8)
    orders = np.array(sorted(set(itertools.permutations(y))))

    def loss(vector):
        outputs = x @ vector.reshape(4, 2).T
        return logsumexp(outputs[np.arange(8), orders].sum(axis=1)) - outputs[np.arange(8), y].sum()

    for most, tolerance in ((2**15, 1e-5), (0, 0.3)):  # Exactly, and by the saddlepoint.
        monkeypatch.setattr(small_sites, "_MOST_EXACT_VALUES", most)
        found = small_sites._of_classes(x, x @ point.reshape(4, 2).T, y)
        gradient, hessian = approx_fprime(point, loss, centered=True), approx_hess(point, loss)
        assert found.loss == pytest.approx(loss(point), abs=tolerance)
        np.testing.assert_allclose(found.scores.sum(axis=0), gradient, atol=tolerance / 3)
        np.testing.assert_allclose(found.hessian, hessian, atol=tolerance)
