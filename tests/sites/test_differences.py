"""Sites that differ in codes, spellings or units get the right result, or a question before training."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedsim.clients.private_scaling import histogram
from fedsim.data.doubts import OpenQuestions
from fedsim.data.tables.site_units import unit_questions
from fedsim.sites.hub import command as hub_command
from fedsim.sites.hub.comparing import bin_ends, noised_magnitude
from fedsim.sites.site import command as site_command
from fedsim.sites.site.answers import approve

INPUTS = Path(__file__).parents[1] / "data" / "inputs"
GLM = ("model=glm", "model.site_effect=none", "folds=1", "explain=none", "alone=false")
PRIVATE = (*GLM, "privacy.epsilon=3", "rounds=1")
DIED, DAYS = ("dataset.target=died",), ("dataset.target=days", "dataset.event=died")


@pytest.fixture
def sites_of(consortium):
    return lambda folder: consortium(
        {file.stem: pd.read_csv(file) for file in sorted((INPUTS / folder).iterdir())}
    )


def approve_all(sites, study_file, **keys):
    for name in sites.frames:
        approve(sites.folders[name], study_file, sites.file(name), keys.get(name, {}))
    return study_file


def slope(run, term="treated"):
    return run.table("coefficients").query("model == 'MF' and term == @term").estimate.item()


def test_labels_are_pooled_by_their_meaning(consortium, monkeypatch):
    sites = consortium({"a": pd.DataFrame(), "b": pd.DataFrame()})
    monkeypatch.setattr(sites, "file", lambda name: INPUTS / "sites_labels" / f"{name}.sav")
    assert slope(sites.run(*DIED, *GLM)) == pytest.approx(-1.12, abs=0.01)
    assert sites.approved(*DIED, *GLM, "dataset.positive=Yes").task["classes"] == ["No", "Yes"]


@pytest.mark.parametrize(
    ("folder", "words", "recode", "term", "right"),
    [
        ("sites_codes", DIED, {"sex": {"1": "0", "2": "1"}}, "sex", 1.16),
        (
            "sites_event_codes",
            (*DAYS, "dataset.positive=1"),
            {"died": {"1": "0", "2": "1"}},
            "treated",
            -0.84,
        ),
        ("sites_spelt", DIED, {"sex": {"female": "f", "male": "m"}}, None, None),
    ],
)
def test_a_site_with_its_own_codes_cannot_approve_until_it_recodes(
    sites_of, folder, words, recode, term, right
):
    sites = sites_of(folder)
    for privacy in (PRIVATE, GLM):
        study_file = sites.draft(*words, *privacy)
        with pytest.raises(OpenQuestions, match="cannot be approved") as raised:
            approve_all(sites, study_file)
        assert raised.value.answers == {"recode": recode}
    with closing(sites.folders["b"].ledger()) as ledger:
        assert not ledger.approvals() and not ledger.charges()
    run = sites.carry_out(approve_all(sites, study_file, b=raised.value.answers))
    if term:
        # The right values for survival are Cox's, which a hazard by intervals only comes near.
        assert slope(run, term) == pytest.approx(right, abs=0.1 if "event" in folder else 0.01)
    else:  # F, M and Unknown.
        assert run.table("coefficients").query("model == 'MF'").term.str.startswith("sex").sum() <= 3


@pytest.mark.parametrize("words", [GLM, PRIVATE], ids=["exact", "private"])
@pytest.mark.parametrize(
    ("folder", "target", "factor"),
    [
        ("sites_crp_unit", DIED, 10),
        ("sites_time_unit", ("dataset.target=time", "dataset.event=died"), 30.4375),
    ],
)
def test_the_hub_compares_units_before_training(sites_of, seeded_noise, folder, target, factor, words):
    sites = sites_of(folder)
    with pytest.raises(OpenQuestions, match="A typical value") as raised:
        sites.run(*target, *words)
    assert not sites.answers("train") and not sites.answers("prepare")
    [name] = raised.value.confirmation["confirm"]
    convert = {"convert": {name: {"b": [factor, 0]}}}
    assert words == PRIVATE or raised.value.answers == convert
    if words == GLM and name == "crp":
        study_file = approve_all(sites, sites.draft(*target, *words, "seed=1"), a=convert, b=convert)
        assert sites.carry_out(study_file).summary["status"] == "complete"


def weighed(hospitals, factor, unit=""):
    frames, draws = hospitals((600, 500)), np.random.default_rng(0)
    for (name, frame), scale, own in zip(frames.items(), (1, factor), ("kg", unit), strict=True):
        weights = pd.Series(draws.normal(76, 14, len(frame)) * scale).round(1)
        frames[name] = frame[["ill"]].assign(weight=weights.astype(str) + f" {own}" if unit else weights)
    return frames


def test_pounds_beside_kilograms_under_privacy(consortium, hospitals, seeded_noise):
    sites, bounds = consortium(weighed(hospitals, 2.2046)), "dataset.bounds={weight:[30,160]}"
    with pytest.raises(OpenQuestions, match=r"outside dataset\.bounds"):
        sites.approved("dataset.target=ill", *PRIVATE, bounds)
    with pytest.raises(OpenQuestions, match="pounds and kilograms"):
        sites.run("dataset.target=ill", *PRIVATE)
    assert sites.run("dataset.target=ill", *PRIVATE, "dataset.confirm=weight").summary["status"] == "complete"
    with pytest.raises(OpenQuestions, match="is in lb, and the study takes it in kg"):
        consortium(weighed(hospitals, 2.2046, "lb")).approved("dataset.target=ill", *PRIVATE)


@pytest.mark.parametrize(
    ("mean", "sd", "factor", "rows", "noise", "ends", "bins"),
    [(170, 9, 1 / 2.54, 250, 16, (32, 256), 9), (76, 14, 2.2046, 2000, 12, (32, 256), 128)],
    ids=["inches in wide bins", "pounds in narrow bins"],
)
def test_a_unit_shows_in_noised_bins_of_any_width(mean, sd, factor, rows, noise, ends, bins):
    draws, ends = np.random.default_rng(0), np.array(ends)

    def size(scale):
        counts = histogram(draws.normal(mean, sd, rows) * scale, ends, bins) + draws.normal(0, noise, bins)
        return noised_magnitude(counts, bin_ends(ends, bins), noise, 5, rows)

    def asked(scale):
        return sum(any(unit_questions("x", {"a": size(1), "b": size(scale)}, binned=True)) for _ in range(40))

    assert asked(factor) >= 36 and not asked(1.2)


def test_a_site_with_no_event_takes_part(sites_of):
    assert slope(sites_of("sites_no_events").run(*DAYS, *GLM)) == pytest.approx(-0.75, abs=0.05)


def test_classes_in_other_codes_are_asked_about_before_there_is_a_study(consortium, hospitals, keys):
    frames = hospitals()
    frames["west"]["ill"] += 1
    with pytest.raises(OpenQuestions, match="classes raise") as raised:
        consortium(frames).draft(*keys("ill"), "dataset.positive=1")
    assert raised.value.answers == {"recode": {"ill": {"west": {"1": "0", "2": "1"}}}}


def test_an_outcome_goes_to_0_and_1_though_the_largest_site_has_1_and_2(consortium, hospitals, keys):
    frames = hospitals()
    frames["north"][["ill", "died"]] += 1
    with pytest.raises(OpenQuestions) as raised:
        consortium(frames).draft(*keys("ill"), "dataset.positive=1")
    assert raised.value.answers == {"recode": {"ill": {"north": {"1": "0", "2": "1"}}}}
    assert consortium(frames).draft(*keys("months"), "dataset.positive=1").values["died"] == ["0", "1"]


@pytest.mark.parametrize("words", [(), ("dataset.positive=yes",)])
def test_an_unknown_outcome_is_asked_about_before_there_is_a_study(consortium, hospitals, keys, words):
    frames = {
        name: frame.assign(ill=frame.ill.map({0: "no", 1: "yes"})) for name, frame in hospitals().items()
    }
    frames["south"].loc[:19, "ill"] = "Unknown"
    sites = consortium(frames)
    with pytest.raises(OpenQuestions, match="'Unknown' counts as") as raised:
        sites.draft(*keys("ill"), *words)
    assert raised.value.answers == {"missing": {"ill": ["Unknown"]}}
    assert sites.approved(*keys("ill"), *words, "dataset.missing={ill:[Unknown]}").task["classes"] == [
        "no",
        "yes",
    ]


def test_the_commands_ask_advise_and_take_an_owners_answers(consortium, hospitals, tmp_path, capsys):
    frames = {name: frame[["age", "pain", "stay", "ill"]] for name, frame in hospitals((300, 200)).items()}
    frames["south"] = frames["south"].assign(age=lambda rows: rows.age.mask(rows.index < 9, 999))
    sites = consortium(frames | {"south": frames["south"].rename(columns={"age": "AGE_Y"})})
    rename, study = "dataset.rename={AGE_Y:age}", tmp_path / "study.json"

    def site(name, *words):
        return site_command.main([*map(str, words), "--folder", str(sites.folders[name].path)])

    def hub(*words):
        return hub_command.main([*map(str, words), "--folder", str(sites.hub.path)])

    for name, folder in sites.folders.items():
        assert not site(name, "describe", sites.file(name), "dataset.target=ill", rename)
        assert not hub("add", folder.card_file)
        shutil.copyfile(folder.path / "description.json", tmp_path / f"{name}.json")
    assert "'age' has 999 in 9 rows" in capsys.readouterr().out
    assert "999" not in (tmp_path / "south.json").read_text()
    drafting = ["study", *(tmp_path / f"{name}.json" for name in frames), *GLM, "dataset.features=[age,pain]"]
    for number, (words, said) in enumerate(
        [
            ([], "will refuse this study: it has no noise"),
            (["privacy.epsilon=8", "folds=3"], "all folds together cost ε = "),
        ]
    ):
        assert not hub(*drafting, *words, "--out", tmp_path / f"{number}.json")
        assert said in capsys.readouterr().err
    assert not hub(*drafting, "privacy.epsilon=3", "--out", study)
    said, declared = capsys.readouterr().err, json.loads(study.read_text())
    assert "Give ranges for 'age'" in said and "categories of 'pain'" in said and "will refuse" not in said
    assert list(declared["columns"]) == ["age", "pain"] and len(declared["values"]["pain"]) == 3
    for command in ("check", "approve"):
        assert site("south", command, study, sites.file("south"), rename) == 1
        assert '"dataset.missing={age:[999]}"' in capsys.readouterr().err
        assert not site("south", command, study, sites.file("south"), rename, "dataset.missing={age:[999]}")


def test_a_rehearsal_words_only_the_questions_that_quote_no_rare_cell(tmp_path, capsys):
    for name in "ab":
        frame = pd.read_csv(INPUTS / "sites_codes" / f"{name}.csv")
        frame.assign(age=frame.age.mask(frame.index < 1, 73_519)).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    files = [str(tmp_path / f"{name}.csv") for name in "ab"]
    assert hub_command.main(["rehearse", *files, *DIED, *PRIVATE, f"output={tmp_path}"]) == 1
    said = capsys.readouterr().err
    assert '"dataset.recode={sex:{b:{1:0,2:1}}}"' in said and "a has a question about 'age'" in said
    assert "73519" not in said and not list(tmp_path.glob("*/summary.json"))


@pytest.mark.parametrize("mark", ["\u200c", "\u200f", "\xad"])
def test_a_name_with_an_invisible_mark_is_described(mark, tmp_path, capsys):
    text = (INPUTS / "persian_name.csv").read_text("utf-8").replace("\u200c", mark)
    (file := tmp_path / "t.csv").write_text(text, "utf-8")
    assert not site_command.main(
        ["describe", str(file), "dataset.target=y", "--folder", str(tmp_path / "no")]
    )
    assert "بیمار: number" in capsys.readouterr().out
