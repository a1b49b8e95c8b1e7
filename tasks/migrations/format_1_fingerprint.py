"""Judges whether a cache of format 1 is stale, as release 0.1.0 did."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import seqio

from tasks.bridge.descriptions import TaskDescription
from tasks.cache.manifest import Manifest
from tasks.migrations.format_1_digest import Format1Digester
from tasks.sources import files
from tasks.sources.files import File
from tasks.staleness import definition, fingerprint, source_files
from tasks.staleness.file_hashes import FileHashes
from tasks.staleness.fingerprint import Fingerprint, TaskOnHost, Verdict

# The release recorded neither. The tool adds them once it has checked the cache.
MATCHING = "matching_special_tokens"  # The parts that have a vocabulary that matches them.
HOLDOUT_KEY = "holdout_key"


def judge(here: TaskOnHost, manifest: Manifest, hashes: FileHashes) -> Verdict:
    """As `TaskOnHost.judge`."""
    recorded = manifest.fingerprint
    now, named = of_definition(here.task)
    changes = itertools.chain(
        _definition_changes(now, manifest),
        _source_changes(here, recorded, hashes),
        _named_file_changes(named, recorded, hashes),
    )
    if change := next(changes, None):
        return Verdict(change)
    files_of = recorded["files"].items()
    return Verdict(None, all(here.listing(split).files for split, entries in files_of if entries))


def definition_change(task: TaskDescription, manifest: Manifest) -> str | None:
    """As `TaskOnHost.definition_change`."""
    return next(_definition_changes(of_definition(task)[0], manifest), None)


def of_definition(task: TaskDescription) -> tuple[Fingerprint, set[str]]:
    """The part of the fingerprint that reads no data, and the strings in it that may name files."""
    paths: set[str] = set()
    matching: set[str] = set()

    def digest(value: Any, part: str) -> str | None:
        digester = Format1Digester()
        result = digester.digest(value)
        paths.update(digester.paths)
        if digester.matches_special_tokens:
            matching.add(part)
        return result

    before = definition.steps_of(task)
    uses_eos = any(map(definition.may_append_eos, before))
    record = {
        "source": digest(task.source, "the source"),
        "steps": [[_name_of(step), digest(step, "a step")] for step in before],
        "features": {
            name: [digest(feature.vocabulary, f"'{name}'"), uses_eos and feature.add_eos]
            for name, feature in task.output_features.items()
        },
    }
    return {**record, MATCHING: sorted(matching), HOLDOUT_KEY: definition.holdout_key(task)}, paths


def has_same_globs(source: seqio.DataSource, recorded: Fingerprint, split: str) -> bool:
    """It recorded only the last part of an absolute glob, so this compares their common ends."""
    given = source_files.globs_of(source, split)
    now = [os.path.basename(glob) if os.path.isabs(glob) else glob for glob in given]
    old = recorded["globs"][split]
    pairs = zip(now, old, strict=False)
    return len(now) == len(old) and all(a.endswith(b) or b.endswith(a) for a, b in pairs)


def _definition_changes(now: Fingerprint, manifest: Manifest) -> Iterator[str]:
    recorded = manifest.fingerprint
    if _differ(now["source"], recorded["source"]):
        yield "the source's settings or code have changed"
    old_names, new_names = ([name for name, _ in side["steps"]] for side in (recorded, now))
    if len(old_names) != len(new_names):
        yield f"the steps before the cache were {old_names}, and are now {new_names}"
    for (old_name, old), (name, new) in zip(recorded["steps"], now["steps"], strict=False):
        if _differ(old, new):
            change = "has changed" if name == old_name else f"is now '{name}'"
            yield f"the step '{old_name}' {change}"
    for name in manifest.features:
        old, new = recorded["features"].get(name), now["features"].get(name)
        if (old is None) != (new is None):
            yield f"'{name}' is {'now' if new else 'no longer'} an output feature"
        elif old and _differ(old[0], new[0]):
            yield f"the vocabulary of '{name}' has changed"
        elif old and old[1] != new[1]:
            yield f"add_eos of '{name}' has changed"
    for part in sorted(set(now[MATCHING]) ^ set((now | recorded)[MATCHING])):
        yield f"special_tokens= of the vocabulary of {part} has changed"
    if now[HOLDOUT_KEY] != (now | recorded)[HOLDOUT_KEY]:
        yield "the source's holdout_key has changed"


def _differ(old: str | None, new: str | None) -> bool:
    """Code without source has no hash, and cannot be compared."""
    return old is not None and new is not None and old != new


def _source_changes(here: TaskOnHost, recorded: Fingerprint, hashes: FileHashes) -> Iterator[str]:
    task = here.task
    is_tfds = isinstance(task.source, seqio.TfdsDataSource)
    if is_tfds and not here.thorough:
        return  # It may have to be opened to tell its splits.
    if sorted(task.splits) != sorted(recorded["files"]):
        yield f"the splits were {sorted(recorded['files'])}, and are now {sorted(task.splits)}"
        return
    for split, entries in recorded["files"].items():
        if not here.listing(split).files:
            if not has_same_globs(task.source, recorded, split):
                old, new = recorded["globs"][split], here.globs(split)
                yield f"the files of '{split}' were {old}, and are now {new}"
        elif entries or not is_tfds:  # Else the build itself downloaded them.
            difference = here.difference(recorded, split, hashes)
            if change := fingerprint.described(split, difference):
                yield change
            for name, *_ in difference.missing:
                yield f"the files of '{split}' have changed: '{name}' is gone"


def _named_file_changes(
    named: set[str], recorded: Fingerprint, hashes: FileHashes
) -> Iterator[str]:
    by_name = itertools.groupby(_existing(named), key=lambda file: os.path.basename(file.path))
    for name, group in by_name:
        found = list(group)
        entries = [entry for entry in recorded["named_files"] if entry[0] == name][: len(found)]
        if any(all(hashes.differs(file, entry) for file in found) for entry in entries):
            yield f"the file {found[0].path} has changed"


def _existing(paths: Iterable[str]) -> list[File]:
    found = {os.path.abspath(path) for path in paths if files.is_data_file(path)}
    return list(map(files.local, sorted(found, key=lambda path: (os.path.basename(path), path))))


def _name_of(step: Any) -> str:
    return seqio.utils.function_name(step) or type(step).__name__
