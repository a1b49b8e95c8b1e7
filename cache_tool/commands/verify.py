"""Reads every cache of the selected tasks, and checks each checksum and count."""

from absl import flags

from cache_tool import selection
from cache_tool.building import scans, upgrades
from cache_tool.setup import Setup
from tasks.core import cores
from tasks.errors import TaskcacheError
from tasks.staleness import checks
from tasks.staleness.file_hashes import FileHashes


def run(values: flags.FlagValues, setup: Setup) -> None:
    """Goes on after a bad cache, and raises at the end with all that it found."""
    problems = []
    workers = values.workers or cores.default_workers(cores.THREAD_BYTES)
    for task in selection.select(values.tasks, values.excluded_tasks).tasks:
        if not task.supports_caching:
            continue
        try:
            cache = checks.require(task)
            # Remembering no hash, this reads every source file.
            change = checks.first_change(task, cache, FileHashes({}))
            if change := change or upgrades.reason_to_rebuild(task, cache):
                command = checks.command([task], cache, "--overwrite")
                raise TaskcacheError(
                    f"The cache of '{task.name}' is stale: {change}.",
                    remedy=f"Rebuild it:  {command}",
                )
            for split in cache.splits:
                scans.verify(task, cache, split, workers)
        except TaskcacheError as error:
            problems.append(str(error))
            print(f"{task.name}: FAILED")
        else:
            caveat = " (written by seqio: whether it is stale is unchecked)"
            print(f"{task.name}: ok{'' if cache.manifest else caveat}")
    if problems:
        raise TaskcacheError("\n".join(problems))
