"""The step that turns conversations into ids and a loss mask."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tasks.core import chunks
from tasks.core.chunks import LOSS_MASK, Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors import given_ids, python_steps, steps
from tasks.preprocessors.answers import Answers
from tasks.preprocessors.steps import Trait, chunk_step, with_traits
from tasks.preprocessors.tokens import PRETOKENIZED
from tasks.vocabularies import markers
from tasks.vocabularies.boundaries import Boundaries, boundaries_of
from tasks.vocabularies.chat_template import ChatTemplate, ConversationError
from tasks.vocabularies.hugging_face import HuggingFace

# The features that a `Chat` gives.
JSON_PARTS = ("extras", "variables")
PARTS = ("roles", "contents", *JSON_PARTS)
_WITHOUT_TEMPLATE = ["prompt", "completion"]

_answers_of = functools.lru_cache(64)(Answers)


class _Rendered(NamedTuple):
    text: str
    spans: list[int]  # The characters at which answers start and stop, in turns.
    is_plain: bool  # Whether it is a prompt and a completion, with no template.


@chunk_step
@with_traits(Trait.TOKENIZES | Trait.FILTERS)
@stable_name("tokenize_chats")
def tokenize_chats(chunk: Chunk, template: ChatTemplate, skip: bool, keep_text: bool) -> Chunk:
    """Raises for a conversation that cannot be rendered, or with `skip` drops it."""
    if missing := [name for name in PARTS if name not in chunk.schema.names]:
        raise TaskcacheError(f"A step has dropped {missing}, which a conversation needs.")
    rendered: list[_Rendered] = []
    if chunk.num_rows:  # An empty chunk only asks for the features, and loads nothing.
        with python_steps.on_the_clock():
            rendered, causes = _rendered(chunk, template)
        chunk = given_ids.without_bad_rows(chunk, causes, skip)
    ids, mask = _ids_and_mask(rendered, template.vocabulary)
    made = {"targets": ids, LOSS_MASK: mask}
    if keep_text:
        made["targets" + PRETOKENIZED] = pa.array([each.text for each in rendered], chunks.TEXT)
    return chunks.with_columns(chunk.drop_columns(list(PARTS)), made)


def template_of(step: steps.Preprocessor) -> ChatTemplate | None:
    """None for any other step."""
    function, keywords = steps.function_and_keywords(step)
    return keywords["template"] if function is tokenize_chats else None


def _boundaries(vocabulary: HuggingFace) -> Boundaries:
    return boundaries_of(vocabulary.file, vocabulary.special_spellings)


def _ids_and_mask(rendered: list[_Rendered], vocabulary: HuggingFace) -> tuple[pa.Array, pa.Array]:
    if not rendered:
        return chunks.from_arrays([]), chunks.from_arrays([])
    texts, spans, are_plain = map(list, zip(*rendered, strict=True))
    ids = _boundaries(vocabulary).encode(texts)
    mask = _boundaries(vocabulary).marked(texts, ids, spans)
    bos_id = markers.added_start_id(vocabulary)
    if bos_id is None or not any(are_plain):
        return ids, mask
    lacks = np.array(are_plain) & ~chunks.starts_with(ids, bos_id)
    return chunks.prepended(ids, bos_id, lacks), chunks.prepended(mask, 0, lacks)


def _rendered(chunk: Chunk, template: ChatTemplate) -> tuple[list[_Rendered], dict[int, str]]:
    """The good rows, and the cause of each bad one."""
    vocabulary = template.vocabulary
    answers = _answers_of(template, _boundaries(vocabulary).pattern)
    causes = {} if markers.matches_special_tokens(vocabulary) else _forgeries(chunk, vocabulary)
    columns = [python_steps.python_values(chunk.column(name)) for name in PARTS]
    rendered = []
    for row, (roles, contents, extras, variables) in enumerate(zip(*columns, strict=True)):
        if row in causes:
            continue
        try:
            if not len(roles) == len(contents) == len(extras):
                raise ConversationError("a step has left 'roles', 'contents' and 'extras' unequal")
            is_plain = roles == _WITHOUT_TEMPLATE
            if is_plain:
                text, spans = _joined(contents[0], contents[1], vocabulary)
            else:
                text, spans = answers.text_and_spans(roles, contents, extras, variables)
            if not spans:
                raise ConversationError("the conversation has no answer to train on")
            rendered.append(_Rendered(text, spans, is_plain))
        except ConversationError as error:
            causes[row] = str(error)
    return rendered, causes


def _joined(prompt: str, completion: str, vocabulary: HuggingFace) -> tuple[str, list[int]]:
    if vocabulary.eos_id is None:
        raise TaskcacheError(f"The vocabulary '{vocabulary.name}' has no EOS. Give it eos=.")
    eos = vocabulary.file.tokens[vocabulary.eos_id]
    text = prompt + completion.removesuffix(eos) + eos
    return text, [len(prompt), len(text)]


def _forgeries(chunk: Chunk, vocabulary: HuggingFace) -> dict[int, str]:
    causes = {}
    for name in PARTS[1:]:
        strings, bounds = chunks.flattened(chunk.column(name))
        found = vocabulary.find_special_spellings(strings)
        places = np.flatnonzero(found.is_valid().to_numpy(zero_copy_only=False))
        rows = np.searchsorted(bounds, places, side="right") - 1
        for row, token in zip(rows.tolist(), found.drop_null().to_pylist(), strict=True):
            causes[row] = (
                f"it spells the special token {token.decode()!r}, which could forge a turn. If that"
                ' is meant, give the vocabulary special_tokens="match"'
            )
    return causes
