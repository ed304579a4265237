"""Hazard ratios and risks of whole studies, against lifelines and statsmodels and what generated the rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from lifelines import AalenJohansenFitter, CoxPHFitter
from statsmodels.api import families
from torch import nn

from fedsim import FedsimError, Plugin, Privacy, Table
from fedsim.report.findings.questions import answers, as_json
from fedsim.report.runs.scores import scoreboard
from fedsim.study.run import prepare
from fedsim.tasks import metrics

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
PLAIN = {"alone": False, "rounds": "auto"}


def drawn(rows, seed, slope, follow_up, rival=0.0):
    """Two hospitals' patients. The event's hazard is exp(slope x), and death's `rival` exp(-x / 2)."""
    draws = np.random.default_rng(seed)
    x, site = draws.normal(size=rows).round(3), np.arange(rows) % 2
    relapse, death = draws.exponential(np.exp([-slope * x, x / 2]) / [[1], [rival or 1e-12]])
    ends = np.array([draws.uniform(0, 1, rows) * np.take(follow_up, site), relapse, death])
    status = np.array(["alive", "relapse", "died"])[ends.argmin(axis=0)]
    return pd.DataFrame({"site": site, "x": x, "years": ends.min(axis=0).round(5), "status": status})


def relapse(frame, **keys):
    return Table(frame, "years", event="status", positive="relapse", client_column="site", **keys)


def log_ratios(run):
    return run.table("coefficients").query("model == 'MF'").set_index("term").estimate


def scores_of(run):
    board = scoreboard([run])
    return next(iter(board.values())).scores()


COMPETING = drawn(2000, 0, 0.7, (5, 5), rival=2.0)


@pytest.mark.parametrize(
    ("file", "time", "event", "positive", "site", "columns"),
    [
        ("trials/ncctg_lung.csv", "time", "status", 2, "inst", ["age", "sex", "ph.ecog"]),
        ("stroke/survival.csv", "TD", "DIED", 1, "COUNTRY", ["AGE", "RSBP", "RDELAY"]),
    ],
)
def test_hazard_ratios_lie_within_a_quarter_of_a_standard_error_of_coxs(
    study, real_data, file, time, event, positive, site, columns
):
    frame = pd.read_csv(real_data / file, usecols=[time, event, site, *columns]).dropna(subset=[time, site])
    frame = frame[(frame[event] == positive).groupby(frame[site]).transform("any")]  # Or Cox's fit fails.
    table = Table(frame, time, event=event, positive=positive, client_column=site)
    run = study(dataset=table, model=Plugin("glm", missing="complete"), folds=0, table_one=False, **PLAIN)
    rows = pd.get_dummies(frame.dropna(), columns=[site], drop_first=True, dtype=float)
    cox = CoxPHFitter().fit(rows.assign(**{event: rows[event] == positive}), time, event)
    assert ((log_ratios(run) - cox.params_) / cox.standard_errors_)[columns].abs().lt(0.25).all()


def test_yearly_visits_get_the_hazard_ratio_of_grouped_times(study):
    frame = pd.read_csv(INPUTS / "yearly_visits.csv")
    found = log_ratios(study(dataset=Table(frame, "years", event="died"), model="glm", **PLAIN))
    years = pd.concat(frame[frame.years >= year].assign(year=year) for year in range(1, 5))
    years["failed"] = years.died * (years.years == years.year)
    cloglog = families.Binomial(families.links.CLogLog())
    expected = smf.glm("failed ~ C(year) + age + treated", years, family=cloglog).fit(tol=1e-12).params
    np.testing.assert_allclose(found[["age", "treated"]], expected[["age", "treated"]], rtol=1e-5)
    assert found["treated"] == pytest.approx(-0.95, abs=0.05)  # Cox's, which so many ties draw towards 0


