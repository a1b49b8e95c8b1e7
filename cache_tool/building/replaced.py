"""The builds that a project has replaced: how much disk they hold, and deleting them."""

from collections.abc import Iterable

from cache_tool.building import view
from cache_tool.building.damage import damage
from cache_tool.building.workspace import REPLACED, Workspace
from tasks.cache import layout
from tasks.cache.build import Build
from tasks.reading.shelf import Shelf


def builds(shelf: Shelf, project: str, current: Build) -> list[Build]:
    """The project's other builds, apart from those that another project has too."""
    others = (history for name, history in shelf.histories.items() if name != project)
    kept = {current.id}.union(*others)
    return [build for build in shelf.by_project.get(project, []) if build.id not in kept]


def bytes_held(shelf: Shelf, replaced: list[Build]) -> int:
    """The size of the shards that no other build needs."""
    needed = _segment_sizes(build for build in shelf.builds if build not in replaced)
    return sum(size for id, size in _segment_sizes(replaced).items() if id not in needed)


def size_of(build: Build) -> int:
    """The size of a build's shards, some of which others may share."""
    return sum(_segment_sizes([build]).values())


def delete(workspace: Workspace, project: str, current: Build) -> None:
    """Leaves the project no build but `current`. The workspace's lock must be held."""
    shelf = Shelf(workspace.root, workspace.task)
    replaced = builds(shelf, project, current)
    # The view would go on holding its disk.
    if shelf.viewed_build in [build.id for build in replaced]:
        view.publish(workspace, current)
    for build in replaced:
        workspace.mark(REPLACED, layout.BUILDS, build.id)
        for id in () if damage(build, reads_files=False) else build.manifest.folder_ids:
            workspace.mark(REPLACED, layout.SEGMENTS, id)
    workspace.put_last_in_history(project, current.id, [])
    workspace.sweep(REPLACED)
    workspace.clear_unless_resumable()


def _segment_sizes(some: Iterable[Build]) -> dict[str, int]:
    readable = (build for build in some if not damage(build, reads_files=False))
    return {
        each.id: sum(each.shard_bytes) for build in readable for each in build.manifest.segments
    }
