"""Runs jobs on this machine: on threads, or in processes where Python holds the GIL."""

import concurrent.futures
import contextlib
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cache_tool import progress
from cache_tool.building import observing
from cache_tool.building.jobs import Job
from cache_tool.building.pass_one import GroupPart
from cache_tool.engines import worker
from cache_tool.setup import Setup
from tasks.core import cores
from tasks.preprocessors import python_steps
from tasks.vocabularies.threads import only_the_callers

# Unless --workers asks for them, processes start only when the work has lasted this long.
_PATIENCE_SECONDS = 1.0
# Python steps get processes once they take this share of the time, in which threads only wait.
_PYTHON_SHARE = 0.5
_START_SECONDS = 5.0  # About what starting a process costs.

RunJob = Callable[[Job], None]


class LocalEngine:
    """`definitions` are the fingerprints that worker processes must arrive at."""

    builds_tasks_together = False

    def __init__(self, workers: int | None, setup: Setup, definitions: dict[str, Any]) -> None:
        self._asked_workers = workers
        self._setup = setup
        self._definitions = definitions
        self._stopping = threading.Event()
        # Processes start when they are first given work, and serve all tasks.
        self._process_count = (workers or cores.default_workers(cores.PROCESS_BYTES)) - 1
        self._processes = worker.Processes(max(1, self._process_count))

    def run(self, label: str, jobs: list[Job], done_bytes: int) -> None:
        """Returns when all jobs are done. After an error or Ctrl-C, it lets running parts end."""
        total_bytes = done_bytes + sum(job.size for job in jobs)
        with progress.bar(label, total_bytes, done_bytes) as advance, only_the_callers():
            if len(jobs) > 1 and any(job.needs_process for job in jobs):
                workers = min(self._process_count + 1, len(jobs))
                runner = self._in_processes(workers, advance)
            else:
                workers = self._asked_workers or cores.default_workers(cores.THREAD_BYTES)
                runner = self._on_threads(workers, total_bytes - done_bytes, advance)
            with runner as run_job, ThreadPoolExecutor(workers) as pool:
                self._run_all(pool, run_job, jobs)

    def close(self) -> None:
        """Ends the worker processes, also in the middle of a job."""
        self._stopping.set()
        self._processes.close()

    def _run_all(self, pool: ThreadPoolExecutor, run_job: RunJob, jobs: list[Job]) -> None:
        def run_or_stop_all(job: Job) -> None:
            try:
                if not self._stopping.is_set():
                    run_job(job)
            except BaseException:
                self._stopping.set()
                raise

        try:
            futures = [pool.submit(run_or_stop_all, job) for job in jobs]
            for future in concurrent.futures.as_completed(futures):
                future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self.close()
            raise

    @contextlib.contextmanager
    def _on_threads(
        self, workers: int, total_bytes: int, advance: Callable[[int], None]
    ) -> Iterator[RunJob]:
        """A job's thread reads its parts, and a shared pool does them, so one file is enough."""
        helpers = _Helpers(
            min(workers - 1, self._process_count), total_bytes, self._start_worker, self._in_worker
        )
        room = threading.Semaphore(workers + 1)  # Bounds the parts that wait in memory.

        def do_part(part: Callable[[], Any], size: int) -> Any:
            try:
                result = helpers.run(part)
                helpers.done_bytes += size
                advance(size)
                return result
            except BaseException:
                self._stopping.set()
                raise
            finally:
                room.release()

        def run_job(job: Job) -> None:
            futures: list[Future[Any]] = []
            unreported = job.size
            for part, size in job.parts():
                if self._stopping.is_set():
                    break
                room.acquire()
                size = min(size, unreported)
                unreported -= size
                futures.append(pool.submit(do_part, part, size))
            results = [future.result() for future in futures]
            if not self._stopping.is_set():
                job.finish(results)
                advance(unreported)

        with ThreadPoolExecutor(workers) as pool:
            yield run_job

    @contextlib.contextmanager
    def _in_processes(self, workers: int, advance: Callable[[int], None]) -> Iterator[RunJob]:
        """A job goes to whichever is idle: this process, or a worker that has started up."""
        idle: queue.SimpleQueue[RunJob] = queue.SimpleQueue()

        def start_workers() -> None:
            for _ in range(workers - 1):
                self._start_worker(lambda: idle.put(self._in_worker))

        def run_job(job: Job) -> None:
            run = idle.get()
            try:
                run(job)
            finally:
                idle.put(run)
            advance(job.size)

        idle.put(self._run_here)
        # Start-up takes seconds, in which this process may finish everything.
        timer = threading.Timer(_PATIENCE_SECONDS, start_workers)
        if self._asked_workers:
            for _ in range(workers - 1):
                idle.put(self._in_worker)
        else:
            timer.start()
        try:
            yield run_job
        finally:
            timer.cancel()

    def _run_here(self, job: Job) -> None:
        results = []
        for part, _ in job.parts():
            if self._stopping.is_set():
                return
            results.append(part())
        job.finish(results)

    def _start_worker(self, when_started: Callable[[], None]) -> None:
        self._processes.submit(self._setup.apply).add_done_callback(lambda _: when_started())

    def _in_worker(self, work: Job | GroupPart) -> Any:
        return self._processes.call(worker.run, pickle.dumps(work), self._setup, self._definitions)


class _Helpers:
    """Processes that take parts from the threads, once Python steps turn out to be slow."""

    def __init__(
        self,
        count: int,
        total_bytes: int,
        start_worker: Callable[[Callable[[], None]], None],
        in_worker: Callable[[GroupPart], Any],
    ) -> None:
        self._unstarted = iter(range(count))
        self._total_bytes, self.done_bytes = total_bytes, 0
        self._start_worker, self._in_worker = start_worker, in_worker
        self._idle = threading.Semaphore(0)
        self._start, self._python_before = time.perf_counter(), python_steps.seconds_spent()

    def run(self, part: Callable[[], Any]) -> Any:
        """In an idle process, or else on this thread."""
        in_python = python_steps.seconds_spent() - self._python_before
        least = max(_PATIENCE_SECONDS, _PYTHON_SHARE * (time.perf_counter() - self._start))
        to_come = in_python * (self._total_bytes - self.done_bytes) / max(1, self.done_bytes)
        is_slow = in_python > least and to_come > _START_SECONDS
        # Each process would have state of its own.
        if not isinstance(part, GroupPart) or not in_python or observing.keeps_state(part.task):
            return part()
        for _ in self._unstarted if is_slow else ():
            self._start_worker(self._idle.release)
        if not self._idle.acquire(blocking=False):
            return part()
        try:
            return self._in_worker(part)
        finally:
            self._idle.release()
