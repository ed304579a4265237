"""A GLM's page: its effects and its methods, and the pages of runs that test or train nothing."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from matplotlib.figure import Figure as Canvas
from matplotlib.text import Text
from scipy.special import expit

import fedsim
from fedsim.report.findings.effects import effect_text
from fedsim.report.headline import headline
from fedsim.report.render import page
from fedsim.report.sections.effects.axis import ratio_ticks
from fedsim.stats.intervals import Estimate

FORMULA = "cr(age, df=3) + stage * smoker + pressure + beds"
PRIVATE = {"formula": "stage * smoker + pressure", "table": {"bounds": {"pressure": [80, 200]}}}


@pytest.fixture(autouse=True)
def figures_as_text(monkeypatch):
    """A figure's files hold its texts, a line each."""

    def draw(figure):
        figure.draw(canvas := Canvas())
        texts = "\n".join(text.get_text() for text in canvas.findobj(Text)).encode()
        return page.Drawn(texts, texts, False)

    monkeypatch.setattr(page, "draw", draw)


def patients(rows=1500):
    draws = np.random.default_rng(0)
    site = draws.integers(3, size=rows)
    frame = pd.DataFrame(
        {
            "site": np.array(["north", "south", "west"])[site],
            "beds": np.array([120.5, 340.5, 800.5])[site],
            "age": draws.normal(60, 12, rows).round(1),
            "pressure": draws.normal(135, 15, rows).round(1),
            "stage": draws.choice(["I", "II", "III"], rows),
            "smoker": draws.choice(["no", "yes"], rows),
        }
    )
    score = 0.03 * (frame.pressure - 135) + (frame.age - 60) ** 2 / 400 + (frame.stage == "III") + site / 2
    return frame.assign(ill=(draws.random(rows) < expit(score - 1.5)).astype(int))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    def run(frame, formula=None, table=(), **settings):
        keys = {"target": "ill", "client_column": "site", "confirm": list(frame), **dict(table)}
        usual = {"model": fedsim.Plugin("glm", formula=formula), "folds": 0, "explain": None}
        place = {"report": False, "workers": 1, "output": tmp_path_factory.mktemp("runs")}
        return fedsim.run(fedsim.Experiment(dataset=fedsim.Table(frame, **keys), **place, **usual | settings))

    return run


@pytest.fixture(scope="module")
def exact(study):
    return study(patients(), FORMULA)


@pytest.fixture(scope="module")
def private(study):
    return [
        study(patients(), privacy=fedsim.Privacy(epsilon=epsilon, trust="secagg"), alone=False, **PRIVATE)
        for epsilon in (10, 100)
    ]


class Report:
    def __init__(self, folder):
        self.folder, self.source = folder, (folder / "report.html").read_text("utf-8")
        self.text = html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", self.source, flags=re.S))

    def file(self, name):
        return (self.folder / name).read_text("utf-8")

    def table(self, name, index="term"):
        return pd.read_csv(self.folder / f"tables/{name}.csv").set_index(index)


@pytest.fixture
def report(tmp_path):
    return lambda *runs: Report(fedsim.write_report(runs, tmp_path / "report", workers=1).parent)


