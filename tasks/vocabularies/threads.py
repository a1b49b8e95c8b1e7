"""How many threads a tokenizer uses for one chunk."""

import contextlib
import sys
from collections.abc import Iterator

from tasks.core import cores

_BYTES_PER_THREAD = 128 << 10
_most = min(cores.available(), 8)


def for_text(size: int) -> int:
    """The threads that this many bytes are worth."""
    return max(1, min(_most, size // _BYTES_PER_THREAD))


@contextlib.contextmanager
def only_the_callers() -> Iterator[None]:
    """For a caller that keeps every core busy itself: more threads would double the cost."""
    global _most
    library = sys.modules.get("tokenizers")
    if not hasattr(library, "set_max_threads"):  # Before 1.0, all callers share one pool.
        library = None
    before, library_before = _most, library and library.get_max_threads()
    _most = 1
    if library:
        library.set_max_threads(1)
    try:
        yield
    finally:
        _most = before
        if library:
            library.set_max_threads(library_before)
