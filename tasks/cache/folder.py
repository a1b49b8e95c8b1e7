"""A finished cache in seqio's format, as its own tool writes it. `Build` adds what ours does."""

import functools
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import tensorflow as tf

from tasks.cache import layout, storage
from tasks.cache.decoding import Messages, Parser
from tasks.errors import TaskcacheError, suggestion


class Cache:
    """Reads the files of a task in the cache folder `root`."""

    def __init__(self, root: str, task: str) -> None:
        self.root = root
        self.task = task
        self.task_folder = layout.task_folder(root, task)

    @property
    def folder(self) -> str:
        """Where the info and stats files are."""
        return self.task_folder

    def path(self, name: str) -> str:
        """The path of a file in `folder`."""
        return os.path.join(self.folder, name)

    @property
    def splits(self) -> list[str]:
        """The splits that the cache holds."""
        return self._listed_splits

    @functools.cached_property
    def _listed_splits(self) -> list[str]:
        return layout.splits_among(storage.sizes_in(self.folder))

    def stats(self, split: str) -> dict[str, int]:
        """A split's counts."""
        return storage.read_json(self._split_file(split, layout.stats_name(split)))

    def unknown_share(self, split: str) -> float | None:
        """The share of a split's tokens that are the unknown token, if that was counted."""
        return None

    def info(self, split: str) -> dict[str, Any]:
        """A split's feature types and number of shards."""
        info = storage.read_json(self._split_file(split, layout.info_name(split)))
        if not info:
            raise TaskcacheError(
                f"The split '{split}' of the cache in {self.folder} has no examples."
            )
        return info

    def shards(self, split: str) -> dict[str, int]:
        """The path and size in bytes of each shard, once all are known to be there."""
        count = self.info(split)["num_shards"]
        names = [layout.shard_name(split, index, count) for index in range(count)]
        sizes = storage.sizes_in(self.folder)
        for name in names:
            if name not in sizes:
                raise self.damaged(self.path(name), "is missing")
        return {self.path(name): sizes[name] for name in names}

    def parser(self, split: str, without: Collection[str] = ()) -> Parser:
        """What makes chunks of a split's messages, leaving out the features in `without`."""

        def mismatch(feature: str) -> TaskcacheError:
            return self.damaged(
                self.path(layout.info_name(split)),
                f"does not describe the '{feature}' of the shards",
            )

        return Parser(self.info(split), mismatch, without)

    def messages(self, split: str) -> list[Callable[[], Iterator[Messages]]]:
        """Functions that between them yield every serialized example, for threads to share."""
        return [functools.partial(self.scan, shard) for shard in self.shards(split)]

    def scan(self, shard: str, size: int = 1 << 20) -> Iterator[Messages]:
        """A shard's serialized examples, `size` bytes at a time, without the help of an index."""
        batch: list[bytes] = []
        held = 0
        try:
            with storage.on_local_disk(shard) as path:
                for message in tf.compat.v1.io.tf_record_iterator(path):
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
            f"The cache of '{self.task}' is damaged: {path} {problem}.",
            remedy="Cache the task again with --overwrite.",
        )

    def _split_file(self, split: str, name: str) -> str:
        if split not in self.splits:
            raise TaskcacheError(
                f"The cache of '{self.task}' has no split '{split}', only"
                f" {self.splits}.{suggestion(split, self.splits)}"
            )
        return self.path(name)
