"""Noise in shares among a confirmed roster, and what a hub that cheats gets, all in this process."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest

from fedsim.clients.private_scaling import NumberHistograms
from fedsim.clients.query import SumQuery
from fedsim.clients.target import TargetSums
from fedsim.errors import SettingsError
from fedsim.federation.flower.packing import MASKED, TURN
from fedsim.privacy import discrete
from fedsim.privacy.masks import Masks, MasksRemain, total_of
from fedsim.sites.hub.sites import SiteClients
from fedsim.sites.keys import new_key, public_text
from fedsim.sites.link.relay import _from_bytes
from fedsim.sites.messages import Refusal, SiteRequest
from fedsim.sites.queries import KeepEncoding
from fedsim.sites.roster import roster_fingerprint, shared_secrets
from fedsim.sites.site.answers import approve, open_site
from fedsim.sites.site.command import main as site_command
from fedsim.sites.study_file import parse_study_file
from fedsim.store.records import from_bytes, to_bytes

SHORT = ("model=logistic", "folds=1", "rounds=1", "explain=none", "alone=false", "privacy.trust=secagg")
SHARED = (*SHORT, "privacy.epsilon=3")
EXACT = (*SHORT, "model=glm")
OCTAVES = NumberHistograms(["age", "pressure"])


@pytest.fixture
def scales(monkeypatch):
    """The noise of each release so far, over its sensitivity."""
    drawn, noised = [], discrete.noised_on_grid

    def noising(values, scale, sensitivity, order):
        drawn.append(scale / sensitivity)
        return noised(values, scale, sensitivity, order)

    monkeypatch.setattr(discrete, "noised_on_grid", noising)
    return drawn


def reply_of(sites, name, request):
    with open_site(sites.folders[name]) as site:
        return from_bytes(site.answer(to_bytes(request)))


def masked_sum(sites, name, study_file, query=OCTAVES):
    return from_bytes(reply_of(sites, name, SiteRequest(study_file.digest, 0, [1], query)).answer)


def assert_unreadable(replies):
    """No set of the replies loses its masks."""
    for size in range(1, len(replies) + 1):
        for part in itertools.combinations(replies, size):
            with pytest.raises(MasksRemain):
                total_of(part)


def command(sites, capsys, verb, study_file, *words):
    """North's owner runs a command. Gives its status, and all that it printed on one line."""
    (path := sites.root / "study.json").write_text(study_file.text, "utf-8")
    capsys.readouterr()
    status = site_command([verb, str(path), *map(str, words), "--folder", str(sites.folders["north"].path)])
    return status, " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    ("unconfirmed", "colluding", "variances"),
    [((), 0, [0.5, 0.5, 0.5]), (("west",), 0, [0.5, 0.5, 1]), ((), 2, [1, 1, 1])],
)
def test_confirmed_sites_add_shares_and_the_hub_states_their_total(
    consortium, keys, scales, seeded_noise, monkeypatch, capsys, unconfirmed, colluding, variances
):
    sites, released = consortium(), []
    study_file = sites.draft(*keys("ill"), *SHARED, f"privacy.colluding={colluding}")
    for name in sites.frames:
        typed = None if name in unconfirmed else roster_fingerprint(study_file.roster).upper()
        approve(sites.folders[name], study_file, sites.file(name), {}, typed)
    summing = SiteClients.sum
    monkeypatch.setattr("fedsim.sites.hub.sites.is_compared", lambda *_: False)
    monkeypatch.setattr(SiteClients, "sum", lambda *given: released.append(summing(*given)) or released[-1])
    privacy = sites.carry_out(study_file).privacy

    whole = privacy["side_releases"]["statistics"]["noise_multiplier"]
    requests = [from_bytes(request) for _, request, _ in sites.heard]
    noised = [
        request
        for request in requests
        if isinstance(request.query, SumQuery) or (request.message and request.message.kind == "train")
    ]
    by_step = {step: paid["noise_multiplier"] for step, paid in privacy["side_releases"].items()}
    by_step["train"] = privacy["noise_multiplier"]
    assert {"train", "statistics", "joint scores", "site scores"} <= {request.step for request in noised}
    for request, of_sites in zip(noised[::3], np.reshape(scales, (-1, 3)), strict=True):
        expected = [1, 1, 1] if request.by_site else variances
        assert np.square(of_sites / by_step[request.step]) == pytest.approx(expected), request.step
    counts, noise_sd = released[0]
    assert noise_sd == pytest.approx(2 * whole * math.sqrt(sum(variances)))
    assert counts[:, 32:].std() == pytest.approx(noise_sd, rel=0.15)  # No value lies in those octaves.
    assert counts[0, 24:27].sum() == pytest.approx(416, abs=4 * noise_sd * 3**0.5)
    assert ("not confirmed at west" in capsys.readouterr().err) == bool(unconfirmed)
    assert ("has not confirmed the roster" in " ".join(privacy["statement"])) == bool(unconfirmed)


