"""Attacks, stragglers, FedNova and compression, each against a plain loop."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from flwr.common import parameters_to_ndarrays
from flwr.server.strategy import FedAvg
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fedsim
from fedsim import Optimizer, Plugin, Privacy
from fedsim.federation.attacks import attackers
from fedsim.federation.sampling import Cohorts
from fedsim.federation.transforms import Quantize, TopK
from fedsim.federation.workload import effective_steps
from fedsim.study.run import prepare

close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)
KRUM = Plugin.of(fedsim.compose(["strategy=krum"]).strategy)


def spy(seen, kind=FedAvg):
    """A strategy that asks for the clients' steps, and keeps each round's replies."""

    class Spy(kind):
        def aggregate_fit(self, server_round, results, failures):
            seen.append([copy.deepcopy(reply) for _, reply in results])
            return super().aggregate_fit(server_round, results, failures)

    return Plugin(Spy, on_fit_config_fn=lambda server_round: {"effective_steps": True})


def flat(reply):
    return np.concatenate([array.ravel() for array in parameters_to_ndarrays(reply.parameters)])


def steps(seen):
    return np.array([[reply.metrics["effective_steps"] for reply in replies] for replies in seen])


@pytest.mark.parametrize("attack", [Plugin("label_flip"), Plugin("sign_flip", scale=2)], ids=str)
def test_an_attack_equals_a_plain_loop(plain, attack):
    run, weights = plain.run(attack=attack), plain.flat(plain.model())
    [[hostile]] = run.summary["attackers"]
    for _ in range(3):
        updates = []
        for client, (x, y) in plain.rows.items():
            y = 1 - y if (client, attack.target) == (hostile, "label_flip") else y
            update = plain.flat(plain.trained(plain.of(weights), (x, y))) - weights
            updates.append(-2 * update if (client, attack.target) == (hostile, "sign_flip") else update)
        weights = weights + plain.mean(updates)
    close(plain.weights(run), weights)


def test_noise_has_its_scale_and_krum_never_takes_it(study):
    seen = []
    settings = {"attack": Plugin("noise", scale=3), "model": "mlp", "rounds": 1, "clients": 5}
    run = study(strategy=spy(seen), **settings)
    [[hostile]], sent = run.summary["attackers"], [flat(reply) for reply in seen[0]]
    assert (sent.pop(hostile) - sent[0]).std() == pytest.approx(3, rel=0.05)
    chosen = torch.nn.utils.parameters_to_vector(study(strategy=KRUM, **settings).model().parameters())
    assert any(np.array_equal(chosen.detach(), each) for each in sent)


def test_a_model_that_an_attack_destroys_is_a_result(study):
    run = study(attack=Plugin("sign_flip", scale=1e38), model="mlp", rounds=4)
    assert any("not finite" in each for each in run.summary["warnings"])


def test_a_larger_share_adds_attackers_among_the_clients_that_train():
    cohorts = Cohorts(clients=12, held_out=(0, 5))
    drawn = [set(attackers(Plugin("noise", share=share), cohorts)) for share in (0.01, 0.25, 0.5, 1)]
    assert [len(each) for each in drawn] == [1, 3, 5, 10]
    assert drawn[0] < drawn[1] < drawn[2] < drawn[3] == set(cohorts.members)


@pytest.mark.parametrize(
    "privacy", [Privacy(), Privacy(epsilon=5, clip="adaptive")], ids=["plain", "private"]
)
@pytest.mark.parametrize(("epochs", "batch_size", "whole"), [(4, None, 4), (1, 20, 6)])
def test_half_of_each_round_straggles(study, privacy, epochs, batch_size, whole):
    seen, optimizer = [], Optimizer(name="adam", batch_size=batch_size)
    study(
        strategy=spy(seen),
        stragglers=0.5,
        local_epochs=epochs,
        optimizer=optimizer,
        rounds=6,
        privacy=privacy,
    )
    del seen[6:]  # The final model's rounds follow.
    late = steps(seen) < whole
    assert late.sum(axis=1).tolist() == [2] * 6 and len(np.unique(late, axis=0)) > 1
    assert steps(seen).max() == whole and steps(seen).min() >= 1 and len(np.unique(steps(seen))) > 2


@pytest.mark.parametrize("momentum", [0, 0.6])
def test_fednova_equals_the_papers_rule(plain, momentum):
    seen, optimizer = [], {"momentum": momentum, "keep_state": False}
    run = plain.run(optimizer, strategy=spy(seen, fedsim.FedNova), stragglers=0.5, local_epochs=5)
    # The paper's |a| for a turn of so many steps.
    norms = {tau: sum((1 - momentum**k) / (1 - momentum) for k in range(1, tau + 1)) for tau in range(1, 6)}
    weights, sgd = plain.flat(plain.model()), partial(torch.optim.SGD, lr=0.2, momentum=momentum)
    for reported in steps(seen)[: run.summary["settings"]["rounds"]]:
        taus = [next(tau for tau in norms if np.isclose(norms[tau], each)) for each in reported]
        assert len(set(taus)) > 1
        per_step = [
            (plain.flat(plain.trained(plain.of(weights), rows, tau, sgd)) - weights) / norms[tau]
            for rows, tau in zip(plain.rows.values(), taus, strict=True)
        ]
        weights = weights + plain.mean([norms[tau] for tau in taus]) * plain.mean(per_step)
    close(plain.weights(run), weights)


def test_effective_steps_are_how_far_a_constant_gradient_moves_a_kept_optimizer():
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer, earlier = torch.optim.SGD([weight], lr=1, momentum=0.8), 0
    for count in (3, 1, 7):
        before, weight.grad = weight.item(), torch.ones_like(weight)
        for _ in range(count):
            optimizer.step()
        assert effective_steps(count, earlier, 0.8) == pytest.approx(before - weight.item())
        earlier += count


@pytest.mark.parametrize("feedback", [True, False])
def test_top_k_equals_a_plain_loop(plain, feedback):
    run = plain.run(compression=Plugin("topk", share=0.1, error_feedback=feedback))
    weights = plain.flat(plain.model())
    owed = torch.zeros(4, len(weights))
    for _ in range(3):
        ends = torch.stack(
            [plain.flat(plain.trained(plain.of(weights), rows)) for rows in plain.rows.values()]
        )
        wanted = ends - weights + owed * feedback
        largest = wanted.abs().topk(16).indices
        sent = torch.zeros_like(wanted).scatter(1, largest, wanted.gather(1, largest))
        weights, owed = weights + plain.mean(sent), wanted - sent
    close(plain.weights(run), weights)


@pytest.mark.parametrize(
    ("compression", "payload"),
    [
        (Plugin("topk", share=0.01), 41 * (4 + 2)),
        (Plugin("topk", share=0.5), 2048 * 4 + 513),
        (Plugin("quantize", bits=3), 1537 + 9 * 4),
    ],
    ids=str,
)
def test_the_bytes_are_those_of_the_message(study, compression, payload):
    history = study(compression=compression, model="mlp", rounds=1).history  # 4,097 weights
    header = 128
    assert history.bytes_up.item() == 4 * (payload + 2 * header)
    assert history.bytes_down.item() == 4 * (4097 * 4 + 6 * header)


VECTORS = arrays(
    np.float32, st.integers(1, 1100), elements=st.floats(-1024, 1024, width=32, allow_subnormal=False)
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(VECTORS, st.integers(1, 16), st.floats(0.001, 1))
def test_no_compressor_leaves_an_error_longer_than_the_update(vector, bits, share):
    for compressor in (Quantize(bits), TopK(share)):
        with np.errstate(invalid="ignore"):
            error = vector - compressor.decode(compressor.encode(vector, None), len(vector))
        assert np.linalg.norm(error.astype(float)) <= np.linalg.norm(vector.astype(float))


def test_one_bit_is_the_scaled_sign_and_each_further_bit_halves_the_error():
    vector = np.random.default_rng(0).normal(size=500).astype(np.float32)
    decoded = {bits: Quantize(bits).decode(Quantize(bits).encode(vector, None), 500) for bits in (1, 7, 8)}
    np.testing.assert_allclose(decoded[1], np.sign(vector) * np.abs(vector).mean(), rtol=1e-6)
    assert (decoded[7] - vector).std() / (decoded[8] - vector).std() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("unit", ["record", "client"])
def test_under_local_noise_faults_only_process_the_private_message(study, unit):
    def sent(**faults):
        seen = []
        privacy = Privacy(epsilon=2, unit=unit)
        run = study(strategy=spy(seen), model="mlp", rounds=1, privacy=privacy, **faults)
        return np.array([flat(reply) for reply in seen[0]]), run.privacy["epsilon_spent"]

    (honest, epsilon), (flipped, _) = sent(), sent(attack=Plugin("sign_flip", share=1))
    start = (honest + flipped) / 2
    np.testing.assert_allclose(start, start[[0] * 4], atol=1e-5)
    sparse, spent = sent(compression=Plugin("topk", share=0.1))
    kept = np.abs(sparse - start) > 1e-5
    np.testing.assert_allclose(sparse[kept], honest[kept], atol=1e-5)
    assert kept.mean() == pytest.approx(0.1, abs=1e-3) and spent == epsilon


def test_a_trusted_server_clips_what_attackers_and_compressors_send(study):
    privacy = Privacy(noise_multiplier=1e-3, unit="client", trust="central", clip=0.01)
    faults = {"attack": Plugin("noise", share=1, scale=100), "compression": Plugin("quantize", bits=1)}
    first, second = (
        study(model="mlp", rounds=rounds, privacy=privacy, **faults).model() for rounds in (1, 2)
    )
    vector = torch.nn.utils.parameters_to_vector
    assert 0.003 < (vector(first.parameters()) - vector(second.parameters())).norm() <= 0.01


class Shapeless:
    def update(self, update, generator):
        return [0]

    def encode(self, vector, generator):
        return [vector[:3]]

    def decode(self, message, size):
        return message[0]


class NewClass:
    def labels(self, labels, n_classes, generator):
        return labels + 1


CENTRAL, SECAGG = Privacy(epsilon=1, trust="central"), Privacy(epsilon=1, unit="client", trust="secagg")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attack": "sign_flip", "privacy": CENTRAL}, "attack=sign_flip cannot apply.*one sum"),
        ({"compression": "topk", "privacy": CENTRAL}, "compression=topk cannot apply.*one sum"),
        ({"stragglers": 0.5, "privacy": CENTRAL}, "stragglers cannot apply.*take no steps"),
        ({"attack": "noise", "privacy": SECAGG}, "share of the noise"),
        ({"compression": "quantize", "privacy": SECAGG}, "cannot shrink"),
        ({"strategy": fedsim.FedNova, "privacy": CENTRAL}, "needs each client's update"),
        ({"strategy": fedsim.FedNova, "privacy": Privacy(epsilon=1, unit="client")}, "tells its size"),
        ({"stragglers": 0.5, "local_epochs": 1, "optimizer": Optimizer(batch_size=None)}, "a single step"),
        ({"attack": Shapeless}, "must return a dict of arrays"),
        ({"attack": NewClass}, "class number from 0 to 1"),
        ({"attack": Cohorts(clients=1)}, "wrong interface"),
        ({"attack": "label_flop"}, "Did you mean 'label_flip'"),
        ({"attack": Plugin("noise", sigma=1)}, "no argument 'sigma'"),
        ({"compression": Shapeless}, "decode must return a vector"),
        ({"compression": NewClass}, "wrong interface"),
    ],
)
def test_what_cannot_work_is_refused_before_training(quick, settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        prepare(quick(**settings))


@pytest.mark.parametrize(
    "words",
    [
        "attack=label_flip attack.share=1.5",
        "attack.share=-0.1",
        "compression=topk compression.share=0",
        "compression=quantize compression.share=2",
        "compression=quantize compression.bits=17",
        "stragglers=1.01",
    ],
)
def test_a_share_outside_its_range_is_named(words):
    with pytest.raises(fedsim.FedsimError, match=f"^{words.split()[-1].partition('=')[0]} must be"):
        prepare(fedsim.compose(words.split()))


def test_keys_without_effect_are_noted_and_make_no_other_run():
    idle = ["attack=noise", "attack.share=0", "compression.bits=4", "compression.error_feedback=false"]
    noted, usual = prepare(fedsim.compose(idle)), prepare(fedsim.compose([]))
    assert noted.id == usual.id and len(noted.notices) == 3
