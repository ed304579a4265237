"""What a site refuses, and what never leaves it."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedsim
from fedsim.clients.glm_sums import GlmSums
from fedsim.clients.private_scaling import NumberHistograms
from fedsim.clients.scaling import ColumnSummaries
from fedsim.clients.target import ClassCounts, TargetSums
from fedsim.errors import DataError, LinkError, SettingsError
from fedsim.privacy.steps import PrivateSgd
from fedsim.runtime.children import run_module
from fedsim.sites.messages import Refusal, SiteRequest
from fedsim.sites.queries import Explanations, InputMoments, Join
from fedsim.sites.site.answers import approve, open_site
from fedsim.sites.site.command import main as site_command
from fedsim.sites.study_file import parse_study_file
from fedsim.store.records import from_bytes, read_weights, to_bytes

QUICK = ("folds=1", "rounds=2", "explain=none", "alone=false")
PRIVATE = ("privacy.epsilon=2", "rounds=2", "explain=none", "alone=false")
OCTAVES = NumberHistograms(["age", "pressure"])


def ask(sites, study_file, query, place=(1,), fold=0, **more):
    """North's reply, from a site that has just started."""
    with open_site(sites.folders["north"]) as site:
        return from_bytes(
            site.answer(to_bytes(SiteRequest(study_file.digest, fold, list(place), query, **more)))
        )


@pytest.mark.parametrize(
    "words",
    ["model=glm", "model=trees model.depth=2", "model=glm privacy.epsilon=5 dataset.confirm=[pressure]"],
)
def test_planted_cells_are_in_no_message_and_no_file_of_the_hub(consortium, hospitals, keys, words):
    frames = {name: frame.astype(object).assign(note="") for name, frame in hospitals().items()}
    for name, frame in frames.items():
        frame["note"] = [f"seen by {name} {row}" for row in range(len(frame))]
    north = frames["north"]
    north.loc[3, "note"], north.loc[[4, 5], "pain"] = "zqmarker", "zqrare"
    north.loc[6, "age"], north.loc[7, "ill"], north.loc[8, "pressure"] = "zqmalformed", "zqclass", 187.654321
    sites = consortium(frames)
    run = sites.run(
        *keys("ill"), "folds=1", "rounds=2", "explain.rows=30", *words.split(), report=words == "model=glm"
    )
    assert {"zqmalformed", "zqclass"} <= set(str(sites.reviews[0].design.dataset.reading).split("'"))
    seen = [each for _, *pair in sites.heard for each in pair]
    seen += [file.read_bytes() for file in run.folder.rglob("*") if file.suffix in (".json", ".csv", ".txt")]
    planted = (
        b"zqmarker",
        b"zqrare",
        b"zqmalformed",
        b"zqclass",
        b"187.654",
        np.float64(187.654321).tobytes(),
    )
    assert not [each for each in planted for content in seen if each in content]
    assert any(b"severe" in content for content in seen), "a common category is declared"


def test_no_bin_of_risk_or_named_category_is_under_the_minimum(consortium, hospitals, keys):
    frames = hospitals()
    frames["north"].loc[:7, "pain"] = "odd"
    sites = consortium(frames)
    sites.set_policy("north", min_cell=7, min_category=9)
    sites.run(*keys("ill"), *QUICK, "model=glm")
    bins = pd.DataFrame(dict(sites.answers("scores"))[0]["risk_bins"])
    assert bins.rows.min() >= 7 and bins.rows.sum() == 48
    assert not (bins.low % 0.25).any() and (bins.high == bins.low + 0.25).all() and set(bins.weight) == {1}
    assert not any("odd" in answer["pain"]["levels"] for _, answer in sites.answers("scaling"))


@pytest.mark.parametrize("policy", [{"exact_scores": False}, {"min_cell": 15}])
def test_a_site_withholds_its_scores_and_the_report_says_so(consortium, keys, policy):
    sites = consortium()
    sites.set_policy("west", **policy)
    run = sites.run(*keys("ill"), "folds=1", "model=glm", report=True)
    assert list(dict(sites.answers("scores"))[2]) == ["withheld"]
    assert {site for step in ("moments", "explain") for site, answer in sites.answers(step) if answer} == {
        0,
        1,
    }
    assert run.table("client_scores").query("client == 2").auroc.isna().all()
    [west] = [
        each for each in json.loads((run.folder / "findings.json").read_text()) if each["subject"] == "west"
    ]
    assert west["verdict"] == "undecided" and "withheld its scores" in west["text"]


