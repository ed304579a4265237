"""Runs the examples of docs/extending.md and the README's strategy, as a user would save and type them."""

import copy
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fedsim
from fedsim.__main__ import main

ROOT = Path(__file__).parents[2]
SHORT = ["folds=1", "rounds=10", "central_epochs=0", "explain=none"]


@pytest.mark.parametrize(("page", "runs"), [("docs/extending.md", 13), ("README.md", 1)])
def test_the_examples_run(tmp_path, monkeypatch, page, runs):
    text = (ROOT / page).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    files = re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", text, re.DOTALL)
    for name, content in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, encoding="utf-8")
    try:
        for command in re.findall(r"```console\n(.*?)\n```", text):
            words = shlex.split(command)
            if words[1] == "-m":
                monkeypatch.setattr(sys, "argv", ["fedsim", *words[3:], *SHORT])
                assert not main()
            else:
                runpy.run_path(words[1])
    finally:
        for name, _ in files:
            sys.modules.pop(Path(name).stem, None)
    stored = [fedsim.load(path.parent) for path in tmp_path.glob("outputs/*/summary.json")]
    assert len(stored) == runs
    assert all(run.scores.accuracy.min() > 0.8 for run in stored)


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    table = text[text.index("| Name | Is |") :]
    assert [name for name in fedsim.__all__ if f"`{name}" not in table or not getattr(fedsim, name)] == []


def small_network(n_features):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(n_features, 6), nn.Tanh(), nn.Linear(6, 2))


def plain_moon(clients, rounds, epochs, mu):
    """Train as Li, He and Song's Algorithm 1 does. A client's first turn has no earlier model to avoid."""
    server, previous, total = small_network(4), {}, sum(len(y) for _, y in clients)
    for _ in range(rounds):
        for number, (x, y) in enumerate(clients):
            model = copy.deepcopy(server)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            for _ in range(epochs):
                loss = nn.functional.cross_entropy(model(x), y)
                if number in previous:
                    near, far = (
                        torch.exp(torch.cosine_similarity(model[:2](x), other[:2](x).detach()) / 0.5)
                        for other in (server, previous[number])
                    )
                    loss = loss - mu * torch.log(near / (near + far)).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            previous[number] = model
        vectors = [nn.utils.parameters_to_vector(model.parameters()).detach() for model in previous.values()]
        mean = sum(len(y) / total * vector for (_, y), vector in zip(clients, vectors, strict=True))
        nn.utils.vector_to_parameters(mean, server.parameters())
    return mean


def test_the_pages_moon_equals_a_plain_implementation(study, tmp_path, monkeypatch):
    [code] = re.findall(
        r"```python\n(# moon.py\n.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S
    )
    assert len(code.splitlines()) < 30
    (tmp_path / "moon.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    x = torch.randn(90, 4, generator=torch.Generator().manual_seed(0))
    y = (x[:, 0] + x[:, 1] > 0).long()
    sgd = fedsim.Optimizer(name="sgd", lr=0.5, batch_size=None, momentum=0, weight_decay=0)
    data = fedsim.Arrays(x, y, sites=x[:, 0] > 0.3, scale=False)
    run = study(dataset=data, model=small_network, strategy="moon.Moon", optimizer=sgd, local_epochs=3)
    del sys.modules["moon"]
    trained = run.table("assignments").query("split == 'train'").groupby("client")["row_id"]
    clients = [(x[rows.tolist()], y[rows.tolist()]) for _, rows in trained]
    ours = nn.utils.parameters_to_vector(run.model(0, factory=small_network).parameters())
    torch.testing.assert_close(ours, plain_moon(clients, 3, 3, mu=1), atol=1e-5, rtol=1e-4)
    assert (ours - plain_moon(clients, 3, 3, mu=0)).abs().max() > 1e-3
