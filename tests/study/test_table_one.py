"""Table 1 and Kaplan-Meier curves: against pandas, lifelines, a linear program, and their own coverage."""

import numpy as np
import pandas as pd
import pytest
from lifelines import AalenJohansenFitter, KaplanMeierFitter
from scipy.optimize import linprog

from fedsim import FedsimError, Privacy, Table, load, share
from fedsim.analyses.table_one import kaplan_meier
from fedsim.analyses.table_one.noised import NoisedByOutcome, NoisedBySite, noised_figures
from fedsim.analyses.table_one.variables import Described, Variable
from fedsim.clients.local_data import LocalData
from fedsim.privacy.steps import BudgetSpent
from fedsim.report.render.blocks import Figure
from fedsim.report.render.page import draw
from fedsim.report.runs.groups import group_runs
from fedsim.report.sections import patients
from fedsim.stats.suppression import Cells, hidden_cells
from fedsim.study.run import prepare

PLAIN = {"alone": False, "rounds": 1, "model": "logistic"}


def drawn(rows=900, seed=0):
    draws = np.random.default_rng(seed)
    arm = draws.choice(["Drug", "Placebo"], rows)
    ends = draws.exponential([np.where(arm == "Drug", 600, 300), np.full(rows, 900), np.full(rows, 500)])
    return pd.DataFrame(
        {
            "site": draws.choice(["a", "b", "c"], rows),
            "weight": np.where(draws.random(rows) < 0.2, np.nan, draws.normal(80, 12, rows).round(1)),
            "smoker": draws.choice(["Y", "N"], rows, p=[0.3, 0.7]),
            "arm": arm,
            "sex": 1 + np.arange(rows) % 2,
            "days": np.ceil(ends.min(axis=0)),
            "status": np.array(["relapse", "died", "alive"])[ends.argmin(axis=0)],
        }
    )


FRAME = drawn()


def survival(frame=FRAME, **keys):
    return Table(frame, "days", event="status", positive="relapse", competing="died", horizon=365, **keys)


def figures(run, column="value", **where):
    """One column's figures, by variable, level and statistic."""
    table = run.table("table_one_by_outcome" if "outcome" in where else "table_one")
    [(key, value)] = where.items() or [("client", None)]
    part = table[table[key].isna() if value is None else table[key] == value]
    return part.fillna({"level": ""}).set_index(["variable", "level", "statistic"])[column]


def blocks(run):
    return {block.name: block for block in patients.section(group_runs([run])).blocks}


def test_every_column_equals_pandas_in_the_users_units_and_spellings(study):
    run = study(dataset=survival(client_column="site"), **PLAIN)
    columns = [({}, FRAME), ({"client": 1}, FRAME[FRAME.site == "b"])]
    columns.append(({"outcome": "competing event"}, FRAME[FRAME.status == "died"]))
    for where, rows in columns:
        expected = {
            ("(all)", "", "n"): len(rows),
            ("weight", "", "mean"): rows.weight.mean(),
            ("weight", "", "sd"): rows.weight.std(),
            ("weight", "", "missing"): rows.weight.isna().sum(),
            ("days", "", "mean"): rows.days.mean(),
            ("smoker", "Y", "count"): (rows.smoker == "Y").sum(),
            ("sex", "2", "count"): (rows.sex == 2).sum(),
            ("arm", "Drug", "percent"): 100 * (rows.arm == "Drug").mean(),
        }
        assert figures(run, **where)[list(expected)].tolist() == pytest.approx(list(expected.values()))
    shown = blocks(run)["table_one"].frame.set_index("characteristic")["all (n = 900)"]
    assert shown["weight"] == f"{FRAME.weight.mean():.1f} ({FRAME.weight.std():.1f})"
    assert shown["smoker: Y"] == f"{(FRAME.smoker == 'Y').sum()} ({(FRAME.smoker == 'Y').mean():.1%})"


def test_small_cells_small_sites_and_rare_names_are_hidden(study):
    frame = FRAME.drop(columns="days").assign(status=FRAME.status == "relapse")
    frame.loc[:2, "site"], frame.loc[3:22, "site"], frame.loc[30:31, "arm"] = "tiny", "small", "Secret"
    run = study(dataset=Table(frame, "status", client_column="site", confirm=["site", "arm"]), **PLAIN)
    table = pd.concat([run.table("table_one"), run.table("table_one_by_outcome")])
    counts = table[table.statistic.isin(["n", "count", "missing"])].value
    assert not counts.between(1, 4).any() and "Secret" not in set(table.level)
    sites = {name: figures(run, client=at) for at, name in enumerate(run.summary["client_names"])}
    # The small site's means would give the tiny one's away.
    assert sites["tiny"].isna().all() and sites["small"].isna().all()
    assert sites["a"]["weight", "", "mean"] == pytest.approx(frame.weight[frame.site == "a"].mean())
    assert figures(run)["arm"].xs("count", level=1).isna().sum() == 2


