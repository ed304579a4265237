"""The check of proportional hazards: against statsmodels and lifelines, and where the answer is known."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter
from lifelines.statistics import proportional_hazard_test

from fedsim import Plugin, Table
from fedsim.report.runs.groups import group_runs
from fedsim.report.sections import proportional_hazards


def drawn(rows, seed, fading=False):
    """The baseline hazard falls steeply. A `fading` treatment works only until time 0.3."""
    draws = np.random.default_rng(seed)
    age, treated, site = draws.normal(60, 10, rows).round(), draws.integers(0, 2, rows), np.arange(rows) % 3
    stage = draws.choice(["I", "II", "III"], rows)
    total = draws.exponential(np.exp(-0.04 * (age - 60) - 0.5 * (stage == "III") - 0.3 * site))
    ratio, turn = np.where(treated, 0.4, 1), 0.3**0.5 if fading else 1e9
    times = np.where(total < ratio * turn, total / ratio, total + (1 - ratio) * turn) ** 2
    ends = draws.uniform(0, 3, rows)
    columns = {"site": site, "age": age, "treated": treated, "stage": stage}
    return pd.DataFrame(columns | {"years": np.minimum(times, ends), "died": (times < ends) * 1})


@pytest.fixture
def checked(study):
    def run(frame, model="glm", **keys):
        table = Table(frame, **{"target": "years", "event": "died", **keys})
        return study(dataset=table, model=model, folds=0, rounds="auto", alone=False, table_one=False)

    return run


def by_variable(run):
    return run.table("proportional_hazards").set_index("variable")


def test_the_statistics_equal_statsmodels_score_tests_on_person_periods(checked):
    frame = drawn(600, 0)
    run = checked(frame, client_column="site")
    names = run.table("coefficients").query("model == 'MF'").term
    spans = names.str.extract(r"^intercept \((.*) to (.*)\)").dropna().astype(float).to_numpy()
    periods = pd.concat(
        frame[frame.years > start].assign(interval=at, start=start, end=end)
        for at, (start, end) in enumerate(spans)
    ).reset_index()
    x = pd.get_dummies(
        periods[["age", "treated", "stage", "site"]], columns=["stage", "site"], drop_first=True, dtype=float
    )
    failed, exposure = (
        periods.died * (periods.years <= periods.end),
        periods.years.clip(upper=periods.end) - periods.start,
    )
    design = x.join(pd.get_dummies(periods.interval, dtype=float))
    fit = sm.GLM(failed, design.to_numpy(), sm.families.Poisson(), exposure=exposure).fit(tol=1e-13)
    for variable, pattern in {"age": "^age", "stage": "stage", "(all)": "^age|stage|treated"}.items():
        expected = fit.score_test(exog_extra=x.filter(regex=pattern).mul(periods.interval, axis=0).to_numpy())
        assert by_variable(run).loc[variable, ["statistic", "p_value"]].tolist() == pytest.approx(
            np.ravel(expected[:2]), rel=1e-4
        )


def test_the_lung_table_gets_about_the_statistics_of_lifelines(checked, real_data):
    columns = ["age", "sex", "ph.ecog"]
    frame = pd.read_csv(
        real_data / "trials" / "ncctg_lung.csv", usecols=["time", "status", *columns]
    ).dropna()
    found = by_variable(checked(frame, target="time", event="status", positive=2)).statistic[columns]
    frame["status"] -= 1
    expected = proportional_hazard_test(CoxPHFitter().fit(frame, "time", "status"), frame, "rank").summary
    np.testing.assert_allclose(found**0.5, expected.test_statistic[columns] ** 0.5, atol=0.4)


@pytest.mark.parametrize("fading", [False, True], ids=["absent", "planted"])
def test_an_effect_that_fades_is_found_and_no_other(checked, fading):
    frame = drawn(3000, 1, fading)
    run = checked(frame.assign(age=frame.age.mask(frame.index % 7 == 0)), client_column="site")
    found, section = by_variable(run), proportional_hazards.section(group_runs([run]))
    assert (found.p_value < 0.01).to_dict() == {
        "age": False,
        "treated": fading,
        "stage": False,
        "(all)": fading,
    }
    assert (found.low["treated"] > 0) == section.upfront == fading
    assert ("effect of “treated” changes" if fading else "no proof") in section.findings[0]


def test_a_patients_copies_add_no_evidence(checked):
    frame = drawn(900, 2, fading=True).rename_axis("patient").reset_index()
    once = by_variable(checked(frame.drop(columns="patient"), client_column="site"))
    copied = checked(pd.concat([frame] * 4), client_column="site", group_column="patient", confirm="patient")
    np.testing.assert_allclose(by_variable(copied).statistic, once.statistic, rtol=0.2, atol=0.3)


def test_each_cause_has_its_own_tests_and_a_penalised_fit_none(checked):
    frame = drawn(3000, 3, fading=True).drop(columns="site")
    other = np.random.default_rng(4).exponential(2, 3000)
    frame = frame.assign(died=frame.died.mask(other < frame.years, 2), years=np.minimum(other, frame.years))
    found = by_variable(checked(frame, competing=2)).loc["treated"].set_index("cause").p_value
    assert found["event"] < 0.001 < 0.01 < found["competing event"]
    assert checked(frame[:300], Plugin("glm", l2=1), competing=2).table("proportional_hazards") is None
