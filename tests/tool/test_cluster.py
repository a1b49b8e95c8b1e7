"""Builds on a Dask scheduler and worker processes, with the source and the cache in a bucket."""

import contextlib
import os
import pathlib
import subprocess
import time

from cache_tool.engines import beam
from tests import helpers, servers
from tests.helpers import prose

WORKERS = 3
MODULE = """
import os, pathlib, time
import tasks

def noted(example):
    if "IS_WORKER" in os.environ:
        pathlib.Path("pids", str(os.getpid())).touch()
        deadline = time.time() + 60
        while len(os.listdir("pids")) < {workers} and time.time() < deadline:
            time.sleep(0.05)  # Until every worker has been given work.
        if example["targets"] == "fatal" and not os.path.exists("killed"):
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), 9)
    return True

steps = [tasks.preprocessors.python_filter(noted), tasks.preprocessors.deduplicate]
source = tasks.Text("{url}/data/*")
tasks.register(tasks.Task("a", source, vocabulary="bytes", prepare=steps, version="1"))
"""


@contextlib.contextmanager
def cluster():
    """Gives the flag that sends a build there."""
    shared = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    shared.append("--scheduler-file=scheduler.json")
    commands = [["distributed.cli.dask_scheduler", "--port=0"]]
    commands += [["distributed.cli.dask_worker", "--no-nanny", "--nthreads=1"]] * WORKERS
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": {"IS_WORKER": "1"}}
    processes = [helpers.start("-m", *command, *shared, **quiet) for command in commands]
    try:
        import distributed

        with distributed.Client(scheduler_file="scheduler.json", timeout=60) as client:
            client.wait_for_workers(WORKERS, timeout=60)
            address = client.scheduler.address
        yield f"--pipeline_options=--runner=DaskRunner,--dask_client_address={address}"
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_all_workers_share_a_build_that_survives_the_death_of_one(tool, monkeypatch):
    monkeypatch.setattr("cache_tool.building.units._MIN_BYTES", 1000)
    monkeypatch.setattr(beam, "_MOST_BUNDLES", 8)
    os.mkdir("pids")
    with servers.bucket("s3", monkeypatch) as bucket, cluster() as on_dask:
        files = bucket.filesystem

        def build_on_both(*flags):
            flags = "--module_import=defs", "--min_shards=3", "--ignore_other_caches", *flags
            out = tool(*flags, f"--output_cache_dir={bucket.url}/cache", on_dask).out
            tool(*flags, "--output_cache_dir=disk")
            files.get(f"{bucket.url}/cache", copy := f"copy{time.time()}", recursive=True)
            for part in ("*/*.tfrecord", "*/*.rows", "*/index.npz"):
                ours, theirs = (
                    {path.parts[-2:]: path.read_bytes() for path in pathlib.Path(root).rglob(part)}
                    for root in (copy, "disk")
                )
                assert ours == theirs and ours
            return out

        for part in range(4):
            lines = [*prose(400)[part::4], "twice", *["fatal"] * (part == 2)]
            files.pipe(f"{bucket.url}/data/{part}", "\n".join(lines).encode())
        helpers.write("defs.py", MODULE.format(url=bucket.url, workers=WORKERS))
        build_on_both()
        assert len(os.listdir("pids")) == WORKERS and os.path.exists("killed")
        assert helpers.stats("a", root="disk")["examples"] == 402

        # The same workers serve the next commands.
        files.pipe(f"{bucket.url}/data/4", b"new")
        build_on_both("--base_seed=1")
        files.pipe(f"{bucket.url}/data/5", b"\xff")
        flags = "--module_import=defs", f"--output_cache_dir={bucket.url}/cache", on_dask
        tool(*flags, fails="line 1: the bytes are not valid")
