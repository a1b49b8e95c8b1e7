"""Finds the bindings that nothing can reach, which gin alone would ignore."""

from collections.abc import Collection, Sequence

from tasks.bridge import gin_private
from tasks.config import names
from tasks.config.applying import DEFINING
from tasks.config.bindings import Resolver, Scopes
from tasks.config.parsing import Binding
from tasks.errors import TaskcacheError, nearest, suggestion


def check(resolver: Resolver, history: Sequence[Binding], scopes: Collection[str]) -> None:
    """Raises for the first unreachable binding.

    Args:
        resolver: the one that made all definitions.
        history: the statements that were just parsed.
        scopes: those of all tasks and mixtures.
    """
    used = {selector for _, selector in resolver.reached}
    places = {(binding.scope, binding.selector): binding.place for binding in reversed(history)}
    others = [(b.scope, b.value) for b in history if not b.is_known]
    others += [
        (scope, bound)
        for (scope, selector), bound in resolver.table.items()
        if not names.is_ours(selector)
    ]
    # Another program may use our configurables too, as T5X does a vocabulary.
    for scope, value in others:
        resolver.touch_value(value, Scopes.of(*filter(None, [scope])))

    for binding in history:
        if (
            not binding.is_known
            and "." not in binding.selector
            and binding.scope.split("/")[0] in scopes
        ):
            hint = suggestion(binding.selector, names.known())
            raise TaskcacheError(
                f"{binding.place}: nothing configurable is named '{binding.selector}'.{hint}"
            )
    for selector, parameter in DEFINING.items():
        if (
            parameter in resolver.table.get(("", selector), {})
            and ("", selector) not in resolver.reached
        ):
            spelled = f"{selector.removeprefix('tasks.')}.{parameter}"
            raise TaskcacheError(f"{spelled} needs a scope, which gives the name: NAME/{spelled}.")
    for (scope, selector), bound in resolver.table.items():
        if (scope, selector) in resolver.reached or selector.startswith("gin."):
            continue
        first = scope.split("/")[0]
        is_slip = selector in used and nearest(first, scopes, cutoff=0.7)
        if names.is_ours(selector) or is_slip or (first in scopes and names.is_library(selector)):
            short = gin_private.by_selector(selector).name
            spelled = f"{scope}/{short}.{next(iter(bound))}".lstrip("/")
            place = f"{places[scope, selector]}: " if (scope, selector) in places else ""
            raise TaskcacheError(
                f"{place}the binding {spelled} has no effect:"
                f" {_why(resolver, scope, selector, scopes)}"
            )


def _why(resolver: Resolver, scope: str, selector: str, scopes: Collection[str]) -> str:
    short = gin_private.by_selector(selector).name
    first = scope.split("/")[0]
    if scope and first not in scopes:
        known = {
            *scopes,
            *(each for each, reached in resolver.reached if each and reached == selector),
        }
        hint = suggestion(first, known)
        defining = selector if selector in DEFINING else "tasks.Task"
        advice = (
            f" To define one, bind {first}/{defining.removeprefix('tasks.')}.{DEFINING[defining]}."
        )
        return f"no task or mixture has the scope '{first}'.{hint or advice}"
    here = [
        gin_private.by_selector(used).name
        for each, used in resolver.reached
        if each == scope and used != selector
    ]
    hint = suggestion(short, here) or (
        f" It uses {', '.join(sorted(here))}." if here and scope else ""
    )
    if scope:
        return f"'{scope}' does not use {short}.{hint}"
    return f"no task or mixture uses {short}.{hint}"
