"""Each step, source and kind of batch, through each way of reading,
against the same job in seqio and tf.data.
"""

import collections
import dataclasses
import functools
import itertools
import pathlib
import shutil
from typing import Any

from benchmarks import harness, loading
from benchmarks.inputs import SIZES, T5
from benchmarks.loading import BATCH, ONE_PASS

BUDGET = 16_384
_OBJECTIVES = ("split_long", "concatenate", "prefix_lm", "span_corruption")
_OTHERS = ("token budget", "own map", "own filter", "own converter", "seqio's cache")
_UNCACHED = ("no cache", "no cache, plain", "no cache, TFDS", "no cache, generator")


@dataclasses.dataclass
class Job:
    task: Any
    lengths: dict[str, int]
    converter: Any
    use_cached: bool = True


def _objective(job: Job, name: str, is_ours: bool) -> None:
    import seqio

    import tasks
    from benchmarks import equivalents

    step, eos = (
        getattr(tasks.preprocessors if is_ours else equivalents, name),
        seqio.preprocessors.append_eos,
    )
    features, job.lengths = job.task.output_features, {"targets": 512}
    if name in ("prefix_lm", "span_corruption"):
        features = dict.fromkeys(["inputs", "targets"], features["targets"])
        job.lengths = {"inputs": 512, "targets": 512 if name == "prefix_lm" else 114}
        job.converter = seqio.EncDecFeatureConverter
    if name in ("concatenate", "span_corruption"):  # Their rows are full already.
        job.converter = functools.partial(job.converter, pack=False)
    last = [step, eos] if name == "span_corruption" else [eos, step]
    job.task = job.task.replace(
        preprocessors=[*job.task.preprocessors[:3], *last], output_features=features
    )


def _job(feature: str, case: str, is_ours: bool) -> Job:
    job = Job(*loading.setup(case), use_cached=feature not in _UNCACHED)
    import seqio

    import tasks

    if feature in _OBJECTIVES:
        _objective(job, feature, is_ours)
    elif feature in ("own map", "own filter"):
        job.task = loading.with_own_step(job.task, feature.split()[1])
    elif feature == "own converter":
        job.converter = type("Own", (job.converter,), {})
    elif feature == "seqio's cache":
        seqio.set_global_cache_dirs(["bare_cache"])
    elif feature == "no cache" and is_ours:
        source = tasks.Text(f"corpus/{case}/*.txt")
        job.task = tasks.Task("t", source, preprocessors=job.task.preprocessors[1:], vocabulary=T5)
    elif feature in ("no cache, TFDS", "no cache, generator"):
        import benchmarks.sources  # noqa: F401

        job.task = seqio.TaskRegistry.get(
            f"{feature.split()[-1].lower()}_{case}_{'ours' if is_ours else 'seqio'}"
        )
        if feature.endswith("generator"):
            job.lengths, job.converter = (
                {"targets": 40},
                functools.partial(job.converter, pack=False),
            )
    return job


def read(feature: str, case: str, way: str):
    """`way` is one of ours, "seqio" for its batches, or "seqio examples"."""
    job = _job(feature, case, not way.startswith("seqio"))
    task = loading.as_ours(job.task) if way == "get_dataset" else job.task

    def examples():
        return task.get_dataset(job.lengths, **{**ONE_PASS, "use_cached": job.use_cached})

    if feature == "token budget":
        return harness.timed(lambda: loading.tally(_budgeted(job, examples, way)))
    if way in ("get_dataset", "seqio examples"):
        return harness.timed(lambda: loading.tally(examples().as_numpy_iterator()))
    return harness.timed(
        lambda: loading.batches(task, job.lengths, job.converter, way, use_cached=job.use_cached)
    )


def _budgeted(job: Job, examples, way: str):
    import tasks
    from benchmarks import equivalents

    if way == "seqio":
        return equivalents.under_budget(examples(), BUDGET).as_numpy_iterator()
    if way == "get_dataset":
        batches = tasks.max_token_bucketize(examples(), BUDGET, include_padding=True)
        return batches.map(
            lambda batch: {"targets": batch["targets"].to_tensor()}
        ).as_numpy_iterator()
    loader = tasks.Loader(
        job.task, job.lengths, job.converter(pack=False), max_tokens=BUDGET, **ONE_PASS
    )
    return loader.as_dataset().as_numpy_iterator() if way == "as_dataset" else loader


def properties() -> tuple[float, str]:
    """How full rows are, how much of a budget is padding, and what resuming costs."""
    task, lengths, converter = loading.setup("gcide")
    import tasks

    def make(pack: bool, **options):
        return tasks.Loader(task, lengths, converter(pack=pack), **{**ONE_PASS, **options})

    def fill(loader) -> float:
        weights = [batch["decoder_loss_weights"] for batch in loader]
        return sum(int(part.sum()) for part in weights) / sum(part.size for part in weights)

    def resume(state) -> None:
        with make(True, num_epochs=None, batch_size=1) as loader:
            loader.set_state(state)
            next(loader)

    text = (
        f"rows {fill(make(True, batch_size=BATCH)):.2%} full; padding"
        f" {1 - fill(make(False, max_tokens=BUDGET)):.2%}"
    )
    for step in (10, 10_000, 1_000_000):
        with make(True, num_epochs=None, batch_size=1) as loader:
            collections.deque(itertools.islice(loader, step), 0)
        seconds, _ = harness.timed(functools.partial(resume, loader.get_state()))
        text += f"; resuming at step {step:,} takes {seconds:.3f} s"
    return 0, text


def _copy_without_our_files() -> None:
    """What seqio's tool would have written."""
    for case in SIZES:
        ours = shutil.ignore_patterns("taskcache*", "COMPLETED")
        shutil.rmtree(f"bare_cache/{case}", ignore_errors=True)
        shutil.copytree(f"loading_cache/{case}", f"bare_cache/{case}", ignore=ours)
        pathlib.Path(f"bare_cache/{case}/COMPLETED").touch()


def _agree(feature: str, ours: list[int], theirs: list[int]) -> bool:
    if (
        feature == "span_corruption"
    ):  # The noise is random, and tf.data drops a short window of each 4,096 documents.
        return 0 <= ours[0] - theirs[0] <= 512 + 114 + 0.002 * theirs[0]
    if feature == "no cache":  # The two tokenizers break a few ties differently.
        return ours[0] == theirs[0] and abs(ours[1] / theirs[1] - 1) < 1e-5
    return ours == theirs


def compare(feature: str, case: str) -> None:
    measure = functools.partial(harness.call, read, feature, case)
    baseline = functools.cache(measure)
    for way in ("Loader", "as_dataset", *(() if feature == "own converter" else ("get_dataset",))):
        their_way = (
            "seqio examples" if way == "get_dataset" and feature != "token budget" else "seqio"
        )
        rounds = [(baseline(their_way), measure(way))]
        if (
            rounds[0][0].seconds < 1.5 * rounds[0][1].seconds
        ):  # Closer than a machine's speed drifts.
            rounds.append((measure(their_way), measure(way)))
        theirs, ours = harness.best_of_each(rounds)
        harness.compare(
            f"{case}, {feature}, {way}", ours, "seqio", theirs, functools.partial(_agree, feature)
        )


def run() -> None:
    loading.build()
    _copy_without_our_files()
    print(harness.call(properties).result)
    for feature, case in itertools.product((*_OBJECTIVES, *_OTHERS, *_UNCACHED), SIZES):
        compare(feature, "books" if (feature, case) == ("split_long", "gcide") else case)
