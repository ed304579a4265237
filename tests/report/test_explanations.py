"""The explanation sections, on stored runs whose distances are planted."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from scipy import stats

import fedsim
from fedsim.report.findings.controls import conclusions
from fedsim.report.render.blocks import Figure, TableBlock, Text
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import group_runs
from fedsim.report.runs.scores import ScoredFromRows
from fedsim.report.sections import scores
from fedsim.report.sections.explanations import sections
from fedsim.report.sections.explanations.distributions import pmfs
from fedsim.stats.agreement import row_measures, summarise

ROWS, FEATURES = 60, ("age", "dose", "pulse", "weight", "height", "salt")
FLOORS = {"floor:seed": 0.2, "floor:seed_federated": 0.1, "floor:background": 0.05, "floor:estimator": 0.001}
CENTRAL, LOCAL = "MF_DT:MC_DT", "MF_DL:MF_DT"


def turned(values, distance):
    """Rows at exactly this cosine distance from `values`. Turns add up, since all are in one plane."""
    if values.shape[1] % 2:
        return values
    across = np.stack([-values[:, 1::2], values[:, ::2]], axis=2).reshape(values.shape)
    angle = np.arccos(1 - np.reshape(distance, (-1, 1)))
    return np.cos(angle) * values + np.sin(angle) * across


def verdict(comparison, word, distance, floor_distance, more_needed=None):
    effect = distance - floor_distance
    return {
        "comparison": comparison,
        "verdict": word,
        "distance": distance,
        "floor_distance": floor_distance,
        "effect": effect,
        "low": effect - 0.05,
        "high": effect + 0.05,
        "more_needed": more_needed,
    }


@pytest.fixture
def explained(stored, plant):
    """Copies a run with explanations. `moved` and `gap` are distances: one number, or one for each fold."""

    def store(
        chosen=None,
        *,
        moved=0.0,
        gap=0.3,
        folds=3,
        seed=0,
        features=FEATURES,
        scale=1.0,
        central=True,
        floors=True,
        show_rows=False,
        image_shape=None,
        verdicts=(),
        explain=None,
        **options,
    ):
        run = stored(
            chosen,
            accuracy={"MF": 0.9, "MC": 0.9} if central else 0.9,
            seed=seed,
            folds=folds,
            rows=ROWS,
            features=features,
            summary={"data.image_shape": image_shape},
            explain=fedsim.Explain(
                faithfulness=False,
                samples=4,
                background=4,
                rows=None,
                seeds=2,
                floors=floors,
                show_rows=show_rows,
                **(explain or {}),
            ),
            **options,
        )
        source = np.random.default_rng(seed)
        place = run.table("shap").query("scenario == 'MF_DT'").sort_values("row_id")
        ids, fold, client = (place[column].to_numpy() for column in ("row_id", "fold", "client"))
        base = scale * source.normal(size=(len(ids), len(features))) * 0.5 ** np.arange(len(features))
        federated = turned(base, np.broadcast_to(moved, folds)[fold])
        values = {"MF_DT": federated, "MF_DL": turned(federated, 0.02 + 0.1 * client)}
        values["MC_DT"] = turned(federated, np.broadcast_to(gap, folds)[fold])
        pairs = {LOCAL: values["MF_DL"], CENTRAL: values["MC_DT"]}
        pairs |= {name: turned(federated, distance) for name, distance in FLOORS.items()}
        shap = pd.concat(
            pd.DataFrame({"row_id": ids, "scenario": name, "values": list(own)}).assign(
                base_value=fold + (10.0 * client if name == "MF_DL" else 0.0),
                output=lambda rows, own=own: rows["base_value"] + own.sum(axis=1),
                explained_class=ids % 4 // 2,
            )
            for name, own in values.items()
        )
        plant(run.folder / "shap.parquet", shap, ["scenario", "row_id"])
        measures = {name: row_measures(own, federated) for name, own in pairs.items()}
        by_row = pd.concat(own.assign(row_id=ids, comparison=name) for name, own in measures.items())
        plant(run.folder / "row_agreement.parquet", by_row, ["comparison", "row_id"])
        by_fold = pd.concat(
            summarise(rows).assign(fold=number, comparison=name)
            for name, own in measures.items()
            for number, rows in own.groupby(fold)
        )
        plant(run.folder / "agreement.csv", by_fold, ["fold", "comparison", "metric"] if scale else [])
        importance = pd.concat(
            pd.DataFrame(
                {"feature": features, "importance": np.abs(own[fold == number]).mean(axis=0)}
            ).assign(fold=number, source=name)
            for name, own in values.items()
            for number in range(folds)
        )
        plant(run.folder / "importance.csv", importance, ["fold", "source", "feature"])
        if floors:
            plant(run.folder / "seed_importance.csv", importance, ["fold", "source", "feature"])
            plant(run.folder / "verdicts.csv", pd.DataFrame(verdicts), ["comparison"] if verdicts else [])
        if show_rows:
            inputs = source.normal(size=base.shape)
            inputs[::7, 0], inputs[:, -1] = np.nan, np.nan if image_shape is None else 0
            lines = pd.DataFrame({"row_id": ids, "values": list(inputs)})
            plant(run.folder / "feature_values.parquet", lines, ["row_id"])
        return run

    return store


class Report:
    def __init__(self, *runs):
        self.sections = sections(group_runs(runs))
        self.findings = " ".join(finding for section in self.sections for finding in section.findings)
        blocks = [block for section in self.sections for block in section.blocks]
        self.tables = {block.name: block for block in blocks if isinstance(block, TableBlock)}
        self.figures = {block.name: block for block in blocks if isinstance(block, Figure)}
        texts = [" ".join([block.text, *block.points]) for block in blocks if isinstance(block, Text)]
        entries = [table.frame.to_csv() for table in self.tables.values()]
        captions = [block.caption for block in blocks if not isinstance(block, Text)]
        self.words = " ".join([self.findings, *texts, *entries, *captions])

    def numbers(self, name):
        return self.tables[name].numbers

    def drawn(self, name):
        canvas = Canvas(figsize=self.figures[name].size, dpi=50, layout="constrained")
        pixels = FigureCanvasAgg(canvas)
        self.figures[name].draw(canvas)
        pixels.draw()
        return canvas


def concluded(*runs):
    return {each.subject: each for each in conclusions(Explained(group_runs(runs)[0]))}


def test_runs_without_explanations_get_no_sections(stored):
    assert sections(group_runs([stored()])) == []


def test_base_values_by_fold_and_client_with_one_line_for_a_shared_central_model(explained):
    report = Report(explained({"partition": "uni"}), explained({"partition": "nonuni"}))
    pooled = report.numbers("base_values")
    assert pooled[["Scenario", "Setting"]].to_numpy().tolist() == [
        ["MC_DT", "Uni; NonUni"],
        ["MF_DT", "Uni"],
        ["MF_DT", "NonUni"],
    ]
    clients = report.numbers("base_values_by_client_nonuni").set_index("Client")
    assert clients.loc["south"].tolist() == [10, 11, 12, 11, 1]
    assert "log-odds" in report.tables["base_values"].caption


def test_each_client_gets_its_own_distance_beside_the_floor(explained):
    table = Report(explained()).numbers("distance_by_client")
    assert table["Local vs global"].tolist() == pytest.approx([0.02, 0.12])
    assert table["Background floor"].tolist() == pytest.approx([0.05, 0.05])


def test_the_ecdf_has_a_curve_for_each_fold_and_the_floors_as_bands(explained):
    axes = Report(explained(gap=[0.2, 0.3, 0.5])).drawn("cosine_ecdf").axes[0]
    assert [np.median(line.get_xdata()) for line in axes.lines] == pytest.approx([0.2, 0.3, 0.5])
    bands = {band.get_label(): band.get_paths()[0].vertices[:, 0].mean() for band in axes.collections}
    assert bands == pytest.approx({"seed floor": 0.2, "estimator floor": 0.001})


def test_pmfs_count_the_rows_of_each_fold(explained):
    run = explained(gap=0.9)
    setting = Explained(group_runs([run])[0])
    rows = run.table("row_agreement").query("comparison == @CENTRAL")
    counts = pd.crosstab(rows["fold"], rows["sign@5"], normalize="index")
    assert pmfs(setting, CENTRAL, "sign", 5)[counts.columns].to_numpy() == pytest.approx(counts.to_numpy())
    whole = (rows["sign@5"] == rows["overlap@5"]).groupby(rows["fold"]).mean()
    assert pmfs(setting, CENTRAL, "sign_fraction", 5)[1.0].tolist() == pytest.approx(whole.tolist())


def test_findings_give_verdicts_floors_and_the_features_behind_a_real_gap(explained):
    shares = {"feature": ["dose", "salt", "age"], "share": [0.35, 0.3, 0.2]}
    run = explained(
        verdicts=[verdict(CENTRAL, "beyond", 0.31, 0.18), verdict(LOCAL, "undecided", 0.07, 0.05, 4)],
        tables={
            "gap_features.csv": pd.concat(
                pd.DataFrame({"comparison": gap, **shares}) for gap in (CENTRAL, LOCAL)
            )
        },
    )
    [central], local = Report(run).sections[0].findings, concluded(run)["local"].text
    assert "does not tell what federation does" in central
    assert "Yes, beyond chance (0.310 apart, where another training seed alone gives 0.180)" in central
    assert "dose and salt make up 65% of the excess" in central
    assert "cannot be told" in local and "explain.seeds=6" in local and "dose" not in local


def test_the_overview_draws_the_distance_and_interval_that_the_verdict_judged(explained):
    run = explained(gap=0.1, verdicts=[verdict(CENTRAL, "beyond", 0.31, 0.18)])
    axes = Report(run).drawn("distances").axes[0]
    assert [line.get_xdata()[0] for line in axes.lines] == pytest.approx([0.31, 0.1])
    assert axes.collections[-1].get_segments()[0][:, 0] == pytest.approx([0.26, 0.36])


def test_mending_says_what_each_background_closes_and_discloses(explained):
    left = {"own": 0.2, "moments": 0.3, "kmeans": 0.05}
    lines = [
        {
            "fold": fold,
            "background": name,
            "median": far,
            "closed": 1 - far / 0.2,
            "discloses": f"All of {name}.",
        }
        for fold in range(3)
        for name, far in left.items()
    ]
    table = pd.DataFrame(lines).assign(
        importance_distance=0, client_importance_distance=0, importance_closed=np.nan
    )
    report = Report(explained(tables={"mending.csv": table}, explain={"mend": True}))
    assert (
        "moments widens the gap by 50% and one from federated k-means closes the gap by 75%"
        in report.findings
    )
    assert "Federated k-means: All of kmeans." in report.words and "nan" not in report.words
    assert list(report.drawn("mending").axes[0].lines[0].get_ydata()) == pytest.approx(list(left.values()))


def test_a_real_run_with_every_option_fills_every_section(tmp_path):
    options = {"mend": True, "every": 1, "private_importance": True, "show_rows": False}
    experiment = fedsim.Experiment(
        privacy=fedsim.Privacy(epsilon=100, trust="central"),
        explain=fedsim.Explain(samples=8, background=8, rows=20, seeds=2, faithfulness=False, **options),
        folds=1,
        rounds=2,
        central_epochs=1,
        fast=False,
        report=False,
        output=tmp_path,
    )
    run = fedsim.run(experiment)
    report = Report(run)
    assert report.numbers("verdicts")["Distance"].tolist() == run.table("verdicts")["distance"].tolist()
    assert {"mending", "mending_importance", "drift", "private_importance"} <= set(report.tables)
    assert not re.search(r"\bnan\b", report.words, re.IGNORECASE)
    released = run.table("importance").query("source == 'private'")["importance"]
    assert set(report.drawn("private_importance").axes[0].lines[0].get_xdata()) <= set(released)


def test_seeds_that_disagree_are_not_reported_as_one_verdict(explained):
    words = ["beyond", "beyond", "within"]
    runs = [
        explained(seed=seed, verdicts=[verdict(CENTRAL, word, 0.3, 0.2)]) for seed, word in enumerate(words)
    ]
    assert "beyond in 2 and within in 1" in Report(*runs).findings


def privacy_sweep(explained, moved, **options):
    """A recipe's settings change along with ε, as they do in real sweeps."""
    return [
        explained({"privacy.epsilon": epsilon}, moved=distance, recipe={"optimizer.lr": at + 1}, **options)
        for at, (epsilon, distance) in enumerate({"inf": 0.0, **moved}.items())
    ]


