"""What a process needs to get the definitions.

Workers load them anew, because they do not pickle.
"""

import dataclasses
import threading
import uuid

from cache_tool import startup

_applied: set[str] = set()
_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Setup:
    """The flags that define tasks."""

    gin_files: list[str]
    gin_bindings: list[str]
    modules: list[str]
    gin_search_paths: list[str]
    tfds_data_dir: str | None
    arguments: list[str]  # The whole command line, for messages.
    run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_applied(self) -> bool:
        """Whether this process has the definitions."""
        return self.run in _applied

    def apply(self) -> None:
        """Loads the definitions, once in each process."""
        with _lock:
            if self.is_applied:
                return
            startup.take_over_process()  # For a worker. The tool itself has imported `tasks`.
            import seqio

            import tasks

            if self.tfds_data_dir:
                seqio.set_tfds_data_dir_override(self.tfds_data_dir)
            tasks.load(self.gin_files, self.gin_bindings, self.modules, self.gin_search_paths)
            _applied.add(self.run)
