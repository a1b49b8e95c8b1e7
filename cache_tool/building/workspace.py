"""Where a task is built aside, and the short commit that swaps the new files in.

A record of the swap is written first, so that the next run can finish one that was interrupted.
Only files move, never a folder: not every filesystem can, and task `a:b` lives inside task `a`.
"""

import contextlib
import fnmatch
import glob
import hashlib
import os
from typing import Any

import seqio
import tensorflow as tf

from cache_tool.building.lock import Lock
from tasks.cache import layout, storage
from tasks.cache.folder import Cache
from tasks.errors import TaskcacheError, TransientError


class Workspace:
    """All but `has_leftovers` need `lock` to be held."""

    def __init__(self, root: str, task: str) -> None:
        self._root, self._task = root, task
        self._target = layout.task_folder(root, task)
        self._start = f"taskcache-work-{hashlib.sha256(task.casefold().encode()).hexdigest()[:16]}"
        self.folder = os.path.join(root, self._start)
        self.output = os.path.join(self.folder, "output")
        self.lock = Lock(f"{self.folder}-lock-", task)
        self._record = os.path.join(self.folder, "commit.json")

    def has_leftovers(self, names_in_root: list[str]) -> bool:
        """Whether a build of the task is under way, or was interrupted."""
        return any(name.startswith(self._start) for name in names_in_root)

    def recover(self) -> bool:
        """Finishes an interrupted commit, if there is one."""
        if not tf.io.gfile.exists(self._record):
            return False
        record = storage.read_json(self._record)
        try:
            self._swap(record)
        except TaskcacheError as error:
            is_staged = not set(record["new"]).isdisjoint(storage.names_in(self.output))
            if is_staged or isinstance(error, TransientError):
                raise
            self.clear()  # Some of the new files are lost, so only a build can mend it.
            return False
        return True

    def open(self, recipe: Any) -> None:
        """Keeps what an interrupted build has finished, if it had the same `recipe`;
        None matches none.
        """
        path = os.path.join(self.folder, "recipe.json")
        if recipe is None or not tf.io.gfile.exists(path) or storage.read_json(path) != recipe:
            self.clear()
        tf.io.gfile.makedirs(self.output)
        storage.write_json(path, recipe)

    def clear(self) -> None:
        """Deletes all temporary files."""
        # First, so that half a deletion is not resumed.
        storage.remove(os.path.join(self.folder, "recipe.json"))
        storage.remove(self.folder)

    def commit(self, manifest: layout.Manifest) -> None:
        """Replaces the task's cache with the files in `output`,
        if they are what the manifest says.
        """
        shards = {split: len(written.shard_bytes) for split, written in manifest.splits.items()}
        new = sorted(manifest.file_names())
        self._check_whole(self.output)
        present = storage.names_in(self._target)
        splits = {*layout.splits_among(present), *shards} if layout.COMPLETED in present else ()
        old = [
            name for split in splits for name in layout.files_of(split, present) if name not in new
        ]
        for split, count in shards.items():
            pattern = f"{glob.escape(seqio.get_cached_tfrecord_prefix('', split))}-*-of-*{count}"
            for name in fnmatch.filter(set(present) - {*new, *old}, pattern):
                raise TaskcacheError(
                    f"{os.path.join(self._target, name)} is not part of the cache of"
                    f" '{self._task}', but seqio would read it as a shard. Move it away."
                )
        self.lock.check()
        tf.io.gfile.makedirs(self._target)
        record = {"new": new, "old": sorted(old)}
        storage.write_json(self._record, record)
        self._swap(record)

    def replace(self, name: str, value: Any) -> None:
        """Replaces one JSON file of the finished cache."""
        tf.io.gfile.makedirs(self.folder)
        storage.write_json(os.path.join(self.folder, name), value)
        self._move(os.path.join(self.folder, name), name)

    def _swap(self, record: dict[str, list[str]]) -> None:
        tf.io.gfile.makedirs(self._target)
        storage.remove(os.path.join(self._target, layout.COMPLETED))
        for name in record["old"]:
            storage.remove(os.path.join(self._target, os.path.basename(name)))
        for name in map(os.path.basename, record["new"]):
            with contextlib.suppress(tf.errors.NotFoundError):  # An interrupted swap has moved it.
                self._move(os.path.join(self.output, name), name)
        self._check_whole(self._target)
        marker = os.path.join(self.folder, layout.COMPLETED)
        storage.write(marker, f"See {layout.MANIFEST}\n".encode())
        self._move(marker, layout.COMPLETED)
        storage.remove(os.path.join(self.folder, "recipe.json"))
        storage.remove(self._record)
        self.clear()

    def _check_whole(self, folder: str) -> None:
        cache = Cache(self._root, self._task, folder)
        if cache.manifest is None:
            raise TaskcacheError(f"The cache file {cache.path(layout.MANIFEST)} is missing.")
        cache.check_files()

    def _move(self, path: str, name: str) -> None:
        tf.io.gfile.rename(path, os.path.join(self._target, name), overwrite=True)
