"""Runs jobs on Apache Beam, one pipeline for each stage.

Jobs pass their data through the cache folder.
"""

import pickle
import sys
from typing import Any

from cache_tool.building.jobs import Job
from cache_tool.engines import worker
from cache_tool.setup import Setup
from tasks.errors import TaskcacheError

# Beam's own default would download a runner.
_LOCAL_RUNNER = "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"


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
        self._options = [option for option in options if option.lower() != "--runner=directrunner"]
        if not any(option.startswith("--runner") for option in self._options):
            self._options.append(_LOCAL_RUNNER)

    def run(self, label: str, jobs: list[Job], done_bytes: int) -> None:
        """Returns when all jobs are done."""
        beam = self._beam
        print(f"{label}: {len(jobs):,} jobs on Beam", file=sys.stderr)
        with beam.Pipeline(
            options=beam.options.pipeline_options.PipelineOptions(self._options)
        ) as pipeline:
            pickled = pipeline | beam.Create([pickle.dumps(job) for job in jobs]) | beam.Reshuffle()
            _ = pickled | beam.Map(worker.run, self._setup, self._definitions)
        if unfinished := Job.unfinished(jobs):
            raise TaskcacheError(
                f"Beam has finished, but {unfinished[0].path}.json is not there."
                " The workers and the tool must see the cache folder under the same path."
            )

    def close(self) -> None:
        """Pipelines leave nothing running."""
