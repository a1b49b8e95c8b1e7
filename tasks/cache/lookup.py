"""Which folders hold caches."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import seqio

_only: list[str] = []


def default_folder() -> str:
    """Where the tool writes when it is not told, and where the library looks last."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("TASKCACHE_DIR") or os.path.join(caches, "taskcache")


def folders() -> list[str]:
    """seqio's global cache folders, then the default one."""
    if _only:
        return list(dict.fromkeys(_only))
    default = default_folder()
    return [
        *(path for path in map(os.fspath, seqio.get_global_cache_dirs()) if path != default),
        default,
    ]


@contextlib.contextmanager
def only(roots: Sequence[str]) -> Iterator[None]:
    """Within this, `folders()` gives just these."""
    _only[:] = map(os.fspath, roots)
    try:
        yield
    finally:
        _only.clear()
