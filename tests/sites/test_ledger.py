"""A ledger is true or the site stops: under damage, on a full disk, and from the first format."""

import json
import math
import os
import shutil
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from dp_accounting import get_sigma_gaussian

from fedsim.errors import LinkError
from fedsim.privacy import renyi
from fedsim.privacy.accounting import Releases
from fedsim.privacy.lifetime import Cost
from fedsim.sites.messages import Refusal, SiteRequest
from fedsim.sites.queries import Join
from fedsim.sites.site import ledger_file
from fedsim.sites.site.answers import open_site
from fedsim.sites.site.command import main as site_command
from fedsim.sites.site.folder import SiteFolder
from fedsim.sites.site.ledger import Consent, Ledger
from fedsim.sites.site.ledger_file import LedgerError
from fedsim.sites.site.policy import DEFAULT
from fedsim.store.records import from_bytes, to_bytes

STORED = Path(__file__).parents[1] / "format1" / "sites"
PRIVATE, EXACT, WAITING = "512eacd7535837a2", "13d62af98400d35b", "1d0940f6532090bf"
STORED_EPSILON = 2.9999992923320504
SLOTS = [f"train 0 [{number}]" for number in range(12)]
TABLES = ("approvals", "charges", "replies", "state")


def fill(path):
    """Two studies that spent ε = 6 and 1, with replies and state, and one that was withdrawn."""
    with closing(Ledger(path)) as ledger:
        for study in "abc":
            ledger.approve(study, f"text of {study}", Path("file.csv"), "digest", {"sheet": 1}, Consent())
        ledger.withdraw("c")
        for study, epsilon in (("a", 6), ("b", 1.0)):
            ledger.charge(study, "title", Cost(epsilon, 1e-5), DEFAULT)
        for number, slot in enumerate(SLOTS):
            ledger.claim("a", slot, "request")
            ledger.settle("a", slot, np.random.default_rng(number).bytes(500), {"turns": number})
    return path


def spent(ledger):
    return ledger.lifetime(DEFAULT).spent


def content(ledger):
    replies = [ledger.claim("a", slot, "request") for slot in SLOTS]
    return ledger.approvals(), ledger.charges(), spent(ledger), replies, ledger.state("a", "turns")


