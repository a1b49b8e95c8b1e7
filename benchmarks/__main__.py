"""Builds the inputs once, and runs the named benchmarks, or the usual ones."""

import argparse
import importlib
import os
import pathlib
import sys

from benchmarks import harness

USUAL = ("building", "cleaning", "chats", "hosts", "command", "loading")
LARGE = ("scaling",)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("folder", type=pathlib.Path, help="for 10 GB of corpora, caches and peers")
parser.add_argument("names", nargs="*", help=f"some of {', '.join(USUAL + LARGE)}")
arguments = parser.parse_args()
os.environ["PYTHONPATH"] = str(pathlib.Path(__file__).parent.parent.resolve())
arguments.folder.mkdir(parents=True, exist_ok=True)
os.chdir(arguments.folder)
# In a process of its own, because a child's peak memory starts at its parent's.
harness.command("-c", "from benchmarks import inputs; inputs.prepare()")
for name in arguments.names or USUAL:
    print(f"\n## {name}", flush=True)
    try:
        importlib.import_module(f"benchmarks.{name}").run()
    except RuntimeError as error:
        harness.FAILURES.append(f"{name} stopped early:\n{error}")
        print(harness.FAILURES[-1], flush=True)
sys.exit("\n".join(harness.FAILURES) or None)
