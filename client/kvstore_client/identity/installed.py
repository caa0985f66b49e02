"""Whether a model is as the installed engine would load it, in all that release 0.2.0.dev0's id did not cover."""

import ast
import copy
import enum
import functools
import importlib.util
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from kvstore_client.identity import source
from kvstore_client.identity.digest import Reading
from kvstore_client.identity.members import keeps_experts_on_disk, members_of
from kvstore_client.identity.packages import is_custom, is_followed, is_stock, is_unedited, package_of
from kvstore_client.identity.released import hides_private_members
from kvstore_client.identity.survey import IGNORED, PLAIN_TYPES, Place, Survey, name_of

_SYNONYMS = {"empty": "zeros", "empty_like": "zeros_like", "pow": "power"}
"""Names in MLX's core for functions that call themselves otherwise."""


def _is_defined_as(value: Any, module: str, qualified_name: str) -> bool:
    if isinstance(value, property):  # A class may replace only the setter that it inherits.
        return any(_is_defined_as(each, module, qualified_name) for each in (value.fget, value.fset) if each)
    inner: Any = value.func if isinstance(value, functools.cached_property) else value
    while isinstance(inner, mx.custom_function):
        inner = members_of(inner)["held"][0]
    inner = inspect.unwrap(inner) if not isinstance(inner, type) else inner
    if isinstance(inner, type):
        return (inner.__module__, inner.__qualname__) == (module, qualified_name)
    code, scope = getattr(inner, "__code__", None), getattr(inner, "__globals__", {})
    return code is not None and (scope.get("__name__"), code.co_qualname) == (module, qualified_name)


def _is_imported_as(value: Any, name: str, statement: ast.Import | ast.ImportFrom, module: Any) -> bool:
    alias = next(each for each in statement.names if (each.asname or each.name.partition(".")[0]) in (name, "*"))
    if isinstance(statement, ast.Import):
        return value is sys.modules.get(alias.name if alias.asname else name)
    origin = importlib.util.resolve_name("." * statement.level + (statement.module or ""), module.__package__)
    its_name = name if alias.name == "*" else alias.name
    if value is not getattr(sys.modules.get(origin), its_name, object()):
        return False
    return isinstance(value, types.ModuleType) or not is_stock(origin) or _is_bound_as_written(origin, None, its_name)


def _is_assigned_as(value: Any, statement: ast.AST, scope: dict[str, Any]) -> bool:
    """Works the assignment out again, unless that would make a new object, which could not be compared."""
    expression, targets = getattr(statement, "value", None), getattr(statement, "targets", [])
    if expression is None or any(not isinstance(target, ast.Name) for target in targets):
        return True
    makes_objects = any(isinstance(node, ast.Call | ast.Lambda) for node in ast.walk(expression))
    if makes_objects and (value is None or type(value) not in PLAIN_TYPES):
        return True
    value = value.value if isinstance(value, enum.Enum) else value
    return bool(eval(compile(ast.Expression(expression), "<installed>", "eval"), scope) == value)


def _is_bound_as_written(module_name: str, cls: type | None, name: str) -> bool:
    """Returns True if a name in a stock module or class stands for what its installed source gives it."""
    module = sys.modules[module_name]
    value, path = vars(cls or module)[name], getattr(module, "__file__", None) or ""
    if not path.endswith(".py"):  # MLX's compiled core.
        return getattr(value, "__name__", name) in (name, _SYNONYMS.get(name)) or isinstance(
            value, types.ModuleType | type
        )
    if not (is_unedited(package_of(module_name), path) and (file := source.source_file(path))):
        return False
    within = cls.__qualname__ if cls else ""
    for statement in file.statements_binding(name, within) or file.statements_binding("*", within):
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            is_so = _is_defined_as(value, module_name, f"{within}.{name}".lstrip("."))
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            is_so = _is_imported_as(value, name, statement, module)
        else:
            is_so = _is_assigned_as(value, statement, {**vars(module), **vars(cls or module)})
        if is_so:
            return True
    if cls and name == "__call__" and cls.__module__ == "mlx.nn.layers.activations":  # A decorator adds it.
        return bool(value.__code__.co_qualname.startswith("_make_activation_module."))
    return isinstance(value, types.ModuleType | types.MemberDescriptorType) or name in getattr(cls, "_fields", ())


