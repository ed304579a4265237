"""Under an ε, every byte that leaves a site is the same for any table of its size, or a noised release.

One study is played on two tables that differ in one patient. The second play is handed the first one's noised
values, so whatever else differs between their replies has gone past the noise.
"""

import itertools
import math
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd
import pytest
from dp_accounting import get_epsilon_gaussian

import fedsim
from fedsim.clients.centring import RowSums
from fedsim.clients.private_scaling import NumberHistograms
from fedsim.clients.query import QUERIES, SumQuery, rows_of
from fedsim.models.family import ModelSpec
from fedsim.privacy import discrete, renyi
from fedsim.privacy.lifetime import Cost
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.plan import Over
from fedsim.privacy.steps import PrivateSgd
from fedsim.settings.families import family_of
from fedsim.sites.messages import SiteRequest
from fedsim.sites.queries import KeepEncoding
from fedsim.sites.site.answers import approve, open_site
from fedsim.sites.site.review import Review
from fedsim.sites.site.steps import Steps
from fedsim.store.records import from_bytes, to_bytes
from fedsim.tasks.classification import Classification
from fedsim.tasks.regression import Regression
from fedsim.types import TEST, TRAIN, Rows

SHORT = ("privacy.epsilon=3", "rounds=2", "explain=none", "alone=false")
GLM = "model=glm privacy.epsilon=100 rounds=3 dataset.bounds={age:[20,100],pain:[mild,severe]}"
"""With so little noise every term is fitted, and so takes part in the sums."""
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
    request: SiteRequest
    values: np.ndarray
    scale: float
    sensitivity: float
    order: int
    noised: np.ndarray

    @property
    def parts(self):
        """The parts of its fold whose records it is over."""
        over = rows_of(self.request.query) if self.request.query else Over.TRAINING
        return {Over.TRAINING, Over.TEST} if over == Over.ALL else {over}


@dataclass
class Play:
    """All that north sent. Twins have the same keys, and so the same masks."""

    review: Review
    releases: list = field(default_factory=list)
    replies: list = field(default_factory=list)
    charged: Cost | None = None
    patient: list = field(default_factory=list)
    """In each fold, the part that holds the patient who differs."""


def play(sites, study_file, earlier=None):
    """Run the study. With an `earlier` play, each noised release takes the value that it had there."""
    draws, asked, take = np.random.default_rng(0), [], Steps.take

    def taking(steps, request, digest):
        asked.append((steps.review.client, request))
        return take(steps, request, digest)

    def noising(values, scale, sensitivity, order):
        noised, (site, request) = values + draws.normal(0, scale, len(values)), asked[-1]
        if site == 0:
            if earlier and len(played.releases) < len(earlier.releases):
                noised = earlier.releases[len(played.releases)].noised
            played.releases.append(Release(request, values, scale, sensitivity, order, noised))
        return noised

    sites.draw_report = lambda *_: None  # Another process does that, from the stored tables.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("secrets.token_bytes", lambda size: bytes(range(size)))
        review, *_ = [sites.approve(name, study_file, CONFIRMED) for name in sites.frames]
        played = Play(review)
        patch.setattr(Steps, "take", taking)
        patch.setattr(discrete, "noised_on_grid", noising)
        sites.carry_out(study_file, owners_reports=study_file.experiment.alone)
    played.replies = [(from_bytes(request), reply) for site, request, reply in sites.heard if site == 0]
    with closing(sites.folders["north"].ledger()) as ledger:
        [played.charged] = ledger.lifetime(review.policy).charged
    return played


def require_noise(played):
    """Each sum that was asked for drew noise once, and training as often as its plan says."""
    sums = [request for request, _ in played.replies if isinstance(request.query, SumQuery)]
    planned = sum(
        plan.noisy_steps(rows, turns)[1] + turns * plan.adaptive
        for plan, rows, turns in played.review.plans
        if not plan.training_sums
    )
    drawn = Counter(release.request.step for release in played.releases)
    assert drawn == Counter(request.step for request in sums) + Counter(train=planned), (
        "a release has no noise"
    )


