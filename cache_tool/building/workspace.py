"""A task's temporary files and its lock, and the deletion of what no project's history lists.

Segments and builds are written in their final place, where no reader looks until a history lists
them. A mark is left here first, so that whoever comes next can delete them if that never happened.
"""

import hashlib
import os
from typing import Any

from cache_tool.building.damage import damage
from cache_tool.building.lock import Lock
from tasks.cache import layout, projects, storage
from tasks.reading.shelf import Shelf

UNFINISHED, REPLACED = "unfinished", "replaced"  # Why something is marked.


class Workspace:
    """All but `has_leftovers` need `lock` to be held."""

    def __init__(self, root: str, task: str) -> None:
        self.root = root
        self.task = task
        self.task_folder = layout.task_folder(root, task)
        self._start = f"taskcache-work-{hashlib.sha256(task.casefold().encode()).hexdigest()[:16]}"
        self.folder = os.path.join(root, self._start)
        self.lock = Lock(f"{self.folder}-lock-", task)
        self._recipe = os.path.join(self.folder, "recipe.json")

    def has_leftovers(self, names_in_root: list[str]) -> bool:
        """Whether a build of the task is under way, or was interrupted."""
        return any(name.startswith(self._start) for name in names_in_root)

    def open(self, recipe: Any) -> None:
        """Keeps what an interrupted build has finished, if it had the same `recipe`.

        None matches none.
        """
        data = storage.json_bytes(recipe)
        if recipe is None or not storage.exists(self._recipe) or storage.read(self._recipe) != data:
            self.clear()
        self.write(self._recipe, data)

    def write(self, path: str, data: bytes) -> None:
        """Writes a file anywhere in the cache folder, and leaves nothing there if interrupted."""
        storage.write(path, data, scratch=self.folder)

    def put_last_in_history(self, project: str, build: str, earlier: list[str]) -> None:
        """Makes a build the project's own, and the first that its readers try."""
        self.lock.check()
        history = [id for id in earlier if id != build]
        projects.write_history(self.task_folder, project, [*history, build], self.folder)

    def mark(self, reason: str, kind: str, id: str) -> None:
        """`kind` is `layout.BUILDS` or `layout.SEGMENTS`."""
        storage.touch(os.path.join(self.folder, reason, f"{kind}.{id}"))

    def sweep(self, reason: str) -> None:
        """Deletes what is marked, unless some project's history needs it."""
        marks = storage.sizes_in(os.path.join(self.folder, reason))
        if not marks:
            return
        shelf = Shelf(self.root, self.task)
        listed = {id for history in shelf.histories.values() for id in history}
        # One of format 1 is there without a history, until it is marked.
        builds = [
            b for b in shelf.builds if b.id in listed or f"{layout.BUILDS}.{b.id}" not in marks
        ]
        readable = [build for build in builds if not damage(build, reads_files=False)]
        needed = {(layout.BUILDS, build.id) for build in builds}
        needed |= {(layout.SEGMENTS, id) for build in readable for id in build.manifest.folder_ids}
        self.lock.check()
        for kind, _, id in sorted(mark.partition(".") for mark in marks):
            # A build without a manifest might need any segment.
            may_be_needed = kind == layout.SEGMENTS and readable != builds
            is_a_mark = kind in (layout.BUILDS, layout.SEGMENTS) and id.strip(".")
            if is_a_mark and (kind, id) not in needed and not may_be_needed:
                storage.remove_folder(os.path.join(self.task_folder, kind, id))
        storage.remove_folder(os.path.join(self.folder, reason))

    def clear(self) -> None:
        """Deletes all temporary files."""
        storage.remove(self._recipe)  # First, so that half a deletion is not resumed.
        self.sweep(UNFINISHED)
        self.sweep(REPLACED)
        storage.remove_folder(self.folder)

    def clear_unless_resumable(self) -> None:
        """For a command that builds nothing, and leaves an interrupted build its work."""
        if not storage.exists(self._recipe):
            self.clear()
