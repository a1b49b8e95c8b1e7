"""Two corpora as our own `Task`, in Python."""

import tasks
from benchmarks.inputs import SIZES, T5

tasks.register(
    [tasks.Task(case, tasks.Text(f"corpus/{case}/*.txt"), vocabulary=T5) for case in SIZES]
)
