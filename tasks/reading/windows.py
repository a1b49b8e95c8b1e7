"""Cuts one host's part of an epoch into windows: the examples that are shuffled together.

Which examples a host gets depends on the epoch alone, never on a seed, so hosts that pass
different seeds still get disjoint parts.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError

WINDOW_BYTES = 2 << 20
# A window grows to hold a task's `shuffle_buffer_size` examples, up to this many bytes for each.
_BYTES_PER_BUFFERED_EXAMPLE = 32 << 10
# Up to this size, every host reads all pieces to get an exactly equal part.
_SHARED_READ_BYTES = 1 << 30
_OPEN_PIECES = 8
# A split of this size is kept in memory,
# since opening it again for each epoch would cost more than its examples.
TINY_BYTES = 16 << 10


@dataclasses.dataclass(frozen=True)
class Host:
    """One of the processes that divide a split."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise TaskcacheError(
                f"shard_info needs 0 <= index < num_shards, but has {self.index} of {self.count}."
            )

    def turn(self, epoch: int) -> int:
        """Which part is this host's. Parts rotate,
        so that a host with an empty one gets its turn.
        """
        return (self.index + epoch) % self.count

    def part(self, total: int, epoch: int) -> tuple[int, int]:
        """This host's range of `total` items."""
        turn = self.turn(epoch)
        return total * turn // self.count, total * (turn + 1) // self.count


class Windows(Protocol):
    """A split, as one host reads it."""

    schema: pa.Schema
    host: Host
    seeks: bool  # Whether starting at a late window costs no more than at the first.

    def tiny_pieces(self) -> list[Chunk]:
        """A chunk for each piece, if the split is tiny and an epoch is one window of them;
        else none.
        """

    def read(self, epoch: int, start: int, seed: int | None) -> Iterator[Chunk]:
        """An epoch's windows from number `start` on; shuffled unless `seed` is None."""


