"""Finds and opens source files: local or at any fsspec URL, plain or compressed."""

import contextlib
import dataclasses
import glob
import lzma
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import pyarrow as pa

from tasks.core import remote
from tasks.errors import TaskcacheError, TransientError
from tasks.sources import remote_files

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Path = str | os.PathLike[str]
Globs = Path | Sequence[Path]
Files = Globs | Mapping[str, Globs]

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
# What `zstd --long=31` needs, with which the Reddit dumps are written.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_READ_ERRORS = (OSError, ValueError, EOFError, lzma.LZMAError, zstd.ZstdError)
# Not `[*]`, `[?]` or `[[]`, which is how `glob.escape` spells those characters.
_WILDCARD = re.compile(r"(?<!\[)[*?]|(?<!\[)\[(?![*?[]\])")


class NoFilesError(TaskcacheError):
    """A glob matches nothing."""


@dataclasses.dataclass(frozen=True)
class File:
    """A file that a glob matched."""

    path: str
    size: int  # In bytes, as stored.
    changed: str  # When it last changed, in whatever form its filesystem tells.

    @property
    def location(self) -> str:
        """As `location_of`."""
        return location_of(self.path)

    @property
    def is_remote(self) -> bool:
        """Whether the path is a URL."""
        return remote.is_url(self.path)

    @property
    def can_be_cut(self) -> bool:
        """Whether a range of its content can be read alone. This may ask a server."""
        if self.compression or not self.is_remote:
            return not self.compression
        with explained(self.path):
            return self.size != remote_files.UNKNOWN_SIZE and remote_files.serves_ranges(self.path)

    @property
    def compression(self) -> str | None:
        """The codec that the file's extension names."""
        return _COMPRESSIONS.get(os.path.splitext(name_of(self.path))[1].lower())


def location_of(path: str) -> str:
    """A path, whatever the working folder, and without a URL's secrets."""
    return remote_files.identity(path) if remote.is_url(path) else os.path.abspath(path)


def name_of(path: str) -> str:
    """A file's name, without its folder or a URL's query."""
    return os.path.basename(remote_files.path_within(path) if remote.is_url(path) else path)


def globs_by_split(files: Files, folder: Path | None = None) -> dict[str, list[str]]:
    """The `files` argument of a source in its full form. Relative globs start in `folder`."""
    result = {}
    for split, globs in (files if isinstance(files, Mapping) else {"train": files}).items():
        listed: Sequence[Any] = globs if isinstance(globs, list | tuple) else [globs]
        if not listed or not all(
            isinstance(pattern, str | os.PathLike) and pattern for pattern in listed
        ):
            raise TaskcacheError(
                f"Split '{split}' needs a glob or a list of globs, but has {globs!r}."
            )
        result[str(split)] = [_within(folder, os.fspath(pattern)) for pattern in listed]
    if not result:
        raise TaskcacheError(
            "`files` names no split. Give a glob, or a dict such as {'train': 'data/*.txt'}."
        )
    return result


def _within(folder: Path | None, pattern: str) -> str:
    if folder is None or remote.is_url(pattern):
        return pattern
    return os.path.join(glob.escape(os.fspath(folder)), pattern)


def find(globs: Sequence[str], retries: bool = True) -> list[File]:
    """The files that the globs match, each once, sorted within each glob."""
    found = []
    for pattern in globs:
        if remote.is_url(pattern):
            matches = _find_remote(pattern, retries)
        else:
            matches = _find_local(os.path.expanduser(pattern))
        if not matches:
            where = "" if remote.is_url(pattern) or os.path.isabs(pattern) else f" in {os.getcwd()}"
            inside = os.path.join(pattern, "*")
            hint = f" It is a folder: try '{inside}'." if os.path.isdir(pattern) else ""
            raise NoFilesError(f"No file matches '{pattern}'{where}.{hint}")
        found += sorted(matches, key=lambda file: file.path)
    return distinct(found)


def taken_by_wildcard(globs: Sequence[str], others: Sequence[str]) -> tuple[str, str] | None:
    """One of `globs` that has a wildcard, and a file that both it and `others` match, if any."""

    def locations(pattern: str) -> set[str]:
        try:
            paths = [file.path.removeprefix("file://") for file in find([pattern])]
        except NoFilesError:
            return set()
        return {path if remote.is_url(path) else os.path.realpath(path) for path in paths}

    wildcards = [each for each in globs if _WILDCARD.search(each) and not os.path.isfile(each)]
    named = set().union(*map(locations, others if wildcards else ()))
    shared = (
        (pattern, path) for pattern in wildcards for path in sorted(locations(pattern) & named)
    )
    return next(shared, None)


def distinct(found: Sequence[File]) -> list[File]:
    """The files without repeats, which overlapping globs would make."""
    return list({file.path if file.is_remote else file.location: file for file in found}.values())


def _find_local(pattern: str) -> list[File]:
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    return [local(path) for path in paths if not os.path.isdir(path)]


def local(path: str) -> File:
    """A local file as it is now."""
    with explained(path):
        stat = os.stat(path)
    return File(path, stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")


def is_data_file(text: str) -> bool:
    """Whether some string is the path of a local file that is not Python code."""
    return "\0" not in text and os.path.isfile(text) and not text.endswith(".py")


def _find_remote(pattern: str, retries: bool) -> list[File]:
    def listed() -> list[File]:
        try:
            return [File(*match) for match in remote_files.matches(pattern)]
        except FileNotFoundError as error:
            if remote.is_not_found(error):
                return []
            raise

    with explained(pattern):
        found = remote.retried(listed) if retries else listed()
    hidden_wanted = name_of(pattern).startswith(".")
    return [file for file in found if hidden_wanted or not name_of(file.path).startswith(".")]


@contextlib.contextmanager
def opened(file: File, reads_ahead: bool = False) -> Iterator[IO[bytes]]:
    """A file's bytes as stored. `reads_ahead` is for a caller that will read it to its end."""
    with contextlib.ExitStack() as stack:
        with explained(file.path):
            if file.is_remote:
                raw = stack.enter_context(remote_files.opened(file.path, file.size, reads_ahead))
            else:
                raw = stack.enter_context(open(file.path, "rb"))
        yield raw


def stream(file: File, size: int) -> Iterator[bytes]:
    """A file's content from start to end, decompressed, at most `size` bytes at a time."""
    with opened(file, reads_ahead=True) as raw, explained(file.path):
        reader = _decompressed(raw, file.compression)
        yield from iter(lambda: reader.read(size), b"")


def _decompressed(raw: IO[bytes], compression: str | None) -> Any:
    if compression == "zstd":
        return zstd.ZstdFile(raw, options=_ZSTD_OPTIONS)
    if compression == "xz":
        return lzma.LZMAFile(raw)
    return pa.input_stream(raw, compression=compression) if compression else raw


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns a failure to reach or decompress a file into a short error that names it."""
    try:
        yield
    except TaskcacheError:
        raise
    except Exception as error:
        # Remote back ends share no class of errors.
        if not (isinstance(error, _READ_ERRORS) or remote.is_url(path)):
            raise
        raise TransientError(f"Cannot read '{path}': {error.__cause__ or error}") from None
