"""On a user's own rows, the noise, the batches and the draws of clients follow a secret, and not the seed."""

import secrets
import stat
from collections import defaultdict

import numpy as np
import pytest

import fedsim
from fedsim import Optimizer, Privacy
from fedsim.federation.client import Client
from fedsim.privacy import secret
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.steps import PrivateSgd
from fedsim.report.headline import headline

pytestmark = pytest.mark.usefixtures("own_keys")
X = np.random.default_rng(0).normal(size=(240, 3))
OWN = fedsim.Arrays(X, X[:, 0] > 0)
KINDS = {
    "local": {},
    "laplace": {"mechanism": "laplace"},
    "central": {"trust": "central", "clip": "adaptive"},
    "secagg": {"trust": "secagg", "clip": "adaptive"},
    "client": {"unit": "client"},
    "client central": {"unit": "client", "trust": "central"},
}


@pytest.fixture
def new_secret(monkeypatch, tmp_path):
    def use(name):
        monkeypatch.setenv("FEDSIM_CONFIG", str(tmp_path / name))

    use("first")
    return use


@pytest.fixture
def draws_of(study, monkeypatch, tmp_path):
    """Runs a study, and gives every draw of noise in units of its scale, every batch and every turn."""
    seen, noised, batches, take_turn = (
        defaultdict(list),
        Mechanism.noised,
        PrivateSgd.batches,
        Client.take_turn,
    )

    def noising(mechanism, total, generator):
        found = noised(mechanism, total, generator)
        if mechanism.scale:
            name = next(iter(total))
            seen["noise"].append(float((found[name] - total[name]).ravel()[0] / mechanism.scale))
        return found

    def batching(sgd, rows, generator):
        for batch, divisor in batches(sgd, rows, generator):
            seen["batches"].append(tuple(batch.ids))
            yield batch, divisor

    def turning(client, weights, config, state):
        seen["turns"].append((config["fedsim.round"], client.data.client))
        return take_turn(client, weights, config, state)

    monkeypatch.setattr(Mechanism, "noised", noising)
    monkeypatch.setattr(PrivateSgd, "batches", batching)
    monkeypatch.setattr(Client, "take_turn", turning)

    def run(privacy, **settings):
        seen.clear()
        output = tmp_path / secrets.token_hex(4)
        study(dataset=OWN, privacy=Privacy(**{"epsilon": 5, **privacy}), output=output, workers=1, **settings)
        return dict(seen)

    return run


def shared(first, second):
    return np.isclose(np.array(first)[:, None], second, atol=1e-7, rtol=0).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_every_draw_of_noise_follows_the_secret(draws_of, new_secret, kind):
    first, again = (draws_of(KINDS[kind])["noise"] for _ in range(2))
    new_secret("second")
    assert first == again and len(set(first)) == len(first) >= 3
    assert not shared(first, draws_of(KINDS[kind])["noise"])


def test_batches_and_draws_of_clients_follow_the_secret(draws_of, new_secret):
    def both(**privacy):
        batches = draws_of(privacy, optimizer=Optimizer(batch_size=24))["batches"]
        sampled = {"clients": 20, "participation": 0.5, "sampling": "random"}
        return batches, draws_of(KINDS["client central"] | privacy, **sampled)["turns"]

    first, again, seeded = both(), both(), both(noise_source="seed")
    new_secret("second")
    (batches, turns), seeded_again = both(), both(noise_source="seed")
    assert first == again and seeded == seeded_again
    assert not set(batches) & {*first[0], *seeded[0]} and turns not in (first[1], seeded[1])


def test_two_runs_share_no_noise_unless_they_have_one_id(draws_of, new_secret):
    assert not shared(draws_of({})["noise"], draws_of({"epsilon": 6})["noise"])
    seeded = [draws_of({"epsilon": each, "noise_source": "seed"})["noise"] for each in (5, 6)]
    assert np.allclose(*seeded, atol=1e-3)


def test_no_file_of_a_run_holds_the_secret_or_a_key_made_from_it(study, new_secret, monkeypatch, tmp_path):
    keys, stored, derive = [], {}, secret.derived_key

    def deriving(*given):
        keys.append(derive(*given))
        return keys[-1]

    def read_all(*_):
        stored.update({file: file.read_bytes() for file in tmp_path.glob("outputs/**/*") if file.is_file()})

    monkeypatch.setattr(secret, "derived_key", deriving)
    monkeypatch.setattr("fedsim.training.design.derived_key", deriving)
    monkeypatch.setattr("fedsim.federation.loop.CHECKPOINT_SECONDS", 0)
    study(dataset=OWN, privacy=Privacy(epsilon=5, trust="central"), on_round=read_all)
    read_all()
    assert any("checkpoint" in file.name for file in stored) and len(set(keys)) == 5
    for key in (secret.user_secret(), *keys):
        assert not [file for file, text in stored.items() if key in text or key.hex().encode() in text]
    assert stat.S_IMODE(secret.secret_file().stat().st_mode) == 0o600


def test_a_seeded_run_says_at_once_that_it_protects_nothing(quick, new_secret):
    for dataset, given, source in [
        (OWN, "auto", "secret"),
        (OWN, "seed", "seed"),
        ("digits", "auto", "seed"),
    ]:
        run = fedsim.run(quick(dataset=dataset, privacy=Privacy(epsilon=5, noise_source=given)))
        assert run.privacy["noise_source"] == run.summary["settings"]["privacy"]["noise_source"] == source
        lead = (run.folder / "report.html").read_text("utf-8").partition('id="findings"')[0]
        for text in (lead, (run.folder / "findings.txt").read_text("utf-8"), headline(run)):
            assert ("protects nothing" in text) == (source == "seed")


def test_another_secret_is_another_run_and_a_damaged_one_is_named(study, new_secret, capsys):
    first = study(dataset=OWN, privacy=Privacy(epsilon=5))
    new_secret("second")
    assert study(dataset=OWN, privacy=Privacy(epsilon=5)) != first
    assert "the secret behind the noise" in " ".join(capsys.readouterr().err.split())
    secret.secret_file().write_bytes(b"")
    with pytest.raises(fedsim.FedsimError, match="secret, is damaged"):
        study(dataset=OWN, privacy=Privacy(epsilon=5))
