"""The hub's end: it starts a link, sends each site a request, and waits for the replies."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.message_pb2 import Message
from flwr.proto.runtime_pb2 import PullAppMessagesRequest, PushAppMessagesRequest
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fedsim.errors import LinkError
from fedsim.runtime.children import child_process
from fedsim.sites.link.limits import Limits
from fedsim.sites.link.parcels import connect, pause, unwrap, wrap

_FIRST_RESEND, _LONGEST_RESEND = 3.0, 30.0
_KNOCK_SECONDS = 0.3


@dataclass(frozen=True)
class Certificates:
    authority: Path
    certificate: Path
    key: Path


class CardFile(NamedTuple):
    """Where the hub keeps a site's card. The site is out as soon as that file is gone."""

    name: str
    path: Path


@dataclass
class _Asked:
    """One site's open request. The link delivers a message once, so a site that dies needs it sent again."""

    request: bytes
    due: float = 0.0
    patience: float = _FIRST_RESEND


class HubEnd:
    """The hub's client of the link.

    Sites are numbered in the order of their keys. `port` is the one that they dial.
    """

    def __init__(
        self, opened: Mapping[str, Any], authority: str, log: Path, cards: Sequence[CardFile]
    ) -> None:
        self.port: int = opened["site_port"]
        self._nodes, self._run, self._log = opened["nodes"], opened["run"], log
        self._cards = cards
        token = RuntimeTokenHttpInterceptor(token=opened["token"])
        self._client = connect(RuntimeHttpClient, "127.0.0.1", opened["hub_port"], authority, token)

    def exchange(
        self, requests: Mapping[int, bytes], waiting: Callable[[list[int], float], None]
    ) -> dict[int, bytes]:
        """Send each site its request, and wait for all replies.

        `waiting` is called with the silent sites and the seconds so far. It raises to give up.
        """
        try:
            return self._exchange(requests, waiting)
        except httpx.HTTPError as error:
            raise LinkError(
                f"The link failed ({error}); {self._log} may say why. Run the same command again to resume."
            ) from error

    def _exchange(
        self, requests: Mapping[int, bytes], waiting: Callable[[list[int], float], None]
    ) -> dict[int, bytes]:
        """Poll until all sites have replied, sending overdue requests again."""
        asked = {site: _Asked(request) for site, request in requests.items()}
        sent: dict[str, int] = {}
        replies: dict[int, bytes] = {}
        started = time.monotonic()
        self._require_cards()
        while True:
            sent |= self._send(
                {
                    site: open_request
                    for site, open_request in asked.items()
                    if open_request.due <= time.monotonic()
                }
            )
            time.sleep(pause(time.monotonic() - started))
            for message in self._arrived(list(sent)):
                # A lost node's error comes from the link itself, so replies are matched by message.
                site = sent.pop(message.metadata.reply_to_message_id, None)
                if site in asked and message.metadata.src_node_id == self._nodes[site]:
                    replies[site] = unwrap(message)
                    del asked[site]
            self._require_cards()
            if not asked:
                return replies
            waiting(sorted(asked), time.monotonic() - started)

    def _require_cards(self) -> None:
        for card in self._cards:
            if not card.path.exists():
                raise LinkError(
                    f"The site '{card.name}' was removed from this hub, and the study needs all its sites. "
                    "Write a new study without it, with `python -m fedsim.hub study`. Or let it in again "
                    "with `python -m fedsim.hub add`, and run the same command again to resume."
                )

    def _send(self, due: Mapping[int, _Asked]) -> dict[str, int]:
        """Push these requests to the link, and return the site of each accepted message by its id."""
        if not due:
            return {}
        parcels = [
            wrap(open_request.request, self._run, SUPERLINK_NODE_ID, self._nodes[site])
            for site, open_request in due.items()
        ]
        response = self._client.PushMessages(
            PushAppMessagesRequest(
                messages_list=[parcel.message for parcel in parcels],
                message_object_trees=[parcel.tree for parcel in parcels],
            )
        )
        sent = {}
        for (site, asked), taken in zip(due.items(), response.message_ids, strict=True):
            asked.due = time.monotonic() + (asked.patience if taken else _KNOCK_SECONDS)
            if taken:  # The link takes none for a site that has not dialled in yet.
                sent[taken] = site
                asked.patience = min(2 * asked.patience, _LONGEST_RESEND)
        return sent

    def _arrived(self, sent: Sequence[str]) -> list[Message]:
        if not sent:
            return []
        response = self._client.PullMessages(PullAppMessagesRequest(message_ids=sent))
        return [message for message in response.messages_list if not message.HasField("error")]

    def close(self) -> None:
        self._client.close()


@contextmanager
def open_link(
    host: str,
    port: int,
    certificates: Certificates,
    keys: Sequence[str],
    folder: Path,
    cards: Mapping[str, CardFile],
    limits: Limits,
) -> Iterator[HubEnd]:
    """Run a link for the holders of these public keys. Messages stay in memory; its log is in `folder`.

    `cards` are by key. A key that has none, as in a rehearsal, cannot be removed.
    """
    settings = {
        "host": host,
        "port": port,
        "keys": list(keys),
        "cards": {key: [card.name, str(card.path)] for key, card in cards.items()},
        "limits": asdict(limits),
        "ca-certfile": str(certificates.authority),
        "certfile": str(certificates.certificate),
        "keyfile": str(certificates.key),
    }
    offline = {
        "FLWR_HOME": str(folder / "flower"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_LOG_LEVEL": "WARNING",
    }
    log = folder / "link.log"
    with child_process(f"{__package__}.superlink", log, offline) as link:
        opened = link.ask(settings) or {"error": f"{log} says why"}
        if "error" in opened:
            raise LinkError(
                f"Cannot open the link at {host}:{port}: {opened['error']}. Another hub may hold that port; "
                "--listen HOST:PORT names another address of this machine."
            )
        end = HubEnd(opened, certificates.authority.read_text("ascii"), log, list(cards.values()))
        try:
            yield end
        finally:
            end.close()
