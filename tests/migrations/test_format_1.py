"""What release 0.1.0 wrote keeps its meaning."""

import functools
import json
import pathlib
import shutil

import pytest
import seqio

import tasks
from tasks import input_types, preprocessors
from tasks.migrations.format_1_digest import Format1Digester
from tests import helpers
from tests.helpers import texts


def test_a_cache_of_format_1_opens(tool, project):
    """The files under format_1 were written by the first release, and must never be written again."""
    shutil.copytree(helpers.ROOT / "tests/migrations/format_1", project, dirs_exist_ok=True)
    assert "FAILED" not in tool("verify", "--module_import=format_1_tasks").out
    assert "built" not in tool("--module_import=format_1_tasks").out
    task = seqio.TaskRegistry.get("tiny")
    assert texts(task.get_dataset(None, "validation", use_cached=True, shuffle=False)) == [
        "ONE!",
        "TWO!",
        "THREE!",
        "FOUR!",
    ]
    loader = tasks.Loader(
        "tiny", {"targets": 8}, use_cached=True, shuffle=True, num_epochs=None, batch_size=3
    )
    saved = json.loads(pathlib.Path("loader_state.json").read_text())
    loader.set_state(saved["state"])
    later = [helpers.decode(row) for _ in range(4) for row in next(loader)["targets"]]
    assert sorted(later) == sorted(3 * [*set(saved["following"])])
    assert loader.counts()["tiny"]["examples"] == 15 + 12


RELEASED_STEPS = [
    "append_eos_and_fit",
    "concatenate",
    "per_example",
    "prefix_lm",
    "span_corruption",
    "split_long",
    "tokenize_text",
]


def ours():
    """Everything of ours that enters a fingerprint or a state."""
    generator = tasks.provider({"n": input_types.integer_value(3)})(print)
    plain = tasks.Task("t", seqio.TextLineDataSource({"train": "a"}), vocabulary="bytes")
    return {
        "steps": [getattr(preprocessors, name) for name in RELEASED_STEPS],
        "default steps": [*plain.preprocessors, preprocessors.tokens.trim],
        "sources": [
            tasks.Text("a", "text", True, encoding="cp1252", holdout={"test": 0.1}),
            tasks.Table("a", ["q"], names=["q"], quoted=False, on_bad_row="skip"),
            tasks.JsonLines("a", {"targets": "t"}),
            tasks.Parquet("a"),
            tasks.Tfds("a", "1.0.0"),
            tasks.Provider(generator, "a", {"x": 1}),
            generator,
        ],
        "vocabularies": [tasks.vocabulary, tasks.vocabulary("bytes"), tasks.Task],
    }


RELEASED_HASHES = {
    "steps": "8aaeeb7346beae8c520a41ef0034ef6f",
    "default steps": "d060e16f0849ef080b0981df86481254",
    "sources": "2c5722ec58f80b0959958eb2f66bb2ef",
    "vocabularies": "f1f231a5b1a039ab92f7156de26e8853",
}


@pytest.mark.parametrize("renamed", [False, True])
def test_our_own_code_keeps_its_hashes_wherever_it_moves(request, renamed):
    made = ours()
    if renamed:
        for moved in (tasks.Text, preprocessors.tokenize_text, type(tasks.vocabulary("bytes"))):
            for name, value in {"__name__": "other", "__module__": "tasks.elsewhere"}.items():
                request.addfinalizer(functools.partial(setattr, moved, name, getattr(moved, name)))
                setattr(moved, name, value)
    assert {name: Format1Digester().digest(each) for name, each in made.items()} == RELEASED_HASHES
