"""Cuts a split into units, and reads each through the steps that need tf.data."""

import collections
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from cache_tool.building.findings import Findings
from tasks.bridge import seqio_private, tf_data
from tasks.bridge.descriptions import TaskDescription
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError, without_secrets
from tasks.preprocessors import running
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.running import Steps
from tasks.preprocessors.steps import ORIGIN, Preprocessor, Trait
from tasks.sources import files
from tasks.sources.base import FileSource, Piece
from tasks.sources.files import File

# Units grow with the data, between these sizes: many to share among workers, few to merge.
_UNITS = 16
_MIN_BYTES, MAX_BYTES = 256 << 10, 8 << 20
# An example's `ORIGIN` is its piece's number above these bits, and its line within them.
LINE_BITS = 32


@dataclasses.dataclass(frozen=True)
class Unit:
    """Consecutive pieces of one of our sources, or one of a source's own shards."""

    number: int  # Its seeds follow this.
    name: str  # For errors.
    size: int  # In stored bytes; a guess for a foreign source that has no files.
    pieces: tuple[Piece, ...] = ()
    shard: seqio.ShardInfo | None = None
    first_piece: int = 1  # Pieces are numbered through all units. A source's own shard is one.

    @property
    def paths(self) -> list[str]:
        """The file of each piece."""
        return [piece.file.path for piece in self.pieces] or [self.name]


def are_whole_files(task: TaskDescription) -> bool:
    """Whether each unit is one file or shard."""
    return _sequential_steps(task) is not None


def _sequential_steps(task: TaskDescription) -> int | None:
    """How many steps must see a whole shard through tf.data; None if it can be cut anywhere."""
    before = list(task.steps_before_cache)
    if task.has_own_steps_before_cache:
        return len(before)
    if isinstance(task.source, FileSource) and all(map(_can_cut, before)):
        return None
    stop = next((n for n, step in enumerate(before) if _needs_build(step)), len(before))
    if not all(map(_can_cut, before[stop:])):
        raise TaskcacheError(
            f"'{step_kinds.name_of(before[stop])}' must come after the steps that take seeds or a"
            " whole dataset.",
            task=task.name,
        )
    in_tf_data = [n for n, step in enumerate(before[:stop]) if _stays_in_tf_data(step)]
    return max(in_tf_data, default=-1) + 1


def _needs_build(step: Preprocessor) -> bool:
    return step_kinds.has_trait(step, Trait.NEEDS_BUILD)


def _can_cut(step: Preprocessor) -> bool:
    # A seeded map gets seqio's seeds, which follow an example's place in its shard.
    return step_kinds.is_per_example(step) and not step_kinds.is_seeded_map(step)


def _stays_in_tf_data(step: Preprocessor) -> bool:
    return step_kinds.is_opaque(step) and not step_kinds.has_trait(step, Trait.RUNS_PYTHON)


def chunk_steps(task: TaskDescription) -> Steps:
    """The steps before the cache that `read` leaves to be applied to chunks."""
    return Steps(task.steps_before_cache, task.output_features)[_sequential_steps(task) :]


def cut(
    task: TaskDescription, split: str, found: Sequence[File] | None = None, first_number: int = 0
) -> list[Unit]:
    """The units of some of a split's files, by default of all, in the source's order."""
    source = task.source
    if isinstance(source, FileSource):
        found = source.find_files(split) if found is None else found
        units = _own_units(task, found, first_number)
    else:
        units = _foreign_units(source, split)
        if found and isinstance(source, seqio.FileDataSource):
            units = _those_of(found, units)
    firsts = itertools.accumulate((len(unit.paths) for unit in units), initial=1)
    pairs = zip(units, firsts, strict=False)
    return [dataclasses.replace(unit, first_piece=first) for unit, first in pairs]


