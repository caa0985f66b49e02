"""Writes llguidance's Lark grammars for a reply that must follow a schema or call certain tools."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from kvstore.wire.errors import InvalidInput
from kvstore_client.chat.arguments import GEMMA_QUOTE
from kvstore_client.chat.formats import HARMONY, ReplyFormat, Section
from kvstore_client.chat.json_values import levels
from kvstore_client.chat.request import ChatRequest, Tool, ToolChoice
from kvstore_client.chat.tools import ordered, properties_of, required_names, sole_type

WHOLE_CALL_FORMATS = frozenset({"qwen3_coder", "gemma4", "json_tools", HARMONY})
"""In any other, a grammar ends with the first tool's name, and leaves the rest to the model."""

Pieces = Callable[[str], list[str | int]]
"""Splits a mark into text and the ids of special tokens, which no text in a grammar matches."""

# With free whitespace, a model that would rather write something else writes blanks until its limit.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?", "coerce_one_of": True}
_GEMMA_SCALARS = {
    "integer": "/-?(0|[1-9][0-9]{0,18})/",
    "number": r"/-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?/",
    "boolean": '("true" | "false")',
    "null": '"null"',
}
_DEEPEST_GEMMA_SCHEMA = 8
MAX_REFERENCE_LEVELS = 2000


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def _check_references(schema: Any) -> None:
    """Refuses references that could lead so deep that llguidance overflows its stack, which would end the server.

    A path follows each reference at most once, so the sum of the levels at which they stand bounds its length.
    """
    deepest: dict[str, int] = {}
    for depth, level in enumerate(levels(schema), 1):
        deepest |= {str(each["$ref"]): depth for each in level if isinstance(each, dict) and "$ref" in each}
    if sum(deepest.values()) > MAX_REFERENCE_LEVELS:
        raise InvalidInput(f"the schema's references are more than {MAX_REFERENCE_LEVELS:,} levels deep in all")


def _json(schema: Any, is_lenient: bool) -> str:
    """A tool's schema was written to inform, so keywords that cannot be enforced are passed over in it."""
    _check_references(schema)
    options = _JSON_OPTIONS | {"lenient": is_lenient}
    return "%json " + json.dumps((schema if isinstance(schema, dict) else {}) | {"x-guidance": options})


def _definitions(tool: Tool) -> dict[str, Any]:
    return {key: value for key, value in (tool.parameters or {}).items() if key in ("$defs", "definitions")}


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    return {"type": "object", **ordered(tool.parameters or {"additionalProperties": False})}


def callable_tools(request: ChatRequest) -> list[Tool]:
    """Returns the tools that the reply may call."""
    names, allowed = {tool.name for tool in request.tools}, request.allowed_tools
    if unknown := [name for name in allowed or () if name not in names]:
        raise InvalidInput(f"tool_choice names {unknown[0]}, which is not among the tools")
    if request.tool_choice is ToolChoice.NONE:
        return []
    if allowed is not None:
        return [tool for tool in request.tools if tool.name in allowed]
    referred = {getattr(part, "name", None) for message in request.messages for part in message.content}
    return [tool for tool in request.tools if not tool.is_deferred or tool.name in referred]


