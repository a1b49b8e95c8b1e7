"""Vocabularies by name. None of them loads anything until it is first used."""

import os

import seqio

from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.vocabularies.byte import Bytes
from tasks.vocabularies.hugging_face import HuggingFace
from tasks.vocabularies.sentence_piece import SentencePiece


@stable_name("vocabulary")
def vocabulary(
    name: str | os.PathLike[str],
    extra_ids: int = 0,
    eos: str | None = None,
    *,
    bos: str | None = None,
    special_tokens: str | None = None,
    revision: str | None = None,
) -> seqio.Vocabulary:
    """A `seqio.Vocabulary` that tokenizes whole chunks.

    Args:
        name: "bytes", a SentencePiece `.model` file, a `tokenizer.json` file or its folder, or
            the name of a model on the Hugging Face Hub.
        extra_ids: how many sentinel ids the vocabulary ends with, as span corruption needs.
        eos: the token that ends a document, in place of a Hugging Face tokenizer's own.
        bos: likewise, the token that a document starts from.
        special_tokens: "text" if a special token's spelling in the data is ordinary text, and
            "match" if it is that token. By default it is text, unless it is common in the data.
        revision: a branch, tag or commit of a model on the Hub.
    """
    name = os.fspath(name)
    if not isinstance(extra_ids, int) or extra_ids < 0:
        raise TaskcacheError(f"extra_ids must be a whole number, 0 or more, but is {extra_ids!r}.")
    if special_tokens not in (None, "text", "match"):
        raise TaskcacheError(f"special_tokens is 'text' or 'match', not {special_tokens!r}.")
    if name.lower() in ("byte", "bytes") and name != "bytes":
        raise TaskcacheError(f"Unknown vocabulary '{name}'. Did you mean 'bytes'?")
    if name != "bytes" and not name.endswith((".model", ".spm")):
        return HuggingFace(name, extra_ids, eos, bos, special_tokens, revision)
    is_given = {
        "eos": eos is not None,
        "bos": bos is not None,
        "revision": revision is not None,
        "special_tokens='match'": special_tokens == "match",
    }
    for option in filter(is_given.get, is_given):
        raise TaskcacheError(f"{option} is for Hugging Face tokenizers, and '{name}' is not one.")
    return Bytes(name, extra_ids) if name == "bytes" else SentencePiece(name, extra_ids)
