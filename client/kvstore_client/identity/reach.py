"""All the code that a model's forward pass runs or can reach, on any branch.

It is found without running anything. A function reaches the globals that it names. It also reaches each method of a
reached class, and each member of a reached module, that has a name which any reached code uses.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import importlib.util
import os
import types
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import mlx.core as mx

from kvstore_client.identity import source
from kvstore_client.identity.members import is_kernel, is_opaque
from kvstore_client.identity.packages import hash_of_file, is_custom, is_followed, is_stock, package_of, version_behind
from kvstore_client.identity.scratch import Scratch
from kvstore_client.identity.survey import Place, Survey, name_of

_COMPILED_CORE = "mlx.core"
_RUNS_UNKNOWN_CODE = frozenset({"exec", "__import__", "import_module"})
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_NEVER_COMPUTES = frozenset(["__repr__", "__str__", "__init_subclass__", "__class_getitem__", "__annotate_func__"])
_OF_A_DATACLASS = frozenset(
    [
        "__init__",
        "__new__",
        "__eq__",
        "__hash__",
        "__lt__",
        "__le__",
        "__gt__",
        "__ge__",
        "__setattr__",
        "__delattr__",
        "__replace__",
    ]
)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_generated(cls: type, name: str) -> bool:
    """Returns True for what Python adds to a dataclass, a named tuple or an enum. Its versions differ in that."""
    may_be = (dataclasses.is_dataclass(cls) and name in _OF_A_DATACLASS) or issubclass(cls, tuple | enum.Enum)
    if not (may_be and name.startswith("_")):
        return False
    code, scope = (getattr(getattr(cls, name, None), each, None) for each in ("__code__", "__globals__"))
    return not (code and scope and is_followed(scope.get("__name__"))) or code.co_filename.startswith("<")


def _is_the_librarys_own(library: str, name: str, value: Any) -> bool:
    """Returns True for a member that its library's version stands for. A patch is not one."""
    if library.startswith(_COMPILED_CORE):
        native = value.fget if isinstance(value, property) else value
        is_native = type(native).__module__ == "nanobind" or isinstance(native, types.WrapperDescriptorType)
        return is_native and getattr(native, "__name__", None) in (name, "")
    if is_followed(library):
        return False
    scope = getattr(value, "__globals__", None)
    module = scope.get("__name__") if isinstance(scope, dict) else getattr(value, "__module__", "builtins")
    return not (isinstance(value, functools.partial) or (callable(value) and module and is_followed(module)))


class Namespace:
    """Holds a module's globals, a class's members or the environment, and the records of those that are reached."""

    def __init__(self, label: str, members: Mapping[str, Any], cls: type | None = None) -> None:
        self.label, self.members, self.cls = label, members, cls
        self.id = id(cls or members)
        self.module: str = cls.__module__ if cls else members.get("__name__", "")
        self.wanted: set[str] = set()
        """The names that count here, whether or not they are defined."""
        self.is_open = False
        """Code has the module or the class itself, and so any name that is used anywhere counts."""
        self.seen: set[str] = set()
        self.records: dict[str, Any] = {}


