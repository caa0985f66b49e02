"""What a function's code says: its digest, the names that it uses, and what it assigns.

It imports only the standard library, so that it can be tried on each version of Python.
"""

import ast
import dis
import functools
import hashlib
import os
import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_UNCOUNTED_FIELDS = frozenset({"annotation", "returns", "type_comment", "type_params", "ctx", "kind"})
_MUTATORS = frozenset({"append", "clear", "extend", "move_to_end", "pop", "popitem", "setdefault"})
_LOADS_OF_GLOBALS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]


def _is_prose(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _canonical(node: Any) -> str:
    """Writes a syntax tree without docstrings, annotations and empty fields, in which versions of Python differ."""
    if isinstance(node, list):
        return f"[{','.join([_canonical(each) for each in node if not _is_prose(each)])}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return f"f{_canonical([each for each in node.values if getattr(each, 'value', None) != ''])}"
    fields = ((name, getattr(node, name, None)) for name in node._fields if name not in _UNCOUNTED_FIELDS)
    return f"{type(node).__name__}({','.join([f'{n}={_canonical(v)}' for n, v in fields if v not in (None, [])])})"


def digest_of(nodes: Iterable[ast.AST]) -> str:
    """Returns a hash of some syntax. Comments, layout and the version of Python do not count."""
    return hashlib.sha256(_canonical(list(nodes)).encode()).hexdigest()


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            yield from _with_nested(value)


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yields the statements of one scope, with those under `if`, `try` and the like."""
    for node in body:
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            for field in ("body", "orelse", "handlers", "finalbody", "cases"):
                yield from _statements(getattr(node, field, ()))


def _names_bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        return [node.name]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    targets = getattr(node, "targets", None) or [getattr(node, "target", ast.Pass())]
    return [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]


class SourceFile:
    """Holds a file's syntax tree, and the code that the file compiles to."""

    def __init__(self, path: str) -> None:
        text = Path(path).read_bytes()
        self._tree = ast.parse(text, path)
        self._compiled: dict[int, list[types.CodeType]] = defaultdict(list)
        for code in _with_nested(compile(text, path, "exec", dont_inherit=True)):
            self._compiled[code.co_firstlineno].append(code)

    def definition_of(self, code: types.CodeType) -> tuple[list[ast.AST], int] | None:
        """Returns the syntax of the functions that start on this one's line, and which of them it is.

        Returns None unless the file compiles to just that code. It may have been replaced since it was imported.
        """
        line = code.co_firstlineno
        if code not in self._compiled[line]:
            return None
        found: list[ast.AST] = []
        pending: list[ast.AST] = list(self._tree.body)
        while pending:
            node = pending.pop()
            first = min(getattr(each, "lineno", 0) for each in (node, *getattr(node, "decorator_list", ())))
            if first == line and isinstance(node, (*_FUNCTIONS, ast.Lambda)):
                found.append(node)
            if first <= line <= getattr(node, "end_lineno", line):
                pending += ast.iter_child_nodes(node)
        peers = [each for each in self._compiled[line] if each.co_name == code.co_name]
        return (found, peers.index(code)) if found else None

    def statements_binding(self, name: str, within: str = "") -> list[ast.AST]:
        """Returns the statements that give a name its value, in the module or in the class of that qualified name."""
        body = list(_statements(self._tree.body))
        for scope in filter(None, within.split(".")):
            owners = (node for node in body if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) and node.name == scope)
            body = body if scope == "<locals>" else [each for owner in owners for each in _statements(owner.body)]
        return [node for node in body if name in _names_bound_by(node)]


@functools.lru_cache(maxsize=64)
def _source_file(path: str, stamp: tuple[int, ...]) -> SourceFile:
    return SourceFile(path)


