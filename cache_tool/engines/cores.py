"""How many workers this process can afford."""

import os
import pathlib

import psutil

THREAD_BYTES, PROCESS_BYTES = 300 << 20, 1200 << 20


def default_workers(bytes_each: int) -> int:
    """The cores that the process may use, as far as the free memory goes. A container's limits count."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = psutil.virtual_memory().available
    quota, period = [*_control_group("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"), 0, 0][:2]
    if quota > 0 and period:
        cores = min(cores, -(-quota // period))
    for limit in _control_group("memory.max", "memory/memory.limit_in_bytes"):
        memory = min(memory, limit - psutil.Process().memory_info().rss)
    return max(1, min(cores, memory // bytes_each))


def _control_group(*names: str) -> list[int]:
    """The numbers in those of the files that exist; "max" counts as no number at all."""
    paths = (pathlib.Path("/sys/fs/cgroup", name) for name in names)
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    return [] if "max" in words else [int(word) for word in words]
