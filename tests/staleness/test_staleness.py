import os
import runpy
import shutil

import pytest
import seqio

import tasks
from tasks.staleness import file_hashes
from tasks.staleness.digest import Digester
from tests import helpers
from tests.helpers import edit, prose, write, write_code

MODULE = '''
import functools, pathlib, re
import gin, seqio, tensorflow as tf
import tasks
import cleaning

HERE = pathlib.Path(__file__).parent
SUFFIX = "!"
CALLS = []

class Prefix:
    def __init__(self, text):
        self.text = text

    def __call__(self, dataset):
        return dataset.map(lambda example: {"targets": self.text + example["targets"]})

@seqio.map_over_dataset
def clean(example, times=1):
    """Cleans."""
    CALLS.append(1)  # A comment.
    return {"targets": cleaning.shout(example["targets"]) + SUFFIX * times + (HERE / "unused").name + open(STOP).read()}

STOP = str(HERE / "stop.txt")
early, late = (lambda dataset: dataset.take(90)), (lambda dataset: dataset.take(80))
steps = [Prefix(">"), functools.partial(clean, times=2), early, seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder(), late]
tasks.register(
    tasks.Task("a", tasks.Text(str(HERE / "data/*.txt")), preprocessors=steps, vocabulary=str(HERE / "words.model")),
    tasks.Task("b", tasks.Text(str(HERE / "b.txt")), vocabulary="bytes"),
    tasks.Mixture("m", ["a", "b"], tasks.rates.Tokens(temperature=2)),
)
'''
FLAG = "--module_import=defs"


@pytest.fixture
def built(tool, sentence_model):
    write_code("defs.py", MODULE)
    write_code(
        "cleaning.py",
        "import tensorflow as tf\ndef shout(text): return tf.strings.upper(text)\ndef other(): return 1\n",
    )
    write("data/1.txt", ["one", "two"])
    write("b.txt", ["b"])
    write("stop.txt", "x")
    shutil.copy(sentence_model, "words.model")
    tool(FLAG)


def restart():
    helpers.forget_definitions()
    seqio.vocabularies._load_model_internal.cache_clear()
    tasks.load(modules="defs")
    return seqio.TaskRegistry.get("a")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("data/1.txt", "one", "eno"), "1.txt has changed"),
        (("defs.py", 'SUFFIX = "!"', 'SUFFIX = "?"'), "the step 'clean' has changed"),
        (("defs.py", "times=2", "times=3"), "the step 'clean' has changed"),
        (("cleaning.py", "upper", "lower"), "the step 'clean' has changed"),
        (("stop.txt", "x", "y"), "stop.txt has changed"),
        (("defs.py", 'Prefix(">")', 'Prefix("<")'), "the step 'Prefix' has changed"),
        (
            ("defs.py", 'self.text + example["targets"]', 'example["targets"] + self.text'),
            "the step 'Prefix' has changed",
        ),
        (("defs.py", "take(90)", "take(91)"), "the step '<lambda>' has changed"),
        (("defs.py", " early, seqio", " seqio"), "the steps before the cache were"),
        (("defs.py", '"data/*.txt")', '"data/*.txt"), whole_files=True'), "the source's settings"),
        ("new file", "'2.txt' is new"),
        ("vocabulary", "the vocabulary of 'targets' has changed"),
    ],
)
def test_a_change_is_an_error_for_readers_and_a_rebuild_of_that_task(
    built, tool, fallback_model, change, reason
):
    if change == "new file":
        write("data/2.txt", ["three"])
    elif change == "vocabulary":
        shutil.copy(fallback_model, "words.model")
    else:
        edit(*change)
    task = restart()
    for read in (
        lambda: task.get_dataset(None, use_cached=True),
        seqio.get_mixture_or_task("m").shares,
        task.get_cached_stats,
    ):
        with pytest.raises(
            tasks.TaskcacheError, match=f"(?s)stale.*{reason}.*--tasks=a --module_import=defs"
        ):
            read()
    assert "stale" in tool("list", FLAG).out
    result = tool(FLAG)
    assert reason in result.err and "b: " not in result.err
    assert task.get_cached_stats()["examples"]


def test_what_does_not_change_the_examples_does_not_rebuild(built, tool, monkeypatch):
    edit("defs.py", "# A comment.", "# Another,\n    # on two lines.")
    edit("defs.py", '"""Cleans."""', '"""Tidies."""')
    edit("defs.py", "take(80)", "take(8)")
    edit("defs.py", "temperature=2", "temperature=3")
    edit("cleaning.py", "return 1", "return 2")
    os.utime("data/1.txt", (0, 0))
    shutil.copytree(".", "../moved_project")
    helpers.forget_definitions()
    monkeypatch.chdir("../moved_project")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setenv("TASKCACHE_DIR", "cache")
    try:
        task = restart()
        list(task.get_dataset(None))
        assert len(list(task.get_dataset(None, use_cached=True))) == 2
        assert "built" not in tool(FLAG, "--workers=1").out
        monkeypatch.setattr(file_hashes, "read_hashes", None)
        assert "built" not in tool(FLAG).out
    finally:
        helpers.forget_definitions()


