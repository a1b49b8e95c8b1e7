"""Whole commands, imports and all, against seqio's tool."""

import functools
import json
import pathlib
import shutil

from benchmarks import harness
from benchmarks.inputs import T5

SEQIO = (
    "seqio.scripts.cache_tasks_main",
    "--pipeline_options=--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
)
PLAIN = "--module_import=benchmarks.definitions"
GIN = "--gin_file=gcide.gin"


def build(tool: str, *flags: str) -> harness.Timing:
    """The result is every task's stats."""
    shutil.rmtree("command_cache", ignore_errors=True)
    timing = harness.command("-m", tool, "--output_cache_dir=command_cache", *flags)
    found = pathlib.Path("command_cache").glob("*/stats.train.json")
    timing.result = {path.parent.name: json.loads(path.read_text()) for path in found}
    return timing


def ours(*flags: str) -> harness.Timing:
    return harness.best(functools.partial(build, "cache_tool", *flags), 2)


def run() -> None:
    # seqio's tool needs over 24 GB for these, so it gets twenty of them below.
    many = build("cache_tool", PLAIN, "--tasks=many")
    print(f"{len(many.result)} plain seqio tasks: {many.seconds:.2f} s, {many.megabytes:.0f} MB", flush=True)
    for case in ("tiny", "cjk", "short", "long", "floats", "many_1?[0-9]", "gcide"):
        theirs = build(*SEQIO, PLAIN, f"--tasks={case}")
        harness.compare(f"{case}, a plain seqio task", ours(PLAIN, f"--tasks={case}"), "seqio", theirs)
    harness.compare("gcide, our Task in Python", ours("--module_import=benchmarks.own_definitions"), "seqio", theirs)
    gin = f"gcide/Task.source = @Text()\ngcide/Text.files = 'corpus/gcide/*.txt'\ngcide/Task.vocabulary = '{T5}'\n"
    pathlib.Path("gcide.gin").write_text(gin)
    harness.compare("gcide, our Task in gin", ours(GIN), "seqio", theirs)
    importing = harness.best(lambda: harness.command("-c", "import seqio"), 2)
    for words in ([], ["list"], ["preview"], ["verify"], ["report", "--sequence_length=512"], ["--help"]):
        timing = harness.command("-m", "cache_tool", *words, "--output_cache_dir=command_cache", GIN)
        harness.compare(words[0] if words else "nothing to do", timing, "import seqio", importing, same=False)
