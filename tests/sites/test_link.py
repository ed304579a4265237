"""The commands of the hub and the sites, with processes that talk on loopback."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, closing
from pathlib import Path

import numpy as np
import psutil
import pytest

import fedsim
from fedsim.federation.flower.engines import open_engine
from fedsim.runtime.process import borrowed_process
from fedsim.sites.hub.command import main as hub
from fedsim.sites.hub.folder import HubFolder
from fedsim.sites.keys import read_key
from fedsim.sites.link.site_end import SiteEnd
from fedsim.sites.messages import unbundle
from fedsim.sites.site.answers import Respondent
from fedsim.sites.site.command import main as site
from fedsim.sites.site.folder import SiteFolder
from fedsim.sites.study_file import read_study_file
from fedsim.store.records import from_bytes, read_weights
from fedsim.study.source import fedsim_digest

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(fedsim.__file__).parents[1])}


def start(stack, folder, *words):
    log = stack.enter_context((folder / f"{words[0]}.txt").open("a"))
    command = [sys.executable, "-m", f"fedsim.{words[0]}", *words[1:]]
    process = stack.enter_context(
        subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log)
    )
    stack.callback(process.kill)
    return process


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_same_model(ours, theirs):
    first, second = (read_weights(run.folder / "models" / "fold0-MF.safetensors") for run in (ours, theirs))
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])
    assert ours.scores.equals(theirs.scores)


def test_a_rehearsal_gives_the_bits_of_one_process_and_tells_no_cell(
    consortium, hospitals, keys, tmp_path, until
):
    frames = {name: frame.astype(object) for name, frame in hospitals((200, 150)).items()}
    frames["north"].loc[3, "pain"], frames["south"].loc[4, "age"] = "zqrare", "zqmalformed"
    sites, words = consortium(frames), [*keys("ill"), "model=mlp", "folds=1", "rounds=3", "explain.rows=20"]
    with ExitStack() as stack:
        process = start(stack, tmp_path, "hub", "rehearse", *map(sites.file, frames), *words)
        until(lambda: process.poll() is not None or (tmp_path / "outputs").exists())
        children = psutil.Process(process.pid).children(recursive=True)
        assert process.wait(300) == 0, (tmp_path / "hub.txt").read_text()
    assert len(children) >= 3 and not any(each.is_running() for each in children)
    [run] = map(fedsim.load, (tmp_path / "outputs").iterdir())
    assert_same_model(run, sites.run(*words))
    assert {"summary.json", "scores.csv", "report.html", "findings.json"} <= {
        each.name for each in run.folder.iterdir()
    }
    texts = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(b"zqrare" in text or b"zqmalformed" in text for text in texts)


def test_a_killed_site_and_then_a_killed_hub_end_with_the_undisturbed_result(
    consortium, hospitals, keys, tmp_path, capsys, monkeypatch, until
):
    frames, words = (
        hospitals((200, 150)),
        ["privacy.epsilon=4", "privacy.trust=secagg", "model=mlp", "rounds=8", "explain=none"],
    )
    with chdir(tmp_path):
        assert hub(["init", f"127.0.0.1:{free_port()}"]) == 0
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
        assert hub(["run", "study.json", "--wait", "0.1"]) == 1
        assert "No answer came from north and south within 0.1 s" in capsys.readouterr().err
        # The hub changes its port after the approvals, which stay.
        assert hub(["move", f"127.0.0.1:{free_port()}"]) == 0
        for name in frames:
            assert site(["move", "fedsim-hub/invitation.json", "--folder", name]) == 0

    computing, stop = threading.Lock(), threading.Event()
    monkeypatch.setattr("fedsim.sites.site.steps.write_owners_report", lambda *_: None)

    def serve_in_thread(name, after_round=lambda number: None):
        folder = SiteFolder(tmp_path / name)
        with closing(folder.ledger()) as ledger:
            respondent = Respondent(folder, ledger)

            def answer(content):
                with computing:
                    reply, request = respondent.answer_bundle(content), from_bytes(next(unbundle(content)))
                if request.step == "train":
                    after_round(request.place[0])
                return reply

            SiteEnd(folder.invitation, read_key(folder.key_file), fedsim_digest()).serve(answer, print, stop)

    def kill(number):
        if number == 3 and north.poll() is None:
            assert not [
                port for port in psutil.Process(north.pid).net_connections() if port.status == "LISTEN"
            ]
            north.kill()
            north.wait()
            serving.append(pool.submit(serve_in_thread, "north"))
        if number == 6:
            first.kill()

    with borrowed_process(0, "cpu"), open_engine("local", 1), ExitStack() as stack, chdir(tmp_path):
        pool = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(stop.set)
        north = start(stack, tmp_path, "site", "serve", "--folder", "north")
        first = start(stack, tmp_path, "hub", "run", "study.json", "report=false")
        serving = [pool.submit(serve_in_thread, "south", kill)]
        until(lambda: first.poll() is not None or serving[0].done())
        assert first.poll() and '"place": [6, 1]' in (tmp_path / "south" / "log.jsonl").read_text()
        assert hub(["run", "study.json", "report=false", "--wait", "100"]) == 0
    assert [thread.result() for thread in serving] == [None, None]
    [run] = map(fedsim.load, (tmp_path / "outputs").iterdir())
    # A hub that is never disturbed must ask just the same, and so get the stored replies.
    calm = consortium(frames)
    calm.folders = {
        name: SiteFolder(shutil.copytree(tmp_path / name, calm.root / f"copy of {name}")) for name in frames
    }
    assert_same_model(run, calm.carry_out(read_study_file(tmp_path / "study.json")))
    assert [round(each.epsilon, 1) for each in SiteFolder(tmp_path / "north").ledger().charges()] == [4]


@pytest.mark.parametrize(("meant", "words"), [("127.0.1.1", "is 127.0.1.1"), (None, "is unknown")])
def test_a_hub_does_not_listen_where_no_site_could_reach_it(
    consortium, keys, monkeypatch, capsys, meant, words
):
    def look_up(host, port, **options):
        if not meant:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (meant, port))]

    sites = consortium()
    sites.hub.move("hub.test", 8443)
    for folder in sites.folders.values():
        sites.hub.add(folder.card)
    (study := sites.root / "study.json").write_text(sites.draft(*keys("ill"), "model=glm").text, "utf-8")
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert hub(["run", str(study), "--folder", str(sites.hub.path)]) == 2
    said = capsys.readouterr().err
    assert f"hub.test {words}" in said and "--listen ADDRESS:8443" in said


def test_a_damaged_card_key_or_certificate_is_named_at_once(consortium, capsys):
    sites = consortium()
    north, south, west = sites.folders.values()
    shutil.copyfile(north.card_file, south.card_file)
    north.card_file.write_bytes(north.card_file.read_bytes()[:60])
    west.key_file.write_bytes(b"")
    for folder, file in ((north, "card.json"), (south, "card.json"), (west, "site.key")):
        for command in ("serve", "ledger"):
            assert site([command, "--folder", str(folder.path)]) == 1
            assert str(folder.path / file) in capsys.readouterr().err
    (sites.hub.path / "hub.key").write_bytes(b"")
    with pytest.raises(fedsim.FedsimError, match=r"hub\.key in .* is missing or damaged"):
        sites.hub.link([], ("127.0.0.1", 0))


def test_a_serving_site_is_not_moved_and_a_wrong_file_is_no_invitation(consortium, tmp_path, capsys):
    folder, other = consortium().folders["north"], HubFolder.create(tmp_path / "other", "127.0.0.1", 1)
    before = folder.invitation
    with folder.locked():
        assert site(["move", str(other.invitation_file), "--folder", str(folder.path)]) == 1
    assert "Stop it first" in capsys.readouterr().err
    other.invitation_file.write_text(other.invitation_file.read_text().replace('"port": 1', '"port": 99999'))
    for file in (folder.card_file, other.invitation_file):
        assert site(["move", str(file), "--folder", str(folder.path)]) == 2
    assert folder.invitation == before


def test_a_glm_at_sites_imports_neither_torch_nor_numba(tmp_path):
    script = f"""
import pathlib, runpy, sys
fixtures = runpy.run_path({str(Path(__file__).with_name("conftest.py"))!r})
sites = fixtures["Consortium"](pathlib.Path.cwd(), fixtures["make_hospitals"]((200, 150)))
sites.run(*fixtures["outcome_keys"]("ill"), "model=glm", "folds=1", "model.missing=indicator")
sites.run(*fixtures["outcome_keys"]("ill"), "model=glm", "privacy.epsilon=3", "dataset.confirm=[pressure]")
print(sorted(sys.modules.keys() & {{"torch", "numba", "flwr"}}))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=ENVIRONMENT, capture_output=True)
    assert done.stdout.strip() == b"['flwr']", done.stderr


@pytest.mark.parametrize("party", ["site", "hub"])
def test_the_help_prints_in_a_code_page_without_greek(party):
    command, environment = [sys.executable, "-m", f"fedsim.{party}", "--help"], {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, env=ENVIRONMENT | environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and b"move" in done.stdout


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