def test_the_table_is_statsmodels_per_a_round_unit_with_references_and_counts(exact, report):
    frame, knots = patients(), json.loads((exact.folder / "model.json").read_text("utf-8"))["knots"]
    low, middle, high = knots["cr(age)"]
    spline = f"cr(age, knots=[{middle}], lower_bound={low}, upper_bound={high}, constraints='center')"
    peer = smf.logit(f"ill ~ {spline} + stage * smoker + pressure + site", frame).fit(disp=0)
    made = report(exact)
    table = made.table("coefficients")
    for label, term, unit in [
        ("pressure, per 10", "pressure", 10),
        ("stage: III (at smoker=no)", "stage[T.III]", 1),
        ("smoker: yes (at stage=I)", "smoker[T.yes]", 1),
        ("stage=II:smoker", "stage[T.II]:smoker[T.yes]", 1),
    ]:
        expected = np.exp(unit * np.array([peer.params[term], *peer.conf_int().loc[term]]))
        shown = table.loc[label, ["odds ratio", "odds ratio low", "odds ratio high"]]
        np.testing.assert_allclose(shown.astype(float), expected, rtol=1e-5)
    first = frame[frame.stage == "I"]
    assert [*table.loc["stage: I", ["odds ratio", "patients", "events"]]] == [1, len(first), first.ill.sum()]
    assert table.loc["beds", "note"] == "is constant within each site"
    joint = peer.wald_test(np.eye(len(peer.params))[peer.params.index.str.startswith("cr(")], scalar=True)
    assert np.isnan(table.loc["cr(age)", "odds ratio"]) and not table.index.str.contains(r"\[\d").any()
    assert table.loc["cr(age)", "p"] == pytest.approx(joint.pvalue, rel=1e-3)
    assert set(table.index) <= set(made.file("figures/forest.png").splitlines())


def test_the_page_and_the_terminal_open_with_the_effects(exact, report):
    made = report(exact)
    order = ['id="effects"', 'id="findings"', 'id="warnings"', "<h2>The patients", "<h2>The effects in"]
    assert sorted(order, key=made.source.index) == order
    ratio = made.table("coefficients").loc["pressure, per 10"].filter(like="odds ratio")
    said = "{:.2f} [{:.2f}, {:.2f}] for pressure, per 10".format(*ratio)
    assert said in made.file("findings.txt").splitlines()[1] and said in made.text and said in headline(exact)
    assert "none was tested" in made.file("findings.txt") and json.loads(made.file("findings.json")) == []
    assert json.loads((exact.folder / "model.json").read_text("utf-8"))["equation"] in made.text
    assert list(made.table("site_intercepts", "site").index) == ["north", "south", "west"]
    assert "age" in made.file("figures/effect_curves.png") and "west" in made.file(
        "figures/forest_by_site.png"
    )


def test_small_counts_stay_off_the_page_and_gaps_are_counted(study, report):
    frame = patients(600)
    frame.loc[:19, ["stage", "ill"]] = ["IV", 0]
    frame.loc[:1, "ill"], frame.loc[100:129, "pressure"], frame.loc[200, "age"] = 1, np.nan, np.nan
    made = report(study(frame, "stage + pressure + age", alone=False, table_one=False))
    table, smallest = made.table("coefficients"), frame.stage[20:].value_counts().idxmin()
    assert set(table.index[table.events.isna()]) == {"stage: IV", f"stage: {smallest}", "age, per 10"}
    assert table.patients["stage: IV"] == 20 and table.patients["pressure, per 10"] == 570
    assert "31 rows (5.2%) had a missing value" in made.file("methods.txt")
    assert "imputed 10 times by chained equations" in made.file("methods.txt")


@pytest.mark.parametrize("missing", ["impute", "complete"])
def test_no_other_table_gives_back_a_count_that_table_one_hides(study, report, missing):
    frame = patients(600)
    frame.loc[frame.site == "west", "ill"] = 1
    frame.loc[:29, "stage"], frame.loc[:29, "ill"] = "IV", np.arange(30) % 2
    frame.loc[:1, "site"], frame.loc[2:29, "site"] = "west", "north"  # So one west row is well.
    frame.loc[30:31, "smoker"], frame.loc[40:51, "ill"], frame.loc[40:51, "pressure"] = np.nan, 1, np.nan
    frame.loc[40:41, ["ill", "site"]] = [0, "south"]
    model = fedsim.Plugin("glm", formula="stage + smoker + pressure", missing=missing)
    made = report(run := study(frame, model=model, alone=False))
    overall, by_outcome = run.table("table_one"), run.table("table_one_by_outcome")
    counts = pd.concat([overall[overall.client.isna()], by_outcome]).query("statistic != 'percent'")
    hidden, table = counts[counts.value.isna()], made.table("coefficients")
    assert {"smoker", "pressure"} <= set(hidden.variable)
    for variable, cells in hidden.groupby("variable"):
        withheld = ["events", "patients"] if cells.outcome.isna().any() else ["events"]
        assert table[table.index.str.startswith(variable)].filter(withheld).isna().all(axis=None)
    assert "had a missing value" not in made.file("methods.txt")  # 14 rows, less the 12 of pressure.
    assert list(made.table("partition", "client")) == ["rows"]
    if missing == "impute":
        assert table.events["stage: IV"] == 15 and table.patients["pressure, per 10"] == 588


