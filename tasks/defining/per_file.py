"""One definition that makes a task of each file."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from absl import logging

from tasks.cache import lookup, projects, storage
from tasks.cache.projects import Members
from tasks.core.definition import Definition
from tasks.defining.task import Task
from tasks.errors import TaskcacheError, TransientError
from tasks.migrations import format_1
from tasks.sources import labels
from tasks.sources.base import FileSource
from tasks.staleness import places

_drops_missing = contextvars.ContextVar("drops_missing", default=False)


class TaskPerFile(Definition):
    """A task named `NAME_LABEL` for each file of a source, where LABEL is what wildcards matched.

    `TaskPerFile("wiki", Text("wiki/*.txt"))` makes `wiki_pt_BR` of `wiki/pt-BR.txt`. Files are
    listed, not read, when it is registered. The tool records the members that it has cached, so a
    host that lacks some or all of the files has the same tasks.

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
        self.on_host: Members = {}  # As `tasks` last found them.
        self.lacking: list[str] = []  # The recorded members' files that it did not find.
        self._labels: set[str] = set()
        self._known_folders: set[str] = set()  # The cache folders whose record it has heeded.

    def tasks(self) -> list[Task]:
        """New tasks, each with this definition as its `family`."""
        self.on_host, problem = labels.paths_by_label(self.source)
        recorded = {} if self.on_host and _drops_missing.get() else self._recorded_members()
        if problem and not recorded:
            raise TaskcacheError(f"TaskPerFile '{self.name}': {problem}")
        is_whole = recorded.keys() <= self.on_host.keys()
        members = {
            label: recorded.get(label, {}) | self.on_host.get(label, {})
            for label in (self.on_host if is_whole else recorded | self.on_host)
        }
        self._labels, self._known_folders = set(members), set(lookup.folders())
        self.lacking = [
            path
            for label, by_split in recorded.items()
            for split, path in by_split.items()
            if split not in self.on_host.get(label, {})
        ]
        if self.on_host and self.lacking:
            message = "This host lacks %d of the files of '%s', such as %s. Their tasks stay."
            logging.warning(message, len(self.lacking), self.name, self.lacking[0])
        made = []
        for label, by_split in members.items():
            source = self.source.with_paths(by_split)
            task = Task(f"{self.name}_{label}", source, **self.task_arguments)
            task.family, task.defined_in = self, self.defined_in
            made.append(task)
        return made

    def record_members(self, root: str) -> None:
        """Notes in a cache folder that the members are those on this host."""
        members = self._respelled(self.on_host, places.portable)
        for key in self._keys():
            if projects.members(root, key).get(self._project()) != members:
                projects.write_members(root, key, self._project(), members)

    def check_members(self, root: str) -> None:
        """Raises if a cache folder that was named too late records more members."""
        if root in self._known_folders:
            return
        recorded = self._own_among(self._records_in(root)) or {}
        if lacking := sorted(recorded.keys() - self._labels):
            raise TaskcacheError(
                f"The TaskPerFile '{self.name}' was registered without '{self.name}_{lacking[0]}',"
                f" which {root} holds: this host lacks its file.",
                remedy="Call seqio.add_global_cache_dirs before the tasks are registered.",
            )
        self._known_folders.add(root)

    def _recorded_members(self) -> Members:
        for root in lookup.folders():
            with contextlib.suppress(storage.ForbiddenError):
                if members := self._own_among(self._records_in(root)):
                    return self._respelled(members, places.resolved)
        if self.on_host:
            return {}
        with contextlib.suppress(TransientError):
            found = format_1.family_members(lookup.folders(), self.name)
            return {
                label: {split: globs[split] for split in globs if split in self.source.globs}
                for label, globs in found
            }
        return {}

    def _own_among(self, by_project: dict[str, Members]) -> Members | None:
        if self._project() in by_project:
            return by_project[self._project()]
        fitting = {
            name: each for name, each in by_project.items() if self.on_host.keys() <= each.keys()
        }
        if any(each.keys() == self.on_host.keys() for each in fitting.values()):
            return None
        if len({frozenset(each) for each in fitting.values()}) > 1:
            raise TaskcacheError(
                f"This host cannot tell which tasks the TaskPerFile '{self.name}' has: the projects"
                f" {' and '.join(map(repr, fitting))} have cached other files under that name.",
                remedy=f"Set the environment variable {places.PROJECT_VARIABLE} to the right one.",
            )
        return next(iter(fitting.values()), None)

    def _records_in(self, root: str) -> dict[str, Members]:
        return {k: v for key in self._keys() for k, v in projects.members(root, key).items()}

    def _keys(self) -> list[Any]:
        """The name with the globs: as they are spelled, and without the project's folder."""
        folder = places.folder_of(self.defined_in)
        spelled, portable = {}, {}
        for split, globs in self.source.globs.items():
            spelled[split] = list(map(places.without_secret, globs))
            portable[split] = [places.shown(places.portable(glob, folder)) for glob in globs]
        forms = [portable] if spelled == portable else [spelled, portable]
        return [[self.name, globs] for globs in forms]

    def _project(self) -> str:
        globs = (glob for each in self.source.globs.values() for glob in each)
        return places.project_name(self.defined_in, globs)

    def _respelled(self, members: Members, respell: Any) -> Members:
        folder = places.folder_of(self.defined_in)
        return {
            label: {split: respell(path, folder) for split, path in by_split.items()}
            for label, by_split in members.items()
        }


@contextlib.contextmanager
def dropping_missing_members(drops: bool) -> Iterator[None]:
    """If `drops`, a family that is registered within this has only the members on this host."""
    token = _drops_missing.set(drops)
    try:
        yield
    finally:
        _drops_missing.reset(token)
