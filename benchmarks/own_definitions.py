"""gcide as our own `Task`, in Python."""

import tasks
from benchmarks.inputs import T5

tasks.register(tasks.Task("gcide", tasks.Text("corpus/gcide/*.txt"), vocabulary=T5))
