"""Whole commands, imports and all, against seqio's tool."""

import functools
import itertools
import json
import pathlib
import shutil

from benchmarks import harness
from benchmarks.inputs import SIZES, T5

SEQIO = (
    "seqio.scripts.cache_tasks_main",
    "--pipeline_options=--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
)
PLAIN = "--module_import=benchmarks.definitions"
SOURCES = "--module_import=benchmarks.sources"
GIN = "--gin_file=own.gin"
OWN = (
    ("in Python", "--module_import=benchmarks.own_definitions"),
    ("on Beam", GIN, SEQIO[1]),
    ("in gin", GIN),
)
_GIN_TASK = """
{case}/Task.source = @Text()
{case}/Text.files = 'corpus/{case}/*.txt'
{case}/Task.vocabulary = '{vocabulary}'
"""


def build(tool: str, *flags: str) -> harness.Timing:
    """The result is every task's stats."""
    shutil.rmtree("command_cache", ignore_errors=True)
    timing = harness.command("-m", tool, "--output_cache_dir=command_cache", *flags)
    found = pathlib.Path("command_cache").glob("*/stats.train.json")
    timing.result = [json.loads(path.read_text()) for path in sorted(found)]
    return timing


def ours(*flags: str) -> harness.Timing:
    return harness.best(functools.partial(build, "cache_tool", *flags), 2)


def run() -> None:
    pathlib.Path("own.gin").write_text(
        "".join(_GIN_TASK.format(case=case, vocabulary=T5) for case in SIZES)
    )
    for kind, case in itertools.product(("tfds", "generator"), SIZES):
        theirs = build(*SEQIO, SOURCES, f"--tasks={kind}_{case}_seqio")
        harness.compare(
            f"{case}, from {kind}", ours(SOURCES, f"--tasks={kind}_{case}_ours"), "seqio", theirs
        )
    # seqio's tool needs over 24 GB for these, so it gets twenty of them below.
    many = build("cache_tool", PLAIN, "--tasks=many")
    print(
        f"{len(many.result)} plain seqio tasks: {many.seconds:.2f} s, {many.megabytes:.0f} MB",
        flush=True,
    )
    for case in ("tiny", "cjk", "short", "long", "floats", "many_1?[0-9]", "gcide"):
        theirs = build(*SEQIO, PLAIN, f"--tasks={case}")
        harness.compare(
            f"{case}, a plain seqio task", ours(PLAIN, f"--tasks={case}"), "seqio", theirs
        )
        for label, *flags in OWN if case in SIZES else ():
            harness.compare(
                f"{case}, our Task {label}", ours(*flags, f"--tasks={case}"), "seqio", theirs
            )
    importing = harness.best(lambda: harness.command("-c", "import seqio"), 2)
    for words in (
        [],
        ["list"],
        ["preview"],
        ["verify"],
        ["report", "--sequence_length=512"],
        ["--help"],
    ):
        timing = harness.command(
            "-m", "cache_tool", *words, "--output_cache_dir=command_cache", GIN, "--tasks=gcide"
        )
        harness.compare(
            words[0] if words else "nothing to do", timing, "import seqio", importing, None
        )
