"""The steps that see a whole split, and so only the tool can run."""

import contextlib
import functools
import json
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError, suggestion
from tasks.preprocessors import chats, steps
from tasks.preprocessors.python_steps import python_values
from tasks.preprocessors.steps import Preprocessor, Trait, chunk_step, with_traits
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.preprocessors.word_runs import WordRuns

HASH = np.dtype([("high", "<u8"), ("low", "<u8")])


@chunk_step
@with_traits(Trait.NEEDS_BUILD | Trait.FILTERS)
@stable_name("deduplicate")
def deduplicate(chunk: Chunk, features: Sequence[str] | None = None) -> Chunk:
    """Keeps the first copy of each text in a split. On a chunk alone, it does so within that.

    `features` are those that must be equal: by default `inputs` and `targets`, or else all.
    """
    firsts = np.unique(hashes(chunk, features), return_index=True)[1]
    return chunk.take(np.sort(firsts))


def hashes(chunk: Chunk, features: Sequence[str] | str | None = None) -> np.ndarray:
    """A `HASH` of each example, equal where `deduplicate` takes two for copies."""
    present = chunks.features_of(chunk).schema.names
    usual = [name for name in ("inputs", "targets") if name in present]
    names = [features] if isinstance(features, str) else sorted(features or usual or present)
    for name in names:
        if name not in present:
            raise TaskcacheError(
                f"deduplicate asks for '{name}', but examples have"
                f" {present}.{suggestion(name, present)}"
            )
    digests = [_digests(chunk.column(name)) for name in names]
    if len(digests) > 1:
        digests = [list(map(xxhash.xxh3_128_digest, map(b"".join, zip(*digests, strict=True))))]
    return np.frombuffer(b"".join(digests[0]), HASH)


def _digests(column: pa.Array) -> list[bytes]:
    if column.type != chunks.TEXT:
        return [xxhash.xxh3_128_digest(repr(value).encode()) for value in column.to_pylist()]
    data, offsets = chunks.text_bytes(column)
    whole, bounds = data.data, offsets.tolist()
    return [xxhash.xxh3_128_digest(whole[a:b]) for a, b in zip(bounds, bounds[1:], strict=False)]


@chunk_step
@with_traits(Trait.NEEDS_BUILD | Trait.FILTERS)
@stable_name("decontaminate")
def _decontaminate(
    chunk: Chunk, tasks: Sequence[str], words: int, runs: WordRuns | None = None
) -> Chunk:
    """The tool gives `runs`: those of the tasks' texts."""
    is_clean = np.ones(chunk.num_rows, bool)
    columns = chunks.columns_of(chunks.features_of(chunk)) if chunk.num_rows else {}
    for name, column in columns.items():
        if chunks.shape_of(column.type)[1] == chunks.TEXT:
            assert runs is not None
            texts, bounds = chunks.flattened(column)
            if name in chats.JSON_PARTS and columns.keys() >= set(chats.PARTS):
                texts = pa.array(map(_strings_in, python_values(texts)), chunks.TEXT)
            is_clean &= chunks.count_per_row(runs.found_in(texts), bounds) == 0
        elif name in ("inputs", "targets") and _is_bare_ids(name, columns):
            raise TaskcacheError(f"decontaminate needs text, but '{name}' is token ids.")
    return chunk if is_clean.all() else chunk.filter(is_clean)


def _is_bare_ids(name: str, columns: dict[str, pa.Array]) -> bool:
    return chunks.is_tokens(columns[name].type) and name + PRETOKENIZED not in columns


def _strings_in(value: Any) -> str:
    """Those of some JSON, or of JSON within it, since an escaped line end would join two words."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict | list):
        return " ".join(map(_strings_in, value.values() if isinstance(value, dict) else value))
    return str(value).encode(errors="replace").decode()


@steps.makes(_decontaminate)
def decontaminate(tasks: Sequence[Any], words: int = 13) -> Preprocessor:
    """A step that drops the examples which share a run of words with any split of some tasks.

    Args:
        tasks: registered tasks or mixtures, or their names.
        words: the length of a run. A shorter evaluation text matches whole, from 8 words on.
    """
    names = (
        [getattr(task, "name", task) for task in tasks] if isinstance(tasks, list | tuple) else []
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise TaskcacheError(f"decontaminate takes a list of tasks' names, but got {tasks!r:.80}.")
    if not isinstance(words, numbers.Integral) or words < 1:
        raise TaskcacheError(f"decontaminate: words must be a whole number, 1 or more: {words!r}.")
    return functools.partial(_decontaminate, tasks=sorted(set(names)), words=int(words))


def deduplicates(step: Preprocessor) -> bool:
    """Whether the step is `deduplicate`."""
    return steps.function_and_keywords(step)[0] is deduplicate


def decontaminates(step: Preprocessor) -> bool:
    """Whether `decontaminate` made the step."""
    return steps.maker_of(step) is decontaminate
