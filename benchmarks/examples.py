"""`get_dataset` of our `Task` against that of seqio's, however its examples are used."""

import time

from benchmarks import harness, loading
from benchmarks.loading import ONE_PASS

CASES = ("gcide", "books", "pairs", "handbook", "tiny", "long", "floats")


def _in_tf_data(dataset) -> int:
    """The count of tokens, in examples that never reach Python."""
    import tensorflow as tf

    sizes = dataset.map(lambda example: tf.size(example["targets"]), num_parallel_calls=128).batch(1024)
    return int(sizes.reduce(0, lambda count, some: count + tf.reduce_sum(some)))


def _task(case: str, way: str):
    provider, lengths, converter = loading.setup(case)
    return provider if way == "seqio" else loading.as_ours(provider), lengths, converter


def within_tf_data(case: str, way: str):
    task, lengths, _ = _task(case, way)
    return harness.timed(lambda: _in_tf_data(task.get_dataset(lengths, **ONE_PASS)))


def with_own_step(kind: str, use_cached: bool, way: str):
    task, lengths, _ = _task("gcide", way)
    task = loading.with_own_step(task, kind)
    return harness.timed(lambda: _in_tf_data(task.get_dataset(lengths, **{**ONE_PASS, "use_cached": use_cached})))


def with_converter(case: str, way: str):
    """seqio's own packer and converter, on top of either task."""
    setup = _task(case, way)
    return harness.timed(lambda: loading.batches(*setup, "seqio"))


def with_own_converter(way: str):
    task, lengths, converter = loading.setup("cjk")
    own = type("Own", (converter,), {})
    return harness.timed(lambda: loading.batches(task, lengths, own, way))


def on_many_hosts(way: str):
    """A task of 100 examples, repeated on one host of 64."""
    task, lengths, _ = _task("tiny", way)
    import seqio

    options = {**ONE_PASS, "num_epochs": None, "shard_info": seqio.ShardInfo(0, 64)}
    return harness.timed(lambda: _in_tf_data(task.get_dataset(lengths, **options).take(30_000)))


def first_example(case: str, way: str):
    """In a new process, where Numba's kernels are loaded and functions are traced."""
    task, lengths, _ = _task(case, way)
    start = time.perf_counter()
    next(iter(task.get_dataset(lengths, **ONE_PASS)))
    return time.perf_counter() - start, None


def run() -> None:
    loading.build()
    for label, *call in (
        *((f"{case}, within tf.data", within_tf_data, case) for case in CASES),
        ("gcide, a map of the user's after the cache", with_own_step, "map", True),
        ("gcide, a filter of the user's after the cache", with_own_step, "filter", True),
        ("gcide, no cache", with_own_step, "none", False),
        ("cjk, through seqio.get_dataset", with_converter, "cjk"),
        ("cjk, Loader with a converter of the user's", with_own_converter),
        ("tiny, on one host of 64", on_many_hosts),
        ("tiny, the first example", first_example, "tiny"),
        ("gcide, the first example", first_example, "gcide"),
    ):
        ours, theirs = harness.both_ways(*call)
        # Hosts get other examples from each side.
        harness.compare(label, ours, "seqio", theirs, same=call != [on_many_hosts])
