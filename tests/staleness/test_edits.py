"""Each kind of edit changes the examples, and must not leave the cache fresh."""

import os
import pathlib
import sys
import textwrap

import pytest
import seqio
import tensorflow as tf

import tasks
from cache_tool.building import runs, sample
from tests import helpers
from tests.helpers import cached_texts, edit, write

FLAG = "--module_import=defs"
HEAD = """
import collections, dataclasses, functools, glob, os, pathlib, random, re
import gin, seqio, tasks, tensorflow as tf
VERSION = None
"""
TAIL = """
@seqio.map_over_dataset
def step(example):
    text = tf.numpy_function(lambda text: text + str(suffix()).encode(), [example["targets"]], tf.string)
    return {"targets": tf.ensure_shape(text, [])}

steps = [step, seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
tasks.register(tasks.Task("t", tasks.Text("t.txt"), preprocessors=steps, vocabulary="bytes", version=VERSION))
"""


def define(code, **others):
    write("t.txt", ["text"])
    write("defs.py", HEAD + textwrap.dedent(code) + TAIL)
    for name, content in others.items():
        write(name, textwrap.dedent(content))


def restart():
    helpers.forget_definitions()
    tasks.load(modules="defs")
    return seqio.TaskRegistry.get("t")


# In each, OLD becomes NEW wherever it is. Readers must see these.
CODE = {
    "post_init": """
        @dataclasses.dataclass
        class Words:
            word: dataclasses.InitVar[str]
            def __post_init__(self, word): self.kept = word
        WORDS = Words("OLD")
        def suffix(): return WORDS.kept""",
    "inherited slots": """
        class Base: __slots__ = ("word",)
        class Words(Base): __slots__ = ()
        WORDS = Words(); WORDS.word = "OLD"
        def suffix(): return WORDS.word""",
    "function attribute": """
        def suffix(): return suffix.word
        suffix.word = "OLD" """,
    "attribute of a decorated function": """
        @functools.singledispatch
        def suffix_of(value): return suffix_of.word
        def suffix(): return suffix_of(1)
        suffix_of.word = "OLD" """,
    "default argument": "def suffix(word='OLD'): return word",
    "singledispatch": """
        @functools.singledispatch
        def word(value): return ""
        @word.register
        def _(value: int): return "OLD"
        def suffix(): return word(1)""",
    "singledispatchmethod": """
        class Words:
            @functools.singledispatchmethod
            def word(self, value): return ""
            @word.register
            def _(self, value: int): return "OLD"
            @word.register
            def _(self, value: str): return ""
        def suffix(): return Words().word(1)""",
    "defaultdict": """
        WORDS = collections.defaultdict(lambda: "OLD")
        def suffix(): return WORDS[1]""",
    "dict subclass": """
        class Words(dict):
            def __missing__(self, key): return "OLD"
        WORDS = Words()
        def suffix(): return WORDS[1]""",
    "setdefault": """
        WORDS = {1: "OLD"}
        def suffix(): return WORDS.setdefault(1, "")""",
    "assigned global": """
        WORD = "OLD"
        def suffix():
            global WORD
            WORD = WORD.upper()
            return WORD""",
    "module as a value": """
        import helper
        def call(module): return module.word()
        def suffix(): return call(helper)""",
    "getattr": """
        import helper
        def suffix(): return getattr(helper, "wo" + "rd")()""",
    "lazy import": """
        def suffix():
            import outer
            return outer.word()""",
    "globals": """
        def by_name(): return "OLD"
        def suffix(): return globals()["by_" + "name"]()""",
    "flag": """
        from absl import flags
        FLAGS = flags.FlagValues()
        flags.DEFINE_string("word", "OLD", "", flag_values=FLAGS)
        def suffix(): return FLAGS["word"].value""",
    "no source": """exec("def suffix(): return 'OLD'")""",
    "class without source": """
        made = {}
        exec("class Words:\\n def __call__(self): return 'OLD'", made)
        suffix = made["Words"]()""",
    "computed name": "def suffix(): return open('%s%s' % ('wo', 'rds')).read()",
    "home": "def suffix(): return pathlib.Path('~', 'words').expanduser().read_text()",
    "cached at import": """
        @functools.cache
        def suffix(): return open('wo' + 'rds'.lower()).read()
        suffix()""",
    "lazy attribute": """
        class Words:
            @functools.cached_property
            def word(self): return open('WORDS'.lower()).read()
        WORDS = Words()
        def suffix(): return WORDS.word""",
}
FILES = {
    "helper.py": "def word(): return 'OLD'",
    "outer.py": "def word():\n  import helper\n  return helper.word()",
    "words": "OLD",
    "home/words": "OLD",
}


@pytest.mark.parametrize("kind", CODE)
def test_readers_see_the_edit(tool, kind, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project / "home"))
    define(CODE[kind], **FILES)
    tool(FLAG)
    assert cached_texts(restart()) == ["textOLD"]
    assert "up to date" in tool(FLAG).out
    for name in ("defs.py", *FILES):
        write(name, pathlib.Path(name).read_text().replace("OLD", "NEW"))
    with pytest.raises(tasks.TaskcacheError, match="stale"):
        cached_texts(restart())
    tool(FLAG)
    assert cached_texts(restart()) == ["textNEW"]


