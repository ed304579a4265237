"""Stored runs with planted answers: copies of small real runs, with values edited in their files.

Every file, column and key comes from `fedsim.run`. Planting one that it did not write is an error.
"""

import functools
import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, f1_score, log_loss

import fedsim
from fedsim.store.files import read_json, read_table, write_json, write_table

ROUNDS = 4


@pytest.fixture(scope="session")
def real_run(tmp_path_factory):
    """Runs each small study once. `test` is the even rows, where there is one split."""
    output = tmp_path_factory.mktemp("real")

    @functools.cache
    def run(labels, sites, features, folds, private, audit, **settings):
        x = np.random.default_rng(0).normal(size=(len(labels), len(features)))
        test = np.arange(len(labels)) % 2 == 0 if folds == 1 else None
        experiment = fedsim.Experiment(
            dataset=fedsim.Arrays(x, labels, sites, test=test, features=features),
            model="logistic",
            optimizer=fedsim.Optimizer(name="sgd", lr=0.1, batch_size=None, momentum=0, weight_decay=0),
            privacy=fedsim.Privacy(epsilon=1, clip=1, audit=audit) if private else fedsim.Privacy(),
            local_epochs=2,
            folds=folds,
            patience=None,
            balance_classes=False,
            fast=False,
            report=False,
            workers=1,
            output=output,
            **{"rounds": ROUNDS, "explain": None, "metric": "accuracy", **settings},
        )
        return fedsim.run(experiment).folder

    return run


def _plant(path, lines, on=()):
    """Overwrite the columns of `lines` in the stored lines that they match `on`, and drop the other lines.

    With nothing to match on, each planted line takes its other columns from the first stored one.
    """
    real = read_table(path)
    assert set(lines) <= set(real), f"{path.name} has no column {set(lines) - set(real)}"
    rest = real.drop(columns=[column for column in lines if column not in on])
    table = rest.merge(lines, on=list(on)) if on else rest.head(1).merge(lines, how="cross")
    assert len(table) or lines.empty, f"No line of {path.name} matches"
    write_table(path, table[real.columns])


@pytest.fixture(scope="session")
def plant():
    return _plant


def _edit(content, changes):
    """Keys are dotted, as on the command line. Only a plug-in's arguments may be new."""
    for key, value in changes.items():
        *parents, name = key.split(".")
        place = functools.reduce(dict.__getitem__, parents, content)
        if isinstance(place.get(name), dict) and "arguments" in place[name]:
            place[name]["name"] = value
        elif "arguments" in place:
            place["arguments"][name] = value
        else:
            assert name in place, f"A run stores no {key}"
            place[name] = value


def _edit_file(path, changes):
    content = json.loads(path.read_text("utf-8"))
    _edit(content, changes)
    write_json(path, content)


def _answers(labels, classes, accuracy, source):
    """Probabilities that are right for the share `accuracy` of the rows."""
    right = source.permutation(len(labels)) < round(accuracy * len(labels))
    logits = source.random((len(labels), classes))
    logits[np.arange(len(labels)), np.where(right, labels, (labels + 1) % classes)] += 1.5
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def _plant_accuracy(folder, accuracy, classes, source):
    """Predictions with each model's accuracy, their scores, and a history that leads up to those."""
    predictions, scores, history = [], [], []
    for (fold, model), rows in read_table(folder / "predictions.parquet").groupby(["fold", "model"]):
        truth = rows["label"].to_numpy()
        answers = _answers(truth, classes, accuracy[model], source)
        predictions.append(rows.assign(probabilities=list(answers)))
        final = {
            "accuracy": accuracy_score(truth, answers.argmax(axis=1)),
            "f1_macro": f1_score(truth, answers.argmax(axis=1), average="macro"),
            "loss": log_loss(truth, answers, labels=range(classes)),
        }
        key = {"fold": fold, "model": model}
        scores.append(key | final)
        path = {name: value * np.array([0.6, 0.8, 1.02, 1]) for name, value in final.items()}
        traffic = {"round": np.arange(ROUNDS) + 1, "bytes_up": 1000, "bytes_down": 500}
        history.append(pd.DataFrame(key | path | traffic))
    _plant(folder / "predictions.parquet", pd.concat(predictions), ["fold", "model", "row_id"])
    _plant(folder / "scores.csv", pd.DataFrame(scores), ["fold", "model"])
    _plant(folder / "history.csv", pd.concat(history), ["fold", "model", "round"])


@pytest.fixture
def stored(real_run, tmp_path):
    """Copies a run. `accuracy` is by model; `chosen` holds the user's settings, and `recipe` a recipe's.

    `summary` and `privacy` edit those files, `tables` plants lines, and further keywords go to the real run.
    """
    numbers = itertools.count()

    def store(
        chosen=None,
        *,
        recipe=None,
        accuracy=0.9,
        seed=0,
        folds=1,
        rows=400,
        features=("a", "b"),
        classes=("no", "yes"),
        clients=("north", "south"),
        labels=None,
        owners=None,
        audit=False,
        summary=None,
        privacy=None,
        tables=None,
        **settings,
    ):
        number, chosen, ids = next(numbers), chosen or {}, np.arange(rows)
        accuracy = accuracy if isinstance(accuracy, dict) else {"MF": accuracy}
        labels = ids // 10 % len(classes) if labels is None else labels
        owners = np.random.default_rng(0).permutation(rows) % len(clients) if owners is None else owners
        epsilon = chosen.get("privacy.epsilon")
        real = real_run(
            tuple(classes[label] for label in labels),
            tuple(clients[owner] for owner in owners),
            features,
            folds,
            private=epsilon is not None,
            audit=audit,
            alone="alone" in accuracy,
            central_epochs=ROUNDS * ("MC" in accuracy),
            **settings,
        )
        folder = shutil.copytree(real, tmp_path / "runs" / f"run-{number}")
        unchecked = {
            key: each for key, each in read_json(folder / "summary.json").items() if key != "checksums"
        }
        write_json(folder / "summary.json", unchecked)
        _plant_accuracy(folder, accuracy, len(classes), np.random.default_rng(number))
        for name, lines in (tables or {}).items():
            _plant(folder / name, lines)
        changed = {"partition": "uni", "seed": seed, **(recipe or {}), **chosen}
        _edit_file(
            folder / "summary.json",
            {
                **{f"settings.{key}": value for key, value in changed.items()},
                "chosen": list(chosen),
                "created": f"2026-01-01T00:00:{number:02}+00:00",
                **(summary or {}),
            },
        )
        spent = dict.fromkeys(["epsilon_requested", "epsilon_spent"], epsilon) if epsilon else {}
        _edit_file(folder / "privacy.json", spent | (privacy or {}))
        return fedsim.load(folder)

    return store