def execute(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def dump(path, prefix=""):
    with closing(sqlite3.connect(path)) as database:
        return [database.execute(f"SELECT * FROM {prefix}{name}").fetchall() for name in TABLES]


def flipped(original, position, bit):
    damaged = bytearray(original)
    damaged[position] ^= 1 << bit
    return bytes(damaged)


def flip_epsilon(path, epsilon, bit=62):
    original = path.read_bytes()
    path.write_bytes(flipped(original, original.index(struct.pack(">d", epsilon)) + 7 - bit // 8, bit % 8))


def damaged_copies(original, count, seed):
    """Flips go where the file holds something, since most of it is unused."""
    draws, used = np.random.default_rng(seed), np.flatnonzero(np.frombuffer(original, np.uint8))
    for _ in range(count):
        kind, position = draws.integers(10), int(draws.choice(used))
        if kind == 0:
            yield original[:position]
        elif kind == 1:
            yield (original[:position] + bytes(512) + original[position + 512 :])[: len(original)]
        elif kind == 2:  # the header of a page, or of the file
            yield flipped(
                original, position // 4096 * 4096 + int(draws.integers(100)), int(draws.integers(8))
            )
        else:
            yield flipped(original, position, int(draws.integers(8)))


def write_unseen(path, damaged):
    """As a failing disk does it: the file keeps its time."""
    before = path.stat()
    path.write_bytes(damaged)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def disk_full_beyond(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def path(tmp_path):
    Ledger.create(file := tmp_path / "ledger #1 %41.sqlite")  # SQLite opens it by a URI.
    return fill(file)


@pytest.fixture
def old(tmp_path):
    return SiteFolder(shutil.copytree(STORED / "north", tmp_path / "north"))


@pytest.mark.parametrize("while_open", [False, True])
def test_damage_gives_the_true_ledger_or_an_error(path, while_open):
    original, errors = path.read_bytes(), 0
    with closing(Ledger(path)) as ledger:
        true = content(ledger)
    assert true[2][:2] == (7, 2e-5) and None not in true[3]
    for damaged in damaged_copies(original, 250, seed=while_open):
        path.write_bytes(original if while_open else damaged)
        try:
            with closing(Ledger(path)) as ledger:
                write_unseen(path, damaged)
                assert content(ledger) == true
        except LedgerError:
            errors += 1
    assert 125 < errors < 250


@pytest.mark.parametrize(
    "script",
    [
        *(
            f"DELETE FROM sealed_{name} WHERE rowid = (SELECT max(rowid) FROM sealed_{name})"
            for name in TABLES
        ),
        "UPDATE sealed_charges SET epsilon = 0",
        "UPDATE sealed_approvals SET withdrawn = 0",
        "UPDATE sealed_replies SET reply = NULL",
        "DELETE FROM seal",
        "UPDATE seal SET writes = writes + 1",
        "DROP TABLE seal; DROP TABLE sealed_first_format_studies; PRAGMA user_version = 0",
    ],
)
def test_a_lost_or_changed_row_shows_at_once_and_on_opening(path, script):
    with closing(Ledger(path)) as ledger:
        execute(path, script)
        os.utime(path, (1, 1))  # The file's clock may not have ticked since its last write.
        for _ in range(2):
            with pytest.raises(LedgerError, match="is damaged"):
                spent(ledger)
    with pytest.raises(LedgerError, match="is damaged"):
        Ledger(path)


def test_an_open_ledger_follows_other_commands_but_no_older_copy(path):
    older = path.read_bytes()
    with closing(Ledger(path)) as serving, closing(Ledger(path)) as other:
        before = path.stat()
        other.withdraw("a")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert serving.approvals("a") == []
        serving.charge("d", "title", Cost(2.0, 0.0), DEFAULT)
        assert spent(other).epsilon == 9
        path.write_bytes(older)
        with pytest.raises(LedgerError, match="an older copy"):
            spent(serving)
    path.unlink()
    with pytest.raises(LedgerError, match="is missing"):
        Ledger(path)
    assert not path.exists()


def test_a_request_checks_only_the_rows_that_it_uses(path, monkeypatch):
    hashed, digest = [], ledger_file._digest
    with closing(Ledger(path)) as ledger:
        monkeypatch.setattr(ledger_file, "_digest", lambda *given: hashed.append(given[0]) or digest(*given))
        with pytest.raises(Refusal):
            ledger.charge("d", "title", Cost(9.0, 0.0), DEFAULT)
        ledger.claim("a", "new", "request")
        ledger.settle("a", "new", b"reply", {})
        assert ledger.claim("a", "new", "request") == b"reply"
    assert 0 < hashed.count("replies") <= 4 < len(SLOTS)


def test_a_full_disk_stores_nothing_and_the_ledger_goes_on_afterwards(path):
    reply = np.random.default_rng(0).bytes(200_000)
    with closing(Ledger(path)) as ledger:
        true = content(ledger)
        ledger.claim("a", "new", "request")
        with disk_full_beyond(path.stat().st_size), pytest.raises(LedgerError, match="Free some space"):
            ledger.settle("a", "new", reply, {"turns": 99})
        assert content(ledger) == true and ledger.claim("a", "new", "request") is None
        ledger.settle("a", "new", reply, {})
    with closing(Ledger(path)) as ledger:
        assert ledger.claim("a", "new", "request") == reply


def test_a_full_disk_tears_no_line_of_the_log(old):
    before = old.log_file.read_bytes()
    with disk_full_beyond(len(before) + 10), pytest.raises(LedgerError, match="Cannot write the log"):
        old.log(step="too long for the disk")
    assert old.log_file.read_bytes() == before
    old.log(step="next")
    assert json.loads(old.log_file.read_bytes()[len(before) :])["step"] == "next"


def append(path, more):
    path.write_bytes(path.read_bytes() + more)


DAMAGES = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:30_000]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "empty": lambda file: file.write_bytes(b""),
    "flipped": lambda file: flip_epsilon(file, STORED_EPSILON),
    "torn log": lambda file: append(file.with_name("log.jsonl"), b'{"time": "20'),
}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_every_command_says_that_the_ledger_is_damaged(old, damage, converted, capsys, monkeypatch):
    monkeypatch.setattr("fedsim.sites.site.serving.SiteEnd", None)  # It must not get as far as dialling.
    monkeypatch.setattr(
        "fedsim.sites.site.review.Review.of", lambda *_: None
    )  # The study is beside the point.
    if converted:
        old.ledger().close()
    DAMAGES[damage](file := old.path / "ledger.sqlite")
    damaged, study = file.read_bytes(), [str(STORED / "waiting.json"), str(STORED / "north.csv")]
    for words in (["serve"], ["ledger"], ["withdraw", WAITING], ["check", *study], ["approve", *study]):
        assert site_command([*words, "--folder", str(old.path)]) == 1
        said = capsys.readouterr()
        assert "is damaged" in said.err and "answers nothing" in said.err and "Spent" not in said.out
    assert file.read_bytes() == damaged


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_serving_site_answers_nothing_once_it_is_damaged(old, damage):
    request = to_bytes(SiteRequest("a study that is not approved", 0, [1], Join()))
    with open_site(old) as site:
        assert from_bytes(site.answer(request)).code == "not_approved"
        DAMAGES[damage](old.path / "ledger.sqlite")
        os.utime(old.path / "ledger.sqlite", (1, 1))
        logged = old.log_file.read_bytes()
        with pytest.raises(LedgerError, match="is damaged"):
            site.answer(request)
    assert old.log_file.read_bytes() == logged


def test_a_torn_line_of_the_log_is_mended_as_the_message_says(old):
    append(old.log_file, b'{"time": "20')
    with pytest.raises(LedgerError, match="end that line with a line break"):
        old.ledger()
    append(old.log_file, b"\r\n")
    with closing(old.ledger()) as ledger:
        assert spent(ledger).epsilon == STORED_EPSILON


@pytest.mark.parametrize("name", ["north", "south"])
def test_a_ledger_of_the_first_format_opens_whole(tmp_path, name):
    folder = SiteFolder(shutil.copytree(STORED / name, tmp_path / name))
    before = dump(file := folder.path / "ledger.sqlite")
    folder.ledger().close()
    assert dump(file, "sealed_") == before
    with closing(folder.ledger()) as ledger:
        studies = [each.study for each in ledger.approvals()]
        assert [study[:16] for study in studies] == [PRIVATE, EXACT, WAITING]
        assert [each.epsilon for each in ledger.charges()] == [pytest.approx(3), math.inf]
        study, slot, request, _ = before[2][4]
        assert from_bytes(ledger.claim(study, slot, request)).code is None
        ledger.charge(studies[2], "title", Cost(1.0, 1e-5), DEFAULT)
    with closing(folder.ledger()) as ledger:
        assert [ledger.began_in_first_format(study) for study in studies] == [True, True, False]
        assert spent(ledger)[:2] == pytest.approx((4, 2e-5))


def test_a_conversion_that_is_killed_or_fills_the_disk_leaves_the_first_format(old):
    before = dump(file := old.path / "ledger.sqlite")
    with disk_full_beyond(file.stat().st_size), pytest.raises(LedgerError, match="Free some space"):
        old.ledger()
    assert dump(file) == before
    killed = (
        "import os, pathlib, sys; from fedsim.sites.site.ledger_file import LedgerFile\n"
        "LedgerFile._commit = lambda self: os._exit(7)\n"
        "LedgerFile(pathlib.Path(sys.argv[1]))"
    )
    command = [sys.executable, "-c", killed, file]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=120).returncode == 7
    assert dump(file) == before
    old.ledger().close()
    assert dump(file, "sealed_") == before


OF_PRIVATE = f"WHERE study LIKE '{PRIVATE}%'"


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        (f"DELETE FROM charges {OF_PRIVATE}", "has replies, and no charge"),
        (f"DELETE FROM approvals {OF_PRIVATE}", "a charge belongs to no approved study"),
        (f"DELETE FROM replies {OF_PRIVATE} AND slot = 'train 0 [2, 1]'", "replies that the log lists"),
        (";".join(f"DELETE FROM {name} {OF_PRIVATE}" for name in TABLES), "replies that the log lists"),
        (f"UPDATE charges SET epsilon = 2.99 {OF_PRIVATE}", "not what that study costs"),
        (f"UPDATE charges SET epsilon = 9e999 {OF_PRIVATE}", "not what that study costs"),
        (f"UPDATE charges SET delta = 5e-6 {OF_PRIVATE}", "not what that study costs"),
        (f"UPDATE charges SET epsilon = NULL {OF_PRIVATE}", "cannot be read"),
        ("UPDATE approvals SET text = replace(text, '210', '211')", "an approval is not as it was"),
        ("UPDATE replies SET reply = substr(reply, 2)", "cannot be read"),
    ],
)
def test_a_ledger_of_the_first_format_is_held_against_itself_and_its_folder(old, script, fault):
    execute(old.path / "ledger.sqlite", script)
    with pytest.raises(LedgerError, match=fault):
        old.ledger()


