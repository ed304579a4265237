"""The link's limits on size, time and connections."""

from dataclasses import dataclass

PIECE_BYTES = 65536
"""A body travels in pieces of this size. Time limits are for a piece, so a slow line only takes longer."""


@dataclass(frozen=True)
class Limits:
    """A stranger is a connection that has not yet shown a listed site's signature."""

    stranger_seconds: float = 10
    """From connecting, for TLS and the first request's headers together."""
    stranger_connections: int = 64
    """One more closes the oldest of the address that has most."""
    header_bytes: int = 8192
    body_bytes: int = 512_000_000
    """Of one reply, and of one request once decompressed. The Hessian of the largest GLM has 128 MB."""
    silent_seconds: float = 60
    """How long a site's connection may carry nothing. A site that computes for longer dials again."""
    hold_seconds: float = 5
    """How long the hub keeps a site waiting for a request, before it says that there is none yet."""
    site_connections: int = 4
    """For each listed site. One more closes its oldest."""
