"""Builds of several definitions and projects in one cache folder."""

import itertools
import json
import os
import pathlib
import shutil

import pytest
import seqio

import tasks
from tests import helpers
from tests.helpers import cached_texts, prose, snapshot, stock_texts, text_task, write

WEB = "import tasks\ntasks.register(tasks.Task('web', tasks.Text('web/*'), vocabulary='bytes'))"
FAMILY = """import tasks
tasks.register(tasks.TaskPerFile('wiki', tasks.Text('wiki/*.txt'), vocabulary='bytes'))
tasks.register(tasks.Mixture('all', ['wiki_.*'], 1))"""
FLAG = "--module_import=defs.py"


@pytest.fixture
def enter(project, monkeypatch):
    """Acts as a new process in a project's folder, and gives its task `web`."""

    def enter(folder, code=WEB, load=True):
        helpers.forget_definitions(project)
        monkeypatch.chdir(os.path.dirname(write(project / folder / "defs.py", code)))
        monkeypatch.syspath_prepend(os.getcwd())
        if load:
            tasks.load(modules="defs")
        return seqio.TaskRegistry.get("web") if load and code == WEB else None

    return enter


def take(loader, count):
    return [batch["targets"].tolist() for batch in itertools.islice(loader, count)]


def test_a_loader_and_its_states_outlive_a_rebuild(tool, small_groups):
    task = text_task("a", prose(3000), shuffle_buffer_size=1)
    text_task("b", prose(100))
    tasks.register(tasks.Mixture("m", ["a", "b"], tasks.rates.Tokens()))
    tool()

    def make():
        options = {"use_cached": True, "shuffle": True, "num_epochs": None, "batch_size": 50}
        return tasks.Loader("m", {"targets": 90}, **options)

    expected = take(make(), 60)
    running, unstarted = make(), make()
    examples = task.get_dataset(None, use_cached=True).as_numpy_iterator()
    take(running, 3), next(examples)
    state = json.loads(json.dumps(running.get_state()))
    write("a.txt", ["new"] * 7)
    tool()
    assert take(running, 57) == expected[3:] and take(unstarted, 3) == expected[:3]
    assert 1 + len(list(examples)) == len(prose(3000))
    resumed = make()
    assert take(resumed, 1) != expected[:1]
    resumed.set_state(state)
    assert take(resumed, 9) == expected[3:12]
    again = make()
    again.set_state(resumed.get_state())
    assert take(again, 9) == expected[12:21]


def test_each_tokenizer_finds_its_build_and_going_back_builds_nothing(tool, sentence_model):
    first = text_task("a", ["one two"])
    tool()
    seqio.TaskRegistry.reset()
    second = text_task("a", ["one two"], vocabulary=sentence_model)
    assert "1 replaced build holds" in tool().out
    assert cached_texts(first) == ["one two"]
    assert second.get_cached_stats()["targets_tokens"] == helpers.stats("a")["targets_tokens"] < 7
    listed = tool("list").out
    assert "current" in listed and "earlier" in listed and " bytes" in listed
    seqio.TaskRegistry.reset()
    tasks.register(first)
    assert "up to date" in tool().out
    assert stock_texts("a") == ["one two"]


def test_two_projects_keep_their_own_text(tool, enter, project, monkeypatch):
    for name in ("one", "two"):
        write(project / name / "web/text", [name])
        enter(name)
        assert "replaced" not in tool(FLAG).out
        shutil.rmtree("web")
    for name in ("one", "two"):
        assert cached_texts(enter(name)) == [name]
        assert "No build has been replaced" in tool("clean", "--delete", FLAG).out
    task = enter("training_host")
    with pytest.raises(tasks.TaskcacheError, match="cannot tell") as caught:
        cached_texts(task)
    names = [f"{project / name}/defs.py@{project / name}" for name in ("one", "two")]
    assert all(f"'{name}'" in str(caught.value) for name in names)
    tool(FLAG, fails="cannot tell")
    monkeypatch.setenv("TASKCACHE_PROJECT", names[0])
    assert cached_texts(task) == ["one"]


def test_a_host_without_files_follows_the_project_that_has_them(tool, enter, project):
    for text in ("old", "new"):
        write(project / "builder/web/text", [text])
        enter("builder")
        tool(FLAG)
        assert cached_texts(enter("trainer")) == [text]
        assert "by its definition" in tool(FLAG).out


@pytest.mark.parametrize("folder", ["builder", "another_host"])
@pytest.mark.parametrize("is_stale", [False, True])
def test_a_host_with_some_files_never_shrinks_the_cache(tool, enter, project, folder, is_stale):
    for number in range(4):
        write(project / f"builder/web/{number}", [f"text {number}"] * 10)
    enter("builder")
    tool(FLAG)
    before = snapshot(project / "cache")
    shutil.rmtree("web")
    write(project / folder / "web/0", ["text 0"] * 10)
    assert len(cached_texts(enter(folder))) == 40
    enter(folder, WEB.replace("*')", "*', encoding='ascii')") if is_stale else WEB)
    for flags in ([], ["--overwrite"]):
        tool(FLAG, *flags, fails="lacks 3 of the 4 files")
    assert snapshot(project / "cache") == before
    tool(FLAG, "--allow_missing_files")
    assert len(cached_texts(seqio.TaskRegistry.get("web"))) == 10


