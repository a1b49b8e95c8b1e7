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

_checked: set[str] = set()


def run(job: bytes, setup: Setup, definitions: dict[str, Any]) -> None:
    """Does a pickled job, once this process is known to define its task as the
    tool's own process does.
    """
    setup.apply()
    from cache_tool import selection
    from cache_tool.building.pass_one import UnitJob
    from tasks import TaskcacheError
    from tasks.staleness import fingerprint

    loaded = pickle.loads(job)
    name = loaded.task if isinstance(loaded, UnitJob) else None
    if name and setup.run + name not in _checked:
        if fingerprint.of_definition(selection.task_named(name)) != definitions[name]:
            raise TaskcacheError(
                f"A worker defines '{name}' differently: it has other code, gin files or"
                " vocabularies."
            )
        _checked.add(setup.run + name)
    loaded.run()


def end_with(lifeline: multiprocessing.connection.Connection) -> None:
    """Makes a local worker end when the tool closes its end of a pipe, or itself ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def wait() -> None:
        multiprocessing.connection.wait([lifeline])
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
