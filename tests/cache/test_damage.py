import json
import os
import pathlib

import pytest
import tensorflow as tf

import tasks
from tasks.reading import windows
from tests import helpers
from tests.helpers import prose, snapshot, text_task, write

SHARD = pathlib.Path("cache/a/train.tfrecord-00001-of-00002")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("harm", "path"),
    [
        (os.remove, SHARD),
        (lambda path: os.truncate(path, 100), SHARD),
        (flip, SHARD),
        (flip, SHARD.with_name("taskcache-index.train.npz")),
        (flip, SHARD.with_name("info.train.json")),
        (os.remove, SHARD.with_name("taskcache-manifest.json")),
    ],
)
def test_damage_names_the_file(tool, harm, path):
    task = text_task("a", prose(100))
    tool("--min_shards=2")
    good = snapshot("cache")
    harm(path)
    with pytest.raises((tasks.TaskcacheError, tf.errors.OpError), match=path.name):
        list(task.get_dataset(None, use_cached=True))
    tool("verify", fails=path.name)
    tool("--overwrite", "--min_shards=2")
    assert snapshot("cache") == good


def test_verify_recounts_the_stats(tool):
    text_task("a", ["abc"])
    tool()
    write("cache/a/stats.train.json", json.dumps({**helpers.stats("a"), "targets_tokens": 4}))
    tool("verify", fails="says that targets_tokens is 4, and the shards hold 3")


def test_a_newer_format_is_refused_and_left_alone(tool):
    task = text_task("a", ["x"])
    tool()
    write("cache/a/taskcache-manifest.json", '{"format": 2}')
    tool(fails="Upgrade taskcache")
    with pytest.raises(tasks.TaskcacheError, match="format 2"):
        task.get_dataset(None, use_cached=True)


def test_a_reader_during_a_rebuild_gets_an_error_and_no_mix(tool, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 1)
    monkeypatch.setattr("cache_tool.building.pass_two._BLOCK_BYTES", 1024)
    task = text_task("a", prose(3000) * 6, shuffle_buffer_size=1)
    tool()
    examples = iter(task.get_dataset(None, use_cached=True))
    next(examples)
    tool("--base_seed=1")
    with pytest.raises(tf.errors.OpError, match="rebuilt while being read"):
        list(examples)
