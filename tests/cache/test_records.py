"""Our batched writer and parser, against protobuf and TensorFlow's own reader."""

import numpy as np
import pyarrow as pa
import pytest
import seqio
import tensorflow as tf
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from tasks.bridge import tf_data, tf_specs
from tasks.cache import decoding, encoding, features
from tasks.core import chunks
from tests import helpers

FLOATS = st.floats(width=32, allow_nan=False)
COLUMNS = {
    "ids": (st.lists(st.integers(0, 300_000)), pa.large_list(pa.int32())),
    "wide": (st.integers(-(2**63), 2**63 - 1), pa.int64()),
    "flags": (st.lists(st.booleans()), pa.large_list(pa.bool_())),
    "text": (st.binary(max_size=200), chunks.TEXT),
    "wörds": (st.lists(st.binary()), pa.large_list(chunks.TEXT)),
    "matrix": (
        st.lists(st.lists(FLOATS, min_size=2, max_size=2)),
        pa.large_list(pa.list_(pa.float32(), 2)),
    ),
    "ragged": (
        st.lists(st.lists(st.lists(st.integers(-5, 5), max_size=3), max_size=3), max_size=3),
        pa.large_list(pa.large_list(pa.large_list(pa.int32()))),
    ),
}
SCHEMA = pa.schema(sorted((name, kind) for name, (_, kind) in COLUMNS.items()))
EXAMPLES = st.lists(
    st.fixed_dictionaries({name: values for name, (values, _) in COLUMNS.items()}),
    min_size=2,
    max_size=6,
)


def parser(schema):
    return decoding.Parser(
        {"features": features.describe(schema), "seqio_version": "0.0.20"}, LookupError
    )


@settings(max_examples=25)
@given(EXAMPLES)
def test_records_hold_what_seqio_would_write_and_parse_back(examples):
    chunk = pa.RecordBatch.from_pylist(examples, SCHEMA).slice(1)
    data = b"".join(encoding.records(chunk).to_pylist())
    messages = list(tf.compat.v1.io.tf_record_iterator(helpers.write("shard", data)))
    for message, example in zip(messages, examples[1:], strict=True):
        tensors = {
            "ids": np.array(example["ids"], np.int32),
            "wide": np.int64(example["wide"]),
            "flags": np.array(example["flags"], np.int64),
            "text": example["text"],
            "wörds": tf.constant(example["wörds"], tf.string),
            "matrix": np.array(example["matrix"], np.float32),
            "ragged": tf.ragged.constant(
                example["ragged"], tf.int32, ragged_rank=2, inner_shape=()
            ),
        }
        assert tf.train.Example.FromString(message) == seqio.dict_to_tfexample(tensors)
    records = decoding.Messages.of_records(np.frombuffer(bytearray(data), np.uint8), len(messages))
    assert parser(SCHEMA)(records).to_pylist() == examples[1:]
    # Protobuf orders the features in its own way, and leaves out empty lists.
    rewritten = decoding.Messages.of_list(
        [tf.train.Example.FromString(m).SerializeToString() for m in messages]
    )
    backwards = parser(SCHEMA)(rewritten[np.arange(len(messages))[::-1]])
    assert backwards.to_pylist() == examples[:0:-1]
    # Windows are cut by size, so a chunk's size is part of a saved order.
    assert backwards.nbytes == pa.RecordBatch.from_pylist(examples[1:], SCHEMA).nbytes


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 255)), max_size=3), st.integers(0, 3)
)
def test_altered_bytes_are_refused_or_read_as_protobuf_reads_them(changes, missing):
    schema = pa.schema({"ids": pa.large_list(pa.int64()), "words": pa.large_list(chunks.TEXT)})
    message = bytearray(
        seqio.dict_to_tfexample({"ids": [1, 300, -1], "words": [b"a", b"bc"]}).SerializeToString(
            deterministic=True
        )
    )
    for place, byte in changes:
        message[place % len(message)] = byte
    message = bytes(message[: len(message) - missing])
    try:
        parsed = parser(schema)(decoding.Messages.of_list([message])).to_pylist()
    except LookupError:
        assert changes or missing
        return
    assert not missing or changes
    try:
        stored = tf.train.Example.FromString(message).features.feature
    except DecodeError:  # In a part that we have no need to read.
        return
    assert parsed == [
        {
            "ids": list(stored["ids"].int64_list.value),
            "words": list(stored["words"].bytes_list.value),
        }
    ]


def test_a_field_that_runs_into_the_next_record_is_refused():
    whole = seqio.dict_to_tfexample({"a": [1, 2, 3]}).SerializeToString()
    # Only the outermost length tells that the last byte is gone.
    cut = bytes([whole[0], whole[1] - 1]) + whole[2:-1]
    with pytest.raises(LookupError, match="a"):
        parser(pa.schema({"a": pa.large_list(pa.int64())}))(decoding.Messages.of_list([cut, whole]))


def test_records_that_do_not_match_the_info_file_are_refused():
    # Two examples and two numbers, but not one each.
    values = np.array([], np.int64), np.array([1, 2])
    messages = decoding.Messages.of_list(
        [seqio.dict_to_tfexample({"a": v}).SerializeToString() for v in values]
    )
    for kind in (pa.int32(), pa.large_list(chunks.TEXT)):
        with pytest.raises(LookupError, match="a"):
            parser(pa.schema({"a": kind}))(messages)


@settings(max_examples=8)
@given(EXAMPLES)
def test_a_chunk_survives_tf_data(examples):
    dataset = tf_data.from_chunk(pa.RecordBatch.from_pylist(examples, SCHEMA))
    assert dataset.element_spec == tf_specs.spec_of(SCHEMA)
    assert helpers.plain(dataset) == examples
    assert chunks.concat(list(tf_data.to_chunks(dataset))).to_pylist() == examples


def test_seqio_reads_our_booleans(tool):
    source = seqio.FunctionDataSource(
        lambda split, shuffle_files: tf.data.Dataset.from_tensors({"a": True, "b": [False, True]}),
        ["train"],
    )
    task = seqio.TaskRegistry.add("t", source, {}, [seqio.CacheDatasetPlaceholder()])
    tool()
    assert helpers.plain(task.get_dataset(None, use_cached=True)) == [
        {"a": True, "b": [False, True]}
    ]
