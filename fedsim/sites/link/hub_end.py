"""The hub's end: it opens the port, gives each site a request, and waits for the replies."""

import asyncio
import math
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import contextmanager

from backports import zstd

from fedsim.errors import LinkError
from fedsim.sites.link.connections import Port, listen
from fedsim.sites.link.gate import Gate
from fedsim.sites.link.limits import Limits
from fedsim.sites.link.log import LinkLog
from fedsim.sites.link.mailboxes import Mailboxes, OpenRequest

_CHECK_SECONDS = 0.2
"""How often a waiting hub checks whether to give up. The last reply wakes it at once."""


class HubEnd:
    """The hub's side of the link. Sites are numbered as the gate lists them, and dial `port`."""

    def __init__(self, port: int, gate: Gate, mailboxes: Mailboxes, loop: asyncio.AbstractEventLoop) -> None:
        self.port, self._gate, self._mailboxes, self._loop = port, gate, mailboxes, loop

    def exchange(
        self, requests: Mapping[int, bytes], waiting: Callable[[list[int], float], None]
    ) -> dict[int, bytes]:
        """Send each site its request, and wait for all replies.

        `waiting` is called with the sites that have not replied, and the most seconds for which one has made
        no progress. It raises to give up.
        """
        self._require_sites()
        compressed = {content: zstd.compress(content) for content in set(requests.values())}
        self._require_within_limit(max(map(len, [*compressed, *compressed.values()]), default=0))
        opened = {site: OpenRequest(compressed[content]) for site, content in requests.items()}
        self._loop.call_soon_threadsafe(self._mailboxes.post, opened)
        while True:
            wait([request.reply for request in opened.values()], _CHECK_SECONDS)
            self._require_sites()
            silent = sorted(site for site, request in opened.items() if not request.reply.done())
            if not silent:
                return {site: request.reply.result() for site, request in opened.items()}
            waiting(silent, time.monotonic() - min(opened[site].progressed_at for site in silent))

    def _require_within_limit(self, size: int) -> None:
        """Refuse to send a request at which a site would stop serving."""
        if size > (limit := self._gate.body_bytes):
            raise LinkError(
                f"A request of {math.ceil(size / 1e6)} MB is more than the {limit / 1e6:.0f} MB that a site "
                "takes, so it was not sent. Write a study with a smaller model or fewer columns."
            )

    def _require_sites(self) -> None:
        """Raise if a site has been removed, or runs another release."""
        for site, release in zip(self._gate.sites, self._mailboxes.other_releases, strict=True):
            if site.removed:
                raise LinkError(
                    f"The site '{site.name}' was removed from this hub, and the study needs all its sites. "
                    "Write a new study without it, with `python -m fedsim.hub study`. Or let it in again "
                    "with `python -m fedsim.hub add`, and run the same command again to resume."
                )
            if release is not None:
                raise LinkError(
                    f"The site '{site.name}' runs release {release} of fedsim, and this hub "
                    f"{self._gate.release}, so it is asked nothing. Install the same release everywhere, "
                    "have the site serve again, and run the same command again."
                )


@contextmanager
def open_link(
    address: tuple[str, int], tls: ssl.SSLContext, gate: Gate, limits: Limits, log: LinkLog
) -> Iterator[HubEnd]:
    """Listen at this host and port for the block, for the sites that the gate lists."""
    try:
        listener = listen(*address)
    except OSError as error:
        raise LinkError(
            f"Cannot open the link at {address[0]}:{address[1]}: {error.strerror}. Another hub may hold that "
            "port; --listen HOST:PORT names another address of this machine."
        ) from error
    port = Port(listener, tls, limits, log)
    mailboxes = Mailboxes(port, gate, limits.hold_seconds, log)
    with listener, port.serving(mailboxes.handle) as loop:
        yield HubEnd(listener.getsockname()[1], gate, mailboxes, loop)
