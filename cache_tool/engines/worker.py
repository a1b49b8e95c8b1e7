"""What a worker process runs, locally or under Beam.

It imports no TensorFlow until it has a job.
"""

import hashlib
import multiprocessing.connection
import os
import pickle
import signal
import threading
from typing import Any

from cache_tool.setup import Setup

Bundle = tuple[int, int, bytes]  # Its start in a file, its size, and its SHA-256.

_observers: dict[tuple[str, str], Any] = {}  # By run and task.


def run(job: bytes, setup: Setup, definitions: dict[str, Any]) -> Any:
    """Does a pickled job or `GroupPart`, once this process is known to define its task alike."""
    setup.apply()
    from cache_tool.building.pass_one import GroupPart, UnitJob

    loaded = pickle.loads(job)
    if not isinstance(loaded, UnitJob | GroupPart):
        return loaded.run()
    key = setup.run, loaded.task
    if key not in _observers:
        _observers[key] = _checked_observer(loaded.task, definitions[loaded.task])
    with _observers[key].watching():
        return loaded() if isinstance(loaded, GroupPart) else loaded.run()


def run_bundle(bundle: Bundle, path: str, setup: Setup, definitions: dict[str, Any]) -> None:
    """Does the jobs in one part of a file."""
    setup.apply()
    import numpy as np

    from tasks import TaskcacheError
    from tasks.cache import storage

    start, size, digest = bundle
    try:
        (data,) = storage.read_ranges(np.empty(size, np.uint8), [(path, start, size)])
    except storage.MissingFileError:
        raise TaskcacheError(
            f"A worker cannot see {path}. All must see the cache folder under the same path."
        ) from None
    # Whoever can write to the cache folder must not be able to run code here.
    if hashlib.sha256(data).digest() != digest:
        raise TaskcacheError(f"{path} is not as the tool wrote it.")
    for job in pickle.loads(data):
        run(job, setup, definitions)


def _checked_observer(name: str, expected: dict[str, Any]) -> Any:
    from cache_tool import selection
    from cache_tool.building.observing import Observer
    from tasks import TaskcacheError
    from tasks.staleness import definition
    from tasks.staleness.file_hashes import FileHashes

    task = selection.task_named(name)
    observer = Observer(name, FileHashes({}))
    with observer.watching():
        own = definition.take(task)
    if change := next(definition.changes(expected, own.record, expected["features"]), None):
        raise TaskcacheError(
            f"A worker defines '{name}' differently from the tool's own process: {change}.",
            remedy="If it has served an earlier command, start it anew.",
        )
    definition.remember_state(task)  # Another task may have the same steps.
    observer.packages, observer.snapshot = own.packages, definition.snapshot(task)
    return observer


def end_with(lifeline: multiprocessing.connection.Connection) -> None:
    """Makes a local worker end when the tool closes its end of a pipe, or itself ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
