"""The view: one build's files under the names that stock seqio reads, in the task's folder.

Our own readers never use it. Its record lists every file that may be the view's before any is
touched, so that the next run can finish a change that was interrupted.
"""

import fnmatch
import glob
import os
from typing import Any

import seqio

from cache_tool.building.workspace import Workspace
from tasks.cache import layout, storage
from tasks.cache.build import Build
from tasks.cache.manifest import FORMAT, NewerFormatError
from tasks.errors import TaskcacheError, TransientError
from tasks.migrations import format_1
from tasks.reading.shelf import Shelf


def problem(shelf: Shelf, build: Build) -> str | None:
    """The first file by which the view is not whole, or not this build's."""
    if shelf.format_1:
        return None if shelf.format_1.id == build.id else layout.VIEW
    return _wrong_shard(shelf, build) or next(iter(_wrong_small_files(shelf, build)), None)


def check_replaceable(shelf: Shelf, splits: list[str]) -> None:
    """Raises if seqio might take a file of the user's for a shard."""
    others = shelf.names - _own_files(shelf)
    for split in splits:
        pattern = f"{glob.escape(seqio.get_cached_tfrecord_prefix('', split))}-*-of-*[0-9]"
        for name in fnmatch.filter(others, pattern):
            raise TaskcacheError(
                f"{os.path.join(shelf.folder, name)} is not part of the cache of '{shelf.task}',"
                " but seqio would read it as a shard. Move it away."
            )


def publish(workspace: Workspace, build: Build, anew: bool = False) -> None:
    """Makes the view this build's. `anew` replaces shards that look right, too."""
    shelf = Shelf(workspace.root, workspace.task)
    if shelf.format_1 and shelf.format_1.id == build.id:
        return
    if not anew and not _wrong_shard(shelf, build):
        for name, data in _wrong_small_files(shelf, build).items():
            workspace.write(os.path.join(shelf.folder, name), data)
        return
    check_replaceable(shelf, build.splits)
    # With names of their own, shards never reach a seqio that has listed another build's.
    is_of_another = layout.COMPLETED in shelf.names and _record(shelf).get("build") != build.id
    shards = _shards(build, has_id=len(shelf.builds) > 1 or is_of_another)
    small_files = _small_files(build)
    new = sorted([*shards, *small_files])
    _empty(workspace, shelf, new)
    for name, source in shards.items():
        storage.link(source, os.path.join(shelf.folder, name))
    for name, data in small_files.items():
        workspace.write(os.path.join(shelf.folder, name), data)
    _write_record(workspace, build.id, new)
    workspace.write(os.path.join(shelf.folder, layout.COMPLETED), f"See {layout.VIEW}\n".encode())


def withdraw(workspace: Workspace, build: Build) -> None:
    """Leaves stock seqio no cache of the task. `build` stays whole."""
    shelf = Shelf(workspace.root, workspace.task)
    if exists(shelf) and not (shelf.format_1 and shelf.format_1.id == build.id):
        _empty(workspace, shelf, [])
        storage.remove(os.path.join(shelf.folder, layout.VIEW))


def exists(shelf: Shelf) -> bool:
    """Whether there is a view, or part of one."""
    return not shelf.names.isdisjoint([layout.COMPLETED, layout.VIEW])


def _empty(workspace: Workspace, shelf: Shelf, coming: list[str]) -> None:
    workspace.lock.check()
    old = _own_files(shelf)
    if shelf.format_1:
        format_1.keep(shelf.format_1, workspace.folder)
    _write_record(workspace, None, sorted({*old, *coming}))
    # Without its info file, a seqio that has seen COMPLETED lists no shards.
    for name in [layout.COMPLETED, *sorted(old, key=lambda name: not name.endswith(".json"))]:
        storage.remove(os.path.join(shelf.folder, name))


def _own_files(shelf: Shelf) -> set[str]:
    record = _record(shelf)
    if "files" in record:
        return shelf.names & set(record["files"])
    if not exists(shelf):
        return set()
    # Stock seqio or release 0.1.0 wrote them, or the record is lost.
    splits = layout.splits_among(shelf.names)
    indexes = set(map(format_1.index_name, splits)) & shelf.names
    return indexes.union(*(layout.files_of(split, shelf.names) for split in splits))


def _record(shelf: Shelf) -> dict[str, Any]:
    try:
        return shelf.view or {}
    except (NewerFormatError, TransientError):
        raise
    except TaskcacheError:
        return {}


def _write_record(workspace: Workspace, build: str | None, names: list[str]) -> None:
    record = {"format": FORMAT, "build": build, "files": names}
    workspace.write(os.path.join(workspace.task_folder, layout.VIEW), storage.json_bytes(record))


def _shards(build: Build, has_id: bool) -> dict[str, str]:
    """By its name in the view, each shard's path."""
    shards = {}
    for split in build.splits:
        paths = build.shard_paths(split)
        for index, path in enumerate(paths):
            shards[layout.shard_name(split, index, len(paths), build.id if has_id else None)] = path
    return shards


def _small_files(build: Build) -> dict[str, bytes]:
    names = [
        name(split) for split in build.splits for name in (layout.info_name, layout.stats_name)
    ]
    return {name: storage.read(build.path(name)) for name in names}


def _wrong_shard(shelf: Shelf, build: Build) -> str | None:
    record = _record(shelf)
    if layout.COMPLETED not in shelf.names or record.get("build") != build.id:
        return layout.VIEW
    names = _shards(build, has_id=any(build.id in name for name in record["files"]))
    sizes = (size for split in build.manifest.splits.values() for size in split.shard_bytes)
    wrong = (name for name, size in zip(names, sizes, strict=True) if shelf.sizes.get(name) != size)
    return next(wrong, None)


def _wrong_small_files(shelf: Shelf, build: Build) -> dict[str, bytes]:
    return {
        name: data
        for name, data in _small_files(build).items()
        if name not in shelf.names or storage.read(os.path.join(shelf.folder, name)) != data
    }
