"""Our batched writer and parser, against protobuf and TensorFlow's own reader."""

import numpy as np
import pyarrow as pa
import seqio
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks import chunks, tf_data
from tasks.cache import decoding, encoding, features
from tests import helpers

FLOATS = st.floats(width=32, allow_nan=False)
COLUMNS = {
    "ids": (st.lists(st.integers(0, 300_000)), pa.large_list(pa.int32())),
    "wide": (st.integers(-(2**63), 2**63 - 1), pa.int64()),
    "flags": (st.lists(st.booleans()), pa.large_list(pa.bool_())),
    "text": (st.binary(max_size=200), chunks.TEXT),
    "wörds": (st.lists(st.binary()), pa.large_list(chunks.TEXT)),
    "matrix": (st.lists(st.lists(FLOATS, min_size=2, max_size=2)), pa.large_list(pa.list_(pa.float32(), 2))),
    "ragged": (
        st.lists(st.lists(st.lists(st.integers(-5, 5), max_size=3), max_size=3), max_size=3),
        pa.large_list(pa.large_list(pa.large_list(pa.int32()))),
    ),
}
SCHEMA = pa.schema(sorted((name, kind) for name, (_, kind) in COLUMNS.items()))
EXAMPLES = st.lists(
    st.fixed_dictionaries({name: values for name, (values, _) in COLUMNS.items()}), min_size=2, max_size=6
)


@settings(max_examples=25)
@given(EXAMPLES)
def test_records_hold_what_seqio_would_write_and_parse_back(examples):
    chunk = pa.RecordBatch.from_pylist(examples, SCHEMA).slice(1)
    data = b"".join(encoding.records(chunk).to_pylist())
    messages = list(tf.compat.v1.io.tf_record_iterator(helpers.write("shard", data)))
    assert messages == decoding.messages(data)
    for message, example in zip(messages, examples[1:], strict=True):
        tensors = {
            "ids": np.array(example["ids"], np.int32),
            "wide": np.int64(example["wide"]),
            "flags": np.array(example["flags"], np.int64),
            "text": example["text"],
            "wörds": tf.constant(example["wörds"], tf.string),
            "matrix": np.array(example["matrix"], np.float32),
            "ragged": tf.ragged.constant(example["ragged"], tf.int32, ragged_rank=2, inner_shape=()),
        }
        assert tf.train.Example.FromString(message) == seqio.dict_to_tfexample(tensors)
    parse = decoding.Parser({"features": features.describe(SCHEMA), "seqio_version": "0.0.20"})
    assert parse(messages).to_pylist() == examples[1:]


@settings(max_examples=8)
@given(EXAMPLES)
def test_a_chunk_survives_tf_data(examples):
    dataset = tf_data.from_chunk(pa.RecordBatch.from_pylist(examples, SCHEMA))
    assert dataset.element_spec == tf_data.spec_of(SCHEMA)
    assert helpers.plain(dataset) == examples
    assert chunks.concat(list(tf_data.to_chunks(dataset))).to_pylist() == examples


def test_seqio_reads_our_booleans(tool):
    source = seqio.FunctionDataSource(
        lambda split, shuffle_files: tf.data.Dataset.from_tensors({"a": True, "b": [False, True]}), ["train"]
    )
    task = seqio.TaskRegistry.add("t", source, {}, [seqio.CacheDatasetPlaceholder()])
    tool()
    assert helpers.plain(task.get_dataset(None, use_cached=True)) == [{"a": True, "b": [False, True]}]
