"""Translates a request of the Messages API."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from kvstore_client.api.bodies import Fields, Many, text_means, validate
from kvstore_client.api.content import on_separate_lines
from kvstore_client.api.errors import invalid, warn_ignored
from kvstore_client.api.fields import CommonFields, Count, ResponseFormat, StopWords, common_request
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.messages import signatures
from kvstore_client.api.reply import to_json
from kvstore_client.api.tool_choice import with_tool_choice
from kvstore_client.chat.request import ChatRequest, MarkedText, Message, Part, Thinking, Tool, ToolCall, ToolReference


class _Block(Fields):
    """Its other fields are validated once its type is known."""

    type: str
    cache_control: Any = None

    def marked(self, parts: Iterable[Part]) -> list[Part]:
        """Returns the parts that this block has become, with any mark of its own on the last."""
        parts = list(parts)
        if self.cache_control and parts and isinstance(parts[-1], str):
            parts[-1] = MarkedText(parts[-1])
        return parts


_Blocks = Many[Annotated[_Block, text_means("text", type="text")]]


class _Text(Fields):
    text: str


class _Source(Fields):
    type: str
    data: str = ""
    url: str = ""
    content: _Blocks = Field(default_factory=list)


class _Attachment(Fields):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(Fields):
    title: str
    source: str
    content: _Blocks


class _Reference(Fields):
    tool_name: str


class _Thought(Fields):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Fields):
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class _ToolResult(Fields):
    tool_use_id: str
    content: _Blocks = Field(default_factory=list)
    is_error: bool = False


class _Message(Fields):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Blocks


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    defer_loading: bool = False
    strict: bool | None = None


class _ToolChoice(Fields):
    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str | None = None
    budget_tokens: Count | None = None
    display: str | None = None


class _OutputConfig(Fields):
    effort: str | None = None
    format: ResponseFormat | None = None


class _Edit(Fields):
    type: str
    keep: Any = None


class _ContextManagement(Fields):
    edits: Many[_Edit] = Field(default_factory=list)


class MessagesBody(CommonFields):
    """Holds a request for a message, or for the count of its tokens."""

    messages: Many[_Message] = Field(min_length=1)
    system: _Blocks = Field(default_factory=list)
    tools: Many[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, text_means("type")] = _ToolChoice()
    stop_sequences: StopWords = Field(default_factory=list)
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: ResponseFormat | None = None
    context_management: _ContextManagement = _ContextManagement()


def _attachment_parts(kind: str, attachment: _Attachment, media: MediaLoader) -> Iterator[Part]:
    source = attachment.source
    yield from filter(None, (attachment.title, attachment.context))
    match kind, source.type:
        case "image", "base64":
            yield media.load("image", f"data:;base64,{source.data}")
        case "image", "url":
            yield media.load("image", source.url)
        case "document", "text":
            yield source.data
        case "document", "content":
            yield from _parts(source.content, media)
        case _:
            raise invalid(f"{kind} blocks with a source of the type {source.type} are not supported")


def _parts(blocks: Iterable[_Block], media: MediaLoader) -> Iterator[Part]:
    for block in blocks:
        match block.type:
            case "text":
                yield from block.marked([validate(_Text, block.model_extra).text])
            case "image" | "document":
                yield from block.marked(_attachment_parts(block.type, validate(_Attachment, block.model_extra), media))
            case "search_result":
                result = validate(_SearchResult, block.model_extra)
                yield from (result.title, result.source)
                yield from _parts(result.content, media)
            case "tool_reference":
                yield ToolReference(validate(_Reference, block.model_extra).tool_name)
            case _:
                raise invalid(f"a block of the type {block.type} is not supported here")


def _assistant_turn(blocks: Iterable[_Block], media: MediaLoader) -> Message:
    thoughts, calls, others = [], [], []
    for block in blocks:
        if block.type == "thinking":
            thought = validate(_Thought, block.model_extra)
            thoughts.append(thought.thinking or signatures.reveal(thought.signature))
        elif block.type == "tool_use":
            use = validate(_ToolUse, block.model_extra)
            calls.append(ToolCall(use.id, use.name, to_json(use.input)))
        elif block.type in ("redacted_thinking", "server_tool_use") or block.type.endswith("_tool_result"):
            warn_ignored("block type", block.type)  # A conversation that a hosted model began can go on without them.
        else:
            others.append(block)
    return Message("assistant", tuple(_parts(others, media)), "".join(thoughts) if thoughts else None, tuple(calls))


def _other_turn(message: _Message, media: MediaLoader) -> Iterator[Message]:
    """Yields each result as a message of its own, and the blocks around it in their places."""
    for is_result, blocks in itertools.groupby(message.content, lambda block: block.type == "tool_result"):
        if not is_result:
            yield Message(message.role, on_separate_lines(_parts(blocks, media)))
            continue
        for block in blocks:
            result = validate(_ToolResult, block.model_extra)
            extra = {"is_error": True} if result.is_error else {}
            content = on_separate_lines(block.marked(_parts(result.content, media)))
            yield Message("tool", content, tool_call_id=result.tool_use_id, extra=extra)


def _messages(body: MessagesBody, media: MediaLoader) -> Iterator[Message]:
    if system := on_separate_lines(_parts(body.system, media)):
        yield Message("system", system)
    for role, run in itertools.groupby(body.messages, lambda message: message.role):
        if role == "assistant":  # By the API's rule, the assistant's consecutive messages are one turn.
            yield _assistant_turn((block for message in run for block in message.content), media)
        else:
            for message in run:
                yield from _other_turn(message, media)


def _tools(tools: list[_Tool]) -> Iterator[Tool]:
    # We do not run Anthropic's own tool search, so the tools that wait for it would never be loaded.
    can_defer = not any(tool.type.startswith("tool_search_tool") for tool in tools)
    for tool in tools:
        if tool.type != "custom" and tool.input_schema is None:
            warn_ignored("tool type", tool.type)
        elif not tool.name:
            raise invalid("a tool needs a name")
        else:
            yield Tool(tool.name, tool.description, tool.input_schema, tool.defer_loading and can_defer, tool.strict)


def _thinking(body: MessagesBody, common: Thinking) -> Thinking:
    """The stock servers' own fields come first."""
    is_enabled = None if body.thinking.type is None else body.thinking.type != "disabled"
    return dataclasses.replace(
        common,
        is_enabled=is_enabled if common.is_enabled is None else common.is_enabled,
        effort=common.effort or body.output_config.effort,
        budget=body.thinking.budget_tokens if common.budget is None else common.budget,
    )


def to_chat_request(body: MessagesBody, tenant: str | None, media: MediaLoader) -> ChatRequest:
    """Translates a request for a message."""
    body.check_unsupported(ignored=("mcp_servers", "container"))
    for edit in body.context_management.edits:
        if edit.keep not in ("all", {"type": "all"}):
            warn_ignored("context edit", edit.type)
    common, messages = common_request(body, tenant), tuple(_messages(body, media))
    if not messages:
        raise invalid("messages: there is no content")
    last, output_format = messages[-1], body.output_config.format or body.output_format
    request = dataclasses.replace(
        common,
        messages=messages,
        continues_last_message=last.role == "assistant" and not last.tool_calls,
        tools=tuple(_tools(body.tools)),
        thinking=_thinking(body, common.thinking),
        response_schema=output_format.to_schema() if output_format else common.response_schema,
        stop=(*common.stop, *filter(None, body.stop_sequences)),
    )
    choice = body.tool_choice
    mode, names = ("required", [choice.name]) if choice.type == "tool" else (choice.type, None)
    return with_tool_choice(request, mode, names, not choice.disable_parallel_tool_use)
