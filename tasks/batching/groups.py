"""A *group* is a round of a mixture, arranged into slots.

Every host that shares a stream makes the same groups from lengths alone, and fetches the tokens
of its own slots.
"""

import dataclasses
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tasks.batching import arrangement
from tasks.batching.arrangement import Arrangement
from tasks.batching.datasets import Batch
from tasks.batching.model_features import ModelFeatures, Slicer
from tasks.batching.padding import PaddedFeatures
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.mixing.stream import Draw, MixedStream, Round
from tasks.preprocessors.loss_masks import LOSSES, losses_of
from tasks.preprocessors.steps import ORIGIN, origins_of
from tasks.reading.request import Host
from tasks.reading.sizes import Sizes
from tasks.reading.stream import Finished, Part
from tasks.reading.windows import Windows
from tasks.staleness import places

COUNTS = ("examples", "tokens", "trimmed_tokens", "shortened", "dropped")


class Origin(NamedTuple):
    """Where an example came from. A step that filters in tf.data hides the file and line."""

    task: str
    file: str | None
    line: int | None  # Or the row, counted from 1.


@dataclasses.dataclass(frozen=True)
class Begun:
    """A group of which some slots have been delivered. The marks are for its round's examples."""

    draws: Mapping[str, Draw]
    slots: int
    left_out: np.ndarray  # Those that were never to be delivered.
    done: np.ndarray  # Those, and the ones in these slots.


@dataclasses.dataclass(frozen=True)
class Batcher:
    """How examples become slots, and which are this host's.

    A *step* is one batch for each host, in host order.
    """

    features: ModelFeatures | PaddedFeatures
    task_names: Sequence[str]
    with_task_ids: bool
    slots_per_batch: int
    max_tokens: int | None
    round_shapes: bool
    seed: int  # Of the stream, and so the same on all hosts that share one.
    host: Host  # Among those that share the stream.
    own_seed: int | None  # Shuffles this host's slots of each group.

    @property
    def slots_per_step(self) -> int:
        """Of all hosts."""
        return self.slots_per_batch * self.host.count

    def groups(self, stream: MixedStream, begun: Begun | None) -> Iterator["Group"]:
        """The groups from `begun` on. A step starts at its first slot that is left."""
        measured: _Measured = weakref.WeakKeyDictionary()
        lock, turn = threading.Lock(), 0
        made = begun and stream.round_again(begun.draws, begun.left_out)
        first_slot = begun.slots if begun else 0
        while made := made or stream.next_round(*self._size(stream.rounds, stream.sizes)):
            if stream.is_closed:
                return
            group = Group(self, made, stream.position(), first_slot, turn, measured, lock)
            made, first_slot = None, 0
            turn = (turn + group.slots - group.first_slot) % self.slots_per_step
            yield group

    def _size(self, number: int, sizes: Sizes) -> tuple[int, int]:
        """A group's tokens, and its most examples."""
        slot, growth = self.max_tokens or sum(self.features.widths), 1 << min(number, 32)
        first = max(sizes.first_group_tokens, sizes.first_group_slots * slot)
        full = max(sizes.group_tokens, sizes.group_slots * slot)
        tokens = min(first * growth, full, sizes.most_group_tokens)
        return tokens, min(sizes.first_group_examples * growth, sizes.group_examples)

    def arrange(self, lengths: np.ndarray, number: int) -> Arrangement:
        """The slots of the group with this number."""
        seed, widths = randomness.seed_of(self.seed, number, "slots"), self.features.widths
        if self.max_tokens and self.round_shapes:
            return arrangement.budgeted_in_few_shapes(lengths, self.max_tokens, widths, seed)
        if self.max_tokens:
            return arrangement.budgeted(lengths, self.max_tokens, seed)
        if self.features.pack:
            return arrangement.packed(lengths, widths)
        return arrangement.one_each(len(lengths), widths)


# For each example of a window, its lengths, and then its `LOSSES`.
_Measured = weakref.WeakKeyDictionary[Finished, np.ndarray]


class _Provenance(NamedTuple):
    """What is kept of a part once its tokens have been fetched."""

    task: str
    windows: Windows
    tags: Chunk
    rows: np.ndarray


