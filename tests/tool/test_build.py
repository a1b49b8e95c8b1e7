import functools
import gzip
import os
import pathlib
import shlex
import sys

import pytest
import seqio
import tensorflow as tf

import tasks
from cache_tool.building import pass_two
from tests import helpers
from tests.helpers import prose, snapshot, text_task, texts, write

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
MANY = [f"{index} {line}" for index in range(8) for line in prose(3000)]


def cached(task, split="train"):
    return texts(task.get_dataset(None, split, use_cached=True, shuffle=False))


def test_the_demo_runs_quietly_in_a_real_process_and_its_mixture_streams():
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "3"}
    out, err = helpers.python("-m", "cache_tool", "--tasks=demo", "--enable_char_counts", env=quiet)
    assert all("demo_" in line or not line.strip() for line in err.splitlines())
    assert "share of characters" in out
    tasks.load("configs/demo.gin")
    assert f"{helpers.stats('demo_json')['targets_source_chars']:,}" in out
    assert f"{seqio.get_mixture_or_task('demo').shares()['demo_json']:.2%}" in out
    dataset = seqio.get_dataset(
        "demo", {"targets": 64}, seqio.LMFeatureConverter(), use_cached=True, batch_size=4
    )
    assert next(iter(dataset))["decoder_target_tokens"].shape == (4, 64)


def test_help_imports_no_tensorflow():
    out, err = helpers.python("-X", "importtime", "-m", "cache_tool", "--help")
    assert "--enable_char_counts" in out
    assert "tensorflow" not in err


def test_deferred_imports_still_work():
    code = "from cache_tool import startup; startup.take_over_process(); import sys; print('keras' in sys.modules);"
    code += "import tensorflow as tf, pyglove; from tensorflow.keras import layers; print(tf.keras.optimizers.SGD, pyglove.oneof)"
    assert helpers.python("-c", code)[0].startswith("False\n<class 'keras")


def test_a_file_that_hides_the_package_is_named():
    write("tasks.py", "")
    _, err = helpers.python("-m", "cache_tool", status=1)
    assert "tasks.py hides" in err
    assert "Traceback" not in err


def test_training_is_shuffled_and_evaluation_keeps_its_order(tool):
    path = write("a.txt", MANY)
    task = tasks.Task("a", tasks.Text({"train": path, "validation": path}), vocabulary="bytes")
    tasks.register(task)
    tool("--min_shards=3")
    assert cached(task, "validation") == MANY
    train = cached(task)
    assert sorted(train) == sorted(MANY)
    assert {line[0] for line in train[:100]} == set("01234567")


def test_bytes_follow_the_seed_and_not_the_workers_or_the_merge_levels(tool, monkeypatch):
    text_task("a", MANY)
    for folder, flags in {
        "one": ["--workers=1"],
        "many": ["--workers=5", "--base_seed=0"],
        "other": ["--base_seed=1"],
    }.items():
        tool(f"--output_cache_dir={folder}", *flags)
    monkeypatch.setattr(pass_two, "FAN_IN", 2)
    tool("--output_cache_dir=levels")
    assert snapshot("one") == snapshot("many") == snapshot("levels") != snapshot("other")


def test_threads_share_one_compressed_file_without_changing_the_bytes(tool):
    lines = MANY * 3
    task = tasks.Task(
        "a",
        tasks.Text({"test": write("a.gz", gzip.compress("\n".join(lines).encode()))}),
        vocabulary="bytes",
    )
    tasks.register(task)
    tool("--workers=4")
    tool("--workers=1", "--output_cache_dir=one")
    assert snapshot("cache") == snapshot("one")
    assert [len(text) for text in cached(task, "test")] == [len(line) for line in lines]


@pytest.mark.parametrize(
    ("size", "fewest", "most", "count"),
    [(1, 0, 0, 1), (60 << 20, 0, 0, 8), (1 << 40, 0, 0, 4096), (1, 5, 0, 5), (1 << 30, 9, 3, 3)],
)
def test_shard_count(size, fewest, most, count):
    assert pass_two.shard_count(size, fewest, most) == count


@pytest.mark.parametrize("examples", [3, 20])
def test_small_splits_are_spread_evenly_over_the_shards_asked_for(tool, examples):
    task = text_task("a", prose(examples))
    tool("--min_shards=10")
    counts = [
        len(list(tf.data.TFRecordDataset(str(path))))
        for path in pathlib.Path("cache/a").glob("*tfrecord*")
    ]
    assert len(counts) == 10
    assert max(counts) - min(counts) <= 1
    assert sorted(cached(task)) == sorted(prose(examples))


