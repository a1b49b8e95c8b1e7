"""Lists and reads source files at URLs, whose servers differ in what they tell and allow."""

import contextlib
import functools
import hashlib
import io
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterator
from typing import IO, Any

import fsspec

from tasks.core import remote
from tasks.errors import without_secrets

# Stands for the size of a file whose server tells none.
UNKNOWN_SIZE = (64 << 20) - 1

_REQUEST_BYTES = 4 << 20
# What back ends call a file's version. Remembered hashes depend on this order.
_VERSION_KEYS = (
    *("ETag", "mtime", "etag", "xet_hash", "blob_id", "Content-MD5", "CRC"),
    *("Last-Modified", "last_modified", "created"),
)
_SIGNATURE = re.compile(r"(?i)(^|&)[^&=]*(sig|token|secret|credential|expires|auth|api_?key)")


def matches(pattern: str) -> Iterator[tuple[str, int, str]]:
    """The URL, size and version of each file that a glob matches."""
    inner, chain, container = pattern.partition("::")
    _archive.cache_clear()
    filesystem, path = _filesystem_of(pattern)
    filesystem.invalidate_cache()
    if not _is_web(pattern):
        found = filesystem.glob(path, detail=True)
    elif "*" in pattern.partition("?")[0]:
        links = filesystem.glob(path, detail=True, on_error="raise")
        names = [name for name, link in links.items() if link["type"] == "file"]
        found = {name: filesystem.info(name) for name in names}  # A page of links has no sizes.
    else:
        found = {path: filesystem.info(path)}
    for name, info in found.items():
        if info["type"] != "file":
            continue
        url = filesystem.unstrip_protocol(name)
        if chain:
            url = f"{inner.partition('://')[0]}://{name}::{container}"
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        yield url, UNKNOWN_SIZE if info["size"] is None else info["size"], version


def path_within(url: str) -> str:
    """A URL up to its file's name, without a query or an archive."""
    inner = url.partition("::")[0]
    return re.split("[?#]", inner)[0] if _is_web(inner) else inner


def identity(url: str) -> str:
    """What may be recorded of a URL. It holds no secret, and outlasts a new signature."""
    query = urllib.parse.urlsplit(url.rpartition("::")[2]).query if "http" in url else ""
    if not query or _SIGNATURE.search(query):
        return without_secrets(url)
    return f"{without_secrets(url)}#{hashlib.sha256(query.encode()).hexdigest()[:8]}"


def masked(text: str) -> str:
    """The text with "SECRET" for each signed query and password, for a command that is shown."""

    def mask(url: re.Match[str]) -> str:
        return f"{url[1]}?SECRET" if _SIGNATURE.search(url[2]) else url[0]

    text = re.sub(r"""(https?://[^\s?'"]*)\?([^\s'"]*)""", mask, text)
    return re.sub(r"(://[^\s/:@]*):[^\s/@]*@", r"\1:SECRET@", text)


@functools.lru_cache(maxsize=4096)
def serves_ranges(url: str) -> bool:
    """Whether a part of the file can be read without all that comes before it."""
    if not _is_web(url):
        return "::" not in url
    filesystem, path = _filesystem_of(url)

    def second_byte() -> bytes:
        with filesystem.open(path, "rb", cache_type="none") as file:
            file.seek(1)
            return file.read(1)

    try:
        return bool(remote.retried(second_byte))
    except ValueError:
        return False


@contextlib.contextmanager
def opened(url: str, size: int, reads_ahead: bool) -> Iterator[IO[bytes]]:
    """A file that can seek. Each request is retried."""
    filesystem, path = _filesystem_of(url)
    if size != UNKNOWN_SIZE and serves_ranges(url):
        buffer_size = _REQUEST_BYTES if reads_ahead else io.DEFAULT_BUFFER_SIZE
        yield io.BufferedReader(_Ranges(filesystem, path, size), buffer_size)
        return

    def download() -> None:
        copy.seek(0)
        with filesystem.open(path, "rb", block_size=0) as original:
            shutil.copyfileobj(original, copy, _REQUEST_BYTES)
        copy.truncate()
        copy.seek(0)

    with tempfile.TemporaryFile() as copy:
        remote.retried(download)
        yield copy


class _Ranges(io.RawIOBase):
    """A file of which each read is one request."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str, size: int) -> None:
        self._filesystem = filesystem
        self._path = path
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), self._size)
        if end <= start:
            return 0
        data = remote.retried(lambda: self._filesystem.cat_file(self._path, start=start, end=end))
        if len(data) != end - start:
            raise OSError("its size has changed")
        buffer[: len(data)] = data
        self._position = end
        return len(data)


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _filesystem_of(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    inner, chain, container = url.partition("::")
    if not chain:
        return remote.filesystem_of(url)
    scheme, _, path = inner.partition("://")
    return _archive(f"{scheme}://::{container}"), path


@functools.lru_cache(maxsize=8)
def _archive(url: str) -> fsspec.AbstractFileSystem:
    """Kept, since opening an archive reads the list of all its members."""
    return fsspec.core.url_to_fs(url)[0]
