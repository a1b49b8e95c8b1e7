"""The archive is a project that release 0.1.0 cached in many blocks. It must never be written again."""

import importlib
import json
import os
import pathlib
import shutil

import pytest
import seqio

import tasks
from tasks.cache.build import Build
from tests import helpers
from tests.helpers import cached_texts, write

FLAG = "--module_import=large"


@pytest.fixture(autouse=True)
def released(project):
    shutil.unpack_archive(helpers.ROOT / "tests/migrations/format_1_large.tar.xz", filter="data")


def restart():
    helpers.forget_definitions()
    return importlib.import_module("large")


def expected(large, parts=3):
    return sorted(text.upper() for part in range(parts) for text in large.texts(part))


def cached():
    return sorted(cached_texts(seqio.TaskRegistry.get("large")))


def check_resumes(large):
    saved = json.loads(pathlib.Path("state.json").read_text())
    loader = large.loader()
    loader.set_state(saved["state"])
    resumed = large.loader()
    resumed.set_state(loader.get_state())  # As this release saves it.
    assert resumed.get_state()["tasks"]["large"]["build"].startswith("format-1")
    assert (next(resumed)["decoder_target_tokens"] == next(loader)["decoder_target_tokens"]).all()


def test_it_opens_whole_and_resumes_with_or_without_the_raw_files(tool, monkeypatch):
    large = restart()
    assert cached() == expected(large)
    check_resumes(large)
    shutil.rmtree("data"), shutil.rmtree("wiki")
    assert cached_texts(restart() and seqio.TaskRegistry.get("wiki_de")) == ["de text"]
    assert "built" not in tool(FLAG).out and "FAILED" not in tool("verify", FLAG).out
    loader, read, blocks = restart().loader(), Build.blocks, []
    monkeypatch.setattr(Build, "blocks", lambda *a: blocks.extend(a[2]) or read(*a))
    loader.set_state(json.loads(pathlib.Path("state.json").read_text())["state"])
    assert not blocks and not loader.resumes_by_replay


def test_a_rebuild_keeps_it_for_its_readers_and_states_until_it_is_cleaned(tool):
    large = restart()
    task = seqio.TaskRegistry.get("large")
    assert len(helpers.build_of(task).index("train").blocks) > 30
    running = tasks.Loader(task, {"targets": 9}, use_cached=True, shuffle=True, num_epochs=1)
    write("data/3.txt", large.texts(3))
    with pytest.raises(tasks.TaskcacheError, match="'3.txt' is new"):
        cached()
    assert "1 replaced build holds" in tool(FLAG).out
    assert cached() == sorted(helpers.stock_texts("large")) == expected(large, 4)
    assert len(list(running)) == 4500
    check_resumes(large)
    os.rename("data/3.txt", "3.txt")
    assert "built" not in tool(FLAG, "--allow_missing_files").out
    assert cached() == sorted(helpers.stock_texts("large")) == expected(large)
    os.rename("3.txt", "data/3.txt")
    tool("clean", "--delete", FLAG)
    assert not any("format-1" in name for name in helpers.snapshot("cache/large"))
    assert cached() == sorted(helpers.stock_texts("large")) == expected(large, 4)
    with pytest.raises(tasks.TaskcacheError, match="the data"):
        check_resumes(large)


def test_what_was_stale_is_refused_and_a_partial_host_replaces_nothing(tool):
    before = helpers.snapshot("cache")
    os.remove("data/1.txt")
    restart()
    with pytest.raises(tasks.TaskcacheError, match="'1.txt' is gone"):
        cached()
    tool(FLAG, fails="lacks 1 of the 3 files")
    helpers.edit("large.py", "strings.upper", "strings.lower")
    restart()
    with pytest.raises(tasks.TaskcacheError, match="the step 'shout' has changed"):
        cached()
    assert helpers.snapshot("cache") == before


def test_another_project_neither_loses_it_nor_cleans_it(tool, project, monkeypatch):
    write("other/data/0.txt", ["other"])
    write("other/wiki/de.txt", ["other"])
    shutil.copy("large.py", "other")
    with monkeypatch.context() as patch:
        patch.chdir("other")
        patch.syspath_prepend(project / "other")
        tool(FLAG)
        tool("clean", "--delete", FLAG)
        assert cached() == ["OTHER"]
        helpers.forget_definitions(project)
    large = restart()
    assert cached() == expected(large)
