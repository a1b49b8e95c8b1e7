"""Turns a loader state of release 0.1.0 into positions of today's reader.

Each task goes back to the start of the window that it was in when the current group began, or of
its epoch where it had no index. So nothing is skipped, and a little comes again.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from absl import logging

from tasks.bridge.descriptions import TaskDescription
from tasks.cache.build import Build
from tasks.cache.folder import Cache
from tasks.core.randomness import seed_of
from tasks.errors import TaskcacheError
from tasks.migrations import state_1_order
from tasks.migrations.format_1_digest import Format1Digester
from tasks.preprocessors.running import Steps
from tasks.preprocessors.starts import drop_bos
from tasks.preprocessors.steps import function_and_keywords, may_filter
from tasks.sources.base import FileSource

_ROUND = 4096
_JOINED = 2048  # Small epochs shared a window, up to this many examples.
# An example stays in a shuffle buffer for so many turnovers once in 500 million times.
_TURNOVERS = 20
_MEANINGS = {
    "tasks": "the set of tasks",
    "data": "the data of a task",
    "steps": "the preprocessors or output features of a task",
    "rates": "the rates",
    "holdouts": "the features that choose the held-out examples (holdout_key=)",
    "feature_converter": "the feature converter",
}


class Route(Protocol):
    """What is needed of the reader's."""

    task: TaskDescription
    request: Any
    cache: Cache | None
    steps: Steps
    buffer: int | None
    shuffles: bool
    input_schema: Any


# The stream of a task from a position on.
OpenTask = Callable[[str, Any], Any]


def check_form(state: Mapping[str, Any]) -> None:
    """Raises if a part is missing."""
    if missing := {"arguments", "definition", "position", "delivered"} - state.keys():
        raise TaskcacheError(f"The state is damaged: it has no {sorted(missing)}.")


def check(
    state: Mapping[str, Any],
    routes: Sequence[Route],
    plan: tuple[list[float], list[list[float]], bool] | None,
    conversion: Any,
) -> None:
    """Raises unless the state was saved from these definitions.

    `plan` has the phases' starts, their rates, and `stop_on_empty`. It is None if the rates come
    from a sample of examples, which that release drew in another order.
    """
    parts: dict[str, Any] = {
        "tasks": [route.task.name for route in routes],
        "data": list(map(_data, routes)),
        "steps": list(map(_steps, routes)),
        "feature_converter": Format1Digester().digest(conversion),
    }
    if plan is None:
        logging.warning("A state of release 0.1.0 cannot tell whether these rates have changed.")
    else:
        rows = zip(*plan[:2], strict=True)
        parts["rates"] = [[f"{x:.9g}" for x in (start, *row)] for start, row in rows]
        parts["rates"].append([str(plan[2])])
    saved = state["definition"]
    changed = [k for k in parts if saved.get(k) != f"{seed_of(json.dumps(parts[k])):016x}"]
    for name in [*changed, *["holdouts"] * any(map(_has_other_holdout, routes))]:
        raise TaskcacheError(
            f"The state was saved from another definition: {_MEANINGS[name]} changed since.",
            remedy="Go back to the definitions of that run, with the builds that it read. A state"
            " of release 0.1.0 allows no change until it has been restored and saved again.",
        )


def sizes(hosts: int) -> dict[str, Any]:
    """The sizes under which hosts keep their parts. They may be in different epochs."""
    return {"runs_per_host": 0, "examples_per_turn": None, "kept_bytes": 0} if hosts > 1 else {}


