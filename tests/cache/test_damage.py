import json
import os
import pathlib

import pytest
import tensorflow as tf

import tasks
from tests import helpers
from tests.helpers import edit, prose, snapshot, text_task, write

SHARD = "taskcache-segments/*/00001.tfrecord"


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def lengthen(path):
    path.write_bytes(path.read_bytes() + b"x")


def only(pattern):
    (path,) = pathlib.Path("cache/a").glob(pattern)
    return path


@pytest.mark.parametrize(
    ("harm", "pattern"),
    [
        (os.remove, SHARD),
        (lambda path: os.truncate(path, 100), SHARD),
        (lengthen, SHARD),
        (flip, "taskcache-segments/*/index.npz"),
        (lambda path: edit(path, "int32", "int64"), "taskcache-builds/*/info.train.json"),
        (lambda path: edit(path, "100", "101"), "taskcache-builds/*/stats.train.json"),
        (lambda path: edit(path, '"seed": 0', '"seed": 1'), "taskcache-builds/*/*manifest.json"),
        (os.remove, "taskcache-builds/*/*manifest.json"),
    ],
)
def test_damage_is_named_on_opening_and_mended_by_the_tool(tool, harm, pattern):
    task = text_task("a", prose(100))
    tool("--min_shards=2")
    good, path = snapshot("cache"), only(pattern)
    harm(path)
    with pytest.raises(tasks.TaskcacheError, match=path.name):
        task.get_dataset(None, use_cached=True)
        task.get_cached_stats()
    tool("verify", fails=path.name)
    tool("--min_shards=2")
    assert snapshot("cache") == good


@pytest.mark.parametrize("pattern", [SHARD, "*/*/00001.rows", "*/*/origins.json"])
def test_a_flipped_bit_is_found_by_reading(tool, pattern):
    task = text_task("a", prose(100))
    tool("--min_shards=2")
    good, path = snapshot("cache"), only(pattern)
    flip(path)
    if pattern == SHARD:
        with pytest.raises(tf.errors.OpError, match=path.name):
            list(task.get_dataset(None, use_cached=True))
    tool("verify", fails=path.name)
    tool("--overwrite", "--min_shards=2")
    assert snapshot("cache") == good


@pytest.mark.parametrize("name", ["train.tfrecord-00001-of-00002", "info.train.json"])
def test_a_damaged_view_harms_no_reader_and_is_mended(tool, name):
    task = text_task("a", prose(100))
    tool("--min_shards=2")
    good = snapshot("cache")
    os.remove(only(name))
    assert len(helpers.cached_texts(task)) == 100
    tool("verify", fails=name)
    assert "up to date" in tool().out
    assert snapshot("cache") == good


def test_a_view_without_its_builds_does_not_pass_for_seqios_cache(tool):
    task = text_task("a", ["x"])
    tool()
    os.rename("cache/a/taskcache-builds", "elsewhere")
    with pytest.raises(tasks.TaskcacheError, match="taskcache-builds is missing"):
        helpers.cached_texts(task)


def test_verify_recounts_the_stats(tool):
    text_task("a", ["abc"])
    tool()
    write(only("*/*/stats.train.json"), json.dumps({**helpers.stats("a"), "targets_tokens": 4}))
    tool("verify", fails="says that targets_tokens is 4, and the shards hold 3")


@pytest.mark.parametrize("pattern", ["*-builds/*/*manifest.json", "*-projects/*"])
def test_a_newer_format_is_refused_and_left_alone(tool, pattern):
    task = text_task("a", ["x"])
    tool()
    write(only(pattern), '{"format": 3}')
    before = snapshot("cache")
    tool(fails="Upgrade taskcache")
    with pytest.raises(tasks.TaskcacheError, match="format 3"):
        task.get_dataset(None, use_cached=True)
    assert snapshot("cache") == before
