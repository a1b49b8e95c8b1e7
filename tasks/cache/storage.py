"""Reads and writes the files of a cache, on a local disk or wherever fsspec reaches.

A read of a bucket asks for exactly its range, and every request is retried.
"""

import concurrent.futures
import contextlib
import errno
import itertools
import json
import operator
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from tasks.core import remote
from tasks.core.remote import is_url
from tasks.errors import TaskcacheError, TransientError

_Result = TypeVar("_Result")
_PARALLEL_REQUESTS = 16


class MissingFileError(TaskcacheError):
    """The storage answered, and has no such file."""


class ForbiddenError(TransientError):
    """This user may not read or write there."""


def read(path: str) -> bytes:
    """A whole file."""
    return _request("read", path, lambda filesystem, name: filesystem.cat_file(name))


def read_json(path: str) -> Any:
    """A JSON file's value."""
    try:
        return json.loads(read(path))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise TaskcacheError(f"The cache file {path} is damaged: {error}") from None


def read_ranges(buffer: np.ndarray, ranges: Sequence[tuple[str, int, int]]) -> list[memoryview]:
    """Reads each (path, start, size) into the next part of `buffer`, and returns those parts.

    A part is short if its file ended.
    """
    whole, starts = buffer.data, itertools.accumulate((each[2] for each in ranges), initial=0)
    requests = [
        (whole[at : at + size], path, start)
        for at, (path, start, size) in zip(starts, ranges, strict=False)
    ]
    if ranges and is_url(ranges[0][0]):
        with concurrent.futures.ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return list(pool.map(lambda request: _download(*request), requests))
    parts = []
    # A window takes a little from each of many files, so a buffered file would cost too much.
    for path, of_file in itertools.groupby(requests, operator.itemgetter(1)):
        try:
            file = os.open(path, os.O_RDONLY)
            try:
                parts += [part[: os.preadv(file, [part], start)] for part, _, start in of_file]
            finally:
                os.close(file)
        except OSError:
            with _explained("read", path):
                raise
    return parts


def _download(buffer: memoryview, path: str, start: int) -> memoryview:
    if not len(buffer):
        return buffer
    end = start + len(buffer)
    data = _request(
        "read", path, lambda filesystem, name: filesystem.cat_file(name, start=start, end=end)
    )
    buffer[: len(data)] = data
    return buffer[: len(data)]


@contextlib.contextmanager
def on_local_disk(path: str) -> Iterator[str]:
    """The path of the file, or of a temporary copy."""
    if not is_url(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy:
        _request("read", path, lambda filesystem, name: filesystem.get_file(name, copy.name))
        yield copy.name


@contextlib.contextmanager
def writing(path: str, scratch: str | None = None) -> Iterator[Callable[[Any], object]]:
    """A function that appends a buffer. The file appears whole or not at all.

    On a local disk it is written in the folder `scratch`, by default its own, and then moved.
    """
    if is_url(path):
        with _explained("write", path), tempfile.NamedTemporaryFile() as spool:
            yield spool.write
            spool.flush()
            _request("write", path, lambda filesystem, name: filesystem.put_file(spool.name, name))
        return
    folder = os.path.dirname(path)
    aside = os.path.join(scratch or folder, f"{uuid.uuid4().hex}.tmp")
    with _explained("write", path):
        os.makedirs(folder, exist_ok=True)
        os.makedirs(scratch or folder, exist_ok=True)
        with open(aside, "wb") as file:
            yield file.write
        os.replace(aside, path)


def write(path: str, data: bytes, scratch: str | None = None) -> None:
    """Writes a whole file, as `writing` does."""
    with writing(path, scratch) as append:
        append(data)


def json_bytes(value: Any) -> bytes:
    """JSON as seqio's tool writes it."""
    return (json.dumps(value, sort_keys=True, indent=2) + "\n").encode()


def touch(path: str) -> None:
    """Writes an empty file, or renews its time."""

    def create(filesystem: fsspec.AbstractFileSystem, name: str) -> None:
        if not is_url(path):
            os.makedirs(os.path.dirname(name), exist_ok=True)
        filesystem.pipe_file(name, b"")

    _request("write", path, create)


def link(source: str, target: str) -> None:
    """Gives a file a second name: a hard link where there are such, and else a copy."""
    if is_url(source):
        _, copy = remote.filesystem_of(target)
        _request("copy", source, lambda filesystem, name: filesystem.cp_file(name, copy))
        return
    remove(target)
    with _explained("write", target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        try:
            os.link(source, target)
        except OSError:  # As on a mounted bucket.
            shutil.copyfile(source, target)


def exists(path: str) -> bool:
    """Whether there is such a file. Unlike fsspec's own, it raises if that cannot be told."""
    try:
        return (
            _request("read", path, lambda filesystem, name: filesystem.info(name))["type"]
            != "directory"
        )
    except MissingFileError:
        return False


def modified(path: str) -> float:
    """When a file was last written, in seconds since 1970."""
    return _request("read", path, lambda filesystem, name: filesystem.modified(name)).timestamp()


def sizes_in(folder: str) -> dict[str, int]:
    """The entries of a folder with their sizes; none if it does not exist."""

    def listed(filesystem: fsspec.AbstractFileSystem, name: str) -> dict[str, int]:
        entries = filesystem.ls(name, detail=True)
        return {
            os.path.basename(entry["name"].rstrip("/")): entry["size"] or 0
            for entry in entries
            if entry["name"].strip("/") != name.strip("/")  # A bucket may list the folder itself.
        }

    try:
        return _request("list", folder, listed)
    except MissingFileError:
        return {}


def remove(path: str) -> None:
    """Removes a file, if it is there."""
    with contextlib.suppress(MissingFileError):
        _request("remove", path, lambda filesystem, name: filesystem.rm_file(name))


def remove_folder(folder: str) -> None:
    """Removes a folder with all that it holds, if it is there."""

    def remove_all(filesystem: fsspec.AbstractFileSystem, name: str) -> None:
        if not is_url(folder):
            shutil.rmtree(name)
            return
        # `filesystem.rm` would take brackets in a name for a glob.
        with concurrent.futures.ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            list(pool.map(filesystem.rm_file, filesystem.find(name)))

    with contextlib.suppress(MissingFileError):
        _request("remove", folder, remove_all)


def _request(
    verb: str, path: str, call: Callable[[fsspec.AbstractFileSystem, str], _Result]
) -> _Result:
    if not is_url(path):
        with _explained(verb, path):
            return call(LocalFileSystem(), os.path.abspath(path))
    filesystem, name = remote.filesystem_of(path)
    with _explained(verb, path, Exception):  # Back ends share no class of errors.
        return remote.retried(lambda: call(filesystem, name))


@contextlib.contextmanager
def _explained(verb: str, path: str, caught: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except caught as error:
        is_missing = remote.is_not_found(error) or isinstance(error, NotADirectoryError)
        if is_missing and verb != "write":
            raise MissingFileError(f"The cache file {path} is missing.") from None
        is_forbidden = (
            isinstance(error, PermissionError) or getattr(error, "errno", 0) == errno.EROFS
        )
        kind = ForbiddenError if is_forbidden else TransientError
        cause = getattr(error, "strerror", None) or error
        raise kind(f"Cannot {verb} {path} in the cache: {cause}") from None
