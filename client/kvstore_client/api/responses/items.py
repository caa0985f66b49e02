"""Turns the Responses API's flat list of items into messages."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from kvstore_client.api.bodies import Fields, validate
from kvstore_client.api.content import Content, ContentPart, on_separate_lines, to_parts
from kvstore_client.api.errors import invalid, warn_ignored
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.reply import Json, to_json
from kvstore_client.api.responses.tools import CALL_TYPES, Declared, ToolSpecs, declare, to_call, with_deferral
from kvstore_client.chat.request import Message, Part, ToolCall, ToolReference

_INSTRUCTION_ROLES = ("system", "developer")
# What hosted tools did. A conversation that a hosted model began can go on without it.
_IGNORED = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_list_tools")


class _Message(Fields):
    role: str = "user"
    content: Content = Field(default_factory=list)


class _Reasoning(Fields):
    summary: Content = Field(default_factory=list)
    content: Content = Field(default_factory=list)
    encrypted_content: str | None = None


class _Output(Fields):
    call_id: str | None = None
    output: Any = ""


class _Tools(Fields):
    call_id: str | None = None
    tools: ToolSpecs


@dataclass
class Transcript:
    """Holds what some items add to a conversation."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Declared] = field(default_factory=list)


@dataclass
class _AssistantTurn:
    thoughts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def to_message(self) -> Message:
        reasoning = "".join(self.thoughts) if self.thoughts else None
        return Message("assistant", tuple(self.parts), reasoning, tuple(self.calls))


def _reasoning_text(reasoning: _Reasoning) -> str:
    parts: list[ContentPart] = reasoning.content or reasoning.summary
    if reasoning.encrypted_content and not parts:
        warn_ignored("field", "encrypted_content")
    return "\n\n".join(part.text or "" for part in parts)


class _Reader:
    def __init__(self, media: MediaLoader, has_begun: bool) -> None:
        self.transcript = Transcript()
        self._media, self._has_begun = media, has_begun
        self._turn: _AssistantTurn | None = None
        self._last_type = ""

    def end_turn(self) -> None:
        if self._turn:
            self.transcript.messages.append(self._turn.to_message())
        self._turn = None

    def _assistant(self) -> _AssistantTurn:
        self._turn, self._has_begun = self._turn or _AssistantTurn(), True
        return self._turn

    def _append(self, message: Message) -> None:
        self.end_turn()
        self.transcript.messages.append(message)
        self._has_begun |= message.role not in _INSTRUCTION_ROLES

    def read(self, item: Json) -> None:
        match item_type := item.get("type") or "message":
            case "message":
                self._read_message(validate(_Message, item))
            case "reasoning":
                if text := _reasoning_text(validate(_Reasoning, item)):
                    self._assistant().thoughts.append(text)
            case _ if item_type in CALL_TYPES.values():
                self._assistant().calls.append(to_call(item_type, item))
            case "function_call_output" | "custom_tool_call_output" | "shell_call_output" | "apply_patch_call_output":
                self._read_output(item_type, item)
            case "additional_tools" if not self._has_begun:
                self.transcript.tools += declare(validate(_Tools, item).tools)
            case "additional_tools":
                self._load_tools("developer", validate(_Tools, item))
            case "tool_search_output":
                self._load_tools("tool", validate(_Tools, item))
            case _ if item_type in _IGNORED:
                warn_ignored("item type", item_type)
            case _:
                raise invalid(f"an input item of the type {item_type} is not supported")
        self._last_type = item_type

    def _read_message(self, message: _Message) -> None:
        parts = to_parts(message.content, self._media)
        if message.role != "assistant":
            self._append(Message(message.role, on_separate_lines(parts)))
            return
        if self._last_type == "message":  # No reply has two in a row, so these are two turns.
            self.end_turn()
        self._assistant().parts += parts

    def _read_output(self, item_type: str, item: Json) -> None:
        result = validate(_Output, item)
        output = result.output or (item.get("status", "") if item_type == "apply_patch_call_output" else "")
        is_content = isinstance(output, str) or (isinstance(output, list) and item_type != "shell_call_output")
        content = validate(_Message, {"content": output if is_content else to_json(output)}).content
        self._append(Message("tool", on_separate_lines(to_parts(content, self._media)), tool_call_id=result.call_id))

    def _load_tools(self, role: str, item: _Tools) -> None:
        """Tools that come in mid-conversation are rendered there, so that all before them still hits."""
        loaded = [with_deferral(declared, True) for declared in declare(item.tools)]
        self.transcript.tools += loaded
        message = Message(role, tuple(ToolReference(declared.tool.name) for declared in loaded))
        if loaded or role == "tool":
            self._append(dataclasses.replace(message, tool_call_id=item.call_id))


def read_items(items: Iterable[Json], media: MediaLoader, earlier: Iterable[Message] = ()) -> Transcript:
    """Returns the messages and tools of some items, which follow `earlier`. An assistant's items make one message."""
    reader = _Reader(media, has_begun=any(message.role not in _INSTRUCTION_ROLES for message in earlier))
    for item in items:
        reader.read(item)
    reader.end_turn()
    return reader.transcript
