"""The tasks that a task is decontaminated against, and whether they are as a build found them."""

from collections.abc import Iterator, Sequence
from typing import Any

import seqio

from tasks.bridge.descriptions import TaskDescription, describe
from tasks.errors import TaskcacheError, suggestion, without_secrets
from tasks.preprocessors import cleaning, steps
from tasks.sources import files
from tasks.staleness import definition, source_files
from tasks.staleness.file_hashes import FileHashes

# By each name that a step was given, and then by task: its hash, and its files by split.
Record = dict[str, dict[str, dict[str, Any]]]


def names_in(task: TaskDescription) -> list[str]:
    """Those that its `decontaminate` steps were given."""
    own = filter(cleaning.decontaminates, task.steps_before_cache)
    return sorted({name for step in own for name in steps.function_and_keywords(step)[1]["tasks"]})


def tasks_named(names: Sequence[str]) -> list[TaskDescription]:
    """The tasks of these names, and those of the mixtures among them."""
    known = _registered_names()
    for name in names:
        if name not in known:
            raise TaskcacheError(
                f"decontaminate names '{name}', which is no registered task or"
                f" mixture.{suggestion(name, known)}"
            )
    found = (task for name in names for task in seqio.get_subtasks(seqio.get_mixture_or_task(name)))
    return sorted(set(map(describe, found)), key=lambda task: task.name)


def take(task: TaskDescription, hashes: FileHashes) -> Record:
    """For the tool, which has the files."""

    def entries(evaluation: TaskDescription, split: str) -> list[list[Any]]:
        found = source_files.listing(evaluation.source, split, thorough=True).files
        return [[files.name_of(file.path), *hashes.content(file)] for file in found]

    return {
        name: {
            each.name: {
                "hash": definition.text_hash(each),
                "files": {str(split): entries(each, str(split)) for split in each.splits},
            }
            for each in tasks_named([name])
        }
        for name in names_in(task)
    }


def changes(recorded: Record, hashes: FileHashes) -> Iterator[str]:
    """As far as this host has those tasks and their files."""
    for name in filter(_registered_names().__contains__, recorded):
        for task in tasks_named([name]):
            about = f"'{task.name}', which it is decontaminated against,"
            was = recorded[name].get(task.name)
            if was is None or was["hash"] != definition.text_hash(task):
                yield f"{about} has changed" if was else f"{about} is new"
                continue
            is_tfds = isinstance(task.source, seqio.TfdsDataSource)  # It would have to be opened.
            for split in was["files"] if is_tfds else map(str, task.splits):
                found = source_files.listing(task.source, split, thorough=False).files
                difference = source_files.compare(found, was["files"].get(split, []), hashes)
                for file in [*difference.changed, *difference.added]:
                    yield f"{about} has new data in {without_secrets(file.path)}"


def _registered_names() -> set[str]:
    return {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}
