"""What the sources that read files share: splits, pieces, bad rows and the hold-out."""

import abc
import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf
from absl import logging

from tasks import chunks, randomness, tf_data
from tasks.chunks import Chunk
from tasks.definition import Definition
from tasks.errors import TaskcacheError, suggestion
from tasks.sources import files as file_access
from tasks.sources.files import File, Files, Path


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part of a file that can be read alone: all of it, a range of bytes, or of row groups."""

    file: File
    size: int  # About how many stored bytes it covers.
    span: tuple[int, int] | None = None


class BadRows:
    """Stops at a bad row, or counts it."""

    def __init__(self, path: str, skip: bool) -> None:
        self.path, self.skip, self.count = path, skip, 0

    def add(self, place: Callable[[], str], cause: str) -> None:
        """Reports one row. `place` gives "line 7" or the like, and may be slow."""
        if not self.skip:
            raise TaskcacheError(f"{self.path}, {place()}: {cause}. To leave such rows out, give on_bad_row='skip'.")
        self.count += 1


class FileSource(Definition, seqio.DataSource):
    """A source whose files are cut into pieces, each read as chunks."""

    # Whether reading runs the user's Python, which needs processes to use several cores.
    runs_python = False

    def __init__(self, files: Files, folder: Path | None, holdout: Mapping[str, float] | None, on_bad_row: str) -> None:
        self.globs = file_access.globs_by_split(files, folder)
        if on_bad_row not in ("error", "skip"):
            raise TaskcacheError(f"on_bad_row must be 'error' or 'skip', but is {on_bad_row!r}.")
        self.on_bad_row = on_bad_row
        self._hash_ranges = _hash_ranges(holdout, self.globs)
        seqio.DataSource.__init__(self, dict.fromkeys([*self.globs, *self._hash_ranges]))

    @property
    @abc.abstractmethod
    def schema(self) -> pa.Schema:
        """The features of an example."""

    @abc.abstractmethod
    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[Chunk]:
        """The examples of one piece, in order."""

    def _cut(self, file: File, size: int) -> list[Piece]:
        return [Piece(file, file.size)]

    def with_paths(self, files: Mapping[str, str]) -> Self:
        """The same source over other files."""
        return self.replace(files=files, folder=None)

    def shuffles(self, split: str, asked: bool) -> bool:
        """Whether an uncached read is shuffled, given what its caller asked for."""
        return asked

    def pool_size(self, split: str) -> int | None:
        """How many examples are shuffled together when uncached; None to go by their bytes."""
        return None

    def globs_of(self, split: str) -> list[str]:
        """The globs that the user gave for a split."""
        if split not in self.splits:
            raise TaskcacheError(f"{self} has no split '{split}'.{suggestion(split, self.splits)}")
        return self.globs[self._stored_in(split)]

    def data_globs(self, split: str) -> list[str]:
        """The globs of the files that hold the split's examples."""
        return self.globs_of(split)

    def files(self, split: str) -> list[File]:
        """The split's files as they are now."""
        return file_access.find(self.data_globs(split))

    def pieces(self, files: Sequence[File], size: int) -> list[Piece]:
        """The files in order, cut into pieces of about `size` bytes where their format allows."""
        return [piece for file in files for piece in self._cut(file, size)]

    def read(self, split: str, piece: Piece, skipped: collections.Counter[str] | None = None) -> Iterator[Chunk]:
        """A piece's examples. Skipped rows are added to `skipped`, by file, or else logged."""
        bad_rows = BadRows(piece.file.path, self.on_bad_row == "skip")
        for chunk in self._read(self._stored_in(split), piece, bad_rows):
            if split in self._hash_ranges:
                low, high = self._hash_ranges[split]
                place = _hash_places(chunk)
                chunk = chunk.filter((low <= place) & (place < high))
            if chunk.num_rows:
                yield chunk
        if bad_rows.count and skipped is not None:
            skipped[piece.file.path] += bad_rows.count
        elif bad_rows.count:
            logging.warning("Skipped %d bad rows in %s.", bad_rows.count, piece.file.path)

    def _stored_in(self, split: str) -> str:
        return "train" if split in self._hash_ranges else split

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> list[str]:
        return [file.path for file in self.files(split)]

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        """The split's examples. As in seqio, `shuffle` changes the order of the files alone."""
        files = self.files(split)
        host, hosts = (shard_info.index, shard_info.num_shards) if shard_info else (0, 1)
        if len(files) >= hosts:
            files, host, hosts = files[host::hosts], 0, 1
        # Hosts that share files must read them in one order, whatever their seeds.
        orders = np.random.default_rng(seed) if shuffle and hosts == 1 else None

        def read() -> Iterator[Chunk]:
            order = orders.permutation(len(files)) if orders else range(len(files))
            for piece in self.pieces([files[i] for i in order], 1 << 20):
                yield from self.read(split, piece)

        dataset = tf_data.from_chunks(read, self.schema)
        return dataset.shard(hosts, host) if hosts > 1 else dataset

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.globs})"


def cut_bytes(file: File, size: int) -> list[Piece]:
    """Equal byte ranges of at most `size`."""
    count = max(1, -(-file.size // size))
    bounds = [file.size * i // count for i in range(count + 1)]
    return [Piece(file, stop - start, (start, stop)) for start, stop in zip(bounds, bounds[1:], strict=False)]


def _hash_ranges(holdout: Mapping[str, float] | None, globs: Mapping[str, Any]) -> dict[str, tuple[float, float]]:
    """The part of [0, 1) that each split takes of the training files."""
    if not holdout:
        return {}
    if not isinstance(holdout, Mapping) or not all(isinstance(part, float) and part > 0 for part in holdout.values()):
        raise TaskcacheError(f"holdout must map splits to fractions, as {{'validation': 0.01}}, but is {holdout!r}.")
    if sum(holdout.values()) >= 1:
        raise TaskcacheError(f"holdout={holdout} leaves nothing for training.")
    if "train" not in globs or set(holdout) & set(globs):
        raise TaskcacheError(
            f"holdout={holdout} must name new splits, to be cut from 'train'; `files` has {list(globs)}."
        )
    # Sorted, so that the order in which they are written does not move examples between splits.
    names = sorted(holdout, reverse=True)
    bounds = [0.0, *np.cumsum([holdout[name] for name in names]).tolist(), 1.0]
    return dict(zip([*names, "train"], zip(bounds, bounds[1:], strict=False), strict=True))


def _hash_places(chunk: Chunk) -> np.ndarray:
    """Each example's place in [0, 1), by its content alone: copies fall on the same side."""

    def mix(hashes: np.ndarray, name: str) -> np.ndarray:
        values = chunk.column(name).to_pylist()
        texts = values if chunk.schema.field(name).type == chunks.TEXT else (repr(v).encode() for v in values)
        return randomness.scramble(hashes + np.fromiter(map(zlib.crc32, texts), np.uint64, len(values)))

    hashes = functools.reduce(mix, sorted(chunk.schema.names), np.ones(chunk.num_rows, np.uint64))
    return (hashes >> np.uint64(11)) / 2.0**53