def precisions_of(played):
    """Add up (sensitivity / scale)² of what was released, for each fold and each of its parts."""
    by_part, design = defaultdict(Counter), played.review.design
    for release in played.releases:
        shares = 1 if release.request.by_site else design.plan.sharing.parts(design.experiment.clients)
        for part in release.parts:
            by_part[release.request.fold][part] += (release.sensitivity / release.scale) ** 2 / shares
    return [list(parts.values()) for parts in by_part.values()]


def require_twins(first, second):
    require_noise(first)
    for ours, theirs in zip(first.releases, second.releases, strict=True):
        assert (ours.scale, ours.sensitivity) == (theirs.scale, theirs.sensitivity)
        is_count = ours.request.step == "train" and ours.sensitivity == 1
        # An adaptive clip's count is in votes, of which a patient has one in each sum.
        bound = 2 * len(ours.values) if is_count else ours.sensitivity
        change = np.linalg.norm(ours.values - theirs.values, ours.order)
        assert change <= bound * (1 + 1e-4), f"{ours.request.step} moves by more than its sensitivity"
        if first.patient[ours.request.fold] not in ours.parts:
            assert change <= bound * 1e-6, f"{ours.request.step} depends on rows that it is not charged to"
    ours, theirs = ([(asked.step, asked.place, reply) for asked, reply in p.replies] for p in (first, second))
    assert ours == theirs, "a reply depends on the patient"

    plan, rows, turns = first.review.plans[0]
    is_sampled = plan.noisy_steps(rows, turns)[0] < 1
    if plan.settings.mechanism == "gaussian" and not (is_sampled or plan.adaptive):
        paid = 2 * first.charged.divergences[0] / renyi.ORDERS[0]
        assert sum(map(max, precisions_of(first))) <= paid * (1 + 1e-6), (
            "the ledger has not paid for all releases"
        )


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


@pytest.fixture(scope="module")
def first_play(consortium, hospitals, keys):
    def played(target, words):
        sizes = (90, 70, 60) if "privacy.colluding=1" in words else (90, 70)  # Two add the whole noise each.
        frames = {name: with_patients(frame) for name, frame in hospitals(sizes).items()}
        sites = consortium(frames)
        return frames, play(sites, sites.draft(*keys(target), *words))

    return played


@pytest.fixture(scope="module")
def twins(consortium, first_play):
    """Plays a study on a table and on its twin, whose patient trains in the first fold or is `tested`."""

    def play_both(target, words, change, seed, tested=False):
        frames, first = first_play(target, words)
        design, grouped = first.review.design, any("group_column" in word for word in words)
        row = np.random.default_rng(seed).choice(design.folds[0].positions(TEST if tested else TRAIN))
        first.patient = [Over.TEST if fold.splits[row] == TEST else Over.TRAINING for fold in design.folds]
        other = consortium(frames | {"north": twin_of(frames["north"], row, change, target, grouped)})
        return first, play(other, first.review.study_file, first)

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
    yield "ill", f"{GLM} privacy.trust=secagg privacy.colluding=1 folds=0 table_one=true", "extreme", 31
    yield "months", f"{GLM} model.formula=age+pain*smoker dataset.group_column=patient", "many rows", 32
    yield "ill", "privacy=laplace", "extreme", 24
    yield (
        "months",
        "privacy=laplace dataset.group_column=patient table_one=true dataset.subgroups=[smoker]",
        "many rows",
        25,
    )
    yield "ill", "model=mlp model.dropout=0.3 strategy=scaffold optimizer.batch_size=16", "extreme", 26
    yield "grade", "model=logistic strategy=fednova optimizer.batch_size=16", "no outcome", 27
    yield "stay", "model=near_linear fast=false dataset.group_column=patient", "no outcome", 28


TRAINED = list(drawn_studies())
TESTED = [
    ("ill", "explain=default alone=true explain.rows=10", "extreme", 0, True),
    (
        "grade",
        "model=trees privacy.trust=secagg table_one=true dataset.subgroups=[pain]",
        "no outcome",
        0,
        True,
    ),
    ("stay", "model=mlp privacy=laplace table_one=true dataset.subgroups=[smoker,pain]", "extreme", 0, True),
    ("months", "model=glm dataset.group_column=patient folds=2", "many rows", 0, True),
    ("ill", "model=mlp split=site folds=2", "extreme", 0, True),
]
"""A study that asks a new query belongs in one of these two lists."""
NOT_AT_SITES = {"whitening", "importance"}
"""The first is for images, and the second holds a model, which no request can."""


