"""The commands, with a real SuperLink and a process for each site, on loopback."""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, chdir, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from flwr.proto import fleet_pb2 as fleet
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.routers.runtime.router import router as runtime_routes
from flwr.superlink.routers.control.router import router as control_routes
from flwr.superlink.routers.fleet.router import router as fleet_routes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

import fedsim
from fedsim.sites.hub.command import main as hub
from fedsim.sites.hub.folder import HubFolder
from fedsim.sites.keys import new_key, public_text
from fedsim.sites.link.gate import SITE_PATHS
from fedsim.sites.link.parcels import connect
from fedsim.sites.link.site_end import SiteEnd
from fedsim.sites.site.command import main as site
from fedsim.sites.site.folder import SiteFolder
from fedsim.sites.study_file import read_study_file
from fedsim.store.records import read_weights

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(fedsim.__file__).parents[1])}


def start(stack, folder, *words):
    log = stack.enter_context((folder / f"{words[0]}.txt").open("a"))
    command = [sys.executable, "-m", f"fedsim.{words[0]}", *words[1:]]
    process = stack.enter_context(
        subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log)
    )
    stack.callback(process.kill)
    return process


def until(holds):
    deadline = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_link(process):
    """By its command, since a library may start a short-lived child of its own."""
    with suppress(psutil.NoSuchProcess):
        return any("superlink" in " ".join(each.cmdline()) for each in psutil.Process(process.pid).children())
    return False


def assert_same_model(ours, theirs):
    first, second = (read_weights(run.folder / "models" / "fold0-MF.safetensors") for run in (ours, theirs))
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])
    assert ours.scores.equals(theirs.scores)


def test_a_rehearsal_gives_the_bits_of_one_process_and_tells_no_cell(consortium, hospitals, keys, tmp_path):
    frames = {name: frame.astype(object) for name, frame in hospitals((200, 150)).items()}
    frames["north"].loc[3, "pain"], frames["south"].loc[4, "age"] = "zqrare", "zqmalformed"
    sites, words = consortium(frames), [*keys("ill"), "model=mlp", "folds=1", "rounds=3", "explain.rows=20"]
    with ExitStack() as stack:
        process = start(stack, tmp_path, "hub", "rehearse", *map(sites.file, frames), *words)
        until(lambda: process.poll() is not None or has_link(process))
        children = psutil.Process(process.pid).children()
        assert process.wait(300) == 0, (tmp_path / "hub.txt").read_text()
    assert len(children) == 3 and not any(each.is_running() for each in children)
    [run] = map(fedsim.load, (tmp_path / "outputs").iterdir())
    assert_same_model(run, sites.run(*words))
    assert {"summary.json", "scores.csv", "report.html", "findings.json"} <= {
        each.name for each in run.folder.iterdir()
    }
    texts = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(b"zqrare" in text or b"zqmalformed" in text for text in texts)


