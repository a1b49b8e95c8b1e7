"""Labels each of a source's files by what its glob's wildcards matched."""

import glob
import os
import re

from tasks.core.remote import is_url
from tasks.errors import TaskcacheError, TransientError
from tasks.sources import files, remote_files
from tasks.sources.base import FileSource

_WILDCARD = re.compile(r"\*+/?(?<=\*\*/)|\*+|\?|\[[^]]+\]")
_ESCAPED = re.compile(r"\[([*?[])\]")


def paths_by_label(source: FileSource) -> tuple[dict[str, dict[str, str]], str | None]:
    """`{label: {split: a glob for its one file}}`, and why a glob gave no file, if so."""
    paths: dict[str, dict[str, str]] = {}
    problem = None
    for split in source.globs:
        found: list[tuple[str, str]] = []
        try:
            for pattern in source.data_globs(split):
                found += ((label(pattern, file.path), file.path) for file in files.find([pattern]))
        except (files.NoFilesError, TransientError) as error:
            problem = problem or str(error)
        for name, path in found:
            other = paths.setdefault(name, {}).setdefault(split, path)
            if other != path:
                raise TaskcacheError(
                    f"'{other}' and '{path}' would both be named '{name}'. Rename one."
                )
    globs = {
        name: {split: glob.escape(path) for split, path in by_split.items()}
        for name, by_split in paths.items()
    }
    return globs, problem


def label(pattern: str, path: str) -> str:
    """What the wildcards matched, or else the file's name, spelled to suit a gin scope."""
    if is_url(pattern):
        pattern, path = remote_files.path_within(pattern), remote_files.path_within(path)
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
