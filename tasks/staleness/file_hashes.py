"""Hashes source files, reading as little as their sizes and times allow."""

import hashlib
import os
from collections.abc import Mapping

from tasks.sources import files
from tasks.sources.files import File

# What a reader may spend on one task's files whose time has changed.
READER_BYTES = 64 << 20
READER_SAMPLES = 64

_SAMPLE_BYTES = 16 << 10
_SAMPLE_PLACES = 8


class FileHashes:
    """Hashes by a file's place, size and time. `used` holds those that were asked for."""

    def __init__(self, remembered: Mapping[str, list[str]], bounded: bool = False) -> None:
        self.used: dict[str, list[str]] = {}
        self._remembered = remembered
        self._bytes = READER_BYTES if bounded else float("inf")
        self._samples = READER_SAMPLES

    def entry(self, file: File) -> list[str | int]:
        """The manifest's entry for a file: name, size, hash, and the hash of a sample."""
        return [os.path.basename(file.path), file.size, *self._hashes(file)]

    def differs(self, file: File, entry: list[str | int]) -> bool:
        """Whether a file is not the one of this entry, as far as can be told within the bound."""
        _, size, whole, sample = entry
        if file.size != size:
            return True
        key = _key(file)
        if key not in self._remembered and key not in self.used:
            if file.size > self._bytes:
                self._samples -= 1
                return self._samples >= 0 and _sample(file) != sample
            self._bytes -= max(file.size, 1 << 16)
        return self._hashes(file)[0] != whole

    def _hashes(self, file: File) -> list[str]:
        key = _key(file)
        if key not in self.used:
            # A filesystem that tells no time gives nothing to remember a hash by.
            known = self._remembered.get(key) if file.changed else None
            self.used[key] = known or _read_hashes(file)
        return self.used[key]


def _key(file: File) -> str:
    return f"{file.size} {file.changed} {file.location}"


def _read_hashes(file: File) -> list[str]:
    digest = hashlib.sha256()
    with files.opened(file.path) as raw, files.explained(file.path):
        while data := raw.read(4 << 20):
            digest.update(data)
    whole = digest.hexdigest()[:32]
    return [whole, whole if file.size <= _SAMPLE_BYTES * _SAMPLE_PLACES else _sample(file)]


def _sample(file: File) -> str:
    if file.size <= _SAMPLE_BYTES * _SAMPLE_PLACES:
        return _read_hashes(file)[0]
    digest = hashlib.sha256()
    with files.opened(file.path) as raw, files.explained(file.path):
        for place in range(_SAMPLE_PLACES):
            raw.seek((file.size - _SAMPLE_BYTES) * place // (_SAMPLE_PLACES - 1))
            digest.update(raw.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
