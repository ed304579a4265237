"""What each section says about runs whose answers were planted."""

import functools
import math

import numpy as np
import pytest

from fedsim.report.findings.audit import audit
from fedsim.report.findings.scores import useful
from fedsim.report.render.blocks import TableBlock
from fedsim.report.runs.groups import BUDGET, group_runs
from fedsim.report.runs.scores import ScoredFromRows
from fedsim.report.runs.selection import comparable
from fedsim.report.runs.series import find_panels, matched_sets, strategy_sets
from fedsim.report.sections import guarantee, joining, privacy_cost, scores, strategies
from fedsim.report.sections.guarantee import broken_guarantees


def board_of(runs):
    return {group: ScoredFromRows(group) for group in group_runs(runs)}


def table(section, name):
    return next(block for block in section.blocks if isinstance(block, TableBlock) and block.name == name)


def privacy_section(runs):
    board = board_of(runs)
    return privacy_cost.section(find_panels(list(board)), board)


def test_seeds_pool_and_labels_leave_out_what_recipes_changed(stored):
    runs = [
        stored({"privacy.epsilon": epsilon}, recipe={"rounds": rounds}, seed=seed)
        for epsilon, rounds in (("inf", 9), (10.0, 8), (2.0, 7))
        for seed in (0, 1)
    ]
    groups = group_runs(runs)
    assert [(group.label, len(group.runs)) for group in groups] == [("ε = 2", 2), ("ε = 10", 2), ("ε = ∞", 2)]
    assert len(matched_sets(groups, BUDGET[1:])) == 1


def test_a_setting_that_the_user_varied_splits_the_curves(stored):
    runs = [
        stored({"privacy.epsilon": epsilon, "rounds": rounds}) for epsilon in (1, 2) for rounds in (5, 50)
    ]
    assert [label for label, _ in matched_sets(group_runs(runs), BUDGET[1:])] == ["rounds=5", "rounds=50"]


def test_other_data_under_the_same_settings_is_not_pooled(stored):
    assert len(group_runs([stored(), stored(seed=1, summary={"data_checksum": "07e4"})])) == 2


def test_where_a_built_in_part_lives_does_not_split_a_group(stored):
    first, moved = stored(), stored(seed=1)
    for part in ("dataset", "partition", "model", "strategy"):
        moved.summary["settings"][part]["target"] += ".elsewhere"
    assert len(group_runs([first, moved])) == 1


def test_only_the_newest_code_of_a_plug_in_is_pooled(stored):
    old = stored(summary={"code": "01d"})
    first, other, second = (
        stored({"strategy": name}, seed=seed, summary={"plugin_code": {"strategy": code}})
        for name, seed, code in (("Mine", 0, "a"), ("Other", 0, "b"), ("Mine", 1, "c"))
    )
    repeated, newest = stored(seed=5), stored(seed=5)
    kept, left_out = comparable([old, first, other, second, repeated, newest, newest])
    assert kept == [old, other, second, newest]
    assert {name for name, _ in left_out} == {run.folder.name for run in (first, repeated)}


def test_scores_table_has_the_papers_layout(stored):
    planted = {"MF": 0.8, "MC": 0.95}
    uni = stored(accuracy=planted, folds=5)
    nonuni = stored({"partition": "nonuni"}, accuracy=planted, folds=5, tables={"scores.csv": uni.scores})
    section = scores.section(board_of([nonuni, uni]), set())
    found = table(section, "scores").numbers.set_index("model")
    assert list(found.index) == ["MC", "MF (Uni)", "MF (NonUni)"]
    f1 = uni.scores.query("model == 'MF'")["f1_macro"]
    assert found.loc["MF (Uni)", ["macro-F1", "SD of macro-F1"]].tolist() == pytest.approx(
        [f1.mean(), f1.std()]
    )
    paper = table(section, "scores").for_paper.frame.set_index("model")
    assert paper.loc["federated (Uni)", "macro-F1"] == f"{f1.mean():.3f} ± {f1.std():.3f}"


