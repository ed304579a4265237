"""The hub's port: HTTP over TLS, with each connection counted and timed from the moment that it is accepted.

A stock server such as uvicorn hears of a connection only after TLS, has no time limit for headers, and at its
limit of connections refuses sites and strangers alike. So connections are accepted here, and h11 parses them.
"""

import asyncio
import ipaddress
import socket
import ssl
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

import h11

from fedsim.errors import cause_of
from fedsim.sites.link.limits import PIECE_BYTES, Limits
from fedsim.sites.link.log import LinkLog

_HEADER_PIECE_BYTES = 1024
_LINGER_SECONDS = 1.0
_ACCEPT_RETRY_SECONDS = 0.1


class Head(NamedTuple):
    """An HTTP request without its body. The headers' names are in lower case."""

    method: str
    path: str
    headers: Mapping[str, str]


def network_of(address: str) -> str:
    """Return the address, or for IPv6 its /64, since one machine can hold all of that."""
    parsed = ipaddress.ip_address(address)
    if isinstance(parsed, ipaddress.IPv4Address):
        return address
    return str(parsed.ipv4_mapped or ipaddress.ip_network((int(parsed), 64), strict=False))


class Connection:
    """One caller's connection. `site` is its number in the study, once it has shown a listed signature."""

    def __init__(self, address: str, limits: Limits) -> None:
        self.address, self.network = address, network_of(address)
        self.site: int | None = None
        self._limits, self._reader = limits, asyncio.StreamReader()
        self._http = h11.Connection(h11.SERVER, limits.header_bytes)
        self._writer: Any = None

    async def start_tls(self, accepted: socket.socket, tls: ssl.SSLContext) -> None:
        loop, protocol = asyncio.get_running_loop(), asyncio.StreamReaderProtocol(self._reader)
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, accepted, ssl=tls)
        self._writer = asyncio.StreamWriter(transport, protocol, self._reader, loop)

    async def _next_event(self, piece_bytes: int) -> Any:
        """Read until the parser has an event. Raises `ConnectionError` if the caller has hung up."""
        while (event := self._http.next_event()) is h11.NEED_DATA:
            async with asyncio.timeout(self._limits.silent_seconds):
                piece = await self._reader.read(piece_bytes)
            if not piece:
                raise ConnectionResetError
            self._http.receive_data(piece)
        return event

    async def read_head(self) -> Head:
        """Read the next request as far as its headers."""
        request = await self._next_event(_HEADER_PIECE_BYTES)
        headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
        return Head(request.method.decode(), request.target.decode(), headers)

    async def read_body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next_event(PIECE_BYTES), h11.Data):
            yield event.data

    async def respond(
        self,
        status: int,
        headers: Mapping[Any, str],
        body: bytes = b"",
        on_progress: Callable[[int], None] = lambda sent: None,
    ) -> None:
        """Send a response. `on_progress` is told how many bytes of its body have been sent."""
        fields = [(str(name), str(value)) for name, value in headers.items()]
        if status != 204:
            fields.append(("content-length", str(len(body))))
        head = self._http.send(h11.Response(status_code=status, headers=fields))
        for start in range(0, len(body) or 1, PIECE_BYTES):
            piece = body[start : start + PIECE_BYTES]
            self._writer.write(head + self._http.send(h11.Data(piece)))
            head = b""
            async with asyncio.timeout(self._limits.silent_seconds):
                await self._writer.drain()
            on_progress(start + len(piece))
        self._http.send(h11.EndOfMessage())  # After a stated length, this adds no byte.

    async def refuse(self, status: int, headers: Mapping[Any, str]) -> None:
        """Send a last response, and linger. Closing at once could reset it before the caller has read why."""
        await self.respond(status, {**headers, "connection": "close"})
        with suppress(TimeoutError, asyncio.IncompleteReadError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await self._reader.readexactly(PIECE_BYTES)

    def start_next_request(self) -> bool:
        """Get ready for another request, and return whether one may follow."""
        if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._http.start_next_cycle()
        return True

    def close(self) -> None:
        if self._writer is not None:
            self._writer.transport.abort()


Handler = Callable[[Connection, Head], Awaitable[None]]


class Port:
    """A listening socket and its open connections, oldest first. A newcomer is never the one turned away."""

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext, limits: Limits, log: LinkLog) -> None:
        self._listener, self._tls, self._limits, self._log = listener, tls, limits, log
        self._open: dict[Connection, asyncio.Task[None]] = {}

    @contextmanager
    def serving(self, handle: Handler) -> Iterator[asyncio.AbstractEventLoop]:
        """Serve in a thread for the block, and yield its event loop."""
        # Windows's default loop can close the listening socket when one caller resets (CPython gh-93821).
        with closing(asyncio.SelectorEventLoop()) as loop:
            loop.set_exception_handler(lambda _, context: self._log.write("A fault", context["message"]))
            ended = asyncio.Event()
            thread = threading.Thread(
                target=loop.run_until_complete, args=(self._serve(handle, ended),), daemon=True
            )
            thread.start()
            try:
                yield loop
            finally:
                loop.call_soon_threadsafe(ended.set)
                thread.join()

    async def _serve(self, handle: Handler, ended: asyncio.Event) -> None:
        accepting = asyncio.create_task(self._accept_all(handle))
        await ended.wait()
        accepting.cancel()
        for connection in list(self._open):
            self._drop(connection)
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})

    async def _accept_all(self, handle: Handler) -> None:
        self._listener.setblocking(False)
        while True:
            try:
                accepted, address = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                self._log.write("Cannot accept a connection", str(error))
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            self._make_room_for_stranger()
            connection = Connection(address[0], self._limits)
            self._open[connection] = asyncio.create_task(self._converse(connection, accepted, handle))
            await asyncio.sleep(0)  # In a flood, accepting never waits, and nothing else would run.

    async def _converse(self, connection: Connection, accepted: socket.socket, handle: Handler) -> None:
        """Pass a connection's requests to the handler, until one is refused or the caller is gone."""
        try:
            async with asyncio.timeout(self._limits.stranger_seconds):
                await connection.start_tls(accepted, self._tls)
                head = await connection.read_head()
            await handle(connection, head)
            while connection.start_next_request():
                async with asyncio.timeout(self._limits.silent_seconds):
                    head = await connection.read_head()
                await handle(connection, head)
        except OSError:
            pass  # It has hung up, stalled, or failed at TLS.
        except h11.RemoteProtocolError:
            self._log.write("Closed a connection with malformed or endless headers", connection.address)
        except Exception as error:
            self._log.write("A fault", cause_of(error))
        finally:
            self._open.pop(connection, None)
            connection.close()

    def _drop(self, connection: Connection) -> None:
        self._open.pop(connection).cancel()

    def _make_room_for_stranger(self) -> None:
        """At the limit of strangers, drop the oldest of the network that has most.

        A site is a stranger until its first request. A flood from elsewhere pushes out only itself.
        """
        strangers = [connection for connection in self._open if connection.site is None]
        if len(strangers) >= self._limits.stranger_connections:
            counts = Counter(connection.network for connection in strangers)
            oldest = max(strangers, key=lambda connection: counts[connection.network])
            self._log.write("Closed a connection, as too many are open without a key", oldest.address)
            self._drop(oldest)

    def admit(self, connection: Connection, site: int) -> None:
        """Count a connection as a site's, and drop that site's oldest beyond its limit.

        A site that lost its network leaves dead connections behind.
        """
        connection.site = site
        of_site = [other for other in self._open if other.site == site]
        for oldest in of_site[: -self._limits.site_connections]:
            self._drop(oldest)


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket. Raises `OSError` if this machine has no such address, or the port is taken."""
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((host, port), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each response waits 40 ms for an ACK
    return listener
