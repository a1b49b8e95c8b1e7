import itertools

import pyarrow as pa
import pytest
import seqio
from hypothesis import given
from hypothesis import strategies as st

import tasks
from tasks.preprocessors import concatenate, prefix_lm, span_corruption, split_long
from tasks.preprocessors.running import Steps
from tests import helpers

P = seqio.preprocessors
FEATURES = dict.fromkeys(["inputs", "targets"], seqio.Feature(tasks.vocabulary("bytes", 100)))
CHUNKS = st.lists(
    st.lists(st.lists(st.integers(3, 258), max_size=60), max_size=4), min_size=1, max_size=3
)


def run(step, lengths, parts, seed=0):
    steps, carried, kind = Steps([step], FEATURES, lengths), {}, pa.large_list(pa.int32())
    chunks = [pa.record_batch({"targets": pa.array(part, kind)}) for part in parts]
    return [
        row
        for chunk in chunks
        for row in steps.on_chunk(chunk, seed, carried, chunk is chunks[-1]).to_pylist()
    ]


def joined(parts):
    return [token for part in parts for document in part for token in document]


@given(CHUNKS, st.integers(1, 20))
def test_splitting_and_joining_keep_every_token(parts, length):
    pieces, windows = (
        [row["targets"] for row in run(step, {"targets": length}, parts)]
        for step in (split_long, concatenate)
    )
    assert joined([pieces]) == joined([windows]) == joined(parts)
    assert all(len(piece) <= length for piece in pieces)
    assert all(len(window) == length for window in windows[:-1])


@given(CHUNKS, st.integers(1, 20), st.integers(1, 20))
def test_prefix_lm_keeps_every_token(parts, inputs, targets):
    rows = run(prefix_lm, {"inputs": inputs, "targets": targets}, parts)
    assert joined([row["inputs"], row["targets"]] for row in rows) == joined(parts)
    assert all(len(row["inputs"]) <= inputs and 0 < len(row["targets"]) <= targets for row in rows)


@given(CHUNKS, st.integers(4, 70), st.integers(0, 9))
def test_filling_the_spans_back_in_gives_the_text(parts, length, seed):
    restored = []
    for row in run(span_corruption, {"inputs": length, "targets": length}, parts, seed):
        starts = [index for index, token in enumerate(row["targets"]) if token > 258]
        assert [row["targets"][start] for start in starts] == list(
            range(358, 358 - len(starts), -1)
        )
        spans = {
            row["targets"][a]: row["targets"][a + 1 : b]
            for a, b in itertools.pairwise([*starts, None])
        }
        restored += [each for token in row["inputs"] for each in spans.get(token, [token])]
        assert len(row["inputs"]) < length and all(spans.values())
    assert restored == joined(parts)


def test_t5s_lengths_and_too_few_sentinels():
    first, _ = run(span_corruption, {"inputs": 512, "targets": 114}, [[[9] * 569]])
    assert (len(first["inputs"]), len(first["targets"])) == (511, 113)
    with pytest.raises(tasks.TaskcacheError, match="Raise it to 114"):
        run(span_corruption, {"inputs": 512, "targets": 100}, [[]])
    task = helpers.text_task("t", ["x"], preprocessors=[P.tokenize, span_corruption])
    with pytest.raises(tasks.TaskcacheError, match="needs 28 sentinel ids"):
        task.get_dataset({"inputs": 512, "targets": 114})


@pytest.mark.parametrize("foreign", [[], [lambda dataset: dataset.take(-1)]])
def test_random_steps_differ_by_epoch_and_host_and_repeat_with_the_seed(foreign):
    task = helpers.text_task(
        "t",
        ["x" * 60] * 2,
        preprocessors=[P.tokenize, seqio.CacheDatasetPlaceholder(), *foreign, prefix_lm],
    )

    def cuts(host):
        dataset = task.get_dataset(
            {"inputs": 60, "targets": 60},
            shuffle=False,
            seed=1,
            shard_info=seqio.ShardInfo(host, 2),
            num_epochs=8,
        )
        return [len(example["inputs"]) for example in dataset]

    assert cuts(0) == cuts(0) != cuts(1)
    assert len(set(cuts(0))) > 3


@pytest.mark.parametrize("seed", [42, None])
@pytest.mark.parametrize("objective", [span_corruption, prefix_lm])
@pytest.mark.parametrize("foreign", [[], [seqio.map_over_dataset(lambda example: example)]])
def test_unshuffled_passes_are_equal(objective, foreign, seed):
    """Evaluation zips a dataset with its converted copy."""
    steps = [P.tokenize, objective, *foreign]
    vocabulary = tasks.vocabulary("bytes", 100)
    task = helpers.text_task("t", helpers.prose(40), preprocessors=steps, vocabulary=vocabulary)
    for provider in (task, tasks.Mixture("m", [task], 1)):
        lengths = {"inputs": 64, "targets": 64}
        dataset = provider.get_dataset(lengths, shuffle=False, seed=seed, num_epochs=1)
        assert helpers.plain(dataset) == helpers.plain(dataset) != []