@pytest.mark.parametrize(("finished", "least_share"), [(True, 0.9999), (False, 0.95)])
def test_no_flipped_bit_lowers_an_epsilon_of_the_first_format_by_much(old, finished, least_share):
    file, opened = old.path / "ledger.sqlite", []
    if not finished:
        shutil.rmtree(old.path / "models")
    for bit in range(64):
        shutil.copyfile(STORED / "north" / "ledger.sqlite", file)
        flip_epsilon(file, STORED_EPSILON, bit)
        with suppress(LedgerError), closing(old.ledger()) as ledger:
            opened.append(spent(ledger).epsilon)
    assert min(opened) >= least_share * STORED_EPSILON


def test_damage_to_a_ledger_of_the_first_format_gives_its_charges_or_an_error(old):
    file, errors = old.path / "ledger.sqlite", 0
    for damaged in damaged_copies(file.read_bytes(), 120, seed=2):
        file.write_bytes(damaged)
        try:
            with closing(old.ledger()) as ledger:
                assert spent(ledger)[:2] == pytest.approx((STORED_EPSILON, 1e-5), rel=1e-4)
                assert len(ledger.charges()) == 2
        except LedgerError:
            errors += 1
    assert 40 < errors < 120


def test_a_ledger_of_the_first_format_goes_on_in_the_filter_after_a_restart(old):
    divergences = renyi.divergences("gaussian", [Releases(get_sigma_gaussian(3, 1e-5), 1)])
    with pytest.raises(Refusal, match="has no room"):
        for number in range(9):
            with closing(old.ledger()) as ledger:
                ledger.charge(f"study {number}", "title", Cost(3, 1e-5, divergences), old.policy)
    with closing(old.ledger()) as ledger:
        assert number == 4 and len(ledger.charges()) == 2 + 4
        assert 9 < spent(ledger).epsilon <= 10


