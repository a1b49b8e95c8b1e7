"""Readies the tool's own process. For a corpus of some megabytes, the import is most of the run."""

import contextlib
import ctypes
import gc
import importlib
import importlib.util
import logging
import os
import platform
import sys
import types
from collections.abc import Iterator
from typing import Any

import absl.logging

# TensorFlow and seqio import these at once, and caching seldom uses them.
# Keras alone takes a second.
_DEFERRED = ("keras.src.optimizers", "tensorflow_text.python.keras", "pyglove", "flax.linen")
# Chunks of parsed rows, and later imports, would set the collector off again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
# M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_OPTIONS = {-1: 256 << 20, -2: 16 << 20, -3: 32 << 20}


def hiding_file() -> str | None:
    """The user's file or folder that `import tasks` would find in place of our package, if any."""
    ours = os.path.join(
        os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "tasks", "__init__.py"
    )
    spec = importlib.util.find_spec("tasks")
    return spec.origin if spec and spec.origin and not os.path.samefile(spec.origin, ours) else None


def take_over_process() -> None:
    """Imports `tasks` into a process that will do nothing but cache, and tunes all of it for that.

    A process that has TensorFlow already is somebody else's, and is left as it is.
    """
    if "tensorflow" not in sys.modules:
        _keep_freed_memory()
        import_quickly()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        absl.logging.use_absl_handler()


def _keep_freed_memory() -> None:
    """Otherwise faulting each chunk's buffers in again takes a fifth of a build."""
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")  # Arrow's allocator.
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def import_quickly() -> None:
    """Imports `tasks` for the first time."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # These two log before TensorFlow reads its log level.
    # Caching needs no GPU, and must not take a trainer's.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    # The collector would scan TensorFlow's objects over and over, and they all stay.
    gc.disable()
    with _deferred(_DEFERRED):
        importlib.import_module("tasks")
    gc.freeze()
    gc.enable()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


class _StandIn(types.ModuleType):
    """Takes a module's place, and imports it when something of it is asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _deferred(names: tuple[str, ...]) -> Iterator[None]:
    for name in names:
        sys.modules.setdefault(name, _StandIn(name))
    try:
        yield
    finally:
        for name in names:
            if isinstance(sys.modules.get(name), _StandIn):
                del sys.modules[name]
