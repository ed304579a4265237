"""The hub's folder: its certificates, the sites' cards, the requests that it has sent and the link's log."""

import ssl
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fedsim.errors import SettingsError, StoreError, suggestion
from fedsim.sites import keys
from fedsim.sites.cards import Card, Invitation, read_card, write_card
from fedsim.sites.link.gate import Gate, ListedSite
from fedsim.sites.link.hub_end import HubEnd, open_link
from fedsim.sites.link.limits import Limits
from fedsim.sites.link.log import LinkLog
from fedsim.sites.study_file import StudyFile
from fedsim.store.files import make_private_folder, write_bytes
from fedsim.study.source import fedsim_digest


@dataclass(frozen=True)
class HubFolder:
    path: Path

    def __post_init__(self) -> None:
        if not self.invitation_file.is_file():
            raise StoreError(
                f"{self.path} is not a hub's folder. Make one with `python -m fedsim.hub init`, or name "
                "yours with --folder."
            )

    @classmethod
    def create(cls, path: Path, host: str, port: int) -> "HubFolder":
        make_private_folder(path)
        _write_invitation(path, host, port)
        return cls(path)

    def move(self, host: str, port: int) -> None:
        """Replace the certificates and the invitation. The cards and the stored requests stay."""
        _write_invitation(self.path, host, port)

    @property
    def invitation_file(self) -> Path:
        return self.path / "invitation.json"

    @property
    def invitation(self) -> Invitation:
        return read_card(self.invitation_file, Invitation, "hub init")

    def requests_folder(self, study_file: StudyFile) -> Path:
        """Return where a study's requests are stored. A site with a new key has answered none of them."""
        sites = keys.fingerprint("".join(self.keys_of(study_file.sites))).replace(" ", "")
        return self.path / "requests" / f"{study_file.code}-{sites[:8]}"

    def listed(self, names: Sequence[str]) -> list[ListedSite]:
        """List the sites with these names for a link, which `remove` then shuts them out of at once."""
        files = {card.name: file.absolute() for file, card in self._cards().items()}
        return [ListedSite(name, key, files[name]) for name, key in self.roster_of(names).items()]

    def link(
        self, sites: Sequence[ListedSite], address: tuple[str, int], limits: Limits | None = None
    ) -> AbstractContextManager[HubEnd]:
        """Open a link for these sites, with the hub's certificate."""
        tls, limits = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), limits or Limits()
        try:
            tls.load_cert_chain(self.path / "hub.crt", self.path / "hub.key")
        except OSError as error:
            raise StoreError(
                f"hub.crt or hub.key in {self.path} is missing or damaged. Put a copy back, or make new ones "
                "with `python -m fedsim.hub move HOST:PORT`."
            ) from error
        gate = Gate(sites, self.invitation.authority, fedsim_digest(), limits.body_bytes)
        return open_link(address, tls, gate, limits, LinkLog(self.path / "link.log"))

    def _cards(self) -> dict[Path, Card]:
        return {file: read_card(file, Card, "site init") for file in (self.path / "sites").glob("*.json")}

    def add(self, card: Card) -> None:
        for other in self._cards().values():
            if other != card and (other.name == card.name or other.key == card.key):
                raise SettingsError(
                    f"The site '{other.name}' already has this {'key' if other.key == card.key else 'name'}. "
                    "To replace it, remove it first."
                )
        write_card(self.path / "sites" / f"{keys.fingerprint(card.key).replace(' ', '')}.json", card)

    def remove(self, name: str) -> None:
        self.keys_of([name])
        for file, card in self._cards().items():
            if card.name == name:
                file.unlink()

    def roster_of(self, names: Sequence[str]) -> dict[str, str]:
        return dict(zip(names, self.keys_of(names), strict=True))

    def keys_of(self, names: Sequence[str]) -> list[str]:
        known = {card.name: card.key for card in self._cards().values()}
        for name in names:
            if name not in known:
                hint = f"{suggestion(name, known)} " if known else ""
                raise SettingsError(
                    f"This hub has no site '{name}'. {hint}`python -m fedsim.hub add` takes a site's card."
                )
        return [known[name] for name in names]


def _write_invitation(folder: Path, host: str, port: int) -> None:
    """Write new certificates for this address, and the invitation that names them."""
    authority, certificate, key = keys.hub_certificates(host)
    keys.write_key(folder / "hub.key", key)
    write_bytes(folder / "authority.crt", authority.encode())
    write_bytes(folder / "hub.crt", certificate.encode())
    write_card(folder / "invitation.json", Invitation(host, port, authority))
