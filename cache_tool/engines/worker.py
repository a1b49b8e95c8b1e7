"""What a worker process runs, locally or under Beam.

It imports no TensorFlow until it has a job.
"""

import multiprocessing.connection
import os
import pickle
import signal
import threading
from typing import Any

from cache_tool.setup import Setup

_checked: dict[str, set[str]] = {}  # By run and task, the packages of the user's code.
_hashes: dict[str, Any] = {}  # By run.


def run(job: bytes, setup: Setup, definitions: dict[str, Any]) -> None:
    """Does a pickled job, once this process is known to define its task as the
    tool's own process does.
    """
    setup.apply()
    from cache_tool.building.observing import Observer
    from cache_tool.building.pass_one import UnitJob
    from tasks.staleness.file_hashes import FileHashes

    loaded = pickle.loads(job)
    if not isinstance(loaded, UnitJob):
        loaded.run()
        return
    key = setup.run + loaded.task
    hashes = _hashes.setdefault(setup.run, FileHashes({}))
    observer = Observer(loaded.task, hashes)
    with observer.watching():
        if key not in _checked:
            _checked[key] = _check(loaded.task, definitions[loaded.task])
        observer.packages = _checked[key]
        loaded.run()


def _check(name: str, expected: dict[str, Any]) -> set[str]:
    from cache_tool import selection
    from tasks import TaskcacheError
    from tasks.staleness import definition

    task = selection.task_named(name)
    definition.remember_state(task)  # Another task may have the same steps.
    own = definition.take(task)
    if change := next(definition.changes(expected, own.record, expected["features"]), None):
        raise TaskcacheError(
            f"A worker defines '{name}' differently from the tool's own process: {change}."
        )
    return own.packages


def end_with(lifeline: multiprocessing.connection.Connection) -> None:
    """Makes a local worker end when the tool closes its end of a pipe, or itself ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
