"""Finds a task's cache that is up to date, or says which command would make one."""

import contextlib
import contextvars
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from absl import logging

from tasks.bridge.descriptions import TaskDescription
from tasks.cache import lookup, storage
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.errors import NeedsBuildError
from tasks.reading import shelf as shelves
from tasks.reading.shelf import Shelf
from tasks.staleness import tool_command
from tasks.staleness.file_hashes import FileHashes
from tasks.staleness.fingerprint import TaskOnHost


class NotCachedError(NeedsBuildError, AssertionError):
    """No folder holds a cache of the task. seqio asserts that one does."""


class StaleError(NeedsBuildError):
    """`flags` and `defined_in` are those of the command that rebuilds `build`."""

    def __init__(
        self,
        change: str,
        build: Build,
        needed_by: str,
        flags: Sequence[str],
        defined_in: str | None,
    ) -> None:
        opening = f"{needed_by}the" if needed_by else "The"
        super().__init__(f"{opening} cache of '{build.task}' in {build.root} is stale: {change}.")
        self.change = change
        self.build = build
        self.flags = flags
        self.defined_in = defined_in


@dataclasses.dataclass
class Choices:
    """The caches that one run uses, so that its rates and its examples come from the same."""

    # By task, how the id starts of a build to take while the definition is its own.
    wanted: Mapping[str, str] = dataclasses.field(default_factory=dict)
    made: dict[TaskDescription, Cache] = dataclasses.field(default_factory=dict)

    @property
    def builds(self) -> dict[str, str]:
        """By task, the id of the build that was chosen."""
        chosen = (cache for cache in self.made.values() if isinstance(cache, Build))
        return dict(sorted((build.task, build.id) for build in chosen))

    def agree_with(self, wanted: Mapping[str, str]) -> bool:
        """Whether the same builds would have been chosen with this `wanted`."""
        return all(id.startswith(wanted.get(task, id)) for task, id in self.builds.items())

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        """Within this, `require` chooses once for each task."""
        token = _choices.set(self)
        try:
            yield
        finally:
            _choices.reset(token)


_choices: contextvars.ContextVar[Choices | None] = contextvars.ContextVar("choices", default=None)


def shelves_of(name: str) -> Iterator[Shelf]:
    """A task's shelf in each cache folder."""
    for root in lookup.folders():
        try:
            yield Shelf(root, name)
        except storage.ForbiddenError as error:  # As in seqio: a folder shared with others.
            logging.warning("%s", error)


def require(
    task: TaskDescription,
    needed_by: str = "",
    flags: Sequence[str] = (),
    defined_in: str | None = None,
) -> Cache:
    """The task's cache in the first folder that has one that is up to date.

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
    choices = _choices.get() or Choices()
    if task in choices.made:
        return choices.made[task]
    here = TaskOnHost(task, thorough=False)
    if wanted := _wanted(here, choices.wanted.get(task.name)):
        return choices.made.setdefault(task, wanted)
    stale = None
    for shelf in shelves_of(task.name):
        hashes = FileHashes.remembered_in([shelf.folder] if shelf.names else [], for_reader=True)
        judge = functools.cache(functools.partial(shelves.judge, here, hashes))
        if cache := shelf.written_by_seqio() or _only_match(shelf.matches(here.project, judge)):
            if task.check_family:
                task.check_family(shelf.root)
            return choices.made.setdefault(task, cache)
        if nearest := shelf.nearest(here.project):
            change = judge(nearest).change or "it is another project's"
            stale = stale or StaleError(change, nearest, needed_by, flags, defined_in)
    if stale is None:
        raise NotCachedError(
            f"{needed_by}'{task.name}' is not cached in {' or '.join(lookup.folders())}.",
            remedy=f"Cache it:  {command([task], None, *flags, defined_in=defined_in)}",
        )
    stale.remedy = f"Rebuild it:  {command([task], stale.build, *flags, defined_in=defined_in)}"
    raise stale


def _wanted(here: TaskOnHost, start: str | None) -> Build | None:
    for shelf in shelves_of(here.task.name) if start else ():
        for build in shelf.builds:
            if build.id.startswith(str(start)) and not shelves.definition_change(here, build):
                return build
    return None


def _only_match(matches: list[shelves.Match]) -> Build | None:
    if not matches:
        return None
    build, lacking = matches[0].build, matches[0].verdict.lacking
    if len(matches) > 1:
        raise shelves.ambiguous(build.task, matches)
    if lacking:
        message = "This host lacks %d of the files that '%s' was cached from. The cache has them."
        logging.warning(message, lacking, build.task)
    return build


def is_in_view(cache: Cache) -> bool:
    """Whether stock seqio, given the task's folder, reads this cache."""
    return not isinstance(cache, Build) or Shelf(cache.root, cache.task).viewed_build == cache.id


def require_view(task: TaskDescription) -> None:
    """For a task that seqio's own code reads: raises if that would read another build."""
    try:
        cache = require(task)
    except NotCachedError:
        return  # seqio says so, if the task needs its cache.
    if not is_in_view(cache):
        raise NeedsBuildError(
            f"The class of '{task.name}' reads its cache through seqio's own code, and the files"
            f" that this reads in {cache.task_folder} are not those of its build.",
            remedy=f"Put them there:  {command([task], cache)}",
        )


def latest_caches(name: str) -> Iterator[Cache]:
    """Each project's latest cache of a task, stale or not."""
    for shelf in shelves_of(name):
        yield from (builds[0] for builds in shelf.by_project.values())
        if cache := shelf.written_by_seqio():
            yield cache


@contextlib.contextmanager
def naming_all_stale(tasks: Iterable[TaskDescription]) -> Iterator[None]:
    """Makes the error for one stale cache give the command that rebuilds all of these that are."""
    try:
        yield
    except StaleError as error:
        first = error.build
        stale = [task for task in dict.fromkeys(tasks) if _is_stale_like(task, first)]
        if len(stale) > 1:
            rebuild = command(stale, first, *error.flags, defined_in=error.defined_in)
            error.remedy = f"Rebuild it and {len(stale) - 1} more:  {rebuild}"
        raise


def _is_stale_like(task: TaskDescription, other: Build) -> bool:
    try:
        require(task)
    except StaleError as error:
        return (error.build.root, error.build.manifest.seed) == (other.root, other.manifest.seed)
    except NotCachedError:
        return False
    return False


def command(
    tasks: Sequence[TaskDescription],
    cache: Cache | None,
    *flags: str,
    defined_in: str | None = None,
) -> str:
    """The command that writes these tasks where this process reads them, with the same seed."""
    root = cache.root if cache else lookup.folders()[0]
    if isinstance(cache, Build) and cache.manifest.seed:
        flags = (*flags, f"--base_seed={cache.manifest.seed}")
    is_default = root == lookup.default_folder() and "TASKCACHE_DIR" not in os.environ
    folder = None if is_default else root
    return tool_command.cache_command(tasks, folder, *flags, defined_in=defined_in)
