"""Our tool and seqio's, on one module of plain seqio tasks."""

import json
import pathlib

import numpy as np
import pytest
import seqio
import tensorflow as tf
from seqio import beam_utils

import tasks
from tasks.bridge.descriptions import describe
from tests import helpers

MODULE = """
import functools
import seqio, tensorflow as tf
import tasks

words = seqio.SentencePieceVocabulary("%s")
P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
lines = seqio.TextLineDataSource({"train": "part*.txt", "validation": "part0.txt"}, skip_header_lines=1)
both = {"inputs": seqio.Feature(words), "targets": seqio.Feature(seqio.ByteVocabulary())}

@seqio.map_over_dataset
def pair(line):
    return {"inputs": line, "targets": tf.strings.substr(line, 0, 5, unit="UTF8_CHAR")}

@seqio.map_over_dataset(num_seeds=1)
def noisy(example, seed):
    return {**example, "noise": tf.random.stateless_uniform([2], seed)}

def numbers(split, shuffle_files, seed=None):
    def example(i):
        n = tf.cast(i, tf.int32)
        return {
            "targets": tf.range(n %% 5) * 70000 - 3,
            "wide": i * 2**40,
            "matrix": tf.fill([n %% 4 + 1, 3], tf.cast(i, tf.float32) / 7),
            "names": tf.strings.as_string(tf.range(n %% 3)),
            "ragged": tf.ragged.range(tf.range(n %% 4 + 1)),
            "shapeless": tf.numpy_function(lambda v: v * 2, [tf.fill([2, 2], i)], tf.int64),
        }
    return tf.data.Dataset.range(40).map(example)

add = seqio.TaskRegistry.add
add("pairs", lines, both, [pair, noisy, P.tokenize, CACHE, P.append_eos])
add("group:order", lines, both, [pair, P.tokenize_and_append_eos, lambda ds: ds.skip(3).take(50), CACHE])
add("numbers", seqio.FunctionDataSource(numbers, ["train"]), {"targets": seqio.ContinuousFeature()}, [CACHE])
tasks.register(tasks.Task("ours", tasks.Text("part*.txt"), vocabulary="%s"))
"""
SPLITS = [
    ("pairs", "train"),
    ("pairs", "validation"),
    ("group:order", "train"),
    ("numbers", "train"),
    ("ours", "train"),
]


def read_with_seqio(root, name, split):
    seqio.set_global_cache_dirs([root])
    reader = seqio.Task(
        name, seqio.TextLineDataSource({split: "none"}), {}, [seqio.CacheDatasetPlaceholder()]
    )
    dataset = reader.get_dataset(None, split, use_cached=True, shuffle=False)
    return dataset.element_spec, sorted(helpers.plain(dataset), key=repr)


def test_each_reads_what_the_other_writes(tool, sentence_model):
    for part in range(3):
        helpers.write(f"part{part}.txt", helpers.prose(300)[part::3])
    helpers.write_code("plain.py", MODULE % (sentence_model, sentence_model))
    flags = ["--module_import=plain", "--base_seed=7", "--min_shards=2", "--max_shards=2"]
    runner = "--pipeline_options=--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"
    helpers.python(
        "-m", "seqio.scripts.cache_tasks_main", *flags, runner, "--output_cache_dir=theirs"
    )
    tool(*flags, "--output_cache_dir=ours")

    for name, split in SPLITS:
        for file in (f"stats.{split}.json", f"info.{split}.json"):
            ours, theirs = (
                pathlib.Path(root, *name.split(":"), file).read_text()
                for root in ("ours", "theirs")
            )
            assert json.loads(ours) == json.loads(theirs), (name, file)
        spec, expected = read_with_seqio("theirs", name, split)
        assert read_with_seqio("ours", name, split) == (spec, expected)
        for root in ("ours", "theirs"):
            seqio.set_global_cache_dirs([root])
            request = tasks.reading.request.Request(split=split, use_cached=True)
            route = tasks.reading.route.Route(describe(seqio.TaskRegistry.get(name)), request)
            found = [
                dict(sorted(row.items())) for chunk in route.inputs() for row in chunk.to_pylist()
            ]
            assert sorted(found, key=repr) == expected

    before = helpers.snapshot("theirs")
    assert "unchecked" in tool("list", *flags, "--output_cache_dir=theirs").out
    assert "built" not in tool(*flags, "--output_cache_dir=theirs").out
    assert "FAILED" not in tool("verify", *flags, "--output_cache_dir=theirs").out
    assert helpers.snapshot("theirs") == before
    for root in ("ours", "theirs"):
        tool(*flags, f"--output_cache_dir={root}", "--enable_char_counts")
    assert helpers.stats("pairs", root="theirs") == helpers.stats("pairs", root="ours")
    assert "inputs_source_chars" in helpers.stats("pairs", root="theirs")

    shard = pathlib.Path("theirs/ours/train.tfrecord-00000-of-00002")
    shard.write_bytes(b"")
    seqio.set_global_cache_dirs(["theirs"])
    with pytest.raises(tf.errors.OpError, match="its stats say 300"):
        list(seqio.TaskRegistry.get("ours").get_dataset(None, use_cached=True))
    tool(*flags, "--output_cache_dir=theirs", "--overwrite", "--enable_char_counts")
    assert helpers.builds("theirs") == helpers.builds("ours")
    assert read_with_seqio("theirs", "ours", "train") == read_with_seqio("ours", "ours", "train")


def test_character_counts_are_those_of_seqios_counter(tool, sentence_model):
    lines = [*helpers.prose(200), "日本語 and ελληνικά", "   x"]
    task = helpers.text_task("t", lines, vocabulary=sentence_model)
    tool("--enable_char_counts")
    counter = beam_utils._CountCharacters(
        {"targets": seqio.Feature(seqio.SentencePieceVocabulary(sentence_model))}
    )
    examples = ({"targets": np.array(task.vocabulary.encode(line), np.int32)} for line in lines)
    assert helpers.stats("t")["targets_chars"] == sum(
        n for example in examples for _, n in counter.process(example)
    )
    assert helpers.stats("t")["targets_source_chars"] == sum(map(len, lines))
    assert (
        seqio.mixing_rate_num_characters(task, char_count_name="targets_chars")
        == helpers.stats("t")["targets_chars"]
    )
    assert seqio.mixing_rate_num_examples(task) == len(lines)
