"""Tells a user whose `tokenizers` is the slow one, as beside transformers, how to use 1.0."""

import os
import shlex
import sys
import sysconfig
from collections.abc import Sequence

from tasks.bridge.descriptions import TaskDescription
from tasks.preprocessors import steps
from tasks.sources import remote_files
from tasks.vocabularies import tokenizers_library
from tasks.vocabularies.hugging_face import HuggingFace


def advise(tasks: Sequence[TaskDescription], arguments: Sequence[str]) -> None:
    """`tasks` are about to be built, by the tool with these arguments."""
    if any(map(_uses_the_library, tasks)) and not tokenizers_library.is_fast():
        print(
            "This environment's `tokenizers` is older than 1.0, which writes the same cache many"
            " times faster, but cannot be installed beside transformers. To build with 1.0 in an"
            " environment of its own, and read the cache from here:",
            *(f"  {command}" for command in _commands(arguments)),
            sep="\n",
            file=sys.stderr,
        )


def _uses_the_library(task: TaskDescription) -> bool:
    vocabularies = (feature.vocabulary for feature in task.output_features.values())
    tokenizes = any(map(steps.is_tokenizer, task.steps_before_cache))
    return tokenizes and any(isinstance(each, HuggingFace) for each in vocabularies)


def _commands(arguments: Sequence[str]) -> list[str]:
    """The new environment holds `tokenizers` alone, so the user's steps keep their libraries."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.path.join(caches, "taskcache-tokenizers")
    packages = sysconfig.get_path("platlib", "venv", {"base": folder, "platbase": folder})
    path = os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")]))
    return [
        shlex.join([sys.executable, "-m", "venv", folder]),
        shlex.join([os.path.join(folder, "bin", "pip"), "install", "--no-deps", "tokenizers>=1.0"]),
        f"PYTHONPATH={shlex.quote(path)} "
        + shlex.join([sys.executable, "-m", "cache_tool", *map(remote_files.masked, arguments)]),
    ]
