"""Runs the steps on a split's first examples, which shows changes that no fingerprint can.

Such are the inside of an extension's object, an installed library, and a file opened in C.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from cache_tool.building import pass_one, units
from cache_tool.building.failures import locating_errors
from cache_tool.building.findings import Findings
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import encoding
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.preprocessors import steps
from tasks.sources.base import FileSource
from tasks.sources.files import File
from tasks.staleness import definition

# Manifests hold hashes of such samples, so these never change.
_EXAMPLES = 200
_FILES = 4


def is_needed(task: TaskDescription) -> bool:
    """Whether any code but ours makes the task's examples."""
    is_ours = isinstance(task.source, FileSource) and not task.source.runs_python
    are_known = not any(map(steps.runs_user_code, definition.steps_of(task)))
    return not (is_ours and are_known and _has_known_vocabularies(task))


def hashes(
    task: TaskDescription, files: Mapping[str, Sequence[File]], seeds: Sequence[int]
) -> list[str | None]:
    """The sample's hash for each seed, in runs that follow one another. None if it is empty."""
    with definition.leaving_no_state(task):
        return [_hash(task, files, seed) for seed in seeds]


def _hash(task: TaskDescription, files: Mapping[str, Sequence[File]], seed: int) -> str | None:
    remaining = units.chunk_steps(task)
    # Building a tokenizer takes seconds, and a known one is hashed whole.
    if pass_one.tokenizes_last(task) and _has_known_vocabularies(task):
        remaining = remaining[:-1]
    remaining = remaining.without_build_steps()
    digest, examples = hashlib.sha256(), 0
    for split in sorted(files):
        with locating_errors(task.name, split):
            if parts := list(_first_examples(task, split, files[split], seed)):
                chunk = remaining.on_chunk(chunks.concat(parts), seed)
                examples += chunk.num_rows
                if chunk.num_rows:
                    digest.update(chunks.text_bytes(encoding.records(chunk))[0].data)
    return digest.hexdigest()[:32] if examples else None


def _first_examples(
    task: TaskDescription, split: str, files: Sequence[File], seed: int
) -> Iterator[Chunk]:
    wanted = _EXAMPLES
    cut = units.cut(task, split, files[:_FILES])
    first = cut if isinstance(task.source, FileSource) else cut[:_FILES]
    numbered = (dataclasses.replace(unit, number=n) for n, unit in enumerate(first))
    readers = (units.read(task, split, unit, seed, Findings()) for unit in numbered)
    for _, chunk in itertools.chain.from_iterable(readers):
        yield steps.without_tags(chunk).slice(0, min(wanted, chunk.num_rows))
        wanted -= chunk.num_rows
        if wanted <= 0:
            return


def _has_known_vocabularies(task: TaskDescription) -> bool:
    kinds = (type(feature.vocabulary) for feature in task.output_features.values())
    return all(kind.__module__.startswith(("tasks.", "seqio.")) for kind in kinds)
