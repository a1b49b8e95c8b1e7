"""Finds a function's or class's source, in a form that no comment or new Python changes."""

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
    names: tuple[str, ...]  # The globals and closure variables that it reads.
    attributes: tuple[str, ...]
    imports: tuple[str, ...]
    strings: tuple[str, ...]
    used_whole: frozenset[str]  # Names and attributes that it takes as a value, and not apart.
    assigned: frozenset[str] = frozenset()  # The globals and closure variables that it assigns.
    mutated: frozenset[str] = frozenset()  # The variables whose objects it changes in place.
    assigned_attributes: frozenset[str] = frozenset()  # A constructor's and a setter's apart.
    mutated_attributes: frozenset[str] = frozenset()


def of_code(code: CodeType, module_globals: dict[str, Any]) -> Syntax | None:
    """A function's syntax, or None if its source is not to be had."""
    linecache.checkcache(code.co_filename)
    return _of_code(code, "".join(linecache.getlines(code.co_filename, module_globals)))


def of_bytecode(code: CodeType) -> Syntax:
    """For a function without source. Python's version changes it."""
    inner = [of_bytecode(part) for part in code.co_consts if inspect.iscode(part)]
    constants = [part for part in code.co_consts if not inspect.iscode(part)]
    # A set's order differs in each process.
    texts = [
        sorted(map(ascii, each)) if isinstance(each, frozenset) else each for each in constants
    ]
    instructions = dis.get_instructions(code)
    imports = [op.argval for op in instructions if op.opname == "IMPORT_NAME"]
    names = sorted(_free_names(code))
    return Syntax(
        text=ascii([code.co_code, code.co_names, texts, [part.text for part in inner]]),
        names=tuple(names),
        attributes=tuple(sorted({*code.co_names}.union(*(part.attributes for part in inner)))),
        imports=tuple(sorted({*imports}.union(*(part.imports for part in inner)))),
        strings=tuple(each for each in constants if isinstance(each, str)),
        used_whole=frozenset(names),
    )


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
    declared = (node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal))
    assigned = {name for node in declared for name in node.names} & {
        node.id
        for node in nodes
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
    }
    changed_in_place = [
        node.value
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Subscript)
        and (isinstance(node.ctx, ast.Store) or getattr(node, "attr", None) in _MUTATORS)
    ]
    inner = [node for node in changed_in_place if not isinstance(node, ast.Name)]
    is_constructor = getattr(root, "name", None) in ("__init__", "__post_init__")
    taken_apart = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    whole = [node for node in nodes if node not in taken_apart]
    texts = [
        node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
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
        names=tuple(sorted(used)),
        attributes=tuple(sorted({node.attr for node in nodes if isinstance(node, ast.Attribute)})),
        imports=tuple(sorted(imports)),
        strings=tuple(
            str(node.value)
            for node in sorted(texts, key=lambda node: (node.lineno, node.col_offset))
        ),
        used_whole=frozenset(filter(None, map(_name_of, whole))),
        assigned=frozenset(assigned),
        mutated=frozenset(node.id for node in changed_in_place if isinstance(node, ast.Name)),
        assigned_attributes=frozenset(() if is_constructor else _assigned_attributes(nodes)),
        mutated_attributes=frozenset(() if is_constructor else filter(None, map(_name_of, inner))),
    )


def _name_of(node: ast.AST) -> str | None:
    """The last name in `a`, `a.b` or `a.b[c]`."""
    if isinstance(node, ast.Subscript):
        return _name_of(node.value)
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)


def _assigned_attributes(nodes: list[ast.AST]) -> list[str]:
    """Not those that only get an argument's value, which are settings."""
    arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
    copies = (node for node in nodes if isinstance(node, ast.Assign))
    settings = {node.targets[0] for node in copies if getattr(node.value, "id", "") in arguments}
    return [
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node not in settings
    ]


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
    """Like `ast.dump`, without docstrings, annotations, and new Pythons' empty fields."""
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
