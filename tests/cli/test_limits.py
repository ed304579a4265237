import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import fedsim
from fedsim.__main__ import main

TOO_MUCH = {
    "-m seed=range(1000000000)": "limit of 10,000 runs",
    "-m seed=shuffle(range(1000000000))": "limit of 10,000 runs",
    "-m threshold=range(0.1,0.9,1e-12)": "limit of 10,000 runs",
    "-m seed=range(1000) rounds=range(1,1000) folds=range(1,1000)": "limit of 10,000 runs",
    "rounds=1000000000": "rounds is 1,000,000,000, which is above the limit of 100,000",
    "local_epochs=1000000000": "limit of 100,000",
    "central_epochs=1000000000": "limit of 100,000",
    "warmup=1000000000": "limit of 100,000",
    "model.hidden=[100000,100000]": "limit of 100,000,000",
    "model=mlp model.hidden=[1000000000]": "limit of 100,000,000",
    f"model=mlp model.hidden=[{'4,' * 100}4]": "101 layers, which is above the limit of 100",
    "folds=1000000000": "folds is 1,000,000,000, which is above the limit of 1,000",
    "explain.samples=1000000000": "limit of 1,000,000",
    "explain.seeds=1000000000": "limit of 100",
}
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, resource.getrlimit(resource.RLIMIT_AS)[1]))
from fedsim.__main__ import main
print(*(main(words.split()) for words in sys.argv[1:]), "torch" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_what_is_above_a_limit_is_refused_under_a_cap_before_torch_loads(tmp_path):
    command, environment = (
        [sys.executable, "-c", CAPPED, *TOO_MUCH],
        os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["2"] * len(TOO_MUCH) + ["False"], done.stderr
    for message, line in zip(TOO_MUCH.values(), done.stderr.splitlines(), strict=True):
        assert message in line


def test_a_models_inputs_count_towards_its_size(tmp_path, capsys):
    assert main(["model.hidden=[10000000]", f"output={tmp_path}"]) == 2
    assert "320,000,001 weights" in capsys.readouterr().err


def test_the_limits_themselves_are_allowed():
    experiment = fedsim.compose(["rounds=100000", "explain.samples=1000000", "explain.seeds=100"])
    assert (experiment.rounds, experiment.explain.samples) == (100_000, 1_000_000)


@pytest.mark.parametrize("library", [np, torch])
def test_a_lack_of_memory_gets_a_message(study, library):
    with pytest.raises(fedsim.FedsimError, match="more memory than is free"):
        study(model=lambda: library.empty(2**57))
