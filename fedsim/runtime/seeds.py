"""Keyed random generators, so that no draw depends on what ran before it."""

import hmac
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from fedsim.runtime.side_by_side import lock_kept

Seed = int | bytes
"""A number, so that draws repeat; or a secret key, for the draws that a privacy guarantee rests on."""


def generator(seed: Seed, purpose: str, *keys: int) -> np.random.Generator:
    """Make the generator for one purpose at one place; by convention `keys` run fold, round, client.

    A secret key gives ChaCha20, keyed by HMAC-SHA256, so that no draw gives another away.
    """
    if isinstance(seed, bytes):
        from randomgen import ChaCha

        key = hmac.digest(seed, repr((purpose, *map(int, keys))).encode(), "sha256")
        return np.random.Generator(ChaCha(key=int.from_bytes(key), rounds=20))
    spawn_key = (zlib.crc32(purpose.encode()), len(keys), *map(int, keys))
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))


def replicate_seed(seed: int, replicate: int) -> int:
    """Derive the training seed of a replicate; replicate 0 is the reported model."""
    return int(generator(seed, "replicate", replicate).integers(2**62)) if replicate else seed


@contextmanager
def seeded_globals(source: np.random.Generator) -> Iterator[None]:
    """Seed the global generators of `random`, NumPy and torch for foreign code, then restore them.

    The globals are shared between threads: only one thread may be inside at a time.
    """
    seed = int(source.integers(2**32))
    with lock_kept(), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
            for torch_generator in (torch.default_generator, *devices):
                restore.callback(torch_generator.set_state, torch_generator.get_state())
            for device in devices:
                device.manual_seed(seed)
        reseed_globals(seed)
        yield


def reseed_globals(seed: int) -> None:
    """Seed the CPU's global generators. Call it within `seeded_globals`, which restores them."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
