"""The gate in front of Flower's SuperLink: it judges each request by its headers, before any of its body.

Flower checks the same signature or token, but only after it has read the whole body into memory.
"""

import logging
import secrets
from base64 import b64decode
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import (
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    TASK_TOKEN_HEADER,
)
from flwr.supercore.date import now
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from starlette.datastructures import Headers

from fedsim.sites.link.connections import Connection
from fedsim.sites.link.limits import DETAIL_HEADER, REASON_HEADER, Limits, Reason

_MESSAGES = ("pull-messages", "push-messages")
SITE_PATHS = {f"/v1/fleet/{name}" for name in (*_MESSAGES, "activate-node", "send-node-heartbeat")}
"""Each of these needs the signature of a listed key."""
HUB_PATHS = {f"/v1/runtime/{name}" for name in _MESSAGES}
"""And each of these the run's token."""
_STATUS = {
    Reason.NO_SUCH_PATH: 404,
    Reason.UNKNOWN_KEY: 401,
    Reason.REMOVED: 403,
    Reason.CLOCK: 401,
    Reason.NO_LENGTH: 411,
    Reason.TOO_LARGE: 413,
}
_log = logging.getLogger(__name__)


class _Refused(Exception):
    def __init__(self, reason: Reason, caller: str = "a stranger", detail: int = 0) -> None:
        self.reason, self.caller, self.detail = reason, caller, detail


class Gate:
    """Lets through the sites' messages on their port, and the hub's at `hub_address`.

    `cards` has a site's name and its card's file, by key. Such a key is listed only while that file exists.
    """

    def __init__(
        self,
        app: Any,
        hub_address: tuple[str, int],
        token: str,
        keys: Sequence[str],
        cards: Mapping[str, Sequence[str]],
        limits: Limits,
    ) -> None:
        self._app, self._hub_address, self._token, self._limits = app, hub_address, token, limits
        self._keys = {key: bytes_to_public_key(key.encode()) for key in keys}
        self._names = {key: f"site {number}" for number, key in enumerate(keys, 1)}
        self._names |= {key: name for key, (name, _) in cards.items()}
        self._card_files = {key: Path(file) for key, (_, file) in cards.items()}

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            connection: Connection = scope["state"]["connection"]
            try:
                connection.admit(self._caller(scope))
            except _Refused as refused:
                await _send_refusal(refused, connection, receive, send)
                return
        await self._app(scope, receive, send)

    def _caller(self, scope: dict[str, Any]) -> str:
        """Authenticate a request and return its caller's name. Raises `_Refused` if it may not pass."""
        from_hub, headers = scope["server"] == self._hub_address, Headers(scope=scope)
        if scope["method"] != "POST" or scope["path"] not in (HUB_PATHS if from_hub else SITE_PATHS):
            raise _Refused(Reason.NO_SUCH_PATH)
        if from_hub:
            if not secrets.compare_digest(headers.get(TASK_TOKEN_HEADER, "").encode(), self._token.encode()):
                raise _Refused(Reason.UNKNOWN_KEY)
            return "the hub"
        key, seconds_ahead = self._signer(headers)
        name = self._names[key]
        if key in self._card_files and not self._card_files[key].exists():
            raise _Refused(Reason.REMOVED, name)
        if not -TIMESTAMP_TOLERANCE - SYSTEM_TIME_TOLERANCE < seconds_ahead < SYSTEM_TIME_TOLERANCE:
            raise _Refused(Reason.CLOCK, name, round(seconds_ahead))
        if "transfer-encoding" in headers:
            raise _Refused(Reason.NO_LENGTH, name)
        if int(headers.get("content-length", 0)) > self._limits.body_bytes:
            raise _Refused(Reason.TOO_LARGE, name, self._limits.body_bytes)
        return name

    def _signer(self, headers: Headers) -> tuple[str, float]:
        """Return the listed key that signed the request's time, and how many seconds that is ahead."""
        try:
            key = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER], validate=True).decode("ascii")
            signature = b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER], validate=True)
            signed_time = headers[TIMESTAMP_HEADER]
            if verify_signature(self._keys[key], signed_time.encode("ascii"), signature):
                return key, (datetime.fromisoformat(signed_time) - now()).total_seconds()
        except (KeyError, ValueError, TypeError):
            pass
        raise _Refused(Reason.UNKNOWN_KEY)


async def _send_refusal(refused: _Refused, connection: Connection, receive: Any, send: Any) -> None:
    """Log a refusal, tell the caller its reason, and end the connection."""
    reason, caller = refused.reason, refused.caller
    _log.warning(
        "Refused %s at %s: %s.", caller, connection.address, reason, extra={"kind": (caller, reason)}
    )
    headers = {
        REASON_HEADER: reason,
        DETAIL_HEADER: str(refused.detail),
        "content-length": "0",
        "connection": "close",
    }
    start = {"status": _STATUS[reason], "headers": Headers(headers).raw}
    await send({"type": "http.response.start", **start})
    if reason == Reason.TOO_LARGE:
        # A site reads the answer only when it has sent all, so its body is read and thrown away.
        connection.admit(caller)
        while (await receive()).get("more_body"):
            pass
    connection.refuse()
    await connection.closed.wait()
    while (await receive())["type"] != "http.disconnect":  # or uvicorn would log an unfinished response
        pass
