"""Runs a `tokenizer.json` on the `tokenizers` library, 0.23 or 1.0, with the same ids from either.

transformers cannot be installed beside 1.0, which is much the faster.
"""

import functools
import json
import secrets
import threading
from typing import Any

import numpy as np
import pyarrow as pa

from tasks.core import chunks
from tasks.errors import TaskcacheError
from tasks.vocabularies.separator import Separator
from tasks.vocabularies.tokenizer_json import TokenizerJson, not_a_tokenizer

_LOCK = threading.Lock()


def is_fast() -> bool:
    """Whether the installed library is 1.0 or later."""
    import tokenizers

    return hasattr(tokenizers, "CompiledTokenizer")


class Tokenizer:
    """A built tokenizer, which takes the spellings of `hidden` for ordinary text."""

    def __init__(self, file: TokenizerJson, hidden: frozenset[str]) -> None:
        import tokenizers

        # No text can hold a spelling that was drawn just now.
        secret = secrets.token_hex(8)
        new_spellings = {token: f"\x01{secret}-{file.ids[token]}-" for token in hidden}
        description = file.description(new_spellings)
        try:
            built: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._built = built.compile() if is_fast() else built
        except Exception as error:  # The library raises plain `Exception`.
            raise not_a_tokenizer(file.path, str(error)) from None
        for token in description.get("added_tokens") or ():
            if self._built.token_to_id(token["content"]) != token["id"]:
                cause = f"its added token {file.tokens[token['id']]!r} cannot have id {token['id']}"
                raise not_a_tokenizer(file.path, cause)
        self._path = file.path
        self._special_ids = {file.ids[token] for token in file.marked_special}
        self._separator = Separator.of(description)

    def encode(self, texts: pa.Array) -> pa.Array:
        """The int32 ids of each text."""
        if self._separator:
            return self._separator.encode(texts, self._encode_each)
        return self._encode_each(texts)

    def decode(self, ids: list[int]) -> str:
        """The text of some ids, without their special tokens."""
        # 0.23 would keep those that its normalizer changes.
        return self._built.decode([each for each in ids if each not in self._special_ids])

    def _encode_each(self, texts: pa.Array) -> pa.Array:
        try:
            strings = texts.cast(pa.large_string()).to_pylist()
        except pa.ArrowInvalid:
            raise TaskcacheError(
                f"The vocabulary {self._path} was given text that is not valid UTF-8."
            ) from None
        if is_fast():
            encodings = self._built.encode_batch(strings, add_special_tokens=False)
            return chunks.from_arrays([np.from_dlpack(each.ids_dlpack) for each in encodings])
        encodings = self._built.encode_batch_fast(strings, add_special_tokens=False)
        return chunks.from_arrays([np.array(each.ids, np.int32) for each in encodings])


def tokenizer(file: TokenizerJson, hidden: frozenset[str] = frozenset()) -> Tokenizer:
    """The process's one `Tokenizer` of these arguments."""
    with _LOCK:
        return _built_once(file, hidden)


_built_once = functools.cache(Tokenizer)


@functools.cache
def as_the_library_saves_it(file: TokenizerJson) -> str:
    """The same text for files that different releases of the library saved."""
    import tokenizers

    return tokenizers.Tokenizer.from_str(file.content.decode("utf-8-sig")).to_str()
