"""What the sources that read files share: splits, pieces, bad rows and the hold-out."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf
from absl import logging

from tasks.bridge import streams
from tasks.core import randomness
from tasks.core.chunks import Chunk
from tasks.core.definition import Definition
from tasks.core.splits import is_training
from tasks.errors import TaskcacheError, suggestion, without_secrets
from tasks.sources import files as file_access
from tasks.sources import holdouts, typed
from tasks.sources.bad_rows import BadRows, RowCounts
from tasks.sources.files import File, Files, Path
from tasks.sources.stream import PieceStream

_PIECE_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part of a file that can be read alone: all of it, a range of bytes, or of row groups."""

    file: File
    size: int  # About how many stored bytes it covers.
    span: tuple[int, int] | None = None
    of_count: int = 1  # How many pieces its file was cut into.


@dataclasses.dataclass(frozen=True)
class NumberedChunk:
    """Examples, with the line or row of each, counted from 1."""

    chunk: Chunk
    lines: np.ndarray
    # A range of bytes counts from its own start, and tells here how many lines begin in it.
    lines_in_range: int = 0


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class FileSource(Definition, seqio.DataSource):
    """A source whose files are cut into pieces, each read as chunks.

    Args:
        folder: where relative globs start; by default, the working folder.
        holdout: `{split: fraction}` to set aside from "train", by a hash of each example.
        holdout_key: the features that are hashed; by default `inputs` and `targets`, or else all.
        on_bad_row: "error", or "skip" to leave out and count the rows that cannot be read.
    """

    folder: Path | None = None
    holdout: Mapping[str, float] | None = None
    holdout_key: str | Sequence[str] | None = None
    on_bad_row: str = "error"

    # Whether reading runs the user's Python, which needs processes to use several cores.
    runs_python: ClassVar[bool] = False
    row_name: ClassVar[str] = "line"  # What its numbers count.

    def _define_splits(self, files: Files) -> None:
        """Each subclass calls this when it is constructed."""
        if self.on_bad_row not in ("error", "skip"):
            raise TaskcacheError(
                f"on_bad_row must be 'error' or 'skip', but is {self.on_bad_row!r}."
            )
        if self.holdout_key is not None and not (self.holdout and self.holdout_key):
            raise TaskcacheError("holdout_key needs a holdout, and at least one feature.")
        self.globs = file_access.globs_by_split(files, self.folder)
        self._hash_ranges = holdouts.hash_ranges(self.holdout, self.globs)
        self._are_splits_apart = False
        # For uncached reads: by file that is cut, the counts of each piece that has been read.
        self._pieces_read: dict[File, dict[tuple[int, int], RowCounts]] = {}
        self._whole = self  # The source that `with_paths` took these files from.
        seqio.DataSource.__init__(self, dict.fromkeys([*self.globs, *self._hash_ranges]))

    @property
    @abc.abstractmethod
    def schema(self) -> pa.Schema:
        """The features of an example."""

    @property
    def feature_types(self) -> dict[str, str]:
        """The argument `types`."""
        return {}

    def lines_before(self, piece: Piece) -> int:
        """What to add to the numbers of a piece's rows. It may read the file up to there."""
        return 0

    @abc.abstractmethod
    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        """The examples of one piece, in order."""

    def _cut(self, file: File, size: int) -> list[Piece]:
        return [Piece(file, file.size)]

    def with_paths(self, files: Mapping[str, str]) -> Self:
        """The same source over other files."""
        part = self._over(files)
        part._whole = self
        return part

    def _over(self, files: Mapping[str, str]) -> Self:
        return self.replace(files=files, folder=None)

    @property
    def settings(self) -> dict[str, Any]:
        """`holdout_key` is recorded apart, so that a cache of 0.1.0 can be kept by giving it."""
        return {name: value for name, value in self.arguments.items() if name != "holdout_key"}

    @functools.cached_property
    def holdout_features(self) -> list[str]:
        """The features whose hash decides an example's split."""
        return holdouts.key_features(self.holdout_key, self.schema)

    def shuffles(self, split: str, asked: bool) -> bool:
        """Whether an uncached read is shuffled, given what its caller asked for."""
        return asked

    def pool_size(self, split: str) -> int | None:
        """How many examples are shuffled together when uncached; None to go by their size."""
        return None

    def globs_of(self, split: str) -> list[str]:
        """The globs that the user gave for a split."""
        if split not in self.splits:
            raise TaskcacheError(f"{self} has no split '{split}'.{suggestion(split, self.splits)}")
        return self.globs[self._stored_in(split)]

    def data_globs(self, split: str) -> list[str]:
        """The globs of the files that hold the split's examples."""
        return self.globs_of(split)

    def find_files(self, split: str) -> list[File]:
        """The split's files as they are now."""
        self.check_splits_are_apart()
        return file_access.find(self.data_globs(split))

    def check_splits_are_apart(self) -> None:
        """Raises if a training split's wildcard also takes a file of an evaluation split."""
        if self._whole is not self:
            self._whole.check_splits_are_apart()
        if self._are_splits_apart:
            return
        others = [split for split in self.globs if not is_training(split)]
        for split in filter(is_training, self.globs if others else ()):
            for other in others:
                # A glob that both splits list is meant for both.
                wildcards = [glob for glob in self.globs[split] if glob not in self.globs[other]]
                if shared := file_access.taken_by_wildcard(wildcards, self.globs[other]):
                    glob, path = shared
                    raise TaskcacheError(
                        f"{path} is in the split '{other}', and '{glob}' also puts it in"
                        f" '{split}', so the model would be trained on it. Narrow that glob, or"
                        " move the file."
                    )
        self._are_splits_apart = True  # Thousands of a family's tasks may ask.

    def pieces(self, files: Sequence[File], size: int) -> list[Piece]:
        """The files in order, cut into pieces of about `size` bytes where their format allows."""
        return [piece for file in files for piece in self._cut(file, size)]

    def read(self, split: str, piece: Piece) -> Iterator[Chunk]:
        """The chunks of `read_uncached` that hold examples."""
        return (part.chunk for part in self.read_uncached(split, piece) if part.chunk.num_rows)

    def read_uncached(self, split: str, piece: Piece) -> Iterator[NumberedChunk]:
        """`read_numbered` for a reader without a cache. Skipped rows are logged."""
        counts = RowCounts()
        yield from self.read_numbered(split, piece, counts)
        for path, count in counts.skipped.items():
            logging.warning("Skipped %d bad rows in %s.", count, path)
        if self.on_bad_row == "skip":
            self._whole_file_counts(piece, counts).check_mostly_good()

    def read_numbered(self, split: str, piece: Piece, counts: RowCounts) -> Iterator[NumberedChunk]:
        """A piece's examples, in chunks that may be empty. Its rows are added to `counts`."""
        bad_rows = BadRows(piece.file.path, self.on_bad_row == "skip")
        path = without_secrets(piece.file.path)
        for part in self._read(self._stored_in(split), piece, bad_rows):
            part = self._with_types(part, piece, bad_rows) if self.feature_types else part
            if bad_rows.skip:
                counts.good[path] += part.chunk.num_rows
            if split in self._hash_ranges:
                low, high = self._hash_ranges[split]
                place = holdouts.hash_places(part.chunk.select(self.holdout_features))
                is_own = (low <= place) & (place < high)
                chunk = part.chunk.filter(is_own)
                part = dataclasses.replace(part, chunk=chunk, lines=part.lines[is_own])
            yield part
        if bad_rows.count:
            counts.skipped[path] += bad_rows.count
            counts.causes.setdefault(path, bad_rows.first_cause)

    def _with_types(self, part: NumberedChunk, piece: Piece, bad_rows: BadRows) -> NumberedChunk:
        chunk, causes = typed.converted(part.chunk, self.feature_types)
        for row, cause in sorted(causes.items()):
            bad_rows.add(functools.partial(self.place_of, piece, int(part.lines[row])), cause)
        return dataclasses.replace(part, chunk=chunk, lines=np.delete(part.lines, list(causes)))

    def place_of(self, piece: Piece, number: int) -> str:
        """A piece's row, as "line 7"."""
        return f"{self.row_name} {self.lines_before(piece) + number}"

    def _whole_file_counts(self, piece: Piece, counts: RowCounts) -> RowCounts:
        """Those of a piece's file if all of it has now been read, and else none."""
        if piece.span is None:
            return counts
        read = self._pieces_read.setdefault(piece.file, {})
        read[piece.span], total = counts, RowCounts()
        if len(read) >= piece.of_count:
            for each in self._pieces_read.pop(piece.file).values():
                total.add(each)
        return total

    def _stored_in(self, split: str) -> str:
        return "train" if split in self._hash_ranges else split

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> list[str]:
        return [file.path for file in self.find_files(split)]

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        """The split's examples. As in seqio, `shuffle` changes the order of the files alone."""
        files, own_examples = self._part_of_host(split, shard_info)
        # Hosts that share files must read them in one order, whatever their seeds.
        shuffle = shuffle and own_examples is None

        def open_stream(pass_seed: int, state: Any) -> PieceStream:
            order = randomness.permutation(len(files), pass_seed) if shuffle else range(len(files))
            pieces = self.pieces([files[index] for index in order], _PIECE_BYTES)
            return PieceStream(pieces, functools.partial(self.read, split), state)

        dataset = streams.to_dataset(open_stream, self.schema, seed, shuffle)
        return dataset.shard(*own_examples) if own_examples else dataset

    def _part_of_host(
        self, split: str, shard_info: seqio.ShardInfo | None
    ) -> tuple[list[File], tuple[int, int] | None]:
        """A host's files; and if hosts outnumber files, the arguments of `Dataset.shard`."""
        files = self.find_files(split)
        host, hosts = (shard_info.index, shard_info.num_shards) if shard_info else (0, 1)
        return (files[host::hosts], None) if len(files) >= hosts else (files, (hosts, host))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.globs})"


def cut_bytes(file: File, size: int) -> list[Piece]:
    """Equal byte ranges of at most `size`."""
    count = max(1, -(-file.size // size))
    bounds = [file.size * i // count for i in range(count + 1)]
    return [
        Piece(file, stop - start, (start, stop), count)
        for start, stop in zip(bounds, bounds[1:], strict=False)
    ]
