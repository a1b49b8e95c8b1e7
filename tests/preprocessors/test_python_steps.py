"""`python_map` and `python_filter`, against the same functions in a plain loop."""

import json
import os
import re

import pytest
import seqio

import tasks
from tasks import preprocessors
from tasks.preprocessors import python_filter, python_map
from tests import helpers
from tests.helpers import decode, plain, prose, text_task, texts, write, write_code

P, CACHE = seqio.preprocessors, seqio.CacheDatasetPlaceholder()
ONCE = {"shuffle": False, "num_epochs": 1}
ROWS = [{"text": text, "score": n % 100 / 100} for n, text in enumerate(prose(600))]


def is_good(example):
    return example["score"] >= 0.7 and "the" in example["text"]


def clean(example):
    first, _, rest = re.sub(r"\W+", " ", example["text"]).partition(" ")
    return {"inputs": first, "targets": rest, "words": len(rest.split())}


def scored():
    path = write("a.jsonl", list(map(json.dumps, ROWS)))
    return tasks.JsonLines(path, ["text", "score"], types={"score": "float"})


@pytest.mark.parametrize("use_cached", [False, True])
def test_they_give_what_a_plain_loop_does_and_keep_origins(tool, use_cached):
    steps = [python_filter(is_good), python_map(clean)]
    tasks.register(task := tasks.Task("t", scored(), vocabulary="bytes", prepare=steps))
    out = tool().out
    expected = {n: clean(row) for n, row in enumerate(ROWS, 1) if is_good(row)}
    assert re.search(rf"is_good +600 +{600 - len(expected)} ", out)
    assert tasks.report("t", {"targets": 99}).tasks[0].dropped == {"is_good": 600 - len(expected)}
    loader = tasks.Loader(task, {"inputs": 99, "targets": 999}, use_cached=use_cached, **ONCE)
    found = {
        loader.origins()[0][0].line: {
            "inputs": decode(row["inputs"]),
            "targets": decode(row["targets"]),
            "words": row["words"],
        }
        for row in loader
    }
    assert found == expected
    dataset = task.get_dataset(use_cached=use_cached)
    assert sorted(texts(dataset)) == sorted(each["targets"] for each in expected.values())


def test_after_the_cache_they_resume_at_once(tool, small_groups):
    halve = python_map(lambda example: {"targets": example["targets"][::2]})
    steps = [P.tokenize, CACHE, python_filter(lambda x: len(x["targets"]) % 3), halve]
    task = text_task("t", prose(500), preprocessors=[*steps, preprocessors.concatenate])
    tool()
    first, second = (tasks.Loader(task, {"targets": 50}, use_cached=True, **ONCE) for _ in range(2))
    rows = [next(first)["targets"].tolist() for _ in range(60)]
    second.set_state(first.get_state())
    rows += [row["targets"][: row["targets_lengths"]].tolist() for row in second]
    assert not second.resumes_by_replay
    assert rows == [
        x["targets"] for x in plain(task.get_dataset({"targets": 50}, "train", True, False))
    ]
    kept = [line.encode()[::2] for line in prose(500) if len(line.encode()) % 3]
    assert sorted(id - 3 for row in rows for id in row) == sorted(b"".join(kept))


@pytest.mark.parametrize("source", [tasks.Text, seqio.TextLineDataSource])
@pytest.mark.parametrize("later", [[], [lambda dataset: dataset.take(999)]])
def test_they_work_among_steps_in_tf_data(tool, source, later):
    files = source({"train": write("a.txt", prose(300))})
    upper = python_map(lambda example: {"targets": example["targets"].upper()})
    steps = [python_filter(lambda example: "e" in example["targets"]), upper, *later]
    tasks.register(task := tasks.Task("t", files, vocabulary="bytes", prepare=steps))
    tool()
    expected = [line.upper() for line in prose(300) if "e" in line]
    assert texts(task.get_dataset(shuffle=False)) == expected
    assert sorted(helpers.cached_texts(task)) == sorted(expected)


