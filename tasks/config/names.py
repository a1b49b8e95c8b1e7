"""What gin can name: our configurables, seqio's, and a task's scope."""

import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

import gin
import seqio
import tensorflow as tf

from tasks.bridge import gin_private

_SEQIO_MODULES = ("seqio", "seqio.preprocessors", "seqio.metrics", "seqio.experimental")
_SPELLED = {".": "_dot_", ":": "_colon_", "#": "_hash_"}


def make_configurable(module: str, definitions: Iterable[Any]) -> None:
    """Lets gin name these as `module.NAME`. The objects themselves are not changed."""
    for definition in definitions:
        gin.external_configurable(definition, module=module)


def is_ours(selector: str) -> bool:
    """Whether a configurable's full name is one of this package's."""
    return selector.startswith("tasks.")


def is_library(selector: str) -> bool:
    """Whether a configurable is not the user's own."""
    return selector.startswith(("tasks.", "seqio.", "tf.", "gin."))


def scope_of(name: str) -> str:
    """The scope of a task or mixture: its name, with what gin cannot spell written out."""
    spelled = re.sub(r"\W", lambda match: _SPELLED.get(match.group(), "_"), name)
    return spelled if re.match(r"[a-zA-Z_]", spelled) else "_" + spelled


def register_on_demand(selector: str, modules: Iterable[str]) -> gin_private.Configurable | None:
    """Makes configurable what `selector` names in seqio, `tf` or one of `modules`.

    Registering them all beforehand would make a user's own `tokenize` or `rekey` ambiguous.
    """
    module, _, name = selector.rpartition(".")
    homes = [
        home
        for home in (*modules, *_SEQIO_MODULES)
        if not module or f".{home}".endswith(f".{module}")
    ]
    homes += [module] if module.partition(".")[0] in ("tf", "seqio") else []
    for home in homes:
        found = getattr(_module(home), name, None)
        is_defined_there = (
            module or getattr(found, "__module__", "").partition(".")[0] == home.partition(".")[0]
        )
        if is_defined_there and (inspect.isclass(found) or inspect.isroutine(found)):
            if gin_private.by_object(found) is None:
                gin.external_configurable(found, name=name, module=home)
            return gin_private.by_object(found)
    return None


def known() -> list[str]:
    """The short names of everything configurable, for suggestions."""
    of_seqio = [
        name
        for home in _SEQIO_MODULES[:2]
        for name, value in vars(_module(home)).items()
        if callable(value)
    ]
    return [*(selector.rpartition(".")[2] for selector in gin_private.selectors()), *of_seqio]


def dtype(name: str) -> tf.DType | None:
    """What `%tf.float32` and the like stand for."""
    found = getattr(tf, name.removeprefix("tf."), None) if name.startswith("tf.") else None
    return found if isinstance(found, tf.DType) else None


def _module(name: str) -> Any:
    first, *rest = name.split(".")
    module = {"tf": tf, "seqio": seqio}.get(first) or sys.modules.get(first)
    for part in rest:
        module = getattr(module, part, None)
    return module
