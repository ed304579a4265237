"""Every key says which results it decides and what it means at real sites, and both hold."""

from dataclasses import fields, replace

import numpy as np
import pytest

import fedsim
from fedsim import Explain, Optimizer, Privacy, Table
from fedsim.errors import SettingsError
from fedsim.keys import Agreed, Decides, Only, Place, facts_of
from fedsim.sites.hub.limits import refuse_at_sites
from fedsim.sites.study_file import plain_settings
from fedsim.store.records import read_weights

GROUPS = {"optimizer": Optimizer, "privacy": Privacy, "explain": Explain}
FACTS = {name: facts for name, facts in facts_of(fedsim.Experiment).items() if name not in GROUPS}
FACTS |= {f"{group}.{name}": facts for group in GROUPS for name, facts in facts_of(GROUPS[group]).items()}


def watch(model, rows, request, generator):
    return None


OTHER_VALUES = {
    **{"dataset": "digits", "partition": "nonuni", "model": "logistic", "personal": "finetune"},
    **{"strategy": "flwr.server.strategy.FedMedian", "attack": "noise", "compression": "topk"},
    **{"hooks": [watch], "clients": 3, "participation": 0.5, "sampling": "random", "dropout": 0.25},
    **{"stragglers": 0.5, "rounds": 2, "local_epochs": 3, "central_epochs": 3, "folds": 2, "split": "time"},
    **{"metric": "loss", "threshold": 0.3, "patience": 1, "stop_on": "test", "validation": 0.2},
    **{"target_score": 0.9, "on_round": print, "balance_classes": True, "alone": True, "start": "weights"},
    **{"warmup": 1, "seed": 1, "engine": "ray", "ray_address": "auto", "device": "cuda", "fast": False},
    **{"report": True, "workers": 1, "output": "elsewhere", "table_one": True},
    **{"optimizer.name": "sgd", "optimizer.lr": 0.02, "optimizer.batch_size": 50, "optimizer.momentum": 0.3},
    **{"optimizer.weight_decay": 0.1, "optimizer.decay": 0.5, "optimizer.keep_state": False},
    **{"privacy.mechanism": "laplace", "privacy.epsilon": 7, "privacy.noise_multiplier": 2},
    **{"privacy.delta": 1e-6, "privacy.clip": 0.3, "privacy.quantile": 0.4, "privacy.unit": "client"},
    **{"privacy.neighbours": "zero_out", "privacy.trust": "central", "privacy.colluding": 1},
    **{"privacy.half_weight": 9, "privacy.accounting": "basic", "privacy.preprocessing": "exact"},
    **{"privacy.noise_source": "seed", "privacy.audit": True},
    **{"explain.method": "mine.explainer", "explain.samples": 7, "explain.background": 7, "explain.rows": 7},
    **{"explain.floors": True, "explain.seeds": 2, "explain.every": 1, "explain.mend": True},
    **{"explain.private_importance": True, "explain.show_rows": True, "explain.faithfulness": True},
}
UNTRAINED = ("engine", "ray_address", "privacy.audit", "explain.")
"""These need a cluster, or act only once the models are trained."""
SHORT_OF_ALL = [
    key
    for key, facts in FACTS.items()
    if facts.decides not in (Decides.ALL_MODELS, Decides.BASELINE) and not key.startswith(UNTRAINED)
]


def changed(experiment, key):
    group, _, name = key.rpartition(".")
    if not group:
        both = {"engine": "ray"} if key == "ray_address" else {}
        return replace(experiment, **{key: OTHER_VALUES[key]}, **both)
    return replace(experiment, **{group: replace(getattr(experiment, group), **{name: OTHER_VALUES[key]})})


def test_every_key_has_its_facts_and_is_tried_here():
    assert OTHER_VALUES.keys() == FACTS.keys()
    assert facts_of(Table).keys() == {each.name for each in fields(Table)}


@pytest.mark.parametrize("key", FACTS)
def test_at_real_sites_a_key_is_in_the_study_file_or_refused_or_has_a_place(key):
    usual, rule = fedsim.Experiment(), FACTS[key].at_sites
    other = changed(usual, key)
    if isinstance(rule, Only) or (isinstance(rule, Agreed) and rule.allowed):
        with pytest.raises(SettingsError, match=rule.reason[:20]):
            refuse_at_sites(other, {})
    elif isinstance(rule, Agreed):
        assert plain_settings(other) != plain_settings(usual)
    else:  # The draft holds `clients` against the sites, and reads the `dataset` keys.
        assert key in ("dataset", "clients") or (rule, FACTS[key].decides) == (Place.HUB, Decides.NOTHING)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    short = {"folds": 1, "rounds": 1, "central_epochs": 2, "explain": None, "report": False}
    return fedsim.Experiment(**short, model="mlp", output=tmp_path_factory.mktemp("keys"))


def weights(run, name):
    return np.concatenate([*read_weights(run.folder / f"models/fold0-{name}.safetensors").values()], None)


@pytest.mark.parametrize("key", SHORT_OF_ALL)
def test_a_key_changes_no_model_that_it_is_said_not_to_decide(usual, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if key.startswith("privacy."):
        usual = replace(usual, privacy=Privacy(epsilon=3))
    ours, theirs = fedsim.run(usual), fedsim.run(replace(changed(usual, key), output=tmp_path))
    np.testing.assert_array_equal(weights(ours, "MC"), weights(theirs, "MC"))
    if FACTS[key].decides == Decides.NOTHING:
        assert ours.summary["id"] == theirs.summary["id"]
        np.testing.assert_array_equal(weights(ours, "MF"), weights(theirs, "MF"))


def test_a_sweep_shares_no_central_model_with_a_partition_that_leaves_rows_out(usual, tmp_path):
    usual = replace(usual, dataset="digits", output=tmp_path / "sweep")
    two_classes_each = {"num_partitions": 2, "partition_by": "label", "num_classes_per_partition": 2}
    partition = fedsim.Plugin("flwr_datasets.partitioner.PathologicalPartitioner", **two_classes_each)
    fewer = replace(usual, partition=partition)
    _, in_sweep = fedsim.run_all([usual, fewer])
    by_itself = fedsim.run(replace(fewer, output=tmp_path / "alone"))
    assert any("to no client" in warning for warning in by_itself.summary["warnings"])
    np.testing.assert_array_equal(weights(in_sweep, "MC"), weights(by_itself, "MC"))
