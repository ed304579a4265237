"""The gate of the hub's port: it judges each request by its headers, before any of its body is read."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fedsim.sites.keys import fingerprint, is_signed_by
from fedsim.sites.link.connections import Head
from fedsim.sites.link.wire import EXCHANGE, HELLO, Header, Reason, signed_text

STATUS = {
    Reason.NO_SUCH_PATH: 404,
    Reason.UNKNOWN_KEY: 401,
    Reason.REMOVED: 403,
    Reason.OTHER_RELEASE: 409,
    Reason.OTHER_SESSION: 409,
    Reason.NO_LENGTH: 411,
    Reason.TOO_LARGE: 413,
    Reason.OTHER_CONTENT: 400,
}


class ListedSite(NamedTuple):
    """A site that may dial in. One that has a `card` is out as soon as that file is gone."""

    name: str
    key: str
    card: Path | None = None

    @property
    def removed(self) -> bool:
        return self.card is not None and not self.card.exists()


class Refused(Exception):
    """A request may not pass. `site` is its caller's number, or None for a stranger."""

    def __init__(self, reason: Reason, site: int | None = None) -> None:
        self.reason, self.site = reason, site


class Gate:
    """Lets through what a listed site has signed for the hub with this `authority`, under its `release`."""

    def __init__(self, sites: Sequence[ListedSite], authority: str, release: str, body_bytes: int) -> None:
        self.sites, self.release, self.body_bytes = sites, release, body_bytes
        self.session, self._hub = secrets.token_hex(16), fingerprint(authority)
        self._numbers = {fingerprint(site.key): number for number, site in enumerate(sites)}

    def caller(self, head: Head) -> int:
        """Authenticate a request, and return its site's number. Raises `Refused` if it may not pass."""
        headers = head.headers
        if head.method != "POST" or head.path not in (HELLO, EXCHANGE):
            raise Refused(Reason.NO_SUCH_PATH)
        site = self._numbers.get(headers.get(Header.KEY, ""))
        text, signature = signed_text(self._hub, head.path, headers), headers.get(Header.SIGNATURE, "")
        if site is None or not is_signed_by(self.sites[site].key, text, signature):
            raise Refused(Reason.UNKNOWN_KEY)
        self.require_listed(site)
        if headers.get(Header.RELEASE) != self.release:
            raise Refused(Reason.OTHER_RELEASE, site)
        if head.path == EXCHANGE and headers.get(Header.SESSION) != self.session:
            raise Refused(Reason.OTHER_SESSION, site)
        if "transfer-encoding" in headers:
            raise Refused(Reason.NO_LENGTH, site)
        if int(headers.get(Header.LENGTH, 0)) > (self.body_bytes if head.path == EXCHANGE else 0):
            raise Refused(Reason.TOO_LARGE, site)
        return site

    def require_listed(self, site: int) -> None:
        if self.sites[site].removed:
            raise Refused(Reason.REMOVED, site)
