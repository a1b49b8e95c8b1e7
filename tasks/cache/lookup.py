"""Finds a task's caches among the cache folders."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import seqio
import tensorflow as tf

from tasks.cache import layout
from tasks.cache.folder import Cache
from tasks.errors import TaskcacheError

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


def check_folder(root: str) -> None:
    """Refuses a cache folder that `tf.io.gfile` cannot reach."""
    scheme, separator, _ = root.partition("://")
    if separator and scheme not in tf.io.gfile.get_registered_schemes():
        raise TaskcacheError(
            f"A cache cannot live at '{root}': TensorFlow does not read {scheme}:// paths."
            " Mount the bucket as a folder, or cache to a local folder and sync it."
        )


def complete_caches(name: str, roots: Sequence[str]) -> Iterator[Cache]:
    """The finished caches of a task, in the order of the folders."""
    for root in roots:
        check_folder(root)
        cache = Cache(root, name)
        try:
            if cache.is_complete():
                yield cache
        except (tf.errors.PermissionDeniedError, tf.errors.FailedPreconditionError):
            continue  # As in seqio: a shared folder that this user may not read.


def caches_named(prefix: str) -> Iterator[Cache]:
    """The finished caches of the tasks whose names start with `prefix` and
    have no colon after it.
    """
    namespace = prefix[: prefix.rfind(":") + 1]
    for root in folders():
        check_folder(root)
        pattern = os.path.join(layout.task_folder(root, prefix) + "*", layout.COMPLETED)
        for path in sorted(tf.io.gfile.glob(pattern)):
            yield Cache(root, namespace + os.path.basename(os.path.dirname(path)))
