"""The tool's check of a task's builds, which does all that a reader's leaves out."""

import dataclasses
import functools

from cache_tool.building import decontaminating, sample, upgrades
from cache_tool.building.damage import damage
from cache_tool.building.observing import Observer
from tasks.bridge.descriptions import TaskDescription
from tasks.cache.build import Build
from tasks.migrations.format_1 import Format1Build
from tasks.preprocessors.word_runs import WordRuns
from tasks.reading import shelf as shelves
from tasks.reading.shelf import Match, Shelf
from tasks.sources.files import File
from tasks.staleness.file_hashes import FileHashes
from tasks.staleness.fingerprint import TaskOnHost, Verdict


class Inspection:
    """Of one task. Its observer sees whatever the user's code reads on the way."""

    def __init__(
        self,
        task: TaskDescription,
        hashes: FileHashes,
        seed: int | None = None,
        drops_missing: bool = False,
    ) -> None:
        """A build must have `seed`, if given. `drops_missing` makes a missing file a change."""
        self.task = task
        self.hashes = hashes
        self.seed = seed
        self.drops_missing = drops_missing
        self.here = TaskOnHost(task, thorough=True)
        self.observer = Observer(task.name, hashes)
        with self.observer.watching():
            self.observer.packages = self.here.definition.packages
        self._verdicts: dict[tuple[str, str], Verdict] = {}
        self._sample = functools.cache(self._sample)  # type: ignore[method-assign]

    @functools.cached_property
    def word_runs(self) -> dict[int, WordRuns]:
        """As `decontaminating.runs_of`."""
        return decontaminating.runs_of(self.task)

    def evaluation_change(self, build: Build) -> str | None:
        """Whether the texts that it is decontaminated against differ, for whatever cause."""
        recorded = build.manifest.fingerprint.get("word_runs")
        if recorded and recorded != decontaminating.hash_of(self.word_runs):
            return "the texts that it is decontaminated against have changed"
        return None

    def match(self, shelf: Shelf) -> Match | None:
        """The build that is up to date."""
        matches = shelf.matches(self.here.project, self.judge)
        if len(matches) > 1 and not matches[0].verdict.saw_all_files:
            raise shelves.ambiguous(self.task.name, matches)
        return next(iter(matches), None)

    def judge(self, build: Build) -> Verdict:
        """Damage is a change too."""
        key = build.root, build.id
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(build)
        return self._verdicts[key]

    def sample_of(self, files: dict[str, list[File]], seed: int) -> str | None:
        """The hash of the sample that these files give today."""
        return self._sample(tuple((split, tuple(each)) for split, each in files.items()), seed)

    def _sample(self, files: tuple[tuple[str, tuple[File, ...]], ...], seed: int) -> str | None:
        with self.observer.watching():
            return sample.hashes(self.task, dict(files), [seed])[0]

    def _judge(self, build: Build) -> Verdict:
        if problem := damage(build, reads_files=False):
            return Verdict(problem)
        seed = build.manifest.seed
        if self.seed not in (None, seed):
            return Verdict(f"the seed was {seed}, and is now {self.seed}")
        verdict = shelves.judge(self.here, self.hashes, build)
        if verdict.lacking and self.drops_missing:
            return Verdict(f"{verdict.lacking:,} of its files are gone")
        change = verdict.change or damage(build) or self._hidden_change(build, verdict)
        return dataclasses.replace(verdict, change=change)

    def _hidden_change(self, build: Build, verdict: Verdict) -> str | None:
        if isinstance(build, Format1Build):
            return upgrades.reason_to_rebuild(self.task, build)
        if verdict.saw_all_files and (change := self.evaluation_change(build)):
            return change
        recorded = build.manifest.fingerprint["sample"]
        if not (recorded and verdict.saw_all_files) or self.task.version is not None:
            return None
        files = {split: self.here.listing(split).files for split in build.splits}
        if self.sample_of(files, build.manifest.seed) == recorded:
            return None
        return "the steps make other examples of the first rows than they did"


def lacks_sample_check(task: TaskDescription, build: Build) -> bool:
    """Whether the task has code that the tool cannot check by running it."""
    is_checked = build.manifest.fingerprint.get("sample") and task.version is None
    return sample.is_needed(task) and not is_checked
