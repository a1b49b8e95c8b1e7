"""One task's finished examples: window after window, through its per-example steps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.errors import TaskcacheError
from tasks.preprocessors import python_steps
from tasks.preprocessors.running import Steps
from tasks.preprocessors.steps import POOL
from tasks.reading import windows as window_kinds
from tasks.reading.request import Request
from tasks.reading.windows import Place, Window, Windows

# JSON. "windows" has a place, and how many examples were taken from there on. An append adds
# another pair, whose window is shuffled with the rest of those before. "carried" is what the steps
# had left for the first.
Position = dict[str, Any]

# A random filter may leave nothing of this many examples.
_FRUITLESS_EXAMPLES = 10_000
# Each call from tf.data into Python takes about a millisecond, and a checkpoint holds what it read.
_READ_EXAMPLES, _READ_TOKENS = 4096, 512 << 10


def no_examples(task: str) -> TaskcacheError:
    """The error that takes the place of an endless wait."""
    return TaskcacheError(
        "It gives no examples: its source is empty, or its preprocessors drop them all.", task=task
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Finished:
    """A window after the steps. Its examples may be an outline."""

    examples: Chunk
    order: np.ndarray
    windows: Windows

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """How many tokens come before each place in `order`."""
        return offsets_of(chunks.sizes(self.examples)[self.order])

    @functools.cached_property
    def fetch(self) -> Callable[[Chunk], Chunk]:
        """Gives some of the examples their tokens."""
        return self.windows.fetcher(self.examples)


@dataclasses.dataclass(frozen=True)
class Part:
    """Examples that follow one another in a task's stream."""

    window: Finished
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def tokens(self) -> int:
        """By `chunks.sizes`."""
        return int(self.window.offsets[self.stop] - self.window.offsets[self.start])

    @property
    def rows(self) -> np.ndarray:
        """Which of the window's examples they are."""
        return self.window.order[self.start : self.stop]

    def examples(self) -> Chunk:
        """The examples, or their outline."""
        return chunks.take(self.window.examples, self.rows)


@dataclasses.dataclass
class TaskStream:
    """The examples do not depend on how many are taken at a time.

    Attributes:
        start: a `position()` to go on from.
        finish: a last step, for windows that are not empty.
    """

    name: str
    windows: Windows
    steps: Steps
    request: Request
    start: dataclasses.InitVar[Position | None]
    finish: Callable[[Chunk], Chunk] = lambda examples: examples

    def __post_init__(self, start: Position | None) -> None:
        start = start or {"windows": [[self.windows.first(), 0]], "carried": {}}
        *self._earlier, (self._place, self._taken) = start["windows"]
        self._carried = start["carried"]
        # Once the window has been read: its examples, and what holds after it.
        self._finished: Finished | None = None
        self._following: Place | None = None
        self._carried_after: dict[str, Any] = {}
        self._fruitful_epoch: int | None = None
        self._fruitless_examples = 0

    def position(self) -> Position:
        """JSON from which a new stream goes on with the next example."""
        return {"windows": [*self._earlier, [self._place, self._taken]], "carried": self._carried}

    def take(self, limit: int) -> Part | None:
        """At least one and at most `limit` examples, or None at the end."""
        if (finished := self._current()) is None:
            return None
        part = Part(finished, self._taken, min(self._taken + limit, len(finished.order)))
        self._taken = part.stop
        return part

    def read(self) -> Chunk | None:
        """As many of the next examples as tf.data should get in one call."""
        if (finished := self._current()) is None:
            return None
        stop = np.searchsorted(finished.offsets, finished.offsets[self._taken] + _READ_TOKENS)
        part = self.take(min(int(stop) - self._taken, _READ_EXAMPLES))
        return part and chunks.features_of(part.examples())

    def notice_appended(self) -> None:
        """Spreads the examples that the split has gained over the rest of the epoch."""
        if self.windows.with_appended(self._place) is None:
            return
        self._finished = self._finished or self._read()
        place = self.windows.with_appended(self._following or self._place)
        self._earlier = self.position()["windows"]
        self._place, self._taken, self._finished = place, 0, None

    def _current(self) -> Finished | None:
        """The window that has the next example."""
        self._finished = self._finished or self._read()
        while self._taken >= len(self._finished.order):
            if self._following is None:
                return None
            self._earlier, self._place, self._taken = [], self._following, 0
            self._carried, self._finished = self._carried_after, None  # Frees it first.
            self._finished = self._read()
        return self._finished

    def _read(self) -> Finished:
        carried = dict(self._carried)
        rests: list[Chunk] = []
        for place, taken in self._earlier:
            examples, order = self._through_steps(self.windows.read(place), carried, rests)
            rests = [chunks.take(examples, order[taken:])] if len(order) > taken else []
        window = self.windows.read(self._place)
        examples, order = self._through_steps(window, carried, rests)
        if window is not None:
            self._check_not_emptied(window, len(order) > 0 or carried != self._carried)
            self._place = window.place
        self._following, self._carried_after = window.following if window else None, carried
        return Finished(examples, order, self.windows)

    def _through_steps(
        self, window: Window | None, carried: dict[str, Any], rests: list[Chunk]
    ) -> tuple[Chunk, np.ndarray]:
        """A window's finished examples with `rests`, and their order. None is the stream's end."""
        seed, given = (window.seed, window.examples) if window else (0, chunks.NOTHING)
        result, pools = chunks.NOTHING, None
        if given.num_rows:
            place_of = functools.partial(window_kinds.line_text, self.windows.origins)
            with python_steps.naming_the_example(place_of):
                result = self.steps.on_chunk(given, seed, carried)
        elif window is None and carried:
            result = self.steps.on_chunk(self.windows.empty(), seed, carried, last=True)
        # Spread the pieces of one document, unless that would mix pools.
        spreads = result.num_rows != given.num_rows and POOL not in given.schema.names
        if POOL in result.schema.names:
            spreads = result.num_rows != given.num_rows
            pools, result = result.column(POOL).to_numpy(), result.drop_columns([POOL])
        parts = [*rests, self.finish(result)] if result.num_rows else rests
        examples = chunks.concat(parts or [chunks.NOTHING])
        if self.request.shuffle and (spreads or rests):
            order = window_kinds.shuffled(examples.num_rows, None if rests else pools, seed, "all")
            return examples, order
        return examples, np.arange(examples.num_rows)

    def _check_not_emptied(self, window: Window, is_fruitful: bool) -> None:
        if is_fruitful or self._fruitful_epoch is None:
            self._fruitful_epoch, self._fruitless_examples = window.epoch, 0
        self._fruitless_examples += window.examples.num_rows
        saw_every_part = window.epoch - self._fruitful_epoch > self.request.host.count
        saw_enough = not 0 < self._fruitless_examples <= _FRUITLESS_EXAMPLES
        if self.request.num_epochs is None and saw_every_part and saw_enough:
            raise no_examples(self.name)
