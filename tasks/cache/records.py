"""The examples of one split of a build, by number.

They are numbered through the segments in the order of their bytes, so an append changes no number.
"""

import functools
import itertools
from collections.abc import Collection

import numpy as np

from tasks.cache import encoding, index, storage
from tasks.cache.build import Build
from tasks.cache.decoding import Messages
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.ranges import offsets_of
from tasks.core.remote import is_url
from tasks.core.runs import Runs
from tasks.core.splits import is_training

# Where a record's message starts, and the checksum after it.
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
# A request, and checking a single record, take about as long as this many more bytes of a block.
_DISK_REQUEST_BYTES, _BUCKET_REQUEST_BYTES, _CHECK_BYTES = 2 << 10, 128 << 10, 1 << 10


class Records:
    """Reads all features but those in `without`."""

    def __init__(self, build: Build, split: str, without: Collection[str] = ()) -> None:
        self._build, self._split = build, split
        self._parse = build.parser(split, without)
        self.schema = self._parse.schema
        self.is_shuffled = is_training(split)
        self._shards = list(build.shards(split))
        self._index = build.index(split)
        self._starts = offsets_of(self._index.blocks["examples"])
        self._segments = build.manifest.splits[split].segments
        self.segment_ids = [segment.id for segment in self._segments]
        self._first_shards = offsets_of([len(each.shard_bytes) for each in self._segments])
        self._request_bytes = (
            _BUCKET_REQUEST_BYTES if is_url(self._shards[0]) else _DISK_REQUEST_BYTES
        )
        self.mean_bytes = int(self._index.blocks["bytes"].sum()) / int(self._starts[-1])

    @functools.cached_property
    def segments(self) -> list[Runs]:
        """Each segment's blocks."""
        bounds = np.searchsorted(self._index.blocks["shard"], self._first_shards)
        firsts, counts = self._starts[:-1], np.diff(self._starts)
        return [
            Runs(firsts[low:high], counts[low:high]) for low, high in itertools.pairwise(bounds)
        ]

    @property
    def mean_tokens(self) -> float:
        """Of an example. Bytes stand in where most of it is no tokens."""
        ids = self._build.manifest.splits[self._split].ids
        return max(ids / int(self._starts[-1]), self.mean_bytes / 16, 1)

    @property
    def measured(self) -> list[str]:
        """The features whose lengths the index has."""
        return list(self._index.lengths) if self._build.has_rows else []

    def pays_to_pick(self, one_in: int) -> bool:
        """Whether it is cheaper to fetch one record in so many than to fetch them all."""
        return one_in > 2 and (one_in - 1) * self.mean_bytes > self._request_bytes + _CHECK_BYTES

    def lengths(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """By `measured` feature. No shard is read."""
        rows, places, _ = self._rows(numbers)
        return {name: rows[index.LENGTH + name][places] for name in self.measured}

    def origins(self, numbers: np.ndarray) -> list[tuple[str | None, int | None]]:
        """Each example's file and line, as far as they are known. No shard is read."""
        if not self._build.has_rows:
            return [(None, None)] * len(numbers)
        rows, places, blocks = self._rows(numbers)
        shards = self._index.blocks["shard"][blocks]
        segments = np.searchsorted(self._first_shards, shards, side="right") - 1
        origins = []
        for segment, row in zip(segments.tolist(), rows[places], strict=True):
            file, lines_before = self._pieces[segment][row["piece"]]
            origins.append((file, lines_before + int(row["line"]) if row["line"] else None))
        return origins

    def read(self, numbers: np.ndarray) -> Chunk:
        """These examples, in this order. It reads whole blocks, unless most would be wasted."""
        _, touched, places = self._locate(numbers)
        blocks = self._index.blocks[touched]
        is_wanted = np.zeros(blocks["examples"].sum(), bool)
        is_wanted[places] = True
        requests = np.count_nonzero(np.diff(is_wanted, prepend=False)) / 2
        wasted = np.count_nonzero(~is_wanted) * self.mean_bytes
        cost = requests * self._request_bytes + len(numbers) * _CHECK_BYTES
        if self._build.has_rows and wasted > cost:
            distinct, places = np.unique(numbers, return_inverse=True)
            return self._parse(self._single_records(distinct)[places])
        return self._parse(self._build.blocks(self._shards, blocks)[places])

    @functools.cached_property
    def _pieces(self) -> list[list[tuple[str | None, int]]]:
        return list(map(self._build.pieces, self._segments))

    def _locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each example's block; the distinct blocks; and its place among all their examples."""
        blocks = np.searchsorted(self._starts, numbers, side="right") - 1
        changes = np.flatnonzero(np.diff(blocks, prepend=-1))
        touched, which = np.unique(blocks[changes], return_inverse=True)
        shifts = offsets_of(self._index.blocks["examples"][touched])[:-1] - self._starts[touched]
        places = numbers + np.repeat(shifts[which], np.diff(changes, append=len(blocks)))
        return blocks, touched, places

    def _rows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of the examples' blocks, and each example's place among them and block."""
        blocks, touched, places = self._locate(numbers)
        return self._build.rows(self._split, touched), places, blocks

    def _single_records(self, numbers: np.ndarray) -> Messages:
        """The records of ascending numbers, each checked by its own checksum."""
        rows, places, blocks = self._rows(numbers)
        before = offsets_of(rows["bytes"])
        first_places = places - (numbers - self._starts[blocks])
        within = before[places] - before[first_places]
        starts = self._index.blocks["offset"][blocks].astype(np.int64) + within
        shards = self._index.blocks["shard"][blocks]
        bounds = offsets_of(rows["bytes"][places])
        # Neighbours are fetched in one request.
        is_first = (np.diff(numbers, prepend=-2) > 1) | (np.diff(shards, prepend=-1) != 0)
        firsts = np.flatnonzero(is_first)
        paths = [self._shards[shard] for shard in shards[firsts].tolist()]
        sizes = np.diff(bounds[firsts], append=bounds[-1]).tolist()
        data = chunks.allocate(bounds[-1], np.uint8)
        ranges = list(zip(paths, starts[firsts].tolist(), sizes, strict=True))
        for path, size, part in zip(paths, sizes, storage.read_ranges(data, ranges), strict=True):
            if len(part) < size:
                raise self._build.damaged(path, "is shorter than it was written")
        spans = np.stack([bounds[:-1] + _HEADER_BYTES, bounds[1:] - _FOOTER_BYTES], axis=1)
        found = encoding.masked_crcs([data[start:stop].tobytes() for start, stop in spans.tolist()])
        written = data[spans[:, 1:] + np.arange(_FOOTER_BYTES)].view("<u4").ravel()
        for bad in np.flatnonzero(found != written)[:1]:
            raise self._build.damaged(self._shards[shards[bad]], "fails its checksum")
        return Messages(data, spans)
