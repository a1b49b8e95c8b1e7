"""The names of a cache's files: seqio's, and those that we add.

Our names hold a hyphen, which no task name does, so they never meet the folder of task `a:b`,
which lives inside the folder of task `a`.
"""

import os
import re
from collections.abc import Collection, Iterable

import seqio

from tasks.errors import TaskcacheError

# In a cache folder.
FAMILIES = "taskcache-families"

# In a task's folder, beside the view: the files that stock seqio reads.
COMPLETED = "COMPLETED"
VIEW = "taskcache-manifest.json"  # Under this name, release 0.1.0 sees that it is too old.
BUILDS = "taskcache-builds"
SEGMENTS = "taskcache-segments"
PROJECTS = "taskcache-projects"
# Hashes of source files by place and time. Apart from a manifest, which depends on content alone.
HASHES = "taskcache-hashes.json"

# In a build's folder, beside its info and stats.
MANIFEST = "taskcache-manifest.json"

# In a segment's folder, beside its shards and their rows.
SEGMENT_INDEX = "index.npz"
SEGMENT_ORIGINS = "origins.json"

_SPLIT_FILE = re.compile(r"(info|stats)\..+\.json|.+\.tfrecord-\d+-of-\d+")
_LEGAL_SPLIT = re.compile(r"\w[\w.+=-]*")


def info_name(split: str) -> str:
    """seqio's file of a split's feature types and shard count."""
    return seqio.get_cached_info_path("", split)


def stats_name(split: str) -> str:
    """seqio's file of a split's counts."""
    return seqio.get_cached_stats_path("", split)


def shard_name(split: str, index: int, count: int, build: str | None = None) -> str:
    """A TFRecord file of `tf.Example`s, under a name that seqio's glob matches."""
    start = seqio.get_cached_tfrecord_prefix("", split) + (f"-{build}" if build else "")
    return f"{start}-{index:05d}-of-{count:05d}"


def segment_folder(task_folder: str, id: str) -> str:
    """Where a segment's files are."""
    return os.path.join(task_folder, SEGMENTS, id)


def segment_shard_name(number: int) -> str:
    """A segment's TFRecord file."""
    return f"{number:05d}.tfrecord"


def segment_rows_name(number: int) -> str:
    """The file with a row for each example of that shard."""
    return f"{number:05d}.rows"


def splits_among(names: Collection[str]) -> list[str]:
    """The splits that have an info and a stats file among these names."""
    candidates = (name.removeprefix("info.").removesuffix(".json") for name in names)
    return sorted(
        split for split in candidates if info_name(split) in names and stats_name(split) in names
    )


def files_of(split: str, names: Iterable[str]) -> list[str]:
    """Those of the names that belong to a split."""
    shard = re.compile(
        re.escape(seqio.get_cached_tfrecord_prefix("", split)) + r"(-[\w-]+)?-\d+-of-\d+"
    )
    single = info_name(split), stats_name(split)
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
