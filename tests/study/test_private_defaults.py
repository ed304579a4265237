"""The private defaults of the built-in data sets: they learn, and each axis of a grid varies one thing."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import fedsim
from fedsim import Plugin, Privacy
from fedsim.settings.parts import load_dataset
from fedsim.settings.resolve import resolve

EMBEDDED = ["breast_cancer", "digits"]
DOWNLOADED = ["ehms", "mnist", "fashion_mnist", "femnist"]
MECHANISMS = ["gaussian", "laplace"]
GUARANTEES = [(mechanism, trust) for mechanism in MECHANISMS for trust in ("local", "central")]


@dataclass(frozen=True)
class FirstRows:
    """A built-in data set's first rows, under its own name and so with its own defaults."""

    name: str
    count: int

    def load(self, seed, clients):
        whole, kept = Plugin(self.name).call("dataset").load(seed, clients), np.arange(self.count)
        return replace(
            whole, rows=whole.take(kept), targets=whole.targets[kept], ids=whole.ids[kept], test=None
        )


def learnt(study, dataset, mechanism, trust, noise=None, **settings):
    privacy = Privacy(mechanism=mechanism, trust=trust, **(noise or {"epsilon": 1000}))
    return study(dataset=dataset, privacy=privacy, rounds="auto", **settings).scores.iloc[0]


@pytest.mark.parametrize(("mechanism", "trust"), [*GUARANTEES, ("gaussian", "secagg")])
@pytest.mark.parametrize(("dataset", "least"), [("breast_cancer", 0.9), ("digits", 0.8)])
def test_the_embedded_sets_are_learnt(study, dataset, least, mechanism, trust):
    assert learnt(study, dataset, mechanism, trust).accuracy > least


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_network_learns_the_digits_too(study, mechanism):
    assert learnt(study, "digits", mechanism, "local", model="mlp").accuracy > 0.75


@pytest.mark.parametrize(("mechanism", "trust"), GUARANTEES)
def test_the_papers_network_learns_ehms(study, real_data, mechanism, trust):
    # Calling every flow normal gets 0.47.
    assert learnt(study, "ehms", mechanism, trust, partition="nonuni").f1_macro > 0.62


@pytest.mark.parametrize(("mechanism", "trust"), GUARANTEES)
@pytest.mark.parametrize("dataset", ["mnist", "fashion_mnist", "femnist"])
def test_a_few_images_are_learnt(study, real_data, dataset, mechanism, trust):
    # On a hundredth of the rows, about the noise in the mean that Laplace's has on all of them at ε = 1,000.
    noise = {"noise_multiplier": 0.001}
    source = dataset if dataset == "femnist" else FirstRows(dataset, 600)
    assert learnt(study, source, mechanism, trust, noise, clients=2).accuracy > 0.3


@pytest.mark.parametrize("dataset", EMBEDDED + DOWNLOADED)
def test_epsilon_and_mechanism_each_vary_one_thing(request, dataset):
    if dataset in DOWNLOADED:
        request.getfixturevalue("real_data")
    experiment = fedsim.Experiment(dataset=dataset, clients=4)
    _, rows, _ = load_dataset(experiment)

    def settings(**privacy):
        return resolve(replace(experiment, privacy=Privacy(**privacy)), rows)

    def schedule(resolved):
        optimizer = replace(resolved.experiment.optimizer, lr=1)
        return resolved.experiment.rounds, resolved.experiment.local_epochs, optimizer

    model = settings().experiment.model.name
    for trust in ("local", "central"):
        by_epsilon = [settings(epsilon=epsilon, trust=trust) for epsilon in (1, 10, np.inf)]
        laplace = settings(epsilon=1, trust=trust, mechanism="laplace")
        for resolved in [*by_epsilon, laplace]:
            assert resolved.experiment.model.name == resolved.baseline.model.name == model
            assert schedule(resolved) == schedule(laplace)
        assert len({resolved.experiment.optimizer.lr for resolved in by_epsilon}) == 1
    assert settings(epsilon=1).experiment.local_epochs > 1
    # So what is learnt above under a trusted server is learnt under secure aggregation.
    assert schedule(settings(epsilon=1, trust="secagg")) == schedule(settings(epsilon=1, trust="central"))


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_papers_network_starts_as_a_linear_function(outputs):
    import torch

    from fedsim.models.neural.architectures.mlp import ehms_mlp

    torch.manual_seed(0)
    a, b = torch.randn(2, 20, 35)
    model, theirs = ehms_mlp((35,), outputs).eval(), ehms_mlp((35,), outputs, init="torch").eval()
    torch.testing.assert_close(model(a - 2 * b), model(a) - 2 * model(b), atol=1e-5, rtol=1e-4)
    assert model(a).std() > 0.3 > 0.01 > theirs(a).std(dim=0).max()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy": Privacy(audit=True)}, "privacy.audit tests a stated ε, and this study has none"),
        ({"privacy": Privacy(mechanism="none", audit=True)}, "this study has none"),
        ({"model": "glm", "explain": fedsim.Explain(samples=50)}, "explain.samples=50 cannot apply"),
        ({"model": "trees", "explain": fedsim.Explain(samples=50)}, "whose SHAP values are exact"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(study, settings, message):
    with pytest.raises(fedsim.FedsimError, match=message):
        study(**settings)
