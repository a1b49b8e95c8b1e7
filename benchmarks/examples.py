"""`get_dataset` against seqio's, however its examples are used,
and the wait for the first example or batch.
"""

import itertools
import time

from benchmarks import harness, loading
from benchmarks.inputs import SIZES
from benchmarks.loading import ONE_PASS

CASES = ("gcide", "books", "pairs", "handbook", "tiny", "long", "floats")


def _in_tf_data(dataset) -> list[int]:
    """The count and the sum of the targets, in examples that never reach Python."""
    import tensorflow as tf

    def tally(example):
        ids = tf.cast(tf.bitcast(example["targets"], tf.int32), tf.int64)
        return tf.stack([tf.size(ids, tf.int64), tf.reduce_sum(ids)])

    tallies = dataset.map(tally, num_parallel_calls=128).batch(1024)
    return (
        tallies.reduce(tf.zeros(2, tf.int64), lambda total, some: total + tf.reduce_sum(some, 0))
        .numpy()
        .tolist()
    )


def _task(case: str, way: str):
    provider, lengths, converter = loading.setup(case)
    return provider if way == "seqio" else loading.as_ours(provider), lengths, converter


def within_tf_data(case: str, way: str):
    task, lengths, _ = _task(case, way)
    return harness.timed(lambda: _in_tf_data(task.get_dataset(lengths, **ONE_PASS)))


def with_converter(case: str, way: str):
    """seqio's own packer and converter, on top of either task."""
    setup = _task(case, way)
    return harness.timed(lambda: loading.batches(*setup, "seqio"))


def on_many_hosts(way: str):
    """A task of 100 examples, repeated on one host of 64.

    Each side divides it in its own way, so all are tallied.
    """
    task, lengths, _ = _task("tiny", way)
    import seqio

    def part(host: int, epochs: int | None):
        return task.get_dataset(
            lengths, **{**ONE_PASS, "num_epochs": epochs, "shard_info": seqio.ShardInfo(host, 64)}
        )

    seconds, _ = harness.timed(lambda: _in_tf_data(part(0, None).take(30_000)))
    return seconds, loading.tally(
        example for host in range(64) for example in part(host, 1).as_numpy_iterator()
    )


def first_example(case: str, way: str):
    """In a new process, where Numba's kernels are loaded and functions are traced.

    The whole pass is tallied.
    """
    import tasks  # noqa: F401  As a trainer does, with nothing put off.

    task, lengths, _ = _task(case, way)
    start = time.perf_counter()
    examples = task.get_dataset(lengths, **ONE_PASS).as_numpy_iterator()
    first = next(examples)
    return time.perf_counter() - start, loading.tally(itertools.chain([first], examples))


def first_batches(kind: str, count: int, way: str):
    """Endless batches of three lines, of which a loader's first group holds 10,000 epochs.

    The result is their ids.
    """
    task, _, converter = loading.setup("toy")
    import numpy as np
    import seqio

    import tasks

    task = loading.with_own_step(task, "map") if kind == "own map" else task
    options = {**ONE_PASS, "num_epochs": None, "use_cached": kind != "no cache", "batch_size": 8}
    make = seqio.get_dataset if way == "seqio" else tasks.Loader

    def work():
        batches = itertools.islice(make(task, {"targets": 64}, converter(), **options), count)
        return np.setdiff1d([batch["decoder_target_tokens"] for batch in batches], [0]).tolist()

    return harness.timed(work)


def run() -> None:
    loading.build()
    for label, *call in (
        *((f"{case}, within tf.data", within_tf_data, case) for case in CASES),
        ("cjk, through seqio.get_dataset", with_converter, "cjk"),
        ("tiny, on one host of 64", on_many_hosts),
        *((f"{case}, the first example", first_example, case) for case in SIZES),
        *(
            (f"toy, {kind}, the first {count} of Loader", first_batches, kind, count)
            for kind, count in itertools.product(("cached", "no cache", "own map"), (1, 100))
        ),
    ):
        ours, theirs = harness.both_ways(*call)
        harness.compare(label, ours, "seqio", theirs)
