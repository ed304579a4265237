"""A hub's requests: folds share their round trips, and a resumed hub sends what it has stored."""

from contextlib import closing

import numpy as np
import pytest

from fedsim.errors import LinkError
from fedsim.federation.flower.simulation import Simulation
from fedsim.sites.hub import sites as hub_sites
from fedsim.sites.hub.replay import SentRequests, equal_but_for_rounding
from fedsim.sites.hub.study import RealSites
from fedsim.sites.messages import SiteRequest
from fedsim.sites.queries import KeepModel
from fedsim.sites.site.answers import Respondent
from fedsim.store.records import from_bytes, read_weights, to_bytes
from fedsim.training.workspace import Consortium

STUDIES = {
    "private GLM": [
        "model=glm",
        "dataset.confirm=[pressure]",
        "rounds=4",
        "privacy.epsilon=3",
        "privacy.trust=secagg",
    ],
    "network": ["model=mlp", "rounds=4", "strategy=fedadam", "privacy.epsilon=3"],
    "trees": ["model=trees", "rounds=3"],
}


def interrupt(sites, study_file, sent, monkeypatch):
    """Run a study until the sites have stored its model, and lose their replies to that."""
    send = hub_sites.Sites._send

    def send_until_the_model(self, asked):
        answers = send(self, asked)
        if asked[0].step == "model":
            raise KeyboardInterrupt
        return answers

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hub_sites.Sites, "_send", send_until_the_model)
        sites.carry_out(study_file, sent=sent)


def change_arithmetic(monkeypatch, last_digits):
    """Move every sum and every array of the server's rounds, as another NumPy would by one last digit."""

    def moved(array):
        return array * (1 + last_digits * np.finfo(array.dtype).eps) if array.dtype.kind == "f" else array

    def total(*arguments):
        values, clients = exact_total(*arguments)
        return moved(values), clients

    def advance(*arguments):
        weights, traffic = exact_advance(*arguments)
        return {name: moved(array) for name, array in weights.items()}, traffic

    exact_total, exact_advance = hub_sites.SiteClients._total, Simulation.advance
    monkeypatch.setattr(hub_sites.SiteClients, "_total", total)
    monkeypatch.setattr(Simulation, "advance", advance)


def charges(sites):
    with closing(sites.folders["north"].ledger()) as ledger:
        return ledger.charges()


@pytest.mark.parametrize("study", STUDIES)
def test_a_hub_with_other_last_digits_finishes_and_spends_nothing_more(
    consortium, hospitals, keys, monkeypatch, study
):
    sites = consortium(hospitals((200, 150)))
    study_file = sites.approved(*keys("ill"), "folds=1", "explain=none", "alone=false", *STUDIES[study])
    interrupt(sites, study_file, SentRequests(sites.root / "requests"), monkeypatch)
    first, spent = list(sites.heard), charges(sites)

    change_arithmetic(monkeypatch, 1)
    with pytest.raises(LinkError, match="has answered another in its place"):
        sites.carry_out(study_file, "without the requests")
    sites.heard.clear()
    run = sites.carry_out(study_file, "with them", sent=SentRequests(sites.root / "requests"))
    assert run.summary["status"] == "complete" and charges(sites) == spent
    assert sites.heard[: len(first)] == first
    kept = from_bytes(first[-1][1]).query.weights
    for name, array in read_weights(run.folder / "models" / "fold0-MF.safetensors").items():
        np.testing.assert_allclose(array, kept[name], rtol=1e-4, atol=1e-6)


