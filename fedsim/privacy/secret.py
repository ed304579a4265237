"""The user's secret, from which the noise on their own data comes. No run stores it."""

import hmac
import os
import secrets
from pathlib import Path

from filelock import FileLock
from platformdirs import user_config_path

from fedsim.errors import StoreError

_BYTES = 32
_REMEDY = "Name another folder in FEDSIM_CONFIG, or give privacy.noise_source=seed, which protects nothing."


def secret_file() -> Path:
    """Return the path of the secret, in the user's configuration folder."""
    return Path(os.environ.get("FEDSIM_CONFIG") or user_config_path("fedsim")).expanduser() / "secret"


def user_secret() -> bytes:
    """Read the secret, which is made on first use."""
    file = secret_file()
    try:
        if not file.exists():
            _create(file)
        secret = file.read_bytes()
    except OSError as error:
        raise StoreError(f"Cannot keep the noise's secret in {file}: {error.strerror}. {_REMEDY}") from error
    if len(secret) != _BYTES or not any(secret):
        raise StoreError(
            f"The noise's secret, {file}, is damaged. Delete it, and fedsim makes a new one. Stored runs "
            "still open, but a study that is run again gets new noise, and so spends its ε again."
        )
    return secret


def _create(file: Path) -> None:
    """Write a new random secret that only its owner can read, unless another process just did."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(file.with_name(".secret.lock")):  # A sweep's processes may all get here at once.
        if file.exists():
            return
        partial = file.with_name(".secret.partial")
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            stream.write(secrets.token_bytes(_BYTES))
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)


def derived_key(secret: bytes, purpose: str) -> bytes:
    """Derive a key for one purpose, which reveals neither the secret nor any other purpose's key."""
    return hmac.digest(secret, purpose.encode(), "sha256")


def run_key(run_id: str) -> bytes:
    """Derive the key behind one run's noise. Two runs share none unless they have one id."""
    return derived_key(user_secret(), f"run {run_id}")
