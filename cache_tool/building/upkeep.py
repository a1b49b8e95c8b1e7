"""Brings what lies beside a good cache up to date: the history, the view, and character counts."""

import os

from absl import flags

from cache_tool import progress
from cache_tool.building import scans, upgrades, view
from cache_tool.building.deciding import Decision
from cache_tool.building.workspace import Workspace
from tasks.cache import layout, stats, storage
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.core import cores
from tasks.errors import TaskcacheError, TransientError
from tasks.migrations.format_1 import Format1Build
from tasks.reading import finding
from tasks.reading.shelf import Shelf
from tasks.staleness import file_hashes


def refresh(decision: Decision, root: str, values: flags.FlagValues) -> None:
    """Takes the lock only if there is something to write."""
    task, cache = decision.task, decision.cache
    assert cache
    uncounted = _uncounted_splits(decision, cache) if values.enable_char_counts else []
    if uncounted and cache.root != root:
        raise TaskcacheError(
            f"'{task.name}' is cached without character counts in {cache.root}, and the tool writes"
            f" only to {root}.",
            remedy=f"Add them there:  {finding.command([task], cache, '--enable_char_counts')}",
        )
    if cache.root != root or not (uncounted or _needs_upkeep(decision, cache, values.seqio_view)):
        return
    workspace = Workspace(root, task.name)
    try:
        with workspace.lock.held():
            workers = values.workers or cores.default_workers(cores.THREAD_BYTES)
            for split in uncounted:
                counts = cache.stats(split) | scans.character_counts(task, cache, split, workers)
                workspace.write(cache.path(layout.stats_name(split)), storage.json_bytes(counts))
                decision.status = "counted" if decision.build is None else decision.status
            if isinstance(cache, Build):
                _keep_up(decision, cache, workspace, values.seqio_view)
            workspace.clear_unless_resumable()
    except TransientError as error:
        if uncounted:
            raise
        # A cache in a folder that cannot be written is good all the same.
        progress.say(f"{task.name}: {error}")


def finish(decision: Decision, build: Build, workspace: Workspace, wants_view: bool) -> None:
    """Remembers the hashes, and sees to the view. The workspace's lock must be held."""
    hashes = decision.inspection.hashes
    if hashes.has_news:
        remembered = hashes.merged_with(file_hashes.read(workspace.task_folder))
        path = os.path.join(workspace.task_folder, layout.HASHES)
        workspace.write(path, storage.json_bytes(remembered))
    if wants_view:
        view.publish(workspace, build, anew=decision.cache is None)
    else:
        view.withdraw(workspace, build)


def _uncounted_splits(decision: Decision, cache: Cache) -> list[str]:
    features = decision.task.output_features
    lacking = (split for split in cache.splits if not stats.has_characters(cache.stats(split)))
    return [split for split in lacking if stats.countable_features(features, cache.info(split))]


def _needs_upkeep(decision: Decision, cache: Cache, wants_view: bool) -> bool:
    if not isinstance(cache, Build) or decision.build:
        return False
    shelf = Shelf(cache.root, cache.task)
    return bool(
        _must_move_in_history(decision, shelf)
        or decision.inspection.hashes.has_news
        or upgrades.is_newly_checked(decision.task, cache)
        or (view.problem(shelf, cache) if wants_view else view.exists(shelf))
    )


def _must_move_in_history(decision: Decision, shelf: Shelf) -> bool:
    match, project = decision.match, decision.inspection.here.project
    # Without the files, this host only guesses that another project's build is its own.
    if match is None or not (match.project == project or match.verdict.saw_all_files):
        return False
    return shelf.histories.get(project, [])[-1:] != [match.build.id]


def _keep_up(decision: Decision, build: Build, workspace: Workspace, wants_view: bool) -> None:
    shelf, project = Shelf(build.root, build.task), decision.inspection.here.project
    if build.id not in (each.id for each in shelf.builds):
        raise TaskcacheError("Its build was just deleted. Run the tool again.", task=build.task)
    if isinstance(build, Format1Build) and upgrades.is_newly_checked(decision.task, build):
        checked = upgrades.checked_record(decision.task, build)
        workspace.write(build.path(layout.MANIFEST), storage.json_bytes(checked))
    if _must_move_in_history(decision, shelf):
        workspace.put_last_in_history(project, build.id, shelf.histories.get(project, []))
    finish(decision, build, workspace, wants_view)
