"""The link's connections, each with a deadline and counted from the moment that it is accepted.

uvicorn hears of a connection only after TLS, has no time limit for headers, and at its limit of connections
refuses sites and strangers alike. So connections are accepted here, and uvicorn speaks HTTP on them.
"""

import asyncio
import ipaddress
import logging
import socket
from collections import Counter
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from fedsim.sites.link.limits import Limits

_END_OF_HEADERS = b"\r\n\r\n"
_LINGER_SECONDS, _LINGER_BYTES = 1.0, 65536
_ACCEPT_RETRY_SECONDS = 0.1
_log = logging.getLogger(__name__)


def network_of(address: str) -> str:
    """Return the address, or for IPv6 its /64, since one machine can hold all of that."""
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv4Address):
        return address
    return str(parsed.ipv4_mapped or ipaddress.ip_network((int(parsed), 64), strict=False))


class Connection(asyncio.Protocol):
    """One caller's connection. Until the gate calls `admit`, uvicorn gets one request's headers at most."""

    def __init__(self, port: "Port", accepted: socket.socket, address: str) -> None:
        self.address, self.network = address, network_of(address)
        self.caller: str | None = None
        self.closed = asyncio.Event()
        self._port, self._socket, self._limits = port, accepted, port.limits
        self._transport: Any = None
        self._http: Any = None
        self._held = b""
        self._refused, self._discarded = False, 0
        self._deadline = asyncio.get_running_loop().call_later(self._limits.stranger_seconds, self.drop)

    def admit(self, caller: str) -> None:
        """Read the body of this request, which has proved to come from `caller`."""
        if self.closed.is_set():
            return
        self._drop_after(self._limits.request_seconds)
        if self.caller is None:
            self.caller = caller
            self._port.make_room_for_caller(caller)
            self._transport.resume_reading()
            held, self._held = self._held, b""
            if held:
                self._http.data_received(held)

    def refuse(self) -> None:
        """Close the connection soon. Closing at once could reset it before the caller has read why."""
        if self.closed.is_set():
            return
        self._refused, self._held = True, b""
        self._drop_after(min(_LINGER_SECONDS, self._limits.stranger_seconds))
        self._transport.resume_reading()

    def drop(self) -> None:
        """Close now, whether or not TLS has begun."""
        if self._transport is not None:
            self._transport.abort()
        else:
            with suppress(OSError):  # The handshake then fails, and the event loop closes the socket.
                self._socket.shutdown(socket.SHUT_RDWR)
        self._forget()

    def _drop_after(self, seconds: float) -> None:
        self._deadline.cancel()
        self._deadline = asyncio.get_running_loop().call_later(seconds, self.drop)

    def _forget(self) -> None:
        self._deadline.cancel()
        self._held = b""
        self.closed.set()
        if self in self._port.connections:
            self._port.connections.remove(self)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self.closed.is_set():
            transport.abort()
            return
        self._http = self._port.server.http_protocol(self)
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self.closed.is_set():
            return
        if self._refused:
            self._discarded += len(data)
            if self._discarded > _LINGER_BYTES:
                self.drop()
        elif self.caller is not None:
            self._http.data_received(data)
        else:
            self._read_headers(data)

    def _read_headers(self, data: bytes) -> None:
        """Buffer a stranger's bytes until the headers are whole, and pass only those to uvicorn."""
        self._held += data
        end = self._held.find(_END_OF_HEADERS, 0, self._limits.header_bytes)
        if end >= 0:
            end += len(_END_OF_HEADERS)
            headers, self._held = self._held[:end], self._held[end:]
            self._transport.pause_reading()
            self._http.data_received(headers)
        elif len(self._held) >= self._limits.header_bytes:
            _log.warning("Closed a connection from %s: its headers are too long.", self.address)
            self.drop()

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        http, self._http, self._transport = self._http, None, None
        if http is not None:
            http.connection_lost(error)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


class Port:
    """A listening socket and its open connections, oldest first. A newcomer is never the one turned away."""

    def __init__(self, server: "LimitedServer", listener: socket.socket) -> None:
        self.server, self.limits, self._listener = server, server.limits, listener
        self.connections: list[Connection] = []
        self._handshakes: set[asyncio.Task[None]] = set()  # The event loop keeps no task alive.

    async def accept_all(self) -> None:
        """Accept connections until cancelled, and start TLS on each."""
        self._listener.setblocking(False)
        while True:
            try:
                accepted, address = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                _log.warning("Cannot accept a connection: %s", error)
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            self._make_room_for_stranger()
            self.connections.append(connection := Connection(self, accepted, address[0]))
            self._handshakes.add(task := asyncio.create_task(self._start_tls(connection, accepted)))
            task.add_done_callback(self._handshakes.discard)
            await asyncio.sleep(0)  # In a flood, accepting never waits, and nothing else would run.

    async def _start_tls(self, connection: Connection, accepted: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: connection, accepted, ssl=self.server.config.ssl)
        except OSError:
            connection.drop()

    def _make_room_for_stranger(self) -> None:
        """At the limit of strangers, drop the oldest of the network that has most.

        A site is a stranger until its first request. A flood from elsewhere pushes out only itself.
        """
        strangers = [connection for connection in self.connections if connection.caller is None]
        if len(strangers) >= self.limits.stranger_connections:
            counts = Counter(connection.network for connection in strangers)
            oldest = max(strangers, key=lambda connection: counts[connection.network])
            _log.warning("Closed a connection from %s: too many are open without a key.", oldest.address)
            oldest.drop()

    def make_room_for_caller(self, caller: str) -> None:
        """Drop a caller's oldest connections beyond its limit.

        A site that lost its network leaves dead connections behind.
        """
        callers = [connection for connection in self.connections if connection.caller == caller]
        for connection in callers[: -self.limits.caller_connections]:
            connection.drop()


class LimitedServer(uvicorn.Server):
    """Serves an app over TLS within the limits. A request's `scope["state"]` has its `connection`."""

    def __init__(self, app: Any, certificate: str, key: str, limits: Limits) -> None:
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            log_config=None,
            access_log=False,
            ws="none",
            proxy_headers=False,
            h11_max_incomplete_event_size=limits.header_bytes,
            timeout_keep_alive=limits.idle_seconds,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self.limits = limits
        self._accepting: dict[Port, asyncio.Task[None]] = {}

    def http_protocol(self, connection: Connection) -> H11Protocol:
        """Make a connection's HTTP parser: h11, since uvicorn's other one takes headers of any size."""
        return H11Protocol(self.config, self.server_state, {**self.lifespan.state, "connection": connection})

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        for listener in sockets or []:
            listener.listen(self.config.backlog)
            port = Port(self, listener)
            self._accepting[port] = asyncio.create_task(port.accept_all())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for port, accepting in self._accepting.items():
            accepting.cancel()
            for connection in list(port.connections):
                connection.drop()
        await asyncio.wait(self._accepting.values())
        await super().shutdown(sockets)