def _own_units(task: TaskDescription, found: Sequence[File], first_number: int) -> list[Unit]:
    source = task.source
    if are_whole_files(task):
        return [
            Unit(number, file.path, file.size, tuple(source.pieces([file], 1 << 20)))
            for number, file in enumerate(found, first_number)
        ]
    least = 1 if source.runs_python else _MIN_BYTES
    size = min(max(sum(file.size for file in found) // _UNITS, least), MAX_BYTES)
    groups: list[list[Piece]] = [[]]
    held = 0
    for piece in source.pieces(found, size):
        if groups[-1] and held + piece.size > size:
            groups.append([])
            held = 0
        groups[-1].append(piece)
        held += piece.size
    return [
        Unit(number, group[0].file.path, sum(piece.size for piece in group), tuple(group))
        for number, group in enumerate(groups)
    ]


def _foreign_units(source: seqio.DataSource, split: str) -> list[Unit]:
    for pattern in seqio_private.file_patterns(source, split) or ():
        if not tf.io.gfile.glob(pattern):
            raise files.NoFilesError(f"No file matches '{pattern}'.")
    seqio_private.forget_globs()
    shards = [str(shard) for shard in source.list_shards(split)]
    if not shards:
        raise TaskcacheError("The source lists no shards.")
    sizes = [os.path.getsize(shard) if os.path.isfile(shard) else MAX_BYTES for shard in shards]
    return [
        Unit(index, name, sizes[index], shard=seqio.ShardInfo(index, len(shards)))
        for index, name in enumerate(shards)
    ]


def _those_of(found: Sequence[File], units: list[Unit]) -> list[Unit]:
    by_location = {files.location_of(unit.name): unit for unit in units}
    for file in found:
        if file.location not in by_location:
            raise TaskcacheError(f"The source does not list {file.path}, which its glob matches.")
    return [by_location[file.location] for file in found]


def read(
    task: TaskDescription, split: str, unit: Unit, seed: int, found: Findings
) -> Iterator[tuple[str, Chunk]]:
    """A unit's chunks with their `ORIGIN`, each with its file's name, ready for `chunk_steps`."""
    if not are_whole_files(task):
        for path, chunk, origins in _read_pieces(task, split, unit, found):
            yield path, chunks.with_columns(chunk, {ORIGIN: pa.array(origins)})
        return
    before = Steps(task.steps_before_cache, task.output_features)[: _sequential_steps(task)]
    keeps_rows = all(map(step_kinds.keeps_rows, before.steps))
    keeps_rows &= not task.has_own_steps_before_cache
    # Those of the examples that have gone into tf.data, and have not come out yet.
    pending: collections.deque[int] = collections.deque()
    failures: list[BaseException] = []
    passes: list[Findings] = []

    def pieces() -> Iterator[Chunk]:
        # A step may look at its input before it is read for good.
        pending.clear()
        passes.append(Findings())
        try:
            for _, chunk, origins in _read_pieces(task, split, unit, passes[-1]):
                passes[-1].tally.sums["examples"] += chunk.num_rows
                pending.extend(origins.tolist() if keeps_rows else ())
                yield chunk
        except Exception as error:
            failures.append(error)  # tf.data would wrap it in an error of its own.
            raise

    shard_seed = _shard_seed(task.name, unit.number, seed)
    if unit.shard is None:
        dataset = tf_data.from_chunks(pieces, task.source.schema)
    else:
        source_seed = shard_seed if seqio_private.takes_seed(task.source) else None
        dataset = task.source.get_dataset(
            split=split, shard_info=unit.shard, shuffle=False, seed=source_seed
        )
    if task.has_own_steps_before_cache:
        with running.SEED_LOCK:
            dataset = task.original.preprocess_precache(dataset, seed=shard_seed)
    else:
        dataset = before.on_dataset(dataset, shard_seed)
    rows = 0
    try:
        for chunk in tf_data.to_chunks(dataset):
            origins = np.full(chunk.num_rows, unit.first_piece << LINE_BITS)
            if keeps_rows and unit.shard is None:
                origins[:] = [pending.popleft() for _ in range(chunk.num_rows)]
            elif keeps_rows:
                origins += np.arange(rows, rows + chunk.num_rows) + 1
            rows += chunk.num_rows
            yield unit.name, chunks.with_columns(chunk, {ORIGIN: pa.array(origins)})
    except tf.errors.OpError:
        if failures:
            raise failures[0] from None
        raise
    for last in passes[-1:]:
        before.count_dropped(last.tally.sums.pop("examples", 0) - rows, found.dropped)
        found.add(last)


def place_of(task: TaskDescription, unit: Unit, origin: int) -> str | None:
    """The file and line that one of a unit's values of `ORIGIN` stands for."""
    piece, line = divmod(origin, 1 << LINE_BITS)
    if not piece:
        return None
    path = without_secrets(unit.paths[piece - unit.first_piece])
    if not line or not unit.pieces:
        return f"{path}, row {line}" if line else path
    return f"{path}, {task.source.place_of(unit.pieces[piece - unit.first_piece], line)}"


def _read_pieces(
    task: TaskDescription, split: str, unit: Unit, found: Findings
) -> Iterator[tuple[str, Chunk, np.ndarray]]:
    for number, piece in enumerate(unit.pieces, unit.first_piece):
        for part in task.source.read_numbered(split, piece, found.rows):
            if part.lines_in_range:
                found.lines_in_pieces[str(number)] = part.lines_in_range
            if part.chunk.num_rows:
                yield piece.file.path, part.chunk, part.lines + (number << LINE_BITS)


def _shard_seed(task: str, shard: int, base_seed: int) -> int:
    """The seed that seqio's tool gives a shard, so that random steps give its examples."""

    def number(text: str, size: int) -> int:
        return int.from_bytes(
            hashlib.md5(text.encode(), usedforsecurity=False).digest()[:size], "little"
        )

    task_seed = number(task, 16) + base_seed if base_seed else 0
    return (number(f"{task}shard{shard}", 7) + task_seed) % (2**63 - 1)
