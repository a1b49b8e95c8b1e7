"""Checks a cache of release 0.1.0, once, against the faults that were mended since."""

import dataclasses

import tensorflow as tf

from cache_tool.building import units
from cache_tool.building.failures import locating_errors
from cache_tool.building.task import check_definition
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache import layout
from tasks.cache.folder import Cache
from tasks.errors import TransientError
from tasks.migrations import first_release
from tasks.preprocessors import steps
from tasks.reading.pipeline import Request, texts_in_order
from tasks.sources.files import NoFilesError
from tasks.staleness import fingerprint


def reason_to_rebuild(task: TaskDescription, cache: Cache) -> str | None:
    """How a build would differ today. Raises for a definition that would be refused today."""
    if not first_release.wrote(cache):
        return None
    if _has_source(task):
        check_definition(task)
        if any(map(steps.is_opaque, task.steps_before_cache)):
            with locating_errors(task.name, cache.splits[0]):
                next(texts_in_order(task, Request(split=cache.splits[0])), None)  # Traces them.
    return next(first_release.differences(task, cache), None)


def is_newly_checked(task: TaskDescription, cache: Cache) -> bool:
    """For a cache with no reason to rebuild: whether the check was whole, and is not recorded."""
    return first_release.wrote(cache) and _has_source(task)


def checked_manifest(task: TaskDescription, cache: Cache) -> layout.Manifest:
    """The manifest that a build would write today."""
    assert cache.manifest
    completed = fingerprint.of_definition(task) | cache.manifest.fingerprint
    return dataclasses.replace(cache.manifest, fingerprint=completed)


def _has_source(task: TaskDescription) -> bool:
    try:
        for split in map(str, task.splits):
            with locating_errors(task.name, split):
                units.cut(task, split)
    except (NoFilesError, TransientError, tf.errors.OpError):
        return False
    return True
