"""What each project that shares a cache folder has built there.

A build counts from the moment that a project's history lists it.
"""

import os
from typing import Any

from tasks.cache import layout, storage
from tasks.cache.manifest import FORMAT, check_format, id_of

Members = dict[str, dict[str, str]]  # By label and split, a glob for one file.


def histories(task_folder: str) -> dict[str, list[str]]:
    """By project, the ids of its builds of a task. The last is the one that it last asked for."""
    records = _records(os.path.join(task_folder, layout.PROJECTS))
    return {record["project"]: record["builds"] for record in records}


def write_history(task_folder: str, project: str, builds: list[str], scratch: str) -> None:
    """Replaces a project's history of a task."""
    folder = os.path.join(task_folder, layout.PROJECTS)
    _write(folder, {"project": project, "builds": builds}, scratch)


def members(root: str, family: Any) -> dict[str, Members]:
    """By project, the members of a `TaskPerFile`. `family` is JSON that stands for it."""
    records = _records(os.path.join(root, layout.FAMILIES, id_of(family)))
    return {record["project"]: record["members"] for record in records}


def write_members(root: str, family: Any, project: str, listed: Members) -> None:
    """Replaces a project's record of a `TaskPerFile`."""
    folder = os.path.join(root, layout.FAMILIES, id_of(family))
    _write(folder, {"project": project, "family": family, "members": listed})


def _records(folder: str) -> list[dict[str, Any]]:
    names = sorted(name for name in storage.sizes_in(folder) if name.endswith(".json"))
    records = []
    for name in names:
        path = os.path.join(folder, name)
        records.append(storage.read_json(path))
        check_format(records[-1], path)
    return records


def _write(folder: str, record: dict[str, Any], scratch: str | None = None) -> None:
    path = os.path.join(folder, f"{id_of(record['project'])}.json")
    storage.write(path, storage.json_bytes({"format": FORMAT, **record}), scratch)
