"""Finds and opens source files: local or at any fsspec URL, plain or compressed."""

import contextlib
import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import fsspec
import pyarrow as pa

from tasks.errors import TaskcacheError, TransientError

Path = str | os.PathLike[str]
Globs = Path | Sequence[Path]
Files = Globs | Mapping[str, Globs]

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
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
        """The path, whatever the working folder."""
        return self.path if "://" in self.path else os.path.abspath(self.path)

    @property
    def compression(self) -> str | None:
        """The codec that the file's extension names."""
        return _COMPRESSIONS.get(os.path.splitext(self.path)[1].lower())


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
    if folder is None or "://" in pattern:
        return pattern
    return os.path.join(glob.escape(os.fspath(folder)), pattern)


def find(globs: Sequence[str]) -> list[File]:
    """The files that the globs match, each once, sorted within each glob."""
    found = []
    for pattern in globs:
        matches = (
            _find_remote(pattern) if "://" in pattern else _find_local(os.path.expanduser(pattern))
        )
        if not matches:
            where = "" if "://" in pattern or os.path.isabs(pattern) else f" in {os.getcwd()}"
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
        return {path if "://" in path else os.path.realpath(path) for path in paths}

    wildcards = [each for each in globs if _WILDCARD.search(each) and not os.path.isfile(each)]
    named = set().union(*map(locations, others if wildcards else ()))
    shared = (
        (pattern, path) for pattern in wildcards for path in sorted(locations(pattern) & named)
    )
    return next(shared, None)


def distinct(found: Sequence[File]) -> list[File]:
    """The files without repeats, which overlapping globs would make."""
    return list({file.location: file for file in found}.values())


def _find_local(pattern: str) -> list[File]:
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
    with explained(pattern):
        stats = {path: os.stat(path) for path in paths if not os.path.isdir(path)}
    return [
        File(path, stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")
        for path, stat in stats.items()
    ]


def _find_remote(pattern: str) -> list[File]:
    with explained(pattern):
        filesystem, path = fsspec.core.url_to_fs(pattern)
        filesystem.invalidate_cache()
        matches: dict[str, dict[str, Any]] = filesystem.glob(path, detail=True)
    hidden_wanted = os.path.basename(path).startswith(".")
    return [
        File(
            filesystem.unstrip_protocol(name),
            info["size"],
            str(info.get("ETag") or info.get("mtime") or ""),
        )
        for name, info in matches.items()
        if info["type"] == "file" and (hidden_wanted or not os.path.basename(name).startswith("."))
    ]


@contextlib.contextmanager
def opened(path: str) -> Iterator[IO[bytes]]:
    """A file's bytes as stored."""
    with explained(path):
        if "://" in path:
            filesystem, name = fsspec.core.url_to_fs(path)
            file = filesystem.open(name, "rb", cache_type="none")
        else:
            file = open(path, "rb")  # noqa: SIM115
    with file:
        yield file


def stream(file: File, size: int) -> Iterator[bytes]:
    """A file's content from start to end, decompressed, at most `size` bytes at a time."""
    with opened(file.path) as raw, explained(file.path):
        reader = pa.input_stream(raw, compression=file.compression) if file.compression else raw
        yield from iter(lambda: reader.read(size), b"")


@contextlib.contextmanager
def explained(path: str) -> Iterator[None]:
    """Turns a failure to reach or decompress a file into a short error that names it."""
    try:
        yield
    except TaskcacheError:
        raise
    except (OSError, ImportError, ValueError) as error:
        raise TransientError(f"Cannot read '{path}': {error}") from None
