"""A job is a piece of work that leaves its result in a file, so that any process can do it,
once or twice.
"""

import abc
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tasks.cache import storage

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

    def is_done(self) -> bool:
        """Whether this run, or an interrupted one, has finished the job."""
        return tf.io.gfile.exists(self.path + ".json")

    def result(self) -> Any:
        """What `finish` recorded."""
        return storage.read_json(self.path + ".json")
