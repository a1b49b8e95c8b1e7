"""Side-by-side timings: `python -m benchmarks [FOLDER] [NAME ...]`. See docs/benchmarks.md."""
