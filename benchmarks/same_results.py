"""Check that this tree gives the very bits that an earlier commit gives, and opens its run folders whole.

    python benchmarks/same_results.py COMMIT [--keep FOLDER] [--only NAME...]

Both sides run the set-ups below on this machine, since bits differ between processors. Those on published
data need FEDSIM_DATA. With --keep, the earlier commit's runs stay in FOLDER for the next check.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# What says when, and by which code, a run was made.
VARYING = (
    *("id", "created", "timings", "versions", "target", "path", "start"),
    *("code", "plugin_code", "decided_by", "own_checksum"),
)


def set_ups(inputs: Path) -> dict:
    """Between them: every training path, trust model, unit of privacy, kind of data and of explanation."""
    import numpy as np
    import pandas as pd
    import same_results_parts as parts

    import fedsim
    from fedsim import Explain, Optimizer, Plugin, Privacy

    def words(line):
        return vars(fedsim.compose(line.split()))

    patients = ROOT / "examples" / "synthetic_patients.csv"
    sites = fedsim.Table(patients, target="outcome", client_column="hospital")
    frame = pd.read_csv(patients).assign(family=lambda rows: rows.groupby("hospital").cumcount() // 2)
    frame["family"] = frame["hospital"] + frame["family"].astype(str)
    grouped = fedsim.Table(frame, target="outcome", client_column="hospital", group_column="family")
    draws = np.random.default_rng(0)
    x = draws.normal(size=(400, 6))
    three_classes = fedsim.Arrays(x, (x[:, 0] > 0).astype(int) + (x[:, 1] > 0.5))
    images = fedsim.Arrays(draws.integers(256, size=(240, 16, 16), dtype=np.uint8), np.arange(240) % 3)

    few = {"rows": 30, "samples": 20, "background": 20}
    light, full = Explain(**few, floors=False), Explain(**few, floors=True, every=2, mend=True)
    importance = Explain(**few, floors=False, private_importance=True)
    short = {"folds": 1, "rounds": 3, "central_epochs": 2, "explain": light}
    small = {
        "fused": {"folds": 2, "rounds": 4, "partition": "nonuni", "explain": full},
        "stopping": {"rounds": 30, "central_epochs": 30, "patience": 2, "hooks": {"norm": parts.Norm}},
        "dense": {"dataset": "digits", "model": Plugin("mlp", hidden=[300]), "partition": "shards"},
        "cnn": {"dataset": images, "model": "mnist_cnn", "warmup": 1, "strategy": "fedsim.Scaffold"},
        "kernels": {"dataset": images, "model": "femnist_cnn", "participation": 0.5, "dropout": 0.3},
        "autograd": {"dataset": three_classes, "model": parts.Normed, "balance_classes": True},
        "start": {"model": "logistic", "start": inputs / "start.safetensors", "fast": False},
        "table": {"dataset": sites, "folds": 2, "explain": full, "balance_classes": True},
        "shap": {"explain": Explain(method="gradient", rows=5, samples=10, floors=False)},
        "fedprox": {"strategy": Plugin("flwr.server.strategy.FedProx", proximal_mu=0.1)},
        "message_api": {"strategy": "flwr.serverapp.strategy.FedYogi", "dataset": three_classes},
        "qfedavg": {"strategy": "flwr.server.strategy.QFedAvg"},
        "record_local": {
            "dataset": grouped,
            "privacy": Privacy(epsilon=3, audit=True),
            "optimizer": Optimizer(batch_size=32),
            "explain": importance,
        },
        "record_local_rule": {"strategy": fedsim.Scaffold, "privacy": Privacy(epsilon=3), "dropout": 0.2},
        "record_local_cnn": {
            "dataset": images,
            "model": "tanh_cnn",
            "participation": 0.5,
            "privacy": Privacy(mechanism="laplace", accounting="basic"),
        },
        "record_central": {
            "dataset": sites,
            "privacy": Privacy(epsilon=3, trust="central", audit=True),
            "explain": importance,
        },
        "record_central_opacus": {
            "model": parts.layer_normed,
            "privacy": Privacy(epsilon=3, trust="central"),
        },
        "record_secagg": {
            "dataset": sites,
            "privacy": Privacy(epsilon=3, trust="secagg", colluding=1),
            "dropout": 0.2,
        },
        "client_local": {"dataset": sites, "privacy": Privacy(epsilon=30, unit="client", audit=True)},
        "client_central": {
            "clients": 10,
            "participation": 0.3,
            "privacy": Privacy(epsilon=8, unit="client", trust="central"),
            "strategy": Plugin("flwr.server.strategy.FedAvgM", server_momentum=0.5),
            "explain": importance,
        },
        "client_secagg": {"privacy": Privacy(noise_multiplier=0.1, unit="client", trust="secagg")},
        "no_noise": {"privacy": Privacy(epsilon="inf", trust="secagg", preprocessing="exact")},
        "scattering": {
            "dataset": images,
            "model": Plugin("scattering", channels=17),
            "privacy": Privacy(epsilon=5, trust="central"),
            "explain": Explain(rows=2, samples=8, background=4, floors=False),
        },
    }
    chosen = {name: short | settings for name, settings in small.items()}
    if os.environ.get("FEDSIM_DATA"):
        chosen |= {
            "ehms": words("+experiment=ehms_nonuni folds=2 rounds=3 central_epochs=3 explain.rows=50"),
            "mnist": words("+experiment=mnist_dp rounds=3"),
            "femnist": words("+experiment=femnist_dp clients=5 rounds=3"),
        }
    return chosen


def check_out(commit: str, folder: Path) -> Path:
    if not folder.exists():
        archived = subprocess.run(
            ["git", "archive", commit], cwd=ROOT, capture_output=True, check=True
        ).stdout
        with tarfile.open(fileobj=io.BytesIO(archived)) as archive:
            archive.extractall(folder, filter="data")
    return folder


def run_all(folder: Path, only: list[str]) -> None:
    """With whichever fedsim is first on the path. A set-up that has a folder already is left as it is."""
    import numpy as np
    from safetensors.numpy import save_file

    import fedsim

    folder.mkdir(parents=True, exist_ok=True)
    start = {"0.weight": np.full((1, 30), 0.01, np.float32), "0.bias": np.zeros(1, np.float32)}
    save_file(start, folder / "start.safetensors")
    for name, settings in set_ups(folder).items():
        if name in (only or [name]) and not (folder / name).exists():
            run = fedsim.run(fedsim.Experiment(**settings | {"report": False, "output": folder / "running"}))
            run.folder.rename(folder / name)


def settled(value):
    if isinstance(value, dict):
        return {key: settled(item) for key, item in value.items() if key not in VARYING}
    return value


def content(file: Path):
    """A file's values, to the bit."""
    import numpy as np
    import pandas as pd
    from safetensors.numpy import load_file

    if file.suffix == ".json":
        return settled(json.loads(file.read_text(encoding="utf-8")))
    if file.suffix == ".safetensors":
        return {name: (each.dtype, each.shape, each.tobytes()) for name, each in load_file(file).items()}
    if file.suffix == ".parquet":
        table = pd.read_parquet(file)
        return [
            (name, str(column.dtype), [np.asarray(v).tobytes() for v in column])
            for name, column in table.items()
        ]
    return file.read_bytes()


