"""Stored runs with planted answers, written without training anything."""

import itertools
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, f1_score, log_loss

from fedsim import Optimizer, Privacy
from fedsim.results import Run
from fedsim.store.files import write_json, write_table

ROUNDS = 4


def _settings(seed, folds, alone, clients, changes):
    settings = {
        "dataset": {"name": "table", "arguments": {}},
        "partition": {"name": "uni", "arguments": {}},
        "model": {"name": "mlp", "arguments": {}},
        "strategy": {"name": "FedAvg", "arguments": {}},
        "optimizer": asdict(Optimizer(name="sgd", lr=0.1, batch_size=None)),
        "privacy": asdict(Privacy(mechanism="gaussian" if "privacy.epsilon" in changes else "none", clip=1)),
        "explain": None,
        "clients": clients,
        "rounds": ROUNDS,
        "folds": folds,
        "patience": None,
        "stop_on": "validation",
        "alone": alone,
        "seed": seed,
    }
    for key, value in changes.items():
        group, _, name = key.partition(".")
        if not isinstance(settings.get(group), dict):
            settings[group] = value
        else:
            (settings[group].get("arguments", settings[group]) if name else settings[group])[
                name or "name"
            ] = value
    return settings


def _privacy(settings, folds, clients):
    privacy = settings["privacy"]
    epsilon = privacy["epsilon"] or "inf"
    return {
        **{key: privacy[key] for key in ("mechanism", "unit", "trust", "delta", "clip", "accounting")},
        "neighbouring": "replace-one",
        "epsilon_requested": epsilon,
        "epsilon_spent": epsilon,
        "noise_multiplier": 1.5,
        "statement": ["Each row is protected."],
        "not_covered": ["Test scores are exact."],
        "group": None,
        "ledger": [
            {"fold": fold, "client": client, "turns": ROUNDS, "epsilon": epsilon}
            for fold, client in itertools.product(range(folds), range(clients))
        ],
    }


def _answers(labels, classes, accuracy, source):
    """Probabilities that are right for the share `accuracy` of the rows."""
    right = source.permutation(len(labels)) < round(accuracy * len(labels))
    logits = source.random((len(labels), classes))
    logits[np.arange(len(labels)), np.where(right, labels, (labels + 1) % classes)] += 1.5
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


@pytest.fixture
def stored(tmp_path):
    """Writes a run. `accuracy` is by model; `chosen` holds the user's settings, and `recipe` a recipe's."""
    numbers = itertools.count()

    def store(
        chosen=None,
        *,
        recipe=None,
        accuracy=0.9,
        seed=0,
        folds=1,
        rows=400,
        classes=("no", "yes"),
        clients=("north", "south"),
        labels=None,
        owners=None,
        summary=None,
        privacy=None,
        tables=None,
    ):
        number = next(numbers)
        source = np.random.default_rng(number)
        accuracy = accuracy if isinstance(accuracy, dict) else {"MF": accuracy}
        ids = np.arange(rows)
        labels = ids // 10 % len(classes) if labels is None else labels
        owners = source.permutation(rows) % len(clients) if owners is None else owners
        found = {"assignments.parquet": [], "predictions.parquet": [], "scores.csv": [], "history.csv": []}
        for fold in range(folds):
            test = ids % (folds if folds > 1 else 2) == fold
            place = {"fold": fold, "row_id": ids, "client": owners, "label": labels}
            found["assignments.parquet"].append(
                pd.DataFrame({**place, "split": np.where(test, "test", "train")})
            )
            for model, share in accuracy.items():
                truth, answers = labels[test], _answers(labels[test], len(classes), share, source)
                key = {"fold": fold, "model": model}
                lines = pd.DataFrame(
                    {**key, "row_id": ids[test], "label": truth, "probabilities": list(answers)}
                )
                found["predictions.parquet"].append(lines)
                scores = {
                    "accuracy": accuracy_score(truth, answers.argmax(axis=1)),
                    "f1_macro": f1_score(truth, answers.argmax(axis=1), average="macro"),
                    "loss": log_loss(truth, answers, labels=range(len(classes))),
                }
                if model != "alone":
                    found["scores.csv"].append(pd.DataFrame([{**key, **scores}]))
                    path = {name: value * np.array([0.6, 0.8, 1.02, 1]) for name, value in scores.items()}
                    traffic = {"round": np.arange(ROUNDS) + 1, "bytes_up": 1000, "bytes_down": 500}
                    found["history.csv"].append(pd.DataFrame({**key, **path, **traffic}))
        folder = tmp_path / "runs" / f"run-{number}"
        files = {**{name: pd.concat(parts) for name, parts in found.items()}, **(tables or {})}
        for name, table in files.items():
            write_table(folder / name, table)
        settings = _settings(
            seed, folds, "alone" in accuracy, len(clients), {**(recipe or {}), **(chosen or {})}
        )
        data = {"name": settings["dataset"]["name"], "kind": "table", "rows": rows}
        write_json(folder / "privacy.json", {**_privacy(settings, folds, len(clients)), **(privacy or {})})
        write_json(
            folder / "summary.json",
            {
                "format": 1,
                "status": "complete",
                "created": f"2026-01-01T00:00:{number:02}+00:00",
                "code": "c0de",
                "plugin_code": {},
                "features": ["a", "b"],
                "classes": classes,
                "client_names": clients,
                "warnings": [],
                "notices": [],
                "settings": settings,
                "chosen": list(chosen or {}),
                "data": {**data, "file_sha256": None, "reading": []},
                "data_checksum": "da7a",
                "versions": {"fedsim": "0.1.0"},
                "timings": {"total": 3.0, "federated": 2.0},
                "paths": {"federated": "plain"},
                "tables": list(files),
                **(summary or {}),
            },
        )
        return Run(folder)

    return store
