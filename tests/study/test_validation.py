"""Tests on held-out sites, on later rows, and by subgroup."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

import fedsim
from fedsim import Explain, Privacy, Table
from fedsim.report.findings.breakdown import RATIO, breakdowns
from fedsim.report.runs.scores import scoreboard
from fedsim.report.sections import effects
from fedsim.stats.between_sites import between_sites, shrunken
from fedsim.study.run import prepare
from fedsim.types import FEDERATED

N = 2400


def patients(odd=None):
    """Where `odd` holds, the marker means nothing and the outcome is commoner."""
    draws = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "marker": draws.normal(size=N),
            "age": draws.integers(20, 90, N),
            "sex": draws.choice(["F", "M"], N),
            "site": draws.choice(list("ABCDEF"), N),
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(draws.integers(0, 200, N), "D"),
        }
    )
    score = (2 * frame.marker - 1).mask(frame.eval(odd) if odd else frame.age < 0, 0.5)
    return frame.assign(ill=(draws.random(N) < expit(score)).astype(int))


def table(frame, **keys):
    return Table(frame, target="ill", client_column="site", **{"time_column": "seen", **keys})


@pytest.fixture
def glm(study):
    return lambda dataset, **more: study(
        **{"model": "glm", "rounds": "auto", "folds": "auto", "alone": False, **more}, dataset=dataset
    )


def by(run):
    [scored] = scoreboard([run]).values()
    return {each.by: each for each in breakdowns(scored)}


@pytest.mark.parametrize("folds", ["auto", 1, 4])
def test_no_site_is_tested_by_a_model_that_it_trained(glm, folds):
    rows = glm(table(patients()), split="site", folds=folds).table("assignments")
    assert (rows.groupby(["fold", "client"]).split.nunique() == 1).all()
    tested = rows.query("split == 'test'").groupby("client").fold.nunique()
    assert tested.tolist() == [1] * len(tested) and (len(tested) == 6) == (folds != 1)
    assert rows.fold.nunique() == (6 if folds == "auto" else folds)


def test_a_site_where_the_model_fails_is_named_and_even_sites_are_not_told_apart(glm):
    odd, even = (by(glm(table(patients(each)), split="site"))["site"] for each in ("site == 'C'", None))
    assert "(C) to" in odd.sentence and "They differ" in odd.sentence and "too low" in odd.sentence
    assert odd.spread.new_site.low < 0.6 and even.spread.new_site.low > 0.75
    assert "Chance could" in even.sentence and "risks are" not in even.sentence


@pytest.mark.parametrize("privacy", [Privacy(), Privacy(epsilon=5, trust="central")])
def test_the_report_has_a_forest_plot_of_the_held_out_sites(quick, privacy):
    explain = Explain(rows=20, samples=20, seeds=2)
    settings = {"split": "site", "folds": 3, "central_epochs": 2, "privacy": privacy, "explain": explain}
    run = fedsim.run(quick(dataset=table(patients(), subgroups="sex"), **settings))
    assert (run.folder / "figures/external_by_site.png").is_file()
    shown = pd.read_csv(run.folder / "tables/external_by_site.csv").query("model == 'federated'")
    stored = run.table("client_scores").query("model == 'MF'").sort_values("client")
    np.testing.assert_allclose(shown.sort_values("site").AUROC, stored.auroc, atol=1e-6)


@pytest.mark.parametrize("partition", ["natural", "uni"])
def test_every_test_row_is_later_than_every_training_row_and_of_another_patient(glm, partition):
    frame = patients().assign(patient=np.minimum(np.arange(N) % 2000, 1990))
    frame["site"] = frame.groupby("patient").site.transform("first")
    run = glm(table(frame, group_column="patient"), split="time", partition=partition, folds=3)
    assert "seen" not in run.summary["features"]
    rows = run.table("assignments").join(frame[["seen", "patient"]], on="row_id")
    for _, fold in rows.groupby("fold"):
        train, test = (fold[fold.split == name] for name in ("train", "test"))
        assert train.seen.max() < test.seen.min() and not set(train.patient) & set(test.patient)
        assert len(train) == (frame.seen <= train.seen.max()).sum() >= 0.49 * N
    assert not rows.query("split == 'test'").row_id.duplicated().any()


def test_without_a_time_column_the_files_order_counts_and_drift_shows(glm):
    run = glm(table(patients("index > 2100").drop(columns="seen"), time_column=None), split="time", folds=4)
    assert run.table("assignments").query("split == 'test'").row_id.tolist() == list(range(N // 2, N))
    assert "(period 4) to" in by(run)["period"].sentence and "They differ" in by(run)["period"].sentence


def test_subgroups_get_scikit_learns_scores_and_a_planted_fault_is_named(glm):
    frame = patients("age >= 72")
    frame.loc[:99, "sex"] = None
    run = glm(table(frame, subgroups=["Sex", "age"]), folds=1)
    predicted = run.table("predictions").join(frame, on="row_id")
    predicted["risk"] = np.stack(predicted.probabilities)[:, 1]
    stored = run.table("subgroup_scores").set_index(["column", "value"]).auroc
    assert set(stored["sex"].index) == {"F", "M", "(missing)"} and len(stored["age"]) == 4
    oldest = stored["age"].index[-1]
    for key, own in ((("sex", "F"), "sex == 'F'"), (("age", oldest), f"age >= {oldest.split()[0]}")):
        assert stored[key] == pytest.approx(roc_auc_score(*predicted.query(own)[["ill", "risk"]].T.values))
    found = by(run)
    assert f"({oldest}) to" in found["age"].sentence and "They differ" in found["age"].sentence
    assert "Chance could" in found["sex"].sentence


def test_the_spread_between_sites_is_paule_and_mandels():
    values, errors = np.array([0.1, 0.9, 0.4, -0.3, 0.5]), np.array([0.1, 0.3, 0.2, 0.15, 0.4])
    found, expected = between_sites(values, errors), combine_effects(values, errors**2, method_re="pm")
    np.testing.assert_allclose(
        [found.sd**2, found.mean.mean, found.share],
        [expected.tau2, expected.mean_effect_re, expected.i2],
        1e-4,
    )


def test_discrimination_and_calibration_are_pooled_as_statsmodels_does(glm):
    frame = patients("site == 'C'")
    run = glm(table(frame), split="site")
    rows = run.table("predictions").join(frame, on="row_id")
    rows["risk"] = np.stack(rows.probabilities)[:, 1]
    slopes, ratios = [], []
    for _, site in rows.groupby("site"):
        fit = sm.Logit(site.ill, sm.add_constant(logit(site.risk))).fit(disp=0)
        slopes.append((fit.params.iloc[1], fit.bse.iloc[1] ** 2))
        ratio = site.ill.sum() / site.risk.sum()
        ratios.append((np.log(ratio), np.sum((site.ill - ratio * site.risk) ** 2) / site.ill.sum() ** 2))
    pooled = by(run)["site"].pooled
    for label, by_site, inverse in (("calibration slope", slopes, np.array), (RATIO, ratios, np.exp)):
        expected = combine_effects(*np.transpose(by_site), method_re="pm")
        reach = stats.t.ppf(0.975, 4) * np.sqrt(expected.tau2 + expected.sd_eff_w_re**2)
        ends = inverse(expected.mean_effect_re + np.array([0, -reach, reach]))
        np.testing.assert_allclose(pooled[label].new_site, ends, atol=0.03)


def test_scores_within_sites_equal_scikit_learns_and_statsmodels(glm):
    frame = patients("site == 'C'")
    run = glm(table(frame), folds=1)
    rows = run.table("predictions").join(frame, on="row_id")
    rows["odds"] = logit(np.stack(rows.probabilities)[:, 1].astype(float))
    [scored] = scoreboard([run]).values()
    sites = [site for _, site in rows.groupby("site")]
    weights = [len(site) * site.ill.var(ddof=0) for site in sites]
    auroc = np.average([roc_auc_score(site.ill, site.odds) for site in sites], weights=weights)
    assert scored.against_guess_within_sites()[scored.main_metric].value == pytest.approx(auroc)
    fit, slope = (
        sm.Logit.from_formula("ill ~ odds + site", rows).fit(disp=0, cov_type="HC0"),
        scored.slope_within_sites(FEDERATED),
    )
    assert slope.value == pytest.approx(fit.params["odds"], rel=1e-4)
    assert slope.variance**0.5 == pytest.approx(fit.bse["odds"], rel=0.2)


def test_shrunken_estimates_lie_nearer_the_truth_and_their_intervals_hold_it():
    draws, sizes = np.random.default_rng(0), np.geomspace(20, 2000, 12)
    errors, squares, held = sizes**-0.5, np.zeros(2), []
    for _ in range(100):
        truth = draws.normal(0.3 - 0.04 * np.log(sizes), 0.03)
        values = draws.normal(truth, errors)
        means, lows, highs = np.transpose(shrunken(values, errors, np.log(sizes)))
        squares += np.sum((np.array([values, means]) - truth) ** 2, axis=1)
        held.append((lows < truth) & (truth < highs))
    assert squares[1] < squares[0] / 2 and np.mean(held) > 0.93


@pytest.mark.parametrize("partition", ["natural", "uni"])
def test_only_real_sites_get_an_i_squared(glm, partition):
    run = glm(table(patients()), folds=1, alone=True, partition=partition)
    blocks = effects.sections(list(scoreboard([run])))[0].blocks
    columns = [name for block in blocks if hasattr(block, "frame") for name in block.frame]
    assert ("I² between sites" in columns) == (partition == "natural")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": "breast_cancer", "split": "site"}, "needs data of two sites"),
        ({"split": "site", "folds": 7}, "at most folds=6"),
        ({"split": "site", "partition": "uni"}, "Leave partition out"),
        ({"split": "site", "alone": True}, "could not be scored"),
        (
            {"split": "time", "dataset": table(patients().assign(seen=np.arange(N) // 2000))},
            "too few different times",
        ),
        ({"dataset": table(patients(), time_column="sex")}, "neither dates nor numbers"),
        ({"dataset": table(patients(), subgroups="ill")}, "is the outcome"),
    ],
)
def test_what_cannot_be_split_so_is_refused(quick, settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(quick(**{"dataset": table(patients()), **settings}))
