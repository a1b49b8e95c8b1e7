"""Reads every cache of the selected tasks, and checks each checksum and count."""

import os

from absl import flags

from cache_tool import selection
from cache_tool.building import scans, view
from cache_tool.building.inspection import Inspection
from cache_tool.setup import Setup
from tasks.bridge.descriptions import TaskDescription
from tasks.cache.build import Build
from tasks.core import cores
from tasks.errors import TaskcacheError
from tasks.reading import finding
from tasks.reading.shelf import Shelf
from tasks.staleness.file_hashes import FileHashes


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Goes on after a bad cache, and raises at the end with all that it found."""
    problems = []
    workers = values.workers or cores.default_workers(cores.THREAD_BYTES)
    for task in selection.select(values.tasks, values.excluded_tasks).tasks:
        if not task.supports_caching:
            continue
        try:
            print(f"{task.name}: ok{_verify(task, workers)}")
        except TaskcacheError as error:
            problems.append(str(error))
            print(f"{task.name}: FAILED")
    if problems:
        raise TaskcacheError("\n".join(problems))


def _verify(task: TaskDescription, workers: int) -> str:
    """Checks the cache that a reader would take. Returns what could not be checked."""
    inspection = Inspection(task, FileHashes({}))  # Remembering no hash, it reads every file.
    cache = finding.require(task)
    caveat = " (written by seqio: whether it is stale is unchecked)"
    if isinstance(cache, Build):
        cache.check_files()
        verdict = inspection.judge(cache)
        if verdict.change:
            raise TaskcacheError(
                f"The cache of '{task.name}' is stale: {verdict.change}.",
                remedy=f"Rebuild it:  {finding.command([task], cache, '--overwrite')}",
            )
        caveat = "" if verdict.saw_all_files else " (this host lacks source files to compare)"
    for split in cache.splits:
        scans.verify(task, cache, split, workers)
    if isinstance(cache, Build):
        _verify_view(cache)
    return caveat


def _verify_view(build: Build) -> None:
    shelf = Shelf(build.root, build.task)
    if shelf.viewed_build == build.id and (name := view.problem(shelf, build)):
        path = os.path.join(shelf.folder, name)
        raise build.damaged(path, "is not the build's, so stock seqio would misread it")
