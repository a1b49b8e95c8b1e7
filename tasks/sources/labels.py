"""Labels each of a source's files by what its glob's wildcards matched."""

import glob
import os
import re

from tasks.errors import TaskcacheError
from tasks.sources import files
from tasks.sources.base import FileSource

_WILDCARD = re.compile(r"\*+/?(?<=\*\*/)|\*+|\?|\[[^]]+\]")
_ESCAPED = re.compile(r"\[([*?[])\]")


def paths_by_label(source: FileSource) -> dict[str, dict[str, str]]:
    """`{label: {split: a glob for its one file}}`."""
    paths: dict[str, dict[str, str]] = {}
    for split in source.globs:
        for pattern in source.data_globs(split):
            for file in files.find([pattern]):
                name = label(pattern, file.path)
                other = paths.setdefault(name, {}).setdefault(split, file.path)
                if other != file.path:
                    raise TaskcacheError(
                        f"'{other}' and '{file.path}' would both be named '{name}'. Rename one."
                    )
    return {
        name: {split: glob.escape(path) for split, path in by_split.items()}
        for name, by_split in paths.items()
    }


def label(pattern: str, path: str) -> str:
    """What the wildcards matched, or else the file's name,
    in characters that a gin scope may hold.
    """
    masked = _ESCAPED.sub("_", os.path.expanduser(pattern).split("://")[-1])
    path = path.split("://")[-1]
    wildcards = list(_WILDCARD.finditer(masked)) if path != masked else []
    if not wildcards:
        text = _without_extension(os.path.basename(path))
    elif ending := len(masked) - wildcards[-1].end():
        text = path[wildcards[0].start() : -ending]
    else:
        text = _without_extension(path[wildcards[0].start() :])
    return re.sub(r"\W+", "_", text).strip("_") or "_"


def _without_extension(name: str) -> str:
    stem = os.path.splitext(name)[0]
    return os.path.splitext(stem)[0] if files.File(name, 0, "").compression else stem
