"""A Hugging Face `tokenizer.json`, from a file, a folder or the Hub."""

import dataclasses
import functools
import json
import os
import pathlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf

from tasks import callbacks, chunks
from tasks.errors import TaskcacheError
from tasks.vocabularies.named import NamedVocabulary, encode_in_graph, hash_of
from tasks.vocabularies.separator import Separator

# For tokenizers whose other files do not say. The first that is a special token wins.
_USUAL_TOKENS = {
    "eos": ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>", "[EOS]", "[SEP]"),
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "[CLS]"),
    "pad": ("<pad>", "[PAD]"),
}
_LOAD_LOCK = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A loaded tokenizer.json."""

    content: bytes
    tokenizer: Any
    size: int
    sentinels: int
    special_ids: dict[str, int | None]
    decoder: str | None
    added_ids: frozenset[int]
    separator: Separator | None


class HuggingFace(NamedVocabulary, seqio.Vocabulary):
    """Gives the tokenizer's own ids, without the special tokens that it would put around a text."""

    def __init__(self, name: str, extra_ids: int = 0, eos: str | None = None) -> None:
        seqio.Vocabulary.__init__(self, extra_ids)
        self.name, self.eos = name, eos
        self.asked_extra_ids = extra_ids

    @functools.cached_property
    def model(self) -> Model:
        with _LOAD_LOCK:
            path = os.path.join(self.name, "tokenizer.json") if os.path.isdir(self.name) else self.name
            if os.path.isfile(path):
                return _load_file(os.path.abspath(path), os.stat(path).st_ctime_ns)
            if path.endswith(".json") or path.startswith((".", "/", "~")) or path.count("/") > 1:
                raise TaskcacheError(f"Cannot read the vocabulary '{self.name}': there is no file {path}.")
            return _load_from_hub(path)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    @property
    def content_hash(self) -> str:
        return f"{hash_of(self.model.content)} {self.eos_id}"

    @property
    def eos_id(self) -> int | None:
        if self.eos is None:
            return self.model.special_ids["eos"]
        eos_id = self.model.tokenizer.token_to_id(self.eos)
        if eos_id is None:
            raise TaskcacheError(f"The vocabulary '{self.name}' has no token {self.eos!r} to use as EOS.")
        return eos_id

    @property
    def bos_id(self) -> int | None:
        return self.model.special_ids["bos"]

    @property
    def unk_id(self) -> int | None:
        return self.model.special_ids["unk"]

    @property
    def pad_id(self) -> int | None:
        """The tokenizer's own, which may be None or other than 0."""
        return self.model.special_ids["pad"]

    @property
    def extra_ids(self) -> int:
        """T5's tokenizers end in sentinels already; those count."""
        return max(self.asked_extra_ids, self.model.sentinels)

    @property
    def vocab_size(self) -> int:
        return self.model.size - self.model.sentinels + self.extra_ids

    @property
    def _base_vocab_size(self) -> int:
        return self.model.size

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each id's token as the tokenizer spells it."""
        return [self.model.tokenizer.id_to_token(int(i)) or f"<extra_id_{self.vocab_size - 1 - i}>" for i in ids]

    def encode_batch(self, texts: pa.Array) -> pa.Array:
        separator = self.model.separator
        return separator.encode(texts, self._encode_each) if separator else self._encode_each(texts)

    def _encode_each(self, texts: pa.Array) -> pa.Array:
        try:
            strings = texts.cast(pa.large_string()).to_pylist()
        except pa.ArrowInvalid:
            raise TaskcacheError(f"The vocabulary '{self.name}' was given text that is not valid UTF-8.") from None
        encodings = self.model.tokenizer.encode_batch(strings, add_special_tokens=False, padding=None, truncation=None)
        return chunks.from_arrays([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])

    def _encode(self, s: str | bytes) -> list[int]:
        return self.encode_batch(pa.array([s], chunks.TEXT))[0].as_py()

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        return encode_in_graph(self, s)

    def _decode(self, ids: Sequence[int]) -> str:
        size = self.model.size
        return self.model.tokenizer.decode([int(i) for i in ids if i < size])

    def decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        """Decodes along the last axis, through the first EOS."""
        return self._decode_tf(ids)

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        def decode(array: np.ndarray) -> np.ndarray:
            rows = array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])
            return np.array([self.decode(row).encode() for row in rows.tolist()], object).reshape(array.shape[:-1])

        ids = ids.to_tensor(self.model.size) if isinstance(ids, tf.RaggedTensor) else tf.convert_to_tensor(ids)
        return tf.ensure_shape(callbacks.numpy_function(decode, [ids], tf.string), ids.shape[:-1])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HuggingFace) or (self.eos_id, self.vocab_size) != (other.eos_id, other.vocab_size):
            return False
        ours, theirs = self.model, other.model
        return ours.content == theirs.content or _spelled_out(ours.content) == _spelled_out(theirs.content)

    def __repr__(self) -> str:
        return f"vocabulary({self.name!r}, extra_ids={self.asked_extra_ids})"


