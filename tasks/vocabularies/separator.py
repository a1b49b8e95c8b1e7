"""Tokenizes many texts as one, with a special token between them.

A byte-level tokenizer is so fast that the Python objects of each text's result cost half as much
again. It cuts its input at special tokens first, and then treats each part alone.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.core import chunks

_TEXTS_AS_ONE = 128
_SHORT_BYTES = 1024  # Longer texts are quicker alone.


@dataclasses.dataclass(frozen=True)
class Separator:
    """A special token that has no effect on the ids around it."""

    text: str
    id: int

    @classmethod
    def of(cls, description: dict[str, Any]) -> "Separator | None":
        """None unless a tokenizer.json shows that a text's ids do not depend on its neighbours."""
        added, cutting = (
            description.get("added_tokens") or [],
            json.dumps(description.get("pre_tokenizer")),
        )
        if (
            description.get("normalizer")
            or "ByteLevel" not in cutting
            or "Metaspace" in cutting
            or '"add_prefix_space": true' in cutting
            or any(
                token.get(rule) for token in added for rule in ("lstrip", "rstrip", "single_word")
            )
        ):
            return None
        # A token whose first letter recurs could also match across the end of a text.
        usable = (
            token
            for token in added
            if token["special"] and token["content"][:1] not in token["content"][1:]
        )
        return next((cls(token["content"], token["id"]) for token in usable), None)

    def encode(self, texts: pa.Array, encode_each: Callable[[pa.Array], pa.Array]) -> pa.Array:
        """What `encode_each(texts)` gives."""
        mark, data = self.text.encode(), chunks.text_bytes(texts)[0]
        are_short = len(texts) >= _TEXTS_AS_ONE and len(data) < _SHORT_BYTES * len(texts)
        if are_short and mark not in data.tobytes():
            ended = chunks.joined([texts, mark])
            ids, _ = chunks.rows(
                encode_each(chunks.grouped(ended, np.r_[: len(texts) : _TEXTS_AS_ONE, len(texts)]))
            )
            is_end = ids == self.id
            ends = np.flatnonzero(is_end)
            if len(ends) == len(texts):  # Otherwise another added token has overlapped it.
                return chunks.from_rows(ids[~is_end], np.append(0, ends - np.arange(len(ends))))
        return encode_each(texts)
