"""Caches the selected tasks that need it, and prints what the caches hold."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence

import tensorflow as tf
from absl import flags

from cache_tool import faster_tokenizers, selection, session, summary
from cache_tool.building import scans, upgrades
from cache_tool.building.failures import UserCodeError
from cache_tool.building.split import Options
from cache_tool.building.task import TaskBuild, side_by_side
from cache_tool.building.workspace import Workspace
from cache_tool.engines.beam import BeamEngine
from cache_tool.engines.local import LocalEngine
from cache_tool.setup import Setup
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache import layout, lookup, stats, storage
from tasks.cache.folder import Cache
from tasks.core import cores
from tasks.errors import TaskcacheError, TransientError
from tasks.staleness import checks, fingerprint
from tasks.staleness.file_hashes import FileHashes


@dataclasses.dataclass
class _Decision:
    """What to do about one task."""

    task: TaskDescription
    hashes: FileHashes
    cache: Cache  # The one to keep, or to write.
    status: str
    build: TaskBuild | None = None
    commit_time: int | None = None  # Of the cache that was there when the build was decided on.


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Decides about every task first, so that bad input stops the run before any long work."""
    chosen = selection.select(values.tasks, values.excluded_tasks)
    root = session.output_folder(values)
    tasks = _cacheable(chosen)
    leftovers = [name for name in storage.names_in(root) if name.startswith("taskcache-")]
    decisions = []
    for task in tasks:
        layout.check_names(task.name, [])
        workspace = Workspace(root, task.name)
        has_leftovers = workspace.has_leftovers(leftovers)
        with workspace.lock.held() if has_leftovers else contextlib.nullcontext():
            if has_leftovers and workspace.recover():
                _say(f"{task.name}: finished an interrupted commit")
            decisions.append(_decide(task, root, values))
            if has_leftovers and not decisions[-1].build:
                workspace.clear()

    to_build = [decision for decision in decisions if decision.build]
    definitions = {
        decision.task.name: fingerprint.of_definition(decision.task) for decision in to_build
    }
    engine: BeamEngine | LocalEngine = LocalEngine(values.workers, setup, definitions)
    if values.pipeline_options:
        engine = BeamEngine(values.pipeline_options, setup, definitions)
    faster_tokenizers.advise([decision.task for decision in to_build], setup.arguments)
    with contextlib.closing(engine):
        one_by_one = [[decision] for decision in to_build]
        groups = [to_build] if engine.builds_tasks_together else one_by_one
        for group in groups:
            _build(group, root, engine, values)
    for decision in decisions:
        if decision.status != "built":
            _refresh(decision, root, values)
    summary.show(
        [(d.task, Cache(d.cache.root, d.task.name), d.status) for d in decisions], chosen.mixtures
    )


def _cacheable(chosen: selection.Selection) -> list[TaskDescription]:
    for entry, tasks in chosen.by_entry.items():
        refused = [task.name for task in tasks if not task.supports_caching]
        if entry in refused or (refused and len(refused) == len(tasks)):
            raise TaskcacheError(
                "It cannot be cached: its preprocessors have no seqio.CacheDatasetPlaceholder().",
                task=entry if entry in refused else refused[0],
            )
    for task in chosen.tasks:
        if not task.supports_caching:
            _say(
                f"{task.name}: skipped, because its preprocessors have no"
                " seqio.CacheDatasetPlaceholder()"
            )
    return [task for task in chosen.tasks if task.supports_caching]


def _decide(
    task: TaskDescription, root: str, values: flags.FlagValues, hashes: FileHashes | None = None
) -> _Decision:
    own = Cache(root, task.name)
    hashes = hashes or FileHashes({} if values.overwrite else checks.remembered_hashes(own))
    reason, commit_time = "", _commit_time(own)
    folders = [root] if values.ignore_other_caches else lookup.folders()
    for cache in lookup.complete_caches(task.name, folders):
        if cache.root == root and values.overwrite:
            reason = "--overwrite"
            break
        own_hashes = hashes if cache.root == root else FileHashes(checks.remembered_hashes(cache))
        if problem := _problem(task, cache, own_hashes, values.base_seed):
            reason = reason or problem
        elif cache.root == root:
            return _Decision(task, hashes, cache, "up to date" if cache.manifest else "unchecked")
        elif not reason:
            if values.overwrite:
                _say(
                    f"{task.name}: not overwritten in {cache.root}; --ignore_other_caches writes it"
                    f" to {root}"
                )
            return _Decision(task, hashes, cache, f"in {cache.root}")
    options = Options(
        _seed(values.base_seed or 0),
        values.enable_char_counts,
        values.min_shards,
        values.max_shards,
    )
    try:
        return _Decision(task, hashes, own, reason, TaskBuild(task, options, hashes), commit_time)
    except TaskcacheError:
        if reason:
            _say(f"{task.name}: must be rebuilt: {reason}")
        raise


def _commit_time(cache: Cache) -> int | None:
    try:
        return tf.io.gfile.stat(cache.path(layout.COMPLETED)).mtime_nsec
    except tf.errors.NotFoundError:
        return None


