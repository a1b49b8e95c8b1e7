import itertools

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tasks

LENGTHS = [1, 2, 1, 4, 3, 1, 2, 2, 3]


def bucketize(lengths, budget, **options):
    return list(tasks.max_token_bucketize(lengths, budget, len_fn=lambda length: length, **options))


def test_known_batches():
    assert bucketize(LENGTHS, 5) == [[1, 1, 1, 2], [2, 2], [3], [3], [4]]
    assert bucketize(LENGTHS, 4, buffer_size=4) == [[1, 1, 1], [2, 2], [2], [3], [3], [4]]
    assert bucketize([3, 4, 5], 7, include_padding=True) == [[3], [4], [5]]
    assert bucketize([*LENGTHS, 9], 5, min_len=2, max_len=2) == [[2, 2], [2]]


def test_buffer_size_counts_examples_and_not_tokens():
    for length in (1, 1000):
        read = itertools.count()
        next(tasks.max_token_bucketize(("x" * length for _ in read), length, buffer_size=50))
        assert next(read) == 51


@given(st.lists(st.integers(0, 9)), st.integers(9, 30), st.integers(1, 9), st.booleans())
def test_nothing_is_lost_and_the_budget_holds(lengths, budget, size, padding):
    batches = bucketize(lengths, budget, buffer_size=size, include_padding=padding)
    assert sorted(itertools.chain(*batches)) == sorted(lengths)
    assert all((len(batch) * max(batch) if padding else sum(batch)) <= budget for batch in batches)


@pytest.mark.parametrize("len_fn", [None, lambda example: example["n"].numpy()])
def test_a_dataset_gives_ragged_batches(len_fn):
    dataset = tf.data.Dataset.from_tensor_slices(LENGTHS).map(
        lambda n: {
            "targets": tf.range(n),
            "n": n,
            "deep": tf.zeros([0, 2])[: n // 9],
            "text": "a\0",
        }
    )
    batches = list(tasks.max_token_bucketize(dataset, 5, len_fn))
    assert batches[0]["text"].numpy().tolist() == [b"a\0"] * 4
    assert [batch["n"].numpy().tolist() for batch in batches] == bucketize(LENGTHS, 5)
    assert batches[0]["targets"].to_list() == [[0], [0], [0], [0, 1]]


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 3},
        {"budget": 0},
        {"buffer_size": 0},
        {"min_len": -1},
        {"max_len": 6},
        {"min_len": 3, "max_len": 2},
    ],
)
def test_bad_arguments_and_oversized_examples_are_refused(options):
    with pytest.raises(tasks.TaskcacheError):
        bucketize(LENGTHS, **{"budget": 5, **options})
