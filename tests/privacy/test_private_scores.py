"""Scores from noised sums, against the same rows' exact scores."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import AalenJohansenFitter
from lifelines.utils import concordance_index
from scipy.special import expit, softmax
from sklearn import metrics

import fedsim
from fedsim.analyses.scores.private.bins import locate, tally_for, with_bins
from fedsim.analyses.scores.private.estimates import NoisedSums
from fedsim.analyses.scores.private.queries import ScoreSums
from fedsim.analyses.scores.private.released import FoldSums, PrivateScores
from fedsim.clients.query import Released
from fedsim.tasks import metrics as known
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.tasks.survival import Survival

TIMES = {"target": "t", "event": "e", "horizon": 2.0, "edges": (1.0, 4.0)}
TASKS = {
    "risk": Classification(("no", "yes")),
    "class": Classification(("a", "b", "c")),
    "value": Regression("y", centre=10.0, scale=3.0),
    "survival": Survival(**TIMES, baseline=tuple(np.log([0.15, 0.45]))),
    "competing": Survival(**TIMES, baseline=tuple(np.log([0.15, 0.45, 0.2, 0.6])), causes=2),
}


def true_model(name, rows, source, shift=-1.0, spread=1.0):
    """Outputs, and targets that follow them."""
    x = spread * source.normal(size=(rows, 1))
    if name == "risk":
        return x + shift, (source.random(rows) < expit(x[:, 0] + shift)).astype(int)
    if name == "class":
        logits = source.normal(size=(rows, 3))
        return logits, (source.random((rows, 1)) > softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)
    if name == "value":
        return 0.7 * x, 10 + 3 * 0.7 * (x[:, 0] + source.normal(size=rows))
    other = source.exponential(5, rows) if name == "competing" else np.full(rows, np.inf)
    ends = np.stack([source.uniform(0.5, 5, rows), source.exponential(np.exp(-x[:, 0]) / 0.15), other])
    outputs = np.hstack([x, 0 * x]) if name == "competing" else x
    return outputs, np.column_stack([ends.min(axis=0), ends.argmin(axis=0)])


def privately(name, sites, noise, source):
    """Score each site's outputs and targets, with this noise in each count."""
    task, rows = TASKS[name], sum(len(targets) for _, targets in sites)

    def counting(tally):
        bins = np.concatenate([tally.binned(task, outputs)[0] for outputs, _ in sites])
        return Released(source.normal(np.bincount(bins, minlength=tally.bins), 4 * noise), 4 * noise)

    tally = tally_for(task, rows / noise, trained=True)
    law = locate(tally, counting, rows)
    tally = with_bins(tally, law, rows / noise, 0.5)
    by_site = {
        site: NoisedSums.of(tally, source.normal(tally.sums(task, *own), noise), noise, len(own[1]))
        for site, own in enumerate(sites)
    }
    return PrivateScores([FoldSums(0, tally, law, by_site)], task.name, 0.5)


def exact(name, outputs, y):
    predicted = TASKS[name].predict(outputs)
    if name == "risk":
        risks = predicted[:, 1]
        return {
            known.AUROC: metrics.roc_auc_score(y, risks),
            known.BRIER: metrics.brier_score_loss(y, risks),
            known.LOSS: metrics.log_loss(y, risks),
            known.MACRO_F1: metrics.f1_score(y, risks > 0.5, average="macro"),
            known.MEAN_RISK: risks.mean(),
            known.OBSERVED: y.mean(),
        }
    if name == "class":
        answers = predicted.argmax(axis=1)
        f1 = metrics.f1_score(y, answers, average="macro")
        return {known.ACCURACY: np.mean(answers == y), known.MACRO_F1: f1}
    if name == "value":
        return {
            known.RMSE: metrics.root_mean_squared_error(y, predicted),
            known.MAE: metrics.mean_absolute_error(y, predicted),
            known.R2: metrics.r2_score(y, predicted),
            known.BIAS: np.mean(predicted - y),
        }
    times, endings = y.T
    incidence = AalenJohansenFitter(calculate_variance=False).fit(times, endings, 1).cumulative_density_
    outlasting = np.minimum(np.where(endings == 2, np.inf, times), 2.001)
    return {
        known.C_INDEX: concordance_index(outlasting, -predicted, (endings == 1) & (times <= 2)),
        known.OBSERVED: incidence.loc[:2.0].iloc[-1, 0],
        known.MEAN_RISK: predicted.mean(),
    }


@pytest.mark.parametrize("name", TASKS)
def test_with_hardly_any_noise_the_scores_are_those_of_the_rows(name):
    source = np.random.default_rng(0)
    rows = true_model(name, 6000, source)
    scores = privately(name, [rows], 1e-3, source).overall
    for metric, value in exact(name, *rows).items():
        assert scores[metric].value == pytest.approx(value, abs=0.005), metric.name