class Grammar:
    """Builds the grammar of one reply: free reasoning, and then whatever the request allows."""

    def __init__(self, request: ChatRequest, form: ReplyFormat, pieces: Pieces) -> None:
        self._request, self._form, self._pieces = request, form, pieces
        self._tools = callable_tools(request) if form.calls else []
        self._is_required = request.tool_choice is ToolChoice.REQUIRED
        self._rules: dict[str, tuple[str, str]] = {}
        """The name and the options of each rule, by its body."""
        self._definitions: dict[tuple[str, str, int], str] = {}

    def lark(self) -> str:
        """Returns the grammar's text."""
        form = self._form
        start = self._harmony() if form.is_harmony else f"{self._reasoning()} {self._body()}"
        # Spelled out in ordinary tokens, a mark would still be read as one.
        marks = ["<|end|>", "<|start|>"] if form.is_harmony else [form.reasoning[1]] if form.reasoning else []
        marks += [form.calls.start] if form.calls and form.calls.start else []
        text = f"ANY & ~(ANY {_either([_quoted(mark) for mark in marks])} ANY)" if marks else "ANY"
        rules = [f"{name}{options}: {body}" for body, (name, options) in self._rules.items()]
        return "\n".join([f"start: {start}", *rules, "ANY: /(?s:.*)/", f"TEXT: {text}", r"GAP: /\n{1,2}/"])

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault(body, (f"rule_{len(self._rules)}", options))[0]

    def _mark(self, text: str) -> str:
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else _quoted(piece) for piece in self._pieces(text))

    def _text_until(self, mark: str, text: str = "TEXT") -> str:
        if isinstance(self._pieces(mark)[0], int):
            return f"{text} {self._mark(mark)}"
        return self._rule(f"{text} {_quoted(mark)}", "[lazy]")

    def _answer(self) -> str:
        schema = self._request.response_schema
        if schema is None:
            return "TEXT"
        return self._rule(_json({"type": "object"} if schema == "json_object" else schema, is_lenient=False))

    def _reasoning(self) -> str:
        form = self._form
        if form.reasoning is None:
            return ""
        rest = f"{self._text_until(form.reasoning[1])} GAP?"
        if form.first is Section.REASONING:
            return rest
        may_reason = form.may_open_reasoning and self._request.thinking.is_enabled is not False
        return f"({self._mark(form.reasoning[0])} {rest})?" if may_reason else ""

    def _body(self) -> str:
        request, calls = self._request, self._form.calls
        if not (calls and self._tools):
            return self._answer()
        start, call = self._mark(calls.start), self._rule(_either([self._call(tool) for tool in self._tools]))
        is_forced = self._is_required and len(request.allowed_tools or ()) == 1
        if request.parallel_tool_calls and not is_forced and calls.name in WHOLE_CALL_FORMATS:
            call += f" (GAP? {start} {call})*"
        if self._is_required:
            return f"{start} {call}"
        opening = start if request.response_schema is not None else self._text_until(calls.start)
        return _either([self._answer(), f"{opening} {call}"])

    def _harmony(self) -> str:
        mark = self._mark
        if self._form.first is Section.TEXT and not self._is_required:
            return self._answer()
        next_message = mark("<|end|><|start|>assistant")
        as_json = f'(" json" | " "? {mark("<|constrain|>json")})? {mark("<|message|>")}'
        endings = [] if self._is_required else [f"{mark('<|channel|>final')} {as_json} {self._answer()}"]
        for tool in self._tools:
            recipient, channel = _quoted(f" to=functions.{tool.name}"), mark("<|channel|>commentary")
            arguments = self._rule(_json(_arguments_schema(tool), is_lenient=True))
            endings.append(f"({recipient} {channel} | {channel} {recipient}) {as_json} {arguments}")
        if self._form.first is Section.TEXT:
            return f"{next_message} {_either(endings)}"
        return f"({mark('<|channel|>analysis<|message|>')} TEXT {next_message})? {_either(endings)}"

    def _call(self, tool: Tool) -> str:
        """Returns what follows the mark that starts a call."""
        calls = self._form.calls
        assert calls
        if calls.name == "qwen3_coder":
            header, end = _quoted(f"\n<function={tool.name}>\n"), self._mark(f"</function>\n{calls.end}")
            return f"{header} {self._xml_parameters(tool)} {end}"
        if calls.name == "gemma4":
            arguments = self._gemma_object(_arguments_schema(tool), tool, 0)
            return f"{_quoted(f'call:{tool.name}')} {arguments} {self._mark(calls.end)}"
        if calls.name == "json_tools":
            header = _quoted(f'\n{{"name": {_quoted(tool.name)}, "arguments": ')
            end = self._mark("}\n" + calls.end)
            return f"{header} {self._rule(_json(_arguments_schema(tool), is_lenient=True))} {end}"
        if calls.around_name is None:
            raise InvalidInput("tool_choice cannot be enforced in this model's format for calls")
        return self._mark(tool.name.join(calls.around_name))

    def _xml_parameters(self, tool: Tool) -> str:
        required, parameters, end = required_names(tool.parameters or {}), [], "\n</parameter>\n"
        for name, schema in properties_of(tool.parameters).items():
            kind, schema = sole_type(schema), schema if isinstance(schema, dict) else {}
            choices = schema.get("enum")
            if choices and isinstance(choices, list) and all(isinstance(each, str) for each in choices):
                value = _either([self._mark(each + end) for each in choices])
            elif kind == "boolean":  # Some of Qwen's templates write them as Python does.
                value = f'("true" | "false" | "True" | "False") {self._mark(end)}'
            elif kind == "string" or (kind is None and "$ref" not in schema):
                value = f'{self._text_until("</parameter>", "ANY")} "\\n"'
            else:
                value = f"{self._rule(_json(ordered(schema) | _definitions(tool), is_lenient=True))} {self._mark(end)}"
            header = self._mark(f"<parameter={name}>\n")
            parameters.append(f"({header} {value}){'' if name in required else '?'}")
        return " ".join(parameters)

    def _gemma_object(self, schema: dict[str, Any], tool: Tool, depth: int) -> str:
        """Its keys are in the order in which the template writes them."""
        properties, required = properties_of(schema), required_names(schema)
        # What may follow from each key on: if a pair has been written before it, and if none has.
        after_some = after_none = '"}"'
        for name in sorted(properties, key=str.lower, reverse=True):
            pair = f"{_quoted(name + ':')} {self._gemma_value(properties[name], tool, depth + 1)} {after_some}"
            after_some, after_none = (
                self._rule(f'"," {pair}' + ("" if name in required else f" | {after_some}")),
                self._rule(pair + ("" if name in required else f" | {after_none}")),
            )
        return f'"{{" {after_none}'

    def _gemma_value(self, schema: Any, tool: Tool, depth: int) -> str:
        if not isinstance(schema, dict) or depth > _DEEPEST_GEMMA_SCHEMA:
            return self._any_gemma_value()
        if isinstance(reference := schema.get("$ref"), str):
            return self._gemma_definition(reference, tool, depth)
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices and isinstance(choices, list) and not any(isinstance(each, dict | list) for each in choices):
            texts = [
                GEMMA_QUOTE + each + GEMMA_QUOTE if isinstance(each, str) else json.dumps(each) for each in choices
            ]
            return _either([self._mark(text) for text in texts])
        kind, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            options = [schema | {"type": each} for each in kind]
        if options and isinstance(options, list):
            return _either([self._gemma_value(each, tool, depth + 1) for each in options])
        if kind == "string":
            return self._gemma_string()
        if kind == "array":
            item = self._rule(self._gemma_value(schema.get("items"), tool, depth + 1))
            return f'"[" ({item} ("," {item})*){"" if schema.get("minItems") else "?"} "]"'
        if properties_of(schema):
            return self._gemma_object(schema, tool, depth)
        return _GEMMA_SCALARS.get(str(kind)) or self._any_gemma_value(is_object=kind == "object")

    def _gemma_definition(self, reference: str, tool: Tool, depth: int) -> str:
        """Each is built once for a depth, since definitions may refer to one another many times over."""
        if (key := (tool.name, reference, depth)) not in self._definitions:
            group, _, name = reference.removeprefix("#/").partition("/")
            named = _definitions(tool).get(group)
            schema = named.get(name) if isinstance(named, dict) else None
            self._definitions[key] = self._rule(self._gemma_value(schema, tool, depth + 1))
        return self._definitions[key]

    def _gemma_string(self) -> str:
        return f"{self._mark(GEMMA_QUOTE)} {self._text_until(GEMMA_QUOTE, 'ANY')}"

    def _any_gemma_value(self, is_object: bool = False) -> str:
        pair = r"/[\w$.-]+:/ value"
        any_object = self._rule(f'"{{" ({pair} ("," {pair})*)? "}}"')
        options = [self._gemma_string(), *_GEMMA_SCALARS.values(), any_object, '"[" (value ("," value)*)? "]"']
        self._rules[_either(options)] = "value", ""
        return any_object if is_object else "value"