@pytest.mark.parametrize("forgery", ["swapped", "invented"])
def test_a_hub_that_forges_a_peer_gets_no_sum_with_less_than_the_whole_noise(
    consortium, keys, scales, capsys, forgery
):
    sites, hubs_key = consortium(), new_key()
    honest = sites.approved(*keys("ill"), *SHARED)
    name = "south" if forgery == "swapped" else "zeta"
    roster = honest.roster | {name: public_text(hubs_key.public_key())}
    forged = parse_study_file(replace(honest, sites=list(roster), roster=roster).text, "of the hub")

    # The other owners read out the fingerprint that they see, and a site knows its own key.
    status, said = command(sites, capsys, "approve", forged, "--roster", roster_fingerprint(honest.roster))
    assert status == 2 and "not the fingerprint of this study's roster" in said
    if forgery == "swapped":
        with pytest.raises(Refusal, match="does not have this site's key"):
            sites.approve("south", forged)

    # North's earlier confirmation does not carry over to the forged roster.
    status, said = command(sites, capsys, "approve", forged)
    assert status == 0 and "this site adds the whole noise" in said and "at most 1 other site" in said
    assert ("The key of south is not the one that you confirmed" in said) == (forgery == "swapped")
    norths = masked_sum(sites, "north", forged)
    assert scales == [pytest.approx(sites.reviews[0].design.plan.side_multipliers["statistics"])]

    # Nor do the replies of the sites that took the honest study help to unmask it.
    posing = Masks(list(roster).index(name), shared_secrets(hubs_key, roster, name), b"")
    others = [masked_sum(sites, other, honest) for other in ("south", "west")]
    assert_unreadable([norths, *others, posing.hide([np.zeros(norths["shapes"][0])])])


@pytest.mark.parametrize("words", [SHARED, EXACT], ids=["noised", "exact"])
def test_a_hub_that_sends_two_sites_different_requests_can_unmask_nothing(consortium, keys, words):
    honest, sites = consortium(), consortium()
    honest.run(*keys("ill"), *words)
    study_file = sites.approved(*keys("ill"), *words)
    asked = [from_bytes(request) for site, request, _ in honest.heard if site == 0]
    encoding = next(request for request in asked if request.step == "prepare").query.encoding
    training = next(request for request in asked if request.step == "train")

    if words is SHARED:
        other = NumberHistograms(["pressure", "age"])
        queries = {"north": other, "south": OCTAVES, "west": OCTAVES}
        assert_unreadable([masked_sum(sites, name, study_file, query) for name, query in queries.items()])
        assert reply_of(sites, "north", SiteRequest(study_file.digest, 0, [1], OCTAVES)).code == "out_of_plan"

    # One request to train, after encodings under which the others' rows would add nothing.
    replies = []
    for name in sites.frames:
        told = KeepEncoding(encoding | {"loss_weight": 1.0 if name == "north" else 1e-30})
        assert reply_of(sites, name, SiteRequest(study_file.digest, 0, [1], told)).code is None
        replies.append(from_bytes(_from_bytes(reply_of(sites, name, training).answer)[TURN][MASKED]))
    assert_unreadable(replies)


