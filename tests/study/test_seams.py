"""Each seam takes a second case, written here, through a whole study with no other change."""

import gc
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.common import parameters_to_ndarrays
from flwr.server.strategy import FedAvg, FedMedian, FedProx
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import fedsim
from fedsim import Explain, Optimizer, Privacy
from fedsim.clients.local_data import LocalData
from fedsim.data import splitters
from fedsim.explain.attributions import Attributions
from fedsim.federation import transforms
from fedsim.federation.client import ClientState
from fedsim.federation.flower.server import Server
from fedsim.models.family import Family, WeightLayout
from fedsim.models.trainer import Fit
from fedsim.study.run import prepare
from fedsim.types import TEST, TRAIN, Rows

draws = np.random.default_rng(0)
X = draws.normal(size=(400, 3))
Y = draws.random(400) < expit(X @ (1, -2, 0.5))
SITES = np.arange(400) % 4
QUICK = Explain(samples=80, floors=False)  # one for each background row, so linear models are exact


def rows_of(run, split):
    return run.table("assignments").query("fold == 0 and split == @split").row_id.to_numpy()


@pytest.mark.parametrize(("fast", "path"), [(True, "dense"), (False, "plain")])
def test_another_task_reaches_least_squares_and_the_fused_kernel_declines_it(study, fast, path):
    y = X @ (1, -2, 0.5) + 3 + np.random.default_rng(1).normal(size=400)
    optimizer = Optimizer(name="sgd", lr=0.6, batch_size=None, momentum=0, weight_decay=0)
    settings = {"model": "logistic", "optimizer": optimizer, "local_epochs": 1, "rounds": 25, "fast": fast}
    run = study(dataset=fedsim.Arrays(X, y), explain=QUICK, **settings)
    train, test = rows_of(run, "train"), rows_of(run, "test")
    expected = LinearRegression().fit(X[train], y[train])
    assert run.summary["paths"] == {"federated": path}
    np.testing.assert_allclose(run.table("predictions").prediction, expected.predict(X[test]), atol=1e-4)
    values = np.stack(run.table("shap").query("scenario == 'MF_DT'")["values"])
    np.testing.assert_allclose(values, (X[test] - X[test].mean(axis=0)) * expected.coef_, atol=1e-3)


class Newton(Family):
    """Logistic regression in NumPy, by Newton steps on summed gradients and Hessians."""

    def build(self, spec, generator):
        return NewtonModel(spec.input_shape[0] + 1)


@dataclass
class NewtonModel:
    """Also its own trainer and server's step."""

    size: int
    trains_on_sums, thread_safe, path = True, True, "newton"

    def start(self, given, warmup, generator):
        return {"beta": np.zeros(self.size)}

    def layout(self, start):
        return WeightLayout(start, ("beta",))

    def features(self, encode, positions):
        return encode(positions)

    def trainer(self, *arguments, **options):
        return self

    server_step = trainer

    def outputs(self, weights, x, workers=1):
        return x @ weights["beta"][1:, None] + weights["beta"][0]

    def gradient_sum(self, weights, rows, generator, class_weights=None):
        x, risks = np.insert(rows.x, 0, 1, axis=1).astype(float), expit(self.outputs(weights, rows.x)[:, 0])
        return {"gradient": x.T @ (risks - rows.y), "hessian": x.T * (risks * (1 - risks)) @ x}

    def sums_like(self, shared):
        return {"gradient": np.zeros(self.size), "hessian": np.zeros((self.size, self.size))}

    def __call__(self, shared, mean, state, turn):
        return {"beta": shared["beta"] - np.linalg.solve(mean["hessian"], mean["gradient"])}, state

    def fit(self, weights, state, rows, epochs, **options):
        return Fit(*self(weights, self.gradient_sum(weights, rows, None), state, 0), 0.0, 1)

    def explainer(self, weights, method, samples):
        def explain(rows, background, generator):
            outputs, base = self.outputs(weights, rows.x)[:, 0], self.outputs(weights, background).mean()
            values = (rows.x - background.mean(axis=0)) * weights["beta"][1:]
            return Attributions(values, np.full(len(rows), base), outputs)

        return explain


