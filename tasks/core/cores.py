"""How many workers this process can afford. A container's limits count."""

import os
import pathlib

import psutil

THREAD_BYTES, PROCESS_BYTES = 300 << 20, 1200 << 20


def available() -> int:
    """The cores that the process may use."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota, period = [
        *_control_group("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"),
        0,
        0,
    ][:2]
    return min(cores, -(-quota // period)) if quota > 0 and period else cores


def default_workers(bytes_each: int) -> int:
    """A worker for each core, as far as the free memory goes."""
    memory = psutil.virtual_memory().available
    for limit in _control_group("memory.max", "memory/memory.limit_in_bytes"):
        memory = min(memory, limit - psutil.Process().memory_info().rss)
    return max(1, min(available(), memory // bytes_each))


def _control_group(*names: str) -> list[int]:
    """The numbers in those of the files that exist; "max" counts as no number at all."""
    paths = (pathlib.Path("/sys/fs/cgroup", name) for name in names)
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    return [] if "max" in words else [int(word) for word in words]
