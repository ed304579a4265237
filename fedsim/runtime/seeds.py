"""Keyed random generators, so that no draw depends on what ran before it."""

import hmac
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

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
    with globals_restored():
        for device in _gpu_generators():
            device.manual_seed(seed)
        reseed_globals(seed)
        yield


@contextmanager
def globals_restored() -> Iterator[None]:
    """Put the global generators of `random`, NumPy and torch back after the block."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            for torch_generator in (torch.default_generator, *_gpu_generators()):
                restore.callback(torch_generator.set_state, torch_generator.get_state())
        yield


def _gpu_generators() -> tuple:
    torch = sys.modules.get("torch")
    return tuple(torch.cuda.default_generators) if torch and torch.cuda.is_initialized() else ()


def reseed_globals(seed: int) -> None:
    """Seed the CPU's global generators. Call it within `seeded_globals`, which restores them."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
