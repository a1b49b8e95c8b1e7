"""Readies token ids that a source or a Python step gives, in place of tokenizing them."""

import numpy as np
import pyarrow as pa
import seqio

from tasks.core import chunks
from tasks.core.chunks import Chunk
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.preprocessors import python_steps
from tasks.preprocessors.steps import Trait, chunk_step, with_traits
from tasks.preprocessors.tokens import Features

_FEW = 4


@chunk_step
@with_traits(Trait.FILTERS)
@stable_name("check_ids")
def check_ids(chunk: Chunk, output_features: Features, skip: bool) -> Chunk:
    """Raises for an id outside the vocabulary, or with `skip` drops its example.

    It also takes off a last EOS, since a later step appends one.
    """
    is_good = np.ones(chunk.num_rows, bool)
    for name, column in chunks.columns_of(chunk).items():
        feature = output_features.get(name)
        if not feature or isinstance(feature, seqio.ContinuousFeature):
            continue
        if not chunks.is_tokens(column.type):
            continue
        ids, offsets = chunks.rows(column)
        size = feature.vocabulary.vocab_size
        is_outside = (ids < 0) | (ids >= size)
        is_good &= chunks.count_per_row(is_outside, offsets) == 0
        is_most = int((~is_good).sum()) > max(int(is_good.sum()), _FEW)
        if is_outside.any() and (is_most or not skip):
            advice = "To leave such rows out, give on_bad_row='skip'."
            error = TaskcacheError(
                f"'{name}' has the id {ids[is_outside][0]}, and the vocabulary has 0 to {size - 1}."
                f" {'So have most rows around it: is it the right one?' if is_most else advice}"
            )
            raise python_steps.blaming(
                error, chunk, int(np.searchsorted(offsets, is_outside.argmax(), "right")) - 1
            )
        if feature.add_eos and feature.vocabulary.eos_id is not None:
            column = chunks.without_last(column, feature.vocabulary.eos_id)
        chunk = chunks.with_columns(chunk, {name: column})
    return chunk if is_good.all() else chunk.filter(pa.array(is_good))
