"""Lists, or deletes, the builds that the given definitions have replaced."""

from absl import flags

from cache_tool import selection, session, summary
from cache_tool.building import deciding, replaced
from cache_tool.building.workspace import Workspace
from cache_tool.setup import Setup
from tasks.bridge.descriptions import TaskDescription
from tasks.reading.shelf import Shelf


def run(values: flags.FlagValues, setup: Setup) -> None:
    """It looks only in the output folder."""
    root = session.output_folder(values)
    tasks = selection.select(values.tasks, values.excluded_tasks).tasks
    results = [_clean(task, root, values) for task in tasks if task.supports_caching]
    sizes = [size for size in results if size is not None]
    if not sizes:
        print("No build has been replaced.")
        return
    total = summary.size_text(sum(sizes))
    print(f"Freed {total}." if values.delete else f"With --delete, this frees {total}.")
    print(
        "The tool cannot know of running jobs or saved loader states. One that read a deleted"
        " build cannot go on."
    )


def _clean(task: TaskDescription, root: str, values: flags.FlagValues) -> int | None:
    """The bytes that the task's replaced builds hold; None if it has none."""
    shelf = Shelf(root, task.name)
    inspection = deciding.inspect(task, root, values)
    project = inspection.here.project
    if project not in shelf.by_project:
        return None
    match = inspection.match(shelf)
    if match is None:
        print(f"{task.name}: no build is up to date, so none counts as replaced")
        return None
    builds = replaced.builds(shelf, project, match.build)
    size = replaced.bytes_held(shelf, builds)
    if values.delete and shelf.histories.get(project) != [match.build.id]:
        workspace = Workspace(root, task.name)
        with workspace.lock.held():
            if Shelf(root, task.name).histories != shelf.histories:
                print(f"{task.name}: left alone, because another builder has just changed it")
                return None
            replaced.delete(workspace, project, match.build)
    for build in builds:
        print(f"{task.name}: {'deleted' if values.delete else 'replaced'}: build {build.id}")
    return size if builds else None