class IndexedWindows:
    """Windows of whole blocks, from a cache with an index."""

    seeks = True

    def __init__(
        self, cache: Build, split: str, host: Host, buffer: int, without: Sequence[str] = ()
    ) -> None:
        self.host = host
        self._cache = cache
        self._parse = cache.parser(split, without)
        self.schema = self._parse.schema
        self._shards = list(cache.shards(split))
        self._blocks = cache.index(split).blocks
        self._starts = chunks.offsets_of(self._blocks["examples"])
        total_bytes = int(self._blocks["bytes"].sum())
        per_example = min(total_bytes // int(self._starts[-1]), _BYTES_PER_BUFFERED_EXAMPLE)
        self._window_bytes = max(WINDOW_BYTES, buffer * per_example)
        self._fits_one_window = total_bytes <= self._window_bytes

    def tiny_pieces(self) -> list[Chunk]:
        return (
            [self._everything]
            if self._fits_one_window and self._blocks["bytes"].sum() <= TINY_BYTES
            else []
        )

    def read(self, epoch: int, start: int, seed: int | None) -> Iterator[Chunk]:
        low, high = self.host.part(int(self._starts[-1]), epoch)
        if self._fits_one_window:
            if start == 0 and low < high:
                yield shuffled(self._everything.slice(low, high - low), seed, epoch, 0)
            return
        first, stop = (
            np.searchsorted(self._starts, low, side="right") - 1,
            np.searchsorted(self._starts, high),
        )
        order = np.arange(first, stop if low < high else first)
        if seed is not None:
            order = order[randomness.permutation(len(order), seed, epoch, "blocks")]
        window_of = chunks.offsets_of(self._blocks["bytes"][order])[:-1] // self._window_bytes
        bounds = np.append(np.flatnonzero(np.diff(window_of, prepend=-1)), len(order))
        for number in range(start, len(bounds) - 1):
            blocks = order[bounds[number] : bounds[number + 1]]
            own = self._within(blocks, low, high)
            if seed is not None:
                own = own[randomness.permutation(len(own), seed, epoch, number)]
            yield self._parse(self._cache.blocks(self._shards, self._blocks[blocks])[own])

    @functools.cached_property
    def _everything(self) -> Chunk:
        return self._parse(self._cache.blocks(self._shards, self._blocks))

    def _within(self, blocks: np.ndarray, low: int, high: int) -> np.ndarray:
        """Which of these blocks' examples have a number in `[low, high)`."""
        numbers = np.concatenate(
            [np.arange(self._starts[block], self._starts[block + 1]) for block in blocks]
        )
        return np.flatnonzero((low <= numbers) & (numbers < high))


class PieceWindows:
    """Windows from pieces that can be read only from their start,
    and whose rows nobody has counted.
    """

    seeks = False

    def __init__(
        self,
        pieces: Sequence[Any],
        total_bytes: int,
        read: Callable[[Any], Iterator[Chunk]],
        schema: pa.Schema,
        host: Host,
        window_examples: int | None = None,
        check_count: Callable[[int], None] | None = None,
        may_keep: bool = True,
    ) -> None:
        """`check_count` gets the number of rows after each epoch in which all pieces were read.

        `may_keep` says that a piece gives the same rows whenever it is read.
        """
        self.schema, self.host = schema, host
        self._pieces, self._read, self._check_count = pieces, read, check_count
        self._window_examples = window_examples
        self._divides_pieces = (
            host.count > 1 and total_bytes > _SHARED_READ_BYTES and len(pieces) >= host.count
        )
        self._is_tiny = may_keep and total_bytes <= TINY_BYTES

    def tiny_pieces(self) -> list[Chunk]:
        if (
            not self._is_tiny
            or self._window_examples
            or any(len(parts) > 1 for parts in self._kept)
        ):
            return []
        pieces = [parts[0] if parts else chunks.empty(self.schema) for parts in self._kept]
        if self._check_count:
            self._check_count(sum(piece.num_rows for piece in pieces))
        # A compressed file may hold much more than its size.
        return pieces if sum(piece.nbytes for piece in pieces) < WINDOW_BYTES else []

    @functools.cached_property
    def _kept(self) -> list[list[Chunk]]:
        return [list(self._read(piece)) for piece in self._pieces]

    def read(self, epoch: int, start: int, seed: int | None) -> Iterator[Chunk]:
        parts = self._own_rows(epoch, seed)
        if self._window_examples:
            windows = _counted(parts, self._window_examples)
        else:
            windows = map(
                chunks.concat, chunks.groups(parts, WINDOW_BYTES * (1 if seed is None else 2))
            )
        for number, window in itertools.islice(enumerate(windows), start, None):
            yield shuffled(window, seed, epoch, number)

    def _own_rows(self, epoch: int, seed: int | None) -> Iterator[Chunk]:
        pieces, host = self._kept if self._is_tiny else self._pieces, self.host
        read: Callable[[Any], Iterator[Chunk]] = iter if self._is_tiny else self._read
        if self._divides_pieces:
            pieces, host = pieces[slice(*host.part(len(pieces), epoch))], Host()
        if seed is not None:
            # Hosts that share pieces must count the rows in one order, whatever their seeds.
            order = randomness.permutation(
                len(pieces), seed if host.count == 1 else 0, epoch, "pieces"
            )
            pieces = [pieces[i] for i in order]
        rows = 0
        for part in _interleaved(map(read, pieces), 1 if seed is None else _OPEN_PIECES):
            own = np.arange((host.turn(epoch) - rows) % host.count, part.num_rows, host.count)
            rows += part.num_rows
            yield part if host.count == 1 else part.take(own)
        if self._check_count and not self._divides_pieces:
            self._check_count(rows)


def unindexed_windows(
    cache: Cache, split: str, host: Host, without: Sequence[str] = ()
) -> PieceWindows:
    """Windows from a cache that seqio wrote."""
    parse = cache.parser(split, without)
    shards = cache.shards(split)
    examples = cache.stats(split)["examples"]

    def check_count(rows: int) -> None:
        if rows != examples:
            raise cache.damaged(
                cache.folder,
                f"holds {rows:,} examples of '{split}', and its stats say {examples:,}",
            )

    def read(shard: str) -> Iterator[Chunk]:
        return map(parse, cache.scan(shard))

    return PieceWindows(
        list(shards), sum(shards.values()), read, parse.schema, host, check_count=check_count
    )


def shuffled(chunk: Chunk, seed: int | None, *labels: randomness.Label) -> Chunk:
    """The chunk's examples in a random order; as they are if `seed` is None."""
    if seed is None or chunk.num_rows < 2:
        return chunk
    return chunks.take(chunk, randomness.permutation(chunk.num_rows, seed, *labels))


def _interleaved(readers: Iterator[Iterator[Chunk]], width: int) -> Iterator[Chunk]:
    """A chunk from each of `width` readers in turn;
    a new reader takes the place of one that ends.
    """
    active = collections.deque(itertools.islice(readers, width))
    while active:
        reader = active.popleft()
        part = next(reader, None)
        if part is None:
            active.extend(itertools.islice(readers, 1))
        else:
            yield part
            active.append(reader)


def _counted(parts: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """Chunks of exactly `size` examples, but for the last."""
    held: list[Chunk] = []
    count = 0
    for part in parts:
        while count + part.num_rows >= size:
            yield chunks.concat([*held, part.slice(0, size - count)])
            part, held, count = part.slice(size - count), [], 0
        if part.num_rows:
            held.append(part)
            count += part.num_rows
    if held:
        yield chunks.concat(held)