def test_one_split_has_an_interval_and_a_guess_is_called_one(stored):
    board = board_of([stored(accuracy=0.52)])
    section, (found,) = scores.section(board, set()), useful(board)
    assert "52.0% (4" in found.text and "not shown to be better" in found.text
    rounds = table(section, "scores_over_rounds").numbers.iloc[0]
    assert [rounds["final accuracy"], rounds["best accuracy"]] == pytest.approx([0.52, 0.52 * 1.02])


def test_recommended_range_stands_beside_the_thesiss(stored):
    planted = {"gaussian": (0.55, 0.87, 0.89, 0.89), "laplace": (0.5, 0.5, 0.55, 0.5)}
    runs = [stored({"dataset": "mnist", "privacy.epsilon": "inf"}, accuracy=0.9)] + [
        stored(
            {"dataset": "mnist", "privacy.mechanism": mechanism, "privacy.epsilon": epsilon}, accuracy=share
        )
        for mechanism, shares in planted.items()
        for epsilon, share in zip((1, 5, 10, 20), shares, strict=True)
    ]
    ranges = table(privacy_section(runs), "recommended_epsilon")
    assert ranges.frame[["mechanism", "recommended ε", "the thesis recommends"]].values.tolist() == [
        ["Gaussian", "5 to 10", "10 to 20"],
        ["Laplace", "none of those tried", "15 to 30"],
    ]
    assert "Tomé" in ranges.caption


def test_an_unfair_reference_is_named_and_a_fair_one_is_preferred(stored):
    runs = [stored({"privacy.epsilon": 1}), stored(recipe={"optimizer.lr": 0.5})]
    (note,) = privacy_cost.reference_notes(find_panels(group_runs(runs)))
    assert "optimizer.lr (0.5 without noise; 0.1 with it)" in note and "privacy.epsilon=inf" in note
    runs.append(stored({"privacy.epsilon": "inf"}))
    assert privacy_cost.reference_notes(find_panels(group_runs(runs))) == []


def test_a_choice_that_privacy_overrode_does_not_hide_the_reference(stored):
    runs = [stored({"patience": 10}), stored({"privacy.epsilon": 1, "patience": None})]
    (note,) = privacy_cost.reference_notes(find_panels(group_runs(runs)))
    assert "patience (10 without noise; null with it)" in note


def test_without_a_reference_nothing_is_recommended(stored):
    section = privacy_section([stored({"privacy.epsilon": epsilon}) for epsilon in (1, 2)])
    assert "without a reference" in section.findings[0]


def test_strategies_are_paired_on_shared_seeds_only(stored):
    stored = functools.partial(stored, rows=8000)
    runs = [stored(accuracy=share, seed=seed) for seed, share in enumerate((0.7, 0.8, 0.9))]
    runs += [
        stored({"strategy": "Better"}, accuracy=share, seed=seed) for seed, share in ((1, 0.85), (2, 0.955))
    ]
    runs.append(stored({"strategy": "Apart"}, accuracy=0.55, seed=7))
    board = board_of(runs)
    section = strategies.section(strategy_sets(list(board)), board)
    found = table(section, "strategy_differences").numbers.set_index("strategy")
    assert found.loc["Better", ["difference in accuracy", "pairs"]].tolist() == pytest.approx([0.0525, 2])
    assert (
        "Better: Better +5.2 points" in section.findings[0]
        and "Apart, which shares no seed" in section.findings[0]
    )
    costs = table(section, "strategy_costs").numbers.set_index("strategy")
    assert costs["reached in"].to_dict() == {"FedAvg": "2 of 3", "Apart": "0 of 1", "Better": "2 of 2"}
    assert costs.loc["Better", ["rounds to target", "bytes to target", "bytes up"]].tolist() == [
        3,
        4500,
        4000,
    ]


