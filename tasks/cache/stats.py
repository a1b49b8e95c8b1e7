"""Counts what goes into `stats.SPLIT.json`, as seqio's tool counts it."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import seqio

from tasks.cache import features
from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.preprocessors.tokens import counts_as_tokens
from tasks.vocabularies import characters

TOKENS, CHARS, SOURCE_CHARS = "_tokens", "_chars", "_source_chars"

Features = Mapping[str, seqio.Feature]


@dataclasses.dataclass
class Tally:
    """Counts over some examples. Adding tallies gives those of the whole."""

    sums: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    maxima: dict[str, int] = dataclasses.field(default_factory=dict)
    unknown_tokens: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    lengths: dict[str, collections.Counter[int]] = dataclasses.field(default_factory=dict)

    def add(self, other: "Tally") -> None:
        """Takes in another tally."""
        self.sums.update(other.sums)
        self.unknown_tokens.update(other.unknown_tokens)
        for name, most in other.maxima.items():
            self.maxima[name] = max(most, self.maxima.get(name, 0))
        for name, counts in other.lengths.items():
            self.lengths.setdefault(name, collections.Counter()).update(counts)

    def to_json(self) -> dict[str, Any]:
        """The tally as JSON."""
        lengths = {name: [[*counts], [*counts.values()]] for name, counts in self.lengths.items()}
        return {**vars(self), "lengths": lengths}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> "Tally":
        """The reverse of `to_json`."""
        lengths = {
            name: collections.Counter(dict(zip(*lists, strict=True)))
            for name, lists in value["lengths"].items()
        }
        return cls(
            collections.Counter(value["sums"]),
            value["maxima"],
            collections.Counter(value["unknown_tokens"]),
            lengths,
        )

    def stats(self) -> dict[str, int]:
        """The content of the stats file."""
        return {**self.sums, **self.maxima}

    def added_to(self, earlier: Mapping[str, int]) -> dict[str, int]:
        """The stats of these examples and some earlier ones, with the keys that those have."""
        return {
            key: max(count, self.maxima[key]) if key in self.maxima else count + self.sums[key]
            for key, count in earlier.items()
        }


def count_tokens(chunk: Chunk, output_features: Features) -> Tally:
    """Examples, and the ids of each dense integer output feature, EOS and padding apart."""
    tally = Tally(collections.Counter(examples=chunk.num_rows))
    for name, column in chunks.columns_of(chunk).items():
        shape, leaf = chunks.shape_of(column.type)
        if (
            name not in output_features
            or leaf not in (pa.int32(), pa.int64())
            or shape.count(None) > 1
        ):
            continue
        vocabulary = output_features[name].vocabulary
        flat, levels = chunks.unnest(column)
        ids = flat.to_numpy()
        ids_per_item = math.prod(size for size in shape if size is not None)
        offsets = levels[0] * ids_per_item if levels else np.arange(len(ids) + 1)
        tokens = np.diff(offsets)
        for special in {vocabulary.eos_id, vocabulary.pad_id} - {None}:
            tokens = tokens - chunks.count_per_row(ids == special, offsets)
        tally.sums[name + TOKENS] = int(tokens.sum())
        # seqio renames by replacing every "tokens", also one in the feature's own name.
        tally.maxima[(name + TOKENS).replace("tokens", "max_tokens")] = int(tokens.max(initial=0))
        if vocabulary.unk_id is not None:
            tally.unknown_tokens[name] = int(np.count_nonzero(ids == vocabulary.unk_id))
        if len(shape) == 1:
            lengths, counts = np.unique(np.diff(offsets), return_counts=True)
            tally.lengths[name] = collections.Counter(
                dict(zip(lengths.tolist(), counts.tolist(), strict=True))
            )
    return tally


def count_characters(chunk: Chunk, output_features: Features) -> dict[str, int]:
    """`FEATURE_chars`: the code points of each output feature that is text, or decodes to text."""
    counts = {}
    for name, column in chunks.columns_of(chunk).items():
        if name in output_features and column.type == chunks.TEXT:
            counts[name + CHARS] = characters.in_texts(column)
        elif name in output_features and chunks.is_tokens(column.type):
            count = characters.in_ids(output_features[name].vocabulary, column)
            if count is not None:
                counts[name + CHARS] = count
    return counts


def count_source_characters(
    chunk: Chunk, output_features: Features, suffix: str = ""
) -> dict[str, int]:
    """`FEATURE_source_chars`, of the text before tokenizing, or of its copy with `suffix`."""
    columns = chunks.columns_of(chunk)
    return {
        name + SOURCE_CHARS: characters.in_texts(columns[name + suffix])
        for name in output_features
        if name + suffix in columns
        and chunks.shape_of(columns[name + suffix].type)[1] == chunks.TEXT
    }


def has_characters(stats: Mapping[str, int]) -> bool:
    """Whether characters have been counted."""
    return any(key.endswith(CHARS) for key in stats)


def countable_features(output_features: Features, info: Mapping[str, Any]) -> list[str]:
    """The features of a split with this info file that `count_characters` counts."""
    counted = count_characters(chunks.empty(features.schema_of(info)), output_features)
    return [key.removesuffix(CHARS) for key in counted]


def characters_by_feature(output_features: Features, stats: Mapping[str, int]) -> dict[str, int]:
    """Source characters where they were counted: detokenizing loses what the vocabulary lacks."""
    found = {
        name: stats.get(name + SOURCE_CHARS, stats.get(name + CHARS)) for name in output_features
    }
    return {name: count for name, count in found.items() if count is not None}


def sizes(
    output_features: Features, stats: Mapping[str, int]
) -> tuple[int, int | None, int | None]:
    """A split's examples, tokens and characters. None for what was not counted."""
    own = [name + TOKENS for name, feature in output_features.items() if counts_as_tokens(feature)]
    tokens = [stats[key] for key in own if key in stats]
    counts = characters_by_feature(output_features, stats)
    return (
        stats["examples"],
        sum(tokens) if tokens else None,
        sum(counts.values()) if counts else None,
    )
