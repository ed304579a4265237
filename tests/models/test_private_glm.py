"""The private GLM: its bounds on a row, its budget, and intervals that hold the truth."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from dp_accounting import get_epsilon_gaussian
from scipy.special import expit

import fedsim
from fedsim import Plugin, Privacy, Table
from fedsim.clients.private_glm import SUMS
from fedsim.clients.protocol import Terms
from fedsim.federation.flower.grids import LocalEngine
from fedsim.models.glm.coefficients import Specification
from fedsim.models.glm.private.estimator import blank_view
from fedsim.privacy.steps import BudgetSpent
from fedsim.sites.hub.widths import planned_ratio
from fedsim.study.run import prepare
from fedsim.training.glm import PrivateLearner, glm_model
from fedsim.training.prepare import prepare_privately
from fedsim.training.simulated import SimulatedClients
from fedsim.types import FEDERATED

TRUTH = {"treated": math.log(0.65), "age": 0.03, "ward=ICU": 0.5}
BOUNDS = {"age": [20, 100], "ward": ["Acute", "ICU"], "stay": [-6, 6], "days": [0, 200]}
KEYS = {"died": {}, "stay": {}, "days": {"event": "event"}}


def patients(seed=0, rows=6000):
    """Sites that treat more patients have more deaths."""
    draws, site = np.random.default_rng(seed), np.arange(rows) % 3
    frame = pd.DataFrame(
        {"site": site, "age": draws.normal(60, 12, rows), "ward": draws.choice(BOUNDS["ward"], rows)}
    )
    frame["treated"] = (draws.random(rows) < 0.2 + 0.3 * site) * 1
    score = (
        site - 1 + TRUTH["treated"] * frame.treated + 0.03 * (frame.age - 60) + 0.5 * (frame.ward == "ICU")
    )
    times = draws.weibull(0.8, rows) * 400 * np.exp(-score / 0.8)
    frame["died"], frame["stay"] = (
        (draws.random(rows) < expit(score - 1)) * 1,
        score + draws.standard_t(5, rows),
    )
    return frame.assign(days=np.minimum(times, 200).round(2).clip(0.01), event=(times < 200) * 1)


def private(output, frame, target="died", formula="treated + age + ward", epsilon=3, trust="secagg", **more):
    bounds = {name: BOUNDS[name] for name in ("age", "ward", target) if name in BOUNDS}
    return fedsim.Experiment(
        dataset=Table(frame, target, client_column="site", bounds=bounds, **KEYS[target]),
        model=Plugin("glm", formula=formula),
        privacy=Privacy(epsilon=epsilon, trust=trust),
        **{"folds": 0, "explain": None, "report": False, "alone": False, "output": output} | more,
    )


def fitted(design, frame, target, seed):
    """Fit other patients by the same design, without a study's checks and files."""
    columns = ["days", "event"] if target == "days" else target
    rows = design.dataset.rows.assign(age=frame.age.to_numpy(), treated=frame.treated.to_numpy(float))
    rows["ward"] = pd.Categorical(frame.ward.str.lower())
    dataset = replace(
        design.dataset, rows=rows, targets=frame[columns].to_numpy(design.dataset.targets.dtype)
    )
    resolved = replace(design.resolved, experiment=replace(design.experiment, seed=seed))
    design = replace(design, dataset=dataset, resolved=resolved)
    clients = SimulatedClients.of_fold(design, design.folds[0], LocalEngine())
    learner = PrivateLearner(encoded := prepare_privately(design, design.folds[0], clients), clients)
    learner.advance(learner.begin({}), design.experiment.rounds)
    return Specification(glm_model(encoded)).table(learner.fitted.fit, FEDERATED).set_index("term")


