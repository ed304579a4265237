"""The link's gate and limits, on a real link on loopback: strangers, listed sites and removed ones."""

import socket
import ssl
import sys
import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import psutil
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

import fedsim
from fedsim.errors import LinkError
from fedsim.sites.cards import Card
from fedsim.sites.hub import command as hub_command
from fedsim.sites.hub.folder import HubFolder
from fedsim.sites.hub.sites import Sites
from fedsim.sites.hub.study import checked_study, run_at_sites
from fedsim.sites.keys import new_key, public_text, read_key
from fedsim.sites.link.connections import network_of
from fedsim.sites.link.limits import Limits
from fedsim.sites.link.site_end import SiteEnd
from fedsim.sites.site.answers import Respondent

PATIENCE = 60
"""The longest that a test waits. A limit that must not be the cause of a closing is far longer."""
NEVER = 3600
SITE_PATH, HUB_PATH = "/v1/fleet/push-messages", "/v1/runtime/push-messages"
HUGE = 800_000_000
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, or all of 127.0.0.0/8")


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def patiently(silent, seconds):
    assert seconds < PATIENCE


def signed(key, signer=None, seconds_ahead=0):
    moment = (datetime.now(UTC) + timedelta(seconds=seconds_ahead)).isoformat()
    signature = (signer or key).sign(moment.encode(), ec.ECDSA(hashes.SHA256()))
    return {
        "flwr-public-key": b64encode(public_text(key.public_key()).encode()).decode(),
        "flwr-timestamp": moment,
        "flwr-signature": b64encode(signature).decode(),
    }


def head(headers=None, length=0, path=SITE_PATH):
    """A request without its body. With no `length`, the body is chunked."""
    framing = {"transfer-encoding": "chunked"} if length is None else {"content-length": length}
    fields = {"host": "hub", "content-type": "application/protobuf", **framing, **(headers or {})}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def read_to_end(connection):
    """All that the link sends before it closes. A connection that stays open raises `TimeoutError`."""
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while len(received) < 100_000 and (more := connection.recv(4096)):
            received += more
    return received


def is_let_through(connection, key):
    """Make a request with no content, and say whether Flower, and not the gate, answers it."""
    connection.sendall(head(signed(key)))
    answer = connection.recv(4096)
    if b"fedsim-refusal" in answer or not answer:
        return False
    return bool(answer.partition(b"\r\n\r\n")[2] or connection.recv(4096))


def send_huge_body(connection, chunked=False):
    """Go on sending, whatever the link answers. Returns how many bytes got out."""
    block, sent = bytes(1_000_000), 0
    framed = b"%x\r\n%b\r\n" % (len(block), block) if chunked else block
    with suppress(ConnectionError, ssl.SSLError):
        while sent < HUGE:
            connection.sendall(framed)
            sent += len(block)
    return sent


@dataclass
class Link:
    folder: HubFolder
    end: object
    keys: dict

    @property
    def hub_port(self):
        return int(self.end._client._base_url.rpartition(":")[2])

    def tcp(self, port=None, source="127.0.0.1"):
        return socket.create_connection(("127.0.0.1", port or self.end.port), PATIENCE, (source, 0))

    def start_tls(self, connection):
        trusted = ssl.create_default_context(cadata=self.folder.invitation.authority)
        return trusted.wrap_socket(connection, server_hostname="127.0.0.1")

    def tls(self, port=None):
        return self.start_tls(self.tcp(port))

    @contextmanager
    def site(self, name, answer=lambda request: request, key=None):
        """Serve in a thread. Yields what the site tells its owner, and its future."""
        authority, node = self.folder.invitation.authority, self.folder.path.parent / f"{name}.node"
        far = SiteEnd("127.0.0.1", self.end.port, authority, key or self.keys[name], node)
        told, stop = [], threading.Event()
        with ThreadPoolExecutor(1) as pool:
            try:
                yield told, pool.submit(far.serve, answer, told.append, stop)
            finally:
                stop.set()


