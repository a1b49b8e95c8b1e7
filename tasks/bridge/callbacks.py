"""TensorFlow's calls into Python, made so that a program can end while they run.

Python kills a thread that is in such a call when it shuts down, and the iterator then waits for
that thread for ever. Later calls TensorFlow refuses by itself. So the exit waits until all is
quiet.
"""

import atexit
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tasks.bridge import carried_errors
from tasks.errors import TaskcacheError

_QUIET_SECONDS = 0.02
# Most pipelines have filled their buffers by then. The calls of the others fail.
_FILL_SECONDS = 1
# How long to wait for busy threads that make no call, which may be another library's;
# and how long in all.
_BUSY_SECONDS, _MOST_SECONDS = 2, 30

_used, _returned, _refusing = threading.Event(), threading.Event(), threading.Event()


def numpy_function(
    function: Callable[..., Any],
    arguments: list[Any],
    types: Any,
    stateful: bool = False,
    end: Any = None,
) -> Any:
    """`tf.numpy_function`. `end` is the result that ends the dataset, if there is one."""
    return tf.numpy_function(_guarded(function, end), arguments, types, stateful=stateful)


def from_generator(read: Callable[[], Iterable[Any]], signature: Any) -> tf.data.Dataset:
    """`Dataset.from_generator`."""
    start = _guarded(lambda: map(_guarded(next), itertools.repeat(iter(read()))))
    return tf.data.Dataset.from_generator(start, output_signature=signature)


def _guarded(function: Callable[..., Any], end: Any = None) -> Callable[..., Any]:
    _used.set()
    refusals = itertools.count()

    def call(*arguments: Any) -> Any:
        try:
            if not _refusing.is_set() or threading.get_ident() == threading.main_thread().ident:
                return function(*arguments)
            # A reader must see an error, and not an end.
            # But `prefetch` stops only at an end, and logs each error.
            if not next(refusals):
                raise RuntimeError("The program is ending.")
            if end is None:
                raise StopIteration
            return end
        except TaskcacheError as error:
            # TensorFlow would log the traceback, and put it in its own error too.
            raise ValueError(carried_errors.text_of(error)) from None
        finally:
            _returned.set()

    return call


def _is_in_call() -> bool:
    """Whether one of TensorFlow's threads is in Python, also in code that is not ours."""
    roots = (list(traceback.walk_stack(frame))[-1][0] for frame in sys._current_frames().values())
    return any(root.f_globals.get("__name__", "").startswith("tensorflow.") for root in roots)


@atexit.register
def _wait_until_quiet() -> None:
    start = last_call = time.monotonic()
    pause = _QUIET_SECONDS
    while _used.is_set() and time.monotonic() < min(
        last_call + _BUSY_SECONDS, start + _MOST_SECONDS
    ):
        _returned.clear()
        worked = time.process_time()
        time.sleep(pause)
        if _is_in_call() or _returned.is_set():
            last_call = time.monotonic()
            pause = 10 * _QUIET_SECONDS  # A busy machine may hold up the next call.
        elif time.process_time() - worked < pause / 20:
            break
        if time.monotonic() > start + _FILL_SECONDS:
            _refusing.set()
