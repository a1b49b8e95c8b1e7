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
_GIN = f"""
gcide/Task.source = @Text()
gcide/Text.files = 'corpus/gcide/*.txt'
gcide/Task.vocabulary = '{T5}'
"""


def build(tool: str, *flags: str) -> harness.Timing:
    """The result is every task's stats."""
    shutil.rmtree("command_cache", ignore_errors=True)
    timing = harness.command("-m", tool, "--output_cache_dir=command_cache", *flags)
    found = pathlib.Path("command_cache").glob("*/stats.train.json")
    timing.result = [json.loads(path.read_text()) for path in sorted(found)]
    return timing


def run() -> None:
    pathlib.Path("own.gin").write_text(_GIN)
    theirs = build(*SEQIO, PLAIN, "--tasks=gcide")
    for label, flag in (
        ("a Task in gin", "--gin_file=own.gin"),
        ("an unchanged seqio task", PLAIN),
    ):
        ours = harness.best(functools.partial(build, "cache_tool", flag, "--tasks=gcide"), 3)
        harness.compare(f"gcide, {label}", ours, "seqio's tool", theirs)