def stream(
    state: Mapping[str, Any],
    routes: Sequence[Route],
    starts: list[float],
    open_task: OpenTask,
    in_tf_data: bool,
) -> tuple[dict[str, Any], float]:
    """The fields of a `MixPosition`, and how many rows tf.data had given, if it made them."""
    old = state["position"][0]
    arguments, request = state["arguments"], routes[0].request
    if not old:
        return {}, 0
    if arguments["num_epochs"] is not None and arguments["num_shards"] > 1:
        _log("all of the pass so far, since its hosts may have saved different groups")
        return {}, 0
    if in_tf_data:
        position, again = _replayed("", old if len(routes) == 1 else 0, routes[0], open_task)
        is_bounded = len(routes) == 1 or request.num_epochs is None
        _log(
            f"{state['position'][3]:,} rows and {again}" if is_bounded else "all of the pass so far"
        )
        return {"tasks": {"": position}}, old
    positions, repeats = {}, []
    for route, place in zip(routes, old["tasks"], strict=True):
        if place:
            name = route.task.name
            if isinstance(place, int):
                positions[name], again = _replayed(name, place, route, open_task)
            else:
                positions[name], again = _windowed(place, arguments["seed"], route, open_task)
            repeats.append(f"{again} of '{name}'")
    slot = arguments["max_tokens"] or sum(arguments["task_feature_lengths"].values())
    _log(
        ", ".join([f"a group of about {min(max(1 << 20, 256 * slot), 1 << 24):,} tokens", *repeats])
    )
    phase, number, taken = old["schedule"][:3]
    clock = round(starts[min(phase, len(starts) - 1)] / request.host.count)
    return {"clock": clock + number * _ROUND + taken, "tasks": positions}, 0


def _windowed(old: list[Any], seed: int, route: Route, open_task: OpenTask) -> tuple[Any, str]:
    epoch, window, _, *carried = old
    position = open_task(route.task.name, None).position()
    place, again = position["windows"][0][0], "an epoch"
    place["epoch"], position["carried"] = epoch, carried[0] if carried else {}
    if isinstance(route.cache, Build):
        blocks, host = route.cache.index(route.request.split).blocks, route.request.host
        total = int(blocks["examples"].sum())
        part = [total * (host.turn(epoch) + edge) // host.count for edge in (0, 1)]
        own = seed_of(seed, route.task.name, host.index) if route.shuffles else None
        done, size = state_1_order.window_at(blocks, part, own, epoch, route.buffer or 0, window)
        place["state_1"] = {"part": part, "seed": own, "epoch": epoch, "done": done}
        again = f"{size + _JOINED * (total < _JOINED * host.count):,} examples"
    return position, again


def _replayed(name: str, taken: int, route: Route, open_task: OpenTask) -> tuple[Any, str]:
    """An endless dataset starts again. A finite one leaves out the epochs that are surely over."""
    position, epochs = open_task(name, None).position(), route.request.num_epochs
    if not taken or epochs is None or epochs < 2:
        return position, "an epoch"
    place = position["windows"][0][0]
    last_epoch = open_task(name, {**position, "windows": [[{**place, "epoch": epochs - 1}, 0]]})
    size = sum(chunk.num_rows for chunk in iter(last_epoch.read, None))
    has_buffer = route.input_schema is None or any(map(may_filter, route.steps.steps))
    lingering = _TURNOVERS * (route.buffer or 0) if route.shuffles and has_buffer else 0
    # A random filter or packing makes epochs differ a little.
    place["epoch"] = min(max(0, taken - lingering) // max(1, size + size // 50), epochs - 1)
    return position, f"{taken - place['epoch'] * size:,} examples"


def _log(repeats: str) -> None:
    logging.warning("The state is from release 0.1.0. At most this comes again: %s.", repeats)


def _data(route: Route) -> Any:
    split, cache, source = route.request.split, route.cache, route.task.source
    if isinstance(cache, Build):
        return cache.manifest.splits[split].segments[0].index_crc32
    if cache:
        return list(cache.shards(split).values())
    sizes = (
        [file.size for file in source.find_files(split)] if isinstance(source, FileSource) else None
    )
    return [Format1Digester().digest(source), sizes, source.pool_size(split) if sizes else None]


def _steps(route: Route) -> Any:
    own = [step for step in route.steps.steps if function_and_keywords(step)[0] is not drop_bos]
    digests = [Format1Digester().digest(part) for part in [*own, route.task.output_features]]
    return [digests[:-1], digests[-1], route.task.shuffle_buffer_size]


def _has_other_holdout(route: Route) -> bool:
    """That release hashed all features."""
    source = route.task.source
    if route.cache or not isinstance(source, FileSource) or not source.holdout:
        return False
    return source.holdout_features != sorted(source.schema.names)
