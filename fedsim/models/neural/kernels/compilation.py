"""How numba compiles fedsim's kernels."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

from fedsim.models import optimizers
from fedsim.tasks import cross_entropy

OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def _helpers_digest(folder: Path) -> str:
    """Hash the source files that a kernel in this folder may inline.

    numba's cache looks only at a kernel's own file, and would miss a change in what the kernel inlines.
    """
    beside = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    files = [*beside, Path(cross_entropy.__file__), Path(optimizers.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile on first use, free of the GIL, and cache beside the source or in the user's cache folder."""
    folder = Path(function.__code__.co_filename).parent
    function.__qualname__ += f"_{_helpers_digest(folder)}"  # part of the cache file's name
    try:
        return numba.njit(cache=True, nogil=True, **OPTIONS, **options)(function)
    except RuntimeError:  # Neither place can be written.
        return numba.njit(nogil=True, **OPTIONS, **options)(function)
