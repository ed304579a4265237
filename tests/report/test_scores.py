"""Scores with replicates and scores with a stated variance, through their one interface."""

import math

import numpy as np
import pandas as pd
import pytest

from fedsim.analyses.scores.pooling import overall_scores, read_sites
from fedsim.analyses.scores.score import BootstrapScore, NormalScore, Scores
from fedsim.analyses.scores.summaries import summarise_scores
from fedsim.report.findings.finding import compare
from fedsim.stats.resampling import Predictions
from fedsim.tasks.metrics import BIAS, BRIER, MAE, R2, RMSE, VALUE_SLOPE

SIZES = {"metric": BRIER, "units": 1000, "events": 300}


def with_replicates(lead):
    """Two scores of a parametric bootstrap, with an SD of 0.01 each, whose difference has one of 0.002."""
    shared, apart = np.random.default_rng(0).normal(size=(2, 4000))
    shifts = math.sqrt(0.01**2 - 0.001**2) * shared
    return [
        BootstrapScore({(0, 0): value + np.append(0, shifts + sign * 0.001 * apart)}, **SIZES)
        for value, sign in ((0.2 - lead, 1), (0.2, -1))
    ]


def with_variances(lead):
    first = NormalScore(0.2 - lead, 0.01**2, "first", {"second": 0.002**2}, **SIZES)
    return first, NormalScore(0.2, 0.01**2, "second", **SIZES)


@pytest.mark.parametrize("pair", [with_replicates, with_variances])
@pytest.mark.parametrize(
    ("lead", "verdict", "reverse"),
    [(0.008, "better", "worse"), (0, "same", "same"), (0.003, "undecided", "undecided")],
)
def test_both_kinds_of_score_are_compared_by_their_paired_difference(pair, lead, verdict, reverse):
    first, second = pair(lead)
    comparison = compare(first, second, margin=0.005)
    assert (comparison.verdict, compare(second, first, margin=0.005).verdict) == (verdict, reverse)
    assert comparison.estimate == pytest.approx((-lead, -lead - 0.004, -lead + 0.004), abs=2e-4)
    assert (comparison.first, comparison.second) == pytest.approx((0.2 - lead, 0.2))
    assert first.estimate() == pytest.approx((0.2 - lead, 0.18 - lead, 0.22 - lead), abs=1e-3)


def test_scores_that_are_not_paired_get_no_interval_and_no_verdict():
    normal, resampled = with_variances(0.1)[0], with_replicates(0)[0]
    stranger = NormalScore(0.3, 0.01**2, "third", **SIZES)
    for first, second in [
        (normal, stranger),
        (normal, resampled),
        (resampled, normal),
        (normal, Scores()[BRIER]),
    ]:
        comparison = compare(first, second, margin=1)
        assert comparison.verdict == "undecided" and not comparison.estimate.has_interval


def test_a_numbers_scores_pooled_over_sites_vary_as_much_as_their_variances_say():
    draws = np.random.default_rng(0)

    def study():
        """Three sites that differ in size, in their mean and in the model's bias."""
        for client, (rows, mean, bias) in enumerate([(1500, 0, 0.3), (900, 1, 0), (600, 3, -0.4)]):
            predicted = draws.normal(mean, 1, rows)
            observed = predicted - bias + draws.normal(size=rows)
            yield Predictions(10_000 * client + np.arange(rows), observed, predicted)

    def exact(parts):
        rows = Predictions.joined(list(parts))
        errors, sd = rows.predicted - rows.labels, rows.labels.std()
        rmse, slope = np.sqrt(np.mean(errors**2)), np.polyfit(rows.predicted, rows.labels, 1)[0]
        return [rmse, abs(errors).mean(), 1 - (rmse / sd) ** 2, errors.mean(), slope, rmse - sd]

    parts, records, sites = list(study()), [], {}
    for client, part in enumerate(parts):
        records += [record | {"client": client} for record in summarise_scores({(0, 0): part}, {}, 5)[0]]
        rows = len(part.labels)
        sites[client] = {"name": str(client), "tested": rows, "informative": rows, "withheld": ""}
    no_bins = pd.DataFrame({"client": []})
    sent = read_sites(sites, "regression", False, pd.DataFrame(records), no_bins)
    overall = overall_scores(sent, False, no_bins)
    pooled = [overall[metric] for metric in (RMSE, MAE, R2, BIAS, VALUE_SLOPE)]
    pooled.append(overall[RMSE] - overall[RMSE.guessing])

    assert [score.value for score in pooled] == pytest.approx(exact(parts))
    true_sds = np.std([exact(study()) for _ in range(500)], axis=0)
    assert [math.sqrt(score.variance) for score in pooled] == pytest.approx(true_sds, rel=0.15)
