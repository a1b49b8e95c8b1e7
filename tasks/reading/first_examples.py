"""Stops where a split's first examples seem to spell special tokens on purpose."""

import collections
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow.compute as pc
import seqio

from tasks.bridge.descriptions import TaskDescription
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.errors import TaskcacheError
from tasks.vocabularies.hugging_face import HuggingFace

_MOST_EXAMPLES = 1000
_MOST_BYTES = 16 << 20
_MOST_SHARE = 0.01


def undecided_vocabularies(features: Mapping[str, seqio.Feature]) -> dict[str, HuggingFace]:
    """By feature, the Hugging Face vocabularies that were not given `special_tokens=`."""
    return {
        name: feature.vocabulary
        for name, feature in features.items()
        if isinstance(feature.vocabulary, HuggingFace) and not feature.vocabulary.special_tokens
    }


def check_special_tokens(task: TaskDescription, split: str, texts: Iterable[Chunk]) -> None:
    """`texts` are the split's examples in order, as they reach the tokenizer."""
    sample = _first(texts)
    if sample is None:
        return
    holds_one = np.zeros(sample.num_rows, bool)
    spellings: collections.Counter[bytes] = collections.Counter()
    for name, vocabulary in undecided_vocabularies(task.output_features).items():
        if name not in sample.schema.names:
            continue
        strings, bounds = chunks.flattened(sample.column(name))
        if strings.type != chunks.TEXT:
            continue
        found = vocabulary.find_special_spellings(strings)
        is_found = pc.is_valid(found).to_numpy(zero_copy_only=False)
        holds_one |= chunks.count_per_row(is_found, bounds) > 0
        spellings.update(found.drop_null().to_pylist())
        if holds_one.mean() > _MOST_SHARE:
            commonest = spellings.most_common(1)[0][0].decode()
            raise TaskcacheError(
                f"{holds_one.sum():,} of the first {sample.num_rows:,} examples spell a special"
                f" token, such as {commonest!r}.",
                remedy=f"If that stands for the token, give tasks.vocabulary({vocabulary.name!r},"
                ' special_tokens="match"). If it is ordinary text, give special_tokens="text".',
                task=task.name,
                split=split,
            )


def _first(parts: Iterable[Chunk]) -> Chunk | None:
    taken: list[Chunk] = []
    examples = size = 0
    for part in parts:
        taken.append(part.slice(0, min(part.num_rows, _MOST_EXAMPLES - examples)))
        examples += taken[-1].num_rows
        size += taken[-1].nbytes
        if examples >= _MOST_EXAMPLES or size >= _MOST_BYTES:
            break
    return chunks.concat(taken) if examples else None
