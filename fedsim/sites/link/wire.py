"""What a hub and a site agree on: the two paths, the headers, what is signed, and the reasons for a refusal.

A site posts to `HELLO` whenever it has dialled. It learns the hub's session, the limit on a reply, and which
request the hub waits for. From then on it posts to `EXCHANGE`: its reply to the last request, or nothing. The
response is the next request, or has no content if none came up in time.

A request is compressed with Zstandard, since those that travel together repeat much. A reply is not, so that
its size on the line tells nothing of its content.
"""

from collections.abc import Mapping
from enum import StrEnum

HELLO, EXCHANGE = "/fedsim/hello", "/fedsim/exchange"


class Header(StrEnum):
    KEY = "fedsim-key"
    """The fingerprint of the site's key."""
    SIGNATURE = "fedsim-signature"
    SESSION = "fedsim-session"
    """Drawn by the hub at each start. It dates a signature, so that no clocks need to agree."""
    RELEASE = "fedsim-release"
    REQUEST = "fedsim-request"
    """The name of the hub's request that a body holds or answers."""
    SHA256 = "fedsim-sha256"
    LENGTH = "content-length"
    LIMIT = "fedsim-limit"
    REFUSAL = "fedsim-refusal"


_SIGNED = (Header.SESSION, Header.RELEASE, Header.REQUEST, Header.SHA256, Header.LENGTH)


class Reason(StrEnum):
    """Only a caller who holds a listed key learns more than `UNKNOWN_KEY` or `NO_SUCH_PATH`."""

    NO_SUCH_PATH = "no such path"
    UNKNOWN_KEY = "unknown key"
    REMOVED = "removed"
    OTHER_RELEASE = "other release"
    OTHER_SESSION = "other session"
    NO_LENGTH = "no length"
    TOO_LARGE = "too large"
    OTHER_CONTENT = "other content"


def signed_text(hub: str, path: str, headers: Mapping[str, str]) -> bytes:
    """Return what a site signs. It names the `hub` by its fingerprint, and the body by its hash."""
    return "\n".join([hub, path, *(headers.get(name, "") for name in _SIGNED)]).encode()


def shown_release(headers: Mapping[str, str]) -> str:
    """Return the other side's release, cut to what is safe to print."""
    return "".join(char for char in headers.get(Header.RELEASE, "")[:16] if char in "0123456789abcdef")
