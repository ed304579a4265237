"""Under an ε, every byte that leaves a site is the same for any table of its size, or a noised release.

One study is played on two tables that differ in one patient. The second play is handed the first one's noised
values, so whatever else differs between their replies has gone past the noise.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
from dp_accounting import get_epsilon_gaussian

import fedsim
from fedsim.clients.centring import RowSums
from fedsim.clients.private_scaling import NumberHistograms
from fedsim.clients.query import rows_of
from fedsim.models.family import ModelSpec
from fedsim.privacy import discrete
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.plan import Over
from fedsim.privacy.steps import PrivateSgd
from fedsim.settings.families import family_of
from fedsim.sites.messages import SiteRequest
from fedsim.sites.queries import KeepEncoding
from fedsim.sites.site.answers import approve, open_site
from fedsim.sites.site.steps import Steps
from fedsim.store.records import from_bytes, to_bytes
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.types import Rows

SHORT = ("privacy.epsilon=3", "rounds=2", "explain=none", "alone=false")
TARGETS = ("ill", "grade", "stay", "months")
FAMILIES = ("glm", "trees", "mlp")
VARIATIONS = (
    "",
    "privacy.clip=adaptive",
    "optimizer.batch_size=16 local_epochs=2",
    "folds=2",
    "dataset.group_column=patient",
    "dataset.group_column=patient optimizer.batch_size=8 privacy.clip=adaptive",
    "dataset.bounds={age:[20,100],pain:[mild,severe]}",
)
CONFIRMED = {"confirm": ["patient", "age", "pain", "pressure", "stay", "months"]}
"""The owner's answers, before approval, to the questions that a twin's odd values raise."""
CHANGES = ("extreme", "empty cells", "no outcome", "many rows")


@dataclass
class Release:
    values: np.ndarray
    scale: float
    sensitivity: float
    order: int
    noised: np.ndarray
    of_test_rows: bool


@dataclass
class Play:
    """All that north sent. Twins have the same keys, and so the same masks."""

    releases: list = field(default_factory=list)
    replies: list = field(default_factory=list)
    planned: int = 0
    charged: float = 0.0


def play(sites, study_file, earlier=None, report=True):
    """Run the study. With an `earlier` play, each noised release takes the value that it had there."""
    found, draws, asked = Play(), np.random.default_rng(0), []
    take, queries = Steps.take, []

    def taking(steps, *given):
        asked.append(steps.review.client)
        queries.append(given[0].query)
        return take(steps, *given)

    def noising(values, scale, sensitivity, order):
        noised = values + draws.normal(0, scale, len(values))
        if asked[-1] == 0:
            if earlier and len(found.releases) < len(earlier.releases):
                noised = earlier.releases[len(found.releases)].noised
            of_test_rows = rows_of(queries[-1]) == Over.TEST
            found.releases.append(Release(values, scale, sensitivity, order, noised, of_test_rows))
        return noised

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("secrets.token_bytes", lambda size: bytes(range(size)))
        review, *_ = (sites.approve(name, study_file, CONFIRMED) for name in sites.frames)
        patch.setattr(Steps, "take", taking)
        patch.setattr(discrete, "noised_on_grid", noising)
        sites.carry_out(study_file, report=report and bool(study_file.experiment.explain))
    for site, request, reply in sites.heard:
        request = from_bytes(request)
        if site == 0:
            found.replies.append((request.step, request.place, reply))
    for plan, rows, turns in review.plans:
        found.planned += plan.noisy_steps(rows, turns)[1] + turns * plan.adaptive
    found.planned += sum(
        from_bytes(asked).step in plan.side_counts for site, asked, _ in sites.heard if not site
    )
    found.charged = sites.spent()
    return found


def require_twins(first, second):
    assert len(first.releases) == len(second.releases) == first.planned, "a release has no noise"
    for ours, theirs in zip(first.releases, second.releases, strict=True):
        assert (ours.scale, ours.sensitivity) == (theirs.scale, theirs.sensitivity)
        # An adaptive clip's count is in votes, of which a patient has one in each sum.
        bound = 2 * len(ours.values) if ours.sensitivity == 1 else ours.sensitivity
        assert np.linalg.norm(ours.values - theirs.values, ours.order) <= bound * (1 + 1e-4)
    assert first.replies == second.replies, "a reply depends on the patient"


def with_patients(frame):
    return frame.assign(patient=[f"p{row // 4 if row < 24 else row}" for row in range(len(frame))]).astype(
        object
    )


def twin_of(frame, row, change, target, grouped):
    """The table with one row, or one patient's rows, replaced."""
    frame = frame.copy()
    rows = frame.index[frame["patient"] == frame["patient"][row]] if grouped else [row]
    if change == "no outcome":
        frame.loc[rows, target] = "unheard of" if target == "grade" else None
    elif change == "empty cells":
        frame.loc[rows, ["age", "smoker", "pain", "pressure"]] = None
    else:
        frame.loc[rows, ["age", "smoker", "pain", "pressure"]] = [-1e9, "yes", "unheard of", 3e30]
        frame.loc[rows, ["ill", "died"]] = 1 - frame.loc[rows, ["ill", "died"]]
        frame.loc[rows, ["grade", "stay", "months"]] = ["c" if frame["grade"][row] == "a" else "a", 1e7, 9e5]
    if change == "many rows" and grouped:
        frame = pd.concat([frame, *[frame.loc[rows]] * 20], ignore_index=True)
    return frame


