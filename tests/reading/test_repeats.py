"""The shortcuts for tiny tasks, against the general ways."""

import functools
import itertools

import pytest
import seqio
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tasks
from tasks.bridge.descriptions import describe
from tasks.reading import repeats
from tasks.reading.pipeline import Pipeline, Request
from tests import helpers

FILES = st.lists(
    st.lists(st.text("abcdef", min_size=1, max_size=9), max_size=3), min_size=1, max_size=10
).filter(any)
NUMBERS = itertools.count()


def taken(stream, counts):
    """Each count's examples, and the state after them."""
    results = []
    for count in counts:
        rows = []
        while len(rows) < count and (part := stream.take(count - len(rows))) is not None:
            rows += part.to_pylist()
        results.append((rows, stream.state()))
    return results


@settings(max_examples=40)
@given(
    FILES,
    st.booleans(),
    st.booleans(),
    st.sampled_from([3, None]),
    st.lists(st.integers(0, 70), min_size=2, max_size=4),
)
def test_examples_and_states_are_those_of_the_general_stream(
    tool, monkeypatch, files, cached, shuffle, epochs, counts
):
    name = f"t{next(NUMBERS)}"
    for number, lines in enumerate(files):
        helpers.write(f"{name}/{number}.txt", lines)
    task = tasks.Task(name, tasks.Text(f"{name}/*.txt"), vocabulary="bytes")
    rekeys = [functools.partial(seqio.preprocessors.rekey, key_map={"targets": "targets"})] * (
        len(files) % 2
    )
    tasks.register(task := task.replace(preprocessors=[*rekeys, *task.preprocessors]))
    if cached:
        tool(f"--tasks={name}")
    request = Request(
        {"targets": 6}, use_cached=cached, shuffle=shuffle, num_epochs=epochs, count_trimmed=True
    )
    quick = Pipeline(describe(task), request)
    assert isinstance(quick.stream(5), repeats.RepeatStream)
    with monkeypatch.context() as patch:
        patch.setattr("tasks.reading.windows.TINY_BYTES", 0)
        expected = taken(Pipeline(describe(task), request).stream(5), counts)
    assert taken(quick.stream(5), counts) == expected
    assert taken(quick.stream(5, expected[0][1]), counts[1:]) == expected[1:]


def test_random_steps_still_differ_by_epoch():
    steps = [seqio.preprocessors.tokenize, tasks.preprocessors.prefix_lm]
    task = helpers.text_task(
        "t", ["abcdefghijklmnop"], preprocessors=steps, output_features=["inputs", "targets"]
    )
    examples = task.get_dataset({"inputs": 16, "targets": 16}, num_epochs=30, seed=0)
    assert len(set(helpers.texts(examples, "inputs"))) > 3


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_stream_of_seqios_source_has_the_examples_of_its_dataset(files, seeded):
    for number in range(files):
        helpers.write(f"t/{number}.txt", [f"{number} {word}" for word in ("one", "two", "three")])

    @seqio.map_over_dataset(num_seeds=1)
    def noisy(line, seed):
        return line + tf.strings.as_string(tf.random.stateless_uniform([], seed))

    steps = [
        *[noisy] * seeded,
        seqio.map_over_dataset(lambda line: {"targets": line}),
        seqio.preprocessors.tokenize,
    ]
    features = {"targets": seqio.Feature(seqio.ByteVocabulary())}
    task = seqio.Task(
        "t",
        seqio.TextLineDataSource({"train": "t/*"}),
        features,
        [*steps, seqio.CacheDatasetPlaceholder()],
    )
    pipeline = Pipeline(describe(task), Request({"targets": 32}, num_epochs=20))
    ((rows, _),) = taken(pipeline.stream(5), [1000])
    assert rows and [helpers.decode(row["targets"]) for row in rows] == helpers.texts(
        pipeline.dataset(5)
    )


def test_a_reader_of_the_users_is_asked_in_each_epoch():
    with tf.io.TFRecordWriter("t.tfrecord") as writer:
        for number in range(5):
            writer.write(seqio.dict_to_tfexample({"targets": [number + 1]}).SerializeToString())
    source = seqio.TFExampleDataSource(
        {"train": "t.tfrecord"},
        {"targets": tf.io.FixedLenFeature([1], tf.int64)},
        reader_cls=lambda path: tf.data.TFRecordDataset(path).shuffle(5).take(2),
    )
    task = seqio.Task(
        "t",
        source,
        {"targets": seqio.Feature(seqio.PassThroughVocabulary(9), False, dtype=tf.int64)},
    )
    ((rows, _),) = taken(
        Pipeline(describe(task), Request({"targets": 1}, num_epochs=100)).stream(5), [1000]
    )
    assert {row["targets"][0] for row in rows} == {1, 2, 3, 4, 5}
