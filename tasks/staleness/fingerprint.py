"""Records what makes a task's cache, and says how a task now differs from that record."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import seqio
import tensorflow as tf

from tasks.bridge import seqio_private
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.preprocessors import steps
from tasks.sources import files
from tasks.sources.base import FileSource
from tasks.sources.files import File
from tasks.sources.tfds import Tfds
from tasks.staleness.digest import Digester
from tasks.staleness.file_hashes import FileHashes

Fingerprint = dict[str, Any]

# The parts that have a vocabulary with special_tokens="match". Release 0.1.0 did not record them.
MATCHING = "matching_special_tokens"
HOLDOUT_KEY = "holdout_key"  # Nor this.


def take(task: TaskDescription, hashes: FileHashes) -> Fingerprint:
    """The fingerprint of a task as it is now. It reads every file that `hashes` does not know."""
    definition, named = _definition(task)
    by_split = {split: _source_files(task.source, split, thorough=True) for split in task.splits}
    return {
        **definition,
        "files": {
            split: [hashes.entry(file) for file in found or ()] for split, found in by_split.items()
        },
        "globs": {split: _portable_globs(task.source, split) for split in task.splits},
        "named_files": [hashes.entry(file) for file in _existing(named)],
        "family": task.family,
    }


def without_outputs(
    fingerprint: Fingerprint, task: TaskDescription, features: Iterable[str], hashes: FileHashes
) -> Fingerprint:
    """The fingerprint without what a finished build shows to be no input of the cache.

    That is a feature that only later steps make, and a file that the steps write to.
    """
    named = (
        [hashes.entry(file) for file in _existing(_definition(task)[1])]
        if fingerprint["named_files"]
        else []
    )
    return {
        **fingerprint,
        "features": {
            name: value for name, value in fingerprint["features"].items() if name in features
        },
        "named_files": [entry for entry in fingerprint["named_files"] if entry in named],
    }


def changes(
    task: TaskDescription,
    recorded: Fingerprint,
    cached_features: Iterable[str],
    hashes: FileHashes,
    thorough: bool,
) -> Iterator[str]:
    """Each way in which the task differs from the one that was cached, cheapest first.

    Args:
        task: the task as it is defined now.
        recorded: the manifest's fingerprint.
        cached_features: every feature in the cache.
        hashes: decides how much of the source files is read.
        thorough: whether to open a TFDS dataset, which may use the network, to see its files.
    """
    now, named = _definition(task)
    if _differ(now["source"], recorded["source"]):
        yield "the source's settings or code have changed"
    old_names, new_names = ([name for name, _ in side["steps"]] for side in (recorded, now))
    if len(old_names) != len(new_names):
        yield f"the steps before the cache were {old_names}, and are now {new_names}"
    for (old_name, old), (name, new) in zip(recorded["steps"], now["steps"], strict=False):
        if _differ(old, new):
            yield f"the step '{old_name}' " + (
                "has changed" if name == old_name else f"is now '{name}'"
            )
    for name in cached_features:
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
    # A TFDS source may have to be opened to tell its splits.
    if thorough or not isinstance(task.source, seqio.TfdsDataSource):
        if sorted(task.splits) != sorted(recorded["files"]):
            yield f"the splits were {sorted(recorded['files'])}, and are now {sorted(task.splits)}"
            return
        if change := changed_files(task, recorded, hashes, thorough):
            yield change
    for name, group in itertools.groupby(
        _existing(named), key=lambda file: os.path.basename(file.path)
    ):
        entries = [entry for entry in recorded["named_files"] if entry[0] == name]
        found = list(group)
        if any(
            all(hashes.differs(file, entry) for file in found) for entry in entries[: len(found)]
        ):
            yield f"the file {found[0].path} has changed"


def changed_files(
    task: TaskDescription, recorded: Fingerprint, hashes: FileHashes, thorough: bool = True
) -> str | None:
    """The first way in which the source's files differ from the record, if any."""
    for split, entries in recorded["files"].items():
        for change in _file_changes(
            task.source, split, entries, recorded["globs"][split], hashes, thorough
        ):
            return change
    return None


def of_definition(task: TaskDescription) -> Fingerprint:
    """The part of the fingerprint that reads no data."""
    return _definition(task)[0]


def _differ(old: str | None, new: str | None) -> bool:
    """Code without source has no hash, and cannot be compared."""
    return old is not None and new is not None and old != new


