"""The archive is a project that release 0.1.0 cached. It must never be written again."""

import json
import os
import pathlib
import shutil

import pytest
import seqio

import tasks
from tests import helpers

pytestmark = pytest.mark.tokenizers

FLAG = "--module_import=faults"
MATCH = [
    "special/Task.vocabulary = @vocabulary()",
    "special/vocabulary.name = 'tokenizer.json'",
    "special/vocabulary.special_tokens = 'match'",
]


@pytest.fixture(autouse=True)
def released(project):
    shutil.unpack_archive(helpers.ROOT / "tests/migrations/format_1_faults.tar.gz", filter="data")
    tasks.load(modules="faults")


def cached(name):
    return helpers.plain(seqio.TaskRegistry.get(name).get_dataset(use_cached=True, shuffle=False))


def test_readers_open_every_cache_whole():
    for name in os.listdir("cache"):
        assert len(cached(name)) == helpers.stats(name)["examples"]


@pytest.mark.parametrize("binding", [[], MATCH])
def test_a_state_resumes(binding):
    tasks.load(gin_bindings=binding)
    options = {"use_cached": True, "shuffle": True, "num_epochs": None, "batch_size": 2}
    loader = tasks.Loader("special", {"targets": 8}, seqio.LMFeatureConverter(), **options)
    saved = json.loads(pathlib.Path("state.json").read_text())
    loader.set_state(saved["state"])
    assert next(loader)["decoder_target_tokens"].tolist() == saved["following"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("special", "took text in 'targets' for special tokens"),
        ("special_ids", "took text in 'targets' for special tokens"),
        ("holdout", "chose the held-out examples by all features"),
        ("lone_cr", "took a CR within a line of cr.txt for a line end"),
        ("blank_start", "read blank.csv as empty"),
    ],
)
def test_the_tool_rebuilds_what_would_differ_and_says_why(tool, name, reason):
    before = cached(name)
    tool("verify", FLAG, f"--tasks={name}", fails=reason)
    assert f"rebuilding: release 0.1.0 {reason}" in tool(FLAG, f"--tasks={name}").err
    assert cached(name) != before
    assert "up to date" in tool(FLAG, f"--tasks={name}").out


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("strings", "output_features"),
        ("overlap", "trained on it"),
        ("f_string", "formats a tensor"),
    ],
)
def test_the_tool_refuses_what_needs_another_definition(tool, name, message):
    before = helpers.snapshot("cache")
    tool(FLAG, f"--tasks={name}", fails=message)
    assert helpers.snapshot("cache") == before


def test_a_cache_that_would_not_differ_is_kept_and_checked_once(tool, monkeypatch):
    flags = [FLAG, "--tasks=clean.*,special", *(f"--gin_bindings={each}" for each in MATCH)]
    assert "built" not in tool(*flags).out
    monkeypatch.setattr("tasks.migrations.first_release.differences", None)
    assert "built" not in tool(*flags).out
    tasks.load(gin_bindings="special/vocabulary.special_tokens = 'text'")
    with pytest.raises(tasks.TaskcacheError, match="special_tokens= of the vocabulary"):
        cached("special")


def test_without_its_source_a_wrong_cache_is_named_and_kept(tool):
    os.remove("special.txt")
    assert "special tokens" in tool(FLAG, "--tasks=special", fails="No file matches").err
    assert len(cached("special")) == 151


def test_all_features_as_the_holdout_key_keep_the_cache(tool):
    key = "--gin_bindings=holdout/Table.holdout_key = ['targets', 'id']"
    assert "built" not in tool(FLAG, "--tasks=holdout", key).out