def test_under_an_epsilon_the_exact_scores_stay_in_the_owners_reports(consortium, hospitals, keys):
    sites = consortium(hospitals((240, 160)))
    sites.draw_report = run_module
    words = ("model=glm", "privacy.epsilon=3", "rounds=2", "dataset.confirm=[pressure]")
    run = sites.run(*keys("ill"), *words, report=True)
    assert not {"site_scores.csv", "risk_bins.csv", "site_importance.csv"} & set(run.summary["tables"])
    assert [answer for _, answer in sites.answers("scores")] == [{"withheld": "privacy"}] * 2
    assert "joining" not in (run.folder / "findings.json").read_text("utf-8")
    for query in (InputMoments(), Explanations([])):
        assert ask(sites, sites.reviews[0].study_file, query).code == "out_of_plan"
    for (name, folder), rows in zip(sites.folders.items(), sites.tested().values(), strict=True):
        [own] = map(fedsim.load, (folder.path / "models").iterdir())
        assert own.scores.auroc.item() == pytest.approx(roc_auc_score(rows.ill, own.predict(rows)[:, 1]))
        found = {each["question"] for each in json.loads((own.folder / "findings.json").read_text())}
        assert found == {"useful", "calibration", "joining"}
        page = (own.folder / "report.html").read_text("utf-8")
        assert f"For the owner of {name} alone" in page and "most important columns" in page
    with pytest.raises(fedsim.FedsimError, match="a site's own folder"):
        fedsim.share(own, sites.root / "copy")


def test_only_the_approved_study_on_the_approved_file_is_answered(consortium, keys):
    sites = consortium()
    study_file = sites.draft(*keys("ill"), *QUICK)
    assert ask(sites, study_file, Join()).code == "not_approved"
    with pytest.raises(LinkError, match="north refused: its owner has not approved"):
        sites.carry_out(study_file)
    sites.approved(*keys("ill"), *QUICK)
    assert ask(sites, study_file, Join()).answer["rows"] == 240
    assert ask(sites, sites.draft(*keys("ill"), *QUICK, "seed=1"), Join()).code == "not_approved"
    original = sites.file("north").read_bytes()
    sites.frames["north"][1:].to_csv(sites.file("north"), index=False)
    assert ask(sites, study_file, Join()).code == "file_changed"
    sites.file("north").write_bytes(original)
    assert site_command(["withdraw", study_file.code, "--folder", str(sites.folders["north"].path)]) == 0
    assert ask(sites, study_file, Join()).code == "not_approved"


@pytest.mark.parametrize(
    ("policy", "words", "code"),
    [
        ({"min_rows": 241}, QUICK, "too_few_rows"),
        ({"trust": ["local", "secagg"]}, QUICK, "trust"),
        ({"trust": ["local"]}, (*PRIVATE, "privacy.trust=secagg"), "trust"),
        ({"columns": ["age", "ill"]}, QUICK, "columns"),
        ({"allow_small_groups": False}, QUICK, "small_groups"),
        ({"lifetime_epsilon": 1.5}, PRIVATE, "ledger"),
        ({"lifetime_epsilon": 2, "lifetime_delta": 1e-6}, PRIVATE, "ledger"),
        ({"ledger_gigabytes": 1e-6}, PRIVATE, "ledger_full"),
    ],
)
def test_the_policy_holds_at_approval_and_at_each_request(consortium, hospitals, keys, policy, words, code):
    frames = hospitals()
    frames["north"].loc[:1, "age"] = np.nan
    sites = consortium(frames)
    study_file = sites.approved(*keys("ill"), *words)
    sites.set_policy("north", **policy)
    assert ask(sites, study_file, Join()).code == code.replace("small_groups", "not_approved")
    with pytest.raises(Refusal) as refusal:
        approve(sites.folders["north"], study_file, sites.file("north"), {})
    assert refusal.value.code == code


def test_a_file_with_no_small_group_passes_that_rule(consortium, keys):
    sites = consortium()
    sites.set_policy("north", allow_small_groups=False)
    assert ask(sites, sites.approved(*keys("ill"), *QUICK), ColumnSummaries({})).code is None


