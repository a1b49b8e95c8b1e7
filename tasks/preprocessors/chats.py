"""The step that turns conversations into ids and a loss mask."""

import functools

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
from tasks.vocabularies.boundaries import boundaries_of
from tasks.vocabularies.chat_template import ChatTemplate, ConversationError
from tasks.vocabularies.hugging_face import HuggingFace

# The features that a `Chat` gives.
JSON_PARTS = ("extras", "variables")
PARTS = ("roles", "contents", *JSON_PARTS)
_WITHOUT_TEMPLATE = ["prompt", "completion"]

_answers_of = functools.lru_cache(64)(Answers)


@chunk_step
@with_traits(Trait.TOKENIZES | Trait.FILTERS)
@stable_name("tokenize_chats")
def tokenize_chats(chunk: Chunk, template: ChatTemplate, skip: bool, keep_text: bool) -> Chunk:
    """Raises for a conversation that cannot be rendered, or with `skip` drops it."""
    if missing := [name for name in PARTS if name not in chunk.schema.names]:
        raise TaskcacheError(f"A step has dropped {missing}, which a conversation needs.")
    made = {"targets": chunks.from_arrays([]), LOSS_MASK: chunks.from_arrays([])}
    rendered: list[tuple[str, list[int], bool]] = []
    if chunk.num_rows:
        vocabulary = template.vocabulary
        boundaries = boundaries_of(vocabulary.file, vocabulary.special_spellings)
        answers = _answers_of(template, boundaries.pattern)
        with python_steps.on_the_clock():
            rendered, causes = _rendered(chunk, answers, vocabulary)
        chunk = given_ids.without_bad_rows(chunk, causes, skip)
    texts = [text for text, _, _ in rendered]
    if texts:
        _, spans, are_plain = zip(*rendered, strict=True)
        ids = boundaries.encode(texts)
        made = {"targets": ids, LOSS_MASK: boundaries.marked(texts, ids, spans)}
        if any(are_plain) and (bos_id := markers.added_start_id(vocabulary)) is not None:
            lacks = np.array(are_plain) & ~chunks.starts_with(ids, bos_id)
            made["targets"] = chunks.prepended(ids, bos_id, lacks)
            made[LOSS_MASK] = chunks.prepended(made[LOSS_MASK], 0, lacks)
    if keep_text:
        made["targets" + PRETOKENIZED] = pa.array(texts, chunks.TEXT)
    return chunks.with_columns(chunk.drop_columns(list(PARTS)), made)


def template_of(step: steps.Preprocessor) -> ChatTemplate | None:
    """None for any other step."""
    function, keywords = steps.function_and_keywords(step)
    return keywords["template"] if function is tokenize_chats else None


def _rendered(
    chunk: Chunk, answers: Answers, vocabulary: HuggingFace
) -> tuple[list[tuple[str, list[int], bool]], dict[int, str]]:
    """Each good row's text, its spans and whether it had no template; and each bad row's cause."""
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
            rendered.append((text, spans, is_plain))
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
