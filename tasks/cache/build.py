"""One build of a task, as our tool wrote it: every file is checked against its manifest."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from zlib_ng import zlib_ng

from tasks.cache import index, layout, storage
from tasks.cache.decoding import Messages
from tasks.cache.folder import Cache
from tasks.cache.index import Index
from tasks.cache.manifest import Manifest, Segment, id_of
from tasks.core import chunks

_Bytes = TypeVar("_Bytes", bytes, memoryview)


class Build(Cache):
    """Its files are read when they are first needed."""

    has_rows = True

    def __init__(self, root: str, task: str, id: str) -> None:
        super().__init__(root, task)
        self.id = id
        self._indexes: dict[str, Index] = {}
        self._rows_paths: dict[str, list[str]] = {}

    @property
    def folder(self) -> str:
        return os.path.join(self.task_folder, layout.BUILDS, self.id)

    @functools.cached_property
    def manifest(self) -> Manifest:
        """What made the build, and what it holds."""
        path = self.path(layout.MANIFEST)
        value = storage.read_json(path)
        manifest = Manifest.from_json(value, path)
        if id_of(value) != self.id:
            raise self.damaged(path, "fails its checksum")
        return manifest

    @property
    def splits(self) -> list[str]:
        return list(self.manifest.splits)

    def stats(self, split: str) -> dict[str, int]:
        stats = super().stats(split)
        if stats.get("examples") != self.manifest.splits[split].examples:
            path = self.path(layout.stats_name(split))
            raise self.damaged(path, "does not have the manifest's number of examples")
        return stats

    def unknown_share(self, split: str) -> float | None:
        written = self.manifest.splits[split]
        if not written.unknown_tokens:
            return None
        return sum(written.unknown_tokens.values()) / max(1, written.ids)

    def info(self, split: str) -> dict[str, Any]:
        path = self._split_file(split, layout.info_name(split))
        return json.loads(self._read(path, self.manifest.splits[split].info_crc32))

    def index(self, split: str) -> Index:
        """The blocks of one segment after another."""
        if split not in self._indexes:
            segments = self.manifest.splits[split].segments
            files = (
                self._read(self._index_path(split, each), each.index_crc32) for each in segments
            )
            shard_counts = [len(segment.shard_bytes) for segment in segments]
            indexes = list(map(Index.from_bytes, files))
            self._indexes[split] = index.joined(indexes, shard_counts)
        return self._indexes[split]

    def shards(self, split: str) -> dict[str, int]:
        self._split_file(split, "")
        sizes = dict(
            zip(self.shard_paths(split), self.manifest.splits[split].shard_bytes, strict=True)
        )
        listing = functools.cache(storage.sizes_in)
        for path, written in sizes.items():
            size = listing(os.path.dirname(path)).get(os.path.basename(path))
            if size is None:
                raise self.damaged(path, "is missing")
            if size != written:
                raise self.damaged(path, f"has {size:,} bytes, and {written:,} were written")
        return sizes

    def shard_paths(self, split: str) -> list[str]:
        """In the order in which the split's index numbers them."""
        return [
            self._segment_path(segment, layout.segment_shard_name(number))
            for segment, number in self._shards_of(split)
        ]

    def check_files(self) -> None:
        """Raises unless each file is there, and as the manifest says. It reads no shard."""
        for split in self.splits:
            self.shards(split)
            self.stats(split)
            self.info(split)
            self.index(split)

    def blocks(self, shards: list[str], blocks: np.ndarray) -> Messages:
        """The serialized examples of some entries of the index."""
        ranges = blocks[["shard", "offset", "bytes"]].tolist()
        ranges = [(shards[shard], offset, size) for shard, offset, size in ranges]
        data = self._read_ranges(ranges, blocks["crc32"])
        return Messages.of_records(data, int(blocks["examples"].sum()))

    def messages(self, split: str) -> list[Callable[[], Iterator[Messages]]]:
        shards = list(self.shards(split))
        blocks = self.index(split).blocks

        def read(some: np.ndarray) -> Iterator[Messages]:
            yield self.blocks(shards, some)

        count = min(len(blocks), -(-int(blocks["bytes"].sum()) // (4 << 20)))
        return [functools.partial(read, some) for some in np.array_split(blocks, count)]

    def rows(self, split: str, numbers: np.ndarray) -> np.ndarray:
        """The `index.row_type` of each example in the blocks of these numbers. No shard is read."""
        whole = self.index(split)
        row_type = index.row_type(whole.lengths)
        blocks = whole.blocks[numbers]
        if split not in self._rows_paths:
            self._rows_paths[split] = [
                self._segment_path(segment, layout.segment_rows_name(number))
                for segment, number in self._shards_of(split)
            ]
        ranges = zip(
            [self._rows_paths[split][shard] for shard in blocks["shard"].tolist()],
            (whole.first_rows[numbers] * row_type.itemsize).tolist(),
            (blocks["examples"] * row_type.itemsize).tolist(),
            strict=True,
        )
        return self._read_ranges(list(ranges), blocks["rows_crc32"]).view(row_type)

    def pieces(self, segment: Segment) -> list[tuple[str | None, int]]:
        """For each `piece` of a segment's rows, its file, and how many lines come before it."""
        path = self._segment_path(segment, layout.SEGMENT_ORIGINS)
        return [(None, 0), *json.loads(self._read(path, segment.origins_crc32))]

    def check_rows(self, split: str) -> None:
        """Reads every example's row, and raises unless all are as they were written."""
        count = len(self.index(split).blocks)
        for numbers in np.array_split(np.arange(count), -(-count // 4096)):
            self.rows(split, numbers)
        for segment in self.manifest.splits[split].segments:
            self.pieces(segment)

    def _shards_of(self, split: str) -> list[tuple[Segment, int]]:
        segments = self.manifest.splits[split].segments
        return [(each, number) for each in segments for number in range(len(each.shard_bytes))]

    def _segment_path(self, segment: Segment, name: str) -> str:
        return os.path.join(layout.segment_folder(self.task_folder, segment.id), name)

    def _index_path(self, split: str, segment: Segment) -> str:
        return self._segment_path(segment, layout.SEGMENT_INDEX)

    def _read(self, path: str, crc32: int) -> bytes:
        return self._checked(path, storage.read(path), crc32)

    def _read_ranges(self, ranges: list[tuple[str, int, int]], checksums: np.ndarray) -> np.ndarray:
        data = chunks.allocate(sum(each[2] for each in ranges), np.uint8)
        parts = storage.read_ranges(data, ranges)
        for (path, _, _), part, crc32 in zip(ranges, parts, checksums.tolist(), strict=True):
            self._checked(path, part, crc32)
        return data

    def _checked(self, path: str, data: _Bytes, crc32: int) -> _Bytes:
        if zlib_ng.crc32(data) != crc32:
            raise self.damaged(path, "fails its checksum")
        return data
