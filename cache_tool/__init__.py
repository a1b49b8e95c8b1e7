"""The tool that caches tasks: `python -m cache_tool`.

Importing this package imports no TensorFlow.
"""

from cache_tool.cli import main

__all__ = ["main"]
