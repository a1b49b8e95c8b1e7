"""One pass over gcide with other steps and batches than the usual, against the same job in seqio and tf.data."""

import collections
import functools
import itertools
import pathlib

from benchmarks import harness, loading
from benchmarks.inputs import T5
from benchmarks.loading import BATCH, ONE_PASS

BUDGET = 16_384


def _with_steps(task, *steps, **changes):
    return task.replace(preprocessors=[*task.preprocessors[:3], *steps], **changes)


def _corrupt_in_tf_data(dataset, tf, seqio):
    """Joins documents into windows of 568 tokens, and replaces 85 of each in 28 spans."""

    def runs(total, seed):
        cuts = tf.sort(tf.math.top_k(tf.random.stateless_uniform([total - 1], seed), 27).indices + 1)
        return tf.concat([cuts, [total]], 0) - tf.concat([[0], cuts], 0)

    @seqio.map_over_dataset(num_seeds=2)
    def corrupt(window, seeds):
        spans = tf.RaggedTensor.from_row_lengths(
            window, tf.reshape(tf.stack([runs(483, seeds[0]), runs(85, seeds[1])], 1), [-1])
        )
        sentinels = (32099 - tf.range(28))[:, None]
        return {
            "inputs": tf.concat([spans[::2], sentinels], 1).values,
            "targets": tf.concat([sentinels, spans[1::2]], 1).values,
        }

    joined = dataset.map(lambda example: example["targets"]).ragged_batch(4096).map(lambda rows: rows.values)
    return corrupt(joined.map(lambda ids: tf.reshape(ids[: tf.size(ids) // 568 * 568], [-1, 568])).unbatch())


def span_corruption(way: str):
    task, _, _ = loading.setup("gcide")
    import seqio
    import tensorflow as tf

    import tasks

    step = (lambda ds: _corrupt_in_tf_data(ds, tf, seqio)) if way == "seqio" else tasks.preprocessors.span_corruption
    features = dict.fromkeys(["inputs", "targets"], task.output_features["targets"])
    task = _with_steps(task, step, seqio.preprocessors.append_eos, output_features=features)
    converter = functools.partial(seqio.EncDecFeatureConverter, pack=False)
    return harness.timed(lambda: loading.batches(task, {"inputs": 512, "targets": 114}, converter, way)[0])


def split_books(way: str):
    task, _, converter = loading.setup("books")
    import seqio
    import tensorflow as tf

    import tasks

    def pieces(example):
        ids = example["targets"]
        return tf.data.Dataset.range(0, tf.size(ids, tf.int64), 512).map(lambda at: {"targets": ids[at : at + 512]})

    split = (lambda dataset: dataset.flat_map(pieces)) if way == "seqio" else tasks.preprocessors.split_long
    task = _with_steps(task, seqio.preprocessors.append_eos, split)
    return harness.timed(lambda: loading.batches(task, {"targets": 512}, converter, way))


def token_budget(way: str):
    task, lengths, converter = loading.setup("gcide")
    import tensorflow as tf

    import tasks

    def in_tf_data():
        bounds = sorted({int(8 * 1.1**step) for step in range(44)})
        dataset = task.get_dataset(lengths, **ONE_PASS).map(lambda x: {"decoder_target_tokens": x["targets"]})
        sizes = [BUDGET // bound for bound in (*bounds, 512)]
        buckets = dataset.bucket_by_sequence_length(lambda x: tf.size(x["decoder_target_tokens"]), bounds, sizes)
        return buckets.as_numpy_iterator()

    def in_loader():
        return tasks.Loader(task, lengths, converter(pack=False), max_tokens=BUDGET, **ONE_PASS)

    return harness.timed(lambda: loading.tally(in_tf_data() if way == "seqio" else in_loader()))


def uncached(way: str):
    """The result is the count alone: the two tokenizers break a few ties differently."""
    task, lengths, converter = loading.setup("gcide")
    import tasks

    if way != "seqio":
        task = tasks.Task("t", tasks.Text("corpus/gcide/*.txt"), preprocessors=task.preprocessors[1:], vocabulary=T5)
    return harness.timed(lambda: loading.batches(task, lengths, converter, way, use_cached=False)[0])


def own_step(kind: str, way: str):
    task, lengths, converter = loading.setup("gcide")
    task = loading.with_own_step(task, kind)
    return harness.timed(lambda: loading.batches(task, lengths, converter, way, use_cached=kind != "none"))


def generator(way: str):
    loading.setup("gcide")
    import seqio
    import tensorflow as tf

    import tasks

    @tasks.provider(input_types={"targets": tasks.input_types.integer_value_sequence(256)})
    def first_bytes(settings, path):
        return ({"targets": list(line[:40])} for line in pathlib.Path(path).read_bytes().splitlines())

    def in_tf_data(split, shuffle_files, seed=None):
        spec = {"targets": tf.TensorSpec([None], tf.int32)}
        return tf.data.Dataset.from_generator(lambda: first_bytes(None, path), output_signature=spec)

    path, features = "corpus/gcide_one/train.txt", {"targets": seqio.Feature(seqio.PassThroughVocabulary(256), False)}
    source = seqio.FunctionDataSource(in_tf_data, ["train"]) if way == "seqio" else tasks.Provider(first_bytes, path)
    task = seqio.Task("t", source, features)
    return harness.timed(
        lambda: loading.batches(task, {"targets": 40}, lambda: seqio.LMFeatureConverter(False), way, use_cached=False)
    )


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

    text = f"rows {fill(make(True, batch_size=BATCH)):.2%} full; padding {1 - fill(make(False, max_tokens=BUDGET)):.2%}"
    for step in (10, 1_000_000):
        with make(True, num_epochs=None, batch_size=1) as loader:
            collections.deque(itertools.islice(loader, step), 0)
        seconds, _ = harness.timed(functools.partial(resume, loader.get_state()))
        text += f"; resuming at step {step:,} takes {seconds:.2f} s"
    return 0, text


def run() -> None:
    loading.build()
    print(harness.call(properties).result)
    ours, theirs = (harness.call(span_corruption, way) for way in ("Loader", "seqio"))
    # The noise is random, and tf.data's windows lose a tail of each batch of documents.
    assert abs(ours.result / theirs.result - 1) < 0.002, (ours.result, theirs.result)
    harness.compare("span corruption", ours, "tf.data", theirs, same=False)
    for label, *call in (
        ("books, split at 512", split_books),
        ("token budget", token_budget),
        ("uncached", uncached),
        ("uncached, a plain seqio task", own_step, "none"),
        ("uncached, a generator", generator),
        ("a map of the user's after the cache", own_step, "map"),
        ("a filter of the user's after the cache", own_step, "filter"),
    ):
        harness.compare(label, harness.call(*call, "Loader"), "seqio", harness.call(*call, "seqio"))