@pytest.mark.parametrize(
    "line",
    [
        *(f"lifetime_delta = {value}" for value in ("5", "1", "-1e-4", "nan", "inf", "true")),
        *(
            "lifetime_epsilon = nan",
            "lifetime_epsilon = -1",
            "ledger_gigabytes = 0",
            "ledger_gigabytes = nan",
        ),
    ],
)
def test_a_limit_that_bounds_nothing_is_refused(old, line, capsys):
    old.policy_file.write_text(line)
    assert site_command(["ledger", "--folder", str(old.path)]) == 2
    assert f"The policy's {line.split()[0]}" in capsys.readouterr().err


def test_a_full_ledger_refuses_and_closing_a_study_makes_room_for_the_next(
    consortium, hospitals, keys, capsys
):
    sites = consortium(hospitals((90, 70)))
    north = sites.folders["north"]
    words = [
        *keys("ill"),
        "privacy.epsilon=2",
        "model=mlp",
        "model.hidden=[64,64]",
        "rounds=6",
        "explain=none",
    ]
    first, second = (sites.approved(*words, "alone=false", f"seed={seed}") for seed in (0, 1))
    sites.carry_out(first)
    size = (north.path / "ledger.sqlite").stat().st_size
    sites.set_policy("north", ledger_gigabytes=1.3 * size / 1e9)
    with pytest.raises(LinkError, match="north refused: its ledger has reached the size"):
        sites.carry_out(second)
    with closing(north.ledger()) as ledger:
        before = spent(ledger)

    assert site_command(["close", first.code, "--folder", str(north.path)]) == 0
    assert (north.path / "ledger.sqlite").stat().st_size < size
    sites.carry_out(second)
    with closing(north.ledger()) as ledger:
        assert spent(ledger) == before and 2 < before.epsilon < 3
    assert site_command(["ledger", "--folder", str(north.path)]) == 0
    assert capsys.readouterr().out.count("(closed)") == 1

    # Its replies are gone, so to answer again would draw new noise for free.
    with pytest.raises(LinkError, match="north refused: its owner has closed this study"):
        sites.carry_out(first, output="again")
    with pytest.raises(Refusal, match="is closed"):
        sites.approve("north", first)
    with closing(north.ledger()) as ledger, pytest.raises(Refusal, match="closed this study"):
        ledger.claim(first.digest, "train 0 [1, 1]", "request")
