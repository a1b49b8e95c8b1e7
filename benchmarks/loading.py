"""One pass over the same cache, through each way of reading it.

Results are the count and the sum of real tokens.
"""

import functools

import numpy as np

from benchmarks import harness

BATCH = 32
CASES = ("gcide", "books", "pairs", "handbook", "tiny", "cjk", "short", "long", "floats", "many")
ONE_PASS = {"use_cached": True, "shuffle": True, "num_epochs": 1, "seed": 0}
_LENGTHS = {"books": 8192, "long": 131_072, "cjk": 1024, "floats": 128}
_IDS = {"inputs", "targets", "encoder_input_tokens", "decoder_target_tokens"}


def build() -> None:
    harness.command(
        "-m",
        "cache_tool",
        "--module_import=benchmarks.definitions",
        "--output_cache_dir=loading_cache",
    )


def setup(case: str):
    """The case's plain task or mixture, its lengths, and its converter's class."""
    harness.import_library()
    import seqio
    import tensorflow as tf

    import benchmarks.definitions  # noqa: F401

    seqio.add_global_cache_dirs(["loading_cache"])
    provider = seqio.get_mixture_or_task(case)
    if case == "pairs":
        return provider, {"inputs": 64, "targets": 512}, seqio.EncDecFeatureConverter
    if isinstance(provider, seqio.Mixture):
        # So that seqio's pass, like ours, holds every example.
        sample = functools.partial(
            tf.data.Dataset.sample_from_datasets, stop_on_empty_dataset=False
        )
        whole = seqio.Mixture("whole", provider.tasks, seqio.mixing_rate_num_examples, sample)
        provider.get_dataset = whole.get_dataset
    return (
        provider,
        {"targets": _LENGTHS.get(case, 512)},
        None if case == "floats" else seqio.LMFeatureConverter,
    )


def tally(batches) -> tuple[int, int]:
    count = total = 0
    for batch in batches:
        for name in _IDS.intersection(batch):
            count += int(np.count_nonzero(batch[name]))
            total += int(batch[name].view(f"i{batch[name].itemsize}").sum())
    return count, total


def batches(provider, lengths, converter, way: str, **changes) -> tuple[int, int]:
    import seqio

    import tasks

    options = {**ONE_PASS, **changes}
    if way == "seqio":
        dataset = (
            seqio.get_dataset(provider, lengths, converter(), **options)
            if converter
            else provider.get_dataset(lengths, **options)
        )
        found = dataset.batch(BATCH).prefetch(2).as_numpy_iterator()
    else:
        loader = tasks.Loader(
            provider, lengths, converter and converter(), batch_size=BATCH, **options
        )
        found = loader.as_dataset().as_numpy_iterator() if way == "as_dataset" else loader
    return tally(found)


def read_batches(case: str, way: str):
    return harness.timed(functools.partial(batches, *setup(case), way))


def as_ours(provider):
    import seqio

    import tasks

    if isinstance(provider, seqio.Task):
        return tasks.Task(
            provider.name, provider.source, provider.output_features, provider.preprocessors
        )
    return tasks.Mixture(provider.name, list(map(as_ours, provider.tasks)), tasks.rates.Examples())


def with_own_step(task, kind: str):
    """The task with a "map" or a "filter" after its cache."""
    import seqio
    import tensorflow as tf

    steps = {
        "map": [seqio.map_over_dataset(lambda x: {"targets": x["targets"][::-1]})],
        "filter": [lambda dataset: dataset.filter(lambda x: tf.size(x["targets"]) > 9)],
    }
    return task.replace(
        preprocessors=[*task.preprocessors[:3], *steps[kind], *task.preprocessors[3:]]
    )


def read_examples(case: str, way: str):
    provider, lengths, _ = setup(case)
    provider = provider if way == "seqio" else as_ours(provider)
    return harness.timed(
        lambda: tally(provider.get_dataset(lengths, **ONE_PASS).as_numpy_iterator())
    )


def run() -> None:
    build()
    for case in CASES:
        ours, theirs = (harness.call(read_batches, case, way) for way in ("Loader", "seqio"))
        harness.compare(f"{case}, Loader", ours, "seqio", theirs)
        harness.compare(
            f"{case}, as_dataset", harness.call(read_batches, case, "as_dataset"), "seqio", theirs
        )
        ours, theirs = harness.both_ways(read_examples, case)
        harness.compare(f"{case}, get_dataset", ours, "seqio", theirs)
