"""The names of a cache's files, and the manifest and index that we add to seqio's format.

Our names hold a hyphen, which no task name does, so they never meet the folder of task `a:b`,
which lives inside the folder of task `a`.
"""

import dataclasses
import io
import os
import re
from collections.abc import Collection, Iterable
from typing import Any, Self

import numpy as np
import seqio

from tasks.errors import TaskcacheError

FORMAT = 1
COMPLETED = "COMPLETED"
MANIFEST = "taskcache-manifest.json"
# Hashes of source files by place and time. Apart from the manifest, which depends on content alone.
HASHES = "taskcache-hashes.json"

_SPLIT_FILE = re.compile(r"(info|stats)\..+\.json|.+\.tfrecord-\d+-of-\d+|taskcache-index\..+\.npz")
_LEGAL_SPLIT = re.compile(r"\w[\w.+=-]*")


class NewerFormatError(TaskcacheError):
    """A later release wrote the cache."""


def info_name(split: str) -> str:
    """seqio's file of a split's feature types and shard count."""
    return seqio.get_cached_info_path("", split)


def stats_name(split: str) -> str:
    """seqio's file of a split's counts."""
    return seqio.get_cached_stats_path("", split)


def shard_name(split: str, index: int, count: int) -> str:
    """A TFRecord file of `tf.Example`s."""
    return f"{seqio.get_cached_tfrecord_prefix('', split)}-{index:05d}-of-{count:05d}"


def index_name(split: str) -> str:
    """The file of a split's `Index`."""
    return f"taskcache-index.{split}.npz"


def splits_among(names: Collection[str]) -> list[str]:
    """The splits that have an info and a stats file among these names."""
    candidates = (name.removeprefix("info.").removesuffix(".json") for name in names)
    return sorted(
        split for split in candidates if info_name(split) in names and stats_name(split) in names
    )


def files_of(split: str, names: Iterable[str]) -> list[str]:
    """Those of the names that belong to a split."""
    shard = re.compile(re.escape(seqio.get_cached_tfrecord_prefix("", split)) + r"-\d+-of-\d+")
    single = info_name(split), stats_name(split), index_name(split)
    return [name for name in names if name in single or shard.fullmatch(name)]


def is_split_file(name: str) -> bool:
    """Whether a file of this name holds part of a split, ours or seqio's."""
    return bool(_SPLIT_FILE.fullmatch(name))


def task_folder(root: str, name: str) -> str:
    """Where a task's cache lives in a cache folder."""
    return os.path.join(root, seqio.get_task_dir_from_name(name))


def check_names(task: str, splits: list[str]) -> None:
    """Refuses names that would reach outside the cache folder, or meet other files in it."""
    for index, part in enumerate(task.split(":")):
        if (
            not part.strip(".")
            or part != part.strip()
            or (index and (part == COMPLETED or is_split_file(part)))
        ):
            raise TaskcacheError(
                "It cannot be cached: each part of its name between colons becomes a folder,"
                f" and '{part}' cannot be one. Rename the task.",
                task=task,
            )
    for split in splits:
        if not _LEGAL_SPLIT.fullmatch(split) or ".tfrecord" in split:
            raise TaskcacheError(
                f"It cannot be cached: the split '{split}' cannot be part of a file name."
                " Use letters, digits, '_', '-' and '.'.",
                task=task,
            )


@dataclasses.dataclass(frozen=True)
class SplitManifest:
    """What was written for one split."""

    examples: int
    shard_bytes: list[int]
    info_crc32: int
    index_crc32: int
    ids: int  # Of all flat output features, EOS and padding included.
    unknown_tokens: dict[str, int]  # By feature.
    skipped_rows: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What made a cache, and what it holds."""

    task: str
    seed: int
    features: list[str]
    fingerprint: dict[str, Any]
    splits: dict[str, SplitManifest]

    def file_names(self) -> list[str]:
        """Every file of the cache but COMPLETED."""
        names = [MANIFEST, HASHES]
        for split, written in self.splits.items():
            count = len(written.shard_bytes)
            names += [info_name(split), stats_name(split), index_name(split)]
            names += (shard_name(split, index, count) for index in range(count))
        return names

    def to_json(self) -> dict[str, Any]:
        """The content of the manifest's file."""
        return {"format": FORMAT, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, value: Any, path: str) -> Self:
        """The reverse of `to_json`. `path` is for errors."""
        try:
            if value["format"] > FORMAT:
                raise NewerFormatError(
                    f"{path} has format {value['format']}, and this release reads up to {FORMAT}."
                    " Upgrade taskcache."
                )
            splits = {split: SplitManifest(**fields) for split, fields in value["splits"].items()}
            return cls(
                value["task"], value["seed"], value["features"], value["fingerprint"], splits
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise TaskcacheError(f"The cache file {path} is damaged: {error!r}") from None


# A block is a run of whole records in one shard: the unit that is read, checked and shuffled.
BLOCK = np.dtype(
    [("shard", "<u4"), ("offset", "<u8"), ("bytes", "<u4"), ("examples", "<u4"), ("crc32", "<u4")]
)


@dataclasses.dataclass(frozen=True)
class Index:
    """Where a split's blocks are, and how long its examples."""

    blocks: np.ndarray  # Of BLOCK, in the order of the examples.
    lengths: dict[str, np.ndarray]  # By feature: rows of (length in ids, examples of that length).

    def to_bytes(self) -> bytes:
        """The content of the index's file."""
        file = io.BytesIO()
        arrays = {
            "blocks": self.blocks,
            **{f"lengths:{name}": self.lengths[name] for name in sorted(self.lengths)},
        }
        np.savez(file, allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """The reverse of `to_bytes`."""
        arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        blocks = arrays.pop("blocks")
        return cls(blocks, {name.removeprefix("lengths:"): array for name, array in arrays.items()})
