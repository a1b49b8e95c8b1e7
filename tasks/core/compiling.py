"""Compiles loops with Numba. That is slow to import, so only running code imports this."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    """The function as machine code, which is kept on disk for the next process."""
    try:
        return numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # No folder is writable, as in a read-only container.
        return numba.njit(function, nogil=True)