def test_explanations_hold_down_to_the_last_epsilon_under_the_floor(explained):
    moved = {10: [0.015, 0.02, 0.025], 5: [0.05, 0.1, 0.14], 2: 0.03, 1: [0.5, 0.55, 0.6]}
    report = Report(*privacy_sweep(explained, moved))
    table = report.numbers("explanations_by_privacy")
    assert table["Distance"].tolist() == pytest.approx([np.mean(each) for each in moved.values()])
    assert table["Explanations"].tolist() == ["hold", "too little data to tell", "hold", "move"]
    logs = np.log(np.array(moved[10]) / FLOORS["floor:seed_federated"])
    half = stats.t.ppf(0.975, 2) * logs.std(ddof=1) * np.sqrt(1 / 3 + 1 / 2)
    assert table["Distance over floor high"][0] == pytest.approx(np.exp(logs.mean() + half))
    assert "Yes, down to ε = 10; they move further at ε = 1." in report.findings
    curve = report.drawn("explanations_by_privacy").axes[0].lines[0]
    assert list(curve.get_xdata()) == [10, 5, 2, 1]


def test_each_seed_is_compared_with_its_own_reference(explained):
    runs = [run for seed in (0, 1) for run in privacy_sweep(explained, {1: 0.04}, seed=seed, folds=1)]
    runs.append(explained({"privacy.epsilon": 1}, seed=2, folds=1, moved=0.9, recipe={"optimizer.lr": 2}))
    assert Report(*runs).numbers("explanations_by_privacy")["Distance"].tolist() == pytest.approx([0.04])


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"folds": 1}, "one fold and one seed"), ({"floors": False}, "explain.floors=true")],
)
def test_a_sweep_says_why_it_cannot_tell(explained, options, reason):
    finding = Report(*privacy_sweep(explained, {1: 0.04}, **options)).sections[2].findings[0]
    assert "cannot be told" in finding and reason in finding and "0.040 at ε = 1" in finding


