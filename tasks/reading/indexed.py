"""The order of a split whose examples can be read by number.

An epoch is a queue of runs, and a window is a stretch of that queue.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tasks.cache.records import Records
from tasks.core import chunks, randomness, runs
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.core.runs import Runs
from tasks.migrations import state_1_order
from tasks.preprocessors.steps import ORIGIN, POOL
from tasks.reading import outlines, windows
from tasks.reading.request import Request
from tasks.reading.sizes import Sizes
from tasks.reading.windows import Line, Place, Window


class Indexed(Protocol):
    """A split's examples by number."""

    schema: pa.Schema
    is_shuffled: bool  # Whether neighbours are unrelated.
    segment_ids: list[str]

    @property
    def segments(self) -> list[Runs]:
        """Of each segment, the runs that are cheap to read together."""

    @property
    def mean_tokens(self) -> float:
        """Of an example."""

    def read(self, numbers: np.ndarray) -> Chunk:
        """These examples, in this order."""

    def origins(self, numbers: np.ndarray) -> list[Line]:
        """Where they came from."""


@dataclasses.dataclass(frozen=True)
class _Place:
    epoch: int
    start: int  # In the epoch's queue.
    window: int  # Examples in a window, at most about.
    joined: int  # Examples up to which epochs share one.
    # How many segments the epoch began with. Then for each append: the segments after it, and the
    # place in the queue from which the new examples are mixed in.
    segments: int
    appends: list[list[int]]
    last_segment: str
    state_1: dict[str, Any] | None = None  # What a migrated state had left of this epoch.

    @property
    def all_segments(self) -> int:
        return self.appends[-1][0] if self.appends else self.segments

    def in_epoch(self, epoch: int, start: int = 0) -> "_Place":
        return dataclasses.replace(
            self, epoch=epoch, start=start, segments=self.all_segments, appends=[], state_1=None
        )

    def to_json(self) -> Place:
        return dict(vars(self))


