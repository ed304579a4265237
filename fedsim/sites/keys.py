"""The hub's certificates and the sites' keys."""

import datetime
import hashlib
import ipaddress
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsim.errors import StoreError
from fedsim.store.files import write_bytes

_PEM = serialization.Encoding.PEM
_VALID = datetime.timedelta(days=5 * 365)
_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    """Write a private key to a file that only its owner can read."""
    text = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_bytes(path, text, mode=0o600)


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key: Any = serialization.load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError) as error:
        raise StoreError(f"Cannot read the key {path}: {error}") from error
    return key


def public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def checked_public_text(text: str) -> str:
    """Return a public key in the spelling by which the link knows it.

    Raises `ValueError` for anything but an elliptic-curve key.
    """
    key = serialization.load_pem_public_key(text.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not an elliptic-curve key")
    return public_text(key)


def sign(key: ec.EllipticCurvePrivateKey, content: bytes) -> str:
    return key.sign(content, ec.ECDSA(hashes.SHA256())).hex()


def is_signed_by(public_key: str, content: bytes, signature: str) -> bool:
    """Return whether `sign` made this signature of the content, with the private half of that key."""
    key: Any = serialization.load_pem_public_key(public_key.encode())
    try:
        key.verify(bytes.fromhex(signature), content, ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, ValueError):
        return False
    return True


def fingerprint(text: str) -> str:
    """Hash a key or a certificate to a text that is short enough to compare by telephone."""
    digest = hashlib.sha256(text.encode()).hexdigest()
    return " ".join(digest[at : at + 4] for at in range(0, 32, 4))


def hub_certificates(host: str) -> tuple[str, str, ec.EllipticCurvePrivateKey]:
    """Make a certificate authority, the hub's certificate and the hub's key.

    The authority's own key is dropped, so it can sign nothing else.
    """
    signer, key = new_key(), new_key()
    issuer, subject = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        for name in ("fedsim authority", "fedsim hub")
    )
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)

    def signed(name: x509.Name, holder: ec.EllipticCurvePrivateKey, usage: str, *more: Any) -> str:
        builder = x509.CertificateBuilder(
            issuer, name, holder.public_key(), x509.random_serial_number(), start, start + _VALID
        )
        builder = builder.add_extension(x509.BasicConstraints(holder is signer, None), critical=True)
        builder = builder.add_extension(x509.KeyUsage(*(flag == usage for flag in _USAGES)), critical=True)
        for extension in (x509.SubjectKeyIdentifier.from_public_key(holder.public_key()), *more):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM).decode()

    certificate = signed(
        subject,
        key,
        "digital_signature",
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        x509.SubjectAlternativeName([_host_name(address) for address in dict.fromkeys((host, "127.0.0.1"))]),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    )
    return signed(issuer, signer, "key_cert_sign"), certificate, key


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