def test_on_one_split_a_score_has_one_interval_in_every_section(explained):
    runs = privacy_sweep(explained, {1: 0.04}, folds=1)
    report = Report(*runs)
    beside = report.numbers("explanations_by_privacy").iloc[0]
    section = scores.section({group: ScoredFromRows(group) for group in group_runs(runs)}, set())
    table = next(block for block in section.blocks if getattr(block, "name", "") == "scores")
    own = table.numbers.set_index("model").loc["MF (ε = 1)"]
    for column in ("accuracy low", "accuracy high", "macro-F1 low", "macro-F1 high"):
        assert beside[column[0].upper() + column[1:]] == own[column]
    wilson = stats.binomtest(27, 30).proportion_ci(method="wilson")
    assert beside["Accuracy low"] <= wilson.low + 1e-12 and wilson.high - 1e-12 <= beside["Accuracy high"]
    assert "sampling of its test rows" in report.tables["explanations_by_privacy"].caption


def test_privacy_without_a_reference_asks_for_one(explained):
    assert "Add inf to a sweep" in Report(explained({"privacy.epsilon": 1})).words


def test_heterogeneity_is_measured_from_the_most_even_mix(explained):
    moved = {0.1: 0.4, 1.0: 0.02, 10.0: 0.0}
    report = Report(*(explained({"partition.alpha_class": alpha}, moved=far) for alpha, far in moved.items()))
    assert "Yes, down to α = 1; they move further at α = 0.1." in report.findings
    assert list(report.drawn("gaps_by_heterogeneity").axes[0].lines[0].get_xdata()) == [10, 1, 0.1]


