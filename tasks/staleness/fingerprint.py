"""Says whether a build is what a task would give today, by the fingerprint in its manifest.

A fingerprint holds:

    definition      see `definition`
    files, globs    by split; `spelled_globs` has the globs with the project's folder left in
    inputs          what else the user's code read
    sample          the hash of a few examples, by which the tool checks the rest
    keeps_state     whether the steps kept anything from example to example
    text_hash       with a Python map, see `definition.text_hash`
    evaluations     if it is decontaminated, see `evaluations`; `word_runs` hashes their text
"""

import dataclasses
import functools
import itertools
from typing import Any

import seqio

from tasks.bridge.descriptions import TaskDescription
from tasks.cache.manifest import Manifest
from tasks.errors import without_secrets
from tasks.sources import files
from tasks.staleness import definition, evaluations, inputs, places, source_files
from tasks.staleness.file_hashes import FileHashes
from tasks.staleness.source_files import Difference, Listing

Fingerprint = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a host can tell of a build."""

    change: str | None  # Why it is stale, if it is.
    saw_all_files: bool = False
    lacking: int = 0  # How many recorded files this host lacks, if it has some others.


class TaskOnHost:
    """A task with the files that this host has. Each part is worked out once, when it is needed."""

    def __init__(self, task: TaskDescription, thorough: bool) -> None:
        """`thorough` is for the tool. A reader ignores the environment and what is not there."""
        self.task = task
        self.thorough = thorough
        self._listings: dict[str, Listing] = {}

    @functools.cached_property
    def definition(self) -> definition.Definition:
        """The part that reads no data."""
        return definition.take(self.task)

    @functools.cached_property
    def project(self) -> str:
        """The name of the project that defines the task."""
        source = self.task.source
        # A TFDS source has no globs, and may have to be opened to tell its splits.
        splits = () if isinstance(source, seqio.TfdsDataSource) else source.splits
        globs = (glob for split in splits for glob in source_files.globs_of(source, split))
        return places.project_name(self.task.defined_in, globs)

    def globs(self, split: str) -> list[str]:
        """A split's globs, as a fingerprint holds them."""
        given = source_files.globs_of(self.task.source, split)
        return [self.portable(glob) for glob in given]

    def spelled_globs(self, split: str) -> list[str]:
        """The same with their folders, for an absolute glob whose project has moved without it."""
        return list(map(places.without_secret, source_files.globs_of(self.task.source, split)))

    def has_same_globs(self, recorded: Fingerprint, split: str) -> bool:
        """Whether a split's globs are those of the record."""
        is_same = recorded["globs"][split] == self.globs(split)
        return is_same or recorded["spelled_globs"][split] == self.spelled_globs(split)

    def portable(self, path: str) -> str:
        """A source's path or glob, as a fingerprint holds it."""
        return places.shown(places.portable(path, self.definition.folder))

    def listing(self, split: str) -> Listing:
        """The split's files on this host."""
        if split not in self._listings:
            self._listings[split] = source_files.listing(self.task.source, split, self.thorough)
        return self._listings[split]

    def difference(self, recorded: Fingerprint, split: str, hashes: FileHashes) -> Difference:
        """How the split's files differ from the record."""
        return source_files.compare(self.listing(split).files, recorded["files"][split], hashes)

    def definition_change(self, manifest: Manifest) -> str | None:
        """The first way in which the definition differs from that of a build."""
        recorded = manifest.fingerprint
        changes = definition.changes(
            recorded["definition"], self.definition.record, manifest.features
        )
        if change := next(changes, None):
            return change
        if self.thorough or not isinstance(self.task.source, seqio.TfdsDataSource):
            old, new = sorted(recorded["files"]), sorted(self.task.splits)
            return f"the splits were {old}, and are now {new}" if old != new else None
        return None

    def input_change(self, recorded: Fingerprint, hashes: FileHashes, thorough: bool) -> str | None:
        """The first way in which what the steps read differs from the record."""
        of_steps = inputs.changes(recorded["inputs"], self.definition.folder, hashes, thorough)
        of_evaluations = evaluations.changes(recorded.get("evaluations", {}), hashes)
        return next(itertools.chain(of_steps, of_evaluations), None)

    def judge(self, manifest: Manifest, hashes: FileHashes) -> Verdict:
        """Compares all but the sample, cheapest first."""
        if change := self.definition_change(manifest):
            return Verdict(change)
        recorded = manifest.fingerprint
        saw_all, lacking = True, 0
        for split, entries in recorded["files"].items():
            if not entries and not recorded["globs"][split]:
                continue  # A function, or a TFDS dataset that the build itself downloaded.
            difference = self.difference(recorded, split, hashes)
            is_whole = self.listing(split).is_whole and not difference.missing
            if change := described(split, difference):
                return Verdict(change)
            if not is_whole and not self.has_same_globs(recorded, split):
                old, new = recorded["globs"][split], self.globs(split)
                return Verdict(f"the files of '{split}' were {old}, and are now {new}")
            saw_all &= is_whole
            lacking += len(difference.missing) if difference.kept else 0
        change = self.input_change(recorded, hashes, self.thorough and saw_all)
        return Verdict(change, saw_all, lacking)


def described(split: str, difference: Difference) -> str | None:
    """The first change among a split's files. A missing one is none."""
    if difference.changed:
        return f"the file {without_secrets(difference.changed[0].path)} has changed"
    if difference.added:
        name = files.name_of(difference.added[0].path)
        return f"the files of '{split}' have changed: '{name}' is new"
    return f"the files of '{split}' are in another order" if difference.is_reordered else None
