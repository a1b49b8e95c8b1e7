"""`deduplicate` and `decontaminate`, against plain Python."""

import json
import os
import re

import numpy as np
import pyarrow as pa
import pytest
import seqio
from hypothesis import given
from hypothesis import strategies as st

import tasks
from tasks.core import chunks
from tasks.preprocessors import decontaminate, deduplicate, python_filter
from tasks.preprocessors.word_runs import WordRuns
from tests import helpers
from tests.helpers import cached_texts, decode, prose, text_task, write


def write_part(part, count):
    picks = np.random.default_rng(part).integers(0, 900, count).tolist()
    rows = [{"text": prose(900)[pick], "id": part * 10_000 + n} for n, pick in enumerate(picks)]
    write(f"data/{part}.jsonl", list(map(json.dumps, rows)))
    return rows


def firsts(rows):
    kept = {}
    for row in rows:
        kept.setdefault(row["text"], row["id"])
    return sorted((id, text) for text, id in kept.items() if id % 7)


def deduplicated(split="train"):
    source = tasks.JsonLines(
        {split: "data/*"}, {"targets": "text", "id": "id"}, types={"id": "int"}
    )
    steps = [deduplicate, python_filter(lambda example: example["id"] % 7)]
    tasks.register(task := tasks.Task("t", source, vocabulary="bytes", prepare=steps))
    return task


def cached(task, split="train"):
    examples = helpers.plain(task.get_dataset(None, split, use_cached=True, shuffle=False))
    return [(example["id"], decode(example["targets"])) for example in examples]


@pytest.fixture
def many_jobs(monkeypatch):
    monkeypatch.setattr("cache_tool.building.units._MIN_BYTES", 1000)
    monkeypatch.setattr("cache_tool.building.pass_two.FAN_IN", 3)
    monkeypatch.setattr("cache_tool.building.pass_two.SLICE_BYTES", 8000)


def test_the_first_copy_stays_across_files_and_appends(tool, many_jobs):
    rows = write_part(0, 500) + write_part(1, 400)
    task = deduplicated()
    out = tool().out
    assert sorted(cached(task)) == firsts(rows)
    assert re.search(rf"deduplicate +900 +{900 - len({row['text'] for row in rows})} ", out)
    write("data/2.jsonl", [json.dumps({"text": "new", "id": 7}), json.dumps(rows[3])])
    assert "appended" in tool().out
    write("data/3.jsonl", [json.dumps({"text": "new", "id": 8})])
    rows += write_part(4, 700)
    tool(), tool("clean", "--delete")
    rows += write_part(5, 300)
    assert re.search(r"appended\n.*\ndeduplicate +1,903 ", tool().out)
    assert sorted(cached(task)) == firsts(rows)
    assert helpers.stats("t")["targets_tokens"] == sum(
        len(text.encode()) for _, text in firsts(rows)
    )
    tool("--overwrite"), tool("clean", "--delete")
    assert len(os.listdir("cache/t/taskcache-segments")) == 2 and "FAILED" not in tool("verify").out


def test_workers_and_engines_write_the_same_and_keep_an_evaluation_splits_order(tool, many_jobs):
    rows = write_part(0, 200) + write_part(1, 100)
    task = deduplicated("test")
    tool("--workers=1")
    assert cached(task, "test") == firsts(rows)
    for folder, flag in (
        ("two", "--workers=2"),
        ("beam", "--pipeline_options=--runner=DirectRunner"),
    ):
        tool(flag, f"--output_cache_dir={folder}", "--ignore_other_caches")
        assert helpers.builds(folder) == helpers.builds("cache")


@pytest.mark.parametrize("step", [deduplicate, decontaminate(["t"])])
def test_they_need_the_cache(step):
    task = text_task("t", ["x"], prepare=[step])
    plain = seqio.Task("u", task.source, task.output_features, task.preprocessors)
    for each in (task, plain):
        with pytest.raises(tasks.TaskcacheError, match="runs only when the task is cached"):
            each.get_dataset(None)


WORDS = st.lists(st.sampled_from(["a", "b", "Straße"]), max_size=14)
SPELLINGS = {
    "a": ["a", "A", "á", "a\u0301"],
    "b": ["b", "'B’", "ｂ"],
    "Straße": ["STRASSE", "stra\u00adße"],
}


