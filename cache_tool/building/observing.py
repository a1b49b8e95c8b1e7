"""Sees which files, folders and environment variables the user's code reads.

Python's audit events tell of `open` and of listings. `os.stat` and `os.environ` have none, and are
wrapped while an observer is watching. What is opened in C stays unseen.
"""

import contextlib
import dataclasses
import functools
import os
import sys
import sysconfig
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

from tasks.sources import files
from tasks.staleness import inputs, own_code
from tasks.staleness.file_hashes import FileHashes
from tasks.staleness.inputs import FILE, FOLDER, PRESENCE, VARIABLE
from tasks.staleness.step_state import Snapshot

WRITTEN = "written"  # A further kind: no input, whatever else is done with it.
STATE = "state"  # Another: the steps kept something in memory, in the process of this name.
CHANGED = "changed"  # The value of an input that changed after it was read.

# What is read from within these is not read for the user's code.
_NOT_FOR_THE_USER = {"tasks", "cache_tool", "importlib", "inspect", "linecache", "tokenize"}
# They stand between the user's code and what it calls.
_GO_BETWEENS = ("tensorflow.python.autograph", "gin.")
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/", _STDLIB)

Observations = list[tuple[str, str, Any]]  # Each a kind, a name and a value.

# The files that the modules which define tasks read as they were imported.
read_on_import: list[str] = []

_watching: list["Observer"] = []
_lock = threading.RLock()
_wrapped: dict[str, Any] = {}


@dataclasses.dataclass(eq=False)
class Observer:
    """Collects what is read for one task."""

    task: str
    hashes: FileHashes
    # Those of the user's code, once they are known. A task without any reads nothing.
    packages: Collection[str] | None = None
    snapshot: Snapshot | None = None  # Of the steps' state before they ran.
    # By kind and name, how an input was when it was first read.
    _seen: dict[tuple[str, str], Any] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Within this, it sees all threads."""
        _add_audit_hook()
        with _lock:
            if not _watching:
                _wrap()
            _watching.append(self)
        try:
            yield
        finally:
            with _lock:
                _watching.remove(self)
                if not _watching:
                    _unwrap()

    def see(self, kind: str, name: str) -> None:
        """Notes an input as it is now."""
        if (kind, name) not in self._seen:
            self._seen[kind, name] = self._glance(kind, name)

    def files_read(self) -> list[str]:
        """Those seen since the last `take`, without hashing any."""
        return [
            name for kind, name in self._seen if kind == FILE and (WRITTEN, name) not in self._seen
        ]

    def take(self, sources: Collection[str] = ()) -> Observations:
        """What was seen since the last call, without the source files at these absolute paths."""
        seen, self._seen = self._seen, {}
        taken: Observations = []
        for (kind, name), then in seen.copy().items():
            if kind == WRITTEN:
                taken.append((kind, name, None))
            elif kind == VARIABLE or os.path.abspath(name) not in sources:
                value = inputs.value_of(kind, name, self.hashes)
                taken.append((kind, name, value if self._glance(kind, name) == then else CHANGED))
        if self.snapshot and self.snapshot.has_changed():
            taken.append((STATE, _process_name(os.getpid()), None))
        return taken

    def _glance(self, kind: str, name: str) -> Any:
        """What tells whether an input has changed, without reading a file."""
        if kind == FILE:
            return files.local(name) if os.path.isfile(name) else None
        return kind == WRITTEN or inputs.value_of(kind, name, self.hashes)


@functools.cache
def _process_name(pid: int) -> str:
    return uuid.uuid4().hex


@contextlib.contextmanager
def watching_imports() -> Iterator[None]:
    """Fills `read_on_import`."""
    observer = Observer("", FileHashes({}))
    with observer.watching():
        yield
    read_on_import[:] = observer.files_read()


def take(task: str, sources: Collection[str]) -> Observations:
    """`Observer.take` of the observer that last began to watch a task, if any."""
    watchers = [observer for observer in _watching if observer.task == task]
    return watchers[-1].take(sources) if watchers else []


def keeps_state(task: str) -> bool:
    """Whether the steps of a task that is being watched have kept anything in this process."""
    return any(
        each.snapshot and each.snapshot.has_changed() for each in _watching if each.task == task
    )


def _report(kind: str, name: Any, frame: FrameType | None) -> None:
    if not isinstance(name, str | bytes | os.PathLike):
        return  # A file descriptor.
    for observer in list(_watching):
        if observer.packages is not None and not observer.packages:
            continue
        packages = observer.packages or ()
        between = _modules_below_user(frame, packages)
        if between is not None and _counts(kind, os.fsdecode(name), between, packages):
            observer.see(kind, os.fsdecode(name))


def _modules_below_user(frame: FrameType | None, packages: Collection[str]) -> list[str] | None:
    """The modules through which the user's code got here, or None if it is not the caller."""
    between: list[str] = []
    while frame:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package in _NOT_FOR_THE_USER or frame.f_code.co_name == "realpath":
            return None
        is_installed = own_code.is_installed(frame.f_globals.get("__file__"))
        if package in packages or not (package in own_code.LIBRARIES or is_installed):
            return between
        if not module.startswith(_GO_BETWEENS):
            between.append(module)
        frame = frame.f_back
    return None


def _counts(kind: str, name: str, between: list[str], packages: Collection[str]) -> bool:
    """Libraries look at much that decides nothing: their own files, settings and credentials."""
    if kind == VARIABLE:
        return set(between) <= {"os", "collections.abc"}
    if "\0" in name:
        return False
    path = os.path.abspath(name)
    folders = path.split(os.sep)
    if own_code.is_installed(path):
        if not any(package in folders for package in packages):
            return False
    elif path.startswith(_SYSTEM):
        return False
    is_direct = all(each.partition(".")[0] in sys.stdlib_module_names for each in between)
    if kind == WRITTEN or is_direct:
        return True
    return kind == FILE and not any(folder.startswith(".") for folder in folders)


@functools.cache
def _add_audit_hook() -> None:
    """A hook cannot be removed, so there is one for good."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watching:
            return
        if event == "open":
            writes = arguments[2] & (os.O_WRONLY | os.O_CREAT)
            _report(WRITTEN if writes else FILE, arguments[0], sys._getframe().f_back)
        elif event == "sqlite3.connect":
            _report(FILE, arguments[0], sys._getframe().f_back)
        elif event in ("os.listdir", "os.scandir"):
            _report(FOLDER, arguments[0] or ".", sys._getframe().f_back)
        elif event in ("os.mkdir", "os.remove", "os.rename"):
            _report(WRITTEN, arguments[event == "os.rename"], sys._getframe().f_back)

    sys.addaudithook(hook)


class _WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> str:
        _report(VARIABLE, name, sys._getframe().f_back)
        return super().__getitem__(name)

    def copy(self) -> dict[str, str]:
        return dict(self)  # As for a subprocess. From this frame, it counts as no read.


def _watched(stat: Callable[..., os.stat_result]) -> Callable[..., os.stat_result]:
    def watched(path: Any, **options: Any) -> os.stat_result:
        _report(PRESENCE, path, sys._getframe().f_back)
        return stat(path, **options)

    return watched


def _wrap() -> None:
    _wrapped.update(stat=os.stat, lstat=os.lstat)
    for name, stat in _wrapped.items():
        setattr(os, name, _watched(stat))
    os.environ.__class__ = _WatchedEnvironment


def _unwrap() -> None:
    for name, stat in _wrapped.items():
        setattr(os, name, stat)
    os.environ.__class__ = _WatchedEnvironment.__mro__[1]