def source_file(path: str | None) -> SourceFile | None:
    """Returns a file as it is now, or None if there is no such Python source."""
    try:
        stat = os.stat(path or "")
        return _source_file(str(path), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    except (OSError, SyntaxError, ValueError):
        return None


def _constant(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return bytecode_digest(value)
    if isinstance(value, frozenset):  # Its order differs from run to run.
        return repr(sorted(map(repr, value)))
    return repr(value)


def bytecode_digest(code: types.CodeType) -> str:
    """Returns a hash of the code's instructions and their constants. Stored ids depend on its exact form."""
    parts = [code.co_code, code.co_names, code.co_varnames, [_constant(value) for value in code.co_consts]]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    for value in constants:
        if isinstance(value, tuple | frozenset):
            yield from _strings(value)
        elif isinstance(value, str) and value.replace(".", "").isidentifier():
            yield value


class Import(NamedTuple):
    """Describes an import statement within a function."""

    module: str
    level: int
    names: tuple[str, ...]


def _imports(code: types.CodeType) -> Iterator[Import]:
    if _IMPORT_NAME in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME:
                yield Import(step.argval, level.argval, names.argval or ())


class Write(NamedTuple):
    """Describes an assignment to a variable or an attribute, or a change to the container in one."""

    owner: str | None
    """The variable that has the attribute, such as "self"; empty for any other expression; None for no attribute."""
    name: str
    is_literal: bool


def _written(target: ast.AST, is_literal: bool = False) -> Iterator[Write]:
    if isinstance(target, ast.Name):
        yield Write(None, target.id, is_literal)
    elif isinstance(target, ast.Attribute):
        yield Write(getattr(target.value, "id", ""), target.attr, is_literal)
    elif isinstance(target, ast.Subscript):
        yield from _written(target.value)
    for each in getattr(target, "elts", ()):
        yield from _written(each)


def _writes(node: ast.AST) -> Iterator[Write]:
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
        is_literal = not any(isinstance(each, ast.Name) for each in ast.walk(node.value))
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from _written(target, is_literal)
    elif isinstance(node, ast.Call):
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if called in _MUTATORS and isinstance(node.func, ast.Attribute):
            yield from _written(node.func.value)
        elif called in ("setattr", "__setattr__") and len(node.args) == 3 and isinstance(node.args[1], ast.Constant):
            yield Write(getattr(node.args[0], "id", ""), str(node.args[1].value), False)


@dataclass(frozen=True, eq=False)
class Code:
    """Describes one function, with those nested in it."""

    digest: str
    names: frozenset[str]
    """Of globals and attributes, on every branch."""
    strings: frozenset[str]
    """The constants that could be names too."""
    imports: tuple[Import, ...]
    writes: frozenset[Write] = frozenset()
    builds_names: bool = False
    """It may put the name of an attribute together from its strings."""


def _builds_a_name(node: ast.AST) -> bool:
    is_getattr = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "getattr"
    return is_getattr and not any(isinstance(each, ast.Constant) for each in getattr(node, "args", ())[1:2])


@functools.lru_cache(maxsize=8192)
def _read(code: types.CodeType, path: str) -> Code:
    nested = list(_with_nested(code))
    names = frozenset(name for each in nested for name in each.co_names)
    strings = frozenset(string for each in nested for string in _strings(each.co_consts))
    imports = tuple(found for each in nested for found in _imports(each))
    file = source_file(path)
    if not (definition := file and file.definition_of(code)):
        shapes = [(c.co_argcount, c.co_kwonlyargcount, c.co_flags, c.co_exceptiontable, c.co_freevars) for c in nested]
        digest = f"{sys.implementation.cache_tag} {bytecode_digest(code)} {shapes}"
        return Code(digest, names, strings, imports, builds_names="getattr" in names)
    syntax, place = definition
    nodes = [node for each in syntax for node in ast.walk(each)]
    own = {name for each in nested for name in (*each.co_varnames, *each.co_cellvars, *each.co_freevars)}
    writes = frozenset(w for node in nodes for w in _writes(node) if w.owner is not None or w.name not in own)
    return Code(f"{digest_of(syntax)} {place}", names, strings, imports, writes, any(map(_builds_a_name, nodes)))


def read(code: types.CodeType) -> Code:
    """Describes a function's code. Without its source, as in a REPL, the digest is that of its bytecode."""
    return _read(code, code.co_filename)  # Equal code from two files may have other decorators.


@functools.lru_cache(maxsize=4096)
def globals_read(code: types.CodeType) -> frozenset[str]:
    """Returns those of a function's names that are globals. This is slow, beside `read`."""
    steps = (step for each in _with_nested(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname in _LOADS_OF_GLOBALS)
