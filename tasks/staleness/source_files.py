"""Lists a task's source files on this host, and compares them with those that a build recorded."""

import collections
import dataclasses
import os
from collections.abc import Sequence

import seqio
import tensorflow as tf

from tasks.bridge import seqio_private
from tasks.errors import TransientError
from tasks.sources import files
from tasks.sources.base import FileSource
from tasks.sources.files import File
from tasks.sources.tfds import Tfds
from tasks.staleness.file_hashes import Entry, FileHashes


@dataclasses.dataclass(frozen=True)
class Listing:
    """What this host has of a split."""

    files: list[File]
    is_whole: bool  # Whether each glob matched something.


@dataclasses.dataclass(frozen=True)
class Difference:
    """How a listing differs from a record."""

    kept: list[File]  # Those that are as they were, in the listing's order.
    changed: list[File]
    added: list[File]
    missing: list[Entry]
    is_reordered: bool


def globs_of(source: seqio.DataSource, split: str) -> list[str]:
    """The globs that the user gave; none for a source that takes none."""
    if isinstance(source, FileSource):
        return source.globs_of(split)
    return seqio_private.file_patterns(source, split) or []


def listing(source: seqio.DataSource, split: str, thorough: bool) -> Listing:
    """Files that cannot be reached count as absent, as on a training host.

    `thorough` retries a server, and opens a TFDS dataset, which may use the network.
    """
    try:
        globs = _data_globs(source, split, thorough)
    except (ValueError, OSError, KeyError, tf.errors.OpError):
        return Listing([], is_whole=False)
    found: list[File] = []
    is_whole = True
    for glob in globs:
        try:
            found += files.find([glob], retries=thorough)
        except files.NoFilesError:
            is_whole = False
        except (TransientError, ValueError):
            is_whole = False
            break  # The other globs would each wait for the same server.
    return Listing(files.distinct(found), is_whole)


def _data_globs(source: seqio.DataSource, split: str, thorough: bool) -> list[str]:
    if isinstance(source, FileSource):
        return source.data_globs(split)
    if isinstance(source, seqio.TfdsDataSource) and thorough:
        return [str(part.filename) for part in source.tfds_dataset.files(split)]
    if isinstance(source, Tfds):
        return source.stored_files(split)
    if isinstance(source, seqio.TfdsDataSource | seqio.FunctionDataSource):
        return []
    if isinstance(source, seqio.FileDataSource):
        return globs_of(source, split)
    return [str(shard) for shard in source.list_shards(split) if os.path.isfile(str(shard))]


def compare(found: Sequence[File], entries: Sequence[Entry], hashes: FileHashes) -> Difference:
    """Files are paired by name and content, whatever their folders, so that data may move."""
    unpaired: dict[tuple[str, int], list[int]] = collections.defaultdict(list)
    for number, (path, size, *_) in enumerate(entries):
        unpaired[files.name_of(path), size].append(number)
    kept: dict[int, File] = {}
    others: list[File] = []
    for file in found:
        candidates = unpaired[files.name_of(file.path), file.size]
        pair = next((n for n in candidates if not hashes.differs(file, entries[n])), None)
        if pair is None:
            others.append(file)
        else:
            candidates.remove(pair)
            kept[pair] = file
    left = collections.defaultdict(list)
    for number, entry in enumerate(entries):
        if number not in kept:
            left[files.name_of(entry[0])].append(entry)
    changed, added = [], []
    for file in others:
        if namesakes := left[files.name_of(file.path)]:
            namesakes.pop()
            changed.append(file)
        else:
            added.append(file)
    missing = [entry for namesakes in left.values() for entry in namesakes]
    return Difference(list(kept.values()), changed, added, missing, list(kept) != sorted(kept))
