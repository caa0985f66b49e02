"""Translates a request of the Responses API."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from kvstore_client.api.bodies import Fields, Many, text_means
from kvstore_client.api.errors import invalid, warn_ignored
from kvstore_client.api.fields import CommonFields, ResponseFormat, TopLogprobs, common_request, wanted_logprobs
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.responses.items import Transcript, read_items
from kvstore_client.api.responses.tools import Declared, ToolSpec, ToolSpecs, declare, flat_name, index_tools
from kvstore_client.api.tool_choice import with_tool_choice
from kvstore_client.api.transient import TransientFields, with_transient_context
from kvstore_client.chat.request import ChatRequest, Message, Tool
from kvstore_client.models.options import Media


class _ToolChoice(ToolSpec):
    mode: str = "auto"


class _Text(Fields):
    format: ResponseFormat | None = None


class ResponsesBody(CommonFields, TransientFields):
    """Holds a request for a response, or for the count of its tokens."""

    input: Many[Annotated[dict[str, Any], text_means("content", type="message", role="user")]] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: ToolSpecs = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, text_means("type")] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    include: Many[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    truncation: str = "disabled"
    metadata: dict[str, Any] = Field(default_factory=dict)


class Translation(NamedTuple):
    """Holds a request, and what its reply needs to know of the body."""

    request: ChatRequest
    tools: dict[str, Declared]
    added: Transcript
    """What the input adds to the conversation, without the instructions and the transient context."""


def _chosen_names(spec: ToolSpec) -> list[str]:
    return [flat_name(spec.namespace, declared.tool.name) for declared in declare([spec])]


def _mode_and_names(choice: _ToolChoice) -> tuple[str, list[str] | None]:
    if choice.type == "allowed_tools":
        return choice.mode, [name for spec in choice.tools for name in _chosen_names(spec)]
    if choice.type in ("function", "custom", "shell", "apply_patch"):
        return "required", _chosen_names(choice)
    return choice.type, None


def _served_tools(body: ResponsesBody, tools: dict[str, Declared]) -> tuple[Tool, ...]:
    # We do not run OpenAI's own tool search, so the tools that wait for it would never be loaded.
    waits_for_us = any(spec.type == "tool_search" and spec.execution != "client" for spec in body.tools)
    shown = {declared.tool.name for declared in declare(body.tools)} if waits_for_us else set()
    return tuple(
        dataclasses.replace(each.tool, is_deferred=False) if name in shown else each.tool
        for name, each in tools.items()
    )


def translate(
    body: ResponsesBody, tenant: str | None, media: MediaLoader, history: Sequence[Transcript] = ()
) -> Translation:
    """Translates a request for a response. `history` is the chain that `previous_response_id` names."""
    body.check_unsupported(refused=("background", "conversation", "prompt"), ignored=("context_management",))
    if body.truncation != "disabled":
        warn_ignored("truncation", body.truncation)
    earlier = [message for transcript in history for message in transcript.messages]
    for part in (part for message in earlier for part in message.content if isinstance(part, Media)):
        media.count(part)
    added = read_items(body.input, media, earlier)
    instructions = [Message("system", (body.instructions,))] if body.instructions else []
    messages = with_transient_context((*instructions, *earlier, *added.messages), body)
    if not messages:
        raise invalid("input: there is no message")
    tools = index_tools([*declare(body.tools), *(tool for each in (*history, added) for tool in each.tools)])
    common = common_request(body, tenant)
    request = dataclasses.replace(
        common,
        messages=messages,
        max_tokens=common.max_tokens or -1,  # Codex sets no limit, and takes a reply that was cut short for an error.
        tools=_served_tools(body, tools),
        response_schema=body.text.format.to_schema() if body.text.format else common.response_schema,
        top_logprobs=wanted_logprobs("message.output_text.logprobs" in body.include, body.top_logprobs),
    )
    request = with_tool_choice(request, *_mode_and_names(body.tool_choice), body.parallel_tool_calls)
    return Translation(request, tools, added)
