"""The two kinds of `Stream` over one task: of windows, and of any tf.data dataset."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tasks.bridge import tf_data
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.steps import Steps
from tasks.reading import repeats
from tasks.reading.windows import Windows, shuffled

# Tiny epochs go through the steps together, up to this many examples or bytes.
# A foreign step is traced for each call.
_FOREIGN_JOIN, _KNOWN_JOIN = (2048, 1 << 20), (32, 32 << 10)


def no_examples(task: str) -> TaskcacheError:
    """The error that takes the place of an endless wait."""
    return TaskcacheError(
        "It gives no examples: its source is empty, or its preprocessors drop them all.", task=task
    )


def open_windows(
    name: str,
    windows: Windows,
    steps: Steps,
    shuffle: bool,
    seed: int,
    epochs: int | None,
    state: Any,
) -> tf_data.Stream:
    """The stream of a task's windows."""
    seed = randomness.seed_of(seed, name, windows.host.index)
    if epochs != 1 and (pieces := repeats.repeated_pieces(windows, steps)):
        return repeats.RepeatStream(pieces, steps, seed if shuffle else None, epochs, state)
    return WindowStream(name, windows, steps, shuffle, seed, epochs, state)


class WindowStream:
    """A task's windows, epoch after epoch, through per-example steps.

    The state is `[epoch, window, examples taken of it]`, and then what the steps carried into it.
    """

    def __init__(
        self,
        name: str,
        windows: Windows,
        steps: Steps,
        shuffle: bool,
        seed: int,
        epochs: int | None,
        state: Any,
    ) -> None:
        self._name, self._windows, self._steps, self._epochs = name, windows, steps, epochs
        self._seed, self._order_seed = seed, seed if shuffle else None
        saved: list[Any] = state or [0, 0, 0]
        epoch, window, self._taken, *carried = saved
        self._place: list[Any] = [epoch, window, *carried]
        self._results = self._run(epoch, window, dict(carried[0]) if carried else {})
        self._chunk: Chunk | None = None

    def take(self, limit: int) -> Chunk | None:
        while self._chunk is None or self._taken >= self._chunk.num_rows:
            result = next(self._results, None)
            if result is None:
                return None
            self._taken = self._taken if self._chunk is None else 0
            self._place, self._chunk = result
        part = self._chunk.slice(self._taken, min(limit, self._chunk.num_rows))
        self._taken += part.num_rows
        return part

    def state(self) -> list[Any]:
        return [*self._place[:2], self._taken, *self._place[2:]]

    def _run(
        self, epoch: int, window: int, carried: dict[str, Any]
    ) -> Iterator[tuple[list[Any], Chunk]]:
        limits = _FOREIGN_JOIN
        if all(map(step_kinds.chunk_function, self._steps.steps)):
            # Joined epochs keep a document's pieces in order, so only hosts' parts,
            # which may be one example, join.
            limits = _KNOWN_JOIN if self._windows.host.count > 1 else (0, 0)
        inputs = _joined(self._inputs(epoch, window), *limits)
        fruitful_epoch, fruitless_rows = epoch, 0
        for epoch, window, last_epoch, chunk in inputs:
            place = [epoch, window, *([dict(carried)] if carried else [])]
            result = self._steps.on_chunk(
                chunk, randomness.seed_of(self._seed, epoch, window), carried
            )
            if result.num_rows != chunk.num_rows and last_epoch == epoch:
                # Spread the pieces of one document.
                result = shuffled(result, self._order_seed, epoch, window, "pieces")
            if result.num_rows:
                fruitful_epoch, fruitless_rows = last_epoch, 0
            else:
                fruitless_rows += chunk.num_rows
                # A random filter may leave nothing of a few small epochs.
                every_part_seen = last_epoch - fruitful_epoch > self._windows.host.count
                if self._epochs is None and every_part_seen and fruitless_rows > 10_000:
                    raise no_examples(self._name)
            yield place, result
        if carried and self._epochs is not None:
            place = [self._epochs, 0, dict(carried)]
            yield (
                place,
                self._steps.on_chunk(
                    chunks.empty(self._windows.schema), self._seed, carried, last=True
                ),
            )

    def _inputs(self, first_epoch: int, first_window: int) -> Iterator[tuple[int, int, Chunk]]:
        empty_epochs = 0
        for epoch in (
            itertools.count(first_epoch)
            if self._epochs is None
            else range(first_epoch, self._epochs)
        ):
            start = first_window if epoch == first_epoch else 0
            empty_epochs += 1
            for window, chunk in enumerate(
                self._windows.read(epoch, start, self._order_seed), start
            ):
                empty_epochs = 0
                yield epoch, window, chunk
            if self._epochs is None and empty_epochs > self._windows.host.count:
                raise no_examples(self._name)


def _joined(
    windows: Iterator[tuple[int, int, Chunk]], most_rows: int, most_bytes: int
) -> Iterator[tuple[int, int, int, Chunk]]:
    """Small windows together, with the first one's epoch and number, and the last one's epoch."""
    parts: list[Chunk] = []
    first, last_epoch, rows, size = (0, 0), 0, 0, 0
    for epoch, window, chunk in windows:
        # The end of a longer epoch stays apart from the next.
        if parts and epoch != last_epoch and first[1]:
            yield *first, last_epoch, chunks.concat(parts)
            parts = []
        if not parts:
            first, rows, size = (epoch, window), 0, 0
        parts.append(chunk)
        last_epoch, rows, size = epoch, rows + chunk.num_rows, size + chunk.nbytes
        if rows >= most_rows or size >= most_bytes:
            yield *first, last_epoch, chunks.concat(parts)
            parts = []
    if parts:
        yield *first, last_epoch, chunks.concat(parts)


class DatasetStream:
    """A dataset's examples. The state is their count, and resuming replays that many."""

    def __init__(self, dataset: tf.data.Dataset, state: Any, steps: Steps | None = None) -> None:
        """`steps` are applied to the chunks, and must give one example for each."""
        self._taken = state or 0
        self._chunks = tf_data.to_chunks(tf_data.on_own_threads(dataset.skip(self._taken)))
        if steps:
            self._chunks = (steps.on_chunk(chunk, 0) for chunk in self._chunks)
        self._rest: Chunk | None = None

    def take(self, limit: int) -> Chunk | None:
        if self._rest is None or not self._rest.num_rows:
            self._rest = next(self._chunks, None)
        if self._rest is None:
            return None
        part = self._rest.slice(0, min(limit, self._rest.num_rows))
        self._rest = self._rest.slice(part.num_rows)
        self._taken += part.num_rows
        return part

    def state(self) -> int:
        return self._taken
