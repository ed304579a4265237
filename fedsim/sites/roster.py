"""The roster: the sites' public keys in a study file, from which they make their masks.

A share of the noise protects a site only if the other keys are really those of the other sites. So each owner
confirms the roster's fingerprint with the other owners, and a site refuses a roster that lacks its own key.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedsim.sites.keys import public_text

Roster = Mapping[str, str]
"""Each site's public key, by its name."""
_FINGERPRINT_DIGITS = 40  # A hub could choose two rosters at once, so this must withstand a birthday search.


def roster_fingerprint(roster: Roster) -> str:
    """Hash all names and keys to a text that owners can read to each other."""
    digest = hashlib.sha256(json.dumps(["fedsim roster", sorted(roster.items())]).encode()).hexdigest()
    return "-".join(digest[at : at + 4] for at in range(0, _FINGERPRINT_DIGITS, 4))


def is_fingerprint_of(roster: Roster, typed: str) -> bool:
    """Return whether an owner typed the roster's fingerprint, in any case and with any separators."""
    return "".join(filter(str.isalnum, typed)).lower() == roster_fingerprint(roster).replace("-", "")


def check_roster(roster: Roster, sites: Sequence[str]) -> None:
    """Raise `ValueError` unless the roster has one key of its own for each of these sites, in their order."""
    if list(roster) != list(sites) or len(set(roster.values())) < len(sites):
        raise ValueError("its roster needs another key for each of its sites")
    for text in roster.values():
        _public_key(text)


def shared_secrets(key: ec.EllipticCurvePrivateKey, roster: Roster, own_name: str) -> dict[int, bytes]:
    """Agree on a secret with each other site, by Diffie-Hellman. They are keyed by the sites' numbers."""
    return {
        number: key.exchange(ec.ECDH(), _public_key(text))
        for number, (name, text) in enumerate(roster.items())
        if name != own_name
    }


def _public_key(text: str) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(text.encode())
    except UnsupportedAlgorithm as error:
        raise ValueError("its roster has a key of an unknown kind") from error
    if (
        isinstance(key, ec.EllipticCurvePublicKey)
        and key.curve.name == "secp256r1"
        and public_text(key) == text
    ):
        return key
    raise ValueError("its roster has a key that `site init` did not make")