def test_strategies_and_local_epochs_are_paired_with_fedavg(explained):
    gaps = np.array([0.2, 0.4, 0.6])
    report = Report(
        explained({"local_epochs": 5}, gap=gaps),
        explained({"local_epochs": 1}, gap=gaps + np.array([0.1, -0.1, 0])),
        explained({"local_epochs": 5, "strategy": "Scaffold"}, gap=gaps - 0.1),
    )
    table = report.numbers("gap_by_strategy")
    assert table["Change"].tolist() == pytest.approx([0, -0.1], abs=1e-9)
    assert table["The gap"].tolist() == ["no clear change", "narrows"]


def test_drift_names_the_round_from_which_explanations_stay_put(explained):
    path = {2: 0.5, 4: 0.05, 6: 0.3, 8: 0.08, 10: 0.0}
    lines = [{"fold": fold, "round": at, "median": far} for fold in range(3) for at, far in path.items()]
    drift = pd.DataFrame(lines).assign(comparison="MF_DT:final", metric="cosine")
    ranks = drift[["fold", "round"]].merge(
        pd.DataFrame({"feature": FEATURES, "rank": range(1, 7)}), how="cross"
    )
    report = Report(explained(tables={"drift.csv": drift, "drift_ranks.csv": ranks}, explain={"every": 2}))
    assert "From round 8 on" in report.findings
    assert list(report.drawn("drift").axes[0].lines[0].get_ydata()) == pytest.approx(list(path.values()))
    assert len(report.drawn("drift_ranks").axes[0].lines) == 6


