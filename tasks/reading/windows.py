"""A *window* is the examples that go through a task's steps together, and are shuffled together."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from tasks.core import randomness
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError, without_secrets

# JSON that says where a window starts. Its kind of `Windows` gives it meaning.
Place = dict[str, Any]
# A file and a line, as far as they are known.
Line = tuple[str | None, int | None]


@dataclasses.dataclass(frozen=True)
class Window:
    """Some examples before the steps. They are shuffled already, if that was asked for."""

    examples: Chunk
    place: Place
    following: Place
    epoch: int  # Of its last example.
    seed: int


class Windows(Protocol):
    """One host's part of a split, epoch after epoch.

    Which examples a host gets depends on no seed, so hosts with seeds of their own share none.
    """

    def first(self) -> Place:
        """Where a new stream starts."""

    def read(self, place: Place) -> Window | None:
        """The next window from a place on, or None after the last epoch."""

    def with_appended(self, place: Place) -> Place | None:
        """The place with the examples that have come since, in its epoch; None if none have."""

    def empty(self) -> Chunk:
        """A window's examples, if it had none."""

    def origins(self, origins: np.ndarray) -> list[Line]:
        """What some values of the column `ORIGIN` stand for."""

    def fetcher(self, outline: Chunk) -> Callable[[Chunk], Chunk]:
        """For a window's finished examples: what gives some of them tokens in place of spans."""


def shuffled(count: int, pools: np.ndarray | None, *labels: randomness.Label) -> np.ndarray:
    """A random order of examples. Those of an earlier pool come before those of a later one."""
    order = randomness.permutation(count, *labels)
    return order if pools is None else order[np.argsort(pools[order], kind="stable")]


def other_data() -> TaskcacheError:
    """The error for a place that would land elsewhere."""
    return TaskcacheError("The saved position is one in other data than the task has now.")


def line_text(origins: Callable[[np.ndarray], list[Line]], origin: int) -> str | None:
    """One value of `ORIGIN` for a message, by way of a method such as `Windows.origins`."""
    ((file, line),) = origins(np.array([origin]))
    return file and without_secrets(file) + (f", line {line}" if line else "")


def is_fetched(examples: Chunk) -> Chunk:
    """The fetcher of examples that have their tokens."""
    return examples
