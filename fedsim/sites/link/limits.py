"""The link's limits on size, time and connections, and the reasons for which it refuses a request."""

from dataclasses import dataclass
from enum import StrEnum

REASON_HEADER = "fedsim-refusal"
DETAIL_HEADER = "fedsim-refusal-detail"


@dataclass(frozen=True)
class Limits:
    """A stranger is a connection that has not yet shown a listed site's signature, or the hub's token."""

    stranger_seconds: float = 10
    """From connecting, for TLS and the first request's headers together."""
    stranger_connections: int = 64
    """On each port. One more closes the oldest of the address that has most."""
    header_bytes: int = 8192
    body_bytes: int = 512_000_000
    """Of one request by a listed site. The Hessian of the largest GLM has 128 MB."""
    request_seconds: float = 300
    """From a request's headers to those of the next. Flower takes no signature that is older."""
    idle_seconds: int = 60
    caller_connections: int = 4
    """For each listed site, and for the hub. One more closes its oldest."""


class Reason(StrEnum):
    """Only a caller who holds a listed key learns more than `UNKNOWN_KEY` or `NO_SUCH_PATH`."""

    NO_SUCH_PATH = "no such path"
    UNKNOWN_KEY = "unknown key"
    REMOVED = "removed"
    CLOCK = "clock"
    """Its detail is by how many seconds the site's clock is ahead."""
    NO_LENGTH = "no length"
    TOO_LARGE = "too large"
    """Its detail is the limit in bytes."""
