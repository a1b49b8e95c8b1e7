"""TensorFlow's calls into Python, made so that a program can end while an iterator is reading ahead.

Python kills a thread that is in such a call when it shuts down, and the iterator then waits for that
thread for ever. Later calls TensorFlow refuses by itself. So the exit waits until all is quiet.
"""

import atexit
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

_QUIET_SECONDS = 0.02
# Most pipelines have filled their buffers by then. The calls of the others fail.
_FILL_SECONDS = 1
# How long to wait for busy threads that make no call, which may be another library's; and how long in all.
_BUSY_SECONDS, _MOST_SECONDS = 2, 30

_under_way: set[object] = set()
_used, _refusing = threading.Event(), threading.Event()


def numpy_function(function: Callable[..., Any], arguments: list[Any], types: Any, stateful: bool = False) -> Any:
    """`tf.numpy_function`."""
    return tf.numpy_function(_counted(function), arguments, types, stateful=stateful)


def from_generator(read: Callable[[], Iterable[Any]], signature: Any) -> tf.data.Dataset:
    """`Dataset.from_generator`."""
    start = _counted(lambda: map(_counted(next), itertools.repeat(iter(read()))))
    return tf.data.Dataset.from_generator(start, output_signature=signature)


def _counted(function: Callable[..., Any]) -> Callable[..., Any]:
    _used.set()
    # A reader must see an error, and not an end. But `prefetch` stops only at an end, and logs each error.
    refusals = itertools.chain([RuntimeError], itertools.repeat(StopIteration))

    def call(*arguments: Any) -> Any:
        _under_way.add(mark := object())
        try:
            if _refusing.is_set() and threading.get_ident() != threading.main_thread().ident:
                raise next(refusals)("The program is ending.")
            return function(*arguments)
        finally:
            _under_way.discard(mark)

    return call


@atexit.register
def _wait_until_quiet() -> None:
    start = last_call = time.monotonic()
    while _used.is_set() and time.monotonic() < min(last_call + _BUSY_SECONDS, start + _MOST_SECONDS):
        was_called, worked = bool(_under_way), time.process_time()
        time.sleep(_QUIET_SECONDS)
        if was_called or _under_way:
            last_call = time.monotonic()
        elif time.process_time() - worked < _QUIET_SECONDS / 20:
            break
        if time.monotonic() > start + _FILL_SECONDS:
            _refusing.set()


os.register_at_fork(after_in_child=_under_way.clear)
