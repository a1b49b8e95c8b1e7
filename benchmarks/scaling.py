"""Much more text, many small files, and a cluster. The largest build needs 50 GB of disk."""

import contextlib
import functools
import glob
import json
import os
import pathlib
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks import building, harness, inputs


def _copies(count: int) -> str:
    """The glob of the web corpus, this many times over, as links."""
    folder = pathlib.Path(f"corpus/web_{count}x")
    if not folder.exists():
        folder.mkdir()
        for copy in range(count):
            for path in glob.glob(inputs.WEB):
                os.link(path, folder / f"{copy}-{os.path.basename(path)}")
    return f"{folder}/*.jsonl"


def _small_files(count: int) -> str:
    folder = pathlib.Path(f"corpus/small_{count}")
    if not folder.exists():
        folder.mkdir()
        pieces = (
            text[at : at + 1000] for text in inputs.web_texts() for at in range(0, len(text), 1000)
        )
        for number, piece in zip(range(count), pieces, strict=False):
            (folder / f"{number}.jsonl").write_text(json.dumps({"text": piece}) + "\n")
    return f"{folder}/*.jsonl"


@contextlib.contextmanager
def _dask_cluster() -> Iterator[str]:
    """The address of a scheduler with a worker process for each core."""
    import distributed

    pathlib.Path("scheduler.json").unlink(missing_ok=True)
    shared = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    shared.append("--scheduler-file=scheduler.json")
    commands = [["distributed.cli.dask_scheduler", "--port=0"]]
    commands += [["distributed.cli.dask_worker", "--no-nanny", "--nthreads=1"]] * harness.CORES
    processes = [subprocess.Popen([sys.executable, "-m", *each, *shared]) for each in commands]
    try:
        with distributed.Client(scheduler_file="scheduler.json") as client:
            client.wait_for_workers(harness.CORES)
            address = client.scheduler.address
        yield address
    finally:
        for process in processes:
            process.kill()


def on_dask(pattern: str):
    """The result is the launcher's processor seconds: until it preprocesses, and in all."""
    import cache_tool

    cache_tool.startup.take_over_process()
    import apache_beam  # noqa: F401

    from cache_tool.engines.beam import BeamEngine

    statements = ["t/Task.source = @JsonLines()", f"t/JsonLines.files = {pattern!r}"]
    statements += [f"t/Task.vocabulary = {inputs.GPT2!r}", "t/Task.keep_text = False"]
    pathlib.Path("one.gin").write_text("\n".join(statements))
    shutil.rmtree("one_cache", ignore_errors=True)
    spent: dict[str, float] = {}
    run_stage = BeamEngine.run

    def noting(engine, label, *arguments):
        run_stage(engine, label, *arguments)
        spent[label] = time.process_time() - start

    BeamEngine.run = noting
    with _dask_cluster() as address:
        options = f"--runner=DaskRunner,--dask_client_address={address}"
        flags = [
            "--gin_file=one.gin",
            "--output_cache_dir=one_cache",
            f"--pipeline_options={options}",
        ]
        start = time.process_time()
        seconds, status = harness.timed(functools.partial(cache_tool.main, flags), 1)
    assert status == 0
    return seconds, [spent["t: preprocessing"], time.process_time() - start]


def run() -> None:
    def build(pattern: str) -> harness.Timing:
        return harness.call(building.build, "JsonLines", pattern, inputs.GPT2, False, 1)

    harness.compare("2.5 GB", build(_copies(10)), "250 MB", build(inputs.WEB), None)
    many, few = (build(_small_files(count)) for count in (100_000, 10_000))
    harness.compare("100,000 files of one line", many, "10,000", few, None)
    for count in (12, 120):
        timing = harness.call(on_dask, _copies(count))
        first, whole = timing.result
        print(f"{count / 4:.0f} GB on Dask: {timing.seconds:.0f} s. The launcher takes {first:.1f}")
        print(f"processor seconds through preprocessing, and {whole:.1f} in all.", flush=True)
    shutil.rmtree("one_cache")
