"""A site's end: it dials the link, fetches requests and sends replies. It never fetches an app."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, SUPERLINK_NODE_ID
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedsim.errors import LinkError
from fedsim.sites.link.limits import DETAIL_HEADER, REASON_HEADER, Reason
from fedsim.sites.link.parcels import connect, pause, unwrap, wrap
from fedsim.store.files import write_bytes

_REDIAL_SECONDS = 1.0


class SiteEnd:
    """A site's client of the link.

    `node_file` keeps the node's number, without which a killed site could not log in for a minute.
    """

    def __init__(
        self, host: str, port: int, authority: str, key: EllipticCurvePrivateKey, node_file: Path
    ) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        self._client = connect(FleetHttpClient, host, port, authority, signer)
        self._public_key, self._node_file = public_key_to_bytes(key.public_key()), node_file

    def serve(
        self, answer: Callable[[bytes], bytes], notify: Callable[[str], None], stop: threading.Event
    ) -> None:
        """Answer requests until `stop` is set, dialling again if the link is lost.

        `notify` is called with a sentence whenever the connection's status changes.
        """
        last_status = ""
        with closing(self._client):
            while not stop.is_set():
                try:
                    node = self._log_in()
                    last_status = "Connected to the hub."
                    notify(last_status)
                    self._answer_all(node, answer, stop)
                except httpx.HTTPError as error:
                    if (trouble := _trouble_text(error)) != last_status:
                        last_status = trouble
                        notify(last_status)
                    stop.wait(_REDIAL_SECONDS)

    def _log_in(self) -> Node:
        """Activate this site's node on the link, or take up the one that is still active."""
        request = fleet.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL
        )
        try:
            number = self._client.ActivateNode(request).node_id
            write_bytes(self._node_file, str(number).encode())
        except httpx.HTTPStatusError as error:
            if REASON_HEADER in error.response.headers:
                raise
            number = self._stored_number()  # The link may still count this site as online.
            if number is None:
                raise
        self._send_heartbeat(node := Node(node_id=number))
        return node

    def _stored_number(self) -> int | None:
        """Read the node's stored number, or return None if the file is absent or damaged.

        The next login writes it anew.
        """
        try:
            number = int(self._node_file.read_bytes())
        except (OSError, ValueError):
            return None
        return number if 0 <= number < 2**64 else None

    def _send_heartbeat(self, node: Node) -> float:
        self._client.SendNodeHeartbeat(
            SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        )
        return time.monotonic()

    def _answer_all(self, node: Node, answer: Callable[[bytes], bytes], stop: threading.Event) -> None:
        idle_since = beaten = time.monotonic()
        while not stop.wait(pause(time.monotonic() - idle_since)):
            if time.monotonic() - beaten > HEARTBEAT_DEFAULT_INTERVAL / 2:
                beaten = self._send_heartbeat(node)
            for message in self._client.PullMessages(fleet.PullMessagesRequest(node=node)).messages_list:
                self._reply(node, message.metadata, answer(unwrap(message)))
                idle_since = time.monotonic()

    def _reply(self, node: Node, answered: Any, content: bytes) -> None:
        """Send a reply to the hub. Raises `LinkError` if it is too large."""
        message, tree = wrap(content, answered.run_id, node.node_id, SUPERLINK_NODE_ID, answered)
        try:
            self._client.PushMessages(
                fleet.PushMessagesRequest(node=node, messages_list=[message], message_object_trees=[tree])
            )
        except httpx.HTTPStatusError as error:
            if error.response.headers.get(REASON_HEADER) != Reason.TOO_LARGE:
                raise
            raise LinkError(  # Trying again would send the same bytes.
                f"A reply of {len(content) / 1e6:.0f} MB is more than the {_detail(error) / 1e6:.0f} MB that "
                "the hub takes, so this study cannot go on. Ask the coordinator for one with a smaller model "
                "or fewer columns, and serve again."
            ) from error


def _detail(error: httpx.HTTPStatusError) -> int:
    """Read the number that came with a refusal. No text of the hub's is shown to a site's owner."""
    try:
        return int(error.response.headers.get(DETAIL_HEADER, "")[:18])
    except ValueError:
        return 0


def _why_refused(error: httpx.HTTPStatusError) -> str:
    """Explain to the site's owner why the hub refused a request."""
    reason = error.response.headers.get(REASON_HEADER)
    if reason == Reason.CLOCK:
        how = "over 5 seconds ahead of" if _detail(error) > 0 else "over 5 minutes behind"
        return f"This machine's clock is {how} the hub's, so the hub refuses it. Set the clock that is wrong."
    if reason == Reason.REMOVED:
        return "The coordinator has removed this site from the hub. Ask them to add its card again."
    if reason == Reason.UNKNOWN_KEY:
        return (
            "The hub does not let this site in: the study that it runs does not list this site's key. Ask "
            "the coordinator whether it should."
        )
    return (
        f"The hub does not let this site in yet (HTTP {error.response.status_code}). If the site was serving "
        "a moment ago, that passes within a minute."
    )


def _trouble_text(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"{_why_refused(error)} Trying again."
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"What answers is not the hub of the invitation, so nothing is sent ({error}). Trying again."
    return "Waiting for the hub, which is not running or cannot be reached."
