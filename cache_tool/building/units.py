"""Cuts a split into units, and reads each through the steps that need tf.data."""

import collections
import dataclasses
import hashlib
import os
from collections.abc import Iterator

import seqio
import tensorflow as tf

from tasks.bridge import seqio_private, tf_data
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps as step_kinds
from tasks.preprocessors.steps import Steps
from tasks.sources import files
from tasks.sources.base import FileSource, Piece

# Units grow with the data, between these sizes: many to share among workers, few to merge.
_UNITS = 16
_MIN_BYTES, MAX_BYTES = 256 << 10, 8 << 20


@dataclasses.dataclass(frozen=True)
class Unit:
    """Consecutive pieces of one of our sources, or one of a source's own shards."""

    name: str  # For errors.
    size: int  # In stored bytes; a guess for a foreign source that has no files.
    pieces: tuple[Piece, ...] = ()
    shard: seqio.ShardInfo | None = None


def _sequential_steps(task: TaskDescription) -> int | None:
    """How many steps must see a whole shard through tf.data;
    None if the data can be cut anywhere.
    """
    before = list(task.steps_before_cache)
    if task.has_own_steps_before_cache:
        return len(before)
    # A seeded map gets seqio's seeds, which follow an example's place in its shard.
    can_cut = all(
        step_kinds.is_per_example(step) and not step_kinds.is_seeded_map(step) for step in before
    )
    if isinstance(task.source, FileSource) and can_cut:
        return None
    return max(
        (index + 1 for index, step in enumerate(before) if step_kinds.is_opaque(step)), default=0
    )


def chunk_steps(task: TaskDescription) -> Steps:
    """The steps before the cache that `read` leaves to be applied to chunks."""
    return Steps(task.steps_before_cache, task.output_features)[_sequential_steps(task) :]


def cut(task: TaskDescription, split: str) -> list[Unit]:
    """A split's units, in the source's order."""
    source = task.source
    if not isinstance(source, FileSource):
        return _foreign_units(source, split)
    found = source.find_files(split)
    if _sequential_steps(task) is not None:
        return [
            Unit(
                file.path,
                file.size,
                tuple(source.pieces([file], 1 << 20)),
                seqio.ShardInfo(index, len(found)),
            )
            for index, file in enumerate(found)
        ]
    size = min(
        max(sum(file.size for file in found) // _UNITS, 1 if source.runs_python else _MIN_BYTES),
        MAX_BYTES,
    )
    groups: list[list[Piece]] = [[]]
    held = 0
    for piece in source.pieces(found, size):
        if groups[-1] and held + piece.size > size:
            groups.append([])
            held = 0
        groups[-1].append(piece)
        held += piece.size
    return [
        Unit(group[0].file.path, sum(piece.size for piece in group), tuple(group))
        for group in groups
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
        Unit(name, sizes[index], shard=seqio.ShardInfo(index, len(shards)))
        for index, name in enumerate(shards)
    ]


def read(
    task: TaskDescription, split: str, unit: Unit, seed: int, skipped: collections.Counter[str]
) -> Iterator[tuple[str, Chunk]]:
    """A unit's chunks, each with the name of its file, ready for `chunk_steps`."""
    if unit.shard is None:
        for piece in unit.pieces:
            for chunk in task.source.read(split, piece, skipped):
                yield piece.file.path, chunk
        return

    def pieces() -> Iterator[Chunk]:
        try:
            for piece in unit.pieces:
                yield from task.source.read(split, piece, skipped)
        except Exception as error:
            failures.append(error)  # tf.data would wrap it in an error of its own.
            raise

    failures: list[BaseException] = []
    shard_seed = _shard_seed(task.name, unit.shard.index, seed)
    if unit.pieces:
        dataset = tf_data.from_chunks(pieces, task.source.schema)
    else:
        source_seed = shard_seed if seqio_private.takes_seed(task.source) else None
        dataset = task.source.get_dataset(
            split=split, shard_info=unit.shard, shuffle=False, seed=source_seed
        )
    if task.has_own_steps_before_cache:
        with step_kinds.SEED_LOCK:
            dataset = task.original.preprocess_precache(dataset, seed=shard_seed)
    else:
        before = Steps(task.steps_before_cache, task.output_features)
        dataset = before[: _sequential_steps(task)].on_dataset(dataset, shard_seed)
    try:
        for chunk in tf_data.to_chunks(dataset):
            yield unit.name, chunk
    except tf.errors.OpError:
        if failures:
            raise failures[0] from None
        raise


def _shard_seed(task: str, shard: int, base_seed: int) -> int:
    """The seed that seqio's tool gives a shard,
    so that random steps give the examples that it would.
    """

    def number(text: str, size: int) -> int:
        return int.from_bytes(
            hashlib.md5(text.encode(), usedforsecurity=False).digest()[:size], "little"
        )

    task_seed = number(task, 16) + base_seed if base_seed else 0
    return (number(f"{task}shard{shard}", 7) + task_seed) % (2**63 - 1)
