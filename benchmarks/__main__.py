"""Builds the inputs once, and runs the named benchmarks, or all."""

import argparse
import importlib
import os
import pathlib
import sys

from benchmarks import harness

NAMES = (
    "command",
    "throughput",
    "formats",
    "appending",
    "cleaning",
    "chats",
    "loading",
    "hosts",
    "peers",
    "examples",
    "steps",
    "memory",
    "mixing",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument(
    "folder", type=pathlib.Path, help="for corpora and caches; `memory` needs 20 GB, the others 5"
)
parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}")
arguments = parser.parse_args()
os.environ["PYTHONPATH"] = str(pathlib.Path(__file__).parent.parent.resolve())
arguments.folder.mkdir(parents=True, exist_ok=True)
os.chdir(arguments.folder)
# In a process of its own, because a child's peak memory starts at its parent's.
harness.command("-c", "from benchmarks import inputs; inputs.prepare()")
# Importing these definitions needs the inputs.
harness.command("-c", "from benchmarks import sources; sources.prepare()")
for name in arguments.names or NAMES:
    print(f"\n## {name}", flush=True)
    try:
        importlib.import_module(f"benchmarks.{name}").run()
    except RuntimeError as error:
        harness.FAILURES.append(f"{name} stopped early:\n{error}")
        print(harness.FAILURES[-1], flush=True)
sys.exit("\n".join(harness.FAILURES) or None)