def _definition(task: TaskDescription) -> tuple[Fingerprint, set[str]]:
    """The part of the fingerprint that reads no data, and the strings in it that may name files."""
    paths: set[str] = set()

    matching: set[str] = set()

    def digest(value: Any, part: str) -> str | None:
        digester = Digester()
        result = digester.digest(value)
        paths.update(digester.paths)
        if digester.matches_special_tokens:
            matching.add(part)
        return result

    before = list(task.steps_before_cache)
    if task.has_own_steps_before_cache:
        before = [type(task.original), *before]
    uses_eos = any(map(_may_append_eos, before))
    definition = {
        "source": digest(task.source, "the source"),
        "steps": [
            [seqio.utils.function_name(step) or type(step).__name__, digest(step, "a step")]
            for step in before
        ],
        "features": {
            name: [digest(feature.vocabulary, f"'{name}'"), uses_eos and feature.add_eos]
            for name, feature in task.output_features.items()
        },
    }
    key = task.source.holdout_key if isinstance(task.source, FileSource) else None
    key = [key] if isinstance(key, str) else sorted(key or ())
    return {**definition, MATCHING: sorted(matching), HOLDOUT_KEY: key}, paths


def _may_append_eos(step: steps.Preprocessor) -> bool:
    function, keywords = steps.function_and_keywords(step)
    if steps.is_tokenizer(step) and function is not seqio.preprocessors.tokenize_and_append_eos:
        return bool(keywords.get("with_eos"))
    return seqio.utils.add_kwargs_to_transform(step, output_features={}) is not step


def _existing(paths: Iterable[str]) -> list[File]:
    found = {
        os.path.abspath(path)
        for path in paths
        if "\0" not in path and os.path.isfile(path) and not path.endswith(".py")
    }
    return [
        file
        for path in sorted(found, key=lambda path: (os.path.basename(path), path))
        for file in files.find([path])
    ]


def _globs(source: seqio.DataSource, split: str) -> list[str] | None:
    return (
        source.globs_of(split)
        if isinstance(source, FileSource)
        else seqio_private.file_patterns(source, split)
    )


def _portable_globs(source: seqio.DataSource, split: str) -> list[str]:
    """The globs without the folders that moving a project changes."""
    return [
        os.path.basename(glob) if os.path.isabs(glob) else glob
        for glob in _globs(source, split) or ()
    ]


def _source_files(source: seqio.DataSource, split: str, thorough: bool) -> list[File] | None:
    """None if the source has no files that we can see, as on a training host."""
    try:
        if isinstance(source, seqio.TfdsDataSource) and thorough:
            return files.find([str(part.filename) for part in source.tfds_dataset.files(split)])
        if isinstance(source, Tfds):
            return files.find(source.stored_files(split)) or None
        globs = (
            source.data_globs(split) if isinstance(source, FileSource) else _globs(source, split)
        )
        if globs is None and not isinstance(
            source, seqio.TfdsDataSource | seqio.FunctionDataSource
        ):
            globs = [
                str(shard) for shard in source.list_shards(split) if os.path.isfile(str(shard))
            ]
        found = [file for glob in globs or () for file in _matches(glob)]
        return files.distinct(found) or None
    except (ValueError, OSError, KeyError, tf.errors.OpError):
        return None


def _matches(glob: str) -> list[File]:
    try:
        return files.find([glob])
    except files.NoFilesError:
        return []


def _file_changes(
    source: seqio.DataSource,
    split: str,
    entries: list[Any],
    globs: list[str],
    hashes: FileHashes,
    thorough: bool,
) -> Iterator[str]:
    found = _source_files(source, split, thorough)
    if found is None:
        now = _portable_globs(source, split)
        # One may be absolute where the other is relative, so compare their common end.
        if len(now) != len(globs) or any(
            not (a.endswith(b) or b.endswith(a)) for a, b in zip(now, globs, strict=True)
        ):
            yield f"the files of '{split}' were {globs}, and are now {now}"
        return
    if not entries and isinstance(source, seqio.TfdsDataSource):
        return  # The build itself downloaded them.
    names, old_names = (
        [os.path.basename(file.path) for file in found],
        [entry[0] for entry in entries],
    )
    if names != old_names:
        added, gone = sorted(set(names) - set(old_names)), sorted(set(old_names) - set(names))
        detail = (
            f"'{added[0]}' is new"
            if added
            else f"'{gone[0]}' is gone"
            if gone
            else "their number or order differs"
        )
        yield f"the files of '{split}' have changed: {detail}"
        return
    for file, entry in zip(found, entries, strict=True):
        if hashes.differs(file, entry):
            yield f"the file {file.path} has changed"
