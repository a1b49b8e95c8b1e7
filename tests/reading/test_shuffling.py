"""How well sorted data is mixed, with the default sizes or with all of them scaled down."""

import csv
import gzip
import io
import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import seqio
from hypothesis import given
from hypothesis import strategies as st

import tasks
from tasks.core import chunks
from tasks.reading import sequential
from tests import helpers
from tests.helpers import decode, text_task, write

COUNT = 20_000
SORTED = [f"{n:05}" + "x" * 150 for n in range(COUNT)]
TRAIN = {"shuffle": True, "num_epochs": None}


def numbers(loader, steps):
    batches = itertools.islice(loader, steps)
    return np.array([[int(decode(row[:5])) for row in batch["targets"]] for batch in batches])


def topics(rows):
    """The mean number of the 20 in a row of numbers."""
    return np.mean([len(set(row * 20 // COUNT)) for row in rows])


def as_csv():
    file = io.StringIO()
    csv.writer(file).writerows([line] for line in ["text", *SORTED])
    return tasks.Table(write("a.csv", file.getvalue()))


def as_parquet():
    pq.write_table(pa.table({"text": SORTED}), "a.parquet")
    return tasks.Parquet("a.parquet")


def as_gzip():
    return tasks.Text(write("a.gz", gzip.compress("\n".join(SORTED).encode(), 1)))


@pytest.mark.parametrize("source", [as_csv, as_parquet, as_gzip])
def test_one_uncached_file_is_shuffled_whole(sizes, source):
    sizes(least_window_tokens=40_000)
    task = tasks.Task("t", source(), vocabulary="bytes")
    found = numbers(tasks.Loader(task, {"targets": 200}, batch_size=250, **TRAIN), 160)
    assert topics(found) > 19.9
    for epoch in found.reshape(2, COUNT):
        assert sorted(epoch) == list(range(COUNT))
        assert abs(np.corrcoef(epoch, np.arange(COUNT))[0, 1]) < 0.03


def test_above_that_size_the_buffer_holds(sizes):
    sizes(least_window_tokens=1000, pooled_bytes=0)
    task = tasks.Task("t", as_gzip(), vocabulary="bytes")
    dataset = task.get_dataset(shuffle_buffer_size=5000).take(5000)
    found = [int(text[:5]) for text in helpers.texts(dataset)]
    assert sorted(found) == list(range(5000)) and max(found[:50]) > 4000


def test_a_split_that_was_cached_in_order_is_mixed_for_every_host(tool, sizes):
    sizes(256 << 10, window_tokens=50_000, least_window_tokens=50_000)
    text_task("t", SORTED, "all", shuffle_buffer_size=500)
    tool()
    options = {"use_cached": True, "batch_size": 250, **TRAIN}
    assert topics(numbers(tasks.Loader("t", {"targets": 200}, None, "all", **options), 80)) > 19.9
    hosts = [
        numbers(
            tasks.Loader(
                "t", {"targets": 200}, None, "all", shard_info=info, seed=info.index, **options
            ),
            10,
        )
        for info in (seqio.ShardInfo(host, 8) for host in range(8))
    ]
    assert min(map(topics, hosts)) > 19.5
    assert sorted(np.ravel(hosts)) == list(range(COUNT))


def test_a_batch_holds_many_books(tool, sizes):
    """A fiftieth of books of a million tokens, in rows of 2,048."""
    sizes(5000, window_tokens=0, least_window_tokens=10_000, tokens_per_buffered_example=1300)
    text_task("t", [chr(48 + book) * 20_000 for book in range(60)])
    tool()
    loader = tasks.Loader("t", {"targets": 40}, use_cached=True, global_batch_size=32, **TRAIN)
    assert (
        np.mean([len(set(batch["targets"][:, 0])) for batch in itertools.islice(loader, 100)]) > 20
    )


def test_an_epochs_worth_of_tokens_holds_nearly_every_example_once(tool, sizes):
    """A hundredth of 100 million tokens, and of the sizes."""
    sizes(2500, window_tokens=160_000, least_window_tokens=5000, group_tokens=84_000)
    sizes(2500, first_group_tokens=1300, group_slots=0, first_group_slots=0)
    lengths = np.random.default_rng(0).lognormal(4.8, 1, 5000).astype(int) + 1
    text_task("t", ["x" * length for length in lengths])
    tool()
    options = {"use_cached": True, "global_batch_size": 16, **TRAIN}
    loader, seen = (
        tasks.Loader("t", {"targets": 200}, seqio.LMFeatureConverter(), **options),
        np.zeros(5000),
    )
    while seen.sum() < (lengths + 1).sum():
        for ids, origins in zip(next(loader)["decoder_segment_ids"], loader.origins(), strict=True):
            np.add.at(seen, [origin.line - 1 for origin in origins], np.bincount(ids)[1:])
    assert np.maximum(lengths + 1 - seen, 0).sum() < 0.02 * seen.sum()


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=9)),
    st.integers(0, 6),
    st.integers(0, 30),
    st.integers(0, 60),
)
def test_pools_do_not_depend_on_how_a_source_cuts_its_chunks(parts, examples, least, more):
    expected, most = [[]], least + more
    for size in itertools.chain(*parts):
        expected[-1].append(size)
        if sum(expected[-1]) >= most or (
            sum(expected[-1]) >= least and len(expected[-1]) >= examples
        ):
            expected.append([])
    given = [
        pa.record_batch({"x": pa.array([b"four" * n for n in part], chunks.TEXT)}) for part in parts
    ]
    pools = sequential._in_pools(given, examples, least, most)
    assert [chunks.sizes(pool).tolist() for pool in pools] == list(filter(None, expected))
