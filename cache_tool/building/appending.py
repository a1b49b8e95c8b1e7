"""Decides whether a stale build needs only the added files, and guards against missing ones."""

import dataclasses

import seqio

from cache_tool.building import sample, units
from cache_tool.building.damage import damage
from cache_tool.building.inspection import Inspection
from tasks.cache.build import Build
from tasks.core.splits import is_training
from tasks.errors import TaskcacheError
from tasks.migrations import format_1_fingerprint
from tasks.migrations.format_1 import Format1Build
from tasks.preprocessors import steps
from tasks.reading.shelf import Shelf
from tasks.sources.base import FileSource
from tasks.sources.files import File
from tasks.sources.provider import Provider
from tasks.staleness.source_files import Difference


@dataclasses.dataclass(frozen=True)
class Append:
    """A build to add to. A split that `added` does not name is built anew."""

    base: Build
    added: dict[str, list[File]]


def plan(inspection: Inspection, shelf: Shelf, max_shards: int) -> Append | None:
    """An append, if a full rebuild would give the files of some build the same examples."""
    if not _reads_each_file_alone(inspection):
        return None
    for build in shelf.by_project.get(inspection.here.project) or shelf.builds:
        if isinstance(build, Format1Build) or damage(build, reads_files=False):
            continue
        shards = max(len(each.shard_bytes) for each in build.manifest.splits.values())
        if not 0 < max_shards <= shards and (append := _append_to(build, inspection)):
            return append
    return None


def check_none_missing(inspection: Inspection, builds: list[Build]) -> None:
    """Raises if one of the builds has files that the task's unchanged globs no longer find."""
    here = inspection.here
    for build in builds:
        for split in sorted(set(build.splits) & set(here.task.splits)):
            if here.listing(split).files and (missing := _missing(inspection, build, split)):
                total = len(build.manifest.fingerprint["files"][split])
                raise TaskcacheError(
                    f"This host lacks {len(missing):,} of the {total:,} files that the cache was"
                    f" built from, such as '{missing[0]}'. The cache is left as it is.",
                    remedy="Run the tool where all the files are. If they were withdrawn on"
                    " purpose, add --allow_missing_files.",
                    task=here.task.name,
                    split=split,
                )


def shares_a_file(inspection: Inspection, build: Build) -> bool:
    """Whether some file of the build is one of the task's on this host."""
    here, recorded = inspection.here, build.manifest.fingerprint
    splits = set(build.splits) & set(here.task.splits)
    return any(here.difference(recorded, split, inspection.hashes).kept for split in splits)


def _missing(inspection: Inspection, build: Build, split: str) -> list[str]:
    here, recorded = inspection.here, build.manifest.fingerprint
    if isinstance(build, Format1Build):
        has_same_globs = format_1_fingerprint.has_same_globs(here.task.source, recorded, split)
    else:
        has_same_globs = here.has_same_globs(recorded, split)
    if not (has_same_globs and recorded["globs"][split]):
        return []
    difference = here.difference(recorded, split, inspection.hashes)
    added = difference.added if difference.missing else []
    renamed = {inspection.hashes.content(file)[1] for file in added}
    return [path for path, _, whole, _ in difference.missing if whole not in renamed]


def _reads_each_file_alone(inspection: Inspection) -> bool:
    source = inspection.task.source
    if isinstance(source, Provider):  # Its hook and its settings get the list of all files.
        return not source.has_init_hook and "file_list" not in inspection.here.definition.attributes
    return isinstance(source, FileSource | seqio.FileDataSource)


def _append_to(build: Build, inspection: Inspection) -> Append | None:
    here, recorded = inspection.here, build.manifest.fingerprint
    if inspection.seed not in (None, build.manifest.seed) or here.definition_change(build.manifest):
        return None
    hashes = inspection.hashes
    differences = {split: here.difference(recorded, split, hashes) for split in build.splits}
    if not any(each.added for each in differences.values()):
        return None
    if any(each.changed or each.missing or each.is_reordered for each in differences.values()):
        return None
    if here.input_change(recorded, hashes, thorough=True) or damage(build):
        return None
    if inspection.evaluation_change(build):
        return None
    are_last = {
        split: here.listing(split).files[: len(each.kept)] == each.kept
        for split, each in differences.items()
    }
    # A unit's seed follows its number, which is its file's if no file is cut.
    keeps_seeds = units.are_whole_files(here.task) and all(are_last.values())
    if not _gives_the_same_examples(build, inspection, differences, keeps_seeds):
        return None
    # Other splits than training ones keep the order of their files.
    kept = (split for split in differences if is_training(split) or are_last[split])
    return Append(build, {split: differences[split].added for split in kept})


def _gives_the_same_examples(
    build: Build, inspection: Inspection, differences: dict[str, Difference], keeps_seeds: bool
) -> bool:
    task, seed = inspection.task, build.manifest.seed
    if not keeps_seeds and any(map(steps.takes_seed, task.steps_before_cache)):
        return False
    if not sample.is_needed(task):
        return True
    recorded = build.manifest.fingerprint["sample"]
    if recorded is None or build.manifest.fingerprint["keeps_state"]:
        return False
    old_files = {split: each.kept for split, each in differences.items()}
    today = inspection.sample_of(old_files, seed)
    if today != recorded and task.version is None:
        return False
    return keeps_seeds or inspection.sample_of(old_files, seed + 1) == today