@pytest.mark.parametrize(
    "code",
    [
        "def suffix(): return os.path.exists('EXTRA'.lower())",
        "def suffix(): return pathlib.Path('EXTRA'.lower()).is_file()",
        "def suffix():\n  try: return bool(open('EXTRA'.lower()))\n  except OSError: return False",
    ],
)
def test_an_optional_file_that_appears(tool, code):
    define(code)
    tool(FLAG)
    write("extra", "")
    with pytest.raises(tasks.TaskcacheError, match="extra, which a step looks for, is new"):
        cached_texts(restart())
    tool(FLAG)
    os.remove("extra")
    assert cached_texts(restart()) == ["textTrue"]  # As on a training host.
    assert "up to date" in tool(FLAG).out
    assert cached_texts(restart()) == ["textFalse"]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("def suffix(): return os.getenv('WORD')", "variable WORD has changed"),
        ("from os import environ\ndef suffix(): return environ['WORD']", "variable WORD"),
        ("def suffix(): return glob.glob('lists/*')[0][6:]", "the folder lists has changed"),
        (
            "def suffix(): return tf.io.gfile.listdir('lists')[0]",
            "other examples of the first rows",
        ),
    ],
)
def test_the_tool_sees_what_readers_ignore(tool, monkeypatch, code, reason):
    define(code)
    monkeypatch.setenv("WORD", "OLD")
    write("lists/OLD", "")
    tool(FLAG)
    monkeypatch.setenv("OTHER", "1")
    restart()
    assert "up to date" in tool(FLAG).out
    monkeypatch.setenv("WORD", "NEW")
    os.rename("lists/OLD", "lists/NEW")
    assert cached_texts(restart()) == ["textOLD"]
    tool("verify", FLAG, fails=reason)
    assert reason in tool(FLAG).err
    assert cached_texts(restart()) == ["textNEW"]
    assert not any(
        b"OLD" in data for name, data in helpers.snapshot("cache").items() if "json" in name
    )


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_file_that_is_saved_during_a_build(tool, monkeypatch, is_interrupted):
    define(CODE["computed name"], words="OLD")

    def saving(*arguments):
        tf.io.write_file("words", "NEW")  # Unseen, as another process would be.
        if is_interrupted:
            raise KeyboardInterrupt
        return merged(*arguments)

    merged = runs.merged
    with monkeypatch.context() as patch:
        patch.setattr(runs, "merged", saving)
        tool(FLAG, fails="Interrupted" if is_interrupted else "words, which a step reads, has")
    tool(FLAG)
    assert cached_texts(restart()) == ["textNEW"]


def test_a_source_that_changes_during_a_build(tool, monkeypatch):
    helpers.text_task("t", ["old"])
    merged = runs.merged
    monkeypatch.setattr(runs, "merged", lambda *a: write("t.txt", ["new"]) and merged(*a))
    tool(fails="t.txt has changed during the build")


@pytest.mark.parametrize(
    "code",
    [
        "def suffix(): return print(1, file=open('steps.log', 'a'))",
        "def suffix(): return tf.io.gfile.GFile('steps.log', 'a').write('1')",
    ],
)
def test_a_file_that_a_step_writes_is_no_input(tool, code):
    define(code, **{"steps.log": ""})
    tool(FLAG)
    write("steps.log", "other")
    assert cached_texts(restart()) == ["textNone"]


STATEFUL = """
    class Counter:
        calls, pattern = 0, None
        def __init__(self): self.seen = {"texts": []}
        def __call__(self):
            global TOTAL
            TOTAL += 1
            self.calls += 1
            self.seen["texts"].append(1)
            COUNTS[self.calls] += 1
            if self.pattern is None:
                self.pattern = re.compile("a")
            return TOTAL + self.calls + len(self.seen["texts"]) + len(COUNTS)
    TOTAL, COUNTS = 0, collections.Counter()
    suffix = Counter()"""


def test_state_is_no_change_and_no_trial_run_leaves_any(tool):
    define(STATEFUL)
    write("t.txt", ["text"])
    edit("defs.py", 'vocabulary="bytes"', f"vocabulary={helpers.tokenizer_file('gpt2')!r}")
    tool(FLAG)
    task = restart()
    for use_cached in (False, True):
        (example,) = task.get_dataset(None, use_cached=use_cached).as_numpy_iterator()
        assert example["targets_pretokenized"] == b"text4"
    assert "no sample check" in tool("list", FLAG).out


