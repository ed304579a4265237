"""The link's gate and limits, on loopback: strangers, listed sites and removed ones."""

import hashlib
import random
import socket
import ssl
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from fedsim.errors import LinkError
from fedsim.sites.cards import Card
from fedsim.sites.hub import command as hub_command
from fedsim.sites.hub.folder import HubFolder
from fedsim.sites.keys import fingerprint, new_key, public_text, sign
from fedsim.sites.link.connections import network_of
from fedsim.sites.link.wire import EXCHANGE, HELLO, signed_text
from fedsim.study.source import fedsim_digest

PATIENCE = 60
"""The longest that a test waits. A limit that must not be the cause of a closing is far longer."""
NEVER = 3600
HUGE = 800_000_000


def head(headers=None, length=0, path=EXCHANGE):
    """A request without its body. With no `length`, the body is chunked."""
    framing = {"transfer-encoding": "chunked"} if length is None else {"content-length": length}
    fields = {"host": "hub", **framing, **(headers or {})}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def signed(link, name, length=0, path=EXCHANGE, signer=None, hub=None, **changes):
    """The headers of a site's request."""
    key = link.keys.get(name) or new_key()
    headers = {
        "fedsim-key": fingerprint(public_text(key.public_key())),
        "fedsim-session": link.end._gate.session,
        "fedsim-release": fedsim_digest(),
        **({} if length is None else {"content-length": str(length)}),
        **{f"fedsim-{header}": value for header, value in changes.items()},
    }
    text = signed_text(hub or fingerprint(link.folder.invitation.authority), path, headers)
    return headers | {"fedsim-signature": sign(signer or key, text)}


