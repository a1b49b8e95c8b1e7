import os

import pytest

from cache_tool.engines import beam
from tests.helpers import prose, snapshot, write, write_code

MODULE = """
import os, pathlib
import tasks

@tasks.provider({"targets": tasks.input_types.text()})
def lines(settings, file_name):
    pathlib.Path("pids", str(os.getpid())).touch()
    if os.path.exists("die") and os.getpid() != int(pathlib.Path("die").read_text()):
        os._exit(9)
    yield from (settings.start + line for line in open(file_name))

tasks.register(tasks.Task("a", tasks.Provider(lines, "*.txt", {"start": ""}), vocabulary="bytes"))
"""
FLAGS = [
    "--module_import=defs",
    "--gin_bindings=a/Provider.args = {'start': '>'}",
    "--enable_char_counts",
    "--min_shards=2",
]


@pytest.fixture
def expected(tool):
    write_code("defs.py", MODULE)
    os.mkdir("pids")
    for part in range(4):
        write(f"{part}.txt", prose(400)[part::4])
    tool(*FLAGS, "--workers=1", "--output_cache_dir=alone")
    return snapshot("alone")


def test_generators_run_in_processes_that_get_the_overrides(tool, expected):
    tool(*FLAGS, "--output_cache_dir=small")
    assert os.listdir("pids") == [str(os.getpid())]
    tool(*FLAGS, "--workers=2")
    assert len(os.listdir("pids")) == 2
    assert snapshot("cache") == expected


def test_a_worker_that_dies_is_an_error(tool, expected):
    write("die", str(os.getpid()))
    tool(*FLAGS, "--workers=2", fails="A worker process died")
    assert not os.path.exists("cache/a")


def test_a_job_that_is_retried_or_done_twice_changes_nothing(tool, expected, monkeypatch):
    run = beam.BeamEngine.run

    def flaky(engine, label, jobs, done_bytes):
        next(jobs[0].parts())[0]()  # As a worker that died before it finished.
        jobs[-1].run()
        run(engine, label, jobs, done_bytes)

    monkeypatch.setattr(beam.BeamEngine, "run", flaky)
    tool(*FLAGS, "--pipeline_options=--runner=DirectRunner")
    assert snapshot("cache") == expected
