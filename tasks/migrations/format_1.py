"""Opens a cache of format 1 as a build.

Its files lie in the task's folder, where the view is now. Before a view replaces them, they are
linked into a build's folder, in which a reader that has the cache open goes on.
"""

import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tasks.cache import layout, storage
from tasks.cache.build import Build
from tasks.cache.decoding import Messages
from tasks.cache.manifest import Manifest, Segment, SplitManifest, id_of
from tasks.errors import TaskcacheError

ID_START = "format-1-"
# It did not record who built it.
UNKNOWN_PROJECT = "unknown"


class Format1Build(Build):
    """A single segment for each split, without a row for each example."""

    has_rows = False

    def __init__(self, root: str, task: str, id: str, recorded: Any = None) -> None:
        """`recorded` is the manifest's JSON, if it has been read."""
        super().__init__(root, task, id)
        self._given = recorded
        self._is_kept = False

    @functools.cached_property
    def recorded(self) -> dict[str, Any]:
        """The manifest's JSON."""
        return self._given or storage.read_json(self.path(layout.MANIFEST))

    @property
    def folder(self) -> str:
        kept = self.kept_folder
        self._is_kept = self._is_kept or storage.exists(os.path.join(kept, layout.MANIFEST))
        return kept if self._is_kept else self.task_folder

    @property
    def kept_folder(self) -> str:
        """Where its files are once a view has replaced them."""
        return super().folder

    @functools.cached_property
    def manifest(self) -> Manifest:
        recorded = self.recorded
        try:
            splits = {name: _split(**fields) for name, fields in recorded["splits"].items()}
            return Manifest(
                self.task, recorded["seed"], recorded["features"], recorded["fingerprint"], splits
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise self.damaged(self.path(layout.MANIFEST), f"cannot be read ({error!r})") from None

    def file_names(self) -> list[str]:
        """All its files, with the manifest last."""
        names = []
        for split in self.splits:
            names += [layout.info_name(split), layout.stats_name(split), index_name(split)]
            names += map(os.path.basename, self.shard_paths(split))
        return [*names, layout.MANIFEST]

    def shard_paths(self, split: str) -> list[str]:
        folder, count = self.folder, len(self.manifest.splits[split].shard_bytes)
        return [os.path.join(folder, layout.shard_name(split, n, count)) for n in range(count)]

    def blocks(self, shards: list[str], blocks: np.ndarray) -> Messages:
        def within(folder: str) -> list[str]:
            return [os.path.join(folder, os.path.basename(shard)) for shard in shards]

        if self._is_kept:
            return super().blocks(within(self.kept_folder), blocks)
        try:
            return super().blocks(shards, blocks)
        except TaskcacheError:
            return super().blocks(within(self.folder), blocks)

    def check_rows(self, split: str) -> None:
        """It has none."""

    def _index_path(self, split: str, segment: Segment) -> str:
        return self.path(index_name(split))


def in_place(root: str, task: str, recorded: dict[str, Any]) -> Format1Build:
    """The build in a task's own folder, whose manifest has this JSON."""
    id = ID_START + id_of([recorded.get("seed"), recorded.get("splits")])
    return Format1Build(root, task, id, recorded)


def keep(build: Format1Build, scratch: str) -> None:
    """Links a build's files into its own folder, as far as they are there."""
    if build.folder == build.kept_folder:
        return
    present = storage.sizes_in(build.task_folder)
    for name in filter(present.__contains__, build.file_names()[:-1]):
        storage.link(os.path.join(build.task_folder, name), os.path.join(build.kept_folder, name))
    path = os.path.join(build.kept_folder, layout.MANIFEST)
    storage.write(path, storage.json_bytes(build.recorded), scratch)


def family_members(roots: list[str], family: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The label and globs of each cache that a `TaskPerFile` made, which had no other record."""
    namespace, colon, start = f"{family}_".rpartition(":")
    for root in roots:
        folder = layout.task_folder(root, namespace) if colon else root
        for name in sorted(name for name in storage.sizes_in(folder) if name.startswith(start)):
            path = os.path.join(folder, name, layout.MANIFEST)
            recorded = (
                storage.read_json(path).get("fingerprint", {}) if storage.exists(path) else {}
            )
            if recorded.get("family") == family:
                globs = {split: found[0] for split, found in recorded["globs"].items()}
                yield name.removeprefix(start), globs


def _split(shard_bytes: list[int], index_crc32: int, **fields: Any) -> SplitManifest:
    segment = Segment(f"{index_crc32:08x}", shard_bytes, index_crc32, origins_crc32=0)
    return SplitManifest(segments=[segment], **fields)


def has_index_among(names: Iterable[str]) -> bool:
    """Whether a task's folder with these files may hold a cache of format 1."""
    return any(name.startswith("taskcache-index.") for name in names)


def index_name(split: str) -> str:
    """The file of a split's index."""
    return f"taskcache-index.{split}.npz"
