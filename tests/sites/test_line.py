"""The link over lines that are slow, break, or have a proxy. benchmarks/link.py has the full sizes."""

import base64
import os
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

from fedsim.errors import SettingsError
from fedsim.sites.link.proxies import proxy_for
from fedsim.sites.link.site_end import SiteEnd

HUB = "hub.test"
"""Nothing looks this name up: the mock proxies lead to the link on loopback."""


def counted(answer, asked):
    def counting(request):
        asked.append(request)
        return answer(request)

    return counting


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("fedsim.sites.link.site_end._REDIAL_SECONDS", 0.05)


def test_the_link_carries_empty_repeated_and_large_messages_whole(open_link):
    hessian = np.random.default_rng(0).bytes(128_000_000)  # of the largest GLM
    with (
        open_link() as link,
        link.site("north", lambda request: request[::-1] if request != b"H" else hessian),
    ):
        for request in b"", b"ab", b"ab", hessian[:5_000_000]:
            assert link.exchange({0: request}) == {0: request[::-1]}
        assert link.exchange({0: b"H"})[0] == hessian


def test_an_exchange_is_one_post_of_each_site(open_link, monkeypatch, until):
    posts, post = [], SiteEnd._post
    monkeypatch.setattr(SiteEnd, "_post", lambda *given: posts.append(given) or post(*given))
    with ExitStack() as sites, open_link(hold_seconds=3600) as link:
        for name in ("north", "south"):
            sites.enter_context(link.site(name))
        until(lambda: len(posts) == 4)  # Each has said hello, and waits.
        for number in range(50):
            assert link.exchange({0: b"%d" % number, 1: b"-"}) == {0: b"%d" % number, 1: b"-"}
        assert len(posts) == 4 + 2 * 50


def test_a_reply_that_takes_longer_than_every_time_limit_arrives_once(open_link, slow_line):
    reply, asked, silences = bytes(16_000_000), [], []
    with (
        open_link(silent_seconds=1.5) as link,
        slow_line(link.end.port, rate=3e6) as line,
        link.site("north", counted(lambda request: reply, asked), port=line.port),
    ):
        assert link.end.exchange({0: b"hello"}, lambda silent, seconds: silences.append(seconds))[0] == reply
    assert len(asked) == 1 and len(reply) < line.up < 1.01 * len(reply)
    assert max(silences) < 3  # --wait does not run out while bytes arrive.


def test_a_step_that_outlasts_its_connection_is_not_asked_again(open_link, slow_line):
    request, asked = np.random.default_rng(0).bytes(100_000), []
    with (
        open_link(silent_seconds=1) as link,
        slow_line(link.end.port) as line,
        link.site("north", counted(lambda _: time.sleep(2.5) or b"done", asked), port=line.port) as (
            notices,
            _,
        ),
    ):
        assert link.exchange({0: request}) == {0: b"done"}
        assert notices == ["Connected to the hub."]
    assert len(asked) == 1 and line.dialled == 2 and line.down < 1.2 * len(request)


@pytest.mark.parametrize("cut_in", ["down", "up"])
def test_a_line_that_breaks_in_a_request_or_a_reply_costs_no_second_step(open_link, slow_line, until, cut_in):
    request, asked = np.random.default_rng(0).bytes(1_000_000), []
    with (
        open_link() as link,
        slow_line(link.end.port, rate=3e6) as line,
        link.site("north", counted(lambda content: content[::-1], asked), port=line.port),
    ):
        threading.Thread(target=lambda: (until(lambda: getattr(line, cut_in) > 1e5), line.cut())).start()
        assert link.exchange({0: request}) == {0: request[::-1]}
    assert asked == [request] and line.dialled == 2


def test_a_reply_that_has_arrived_is_not_sent_again_after_a_break(open_link, slow_line, until):
    reply = bytes(1_000_000)
    with (
        ExitStack() as stack,
        open_link(hold_seconds=3600) as link,
        slow_line(link.end.port) as line,
    ):
        stack.enter_context(link.site("north", lambda request: request or reply, port=line.port))
        assert link.exchange({0: b""}) == {0: reply}
        line.cut()
        assert link.exchange({0: b"next"}) == {0: b"next"}
    assert line.up < 1.1 * len(reply)


