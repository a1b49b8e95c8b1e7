"""Loads the definitions that the flags name, and sets the cache folders for one command."""

import contextlib
import os
from collections.abc import Iterator

import seqio
from absl import flags

from cache_tool.building import observing
from cache_tool.setup import Setup
from tasks.cache import lookup
from tasks.config.parsing import PACKAGE_ROOT
from tasks.defining import per_file

DEMO = "configs/demo.gin"


def output_folder(values: flags.FlagValues) -> str:
    """Where the tool writes."""
    return os.path.expanduser(values.output_cache_dir or lookup.default_folder())


@contextlib.contextmanager
def loaded(values: flags.FlagValues, arguments: list[str]) -> Iterator[Setup]:
    """Within this, the definitions are registered, and the output folder is searched first."""
    gin_files = values.gin_file or ([] if values.module_import else [_demo()])
    setup = Setup(
        gin_files,
        values.gin_bindings,
        values.module_import,
        values.gin_search_paths,
        values.tfds_data_dir,
        arguments,
    )
    output, others = (
        output_folder(values),
        [os.path.expanduser(path) for path in values.tasks_additional_cache_dirs],
    )
    before = list(seqio.get_global_cache_dirs())
    # Before loading, because a TaskPerFile without its raw files looks for caches.
    seqio.add_global_cache_dirs([output, *others])
    try:
        drops_missing = values.allow_missing_files
        with per_file.dropping_missing_members(drops_missing), observing.watching_imports():
            setup.apply()
        of_modules = [
            path for path in seqio.get_global_cache_dirs() if path not in (output, *others)
        ]
        before += [path for path in of_modules if path not in before]
        seqio.set_global_cache_dirs([output, *of_modules, *others])
        # With a folder of its own, a run has nothing to do with the default one.
        with lookup.only(
            [output, *(path for path in of_modules if path != lookup.default_folder()), *others]
        ):
            yield setup
    finally:
        seqio.set_global_cache_dirs([*before, lookup.default_folder()])


def _demo() -> str:
    """The short name, which errors repeat, unless the user has a file of that name."""
    ours = os.path.join(PACKAGE_ROOT, DEMO)
    return ours if os.path.exists(DEMO) and not os.path.samefile(DEMO, ours) else DEMO
