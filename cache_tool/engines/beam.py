"""Runs jobs on Apache Beam, one pipeline for each stage.

Jobs pass their data through the cache folder.
"""

import contextlib
import os
import sys
import uuid
from typing import Any

from cache_tool.building.jobs import Job
from cache_tool.engines import bundles
from cache_tool.setup import Setup
from tasks.cache import storage
from tasks.errors import TaskcacheError

# Beam's own default would download a runner, and it does not know Dask's by its short name.
_LOCAL_RUNNER = "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"
_DASK_RUNNER = "--runner=apache_beam.runners.dask.dask_runner.DaskRunner"
_RUNNERS = {"--runner=directrunner": _LOCAL_RUNNER, "--runner=daskrunner": _DASK_RUNNER}


class BeamEngine:
    """`definitions` are the fingerprints that workers must arrive at."""

    # Starting a pipeline can take minutes.
    builds_tasks_together = True

    def __init__(self, options: list[str], setup: Setup, definitions: dict[str, Any]) -> None:
        try:
            import apache_beam
        except ModuleNotFoundError:
            raise TaskcacheError(
                "--pipeline_options needs Apache Beam. Install taskcache with its [beam] extra."
            ) from None
        self._beam, self._setup, self._definitions = apache_beam, setup, definitions
        self._options = [_RUNNERS.get(option.lower(), option) for option in options]
        if not any(option.startswith("--runner") for option in self._options):
            self._options.append(_LOCAL_RUNNER)
        if _DASK_RUNNER in self._options and "partition" not in " ".join(self._options):
            self._options.append("--dask_partition_size=1")  # Else one worker gets 128 at a time.

    def run(self, label: str, jobs: list[Job], done_bytes: int) -> None:
        """Returns when all jobs are done."""
        beam = self._beam
        print(f"{label}: {len(jobs):,} jobs on Beam", file=sys.stderr)
        listing = os.path.join(os.path.dirname(jobs[0].path), f"{uuid.uuid4().hex}.jobs")
        parts = bundles.write(listing, jobs)
        pipeline = beam.Pipeline(
            options=beam.options.pipeline_options.PipelineOptions(self._options)
        )
        spread = pipeline | beam.Create(parts) | beam.Reshuffle()
        _ = spread | beam.Map(bundles.run, listing, self._setup, self._definitions)
        result = pipeline.run()
        with getattr(result, "client", contextlib.nullcontext()):  # Dask's runner leaves it open.
            result.wait_until_finish()
        storage.remove(listing)
        if unfinished := Job.unfinished(jobs):
            raise TaskcacheError(
                f"Beam has finished, but {unfinished[0].path}.json is not there."
                " The workers and the tool must see the cache folder under the same path."
            )

    def close(self) -> None:
        """Pipelines leave nothing running."""