@dataclasses.dataclass
class IndexedWindows:
    """`Windows` of examples that are read by number.

    Attributes:
        buffer: the task's `shuffle_buffer_size`.
        share: the task's share of its mixture.
        in_outline: whether to give spans in place of tokens.
    """

    examples: Indexed
    request: Request
    sizes: Sizes
    seed: int
    buffer: int
    share: float
    in_outline: bool

    def __post_init__(self) -> None:
        self._queued: tuple[_Place, Runs] | None = None
        self._small_parts: dict[tuple[int, int], np.ndarray] = {}

    def first(self) -> Place:
        mean, ids = self.examples.mean_tokens, self.examples.segment_ids
        window = self.sizes.window_examples(mean, self.buffer, self.share)
        joined = min(self.sizes.joined_examples, int(self.sizes.joined_tokens / mean))
        return _Place(0, 0, window, joined, len(ids), [], ids[-1]).to_json()

    def read(self, place: Place) -> Window | None:
        at = self._checked(place)
        if at.start >= max(1, self._queue(at).total):
            at = at.in_epoch(at.epoch + 1)
        if not self.request.has_epoch(at.epoch):
            return None
        pools = None
        if (count := self._epochs_to_join(at)) > 1:
            parts = [self._small_part(at, at.epoch + later) for later in range(count)]
            numbers = np.concatenate(parts)
            pools = np.repeat(np.arange(count), list(map(len, parts)))
            following = at.in_epoch(at.epoch + count - 1, max(1, len(parts[-1])))
        else:
            queue = self._queue(at)
            stop = _end_of_window(queue, at.start, at.window)
            numbers = queue.between(at.start, stop).numbers()
            following = dataclasses.replace(at, start=max(1, stop))
        seed = randomness.seed_of(self.seed, at.epoch, at.start)
        if self.request.shuffle:
            numbers = numbers[windows.shuffled(len(numbers), pools, seed, "examples")]
        examples = self._examples(numbers, pools)
        return Window(examples, at.to_json(), following.to_json(), following.epoch, seed)

    def with_appended(self, place: Place) -> Place | None:
        at, ids = self._checked(place), self.examples.segment_ids
        if at.all_segments == len(ids):
            return None
        start = min(at.start, self._queue(at).total)
        appends = [*at.appends, [len(ids), start]]
        return dataclasses.replace(at, start=start, appends=appends, last_segment=ids[-1]).to_json()

    def empty(self) -> Chunk:
        return self._examples(np.zeros(0, np.int64), None)

    def origins(self, origins: np.ndarray) -> list[Line]:
        return self.examples.origins(origins)

    def fetcher(self, outline: Chunk) -> Callable[[Chunk], Chunk]:
        if not self.in_outline:
            return windows.is_fetched
        assert isinstance(self.examples, Records)
        return outlines.Fetcher(self.examples, outline, self.request.readers)

    def _checked(self, place: Place) -> _Place:
        at = _Place(**place)
        if self.examples.segment_ids[at.all_segments - 1 :][:1] != [at.last_segment]:
            raise windows.other_data()
        return at

    def _examples(self, numbers: np.ndarray, pools: np.ndarray | None) -> Chunk:
        if self.in_outline:
            assert isinstance(self.examples, Records)
            examples = outlines.of_documents(self.examples, numbers)
        else:
            examples = self.examples.read(numbers)
        tags = {ORIGIN: numbers} if pools is None else {ORIGIN: numbers, POOL: pools}
        return chunks.with_columns(examples, tags)

    def _epochs_to_join(self, at: _Place) -> int:
        """Only endless ones are, so that an append counts in all the epochs that are left."""
        if self.request.num_epochs is not None or at != at.in_epoch(at.epoch):
            return 1
        total = sum(segment.total for segment in self.examples.segments[: at.segments])
        return min(at.joined * self.request.host.count // max(1, total), self.sizes.joined_epochs)

    def _small_part(self, at: _Place, epoch: int) -> np.ndarray:
        key = at.segments, self.request.host.turn(epoch)
        if key not in self._small_parts:
            self._small_parts[key] = self._part(0, at.segments, epoch).numbers()
        return self._small_parts[key]

    def _queue(self, at: _Place) -> Runs:
        """This host's examples of an epoch, in the order in which windows take them."""
        key = dataclasses.replace(at, start=0)
        if self._queued is None or self._queued[0] != key:
            if at.state_1 is not None:
                queue = state_1_order.unread(self.examples.segments[0], **at.state_1)
            else:
                queue = self._in_windows(self._part(0, at.segments, at.epoch), at, at.segments)
            known = at.segments
            for segments, cut in at.appends:
                new = self._in_windows(self._part(known, segments, at.epoch), at, segments)
                rest = self._merged([queue.between(cut, queue.total), new])
                queue, known = runs.chained([queue.between(0, cut), rest]), segments
            self._queued = key, queue
        return self._queued[1]

    def _in_windows(self, part: Runs, at: _Place, segments: int) -> Runs:
        if not self.request.shuffle:
            return part
        count = -(-part.total // at.window)
        if not self.examples.is_shuffled:
            part = part.cut_into(min(count * self.sizes.runs_per_window, self.sizes.most_runs))
        return part.dealt(count, self.seed, at.epoch, segments, "runs")

    def _part(self, first_segment: int, stop_segment: int, epoch: int) -> Runs:
        """Each segment is divided alone, so hosts agree whichever epoch an append finds them in."""
        turn = self.request.host.turn(epoch)
        divided = self._divided_segments[first_segment:stop_segment]
        return self._merged([each.between(*bounds[turn : turn + 2]) for each, bounds in divided])

    def _merged(self, parts: list[Runs]) -> Runs:
        keeps_source_order = not self.request.shuffle and not self.examples.is_shuffled
        return runs.chained(parts) if keeps_source_order else runs.interleaved(parts)

    @functools.cached_property
    def _divided_segments(self) -> list[tuple[Runs, np.ndarray]]:
        """Each segment's runs, and where each host's part starts in them."""
        hosts, segments = self.request.host.count, self.examples.segments
        if self.request.shuffle and not self.examples.is_shuffled and self.sizes.runs_per_host:
            count = min(hosts * self.sizes.runs_per_host, self.sizes.most_runs)
            segments = [each.cut_into(count).dealt(hosts, "hosts") for each in segments]
        return list(zip(segments, _bounds([each.total for each in segments], hosts), strict=True))


def _bounds(totals: list[int], hosts: int) -> list[np.ndarray]:
    """Divides each total among the hosts, so that their sums differ by at most one throughout."""
    bounds = [totals[0] * np.arange(hosts + 1) // hosts]
    sums = np.diff(bounds[0])
    for total in totals[1:]:
        counts = np.full(hosts, total // hosts)
        counts[np.argsort(sums, kind="stable")[: total % hosts]] += 1
        bounds.append(offsets_of(counts))
        sums = sums + counts
    return bounds


def _end_of_window(queue: Runs, start: int, window: int) -> int:
    """Windows are about equal, so that the last is as mixed as the others. They end with a run."""
    left = queue.total - start
    size = -(-left // max(1, -(-left // window)))
    return int(queue.offsets[np.searchsorted(queue.offsets, start + size)])
