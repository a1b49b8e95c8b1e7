"""`python -m cache_tool`."""

import atexit
import os
import sys

from cache_tool import cli

if __name__ == "__main__":
    status = cli.main(sys.argv[1:], owns_process=True)
    # Tearing down TensorFlow's modules takes a second, and nothing depends on it.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status)