@pytest.mark.parametrize("model", ["near_linear", "trees"])
def test_networks_and_trees_fit_their_baseline(study, model):
    frame = drawn(2000, 1, 1.5, (4, 4))
    run = study(dataset=relapse(frame, horizon=0.2), model=model, **PLAIN)
    risks = pd.DataFrame({"predicted": run.predict(frame), "true": -np.expm1(-0.2 * np.exp(1.5 * frame.x))})
    quarters = risks.groupby(pd.qcut(frame.x, 4)).mean()
    np.testing.assert_allclose(quarters.predicted, quarters.true, rtol=0.25)  # 70% off with a fixed one


def test_the_kernels_train_the_baseline_as_autograd_does(study):
    table = relapse(COMPETING[:300], competing="died")
    fast, plain = (study(dataset=table, alone=False, fast=fast) for fast in (True, False))
    np.testing.assert_allclose(fast.predict(COMPETING[:50]), plain.predict(COMPETING[:50]), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        *({"model": name} for name in ("glm", "near_linear", "trees")),
        {"privacy": Privacy(epsilon=8, trust="central")},
    ],
    ids=["glm", "network", "trees", "private"],
)
def test_risks_beside_a_competing_event_are_cumulative_incidences(study, settings):
    table = relapse(COMPETING, competing=["died"], horizon=1, bounds={"years": [0, 4]})
    run, codes = study(dataset=table, **settings, **PLAIN), {"alive": 0, "relapse": 1, "died": 2}
    fitter = AalenJohansenFitter(calculate_variance=False, seed=0)
    expected = fitter.fit(COMPETING.years, COMPETING.status.map(codes), 1).predict(1)
    risks, (event, death) = run.predict(COMPETING), np.exp([0.7 * COMPETING.x, np.log(2) - COMPETING.x / 2])
    assert risks.mean() == pytest.approx(expected, abs=0.02)
    assert np.abs(risks + event / (event + death) * np.expm1(-event - death)).mean() < 0.05
    assert scores_of(run)[metrics.OBSERVED].value == pytest.approx(expected, abs=0.06)
    assert set(run.table("predictions").event) == {0, 1, 2}


def test_a_competing_event_is_asked_about_and_its_key_checked(quick):
    with pytest.raises(FedsimError, match=r'"dataset.competing=\[died\]"'):
        prepare(quick(dataset=relapse(COMPETING)))
    for value, error in {"dead": "never has", "relapse": "in both"}.items():
        with pytest.raises(FedsimError, match=error):
            prepare(quick(dataset=relapse(COMPETING, competing=value)))
    with pytest.raises(FedsimError, match=r"names values of dataset\.event"):
        Table(COMPETING, "status", competing="died")
    coded = COMPETING.assign(status=COMPETING.status.map({"alive": 0, "relapse": 1, "died": 2}))
    targets = Table(coded, "years", event="status", competing=2).load(0, None).targets
    np.testing.assert_array_equal(targets[:, 1], coded.status)


def test_a_network_with_one_score_is_refused_where_events_compete(quick):
    with pytest.raises(FedsimError, match="or 2 outputs a row"):
        prepare(quick(dataset=relapse(COMPETING, competing="died"), model=lambda: nn.Linear(1, 1)))


def test_a_true_model_is_calibrated_though_follow_up_differs_by_site(study):
    frame = drawn(3000, 2, 1.0, (0.3, 6))
    frame["x"] += 2.0 * frame.site  # The long-followed site's patients are at more risk.
    ends = np.random.default_rng(3).exponential(4 * np.exp(-frame.x)), np.where(frame.site, 6, 0.3)
    frame = frame.assign(years=np.minimum(*ends), status=np.where(ends[0] < ends[1], "relapse", "alive"))
    run = study(dataset=relapse(frame, horizon=2, confirm=["x", "years"]), model="glm", folds=2, **PLAIN)
    [found] = [each for each in as_json(answers(scoreboard([run]))) if each["question"] == "calibration"]
    assert found["verdict"] != "off" and scores_of(run)[metrics.SLOPE].value == pytest.approx(1, abs=0.15)
    assert abs(scores_of(run)[metrics.EXCESS_RISK].value) < 0.02
