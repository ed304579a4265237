"""Frozen parts, and models as Hugging Face makes them. All are small and made up."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn
from torch.utils.data import Dataset

import fedsim
from fedsim.models.neural import frozen, per_example
from fedsim.models.neural.build import build_model, trainable
from fedsim.models.neural.cut import NoCut, find_cut
from fedsim.models.neural.inference import DropoutOff
from fedsim.privacy.mechanism import Mechanism
from fedsim.study import fingerprint
from fedsim.tasks.classification import Classification

DRAWS = np.random.default_rng(0)
IMAGES = DRAWS.normal(size=(120, 3, 8, 8)).astype(np.float32)
LABELS = DRAWS.integers(2, size=120)
IMAGES[:, 0] += LABELS[:, None, None]
PICTURES = fedsim.Arrays(IMAGES, LABELS, scale=False)
TOKENS = DRAWS.integers(3, 12, (120, 6)) * (np.arange(6) < DRAWS.integers(3, 7, (120, 1)))
TOKENS[:, 1] = 1 + LABELS
SGD = fedsim.Optimizer(name="sgd", lr=0.5, batch_size=None, momentum=0, weight_decay=0)


class Backbone(nn.Module):
    """A frozen convolution with its BatchNorm, a branch around them, and a head that trains."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)).requires_grad_(False)
        self.hidden, self.head = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(torch.tanh(self.hidden((self.body(x) + x).mean((2, 3)))))


class OneOutput(Backbone):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)


@pytest.fixture
def rows_run(monkeypatch):
    """Counts the real rows that pass a convolution. Trials have a few made-up ones."""
    counts, forward = [], nn.Conv2d.forward
    monkeypatch.setattr(frozen, "_cached", {})
    monkeypatch.setattr(nn.Conv2d, "forward", lambda layer, x: counts.append(len(x)) or forward(layer, x))
    return lambda: sum(count for count in counts if count > 16)


@pytest.mark.parametrize("privacy", [fedsim.Privacy(), fedsim.Privacy(epsilon=8, noise_source="seed")])
def test_cached_features_give_the_same_model_and_run_each_row_once(study, rows_run, privacy):
    settings = {"dataset": PICTURES, "model": Backbone, "optimizer": SGD, "privacy": privacy, "folds": 2}
    cached = study(**settings, clients=2)
    assert rows_run() == len(IMAGES)
    plain = study(**settings, clients=2, fast=False)
    assert rows_run() > 4 * len(IMAGES)
    for fold in (0, 1):
        ours, theirs = (run.predict(IMAGES, fold=fold, factory=Backbone) for run in (cached, plain))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert cached.summary.get("clipping") == ("per layer" if privacy.enabled else None)


def test_a_run_stores_its_frozen_part_once_and_a_start_needs_it(study, tmp_path):
    run = study(dataset=PICTURES, model=Backbone, central_epochs=1, alone=True)
    files = {file.stem: load_file(file) for file in (run.folder / "models").glob("*.safetensors")}
    [shared] = [name for name, weights in files.items() if "body.0.weight" in weights]
    assert shared.startswith("frozen-") and len(files) == 7
    stored = run.table("predictions").query("model == 'MC'")
    again = run.predict(IMAGES[stored["row_id"]], fold=0, name="MC", factory=Backbone)
    np.testing.assert_allclose(again, np.stack(stored["probabilities"]), atol=1e-5)

    start, still = run.folder / "models/fold0-MF.safetensors", fedsim.Optimizer(lr=1e-9)
    others = fedsim.Arrays(IMAGES + 1e-4, LABELS, scale=False)
    second = study(dataset=others, model=Backbone, start=start, optimizer=still, seed=1)
    ours, theirs = (each.predict(IMAGES, fold=0, factory=Backbone) for each in (run, second))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    with pytest.raises(fedsim.FedsimError, match=f"{shared}.safetensors beside it"):
        study(dataset=others, model=Backbone, start=shutil.copy(start, tmp_path))


class WithSoftmax(Backbone):
    def forward(self, x):
        return super().forward(x).softmax(1)


def test_a_frozen_model_of_all_rows_is_scored_as_it_predicts(study):
    final = study(dataset=PICTURES, model=Backbone, folds=0)
    start, others = final.folder / "models/foldall-MF.safetensors", IMAGES + 0.1
    settings = {"dataset": fedsim.Arrays(others, LABELS, scale=False), "start": start, "rounds": 0}
    scored = study(**settings, model=Backbone).table("predictions")
    expected = final.model("all", factory=Backbone)(torch.tensor(others[scored["row_id"]])).softmax(1)
    np.testing.assert_allclose(np.stack(scored["probabilities"]), expected.detach(), atol=1e-5)
    with pytest.raises(fedsim.FedsimError, match=r"(?i)softmax"):
        study(**settings, model=WithSoftmax)


def test_start_weights_from_elsewhere_fill_the_frozen_part(study, tmp_path):
    weights = {name: tensor.numpy() for name, tensor in Backbone().state_dict().items()}
    save_file(weights, tmp_path / "mine.safetensors")
    run = study(dataset=PICTURES, model=Backbone, start=tmp_path / "mine.safetensors")
    np.testing.assert_array_equal(run.model(0, factory=Backbone).body[0].weight, weights["body.0.weight"])


