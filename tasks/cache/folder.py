"""One task's finished cache, written by our tool or by seqio's."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
from zlib_ng import zlib_ng

from tasks.cache import layout, storage
from tasks.cache.decoding import Messages, Parser
from tasks.core import chunks
from tasks.errors import TaskcacheError, suggestion

_Bytes = TypeVar("_Bytes", bytes, memoryview)


class Cache:
    """Reads the files of a task's folder, and checks them against the manifest if there is one."""

    def __init__(self, root: str, task: str, folder: str | None = None) -> None:
        """`folder` is for files that are not yet in the task's own."""
        self.root, self.task = root, task
        self.folder = folder or layout.task_folder(root, task)

    def path(self, name: str) -> str:
        """The path of one of the cache's files."""
        return os.path.join(self.folder, name)

    def is_complete(self) -> bool:
        """Whether a build has finished here."""
        return tf.io.gfile.exists(self.path(layout.COMPLETED))

    @functools.cached_property
    def manifest(self) -> layout.Manifest | None:
        """None for a cache that seqio wrote."""
        path = self.path(layout.MANIFEST)
        # Our COMPLETED names the manifest, so that its loss cannot pass for a cache of seqio's.
        if not tf.io.gfile.exists(path) and layout.MANIFEST.encode() not in storage.read(
            self.path(layout.COMPLETED)
        ):
            return None
        return layout.Manifest.from_json(storage.read_json(path), path)

    @functools.cached_property
    def splits(self) -> list[str]:
        """The splits that the cache holds."""
        if self.manifest:
            return list(self.manifest.splits)
        names = storage.names_in(self.folder)
        return layout.splits_among(names)

    def stats(self, split: str) -> dict[str, int]:
        """A split's counts."""
        path = self._split_file(split, layout.stats_name(split))
        stats = storage.read_json(path)
        if self.manifest and stats.get("examples") != self.manifest.splits[split].examples:
            raise self.damaged(path, "does not have the manifest's number of examples")
        return stats

    def unknown_share(self, split: str) -> float | None:
        """The share of a split's tokens that are the unknown token;
        None if that was not counted.
        """
        unknown = self.manifest.splits[split].unknown_tokens if self.manifest else {}
        if not unknown or self.manifest is None:
            return None
        return sum(unknown.values()) / max(1, self.manifest.splits[split].ids)

    def info(self, split: str) -> dict[str, Any]:
        """A split's feature types and number of shards."""
        path = self._split_file(split, layout.info_name(split))
        if self.manifest:
            self._checked(path, storage.read(path), self.manifest.splits[split].info_crc32)
        info = storage.read_json(path)
        if not info:
            raise TaskcacheError(
                f"The split '{split}' of the cache in {self.folder} has no examples."
            )
        return info

    def index(self, split: str) -> layout.Index:
        """A split's index. Only a cache with a manifest has one."""
        assert self.manifest
        path = self._split_file(split, layout.index_name(split))
        return layout.Index.from_bytes(
            self._checked(path, storage.read(path), self.manifest.splits[split].index_crc32)
        )

    def shards(self, split: str) -> dict[str, int]:
        """The path and size in bytes of each shard, once all are known to be there."""
        count = self.info(split)["num_shards"]
        sizes = {}
        for index in range(count):
            path = self.path(layout.shard_name(split, index, count))
            try:
                sizes[path] = tf.io.gfile.stat(path).length
            except tf.errors.NotFoundError:
                raise self.damaged(path, "is missing") from None
            if self.manifest and sizes[path] != (
                written := self.manifest.splits[split].shard_bytes[index]
            ):
                raise self.damaged(path, f"has {sizes[path]:,} bytes, and {written:,} were written")
        return sizes

    def check_files(self) -> None:
        """Raises unless each file is there, and as the manifest says. It reads no shard."""
        for split in self.splits:
            self.shards(split)
            self.stats(split)
            self.index(split)

    def parser(self, split: str, without: Sequence[str] = ()) -> Parser:
        """What makes chunks of a split's messages, leaving out the features in `without`."""

        def mismatch(feature: str) -> TaskcacheError:
            return self.damaged(
                self.path(layout.info_name(split)),
                f"does not describe the '{feature}' of the shards",
            )

        return Parser(self.info(split), mismatch, without)

    def blocks(self, shards: Sequence[str], blocks: np.ndarray) -> Messages:
        """The serialized examples of some entries of the index."""
        data, at = chunks.allocate(int(blocks["bytes"].sum()), np.uint8), 0
        for shard, offset, size, _, crc32 in blocks.tolist():
            self._checked(
                shards[shard],
                storage.read_into(data[at : at + size], shards[shard], offset).data,
                crc32,
            )
            at += size
        return Messages.of_records(data, int(blocks["examples"].sum()))

    def messages(self, split: str, size: int = 4 << 20) -> list[Callable[[], Iterator[Messages]]]:
        """Functions that between them yield every serialized example, for threads to share."""
        shards = list(self.shards(split))
        if not self.manifest:
            return [functools.partial(self.scan, shard) for shard in shards]
        blocks = self.index(split).blocks

        def read(some: np.ndarray) -> Iterator[Messages]:
            yield self.blocks(shards, some)

        count = min(len(blocks), -(-int(blocks["bytes"].sum()) // size))
        return [functools.partial(read, some) for some in np.array_split(blocks, count)]

    def scan(self, shard: str, size: int = 1 << 20) -> Iterator[Messages]:
        """A shard's serialized examples, `size` bytes at a time, without the help of an index."""
        batch: list[bytes] = []
        held = 0
        try:
            for message in tf.compat.v1.io.tf_record_iterator(shard):
                batch.append(message)
                held += len(message)
                if held >= size:
                    yield Messages.of_list(batch)
                    batch, held = [], 0
        except (tf.errors.DataLossError, tf.errors.NotFoundError) as error:
            raise self.damaged(shard, f"cannot be read ({error.message})") from None
        if batch:
            yield Messages.of_list(batch)

    def damaged(self, path: str, problem: str) -> TaskcacheError:
        """The error for a file that is not as it was written."""
        return TaskcacheError(
            f"The cache of '{self.task}' is damaged, or was rebuilt while being read: {path}"
            f" {problem}.",
            remedy="If it was not rebuilt, cache the task again with --overwrite.",
        )

    def _checked(self, path: str, data: _Bytes, crc32: int) -> _Bytes:
        if zlib_ng.crc32(data) != crc32:
            raise self.damaged(path, "fails its checksum")
        return data

    def _split_file(self, split: str, name: str) -> str:
        if split not in self.splits:
            raise TaskcacheError(
                f"The cache of '{self.task}' has no split '{split}', only"
                f" {self.splits}.{suggestion(split, self.splits)}"
            )
        return self.path(name)
