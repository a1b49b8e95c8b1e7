"""Makes the part of a fingerprint that only running the steps can tell: inputs and the sample."""

import os
from collections.abc import Mapping
from typing import Any

from cache_tool.building import observing, sample
from cache_tool.building.inspection import Inspection
from cache_tool.building.observing import CHANGED, STATE, WRITTEN, Observations
from tasks.errors import TaskcacheError
from tasks.sources import files
from tasks.staleness import inputs, places
from tasks.staleness.inputs import FILE, FOLDER, VARIABLE


class Recorder:
    """Made just before a build of these source files starts."""

    def __init__(self, inspection: Inspection, by_split: Mapping[str, list[files.File]]) -> None:
        self._inspection = inspection
        self._by_split = by_split
        self._sources = {file.location for found in by_split.values() for file in found}
        # TensorFlow opens files unseen, so those that the code names count too.
        for path in filter(files.is_data_file, inspection.here.definition.paths):
            inspection.observer.see(FILE, path)
        # Without a version, what they held counts as a value.
        for path in observing.read_on_import if inspection.task.version is not None else ():
            inspection.observer.see(FILE, path)
        self._at_start = inspection.observer.take(self._sources)

    def first_change(self, observed: Observations) -> str | None:
        """An input that is no longer as it was observed."""
        for kind, name, value in self._inputs_among(observed):
            if inputs.value_of(kind, name, self._inspection.hashes) != value:
                return f"{name}, which a step reads, has changed"
        return None

    def finish(self, of_jobs: Observations, seed: int, earlier: inputs.Inputs) -> dict[str, Any]:
        """Raises if an input changed meanwhile. `earlier` are those of the build appended to."""
        task, observer = self._inspection.task, self._inspection.observer
        observed = [*self._at_start, *observer.take(self._sources), *of_jobs]
        first = second = None
        if sample.is_needed(task):
            for name in {name for kind, name, _ in observed if kind == FILE}:
                observer.see(FILE, name)
            with observer.watching():
                first, second = sample.hashes(task, self._by_split, [seed, seed])
            # What changes whenever the steps run is written by them.
            for kind, name, value in observer.take(self._sources):
                observed.append((WRITTEN if value == CHANGED else kind, name, value))
        if change := self.first_change(observed):
            raise changed_meanwhile(task.name, change)
        is_repeatable = first is not None and first == second
        keepers = {name for kind, name, _ in of_jobs if kind == STATE}
        if len(keepers) > 1 and not is_repeatable:
            raise TaskcacheError(
                f"Its code keeps state from example to example, and ran in {len(keepers)} processes"
                " that each had their own.",
                remedy="Run it in one, without interruption: give --workers=1.",
                task=task.name,
            )
        recorded = {kind: dict(values) for kind, values in earlier.items()}
        folder = self._inspection.here.definition.folder
        for kind, name, value in self._inputs_among(observed):
            portable = name if kind == VARIABLE else places.portable(name, folder)
            recorded.setdefault(kind, {})[portable] = value
        return {
            "inputs": recorded,
            "sample": first if is_repeatable else None,
            "keeps_state": bool(keepers),
        }

    def _inputs_among(self, observed: Observations) -> Observations:
        written = {os.path.abspath(name) for kind, name, _ in observed if kind == WRITTEN}
        no_inputs = written | self._sources
        changed_folders = set(map(os.path.dirname, written))
        return [
            (kind, name, value)
            for kind, name, value in observed
            if kind != STATE
            if kind == VARIABLE or os.path.abspath(name) not in no_inputs
            if not (kind == FOLDER and os.path.abspath(name) in changed_folders)
        ]


def changed_meanwhile(task: str, change: str) -> TaskcacheError:
    """The error for a build whose inputs did not hold still."""
    return TaskcacheError(f"{change} during the build. Run the command again.", task=task)