def _modules_in(record: Any, survey: Survey, seen: set[int]) -> Iterator[str]:
    """Yields the module of each function and class in a record."""
    if type(record) is list:
        for item in record:
            yield from _modules_in(item, survey, seen)
    elif isinstance(record, type):
        yield record.__module__
    elif type(record) is tuple and record[0] not in seen:
        seen.add(record[0])
        cls, members = survey.objects[record[0]]
        yield str(members.get("module")) if cls is types.FunctionType and "code" in members else cls.__module__
        yield from _modules_in(list(members.values()), survey, seen)


def _patched_names(reading: Reading, counted: Collection[Place]) -> Iterator[str]:
    """Yields the names in stock code that are not as installed, and those in custom code that the release missed."""
    survey = reading.reach.survey
    for namespace in reading.reach.namespaces.values():
        for name, record in namespace.records.items():
            if is_stock(namespace.module):
                has_custom = any(map(is_custom, _modules_in(record, survey, set())))
                is_known = not has_custom and _is_bound_as_written(namespace.module, namespace.cls, name)
            else:
                value = namespace.members[name]
                is_stock_code = not any(map(is_custom, _modules_in(record, survey, set()))) and callable(value)
                is_by_name = isinstance(value, types.ModuleType) or is_stock_code
                is_known = is_followed(namespace.module) and ((namespace.id, name) in counted or is_by_name)
            if not is_known:
                yield f"{namespace.label}.{name}"


def _built_again(model: Any) -> Any:
    """Returns a model of the same configuration. Its weights stay lazy, and the caller's seed as it was."""
    key = copy.copy(mx.random.state[0])  # type: ignore[index]
    try:
        return type(model)(copy.deepcopy(model.config)).train(model.training)
    finally:
        mx.random.state[0][:] = key  # type: ignore[index]


def _is_private(owner: Any, key: Any) -> bool:
    return hides_private_members(owner) and str(key).startswith("_")


def _public_pairs(value: Any, twin: Any, found: dict[int, tuple[Any, Any]]) -> None:
    """Pairs each object that the release's id covered with the one in the same place of another model, or with None."""
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _public_pairs(item, twin[index] if isinstance(twin, list | tuple) and index < len(twin) else None, found)
    elif id(value) not in found and (isinstance(value, dict) or hides_private_members(value)):
        found[id(value)] = value, twin
        theirs = members_of(twin) if type(twin) is type(value) else {}
        for key, member in members_of(value).items():
            if not _is_private(value, key):
                _public_pairs(member, theirs.get(key), found)


def _changed_private_members(model: nn.Module, reading: Reading) -> Iterator[str]:
    """Yields the private members of mlx-vlm's objects that differ from those of a model that has just been built."""
    public: dict[int, tuple[Any, Any]] = {}
    _public_pairs(model, _built_again(model), public)
    survey, records = reading.new_survey(), []
    # A private member may refer to these, whose weights differ between the two.
    survey.pass_over(each for pair in public.values() for each in pair if isinstance(each, nn.Module))
    for value, twin in public.values():
        if keeps_experts_on_disk(getattr(value, "__dict__", {})):
            yield "its experts on disk"
        is_scratch, theirs = reading.scratch.test_for(type(value)), members_of(twin)
        for key, member in members_of(value).items():
            if _is_private(value, key) and key not in (*IGNORED, "_training") and not (is_scratch and is_scratch(key)):
                records.append((key, survey.record(member), survey.record(theirs.get(key))))
    survey.finish()
    yield from (key for key, ours, theirs in records if survey.digest(ours, name_of) != survey.digest(theirs, name_of))


def first_difference(model: nn.Module, reading: Reading, counted: Collection[Place]) -> str | None:
    """Returns something about a model that is not as installed and that the release's id hides, or None."""
    try:
        if name := next(itertools.chain(reading.doubts, _patched_names(reading, counted)), None):
            return name
        if hides_private_members(model) or hides_private_members(getattr(model, "language_model", None)):
            return next(_changed_private_members(model, reading), None)
    except Exception as error:  # This runs a model's constructor, and reads whatever has been patched in.
        return f"a part that could not be checked ({error!r})"
    return None