def test_each_cause_and_each_class_has_its_lines(study, report):
    frame, draws = patients(600), np.random.default_rng(1)
    frame = frame.assign(days=draws.exponential(100, 600), end=draws.choice(["alive", "died", "ill"], 600))
    keys = {"target": "days", "event": "end", "positive": "ill", "competing": ["died"]}
    table = report(study(frame, "age", keys, alone=False)).table("coefficients", "outcome")
    assert table.events["event"] == (frame.end == "ill").sum() and np.isnan(table.events["competing event"])
    assert table["hazard ratio"].nunique() == 2
    table = report(study(frame, "age", {"target": "end"}, alone=False)).table("coefficients", "outcome")
    assert list(table.index) == ["died against alive", "ill against alive"]


def test_a_private_fit_stands_beside_the_exact_one(private, report):
    stored = private[0].table("coefficients").query("term == 'pressure'").set_index("model")
    widths, made = stored.high - stored.low, report(private[0])
    line = made.table("coefficients").loc["pressure, per 10"]
    assert line["times as wide"] == pytest.approx(widths["MF"] / widths["MC"])
    assert [line["odds ratio"], line["exact"]] == pytest.approx([*np.exp(10 * stored.estimate[["MF", "MC"]])])
    assert "patients" not in line and "ε = 10 and δ = 1e-05" in made.file("methods.txt")


def test_a_sweep_shows_the_widths_at_each_epsilon(private, report):
    made = report(*private)
    said = re.findall(r"([\d.]+) times as wide at ε = (\d+)", made.file("findings.txt"))
    for (ratio, epsilon), run in zip(said, private, strict=True):
        terms = run.table("coefficients").query("role == 'term'")
        errors = terms.pivot(index="term", columns="model", values="standard_error")
        assert float(ratio) == pytest.approx((errors.MF / errors.MC).median(), abs=0.01)
        assert f"ε = {epsilon}" in made.table("effects_by_epsilon")
    assert made.file("methods.txt").count("We analysed 1,500 rows") == 2


def test_a_copy_has_the_same_effects_and_no_count_site_or_equation(exact, report, tmp_path):
    original, copy = report(exact), Report(fedsim.share(exact, tmp_path / "copy"))
    ours, theirs = (made.table("coefficients").filter(regex="odds ratio|^p$") for made in (copy, original))
    pd.testing.assert_frame_equal(ours, theirs.drop("beds"))
    assert copy.table("joint_tests", "variable").equals(original.table("joint_tests", "variable"))
    assert not re.search(r"\(site\)|reference_rows", copy.file("coefficients.csv"))
    assert "log odds of" not in copy.text and "Each site had an intercept" in copy.file("methods.txt")


def test_a_copy_names_no_rare_reference_through_an_interaction(study, tmp_path):
    frame = patients(600)
    frame.loc[:3, ["stage", "ill"]] = [["Arare", 0], ["Arare", 1]] * 2
    run = study(frame, "pressure * stage + age", alone=False)
    assert "Arare" in json.dumps(run.summary["coefficients"])
    copy = fedsim.share(run, tmp_path / "copy")
    assert not [file for file in copy.rglob("*.*") if b"arare" in file.read_bytes().lower()]
    assert list(Report(copy).table("coefficients").index) == ["age, per 10"]


def test_a_private_copy_has_nothing_of_an_unlisted_category(private, tmp_path):
    copy = Report(fedsim.share(private[0], tmp_path / "copy"))
    table = copy.table("coefficients")
    assert list(table.index) == ["pressure, per 10"] and "exact" not in table
    assert "stage=" not in copy.file("summary.json") and not (copy.folder / "joint_tests.csv").exists()


