"""Whole commands on gcide, against seqio's tool."""

import json
import pathlib
import shutil

from benchmarks import harness
from benchmarks.inputs import T5

RUNNER = "--pipeline_options=--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"
PLAIN = ["--tasks=plain_gcide", "--module_import=benchmarks.definitions"]
OURS = ["--gin_file=gcide.gin"]


def build(tool: str, task: str, *flags: str) -> harness.Timing:
    shutil.rmtree("command_cache", ignore_errors=True)
    timing = harness.command("-m", tool, "--output_cache_dir=command_cache", *flags)
    stats = json.loads(pathlib.Path("command_cache", task, "stats.train.json").read_text())
    timing.result = stats["examples"], stats["targets_tokens"]
    return timing


def run() -> None:
    gin = f"gcide/Task.source = @Text()\ngcide/Text.files = 'corpus/gcide/*.txt'\ngcide/Task.vocabulary = '{T5}'\n"
    pathlib.Path("gcide.gin").write_text(gin)
    theirs = build("seqio.scripts.cache_tasks_main", "plain_gcide", *PLAIN, RUNNER)
    plain = harness.best(lambda: build("cache_tool", "plain_gcide", *PLAIN), 3)
    harness.compare("a plain seqio task with a step of its own", plain, "seqio", theirs)
    harness.compare("our Task", harness.best(lambda: build("cache_tool", "gcide", *OURS), 3), "seqio", theirs)
    importing = harness.best(lambda: harness.command("-c", "import seqio"), 2)
    for label, words in (("nothing to do", []), ("list", ["list"]), ("--help", ["--help"])):
        ours = harness.command("-m", "cache_tool", *words, "--output_cache_dir=command_cache", *OURS)
        harness.compare(label, ours, "import seqio", importing, same=False)
