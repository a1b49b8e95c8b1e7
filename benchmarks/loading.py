"""One pass over the same cache, through each way of reading it. Results are counts of real tokens."""

import collections
import functools
import itertools

from benchmarks import harness

BATCH, BUDGET = 32, 16_384
FLAGS = ["--module_import=benchmarks.definitions", "--output_cache_dir=loading_cache"]


def _setup(case: str):
    import cache_tool

    cache_tool.startup.import_library()
    import seqio

    from benchmarks import definitions

    seqio.add_global_cache_dirs(["loading_cache"])
    provider = seqio.get_mixture_or_task(f"plain_{case}")
    if case == "pairs":
        return seqio, definitions, provider, {"inputs": 64, "targets": 512}, seqio.EncDecFeatureConverter
    if case == "handbook":
        # So that seqio's pass, like ours, holds every example.
        sample = functools.partial(definitions.tf.data.Dataset.sample_from_datasets, stop_on_empty_dataset=False)
        whole = seqio.Mixture("whole", provider.tasks, seqio.mixing_rate_num_examples, sample)
        provider.get_dataset = whole.get_dataset
    return seqio, definitions, provider, {"targets": 8192 if case == "books" else 512}, seqio.LMFeatureConverter


def _count(batches) -> int:
    return sum(int((batch["decoder_target_tokens"] != 0).sum()) for batch in batches)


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


def read(case: str, way: str, side: str) -> tuple[float, int]:
    seqio, definitions, provider, lengths, converter = _setup(case)
    tf, is_ours = definitions.tf, side == "ours"
    import tasks
    import tasks.batching.kernels

    options = {"use_cached": way != "uncached", "shuffle": True, "num_epochs": 1, "seed": 0}
    if way == "foreign map":
        provider = _with_steps(
            provider, seqio.map_over_dataset(lambda x: {"targets": x["targets"][::-1]}), provider.preprocessors[3]
        )
    elif way == "foreign filter":
        provider = _with_steps(
            provider, lambda ds: ds.filter(lambda x: tf.size(x["targets"]) > 9), provider.preprocessors[3]
        )
    elif way == "span corruption":
        step = tasks.preprocessors.span_corruption if is_ours else lambda ds: _corrupt_in_tf_data(ds, tf, seqio)
        features = dict.fromkeys(["inputs", "targets"], definitions.FEATURE)
        provider = _with_steps(provider, step, seqio.preprocessors.append_eos, output_features=features)
        lengths, converter = (
            {"inputs": 512, "targets": 114},
            functools.partial(seqio.EncDecFeatureConverter, pack=False),
        )
    elif is_ours and way == "uncached":
        steps = provider.preprocessors[1:]
        provider = tasks.Task("t", tasks.Text("corpus/gcide/*.txt"), preprocessors=steps, vocabulary=definitions.T5)
    elif is_ours and way == "get_dataset":
        provider = tasks.Task(provider.name, provider.source, provider.output_features, provider.preprocessors)

    def work() -> int:
        if way == "get_dataset":
            return sum(
                len(example["targets"]) for example in provider.get_dataset(lengths, **options).as_numpy_iterator()
            )
        if way == "token budget" and is_ours:
            return _count(tasks.Loader(provider, lengths, converter(pack=False), max_tokens=BUDGET, **options))
        if way == "token budget":
            bounds = sorted({int(8 * 1.1**step) for step in range(44)})
            dataset = provider.get_dataset(lengths, **options).map(lambda x: {"decoder_target_tokens": x["targets"]})
            sizes = [BUDGET // bound for bound in (*bounds, 512)]
            return _count(
                dataset.bucket_by_sequence_length(
                    lambda x: tf.size(x["decoder_target_tokens"]), bounds, sizes
                ).as_numpy_iterator()
            )
        if is_ours:
            loader = tasks.Loader(provider, lengths, converter(), batch_size=BATCH, **options)
            return _count(loader.as_dataset().as_numpy_iterator() if way == "as_dataset" else loader)
        return _count(
            seqio.get_dataset(provider, lengths, converter(), **options).batch(BATCH).prefetch(2).as_numpy_iterator()
        )

    return harness.timed(work, 3 if is_ours and way not in ("get_dataset", "foreign map", "foreign filter") else 1)


def read_with_grain() -> tuple[float, int]:
    """Grain gets the tokens in memory, already shuffled, and only packs and batches them."""
    _, _, provider, lengths, _ = _setup("gcide")
    import grain
    import numpy as np

    import tasks

    loader = tasks.Loader(provider, lengths, use_cached=True, shuffle=True, num_epochs=1, batch_size=1024)
    pairs = (zip(batch["targets"], batch["targets_lengths"], strict=True) for batch in loader)
    examples = [
        {"decoder_target_tokens": np.array(row[:length])}
        for row, length in itertools.chain.from_iterable(pairs)
        if length
    ]

    def work(bins: int) -> int:
        source = grain.MapDataset.source(examples).to_iter_dataset(
            grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        )
        packed = grain.experimental.FirstFitPackIterDataset(
            source, length_struct={"decoder_target_tokens": 512}, num_packing_bins=bins
        )
        return _count(packed.batch(BATCH))

    return min(harness.timed(functools.partial(work, bins)) for bins in (128, 1024))


def properties() -> tuple[float, str]:
    """How full rows are, how much of a budget is padding, and what resuming costs."""
    _, _, provider, lengths, converter = _setup("gcide")
    import tasks

    def make(pack: bool, **options):
        return tasks.Loader(provider, lengths, converter(pack=pack), use_cached=True, shuffle=True, **options)

    def fill(loader) -> float:
        weights = [batch["decoder_loss_weights"] for batch in loader]
        return sum(int(part.sum()) for part in weights) / sum(part.size for part in weights)

    def resume(state) -> None:
        with make(True, num_epochs=None, batch_size=1) as loader:
            loader.set_state(state)
            next(loader)

    text = f"rows {fill(make(True, num_epochs=1, batch_size=BATCH)):.2%} full"
    text += f"; padding {1 - fill(make(False, num_epochs=1, max_tokens=BUDGET)):.2%}"
    for step in (10, 1_000_000):
        with make(True, num_epochs=None, batch_size=1) as loader:
            collections.deque(itertools.islice(loader, step), 0)
        seconds, _ = harness.timed(functools.partial(resume, loader.get_state()), 3)
        text += f"; resuming at step {step:,} takes {seconds:.2f} s"
    return 0, text


def run() -> None:
    harness.command("-m", "cache_tool", *FLAGS)
    print(harness.call(properties).result)
    cases = [(case, "packed") for case in ("gcide", "books", "pairs", "handbook")]
    ways = ("get_dataset", "span corruption", "token budget", "uncached", "foreign map", "foreign filter")
    for case, way in [*cases, *(("gcide", way) for way in ways)]:
        ours, theirs = (harness.call(read, case, way, side) for side in ("ours", "seqio"))
        # tf.data's windows lose a tail of each batch of documents.
        assert abs(ours.result / theirs.result - 1) < 0.002, (ours.result, theirs.result)
        harness.compare(f"{case}, {way}", ours, "seqio", theirs, same=way != "span corruption")
        if (case, way) == ("gcide", "packed"):
            harness.compare("gcide, packed", ours, "Grain", harness.call(read_with_grain))
            harness.compare(
                "gcide, packed, as_dataset", harness.call(read, case, "as_dataset", "ours"), "seqio", theirs
            )
