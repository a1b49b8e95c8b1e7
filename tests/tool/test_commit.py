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
import tensorflow as tf

import cache_tool
import tasks
from cache_tool.building import lock, runs, workspace
from tasks.cache import storage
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
import tensorflow as tf
rename = tf.io.gfile.rename
tf.io.gfile.rename = lambda *a, **k: (time.sleep(0.01), rename(*a, **k))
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
    versions = []
    for seed in (0, 1):
        tool(*flags, f"--base_seed={seed}", f"--output_cache_dir=whole{seed}")
        versions.append(snapshot(f"whole{seed}"))
    tool(*flags)
    moments = random.Random(0)
    kept_work = False
    with helpers.start("-c", FORKER, stdin=-1, stderr=None) as forker:

        def build(seed, delay=None, how=signal.SIGKILL):
            print(*flags, f"--base_seed={seed}", file=forker.stdin, flush=True)
            child, started = int(forker.stdout.readline()), time.monotonic()
            if delay is not None:
                time.sleep(delay)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, how)
            return int(forker.stdout.readline()), time.monotonic() - started

        status, duration = build(1)
        assert status == 0
        for attempt in range(16):
            seed = attempt % 2
            build(
                seed,
                duration * (attempt + moments.random()) / 16,
                signal.SIGINT if attempt % 4 == 1 else signal.SIGKILL,
            )
            now = {name: data for name, data in snapshot("cache").items() if name.startswith("a/")}
            is_swapping = bool(list(pathlib.Path("cache").glob("*/commit.json")))
            assert now in versions or (is_swapping and "a/COMPLETED" not in now)
            kept_work |= "keeping" in tool(*flags, f"--base_seed={seed}").err
            assert snapshot("cache") == versions[seed]
            assert os.listdir("cache") == ["a"]
        forker.stdin.close()
    assert kept_work


@pytest.mark.parametrize("moves", range(7))
def test_a_commit_that_stops_after_any_move_is_finished_by_the_next_run(tool, monkeypatch, moves):
    task = text_task("a", prose(50))
    tool("--min_shards=4")
    tool("--base_seed=1", "--output_cache_dir=whole")
    move, left = workspace.Workspace._move, iter(range(moves))

    def failing(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        move(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(workspace.Workspace, "_move", failing)
        tool("--base_seed=1", fails="Interrupted")
    with pytest.raises(tasks.TaskcacheError, match="not cached"):
        task.get_dataset(None, use_cached=True)
    assert "finished an interrupted commit" in tool("--base_seed=1").err
    assert snapshot("cache") == snapshot("whole")


def test_a_full_disk_keeps_the_old_cache_and_the_finished_units(tool, monkeypatch):
    text_task("a", prose(3000) * 8)
    tool()
    tool("--base_seed=1", "--output_cache_dir=whole")
    before, write_run = snapshot("cache/a"), runs.write

    def filling(path, *arguments):
        if path.endswith("/2.0.run"):
            with tf.io.gfile.GFile("/dev/full", "wb") as file:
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
    written = round(time.time())  # gfile tells times to the second.
    os.utime(write("locks/x-elsewhere-1-1-abc", ""), (written, written))
    mine = lock.Lock("locks/x-", "a")
    with mine.held():
        assert time.time() - written >= 1.5
        (claim,) = os.listdir("locks")
        assert "elsewhere" not in claim
        os.remove(f"locks/{claim}")
        with pytest.raises(tasks.TaskcacheError, match="taken over"):
            mine.check()


def test_a_rebuild_leaves_nested_tasks_and_the_users_files_alone(tool):
    text_task("a", ["x"])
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
        "train.tfrecord-00000-of-00001",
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


def test_a_cache_on_a_filesystem_that_only_gfile_knows(tool):
    task = text_task("a", prose(300))
    tool("--output_cache_dir=ram://bucket/cache", "--min_shards=2")
    tool("--output_cache_dir=ram://bucket/cache", "--overwrite")
    tool("--output_cache_dir=ram://bucket/cache", "--enable_char_counts")
    tool("verify", "--output_cache_dir=ram://bucket/cache")
    tool("--enable_char_counts")
    local = snapshot("cache/a")
    assert {name: storage.read(f"ram://bucket/cache/a/{name}") for name in local} == local
    assert storage.names_in("ram://bucket/cache") == ["a"]
    assert len(storage.names_in("ram://bucket/cache/a")) == len(os.listdir("cache/a"))
    seqio.set_global_cache_dirs(["ram://bucket/cache"])
    assert task.cache_dir.startswith("ram://")
    assert sorted(texts(task.get_dataset(None, use_cached=True))) == sorted(prose(300))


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
    tool("--base_seed=1", "--output_cache_dir=whole")
    tool("--min_shards=2", "--output_cache_dir=old")
    listdir = tf.io.gfile.listdir
    for failing_call in itertools.count():
        shutil.rmtree("cache", ignore_errors=True)
        shutil.copytree("old", "cache")
        calls = itertools.count()

        def flaky(path, calls=calls, failing_call=failing_call):
            if next(calls) == failing_call:
                raise tf.errors.NotFoundError(None, None, "The server is busy.")
            return listdir(path)

        with monkeypatch.context() as patch:
            patch.setattr(tf.io.gfile, "listdir", flaky)
            status = cache_tool.main(["--module_import=tasks", "--base_seed=1"])
        if next(calls) <= failing_call:
            break
        assert status != 0
        assert snapshot("cache/a") == snapshot("old/a")
    assert failing_call >= 3
    assert snapshot("cache") == snapshot("whole")


def test_new_files_are_checked_before_the_old_ones_go(tool, monkeypatch):
    text_task("a", prose(50))
    tool()
    before, commit = snapshot("cache"), workspace.Workspace.commit

    def losing(self, manifest):
        os.truncate(f"{self.output}/train.tfrecord-00000-of-00001", 9)
        commit(self, manifest)

    monkeypatch.setattr(workspace.Workspace, "commit", losing)
    tool("--base_seed=1", fails="has 9 bytes")
    assert snapshot("cache") == before


def test_a_listing_without_the_builders_own_claim_gives_no_lock(monkeypatch):
    monkeypatch.setattr(tf.io.gfile, "listdir", lambda path: [])
    with (
        pytest.raises(tasks.TaskcacheError, match="Cannot list"),
        lock.Lock("locks/x-", "a").held(),
    ):
        pass