def test_a_killed_site_and_then_a_killed_hub_end_with_the_undisturbed_result(
    consortium, hospitals, keys, tmp_path, capsys
):
    frames, words = (
        hospitals((200, 150)),
        ["privacy.epsilon=4", "privacy.trust=secagg", "model=mlp", "rounds=16", "explain=none"],
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with chdir(tmp_path):
        assert hub(["init", f"127.0.0.1:{port}"]) == 0
        for name, frame in frames.items():
            frame.to_csv(f"{name}.csv", index=False)
            assert site(["init", name, "fedsim-hub/invitation.json", "--folder", name]) == 0
            assert site(["describe", f"{name}.csv", "--folder", name, *keys("ill")]) == 0
            assert hub(["add", f"{name}/card.json"]) == 0
        assert hub(["study", *(f"{name}/description.json" for name in frames), *words]) == 0
        fingerprint = re.findall(r"fingerprint is (\S+)\.", capsys.readouterr().out)
        for name in frames:
            for command in ("check", "approve"):
                assert (
                    site([command, "study.json", f"{name}.csv", "--folder", name, "--roster", *fingerprint])
                    == 0
                )
        assert "What would leave:" in capsys.readouterr().out
        assert hub(["run", "study.json", "--wait", "0.5"]) == 1
        assert "No answer came from north and south within 0.5 s" in capsys.readouterr().err

    def has_answered(server_round):
        log = tmp_path / "north" / "log.jsonl"
        return log.exists() and f'"place": [{server_round}, 1]' in log.read_text()

    with ExitStack() as stack:
        north, _ = (start(stack, tmp_path, "site", "serve", "--folder", name) for name in frames)
        first = start(stack, tmp_path, "hub", "run", "study.json", "report=false")
        until(lambda: has_answered(2))
        assert not [each for each in psutil.Process(north.pid).net_connections() if each.status == "LISTEN"]
        north.kill()
        north.wait()
        start(stack, tmp_path, "site", "serve", "--folder", "north")
        until(lambda: has_answered(6))
        [link] = psutil.Process(first.pid).children()
        first.kill()
        until(lambda: not link.is_running() or link.status() == psutil.STATUS_ZOMBIE)
        assert not has_answered(16)
        assert start(stack, tmp_path, "hub", "run", "study.json", "report=false").wait(300) == 0
    [run] = map(fedsim.load, (tmp_path / "outputs").iterdir())
    # A hub that is never disturbed must ask just the same, and so get the stored replies.
    calm = consortium(frames)
    calm.folders = {
        name: SiteFolder(shutil.copytree(tmp_path / name, calm.root / f"copy of {name}")) for name in frames
    }
    assert_same_model(run, calm.carry_out(read_study_file(tmp_path / "study.json")))
    assert [round(each.epsilon, 1) for each in SiteFolder(tmp_path / "north").ledger().charges()] == [4]


def test_the_link_carries_empty_repeated_and_large_messages_whole(tmp_path):
    folder, key, stop = HubFolder.create(tmp_path / "hub", "127.0.0.1", 0), new_key(), threading.Event()

    def waiting(silent, seconds):
        assert seconds < 180

    with folder.link([public_text(key.public_key())], ("127.0.0.1", 0)) as end, ExitStack() as stack:
        far = SiteEnd("127.0.0.1", end.port, folder.invitation.authority, key, tmp_path / "node")
        serving = threading.Thread(target=far.serve, args=(lambda asked: asked[::-1], print, stop))
        serving.start()
        stack.callback(serving.join)
        stack.callback(stop.set)
        for request in b"", b"ab", b"ab", np.random.default_rng(0).bytes(5_000_000):
            assert end.exchange({0: request}, waiting) == {0: request[::-1]}


def test_without_a_key_nobody_joins_registers_or_submits_through_the_sites_port(tmp_path):
    folder, known, stranger = HubFolder.create(tmp_path / "hub", "127.0.0.1", 0), new_key(), new_key()
    authority = folder.invitation.authority
    with folder.link([public_text(known.public_key())], ("127.0.0.1", 0)) as end:

        def call(method, kind, signer, named):
            client = connect(
                FleetHttpClient,
                "127.0.0.1",
                end.port,
                authority,
                NodeAuthHttpInterceptor(signer, signer.public_key()),
            )
            more = {"heartbeat_interval": 30} if method == "ActivateNode" else {}
            return getattr(client, method)(kind(public_key=public_key_to_bytes(named.public_key()), **more))

        for method, kind, signer, named in [
            ("ActivateNode", fleet.ActivateNodeRequest, stranger, stranger),
            ("ActivateNode", fleet.ActivateNodeRequest, stranger, known),
            ("RegisterNode", fleet.RegisterNodeFleetRequest, stranger, stranger),
            ("RegisterNode", fleet.RegisterNodeFleetRequest, known, stranger),
        ]:
            with pytest.raises(httpx.HTTPStatusError):
                call(method, kind, signer, named)
        assert call("ActivateNode", fleet.ActivateNodeRequest, known, known).node_id

        routes = [route for each in (control_routes, fleet_routes, runtime_routes) for route in each.routes]
        assert {"/v1/control/start-run", "/v1/control/register-node", *SITE_PATHS} <= {
            each.path for each in routes
        }
        address, trusted = f"https://127.0.0.1:{end.port}", ssl.create_default_context(cadata=authority)
        with httpx.Client(base_url=address, verify=trusted, trust_env=False) as keyless:
            for route in routes:
                headers = {"content-type": "application/protobuf"}
                status = keyless.request(min(route.methods), route.path, headers=headers).status_code
                assert status == (401 if route.path in SITE_PATHS else 404), route.path
        other = HubFolder.create(tmp_path / "other", "127.0.0.1", 0).invitation.authority
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            httpx.post(address, verify=ssl.create_default_context(cadata=other), trust_env=False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("north.csv dataset.target=ill", "two or more different files"),
        ("north.csv north.csv dataset.target=ill", "two or more different files"),
        ("north.csv nowhere.csv dataset.target=ill", "nowhere.csv"),
        ("north.csv south.csv", "needs dataset.target"),
        ("north.csv south.csv dataset.target=il", "Did you mean 'ill'"),
        ("north.csv south.csv dataset.target=ill roundz=2", "rounds"),
        ("north.csv south.csv dataset.target=ill patience=3", "patience cannot be set at real sites"),
        ("north.csv south.csv dataset.target=ill attack=noise", "attack cannot be set"),
        ("north.csv south.csv dataset.target=ill model._target_=my.Net", "only its installed code"),
        (
            "north.csv south.csv dataset.target=ill privacy.epsilon=1 privacy.trust=central",
            "before any noise",
        ),
        ("north.csv south.csv dataset.target=ill privacy.trust=secagg", "would leave unmasked"),
        ("north.csv south.csv dataset.target=ill dataset.positive=2", "No site names '2'"),
        ("north.csv south.csv dataset.target=stay", "south cannot read some values of 'stay'"),
        ("north.csv west.csv dataset.target=ill", "'pain' is category at north; absent at west"),
    ],
)
def test_a_rehearsal_names_a_mistake_before_it_starts(hospitals, tmp_path, capsys, words, cause):
    frames = {name: frame.astype(object) for name, frame in hospitals().items()}
    frames["south"].loc[2, "stay"], frames["west"] = "zqmalformed", frames["west"].drop(columns="pain")
    with chdir(tmp_path):
        for name, frame in frames.items():
            frame.to_csv(f"{name}.csv", index=False)
        assert hub(["rehearse", *words.split()]) in (1, 2)
    said = capsys.readouterr().err
    assert cause in said and "zqmalformed" not in said and not (tmp_path / "outputs").exists()


def test_a_policy_as_people_save_it_is_read_and_a_mistake_named(consortium):
    folder = consortium().folders["north"]
    folder.policy_file.write_text("min_rows = 33\r\n", "utf-8-sig")
    assert (folder.policy.min_rows, folder.policy.trust) == (33, ("local", "secagg"))
    for text, cause in {"min_row = 3": "Did you mean 'min_rows'", 'trust = "none"': "list of names"}.items():
        folder.policy_file.write_text(text)
        with pytest.raises(fedsim.FedsimError, match=cause):
            _ = folder.policy
    assert json.loads(folder.card_file.read_text()).keys() == {"name", "key"}