def test_masked_folds_in_step_resume_after_a_round_trip_that_reached_one_site(
    consortium, hospitals, keys, monkeypatch
):
    sites, answer = consortium(hospitals((200, 150))), Respondent.answer
    words = ["model=mlp", "folds=3", "rounds=3", "privacy.epsilon=3", "privacy.trust=secagg"]
    study_file = sites.approved(*keys("ill"), *words, "explain=none", "alone=false")

    def break_at_south(respondent, content):
        request = from_bytes(content)
        if respondent._folder == sites.folders["south"] and (request.fold, request.place) == (1, [2, 1]):
            raise KeyboardInterrupt
        return answer(respondent, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fedsim.federation.loop.CHECKPOINT_SECONDS", 0)
        patch.setattr(Respondent, "answer", break_at_south)
        sites.carry_out(study_file, sent=SentRequests(sites.root / "requests"))
    next((sites.root / "out").glob("*/*/checkpoint-*fold2*")).unlink()  # So the folds are now out of step.
    run = sites.carry_out(study_file, sent=SentRequests(sites.root / "requests"))
    assert run.summary["status"] == "complete"


@pytest.mark.parametrize(
    "words", [["model=glm", "model.missing=indicator"], ["model=mlp", "rounds=6", "participation=0.7"]]
)
def test_folds_in_step_take_fewer_round_trips_for_the_same_requests(consortium, keys, monkeypatch, words):
    def carried_out():
        sites = consortium()
        sites.run(*keys("ill"), *words, "folds=3", "explain=none", "alone=false")
        return sites

    in_step = carried_out()
    monkeypatch.setattr(RealSites, "train_folds", Consortium.train_folds)
    in_turn = carried_out()
    assert sorted(in_step.heard) == sorted(in_turn.heard)
    steps = {
        (request.step, *request.place) for request in (from_bytes(asked) for _, asked, _ in in_turn.heard)
    }
    assert in_step.round_trips <= in_turn.round_trips - 2 * sum(step == "train" for step, *_ in steps) + 2


def test_imputations_share_their_round_trips(consortium, hospitals, keys, monkeypatch):
    monkeypatch.setattr("fedsim.models.glm.imputation.how_many", lambda *_: 4)
    frames = {
        name: own.assign(age=own.age.mask(own.index % 9 == 0)) for name, own in hospitals((200, 150)).items()
    }
    sites = consortium(frames)
    sites.run(*keys("ill"), "model=glm", "folds=0", "explain=none", "alone=false")
    asked = [from_bytes(request) for site, request, _ in sites.heard if site == 0]
    numbers = [request.query.imputation.number for request in asked if request.step == "imputation"]
    assert sorted(numbers) == list(range(8 + 4 * 2))  # No two cycles draw alike.
    # Three more chains of two cycles ride along, and two more fits of two steps or more.
    assert sites.round_trips <= len(asked) - 3 * 2 - 4


def test_a_request_that_differs_by_more_is_not_sent_and_the_software_is_named(tmp_path, monkeypatch):
    def requests(weight):
        slot = SiteRequest("study", 0, [1], KeepModel({"slopes": np.array([weight, 2.0])}))
        return slot, {0: to_bytes(slot), 1: to_bytes(slot)}

    with monkeypatch.context() as patch:
        patch.setattr("fedsim.sites.hub.replay.versions", lambda: {"numpy": "2.0.9"})
        first = SentRequests(tmp_path).as_first_sent(*requests(1.0))
    sent = SentRequests(tmp_path)
    assert sent.as_first_sent(*requests(1.0 + 1e-12)) == first
    with pytest.raises(LinkError, match=r"step 'model' of fold 1.* with numpy 2\.0\.9, as when it began"):
        sent.as_first_sent(*requests(1.01))
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert sent.as_first_sent(*requests(1.0)) == first


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ({"mean": 1e-17, "sd": 0.3}, {"mean": -2e-17, "sd": 0.1 + 0.2}, True),
        (np.array([np.nan, np.inf, 1.0]), np.array([np.nan, np.inf, 1 + 1e-7]), True),
        (np.array([np.inf, 1.0]), np.array([np.inf, 2.0]), False),
        (np.array([1_000_000]), np.array([1_000_001]), False),
        (np.zeros(2), np.zeros(1), False),
        ([1.0], [1.0, 1.0], False),
        ({"a": 1.0}, {"b": 1.0}, False),
        (1, 1.0, False),
    ],
)
def test_only_floats_may_differ_and_only_by_rounding(first, second, equal):
    assert equal_but_for_rounding(first, second) == equal
