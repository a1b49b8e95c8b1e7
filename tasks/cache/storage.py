"""Reads and writes the files of a cache, wherever `tf.io.gfile` reaches."""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import tensorflow as tf
from zlib_ng import zlib_ng

from tasks.errors import TaskcacheError, TransientError


def read(path: str, start: int = 0, size: int = -1) -> bytes:
    """A file's bytes, or `size` of them from `start`. Fewer come back if the file ends."""
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            if start:
                file.seek(start)
            return file.read(size)
    except tf.errors.OutOfRangeError:
        return b""
    except tf.errors.NotFoundError:
        raise TaskcacheError(f"The cache file {path} is missing.") from None


def read_into(buffer: np.ndarray, path: str, start: int) -> np.ndarray:
    """Fills an array with a file's bytes from `start`,
    and returns as much of it as the file had.
    """
    if not os.path.isfile(path):
        data = read(path, start, len(buffer))
        buffer.data[: len(data)] = data
        return buffer[: len(data)]
    with _local(path, "read") as file:
        file.seek(start)
        return buffer[: file.readinto(buffer.data)]  # type: ignore[attr-defined]


@contextlib.contextmanager
def writing(path: str) -> Iterator[Callable[[Any], object]]:
    """A function that appends a buffer.

    The file appears whole or not at all, also when two workers write it.
    """
    aside = f"{path}-{uuid.uuid4().hex}.tmp"
    if "://" in path:
        with tf.io.gfile.GFile(aside, "wb") as file:
            file.write(b"")  # gfile creates a file on the first write.
            yield lambda data: file.write(bytes(data))
    else:
        with _local(aside, "write") as file:
            yield file.write
    tf.io.gfile.rename(aside, path, overwrite=True)


@contextlib.contextmanager
def _local(path: str, verb: str) -> Iterator[BinaryIO]:
    """For shards and runs, gfile is slow: it copies the bytes twice,
    and keeps the GIL while it writes.
    """
    try:
        with open(path, "rb" if verb == "read" else "wb") as file:
            yield file
    except OSError as error:
        raise TransientError(f"Cannot {verb} the cache file {path}: {error.strerror}") from None


def write(path: str, data: bytes) -> None:
    """Writes a whole file."""
    with writing(path) as append:
        append(data)


def read_json(path: str) -> Any:
    """A JSON file's value."""
    try:
        return json.loads(read(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise TaskcacheError(f"The cache file {path} is damaged: {error}") from None


def write_json(path: str, value: Any) -> int:
    """Writes JSON as seqio's tool does, and returns the file's CRC-32."""
    data = (json.dumps(value, sort_keys=True, indent=2) + "\n").encode()
    write(path, data)
    return zlib_ng.crc32(data)


def names_in(folder: str) -> list[str]:
    """The entries of a folder, or none if it does not exist. A failed listing is an error."""
    try:
        return [name.rstrip("/") for name in tf.io.gfile.listdir(folder)]
    except tf.errors.NotFoundError as error:  # gfile says so of any failure.
        if tf.io.gfile.exists(folder):
            raise TransientError(f"Cannot list {folder}: {error.message}") from None
        return []


def remove(path: str) -> None:
    """Removes a file or a folder, if it is there."""
    with contextlib.suppress(tf.errors.NotFoundError):
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)