def test_an_equation_on_its_own_rows_gets_no_verdict_wherever_its_file_lies(exact, study, report, tmp_path):
    (moved := tmp_path / "equation.json").write_bytes((exact.folder / "model.json").read_bytes())
    run = study(patients(), start=moved, rounds=0, folds="auto", model="auto")
    made = report(run)
    verdicts = {entry["question"]: entry["verdict"] for entry in json.loads(made.file("findings.json"))}
    assert verdicts == {"useful": "undecided", "calibration": "undecided"}
    claims = r"validated|Validation of|External validation|took no part"
    assert not re.search(claims, made.text + made.file("methods.txt") + headline(run))
    assert "Apparent scores" in made.text and run.summary["apparent_rows"] == 1500


def test_users_text_stays_text_in_the_effects(study, report):
    names = {"I": "<script>", "II": r"$\nope$ 5%", "III": "red\x1b[31m"}
    frame = patients(300).replace({"stage": names}).rename(columns={"pressure": "=SUM(A1)"})
    made = report(study(frame, "stage + `=SUM(A1)`", alone=False))
    assert "<script" not in made.source and "stage: <script>" in made.text
    assert "\x1b" not in made.file("findings.txt") and "stage: red" in made.file("findings.txt")
    assert "'=SUM(A1), per 10" in made.table("coefficients").index
    assert r"\$\textbackslash{}nope\$ 5\%" in made.file("tables/coefficients.tex")
    assert r"stage: \$\nope\$ 5%" in made.file("figures/forest.png")


def test_runs_with_and_without_test_rows_share_a_page(study, report):
    quick = {"model": "logistic", "rounds": 2, "alone": False, "central_epochs": 0}
    made = report(*(study(patients(300), folds=folds, **quick) for folds in (0, 1)))
    assert "none was tested in “folds=0”" in made.text
    assert {entry["setting"] for entry in json.loads(made.file("findings.json"))} == {"folds=1"}
    untested, tested = made.file("methods.txt").split("folds=1\n")
    assert "was not assessed" in untested and "AUROC" in tested and "2 rounds of FedAvg" in tested


@pytest.mark.parametrize("epsilon", [None, 10])
def test_a_frozen_equation_is_said_to_be_validated(study, report, tmp_path, epsilon):
    paper = {"formula": "pressure", "link": "logit", "coefficients": {"intercept": -4.5, "pressure": 0.03}}
    (tmp_path / "paper.json").write_text(json.dumps(paper))
    privacy = fedsim.Privacy(epsilon=epsilon)
    run = study(patients(), model="auto", start=tmp_path / "paper.json", rounds=0, folds=1, privacy=privacy)
    made = report(run)
    assert "Validation of a frozen equation" in made.text and "no refitting" in made.file("methods.txt")
    assert made.table("equation").coefficient.to_dict() == paper["coefficients"]
    assert {entry["question"] for entry in json.loads(made.file("findings.json"))} == {
        "useful",
        "calibration",
    }
    assert ("within ε" in made.file("findings.txt")) == bool(epsilon)
    assert "frozen" in Report(fedsim.share(run, tmp_path / "copy")).text


def test_ticks_are_round_and_include_no_effect():
    draws = np.random.default_rng(0)
    for low, high in 10 ** draws.uniform(-3, 2, (300, 2)) * [-1, 1]:
        ticks = ratio_ticks(low, high, 4)
        assert 1 in ticks and 2 <= len(ticks) <= 6 and low <= np.log(ticks[0]) and np.log(ticks[-1]) <= high


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        ((0.9987, 0.94, 1.06), "1.00 [0.94, 1.06]"),
        ((1.16, 0.9961, 1.35), "1.160 [0.996, 1.350]"),
        ((1.00021, 1.00012, 1.0003), "1.0002 [1.0001, 1.0003]"),
        ((12.34, 0.01234, 12345.6), "12.3 [0.012, 12346]"),
    ],
)
def test_an_interval_has_the_digits_that_tell_it_from_no_effect(estimate, text):
    assert effect_text(Estimate(*estimate)) == text
