"""Made-up hospitals, a study of them with every site in this process, and a link on loopback."""

import json
import os
import runpy
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from scipy.special import expit

import fedsim
from fedsim.data.cache import sha256
from fedsim.report.__main__ import main as report_command
from fedsim.settings.glm_choice import with_implied_glm
from fedsim.sites.cards import Card
from fedsim.sites.commands import compose_for_table
from fedsim.sites.description import describe
from fedsim.sites.hub.drafting import draft
from fedsim.sites.hub.folder import HubFolder
from fedsim.sites.hub.sites import Sites
from fedsim.sites.hub.study import checked_study, run_at_sites
from fedsim.sites.keys import new_key, public_text
from fedsim.sites.link.limits import Limits
from fedsim.sites.link.site_end import SiteEnd
from fedsim.sites.messages import bundle, unbundle
from fedsim.sites.roster import roster_fingerprint
from fedsim.sites.site.answers import Respondent, approve, open_site
from fedsim.sites.site.folder import SiteFolder
from fedsim.sites.site.reading import read_as_agreed
from fedsim.store.records import from_bytes
from fedsim.study.source import fedsim_digest

OPEN_POLICY = {"trust": ["local", "secagg", "none"], "allow_small_groups": True, "lifetime_epsilon": 1000}
PATIENCE = 120
"""The most seconds that a test waits."""


def make_hospitals(sizes=(240, 160, 120), seed=0):
    """Each has every kind of column and of outcome. The sites' patients differ in age."""
    draws, found = np.random.default_rng(seed), {}
    for number, (name, rows) in enumerate(zip(("north", "south", "west"), sizes, strict=False)):
        age, smoker = draws.normal(55 + 4 * number, 10, rows).round(1), draws.random(rows) < 0.35
        pain, pressure = draws.choice(["none at all", "mild", "severe"], rows), draws.normal(130, 15, rows)
        risk = 0.08 * (age - 58) + 1.2 * smoker + 1.5 * (pain == "severe") - 1
        times, ends = draws.exponential(30 * np.exp(-risk)), draws.uniform(10, 90, rows)
        found[name] = pd.DataFrame(
            {
                "age": age,
                "smoker": np.where(smoker, "yes", "no"),
                "pain": pain,
                "pressure": np.where(draws.random(rows) < 0.15, np.nan, pressure.round(1)),
                "ill": (draws.random(rows) < expit(risk)).astype(int),
                "grade": np.array(["a", "b", "c"])[np.digitize(risk + draws.normal(size=rows), [-1, 0.7])],
                "stay": (8 + number + 2 * risk + draws.normal(size=rows)).round(2),
                "months": np.minimum(times, ends).round(1) + 0.1,
                "died": (times < ends).astype(int),
            }
        )
    return found


def outcome_keys(target):
    used = {"months", "died"} if target == "months" else {target}
    others = ",".join(sorted({"ill", "grade", "stay", "months", "died"} - used))
    return [
        f"dataset.target={target}",
        f"dataset.drop=[{others}]",
        *["dataset.event=died"] * (target == "months"),
    ]


def key_of(name):
    return ec.derive_private_key(zlib.crc32(name.encode()), ec.SECP256R1())


def once_for_each_content(read, key_of_call):
    """Reading a small table is most of a short study's time, and the tests read the same ones many times."""
    results = {}

    def remembered(*given):
        if (key := repr(key_of_call(*given))) not in results:
            results[key] = read(*given)
        return results[key]

    return remembered


read_once = once_for_each_content(
    read_as_agreed, lambda study_file, file, reading: (study_file.digest, sha256(file), reading)
)
describe_once = once_for_each_content(
    describe, lambda name, keys, least: (name, keys | {"path": sha256(keys["path"])}, least)
)
compose_once = once_for_each_content(compose_for_table, tuple)


@pytest.fixture(scope="module", autouse=True)
def quick_sites():
    """Sites read each content once, and wait for no disk: no test cuts the power."""
    connect = sqlite3.connect

    def unsynced(*given, **options):
        database = connect(*given, **options)
        with suppress(sqlite3.DatabaseError, UnicodeDecodeError):  # Some tests damage the file.
            database.execute("PRAGMA synchronous = OFF")
        return database

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsim.sites.site.review.read_as_agreed", read_once)
        patch.setattr(sqlite3, "connect", unsynced)
        patch.setattr(os, "fsync", lambda _: None)
        yield


def draw_in_this_process(module, folder):
    assert report_command([folder]) == 0


