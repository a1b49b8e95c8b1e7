"""A Hugging Face `tokenizer.json` as a `seqio.Vocabulary`."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import seqio
import tensorflow as tf

from tasks.bridge import callbacks
from tasks.core import chunks
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.vocabularies import tokenizer_files, tokenizers_library
from tasks.vocabularies.named import NamedVocabulary, encode_in_graph, hash_of
from tasks.vocabularies.tokenizer_json import TokenizerJson


@stable_name("HuggingFace")
class HuggingFace(NamedVocabulary, seqio.Vocabulary):
    """Gives the tokenizer's own ids, without the special tokens that it would put around a text."""

    def __init__(
        self,
        name: str,
        extra_ids: int = 0,
        eos: str | None = None,
        bos: str | None = None,
        special_tokens: str | None = None,
        revision: str | None = None,
    ) -> None:
        seqio.Vocabulary.__init__(self, extra_ids)
        self.name = name
        self.asked_extra_ids = extra_ids
        self.eos = eos
        self.bos = bos
        self.special_tokens = special_tokens
        self.revision = revision

    @functools.cached_property
    def file(self) -> TokenizerJson:
        """The tokenizer's file, read on first use."""
        return tokenizer_files.load(self.name, self.revision)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "file"}

    @property
    def arguments(self) -> dict[str, Any]:
        options = {
            "eos": self.eos,
            "bos": self.bos,
            "special_tokens": self.special_tokens,
            "revision": self.revision,
        }
        return super().arguments | {name: value for name, value in options.items() if value}

    @property
    def content_hash(self) -> str:
        return f"{hash_of(self.file.content)} {self.eos_id}"

    @property
    def eos_id(self) -> int | None:
        return self._id_of_role("eos", self.eos)

    @property
    def bos_id(self) -> int | None:
        return self._id_of_role("bos", self.bos)

    @property
    def unk_id(self) -> int | None:
        return self.file.role_ids["unk"]

    @property
    def pad_id(self) -> int | None:
        """The tokenizer's own, which may be None or other than 0."""
        return self.file.role_ids["pad"]

    @property
    def extra_ids(self) -> int:
        """T5's tokenizers end in sentinels already; those count."""
        return max(self.asked_extra_ids, self.file.sentinel_count)

    @property
    def vocab_size(self) -> int:
        return self.file.size - self.file.sentinel_count + self.extra_ids

    @property
    def _base_vocab_size(self) -> int:
        return self.file.size

    @functools.cached_property
    def special_spellings(self) -> frozenset[str]:
        """The special tokens, as the data would spell them."""
        return self.file.special_tokens([self.eos_id])

    def find_special_spellings(self, texts: pa.Array) -> pa.Array:
        """For each text, the first special token that it spells; null if there is none."""
        if not self.special_spellings:
            return pa.nulls(len(texts), chunks.TEXT)
        pattern = "|".join(map(re.escape, sorted(self.special_spellings)))
        found = pc.extract_regex(texts.view(pa.large_string()), f"(?P<token>{pattern})")
        return pc.struct_field(found, "token").view(chunks.TEXT)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id's token as the tokenizer spells it."""
        tokens = self.file.tokens
        return [tokens.get(int(i)) or f"<extra_id_{self.vocab_size - 1 - i}>" for i in ids]

    def encode_batch(self, texts: pa.Array) -> pa.Array:
        if not len(texts):  # As when only the types of a task's features are wanted.
            return chunks.from_arrays([])
        hidden = frozenset() if self.special_tokens == "match" else self.special_spellings
        return tokenizers_library.tokenizer(self.file, hidden).encode(texts)

    def _id_of_role(self, role: str, token: str | None) -> int | None:
        if token is None:
            return self.file.role_ids[role]
        if token not in self.file.ids:
            raise TaskcacheError(
                f"The vocabulary '{self.name}' has no token {token!r} to use as {role.upper()}."
            )
        return self.file.ids[token]

    def _encode(self, s: str | bytes) -> list[int]:
        return self.encode_batch(pa.array([s], chunks.TEXT))[0].as_py()

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        return encode_in_graph(self, s)

    def _decode(self, ids: Sequence[int]) -> str:
        size = self.file.size
        return tokenizers_library.tokenizer(self.file).decode([int(i) for i in ids if i < size])

    def decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        """Decodes along the last axis, through the first EOS."""
        return self._decode_tf(ids)

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        def decode(array: np.ndarray) -> np.ndarray:
            rows = array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])
            texts = [self.decode(row).encode() for row in rows.tolist()]
            return np.array(texts, object).reshape(array.shape[:-1])

        if isinstance(ids, tf.RaggedTensor):
            ids = ids.to_tensor(self.file.size)
        ids = tf.convert_to_tensor(ids)
        return tf.ensure_shape(callbacks.numpy_function(decode, [ids], tf.string), ids.shape[:-1])

    def __eq__(self, other: object) -> bool:
        """Whether ids mean the same, however each treats special tokens in the data."""
        if not isinstance(other, HuggingFace):
            return False
        ours = self.bos_id, self.eos_id, self.vocab_size
        if ours != (other.bos_id, other.eos_id, other.vocab_size):
            return False
        return _same_tokenizer(self.file, other.file)

    def __repr__(self) -> str:
        return f"vocabulary({self.name!r}, extra_ids={self.asked_extra_ids})"


@functools.cache
def _same_tokenizer(first: TokenizerJson, second: TokenizerJson) -> bool:
    if first.content == second.content or json.loads(first.content) == json.loads(second.content):
        return True
    saved = tokenizers_library.as_the_library_saves_it
    return first.ids == second.ids and saved(first) == saved(second)