@functools.cache
def _spelled_out(content: bytes) -> str:
    """The same for files that differ only in how they were saved."""
    import tokenizers

    return hash_of(tokenizers.Tokenizer.from_str(content.decode("utf-8-sig")).to_str().encode())


@functools.cache
def _load_from_hub(name: str) -> Model:
    import huggingface_hub  # Slow to import, and few need it.

    def fetch(file: str) -> str:
        # A copy on disk is used as it is: the ids must not change between caching and training.
        known = huggingface_hub.try_to_load_from_cache(name, file)
        if known is not None:
            return known if isinstance(known, str) else ""
        try:
            return huggingface_hub.hf_hub_download(name, file)
        except huggingface_hub.errors.EntryNotFoundError:
            if file == "tokenizer.json":
                raise
            return ""

    try:
        path, config = fetch("tokenizer.json"), fetch("tokenizer_config.json")
        problem = "" if path else "the model has none"
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError) as error:
        problem = str(error).strip().splitlines()[0]
    if problem:
        raise TaskcacheError(
            f"The vocabulary '{name}' is not 'bytes' or a file, and the Hugging Face Hub gave no tokenizer.json"
            f" for it: {problem}"
        )
    return _load(path, config)


@functools.cache
def _load_file(path: str, changed: int) -> Model:
    return _load(path, os.path.join(os.path.dirname(path), "tokenizer_config.json"))


def _load(path: str, config_path: str) -> Model:
    import tokenizers

    content = pathlib.Path(path).read_bytes()
    try:
        text = content.decode("utf-8-sig")
        tokenizer = tokenizers.Tokenizer.from_str(text).compile()
        config = json.loads(pathlib.Path(config_path).read_bytes()) if os.path.isfile(config_path) else {}
    except Exception as error:  # The library raises plain `Exception`.
        raise TaskcacheError(f"The vocabulary {path} is not a Hugging Face tokenizer.json: {error}") from None
    description = json.loads(text)
    added = description.get("added_tokens") or []
    special = {token["content"] for token in added if token["special"]}

    def special_id(kind: str) -> int | None:
        named = config.get(f"{kind}_token")
        named = named.get("content") if isinstance(named, dict) else named
        token = named or next((token for token in _USUAL_TOKENS[kind] if token in special), None)
        return tokenizer.token_to_id(token) if token else None

    model = description["model"]
    unknown = tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    size = max([tokenizer.get_vocab_size(), *(token["id"] + 1 for token in added)])
    sentinels = 0
    while tokenizer.token_to_id(f"<extra_id_{sentinels}>") == size - 1 - sentinels:
        sentinels += 1
    special_ids = {"unk": unknown, **{kind: special_id(kind) for kind in _USUAL_TOKENS}}
    decoder = (description.get("decoder") or {}).get("type")
    added_ids = frozenset(token["id"] for token in added)
    return Model(content, tokenizer, size, sentinels, special_ids, decoder, added_ids, Separator.of(description))
