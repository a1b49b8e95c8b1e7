"""The steps that seqio lacks, as its users would write them in tf.data."""

import seqio
import tensorflow as tf

LENGTH = 512
_DOCUMENTS = 4096


def _joined(dataset):
    """The ids of many documents at a time."""
    return (
        dataset.map(lambda example: example["targets"])
        .ragged_batch(_DOCUMENTS)
        .map(lambda rows: rows.values)
    )


def _cut(ids, starts):
    return {"targets": tf.RaggedTensor.from_row_starts(ids, starts, validate=False)}


def _dense(pieces):
    """`unbatch` leaves the pieces of a ragged tensor with a ragged spec, which seqio refuses."""
    return pieces.unbatch().map(lambda example: example, num_parallel_calls=tf.data.AUTOTUNE)


def split_long(dataset):
    def cut(rows):
        ids = rows["targets"]
        return _cut(ids.values, tf.ragged.range(ids.row_starts(), ids.row_limits(), LENGTH).values)

    return _dense(
        dataset.map(lambda example: {"targets": example["targets"]}).ragged_batch(256).map(cut)
    )


def concatenate(dataset):
    return _dense(
        _joined(dataset).map(lambda ids: _cut(ids, tf.range(0, tf.size(ids, tf.int64), LENGTH)))
    )


def prefix_lm(dataset):
    @seqio.map_over_dataset(num_seeds=1)
    def cut(example, seed):
        ids = example["targets"]
        place = tf.random.stateless_uniform([], seed, 0, tf.size(ids), tf.int32)
        return {"inputs": ids[:place], "targets": ids[place:]}

    return cut(split_long(dataset))


def span_corruption(dataset):
    """Joins documents into windows of 568 tokens, and replaces 85 of each in 28 spans.

    It drops the short ones.
    """

    def runs(total, seed):
        cuts = tf.sort(
            tf.math.top_k(tf.random.stateless_uniform([total - 1], seed), 27).indices + 1
        )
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

    return corrupt(
        _joined(dataset)
        .map(lambda ids: tf.reshape(ids[: tf.size(ids) // 568 * 568], [-1, 568]))
        .unbatch()
    )


def under_budget(dataset, budget: int):
    """Padded batches of similar lengths."""
    bounds = sorted({int(8 * 1.1**step) for step in range(44)})
    sizes = [budget // bound for bound in (*bounds, LENGTH)]
    ids = dataset.map(lambda example: {"targets": example["targets"]})
    return ids.bucket_by_sequence_length(lambda example: tf.size(example["targets"]), bounds, sizes)
