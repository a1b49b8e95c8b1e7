"""Finds the source of a function or class,
in a form that comments and Python's version do not change.
"""

import ast
import dataclasses
import dis
import functools
import inspect
import linecache
from types import CodeType
from typing import Any

_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "annotation", "returns", "decorator_list"}
_MUTATORS = {
    "add",
    "append",
    "extend",
    "update",
    "setdefault",
    "pop",
    "clear",
    "insert",
    "remove",
    "discard",
}


@dataclasses.dataclass(frozen=True)
class Syntax:
    """What some source says."""

    text: str
    names: tuple[
        str, ...
    ]  # Variables that it reads and does not change; the others are state, not settings.
    attributes: tuple[str, ...]
    imports: tuple[str, ...]
    strings: tuple[str, ...]


def of_code(code: CodeType, module_globals: dict[str, Any]) -> Syntax | None:
    """A function's syntax, or None if its source is not to be had."""
    linecache.checkcache(code.co_filename)
    return _of_code(code, "".join(linecache.getlines(code.co_filename, module_globals)))


def of_file(path: str) -> Syntax | None:
    """A whole module's syntax."""
    linecache.checkcache(path)
    tree = _parse("".join(linecache.getlines(path)))
    return _summarize(tree) if tree else None


@functools.lru_cache(maxsize=1024)
def _of_code(code: CodeType, source: str) -> Syntax | None:
    tree = _parse(source)
    spans = [
        (line, column)
        for line, _, column, end in code.co_positions()
        if line and column is not None and end
    ]
    found: ast.AST | None = None
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            if min(part.lineno for part in [node, *node.decorator_list]) == code.co_firstlineno:
                found = node
        # Several lambdas may share a line. The walk goes inwards, so the innermost that fits wins.
        elif (
            isinstance(node, ast.Lambda)
            and code.co_name == "<lambda>"
            and node.lineno == code.co_firstlineno
        ):
            start, end = (
                (node.body.lineno, node.body.col_offset),
                (node.end_lineno, node.end_col_offset),
            )
            inside = [span for span in spans if span != (node.lineno, node.col_offset)]
            if all(start <= span < end for span in inside):
                found = node
    return _summarize(found, code) if found else None


@functools.lru_cache(maxsize=64)
def _parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source) if source else None
    except SyntaxError:
        return None


def _summarize(root: ast.AST, code: CodeType | None = None) -> Syntax:
    nodes = list(ast.walk(root))
    changed = {
        name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
    }
    changed &= {
        node.id
        for node in nodes
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
    }
    texts = [
        node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    for node in nodes:
        if not (
            isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name)
        ):
            continue
        if isinstance(node.ctx, ast.Store) or getattr(node, "attr", None) in _MUTATORS:
            changed.add("." + node.value.id)
    imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            package = "." * node.level + (node.module or "")
            imports += [
                package,
                *(f"{package.removesuffix('.')}.{alias.name}" for alias in node.names),
            ]
    used = _free_names(code) if code else set()
    return Syntax(
        text=_dump(root),
        # A leading dot marks a name whose object is changed in place,
        # which matters only for containers.
        names=tuple(
            sorted("." + name if "." + name in changed else name for name in used - changed)
        ),
        attributes=tuple(sorted({node.attr for node in nodes if isinstance(node, ast.Attribute)})),
        imports=tuple(sorted(imports)),
        strings=tuple(
            str(node.value)
            for node in sorted(texts, key=lambda node: (node.lineno, node.col_offset))
        ),
    )


def _free_names(code: CodeType) -> set[str]:
    """The globals and closure variables that a function, or one inside it, loads."""
    loads = {
        op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    inner = (
        _free_names(part) - set(part.co_freevars) for part in code.co_consts if inspect.iscode(part)
    )
    return loads.union(code.co_freevars, *inner)


def _dump(node: Any) -> str:
    """Like `ast.dump`, without docstrings, annotations,
    and the empty fields that new Pythons add.
    """
    if isinstance(node, list):
        kept = (
            item
            for item in node
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
        )
        return "[" + ",".join(map(_dump, kept)) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (
        f"{name}={_dump(value)}"
        for name, value in sorted(ast.iter_fields(node), key=lambda field: field[0])
        if name not in _IGNORED_FIELDS and value is not None and value != []
    )
    return f"{type(node).__name__}({','.join(fields)})"
