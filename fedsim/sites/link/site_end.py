"""A site's end: it dials the hub, takes requests and sends replies. It opens no port."""

import gc
import hashlib
import ssl
import threading
from collections.abc import Callable
from typing import NamedTuple

import httpx
import socksio
from backports import zstd
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from fedsim.errors import LinkError
from fedsim.sites.cards import Invitation, address_text
from fedsim.sites.keys import fingerprint, public_text, sign
from fedsim.sites.link.limits import PIECE_BYTES, Limits
from fedsim.sites.link.proxies import proxy_for, proxy_trouble
from fedsim.sites.link.wire import EXCHANGE, HELLO, Header, Reason, shown_release, signed_text

_REDIAL_SECONDS, _CONNECT_SECONDS = 1.0, 20.0
_WAITING = "Waiting for the hub, which is not running or cannot be reached."


class _Reply(NamedTuple):
    request: str
    content: bytes


_NO_REPLY = _Reply("", b"")


class _Refused(Exception):
    """The hub, or whatever has its certificate, did not take a request."""

    def __init__(self, response: httpx.Response) -> None:
        self.response = response


class SiteEnd:
    """A site's client of the `hub`, which takes it only if both run this `release`.

    Raises `SettingsError` if the machine names a proxy that cannot be used.
    """

    def __init__(
        self, hub: Invitation, key: EllipticCurvePrivateKey, release: str, limits: Limits | None = None
    ) -> None:
        self._key, self._release, self._limits = key, release, limits or Limits()
        self._key_name, self._hub_name = (
            fingerprint(public_text(key.public_key())),
            fingerprint(hub.authority),
        )
        self._address, self._proxy = address_text(hub.host, hub.port), proxy_for(hub.host, hub.port)
        self._trusted = ssl.create_default_context(cadata=hub.authority)
        self._session = ""
        self._undelivered = _NO_REPLY
        """The last reply, until the hub is known to have it. A lost connection then costs no new step."""

    def serve(
        self, answer: Callable[[bytes], bytes], notify: Callable[[str], None], stop: threading.Event
    ) -> None:
        """Answer requests until `stop` is set, dialling again if the connection is lost.

        `notify` is called with a sentence whenever the connection's status changes.
        """
        last_status = ""
        while not stop.is_set():
            try:
                with self._client() as client:
                    most_bytes = self._greet(client)
                    notify(last_status := "Connected to the hub.")
                    while not stop.is_set():
                        self._exchange(client, answer, most_bytes)
                        gc.collect(1)  # Else cycles, such as httpx's, hold on to many old bodies.
            except (httpx.HTTPError, socksio.SOCKSError, zstd.ZstdError, _Refused) as error:
                if (trouble := self._trouble_text(error)) != last_status:
                    notify(last_status := trouble)
                stop.wait(_REDIAL_SECONDS)

    def _client(self) -> httpx.Client:
        """Make a client that trusts only the hub's authority, and follows no redirect."""
        silent_seconds = self._limits.silent_seconds
        return httpx.Client(
            base_url=f"https://{self._address}",
            verify=self._trusted,
            proxy=self._proxy,
            trust_env=False,
            # The wait for a response begins while the end of a reply still lies in this machine's buffers.
            timeout=httpx.Timeout(2 * silent_seconds, connect=_CONNECT_SECONDS),
            # It gives up an idle connection before the hub does, so that no reply is sent into a closing one.
            limits=httpx.Limits(keepalive_expiry=silent_seconds / 2),
        )

    def _greet(self, client: httpx.Client) -> int:
        """Join the hub's session, and return the most bytes that it takes in a reply."""
        response, _ = self._post(client, HELLO, _NO_REPLY)
        if not (limit := response.headers.get(Header.LIMIT, "")).isdecimal():
            raise _Refused(response)
        self._session = response.headers.get(Header.SESSION, "")
        if response.headers.get(Header.REQUEST) != self._undelivered.request:
            self._undelivered = _NO_REPLY
        return int(limit)

    def _exchange(self, client: httpx.Client, answer: Callable[[bytes], bytes], most_bytes: int) -> None:
        """Deliver the last reply, and answer the request that comes back, if any."""
        if (size := len(self._undelivered.content)) > most_bytes:
            raise LinkError(
                f"A reply of {size / 1e6:.0f} MB is more than the {most_bytes / 1e6:.0f} MB that the hub "
                "takes, so this study cannot go on. Ask the coordinator for one with a smaller model or "
                "fewer columns, and serve again."
            )
        response, body = self._post(client, EXCHANGE, self._undelivered)
        self._undelivered = _NO_REPLY
        if name := response.headers.get(Header.REQUEST):
            self._undelivered = _Reply(name, answer(self._decompressed(body)))

    def _decompressed(self, body: bytearray) -> bytes:
        """Decompress a request, but no further than the limit: a few kilobytes can stand for gigabytes."""
        decompressor = zstd.ZstdDecompressor()
        request = decompressor.decompress(body, self._limits.body_bytes + 1)
        self._require_within_limit(len(request))
        if not decompressor.eof:
            raise zstd.ZstdError("The request is cut short.")
        return request

    def _require_within_limit(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise LinkError(
                f"The hub sent a request of more than the {self._limits.body_bytes / 1e6:.0f} MB that a site "
                "takes, and it was not answered. Ask the coordinator for a study with a smaller model or "
                "fewer columns, and serve again."
            )

    def _post(self, client: httpx.Client, path: str, reply: _Reply) -> tuple[httpx.Response, bytearray]:
        """Post a signed reply, and return the hub's response and its body."""
        content = reply.content
        headers: dict[str, str] = {
            Header.KEY: self._key_name,
            Header.SESSION: self._session,
            Header.RELEASE: self._release,
            Header.REQUEST: reply.request,
            Header.SHA256: hashlib.sha256(content).hexdigest(),
            Header.LENGTH: str(len(content)),
        }
        headers[Header.SIGNATURE] = sign(self._key, signed_text(self._hub_name, path, headers))
        # httpx's time limit is for each write, so one write of the whole body would have to be fast.
        pieces = (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES))
        with client.stream("POST", path, content=pieces, headers=headers) as response:
            if not response.is_success:
                raise _Refused(response)
            body = bytearray()
            for piece in response.iter_raw():  # Raw, or httpx would unpack any content-encoding.
                body += piece
                self._require_within_limit(len(body))
        return response, body

    def _trouble_text(self, error: Exception) -> str:
        if isinstance(error, _Refused):
            return f"{self._why_refused(error.response)} Trying again."
        if "certificate has expired" in str(error) or "certificate is not yet valid" in str(error):
            return (
                "By this machine's clock the hub's certificate is not valid. Check the date. If it is right, "
                "the coordinator renews the certificate with `python -m fedsim.hub move`. Trying again."
            )
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return (
                f"What answers at {self._address} is not the hub of the invitation, so nothing is sent. A "
                "proxy or firewall that opens TLS must let this host through unopened. If the hub has a new "
                "invitation, give it to `python -m fedsim.site move`. Trying again."
            )
        # A connection that ends after the hub has answered on it says nothing about the proxy.
        if self._proxy and not isinstance(error, httpx.ReadError | httpx.RemoteProtocolError):
            return f"{proxy_trouble(self._proxy, self._address, error)} Trying again."
        return _WAITING

    def _why_refused(self, response: httpx.Response) -> str:
        """Explain why the hub refused a request. No text of the hub's is shown to a site's owner."""
        reason = response.headers.get(Header.REFUSAL)
        if reason == Reason.REMOVED:
            return "The coordinator has removed this site from the hub. Ask them to add its card again."
        if reason == Reason.UNKNOWN_KEY:
            return (
                "The hub does not let this site in: the study that it runs does not list this site's key. "
                "Ask the coordinator whether it should."
            )
        if reason == Reason.OTHER_RELEASE:
            return (
                f"The hub runs release {shown_release(response.headers)} of fedsim, and this site "
                f"{self._release}, so nothing is answered. Install the same release everywhere."
            )
        if reason == Reason.OTHER_SESSION:
            return "The hub has been started anew."
        if reason == Reason.OTHER_CONTENT:
            return "A reply was damaged on its way to the hub."
        return (
            f"The hub does not understand this site (HTTP {response.status_code}). Install the same release "
            "of fedsim everywhere."
        )