def test_sites_that_are_tiny_or_of_one_class_are_undecided(stored):
    owners = np.repeat([0, 1, 2, 3], [500, 67, 30, 3])
    labels = np.where(owners == 1, 1, np.arange(600) // 10 % 2)
    names = ("large", "sick", "small", "tiny")
    run = stored(
        accuracy={"MF": 0.9, "alone": 0.7}, folds=5, rows=600, clients=names, labels=labels, owners=owners
    )
    section = joining.section(board_of([run]))
    gains = table(section, "joining_gain").frame.set_index("client")
    assert gains.loc["large", "verdict"] == "better"
    assert gains.loc["(all)", "verdict"] == "better"
    assert gains["caution"].str[:9].tolist()[1:] == ["", "one class", "", "under 5 t"]
    assert gains.loc[["sick", "tiny"], "verdict"].tolist() == ["undecided", "undecided"]
    found = table(section, "client_scores").numbers.set_index(["client", "model"])
    assert math.isnan(found.loc[("sick", "federated"), "AUROC"]) and "tiny" not in found.index
    answers = run.table("predictions").query("model == 'MF' and row_id < 500")
    expected = (np.stack(answers["probabilities"]).argmax(axis=1) == answers["label"]).mean()
    assert found.loc[("large", "federated"), "accuracy"] == pytest.approx(expected)


def test_a_patients_rows_are_resampled_together(stored):
    run = stored(accuracy={"MF": 0.8, "alone": 0.7}, folds=2, clients=("only",))
    rows = run.table("assignments")
    answers = run.table("predictions").query("model == 'MF'").set_index("row_id").sort_index()
    right = np.stack(answers["probabilities"]).argmax(axis=1) == answers["label"]
    patients = np.argsort(np.argsort(right.to_numpy())) // 20

    def width():
        found = table(joining.section(board_of([run])), "client_scores").numbers.set_index("model")
        return found.loc["federated", "accuracy high"] - found.loc["federated", "accuracy low"]

    apart = width()
    rows.assign(group=patients[rows["row_id"]]).to_parquet(run.folder / "assignments.parquet")
    assert width() > 3 * apart


def test_each_client_gets_the_smallest_epsilon_at_which_joining_pays(stored):
    runs = [
        stored({"privacy.epsilon": epsilon}, accuracy={"MF": share, "alone": 0.75}, folds=2, rows=1000)
        for epsilon, share in ((1, 0.6), (3, 0.9), ("inf", 0.92))
    ]
    section = joining.section(board_of(runs))
    assert table(section, "joining_epsilon").frame["clearly ahead from ε"].tolist() == ["3", "3"]
    assert "from ε = 3 for north and south" in section.findings[-1]
    board = board_of(runs)
    [advice] = privacy_cost.section(find_panels(list(board)), board).findings
    assert "At ε = 1 the clients would do better alone" in advice


@pytest.mark.parametrize("lower, broken", [(0.45678, False), (1.5, True)])
def test_bounds_on_epsilon_are_rounded_outwards_and_a_false_one_is_called_out(stored, lower, broken):
    run = stored(
        {"privacy.epsilon": 1},
        audit=True,
        privacy={"epsilon_spent": 0.99121, "epsilon_lower_bound": lower, "audit.fit": None},
    )
    run.privacy["audit"]["membership"][0]["non_members"] = 99
    groups = group_runs([run])
    section = guarantee.section(groups)
    shown = table(section, "privacy_audit").frame.iloc[0]
    assert (shown["ε at least"], shown["ε at most"]) == ("1.5" if broken else "0.4567", "0.9913")
    [found] = audit(dict.fromkeys(groups))
    assert bool(broken_guarantees(groups)) == broken == ("contradicts" in found.text)
    assert table(section, "membership").frame.iloc[0]["TPR at FPR 1.0%"] == "–"