@pytest.fixture
def twins(consortium, hospitals, keys):
    """Plays a study on a drawn table and on its twin, whose changed patient is among the training rows."""

    def play_both(target, words, change, seed, tested=False):
        grouped = any("group_column" in word for word in words)
        sizes = (90, 70, 60) if "privacy.colluding=1" in words else (90, 70)  # Two add the whole noise each.
        frames = {name: with_patients(frame) for name, frame in hospitals(sizes, seed).items()}
        sites = consortium(frames)
        study_file = sites.draft(*keys(target), *words)
        first = play(sites, study_file)
        review = sites.approve("north", study_file, CONFIRMED)
        row = np.random.default_rng(seed).choice(review.design.folds[0].positions(2 if tested else 0))
        other = consortium(frames | {"north": twin_of(frames["north"], row, change, target, grouped)})
        return first, play(other, study_file, first)

    return play_both


def drawn_studies():
    """Every task, family and trust model, each with a drawn variation and a drawn change of the patient."""
    draws = np.random.default_rng(23)
    crossed = list(itertools.product(TARGETS, FAMILIES, ("local", "secagg")))
    variations, changes = (draws.permutation(np.resize(each, len(crossed))) for each in (VARIATIONS, CHANGES))
    for seed, ((target, model, trust), more) in enumerate(zip(crossed, variations, strict=True)):
        yield target, f"model={model} privacy.trust={trust} {more}".strip(), str(changes[seed]), seed
    yield "ill", "privacy.epsilon=1000 dataset.group_column=patient privacy.clip=adaptive", "many rows", 29
    yield "ill", "model=mlp privacy.trust=secagg privacy.colluding=1 privacy.clip=adaptive", "extreme", 30
    yield "ill", "privacy=laplace", "extreme", 24
    yield "months", "privacy=laplace dataset.group_column=patient", "many rows", 25
    yield "ill", "model=mlp model.dropout=0.3 strategy=scaffold optimizer.batch_size=16", "extreme", 26
    yield "grade", "model=logistic strategy=fednova optimizer.batch_size=16", "no outcome", 27
    yield "stay", "model=near_linear fast=false dataset.group_column=patient", "no outcome", 28