def test_a_sum_leaves_unmasked_only_if_it_is_declared_so_and_then_with_the_whole_noise(
    consortium, keys, scales
):
    sites = consortium()
    exact = sites.approved(*keys("stay"), *EXACT)
    assert reply_of(sites, "north", SiteRequest(exact.digest, 0, [1], TargetSums(), by_site=True)).code
    assert_unreadable([masked_sum(sites, "south", exact, TargetSums())])

    shared = sites.approved(*keys("ill"), *SHARED)
    request = SiteRequest(shared.digest, 0, [1], OCTAVES, by_site=True)
    assert reply_of(sites, "north", request).answer.shape == (2, 129)
    assert scales == [pytest.approx(sites.reviews[0].design.plan.side_multipliers["statistics"])]
    assert reply_of(sites, "north", replace(request, by_site=False)).code == "out_of_plan"


def test_a_default_policy_takes_one_approval_and_a_second_study_one_command(consortium, keys, capsys):
    sites = consortium()
    sites.folders["north"].policy_file.write_text("")
    first, second = (sites.draft(*keys("ill"), *SHARED, f"seed={seed}") for seed in (0, 1))
    assert "Name your file" in command(sites, capsys, "approve", first)[1]
    confirming = [sites.file("north"), "dataset.decimal=.", "--roster", roster_fingerprint(first.roster)]
    assert command(sites, capsys, "approve", first, *confirming)[0] == 0

    status, said = command(sites, capsys, "approve", second)
    assert status == 0 and "What would leave" in said and "You have confirmed these keys" in said
    earlier, later = sites.folders["north"].ledger().approvals()
    assert (later.file, later.reading, later.consent.roster) == (earlier.file, {"decimal": "."}, True)

    masked_sum(sites, "north", second)
    assert (
        "has begun with its roster confirmed" in command(sites, capsys, "approve", second, "--roster=none")[1]
    )


def test_a_refusal_names_the_small_group_and_the_owner_allows_it_for_one_study(
    consortium, hospitals, keys, capsys
):
    frames = hospitals()
    frames["north"].loc[:1, "pain"], frames["north"].loc[5, "age"] = "odd", np.nan
    frames["south"].loc[:9, "pain"] = "odd"
    sites = consortium(frames)
    sites.set_policy("north", allow_small_groups=False)
    first, second = (sites.draft(*keys("ill"), *EXACT, f"seed={seed}") for seed in (0, 1))
    status, said = command(sites, capsys, "approve", first, sites.file("north"))
    assert status == 1 and "the gaps in 'age'" in said and "'odd' in 'pain'" in said
    allowing = ["approve", first, sites.file("north"), "--allow-small-groups"]
    assert "only the masks protect this site's sums" in command(sites, capsys, *allowing)[1]
    assert command(sites, capsys, *allowing, "--roster", roster_fingerprint(first.roster))[0] == 0
    status, said = command(sites, capsys, "approve", second)
    assert status == 1 and "'odd' in 'pain'" in said
    for name in ("south", "west"):
        sites.approve(name, first)
    assert len(sites.carry_out(first).table("coefficients"))


@pytest.mark.parametrize(
    "change",
    [
        lambda roster: roster.pop("west"),
        lambda roster: roster.update(west=roster["north"]),
        lambda roster: roster.update(west="no key"),
        lambda roster: roster.update(west=roster["north"] + "\x1b[2J"),
    ],
)
def test_a_roster_needs_one_sound_key_for_each_site(consortium, keys, change):
    study = json.loads(consortium().draft(*keys("ill"), *SHARED).text)
    change(study["roster"])
    with pytest.raises(SettingsError, match="damaged"):
        parse_study_file(json.dumps(study), "study.json")


def test_masks_cancel_although_another_fold_got_further_at_one_site(consortium, keys):
    """So it is when a hub is killed while its requests are on their way."""
    honest, sites = consortium(), consortium()
    honest.run(*keys("ill"), *SHARED, "folds=2")
    study_file = sites.approved(*keys("ill"), *SHARED, "folds=2")
    asked = [from_bytes(request) for _, request, _ in honest.heard]
    ahead = next(request for request in asked if (request.step, request.fold) == ("prepare", 1))
    assert reply_of(sites, "north", ahead).code is None
    [total] = total_of([masked_sum(sites, name, study_file) for name in sites.frames])
    assert total.shape == (2, 129)