def test_selection(tool):
    for name in ("a1", "a2", "b", "c"):
        text_task(name, ["x"])
    tasks.register(tasks.Mixture("m", [("b", 1), ("c", 0)]))
    tool("--tasks=a.,m", "--excluded_tasks=a2")
    assert sorted(os.listdir("cache")) == ["a1", "b"]
    assert "not cached" in tool("list", "--tasks=c").out


def test_other_caches(tool):
    text_task("a", ["x"])
    tool("--output_cache_dir=shared")
    flags = ["--output_cache_dir=mine", "--tasks_additional_cache_dirs=shared"]
    assert "in shared" in tool(*flags).out
    assert "not overwritten" in tool(*flags, "--overwrite").err
    tool(*flags, "--enable_char_counts", fails="--output_cache_dir=shared")
    assert not os.path.exists("mine")
    assert "built" in tool(*flags, "--ignore_other_caches").out


@pytest.mark.parametrize("copy_pretokenized", [True, False])
def test_characters_are_counted_only_when_asked_and_can_be_added(
    tool, monkeypatch, copy_pretokenized
):
    steps = [functools.partial(P.tokenize, copy_pretokenized=copy_pretokenized), CACHE]
    text_task("a", ["héllo", "日本"], preprocessors=steps)
    tool("--enable_char_counts", "--output_cache_dir=direct")
    with monkeypatch.context() as patch:
        patch.setattr("tasks.cache.stats.count_characters", None)
        tool()
    assert helpers.stats("a") == {"examples": 2, "targets_tokens": 12, "targets_max_tokens": 6}
    monkeypatch.setattr("tasks.vocabularies.byte.Bytes.encode_batch", None)
    tool("--enable_char_counts")
    assert helpers.stats("a")["targets_chars"] == helpers.stats("a")["targets_source_chars"] == 7
    assert snapshot("cache") == snapshot("direct")


def test_a_cached_string_feature_is_counted_as_it_is(tool):
    text_task("a", ["héllo"], preprocessors=[CACHE, P.tokenize])
    tool("--enable_char_counts")
    assert helpers.stats("a") == {"examples": 1, "targets_chars": 5}


def test_the_command_in_an_error_mends_it(tool):
    write("a b.txt", ["one"])
    helpers.write_code(
        "mine.py",
        """
        import tasks
        tasks.register(tasks.Task("a", tasks.Text("a b.txt"), vocabulary="bytes"), tasks.Task("b", tasks.Text("a b.txt")))
        tasks.register(tasks.Mixture("m", ["a", "b"], tasks.rates.Characters()))
    """,
    )

    def shares():
        helpers.forget_definitions()
        seqio.add_global_cache_dirs(["my cache"])
        __import__("mine")
        tasks.load(gin_bindings=["b/Task.vocabulary = 'bytes'"])
        return seqio.get_mixture_or_task("m").shares()

    with pytest.raises(tasks.TaskcacheError, match="'m' weighs tasks by characters") as error:
        shares()
    command = shlex.split(str(error.value).split("python -m cache_tool")[1])
    helpers.forget_definitions()
    assert "without character counts" in tool(*command[:-1], "--tasks=m").out
    with pytest.raises(tasks.TaskcacheError, match="without character counts") as error:
        shares()
    helpers.forget_definitions()
    tool(*shlex.split(str(error.value).split("python -m cache_tool")[1]))
    assert shares() == {"a": 0.5, "b": 0.5}


def test_bad_input(tool):
    text_task("good", ["x"])
    text_task("blank", ["", " "])
    text_task("live", ["x"], preprocessors=[P.tokenize])
    text_task("no_words", ["x"], vocabulary="none.model")
    tasks.register(tasks.Task("nothing", tasks.Text("none/*.txt"), vocabulary="bytes"))
    seqio.TaskRegistry.add("plain", seqio.TextLineDataSource({"train": "none.txt"}), {}, [CACHE])
    tool("--tasks=good,godo", fails="--tasks=godo matches no task or mixture. Did you mean 'good'?")
    tool("--tasks=good,nothing", fails="No file matches 'none/*.txt'")
    tool("--tasks=plain", fails="No file matches 'none.txt'")
    tool("--tasks=blank", fails="Task 'blank', split 'train': No examples")
    tool("--tasks=good,live", fails="Task 'live': It cannot be cached")
    tool("--tasks=no_words", fails="Cannot read the vocabulary 'none.model'")
    tool("--tasks=*", fails="not a regex")
    tool("--tasks=good", "--output_cache_dir=nowhere://bucket", fails="Cannot reach nowhere://")
    tool("--overwrit", fails="Did you mean '--overwrite'?")
    tool("lst", fails="Did you mean 'list'?")
    tool("--module_import=absent", fails="no module 'absent'")
    tool(f"--gin_file={write('bad.gin', ['', 'a/Task.source = = 1'])}", fails="bad.gin, line 2")
    assert not snapshot("cache")
    assert "skipped" in tool("--tasks=good|live").err


