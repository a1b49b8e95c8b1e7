"""Finds the tokens at places in a text. `tokenizers` 1.0 gives no offsets.

A tokenizer cuts its input at special tokens first. So the text from the last such token up to a
place is tokenized again, and the length of its tokens' spellings is measured off in the whole.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tasks.core import chunks
from tasks.core.ranges import offsets_of
from tasks.errors import TaskcacheError
from tasks.vocabularies import tokenizers_library
from tasks.vocabularies.tokenizer_json import TokenizerJson


class Boundaries:
    """`pattern` matches the special tokens that the tokenizer cuts at."""

    def __init__(self, file: TokenizerJson, special: frozenset[str]) -> None:
        cut_at = file.added_ids - {file.role_ids["unk"]}
        spellings = sorted((t for t in special if file.ids[t] in cut_at), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._is_special = np.zeros(file.size, bool)
        self._is_special[[file.ids[token] for token in spellings]] = True
        self._lengths = np.array([len(file.tokens.get(id, "")) for id in range(file.size)])
        self._file = file

    def encode(self, texts: list[str]) -> pa.Array:
        """The ids of each text, whose special tokens are matched."""
        return tokenizers_library.tokenizer(self._file).encode(pa.array(texts, chunks.TEXT))

    def marked(self, texts: list[str], ids: pa.Array, spans: Sequence[list[int]]) -> pa.Array:
        """For each text's `ids`, 1 for the tokens that reach into a span, and else 0.

        `spans` has for each text the characters at which they start and stop, in turns.
        """
        tokens, first_tokens = chunks.rows(ids)
        starts = offsets_of(list(map(len, texts)))
        whole = "".join(texts)
        specials = np.array([match.start() for match in self.pattern.finditer(whole)], np.int64)
        special_tokens = np.flatnonzero(self._is_special[tokens])
        counts = np.searchsorted(specials, starts), np.searchsorted(special_tokens, first_tokens)
        if not np.array_equal(*counts):
            raise TaskcacheError(
                "The tokenizer finds other special tokens than a conversation's text spells, so"
                " its loss mask cannot be worked out."
            )
        rows = np.repeat(np.arange(len(texts)), list(map(len, spans)))
        places = np.array([place for each in spans for place in each], np.int64) + starts[rows]
        last = np.searchsorted(specials, places) - 1
        anchors = np.maximum(np.append(specials, 0)[last], starts[rows])
        anchor_tokens = np.maximum(np.append(special_tokens, 0)[last], first_tokens[rows])
        pieces = [whole[a:b] for a, b in zip(anchors.tolist(), places.tolist(), strict=True)]
        edges = offsets_of(self._lengths[tokens])
        found = edges[anchor_tokens] + self._spelled_lengths(pieces)
        firsts = np.searchsorted(edges, found[::2], side="right") - 1
        stops = np.minimum(np.searchsorted(edges, found[1::2]), first_tokens[rows[::2] + 1])
        cuts = np.r_[0, np.stack([firsts, stops], axis=1).ravel(), len(tokens)]
        runs = np.diff(np.maximum.accumulate(cuts))
        mask = np.repeat(np.arange(len(runs), dtype=np.int32) % 2, runs)
        return chunks.from_rows(mask, first_tokens)

    def _spelled_lengths(self, pieces: list[str]) -> np.ndarray:
        numbers = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
        tokens, offsets = chunks.rows(self.encode(list(numbers)))
        lengths = np.diff(offsets_of(self._lengths[tokens])[offsets])
        return lengths[[numbers[piece] for piece in pieces]]


boundaries_of = functools.cache(Boundaries)