@given(st.lists(WORDS, max_size=4), st.lists(WORDS, max_size=9), st.integers(1, 11), st.randoms())
def test_runs_of_words_are_found_as_with_sets(evaluation, others, size, random):
    def column(texts):
        spelled = (
            "".join(random.choice(SPELLINGS[w]) + random.choice([" ", ", ", "-\n"]) for w in words)
            for words in texts
        )
        return pa.array(list(spelled), chunks.TEXT)

    texts = others + [
        [*before, *words[1:], "a"] for before, words in zip(others, evaluation, strict=False)
    ]
    texts += [["b", *words, "a"] for words in evaluation]
    runs = {
        " ".join(words[at : at + size])
        for words in evaluation
        if len(words) >= min(size, 8)
        for at in range(max(1, len(words) - size + 1))
    }
    expected = [any(f" {run} " in f" {' '.join(words)} " for run in runs) for words in texts]
    assert WordRuns.of([column(evaluation)], size).found_in(column(texts)).tolist() == expected


@pytest.mark.parametrize(("alphabet", "size"), [(0x4E00, 13), (0x3041, 26), (0xE01, 52)])
def test_in_a_script_without_spaces_characters_count(alphabet, size):
    text = "".join(chr(alphabet + n % 45) for n in range(0, 7 * 80, 7))
    runs = WordRuns.of([pa.array([text], chunks.TEXT)], 13)
    parts = [f"x{text[5 : 5 + size]}。", f"x{text[5 : 4 + size]}。"]
    assert runs.found_in(pa.array(parts, chunks.TEXT)).tolist() == [True, False]


QUESTION = (
    "Which of these rivers, flowing north through three countries, reaches the sea in a wide delta?"
)
SHORT = "Who painted the ceiling of the Sistine Chapel?"


@pytest.fixture
def web():
    write("test.csv", ["inputs,targets", f'"{QUESTION}",Nile'])
    write("dev.csv", ["inputs,targets", f"{SHORT},Michelangelo"])
    source = tasks.Table({"test": "test.csv", "dev": "dev.csv"}, ["inputs", "targets"])
    tasks.register(tasks.Task("quiz", source, vocabulary="bytes"))
    lines = [
        "Nile",
        QUESTION[:70],
        f"Q: {QUESTION[6:].upper()}",
        f"1. {SHORT.lower()} A.",
        SHORT[4:],
    ]
    return text_task("web", lines, prepare=[decontaminate(["quiz"])]), lines


def test_any_split_of_the_evaluation_counts_and_its_change_makes_the_cache_stale(tool, web):
    task, lines = web
    assert re.search("decontaminate +5 +2 +40.00%", tool("--tasks=web").out)
    assert sorted(cached_texts(task)) == sorted(lines[:2] + lines[4:])
    assert "up to date" in tool("--tasks=web").out
    write("dev.csv", ["inputs,targets", "other,other"])
    with pytest.raises(tasks.TaskcacheError, match="'quiz', which it is .* new data in dev.csv"):
        cached_texts(task)
    tool("--tasks=web")
    assert len(cached_texts(task)) == 4
    seqio.TaskRegistry.remove("quiz")
    assert len(cached_texts(task)) == 4  # As on a training host.
    tool("--tasks=web", fails="'quiz', which is no registered task")


def test_preview_shows_what_each_step_would_drop(tool, web):
    short = tasks.preprocessors.per_example(lambda ds: ds.filter(lambda x: x["targets"] != "Nile"))
    steps = [deduplicate, decontaminate(["quiz"]), short]
    text_task("both", [*web[1], "Nile"], prepare=steps)
    out = tool("preview", "--tasks=both").out
    assert (
        "deduplicate dropped 1 of the first 6 examples\n  both.txt, line 6\n    targets: 'Nile'"
        in out
    )
    assert "decontaminate dropped 2 of the first 5 examples\n  both.txt, line 3\n" in out
    assert "<lambda> dropped 1 of the first 3 examples\n  both.txt, line 1\n" in out
    assert not os.path.exists("cache")
