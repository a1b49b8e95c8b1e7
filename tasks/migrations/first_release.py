"""Tells whether a cache of release 0.1.0 holds other examples than a build would give today.

Readers open such a cache as it is. The tool asks here, and rebuilds it or marks it as checked.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tasks.bridge.descriptions import TaskDescription
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.migrations.format_1 import Format1Build
from tasks.migrations.format_1_fingerprint import MATCHING
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.sources import files, lines
from tasks.sources.base import FileSource
from tasks.sources.table import Table
from tasks.sources.text import LineSource, Text
from tasks.vocabularies.hugging_face import HuggingFace


def wrote(cache: Cache) -> bool:
    """Whether release 0.1.0 wrote the cache, and the tool has not checked it since."""
    return isinstance(cache, Format1Build) and MATCHING not in cache.manifest.fingerprint


def tokenized_every_string(caches: Iterable[Cache], strings: list[str]) -> bool:
    """Whether a task's cache was built when several strings were all tokenized without asking."""
    for cache in caches:
        if isinstance(cache, Format1Build) and wrote(cache):
            return cache.manifest.fingerprint["features"].keys() >= set(strings)
    return False


def differences(task: TaskDescription, cache: Build) -> Iterator[str]:
    """Each reason to rebuild. It may read the whole cache and source."""
    source = task.source
    holds_out = isinstance(source, FileSource) and source.holdout
    if holds_out and source.holdout_features != sorted(source.schema.names):
        yield (
            "release 0.1.0 chose the held-out examples by all features, and they are now"
            f" chosen by {source.holdout_features}"
        )
    for split in cache.splits:
        yield from _special_tokens(task, cache, split)
    if isinstance(source, LineSource | Table):
        yield from _misread_files(source)


def _special_tokens(task: TaskDescription, cache: Build, split: str) -> Iterator[str]:
    parse = cache.parser(split)
    for name, (_, appends_eos) in cache.manifest.fingerprint["features"].items():
        vocabulary = task.output_features[name].vocabulary
        if not isinstance(vocabulary, HuggingFace) or name not in parse.schema.names:
            continue
        examples = (parse(messages) for read in cache.messages(split) for messages in read())
        if vocabulary.special_tokens != "match":
            if any(_holds_special_token(part, name, vocabulary, appends_eos) for part in examples):
                yield f"release 0.1.0 took text in '{name}' for special tokens"
        elif appends_eos and any(_ends_twice(part, name, vocabulary) for part in examples):
            yield f"release 0.1.0 added a second EOS to '{name}'"


def _holds_special_token(
    chunk: Chunk, name: str, vocabulary: HuggingFace, appends_eos: bool
) -> bool:
    values, levels = chunks.unnest(chunk.column(name))
    if values.type == chunks.TEXT:  # It is tokenized after the cache.
        return False
    special_ids = {vocabulary.file.ids[token] for token in vocabulary.special_spellings}
    if name + PRETOKENIZED in chunk.schema.names:
        texts, _ = chunks.unnest(chunk.column(name + PRETOKENIZED))
        if texts.type == chunks.TEXT and vocabulary.find_special_spellings(texts).drop_null():
            return True
        special_ids.discard(vocabulary.unk_id)  # Then it stands for unknown text.
    ids = values.to_numpy()
    is_special = np.isin(ids, list(special_ids))
    if appends_eos and levels:
        last = levels[-1][1:][np.diff(levels[-1]) > 0] - 1
        is_special[last[ids[last] == vocabulary.eos_id]] = False
    return bool(is_special.any())


def _ends_twice(chunk: Chunk, name: str, vocabulary: HuggingFace) -> bool:
    if not chunks.is_tokens(chunk.column(name).type):
        return False
    ids, offsets = chunks.rows(chunk.column(name))
    ends = offsets[1:][np.diff(offsets) > 1]
    return bool(((ids[ends - 1] == vocabulary.eos_id) & (ids[ends - 2] == ids[ends - 1])).any())


def _misread_files(source: LineSource | Table) -> Iterator[str]:
    try:
        found = files.find([glob for globs in source.globs.values() for glob in globs])
    except files.NoFilesError:
        return  # Nothing can be told, and nothing rebuilt.
    is_table = isinstance(source, Table)
    is_one_text = isinstance(source, Text) and source.whole_files
    for file in found:
        starts_blank = False
        for number, block in enumerate(lines.whole(file, source.encoding, is_table, is_one_text)):
            if block.held_lone_cr:
                yield f"release 0.1.0 took a CR within a line of {file.path} for a line end"
            is_blank = not block.data.strip()
            starts_blank = starts_blank or (is_table and is_blank and number == 0)
            if starts_blank and not is_blank:
                yield f"release 0.1.0 read {file.path} as empty"
