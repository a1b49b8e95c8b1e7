"""The record of one build: what made it, and which segments hold its examples.

A *segment* is the shards that one run of the tool made of some files of a split. A *build* lists
segments, and never changes. Appending makes a new build that lists the old segments too.
"""

import dataclasses
import hashlib
import json
from typing import Any, Self

from tasks.errors import TaskcacheError

FORMAT = 2


class NewerFormatError(TaskcacheError):
    """A later release wrote the cache."""


@dataclasses.dataclass(frozen=True)
class Segment:
    """The id stands for the content, so equal segments are stored once."""

    id: str
    shard_bytes: list[int]
    index_crc32: int
    origins_crc32: int


@dataclasses.dataclass(frozen=True)
class Hashes:
    """Those of the texts that one run of the tool deduplicated. They lie among the segments."""

    id: str
    runs: list[list[Any]]  # The tool's record of each file.


@dataclasses.dataclass(frozen=True)
class SplitManifest:
    """What was written for one split."""

    examples: int
    segments: list[Segment]
    info_crc32: int
    ids: int  # Of all flat output features, EOS and padding included.
    unknown_tokens: dict[str, int]  # By feature.
    skipped_rows: int
    # For each step that may filter: its place, its name, and how many examples it dropped.
    dropped: list[list[Any]] = dataclasses.field(default_factory=list)
    hashes: list[Hashes] = dataclasses.field(default_factory=list)

    @property
    def funnel(self) -> dict[str, int]:
        """By step in order, the examples that it dropped. A second of one name gets a number."""
        counts: dict[str, int] = {}
        for place, name, count in self.dropped:
            counts[f"{name} (step {place + 1})" if name in counts else name] = count
        return counts

    @property
    def shard_bytes(self) -> list[int]:
        """The size of each shard of each segment."""
        return [size for segment in self.segments for size in segment.shard_bytes]

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        """The reverse of `dataclasses.asdict`."""
        segments = [Segment(**fields) for fields in value["segments"]]
        hashes = [Hashes(**fields) for fields in value.get("hashes", [])]
        return cls(**{**value, "segments": segments, "hashes": hashes})


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What made a build, and what it holds."""

    task: str
    seed: int
    features: list[str]
    fingerprint: dict[str, Any]
    splits: dict[str, SplitManifest]

    @property
    def segments(self) -> list[Segment]:
        """Those of all splits."""
        return [segment for split in self.splits.values() for segment in split.segments]

    @property
    def folder_ids(self) -> list[str]:
        """Those of all that it has among the task's segments."""
        hashes = [each for split in self.splits.values() for each in split.hashes]
        return [each.id for each in self.segments] + [each.id for each in hashes]

    def to_json(self) -> dict[str, Any]:
        """The content of the manifest's file."""
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, value: Any, path: str) -> Self:
        """The reverse of `to_json`. `path` is for errors."""
        check_format(value, path)
        try:
            splits = {name: SplitManifest.from_json(each) for name, each in value["splits"].items()}
            return cls(
                value["task"], value["seed"], value["features"], value["fingerprint"], splits
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise TaskcacheError(f"The cache file {path} is damaged: {error!r}") from None


def check_format(value: Any, path: str) -> None:
    """Raises unless this release can read the file that had this JSON."""
    if not isinstance(value, dict) or not isinstance(value.get("format"), int):
        raise TaskcacheError(f"The cache file {path} is damaged: it names no format.")
    if value["format"] > FORMAT:
        raise NewerFormatError(
            f"{path} has format {value['format']}, and this release reads up to {FORMAT}."
            " Upgrade taskcache."
        )


def id_of(value: Any) -> str:
    """A name for some JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
