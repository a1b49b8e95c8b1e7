"""A loader's state, and its form as JSON."""

import base64
import copy
import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tasks.batching.feed import Progress
from tasks.batching.groups import Begun
from tasks.errors import TaskcacheError
from tasks.loading.identity import TaskIdentity
from tasks.loading.run import Run
from tasks.mixing.schedule import Phase
from tasks.mixing.stream import Draw, MixPosition
from tasks.reading.sizes import Sizes

VERSION = 2


@dataclasses.dataclass(frozen=True)
class State:
    """What a `Run` had, and its progress. The counts have a row for each of `stream_names`."""

    arguments: dict[str, Any]
    identity: dict[str, Any]
    tasks: dict[str, TaskIdentity]
    sizes: Sizes
    phases: list[Phase]
    stream_names: list[str]
    progress: Progress


def to_json(run: Run, progress: Progress) -> dict[str, Any]:
    """It shares nothing with the loader. Nothing in it depends on the order of a dict's keys."""
    state = {
        "version": VERSION,
        "arguments": run.arguments.saved(),
        "identity": run.identity,
        "tasks": {name: vars(task) for name, task in run.tasks.items()},
        "sizes": vars(run.sizes),
        "phases": list(map(vars, run.mix.plan.phases)),
        "stream": progress.stream,
        "group": progress.group and _group_to_json(progress.group),
        "stream_names": run.stream_names,
        "drawn": progress.drawn.tolist(),
        "delivered": progress.delivered.tolist(),
    }
    return copy.deepcopy(state)


def version_of(state: Any) -> int:
    """Raises unless this is a state that this release can read."""
    if not isinstance(state, Mapping) or not isinstance(state.get("version"), int):
        raise TaskcacheError(f"This is not what Loader.get_state returns: {state!r:.80}")
    if state["version"] > VERSION:
        raise TaskcacheError(
            f"The state has version {state['version']}, and this release reads up to {VERSION}."
            " Upgrade taskcache."
        )
    return state["version"]


def from_json(state: Mapping[str, Any]) -> State:
    """The reverse of `to_json`."""
    state = copy.deepcopy(state)
    try:
        progress = Progress(
            vars(MixPosition(**state["stream"])),
            state["group"] and _group_from_json(state["group"]),
            np.array(state["drawn"], np.int64),
            np.array(state["delivered"], np.int64),
        )
        return State(
            state["arguments"],
            state["identity"],
            {name: TaskIdentity(**task) for name, task in state["tasks"].items()},
            Sizes(**state["sizes"]),
            [Phase(**phase) for phase in state["phases"]],
            state["stream_names"],
            progress,
        )
    except (KeyError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise TaskcacheError(f"The state is damaged: {error!r}") from None


def _group_to_json(group: Begun) -> dict[str, Any]:
    # `done` is needed only to finish the group without one of its tasks.
    done = group.done if len(group.draws) > 1 else group.done[:0]
    return {
        "draws": {name: list(draw) for name, draw in group.draws.items()},
        "slots": group.slots,
        "left_out": _bits_to_text(group.left_out),
        "done": _bits_to_text(done),
        "examples_left": int(np.count_nonzero(~group.done)),
    }


def _group_from_json(group: Mapping[str, Any]) -> Begun:
    draws = {name: Draw(*draw) for name, draw in sorted(group["draws"].items())}
    count = sum(draw.examples for draw in draws.values())
    done = np.arange(count) >= group["examples_left"]
    done = _bits_from_text(group["done"], count) if len(draws) > 1 else done
    return Begun(draws, group["slots"], _bits_from_text(group["left_out"], count), done)


def _bits_to_text(bits: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(bits).tobytes())).decode()


def _bits_from_text(text: str, count: int) -> np.ndarray:
    packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.unpackbits(packed, count=count).astype(bool)