@pytest.mark.parametrize("globs", ["'nowhere/*'", "['web/*', 'nowhere/*']", "'/nowhere/web/*'"])
def test_a_glob_that_now_finds_nothing_is_refused(tool, enter, project, globs):
    write(project / "p/web/text", ["x"])
    enter("p")
    tool(FLAG)
    enter("p", WEB.replace("'web/*'", globs))
    tool(FLAG, fails="No file matches")
    tool("verify", FLAG, fails="stale")


def test_clean_frees_only_what_nothing_kept_needs(tool, enter, project):
    for name in ("one", "two"):
        write(project / name / "web/1", ["shared"])
        enter(name)
        tool(FLAG)
    enter("one")
    write("web/1", ["replaced"])
    tool(FLAG)
    write("web/1", ["kept"])
    tool(FLAG)
    write("web/2", ["appended"])
    assert "2 replaced builds hold" in tool(FLAG).out
    before = snapshot(project / "cache")
    listed = tool("clean", FLAG).out
    assert listed.count("replaced: build") == 2 and "cannot know" in listed
    assert snapshot(project / "cache") == before
    tool("clean", "--delete", FLAG)
    assert os.listdir(project / "cache") == ["web"]
    assert len(os.listdir(project / "cache/web/taskcache-builds")) == 2
    assert not any(b"replaced" in data for data in snapshot(project / "cache").values())
    assert sorted(cached_texts(enter("one"))) == ["appended", "kept"]
    assert cached_texts(enter("two")) == ["shared"]
    write("web/1", ["not built yet"])
    assert "none counts as replaced" in tool("clean", "--delete", FLAG).out


def test_a_seqio_that_has_listed_one_build_never_reads_another(tool):
    text_task("a", ["old"] * 9)
    tool("--min_shards=2")
    listed = list(pathlib.Path("cache/a").glob("train.*"))
    for text in ("new", "newer"):
        write("a.txt", [text] * 9)
        tool("--min_shards=2")
        assert not any(path.exists() for path in listed)
        assert stock_texts("a") == [text] * 9
        listed += pathlib.Path("cache/a").glob("train.*")


def test_a_class_that_reads_through_seqio_gets_its_own_build_or_an_error(tool):
    class Own(tasks.Task):
        def preprocess_postcache(self, dataset, **arguments):
            return dataset

    task = Own("a", tasks.Text(write("a.txt", ["one"])), vocabulary="bytes")
    tasks.register(task)
    tool("--noseqio_view")
    assert not any(name.startswith(("train", "COMPLETED")) for name in os.listdir("cache/a"))
    with pytest.raises(tasks.TaskcacheError, match="not those of its build"):
        cached_texts(task)
    tool()
    assert cached_texts(task) == ["one"]
    write("a.txt", ["two"])
    tool()
    write("a.txt", ["one"])
    with pytest.raises(tasks.TaskcacheError, match="not those of its build"):
        cached_texts(task)


def test_a_familys_members_are_those_that_were_cached(tool, enter, project, monkeypatch):
    monkeypatch.setenv("TASKCACHE_DIR", str(project / "cache[1]"))

    def members(folder):
        enter(folder, FAMILY)
        options = {"use_cached": True, "shuffle": False, "num_epochs": 1}
        loader = tasks.Loader("all", {"targets": 4}, **options)
        return sorted(helpers.decode(example["targets"]) for example in loader)

    for language in ("de", "en", "fr", "pt"):
        write(project / f"builder/wiki/{language}.txt", [language])
    enter("builder", FAMILY)
    tool(FLAG)
    write(project / "partial/wiki/en.txt", ["en"])
    assert members("partial") == members("bare") == ["de", "en", "fr", "pt"]
    os.remove(project / "builder/wiki/de.txt")
    enter("builder", FAMILY, load=False)
    tool(FLAG, fails="such as 'wiki/de.txt'")
    enter("builder", FAMILY, load=False)
    tool(FLAG, "--allow_missing_files")
    assert members("builder") == members("partial") == members("bare") == ["en", "fr", "pt"]
    monkeypatch.setenv("TASKCACHE_DIR", str(project / "empty"))
    enter("partial", FAMILY)
    seqio.add_global_cache_dirs([str(project / "cache[1]")])
    with pytest.raises(tasks.TaskcacheError, match="registered without 'wiki_fr'"):
        seqio.TaskRegistry.get("wiki_en").assert_cached()


def test_going_back_does_not_bring_back_a_withdrawn_file(tool, enter, project):
    for number in range(2):
        write(project / f"p/web/{number}", [f"text {number}"])
    enter("p")
    tool(FLAG)
    os.remove("web/1")
    enter("p", WEB.replace("*')", "*', encoding='ascii')"))
    tool(FLAG, "--allow_missing_files")
    task = enter("p")
    tool(FLAG, fails="lacks 1 of the 2 files")
    tool(FLAG, "--allow_missing_files")
    assert cached_texts(task) == ["text 0"]


def test_an_absolute_glob_within_the_project_holds_for_a_copy_of_the_code(tool, enter, project):
    write(project / "builder/wiki/en.txt", ["en"])
    code = FAMILY.replace("wiki/*", f"{project}/builder/wiki/*")
    code += f"\ntasks.register(tasks.Task('t', tasks.Text('{project}/builder/wiki/*'), vocabulary='bytes'))"
    enter("builder", code)
    tool(FLAG)
    shutil.rmtree("wiki")
    enter("trainer", code)
    assert [cached_texts(seqio.TaskRegistry.get(name)) for name in ("t", "wiki_en")] == [["en"]] * 2
