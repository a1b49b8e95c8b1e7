"""Builds one task's cache from its splits, and commits it."""

import dataclasses
import json
import os
from collections.abc import Generator, Iterable, Iterator

from cache_tool.building import units
from cache_tool.building.failures import locating_errors
from cache_tool.building.split import Options, SplitBuild, Stage
from cache_tool.building.workspace import Workspace
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache import layout, storage
from tasks.defining import default_features
from tasks.errors import TaskcacheError
from tasks.preprocessors import steps
from tasks.reading.pipeline import Request, check_holdout_key, check_special_tokens
from tasks.staleness import fingerprint
from tasks.staleness.file_hashes import FileHashes

# Changes whenever units or temporary files do, so that no release resumes another's work.
_WORK_VERSION = 2


class TaskBuild:
    """Made before anything is built,
    so that a bad glob in the last task does not wait for the first.
    """

    def __init__(self, task: TaskDescription, options: Options, hashes: FileHashes) -> None:
        self.task, self._options, self._hashes = task, options, hashes
        splits = sorted(map(str, task.splits))
        layout.check_names(task.name, splits)
        self._units = {}
        for split in splits:
            with locating_errors(task.name, split):
                self._units[split] = units.cut(task, split)
        check_definition(task)
        self._fingerprint = fingerprint.take(task, hashes)
        self.skipped: dict[str, int] = {}

    def stages(self, workspace: Workspace) -> Generator[Stage, None, None]:
        """The last thing that it does is to commit. The workspace's lock must be held."""
        recorded = self._fingerprint
        is_known = None not in (recorded["source"], *(digest for _, digest in recorded["steps"]))
        is_known = is_known and all(recorded["files"].values())
        # Runs hold paths, so work that was moved with its cache folder is not resumed.
        recipe = [_WORK_VERSION, workspace.folder, dataclasses.asdict(self._options), recorded]
        workspace.open(json.loads(json.dumps(recipe)) if is_known else None)
        builds = {
            split: SplitBuild(
                self.task,
                split,
                cut,
                self._options,
                f"{workspace.folder}/split-{split}",
                workspace.output,
            )
            for split, cut in self._units.items()
        }
        yield from side_by_side(build.stages() for build in builds.values())

        features = sorted(
            {name for build in builds.values() for name in build.findings.features or ()}
        )
        if change := fingerprint.changed_files(self.task, recorded, self._hashes):
            raise TaskcacheError(
                f"{change} during the build. Run the command again.", task=self.task.name
            )
        splits = {split: build.manifest for split, build in builds.items()}
        settled = fingerprint.without_outputs(recorded, self.task, features, self._hashes)
        manifest = layout.Manifest(self.task.name, self._options.seed, features, settled, splits)
        storage.write_json(os.path.join(workspace.output, layout.MANIFEST), manifest.to_json())
        storage.write_json(os.path.join(workspace.output, layout.HASHES), self._hashes.used)
        workspace.commit(manifest)
        for build in builds.values():
            self.skipped |= build.findings.skipped


def check_definition(task: TaskDescription) -> None:
    """Raises for a choice that the user must make before the task is cached."""
    default_features.check_strings_were_chosen(task)
    check_holdout_key(task)
    if any(map(steps.is_tokenizer, task.steps_before_cache)):
        for split in map(str, task.splits):
            with locating_errors(task.name, split):
                check_special_tokens(task, Request(split=split))


def side_by_side(builds: Iterable[Iterator[Stage]]) -> Iterator[Stage]:
    """Joins the first stages of several builds into one, then the second stages, and so on."""
    builds = list(builds)
    while stages := [stage for build in builds if (stage := next(build, None))]:
        yield Stage(stages[0].name, [job for stage in stages for job in stage.jobs])