def differences(old: Path, new: Path) -> list[str]:
    old_files, new_files = ({f.relative_to(run) for f in run.rglob("[!.]*.*")} for run in (old, new))
    changed = {file for file in old_files & new_files if content(old / file) != content(new / file)}
    return sorted(map(str, changed | (old_files ^ new_files)))


def open_whole(folder: Path, factory, scratch: Path) -> None:
    """Every table, every model and the report, from a folder that the earlier commit stored."""
    import fedsim
    from fedsim.report.build import write_report

    run = fedsim.load(folder)
    for file in run.summary["tables"]:
        assert len(run.table(file.rpartition(".")[0]).columns), file
    for file in (folder / "models").glob("*.safetensors"):
        fold, name = file.stem.removeprefix("fold").split("-")
        weights = run.model(int(fold), name, factory=factory).state_dict()
        assert {key: each.numpy().tobytes() for key, each in weights.items()} == {
            key: each[2] for key, each in content(file).items()
        }, file
    write_report([run], scratch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--skip-opening", action="store_true")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        kept = (options.keep or scratch).resolve() / options.commit
        check_out(options.commit, kept / "code")
        shutil.rmtree(kept / "runs" / "running", ignore_errors=True)
        program = "import sys, pathlib, same_results as s; s.run_all(pathlib.Path(sys.argv[1]), sys.argv[2:])"
        for code, folder in ((kept / "code", kept / "runs"), (ROOT, scratch / "runs")):
            path = {"PYTHONPATH": os.pathsep.join([str(code), str(ROOT / "benchmarks")])}
            command = [sys.executable, "-c", program, folder, *options.only]
            subprocess.run(command, cwd=code, env=os.environ | path, check=True)

        failed = 0
        for name, settings in set_ups(scratch).items():
            if name in (options.only or [name]):
                found = differences(kept / "runs" / name, scratch / "runs" / name)
                if not options.skip_opening:
                    factory = settings.get("model") if callable(settings.get("model")) else None
                    open_whole(kept / "runs" / name, factory, scratch / "reports" / name)
                print(f"{name}: {'differs in ' + ', '.join(found) if found else 'the same'}", flush=True)
                failed += bool(found)
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main())
