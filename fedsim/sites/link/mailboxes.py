"""Each site's open request at the hub, and the handler that hands it out and takes the reply in."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress

from fedsim.sites.link.connections import Connection, Head, Port
from fedsim.sites.link.gate import STATUS, Gate, Refused
from fedsim.sites.link.log import LinkLog
from fedsim.sites.link.wire import HELLO, Header, Reason, shown_release


class OpenRequest:
    """A request for one site. It is handed out whenever that site asks for work, until its reply is in."""

    def __init__(self, content: bytes) -> None:
        self.name, self.content = secrets.token_hex(16), content
        self.reply: Future[bytes] = Future()
        self.progressed_at = time.monotonic()
        self._farthest = 0

    def note_progress(self, position: int) -> None:
        """Note how many bytes of the request and then of its reply have crossed. A new try is no progress."""
        if position > self._farthest:
            self._farthest, self.progressed_at = position, time.monotonic()


class Mailboxes:
    """Serves the sites' open requests. Its methods run in the port's thread.

    `other_releases` has the release of each site that last dialled with another one than the hub's.
    """

    def __init__(self, port: Port, gate: Gate, hold_seconds: float, log: LinkLog) -> None:
        self._port, self._gate, self._hold_seconds, self._log = port, gate, hold_seconds, log
        self._open: dict[int, OpenRequest] = {}
        self._has_request = [asyncio.Event() for _ in gate.sites]
        self.other_releases: list[str | None] = [None] * len(gate.sites)

    def post(self, requests: Mapping[int, OpenRequest]) -> None:
        """Make these the open requests, in the place of any that the hub has given up."""
        self._open = dict(requests)
        for site, has_request in enumerate(self._has_request):
            if site in requests:
                has_request.set()
            else:
                has_request.clear()

    async def handle(self, connection: Connection, head: Head) -> None:
        """Answer one HTTP request, or refuse it."""
        try:
            site = self._gate.caller(head)
            self._port.admit(connection, site)
            self.other_releases[site] = None
            await self._take_reply(connection, head, site)
            if head.path == HELLO:
                await self._greet(connection, site)
            else:
                await self._hand_out(connection, site)
        except Refused as refused:
            await self._refuse(connection, head, refused)

    async def _greet(self, connection: Connection, site: int) -> None:
        headers = {
            Header.SESSION: self._gate.session,
            Header.LIMIT: str(self._gate.body_bytes),
            Header.REQUEST: self._open[site].name if site in self._open else "",
        }
        await connection.respond(204, headers)

    async def _take_reply(self, connection: Connection, head: Head, site: int) -> None:
        """Read a request's body, and keep it if it is the reply that the hub waits for."""
        request = self._open.get(site)
        if request is None or request.name != head.headers.get(Header.REQUEST):
            async for _ in connection.read_body():
                pass
            return
        body, digest = bytearray(), hashlib.sha256()
        async for piece in connection.read_body():
            body += piece
            digest.update(piece)
            request.note_progress(len(request.content) + len(body))
        if digest.hexdigest() != head.headers.get(Header.SHA256):
            raise Refused(Reason.OTHER_CONTENT, site)
        if self._open.get(site) is request:  # Another connection may have been faster.
            del self._open[site]
            self._has_request[site].clear()
            request.reply.set_result(bytes(body))

    async def _hand_out(self, connection: Connection, site: int) -> None:
        """Respond with the site's next request as soon as there is one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._hold_seconds):
                await self._has_request[site].wait()
        self._gate.require_listed(site)
        if request := self._open.get(site):
            headers = {Header.REQUEST: request.name}
            await connection.respond(200, headers, request.content, request.note_progress)
        else:
            await connection.respond(204, {})

    async def _refuse(self, connection: Connection, head: Head, refused: Refused) -> None:
        reason, site = refused.reason, refused.site
        headers = {Header.REFUSAL: str(reason)}
        if site is not None and reason == Reason.OTHER_RELEASE:
            headers[Header.RELEASE] = self._gate.release
        caller = "a stranger" if site is None else self._gate.sites[site].name
        self._log.write(f"Refused {caller} ({reason})", connection.address)
        await connection.refuse(STATUS[reason], headers)
        # Only now, since the hub then stops, and the site should have heard why.
        if site is not None and reason == Reason.OTHER_RELEASE:
            self.other_releases[site] = shown_release(head.headers)
