"""Many tasks in nested mixtures against seqio, and the shares that the 26 languages really get."""

import itertools

from benchmarks import harness
from benchmarks.inputs import T5

SIZES = (20, 200, 2000)


def _define(count: int, ours: bool):
    import seqio

    import tasks

    steps = [
        seqio.preprocessors.tokenize,
        seqio.CacheDatasetPlaceholder(),
        seqio.preprocessors.append_eos_after_trim,
    ]
    features = {"targets": seqio.Feature(tasks.vocabulary(T5))}
    task, mixture = (tasks.Task, tasks.Mixture) if ours else (seqio.Task, seqio.Mixture)
    members = [
        task(f"t{index}", tasks.Text(f"corpus/many/{index}.txt"), features, steps)
        for index in range(count)
    ]
    rate = tasks.rates.Tokens(temperature=2) if ours else seqio.mixing_rate_num_examples
    tasks.register(
        members,
        mixture(
            "all", [mixture(f"m{i}", members[i : i + 10], rate) for i in range(0, count, 10)], 1
        ),
    )
    seqio.set_global_cache_dirs(["mixing_cache"])


def build(count: int) -> tuple[float, float]:
    harness.import_library()
    import cache_tool

    defining, _ = harness.timed(lambda: _define(count, True), 1)
    building, status = harness.timed(
        lambda: cache_tool.main(
            ["--module_import=tasks", "--output_cache_dir=mixing_cache", "--overwrite"]
        ),
        1,
    )
    assert status == 0
    return building, defining


def define_in_gin(count: int) -> tuple[float, None]:
    harness.import_library()
    import tasks

    lines = [
        f"Task.vocabulary = '{T5}'",
        "all/Mixture.tasks = ['t.*']",
        "all/Mixture.default_rate = @Tokens()",
    ]
    for index in range(count):
        lines += [
            f"t{index}/Task.source = @Text()",
            f"t{index}/Text.files = 'corpus/many/{index}.txt'",
        ]
    return harness.timed(lambda: tasks.load(gin_bindings=lines), 1)[0], None


def first_batch(count: int, way: str) -> tuple[float, dict]:
    """Each side draws other examples, so the result is only the batch's shapes."""
    harness.import_library()

    import seqio

    import tasks

    _define(count, way != "seqio")
    arguments = {
        "use_cached": True,
        "shuffle": True,
        "num_epochs": None,
        "seed": 0,
        "batch_size": 32,
    }
    make = tasks.Loader if way == "Loader" else seqio.get_dataset
    converter = seqio.LMFeatureConverter()
    seconds, batch = harness.timed(
        lambda: next(iter(make("all", {"targets": 512}, converter, **arguments))), 1
    )
    return seconds, {name: list(array.shape) for name, array in batch.items()}


def shares(steps: str) -> tuple[float, float]:
    """The worst relative error of a language's share of source characters,
    over 400,000 examples.
    """
    harness.import_library()
    import collections

    import seqio

    import cache_tool
    import tasks

    last = {
        "split": tasks.preprocessors.append_eos_and_fit,
        "trimmed": seqio.preprocessors.append_eos_after_trim,
    }[steps]
    listed = [seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder(), last]
    mixture = tasks.Mixture("m", ["hb_.*"], tasks.rates.Characters(temperature=3))
    tasks.register(
        tasks.TaskPerFile(
            "hb", tasks.Text("corpus/handbook/*.txt"), vocabulary=T5, preprocessors=listed
        ),
        mixture,
    )
    assert (
        cache_tool.main(
            ["--module_import=tasks", "--output_cache_dir=mixing_cache", "--enable_char_counts"]
        )
        == 0
    )
    seqio.set_global_cache_dirs(["mixing_cache"])
    loader = tasks.Loader(
        "m", {"targets": 128}, use_cached=True, shuffle=True, num_epochs=None, batch_size=1000
    )
    seconds, _ = harness.timed(lambda: collections.deque(itertools.islice(loader, 400), 0), 1)
    received = {}
    for task in mixture.tasks:
        stats, counts = task.get_cached_stats(), loader.counts()[task.name]
        # Trimmed, each example has an EOS; split, each document.
        share = stats["targets_tokens"] / (stats["targets_tokens"] + stats["examples"])
        text_tokens = (
            counts["tokens"] - counts["examples"]
            if steps == "trimmed"
            else counts["tokens"] * share
        )
        received[task.name] = text_tokens * stats["targets_source_chars"] / stats["targets_tokens"]
    return seconds, max(
        abs(received[name] / sum(received.values()) / share - 1)
        for name, share in mixture.shares().items()
    )


def run() -> None:
    for steps in ("split", "trimmed"):
        print(
            f"handbook at 128 tokens, {steps}: the worst share is off by"
            f" {harness.call(shares, steps).result:.2%}"
        )
    built = harness.call(build, SIZES[-1])
    defined = (
        f"{built.result:.2f} s in Python and {harness.call(define_in_gin, SIZES[-1]).seconds:.2f} s"
        " in gin"
    )
    print(f"{SIZES[-1]} tasks: defined in {defined}, cached in {built.seconds:.1f} s", flush=True)
    for count in SIZES:
        theirs = harness.call(first_batch, count, "seqio")
        for way in ("get_dataset", "Loader"):
            harness.compare(
                f"first batch of {count} tasks, {way}",
                harness.call(first_batch, count, way),
                "seqio",
                theirs,
            )