def test_the_ledger_lasts_across_studies_and_restarts(consortium, keys, capsys):
    sites = consortium()
    sites.set_policy("north", lifetime_epsilon=2.5)
    first, second = (sites.approved(*keys("ill"), *PRIVATE, f"seed={seed}") for seed in (0, 1))
    assert ask(sites, first, Join()).code is None and sites.spent() == 0
    sites.carry_out(first)
    assert 1.9 < sites.spent() <= 2
    assert ask(sites, second, OCTAVES).code == "ledger"
    assert site_command(["ledger", "--folder", str(sites.folders["north"].path)]) == 0
    assert "Spent ε = 2 and δ = 1e-05 in all, which uses" in capsys.readouterr().out


def test_folds_are_charged_in_full_and_a_group_as_one_row(consortium, hospitals, keys):
    sites = consortium()
    run = sites.run(*keys("ill"), *PRIVATE, "folds=3")
    assert 5.7 < sites.spent() <= 6 and 5.7 < run.privacy["epsilon_spent"] <= 6
    assert run.privacy["delta"] == pytest.approx(3e-5)
    grouped = consortium({name: rows.assign(patient=rows.index // 2) for name, rows in hospitals().items()})
    run = grouped.run(*keys("ill"), *PRIVATE, "dataset.group_column=patient")
    assert grouped.spent() == pytest.approx(run.privacy["group"]["epsilon"], rel=0.02)
    assert grouped.spent() <= 2
    assert run.privacy["group"]["rows"] is None and run.summary["sites"][0]["rows"] == 120


@pytest.mark.parametrize("trust", ["local", "secagg"])
def test_a_repeated_request_gets_the_same_bytes_and_spends_nothing(consortium, keys, trust):
    sites = consortium()
    study_file = sites.approved(*keys("ill"), *PRIVATE, f"privacy.trust={trust}")
    sites.carry_out(study_file)
    first, before, sites.heard = sites.heard, sites.spent(), []
    sites.carry_out(study_file, output="again")
    assert sites.heard == first and sites.spent() == before
    log = [json.loads(line) for line in sites.folders["north"].log_file.read_text().splitlines()]
    assert len(log) == 2 * sum(site == 0 for site, *_ in first)
    assert all("repeated" in each for each in log[len(log) // 2 :] if each["step"] != "join")


def test_a_hub_gets_no_release_beyond_the_plan(consortium, keys):
    sites = consortium()
    study_file = sites.approved(*keys("ill"), *PRIVATE)
    sites.carry_out(study_file)
    trained = next(
        each for each in (from_bytes(asked) for _, asked, _ in sites.heard) if each.step == "train"
    )
    other, message = NumberHistograms(["age"]), trained.message
    for query, place, more in [
        (other, [1], {}),  # It would get the first one's noise again.
        (other, [True], {}),
        (other, [], {}),
        (other, [1, 1], {}),
        (other, [3], {}),
        (other, [1], {"fold": 1}),
        (ColumnSummaries({}), [1], {}),
        (TargetSums(), [1], {}),
        (ClassCounts(), [1], {}),
        (GlmSums("derivatives", {}), [1], {}),
        (None, [1, 2], {"message": message}),
        (None, [3, 1], {"message": message}),
        (None, [2, 9], {"message": replace(message, kind="evaluate")}),
        (None, [2, 8], {}),
        (message, [1], {}),
        ("rows", [1], {}),
    ]:
        reply = ask(sites, study_file, query, place, **more)
        assert (reply.code, reply.answer) == ("out_of_plan", None), (query, place)


def test_noise_has_the_planned_size_and_comes_from_a_secret(consortium, keys):
    noises = []
    for sites in (consortium(), consortium()):
        study_file = sites.approved(*keys("ill"), *PRIVATE)
        noises.append(ask(sites, study_file, OCTAVES).answer[:, 64:128].ravel())
    # No age or pressure is negative, so those bins hold noise alone. Replacing a row moves two columns by 2.
    planned = 2 * sites.reviews[0].design.plan.side_multipliers["statistics"]
    assert np.concatenate(noises).std() == pytest.approx(planned, rel=0.25)
    assert abs(np.corrcoef(noises)[0, 1]) < 0.5 and not np.any(np.concatenate(noises) % 2.0**-24)


def test_training_noise_is_not_the_seeds(consortium, keys):
    bounds = "+dataset.bounds={age:[20,100],pressure:[60,200]}"
    runs = [consortium().run(*keys("ill"), *PRIVATE, "model=logistic", bounds) for _ in range(2)]
    first, second = (read_weights(run.folder / "models" / "fold0-MF.safetensors") for run in runs)
    assert {release["rows"] for release in runs[0].privacy["side_releases"].values()} == {"test"}
    assert all((first[name] != second[name]).all() for name in first)


def test_batches_follow_the_sites_secret_and_not_the_seed(consortium, keys, monkeypatch):
    drawn, batches = [], PrivateSgd.batches

    def batching(*given):
        for batch, divisor in batches(*given):
            drawn[-1].add(tuple(batch.ids))
            yield batch, divisor

    monkeypatch.setattr(PrivateSgd, "batches", batching)
    for _ in range(2):
        drawn.append(set())
        consortium().run(*keys("ill"), *PRIVATE, "optimizer.batch_size=40")
    assert drawn[0] and not drawn[0] & drawn[1]


def test_an_error_leaves_as_a_code_and_its_text_stays(consortium, keys, monkeypatch):
    sites = consortium()
    monkeypatch.setattr(ColumnSummaries, "run", lambda *_: float("zqcell"))
    with pytest.raises(LinkError, match="north refused: an error stopped it") as error:
        sites.run(*keys("ill"), *QUICK)
    assert "zqcell" not in str(error.value) and not any(b"zqcell" in reply for *_, reply in sites.heard)
    assert "zqcell" in sites.folders["north"].log_file.read_text()
    with open_site(sites.folders["north"]) as site:
        assert from_bytes(site.answer(b"not a request")).code == "failed"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda study: study["settings"]["model"].update(name="os.system"), "only its installed code"),
        (lambda study: study["settings"]["strategy"].update(name="my.Rule"), "only its installed code"),
        (lambda study: study["settings"]["privacy"].update(trust="central"), "before any noise"),
        (lambda study: study["settings"]["privacy"].update(noise_source="seed"), "knows the seed"),
        (lambda study: study["table"].update(path="other.csv"), "unknown entry"),
        (lambda study: study["sites"].append("a\x1b[2Jb"), "control character"),
        (lambda study: study.pop("task"), "damaged"),
    ],
)
def test_a_study_file_can_name_no_code_and_no_file(consortium, keys, change, cause):
    study = json.loads(consortium().draft(*keys("ill"), *PRIVATE).text)
    change(study)
    with pytest.raises(SettingsError, match=cause):
        parse_study_file(json.dumps(study), "study.json")


def test_a_study_whose_shown_settings_are_not_its_own_is_refused(consortium, keys):
    sites = consortium()
    study_file = sites.draft(*keys("ill"), *PRIVATE)
    edited = replace(study_file, resolved=study_file.resolved | {"rounds": 1})
    with pytest.raises(Refusal, match="edited"):
        approve(sites.folders["north"], edited, sites.file("north"), {})


def test_every_column_in_which_files_differ_is_named(consortium, hospitals, keys):
    frames = hospitals()
    frames["south"] = frames["south"].rename(columns={"pressure": "bp"})
    frames["west"]["age"] = pd.cut(frames["west"].age, [0, 55, 200], labels=["young", "old"])
    with pytest.raises(DataError) as error:
        consortium(frames).draft(*keys("ill"))
    assert str(error.value).splitlines()[1:4] == [
        "- 'age' is number at north and south; category at west",
        "- 'pressure' is number at north and west; absent at south",
        "- 'bp' is absent at north and west; number at south",
    ]


def test_files_that_are_only_saved_otherwise_give_the_same_model(consortium, hospitals, keys):
    plain, other = consortium(), consortium()
    south = hospitals()["south"].rename(columns=str.upper).iloc[:, ::-1]
    south = south.assign(SMOKER=south.SMOKER.map({"yes": 1, "no": 0}), PAIN=south.PAIN.str.title())
    south.to_csv(other.file("south"), sep=";", decimal=",", index=False, encoding="utf-16")
    first, second = (
        each.run(*keys("ill"), *QUICK, "model=glm").table("coefficients") for each in (plain, other)
    )
    pd.testing.assert_frame_equal(first, second)


def test_a_site_with_one_class_or_a_blank_column_takes_part_and_the_gap_is_named(consortium, hospitals, keys):
    frames = hospitals()
    frames["west"] = frames["west"].assign(ill=0, pressure=np.nan)
    run = consortium(frames).run(*keys("ill"), *QUICK)
    assert "'pressure' is never recorded at west" in " ".join(run.summary["warnings"])
    assert run.summary["sites"][2]["withheld"] == "small count"
