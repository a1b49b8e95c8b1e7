"""Runs each measurement in a process of its own, and prints ratios."""

import dataclasses
import importlib
import json
import operator
import os
import pathlib
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from typing import Any

CORES = len(os.sched_getaffinity(0))
FAILURES: list[str] = []  # One of them does not end the run.


@dataclasses.dataclass
class Timing:
    seconds: float
    megabytes: float  # The peak of the largest process.
    result: Any = None


def environment(name: str, *packages: str) -> str:
    """The Python of an environment with these packages, for a peer that ours cannot hold."""
    folder = pathlib.Path("environments", name).absolute()
    python = str(folder / "bin/python")
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        (folder / "ready").touch()
    return python


def beside_ours(name: str, *packages: str) -> str:
    """The Python of an environment that has these packages, and takes all others from ours."""
    python = environment(name, "--no-deps", *packages)
    (folder,) = pathlib.Path(python).parent.parent.glob("lib/*/site-packages")
    (folder / "ours.pth").write_text(sysconfig.get_path("purelib"))
    return python


def command(*arguments: str, python: str = sys.executable) -> Timing:
    """A whole Python command, imports and all. The result is what it printed."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start = time.perf_counter()
        process = subprocess.Popen([python, *arguments], stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if status:
            raise RuntimeError(err.read()[-3000:])
        return Timing(seconds, usage.ru_maxrss / 1024, out.read())


def call(function: Callable[..., Any], *arguments: Any, python: str = sys.executable) -> Timing:
    """A function that returns `(seconds, result)`, and so leaves its imports out."""
    timing = command(
        "-m",
        "benchmarks.harness",
        function.__module__,
        function.__name__,
        json.dumps(arguments),
        python=python,
    )
    timing.seconds, timing.result = json.loads(timing.result.splitlines()[-1])
    return timing


def import_library() -> None:
    """Quickly, and without the tool's tuning of the allocator, which a trainer does not get."""
    from cache_tool import startup

    startup.import_quickly()


def timed(work: Callable[[], Any], times: int = 10, patience: float = 3) -> tuple[float, Any]:
    """The shortest of some runs, and the last result. No run starts after `patience` seconds.

    A first run is cold, so one of up to four times that is followed by a second.
    """
    runs: list[float] = []
    while len(runs) < times and sum(runs) < patience * (4 if len(runs) == 1 else 1):
        start = time.perf_counter()
        result = work()
        runs.append(time.perf_counter() - start)
    return min(runs), result


def best(measure: Callable[[], Timing], times: int) -> Timing:
    return min((measure() for _ in range(times)), key=lambda timing: timing.seconds)


def in_turns(*sides: Callable[[], Timing], times: int = 2) -> list[Timing]:
    """Each side's best. They take turns, because a machine's speed drifts."""
    rounds = [[side() for side in sides] for _ in range(times)]
    return [min(side, key=lambda timing: timing.seconds) for side in zip(*rounds, strict=True)]


def compare(
    label: str, ours: Timing, peer: str, theirs: Timing, agree: Callable | None = operator.eq
) -> None:
    """`agree` tells from the results whether both did the same job; None if they do others."""
    if agree and not agree(ours.result, theirs.result):
        FAILURES.append(f"{label}: we came to {ours.result}, and {peer} to {theirs.result}.")
        print(FAILURES[-1], flush=True)
        return
    print(
        f"{label:<52}{ours.seconds:8.3f} s {ours.megabytes:6.0f} MB |"
        f" {peer:<16}{theirs.seconds:8.3f} s {theirs.megabytes:6.0f} MB |"
        f" {theirs.seconds / ours.seconds:6.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    module, name, given = sys.argv[1:]
    print(
        json.dumps(getattr(importlib.import_module(module), name)(*json.loads(given))), flush=True
    )
    os._exit(0)
