"""Every use of TensorFlow's private names. pyproject.toml holds the versions that these are true of."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import map_op


def map_inline(dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    """`Dataset.map` for a few cheap ops, run on the caller's thread. Waking another costs several times as much."""
    plain = tf.autograph.experimental.do_not_convert(function)
    return map_op._MapDataset(dataset, plain, force_synchronous=True, use_inter_op_parallelism=False)