def test_dozens_of_settings_stay_compact(explained):
    runs = [
        explained(
            {"partition": partition, "privacy.mechanism": mechanism, "privacy.epsilon": epsilon}, folds=2
        )
        for partition in ("uni", "nonuni")
        for mechanism, epsilons in {"gaussian": (1, 3, 10, "inf"), "laplace": (1, 3, 10)}.items()
        for epsilon in epsilons
    ]
    report = Report(*runs)
    assert list(report.figures) == ["distances", "importance_by_setting", "explanations_by_privacy"]
    assert report.numbers("explanations_by_privacy")["Setting"].nunique() == 4
    assert len(report.findings.split()) < 200
    assert len(report.drawn("explanations_by_privacy").axes) == 6


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"folds": 1}, "One fold and one seed give no interval"),
        ({"features": ("only",)}, "With one feature"),
        ({"scale": 0.0}, "all zero"),
        ({"floors": False}, "explain.floors=true"),
        ({"central": False}, "there is no central model"),
    ],
)
def test_what_cannot_be_told_is_said_and_is_never_nan(explained, options, said):
    report = Report(explained(show_rows="features" in options or "scale" in options, **options))
    assert said in report.words
    assert not re.search(r"\bnan\b", report.words, re.IGNORECASE)
    assert "–" not in report.findings
    for name in report.figures.keys() - {"sign_pmf", "overlap_pmf"}:
        report.drawn(name)


def test_single_rows_appear_only_where_feature_values_are_stored(explained):
    assert set(Report(explained(show_rows=True)).figures) - set(Report(explained()).figures) == {
        "beeswarm",
        "waterfall",
    }


@pytest.mark.parametrize("count", [6, 12])
def test_the_waterfall_steps_from_the_base_value_to_the_output(explained, count):
    run = explained(show_rows=True, features=(*FEATURES, *"uvwxyz")[:count])
    report = Report(run)
    row_id = int(re.search(r"row (\d+)", report.figures["waterfall"].caption)[1])
    rows = run.table("shap").set_index(["row_id", "scenario"]).loc[row_id]
    order = np.argsort(-np.abs(rows.loc["MF_DT", "values"]))[: 6 if count == 6 else 9]
    line = report.drawn("waterfall").axes
    names = [label.get_text().partition(" = ")[2] or label.get_text() for label in line[0].get_yticklabels()]
    assert names == [run.summary["features"][at] for at in order] + ["3 other features"] * (count == 12)
    for axes, scenario in zip(line, ("MC_DT", "MF_DT", "MF_DL"), strict=True):
        row = rows.loc[scenario]
        starts, widths = np.array([(bar.get_x(), bar.get_width()) for bar in axes.patches]).T
        assert widths[: len(order)] == pytest.approx(row["values"][order])
        assert [*(starts + widths), row["base_value"]] == pytest.approx([row["output"], *starts])


@pytest.mark.parametrize("show_rows", [True, False])
def test_maps_show_one_image_or_else_the_mean_of_its_class(explained, show_rows):
    run = explained(image_shape=(2, 3), show_rows=show_rows)
    rows = run.table("shap").query("scenario == 'MF_DL' and explained_class == 0").sort_values("row_id")
    expected = np.stack(rows["values"][: 1 if show_rows else None]).mean(axis=0).reshape(2, 3)
    canvas = Report(run).drawn("attribution_maps")
    assert len(canvas.axes) == 3 + show_rows
    drawn = np.asarray(canvas.axes[-1].images[0].get_array()[:, :3])
    assert drawn == pytest.approx(expected / np.abs(expected).max())


def test_a_privacy_sweep_of_images_gets_a_line_of_maps_for_each_epsilon(explained):
    drift = pd.DataFrame({"fold": [0, 1], "round": 1, "median": 0.2, "comparison": LOCAL, "metric": "cosine"})
    runs = privacy_sweep(
        explained,
        {10: 0.0, 3: 0.1, 1: 2.0},
        image_shape=(2, 3),
        tables={"drift.csv": drift},
        explain={"every": 2},
    )
    report = Report(*runs)
    lines = report.drawn("attribution_maps_privacy").axes
    assert [axes.get_ylabel() for axes in lines] == ["reference", "ε = 10", "ε = 3", "ε = 1"]
    first, last = (np.asarray(axes.images[0].get_array()[:, :3]) for axes in (lines[0], lines[-1]))
    assert last == pytest.approx(-first)
    assert len(report.drawn("drift").legends[0].texts) == len(runs) + 1


