"""Lets one builder at a time work on a task. It needs only a listing that shows new files.

A builder writes a claim of its own, and holds the lock if it then sees no other live claim.
"""

import contextlib
import os
import random
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator

import psutil

from tasks.cache import storage
from tasks.errors import TaskcacheError, TransientError

# A claim from another machine is dead when it has not been renewed for this long.
LEASE_SECONDS = 120.0


class Lock:
    """`prefix` is the start of the path of every claim to this lock."""

    def __init__(self, prefix: str, task: str) -> None:
        self._folder, self._start = os.path.split(prefix)
        self._task = task
        # The file is empty, and its name says who made the claim.
        self._path = (
            f"{prefix}{_machine()}-{os.getpid()}-{_started(os.getpid())}-{uuid.uuid4().hex}"
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Waits for other builders, and keeps the claim alive."""
        released = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(released,), daemon=True)
        try:
            self._acquire()
            renewer.start()
            yield
        finally:
            released.set()
            if renewer.is_alive():
                renewer.join()
            storage.remove(self._path)

    def check(self) -> None:
        """Raises if another builder took this one for dead."""
        if not storage.exists(self._path):
            raise TaskcacheError(
                f"Another builder has taken over '{self._task}' while this one was stalled."
            )

    def _acquire(self) -> None:
        said = False
        while True:
            storage.touch(self._path)
            others = [
                name for name in storage.sizes_in(self._folder) if name.startswith(self._start)
            ]
            if os.path.basename(self._path) not in others:
                raise TransientError(
                    f"Cannot list {self._folder}: a file just written is not shown."
                )
            others.remove(os.path.basename(self._path))
            live = list(filter(self._is_live, others))  # Of all, so that every dead one is removed.
            if not live:
                return
            storage.remove(self._path)
            if not said:
                print(f"Waiting for another builder of '{self._task}'.", file=sys.stderr)
                said = True
            time.sleep(random.uniform(0.1, 1.0))

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(TransientError):
                if storage.exists(self._path):
                    storage.touch(self._path)

    def _is_live(self, name: str) -> bool:
        """Removes the claim if it is not."""
        path = os.path.join(self._folder, name)
        machine, process, started, _ = name.removeprefix(self._start).split("-")
        try:
            if machine == _machine():
                is_live = _started(int(process)) == int(started)
            else:
                is_live = time.time() - storage.modified(path) < LEASE_SECONDS
        except storage.MissingFileError:
            return False
        if not is_live:
            storage.remove(path)
        return is_live


def _machine() -> str:
    """Differs wherever a process id may mean another process, as in two containers of one host."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return uuid.uuid5(uuid.NAMESPACE_DNS, socket.gethostname() + namespace).hex[:12]


def _started(process: int) -> int | None:
    """None if it has ended. The time tells a process from a later one with the same id."""
    try:
        found = psutil.Process(process)
        if found.status() == psutil.STATUS_ZOMBIE:
            return None
        return round((found.create_time() - psutil.boot_time()) * 10)
    except psutil.NoSuchProcess:
        return None
