"""Hashes files, reading as little as their sizes and times allow."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tasks.cache import layout, storage
from tasks.errors import TaskcacheError
from tasks.sources import files
from tasks.sources.files import File

# What a reader may spend on one task's local files whose time has changed.
READER_BYTES = 64 << 20
READER_SAMPLES = 64

_SAMPLE_BYTES = 16 << 10
_SAMPLE_PLACES = 8

Entry = list[Any]  # A file in a fingerprint: path, size, hash, and the hash of a sample.


class FileHashes:
    """Hashes by a file's place, size and time. `used` holds those that were asked for."""

    def __init__(self, remembered: Mapping[str, list[str]], for_reader: bool = False) -> None:
        """A reader downloads nothing, and reads local files within a bound."""
        self.used: dict[str, list[str]] = {}
        self._remembered = remembered
        self._for_reader = for_reader
        self._bytes = READER_BYTES if for_reader else float("inf")
        self._samples = READER_SAMPLES

    @classmethod
    def remembered_in(cls, task_folders: Sequence[str], for_reader: bool = False) -> Self:
        """Starts from the hashes that the tool has left in these folders."""
        return cls({k: v for folder in task_folders for k, v in read(folder).items()}, for_reader)

    @property
    def has_news(self) -> bool:
        """Whether a hash was made that is worth remembering."""
        return not self.used.items() <= self._remembered.items()

    def content(self, file: File) -> list[Any]:
        """A file's `Entry`, without the path."""
        return [file.size, *self._hashes(file)]

    def unknown(self, found: Iterable[File]) -> list[File]:
        """Those that `content` would have to read."""
        new = (file for file in dict.fromkeys(found) if _key(file) not in self.used)
        return [file for file in new if not (file.changed and _key(file) in self._remembered)]

    def take_in(self, file: File, hashes: list[str]) -> None:
        """Keeps what `read_hashes` gave in another process."""
        self.used[_key(file)] = hashes

    def differs(self, file: File, entry: Entry) -> bool:
        """Whether a file is not the one of this entry, as far as can be told within the bound."""
        _, size, whole, sample = entry
        if file.size != size:
            return True
        key = _key(file)
        if self._for_reader and file.is_remote:
            return self._differs_unread(file, entry)
        if key not in self._remembered and key not in self.used:
            if file.size > self._bytes:
                self._samples -= 1
                return self._samples >= 0 and sample_hash(file) != sample
            self._bytes -= max(file.size, 1 << 16)
        return self._hashes(file)[0] != whole

    def merged_with(self, remembered: Mapping[str, list[str]]) -> dict[str, list[str]]:
        """What to remember from now on: those used, and those of other files."""
        locations = set(map(_location, self.used))
        others = {
            key: value for key, value in remembered.items() if _location(key) not in locations
        }
        return others | self.used

    def _differs_unread(self, file: File, entry: Entry) -> bool:
        """Another place or version than the tool has seen is a change, until it has looked."""
        if known := self._remembered.get(_key(file)):
            return known[0] != entry[2]
        if file.location in self._had_version:
            return self._had_version[file.location] and bool(file.changed)
        return file.location != entry[0]

    @functools.cached_property
    def _had_version(self) -> dict[str, bool]:
        return {_location(key): bool(key.split(" ")[1]) for key in self._remembered}

    def _hashes(self, file: File) -> list[str]:
        key = _key(file)
        if key not in self.used:
            # A filesystem that tells no time gives nothing to remember a hash by.
            known = self._remembered.get(key) if file.changed else None
            self.used[key] = known or read_hashes(file)
        return self.used[key]


def read(task_folder: str) -> dict[str, list[str]]:
    """The hashes that the tool has made of a task's files. They only save time."""
    try:
        return storage.read_json(os.path.join(task_folder, layout.HASHES))
    except TaskcacheError:
        return {}


def _key(file: File) -> str:
    return f"{file.size} {file.changed} {file.location}"


def _location(key: str) -> str:
    return key[key.rfind(" ", 0, key.find("://")) + 1 :] if "://" in key else key.split(" ", 3)[-1]


def read_hashes(file: File) -> list[str]:
    """The hash of the whole and that of a sample, in one pass."""
    whole, sample = hashlib.sha256(), hashlib.sha256()
    starts = _sample_starts(file)
    position = 0
    with files.opened(file, reads_ahead=True) as raw, files.explained(file.path):
        while data := raw.read(4 << 20):
            whole.update(data)
            for start in (start - position for start in starts):
                sample.update(data[max(start, 0) : max(start + _SAMPLE_BYTES, 0)])
            position += len(data)
    return [each.hexdigest()[:32] for each in (whole, sample if starts else whole)]


def sample_hash(file: File) -> str:
    """The hash of a small file, or of a few places in a large one."""
    starts = _sample_starts(file)
    if not starts:
        return read_hashes(file)[0]
    digest = hashlib.sha256()
    with files.opened(file) as raw, files.explained(file.path):
        for start in starts:
            raw.seek(start)
            digest.update(raw.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def _sample_starts(file: File) -> list[int]:
    """None for a file that is its own sample."""
    if file.size <= _SAMPLE_BYTES * _SAMPLE_PLACES:
        return []
    last = file.size - _SAMPLE_BYTES
    return [last * place // (_SAMPLE_PLACES - 1) for place in range(_SAMPLE_PLACES)]