@contextmanager
def open_link(root, **limits):
    folder = HubFolder.create(root / "hub", "127.0.0.1", 0)
    keys = {name: new_key() for name in ("north", "south", "west", "east")}
    for name, key in keys.items():
        folder.add(Card(name, public_text(key.public_key())))
    with folder.link_for_sites(list(keys), ("127.0.0.1", 0), Limits(**limits)) as end:
        yield Link(folder, end, keys)


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    """A link with small limits on size and connections, and none on time."""
    times = {"stranger_seconds": NEVER, "request_seconds": NEVER, "idle_seconds": NEVER}
    sizes = {"stranger_connections": 8, "caller_connections": 2, "body_bytes": 2_000_000}
    with open_link(tmp_path_factory.mktemp("link"), **times, **sizes) as opened:
        yield opened


def test_a_request_is_refused_on_its_headers_and_its_connection_closed(link):
    north, stranger = link.keys["north"], new_key()
    cases = [
        (None, head(length=HUGE), 401, "unknown key"),
        (None, head(length=None), 401, "unknown key"),
        (None, head({"expect": "100-continue"}, HUGE), 401, "unknown key"),
        (None, head() + head(signed(north)), 401, "unknown key"),
        (None, head(signed(stranger), HUGE), 401, "unknown key"),
        (None, head(signed(north, signer=stranger), HUGE), 401, "unknown key"),
        (None, head(signed(north, stranger, 900), HUGE), 401, "unknown key"),
        (None, head(signed(north) | {"flwr-signature": "é!"}, HUGE), 401, "unknown key"),
        (None, head(signed(north), HUGE, "/v1/control/start-run"), 404, "no such path"),
        (None, head(signed(north, seconds_ahead=-900), 100), 401, "clock"),
        (None, head(signed(north), None), 411, "no length"),
        (link.hub_port, head(None, HUGE, HUB_PATH), 401, "unknown key"),
        (link.hub_port, head({"flwr-task-token": "é"}, None, HUB_PATH), 401, "unknown key"),
        (link.hub_port, head(signed(north), HUGE), 404, "no such path"),
    ]

    def answer_to(case):
        with link.tls(case[0]) as connection:
            connection.sendall(case[1])
            return read_to_end(connection).decode()

    with ThreadPoolExecutor(7) as pool:
        for (_, request, status, reason), answer in zip(cases, pool.map(answer_to, cases), strict=True):
            assert answer.startswith(f"HTTP/1.1 {status}") and answer.count("HTTP/1.1") == 1, request
            assert f"fedsim-refusal: {reason}\r\n" in answer, request


@pytest.mark.parametrize("listed", [False, True])
def test_endless_headers_end_the_connection(link, listed):
    with link.tls() as connection:
        if listed:
            assert is_let_through(connection, link.keys["north"])
        connection.sendall(b"POST / HTTP/1.1\r\nlong: " + b"a" * 9000)
        assert read_to_end(connection)[:12] == (b"HTTP/1.1 400" if listed else b"")


def test_strangers_who_fill_the_port_push_out_each_other_and_no_site(link):
    with ExitStack() as stack:
        earlier = stack.enter_context(link.tls())
        assert is_let_through(earlier, link.keys["north"])
        strangers = [stack.enter_context(dial()) for dial in (link.tcp, link.tls) * 15]
        assert [read_to_end(each) for each in strangers[:-8]] == [b""] * 22
        assert is_let_through(earlier, link.keys["north"])
        with link.site("north"):
            assert link.end.exchange({0: b"hello"}, patiently) == {0: b"hello"}


@ON_LINUX
def test_a_flood_from_one_address_spares_a_slow_handshake_from_another(link):
    with ExitStack() as stack:
        slow = stack.enter_context(link.tcp(source="127.0.0.2"))
        strangers = [stack.enter_context(link.tcp()) for _ in range(30)]
        assert read_to_end(strangers[20]) == b""
        assert is_let_through(stack.enter_context(link.start_tls(slow)), link.keys["north"])


def test_an_ipv6_network_counts_as_one_address():
    assert network_of("2001:db8::1") == network_of("2001:db8::ffff:2") != network_of("2001:db8:0:1::1")
    assert network_of("::ffff:192.0.2.1") == network_of("192.0.2.1") != network_of("::ffff:192.0.2.2")


