"""Carries our errors through TensorFlow, which passes on only their text."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator

import tensorflow as tf

from tasks.errors import TaskcacheError

_TAG = re.compile(r"\(taskcache error (\d+)\)")
_numbers = itertools.count(1)
_recent: collections.deque[tuple[int, TaskcacheError]] = collections.deque(maxlen=256)


def text_of(error: TaskcacheError) -> str:
    """What to give TensorFlow, so that `original` can find the error again."""
    number = next(_numbers)
    _recent.append((number, error.with_traceback(None)))
    return f"{error} (taskcache error {number})"


def original(wrapped: tf.errors.OpError) -> TaskcacheError | None:
    """Our error that TensorFlow made this one of, if any."""
    tag = _TAG.search(wrapped.message)
    return dict(_recent).get(int(tag[1])) if tag else None


@contextlib.contextmanager
def unwrapping() -> Iterator[None]:
    """Raises an error of ours as it was, in place of the one that TensorFlow made of it."""
    try:
        yield
    except tf.errors.OpError as wrapped:
        if error := original(wrapped):
            raise error from None
        raise
