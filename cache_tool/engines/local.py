"""Runs jobs on this machine: on threads, since tokenizers and Arrow release the GIL, or in processes."""

import collections
import concurrent.futures
import dataclasses
import multiprocessing
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any

from cache_tool import progress
from cache_tool.building.jobs import Job, Part
from cache_tool.engines import worker
from cache_tool.setup import Setup
from tasks import cores
from tasks.errors import PassingError
from tasks.vocabularies.threads import only_the_callers

# Unless --workers asks for them, processes start only when the work has lasted this long.
_PATIENCE_SECONDS = 1.0


class LocalEngine:
    """`definitions` are the fingerprints that worker processes must arrive at."""

    builds_tasks_together = False

    def __init__(self, workers: int | None, setup: Setup, definitions: dict[str, Any]) -> None:
        self._asked, self._setup, self._definitions = workers, setup, definitions
        self._processes: list[_Process] = []

    def run(self, label: str, jobs: list[Job], done_bytes: int) -> None:
        """Returns when all jobs are done. After an error or Ctrl-C, it first lets running parts end."""
        in_processes = any(job.needs_process for job in jobs) and len(jobs) > 1
        workers = self._asked or cores.default_workers(cores.PROCESS_BYTES if in_processes else cores.THREAD_BYTES)
        with (
            progress.bar(label, done_bytes + sum(job.size for job in jobs)) as bar,
            only_the_callers(),
        ):
            bar.n = bar.last_print_n = bar.initial = done_bytes
            queue = _Queue(jobs, bar.update)
            loops: list[Callable[[], None]] = [queue.work] * workers
            if in_processes:
                self._processes += (_Process() for _ in range(min(workers, len(jobs)) - 1 - len(self._processes)))
                loops = [queue.work, *(self._forwarder(queue, process) for process in self._processes)]
            threads = [threading.Thread(target=queue.guard, args=(loop,), daemon=True) for loop in loops]
            try:
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            except KeyboardInterrupt as interrupt:
                queue.fail(interrupt)
                self.close()
                queue.wait_for_threads(len(threads))
                raise
        if queue.error:
            raise queue.error

    def close(self) -> None:
        """Ends the worker processes."""
        for process in self._processes:
            process.kill()
        self._processes = []

    def _forwarder(self, queue: "_Queue", process: "_Process") -> Callable[[], None]:
        first = queue.next_job() if self._asked else None

        def forward() -> None:
            if not first and not process.is_started and queue.emptied.wait(_PATIENCE_SECONDS):
                return
            # Start-up takes seconds, in which the tool's own thread may finish everything.
            if not first and not process.call(queue.emptied.is_set, self._setup.apply):
                return
            job = first or queue.next_job()
            while job:
                arguments = pickle.dumps(job), self._setup, self._definitions
                process.call(lambda: queue.error is not None, worker.run, *arguments)
                queue.advance(job.size)
                job = queue.next_job()

        return forward


class _Process:
    """One worker process, started on first use."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.ProcessPoolExecutor | None = None

    @property
    def is_started(self) -> bool:
        return self._pool is not None

    def call(self, give_up: Callable[[], bool], function: Callable[..., None], *arguments: Any) -> bool:
        """Runs a function in the process. False if it gave up waiting."""
        if self._pool is None:
            context = multiprocessing.get_context("spawn")
            self._pool = concurrent.futures.ProcessPoolExecutor(1, context, worker.follow_parent)
        future = self._pool.submit(function, *arguments)
        while not concurrent.futures.wait([future], timeout=0.05).done:
            if give_up():
                return False
        try:
            future.result()
        except concurrent.futures.BrokenExecutor:
            raise PassingError("A worker process died, perhaps for lack of memory. Try fewer --workers.") from None
        return True

    def kill(self) -> None:
        if self._pool:
            # Python 3.14 has `kill_workers` for this.
            for process in list((self._pool._processes or {}).values()):
                process.kill()
            self._pool.shutdown(cancel_futures=True)


@dataclasses.dataclass
class _Running:
    """A job that threads take parts of."""

    job: Job
    parts: Iterator[Part]
    reading: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    results: list[Any] = dataclasses.field(default_factory=list)
    busy: int = 1  # Parts under way, and 1 until all have been read.
    is_read: bool = False
    reported: int = 0


class _Queue:
    """Each thread takes a job of its own while there are any, and then helps with those of others."""

    def __init__(self, jobs: list[Job], report: Callable[[int], Any]) -> None:
        self._waiting = collections.deque(jobs)
        self._running: list[_Running] = []
        self._lock = threading.Lock()
        self._report = report
        self._ended = threading.Semaphore(0)
        self.emptied = threading.Event()
        self.error: BaseException | None = None

    def next_job(self) -> Job | None:
        with self._lock:
            return self._pop()

    def advance(self, size: int) -> None:
        with self._lock:
            self._report(size)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.emptied.set()

    def guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except BaseException as error:
            self.fail(error)
        finally:
            self._ended.release()

    def wait_for_threads(self, count: int) -> None:
        """`Thread.join` returns at once after it has been interrupted."""
        for _ in range(count):
            self._ended.acquire(timeout=10)

    def work(self) -> None:
        while running := self._choose():
            while not self.error and self._do_part(running):
                pass

    def _pop(self) -> Job | None:
        job = self._waiting.popleft() if self._waiting and not self.error else None
        if not self._waiting:
            self.emptied.set()
        return job

    def _choose(self) -> _Running | None:
        with self._lock:
            self._running = [running for running in self._running if not running.is_read]
            if job := self._pop():
                self._running.append(_Running(job, job.parts()))
                return self._running[-1]
            return None if self.error else max(self._running, key=lambda r: r.job.size - r.reported, default=None)

    def _do_part(self, running: _Running) -> bool:
        with running.reading:
            if running.is_read:
                return False
            try:
                part = next(running.parts, None)
            except BaseException:
                # Asked again, the reader would seem to have ended well.
                running.is_read = True
                raise
            running.is_read, index = part is None, len(running.results)
            if part is not None:
                running.results.append(None)
                with self._lock:
                    running.busy += 1
        if part is not None:
            running.results[index] = part[0]()
        with self._lock:
            running.busy -= 1
            is_finished = not running.busy
            step = min(running.job.size - running.reported, running.job.size if is_finished else part[1] if part else 0)
            running.reported += step
            self._report(step)
        if is_finished:
            running.job.finish(running.results)
        return part is not None