def test_a_site_keeps_only_its_newest_connections(link):
    with ExitStack() as stack:
        connections = []
        for name in ("south", "north", "north", "north"):
            connections.append(stack.enter_context(link.tls()))
            assert is_let_through(connections[-1], link.keys[name])
        assert read_to_end(connections[1]) == b""
        assert is_let_through(connections[0], link.keys["south"])
        assert is_let_through(connections[2], link.keys["north"])


def test_a_flood_leaves_few_lines_in_the_log(link):
    log = link.folder.path / "link.log"
    before = log.read_text().count("\n")
    for request in (head(), b"no HTTP\r\n\r\n", head({"connection": "upgrade", "upgrade": "h2c"})) * 40:
        with link.tls() as connection:
            connection.sendall(request)
            assert connection.recv(4096).startswith(b"HTTP/1.1 4")
        with link.tcp() as connection:
            connection.sendall(b"no TLS at all\r\n\r\n")
    text = log.read_text()
    assert "Refused a stranger at 127.0.0.1: unknown key" in text and "Traceback" not in text
    assert text.count("\n") - before < 15


def test_a_site_stops_and_says_so_when_its_reply_is_too_large(link):
    with link.site("south", lambda request: bytes(30_000_000)) as (_, serving):

        def waiting(silent, seconds):
            patiently(silent, seconds)
            if serving.done():
                serving.result()

        with pytest.raises(LinkError, match="A reply of 30 MB is more than the 2 MB that the hub takes"):
            link.end.exchange({1: b"hello"}, waiting)
    assert "Refused south at 127.0.0.1: too large" in (link.folder.path / "link.log").read_text()


@pytest.mark.parametrize(("seconds", "words"), [(600, "5 seconds ahead of"), (-600, "5 minutes behind")])
def test_a_site_is_told_that_its_clock_is_off(link, monkeypatch, seconds, words):
    monkeypatch.setattr(
        "flwr.supernode.node_auth_http_interceptor.now",
        lambda: datetime.now(UTC) + timedelta(seconds=seconds),
    )
    with link.site("north") as (told, _):
        until(lambda: told)
    assert f"clock is over {words} the hub's" in told[0]


def test_a_site_is_told_that_its_key_is_not_listed(link):
    with link.site("nobody", key=new_key()) as (told, _):
        until(lambda: told)
    assert "does not list this site's key" in told[0]


def test_a_damaged_node_file_makes_a_site_wait_for_its_next_login(link):
    with link.site("west") as (told, _):
        until(lambda: told)
    node = link.folder.path.parent / "west.node"
    number = node.read_bytes()
    for damaged in (b"", b"\xff\x00", b"-1", b"9" * 30, b"12", number):
        node.write_bytes(damaged)
        with link.site("west") as (told, serving):
            until(lambda: told or serving.done())
        assert serving.result() is None
        assert ("Connected" if damaged == number else "passes within a minute") in told[0]


def test_a_removed_site_is_out_at_once_and_the_hub_stops(link):
    key, remove = link.keys["east"], ["remove", "east", "--folder", str(link.folder.path)]

    def remove_while_waiting(silent, seconds):
        assert hub_command.main(remove) == 0  # A second call would fail: the hub must stop before it.

    with link.tls() as connection, link.site("east") as (told, _):
        try:
            assert link.end.exchange({3: b"hello"}, patiently) == {3: b"hello"}
            assert is_let_through(connection, key)
            with pytest.raises(LinkError, match=r"'east' was removed .* `python -m fedsim\.hub add`"):
                link.end.exchange({0: b"north does not serve"}, remove_while_waiting)
            connection.sendall(head(signed(key), 100))
            assert read_to_end(connection).startswith(b"HTTP/1.1 403")
            until(lambda: "has removed this site" in told[-1])
        finally:
            link.folder.add(Card("east", public_text(key.public_key())))
        assert link.end.exchange({3: b"again"}, patiently) == {3: b"again"}


