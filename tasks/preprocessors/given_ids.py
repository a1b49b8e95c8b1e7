"""Readies token ids that a source or a Python step gives, in place of tokenizing them."""

import numpy as np
import seqio

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors import python_steps
from tasks.preprocessors.loss_masks import has_mask
from tasks.preprocessors.steps import Trait, chunk_step, with_traits
from tasks.preprocessors.tokens import Features
from tasks.vocabularies import markers

_FEW = 4


@chunk_step
@with_traits(Trait.FILTERS)
@stable_name("check_ids")
def check_ids(chunk: Chunk, output_features: Features, skip: bool) -> Chunk:
    """Raises for an id outside the vocabulary, or with `skip` drops its example.

    It also takes off the BOS and EOS that later steps add, unless the ids have a loss mask.
    """
    causes = {}
    for name, column in chunks.columns_of(chunk).items():
        feature = output_features.get(name)
        if not feature or isinstance(feature, seqio.ContinuousFeature):
            continue
        if not chunks.is_tokens(column.type):
            continue
        ids, offsets = chunks.rows(column)
        size = feature.vocabulary.vocab_size
        is_outside = (ids < 0) | (ids >= size)
        for row in np.flatnonzero(chunks.count_per_row(is_outside, offsets)).tolist():
            bad = ids[offsets[row] + is_outside[offsets[row] : offsets[row + 1]].argmax()]
            causes[row] = f"'{name}' has the id {bad}, and the vocabulary has 0 to {size - 1}"
        if has_mask(output_features):
            continue
        if feature.add_eos and feature.vocabulary.eos_id is not None:
            column = chunks.without_last(column, feature.vocabulary.eos_id)
        if (bos_id := markers.added_start_id(feature.vocabulary)) is not None:
            column = chunks.without_first(column, chunks.starts_with(column, bos_id))
        chunk = chunks.with_columns(chunk, {name: column})
    return without_bad_rows(chunk, causes, skip)


def without_bad_rows(chunk: Chunk, causes: dict[int, str], skip: bool) -> Chunk:
    """Raises for the first row that has a cause, unless `skip` is set and they are few."""
    is_most = len(causes) > max(chunk.num_rows - len(causes), _FEW)
    if causes and (is_most or not skip):
        advice = "To leave such rows out, give on_bad_row='skip'."
        advice = (
            "Most rows around it are bad too, which is too many to skip." if is_most else advice
        )
        row = min(causes)
        raise python_steps.blaming(TaskcacheError(f"{causes[row]}. {advice}"), chunk, row)
    return chunk.take(np.delete(np.arange(chunk.num_rows), list(causes))) if causes else chunk
