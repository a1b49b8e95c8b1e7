"""Builds on a Dask scheduler and worker processes, with the source and the cache in a bucket."""

import contextlib
import os
import pathlib
import subprocess
import time

from cache_tool.engines import bundles
from tests import helpers, servers
from tests.helpers import prose

WORKERS = 3
MODULE = """
import tasks

BLOCKED = open("blocked.txt").read()
steps = tasks.preprocessors
prepare = [steps.python_filter(lambda example: example["targets"] != BLOCKED), steps.deduplicate]
source = tasks.Text("{url}/data/*")
tasks.register(tasks.Task("a", source, vocabulary="bytes", prepare=prepare, version="1"))
"""
# Each worker notes that it got work. The first that comes to a shard is killed while it writes.
PRELOAD = f"""
import os, pathlib, sys, threading, time
from cache_tool.engines import bundles

def run(bundle, path, *rest, run=bundles.run):
    sys.path[:] = [each for each in sys.path if each not in ("", os.getcwd())]  # As `dask worker` has it.
    pathlib.Path("pids", str(os.getpid())).touch()
    deadline = time.time() + 60
    while "level-0" in path and len(os.listdir("pids")) < {WORKERS} and time.time() < deadline:
        time.sleep(0.05)  # Or one that started first might finish these small jobs alone.
    if "level-1" in path and not bundle[0] and not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        threading.Timer(0.02, os.kill, (os.getpid(), 9)).start()
    return run(bundle, path, *rest)

bundles.run = run
"""


@contextlib.contextmanager
def cluster():
    """Gives the flag that sends a build there."""
    shared = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    shared.append("--scheduler-file=scheduler.json")
    commands = [["distributed.cli.dask_scheduler", "--port=0"]]
    preload = f"--preload={helpers.write('preload.py', PRELOAD)}"
    commands += [["distributed.cli.dask_worker", "--no-nanny", "--nthreads=1", preload]] * WORKERS
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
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
    monkeypatch.setattr(bundles, "_MOST_BUNDLES", 8)
    os.mkdir("pids")
    with servers.bucket("s3", monkeypatch) as bucket, cluster() as on_dask:
        files = bucket.filesystem

        def build_on_both():
            flags = "--module_import=defs", "--min_shards=3", "--ignore_other_caches"
            for place in ([f"{bucket.url}/cache", on_dask], ["disk"]):
                helpers.forget_definitions()
                tool(*flags, "--output_cache_dir", *place)
            files.get(f"{bucket.url}/cache", copy := f"copy{time.time()}", recursive=True)
            for part in ("*/*.tfrecord", "*/*.rows", "*/index.npz"):
                ours, theirs = (
                    {path.parts[-2:]: path.read_bytes() for path in pathlib.Path(root).rglob(part)}
                    for root in (copy, "disk")
                )
                assert ours == theirs and ours

        for part in range(4):
            lines = [*prose(400)[part::4], "twice"]
            files.pipe(f"{bucket.url}/data/{part}", "\n".join(lines).encode())
        helpers.write("blocked.txt", "nothing")
        helpers.write("defs.py", MODULE.format(url=bucket.url))
        build_on_both()
        assert len(os.listdir("pids")) == WORKERS and os.path.exists("killed")
        assert helpers.stats("a", root="disk")["examples"] == 401

        # The same workers serve the next command, and keep nothing of what the first has read.
        helpers.write("blocked.txt", "twice")
        build_on_both()
        assert helpers.stats("a", root="disk")["examples"] == 400
