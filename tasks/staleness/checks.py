"""Finds a task's cache that is up to date, or says which command would make one."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

from tasks.bridge.descriptions import TaskDescription
from tasks.cache import layout, lookup, storage
from tasks.cache.folder import Cache
from tasks.errors import NeedsBuildError, TaskcacheError
from tasks.staleness import fingerprint, tool_command
from tasks.staleness.file_hashes import FileHashes


class NotCachedError(NeedsBuildError, AssertionError):
    """No folder holds a cache of the task. seqio asserts that one does."""


class StaleError(NeedsBuildError):
    """`flags` and `defined_in` are those of the command that rebuilds `cache`."""

    def __init__(
        self, cause: str, remedy: str, cache: Cache, flags: Sequence[str], defined_in: str | None
    ) -> None:
        super().__init__(cause, remedy=remedy)
        self.cache = cache
        self.flags = flags
        self.defined_in = defined_in


def remembered_hashes(cache: Cache) -> dict[str, list[str]]:
    """The hashes that the tool has made of the task's source files. They only save time."""
    try:
        return storage.read_json(cache.path(layout.HASHES))
    except TaskcacheError:
        return {}


def first_change(
    task: TaskDescription, cache: Cache, hashes: FileHashes | None = None
) -> str | None:
    """Why the cache is stale; None if it is not, or if seqio wrote it and nothing can be told.

    With `hashes` the check is the tool's, which reads all that it must. Without, it is bounded.
    """
    if cache.manifest is None:
        return None
    thorough = hashes is not None
    hashes = hashes or FileHashes(remembered_hashes(cache), bounded=True)
    recorded = cache.manifest.fingerprint
    changes = fingerprint.changes(task, recorded, cache.manifest.features, hashes, thorough)
    return next(changes, None)


def require(
    task: TaskDescription,
    needed_by: str = "",
    flags: Sequence[str] = (),
    defined_in: str | None = None,
) -> Cache:
    """The task's first cache that is up to date.

    Args:
        task: the task as it is defined now.
        needed_by: the start of the error's sentence, as "Mixture 'm' weighs tasks by tokens, but ".
        flags: what the command in the error needs besides the definitions.
        defined_in: a module that defines the task, if the task does not know one.
    """
    if not task.supports_caching:
        raise NotCachedError(
            f"{needed_by}'{task.name}' cannot be cached.",
            remedy="Add seqio.CacheDatasetPlaceholder() to its preprocessors.",
        )
    stale = None
    for cache in lookup.complete_caches(task.name, lookup.folders()):
        change = first_change(task, cache)
        if change is None:
            return cache
        stale = stale or (cache, change)
    if stale is None:
        raise NotCachedError(
            f"{needed_by}'{task.name}' is not cached in {' or '.join(lookup.folders())}.",
            remedy=f"Cache it:  {command([task], None, *flags, defined_in=defined_in)}",
        )
    cache, change = stale
    opening = f"{needed_by}the" if needed_by else "The"
    raise StaleError(
        f"{opening} cache of '{task.name}' in {cache.root} is stale: {change}.",
        f"Rebuild it:  {command([task], cache, *flags, defined_in=defined_in)}",
        cache,
        flags,
        defined_in,
    )


@contextlib.contextmanager
def naming_all_stale(tasks: Iterable[TaskDescription]) -> Iterator[None]:
    """Makes the error for one stale cache give the command that rebuilds all of these that are."""
    try:
        yield
    except StaleError as error:
        first = error.cache
        stale = [
            task
            for task in dict.fromkeys(tasks)
            for cache in lookup.complete_caches(task.name, [first.root])
            if cache.manifest and first.manifest and cache.manifest.seed == first.manifest.seed
            if first_change(task, cache)
        ]
        if len(stale) > 1:
            rebuild = command(stale, first, *error.flags, defined_in=error.defined_in)
            error.remedy = f"Rebuild it and {len(stale) - 1} more:  {rebuild}"
        raise


def command(
    tasks: Sequence[TaskDescription],
    cache: Cache | None,
    *flags: str,
    defined_in: str | None = None,
) -> str:
    """The command that writes these tasks where this process reads them, with the same seed."""
    root = cache.root if cache else lookup.folders()[0]
    if cache and cache.manifest and cache.manifest.seed:
        flags = (*flags, f"--base_seed={cache.manifest.seed}")
    is_default = root == lookup.default_folder() and "TASKCACHE_DIR" not in os.environ
    folder = None if is_default else root
    return tool_command.cache_command(tasks, folder, *flags, defined_in=defined_in)
