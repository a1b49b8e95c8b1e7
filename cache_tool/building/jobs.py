"""A job is a piece of work that leaves its result in a file, so any process can do it, or two."""

import abc
import concurrent.futures
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tasks.cache import storage

_READS_AT_A_TIME = 32

# Something to call on any thread, and how much of the job's size it accounts for.
Part = tuple[Callable[[], Any], int]


@dataclasses.dataclass(frozen=True)
class Job(abc.ABC):
    """Jobs pickle, and name their task, which each process loads for itself."""

    path: str  # Of the result, without ".json". Other files of the job start with it too.
    size: int  # About how many bytes it reads.

    # Whether it runs the user's Python, which threads would take turns at.
    needs_process = False

    @abc.abstractmethod
    def parts(self) -> Iterator[Part]:
        """Reads on one thread at a time; the parts may then run side by side."""

    def combine(self, results: list[Any]) -> Any:
        """The job's result, as JSON, from those of its parts in order."""
        return results[0]

    def finish(self, results: list[Any]) -> None:
        """Records the result."""
        storage.write(self.path + ".json", json.dumps(self.combine(results)).encode())

    def run(self) -> None:
        """Does the whole job on this thread."""
        self.finish([part() for part, _ in self.parts()])

    @property
    def result_name(self) -> str:
        """The name of the file that `finish` writes."""
        return os.path.basename(self.path) + ".json"

    @staticmethod
    def unfinished(jobs: Sequence["Job"]) -> list["Job"]:
        """Those that neither this run nor an interrupted one has finished."""
        listing = functools.cache(storage.sizes_in)
        return [job for job in jobs if job.result_name not in listing(os.path.dirname(job.path))]

    @staticmethod
    def results(jobs: Sequence["Job"]) -> Iterator[Any]:
        """What `finish` recorded for each. Several are asked for at a time, as a bucket needs."""
        paths = [job.path + ".json" for job in jobs]
        with concurrent.futures.ThreadPoolExecutor(_READS_AT_A_TIME) as pool:
            for start in range(0, len(paths), 8 * _READS_AT_A_TIME):
                yield from pool.map(storage.read_json, paths[start : start + 8 * _READS_AT_A_TIME])


@dataclasses.dataclass(frozen=True)
class Stage:
    """Jobs that may run side by side, and must all finish before the next stage is known."""

    name: str
    jobs: list[Job]
