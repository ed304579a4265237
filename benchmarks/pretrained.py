"""Private fine-tuning beside a plain Opacus loop, in CPU seconds on one thread.

It needs timm, transformers and peft, and takes both models from the Hugging Face hub by name.
"""

import os
import tempfile
import time
import warnings

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torchvision.datasets import FashionMNIST

import fedsim
from fedsim.data.cache import data_folder
from fedsim.models.family import ModelSpec
from fedsim.models.neural.build import build_model, mark_frozen, weights_of
from fedsim.models.neural.frozen import frozen_names
from fedsim.models.neural.model import NeuralModel
from fedsim.privacy.steps import PrivateSgd
from fedsim.tasks.classification import Classification
from fedsim.types import Rows

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
warnings.filterwarnings("ignore", "Full backward hook")

CLIP, MULTIPLIER = 1.0, 2.0
TEXTS, TOKENS, STEPS = 32, 32, 2
IMAGES, SIDE, CLIENTS, ROUNDS, RATE = 2000, 64, 4, 20, 0.5


def distilbert_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"]))


def frozen_resnet():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).requires_grad_(False)
    model.fc.requires_grad_(True)
    return model


def _seconds(function) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def _private(optimizer, rows: int) -> DPOptimizer:
    return DPOptimizer(optimizer, noise_multiplier=MULTIPLIER, max_grad_norm=CLIP, expected_batch_size=rows)


def measure_lora(repeats: int = 4) -> dict[str, list[float]]:
    """Seconds for one private AdamW step on 32 texts of 32 tokens. A first turn is left out."""
    torch.set_num_threads(1)
    generator, task = np.random.default_rng(0), Classification(("no", "yes"))
    x, y = generator.integers(1000, 30_000, (TEXTS, TOKENS)), generator.integers(2, size=TEXTS)
    module = build_model(fedsim.Plugin(distilbert_with_lora), (TOKENS,), task, generator, "int64")
    mark_frozen(module, frozen_names(module))
    optimizer = fedsim.Optimizer(
        name="adamw", lr=1e-3, batch_size=None, momentum=0, weight_decay=0.01, decay=1
    )
    sgd = PrivateSgd("gaussian", CLIP, MULTIPLIER * CLIP, batch_size=None)
    model = NeuralModel(module, ModelSpec(task, (TOKENS,), dtype="int64"))
    trainer, weights = model.trainer(optimizer, sgd), weights_of(module)

    def with_fedsim():
        rows = Rows(x, y, np.arange(TEXTS))
        trainer.fit(weights, {}, rows, generator.spawn(STEPS), turn=0, class_weights=None)

    peer = GradSampleModule(distilbert_with_lora().train())
    trained = [weight for weight in peer.parameters() if weight.requires_grad]
    private = _private(torch.optim.AdamW(trained, lr=1e-3), TEXTS)

    def with_opacus():
        tokens = torch.from_numpy(x)
        for _ in range(STEPS):
            private.zero_grad()
            logits = peer(tokens, attention_mask=torch.ones_like(tokens)).logits
            nn.functional.cross_entropy(logits, torch.from_numpy(y)).backward()
            private.step()

    turns = [(_seconds(with_fedsim) / STEPS, _seconds(with_opacus) / STEPS) for _ in range(repeats + 1)]
    return dict(zip(("fedsim", "opacus"), map(list, zip(*turns[1:], strict=True)), strict=True))


def _images() -> tuple[torch.Tensor, torch.Tensor]:
    """Enlarge the first images of Fashion-MNIST, and give them three channels."""
    data = FashionMNIST(data_folder(), train=False, download=True)
    x = nn.functional.interpolate(data.data[:IMAGES, None] / 255, SIDE, mode="bilinear")
    return ((x - 0.45) / 0.225).repeat(1, 3, 1, 1), data.targets[:IMAGES]


def _fedsim_rounds(x: torch.Tensor, y: torch.Tensor, rounds: int = ROUNDS) -> None:
    with tempfile.TemporaryDirectory() as output:
        experiment = fedsim.Experiment(
            dataset=fedsim.Arrays(x.numpy(), y.numpy(), scale=False),
            model=frozen_resnet,
            privacy=fedsim.Privacy(noise_multiplier=MULTIPLIER, clip=CLIP, neighbours="zero_out"),
            optimizer=fedsim.Optimizer(name="sgd", lr=RATE, batch_size=None, momentum=0),
            **{"clients": CLIENTS, "rounds": rounds, "local_epochs": 1, "central_epochs": 0, "folds": 1},
            **{"explain": None, "report": False, "workers": 1, "output": output},
        )
        print("fedsim's accuracy", fedsim.run(experiment).scores.accuracy.item())


def _opacus_rounds(x: torch.Tensor, y: torch.Tensor) -> None:
    """In each round every client takes one step on all its rows, and the mean model is scored."""
    model, trained = frozen_resnet().eval(), IMAGES * 4 // 5
    head = GradSampleModule(model.fc).train()
    private = _private(torch.optim.SGD(head.parameters(), lr=RATE), trained // CLIENTS)
    shared = nn.utils.parameters_to_vector(head.parameters()).detach()
    for _ in range(ROUNDS):
        updates = []
        for rows in torch.arange(trained).chunk(CLIENTS):
            nn.utils.vector_to_parameters(shared.clone(), head.parameters())
            for part in (parts := rows.split(50)):
                nn.functional.cross_entropy(model(x[part]), y[part]).backward()
                private.signal_skip_step(part is not parts[-1])
                private.step()
                private.zero_grad()
            updates.append(nn.utils.parameters_to_vector(head.parameters()).detach())
        shared = torch.stack(updates).mean(0)
        nn.utils.vector_to_parameters(shared.clone(), head.parameters())
        with torch.no_grad():
            predicted = torch.cat([model(part) for part in x[trained:].split(50)]).argmax(1)
    print("Opacus's accuracy", (predicted == y[trained:]).float().mean().item())


def measure_frozen() -> dict[str, list[float]]:
    """Seconds for 20 private rounds, with the loading of the model and all of fedsim's checks and files."""
    torch.set_num_threads(1)
    x, y = _images()
    _fedsim_rounds(x[:100], y[:100], 1)  # It imports, and may download and compile.
    return {
        "fedsim": [_seconds(lambda: _fedsim_rounds(x, y))],
        "opacus": [_seconds(lambda: _opacus_rounds(x, y))],
    }
