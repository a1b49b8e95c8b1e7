"""Decides what the tool does about one task: nothing, an append, or a build."""

import contextlib
import dataclasses
from typing import Any

from absl import flags

from cache_tool import progress
from cache_tool.building import appending, view
from cache_tool.building.damage import damage
from cache_tool.building.inspection import Inspection
from cache_tool.building.split import Options
from cache_tool.building.task import TaskBuild
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import layout, lookup, storage
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.cache.manifest import NewerFormatError
from tasks.errors import TaskcacheError, TransientError
from tasks.reading.shelf import Match, Shelf
from tasks.staleness.file_hashes import FileHashes


@dataclasses.dataclass
class Decision:
    """It has either a `cache` to keep or a `build` to make."""

    inspection: Inspection
    status: str  # For a build, why the earlier one will not do.
    cache: Cache | None = None
    match: Match | None = None  # How `cache` was found, unless seqio wrote it.
    build: TaskBuild | None = None
    histories: Any = None  # As they were when the build was decided on.

    @property
    def task(self) -> TaskDescription:
        """The task that it is about."""
        return self.inspection.task


def inspect(task: TaskDescription, root: str, values: flags.FlagValues) -> Inspection:
    """Takes the task's definition, before any step has run."""
    hashes = FileHashes({})
    if not values.overwrite:
        folders = [root] if values.ignore_other_caches else lookup.folders()
        hashes = FileHashes.remembered_in([layout.task_folder(f, task.name) for f in folders])
    seed = 0 if values.base_seed == -1 else values.base_seed  # seqio's tool takes -1 for no seed.
    return Inspection(task, hashes, seed, values.allow_missing_files)


def decide(inspection: Inspection, root: str, values: flags.FlagValues) -> Decision:
    """Raises for whatever can be known to stop a build."""
    name = inspection.task.name
    own = Shelf(root, name)
    reason = "--overwrite" if values.overwrite and (own.histories or view.exists(own)) else ""
    kept = None
    if not reason:
        kept, reason = _kept_in(own, inspection)
    if not (kept or reason or values.ignore_other_caches):
        kept = _kept_elsewhere(inspection, root)
        if kept and kept.cache and values.overwrite:
            advice = f"--ignore_other_caches writes it to {root}"
            progress.say(f"{name}: not overwritten in {kept.cache.root}; {advice}")
    if kept:
        if kept.match and kept.match.verdict.lacking:
            appending.check_none_missing(inspection, [kept.match.build])
        return kept
    try:
        if not values.allow_missing_files:
            appending.check_none_missing(inspection, _latest_builds(inspection, own))
        if values.seqio_view:
            view.check_replaceable(own, list(map(str, inspection.task.splits)))
        append = None if values.overwrite else appending.plan(inspection, own, values.max_shards)
        seed = append.base.manifest.seed if append else inspection.seed or 0
        options = Options(seed, values.enable_char_counts, values.min_shards, values.max_shards)
        build = TaskBuild(inspection, options, append)
        return Decision(inspection, reason, build=build, histories=own.histories)
    except TaskcacheError:
        if reason:
            progress.say(f"{name}: must be rebuilt: {reason}")
        raise


def _latest_builds(inspection: Inspection, shelf: Shelf) -> list[Build]:
    """The project's latest. If it has none, that of each project with one of its files."""
    own = shelf.by_project.get(inspection.here.project)
    latest = [builds[0] for builds in ([own] if own else shelf.by_project.values())]
    readable = (build for build in latest if not damage(build, reads_files=False))
    return [build for build in readable if own or appending.shares_a_file(inspection, build)]


def _kept_elsewhere(inspection: Inspection, root: str) -> Decision | None:
    for folder in (folder for folder in lookup.folders() if folder != root):
        with contextlib.suppress(storage.ForbiddenError):  # As in seqio.
            kept, _ = _kept_in(Shelf(folder, inspection.task.name), inspection)
            if kept:
                return dataclasses.replace(kept, status=f"in {folder}")
    return None


def _kept_in(shelf: Shelf, inspection: Inspection) -> tuple[Decision | None, str]:
    """The decision to keep one of the shelf's caches, or why none will do."""
    try:
        if cache := shelf.written_by_seqio():
            return Decision(inspection, "unchecked", cache), ""
    except (NewerFormatError, TransientError):
        raise
    except TaskcacheError as error:
        return None, error.cause.removesuffix(".")
    if match := inspection.match(shelf):
        status = "up to date" if match.verdict.saw_all_files else "up to date, by its definition"
        return Decision(inspection, status, match.build, match), ""
    nearest = shelf.nearest(inspection.here.project)
    change = inspection.judge(nearest).change if nearest else None
    return None, change or ""
