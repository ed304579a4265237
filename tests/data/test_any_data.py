"""Colour images, tokens and torch data sets; and the mistakes in a user's module that fedsim names."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim import Arrays, Explain, FedsimError, Optimizer, Privacy
from fedsim.study.run import prepare

draws = np.random.default_rng(0)
Y = draws.integers(0, 2, 300)
IMAGES = draws.normal(size=(300, 3, 6, 6)).astype(np.float32)
IMAGES[:, 1, 2, 4] += 5 * Y
TOKENS = draws.integers(2, 20, (300, 6))
TOKENS[:, 3] = Y
FEW = Explain(rows=12, background=8, samples=40)
LEARNS = {"rounds": 8, "clients": 2, "optimizer": Optimizer(name="adam", lr=0.03)}


def linear(n_features, n_outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(n_features, n_outputs))


def embedded(vocabulary=20):
    return nn.Sequential(nn.Embedding(vocabulary, 3), nn.Flatten(), nn.Linear(18, 1))


def leading(run):
    table = run.table("importance").query("source == 'MF_DT'")
    return table.feature[table.importance.idxmax()]


class Jittered(TensorDataset):
    def __getitem__(self, place):
        x, y = super().__getitem__(place)
        return x + 0.3 * torch.randn_like(x), y


def tensors(kind=TensorDataset, rows=slice(None)):
    return kind(torch.tensor(IMAGES[rows]), torch.tensor(Y[rows]))


def test_colour_images_reach_the_model_as_they_are(study):
    run = study(dataset=Arrays(IMAGES, Y, scale=False), model=linear, explain=FEW, **LEARNS)
    direct = run.model(factory=linear)(torch.tensor(IMAGES)).sigmoid().detach()[:, 0]
    np.testing.assert_allclose(run.predict(IMAGES, factory=linear)[:, 1], direct, atol=1e-6)
    assert run.scores.accuracy.item() > 0.85 and leading(run) == "pixel_2_4"
    assert "attribution maps" in fedsim.write_report([run], run.folder).read_text("utf-8").lower()
    with pytest.raises(FedsimError, match=r"shape \('rows', 3, 6, 6\)"):
        run.predict(IMAGES[:, :2], factory=linear)


@pytest.mark.parametrize("privacy", [Privacy(), Privacy(epsilon=30, trust="central")])
def test_tokens_stay_integers_and_are_explained_by_position(study, privacy):
    settings = LEARNS | {"rounds": 25, "privacy": privacy}
    run = study(dataset=Arrays(TOKENS, Y, scale=False), model=embedded, explain=FEW, **settings)
    assert (run.predict(TOKENS, factory=embedded).argmax(axis=1) == Y).mean() > 0.9 and leading(run) == "x3"
    assert privacy.enabled or "x3" in fedsim.write_report([run], run.folder).read_text("utf-8")
    shap = run.table("shap")
    np.testing.assert_allclose(np.stack(shap["values"]).sum(axis=1) + shap.base_value, shap.output, atol=1e-4)


@pytest.mark.parametrize("privacy", [Privacy(), Privacy(epsilon=5, trust="central")])
def test_rows_read_as_needed_give_the_results_of_rows_in_memory(study, monkeypatch, tmp_path, privacy):
    settings = LEARNS | {"model": linear, "explain": FEW, "fast": False, "privacy": privacy}
    held = study(dataset=Arrays(IMAGES, Y, scale=False), **settings)
    monkeypatch.setattr("fedsim.data.lazy_rows.MEMORY_BYTES", 0)
    monkeypatch.setattr("fedsim.data.lazy_rows._CHUNK_BYTES", 20_000)
    np.save(tmp_path / "x.npy", IMAGES)
    for source in (tensors(), Arrays(np.load(tmp_path / "x.npy", mmap_mode="r"), Y, scale=False)):
        lazy = study(dataset=source, **settings)
        assert lazy.folder != held.folder
        np.testing.assert_allclose(lazy.scores.loss, held.scores.loss, rtol=1e-4)
        np.testing.assert_allclose(
            *(np.stack(each.table("shap")["values"]) for each in (lazy, held)), atol=1e-4
        )


def test_augmentation_is_seeded_and_drawn_anew_in_each_epoch(study, tmp_path):
    seen = []

    class Watching(nn.Linear):
        def forward(self, x):
            seen.extend(x[:, 0, 0, 0].tolist() * self.training)
            return super().forward(x.flatten(1))

    pair = (tensors(Jittered, slice(200)), tensors(rows=slice(200, None)))
    settings = LEARNS | {"dataset": pair, "model": partial(Watching, 108, 1), "rounds": 2, "local_epochs": 2}
    first = study(**settings)
    count, _ = len(seen), torch.rand(5)
    second = study(**settings, output=tmp_path / "again")
    assert count == 800 and len(set(seen)) > 790 and seen[:count] == seen[count:]
    assert first.scores.equals(second.scores) and not first.summary["warnings"]
    assert first.table("predictions").row_id.tolist() == list(range(200, 300))


def test_augmented_test_rows_get_a_warning(quick):
    assert (
        "test rows are scored and explained as augmented"
        in prepare(quick(dataset=tensors(Jittered))).warnings[0]
    )


def test_torchvision_by_target(tmp_path):
    transforms = (
        "[{_target_:torchvision.transforms.RandomHorizontalFlip},{_target_:torchvision.transforms.ToTensor}]"
    )
    words = [
        *("dataset._target_=torchvision.datasets.FakeData", "+dataset.size=24", "+dataset.num_classes=3"),
        "+dataset.image_size=[3,32,32]",
        f"+dataset.transform={{_target_:torchvision.transforms.Compose,transforms:{transforms}}}",
        *("model._target_=torchvision.models.squeezenet1_1", "+model.num_classes=3"),
        *f"rounds=1 clients=2 folds=1 central_epochs=0 explain=none report=false output={tmp_path}".split(),
    ]
    run = fedsim.run(fedsim.compose(words))
    assert run.summary["data"]["image_shape"] == [32, 32] and np.isfinite(run.scores.loss).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": Arrays(TOKENS, Y, scale=False), "model": partial(embedded, 19)}, "token 19.* 0 to 18"),
        ({"dataset": Arrays(TOKENS - 1, Y, scale=False), "model": embedded}, "token -1"),
        ({"dataset": Arrays(TOKENS, Y, scale=False), "model": "logistic"}, "cannot take int64 rows"),
        ({"dataset": Arrays(TOKENS, Y, scale=False), "model": embedded, "warmup": 1}, "warmup needs"),
        (
            {"dataset": Arrays(IMAGES, Y, scale=False), "model": partial(nn.Linear, 5, 1)},
            r"shape \(3, 6, 6\)",
        ),
        ({"dataset": Arrays(np.where(Y == 1, np.nan, 0)[:, None], Y, scale=False)}, "NaN"),
        (
            {"dataset": [(torch.zeros(2 + place // 9), place % 2) for place in range(10)]},
            r"Item 9 .* shape \(3,\)",
        ),
        ({"dataset": TensorDataset(torch.zeros(10, 2))}, "not a pair"),
        (
            {"model": lambda: nn.Sequential(nn.Linear(30, 1), nn.Sigmoid(), nn.Flatten(0))},
            "ends in a Sigmoid",
        ),
    ],
)
def test_a_mistake_is_named_before_training(quick, settings, message):
    with pytest.raises(FedsimError, match=message):
        prepare(quick(**settings))


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.Sigmoid()])
def test_a_model_that_ends_in_probabilities_is_refused(quick, ending):
    with pytest.raises(FedsimError, match=f"Remove the {type(ending).__name__}"):
        prepare(quick(model=lambda: nn.Sequential(nn.Linear(30, 2), ending)))


@pytest.mark.parametrize(
    ("model", "privacy"),
    [("centred_logistic", Privacy()), ("glm", Privacy(epsilon=5)), ("trees", Privacy(epsilon=5))],
)
def test_a_model_that_centres_refuses_rows_that_stay_unscaled(quick, model, privacy):
    data = Arrays(TOKENS[:, :3].astype(float), Y, scale=False)
    with pytest.raises(FedsimError, match="without scale=False, or take model=logistic"):
        prepare(quick(dataset=data, model=model, privacy=privacy))


def test_an_embedded_feature_gets_its_warning(quick):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.ward, self.last = nn.Embedding(20, 2), nn.Linear(1, 2)

        def forward(self, x):
            return self.ward(x[:, 0].long()) + self.last(x[:, 1:2])

    data = Arrays(TOKENS[:, :3].astype(float), Y, scale=False, features=["ward", "age", "unused"])
    [blind] = prepare(quick(dataset=data, model=Mixed, explain=FEW)).warnings
    assert "uses 'ward' through an embedding" in blind


@pytest.mark.parametrize("privacy", [Privacy(), Privacy(epsilon=5), Privacy(epsilon=5, unit="client")])
def test_a_frozen_batch_norm_keeps_its_statistics(study, privacy):
    def frozen():
        backbone = nn.Sequential(nn.Linear(30, 8), nn.BatchNorm1d(8)).requires_grad_(False)
        backbone[1].running_mean.fill_(0.3)
        return nn.Sequential(backbone, nn.Linear(8, 1))

    run = study(model=frozen, privacy=privacy, central_epochs=1)
    for name in ("MF", "MC"):
        layer = run.model(name=name, factory=frozen)[0][1]
        assert layer.running_mean.eq(0.3).all() and layer.running_var.eq(1).all()
