"""A study at four sites on loopback: fedsim's warm sites beside stock SuperNodes, and the heart rehearsal."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
from engine_job import BATCH, FEATURES, HIDDEN, RATE, rows_of

from fedsim.data.cache import data_folder

SITES, ROUNDS = 4, 5
HEART_KEYS = ["dataset.target=num", "dataset.missing={chol:[0]}", "dataset.positive=[1,2,3,4]"]
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
APP = """\
[project]
name = "stock"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedsim"

[tool.flwr.app.components]
serverapp = "stock_app:server"
clientapp = "stock_app:client"
"""


def write_sites(folder):
    """A hundred rows each, of the job in engine_job.py."""
    for site in range(SITES):
        x, y = (
            np.concatenate(each) for each in zip(*map(rows_of, range(4 * site, 4 * site + 4)), strict=True)
        )
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(folder / f"site{site}.csv", index=False)
    assert x.shape[1] == FEATURES
    return sorted(folder.glob("site*.csv"))


def rehearse(folder, *words):
    """Seconds, and the most megabytes that one site's process held."""
    command = [sys.executable, "-m", "fedsim.hub", "rehearse", *map(str, words)]
    start, most = time.perf_counter(), 0
    with (folder / "log").open("w") as log:
        hub = psutil.Popen(
            command, cwd=folder, env=os.environ | {"TMPDIR": str(folder)}, stdout=log, stderr=log
        )
        while hub.poll() is None:
            with suppress(psutil.Error):
                starters = [own for own in hub.children() if "fedsim.sites.site.rehearsed" in own.cmdline()]
                sites = [each for starter in starters for each in starter.children()]
                most = max([most, *(each.memory_info().rss for each in sites)])
            time.sleep(0.2)
    if hub.returncode:
        raise RuntimeError((folder / "log").read_text())
    return time.perf_counter() - start, most / 1e6


def warm_rounds(folder, files):
    """From the log of one site. Like a SuperNode, a rehearsed site does not wait for the disk."""
    settings = (
        f"model=mlp model.hidden=[{HIDDEN}] optimizer.name=sgd optimizer.lr={RATE} local_epochs=1 folds=1"
    )
    words = ["dataset.target=y", *settings.split(), f"optimizer.batch_size={BATCH}"]
    rehearse(folder, *files, *words, "--sites", folder / "kept")
    times = {}
    for entry in map(json.loads, (folder / "kept" / "0-site0" / "log.jsonl").read_text().splitlines()):
        if entry["step"] == "train" and entry["place"][0]:
            times.setdefault(entry["place"][0], pd.Timestamp(entry["time"]).timestamp())
    return np.diff(list(times.values()))[1:].tolist()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stock_rounds(folder, files):
    """Without TLS and keys, which only favours them."""
    app, port, marks = folder / "app", free_port(), folder / "marks"
    app.mkdir()
    (app / "pyproject.toml").write_text(APP)
    (app / "stock_app.py").write_text(Path(__file__).with_name("stock_app.py").read_text())
    job = {"marks": str(marks), "sites": SITES, "rounds": ROUNDS, "shape": [FEATURES, HIDDEN, BATCH, RATE]}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with ExitStack() as stack:

        def start(home, *command):
            (folder / home).mkdir(exist_ok=True)
            own = {"FLWR_HOME": str(folder / home), "PATH": path, "STOCK_JOB": json.dumps(job)}
            log = stack.enter_context((folder / home / "log").open("w"))
            process = subprocess.Popen(command, env=os.environ | OFFLINE | own, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        start("link", "flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(port))
        for file in files:
            address = ["--superlink", f"127.0.0.1:{port}", "--host", "127.0.0.1", "--port", str(free_port())]
            start(file.stem, "flower-supernode", "--insecure", *address, "--node-config", f"file='{file}'")
        time.sleep(15)
        (folder / "cli").mkdir()
        link = (
            f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        )
        (folder / "cli" / "config.toml").write_text(link)
        start("cli", "flwr", "run", str(app), "own", "--stream").wait(900)
        if not marks.exists():
            raise RuntimeError((folder / "cli" / "log").read_text())
    return np.diff(json.loads(marks.read_text()))[1:].tolist()


def measure():
    with TemporaryDirectory() as name:
        files = write_sites(folder := Path(name))
        return {"fedsim": warm_rounds(folder, files), "stock SuperNodes": stock_rounds(folder, files)}


def write_hospitals(folder):
    """It needs heart/heart_disease_uci.csv in the data folder; docs/heart.md says where that comes from."""
    rows = pd.read_csv(data_folder() / "heart" / "heart_disease_uci.csv", dtype=str, keep_default_na=False)
    for site, own in rows.groupby("dataset"):
        own.to_csv(folder / f"{site}.csv", index=False)
    return sorted(folder.glob("*.csv"))


def heart():
    yield "The heart hospitals, rehearsed with", "Seconds", "A site's peak MB"
    for words in (
        "model=glm",
        "model=auto",
        "model=trees",
        "privacy.epsilon=3",
        "privacy.epsilon=3 privacy.trust=secagg",
    ):
        with TemporaryDirectory() as name:
            given = [*write_hospitals(Path(name)), *HEART_KEYS, *words.split()]
            seconds, megabytes = rehearse(Path(name), *given)
        yield f"`{words}`", f"{seconds:.0f}", f"{megabytes:,.0f}"
