"""Checks a cache of release 0.1.0, once, against the faults that were mended since."""

from typing import Any

import tensorflow as tf

from cache_tool.building import choices, units
from cache_tool.building.failures import locating_errors
from tasks.bridge.descriptions import TaskDescription
from tasks.cache.build import Build
from tasks.errors import TransientError
from tasks.migrations import first_release, format_1_fingerprint
from tasks.migrations.format_1 import Format1Build
from tasks.preprocessors import steps
from tasks.reading.pipeline import texts_in_order
from tasks.reading.request import Request
from tasks.sources.files import NoFilesError
from tasks.staleness import definition


def reason_to_rebuild(task: TaskDescription, build: Build) -> str | None:
    """How a build would differ today. Raises for a definition that would be refused today."""
    if not first_release.wrote(build):
        return None
    if _has_source(task):
        choices.check_all_made(task)
        if any(map(steps.is_opaque, task.steps_before_cache)) and definition.can_undo_a_run(task):
            with locating_errors(task.name, build.splits[0]), definition.leaving_no_state(task):
                next(texts_in_order(task, Request(split=build.splits[0])), None)  # Traces them.
    return next(first_release.differences(task, build), None)


def is_newly_checked(task: TaskDescription, build: Build) -> bool:
    """For a build with no reason to rebuild: whether the check was whole, and is not recorded."""
    return first_release.wrote(build) and _has_source(task)


def checked_record(task: TaskDescription, build: Format1Build) -> dict[str, Any]:
    """The content of its manifest, with what the release did not record."""
    now, _ = format_1_fingerprint.of_definition(task)
    return {**build.recorded, "fingerprint": now | build.manifest.fingerprint}


def _has_source(task: TaskDescription) -> bool:
    try:
        for split in map(str, task.splits):
            with locating_errors(task.name, split):
                units.cut(task, split)
    except (NoFilesError, TransientError, tf.errors.OpError):
        return False
    return True