class Flipped(Dataset):
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, at):
        return torch.tensor(IMAGES[at]).flip(-1 if torch.rand(1) < 0.5 else -2), LABELS[at]


def test_augmented_rows_pass_the_frozen_part_in_each_step(study, rows_run):
    run = study(dataset=Flipped(), model=Backbone, optimizer=SGD, clients=2)
    assert rows_run() > 3 * len(IMAGES)
    assert any("since the rows are augmented" in notice for notice in run.summary["notices"])
    assert len(list(run.folder.glob("models/frozen-*"))) == 1


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("first", "reason"),
    [
        (Noisy(), "chain|random step"),
        (nn.Dropout(), "chain|random step"),
        (nn.Linear(4, 4), "a trainable layer"),
        (Centred(), "other rows"),
    ],
)
def test_features_that_can_change_are_not_cached(first, reason):
    with pytest.raises(NoCut, match=reason):
        find_cut(
            nn.Sequential(first, nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)), (4,), "float32"
        )


class WithLogits(Backbone):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x))


def test_an_output_with_logits_is_taken(study):
    explain = fedsim.Explain(rows=4, samples=20, floors=False)
    runs = [study(dataset=PICTURES, model=model, explain=explain) for model in (Backbone, WithLogits)]
    assert runs[0].scores.loss.item() == pytest.approx(runs[1].scores.loss.item(), rel=1e-4)
    assert any("runs once for each row" in notice for notice in runs[1].summary["notices"])
    np.testing.assert_allclose(*(np.stack(run.table("shap")["values"]) for run in runs), atol=1e-4)


def distilbert_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = {"vocab_size": 12, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    model = DistilBertForSequenceClassification(DistilBertConfig(**sizes, initializer_range=0.5))
    lora = LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1, target_modules=["q_lin", "v_lin"])
    return get_peft_model(model, lora)


def test_lora_is_clipped_per_layer_as_if_row_by_row_and_ignores_padding(study):
    texts, privacy = fedsim.Arrays(TOKENS, LABELS, scale=False), fedsim.Privacy(epsilon=8)
    run = study(dataset=texts, model=distilbert_with_lora, privacy=privacy, clients=2, rounds=2)
    assert run.summary["clipping"] == "per layer"

    task, x = Classification(("0", "1")), torch.tensor(TOKENS[:9])
    model = build_model(fedsim.Plugin(distilbert_with_lora), (6,), task, DRAWS, "int64")
    for weight in trainable(model).values():
        nn.init.normal_(weight, std=0.3)
    batch, clip = (x, torch.tensor(LABELS[:9]), torch.ones(9)), Mechanism("gaussian", clip=0.01)
    with DropoutOff():
        fast, slow = (
            per_example.clipped_sum(method, model, task, clip, batch)[0]
            for method in (per_example.by_layer, per_example.by_row)
        )
    torch.testing.assert_close(fast, slow, rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(model.eval()(x), model(nn.functional.pad(x, (0, 3))))


def test_a_classs_own_factory_can_be_named(study, tmp_path):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(vocab_size=12, dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    DistilBertForSequenceClassification(config).half().save_pretrained(tmp_path)
    name = "transformers.DistilBertForSequenceClassification.from_pretrained"
    model = fedsim.Plugin(name, pretrained_model_name_or_path=str(tmp_path))
    explain = fedsim.Explain(method="integrated_gradients", rows=8, samples=4)
    run = study(dataset=fedsim.Arrays(TOKENS, LABELS, scale=False), model=model, explain=explain, rounds=1)
    assert "token 1" in set(run.table("token_importance")["token"])


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": fedsim.Scaffold},
        {"personal": "fedper"},
        {"privacy": fedsim.Privacy(epsilon=8, trust="central")},
        {
            "dataset": fedsim.Arrays(
                IMAGES, np.exp(-2 * LABELS + IMAGES[:, 1, 0, 0]), event=LABELS >= 0, scale=False
            )
        },
    ],
    ids=["scaffold", "fedper", "central noise", "survival"],
)
def test_cached_features_change_no_other_protocol(study, settings):
    given = {"dataset": PICTURES, "model": OneOutput, "optimizer": SGD, "clients": 2} | settings
    cached, plain = (
        study(**given, fast=fast).table("client_scores").select_dtypes(float) for fast in (True, False)
    )
    np.testing.assert_allclose(cached, plain, atol=1e-3)


@pytest.mark.parametrize("folder", ["site-packages", "target"])
def test_an_installed_package_is_digested_by_its_bytes_and_not_parsed(tmp_path, monkeypatch, folder):
    package = tmp_path / folder / "model_zoo"
    (record := package.parent / "model_zoo-1.dist-info").mkdir(parents=True)
    (record / "RECORD").write_text("model_zoo/__init__.py,,\n")
    package.mkdir()
    (package / "__init__.py").write_text("def create(): ...")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(fingerprint, "code_digest", lambda tree: pytest.fail("It was parsed."))
    digests = set()
    for width in (1, 2):
        (package / "layers.py").write_text(f"WIDTH = {width}")
        digests.add(fingerprint.plugin_digests(fedsim.Plugin("model_zoo.create"), "model"))
    del sys.modules["model_zoo"]
    assert len(digests) == 2