def test_names_stay_text_in_every_figure(explained):
    names = ("$\\oops{$", "_hidden", "a=$b$", "long " * 60, "<b>", "two\nlines")
    report = Report(explained(features=names, show_rows=True))
    for name in ("importance", "beeswarm", "waterfall"):
        labels = [label.get_text() for label in report.drawn(name).axes[0].get_yticklabels()]
        assert any(label.endswith(r"\$\oops{\$") for label in labels)
        assert max(map(len, labels)) <= 32


def test_shap_plots_are_repeatable_and_leave_pyplot_and_numpy_alone(explained):
    script = """
import sys, matplotlib, numpy as np, matplotlib.pyplot as plt, fedsim
from fedsim.report.render.page import draw
from fedsim.report.sections.explanations.attributions import shap_figures
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import group_runs

matplotlib.interactive(True)
figures = shap_figures(Explained(group_runs([fedsim.load(sys.argv[1])])[0]))
drawn = []
for seed in (1, 2):
    np.random.seed(seed)
    drawn.append([draw(figure).png for figure in figures])
    assert np.random.random() == np.random.RandomState(seed).random()
assert len(figures) == 2 and drawn[0] == drawn[1]
assert matplotlib.is_interactive() and not plt.get_fignums()
assert matplotlib.get_backend(auto_select=False) is None
"""
    folder = explained(show_rows=True, central=False).folder
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_run_stored_without_controls_blames_nothing_on_federation(explained):
    run = explained(verdicts=[verdict(CENTRAL, "beyond", 0.31, 0.18)])
    summary = run.summary | {"tables": [each for each in run.summary["tables"] if "control" not in each]}
    del summary["explanations"]["controls"]
    (run.folder / "summary.json").write_text(json.dumps(summary), "utf-8")
    for file in run.folder.glob("control*.csv"):
        file.unlink()
    found = concluded(fedsim.load(run.folder))
    assert list(found) == ["federation", "local"] and found["federation"].verdict == "undecided"
    assert (
        "0.300 from the central" in found["federation"].text
        and "without controls" in found["federation"].text
    )


def test_the_seeds_of_a_setting_count_together_and_the_figure_draws_their_verdict(explained):
    def run(seed):
        stored = explained(seed=seed, folds=1)
        pairs = {"first": [0, 0, 1], "second": [1, 2, 2], "distance": [0.25, 0.3, 0.35]}
        floors = {"fold": 0, "subject": "federation", "control_floor": 0.3, "model_floor": 0.1}
        pd.DataFrame(pairs | floors).to_csv(stored.folder / "control_pairs.csv", index=False)
        return stored

    runs = [run(0), run(1)]
    assert concluded(runs[0])["federation"].verdict == "undecided"
    found = concluded(*runs)["federation"]
    assert found.verdict == "beyond" and found.estimate.mean == pytest.approx(0.1)
    axes = Report(*runs).drawn("causes").axes[0]
    assert axes.collections[0].get_segments()[0][:, 0] == pytest.approx(found.estimate[1:])
    assert axes.patches[0].get_width() == pytest.approx(0.05) and axes.texts[0].get_text() == "beyond"


def test_importance_has_directions_ranks_and_plain_names(explained):
    ways = {
        "feature": FEATURES[:4],
        "correlation": [0.9, -0.8, 0.1, None],
        "highest": [*[None] * 3, "weight = 1"],
    }
    report = Report(explained(tables={"directions.csv": pd.DataFrame(ways)}))
    canvas = report.drawn("importance")
    assert [each.get_text() for each in canvas.axes[0].texts] == ["↑", "↓", "~", "↑ 1", "", ""]
    assert [each.get_text() for each in canvas.legends[0].texts] == ["central", "federated", "local"]
    assert "age (higher values raise the output), dose (higher values lower" in report.findings
    ranks = report.numbers("importance_ranks").query("Model == 'federated'")
    assert ranks["Feature"].tolist() == list(FEATURES) and ranks["Rank"].tolist() == [1, 2, 3, 4, 5, 6]


def test_every_client_is_listed_and_the_largest_first(explained):
    run = explained(clients=("small", "unseen", "large"), owners=np.digitize(np.arange(ROWS), [9, 27]))
    run.table("shap").query("client != 2").to_parquet(run.folder / "shap.parquet")
    report = Report(fedsim.load(run.folder))
    assert report.numbers("base_values_by_client")["Client"].tolist() == ["large", "unseen", "small"]
    assert report.numbers("distance_by_client")["Rows explained"].tolist() == [33, 0, 9]
