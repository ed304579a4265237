"""Integrated gradients against captum's, and a user's explainer in a study."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from torch import nn

import fedsim
from fedsim import Explain, FedsimError, Plugin
from fedsim.sites.study_file import refuse_simulation_keys
from fedsim.study.run import prepare

DRAWS = np.random.default_rng(0)
WORDS = ["[PAD]", "awful", "great", *(f"word{number}" for number in range(9))]
LABELS = DRAWS.integers(2, size=200)
TOKENS = DRAWS.integers(3, 12, (200, 5))
TOKENS[np.arange(200), DRAWS.integers(5, size=200)] = 1 + LABELS


def with_captum(model, rows, background, target, generator):
    return IntegratedGradients(model).attribute(rows, background.mean(0, keepdim=True), target)


def values_of(run):
    return np.stack(run.table("shap")["values"])


@pytest.mark.parametrize(
    "settings", [{"model": "mlp"}, {"model": "mlp", "fast": False}, {"dataset": "digits", "model": "mlp"}]
)
def test_integrated_gradients_equal_captums(study, settings):
    ours, theirs = (
        study(explain=Explain(method=method, rows=12, floors=False), central_epochs=1, **settings)
        for method in ("integrated_gradients", with_captum)
    )
    np.testing.assert_allclose(values_of(ours), values_of(theirs), atol=1e-5)
    assert set(theirs.table("shap")["scenario"]) == {"MC_DT", "MF_DT", "MF_DL"}
    assert ours.summary["explanations"]["median_residual_share"] < 0.02


class BagOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.words, self.head = nn.Embedding(5, 4), nn.Embedding(12, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(torch.tanh(0.1 * self.places(torch.arange(5)[None]) + self.words(x)).mean(1))


def at_the_embedding(model, rows, background, target, generator):
    return LayerIntegratedGradients(model, model.words).attribute(rows, background, target).sum(-1)


def test_text_is_explained_by_token_as_captum_does_at_the_embedding(quick):
    settings = {"dataset": fedsim.Arrays(TOKENS, LABELS, scale=False, vocabulary=WORDS), "model": BagOfWords}
    settings |= {"optimizer": fedsim.Optimizer(lr=0.1), "rounds": 6}
    ours, theirs = (
        fedsim.run(
            quick(explain=Explain(method=method, background=1, floors=False), report=report, **settings)
        )
        for method, report in (("expected_gradients", True), (at_the_embedding, False))
    )
    np.testing.assert_allclose(values_of(ours), values_of(theirs), atol=1e-4)
    tokens = ours.table("token_importance").query("scenario == 'MF_DT'")
    assert tokens["token"].iloc[0] in ("awful", "great")
    assert tokens["rows"].min() >= 3
    page = (ours.folder / "findings.txt").read_text("utf-8")
    assert f"tokens “{tokens['token'].iloc[0]}”" in page and "x3" not in page


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"vocabulary": WORDS[:5]}, "runs from 0 to 4"), ({"vocabulary": "bert"}, "must be a tokenizer")],
)
def test_a_vocabulary_that_does_not_fit_is_refused(options, cause):
    with pytest.raises(FedsimError, match=cause):
        fedsim.Arrays(TOKENS, LABELS, scale=False, **options).load(0, None)


NETWORK = """
from torch import nn

def network():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
"""


def test_the_pages_grad_cam_runs_from_the_command_line(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/explainers.md").read_text("utf-8")
    [(code, command)] = re.findall(r"```python\n(# cam.py\n.*?)```\s*```console\n(.*?)\n```", text, re.S)
    (tmp_path / "cam.py").write_text(code + NETWORK)
    monkeypatch.chdir(tmp_path)
    short = [
        "dataset=digits",
        "model._target_=cam.network",
        "folds=1",
        "rounds=2",
        "central_epochs=0",
        "explain.rows=6",
    ]
    words = [*command.split()[3:], *short, "explain.floors=false", "+explain.method.layer=0"]
    run = fedsim.run(fedsim.compose(words))
    del sys.modules["cam"]
    assert values_of(run).shape == (12, 64) and values_of(run).any()
    assert np.isfinite(run.table("faithfulness")["value"]).all()
    assert "|SHAP|" not in (run.folder / "report.html").read_text("utf-8")
    assert "faithfulness" in {
        entry["question"] for entry in json.loads((run.folder / "findings.json").read_text())
    }


def scaled(model, rows, background, target, generator, factor=1):
    rows *= factor  # It may work in place, and draw from the global generators.
    return rows + torch.rand(rows.shape)


def test_an_explainer_is_part_of_the_id_and_repeats(study, quick, tmp_path):
    explain = {
        factor: Explain(method=Plugin(scaled, factor=factor), rows=5, floors=False) for factor in (2, 3)
    }
    first, again = study(explain=explain[2]), study(explain=explain[2], output=tmp_path)
    np.testing.assert_array_equal(values_of(first), values_of(again))
    assert first.summary["id"] == again.summary["id"] != prepare(quick(explain=explain[3])).id
    assert first.summary["settings"]["explain"]["arguments"] == {"factor": 2}
    assert first.table("directions") is None  # These values' sign says nothing of the output.


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": lambda model, rows: rows}, "wrong interface"),
        ({"method": lambda model, rows, *rest: rows[:, :2]}, r"rows' shape, here \(2, 30\)"),
        ({"method": lambda *given: None}, "returned NoneType"),
        ({"method": "nowhere.explain"}, "no module 'nowhere'"),
        ({"method": "integrated_gradient"}, "integrated_gradients"),
        ({"method": Plugin("kernel", samples=3)}, "takes no arguments"),
        ({"method": scaled, "private_importance": True}, "releases fedsim's own SHAP values"),
    ],
)
def test_a_wrong_explainer_is_refused_before_training(quick, settings, cause):
    with pytest.raises(FedsimError, match=cause):
        prepare(quick(explain=Explain(**settings), privacy=fedsim.Privacy(epsilon=8)))


def test_a_stored_model_is_scored_only_with_an_explainer_that_suits_it(study, quick):
    first, second = (fedsim.Arrays(DRAWS.normal(size=(200, 3)), LABELS) for _ in range(2))

    def scoring(model, **settings):
        start = study(dataset=first, model=model).folder / "models/fold0-MF.safetensors"
        return prepare(quick(dataset=second, start=start, rounds=0, **settings)).design.experiment

    assert not scoring("logistic", explain=Explain()).explain.faithfulness  # It has no floors.
    for model, settings, cause in [
        ("logistic", {"explain": Explain(method=lambda model, rows: rows)}, "wrong interface"),
        ("logistic", {"explain": Explain(floors=True)}, "explain.floors cannot apply with rounds=0"),
        ("logistic", {"explain": Explain(private_importance=True)}, "importance cannot apply with rounds=0"),
        ("logistic", {"strategy": "flwr.server.strategy.FedMedian"}, "strategy cannot apply with rounds=0"),
        ("glm", {"explain": Explain(method=scaled)}, "cannot apply to model=glm"),
    ]:
        with pytest.raises(FedsimError, match=cause):
            scoring(model, **settings)


def test_a_site_imports_no_explainer_that_a_study_names():
    with pytest.raises(FedsimError, match="installed SHAP estimators"):
        refuse_simulation_keys(fedsim.Experiment(explain=Explain(method="mine.explain")))
