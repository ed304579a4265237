"""The hub's folder: its certificates, the sites' cards and the link's log."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedsim.errors import SettingsError, StoreError, suggestion
from fedsim.sites import keys
from fedsim.sites.cards import Card, Invitation, read_card, write_card
from fedsim.store.files import make_private_folder, write_bytes

if TYPE_CHECKING:
    from fedsim.sites.link.hub_end import HubEnd
    from fedsim.sites.link.limits import Limits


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
        authority, certificate, key = keys.hub_certificates(host)
        make_private_folder(path)
        keys.write_key(path / "hub.key", key)
        write_bytes(path / "authority.crt", authority.encode())
        write_bytes(path / "hub.crt", certificate.encode())
        write_card(path / "invitation.json", Invitation(host, port, authority))
        return cls(path)

    @property
    def invitation_file(self) -> Path:
        return self.path / "invitation.json"

    @property
    def invitation(self) -> Invitation:
        return read_card(self.invitation_file, Invitation, "hub init")

    def link(
        self, keys: Sequence[str], address: tuple[str, int], limits: "Limits | None" = None
    ) -> "AbstractContextManager[HubEnd]":
        """Open a link for the holders of these public keys, who need no cards."""
        return self._link(keys, {}, address, limits)

    def link_for_sites(
        self, names: Sequence[str], address: tuple[str, int], limits: "Limits | None" = None
    ) -> "AbstractContextManager[HubEnd]":
        """Open a link for the sites with these names. `remove` shuts a site out of it at once."""
        cards = {file: card for file, card in self._cards().items() if card.name in names}
        return self._link(self.keys_of(names), cards, address, limits)

    def _link(
        self,
        keys: Sequence[str],
        cards: Mapping[Path, Card],
        address: tuple[str, int],
        limits: "Limits | None",
    ) -> "AbstractContextManager[HubEnd]":
        """Open a link with the hub's certificates, for these keys and cards."""
        # These import Flower.
        from fedsim.sites.link.hub_end import CardFile, Certificates, open_link
        from fedsim.sites.link.limits import Limits

        files = Certificates(*(self.path / name for name in ("authority.crt", "hub.crt", "hub.key")))
        card_files = {card.key: CardFile(card.name, file.absolute()) for file, card in cards.items()}
        return open_link(*address, files, keys, self.path, card_files, limits or Limits())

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
