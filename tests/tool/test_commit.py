import contextlib
import itertools
import os
import pathlib
import random
import shutil
import signal
import time

import pytest
import seqio
from fsspec.implementations.local import LocalFileSystem

import cache_tool
import tasks
from cache_tool.building import lock, runs, workspace
from cache_tool.building.task import TaskBuild
from tasks.cache import storage
from tasks.reading import finding
from tests import helpers
from tests.helpers import prose, snapshot, text_task, texts, write

GIN = [
    "Task.vocabulary = 'bytes'",
    "a/Task.source = @Text()",
    "a/Text.files = {'train': 'a.txt', 'test': 'a.txt'}",
]
# Forks a builder for each line of input, to spare each the import. Renames are slowed to widen the commit.
FORKER = """
import os, sys, time
from cache_tool import main, startup
startup.take_over_process()
import numpy, tasks.cache.varints
tasks.cache.varints.encoded(numpy.arange(1), [0]), tasks.cache.varints.encoded(numpy.int32([]), [0])
rename = os.replace
os.replace = lambda *a, **k: (time.sleep(0.005), rename(*a, **k))
for line in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        sys.stdout = sys.stderr = open(os.devnull, "w")
        os._exit(main(line.split()))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_builders_that_are_killed_at_any_moment(tool):
    write("a.gin", GIN)
    write("a.txt", prose(3000) * 6)
    flags = ["--gin_file=a.gin", "--min_shards=3"]

    def read():
        build = helpers.build_of(seqio.TaskRegistry.get("a"))
        return [pathlib.Path(shard).read_bytes() for shard in build.shards("train")]

    tool(*flags)
    shutil.copytree("cache", "before")
    old = read()
    tool(*flags, "--base_seed=1")
    after, new = snapshot("cache"), read()
    moments = random.Random(0)
    kept_work = False
    with helpers.start("-c", FORKER, stdin=-1, stderr=None) as forker:

        def build(delay=None, how=signal.SIGKILL):
            shutil.rmtree("cache")
            shutil.copytree("before", "cache")
            print(*flags, "--base_seed=1", file=forker.stdin, flush=True)
            child, started = int(forker.stdout.readline()), time.monotonic()
            if delay is not None:
                time.sleep(delay)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, how)
            return int(forker.stdout.readline()), time.monotonic() - started

        status, duration = build()
        assert status == 0
        for attempt in range(12):
            delay = duration * (attempt + moments.random()) / 12
            build(delay, signal.SIGINT if attempt % 4 == 1 else signal.SIGKILL)
            assert read() in (old, new)
            viewed = [path.read_bytes() for path in sorted(pathlib.Path("cache/a").glob("train.*"))]
            assert viewed in (old, new) or not os.path.exists("cache/a/COMPLETED")
            kept_work |= "keeping" in tool(*flags, "--base_seed=1").err
            assert snapshot("cache") == after
            assert os.listdir("cache") == ["a"]
        forker.stdin.close()
    assert kept_work


def test_a_commit_that_stops_at_any_write_is_finished_by_the_next_run(tool, monkeypatch):
    task = text_task("a", ["old"] * 9)
    tool("--min_shards=2")
    shutil.copytree("cache", "before")
    write("a.txt", ["new"] * 9)
    tool("--min_shards=2")
    after, request = snapshot("cache"), storage._explained
    for stop in itertools.count():
        shutil.rmtree("cache")
        shutil.copytree("before", "cache")
        writes = itertools.count()

        def failing(verb, path, *more, writes=writes, stop=stop):
            if verb in ("write", "remove") and "/cache/a/" in path and next(writes) == stop:
                raise KeyboardInterrupt
            return request(verb, path, *more)

        with monkeypatch.context() as patch:
            patch.setattr(storage, "_explained", failing)
            if cache_tool.main(["--module_import=tasks", "--min_shards=2"]) == 0:
                break
        with contextlib.suppress(finding.StaleError):
            assert helpers.cached_texts(task) == ["new"] * 9
        if os.path.exists("cache/a/COMPLETED") and os.path.exists("cache/a/info.train.json"):
            assert helpers.stock_texts("a") in (["old"] * 9, ["new"] * 9)
        tool("--min_shards=2")
        assert snapshot("cache") == after
    assert stop > 15


def test_what_an_abandoned_build_wrote_is_deleted(tool, monkeypatch):
    text_task("a", prose(50))
    tool()
    before = snapshot("cache")
    with monkeypatch.context() as patch:
        patch.setattr(workspace.Workspace, "put_last_in_history", interrupt)
        tool("--base_seed=1", fails="Interrupted")
    assert len(os.listdir("cache/a/taskcache-segments")) == 2
    tool()
    assert snapshot("cache") == before


def interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize("change", ["source", "seed"])
def test_interrupted_work_of_another_recipe_is_not_resumed(tool, monkeypatch, change):
    text_task("a", prose(50))
    with monkeypatch.context() as patch:
        patch.setattr(workspace.Workspace, "put_last_in_history", interrupt)
        tool(fails="Interrupted")
    write("a.txt", prose(50)[:: -1 if change == "source" else 1])
    flag = f"--base_seed={int(change == 'seed')}"
    tool(flag)
    tool(flag, "--output_cache_dir=whole", "--ignore_other_caches")
    assert snapshot("cache") == snapshot("whole")


def test_a_builder_that_lost_its_claim_commits_nothing(tool, monkeypatch):
    task = text_task("a", prose(50))
    tool()
    before, commit = helpers.cached_texts(task), TaskBuild.commit

    def stalled(*arguments):
        os.remove(*pathlib.Path("cache").glob("*-lock-*"))
        return commit(*arguments)

    monkeypatch.setattr(TaskBuild, "commit", stalled)
    tool("--base_seed=1", fails="taken over")
    assert helpers.cached_texts(task) == helpers.stock_texts("a") == before


def test_a_write_that_fails_leaves_the_old_file():
    storage.write("folder/file", b"old")
    with pytest.raises(KeyError), storage.writing("folder/file") as append:
        append(b"new")
        raise KeyError
    assert storage.read("folder/file") == b"old"


def test_a_full_disk_keeps_the_old_cache_and_the_finished_units(tool, monkeypatch):
    text_task("a", prose(3000) * 8)
    tool()
    shutil.copytree("cache", "whole")
    tool("--base_seed=1", "--output_cache_dir=whole")
    before, write_run = snapshot("cache/a"), runs.write

    def filling(path, *arguments):
        if path.endswith("/2.0.run"):
            with storage._explained("write", path), open("/dev/full", "wb") as file:
                file.write(bytes(1 << 20))
        return write_run(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(runs, "write", filling)
        tool("--base_seed=1", "--workers=1", fails="No space left on device")
    assert snapshot("cache/a") == before
    assert "keeping 2 of" in tool("--base_seed=1").err
    assert snapshot("cache") == snapshot("whole")


def test_two_builders_take_turns(tool):
    write("a.gin", GIN)
    write("a.txt", prose(100))
    tool("--gin_file=a.gin", "--output_cache_dir=whole")
    with workspace.Workspace("cache", "a").lock.held():
        builders = [helpers.start("-m", "cache_tool", "--gin_file=a.gin") for _ in range(2)]
        assert all(
            "Waiting for another builder" in builder.stderr.readline() for builder in builders
        )
    outputs = [builder.communicate()[0] for builder in builders]
    assert [builder.returncode for builder in builders] == [0, 0]
    assert sorted("built" in output for output in outputs) == [False, True]
    assert snapshot("cache") == snapshot("whole")


def test_a_claim_from_another_machine_blocks_until_its_lease_ends(monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    written = round(time.time())
    os.utime(write("locks/x-elsewhere-1-1-abc", ""), (written, written))
    mine = lock.Lock("locks/x-", "a")
    with mine.held():
        assert time.time() - written >= 1.5
        (claim,) = os.listdir("locks")
        assert "elsewhere" not in claim
        os.utime(f"locks/{claim}", (0, 0))
        while not os.path.getmtime(f"locks/{claim}"):  # The lease is renewed.
            assert time.time() - written < 60
            time.sleep(0.01)
        os.remove(f"locks/{claim}")
        with pytest.raises(tasks.TaskcacheError, match="taken over"):
            mine.check()


def test_a_rebuild_leaves_nested_tasks_and_the_users_files_alone(tool):
    task = text_task("a", ["x"])
    text_task("a:b", ["y"])
    tool("--min_shards=3")
    write("cache/a/stats.notes.json", "mine")
    inner = snapshot("cache/a/b")
    tool("--tasks=a", "--overwrite")
    assert snapshot("cache/a/b") == inner
    assert [
        name for name in sorted(os.listdir("cache/a")) if "tfrecord" in name or "notes" in name
    ] == [
        "stats.notes.json",
        f"train.tfrecord-{helpers.build_of(task).id}-00000-of-00001",
    ]
    write("cache/a/train.tfrecord-00000-of-00001.copy1", "mine")
    tool("--tasks=a", "--overwrite", fails="seqio would read it as a shard")


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("..", "train"),
        ("a:..:b", "train"),
        ("a::b", "train"),
        ("a:COMPLETED", "train"),
        ("a:info.x.json", "train"),
        ("a", "../x"),
    ],
)
def test_names_that_would_escape_or_collide_are_refused(tool, name, split):
    tasks.register(tasks.Task(name, tasks.Text({split: write("a.txt", ["x"])}), vocabulary="bytes"))
    tool(fails="cannot be cached")
    assert os.listdir(".") == ["a.txt"]


@pytest.mark.parametrize(
    ("failure", "flags"), [(KeyboardInterrupt, ["--overwrite"]), (KeyError, [])]
)
def test_units_of_a_failed_build_are_not_mixed_with_new_ones(tool, monkeypatch, failure, flags):
    @tasks.provider({"targets": tasks.input_types.text()})
    def versions(settings, name):
        if os.environ["VERSION"] == "old" and name == "3.txt":
            raise failure
        yield os.environ["VERSION"]

    for number in range(4):
        write(f"{number}.txt", "x")
    task = tasks.Task("a", tasks.Provider(versions, "*.txt"), vocabulary="bytes")
    tasks.register(task)
    monkeypatch.setenv("VERSION", "old")
    assert cache_tool.main(["--module_import=tasks", "--workers=1"]) != 0
    monkeypatch.setenv("VERSION", "new")
    tool("--workers=1", *flags)
    assert texts(task.get_dataset(None, use_cached=True)) == ["new"] * 4


def test_a_listing_that_fails_once_loses_no_cache(tool, monkeypatch):
    text_task("a", prose(50))
    tool("--min_shards=2")
    shutil.copytree("cache", "old")
    tool("--base_seed=1")
    after, listed = snapshot("cache"), LocalFileSystem.ls
    for failing_call in itertools.count():
        shutil.rmtree("cache")
        shutil.copytree("old", "cache")
        calls = itertools.count()

        def flaky(*arguments, calls=calls, failing_call=failing_call, **options):
            if next(calls) == failing_call:
                raise OSError("The server is busy.")
            return listed(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(LocalFileSystem, "ls", flaky)
            status = cache_tool.main(["--module_import=tasks", "--base_seed=1"])
        if next(calls) <= failing_call:
            break
        assert status != 0
        assert helpers.builds("old").items() <= helpers.builds("cache").items()
    assert failing_call >= 3
    assert snapshot("cache") == after


def test_new_files_are_checked_before_the_build_counts(tool, monkeypatch):
    text_task("a", prose(50))
    tool()
    before, commit = snapshot("cache"), TaskBuild.commit
    old = set(pathlib.Path("cache").glob("a/*/*/*.tfrecord"))

    def losing(*arguments):
        os.truncate(*set(pathlib.Path("cache").glob("a/*/*/*.tfrecord")) - old, 9)
        commit(*arguments)

    monkeypatch.setattr(TaskBuild, "commit", losing)
    tool("--base_seed=1", fails="has 9 bytes")
    assert snapshot("cache") == before


def test_a_listing_without_the_builders_own_claim_gives_no_lock(monkeypatch):
    monkeypatch.setattr(storage, "sizes_in", lambda path: {})
    with (
        pytest.raises(tasks.TaskcacheError, match="Cannot list"),
        lock.Lock("locks/x-", "a").held(),
    ):
        pass