def test_another_family_equals_the_pooled_fit_under_any_partition(quick):
    settings = {"model": Newton, "partition": "shards", "rounds": 8, "central_epochs": 8, "explain": QUICK}
    run = fedsim.run(quick(dataset=fedsim.Arrays(X, Y), **settings))
    train = rows_of(run, "train")
    expected = LogisticRegression(C=np.inf, tol=1e-10).fit(X[train], Y[train]).predict_proba(X)
    for name in ("MC", "MF"):
        np.testing.assert_allclose(run.predict(X, 0, name, factory=Newton), expected, atol=1e-5)
    gap = run.agreement.query("comparison == 'MF_DT:MC_DT' and metric == 'cosine'")["mean"].item()
    assert gap < 1e-9
    assert (run.folder / "report.html").is_file()


@pytest.mark.parametrize("strategy", [fedsim.Scaffold, FedMedian, fedsim.Plugin(FedProx, proximal_mu=1)])
def test_a_strategy_that_sums_would_leave_idle_is_refused(quick, strategy):
    with pytest.raises(fedsim.FedsimError, match="trains on sums"):
        prepare(quick(model=Newton, strategy=strategy))


@pytest.mark.parametrize(
    "privacy",
    [
        {},
        {"epsilon": 5, "audit": True},
        {"epsilon": 5, "trust": "secagg"},
        {"epsilon": 5, "trust": "central", "unit": "client"},
    ],
)
def test_a_client_with_test_rows_only_is_scored_and_changes_no_weight(study, monkeypatch, privacy):
    def first_site(dataset, folds, draws):
        return [np.where(dataset.sites == 0, TEST, TRAIN).astype(np.int8)]

    monkeypatch.setattr(splitters.SiteSplitter, "__call__", staticmethod(first_site))
    explain = Explain(samples=20, floors=False, private_importance=bool(privacy))
    first, second = (
        study(
            dataset=fedsim.Arrays(x, Y, sites=SITES),
            privacy=Privacy(**privacy),
            split="site",
            explain=explain,
        )
        for x in (X, np.where(SITES[:, None] == 0, -9 * X, X))
    )
    np.testing.assert_array_equal(first.predict(X, 0), second.predict(X, 0))
    assert first.history.clients.tolist() == [3, 3, 3]
    assert first.table("client_scores")[["model", "client", "rows"]].values.tolist() == [["MF", 0, 100]]
    assert [entry["client"] for entry in first.privacy["ledger"]] == [1, 2, 3] * bool(privacy)
    assert set(first.table("shap").client) == {0}


class LargestOnly:
    """Sends each array's largest entry, and keeps the rest for later rounds."""

    def __call__(self, update, sender):
        sent = {}
        for name, array in update.items():
            owed = array + sender.state.get(name, 0)
            sent[name] = owed * (np.abs(owed) == np.abs(owed).max())
            sender.state[name] = owed - sent[name]
        return sent


def arrange(monkeypatch, order):
    def ordered(experiment, privacy):
        own = list(privacy.transforms)
        place = {"before": 0, "between": 1, "after": len(own)}[order]
        return (*own[:place], LargestOnly(), *own[place:])

    monkeypatch.setattr(transforms, "ordered_transforms", ordered)


