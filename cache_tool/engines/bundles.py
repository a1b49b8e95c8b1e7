"""Brings jobs to Beam's workers. It imports no TensorFlow until it has a job.

Runners limit a pipeline's size. So a stage's jobs are in a file, and the pipeline has a *bundle*
for each part of that file.
"""

import hashlib
import multiprocessing.util
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from typing import Any

from cache_tool.engines import worker
from cache_tool.setup import Setup

Bundle = tuple[int, int, bytes]  # Its start in the file, its size, and its SHA-256.

_MOST_BUNDLES = 20_000
_lock = threading.Lock()
_by_command: dict[str, worker.Processes] = {}


def write(path: str, jobs: Sequence[Any]) -> list[Bundle]:
    """Writes the file."""
    from tasks.cache import storage

    size = -(-len(jobs) // _MOST_BUNDLES)
    bundles, start = [], 0
    with storage.writing(path) as append:
        for first in range(0, len(jobs), size):
            data = pickle.dumps([pickle.dumps(job) for job in jobs[first : first + size]])
            bundles.append((start, len(data), hashlib.sha256(data).digest()))
            append(data)
            start += len(data)
    return bundles


def run(bundle: Bundle, path: str, setup: Setup, definitions: dict[str, Any]) -> None:
    """Does a bundle's jobs, in a process that serves this command alone.

    A cluster's worker outlives commands, and would keep an earlier one's code and what that read.
    """
    if setup.is_applied:  # The tool's own process.
        _run_here(bundle, path, setup, definitions)
        return
    with _lock:
        if setup.run not in _by_command:
            while _by_command:
                _by_command.popitem()[1].close()
            multiprocessing.current_process().daemon = False  # Or it may have no children.
            if os.getcwd() not in sys.path:  # As under `python -m`.
                sys.path.insert(0, os.getcwd())
            _by_command[setup.run] = child = worker.Processes(1)
            # At its exit, a process that multiprocessing started waits for its children.
            multiprocessing.util.Finalize(child, child.close, exitpriority=100)
        try:
            _by_command[setup.run].call(_run_here, bundle, path, setup, definitions)
        except BaseException:
            _by_command.pop(setup.run).close()  # The runner may try again.
            raise


def _run_here(bundle: Bundle, path: str, setup: Setup, definitions: dict[str, Any]) -> None:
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
        worker.run(job, setup, definitions)