class Reach:
    """Finds the code behind some values, and records it in a survey.

    `names` are those by which a caller enters, such as `make_cache`.
    """

    def __init__(
        self, survey: Survey, skipped: Collection[Place], scratch: Scratch, names: Iterable[str], found: Scratch
    ) -> None:
        self.survey, self._skipped, self._scratch, self._found = survey, skipped, scratch, found
        self.names = set(names)
        self.namespaces: dict[int, Namespace] = {}
        self.codes: list[types.CodeType] = []
        self.versions: dict[str, str] = {}
        """Of the code that is compiled or not followed, by package."""
        self.kernels: dict[Place, list[Any]] = {}
        """The Metal kernels in globals. Each counts by the statement that makes it."""
        self.is_incomplete = False
        """There is code that cannot be followed."""
        self._fragments: set[str] = set()
        self._strings: set[str] = set()
        self._labels: Counter[str] = Counter()
        self._num_taken = 0
        self._explained: set[int] = set()
        self._constructed: dict[type, Any] = {}
        """The classes whose constructors count; for a dataclass, with the record of its fields."""

    def label(self, code: Any) -> str:
        """Returns the name of a class, a module or a native function. Two classes of one name get two labels."""
        namespace = self.namespaces.get(id(code))
        return namespace.label if namespace else name_of(code)

    def follow(self, entries: Iterable[tuple[Mapping[str, Any], Iterable[str]]]) -> None:
        """Records all the code that can be reached from what the survey has met, and from these modules' globals."""
        for members, names in entries:
            self._globals(members).wanted.update(names)
        self._note_version(_COMPILED_CORE)
        self._open_class(mx.array)
        has_grown = True
        while has_grown:
            size = self._size()
            self._take_new()
            if environment := self.namespaces.get(id(os.environ)):  # A helper may be handed a variable's name.
                environment.wanted.update(filter(str.isupper, self._strings))
            for namespace in list(self.namespaces.values()):
                for name in sorted(self._due(namespace) - namespace.seen):
                    self._record(namespace, name)
            has_grown = self._size() != size

    def _size(self) -> tuple[int, ...]:
        wanted = sum(len(each.wanted) for each in self.namespaces.values())
        return self._num_taken, len(self.survey.met), len(self.names), len(self._strings), len(self.namespaces), wanted

    # ---- What the survey has met ----

    def _take_new(self) -> None:
        while self._num_taken < len(self.survey.met):
            value = self.survey.met[self._num_taken]
            self._num_taken += 1
            if isinstance(value, type):
                self._open_class(value, is_constructed=True)
            elif isinstance(value, types.ModuleType):
                self._globals(vars(value)).is_open = True
                if not is_followed(value.__name__):
                    self._note_version(value.__name__)
            elif id(value) not in self.survey.objects:
                self._note_version(getattr(value, "__module__", None) or type(value).__module__)
            elif isinstance(value, types.FunctionType):
                self._take_function(value)
            else:
                self._take_instance(value)

    def _take_instance(self, value: Any) -> None:
        self._open_class(type(value))
        self._take_strings([each for each in self.survey.objects[id(value)][1].values() if type(each) is str])
        if is_opaque(value) and id(value) not in self._explained:
            self.is_incomplete = True

    def _take_strings(self, strings: Collection[str]) -> None:
        """Each may name a method, an activation or an environment variable."""
        self.names.update(strings)
        self._strings.update(strings)

    def _note_version(self, module: str) -> None:
        if version := version_behind(module):
            self.versions[module if is_custom(module) else package_of(module)] = version

    def _namespace(self, name: str, members: Mapping[str, Any], cls: type | None = None) -> Namespace:
        if id(cls or members) not in self.namespaces:
            self._labels[name] += 1
            label = name if self._labels[name] == 1 else f"{name}#{self._labels[name]}"
            self.namespaces[id(cls or members)] = Namespace(label, members, cls)
        return self.namespaces[id(cls or members)]

    def _globals(self, members: Mapping[str, Any]) -> Namespace:
        return self._namespace(str(members.get("__name__")), members)

    def _open_class(self, cls: type, is_constructed: bool = False) -> None:
        """Reaches a class and its bases. What a constructor did to the model is in the survey, so it may not count."""
        if id(cls) in self.namespaces and (cls in self._constructed or not is_constructed):
            return
        if not is_followed(cls.__module__):
            self._note_version(cls.__module__)
            return
        namespace = self._namespace(name_of(cls), vars(cls), cls)
        namespace.is_open = True
        if is_constructed or is_custom(cls.__module__) or self._scratch.is_computed_in_init(cls):
            fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
            self._constructed[cls] = self.survey.record([(f.name, f.default, f.default_factory) for f in fields])
        for base in cls.__bases__:
            self._open_class(base, cls in self._constructed)

    def _take_function(self, function: types.FunctionType) -> None:
        if not is_followed(module := function.__globals__.get("__name__")):
            self._note_version(str(module))
            return
        code, namespace = source.read(function.__code__), self._globals(function.__globals__)
        self.codes.append(function.__code__)
        self._found.note(function)
        self.names |= code.names
        self._take_strings([part for string in code.strings for part in string.split(".")])
        # A script's globals are often called `cache` or `keys`, as attributes are, and change all the time.
        namespace.wanted |= code.names if is_stock(module) else source.globals_read(function.__code__)
        if "globals" in code.names:
            namespace.is_open = True
            namespace.wanted |= {name for name, value in list(namespace.members.items()) if isinstance(value, type)}
        if code.builds_names:
            self._fragments |= {string for string in code.strings if string.startswith("_") or string.endswith("_")}
        if code.names & {"environ", "getenv"}:
            self._namespace("os.environ", os.environ).wanted |= code.strings
        self.is_incomplete |= bool(code.names & _RUNS_UNKNOWN_CODE)
        for each in code.imports:
            self._import(each, function.__globals__)

    def _import(self, statement: source.Import, scope: Mapping[str, Any]) -> None:
        """Imports now what the function would import when it gets there."""
        try:
            name = importlib.util.resolve_name("." * statement.level + statement.module, scope.get("__package__"))
            # Stock code imports its optional dependencies in this way, and some of those take seconds.
            if is_stock(name) or (is_followed(name) and not is_stock(scope.get("__name__"))):
                module = __import__(name, fromlist=statement.names or ("__name__",))
                namespace = self._globals(vars(module))
                namespace.wanted.update(statement.names)
                namespace.is_open |= not statement.names
        except Exception:  # A module may raise anything. It would raise for the model too.
            return

    # ---- Members ----

    def _due(self, namespace: Namespace) -> set[str]:
        """Returns the members of a namespace that count, by what has been reached so far."""
        members, cls = set(namespace.members), namespace.cls
        due = namespace.wanted & members
        if namespace.is_open:
            due |= self.names & members
            due |= {name for fragment in self._fragments if fragment.strip("_") for name in members if fragment in name}
        if cls is None:
            return {name for name in due if not _is_dunder(name)}
        special = {name for name in members if _is_dunder(name) and callable(namespace.members[name])}
        special -= _NEVER_COMPUTES if cls in self._constructed else _NEVER_COMPUTES | _CONSTRUCTORS
        due = set(members) if is_custom(namespace.module) else due
        due = special | {name for name in due if not _is_dunder(name)}
        return {name for name in due - namespace.seen if not _is_generated(cls, name)}

    def leaves_out(self, namespace: Namespace, name: str) -> bool:
        """Returns True for a member that changes as the model runs."""
        return (namespace.id, name) in self._skipped or (namespace.id, name) in self._scratch.globals

    def _record(self, namespace: Namespace, name: str) -> None:
        namespace.seen.add(name)
        value, place = namespace.members[name], (namespace.id, name)
        if self.leaves_out(namespace, name):
            return
        if _is_the_librarys_own(namespace.module, name, value):
            return
        start = len(self.survey.met)
        record = namespace.records[name] = self.survey.record(value)
        if type(value) is str and namespace.members is not os.environ:
            self._take_strings([value])
        met = self.survey.met[start:]
        kernels = [each for each in met if is_kernel(each)]
        # Without Metal, a kernel's global is None. Its source counts all the same, as it would on a Mac.
        might_be_a_kernel = value is None and namespace.cls is None and is_stock(namespace.module)
        if (kernels or might_be_a_kernel) and (statements := self._origin(namespace, name)):
            namespace.records[name] = [record, statements]
            self.kernels[place] = kernels
            # The statements do not show where the kernel in a patch's closure came from.
            if not any(
                type(each) is types.FunctionType and is_custom(each.__globals__.get("__name__")) for each in met
            ):
                self._explained.update(map(id, kernels))

    def _origin(self, namespace: Namespace, name: str) -> str | None:
        """Reaches the statements that make a global, and returns their digest. None if there are none to be found."""
        file = None if namespace.cls else source.source_file(namespace.members.get("__file__"))
        statements = file.statements_binding(name) if file else []
        for statement in statements:
            if isinstance(statement, ast.ImportFrom):
                names = tuple(alias.name for alias in statement.names if name in (alias.asname, alias.name))
                self._import(source.Import(statement.module or "", statement.level, names), namespace.members)
            else:
                nodes = list(ast.walk(statement))
                namespace.wanted |= {node.id for node in nodes if isinstance(node, ast.Name)}
                self.names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        return source.digest_of(statements) if statements else None

    def digests(self) -> dict[str, str]:
        """Returns a digest of each function, class and value that was reached, by its full name."""
        digests = {f"the version of {package}": version for package, version in self.versions.items()}
        for namespace in self.namespaces.values():
            for name, record in namespace.records.items():
                digests[f"{namespace.label}.{name}"] = self.survey.digest(record, self.label)
            if cls := namespace.cls:
                shape = [*cls.__bases__, *getattr(cls, "_fields", ()), self._constructed.get(cls)]
                digests[namespace.label] = self.survey.digest(shape, self.label)
            elif self.is_incomplete and is_custom(namespace.module):  # No engine's version stands for this code.
                digests[f"the file of {namespace.label}"] = hash_of_file(namespace.members.get("__file__"))
        return digests