def test_a_failure_in_the_users_code_keeps_its_traceback_and_the_old_cache(tool):
    @seqio.map_over_dataset
    def picky(example):
        tf.debugging.assert_none_equal(example["targets"], "poison", message="my own check")
        return example

    write("1.txt", ["fine"])
    tasks.register(
        tasks.Task(
            "a", tasks.Text("*.txt"), vocabulary="bytes", preprocessors=[picky, P.tokenize, CACHE]
        )
    )
    tool()
    before = snapshot("cache/a")
    write("2.txt", ["poison"])
    write("3.txt", ["fine too"])
    with open("log", "w") as log, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", log)
        assert __import__("cache_tool").main(["--module_import=tasks"]) == 1
    message = pathlib.Path("log").read_text()
    assert all(
        part in message
        for part in ("Traceback", "my own check", "task 'a', split 'train', file 2.txt")
    )
    assert snapshot("cache/a") == before


def test_a_foreign_step_sees_each_file_whole_and_in_order(tool):
    write("1.txt", ["header", *MANY])
    write("2.txt", ["header", "last"])
    steps = [lambda dataset: dataset.skip(1), P.tokenize, CACHE]
    task = tasks.Task("a", tasks.Text({"test": "*.txt"}), vocabulary="bytes", preprocessors=steps)
    tasks.register(task)
    tool()
    assert cached(task, "test") == [*MANY, "last"]
    write("2.txt", b"header\n\xff\n")
    tool(fails="2.txt, line 2")


def test_features_that_seqio_could_not_read_back_are_refused(tool):
    def add(name, feature):
        source = seqio.FunctionDataSource(
            lambda split, shuffle_files: tf.data.Dataset.range(1, 4).map(
                lambda i: {"x": feature(i)}
            ),
            ["train"],
        )
        seqio.TaskRegistry.add(name, source, {}, [CACHE])

    add("small", lambda i: tf.cast(i, tf.uint8))
    add("uneven", lambda i: tf.zeros([2, i]))
    tool("--tasks=small", fails="'x' is uint8")
    tool("--tasks=uneven", fails="Only its first dimension may vary")


def test_preview_writes_nothing(tool, sentence_model):
    task = text_task("a", ["the value\x1b[2J", "second", "third"], vocabulary=sentence_model)
    out = tool("preview", "--examples=2").out
    assert " ".join(map(str, task.vocabulary.encode("second"))) in out
    assert "'▁the'" in out
    assert "third" not in out and "\x1b" not in out
    assert not os.path.exists("cache")


def test_a_high_share_of_unknown_tokens_is_called_out(tool, sentence_model):
    text_task("arabic", ["مرحبا بالعالم"], vocabulary=sentence_model)
    text_task("english", ["the value"], vocabulary=sentence_model)
    out = tool().out
    assert "50.0% of the tokens of 'arabic'" in out
    assert "of 'english'" not in out


def test_main_leaves_its_callers_process_as_it_was():
    write(
        "a.gin",
        ["t/Task.source = @Text()", "t/Text.files = 'a.gin'", "t/Task.vocabulary = 'bytes'"],
    )
    code = """
        import gc, logging, os
        os.environ.pop("CUDA_VISIBLE_DEVICES")
        before = dict(os.environ)
        import cache_tool
        assert cache_tool.main(["--gin_file=a.gin"]) == 0
        ours = ["CUDA_VISIBLE_DEVICES", "TF_ENABLE_ONEDNN_OPTS", "MIMALLOC_PURGE_DELAY"]
        assert all(os.environ.get(name) == before.get(name) for name in ours)
        assert not gc.get_freeze_count()
        assert logging.getLogger("tensorflow").level != logging.ERROR
    """
    helpers.python(helpers.write_code("caller.py", code))
