"""Names a project, and writes paths so that moving or copying the project changes none."""

import os
from collections.abc import Iterable

from tasks.core.remote import is_url
from tasks.sources import remote_files
from tasks.sources.files import location_of
from tasks.staleness import own_code, tool_command

PROJECT_VARIABLE = "TASKCACHE_PROJECT"

_PROJECT = "<project>/"


def project_name(defined_in: str | None, globs: Iterable[str]) -> str:
    """The files that define a task, and the working folder if that decides what it reads."""
    if name := os.environ.get(PROJECT_VARIABLE):
        return name
    modules = [defined_in] if defined_in else tool_command.loaded("module_import")
    gin_files = [] if defined_in else tool_command.loaded("gin_file")
    paths = [own_code.file_of(module) or module for module in modules] + gin_files
    name = "+".join(sorted({location_of(path) for path in paths}))
    is_relative = any(not (is_url(glob) or glob.startswith(("/", "~"))) for glob in globs)
    return f"{name}@{os.getcwd()}" if is_relative or not name else name


def folder_of(defined_in: str | None) -> str | None:
    """The project's folder, given a module's name or a script's path."""
    if defined_in and defined_in.endswith(".py"):
        return os.path.dirname(os.path.abspath(defined_in))
    return own_code.import_root(defined_in) if defined_in else None


def portable(path: str, folder: str | None) -> str:
    """A path or glob without the project's folder, the home folder, or a URL's secrets."""
    if is_url(path):
        return remote_files.identity(path)
    path = os.path.normpath(os.path.expanduser(path))
    for start, mark in ((folder, _PROJECT), (os.path.expanduser("~"), "~/")):
        if start and path.startswith(start + os.sep):
            return mark + path.removeprefix(start + os.sep)
    return path


def without_secret(path: str) -> str:
    """A path or glob as it is, unless it is a URL."""
    return remote_files.identity(path) if is_url(path) else path


def resolved(path: str, folder: str | None) -> str:
    """The reverse of `portable`, on this host."""
    if path.startswith(_PROJECT):
        return os.path.join(folder or "", path.removeprefix(_PROJECT))
    return os.path.expanduser(path)


def shown(path: str) -> str:
    """A portable path for people. One within the project is the same as a relative one."""
    return path.removeprefix(_PROJECT)