@pytest.fixture(scope="module")
def checked(twins):
    """Holds a study's twins to the rule, and gives the queries that this has put to the test."""

    @cache
    def check(target, words, change, seed, tested=False):
        given = {word.partition("=")[0]: word for word in (*SHORT, *words.split())}
        first, second = twins(target, list(given.values()), change, seed, tested)
        require_twins(first, second)
        pairs = zip(first.releases, second.releases, strict=True)
        moved = {ours.request.step for ours, theirs in pairs if (ours.values != theirs.values).any()}
        assert moved
        plain = {request.step for request, _ in first.replies if not isinstance(request.query, SumQuery)}
        return plain | moved

    return check


@pytest.mark.parametrize("study", TRAINED + TESTED, ids=lambda study: "-".join(map(str, study)))
def test_twins_differ_only_through_the_noise(checked, study):
    checked(*study)


def test_the_twins_cover_every_query_that_a_site_answers_under_an_epsilon(checked):
    answered = {
        name
        for name, query in QUERIES.items()
        if query.public or (issubclass(query, SumQuery) and (query.shares or query.training_share))
    }
    covered = set().union(*(checked(*study) for study in TRAINED + TESTED))
    assert covered - {"train"} == answered - NOT_AT_SITES


def test_a_site_whose_test_rows_all_lack_an_outcome_answers_as_any_other(consortium, first_play):
    frames, first = first_play("ill", ["privacy.epsilon=3", "rounds=1", "alone=false"])
    north, tested = frames["north"], first.review.design.folds[0].positions(TEST)
    blank = north.assign(ill=north.ill.mask(north.index.isin(tested)))
    second = play(consortium(frames | {"north": blank}), first.review.study_file, first)
    assert [reply for _, reply in second.replies] == [reply for _, reply in first.replies]


def test_an_independent_accountant_finds_the_ledgers_epsilon_in_what_was_released(first_play):
    _, played = first_play("months", [*SHORT, "model=glm", "folds=1", "table_one=true"])
    [(training, test)] = precisions_of(played)
    for precision in (training, test):  # A record trains or is tested, so each part has the whole ε.
        assert get_epsilon_gaussian(precision**-0.5, 1e-5) == pytest.approx(played.charged.epsilon, rel=1e-3)
    assert played.charged.divergences == pytest.approx(renyi.ORDERS * max(training, test) / 2)
    assert 2.9 < played.charged.epsilon <= 3


@pytest.mark.parametrize("trust", ["local", "secagg"])
@pytest.mark.parametrize("skipped", ["statistics", "target", "centring", "groups", "gradients", "count"])
def test_the_twins_catch_any_one_step_that_skips_its_noise(first_play, monkeypatch, skipped, trust):
    noised, take, steps = Mechanism.noised, Steps.take, []

    def skipping(mechanism, total, generator):
        step = "count" if "count" in total else steps[-1].replace("train", "gradients")
        return total if step == skipped else noised(mechanism, total, generator)

    monkeypatch.setattr(Steps, "take", lambda *given: steps.append(given[1].step) or take(*given))
    monkeypatch.setattr(Mechanism, "noised", skipping)
    words = [*SHORT, "rounds=1", "model=glm", f"privacy.trust={trust}", "privacy.clip=adaptive"]
    _, played = first_play("stay", [*words, "dataset.group_column=patient"])
    with pytest.raises(AssertionError, match="a release has no noise"):
        require_noise(played)


def test_the_twins_catch_a_sum_that_reads_rows_which_it_is_not_charged_to(twins, monkeypatch):
    monkeypatch.setattr("fedsim.sites.site.steps.rows_of", lambda query: Over.ALL)
    with pytest.raises(AssertionError, match="depends on rows that it is not charged to"):
        require_twins(*twins("ill", SHORT, "extreme", 1, tested=True))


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
    sites.run(*keys("ill"), *SHORT, owners_reports=True)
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