@pytest.mark.parametrize(("target", "words", "change", "seed"), list(drawn_studies()))
def test_twins_differ_only_through_the_noise(twins, target, words, change, seed):
    first, second = twins(target, [*SHORT, *words.split()], change, seed)
    require_twins(first, second)
    moved = [(a.values != b.values).any() for a, b in zip(first.releases, second.releases, strict=True)]
    assert any(moved)


@pytest.mark.parametrize(
    ("target", "words", "change"),
    [
        ("ill", "explain=default alone=true explain.rows=10", "extreme"),
        ("grade", "model=trees privacy.trust=secagg", "no outcome"),
        ("stay", "model=mlp privacy=laplace", "extreme"),
        ("months", "model=glm dataset.group_column=patient folds=2", "many rows"),
    ],
)
def test_a_test_patient_changes_only_the_noised_scores_and_importances(twins, target, words, change):
    first, second = twins(target, [*SHORT, *words.split()], change, 0, tested=True)
    require_twins(first, second)
    assert any((a.values != b.values).any() for a, b in zip(first.releases, second.releases, strict=True))


def test_a_site_whose_test_rows_all_lack_an_outcome_answers_as_any_other(consortium, hospitals, keys):
    frames = hospitals((90, 70))
    sites = consortium(frames)
    study_file = sites.draft(*keys("ill"), "privacy.epsilon=3", "rounds=1", "alone=false")
    first = play(sites, study_file, report=False)
    tested = sites.approve("north", study_file, CONFIRMED).design.folds[0].positions(2)
    blank = frames["north"].assign(ill=frames["north"].ill.mask(frames["north"].index.isin(tested)))
    assert (
        play(consortium(frames | {"north": blank}), study_file, first, report=False).replies == first.replies
    )


def test_the_ledger_pays_for_every_noised_release(twins):
    first, _ = twins("months", [*SHORT, "model=glm", "folds=1"], "extreme", 0)
    for part in (False, True):  # A record trains or is tested, so each part has the whole ε.
        releases = [each for each in first.releases if each.of_test_rows == part]
        precision = sum((each.sensitivity / each.scale) ** 2 for each in releases)
        assert get_epsilon_gaussian(precision**-0.5, 1e-5) == pytest.approx(first.charged, rel=1e-3)
    assert 2.9 < first.charged <= 3


@pytest.mark.parametrize("trust", ["local", "secagg"])
@pytest.mark.parametrize("skipped", ["statistics", "target", "centring", "groups", "gradients", "count"])
def test_the_twins_catch_any_one_step_that_skips_its_noise(twins, monkeypatch, skipped, trust):
    noised, take, steps = Mechanism.noised, Steps.take, []

    def skipping(mechanism, total, generator):
        step = "count" if "count" in total else steps[-1].replace("train", "gradients")
        return total if step == skipped else noised(mechanism, total, generator)

    monkeypatch.setattr(Steps, "take", lambda *given: steps.append(given[1].step) or take(*given))
    monkeypatch.setattr(Mechanism, "noised", skipping)
    words = [*SHORT, "rounds=1", "model=glm", f"privacy.trust={trust}", "privacy.clip=adaptive"]
    first, second = twins("stay", [*words, "dataset.group_column=patient"], "extreme", 1)
    with pytest.raises(AssertionError, match="a release has no noise"):
        require_twins(first, second)


def test_the_twins_catch_a_value_that_leaves_beside_the_noise(twins, monkeypatch):
    join = Steps.sizes
    monkeypatch.setattr(Steps, "sizes", lambda steps: join(steps) | {"usable": len(steps.design.dataset)})
    with pytest.raises(AssertionError, match="a reply depends on the patient"):
        require_twins(*twins("ill", SHORT, "no outcome", 1))