def _seed(flag: int) -> int:
    return 0 if flag == -1 else flag  # seqio's tool takes -1 for no seed.


def _problem(
    task: TaskDescription, cache: Cache, hashes: FileHashes, seed: int | None
) -> str | None:
    """Why a cache must be rebuilt. One that seqio wrote is left alone."""
    try:
        if cache.manifest is None:
            return None
        cache.check_files()
    except layout.NewerFormatError:
        raise
    except TaskcacheError as error:
        return error.cause.removesuffix(".")
    if seed is not None and _seed(seed) != cache.manifest.seed:
        return f"the seed was {cache.manifest.seed}, and is now {_seed(seed)}"
    return checks.first_change(task, cache, hashes) or upgrades.reason_to_rebuild(task, cache)


def _build(
    group: Sequence[_Decision],
    root: str,
    engine: BeamEngine | LocalEngine,
    values: flags.FlagValues,
) -> None:
    with contextlib.ExitStack() as locks:
        building = []
        for (
            decision
        ) in group:  # In the order of their names, so two builders cannot each wait for the other.
            name = decision.task.name
            workspace = Workspace(root, name)
            locks.enter_context(workspace.lock.held())
            workspace.recover()
            if (
                _commit_time(decision.cache) != decision.commit_time
            ):  # Another builder has been here.
                vars(decision).update(vars(_decide(decision.task, root, values, decision.hashes)))
            if decision.build:
                if values.overwrite:
                    workspace.clear()  # It is asked for because of a change that we cannot see.
                if decision.status:
                    _say(f"{name}: rebuilding: {decision.status}")
                locks.enter_context(_cleared_on_lasting_error(workspace))
                building.append((decision, decision.build, workspace))
        label = building[0][0].task.name if len(building) == 1 else f"{len(building)} tasks"
        for stage in side_by_side(build.stages(workspace) for _, build, workspace in building):
            jobs = [job for job in stage.jobs if not job.is_done()]
            if len(jobs) < len(stage.jobs):
                _say(
                    f"{label}: {stage.name}: keeping {len(stage.jobs) - len(jobs):,} of"
                    f" {len(stage.jobs):,} finished jobs"
                )
            if jobs:
                engine.run(
                    f"{label}: {stage.name}",
                    jobs,
                    sum(job.size for job in stage.jobs) - sum(job.size for job in jobs),
                )
        for decision, build, _ in building:
            decision.status = "built"
            for file, count in sorted(build.skipped.items())[:10]:
                _say(
                    f"{decision.task.name}: skipped {count:,} bad {'row' if count == 1 else 'rows'}"
                    f" in {file}"
                )


@contextlib.contextmanager
def _cleared_on_lasting_error(workspace: Workspace) -> Iterator[None]:
    """Finished work is kept, unless the input or the code must change,
    which would make it wrong.
    """
    try:
        yield
    except (TaskcacheError, UserCodeError) as error:
        # After a failure of the user's code, the mending may be one that no fingerprint shows.
        if not isinstance(error, TransientError):
            with contextlib.suppress(TaskcacheError, tf.errors.OpError):
                workspace.lock.check()
                if not workspace.recover():
                    workspace.clear()
        raise


def _refresh(decision: _Decision, root: str, values: flags.FlagValues) -> None:
    """Brings what is kept beside a good cache up to date: character counts,
    and the times of source files.
    """
    task, cache = decision.task, Cache(decision.cache.root, decision.task.name)
    uncounted = []
    if values.enable_char_counts:
        lacking = (split for split in cache.splits if not stats.has_characters(cache.stats(split)))
        uncounted = [
            split
            for split in lacking
            if stats.countable_features(task.output_features, cache.info(split))
        ]
    if uncounted and cache.root != root:
        raise TaskcacheError(
            f"'{task.name}' is cached without character counts in {cache.root}, and the tool writes"
            f" only to {root}.",
            remedy=f"Add them there:  {checks.command([task], cache, '--enable_char_counts')}",
        )
    has_new_times = (
        cache.root == root
        and not decision.hashes.used.items() <= checks.remembered_hashes(cache).items()
    )
    is_newly_checked = cache.root == root and upgrades.is_newly_checked(task, cache)
    if not (uncounted or has_new_times or is_newly_checked):
        return
    workspace = Workspace(root, task.name)
    # A cache in a folder that cannot be written is good all the same.
    with (
        contextlib.suppress(*(() if uncounted else (tf.errors.OpError, TransientError))),
        workspace.lock.held(),
    ):
        workspace.recover()
        cache = Cache(root, task.name)
        for split in uncounted:
            counts = scans.character_counts(
                task, cache, split, values.workers or cores.default_workers(cores.THREAD_BYTES)
            )
            workspace.replace(layout.stats_name(split), {**cache.stats(split), **counts})
            decision.status = "counted"
        if is_newly_checked:
            workspace.replace(layout.MANIFEST, upgrades.checked_manifest(task, cache).to_json())
        if has_new_times:
            workspace.replace(layout.HASHES, decision.hashes.used)
        workspace.clear()


def _say(message: str) -> None:
    print(message, file=sys.stderr)