def fail_late(example):
    return {"targets": str(1 / (example["targets"] != "line 39000"))}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (python_map(fail_late), "ZeroDivisionError"),
        (python_filter(fail_late), "ZeroDivisionError"),
        (python_map(lambda x: None if x["targets"] == "line 39000" else x), "returned None"),
        (python_map(lambda x: {"targets": x["targets"] != "line 39000" and "a"}), "returned False"),
    ],
)
def test_an_error_names_the_file_and_line(step, message):
    task = text_task("t", [f"line {n}" for n in range(1, 40_000)], prepare=[step])
    result = helpers.run_tool("--module_import=tasks")
    assert result.status and message in result.err and "t.txt, line 39000" in result.err
    with pytest.raises((ZeroDivisionError, tasks.TaskcacheError), match="t.txt, line 39000"):
        list(tasks.Loader(task, {"targets": 99}, batch_size=9999, **ONCE))


@pytest.mark.parametrize("step", [lambda x: x["targets"], lambda x: x.get("a"), lambda x: True])
def test_a_plain_function_as_a_step_is_told_of_them(step):
    with pytest.raises(tasks.TaskcacheError, match="python_map or python_filter"):
        text_task("t", ["x"], prepare=[step]).get_dataset()


MODULE = """
    import os, time
    import tasks

    def is_long(example, least=3):
        time.sleep(0.002 * (os.getpid() == {pid} and not os.path.exists("helped")))
        if os.getpid() != {pid}:
            open("helped", "w").close()
        return len(example["targets"]) >= least

    def shout(example):
        return {{"targets": example["targets"].upper() + open("suffix").read()}}
"""
GIN = """
    import mine
    t/Task.source = @Text()
    t/Text.files = '*.txt'
    t/Task.vocabulary = 'bytes'
    t/Task.keep_text = False
    t/Task.prepare = [@python_filter(), @python_map(), @deduplicate]
    t/python_filter.function = @mine.is_long
    t/python_map.function = @mine.shout
"""


def test_from_gin_they_are_fingerprinted_with_what_they_read(tool):
    write_code("mine.py", MODULE.format(pid=os.getpid()))
    write("a.txt", ["a", "abc", "abcd", "ABC"]), write("suffix", "!"), write_code("a.gin", GIN)

    def built(*flags):
        helpers.forget_definitions()
        assert "built" in tool("--gin_file=a.gin", *flags).out
        return sorted(helpers.cached_texts(seqio.TaskRegistry.get("t")))

    assert built() == ["ABC!", "ABCD!"]
    assert (
        "targets_pretokenized"
        not in helpers.build_of(seqio.TaskRegistry.get("t")).info("train")["features"]
    )
    assert built("--gin_bindings=t/mine.is_long.least = 4") == ["ABCD!"]
    write("suffix", "?")
    assert built() == ["ABC?", "ABCD?"]


def test_another_function_makes_the_cache_stale(tool):
    task = text_task("t", ["x"], prepare=[python_filter(lambda example: 1)])
    tool()
    with pytest.raises(tasks.TaskcacheError, match="stale"):
        helpers.cached_texts(task.replace(prepare=[python_filter(lambda example: 2)]))


def test_a_slow_function_gets_more_processes_and_the_same_bytes(tool, monkeypatch):
    monkeypatch.setattr("cache_tool.engines.local._PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr("cache_tool.engines.local._START_SECONDS", 0.01)
    monkeypatch.setattr("cache_tool.building.units._MIN_BYTES", 1000)
    monkeypatch.setattr("cache_tool.building.units._UNITS", 200)
    write_code("mine.py", MODULE.format(pid=os.getpid()))
    (
        write("a.txt", [f"line {n}" for n in range(30_000)]),
        write("suffix", "!"),
        write_code("a.gin", GIN),
    )
    tool("--gin_file=a.gin", "--workers=2")
    assert os.path.exists("helped")
    tool("--gin_file=a.gin", "--workers=1", "--output_cache_dir=one", "--ignore_other_caches")
    shards = [
        {k: v for k, v in helpers.builds(f).items() if "segments" in k} for f in ("cache", "one")
    ]
    assert shards[0] == shards[1]
