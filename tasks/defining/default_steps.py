"""The preprocessors of a task that was given none."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import seqio

from tasks.core.stable_names import stable_name
from tasks.preprocessors import chats, given_ids, python_steps, tokens
from tasks.preprocessors.steps import Preprocessor
from tasks.sources.base import FileSource
from tasks.sources.chat import Chat
from tasks.sources.tfds import Tfds
from tasks.vocabularies.chat_template import ChatTemplate


def of(
    source: seqio.DataSource, vocabulary: Any, prepare: Sequence[Preprocessor], keep_text: bool
) -> list[Preprocessor]:
    """The arguments are those of `Task`."""
    naming = [] if isinstance(source, FileSource | Tfds) else [_as_targets]
    caching = [seqio.CacheDatasetPlaceholder()] if source.caching_permitted else []
    tokenizing = _tokenizing(source, vocabulary, prepare, keep_text)
    return [*naming, *prepare, *tokenizing, *caching, tokens.append_eos_and_fit]


def _tokenizing(
    source: seqio.DataSource, vocabulary: Any, prepare: Sequence[Preprocessor], keep_text: bool
) -> list[Preprocessor]:
    skip = getattr(source, "on_bad_row", None) == "skip"
    if isinstance(source, Chat):
        template = ChatTemplate(vocabulary, source.template, source.variables or {})
        settings = {"template": template, "skip": skip, "keep_text": keep_text}
        return [functools.partial(chats.tokenize_chats, **settings)]
    tokenize: Preprocessor = tokens.tokenize_text
    if not keep_text:
        tokenize = functools.partial(tokenize, copy_pretokenized=False)
    types = source.feature_types if isinstance(source, FileSource) else {}
    if "list[int]" in types.values() or any(map(python_steps.is_map, prepare)):
        return [functools.partial(given_ids.check_ids, skip=skip), tokenize]
    return [tokenize]


@seqio.map_over_dataset
@stable_name("_as_targets")
def _as_targets(example: Any) -> Any:
    """`seqio.TextLineDataSource` gives bare strings."""
    return example if isinstance(example, Mapping) else {"targets": example}
