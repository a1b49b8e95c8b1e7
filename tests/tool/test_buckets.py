"""Caches in buckets, on servers that the tests start."""

import time

import pytest
import seqio

import tasks
from cache_tool.building import workspace
from tasks.cache import storage
from tasks.core import remote
from tests import helpers, servers
from tests.helpers import cached_texts, prose, write

GIN = ["Task.vocabulary = 'bytes'", "a/Task.source = @Text()", "a/Text.files = 'data/*'"]


@pytest.fixture(params=["s3", "gs"])
def bucket(request, monkeypatch):
    write("a.gin", GIN)
    write("data/1", prose(200))
    with servers.bucket(request.param, monkeypatch) as made:
        monkeypatch.setenv("TASKCACHE_DIR", f"{made.url}/cache")
        yield made


def contents(bucket):
    start = bucket.url.partition("://")[2] + "/cache/"
    names = (name for name in bucket.filesystem.find(start) if "hashes" not in name)
    return {name.removeprefix(start): bucket.filesystem.cat_file(name) for name in names}


def test_a_bucket_gets_the_bytes_that_a_disk_gets(tool, bucket):
    def on_both(*flags):
        tool("--gin_file=a.gin", *flags, "--output_cache_dir=disk", "--ignore_other_caches")
        seqio.set_global_cache_dirs([])
        result = tool("--gin_file=a.gin", *flags)
        assert contents(bucket) == helpers.snapshot("disk")
        return result.out

    on_both("--min_shards=2")
    write("data/2", ["added"])
    assert "appended" in on_both("--enable_char_counts")
    assert "a: ok" in on_both("verify")
    assert sorted(cached_texts(seqio.TaskRegistry.get("a"))) == sorted([*prose(200), "added"])
    on_both("--base_seed=1", "--noseqio_view")
    assert "Freed" in on_both("clean", "--delete")
    assert sum(".tfrecord" in name for name in contents(bucket)) == 1


def test_a_killed_builder_and_two_that_take_turns(tool, bucket):
    tool("--gin_file=a.gin", "--output_cache_dir=disk", "--ignore_other_caches")
    killing = (
        "import os, cache_tool.building.task as task, cache_tool;"
        "task.TaskBuild.commit = lambda *_: os.kill(os.getpid(), 9);"
        "cache_tool.main(['--gin_file=a.gin'])"
    )
    helpers.python("-c", killing, status=-9)
    with workspace.Workspace(f"{bucket.url}/cache", "a").lock.held():
        builders = [helpers.start("-m", "cache_tool", "--gin_file=a.gin") for _ in range(2)]
        for builder in builders:
            assert any("Waiting for another builder" in line for line in builder.stderr)
    outputs = [builder.communicate()[0] for builder in builders]
    assert [builder.returncode for builder in builders] == [0, 0]
    assert sorted("built" in output for output in outputs) == [False, True]
    assert contents(bucket) == helpers.snapshot("disk")


def test_another_machines_claim_has_the_buckets_time(bucket):
    storage.touch(f"{bucket.url}/claim")
    assert abs(storage.modified(f"{bucket.url}/claim") - time.time()) < 60


def test_a_build_and_an_epoch_fetch_little_more_than_the_cache(tool, bucket, sizes):
    sizes(256 << 10, window_tokens=1, least_window_tokens=1)
    write("data/1", prose(3000) * 4)
    tool("--gin_file=a.gin", "--min_shards=2")
    size = sum(helpers.build_of(seqio.TaskRegistry.get("a")).shards("train").values())
    assert bucket.traffic.downloaded < 2 * size
    bucket.traffic.downloaded = 0
    loader = tasks.Loader(
        "a", {"targets": 999}, use_cached=True, shuffle=True, num_epochs=1, batch_size=999
    )
    list(loader)
    assert loader.counts()["a"]["examples"] == 4 * len(prose(3000))
    assert size <= bucket.traffic.downloaded <= 1.2 * size


def test_a_failed_request_is_tried_again(tool, bucket, monkeypatch):
    monkeypatch.setattr(remote, "PAUSES", (0, 0))
    retried, failures = remote.retried, []

    def fail():
        failures.append(1)
        raise ConnectionResetError

    def failing_once(request):
        attempts = [request, fail]
        return retried(lambda: attempts.pop()())

    monkeypatch.setattr(remote, "retried", failing_once)
    tool("--gin_file=a.gin")
    assert len(cached_texts(seqio.TaskRegistry.get("a"))) == 200 and failures