def test_a_new_seed_rebuilds(built, tool):
    write("b.txt", prose(50))
    tool(FLAG)
    before = helpers.stock_texts("b")
    assert "the seed was 0, and is now 4" in tool(FLAG, "--base_seed=4").err
    assert helpers.stock_texts("b") != before
    assert "built" not in tool(FLAG).out


def test_a_host_without_the_raw_files_reads_the_cache(built, tool):
    shutil.rmtree("data")
    assert len(list(restart().get_dataset(None, use_cached=True))) == 2
    assert "built" not in tool(FLAG).out
    edit("defs.py", "data/*.txt", "data/*.text")
    with pytest.raises(tasks.TaskcacheError, match="stale"):
        restart().get_dataset(None, use_cached=True)


def test_a_reader_samples_a_large_file_and_the_tool_reads_it_all(tool, monkeypatch):
    lines = prose(3000) * 4
    task = helpers.text_task("big", lines)
    tool()
    monkeypatch.setattr(file_hashes, "READER_BYTES", 1000)
    write("big.txt", [*lines[:500], lines[500][::-1], *lines[501:]])
    task.assert_cached()
    assert "big.txt has changed" in tool().err
    write("big.txt", [lines[0][::-1], *lines[1:]])
    with pytest.raises(tasks.TaskcacheError, match="big.txt has changed"):
        task.assert_cached()


def test_a_plain_seqio_task_is_rebuilt_too(tool):
    write("1.txt", ["header", "x"])
    for skipped, built in ((0, True), (0, False), (1, True)):
        seqio.TaskRegistry.reset()
        source = seqio.TextLineDataSource({"train": "*.txt"}, skipped)
        seqio.TaskRegistry.add(
            "p",
            source,
            {},
            [seqio.map_over_dataset(lambda x: {"t": x}), seqio.CacheDatasetPlaceholder()],
        )
        assert ("built" in tool().out) == built
    write("2.txt", ["header", "y"])
    tool()
    assert helpers.stats("p")["examples"] == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("string.Template('a $x')", "string.Template('b $x')"),
        ("datetime.date(2020, 1, 1)", "datetime.date(2021, 1, 1)"),
        ("argparse.Namespace(n=1)", "argparse.Namespace(n=2)"),
        ("enum.Enum('E', {'A': 1}).A", "enum.Enum('E', {'A': 2}).A"),
        ("tf.ragged.constant([[1], []])", "tf.ragged.constant([[], [1]])"),
    ],
)
def test_a_librarys_values_count(old, new):
    def digest(value):
        code = f"import argparse, datetime, enum, string, tensorflow as tf\nV = {value}\ndef step(ds):\n  global V\n  return V\n"
        return Digester().digest(runpy.run_path(write("step.py", code))["step"])

    assert digest(old) == digest(old) != digest(new)


def test_a_file_that_a_step_finds_beside_its_module_counts(tool):
    write("project/lists/stop.txt", "a")
    write_code(
        "project/joining.py",
        """
        import os, seqio, tasks

        def step(dataset):
            return dataset.take(len(open(os.path.join(os.path.dirname(__file__), "lists", "stop.txt")).read()))

        steps = [step, seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
        tasks.register(tasks.Task("t", tasks.Text(__file__), preprocessors=steps, vocabulary="bytes"))
    """,
    )
    tool("--module_import=project/joining.py")
    write("project/lists/stop.txt", "ab")
    assert "stop.txt has changed" in tool("--module_import=project/joining.py").err


def test_an_edit_that_keeps_the_size_and_the_time_counts(tool):
    task = helpers.text_task("t", ["old"])
    tool()
    times = os.stat("t.txt")
    write("t.txt", ["new"])
    os.utime("t.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(tasks.TaskcacheError, match="t.txt has changed"):
        task.assert_cached()


def test_add_eos_and_the_splits_count(tool):
    def make(add_eos=True, splits=("train",)):
        features = {"targets": seqio.Feature(helpers.BYTES, add_eos)}
        steps = [seqio.preprocessors.tokenize_and_append_eos, seqio.CacheDatasetPlaceholder()]
        return tasks.Task("t", tasks.Text(dict.fromkeys(splits, "t.txt")), features, steps)

    write("t.txt", ["x"])
    tasks.register(make())
    tool()
    for task, reason in ((make(False), "add_eos"), (make(splits=("train", "test")), "the splits")):
        with pytest.raises(tasks.TaskcacheError, match=reason):
            task.assert_cached()
