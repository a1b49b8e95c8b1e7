import itertools

import numpy as np
import pyarrow as pa
import pytest
import seqio
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tasks.batching import arrangement
from tasks.batching.model_features import ModelFeatures
from tests import helpers

LM = seqio.LMFeatureConverter


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        LM,
        seqio.EncDecFeatureConverter,
        seqio.PrefixLMFeatureConverter,
        lambda **k: seqio.PrefixLMFeatureConverter(False, **k),
    ],
)
def test_features_are_seqios_row_for_row(kind, pack):
    converter = kind(pack=pack, bos_id=5)
    lengths = {name: {"inputs": 9, "targets": 14}[name] for name in converter.TASK_FEATURES}
    random = np.random.default_rng(0)
    examples = [
        {
            name: random.integers(1, 99, random.integers(1, most + 1)).tolist()
            for name, most in lengths.items()
        }
        for _ in range(60)
    ]
    chunk = pa.RecordBatch.from_pylist(
        examples, pa.schema(dict.fromkeys(lengths, pa.large_list(pa.int32())))
    )
    features = ModelFeatures.of(converter, lengths, has_mask=False)
    rows = (
        arrangement.packed(features.lengths(chunk), features.widths)
        if pack
        else arrangement.one_each(60, features.widths)
    )
    ours = features.build(chunk, rows)(0, len(rows))

    # A full example after each row makes seqio's packer close the row there.
    full = {name: [1] * most for name, most in lengths.items()}
    fed = [
        x
        for start, stop in itertools.pairwise(rows.bounds)
        for x in (*(examples[i] for i in rows.examples[start:stop]), full)
    ]
    signature = {name: tf.TensorSpec([None], tf.int32) for name in lengths}
    for row in range(0, len(rows), 7):
        start = rows.bounds[row] + row
        part = fed[start : rows.bounds[row + 1] + row]
        dataset = tf.data.Dataset.from_generator(part.__iter__, output_signature=signature)
        assert helpers.plain(converter(dataset, lengths)) == [
            {name: array[row].tolist() for name, array in ours.items()}
        ]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), min_size=1), st.integers(29, 99))
def test_arrangements_hold_every_example_once_and_within_bounds(pairs, budget):
    lengths = np.array(pairs)
    for arranged in (
        arrangement.packed(lengths, [9, 20]),
        arrangement.budgeted(lengths, budget, 0),
        arrangement.budgeted_in_few_shapes(lengths, budget, [9, 20], 0),
    ):
        assert sorted(arranged.examples) == list(range(len(pairs)))
        for slot, (start, stop) in enumerate(itertools.pairwise(arranged.bounds)):
            inside = lengths[arranged.examples[start:stop]]
            assert (
                (inside.sum(axis=0) if arranged.is_packed else inside) <= arranged.widths[slot]
            ).all()
            assert arranged.is_packed or len(inside) <= arranged.heights[slot] <= budget / max(
                1, arranged.widths[slot].sum()
            )
