"""Tells the user's code from a library's, and finds the modules that it imports as it runs."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable

from tasks.staleness import syntax

LIBRARIES = sys.stdlib_module_names | {
    *("tasks", "seqio", "tensorflow", "tensorflow_text", "numpy", "gin", "absl"),
}


class OwnCode:
    """The user's is what is not installed, and the package of the first code met."""

    def __init__(self) -> None:
        self.package: str | None = None
        self.folder: str | None = None  # The one that holds that package.

    def holds(self, module: str) -> bool:
        """Whether the module of this name is the user's."""
        package = module.partition(".")[0]
        if package in LIBRARIES:
            return False
        if self.package is None:
            self.package, self.folder = package, import_root(module)
        return package == self.package or not is_installed(file_of(module))

    def spec_of(self, name: str, package: str | None) -> importlib.machinery.ModuleSpec | None:
        """The module that `import name` means within `package`, if it is a file of the user's."""
        try:
            name = importlib.util.resolve_name(name, package)
            top = importlib.util.find_spec(name.partition(".")[0])
            if top is None or top.name in LIBRARIES:
                return None
            if is_installed(top.origin) and top.name != self.package:
                return None
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
        return spec if spec and spec.origin else None

    def imported(self, names: Iterable[str], package: str | None) -> dict[str, syntax.Syntax]:
        """The user's modules among these, and all that they import in turn."""
        found: dict[str, syntax.Syntax] = {}
        pending = [(name, package) for name in names]
        while pending:
            spec = self.spec_of(*pending.pop())
            if spec is None or spec.name in found:
                continue
            if source := syntax.of_file(str(spec.origin)):
                found[spec.name] = source
                pending += ((name, spec.parent) for name in (*source.imports, spec.parent) if name)
        return dict(sorted(found.items()))


def file_of(module: str) -> str | None:
    """The file of a module that has been imported."""
    return getattr(sys.modules.get(module), "__file__", None)


def import_root(module: str) -> str | None:
    """The folder from which a module's top package was imported."""
    path = file_of(module)
    if not path:
        return None
    depth = module.count(".") + 1 + path.endswith("__init__.py")
    return os.path.abspath(path).rsplit(os.sep, depth)[0] or None


def is_installed(path: str | None) -> bool:
    """Whether a file came with a package."""
    return path is not None and ("site-packages" in path or "dist-packages" in path)
