"""All that one cache folder holds of a task, and which of it is a given project's."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from tasks.cache import layout, manifest, projects, storage
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.errors import TaskcacheError, TransientError
from tasks.migrations import format_1, format_1_fingerprint
from tasks.migrations.format_1 import UNKNOWN_PROJECT, Format1Build
from tasks.staleness.file_hashes import FileHashes
from tasks.staleness.fingerprint import TaskOnHost, Verdict


@dataclasses.dataclass(frozen=True)
class Match:
    """A build that is not stale, and a project that has it."""

    project: str
    build: Build
    verdict: Verdict


class Shelf:
    """Lists the task's folder when it is constructed, and reads the rest as it is needed."""

    def __init__(self, root: str, task: str) -> None:
        self.root = root
        self.task = task
        self.folder = layout.task_folder(root, task)
        self.sizes = storage.sizes_in(self.folder)
        self.names = set(self.sizes)

    @functools.cached_property
    def histories(self) -> dict[str, list[str]]:
        """As `projects.histories`."""
        return projects.histories(self.folder) if layout.PROJECTS in self.names else {}

    @functools.cached_property
    def view(self) -> dict[str, Any] | None:
        """The record of the files that stock seqio reads. Format 1 has its manifest there."""
        if layout.VIEW not in self.names:
            return None
        path = os.path.join(self.folder, layout.VIEW)
        record = storage.read_json(path)
        manifest.check_format(record, path)
        return record

    @property
    def viewed_build(self) -> str | None:
        """The id of the build that stock seqio reads."""
        if layout.COMPLETED not in self.names or self.view is None:
            return None
        return self.format_1.id if self.format_1 else self.view.get("build")

    @functools.cached_property
    def format_1(self) -> Format1Build | None:
        """A cache of release 0.1.0 that no view has replaced."""
        if layout.COMPLETED not in self.names or not format_1.has_index_among(self.names):
            return None
        try:
            if not self.view or self.view["format"] != 1:
                return None
        except (manifest.NewerFormatError, TransientError):
            raise
        except TaskcacheError:
            return None  # `written_by_seqio` says what is wrong.
        return format_1.in_place(self.root, self.task, self.view)

    @functools.cached_property
    def by_project(self) -> dict[str, list[Build]]:
        """Each project's builds, with the one that it last asked for first."""
        builds: dict[str, Build] = {}
        folder = os.path.join(self.folder, layout.BUILDS)
        for id in storage.sizes_in(folder) if self.histories else ():
            kind = Format1Build if id.startswith(format_1.ID_START) else Build
            builds[id] = kind(self.root, self.task, id)
        if self.format_1:
            builds[self.format_1.id] = self.format_1
        listed = {id for history in self.histories.values() for id in history}
        unclaimed = [id for id in builds if id.startswith(format_1.ID_START) and id not in listed]
        histories = {UNKNOWN_PROJECT: unclaimed, **self.histories}
        found = {
            project: [builds[id] for id in reversed(history) if id in builds]
            for project, history in histories.items()
        }
        return {project: history for project, history in found.items() if history}

    @property
    def builds(self) -> list[Build]:
        """Every project's."""
        return list(dict.fromkeys(build for each in self.by_project.values() for build in each))

    def written_by_seqio(self) -> Cache | None:
        """A cache of stock seqio's, if there is no build."""
        if self.by_project or layout.COMPLETED not in self.names:
            return None
        # Our COMPLETED names a file of ours, so that its loss cannot pass for a cache of seqio's.
        if layout.VIEW.encode() in storage.read(os.path.join(self.folder, layout.COMPLETED)):
            lost = layout.BUILDS if self.view else layout.VIEW
            raise Cache(self.root, self.task).damaged(os.path.join(self.folder, lost), "is missing")
        return Cache(self.root, self.task)

    def nearest(self, project: str) -> Build | None:
        """The build that says best why none matches."""
        return next(iter(self.by_project.get(project) or self.builds), None)

    def matches(self, project: str, judge: Callable[[Build], Verdict]) -> list[Match]:
        """The builds that may be the project's. More than one means that this host cannot tell."""
        if own := next(self._fresh(project, judge), None):
            return [own]
        others = (next(self._fresh(other, judge), None) for other in self.by_project)
        found = list({match.build.id: match for match in others if match}.values())
        # Another project's build is as good as one's own only if it is of the same files.
        certain = [match for match in found if match.verdict.saw_all_files]
        return certain if certain or project in self.by_project else found

    def _fresh(self, project: str, judge: Callable[[Build], Verdict]) -> Iterator[Match]:
        for build in self.by_project.get(project, ()):
            if (verdict := judge(build)).change is None:
                yield Match(project, build, verdict)


def judge(here: TaskOnHost, hashes: FileHashes, build: Build) -> Verdict:
    """What this host can tell of a build, without running any step."""
    if isinstance(build, Format1Build):
        return format_1_fingerprint.judge(here, build.manifest, hashes)
    return here.judge(build.manifest, hashes)


def definition_change(here: TaskOnHost, build: Build) -> str | None:
    """How the definition differs from a build's, whatever has become of the files."""
    if isinstance(build, Format1Build):
        return format_1_fingerprint.definition_change(here.task, build.manifest)
    return here.definition_change(build.manifest)


def ambiguous(task: str, matches: list[Match]) -> TaskcacheError:
    """The error for a host that cannot tell which build is its own."""
    listed = " and ".join(
        f"build {each.build.id} of the project '{each.project}'" for each in matches
    )
    return TaskcacheError(
        f"This host cannot tell which cache of '{task}' is its own: {listed} have its definition,"
        " and hold other examples.",
        remedy="Set the environment variable TASKCACHE_PROJECT to the name of the right project.",
    )
