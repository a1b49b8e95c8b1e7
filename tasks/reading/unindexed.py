"""Splits without an index: a source's files, and the shards of a cache that seqio wrote."""

import collections
import functools
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa

from tasks.cache.folder import Cache
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.runs import Runs
from tasks.preprocessors.steps import ORIGIN
from tasks.reading.windows import Line
from tasks.sources.base import FileSource
from tasks.sources.files import File

# An example's `ORIGIN` is its piece's number above these bits, and its line within them.
_LINE_BITS = 32


class Pieces(Protocol):
    """Parts of a split that can be read only from their start, with uncounted rows."""

    schema: pa.Schema
    count: int
    stored_bytes: int
    is_shuffled: bool  # Whether neighbours are unrelated.

    def read(self, piece: int) -> Iterator[Chunk]:
        """A piece's examples, each with its `ORIGIN`."""

    def check_total(self, examples: int) -> None:
        """Raises if all pieces together should have had another number."""

    def origins(self, origins: np.ndarray) -> list[Line]:
        """What some values of `ORIGIN` stand for."""


class SourcePieces:
    """The files of one of our sources."""

    is_shuffled = False

    def __init__(self, source: FileSource, split: str, files: list[File], piece_bytes: int) -> None:
        self._source, self._split = source, split
        self._pieces = source.pieces(files, piece_bytes)
        self._lines_in: dict[int, int] = {}
        self.schema, self.count = source.schema, len(self._pieces)
        self.stored_bytes = sum(file.size for file in files)

    def read(self, piece: int) -> Iterator[Chunk]:
        lines = 0
        for part in self._source.read_uncached(self._split, self._pieces[piece]):
            lines = part.lines_in_range or lines
            if part.chunk.num_rows:
                yield chunks.with_columns(part.chunk, {ORIGIN: part.lines + (piece << _LINE_BITS)})
        self._lines_in[piece] = lines

    def check_total(self, examples: int) -> None:
        """Nothing has counted them before."""

    def origins(self, origins: np.ndarray) -> list[Line]:
        pieces, lines = (part.tolist() for part in np.divmod(origins, 1 << _LINE_BITS))
        before = {piece: self._lines_before(piece) for piece in set(pieces)}
        return [
            (self._pieces[piece].file.path, before[piece] + line)
            for piece, line in zip(pieces, lines, strict=True)
        ]

    def _lines_before(self, piece: int) -> int:
        """A range of bytes counts from its own start, so those before it may have to be read."""
        lines, file = 0, self._pieces[piece].file
        while (piece := piece - 1) >= 0 and self._pieces[piece].file is file:
            if piece not in self._lines_in:
                collections.deque(self.read(piece), 0)
            lines += self._lines_in[piece]
        return lines


class ShardPieces:
    """The shards of a cache that seqio wrote."""

    is_shuffled = True

    def __init__(self, cache: Cache, split: str, without: list[str]) -> None:
        self._cache, self._split = cache, split
        self._parse = cache.parser(split, without)
        self._shards = cache.shards(split)
        self.schema, self.count = self._parse.schema, len(self._shards)
        self.stored_bytes = sum(self._shards.values())

    def read(self, piece: int) -> Iterator[Chunk]:
        for chunk in map(self._parse, self._cache.scan(list(self._shards)[piece])):
            yield chunks.with_columns(chunk, {ORIGIN: np.zeros(chunk.num_rows, np.int64)})

    def check_total(self, examples: int) -> None:
        expected = self._cache.stats(self._split)["examples"]
        if examples != expected:
            raise self._cache.damaged(
                self._cache.folder,
                f"holds {examples:,} examples of '{self._split}', and its stats say {expected:,}",
            )

    def origins(self, origins: np.ndarray) -> list[Line]:
        return [(None, None)] * len(origins)


class Kept:
    """A tiny split in memory, and so `Indexed`. Opening it for each epoch would take long."""

    is_shuffled = False

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self.schema = pieces.schema
        self.segment_ids = [str(pieces.stored_bytes)]

    @functools.cached_property
    def segments(self) -> list[Runs]:
        return [Runs(np.zeros(1, np.int64), np.array([self._examples.num_rows]))]

    @property
    def mean_tokens(self) -> float:
        return float(chunks.sizes(self._examples).mean()) if self._examples.num_rows else 1

    def read(self, numbers: np.ndarray) -> Chunk:
        return chunks.take(self._examples.drop_columns([ORIGIN]), numbers)

    def origins(self, numbers: np.ndarray) -> list[Line]:
        return self._pieces.origins(self._examples.column(ORIGIN).to_numpy()[numbers])

    @functools.cached_property
    def _examples(self) -> Chunk:
        parts = [part for piece in range(self._pieces.count) for part in self._pieces.read(piece)]
        self._pieces.check_total(sum(part.num_rows for part in parts))
        return chunks.concat(parts or [no_examples_of(self._pieces)])


def no_examples_of(pieces: Pieces) -> Chunk:
    """An empty chunk, as `read` would give it."""
    return chunks.with_columns(chunks.empty(pieces.schema), {ORIGIN: np.zeros(0, np.int64)})
