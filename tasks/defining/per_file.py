"""One definition that makes a task of each file."""

from typing import Any

from tasks.cache import lookup
from tasks.core.definition import Definition
from tasks.defining.task import Task
from tasks.errors import TaskcacheError
from tasks.sources import files, labels
from tasks.sources.base import FileSource


class TaskPerFile(Definition):
    """A task named `NAME_LABEL` for each file of a source,
    where LABEL is what the wildcards matched.

    `TaskPerFile("wiki", Text("wiki/*.txt"))` makes `wiki_pt_BR` of `wiki/pt-BR.txt`. Files are
    listed, not read, when it is registered.

    Args:
        name: the start of each task's name.
        source: `Text`, `Table`, `JsonLines`, `Parquet` or `Provider`.
        **task_arguments: the other arguments of each `Task`.
    """

    def __init__(self, name: str, source: FileSource, **task_arguments: Any) -> None:
        if not isinstance(source, FileSource):
            raise TaskcacheError(
                f"TaskPerFile '{name}' needs a source with `files`, such as Text, but has"
                f" {source!r}."
            )
        Task(name, source, **task_arguments)  # Checks the arguments.
        self.name, self.source, self.task_arguments = name, source, task_arguments

    def tasks(self) -> list[Task]:
        """New tasks, each with this definition as its `family`."""
        try:
            paths = labels.paths_by_label(self.source)
        except files.NoFilesError as error:
            paths = self._cached_paths()
            if not paths:
                raise TaskcacheError(f"TaskPerFile '{self.name}': {error}") from None
        made = []
        for label, by_split in paths.items():
            task = Task(
                f"{self.name}_{label}", self.source.with_paths(by_split), **self.task_arguments
            )
            task.family, task.defined_in = self, self.defined_in
            made.append(task)
        return made

    def _cached_paths(self) -> dict[str, dict[str, str]]:
        """On a training host without the raw files, the caches tell which there were."""
        paths = {}
        for cache in lookup.caches_named(self.name + "_"):
            recorded = cache.manifest.fingerprint if cache.manifest else {}
            if recorded.get("family") == self.name:
                globs = {
                    split: found[0]
                    for split, found in recorded["globs"].items()
                    if split in self.source.globs
                }
                paths[cache.task.removeprefix(self.name + "_")] = globs
        return paths
