"""Reads a reply's tool calls with the libraries' parsers, and streams their arguments."""

import json
from collections.abc import Callable
from typing import Any

from kvstore_client.chat.arguments import ArgumentStream, GemmaArguments, JsonArguments, XmlArguments, to_json
from kvstore_client.chat.events import CallArguments, CallStarted, Event
from kvstore_client.chat.formats import HARMONY, CallFormat
from kvstore_client.chat.request import ChatRequest, Tool
from kvstore_client.chat.tools import properties_of, sole_type

CHARS_BEFORE_STREAMING = 32
"""A call that has been announced cannot become text again, so a short one is held until it has been parsed."""

ParsedCall = tuple[str, dict[str, Any]]


def _as_object(arguments: Any) -> dict[str, Any] | None:
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        to_json(arguments).encode()  # Python's literals and JSON's escapes can give what no client could be sent.
    except (ValueError, TypeError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _plainly_typed(tool: Tool) -> dict[str, Any]:
    """Gives optional parameters the plain type that the parsers convert by."""
    properties = {
        name: schema | {"type": kind} if (kind := sole_type(schema)) else schema
        for name, schema in properties_of(tool.parameters).items()
    }
    parameters = (tool.parameters or {}) | {"properties": properties}
    return {"type": "function", "function": {"name": tool.name, "parameters": parameters}}


class CallReader:
    """Sends the events of one reply's calls. The caller says where each begins and ends."""

    def __init__(self, form: CallFormat, request: ChatRequest, send: Callable[[Event], None]) -> None:
        self._form, self._send, self._allows_several = form, send, request.parallel_tool_calls
        self._tools = {tool.name: _plainly_typed(tool) for tool in request.tools}
        self.count = 0
        """The calls that were whole."""
        self.begin()

    @property
    def is_in_string(self) -> bool:
        """Says whether the model is in the middle of an argument's text."""
        return self._stream.is_in_string

    @property
    def text(self) -> str:
        """Gives the current call as the model wrote it."""
        return "".join(self._written)

    def begin(self, name: str | None = None) -> None:
        """Starts a call. Harmony has given its name already."""
        self._written: list[str] = []
        self._json: list[str] = []
        self._is_announced = False
        self._stream = ArgumentStream()
        if self._form.name == "qwen3_coder":
            self._stream = XmlArguments(self._parse, self._is_string)
        elif self._form.name == "gemma4":
            self._stream = GemmaArguments()
        elif self._form.name in (HARMONY, "json_tools"):
            self._stream = JsonArguments(name)

    def feed(self, text: str) -> None:
        """Takes more of the call."""
        self._written.append(text)
        if not (piece := self._stream.feed(text)):
            return
        self._json.append(piece)
        if self._is_announced:
            self._send(CallArguments(piece))
        elif self._may_call and self._stream.name and sum(map(len, self._json)) >= CHARS_BEFORE_STREAMING:
            self._is_announced = True
            self._announce(self._stream.name, "".join(self._json))

    def end(self, is_cut_short: bool = False) -> bool:
        """Ends the call. Returns False if it could not be parsed, and is to come back as text."""
        name, streamed = self._stream.name, "".join(self._json)
        is_whole = name is not None and _as_object(streamed) is not None
        if self._is_announced:
            self.count += is_whole
            return is_whole or is_cut_short
        # Some parsers make a call of any beginning of one.
        parsed = [] if is_cut_short else self._parse(self.text)
        calls = [(each, to_json(arguments)) for each, arguments in parsed]
        if name and is_whole and len(calls) < 2:
            calls = [(name, streamed)]  # As a longer call would have been sent.
        for call in calls:
            if self._may_call:
                self._announce(*call)
                self.count += 1
        return bool(calls)

    @property
    def _may_call(self) -> bool:
        return self._allows_several or not self.count

    def _announce(self, name: str, arguments: str) -> None:
        self._send(CallStarted(name))
        self._send(CallArguments(arguments))

    def _is_string(self, name: str, key: str) -> bool:
        schema = self._tools[name]["function"]["parameters"]["properties"].get(key) if name in self._tools else None
        return not schema or sole_type(schema) == "string"

    def _parse(self, text: str) -> list[ParsedCall]:
        """Returns the calls in a text, or none if any of it is malformed."""
        if self._form.parse is None:
            return [(self._stream.name, {})] if self._stream.name and not text.strip() else []
        try:
            parsed = self._form.parse(text, list(self._tools.values()))
            calls = [
                (each["name"], _as_object(each.get("arguments", {})))
                for each in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # Each parser has its own errors.
            return []
        whole = [(name, each) for name, each in calls if name and isinstance(name, str) and each is not None]
        return whole if len(whole) == len(calls) else []
