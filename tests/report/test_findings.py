"""Conclusions as data, on runs whose answers were planted."""

import math

import pytest

from fedsim.report.findings.finding import judge_difference
from fedsim.report.findings.joining import gains, joining_from
from fedsim.report.findings.privacy_cost import recommended_epsilon
from fedsim.report.findings.scores import federated_vs_central, useful
from fedsim.report.runs.groups import group_runs
from fedsim.report.runs.scores import ScoredFromRows
from fedsim.report.runs.series import epsilon_series
from fedsim.stats.intervals import Estimate


def board_of(runs):
    return {group: ScoredFromRows(group) for group in group_runs(runs)}


@pytest.mark.parametrize(
    ("difference", "higher_is_better", "verdict"),
    [
        ((0.2, 0.1, 0.3), True, "better"),
        ((0.2, 0.1, 0.3), False, "worse"),
        ((-0.2, -0.3, -0.1), True, "worse"),
        ((-0.2, -0.3, -0.1), False, "better"),
        ((0.2, 0.1, 0.3), None, "undecided"),
        ((0.2, 0.0, 0.4), True, "undecided"),
        ((0.2,), True, "undecided"),
    ],
)
def test_a_difference_is_judged_by_its_interval_and_the_metrics_direction(
    difference, higher_is_better, verdict
):
    assert judge_difference(Estimate(*difference), higher_is_better).verdict == verdict


@pytest.mark.parametrize(
    ("difference", "verdict"),
    [
        ((0.001, -0.009, 0.009), "same"),
        ((0.005, 0.002, 0.009), "same"),
        ((0, -0.02, 0.005), "undecided"),
        ((0,), "undecided"),
    ],
)
def test_sameness_needs_the_whole_interval_inside_the_margin(difference, verdict):
    assert judge_difference(Estimate(*difference), True, 0.01).verdict == verdict


@pytest.mark.parametrize(("share", "verdicts"), [(0.52, ("undecided", "worse")), (0.8, ("yes", "undecided"))])
def test_a_model_is_judged_against_guessing_and_the_central_one(stored, share, verdicts):
    board = board_of([stored(accuracy={"MF": share, "MC": 0.8})])
    (found,), (gap,) = useful(board), federated_vs_central(board)
    assert (found.verdict, gap.verdict) == verdicts
    assert (found.estimate.mean, gap.estimate.mean) == pytest.approx((share, share - 0.8))
    assert all(("would settle it" in each.text) == (each.verdict == "undecided") for each in (found, gap))


@pytest.mark.parametrize(
    ("shares", "verdict", "epsilon"),
    [
        ({1: 0.6, 5: 0.88, 10: 0.9, "inf": 0.9}, "yes", 5),
        ({1: 0.6, 5: 0.7, "inf": 0.9}, "no", 5),
        ({1: 0.5, "inf": 0.51}, "undefined", 1),
        ({1: 0.6, 5: 0.88}, "unmeasured", 5),
    ],
)
def test_advice_on_epsilon_gives_the_score_that_it_rests_on(stored, shares, verdict, epsilon):
    board = board_of([stored({"privacy.epsilon": each}, accuracy=share) for each, share in shares.items()])
    (series,) = epsilon_series(list(board))
    advice = recommended_epsilon(series, board)
    assert (advice.verdict, advice.epsilon) == (verdict, epsilon)
    assert advice.estimate.mean == pytest.approx(shares[epsilon])


@pytest.mark.parametrize(("share", "epsilon"), [(0.95, 3), (0.5, math.nan)])
def test_joining_pays_from_the_epsilon_that_was_planted(stored, share, epsilon):
    runs = [
        stored({"privacy.epsilon": each}, accuracy={"MF": federated, "alone": 0.75}, folds=2, rows=1000)
        for each, federated in ((1, 0.5), (3, share))
    ]
    board = board_of(runs)
    found = joining_from(list(gains(board).values()), next(iter(board.values())).sites[0])
    assert found == pytest.approx((epsilon, epsilon), nan_ok=True)