def test_a_cell_of_few_patients_is_small_however_many_rows_they_have(study):
    frame = FRAME.drop(columns="days").assign(patient=np.arange(900) // 10, status=FRAME.status == "relapse")
    frame["smoker"] = np.where(frame.patient < 2, "Y", "N")
    table = Table(frame, "status", group_column="patient", drop="site", confirm=["smoker"])
    counts = figures(study(dataset=table, **PLAIN)).xs("count", level=2)
    assert counts["smoker"].isna().all() and counts["arm"].sum() == 900


@pytest.mark.parametrize("seed", range(12))
def test_no_linear_program_can_show_that_a_hidden_cell_is_small(seed):
    draws = np.random.default_rng(seed)
    cube = draws.poisson(draws.choice([0.3, 1, 6], (1, 1, 4)) * draws.uniform(0.5, 3, (5, 2, 1)))
    cube[..., 0] += 5
    splits = [np.vstack([cube.sum(axis=(0, 1)), cube.sum(axis=axis)]).astype(float) for axis in (1, 0)]
    counts, published = np.vstack([splits[0], splits[1][1:]]), [split.copy() for split in splits]
    published[0][1:3][: 2 * (seed % 2)] = np.nan  # Two sites have no column.
    by_site, by_outcome = hidden_cells(*(Cells(split, split) for split in published))
    hidden = np.vstack([by_site, by_outcome[1:]]).ravel()
    margins = [np.kron([[-1, *signs]], np.eye(4)) for signs in ([1] * 5 + [0] * 2, [0] * 5 + [1] * 2)]
    known = np.vstack([*margins, np.kron(np.eye(8), np.ones(4)), np.eye(32)[~hidden]])
    small = np.flatnonzero((counts > 0) & (counts < 5))
    for cell in small:
        assert -linprog(-np.eye(32)[cell], A_eq=known, b_eq=known @ counts.ravel()).fun > 5 - 1e-6
    assert len(small) and hidden.mean() < 0.8


def test_curves_and_numbers_at_risk_equal_lifelines(study):
    table = Table(FRAME, "days", event="status", positive=["relapse", "died"], horizon=365, subgroups="arm")
    run, rows = study(dataset=table, **PLAIN), FRAME[FRAME.arm == "Drug"]
    curve = run.table("kaplan_meier").query("level == 'Drug'").set_index("time").loc[[50, 200, 365]]
    expected = KaplanMeierFitter().fit(rows.days, rows.status != "alive")
    np.testing.assert_allclose(1 - curve.risk, expected.predict(curve.index))
    np.testing.assert_allclose(1 - curve[["high", "low"]], expected.confidence_interval_.asof(curve.index))
    assert curve.at_risk.tolist() == [(rows.days >= time).sum() for time in curve.index]
    figure = blocks(run)["kaplan_meier_arm"]
    assert isinstance(figure, Figure) and draw(figure).png


def test_a_private_simulation_has_its_figures_beside_the_exact_ones_and_pays_for_them(study):
    frame, bounds = drawn(4000), {"weight": [30, 130], "days": [0, 2000], "arm": ["Drug", "Placebo"]}
    settings = PLAIN | {"dataset": survival(frame, client_column="site", bounds=bounds, subgroups="arm")}
    without, run = (study(privacy=Privacy(epsilon=3), table_one=on, **settings) for on in ("auto", True))
    assert without.table("table_one") is None and run.privacy["epsilon_spent"] <= 3
    assert run.privacy["noise_multiplier"] > 1.05 * without.privacy["noise_multiplier"]
    assert figures(run, "exact")["weight", "", "mean"] == pytest.approx(frame.weight.mean())
    for name in ("table_one", "table_one_by_outcome", "kaplan_meier"):
        table = run.table(name).query("exact > 0")
        assert table.exact.between(table.low, table.high).mean() > 0.75
        assert (table.exact != table["risk" if name == "kaplan_meier" else "value"]).all()
    codes = frame.status.map({"alive": 0, "relapse": 1, "died": 2})
    times = frame.days - np.where(codes > 0, np.random.default_rng(0).uniform(0, 1e-3, 4000), 0)
    expected = AalenJohansenFitter(calculate_variance=False).fit(times, codes, 1).predict(365)
    assert run.table("kaplan_meier").query("time == 365").exact.iloc[0] == pytest.approx(expected)
    assert {"table_one", "table_one_by_site", "table_one_exact", "kaplan_meier"} <= set(blocks(run))
    copy = load(share(run, run.folder.parent / "copy"))
    assert figures(copy).equals(figures(run)) and "exact" not in {
        *copy.table("table_one"),
        *copy.table("kaplan_meier"),
    }


def test_the_private_protocol_without_noise_hides_small_cells(study):
    frame = FRAME.assign(smoker=np.where(FRAME.index < 2, "Y", "N"))
    table = survival(frame, bounds={"weight": [0, 200]}, confirm="smoker")
    found = figures(study(dataset=table, privacy=Privacy(epsilon=np.inf), table_one=True, **PLAIN))
    assert np.isnan(found["smoker", "Y", "count"]) and found["arm", "Drug", "count"] == sum(
        frame.arm == "Drug"
    )
    assert found["weight", "", "sd"] == pytest.approx(frame.weight.std())


def held(frame):
    dataset = survival(frame, drop="site", confirm=["weight", "days", "arm"]).load(0, None)
    rows = dataset.raw_rows(np.arange(len(frame)))
    subgroups = {"arm": frame.arm.astype(pd.CategoricalDtype(["Drug", "Placebo", "new"]))}
    return LocalData(0, 0, 0, rows, rows, task=dataset.task, table=dataset.preparation, subgroups=subgroups)


VARIABLES = [Variable("weight", [], 80.0, 50.0), Variable("arm", ["drug", "placebo", "(other)", ""])]


def test_the_intervals_of_a_noised_table_hold_the_exact_figures():
    [weights], draws = NoisedBySite(VARIABLES).run(held(FRAME), None), np.random.default_rng(0)
    described = [Described(VARIABLES[0]), Described(VARIABLES[1], VARIABLES[1].levels)]
    exact = {
        "mean": FRAME.weight.mean(),
        "sd": FRAME.weight.std(),
        "percent": 100 * np.mean(FRAME.arm == "Drug"),
    }
    tables = pd.concat(noised_figures(described, draws.normal(weights, 12), 12, draws) for _ in range(300))
    for statistic, value in exact.items():
        lines = tables[(tables.statistic == statistic) & tables.level.isin(["", "drug"])]
        assert 0.91 < np.mean((lines.low <= value) & (value <= lines.high)) < 0.99
    assert noised_figures(described, weights, 200, draws).query("statistic == 'mean'").value.isna().all()


def test_the_band_of_a_noised_curve_holds_the_true_incidence():
    times, draws, covered = (
        kaplan_meier.grid_of_times(365, kaplan_meier.NOISED_STEPS),
        np.random.default_rng(0),
        [],
    )
    local, query = held(drawn(2000)), kaplan_meier.NoisedLifeTables(times, [])
    for _ in range(200):
        ends = draws.exponential([[400], [900], [500]], (3, 2000))
        local.train.y[:] = np.stack([ends.min(axis=0), (ends.argmin(axis=0) + 1) % 3], axis=1)
        curve = kaplan_meier.noised_curve(times, draws.normal(query.run(local, None)[0], 10), 10, draws)[1:]
        true = 9 / 13 * -np.expm1(-curve.time * (1 / 400 + 1 / 900))
        covered.append(true.between(curve.low, curve.high).reindex([1, 4, 7]))
    assert 0.92 < np.mean(covered) < 0.985


@pytest.mark.parametrize("seed", range(6))
def test_replacing_a_row_moves_a_sum_by_at_most_its_sensitivity(seed):
    draws, frame = np.random.default_rng(seed), FRAME[:40].copy()
    queries = [NoisedByOutcome(VARIABLES), NoisedBySite(VARIABLES)]
    queries.append(kaplan_meier.NoisedLifeTables(np.array([100.0, 200.0]), ["arm"]))
    options = {"weight": [-1e9, 1e140, np.nan, 80], "arm": ["Drug", "new", None], "days": [0, 100, 150, 1e9]}
    sums = []
    for status in draws.choice(["alive", "died", "relapse"], 2):
        frame.loc[0, [*options, "status"]] = [
            *(values[draws.integers(len(values))] for values in options.values()),
            status,
        ]
        local = held(frame)
        sums.append([query.run(local, None).ravel() for query in queries])
    for query, ours, theirs in zip(queries, *sums, strict=True):
        l2, l1 = query.sensitivity()
        assert np.linalg.norm(ours - theirs) <= l2 + 1e-9 and np.abs(ours - theirs).sum() <= l1 + 1e-9


def test_requests_and_settings_that_cannot_be_served_are_refused(quick):
    for centre, scale in ((np.nan, 1.0), (0.0, 0.0), (np.zeros(40), 1.0)):
        with pytest.raises(BudgetSpent):
            NoisedBySite([Variable("weight", [], centre, scale)]).sensitivity()
    with pytest.raises(FedsimError, match="columns of a table"):
        prepare(quick(dataset="digits", table_one=True))
    with pytest.raises(FedsimError, match="weighs every client the same"):
        prepare(quick(table_one=True, privacy=Privacy(epsilon=3, unit="client")))