@pytest.mark.parametrize(("shift", "spread"), [(-4.0, 0.5), (3.0, 0.1), (0.0, 4.0)])
def test_the_bins_find_the_predictions_wherever_they_lie(shift, spread):
    source = np.random.default_rng(0)
    rows = true_model("risk", 30_000, source, shift, spread)
    auroc = privately("risk", [rows], 1.0, source).overall[known.AUROC].value
    assert auroc == pytest.approx(exact("risk", *rows)[known.AUROC], abs=0.012)


def test_predictions_that_are_truly_equal_gain_nothing_for_their_ties():
    source = np.random.default_rng(0)
    outputs = source.choice([-2.5, -1.0], (10_000, 1))
    rows = outputs, (source.random(10_000) < expit(outputs[:, 0])).astype(int)
    auroc = privately("risk", [rows], 2.0, source).overall[known.AUROC].value
    assert auroc == pytest.approx(exact("risk", *rows)[known.AUROC], abs=0.01)


@pytest.mark.parametrize("name", ["risk", "class", "value", "survival"])
def test_intervals_hold_the_truth_where_noise_outweighs_chance(name):
    source, held = np.random.default_rng(1), []
    slope = known.VALUE_SLOPE if name == "value" else known.SLOPE
    truth = exact(name, *true_model(name, 20_000, source)) | {slope: 1.0}
    for _ in range(40):
        scores = privately(name, [true_model(name, 2000, source)], 8.0, source).overall
        held.append([not scores[metric].estimate().excludes(value) for metric, value in truth.items()])
        assert all(scores[metric].estimate().has_interval for metric in truth)
    assert 0.9 <= np.mean(held) < 1 and np.mean(held, axis=0).min() >= 0.85


@pytest.mark.parametrize("name", TASKS)
def test_no_row_moves_the_sums_by_more_than_their_bounds(name):
    source, task = np.random.default_rng(0), TASKS[name]
    tally = replace(tally_for(task, 100, trained=True), edges=np.array([0.5]))
    outputs, targets = true_model(name, 150, source)
    outputs = outputs * source.choice([1e-6, 1, 1e6, np.nan], (150, 1))
    if name == "value":
        targets = targets * source.choice([1, -1, 1e300], 150)
    rows = np.array([tally.sums(task, outputs[[row]], targets[[row]]) for row in range(150)])
    zeroed = ScoreSums.zeroed_in(task)
    for order, bound, mechanism in zip((2, 1), tally.bounds(), ("gaussian", "laplace"), strict=True):
        assert 0.75 * bound < np.linalg.norm(rows[:, None] - rows, order, axis=2).max() <= bound + 1e-9
        assert np.linalg.norm(rows, order, axis=1).max() <= zeroed[mechanism] * bound + 1e-9


def test_a_model_that_only_tells_sites_apart_ranks_no_better_than_chance_within_them():
    source = np.random.default_rng(0)
    sites = [
        (source.normal(level, 0.5, (1000, 1)), (source.random(1000) < expit(level)).astype(int))
        for level in (-2, -0.5, 1)
    ]
    scores = privately("risk", sites, 2.0, source)
    assert scores.overall[known.AUROC].estimate().low > 0.7
    assert not scores.within_sites[known.AUROC].estimate().excludes(0.5)


def test_a_site_too_small_for_its_noise_gets_no_score_and_stays_out_of_the_total():
    source = np.random.default_rng(0)
    scores = privately("risk", [true_model("risk", rows, source) for rows in (2000, 30)], 3.0, source)
    assert not scores.part("large", 0).too_few and not scores.part("small", 1).scores
    assert scores.overall[known.AUROC].units == 2000


def test_a_simulation_gives_private_scores_beside_the_exact_ones_and_a_copy_holds_them(study, tmp_path):
    x, y = true_model("risk", 4000, source := np.random.default_rng(0))
    frame = pd.DataFrame({"x": x[:, 0], "idle": source.normal(size=4000), "y": y})
    run = study(
        dataset=fedsim.Table(frame, "y", bounds={"x": [-4, 4], "idle": [-3, 12]}),
        model="glm",
        clients=3,
        alone=False,
        rounds=10,
        privacy=fedsim.Privacy(epsilon=3),
        explain=fedsim.Explain(rows=10, floors=False),
    )
    private = run.table("private_scores")
    overall = private[private.client.isna()].set_index("metric")
    auroc = run.scores.query("model == 'MF'").auroc.item()
    assert overall.low["auroc"] < auroc < overall.high["auroc"] and overall.estimate["auroc"] != auroc
    assert 2.99 < run.privacy["epsilon_test_rows"] <= run.privacy["epsilon_spent"] <= 3
    shares = run.table("private_importance").set_index("feature")
    assert shares.low["x"] > 0.7 and shares.high["idle"] < 0.3
    copy = fedsim.load(fedsim.share(run, tmp_path / "copy"))
    pd.testing.assert_frame_equal(copy.table("private_scores"), private)
    page = fedsim.write_report([run], tmp_path / "report").read_text()
    assert f"Real sites would report AUROC {overall.estimate['auroc']:.3f}" in page
    [useful] = [
        f for f in json.loads((tmp_path / "report/findings.json").read_text()) if f["question"] == "useful"
    ]
    assert useful["estimate"] == pytest.approx(auroc)
