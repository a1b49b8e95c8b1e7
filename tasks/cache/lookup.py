"""Finds a task's cache among the cache folders, and refuses one that is stale."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

import seqio
import tensorflow as tf

from tasks import commands
from tasks.cache import fingerprint, layout, storage
from tasks.cache.file_hashes import FileHashes
from tasks.cache.folder import Cache
from tasks.errors import NeedsBuildError, TaskcacheError

_only: list[str] = []


class NotCachedError(NeedsBuildError, AssertionError):
    """No folder holds a cache of the task. seqio asserts that one does."""


class StaleError(NeedsBuildError):
    """`flags` and `defined_in` are those of the command that rebuilds `cache`."""

    def __init__(self, message: str, cache: Cache, flags: Sequence[str], defined_in: str | None) -> None:
        super().__init__(message)
        self.cache, self.flags, self.defined_in = cache, flags, defined_in


def default_folder() -> str:
    """Where the tool writes when it is not told, and where the library looks last."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("TASKCACHE_DIR") or os.path.join(caches, "taskcache")


def folders() -> list[str]:
    """seqio's global cache folders, then the default one."""
    if _only:
        return list(dict.fromkeys(_only))
    default = default_folder()
    return [*(path for path in map(os.fspath, seqio.get_global_cache_dirs()) if path != default), default]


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
    """The finished caches of the tasks whose names start with `prefix` and have no colon after it."""
    namespace = prefix[: prefix.rfind(":") + 1]
    for root in folders():
        check_folder(root)
        for path in sorted(tf.io.gfile.glob(os.path.join(layout.task_folder(root, prefix) + "*", layout.COMPLETED))):
            yield Cache(root, namespace + os.path.basename(os.path.dirname(path)))


def remembered_hashes(cache: Cache) -> dict[str, list[str]]:
    """The hashes that the tool has made of the task's source files. They only save time."""
    try:
        return storage.read_json(cache.path(layout.HASHES))
    except TaskcacheError:
        return {}


def first_change(task: seqio.Task, cache: Cache, hashes: FileHashes | None = None) -> str | None:
    """Why the cache is stale; None if it is not, or if seqio wrote it and nothing can be told.

    With `hashes` the check is the tool's, which reads all that it must. Without, it is bounded.
    """
    if cache.manifest is None:
        return None
    thorough = hashes is not None
    hashes = hashes or FileHashes(remembered_hashes(cache), bounded=True)
    recorded = cache.manifest.fingerprint
    return next(fingerprint.changes(task, recorded, cache.manifest.features, hashes, thorough), None)


def require(task: seqio.Task, needed_by: str = "", flags: Sequence[str] = (), defined_in: str | None = None) -> Cache:
    """The task's first cache that is up to date.

    Args:
        task: any seqio task.
        needed_by: the start of the error's sentence, such as "Mixture 'm' weighs tasks by tokens, but ".
        flags: what the command in the error needs besides the definitions.
        defined_in: a module that defines the task, if the task does not know one.
    """
    if not task.supports_caching:
        raise NotCachedError(
            f"{needed_by}'{task.name}' cannot be cached. Add seqio.CacheDatasetPlaceholder() to its preprocessors."
        )
    stale = None
    for cache in complete_caches(task.name, folders()):
        change = first_change(task, cache)
        if change is None:
            return cache
        stale = stale or (cache, change)
    if stale:
        cache, change = stale
        raise StaleError(
            f"{needed_by}{'the' if needed_by else 'The'} cache of '{task.name}' in {cache.root} is stale: {change}.\n"
            f"Rebuild it:  {command([task], cache, *flags, defined_in=defined_in)}",
            cache,
            flags,
            defined_in,
        )
    raise NotCachedError(
        f"{needed_by}'{task.name}' is not cached in {' or '.join(folders())}.\n"
        f"Cache it:  {command([task], None, *flags, defined_in=defined_in)}"
    )


@contextlib.contextmanager
def naming_all_stale(tasks: Iterable[seqio.Task]) -> Iterator[None]:
    """Makes the error for one stale cache give the command that also rebuilds the others of these tasks."""
    try:
        yield
    except StaleError as error:
        first = error.cache
        stale = [
            task
            for task in dict.fromkeys(tasks)
            for cache in complete_caches(task.name, [first.root])
            if cache.manifest and first.manifest and cache.manifest.seed == first.manifest.seed
            if first_change(task, cache)
        ]
        if len(stale) < 2:
            raise
        mend = command(stale, first, *error.flags, defined_in=error.defined_in)
        raise NeedsBuildError(f"{str(error).splitlines()[0]}\nRebuild it and {len(stale) - 1} more:  {mend}") from None


def command(tasks: Sequence[seqio.Task], cache: Cache | None, *flags: str, defined_in: str | None = None) -> str:
    """The command that writes these tasks where this process would read them, with the same seed."""
    root = cache.root if cache else folders()[0]
    if cache and cache.manifest and cache.manifest.seed:
        flags = (*flags, f"--base_seed={cache.manifest.seed}")
    is_default = root == default_folder() and "TASKCACHE_DIR" not in os.environ
    return commands.cache_command(tasks, None if is_default else root, *flags, defined_in=defined_in)
