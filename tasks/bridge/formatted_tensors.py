"""Finds a tensor that was formatted into a Python string, as by f"Doc: {example['targets']}".

tf.data runs a step's Python once, on placeholders. The string then holds the placeholder's
description, and every example gets that in place of its text.
"""

import re

import tensorflow as tf

from tasks.bridge import tf_private
from tasks.errors import TaskcacheError

_DESCRIPTION = re.compile(rb"""Tensor(\(\\*"| \\*')[\w/.-]+:\d+\\*["'],? shape=""", re.IGNORECASE)


def check(dataset: tf.data.Dataset) -> None:
    """Raises if such a string reaches the dataset's examples. One in a log message does not."""
    if any(map(_DESCRIPTION.search, tf_private.operations_behind_results(dataset))):
        raise TaskcacheError(
            "A step formats a tensor into a Python string, so every example would get the text"
            " 'Tensor(\"args_0:0\", ...)'. In place of an f-string, str(), % or format(), join"
            " tensors with +, as in 'Doc: ' + example['targets']."
        )
