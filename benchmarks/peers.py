"""What Grain, Hugging Face `datasets` and bare TensorFlow do of a `Loader`'s job,
on the tokens of the same cache.
"""

import functools
import os
import pathlib
import shutil

import numpy as np

from benchmarks import harness, loading
from benchmarks.inputs import SIZES
from benchmarks.loading import BATCH, ONE_PASS, tally


def _finished(case: str) -> list[np.ndarray]:
    """The examples, shuffled, trimmed and with EOS, which spares a peer that work."""
    provider, lengths, _ = loading.setup(case)
    import tasks

    return [
        np.array(row[:length])
        for batch in tasks.Loader(provider, lengths, batch_size=1024, **ONE_PASS)
        for row, length in zip(batch["targets"], batch["targets_lengths"], strict=True)
        if length
    ]


def read_files(case: str):
    """The floor: TensorFlow reads the records and parses their ids, in large batches,
    and does nothing else.
    """
    import tensorflow as tf

    paths = list(map(str, pathlib.Path("loading_cache", case).glob("*.tfrecord-*")))
    ids = {"targets": tf.io.RaggedFeature(tf.int64)}
    dataset = (
        tf.data.TFRecordDataset(paths)
        .batch(2048)
        .map(lambda rows: tf.io.parse_example(rows, ids), 2)
    )
    return harness.timed(lambda: sum(1 for _ in dataset))


def pack_with_grain(case: str):
    """Grain gets the tokens in memory, and only packs and batches them."""
    examples = [{"targets": ids} for ids in _finished(case)]
    import grain

    def work(bins: int):
        source = grain.MapDataset.source(examples).to_iter_dataset(
            grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        )
        packed = grain.experimental.FirstFitPackIterDataset(
            source, length_struct={"targets": 512}, num_packing_bins=bins
        )
        return tally(packed.batch(BATCH))

    return min(harness.timed(functools.partial(work, bins)) for bins in (128, 1024))


def read_with_datasets(case: str, padded: bool):
    """`datasets` has no packer, so it gives padded batches, or examples.

    Its faster way to shuffle counts.
    """
    os.environ["HF_HUB_OFFLINE"] = "1"
    examples = _finished(case)
    import datasets

    shutil.rmtree("hf_saved", ignore_errors=True)
    datasets.Dataset.from_dict({"targets": examples}).save_to_disk("hf_saved")

    def pad(table):
        column = table["targets"].combine_chunks()
        lengths = np.diff(column.offsets.to_numpy())
        batch = np.zeros((len(lengths), 512), np.int32)
        batch[np.arange(512) < lengths[:, None]] = column.flatten().to_numpy()
        return {"targets": batch}

    def work(by_index: bool):
        rows = datasets.load_from_disk("hf_saved")
        if by_index:
            rows = rows.shuffle(seed=0, keep_in_memory=True)
        else:
            rows = rows.to_iterable_dataset(num_shards=8).shuffle(seed=0)
        return tally(
            map(pad, rows.with_format("arrow").iter(BATCH)) if padded else rows.with_format("numpy")
        )

    return min(harness.timed(functools.partial(work, by_index)) for by_index in (True, False))


def read_padded(case: str):
    provider, lengths, _ = loading.setup(case)
    return harness.timed(lambda: loading.batches(provider, lengths, None, "Loader"))


def run() -> None:
    loading.build()
    for case in SIZES:
        packed = harness.call(loading.read_batches, case, "Loader")
        harness.compare(f"{case}, Loader", packed, "Grain", harness.call(pack_with_grain, case))
        harness.compare(
            f"{case}, Loader", packed, "read and parse", harness.call(read_files, case), None
        )
        padded, examples = (
            harness.call(read_padded, case),
            harness.call(loading.read_examples, case, "ours"),
        )
        harness.compare(
            f"{case}, Loader, padded",
            padded,
            "datasets",
            harness.call(read_with_datasets, case, True),
        )
        harness.compare(
            f"{case}, get_dataset",
            examples,
            "datasets",
            harness.call(read_with_datasets, case, False),
        )
