"""A statistician's GLM against statsmodels: formulas, sites' intercepts, imputation, and the equation."""

import itertools
import json
import re
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import torch
from scipy.special import expit

import fedsim
from fedsim import Explain, Plugin, Table
from fedsim.cli.overrides import read_word
from fedsim.data.formula import parse_formula
from fedsim.study.run import prepare

N = 900
CURVED = "bs(age, df=4) + cr(pressure, df=3) + C(ward, Treatment('ICU')) * smoker + log(dose) + dose:smoker"


def patients(seed=0):
    draws = np.random.default_rng(seed)
    site = np.repeat([0, 1, 2], N // 3)
    frame = pd.DataFrame(
        {
            "site": np.array(["north", "south", "west"])[site],
            "age": draws.normal(55 + 5 * site, 10).round(),
            "pressure": draws.normal(140, 20, N).round(),
            "dose": draws.lognormal(1, 0.4, N).round(2),
            "smoker": draws.choice(["no", "yes"], N),
            "ward": draws.choice(["Acute", "ICU", "Surgical"], N),
            "teaching": (site == 2) * 1,
        }
    )
    score = (
        (frame.age - 60) / 20
        + ((frame.pressure - 140) / 30) ** 2
        + 0.5 * (frame.smoker == "yes")
        - 0.6 * site
    )
    frame["died"] = (draws.random(N) < expit(score - 0.5)) * 1
    frame["stay"] = (8 + 2 * score + draws.normal(0, 2, N)).round(2)
    frame["grade"] = np.array(["a", "b", "c"])[
        (score + draws.logistic(size=N)).clip(-1, 1).round().astype(int) + 1
    ]
    frame["days"], frame["event"] = (
        draws.exponential(100 * np.exp(-score / 2)).round(1) + 1,
        draws.integers(0, 2, N),
    )
    return frame


FRAME = patients()
CODED = FRAME.assign(smoker=(FRAME.smoker == "yes") * 1)


def experiment(output, formula, frame=FRAME, target="died", model=(), keys=(), **more):
    table = Table(frame, target, **{"client_column": "site", **dict(keys)})
    settings = {"folds": 0, "alone": False, "explain": None, "report": False, "workers": 1} | more
    return fedsim.Experiment(
        dataset=table, model=Plugin("glm", formula=formula, **dict(model)), output=output, **settings
    )


@pytest.fixture
def fit(tmp_path):
    return lambda *given, **more: fedsim.run(experiment(tmp_path, *given, **more))


@pytest.fixture(scope="module")
def curved(tmp_path_factory):
    explain = Explain(floors=False, rows=20)
    return fedsim.run(experiment(tmp_path_factory.mktemp("curved"), CURVED, folds=1, explain=explain))


def lines(run, model="MF"):
    return run.table("coefficients").query("model == @model").set_index("term")


def equation(run):
    return json.loads((run.folder / "model.json").read_text("utf-8"))


def peer(run):
    """statsmodels' fit with the run's knots, and a dummy for each site."""
    x = pd.DataFrame(formulaic.model_matrix(equation(run)["formula"] + " + site", CODED))
    x = x.drop(columns=x.filter(regex=r"^cr\(.*\[1\]$").columns)
    return sm.Logit(CODED.died, x).fit(disp=0, tol=1e-12), x


def test_the_final_model_with_splines_and_interactions_equals_statsmodels(curved):
    expected, _ = peer(curved)
    np.testing.assert_allclose(curved.predict(FRAME)[:, 1], expected.predict(), atol=3e-7)
    found = lines(curved).query("role in ('term', 'spline')")
    theirs = expected.params.index[1:][~expected.params.index[1:].str.startswith("site")]
    np.testing.assert_allclose(found.estimate, expected.params[theirs], rtol=1e-6)
    np.testing.assert_allclose(found.standard_error, expected.bse[theirs], rtol=1e-6)
    assert list(found.index[6:9]) == ["ward=Acute", "ward=Surgical", "smoker"]
    assert found.reference["ward=Acute"] == "ICU"
    assert equation(curved)["knots"]["bs(age)"][1] == FRAME.age.median()
    assert np.abs(curved.predict(FRAME, fold=0) - curved.predict(FRAME)).max() > 0.01
    acute = FRAME[FRAME.ward == "Acute"]
    assert (found.rows["ward=Acute"], found.events["ward=Acute"]) == (len(acute), acute.died.sum())


@pytest.mark.parametrize("coded", [False, True])
def test_the_script_in_the_docs_reproduces_the_risks_from_model_json(
    curved, fit, tmp_path, monkeypatch, coded
):
    run, frame = curved, FRAME
    if coded:
        frame = FRAME.assign(smoker=FRAME.smoker == "yes", dose=FRAME.dose.round().clip(2, 4) / 2)
        frame["site"] = FRAME.site.map({"north": "01", "south": "2.0", "west": "3"})
        frame["seen"] = (pd.Timestamp("2019-06-01") + pd.to_timedelta(FRAME.days.round(), "D")).astype(str)
        run = fit("C(smoker) + C(dose) + C(event) + seen", frame)
    page = (Path(__file__).parents[2] / "docs" / "glm.md").read_text("utf-8")
    script = re.search(r"```python\n(import json.*?)```", page, re.DOTALL)[1]
    (tmp_path / "model.json").write_bytes((run.folder / "model.json").read_bytes())
    frame.rename(columns={"site": "hospital"}).to_csv(tmp_path / "patients.csv", index=False)
    monkeypatch.chdir(tmp_path)
    exec(script, names := {})
    np.testing.assert_allclose(names["risk"], run.predict(frame)[:, 1], atol=3e-7)
    assert len(list(filter(None, script.splitlines()))) <= 10


def test_joint_tests_and_curves_equal_statsmodels(curved):
    (expected, x), tests = peer(curved), curved.table("joint_tests").set_index(["variable", "test"])
    for key, pattern in {
        ("age", "all terms"): "age",
        ("ward:smoker", "interaction"): r"ward.*:smoker",
    }.items():
        wald = expected.wald_test(np.eye(x.shape[1])[x.columns.str.contains(pattern)], scalar=True)
        np.testing.assert_allclose(
            tests.loc[key, ["statistic", "p_value"]], [wald.statistic, wald.pvalue], 1e-6
        )
    assert tests.p_value["cr(pressure)", "not linear"] < 1e-4 < 0.05 < tests.p_value["bs(age)", "not linear"]
    curve = curved.table("effects").query("variable == 'pressure'")
    rows = CODED.iloc[[0] * (len(curve) + 1)].assign(pressure=[*curve.x, curve.reference_x.iloc[0]])
    spec = formulaic.model_matrix(equation(curved)["formula"] + " + site", CODED).model_spec
    design = spec.get_model_matrix(rows.reset_index(drop=True))[x.columns].to_numpy(float)
    away = (curve.x != curve.reference_x).to_numpy()
    contrast = expected.t_test((design[:-1] - design[-1])[away])
    np.testing.assert_allclose(curve[away][["low", "high"]], contrast.conf_int(), atol=1e-6)


def test_shap_values_of_products_are_exact_and_summed_by_variable(fit):
    run = fit(
        "age * smoker + age:dose",
        folds=1,
        explain=Explain(floors=False, rows=None),
        model={"site_effect": "none"},
    )
    features, explained = run.summary["features"], run.table("shap").query("scenario == 'MF_DT'")
    rows = CODED.loc[run.table("assignments").split.eq("test").to_numpy(), features]

    def worth(known):
        risks = run.predict(rows.assign(**rows.iloc[0][list(known)]), fold=0)
        return np.log(risks[:, 1] / risks[:, 0]).mean()

    expected = pd.Series(0.0, features)
    for order in itertools.permutations(features):
        expected[list(order)] += np.diff([worth(order[:size]) for size in range(4)]) / 6
    np.testing.assert_allclose(explained["values"].iloc[0], expected, atol=1e-5)


def test_the_torch_module_gives_the_models_outputs(curved):
    from fedsim.data.encoding.new_rows import model_inputs

    x = model_inputs(
        FRAME, json.loads((curved.folder / "models/foldall-MF.json").read_text())["encoder"], curved.summary
    )
    logits = curved.model(fold="all")(torch.tensor(x, dtype=torch.float32)).detach()[:, 0]
    np.testing.assert_allclose(expit(logits), curved.predict(FRAME)[:, 1], atol=1e-5)


def test_a_new_site_gets_the_mean_of_the_others_by_rows(fit):
    run = fit("age", FRAME[150:])
    log_odds = {
        site: np.log(np.divide(*run.predict(FRAME[:1], site=site)[0, ::-1]))
        for site in ("north", "south", "west", "new")
    }
    assert log_odds.pop("new") == pytest.approx(np.average(list(log_odds.values()), weights=[150, 300, 300]))
    np.testing.assert_array_equal(run.predict(FRAME[["age"]]), run.predict(FRAME, site="new"))


@pytest.mark.parametrize("target", ["died", "days"])
def test_a_site_without_events_gets_a_shrunken_intercept_and_changes_no_estimate(fit, target):
    keys = {"event": "event", "confirm": ["event", "days"]} if target == "days" else {"confirm": ["died"]}
    tiny = FRAME[:4].assign(site="tiny", died=0, event=0, days=[40, 50, 60, 70], age=[41, 52, 63, 74])
    run = fit("age + smoker", pd.concat([FRAME, tiny], ignore_index=True), target, keys=keys)
    found, without = lines(run), lines(fit("age + smoker", FRAME, target, keys=keys))
    columns = ["estimate", "standard_error"]
    np.testing.assert_allclose(
        found.loc[["age", "smoker"], columns], without.loc[["age", "smoker"], columns], 1e-6
    )
    assert -1.5 < found.estimate["(site)=tiny"] < 0 and 0.5 < found.standard_error["(site)=tiny"] < 1
    assert run.summary["coefficients"]["shrunken_sites"] == ["tiny"] and found.index[0].startswith(
        "intercept"
    )


def test_a_constant_column_of_a_formula_gets_no_line(fit):
    run = fit("age + smoker + dose + ward", FRAME.assign(smoker="no", dose=2.5, ward="ICU"))
    assert run.summary["coefficients"]["omitted"] == dict.fromkeys(["smoker", "dose"], "is constant")


def test_a_term_that_is_constant_within_sites_gets_no_line_and_the_reason(fit):
    run = fit("teaching + age", keys={"confirm": ["teaching"]})
    assert run.summary["coefficients"]["omitted"] == {"teaching": "is constant within each site"}
    expected = smf.logit("died ~ age + site", FRAME).fit(disp=0)
    assert "teaching" not in lines(run).index and lines(run).estimate["age"] == pytest.approx(
        expected.params["age"]
    )
    assert any("'teaching': each site has one value" in warning for warning in run.summary["warnings"])


def test_without_intercepts_a_sites_term_gets_the_jackknifes_error(fit):
    draws, site = np.random.default_rng(1), np.arange(N) % 12
    frame = FRAME.assign(site=site, teaching=site % 2, stay=FRAME.stay + draws.normal(0, 2, 12)[site])
    found = lines(fit("teaching + age", frame, "stay", {"site_effect": "none"}, {"confirm": ["teaching"]}))
    whole = smf.ols("stay ~ teaching + age", frame).fit()
    left_out = [
        smf.ols("stay ~ teaching + age", frame[site != one]).fit().params["teaching"] for one in range(12)
    ]
    jackknife = np.sqrt(11 / 12 * np.sum((left_out - whole.params["teaching"]) ** 2))
    np.testing.assert_allclose(found.standard_error[["teaching", "age"]], [jackknife, whole.bse["age"]], 1e-6)
    assert (found.high - found.estimate)["teaching"] / jackknife == pytest.approx(2.228, abs=1e-3)


def confounded(seed, rows=3000):
    """The treatment does nothing. Its confounders have gaps, more often where the patient died."""
    draws, site = np.random.default_rng(seed), np.arange(rows) % 3
    severity, stage = draws.normal(0.3 * site, 1), draws.choice(3, rows, p=(0.5, 0.3, 0.2))
    frail = draws.random(rows) < 0.3
    harm = 1.2 * severity + 0.7 * stage + frail
    treated, died = (draws.random(rows) < expit(harm - shift) for shift in (1, 2.5))
    frame = pd.DataFrame(
        {"site": site, "treated": treated, "died": died, "severity": severity, "frail": frail * 1.0}
    )
    frame["stage"] = np.array(["I", "II", "III"])[stage]
    for name in ("severity", "stage", "frail"):
        frame[name] = frame[name].mask(draws.random(rows) < expit(-1.6 + 1.2 * died * treated))
    return frame


def test_imputation_removes_the_confounding_that_a_marker_leaves(fit):
    frame, formula, keys = (
        confounded(0),
        "treated + severity + stage + frail",
        {"confirm": ["severity", "frail"]},
    )
    imputed, marked, complete = (
        fit(formula, frame, model={"missing": missing}, keys=keys)
        for missing in ("auto", "indicator", "complete")
    )
    found, truth = (
        lines(imputed),
        {"treated": 0, "severity": 1.2, "stage=II": 0.7, "stage=III": 1.4, "frail": 1},
    )
    assert (
        np.abs(found.estimate[list(truth)] - list(truth.values())) < 2.5 * found.standard_error[list(truth)]
    ).all()
    assert lines(marked).low["treated"] > 0 and lines(complete).high["treated"] < 0
    expected = smf.logit(f"died ~ {formula} + C(site)", frame.astype({"died": int, "treated": int})).fit(
        disp=0
    )
    np.testing.assert_allclose(lines(complete).estimate["treated"], expected.params["treated"], 1e-6)
    facts = imputed.summary["coefficients"]
    assert (facts["rows_with_gaps"], facts["imputations"]) == (frame.isna().any(axis=1).sum(), 20)
    new = (
        frame[:2]
        .assign(severity=np.nan, stage="I", frail=0, treated=[False, True], site=0)
        .drop(columns="died")
    )
    assert np.diff(imputed.predict(new)[:, 1]) > 0.05, "a gap is filled from the other columns"


def test_gaps_in_a_spline_are_a_question(tmp_path):
    frame = FRAME.assign(age=FRAME.age.mask(FRAME.index % 10 == 0))
    with pytest.raises(
        fedsim.FedsimError, match="'age' is in a curve or an interaction, and is missing in 10%"
    ):
        prepare(experiment(tmp_path, "bs(age, df=4)", frame))
    prepare(experiment(tmp_path, "bs(age, df=4)", frame, model={"missing": "complete"}))
    with pytest.raises(fedsim.FedsimError, match="'age' is in a curve"):
        prepare(experiment(tmp_path, "age + I(age**2)", frame))


@pytest.mark.parametrize("term", ["log(crp)", "I(crp > 2)"])
def test_a_column_is_imputed_as_the_model_takes_it(fit, term):
    draws, rows = np.random.default_rng(1), 4000
    crp = draws.lognormal(0, 1.2, rows).round(4)
    harm = np.log(crp) if term == "log(crp)" else 1.0 * (crp > 2)
    treated, died = (draws.random(rows) < expit(score) for score in (1.5 * harm, 1.5 * harm - 1))
    frame = pd.DataFrame({"site": np.arange(rows) % 3, "crp": crp, "treated": treated, "died": died})
    expected = sm.Logit(died, np.column_stack([treated, harm, np.eye(3)[frame.site]])).fit(disp=0).params
    frame["crp"] = frame.crp.mask(draws.random(rows) < 0.3)
    fitted = lines(fit(f"treated + {term}", frame, keys={"confirm": ["crp"]})).loc[["treated", term]]
    assert (np.abs(fitted.estimate - expected[:2]) < 1.5 * fitted.standard_error).all()


def test_a_site_without_a_complete_row_is_as_if_it_were_not_there(fit):
    keys, tiny = {"confirm": ["dose", "died"]}, FRAME[:4].assign(site="tiny", died=0)
    frame = pd.concat([FRAME.assign(dose=FRAME.dose.mask(FRAME.site == "west")), tiny], ignore_index=True)
    run = fit("age + dose", frame, model={"missing": "complete"}, keys=keys)
    without = fit("age + dose", frame.dropna(), keys=keys)
    columns = ["estimate", "standard_error"]
    pd.testing.assert_frame_equal(lines(run)[columns], lines(without)[columns], atol=1e-4)
    np.testing.assert_allclose(run.predict(FRAME), without.predict(FRAME), atol=1e-4)
    assert any("No row is complete at 'west'" in warning for warning in run.summary["warnings"])


def test_predict_recodes_the_sites_as_training_did(fit):
    run = fit("age", keys={"recode": {"site": {"north": "south"}}})
    np.testing.assert_array_equal(run.predict(FRAME[:5]), run.predict(FRAME[:5], site="south"))


def test_too_few_groups_for_a_joint_test_give_none(fit):
    run = fit("cr(age, df=7) + ward", FRAME, keys={"client_column": None, "group_column": "site"}, clients=1)
    assert list(run.table("joint_tests").variable) == ["ward"]


@pytest.mark.parametrize("target", ["died", "stay", "grade", "days"])
def test_model_json_scores_as_the_final_model_predicts(fit, tmp_path, target):
    frame = FRAME.assign(
        dose=FRAME.dose.mask(FRAME.index % 60 == 0), ward=FRAME.ward.mask(FRAME.index % 70 == 0)
    )
    keys = {"event": "event"} if target == "days" else {}
    run = fit(CURVED, frame, target, {"missing": "complete"}, keys)
    scoring = {
        "start": run.folder / "model.json",
        "rounds": 0,
        "explain": None,
        "report": False,
        "output": tmp_path,
    }
    scored = fedsim.run(
        fedsim.Experiment(dataset=Table(frame, target, client_column="site", **keys), **scoring)
    )
    np.testing.assert_allclose(scored.predict(frame), run.predict(frame), atol=1e-9)
    assert len(scored.table("predictions")) == N and "apparent" in scored.summary["warnings"][0]


def scoring(tmp_path, content, frame=FRAME, target="died", **keys):
    (tmp_path / "paper.json").write_text(json.dumps(content))
    settings = {
        "start": tmp_path / "paper.json",
        "rounds": 0,
        "explain": None,
        "report": False,
        "output": tmp_path,
    }
    return fedsim.Experiment(dataset=Table(frame, target, **keys), **settings)


PAPER = {
    "formula": "I(age / 10) + ward + smoker",
    "link": "logit",
    "coefficients": {"Intercept": -3, "I(age/10)": 0.4, "C(ward)[T.ICU]": 0.5, "smoker": 0.3},
}


def test_an_equation_from_a_paper_is_scored_on_all_rows(tmp_path):
    score = 0.04 * FRAME.age + 0.5 * (FRAME.ward == "ICU") + 0.3 * CODED.smoker
    run = fedsim.run(scoring(tmp_path, PAPER))
    np.testing.assert_allclose(run.predict(FRAME)[:, 1], expit(score - 3), atol=3e-7)
    assert run.scores.brier[0] == pytest.approx(np.mean((expit(score - 3) - FRAME.died) ** 2))
    cox = PAPER | {"link": "log", "baseline_survival": {"100": 0.95}}
    cox["coefficients"] = {
        name: value for name, value in PAPER["coefficients"].items() if name != "Intercept"
    }
    run = fedsim.run(scoring(tmp_path, cox, target="days", event="event", horizon=100))
    np.testing.assert_allclose(run.predict(FRAME), 1 - 0.95 ** np.exp(score))
    for horizon, message in ((150, "baseline ends at 100"), (50, "no survival before 100")):
        with pytest.raises(fedsim.FedsimError, match=message):
            prepare(
                scoring(tmp_path, cox | {"means": {"age": 60}}, FRAME, "days", event="event", horizon=horizon)
            )


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return fedsim.run(experiment(tmp_path_factory.mktemp("stored"), "age + smoker + C(event) + ward"))


def validation(stored, file, frame, output, **settings):
    settings |= {"rounds": 0, "explain": None, "report": False, "table_one": False, "workers": 1}
    table = Table(frame, "died", client_column="site")
    return fedsim.Experiment(dataset=table, start=stored.folder / file, output=output, **settings)


STORED_FILES = ["model.json", "models/foldall-MF.safetensors"]


@pytest.mark.parametrize("file", STORED_FILES)
def test_a_stored_glm_is_scored_at_one_site_with_its_intercept_and_under_privacy(stored, tmp_path, file):
    west = patients(1).query("site == 'west' and smoker == 'yes'")
    run = fedsim.run(validation(stored, file, west, tmp_path))
    assert run.scores.brier[0] == pytest.approx(np.mean((stored.predict(west)[:, 1] - west.died) ** 2), 1e-5)
    prepare(validation(stored, file, patients(1), tmp_path, privacy=fedsim.Privacy(epsilon=3)))


@pytest.mark.parametrize("file", STORED_FILES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"smoker": FRAME.event + 1}, "the stored model takes it as yes/no"),
        ({"age": FRAME.age * 12}, "far from those in training"),
        ({"ward": FRAME.ward + " ward"}, "categories"),
    ],
)
def test_a_table_unlike_a_stored_models_is_not_scored(stored, tmp_path, file, change, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(validation(stored, file, patients(1).assign(**change), tmp_path))


def test_an_equation_that_has_a_coefficient_twice_is_refused(tmp_path):
    settings = scoring(tmp_path, PAPER)
    (tmp_path / "paper.json").write_text(
        json.dumps(PAPER).replace('"smoker": 0.3', '"smoker": 0.3, "smoker": 1')
    )
    with pytest.raises(fedsim.FedsimError, match="has 'smoker' twice"):
        prepare(settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sites": {"a": {"north": 1}}}, "needs the same sites"),
        ({"link": "identity"}, "this outcome needs logit"),
        ({"coefficient": {}}, "at 'coefficient'"),
        ({"formula": "I(age / 10) + ward + smoker + dose"}, "no coefficient for 'dose'"),
        ({"formula": "age + ward + smoker"}, "has no term"),
        ({"formula": "bs(age, df=4)"}, "needs knots"),
        ({"classes": ["1", "0"]}, "has the classes 1 and 0"),
        ({"references": {"ward": "Acute"}}, "a category that the equation lacks"),
        (
            {"coefficients": {"intercept": 1, "I(age/10)": 1, "ward=Intensive": 1, "smoker": 1}},
            "not among the eq",
        ),
    ],
)
def test_an_equation_that_does_not_fit_is_refused(tmp_path, change, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(scoring(tmp_path, PAPER | change))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("age + I(__import__('os').getcwd())", "cannot take"),
        ("age + {open('x')}", "cannot take"),
        ("died ~ age", "only what follows"),
        ("scale(age)", "differ from site to site"),
        ("(" + "+".join(f"x{at}" for at in range(90)) + ")**4", "more than the limit"),
        ("age + age**2", "power inside I"),
        ("age + I(age^2)", "Write a power with"),
        ("age/10", "arithmetic inside I"),
        ("ns(age, 4)", "write cr"),
        ("C(class)", "in backticks"),
        ("age - 1", "always has an intercept"),
        ("agee", r"no column 'agee' \(model.formula\)"),
        ("age + site", "Each site has an intercept by default"),
        ("log(ward)", "holds categories"),
        ("log(age - 50)", "has no finite value in"),
        ("C(ward, Treatment('ICO'))", "which it lacks"),
    ],
)
def test_a_formula_that_cannot_be_used_is_refused(tmp_path, formula, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(experiment(tmp_path, formula))


def test_the_command_line_passes_a_formula_as_it_is():
    assert fedsim.compose([f"model.formula={CURVED}"]).model.arguments["formula"] == CURVED
    swept = read_word("model.formula=cr(age, df=4),`a, b` + c", True, None)
    assert [setting.value for setting in swept] == ["cr(age, df=4)", "`a, b` + c"]
    assert parse_formula("ph.ecog + log(`wt loss`)").columns == ["ph.ecog", "wt loss"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 0, "validation": 0.2}, "validation cannot apply with folds=0"),
        ({"rounds": 0}, "needs start"),
        ({"rounds": 0, "start": "x.safetensors", "folds": 5}, "folds cannot apply with rounds=0"),
    ],
)
def test_what_needs_both_splits_is_refused(settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(fedsim.Experiment(**settings))


@pytest.mark.parametrize("model", ["near_linear", "trees"])
def test_any_family_has_a_final_model_which_another_table_can_score(study, model):
    columns = ["age", "pressure", "ward", "died"]
    settings = {"dataset": Table(FRAME[columns], "died"), "model": model, "alone": False}
    run, alone = study(**settings), study(**settings, folds=0, central_epochs="auto")
    np.testing.assert_array_equal(run.predict(FRAME), run.predict(FRAME, fold="all"))
    assert not np.allclose(run.predict(FRAME), run.predict(FRAME, fold=0)) and alone.scores.empty
    assert alone.model() is not None and alone.predict(FRAME).shape == (N, 2)
    others = patients(1)[columns]
    start = run.folder / "models" / "foldall-MF.safetensors"
    scored = study(dataset=Table(others, "died"), start=start, rounds=0, central_epochs="auto")
    assert scored.scores.brier[0] == pytest.approx(
        np.mean((run.predict(others)[:, 1] - others.died) ** 2), 1e-5
    )


def test_the_indomethacin_trial_equals_statsmodels(real_data, tmp_path):
    frame = pd.read_csv(real_data / "trials" / "indo_rct.csv")
    run = fedsim.run(experiment(tmp_path, "rx", frame, "outcome"))
    frame = frame.assign(y=(frame.outcome == "1_yes") * 1).query(
        "site != '4_Case'"
    )  # None of its 3 has the outcome.
    expected, found = smf.logit("y ~ rx + site", frame).fit(disp=0), lines(run).loc["rx=1_indomethacin"]
    name = "rx[T.1_indomethacin]"
    np.testing.assert_allclose(
        [found.estimate, found.standard_error], [expected.params[name], expected.bse[name]], 1e-7
    )
    assert 0.03 < run.predict(frame[:1], site="4_Case")[0, 1] < 0.2