@pytest.mark.parametrize(("target", "trust"), [("died", "local"), ("stay", "secagg"), ("days", "central")])
def test_the_errors_match_the_spread_of_the_estimates_about_the_truth(tmp_path, target, trust):
    design = prepare(private(tmp_path, patients(), target, epsilon=1, trust=trust)).design
    fits = [fitted(design, patients(seed), target, seed).loc[list(TRUTH)] for seed in range(16)]
    scores = np.array([(fit.estimate - list(TRUTH.values())) / fit.standard_error for fit in fits])
    assert 0.65 < np.sqrt(np.mean(scores**2)) < 1.25 and (np.abs(scores.mean(axis=0)) < 0.75).all()


def test_the_exact_fit_stands_beside_the_private_one_whose_width_was_planned(tmp_path):
    frame, settings = patients(), private(tmp_path, patients(), epsilon=1)
    run, expected = (
        fedsim.run(settings),
        smf.logit("died ~ treated + age + ward + C(site)", frame).fit(disp=0),
    )
    ours, exact = (
        run.table("coefficients").query("model == @name").set_index("term") for name in ("MF", "MC")
    )
    np.testing.assert_allclose(exact.standard_error["treated"], expected.bse["treated"], 1e-6)
    ratio = (ours.standard_error / exact.standard_error)[list(TRUTH)].median()
    assert (
        1.05
        < ratio
        == pytest.approx(planned_ratio(prepare(settings).design, 3, frame.died.mean()), rel=1 / 3)
    )
    assert (
        list(ours.index) == ["intercept", *TRUTH]
        and abs(run.summary["coefficients"]["rows"] - len(frame)) < 300
    )
    log_odds = np.log(
        np.divide(*run.predict(frame[:2].assign(treated=[0, 1], age=50, ward="ICU", site=0)).T[::-1])
    )
    assert np.diff(log_odds)[0] == pytest.approx(ours.estimate["treated"])


def test_without_noise_it_finds_the_exact_fit(tmp_path):
    lines = fedsim.run(private(tmp_path, patients(), epsilon=math.inf)).table("coefficients")
    ours, exact = (lines.query("model == @name").set_index("term").loc[list(TRUTH)] for name in ("MF", "MC"))
    assert (np.abs(ours.estimate - exact.estimate) < 0.02 * exact.standard_error).all()
    np.testing.assert_allclose(ours.standard_error, exact.standard_error, 0.02)


def test_a_term_that_the_rows_cannot_carry_gets_no_figure_and_the_reason(tmp_path):
    frame = patients().assign(rare=lambda rows: (rows.index % 500 == 0) * 1)
    run = fedsim.run(private(tmp_path, frame, formula="treated + age + ward + rare", epsilon=1))
    assert list(run.summary["coefficients"]["omitted"]) == ["rare"]
    assert set(run.table("coefficients").query("model == 'MF'").term) == {"intercept", *TRUTH}
    assert any("no coefficient for 'rare': at this ε" in warning for warning in run.summary["warnings"])


@pytest.mark.parametrize("target", list(KEYS))
def test_no_row_moves_a_sum_beyond_its_bound_and_all_sums_compose_to_epsilon(tmp_path, target):
    design = prepare(private(tmp_path, patients(rows=300), target, trust="central")).design
    clients = SimulatedClients.of_fold(design, design.folds[0], LocalEngine())
    encoded, draws, budget = (
        prepare_privately(design, design.folds[0], clients),
        np.random.default_rng(0),
        0.0,
    )
    view = replace(blank_view(design.dataset.task.name, 3, 3), weights=glm_model(encoded).zeros, apart=True)
    for kind, query in ((kind, SUMS[kind]) for kind in design.plan.training_sums):
        largest, local = 0.0, clients.local_data(query(view), encoded)[0]
        for _ in range(60):
            weights = {name: array + draws.normal(0, 3, array.shape) for name, array in view.weights.items()}
            asked = query(
                replace(view, weights=weights, basis=draws.normal(0, 5, (4, 4)), cap=draws.uniform(1, 3))
            )
            twins = [local.train[draws.integers(100, size=1)] for _ in range(2)]
            twins[0].x[0, 0] = draws.choice([0.5, -40, 1e150, np.nan])
            ours, theirs = (asked.run(replace(local, train=twin), draws) for twin in twins)
            largest = max(largest, np.linalg.norm(ours - theirs) / asked.sensitivity().l2)
        assert 0 < largest <= 1 + 1e-12, kind
        noise = Terms(design.plan, 100).release(query(view), 1).noise_sd(3)
        budget += design.plan.paid_for(kind) * (query(view).sensitivity().l2 / noise) ** 2
    budget += sum(design.plan.side[kind].count / z**2 for kind, z in design.plan.side_multipliers.items())
    assert 2.97 < get_epsilon_gaussian(budget**-0.5, 1e-5) <= 3.001
    with pytest.raises(BudgetSpent):
        SUMS["gradient"](replace(view, site_weights=np.full(3, 2.0))).sensitivity()


