"""The Responses API's kinds of tool, as the plain functions that a model knows; and their calls, both ways."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic import Field

from kvstore_client.api.bodies import Fields, Many, validate
from kvstore_client.api.errors import invalid, warn_ignored
from kvstore_client.api.reply import Block, Json, to_json
from kvstore_client.chat.request import Tool, ToolCall

_DEFAULT_NAMESPACE = "functions"
_TEXT = {"type": "string"}


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


_BUILT_IN = {
    "shell": Tool("shell", "Run shell commands.", _object(["commands"], commands={"type": "array", "items": _TEXT})),
    "apply_patch": Tool(
        "apply_patch",
        "Create, update or delete one file. The diff is in the V4A format.",
        _object(
            ["type", "path"],
            type=_TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
    ),
}
CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
    "shell": "shell_call",
    "apply_patch": "apply_patch_call",
}
"""The type of a call's item, by the type of its tool."""
_ARGUMENT_FIELDS = {"tool_search_call": "arguments", "shell_call": "action", "apply_patch_call": "operation"}


class _Grammar(Fields):
    syntax: str = ""
    definition: str | None = None


class ToolSpec(Fields):
    """Holds a tool as a request describes it."""

    type: str = "function"
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False
    execution: str | None = None
    format: _Grammar = _Grammar()
    function: dict[str, Any] | None = None
    """mlx-vlm also takes a tool in the shape of chat completions."""
    tools: list["ToolSpec"] = Field(default_factory=list, fail_fast=True)


ToolSpecs = Many[ToolSpec]


class Declared(NamedTuple):
    """Pairs the function that the model sees with the tool that the client knows."""

    tool: Tool
    type: str
    namespace: str | None
    name: str


def flat_name(namespace: str | None, name: str) -> str:
    """Returns a tool's name for the model. Several models' formats have no room for a dot."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None


def _as_function(spec: ToolSpec) -> Tool | None:
    if spec.type in ("function", "custom") and not spec.name:
        raise invalid("a tool needs a name")
    match spec.type:
        case "function":
            return Tool(spec.name, spec.description, spec.parameters, is_strict=spec.strict)
        case "custom":
            grammar = spec.format
            rule = grammar.definition and f"The input follows this {grammar.syntax} grammar:\n{grammar.definition}"
            return Tool(spec.name, _paragraphs(spec.description, rule), _object(["input"], input=_TEXT))
        case "tool_search" if spec.execution == "client":
            return Tool("tool_search", spec.description, spec.parameters)
    return _BUILT_IN.get(spec.type)


def declare(specs: Iterable[ToolSpec], namespace: ToolSpec | None = None) -> Iterator[Declared]:
    """Yields the tools that can be served, with those of namespaces in their places."""
    # Only its first tool repeats what a namespace says of itself, which can be long.
    preface, space = (namespace.description, namespace.name) if namespace else (None, None)
    for spec in specs:
        if spec.function:
            spec = validate(ToolSpec, spec.function)
        if spec.type == "namespace":
            yield from declare(spec.tools, spec)
        elif tool := _as_function(spec):
            name, description = flat_name(space, tool.name), _paragraphs(preface, tool.description)
            seen = dataclasses.replace(tool, name=name, description=description, is_deferred=spec.defer_loading)
            yield Declared(seen, spec.type, space, tool.name)
            preface = None
        else:
            warn_ignored("tool type", spec.type)


def with_deferral(declared: Declared, is_deferred: bool) -> Declared:
    """Returns the tool, deferred or not."""
    return declared._replace(tool=dataclasses.replace(declared.tool, is_deferred=is_deferred))


def index_tools(tools: Iterable[Declared]) -> dict[str, Declared]:
    """Returns the tools by the model's names for them. One that is declared again keeps its place in the prompt."""
    by_name: dict[str, Declared] = {}
    for declared in tools:
        name = declared.tool.name
        first = by_name.get(name, declared)
        if first.name != declared.name:
            raise invalid(f"two tools would both be named {name}; rename one, or its namespace")
        by_name[name] = with_deferral(declared, first.tool.is_deferred)
    return by_name


class _Call(Fields):
    id: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = "{}"
    input: str = ""
    action: dict[str, Any] = Field(default_factory=dict)
    operation: dict[str, Any] = Field(default_factory=dict)


def to_call(item_type: str, fields: Json) -> ToolCall:
    """Returns the call that an item of the input holds."""
    call = validate(_Call, fields)
    if item_type in _ARGUMENT_FIELDS:
        name, arguments = item_type.removesuffix("_call"), getattr(call, _ARGUMENT_FIELDS[item_type])
    elif call.name:
        name = flat_name(call.namespace, call.name)
        arguments = {"input": call.input} if item_type == "custom_tool_call" else call.arguments
    else:
        raise invalid(f"a {item_type} needs a name")
    return ToolCall(call.call_id or call.id, name, arguments if isinstance(arguments, str) else to_json(arguments))


def call_fields(block: Block, declared: Declared | None) -> Json:
    """Returns the fields of the item for a call, so far as the model has made it. It may have made up the tool."""
    if declared is None:
        return {"type": "function_call", "name": block.name, "arguments": block.text}
    fields: Json = {"type": CALL_TYPES[declared.type]}
    if fields["type"] in _ARGUMENT_FIELDS:
        fields[_ARGUMENT_FIELDS[fields["type"]]] = block.arguments
        return fields | ({"execution": "client"} if declared.type == "tool_search" else {})
    fields |= {"name": declared.name} | ({"namespace": declared.namespace} if declared.namespace else {})
    if declared.type == "function":
        return fields | {"arguments": block.text}
    text = block.arguments.get("input")
    return fields | {"input": text if isinstance(text, str) else block.text}
