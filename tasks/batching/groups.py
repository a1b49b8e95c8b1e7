"""Takes a stream of examples a group at a time, and makes each group's slots.

A group stands alone, so a saved position is the stream's state before it, and how many of its
slots have been delivered.
"""

import concurrent.futures
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from tasks.batching import arrangement
from tasks.batching.arrangement import Arrangement
from tasks.batching.model_features import ModelFeatures, Slicer
from tasks.batching.padding import PaddedFeatures
from tasks.bridge import tf_data
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.mixing.stream import TASK
from tasks.preprocessors.tokens import TRIMMED
from tasks.reading.windows import Host

# A group grows from the first size, for a quick first batch,
# to where its last row or batch no longer matters.
_FIRST_TOKENS, _TOKENS, _MOST_TOKENS = 1 << 17, 1 << 20, 1 << 24
_SLOTS_PER_GROUP = 256
_MOST_EXAMPLES = 1 << 18


@dataclasses.dataclass(frozen=True)
class Position:
    """The start of a group."""

    stream: Any = None
    number: int = 0
    turn: int = 0  # Where in a step of all hosts the group's first slot falls.


@dataclasses.dataclass(frozen=True)
class Group:
    """This host's slots of one group."""

    position: Position
    slots: int
    slicer: Slicer
    bounds: np.ndarray  # Where each slot's examples start in `sizes`.
    # A row for each example: its task, its tokens, and the tokens trimmed from it.
    sizes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Batcher:
    """How examples become slots."""

    features: ModelFeatures | PaddedFeatures
    slots_per_batch: int
    max_tokens: int | None
    round_shapes: bool
    shuffle: bool
    seed: int  # Of the stream, and so the same on all hosts that share one.
    host: Host  # Among those that read the same stream and keep different slots of it.
    own_seed: int

    def groups(self, stream: tf_data.Stream, start: Position) -> Iterator[Group]:
        """The groups from `start` on, where `stream` must be."""
        turn, step = start.turn, self.slots_per_batch * self.host.count
        for number, state, examples, is_last in self._examples(stream, start.number):
            lengths = self.features.lengths(examples)
            arranged = self._arrange(lengths, number)
            # The last step is filled with empty slots, so that every host takes it.
            slots = np.arange(len(arranged) + (-(turn + len(arranged)) % step if is_last else 0))
            own = slots[(turn + slots) % step // self.slots_per_batch == self.host.index]
            if self.shuffle and self.host.count > 1:
                real = own[own < len(arranged)]
                own[: len(real)] = real[randomness.permutation(len(real), self.own_seed, number)]
            kept = arranged.select(own)
            columns = [
                examples.column(name).to_numpy() if name in examples.schema.names else None
                for name in (TASK, TRIMMED)
            ]
            task, trimmed = (
                np.zeros(examples.num_rows, np.int64) if column is None else column
                for column in columns
            )
            sizes = np.stack([task, lengths.sum(axis=1), trimmed], axis=1)[kept.examples]
            yield Group(
                Position(state, number, turn),
                len(kept),
                self.features.build(examples, kept),
                kept.bounds,
                sizes,
            )
            turn = (turn + len(arranged)) % step

    def _arrange(self, lengths: np.ndarray, number: int) -> Arrangement:
        seed, widths = randomness.seed_of(self.seed, number, "slots"), self.features.widths
        if self.max_tokens and self.round_shapes:
            return arrangement.budgeted_in_few_shapes(lengths, self.max_tokens, widths, seed)
        if self.max_tokens:
            return arrangement.budgeted(lengths, self.max_tokens, seed)
        if not self.features.pack:
            return arrangement.one_each(len(lengths), widths)
        rows = arrangement.packed(lengths, widths)
        # Rows of many short examples would otherwise come first.
        return rows.select(randomness.permutation(len(rows), seed)) if self.shuffle else rows

    def _examples(
        self, stream: tf_data.Stream, number: int
    ) -> Iterator[tuple[int, Any, Chunk, bool]]:
        """Each group's number, the state before it, its examples, and whether it is the last."""
        state, first = stream.state(), stream.take(1)
        while first is not None:
            slot = self.max_tokens or sum(self.features.widths)
            full = min(max(_TOKENS, slot * _SLOTS_PER_GROUP), _MOST_TOKENS)
            parts = self._fill(
                stream, [first], min(max(_FIRST_TOKENS, full // 8) << min(number, 8), full)
            )
            following = stream.state(), stream.take(1)
            yield number, state, chunks.concat(parts), following[1] is None
            (state, first), number = following, number + 1

    def _room(self, part: Chunk) -> int:
        """About how many values the examples come to, with their padding."""
        if self.features.pack or self.max_tokens:
            return int(self.features.lengths(part).sum())
        if isinstance(self.features, ModelFeatures):
            return part.num_rows * sum(self.features.widths)
        return sum(
            len(chunks.unnest(column)[0]) * (64 if column.type == chunks.TEXT else 1)
            for column in part.columns
        )

    def _fill(self, stream: tf_data.Stream, parts: list[Chunk], tokens: int) -> list[Chunk]:
        """Adds examples in exact numbers,
        so that a group does not depend on how the stream cuts its chunks.
        """
        examples, filled, counted = 1, 0, 0
        while True:
            for part in parts[counted:]:
                filled += self._room(part)
            counted = len(parts)
            if filled >= 0.9 * tokens or examples >= _MOST_EXAMPLES:
                return parts
            wanted = min(
                int(examples * (tokens - filled) / max(filled, 1)) + 1,
                15 * examples,
                _MOST_EXAMPLES - examples,
            )
            examples += wanted
            while wanted:
                if (part := stream.take(wanted)) is None:
                    return parts
                parts.append(part)
                wanted -= part.num_rows


@dataclasses.dataclass
class _Closable:
    """A stream that can be made to end early."""

    stream: tf_data.Stream
    is_closed: bool = False

    def take(self, limit: int) -> Chunk | None:
        return None if self.is_closed else self.stream.take(limit)

    def state(self) -> Any:
        return self.stream.state()


def prefetched(batcher: Batcher, stream: tf_data.Stream, start: Position) -> Iterator[Group]:
    """The batcher's groups, each made on a background thread while the
    caller has the one before.
    """
    closable = _Closable(stream)
    items = batcher.groups(closable, start)
    pool = concurrent.futures.ThreadPoolExecutor(1, "taskcache-loader")
    try:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
    finally:
        closable.is_closed = True  # Nobody will ask for the group that is being filled.
        # The garbage collector may get here on the pool's own thread, which cannot wait for itself,
        # or at exit, when other modules' names are gone.
        try:  # noqa: SIM105
            pool.shutdown()
        except RuntimeError:
            pass
