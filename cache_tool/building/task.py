"""Builds one task from its splits, and commits the build."""

import dataclasses
import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from cache_tool.building import appending, choices, decontaminating, hashing, units
from cache_tool.building.appending import Append
from cache_tool.building.damage import damage
from cache_tool.building.failures import locating_errors
from cache_tool.building.inspection import Inspection
from cache_tool.building.jobs import Stage
from cache_tool.building.observing import Observations
from cache_tool.building.recording import Recorder, changed_meanwhile
from cache_tool.building.split import FinishedSplit, Options, SplitBuild
from cache_tool.building.workspace import UNFINISHED, Workspace
from tasks.cache import layout, stats, storage
from tasks.cache.build import Build
from tasks.cache.manifest import Manifest, id_of
from tasks.errors import TaskcacheError
from tasks.migrations.format_1 import UNKNOWN_PROJECT
from tasks.preprocessors import python_steps
from tasks.reading.shelf import Shelf
from tasks.sources import files as file_access
from tasks.sources.base import FileSource
from tasks.sources.files import File
from tasks.staleness import definition, evaluations, fingerprint, source_files


class TaskBuild:
    """Made before anything is built, so that a bad glob in the last task does not wait."""

    def __init__(self, inspection: Inspection, options: Options, append: Append | None) -> None:
        self.task = task = inspection.task
        self.append = append
        self._inspection = inspection
        self._options = options
        splits = sorted(map(str, task.splits))
        layout.check_names(task.name, splits)
        # One listing serves both the fingerprint and the units.
        self._files: dict[str, list[File]] = {}
        self._units: dict[str, list[units.Unit]] = {}
        for split in splits:
            with locating_errors(task.name, split):
                self._files[split] = found = self._listed(split)
                added = append.added.get(split) if append else None
                if added is None:
                    self._units[split] = units.cut(task, split, found if self._is_ours else None)
                else:
                    first = len(found) - len(added)
                    self._units[split] = units.cut(task, split, added, first) if added else []
        with inspection.observer.watching():
            choices.check_all_made(task)
        here = inspection.here
        self._fingerprint: dict[str, Any] = {
            "definition": here.definition.record,
            "globs": {split: here.globs(split) for split in splits},
            "spelled_globs": {split: here.spelled_globs(split) for split in splits},
        }
        if any(map(python_steps.is_map, task.steps_before_cache)):
            self._fingerprint["text_hash"] = definition.text_hash(task)
        if inspection.word_runs:
            self._fingerprint["evaluations"] = evaluations.take(task, inspection.hashes)
            self._fingerprint["word_runs"] = decontaminating.hash_of(inspection.word_runs)
        self.notes: list[str] = []  # For the user, once it is built.

    def stages(self, workspace: Workspace) -> Generator[Stage, None, None]:
        """The workspace's lock must be held. `commit` comes after the last stage."""
        here, hashes = self._inspection.here, self._inspection.hashes
        all_files = [file for found in self._files.values() for file in found]
        # Before any is read, so that a change at any time after that shows.
        yield from hashing.stages(all_files, hashes, workspace.folder)
        self._fingerprint["files"] = {
            split: [[here.portable(file.path), *hashes.content(file)] for file in found]
            for split, found in self._files.items()
        }
        self._recorder = Recorder(self._inspection, self._files)
        # Runs hold paths, so work that was moved with its cache folder is not resumed.
        base = self.append and self.append.base.id
        recipe = [workspace.folder, dataclasses.asdict(self._options), base, self._fingerprint]
        workspace.open(recipe if all(self._files.values()) else None)
        self._splits = self._split_builds(workspace)
        if self._recorder.first_change(self._observations()):  # Since the build was interrupted.
            workspace.clear()
            workspace.open(recipe)
            self._splits = self._split_builds(workspace)
        yield from side_by_side(split.stages() for split in self._splits.values())

    def commit(self, workspace: Workspace) -> Build:
        """Makes the build the project's latest, if nothing changed while it was made."""
        self._check_files_unchanged()
        if not definition.can_undo_a_run(self.task):
            choices.check_all_made(self.task, is_last_run=True)
        splits = {split: each.result() for split, each in self._splits.items()}
        content = self._manifest(splits).to_json()
        build = Build(workspace.root, self.task.name, id_of(content))
        workspace.mark(UNFINISHED, layout.BUILDS, build.id)
        for split, written in splits.items():
            counts = _character_counts(build, split) | written.stats
            workspace.write(build.path(layout.info_name(split)), storage.json_bytes(written.info))
            workspace.write(build.path(layout.stats_name(split)), storage.json_bytes(counts))
        workspace.write(build.path(layout.MANIFEST), storage.json_bytes(content))
        build.check_files()
        shelf = Shelf(workspace.root, self.task.name)
        project = self._inspection.here.project
        earlier = [*self._unclaimed_own(shelf), *shelf.histories.get(project, [])]
        workspace.put_last_in_history(project, build.id, earlier)
        for each in self._splits.values():
            for file, count in sorted(each.skipped.items())[:10]:
                rows = "row" if count == 1 else "rows"
                self.notes.append(f"skipped {count:,} bad {rows} in {file}")
        return build

    def _manifest(self, splits: dict[str, FinishedSplit]) -> Manifest:
        seed = self._options.seed
        features = sorted({name for each in splits.values() for name in each.info["features"]})
        earlier = self.append.base.manifest.fingerprint["inputs"] if self.append else {}
        recorded = self._fingerprint | self._recorder.finish(self._observations(), seed, earlier)
        # A feature that only later steps make has no bearing on the cache.
        declared = recorded["definition"]["features"]
        cached = {name: declared[name] for name in declared if name in features}
        recorded["definition"] = {**recorded["definition"], "features": cached}
        manifests = {split: written.manifest for split, written in splits.items()}
        return Manifest(self.task.name, seed, features, recorded, manifests)

    def _observations(self) -> Observations:
        return [each for split in self._splits.values() for each in split.observations()]

    @property
    def _is_ours(self) -> bool:
        return isinstance(self.task.source, FileSource)

    def _listed(self, split: str) -> list[File]:
        listing, source = self._inspection.here.listing(split), self.task.source
        if not self._is_ours:
            return listing.files
        source.check_splits_are_apart()
        return listing.files if listing.is_whole else source.find_files(split)  # That says why.

    def _split_builds(self, workspace: Workspace) -> dict[str, SplitBuild]:
        portable = self._inspection.here.portable
        word_runs = None
        if self._inspection.word_runs:
            content = decontaminating.to_bytes(self._inspection.word_runs)
            word_runs = os.path.join(workspace.folder, f"word-runs-{id_of(self._fingerprint)}.npz")
            workspace.write(word_runs, content)
        builds = {}
        for split, cut in self._units.items():
            earlier = None
            if self.append and split in self.append.added:
                earlier = FinishedSplit.of(self.append.base, split)
            arguments = cut, self._options, workspace, portable, earlier, word_runs
            builds[split] = SplitBuild(self.task, split, *arguments)
        return builds

    def _check_files_unchanged(self) -> None:
        source = self.task.source
        for split, entries in self._fingerprint["files"].items():
            if self._is_ours:
                found = source.find_files(split)
            else:
                found = source_files.listing(source, split, thorough=True).files if entries else []
            difference = source_files.compare(found, entries, self._inspection.hashes)
            # Others' code lists the files for itself, and may have seen the new ones.
            if difference.added and self._is_ours and not source.runs_python:
                path = file_access.name_of(difference.added[0].path)
                self.notes.append(f"'{path}' arrived meanwhile. Run the command again to add it.")
                difference = dataclasses.replace(difference, added=[])
            gone = (f"the file {path} is gone" for path, *_ in difference.missing)
            if change := fingerprint.described(split, difference) or next(gone, None):
                raise changed_meanwhile(self.task.name, change)

    def _unclaimed_own(self, shelf: Shelf) -> list[str]:
        """A cache of format 1 is taken for the project's if it was made of one of its files."""
        unclaimed = shelf.by_project.get(UNKNOWN_PROJECT, [])
        readable = (build for build in unclaimed if not damage(build, reads_files=False))
        return [build.id for build in readable if appending.shares_a_file(self._inspection, build)]


def _character_counts(build: Build, split: str) -> dict[str, int]:
    """Those that an equal build has been given, on which another project may count."""
    try:
        counts = storage.read_json(build.path(layout.stats_name(split)))
    except TaskcacheError:
        return {}
    return {key: count for key, count in counts.items() if key.endswith(stats.CHARS)}


def side_by_side(builds: Iterable[Iterator[Stage]]) -> Iterator[Stage]:
    """Joins the first stages of several builds into one, then the second stages, and so on."""
    builds = list(builds)
    while stages := [stage for build in builds if (stage := next(build, None))]:
        yield Stage(stages[0].name, [job for stage in stages for job in stage.jobs])