def test_which_records_train_follows_the_secret_so_that_their_order_does_not_matter(consortium, keys):
    first, second = (consortium() for _ in range(2))
    assert first.approved(*keys("ill"), *SHORT).digest == second.approved(*keys("ill"), *SHORT).digest
    ours, theirs = (set(each.tested()["north"].index) for each in (first, second))
    assert len(ours) == len(theirs) == 48 and len(ours & theirs) < 30


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
@pytest.mark.parametrize("path", ["fused", "dense", "plain"])
def test_no_choice_of_scales_lets_a_row_pass_unclipped(path, mechanism):
    """In float32 a tiny error's square is 0, which would hide a huge input."""
    task = Regression("y", scale=1.0) if path == "dense" else Classification(("a", "b"))
    spec = ModelSpec(task, (2,), fast=path != "plain")
    model = family_of(fedsim.Plugin("logistic")).build(spec, np.random.default_rng(0))
    sgd = PrivateSgd(mechanism, clip=1e-7)
    trainer = model.trainer(fedsim.Optimizer(name="sgd", batch_size=None), sgd)
    weights = {name: np.zeros_like(each) for name, each in model.start(None, 0, None).items()}
    row = Rows(np.full((1, 2), 1e18, np.float32), np.ones(1, float if path == "dense" else int), np.zeros(1))
    total = trainer.gradient_sum(weights, row, np.random.default_rng(0), np.full(2, 1e-23, np.float32))
    assert trainer.path == path
    assert np.linalg.norm(np.concatenate([*total.values()], None, dtype=float), sgd.order) <= 1.001e-7


def test_a_failure_of_the_owners_report_does_not_reach_the_hub(consortium, keys, monkeypatch, capsys):
    monkeypatch.setattr("fedsim.sites.site.steps.write_owners_report", lambda *_: float("zqcell"))
    sites = consortium()
    sites.run(*keys("ill"), *SHORT, report=True)
    assert [answer for _, answer in sites.answers("scores")] == [{"withheld": "privacy"}] * 3
    assert "own report" in capsys.readouterr().err


def told_with(told, part=None, **changes):
    """The hub's preparation, with changes to it, to its task, or to the first part of its encoder."""
    encoder = told["encoder"] | {
        "parts": [told["encoder"]["parts"][0] | (part or {}), *told["encoder"]["parts"][1:]]
    }
    return told | {"encoder": encoder, "task": told["task"] | changes.pop("task", {})} | changes


def test_no_request_makes_a_refusal_depend_on_a_value(consortium, hospitals, keys):
    """Each of these failed, or broke its bound, for some tables only."""
    frames = hospitals((90, 70))
    honest = consortium(frames)
    study_file = honest.approved(*keys("grade"), *SHORT, "model=glm")
    honest.carry_out(study_file)
    asked = {each.step: each for each in (from_bytes(request) for _, request, _ in honest.heard)}
    told, age = asked["centring"].encoding, float(frames["north"].age[0])
    width = len(asked["centring"].query.centre)
    requests = [
        (NumberHistograms(["age"], np.array([[age, age]]), 4), None),
        (NumberHistograms(["age"], np.array([[0, math.inf]]), 4), None),
        (NumberHistograms(["age"], np.array([[0.0, 1.0]]), 0), None),
        (RowSums(4, np.zeros((50, 1, width))), told),
        (RowSums(4, np.zeros((72, width))), told),
        (RowSums(-1), told),
        (RowSums(4), told_with(told, {"centre": [0.0] * 72})),
        (RowSums(4), told_with(told, {"column": {"name": "pain", "kind": "number"}})),
        (RowSums(4), told_with(told, {"flag": 14_000_000})),
        (KeepEncoding(told_with(told, task={"classes": ["a", "b"]})), None),
        (KeepEncoding(told_with(told, cap=[10**9, 1.0])), None),
        (KeepEncoding(told_with(told, loss_weight=[1.0, 1.0])), None),
    ]
    for query, encoding in requests:
        sites = consortium(frames)
        approve(sites.folders["north"], study_file, sites.file("north"), {})
        request = SiteRequest(study_file.digest, 0, [1], query, encoding)
        with open_site(sites.folders["north"]) as site:
            assert from_bytes(site.answer(to_bytes(request))).code == "out_of_plan", query