def test_a_value_that_differs_in_each_process_is_named_and_version_stands_for_it(
    tool, sentence_model
):
    code = """
        ON_IMPORT = open('EARLY'.lower()).read()
        SEPARATOR = random.SystemRandom().random()
        def word(case="lower"): return getattr(open("WORDS".lower()).read(), case)()
        with gin.config.interactive_mode():
            word = gin.configurable('edited_word')(word)
        def suffix(): return word() * bool(SEPARATOR)"""
    define(code, words="old", early="old")
    tool(FLAG)
    with pytest.raises(tasks.TaskcacheError, match="the value of 'SEPARATOR'.*version="):
        cached_texts(restart())
    edit("defs.py", "VERSION = None", "VERSION = '1'")
    helpers.forget_definitions()
    tool(FLAG)
    edit("defs.py", "bool(SEPARATOR)", "int(bool(SEPARATOR))")
    assert cached_texts(restart()) == ["textold"]
    for path, old, new in [
        ("defs.py", "'1'", "'2'"),
        ("words", "old", "new"),
        ("early", "old", "new"),
        ("t.txt", "text", "more"),
        ("defs.py", '"t.txt"', '"t.txt", whole_files=True'),
        ("defs.py", '"bytes"', repr(sentence_model)),
        ("defs.py", "\n@seqio", "\ngin.bind_parameter('edited_word.case', 'upper')\n@seqio"),
    ]:
        edit(path, old, new)
        restart()
        assert "stale" in tool("list", FLAG).out, new
        edit(path, new, old)


def test_readers_run_no_step(tool, monkeypatch):
    define("def suffix(): return os.environ['WORD']")
    monkeypatch.setenv("WORD", "OLD")
    tool(FLAG)
    monkeypatch.delenv("WORD")
    monkeypatch.setattr(sample, "hashes", None)
    assert cached_texts(restart()) == ["textOLD"]
    assert type(os.environ).__module__ == "os" and os.stat.__module__ == "posix"


def test_a_worker_process_reports_what_it_read_and_checks_its_definition(tool):
    code = """
        import os, tasks
        PROCESS = 0
        @tasks.provider({"targets": tasks.input_types.text()})
        def notes(settings, name):
            yield open(name.replace("data", "notes")).read() + " " * (PROCESS > 0)
        tasks.register(tasks.Task("t", tasks.Provider(notes, "data/*"), vocabulary="bytes"))
    """
    helpers.write_code("defs.py", code)
    for number in range(8):
        write(f"data/{number}", "x"), write(f"notes/{number}", "note")
    tool(FLAG, "--workers=2")
    recorded = helpers.build_of(restart()).manifest.fingerprint["inputs"]
    assert {kind: sorted(names) for kind, names in recorded.items()} == {
        "file": [f"notes/{number}" for number in range(8)]
    }
    edit("defs.py", "PROCESS = 0", "PROCESS = os.getpid()")
    restart()
    tool(FLAG, "--workers=2", fails="the value of 'PROCESS'")


@pytest.mark.parametrize("reads_uncached", [False, True])
def test_a_notebooks_new_value_counts_though_the_step_changes_that_variable(tool, reads_uncached):
    define(CODE["setdefault"])
    tool(FLAG)
    task = restart()
    list(task.get_dataset(None, use_cached=not reads_uncached))
    task.assert_cached()
    if reads_uncached:
        sys.modules["defs"].WORDS = {1: "NEW"}
    else:
        sys.modules["defs"].WORDS[1] = "NEW"
    with pytest.raises(tasks.TaskcacheError, match="the value of 'WORDS'"):
        task.assert_cached()


@pytest.mark.parametrize("kind", ["upper", "Upper()"])
def test_what_tensorflow_leaves_on_a_function_is_no_change(tool, kind):
    define(
        "def upper(text): return text.upper()\nclass Upper:\n  def __call__(self, t): return t.upper()"
    )
    edit("defs.py", "lambda text: text + str(suffix()).encode()", "FUNCTION")
    edit("defs.py", "\n@seqio", f"\nFUNCTION = {kind}\n@seqio")
    tool(FLAG)
    task = restart()
    for use_cached in (True, False, True):
        assert helpers.texts(task.get_dataset(None, use_cached=use_cached)) == ["TEXT"]


def test_a_step_whose_state_cannot_be_undone_is_not_tried_before_it_runs(tool):
    define("import itertools\nNUMBERS = itertools.count()\ndef suffix(): return next(NUMBERS)")
    edit("defs.py", 'vocabulary="bytes"', f"vocabulary={helpers.tokenizer_file('gpt2')!r}")
    tool(FLAG)
    for use_cached in (True, False):
        (example,) = restart().get_dataset(None, use_cached=use_cached).as_numpy_iterator()
        assert example["targets_pretokenized"] == b"text0"
    write("t.txt", ["<|endoftext|>"])
    tool(FLAG, fails="special_tokens=")


def test_a_generator_that_keeps_state_is_refused_in_several_processes(tool):
    code = """
        import tasks
        SEEN = set()
        @tasks.provider({"targets": tasks.input_types.text()})
        def unseen(settings, name):
            yield from (line for line in open(name) if line not in SEEN and not SEEN.add(line))
        tasks.register(tasks.Task("t", tasks.Provider(unseen, "data/*"), vocabulary="bytes"))
    """
    helpers.write_code("defs.py", code)
    for number in range(4):
        write(f"data/{number}", "same")
    tool(FLAG, "--workers=2", fails="give --workers=1")
    tool(FLAG, "--workers=1")
    assert cached_texts(restart()) == ["same"]
