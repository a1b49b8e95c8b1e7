"""Gives each `decontaminate` step the word runs of its evaluation tasks."""

import dataclasses
import functools
import hashlib
import io
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from cache_tool.building.failures import locating_errors
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import storage
from tasks.core import chunks
from tasks.errors import TaskcacheError
from tasks.preprocessors import cleaning, steps
from tasks.preprocessors.running import Steps
from tasks.preprocessors.word_runs import WordRuns
from tasks.reading.pipeline import texts_in_order
from tasks.reading.request import Request
from tasks.sources.chat import Chat
from tasks.staleness import definition, evaluations


def runs_of(task: TaskDescription) -> dict[int, WordRuns]:
    """By the step's place. This reads the evaluation tasks' sources."""
    found = {}
    for place, step in enumerate(task.steps_before_cache):
        if cleaning.decontaminates(step):
            given = steps.function_and_keywords(step)[1]
            others = evaluations.tasks_named(given["tasks"])
            if task in others:
                raise TaskcacheError(
                    "It is decontaminated against itself, which would drop all of it. Make a task"
                    " of the evaluation files alone.",
                    task=task.name,
                )
            texts = (column for other in others for column in _texts(other))
            found[place] = WordRuns.of(texts, given["words"])
    return found


def hash_of(runs: Mapping[int, WordRuns]) -> str:
    """It differs whenever the steps would drop something else."""
    return hashlib.sha256(b" ".join(each.hashes.tobytes() for each in runs.values())).hexdigest()


def to_bytes(runs: Mapping[int, WordRuns]) -> bytes:
    """The content of a file for `load`."""
    file = io.BytesIO()
    arrays = {f"{place} {k}": v for place, each in runs.items() for k, v in vars(each).items()}
    np.savez(file, allow_pickle=False, **arrays)
    return file.getvalue()


@functools.lru_cache(maxsize=1)
def load(path: str) -> dict[int, WordRuns]:
    """The file's name must stand for its content."""
    arrays = np.load(io.BytesIO(storage.read(path)), allow_pickle=False)
    return {
        int(n): WordRuns(int(arrays[f"{n} words"]), arrays[f"{n} hashes"], arrays[f"{n} starts"])
        for n in {key.split()[0] for key in arrays}
    }


def bound(some: Steps, runs: Mapping[int, WordRuns]) -> Steps:
    """A slice of the steps before the cache, ready to run."""
    ready = [
        functools.partial(step, runs=runs[place]) if place in runs else step
        for place, step in enumerate(some.steps, some.first_place)
    ]
    return dataclasses.replace(some, steps=ready)


def _texts(task: TaskDescription) -> Iterator[pa.Array]:
    """Each output feature as it reaches the tokenizer."""
    for split in map(str, task.splits):
        with locating_errors(task.name, split), definition.leaving_no_state(task):
            for chunk in texts_in_order(task, Request(split=split)):
                names = ["contents"] if isinstance(task.source, Chat) else task.output_features
                own = (chunk[name] for name in names if name in chunk.schema.names)
                texts = [each for each in own if chunks.shape_of(each.type)[1] == chunks.TEXT]
                if not texts:
                    raise TaskcacheError("It has no text to decontaminate against.")
                yield from (chunks.flattened(each)[0] for each in texts)
