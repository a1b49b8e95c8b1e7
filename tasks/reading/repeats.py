"""A shortcut for a task of a few examples,
of which one group of a loader holds thousands of epochs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.preprocessors.steps import ORIGIN, Steps, is_opaque
from tasks.reading.windows import Windows

_MOST_EXAMPLES = 32
_BYTES_PER_TAKE = 1 << 20


def repeated_pieces(windows: Windows, steps: Steps) -> list[Chunk]:
    """The split's pieces, if every epoch is one small window of the same finished examples;
    else none.
    """
    if (
        windows.host.count > 1
        or not steps.is_repeatable
        or any(map(is_opaque, steps.steps[_renamings(steps) :]))
    ):
        return []
    pieces = windows.tiny_pieces()
    is_few = 0 < sum(piece.num_rows for piece in pieces) <= _MOST_EXAMPLES
    return pieces if is_few and steps.known_prefix(windows.schema)[0] == len(steps) else []


def _renamings(steps: Steps) -> int:
    """How many of the first steps are `rekey`, the one known step that is opaque."""
    return len(list(itertools.takewhile(is_opaque, steps.steps)))


class RepeatStream:
    """The examples and states of a `WindowStream`,
    with the steps run once and many epochs shuffled at a time.
    """

    def __init__(
        self,
        pieces: Sequence[Chunk],
        steps: Steps,
        seed: int | None,
        epochs: int | None,
        state: Any,
    ) -> None:
        """`seed` is that of the order; None keeps the source's."""
        self._seed, self._epochs = seed, epochs
        self._piece_count = len(pieces)
        self._piece_of = np.repeat(np.arange(len(pieces)), [piece.num_rows for piece in pieces])
        examples = chunks.concat(pieces)
        numbered = chunks.with_columns(examples, {ORIGIN: pa.array(np.arange(examples.num_rows))})
        finished = steps.on_chunk(numbered, 0)
        # How many finished examples each of the source's has become.
        self._counts = np.bincount(finished.column(ORIGIN).to_numpy())
        self._examples = finished.drop_columns([ORIGIN])
        epoch, _, taken = state or [0, 0, 0]
        self._taken: int = epoch * finished.num_rows + taken

    def take(self, limit: int) -> Chunk | None:
        size, start = self._examples.num_rows, self._taken
        stop = start + min(limit, size * (_BYTES_PER_TAKE // max(1, self._examples.nbytes) + 1))
        stop = stop if self._epochs is None else min(stop, self._epochs * size)
        if stop <= start:
            return None
        order = self._orders(range(start // size, -(-stop // size))).ravel()
        self._taken = stop
        return chunks.take(self._examples, order[start % size :][: stop - start])

    def state(self) -> list[int]:
        epoch = max(0, self._taken - 1) // self._examples.num_rows
        return [epoch, 0, self._taken - epoch * self._examples.num_rows]

    def _orders(self, epochs: range) -> np.ndarray:
        """A row of the finished examples for each epoch.

        The labels are those of `WindowStream` and its windows.
        """
        size = self._examples.num_rows
        if (seed := self._seed) is None:
            return np.tile(np.arange(size), (len(epochs), 1))

        def permutations(count: int, *labels: randomness.Label) -> np.ndarray:
            return randomness.permutations(
                count, [randomness.seed_of(seed, epoch, *labels) for epoch in epochs]
            )

        sources = permutations(len(self._piece_of), 0)
        if self._piece_count > 1:
            turns = np.argsort(permutations(self._piece_count, "pieces"))[:, self._piece_of]
            sources = np.take_along_axis(np.argsort(turns, kind="stable"), sources, axis=1)
        if size == len(self._piece_of):
            return sources
        counts = self._counts[sources.ravel()]
        shifts = chunks.offsets_of(self._counts)[sources.ravel()] - chunks.offsets_of(counts)[:-1]
        spread = (np.repeat(shifts, counts) + np.arange(counts.sum())).reshape(-1, size)
        return np.take_along_axis(spread, permutations(size, 0, "pieces"), axis=1)
