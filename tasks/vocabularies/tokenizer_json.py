"""What a `tokenizer.json` says, read without the `tokenizers` library.

A reader of a cache needs only this, so it works whichever release of the library is installed.
"""

import dataclasses
import functools
import json
import pathlib
from collections.abc import Collection
from typing import Any, Self

from tasks.errors import TaskcacheError
from tasks.vocabularies import sentinels

# For tokenizers whose config does not say. The first that is a special token wins.
_USUAL_TOKENS = {
    "eos": ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>", "[EOS]", "[SEP]"),
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]", "[CLS]", "<|endoftext|>"),
    "pad": ("<pad>", "[PAD]"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizerJson:
    """A tokenizer's file, with the special tokens that its config names."""

    path: str
    content: bytes
    ids: dict[str, int]  # Of the model's tokens and the added ones.
    added_ids: frozenset[int]
    marked_special: frozenset[str]
    role_ids: dict[str, int | None]  # For "bos", "eos", "pad" and "unk".
    decoder: str | None
    start_id: int | None  # What the tokenizer itself puts before a text.
    config: dict[str, Any]

    @classmethod
    def read(cls, path: str, config_path: str | None) -> Self:
        """Raises for a file that is no tokenizer."""
        content = pathlib.Path(path).read_bytes()
        try:
            config = json.loads(pathlib.Path(config_path).read_bytes()) if config_path else {}
        except ValueError as error:
            raise TaskcacheError(f"The vocabulary's {config_path} is not JSON: {error}") from None
        try:
            return cls._of(path, content, config)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise not_a_tokenizer(path, repr(error)) from None

    @classmethod
    def _of(cls, path: str, content: bytes, config: dict[str, Any]) -> Self:
        description = json.loads(content)
        model = description["model"]
        added = description.get("added_tokens") or []
        added_ids = {token["content"]: token["id"] for token in added}
        ids = {**_model_ids(model), **added_ids}
        special = frozenset(token["content"] for token in added if token["special"])
        role_ids = {"unk": ids.get(model.get("unk_token"), model.get("unk_id"))}
        for role, usual in _USUAL_TOKENS.items():
            named = config.get(f"{role}_token")
            named = named.get("content") if isinstance(named, dict) else named
            role_ids[role] = ids.get(named or next(filter(special.__contains__, usual), ""))
        decoder = (description.get("decoder") or {}).get("type")
        start_id = _start_id(description.get("post_processor") or {})
        all_added = frozenset(added_ids.values())
        return cls(path, content, ids, all_added, special, role_ids, decoder, start_id, config)

    @functools.cached_property
    def tokens(self) -> dict[int, str]:
        """Each id's spelling."""
        return {token_id: token for token, token_id in self.ids.items()}

    @functools.cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self.ids.values(), default=-1) + 1

    @functools.cached_property
    def sentinel_count(self) -> int:
        """How many sentinels the vocabulary ends with."""
        return sentinels.count_at_end(self.size, self.tokens.get)

    def special_tokens(self, more_ids: Collection[int | None]) -> frozenset[str]:
        """The tokens that ordinary text must not give, with those of `more_ids`."""
        sentinel_ids = range(self.size - self.sentinel_count, self.size)
        ids = {*self.role_ids.values(), *sentinel_ids, *more_ids}
        named = {self.tokens[token_id] for token_id in ids if token_id in self.tokens}
        # A single character, as where "!" serves as padding, has no other id to take.
        return frozenset(token for token in self.marked_special | named if len(token) > 1)

    def description(self, new_spellings: dict[str, str]) -> dict[str, Any]:
        """The file's JSON, without padding or truncation, and with some tokens spelled anew.

        Every token keeps its id. The library's own switch for special tokens is not enough:
        a Unigram model, such as T5's, also holds them as ordinary pieces.
        """

        def respelled(token: str) -> str:
            return new_spellings.get(token, token)

        description = json.loads(self.content)
        description["padding"] = description["truncation"] = None
        description["post_processor"] = None  # It only adds special tokens, by their spellings.
        for token in description.get("added_tokens") or ():
            token["content"] = respelled(token["content"])
        model = description["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {respelled(token): i for token, i in model["vocab"].items()}
        else:
            model["vocab"] = [[respelled(token), score] for token, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = respelled(model["unk_token"])
        if "merges" in model:
            prefix = model.get("continuing_subword_prefix") or ""
            model["merges"] = [
                merge
                for merge in model["merges"]
                if new_spellings.keys().isdisjoint(_tokens_of_merge(merge, prefix))
            ]
        return description


def not_a_tokenizer(path: str, cause: str) -> TaskcacheError:
    """The error for a file that cannot be used."""
    return TaskcacheError(f"The vocabulary {path} is not a Hugging Face tokenizer.json: {cause}")


def _start_id(processor: dict[str, Any]) -> int | None:
    if "cls" in processor:  # BERT's and RoBERTa's.
        return processor["cls"][1]
    if first := next(iter(processor.get("single") or [{}])).get("SpecialToken"):
        return processor["special_tokens"][first["id"]]["ids"][0]
    found = map(_start_id, processor.get("processors", ()))
    return next((token_id for token_id in found if token_id is not None), None)


def _model_ids(model: dict[str, Any]) -> dict[str, int]:
    vocabulary = model["vocab"]
    if isinstance(vocabulary, dict):
        return vocabulary
    return {token: token_id for token_id, (token, _) in enumerate(vocabulary)}


def _tokens_of_merge(merge: str | list[str], prefix: str) -> tuple[str, str, str]:
    """The two tokens that a BPE merge joins, and the one that it makes."""
    left, right = merge.split(" ") if isinstance(merge, str) else merge
    return left, right, left + right.removeprefix(prefix)