def tcp(link, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", link.end.port), PATIENCE, (source, 0))


def tls(link, connection=None):
    trusted = ssl.create_default_context(cadata=link.folder.invitation.authority)
    return trusted.wrap_socket(connection or tcp(link), server_hostname="127.0.0.1")


def read_to_end(connection):
    """All that the link sends before it closes. A connection that stays open raises `TimeoutError`."""
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while len(received) < 100_000 and (more := connection.recv(4096)):
            received += more
    return received


def is_let_through(connection, link, name):
    connection.sendall(head(signed(link, name, path=HELLO), path=HELLO))
    return connection.recv(4096).startswith(b"HTTP/1.1 204")


def send_huge_body(connection, chunked=False):
    """Go on sending, whatever the link answers. Returns how many bytes got out."""
    block, sent = bytes(1_000_000), 0
    framed = b"%x\r\n%b\r\n" % (len(block), block) if chunked else block
    with suppress(ConnectionError, ssl.SSLError):
        while sent < HUGE:
            connection.sendall(framed)
            sent += len(block)
    return sent


@pytest.fixture(scope="module")
def link(open_link):
    """A link with small limits on size and connections, and none on time."""
    sizes = {"stranger_connections": 8, "site_connections": 2, "body_bytes": 2_000_000}
    with open_link(stranger_seconds=NEVER, silent_seconds=NEVER, **sizes) as opened:
        yield opened


def test_a_request_is_refused_on_its_headers_and_its_connection_closed(link):
    north = signed(link, "north")
    cases = [
        (head(length=HUGE), 401, "unknown key"),
        (head(length=None), 401, "unknown key"),
        (head({"expect": "100-continue"}, HUGE), 401, "unknown key"),
        (head() + head(north), 401, "unknown key"),
        (head(signed(link, "nobody", HUGE)), 401, "unknown key"),
        (head(signed(link, "north", HUGE, signer=new_key())), 401, "unknown key"),
        (head(signed(link, "north", hub="another hub")), 401, "unknown key"),
        (head(signed(link, "north", path=HELLO)), 401, "unknown key"),
        (head(north | {"fedsim-signature": "é!"}), 401, "unknown key"),
        (head(north | {"content-length": 5}), 401, "unknown key"),
        (head(north | {"fedsim-sha256": "0" * 64}), 401, "unknown key"),
        (head(north | {"fedsim-request": "another"}), 401, "unknown key"),
        (head(north, path="/v1/control/start-run"), 404, "no such path"),
        (head(signed(link, "north", session="an earlier one")), 409, "other session"),
        (head(signed(link, "north", None), None), 411, "no length"),
        (head(signed(link, "north", HUGE)), 413, "too large"),
        (head(signed(link, "north", 5, HELLO), path=HELLO), 413, "too large"),
    ]

    def answer_to(case):
        with tls(link) as connection:
            connection.sendall(case[0])
            return read_to_end(connection).decode()

    with ThreadPoolExecutor(7) as pool:
        for (request, status, reason), answer in zip(cases, pool.map(answer_to, cases), strict=True):
            assert answer.startswith(f"HTTP/1.1 {status}") and answer.count("HTTP/1.1") == 1, request
            assert f"fedsim-refusal: {reason}\r\n" in answer, request


def test_only_the_signed_body_of_the_site_that_was_asked_counts_as_its_reply(link, until):
    def post(name, request, body):
        digest = hashlib.sha256(b"yes").hexdigest()
        with tls(link) as connection:
            connection.sendall(head(signed(link, name, 3, request=request, sha256=digest)) + body)
            return connection.recv(4096)

    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(link.exchange, {0: b"hello"})
        until(lambda: b"hello" in post("north", "", b"yes"))
        request = post("north", "", b"yes").partition(b"fedsim-request: ")[2].split()[0].decode()
        assert b"fedsim-refusal: other content" in post("north", request, b"no!")
        assert post("south", request, b"yes").startswith(b"HTTP/1.1 204")
        assert b"hello" in post("north", "another", b"yes") and not replies.done()
        assert post("north", request, b"yes").startswith(b"HTTP/1.1 204")
    assert replies.result() == {0: b"yes"}


@pytest.mark.parametrize("listed", [False, True])
def test_endless_headers_end_the_connection(link, listed):
    with tls(link) as connection:
        if listed:
            assert is_let_through(connection, link, "north")
        connection.sendall(b"POST / HTTP/1.1\r\nlong: " + b"a" * 9000)
        assert read_to_end(connection) == b""


def test_strangers_who_fill_the_port_push_out_each_other_and_no_site(link):
    with ExitStack() as stack:
        earlier = stack.enter_context(tls(link))
        assert is_let_through(earlier, link, "north")
        strangers = [stack.enter_context(dial(link)) for dial in (tcp, tls) * 15]
        assert [read_to_end(stranger) for stranger in strangers[:-8]] == [b""] * 22
        assert is_let_through(earlier, link, "north")
        with link.site("north"):
            assert link.exchange({0: b"hello"}) == {0: b"hello"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_a_flood_from_one_address_spares_a_slow_handshake_from_another(link):
    with ExitStack() as stack:
        slow = stack.enter_context(tcp(link, source="127.0.0.2"))
        strangers = [stack.enter_context(tcp(link)) for _ in range(30)]
        assert read_to_end(strangers[20]) == b""
        assert is_let_through(stack.enter_context(tls(link, slow)), link, "north")


def test_an_ipv6_network_counts_as_one_address():
    assert network_of("2001:db8::1") == network_of("2001:db8::ffff:2") != network_of("2001:db8:0:1::1")
    assert network_of("::ffff:192.0.2.1") == network_of("192.0.2.1") != network_of("::ffff:192.0.2.2")


def test_a_site_keeps_only_its_newest_connections(link):
    with ExitStack() as stack:
        connections = []
        for name in ("south", "north", "north", "north"):
            connections.append(stack.enter_context(tls(link)))
            assert is_let_through(connections[-1], link, name)
        assert read_to_end(connections[1]) == b""
        assert is_let_through(connections[0], link, "south")
        assert is_let_through(connections[2], link, "north")


def test_a_flood_leaves_few_lines_in_the_log(open_link, caplog):
    with open_link() as link:
        for request in (head(), b"no HTTP\r\n\r\n", head({"connection": "upgrade", "upgrade": "h2c"})) * 40:
            with tls(link) as connection:
                connection.sendall(request)
                assert connection.recv(4096)[:12] in (b"HTTP/1.1 401", b"")
            with tcp(link) as connection:
                connection.sendall(b"no TLS at all\r\n\r\n")
    text = (link.folder.path / "link.log").read_text()
    assert "Refused a stranger (unknown key): 127.0.0.1" in text and "fault" not in text
    assert text.count("\n") < 8 and not caplog.records


def test_a_site_stops_and_says_so_when_its_reply_is_too_large(link):
    with link.site("south", lambda request: bytes(30_000_000)) as (_, serving):

        def waiting(silent, seconds):
            assert seconds < PATIENCE
            if serving.done():
                serving.result()

        with pytest.raises(LinkError, match="A reply of 30 MB is more than the 2 MB that the hub takes"):
            link.end.exchange({1: b"hello"}, waiting)


def test_the_hub_sends_no_request_that_is_too_large(link):
    with link.site("south") as (_, serving):
        # Random bytes grow a little when they are compressed.
        for request in (bytes(2_000_001), random.Random(0).randbytes(2_000_000)):
            with pytest.raises(LinkError, match="A request of 3 MB is more than the 2 MB that a site takes"):
                link.exchange({0: b"hello", 1: request})
        assert link.exchange({1: bytes(2_000_000)}) == {1: bytes(2_000_000)}
    serving.result()


@pytest.mark.parametrize("make", [bytes, random.Random(0).randbytes], ids=["decompressed", "as sent"])
def test_a_site_stops_unasked_at_a_request_that_is_too_large(open_link, make, monkeypatch):
    monkeypatch.setattr("fedsim.sites.link.hub_end.HubEnd._require_within_limit", lambda *_: None)
    asked = []
    with open_link(body_bytes=2_000_000) as link, link.site("south", asked.append) as (_, serving):

        def waiting(silent, seconds):
            assert seconds < PATIENCE
            if serving.done():
                serving.result()

        with pytest.raises(LinkError, match="a request of more than the 2 MB that a site takes"):
            link.end.exchange({1: make(3_000_000)}, waiting)
    assert not asked


def test_a_site_is_told_that_its_key_is_not_listed(link, until):
    with link.site("nobody") as (notices, _):
        until(lambda: notices)
    assert "does not list this site's key" in notices[0]


def test_a_site_sends_nothing_to_another_hub(link, until, tmp_path):
    authority = HubFolder.create(tmp_path / "other", "127.0.0.1", 0).invitation.authority
    with link.site("north", authority=authority) as (notices, _):
        until(lambda: notices)
    assert "is not the hub of the invitation" in notices[0]


def test_a_site_of_another_release_is_asked_nothing_and_both_ends_say_so(open_link, until):
    asked, other = [], "0123456789abcdef"
    with open_link() as link:
        with link.site("south", asked.append, release=other) as (notices, _):
            with pytest.raises(
                LinkError, match=f"'south' runs release {other} .* this hub {fedsim_digest()}"
            ):
                link.exchange({1: b"hello"})
            until(lambda: notices)
        assert f"hub runs release {fedsim_digest()} of fedsim, and this site {other}" in notices[0]
        assert not asked
        with link.site("south") as (notices, _):
            until(lambda: notices)
            assert link.exchange({1: b"hello"}) == {1: b"hello"}


def test_a_removed_site_is_out_at_once_and_the_hub_stops(link, until):
    remove = ["remove", "east", "--folder", str(link.folder.path)]

    def remove_while_waiting(silent, seconds):
        assert hub_command.main(remove) == 0  # A second call would fail: the hub must stop before it.

    with tls(link) as connection, link.site("east") as (notices, _):
        try:
            assert link.exchange({3: b"hello"}) == {3: b"hello"}
            assert is_let_through(connection, link, "east")
            with pytest.raises(LinkError, match=r"'east' was removed .* `python -m fedsim\.hub add`"):
                link.end.exchange({0: b"north does not serve"}, remove_while_waiting)
            connection.sendall(head(signed(link, "east", 100)))
            assert read_to_end(connection).startswith(b"HTTP/1.1 403")
            until(lambda: "has removed this site" in notices[-1])
        finally:
            link.folder.add(Card("east", public_text(link.keys["east"].public_key())))
        assert link.exchange({3: b"again"}) == {3: b"again"}


def test_hub_run_stops_when_a_site_is_removed(consortium, hospitals, keys, monkeypatch, capsys):
    sites = consortium(hospitals((200, 150)))
    for folder in sites.folders.values():
        sites.hub.add(folder.card)
    (study := sites.root / "study.json").write_text(sites.draft(*keys("ill"), "model=glm").text, "utf-8")
    monkeypatch.setattr(hub_command, "notice", lambda listening: sites.hub.remove("south"))
    words = ["--folder", str(sites.hub.path), "--wait", str(PATIENCE), f"output={sites.root / 'out'}"]
    assert hub_command.main(["run", str(study), *words]) == 1
    assert "The site 'south' was removed" in capsys.readouterr().err


def test_a_connection_that_stalls_is_closed(open_link):
    with open_link(stranger_seconds=2, silent_seconds=2) as link, ExitStack() as stack:
        stalled = []
        for dial, sent in [
            (tls, b""),
            (tls, head()[:30]),
            (tcp, b""),
            (tcp, b"\x16\x03\x01\x02\x00\x01"),  # the start of TLS's first message
            (tls, head(signed(link, "north", 100)) + b"half a body"),
        ]:
            stalled.append(stack.enter_context(dial(link)))
            stalled[-1].sendall(sent)
            stalled[-1].settimeout(PATIENCE / 2)  # The event loop's own limit for TLS is 60 s.
        with tls(link) as dripping, pytest.raises((ConnectionError, ssl.SSLError)):
            for _ in range(10 * PATIENCE):
                dripping.sendall(b"P")
                time.sleep(0.1)
        assert [read_to_end(connection) for connection in stalled] == [b""] * 5


def test_keyless_requests_of_800_mb_take_no_memory_and_stop_no_exchange(link):
    def flood(length):
        with tls(link) as connection:
            connection.sendall(head(None, length))
            return send_huge_body(connection, chunked=length is None)

    with link.site("north"), ThreadPoolExecutor(4) as pool, ExitStack() as stack:
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        floods = [pool.submit(flood, length) for length in (HUGE, None) * 10]
        for number in range(20):
            assert link.exchange({0: bytes([number])}) == {0: bytes([number])}
        assert max(flood.result() for flood in floods) < HUGE / 10
        assert tracemalloc.get_traced_memory()[1] < 40e6
