"""Bytes as a Flower message: what a hub and a site both need.

The bytes travel in the message itself. Flower's own way, a tree of objects that are pushed and pulled one by
one, takes four times the requests. The link asks for a tree all the same, and gets one with nothing in it.
"""

import ipaddress
import secrets
import ssl
from typing import Any, NamedTuple, cast

import httpx
from flwr.app import ConfigRecord, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.serde import message_to_proto, recorddict_from_proto
from flwr.proto.message_pb2 import Message, ObjectTree
from flwr.supercore.date import now

from fedsim.sites.link.limits import Limits

_LIFE_SECONDS = 12 * 3600
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_KEPT_OPEN = httpx.Limits(keepalive_expiry=Limits.idle_seconds - 10)
"""A connection outlasts a long step, since a new one has to compete with strangers for its place."""


class Parcel(NamedTuple):
    message: Message
    tree: ObjectTree


def pause(waited: float) -> float:
    """Return the seconds to sleep before the next poll. Flower's own 3 s would be most of a round."""
    return min(_FIRST_PAUSE + waited / 5, _LONGEST_PAUSE)


def connect(kind: Any, host: str, port: int, authority: str, interceptor: Any) -> Any:
    """Make one of Flower's HTTP clients, which trusts only the hub's authority and follows no redirect."""
    trusted = ssl.create_default_context(cadata=authority)
    url = f"https://{f'[{host}]' if ':' in host else host}:{port}"
    client = kind(url, interceptors=[interceptor], verify=trusted)
    client._client.close()
    # A proxy that the environment names is for the way out of a hospital, and not for this machine.
    client._client = httpx.Client(
        verify=trusted, timeout=30, limits=_KEPT_OPEN, trust_env=not _is_loopback(host)
    )
    return client


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def wrap(content: bytes, run: int, source: int, destination: int, answered: Any = None) -> Parcel:
    """Wrap bytes as a Flower message: a request, or the reply to the one whose metadata are `answered`."""
    created, life, reply_to = now().timestamp(), float(_LIFE_SECONDS), ""
    if answered:
        created, life, reply_to = answered.created_at, answered.ttl, answered.message_id
    name = secrets.token_hex(32)
    metadata = Metadata(run, name, source, destination, reply_to, "", created, life, "query")
    message = make_message(metadata, RecordDict({"fedsim": ConfigRecord({"bytes": content})}))
    return Parcel(message_to_proto(message), ObjectTree(object_id=name))


def unwrap(message: Message) -> bytes:
    return cast(bytes, recorddict_from_proto(message.content).config_records["fedsim"]["bytes"])
