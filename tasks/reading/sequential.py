"""The order of a split that can be read only from the start of its pieces.

Examples are gathered in a *pool*, which is shuffled and cut into windows. Resuming reads the
epoch again up to its window.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tasks.core import chunks, randomness
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.preprocessors.steps import POOL
from tasks.reading import unindexed, windows
from tasks.reading.request import Host, Request
from tasks.reading.sizes import Sizes
from tasks.reading.unindexed import Pieces
from tasks.reading.windows import Line, Place, Window


@dataclasses.dataclass(frozen=True)
class _Drawn:
    """A window that has not been copied out of its pool yet."""

    pool: Chunk
    rows: np.ndarray
    first_epoch: int
    number: int  # Among the windows since that epoch's start.
    last_epoch: int


@dataclasses.dataclass
class SequentialWindows:
    """`Windows` of examples that come one after another.

    Attributes:
        buffer: the task's `shuffle_buffer_size`.
        pool_examples: the size of a pool, if the source has chosen one.
    """

    pieces: Pieces
    request: Request
    sizes: Sizes
    seed: int
    buffer: int
    pool_examples: int | None

    def __post_init__(self) -> None:
        self._next_place: Place | None = None
        self._coming: Iterator[_Drawn] = iter(())

    def first(self) -> Place:
        return {"epoch": 0, "window": 0, "bytes": self.pieces.stored_bytes}

    def read(self, place: Place) -> Window | None:
        if place["bytes"] != self.pieces.stored_bytes:
            raise windows.other_data()
        if place != self._next_place:
            self._coming = itertools.islice(self._windows(place["epoch"]), place["window"], None)
        self._next_place = None
        if (drawn := next(self._coming, None)) is None:
            return None
        place = {**place, "epoch": drawn.first_epoch, "window": drawn.number}
        self._next_place = {**place, "window": drawn.number + 1}
        seed = randomness.seed_of(self.seed, drawn.first_epoch, drawn.number)
        examples = chunks.take(drawn.pool, drawn.rows)
        return Window(examples, place, self._next_place, drawn.last_epoch, seed)

    def with_appended(self, place: Place) -> None:
        return None

    def empty(self) -> Chunk:
        return unindexed.no_examples_of(self.pieces)

    def origins(self, origins: np.ndarray) -> list[Line]:
        return self.pieces.origins(origins)

    def fetcher(self, outline: Chunk) -> Callable[[Chunk], Chunk]:
        return windows.is_fetched

    def _windows(self, epoch: int) -> Iterator[_Drawn]:
        while self.request.has_epoch(epoch):
            first_epoch, numbers = epoch, itertools.count()
            for batch, (pools, epoch) in enumerate(self._joined_pools(first_epoch)):
                pool = chunks.concat(pools or [unindexed.no_examples_of(self.pieces)])
                tags = None
                if len(pools) > 1:
                    tags = np.repeat(np.arange(len(pools)), [each.num_rows for each in pools])
                    pool = chunks.with_columns(pool, {POOL: tags})
                order = np.arange(pool.num_rows)
                if self.request.shuffle:
                    order = windows.shuffled(len(order), tags, self.seed, first_epoch, batch)
                for rows in np.array_split(order, self._window_count(pool)):
                    yield _Drawn(pool, rows, first_epoch, next(numbers), epoch)
                del pool, pools[:]  # Before the next is filled.
            epoch += 1

    def _window_count(self, pool: Chunk) -> int:
        mean = chunks.sizes(pool).mean() if pool.num_rows else 1
        buffer = self.buffer if self.request.shuffle else 0
        return max(1, -(-pool.num_rows // self.sizes.window_examples(mean, buffer)))

    def _joined_pools(self, first_epoch: int) -> Iterator[tuple[list[Chunk], int]]:
        """One epoch's pools, the small ones together; or several small epochs'."""
        held: list[Chunk] = []
        examples = tokens = 0
        is_small = True
        for epoch in range(first_epoch, first_epoch + self.sizes.joined_epochs):
            for pool in self._pools(epoch):
                held.append(pool)
                examples += pool.num_rows
                tokens += chunks.sizes(pool).sum()
                del pool
                if examples >= self.sizes.joined_examples or tokens >= self.sizes.joined_tokens:
                    is_small = False
                    yield held, epoch
                    held, examples, tokens = [], 0, 0
            if not is_small or not self.request.has_epoch(epoch + 1):
                break
        if held or is_small:
            yield held, epoch

    def _pools(self, epoch: int) -> Iterator[Chunk]:
        rows, sizes = self._own_rows(epoch), self.sizes
        if not self.request.shuffle:
            return _in_pools(rows, 1, sizes.least_window_tokens, sizes.least_window_tokens)
        if self.pool_examples:
            return _in_pools(rows, self.pool_examples, 0, np.inf)
        is_whole = not self.pieces.is_shuffled and self.pieces.stored_bytes <= sizes.pooled_bytes
        least = sizes.pooled_tokens if is_whole else sizes.least_window_tokens
        most = max(least, self.buffer * sizes.tokens_per_buffered_example)
        return _in_pools(rows, self.buffer, least, most)

    def _own_rows(self, epoch: int) -> Iterator[Chunk]:
        pieces, host, sizes = np.arange(self.pieces.count), self.request.host, self.sizes
        is_divided = self.pieces.stored_bytes > sizes.shared_bytes and len(pieces) >= host.count > 1
        if is_divided:
            bounds = len(pieces) * (host.turn(epoch) + np.arange(2)) // host.count
            pieces, host = pieces[slice(*bounds)], Host()
        if self.request.shuffle:
            # Hosts that share pieces must count the rows in one order, whatever their seeds.
            seed = self.seed if host.count == 1 else 0
            pieces = pieces[randomness.permutation(len(pieces), seed, epoch, "pieces")]
        readers: Iterator[Iterator[Chunk]] = map(self.pieces.read, pieces.tolist())
        if self.request.shuffle and sizes.examples_per_turn:
            readers = (_in_pools(each, sizes.examples_per_turn, 0, np.inf) for each in readers)
        rows = 0
        for part in _interleaved(readers, sizes.open_pieces if self.request.shuffle else 1):
            own = np.arange((host.turn(epoch) - rows) % host.count, part.num_rows, host.count)
            rows += part.num_rows
            yield part if host.count == 1 else part.take(own)
        if not is_divided:
            self.pieces.check_total(rows)


def _in_pools(
    parts: Iterable[Chunk], examples: int, least_tokens: float, most_tokens: float
) -> Iterator[Chunk]:
    """Chunks that end once they have both `examples` and `least_tokens`, or have `most_tokens`."""
    held: list[Chunk] = []
    rows, tokens = 0, 0
    for part in parts:
        is_by_count = most_tokens == np.inf
        sums = offsets_of(np.zeros(part.num_rows, np.int64) if is_by_count else chunks.sizes(part))
        start = 0
        while start < part.num_rows:
            limits = np.array([least_tokens, most_tokens]) + sums[start] - tokens
            enough, too_many = np.searchsorted(sums, limits).tolist()
            end = max(start + 1, min(max(enough, start + examples - rows), too_many))
            stop = min(end, part.num_rows)
            held.append(part.slice(start, stop - start))
            rows, tokens, start = rows + stop - start, tokens + sums[stop] - sums[start], stop
            if stop == end:
                yield _emptied(held)
                rows, tokens = 0, 0
    if held:
        yield _emptied(held)


def _emptied(parts: list[Chunk]) -> Chunk:
    """The parts as one chunk, which alone keeps their memory."""
    whole = chunks.concat(parts)
    parts.clear()
    return whole


def _interleaved(readers: Iterator[Iterator[Chunk]], width: int) -> Iterator[Chunk]:
    """A chunk from each of `width` readers in turn. A new one takes the place of one that ends."""
    active = collections.deque(itertools.islice(readers, width))
    while active:
        reader = active.popleft()
        part = next(reader, None)
        if part is None:
            active.extend(itertools.islice(readers, 1))
        else:
            yield part
            active.append(reader)