@dataclass
class Consortium:
    """`heard` has every request and reply, as they would cross the link."""

    root: Path
    frames: dict
    folders: dict = field(default_factory=dict)
    heard: list = field(default_factory=list)
    round_trips: int = 0
    draw_report: Callable = draw_in_this_process
    """Takes the place of the process that draws an owner's report."""

    def __post_init__(self):
        self.hub = HubFolder.create(self.root / "hub", "127.0.0.1", 0)
        for name, frame in self.frames.items():
            frame.to_csv(self.file(name), index=False)
            with pytest.MonkeyPatch.context() as patch:  # so that two consortia can play one study file
                patch.setattr("fedsim.sites.keys.new_key", partial(key_of, name))
                self.folders[name] = SiteFolder.create(self.root / name, name, self.hub.invitation)
            self.set_policy(name)

    def file(self, name):
        return self.root / f"{name}.csv"

    def set_policy(self, name, **changes):
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in (OPEN_POLICY | changes).items())
        self.folders[name].policy_file.write_text("".join(lines))

    def draft(self, *words):
        experiment, keys = compose_once(words)
        described = [describe_once(name, keys | {"path": self.file(name)}, 5)[0] for name in self.frames]
        roster = {name: folder.card.key for name, folder in self.folders.items()}
        return draft(with_implied_glm(experiment), keys, described, roster)[0]

    def approve(self, name, study_file, reading=None):
        """Approve as an owner who has confirmed the roster."""
        fingerprint = roster_fingerprint(study_file.roster) if study_file.roster else None
        return approve(self.folders[name], study_file, self.file(name), reading or {}, fingerprint)

    def approved(self, *words):
        study_file = self.draft(*words)
        self.reviews = [self.approve(name, study_file) for name in self.frames]
        return study_file

    @contextmanager
    def connected(self, study_file, forgetful=False, sent=None):
        """A `forgetful` site starts anew for each request, with only what is on its disk."""
        with ExitStack() as stack:
            folders = list(self.folders.values())
            sites = [stack.enter_context(open_site(folder)) for folder in folders]

            def answer(site, request):
                if not forgetful:
                    return sites[site].answer(request)
                with closing(folders[site].ledger()) as ledger:
                    return Respondent(folders[site], ledger).answer(request)

            def carry(bundles, waiting):
                self.round_trips += 1
                heard = [
                    (site, request, answer(site, request))
                    for site, content in bundles.items()
                    for request in unbundle(content)
                ]
                self.heard += heard
                return {
                    site: bundle(reply for sender, _, reply in heard if sender == site) for site in bundles
                }

            yield Sites(study_file, carry, 60, sent)

    def carry_out(
        self, study_file, output="out", report=False, owners_reports=False, forgetful=False, sent=None
    ):
        study = checked_study(study_file, output=self.root / output, report=report, workers=1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("fedsim.sites.site.copies.run_module", self.draw_report)
            if not (report or owners_reports):  # They take longer than the study.
                patch.setattr("fedsim.sites.site.steps.write_owners_report", lambda *_: None)
            run_at_sites(study, lambda: self.connected(study_file, forgetful, sent))
        return fedsim.load(study.folder)

    def run(self, *words, **options):
        return self.carry_out(self.approved(*words), **options)

    def answers(self, step):
        """Each site's, to the requests of this step."""
        return [
            (site, from_bytes(reply).answer)
            for site, asked, reply in self.heard
            if from_bytes(asked).step == step
        ]

    def spent(self, name="north"):
        """The ε of all that a site's ledger has charged."""
        with closing(self.folders[name].ledger()) as ledger:
            return sum(charge.epsilon for charge in ledger.charges())

    def tested(self, fold=0):
        """Each site's test rows, which only a test can know."""
        return {
            name: frame[review.design.folds[fold].splits == 2]
            for (name, frame), review in zip(self.frames.items(), self.reviews, strict=True)
        }


@dataclass
class Link:
    """A hub's open link, and the keys of the sites that it lists."""

    folder: HubFolder
    end: object
    keys: dict
    limits: Limits

    def exchange(self, requests):
        def waiting(silent, seconds):
            assert seconds < PATIENCE

        return self.end.exchange(requests, waiting)

    @contextmanager
    def site(self, name, answer=lambda request: request, release=None, **address):
        """Serve in a thread. Yields what the site tells its owner, and its future."""
        hub = replace(self.folder.invitation, **{"port": self.end.port} | address)
        end = SiteEnd(hub, self.keys.get(name) or new_key(), release or fedsim_digest(), self.limits)
        notices, stop = [], threading.Event()
        with ThreadPoolExecutor(1) as pool:
            try:
                yield notices, pool.submit(end.serve, answer, notices.append, stop)
            finally:
                stop.set()


@pytest.fixture(scope="session")
def open_link(tmp_path_factory):
    """Opens a link for four sites on loopback, with a certificate for `host`. Keywords replace its limits."""

    @contextmanager
    def opened(host="127.0.0.1", **changes):
        folder = HubFolder.create(tmp_path_factory.mktemp("hub"), host, 0)
        keys = {name: new_key() for name in ("north", "south", "west", "east")}
        for name, key in keys.items():
            folder.add(Card(name, public_text(key.public_key())))
        limits = Limits(**{"hold_seconds": 0.05} | changes)
        with folder.link(folder.listed(list(keys)), ("127.0.0.1", 0), limits) as end:
            yield Link(folder, end, keys, limits)

    return opened


@pytest.fixture(scope="session")
def slow_line():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "line.py"))["Line"]


@pytest.fixture(scope="session")
def until():
    def wait_until(holds):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait_until


@pytest.fixture
def seeded_noise(monkeypatch):
    """In place of OpenDP's and the sites' secrets, for a test whose margins count on ordinary luck."""
    draws = np.random.default_rng(0)

    def add_whole_noise(steps, scale, order):
        return steps + np.rint((draws.laplace, draws.normal)[order - 1](0, scale, len(steps)))

    monkeypatch.setattr("fedsim.privacy.discrete.add_whole_noise", add_whole_noise)
    monkeypatch.setattr("secrets.token_bytes", draws.bytes)


@pytest.fixture(scope="session")
def hospitals():
    return make_hospitals


@pytest.fixture(scope="session")
def keys():
    return outcome_keys


@pytest.fixture(scope="session")
def consortium(tmp_path_factory):
    return lambda frames=None: Consortium(tmp_path_factory.mktemp("sites"), frames or make_hospitals())


@pytest.fixture(autouse=True)
def two_imputations(monkeypatch):
    """Two go through all that twenty do, in a tenth of the requests. A hub in its own process takes all."""
    monkeypatch.setattr("fedsim.models.glm.imputation.how_many", lambda *_: 2)
