"""What a worker process runs, locally or under Beam.

It imports no TensorFlow until it has a job.
"""

import concurrent.futures
import multiprocessing.connection
import os
import pickle
import signal
import threading
from collections.abc import Callable
from typing import Any

from cache_tool.setup import Setup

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
            f"A worker defines '{name}' differently from the tool's own process: {change}."
        )
    definition.remember_state(task)  # Another task may have the same steps.
    observer.packages, observer.snapshot = own.packages, definition.snapshot(task)
    return observer


class Processes:
    """Worker processes. They start when they are first given work, and end with this process."""

    def __init__(self, count: int) -> None:
        context = multiprocessing.get_context("spawn")
        lifeline, self._lifeline = context.Pipe(duplex=False)
        self._pool = concurrent.futures.ProcessPoolExecutor(count, context, _end_with, (lifeline,))
        self.submit = self._pool.submit

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What the function returns in one of them."""
        try:
            return self.submit(function, *arguments).result()
        except concurrent.futures.BrokenExecutor:
            from tasks.errors import TransientError

            raise TransientError(
                "A worker process died, perhaps for lack of memory. Try fewer --workers."
            ) from None

    def close(self) -> None:
        """Ends them, also in the middle of a job."""
        self._lifeline.close()
        self._pool.shutdown(cancel_futures=True)


def _end_with(lifeline: multiprocessing.connection.Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