@pytest.mark.parametrize("neighbours", ["replace", "zero_out"])
def test_both_stated_epsilons_follow_from_each_sums_own_bounds(tmp_path, neighbours):
    experiment = private(tmp_path, patients(rows=300), trust="central")
    plan = prepare(
        replace(experiment, privacy=replace(experiment.privacy, neighbours=neighbours))
    ).design.plan
    view = blank_view("classification", 3, 3)
    assert not plan.side
    for replaced in (True, False):
        budget = 0.0
        for kind, paid in plan.training_sums.items():
            change = SUMS[kind](view).sensitivity().l2 * (1 if replaced else paid.zeroed)
            budget += paid.count * (change / Terms(plan, 100).release(SUMS[kind](view), 1).noise_sd(3)) ** 2
        expected = get_epsilon_gaussian(budget**-0.5, 1e-5)
        assert plan.epsilon(100, 16, replaced) == pytest.approx(expected, rel=2e-3)


def test_many_lost_rows_are_a_question(tmp_path):
    frame = patients(rows=900).assign(age=lambda rows: rows.age.mask(rows.index % 15 == 1))
    with pytest.raises(fedsim.FedsimError, match=r"would lose 20% of them at 1, most to gaps .* in 'age'"):
        prepare(private(tmp_path, frame))


def test_where_sums_cannot_apply_the_model_only_predicts_or_is_refused(tmp_path):
    settings = replace(private(tmp_path, patients(rows=300)), privacy=Privacy(epsilon=3, mechanism="laplace"))
    with pytest.raises(fedsim.FedsimError, match=r"model.formula needs the private GLM.*mechanism=laplace"):
        prepare(settings)
    table = replace(settings.dataset, features=["treated", "age"], bounds=None)
    study = prepare(replace(settings, dataset=table, model="glm"))
    assert (
        study.design.experiment.model.name == "centred_logistic" and "has no coefficients" in study.notices[0]
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_a_category_of_a_few_patients_is_named_in_no_private_result(tmp_path, grouped):
    frame = patients(rows=900).assign(patient=np.arange(900) // 2)
    rare = np.arange(0, 120 if grouped else 24, 3)  # One patient's 40 rows, or 8 patients.
    frame.loc[rare, ["ward", "patient"]] = ["Leprosy", -1]
    frame["site"] = np.where(frame.patient < 0, 0, frame.patient % 3)
    keys = {"bounds": {"age": BOUNDS["age"]}, "group_column": "patient" if grouped else None}
    table = Table(frame, "died", client_column="site", confirm=list(frame), **keys)
    run = fedsim.run(replace(private(tmp_path, frame, table_one=True), dataset=table))
    files = [*run.folder.glob("*.csv"), *run.folder.glob("*.json"), *run.folder.glob("models/*.json")]
    texts = {file.name: file.read_text("utf-8").lower() for file in files}
    assert "icu" in texts["model.json"] and "icu" in texts["table_one.csv"]
    assert not [name for name, text in texts.items() if "leprosy" in text]