def test_a_transform_with_state_equals_a_plain_loop(study, monkeypatch):
    def zeros(n_features):
        model = torch.nn.Linear(n_features, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        return model

    arrange(monkeypatch, "before")
    optimizer = Optimizer(name="sgd", lr=1, batch_size=None, momentum=0, weight_decay=0)
    run = study(dataset=fedsim.Arrays(X, Y, sites=SITES), model=zeros, optimizer=optimizer, local_epochs=1)
    train = rows_of(run, "train")
    x, y, sites = (X[train] - X[train].mean(axis=0)) / X[train].std(axis=0), Y[train], SITES[train]
    weights, owed = np.zeros(3), np.zeros((4, 3))
    for _ in range(3):
        owed -= [
            x[own].T @ (expit(x[own] @ weights) - y[own]) / own.sum()
            for own in sites == np.arange(4)[:, None]
        ]
        sent = owed * (np.abs(owed) == np.abs(owed).max(axis=1, keepdims=True))
        weights, owed = weights + np.average(sent, axis=0, weights=np.bincount(sites)), owed - sent
    np.testing.assert_allclose(run.model(factory=zeros).weight.detach()[0], weights, atol=1e-5)


@pytest.mark.parametrize(
    ("unit", "trust", "refused"),
    [
        ("record", "local", set()),
        ("record", "central", {"before", "between", "after"}),
        ("record", "secagg", {"before", "between", "after"}),
        ("client", "local", {"between"}),
        ("client", "central", set()),
        ("client", "secagg", {"between", "after"}),
    ],
)
@pytest.mark.parametrize("order", ["before", "between", "after"])
def test_the_plan_refuses_an_unsafe_order_before_training(quick, monkeypatch, unit, trust, refused, order):
    arrange(monkeypatch, order)
    experiment = quick(privacy=Privacy(epsilon=1, unit=unit, trust=trust))
    if order in refused:
        with pytest.raises(
            fedsim.FedsimError, match=r"cannot change a client's message|must follow each other"
        ):
            prepare(experiment)
    else:
        assert not prepare(experiment).finished


def test_no_transform_can_cancel_the_noise(quick, study, monkeypatch):
    def subtract(update, sender):
        draws = sender.draws("client noise")
        return {name: array - draws.normal(0, 2 * 100, array.shape) for name, array in update.items()}

    settings = {
        "model": "logistic",
        "rounds": 1,
        "privacy": Privacy(noise_multiplier=100, unit="client", clip=1),
    }
    monkeypatch.setattr(transforms, "ordered_transforms", lambda _, privacy: (*privacy.transforms, subtract))
    assert study(**settings).model()[0].weight.std() > 50
    monkeypatch.setattr(
        transforms, "ordered_transforms", lambda _, own: (*own.transforms, own.transforms[-1])
    )
    with pytest.raises(fedsim.FedsimError, match="once"):
        prepare(quick(**settings))


def test_a_transform_before_the_clip_cannot_enlarge_a_clients_update(study, monkeypatch):
    sent = []

    class Spy(FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            sent.extend(
                np.concatenate([a.ravel() for a in parameters_to_ndarrays(r.parameters)]) for _, r in results
            )
            return super().aggregate_fit(server_round, results, failures)

    def enlarge(update, sender):
        return {name: array * 1e6 * (-1) ** sender.client for name, array in update.items()}

    monkeypatch.setattr(transforms, "ordered_transforms", lambda _, privacy: (enlarge, *privacy.transforms))
    privacy = Privacy(noise_multiplier=1e-3, unit="client", clip=1)
    study(model="logistic", clients=2, rounds=1, strategy=Spy, privacy=privacy)
    assert 1.9 < np.linalg.norm(sent[0] - sent[1]) < 2.05


@pytest.mark.parametrize("privacy", [Privacy(), Privacy(epsilon=5, trust="secagg")], ids=["plain", "secagg"])
def test_only_its_grid_leads_from_the_server_to_a_clients_rows_or_state(study, monkeypatch, privacy):
    def reachable(server, grid):
        seen, todo = {id(grid)}, [server]
        while todo:
            each = todo.pop()
            if id(each) not in seen and not isinstance(each, type | type(gc)):
                seen.add(id(each))
                yield each
                # A function leads to all of its module.
                todo += each.__closure__ or () if hasattr(each, "__closure__") else gc.get_referents(each)

    held, turns = {}, Server.turns

    def inspected(server):
        private = LocalData | ClientState | Rows | pd.DataFrame
        for cut in (server._grid, None):
            held[cut is None] = any(isinstance(each, private) for each in reachable(server, cut))
        return turns(server)

    monkeypatch.setattr(Server, "turns", inspected)
    study(privacy=privacy, rounds=1)
    assert held == {False: False, True: True}
