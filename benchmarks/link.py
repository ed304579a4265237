"""The link over slow lines on loopback: the heart study's time, each party's memory, and long waits."""

import io
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from line import Line
from process import python
from sites import HEART_KEYS, free_port, write_hospitals

from fedsim.sites.hub.command import main as hub_command
from fedsim.sites.hub.folder import HubFolder
from fedsim.sites.keys import new_key, public_text
from fedsim.sites.link.gate import ListedSite
from fedsim.sites.link.site_end import SiteEnd
from fedsim.sites.site.command import main as site_command
from fedsim.study.source import fedsim_digest

TEN_MBIT = 10e6 / 8
PRIVATE_GLM = "model=glm privacy.epsilon=3 dataset.features=[age,sex,cp]"
POLICY = 'trust = ["local", "secagg", "none"]\nallow_small_groups = true\n'


class Studied(NamedTuple):
    seconds: float
    requests: int
    hub_megabytes: float
    site_megabytes: float


def call(command, *words):
    """Run a command of the hub or a site in this process, and return what it printed."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        status = command([*map(str, words)])
    if status:
        raise RuntimeError(printed.getvalue())
    return printed.getvalue()


def set_up(folder, port, settings):
    """Make a hub that is dialled at `port`, and four sites that have approved its study."""
    files = write_hospitals(folder)
    names = [file.stem for file in files]
    table_keys = [word for word in settings.split() if word.startswith("dataset.")]
    with chdir(folder):
        call(hub_command, "init", f"127.0.0.1:{port}")
        for name, file in zip(names, files, strict=True):
            call(site_command, "init", name, "fedsim-hub/invitation.json", "--folder", name)
            Path(name, "policy.toml").write_text(POLICY)
            call(site_command, "describe", file, *HEART_KEYS, *table_keys, "--folder", name)
            call(hub_command, "add", f"{name}/card.json")
        descriptions = [f"{name}/description.json" for name in names]
        printed = call(hub_command, "study", *descriptions, *HEART_KEYS, *settings.split())
        roster = [f"--roster={found}" for found in re.findall(r"fingerprint is (\S+)\.", printed)]
        for name, file in zip(names, files, strict=True):
            call(site_command, "approve", "study.json", file, "--folder", name, *roster)
    return [folder / name for name in names]


def peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def study(settings, delay=0.0, rate=float("inf")):
    """Time `hub run`, with its report, beside sites that already serve. Each dials over a line of its own."""
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder, port, processes = Path(name), free_port(), []
        for site in (sites := set_up(folder, port, settings)):
            if delay:
                line, invitation = stack.enter_context(Line(port, delay, rate)), site / "invitation.json"
                invitation.write_text(json.dumps(json.loads(invitation.read_text()) | {"port": line.port}))
            command = [sys.executable, "-m", "fedsim.site", "serve", "--folder", site]
            processes.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE)))
            stack.callback(processes[-1].kill)
        for process in processes:
            process.stderr.readline()  # It is waiting for the hub.
        words = [folder / "study.json", "--folder", folder / "fedsim-hub", f"output={folder / 'outputs'}"]
        hub = python("-m", "fedsim.hub", "run", *words)
        requests = (sites[0] / "log.jsonl").read_text().count("\n")
        return Studied(hub.seconds, requests, hub.megabytes, max(map(peak_megabytes, processes)))


def studies():
    yield "The heart study, with", "Requests", "Seconds on loopback", "50 ms each way and 10 Mbit/s", "Ratio"
    for settings in ("model=glm", PRIVATE_GLM):
        near, far = study(settings), study(settings, 0.05, TEN_MBIT)
        times = (f"{near.seconds:.1f}", f"{far.seconds:.1f}", f"{far.seconds / near.seconds:.2f}")
        yield f"`{settings}`", str(near.requests), *times


def memory():
    """It needs Linux."""
    yield "The heart study, with", "A site's peak MB", "The hub's"
    for settings in ("model=glm", "model=trees", PRIVATE_GLM, "model=mlp"):
        studied = study(settings)
        yield f"`{settings}`", f"{studied.site_megabytes:,.0f}", f"{studied.hub_megabytes:,.0f}"


@contextmanager
def one_site(answer, **line_settings):
    """Yield a function that asks a site over a line, that line, and the requests that the site has taken."""
    key, stop, taken = new_key(), threading.Event(), []

    def counted(request):
        taken.append(len(request))
        return answer(request)

    with TemporaryDirectory() as name, ExitStack() as stack:
        hub = HubFolder.create(Path(name), "127.0.0.1", 0)
        listed = [ListedSite("site", public_text(key.public_key()))]
        end = stack.enter_context(hub.link(listed, ("127.0.0.1", 0)))
        line = stack.enter_context(Line(end.port, **line_settings))
        site = SiteEnd(replace(hub.invitation, port=line.port), key, fedsim_digest())
        threading.Thread(target=site.serve, args=(counted, lambda _: None, stop), daemon=True).start()
        stack.callback(stop.set)
        yield lambda request: end.exchange({0: request}, lambda *_: None)[0], line, taken


def patience():
    """Single exchanges, within the link's own limits."""
    yield "One site", "Seconds", "Requests that it took", "MB that it sent"
    for work, count, answer, line_settings in (
        ("500 small exchanges on loopback", 500, bytes, {}),
        ("200 small exchanges, 50 ms each way", 200, bytes, {"delay": 0.05, "rate": TEN_MBIT}),
        ("A reply of 10 MB at 1 MB/s", 1, lambda _: bytes(10_000_000), {"rate": 1e6}),
        ("A reply of 40 MB at 1 MB/s", 1, lambda _: bytes(40_000_000), {"rate": 1e6}),
        ("A step of 70 s", 1, lambda request: time.sleep(70) or request, {}),
    ):
        with one_site(answer, **line_settings) as (ask, line, taken):
            start = time.perf_counter()
            for _ in range(count):
                ask(bytes(1000))
            yield work, f"{time.perf_counter() - start:.1f}", str(len(taken)), f"{line.up / 1e6:.1f}"
