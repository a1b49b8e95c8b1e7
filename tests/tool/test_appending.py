import collections
import itertools
import os
import shutil

import numpy as np
import pytest
import seqio
import tensorflow as tf

import tasks
from cache_tool.building import units
from tests import helpers
from tests.helpers import cached_texts, prose, snapshot, stock_texts, write

CACHED = [seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
SEEN = set()


@seqio.map_over_dataset
def shout(example):
    return {"targets": tf.strings.upper(example["targets"])}


@seqio.map_over_dataset(num_seeds=1)
def numbered(example, seed):
    number = tf.random.stateless_uniform([], seed, 0, 1000, tf.int32)
    return {"targets": example["targets"] + tf.strings.as_string(number)}


def unseen(dataset):
    def is_new(text):
        return text not in SEEN and not SEEN.add(text)

    return dataset.filter(lambda x: tf.numpy_function(is_new, [x["targets"]], tf.bool))


def unseen_if_long(dataset):
    def is_kept(text):
        return len(text) < 200 or (text not in SEEN and not SEEN.add(text))

    return dataset.filter(lambda x: tf.numpy_function(is_kept, [x["targets"]], tf.bool))


@tasks.provider({"targets": tasks.input_types.text()})
def lines(settings, name):
    with open(name) as file:
        yield from file.read().splitlines()


@tasks.provider({"targets": tasks.input_types.text()})
def file_count(settings, name):
    yield str(len(settings.file_list))


def text(**options):
    return tasks.Text("data/*", **options)


def plain_source():
    return seqio.TextLineDataSource({"train": "data/*"})


NAMED = seqio.map_over_dataset(lambda line: {"targets": line})
# The source, the steps, the added file, and whether it can be appended.
CASES = {
    "last": (text, [], "z", True),
    "first": (text, [], "a", True),
    "holdout": (lambda: text(holdout={"validation": 0.2}), [], "z", True),
    "holdout, first": (lambda: text(holdout={"validation": 0.2}), [], "a", True),
    "map": (text, [shout], "a", True),
    "seeded": (text, [numbered], "z", True),
    "seeded, first": (text, [numbered], "a", False),
    "header": (text, [lambda dataset: dataset.skip(1)], "a", True),
    "state": (text, [unseen], "z", False),
    "late state": (text, [unseen_if_long], "z", False),
    "provider": (lambda: tasks.Provider(lines, "data/*"), [], "a", True),
    "file list": (lambda: tasks.Provider(file_count, "data/*"), [], "z", False),
    "seqio's source": (plain_source, [NAMED], "a", True),
}


@pytest.mark.parametrize("case", CASES)
def test_the_examples_and_stats_are_a_full_rebuilds(tool, case, monkeypatch):
    source, steps, added, appends = CASES[case]
    for number in range(6):
        write(f"data/m{number}", prose(300)[number::6])
    write("data/m6", ["the longest of all" * 20] if case == "late state" else ["short"])
    task = tasks.Task("t", source(), preprocessors=[*steps, *CACHED], vocabulary="bytes")
    tasks.register(task)
    flags = "--enable_char_counts", "--workers=1"
    tool(*flags)
    write(f"data/{added}", [*prose(340)[280:], "the longest of all" * 20])
    read, opened = units.read, []
    monkeypatch.setattr(units, "read", lambda *a: opened.append(a[2].paths) or read(*a))
    assert ("appended" in tool(*flags).out) == appends
    if case in ("last", "first", "holdout"):
        assert {path for paths in opened for path in paths} == {f"data/{added}"}
    tool("verify")
    ours = {split: cached_texts(task, split) for split in task.splits}
    tool(*flags, "--output_cache_dir=whole", "--ignore_other_caches")
    for split, found in ours.items():
        expected = stock_texts("t", split, "whole")
        assert sorted(found) == sorted(stock_texts("t", split)) == sorted(expected)
        assert split == "train" or found == expected
        assert helpers.stats("t", split) == helpers.stats("t", split, "whole")


def test_equal_histories_give_equal_bytes_and_an_empty_addition_adds_no_shard(tool):
    tasks.register(tasks.Task("t", text(), vocabulary="bytes"))
    for root, workers in (("one", 1), ("two", 3)):
        shutil.rmtree("data", ignore_errors=True)
        for number, content in enumerate([prose(3000) * 3, prose(900), [""], ["x"]]):
            write(f"data/{number}", content)
            tool(f"--output_cache_dir={root}", f"--workers={workers}", "--ignore_other_caches")
    assert snapshot("one") == snapshot("two")
    assert len(os.listdir("one/t/taskcache-segments")) == 3


def test_counts_that_are_asked_for_later_cover_all_segments(tool):
    write("data/1", ["ab"])
    tasks.register(tasks.Task("t", text(), vocabulary="bytes"))
    tool()
    write("data/2", ["cde"])
    tool("--enable_char_counts")
    write("data/3", ["f"])
    tool()
    assert helpers.stats("t")["targets_chars"] == 6


@pytest.mark.parametrize("shuffle", [True, False])
def test_readers_mix_old_and_new_evenly(tool, shuffle):
    write("data/1", [f"old {n} {'x' * 150}" for n in range(60_000)])
    tasks.register(tasks.Task("t", text(), vocabulary="bytes"))
    tool()
    write("data/2", [f"new {n} {'x' * 150}" for n in range(1200)])
    tool()
    options = {"use_cached": True, "shuffle": shuffle, "num_epochs": None, "batch_size": 612}
    counts = collections.Counter()
    for host in range(2):
        loader = tasks.Loader("t", {"targets": 200}, shard_info=seqio.ShardInfo(host, 2), **options)
        for number, batch in enumerate(itertools.islice(loader, 50)):
            counts[host, number // 25] += np.count_nonzero(batch["targets"][:, 0] == ord("n") + 3)
    assert counts.total() == 1200
    assert all(150 < count < 450 for count in counts.values())


def test_a_file_that_arrives_during_a_build_is_left_for_the_next(tool, monkeypatch):
    write("data/1", ["one"])
    task = tasks.Task("t", text(), vocabulary="bytes")
    tasks.register(task)
    cut = units.cut
    with monkeypatch.context() as patch:
        patch.setattr(units, "cut", lambda *a: [cut(*a), write("data/2", ["two"])][0])
        assert "'2' arrived" in tool().err
    with pytest.raises(tasks.TaskcacheError, match="'2' is new"):
        cached_texts(task)
    tool()
    assert sorted(cached_texts(task)) == ["one", "two"]
