"""Checks a cache of release 0.1.0, once, against the faults that were mended since."""

import dataclasses

import seqio
import tensorflow as tf

from cache_tool.building import pass_one, units
from cache_tool.building.task import check_definition
from tasks.cache import fingerprint, layout
from tasks.cache.folder import Cache
from tasks.errors import PassingError
from tasks.migrations import first_release
from tasks.preprocessors import steps
from tasks.reading.pipeline import Request, texts_in_order
from tasks.sources.files import NoFilesError


def reason_to_rebuild(task: seqio.Task, cache: Cache) -> str | None:
    """How a build would differ today. Raises for a definition that would be refused today."""
    if not first_release.wrote(cache):
        return None
    if _has_source(task):
        check_definition(task)
        if any(map(steps.is_opaque, steps.around_cache(task)[0])):
            with pass_one.blamed(task.name, cache.splits[0]):
                next(texts_in_order(task, Request(split=cache.splits[0])), None)  # Traces them.
    return next(first_release.differences(task, cache), None)


def is_newly_checked(task: seqio.Task, cache: Cache) -> bool:
    """For a cache with no reason to rebuild: whether the check was whole, and is not recorded."""
    return first_release.wrote(cache) and _has_source(task)


def checked_manifest(task: seqio.Task, cache: Cache) -> layout.Manifest:
    """The manifest that a build would write today."""
    assert cache.manifest
    matching = {fingerprint.MATCHING: fingerprint.of_definition(task)[fingerprint.MATCHING]}
    return dataclasses.replace(cache.manifest, fingerprint=matching | cache.manifest.fingerprint)


def _has_source(task: seqio.Task) -> bool:
    try:
        for split in map(str, task.splits):
            with pass_one.blamed(task.name, split):
                units.cut(task, split)
    except (NoFilesError, PassingError, tf.errors.OpError):
        return False
    return True