def test_hub_run_stops_when_a_site_is_removed(consortium, hospitals, keys, monkeypatch, capsys):
    sites = consortium(hospitals((200, 150)))
    for folder in sites.folders.values():
        sites.hub.add(folder.card)
    (study := sites.root / "study.json").write_text(sites.draft(*keys("ill"), "model=glm").text, "utf-8")
    monkeypatch.setattr(hub_command, "notice", lambda listening: sites.hub.remove("south"))
    words = ["--folder", str(sites.hub.path), "--wait", str(PATIENCE), f"output={sites.root / 'out'}"]
    assert hub_command.main(["run", str(study), *words]) == 1
    assert "The site 'south' was removed" in capsys.readouterr().err


def test_a_connection_that_stalls_is_closed(tmp_path):
    limits = {"stranger_seconds": 2, "request_seconds": 2, "idle_seconds": NEVER}
    with open_link(tmp_path, **limits) as link, ExitStack() as stack:
        stalled = []
        for port in (link.end.port, link.hub_port):
            for dial, sent in [
                (link.tls, b""),
                (link.tls, head()[:30]),
                (link.tcp, b""),
                (link.tcp, b"\x16\x03\x01\x02\x00\x01"),  # the start of TLS's first message
            ]:
                stalled.append(stack.enter_context(dial(port)))
                stalled[-1].sendall(sent)
        stalled.append(stack.enter_context(link.tls()))
        stalled[-1].sendall(head(signed(link.keys["north"]), 100) + b"half a body")
        for connection in stalled:
            connection.settimeout(PATIENCE / 2)  # The event loop's own limit for TLS is 60 s.
        with link.tls() as dripping, pytest.raises((ConnectionError, ssl.SSLError)):
            for _ in range(10 * PATIENCE):
                dripping.sendall(b"P")
                time.sleep(0.1)
        assert [read_to_end(each) for each in stalled] == [b""] * 9


@ON_LINUX
def test_keyless_requests_of_800_mb_leave_the_link_small_and_a_study_as_usual(consortium, hospitals, keys):
    sites, sent = consortium(hospitals((200, 150))), []
    study_file = sites.approved(*keys("ill"), "model=glm", "folds=1", "explain=none", "alone=false")
    site_keys = {name: read_key(folder.path / "site.key") for name, folder in sites.folders.items()}
    others = set(psutil.Process().children())
    with ExitStack() as stack:
        end = stack.enter_context(
            sites.hub.link([each.card.key for each in sites.folders.values()], ("127.0.0.1", 0))
        )
        [process] = set(psutil.Process().children()) - others
        link, computing = Link(sites.hub, end, site_keys), threading.Lock()

        def answer(folder, request):
            with computing, closing(folder.ledger()) as ledger:
                return Respondent(folder, ledger).answer(request)

        for name, folder in sites.folders.items():
            stack.enter_context(link.site(name, partial(answer, folder)))

        def flood(port, path, length):
            with link.tls(port) as connection:
                connection.sendall(head(None, length, path))
                sent.append(send_huge_body(connection, chunked=length is None))

        def carry(requests, waiting):
            """Each of the study's exchanges has four such requests beside it."""
            with ThreadPoolExecutor(4) as pool:
                floods = [
                    pool.submit(flood, port, path, length)
                    for port, path in ((end.port, SITE_PATH), (link.hub_port, HUB_PATH))
                    for length in (HUGE, None)
                ]
                replies = end.exchange(requests, waiting)
            assert [each.result() for each in floods] == [None] * 4
            return replies

        study = checked_study(study_file, output=sites.root / "beside", report=False, workers=1)
        run_at_sites(study, lambda: nullcontext(Sites(study_file, carry, PATIENCE)))
        status = Path(f"/proc/{process.pid}/status").read_text()
        assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < 300e6
        assert len(sent) >= 20 and max(sent) < HUGE / 10
    assert fedsim.load(study.folder).scores.equals(sites.carry_out(study_file).scores)


def test_the_hessian_of_the_largest_glm_passes(tmp_path):
    hessian = bytes(128_000_000)
    with open_link(tmp_path) as link, link.site("north", lambda request: hessian):
        assert link.end.exchange({0: b"hello"}, patiently)[0] == hessian