def http_proxy(status, heard):
    def preamble(caller):
        heard.append(caller.recv(4096))
        caller.sendall(b"HTTP/1.1 %d \x1b[2Jforeign words\r\ncontent-length: 0\r\n\r\n" % status)
        return status == 200

    return preamble


def socks_proxy(reply, heard):
    def preamble(caller):
        caller.recv(4096)
        caller.sendall(b"\x05\x00")
        heard.append(caller.recv(4096))
        caller.sendall(bytes([5, reply, 0, 1, 127, 0, 0, 1, 0, 0]))
        return reply == 0

    return preamble


@pytest.mark.parametrize(
    ("variable", "scheme", "proxy", "code", "expected"),
    [
        ("HTTPS_PROXY", "http://ann:s3cret@", http_proxy, 200, base64.b64encode(b"ann:s3cret")),
        ("https_proxy", "", http_proxy, 200, b"CONNECT hub.test:8443"),
        ("ALL_PROXY", "socks5://", socks_proxy, 0, b"hub.test"),
    ],
)
def test_a_site_dials_through_the_proxy(
    open_link, slow_line, monkeypatch, variable, scheme, proxy, code, expected
):
    heard = []
    with open_link(HUB) as link, slow_line(link.end.port, preamble=proxy(code, heard)) as line:
        monkeypatch.setenv(variable, f"{scheme}127.0.0.1:{line.port}")
        monkeypatch.setenv("NO_PROXY", "localhost,[::1],10.0.0.0/8")
        with link.site("north", port=8443):
            assert link.exchange({0: b"hello"}) == {0: b"hello"}
    assert expected in heard[0]


@pytest.mark.parametrize(
    ("scheme", "proxy", "code", "words"),
    [
        ("http", http_proxy, 403, "refuses to connect to hub.test:8443 (HTTP 403). Ask your IT staff"),
        ("http", http_proxy, 407, "asks for a login, or refuses the one given (HTTP 407)"),
        ("http", http_proxy, 503, "cannot reach the hub at hub.test:8443 (HTTP 503)"),
        ("socks5", socks_proxy, 2, "refuses to connect to hub.test:8443"),
        ("socks5", socks_proxy, 5, "cannot reach the hub at hub.test:8443"),
        ("socks5", http_proxy, 400, "cannot be reached, or has cut the connection"),
    ],
)
def test_a_proxys_refusal_is_named_as_such(
    open_link, slow_line, monkeypatch, until, scheme, proxy, code, words
):
    with open_link(HUB) as link, slow_line(link.end.port, preamble=proxy(code, [])) as line:
        login = "ann:s3cret@" if scheme == "http" else ""
        monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://{login}127.0.0.1:{line.port}")
        with link.site("north", port=8443) as (notices, serving):
            until(lambda: notices or serving.done())
    assert serving.result() is None
    assert f"The proxy 127.0.0.1:{line.port} {words}" in notices[0]
    assert "s3cret" not in notices[0] and "foreign" not in notices[0]


def test_loopback_and_exempt_hosts_take_no_proxy_and_a_bad_one_is_named(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "[::1], .inside.test,other.test:8443,[2001:db8::1]")
    for bad in (
        "socks4://ann:s3cret@proxy.test:1080",
        "http://proxy.test:port",
        "http://",
        "proxy.test:99999",
    ):
        monkeypatch.setenv("ALL_PROXY", bad)
        for host in ("127.0.0.1", "::1", "localhost", "hub.inside.test", "other.test", "2001:db8::1"):
            assert proxy_for(host, 8443) is None
        with pytest.raises(SettingsError, match="The proxy in ALL_PROXY cannot be used") as raised:
            proxy_for(HUB, 8443)
        assert "s3cret" not in str(raised.value)
