"""The two small files that a hub and a site swap once: the hub's invitation, and the site's card."""

import ipaddress
import ssl
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fedsim.errors import SettingsError
from fedsim.sites.keys import checked_public_text
from fedsim.sites.study_file import Content, parse_json, require_printable
from fedsim.store.files import write_json

_LONGEST_NAME = 60


@dataclass(frozen=True)
class Invitation:
    """Where the hub is, and the authority by which a site knows that it is the hub."""

    host: str
    port: int
    authority: str

    def __post_init__(self) -> None:
        require_printable(self.host)
        if parse_address(address_text(self.host, self.port)) != (self.host, self.port):
            raise ValueError("its host is not written as the hub writes it")
        ssl.create_default_context(cadata=self.authority or "none")


@dataclass(frozen=True)
class Card:
    """A site's name and its public key."""

    name: str
    key: str

    def __post_init__(self) -> None:
        check_name(self.name)
        object.__setattr__(self, "key", checked_public_text(self.key))


def check_name(name: str) -> None:
    if not (name == name.strip() and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise SettingsError(
            f"A site's name must have 1 to {_LONGEST_NAME} printable characters, not {name!r}."
        )


def parse_address(text: str) -> tuple[str, int]:
    """Split HOST:PORT into its host and its port."""
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port is not None and parts.netloc == text and "@" not in text:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise SettingsError(f"An address must be HOST:PORT, such as hub.example.org:8443, not '{text}'.")


def address_text(host: str, port: int) -> str:
    """Join a host and a port to HOST:PORT, as `parse_address` reads it."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Return whether a host means this very machine, wherever it is dialled."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_card(path: Path, kind: type[Content], command: str) -> Content:
    """Read a small JSON file as the dataclass `kind`. An error names the `command` that writes it."""
    try:
        return parse_json(path.read_bytes(), kind)
    except (ValueError, TypeError, ssl.SSLError):
        raise SettingsError(
            f"{path} is not a file that `python -m fedsim.{command}` wrote, or is damaged."
        ) from None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


def write_card(path: Path, card: Any) -> None:
    write_json(path, asdict(card))