class Group:
    """Slots are counted through all hosts. `following` is the stream's position after it."""

    def __init__(
        self,
        batcher: Batcher,
        made: Round,
        following: dict[str, Any],
        first_slot: int,
        turn: int,
        measured: _Measured,
        lock: threading.Lock,
    ) -> None:
        """`turn` is the place of `first_slot` within a step. `lock` guards the fetchers."""
        self._batcher, self._draws, self._order, self._lock = batcher, made.draws, made.order, lock
        self.following, self.first_slot = following, first_slot
        named = [(task, part) for task, parts in made.parts.items() for part in parts]
        self._parts = [part for _, part in named]
        self._provenances = [_provenance(task, part) for task, part in named]
        self._part_starts = offsets_of(list(map(len, self._parts)))
        index_of = {name: index for index, name in enumerate(batcher.task_names)}
        self._tasks = np.repeat([index_of[task] for task, _ in named], np.diff(self._part_starts))
        table = np.concatenate([self._measure(part, measured) for part in self._parts])
        lengths, self._losses = np.hsplit(table, [-len(LOSSES)])
        self._tokens = lengths.sum(axis=1)
        arranged = batcher.arrange(lengths[made.order], made.number)
        self._arranged = dataclasses.replace(arranged, examples=made.order[arranged.examples])
        self.slots = len(arranged)

        steps = (turn - first_slot + np.arange(self.slots)) % batcher.slots_per_step
        is_own = steps // batcher.slots_per_batch == batcher.host.index
        own = np.flatnonzero(is_own)
        if batcher.own_seed is not None:
            own = own[randomness.permutation(len(own), batcher.own_seed, made.number)]
        # This host's slots that are left, and how many it delivers before each place.
        self._own_slots = own[np.count_nonzero(is_own[:first_slot]) :]
        is_own[:first_slot] = False
        self._own_before = offsets_of(is_own).tolist()
        self._fetched: tuple[Chunk, np.ndarray | None, Slicer] | None = None

    def own(self, start: int, stop: int) -> slice:
        """Which of this host's slots are delivered between these places."""
        return slice(self._own_before[start], self._own_before[stop])

    def fetch(self) -> tuple[Chunk, np.ndarray | None, Slicer]:
        """Reads this host's tokens, if that has not been done."""
        if self._fetched is None:
            with self._lock:
                self._fetched = self._fetched or self._fetch()
        return self._fetched

    def rows(self, own: slice) -> Batch:
        """The arrays of some of this host's slots."""
        return self.fetch()[2](own.start, own.stop)

    def empty_rows(self, slots: int) -> Batch:
        """The arrays of slots that hold nothing."""
        examples, task_ids, _ = self.fetch()
        empty = self._arranged.select(np.full(slots, self.slots))
        return self._batcher.features.build(examples, empty, task_ids)(0, slots)

    def counts(self, start: int, stop: int, own_only: bool = False) -> np.ndarray:
        """For each task, the `COUNTS` of the slots that are delivered between these places."""
        bounds = self._arranged.bounds
        examples = self._arranged.examples[bounds[start] : bounds[stop]]
        if own_only:
            examples = self._arranged.select(self._own_slots[self.own(start, stop)]).examples
        tasks, count = self._tasks[examples], len(self._batcher.task_names)
        weights = None, self._tokens[examples], *self._losses[examples].T
        return np.stack([np.bincount(tasks, each, count) for each in weights], 1).astype(np.int64)

    def begun(self, slots: int) -> Begun:
        """The group as a saved state has it."""
        left_out = np.ones(len(self._tasks), bool)
        left_out[self._order] = False
        done = left_out.copy()
        done[self._arranged.examples[: self._arranged.bounds[slots]]] = True
        return Begun(self._draws, slots, left_out, done)

    def origins(self, own: slice) -> list[list[Origin]]:
        """For each row of some of this host's slots, those of its examples."""
        slots = self._arranged.select(self._own_slots[own])
        found: dict[int, list[Origin]] = {}
        numbers = np.sort(slots.examples)
        for index, local in self._by_part(numbers):
            of_part = _origins(self._provenances[index], local)
            found.update(zip((local + self._part_starts[index]).tolist(), of_part, strict=True))
        rows: list[list[Origin]] = []
        for start, stop, height in zip(slots.bounds, slots.bounds[1:], slots.heights, strict=False):
            of_slot = [found[number] for number in slots.examples[start:stop].tolist()]
            if slots.is_packed:
                of_slot = [[origin for each in of_slot for origin in each]]
            rows += of_slot + [[] for _ in range(height - len(of_slot))]
        return rows

    def empty_height(self) -> int:
        """The rows of a slot that holds nothing."""
        return int(self._arranged.heights[-1])

    def _measure(self, part: Part, measured: _Measured) -> np.ndarray:
        if part.window not in measured:
            examples = part.window.examples
            lengths = self._batcher.features.lengths(examples)
            measured[part.window] = np.column_stack([lengths, losses_of(examples)])
        return measured[part.window].take(part.rows, axis=0)

    def _by_part(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each part that has some of these ascending examples, and their places in it."""
        bounds = np.searchsorted(numbers, self._part_starts)
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            yield index, numbers[bounds[index] : bounds[index + 1]] - self._part_starts[index]

    def _fetch(self) -> tuple[Chunk, np.ndarray | None, Slicer]:
        own = self._arranged.select(self._own_slots)
        is_wanted = np.zeros(len(self._tasks), bool)
        # Empty rows take their shapes from an example.
        is_wanted[own.examples if len(own.examples) else 0] = True
        numbers = np.flatnonzero(is_wanted)
        parts, self._parts = dict(enumerate(self._parts)), []
        fetched = []
        for index, local in self._by_part(numbers):
            part = parts.pop(index)  # So that a finished window's documents are freed.
            outline = chunks.take(chunks.features_of(part.window.examples), part.rows[local])
            fetched.append(part.window.fetch(outline))
        examples = chunks.concat(fetched)
        own = dataclasses.replace(own, examples=(np.cumsum(is_wanted) - 1)[own.examples])
        task_ids = self._tasks[numbers] if self._batcher.with_task_ids else None
        return examples, task_ids, self._batcher.features.build(examples, own, task_ids)


def _provenance(task: str, part: Part) -> _Provenance:
    examples = part.window.examples
    tags = examples.select([ORIGIN] if ORIGIN in examples.schema.names else [])
    return _Provenance(task, part.window.windows, tags, part.rows)


def _origins(part: _Provenance, local: np.ndarray) -> list[list[Origin]]:
    """A list for each example, since a window of joined documents has several."""
    if not part.tags.num_columns:
        return [[Origin(part.task, None, None)] for _ in local]
    values, bounds = origins_of(part.tags.take(part.rows[local]))
    origins = [
        Origin(part.task, file and places.shown(places.without_secret(file)), line)
        for file, line in part.windows.origins(values)
    ]
    return [origins[start:stop] for start, stop in zip(bounds, bounds[1:], strict=False)]
