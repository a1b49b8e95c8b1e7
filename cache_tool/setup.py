"""What a process needs to get the definitions. Workers load them anew, because they do not pickle."""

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
    run: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    def apply(self) -> None:
        """Loads the definitions, once in each process."""
        with _lock:
            if self.run in _applied:
                return
            startup.import_library()
            import seqio

            import tasks

            if self.tfds_data_dir:
                seqio.set_tfds_data_dir_override(self.tfds_data_dir)
            tasks.load(self.gin_files, self.gin_bindings, self.modules, self.gin_search_paths)
            _applied.add(self.run)
