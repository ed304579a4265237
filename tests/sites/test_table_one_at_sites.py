"""Table 1 and Kaplan-Meier curves at real sites: what they give, and what a site keeps back."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.analyses.table_one.exact import ROWS, WITHHELD
from fedsim.report.runs.groups import group_runs
from fedsim.report.sections import patients
from fedsim.sites.site.policy import TEMPLATE

QUICK = ("explain=none", "alone=false", "folds=1", "rounds=1")


@pytest.mark.parametrize(
    "words", ["model=logistic split=site", "model=glm model.missing=complete privacy.trust=secagg"]
)
def test_sites_give_the_tables_of_their_pooled_rows(consortium, keys, words):
    sites, settings = consortium(), [*keys("months"), *QUICK, *words.split(), "dataset.horizon=30"]
    settings.append("dataset.subgroups=[pain]")
    rows = pd.concat(frame.assign(site=name) for name, frame in sites.frames.items())
    rows.to_csv(file := sites.root / "all.csv", index=False)
    table = ["dataset=table", f"dataset.path={file}", "dataset.client_column=site", "report=false"]
    pooled = fedsim.run(fedsim.compose([*table, *settings, f"output={sites.root / 'pooled'}"]))
    real = sites.run(*settings)
    for name in (
        "table_one",
        "table_one_by_outcome",
        "kaplan_meier",
        *["proportional_hazards"] * ("glm" in words),
    ):
        pd.testing.assert_frame_equal(real.table(name), pooled.table(name), rtol=1e-6)
    mean = real.table("table_one").query("variable == 'age' and statistic == 'mean'").value.iloc[0]
    assert mean == pytest.approx(rows.age.mean())


def test_without_leave_for_small_groups_no_small_count_leaves_a_site(consortium, hospitals, keys):
    frames = hospitals((400, 300))
    north = frames["north"]
    north.loc[north.index[(north.ill == 0) & (north.pain == "severe")][2:], "pain"] = "mild"
    sites = consortium(frames)
    sites.set_policy("north", allow_small_groups=False)
    run = sites.run(*keys("ill"), *QUICK, "model=logistic")
    answers = [answer for site, answer in sites.answers("table one") if site == 0]
    assert answers[0][..., WITHHELD].any() and not any(
        np.isin(sums[..., ROWS], [1, 2]).any() for sums in answers
    )
    split, whole = (
        run.table(name).query("statistic == 'count'") for name in ("table_one_by_outcome", "table_one")
    )
    assert (
        split.query("variable == 'pain'").value.isna().all()
        and split.query("variable == 'smoker'").value.sum() == 700
    )
    assert whole[whole.client.isna()].query("variable == 'pain'").value.sum() == 700
    assert any("'pain'" in getattr(block, "text", "") for block in patients.section(group_runs([run])).blocks)


def test_the_default_policy_gives_a_private_table_and_curve(consortium, hospitals, keys, seeded_noise):
    sites = consortium(hospitals((1500, 1500)))
    for folder in sites.folders.values():
        folder.policy_file.write_text(TEMPLATE)
    run = sites.run(*keys("months"), *QUICK, "privacy.epsilon=3", "table_one=true")
    rows, table = pd.concat(sites.frames.values()), run.table("table_one")
    everyone = table[table.client.isna()].fillna({"level": ""}).set_index(["variable", "level", "statistic"])
    exact = {("age", "", "mean"): rows.age.mean(), ("pain", "severe", "count"): (rows.pain == "severe").sum()}
    for key, value in exact.items():
        estimate, low, high = everyone.loc[key, ["value", "low", "high"]]
        assert 0 < abs(estimate - value) < high - low < 0.2 * value
    assert (
        "exact" not in table and set(table.client.dropna()) == {0, 1} and len(run.table("kaplan_meier")) > 4
    )
    assert run.privacy["epsilon_spent"] <= 3 and "Table 1" in " ".join(run.summary["released"])
