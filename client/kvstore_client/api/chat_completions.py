"""OpenAI's chat completions API: /v1/chat/completions."""

import dataclasses
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvstore_client.api.bodies import Fields, Many, text_means, validate
from kvstore_client.api.chunks import ChunkedReply, StreamOptions
from kvstore_client.api.content import Content, to_parts
from kvstore_client.api.errors import warn_ignored
from kvstore_client.api.fields import CommonFields, TopLogprobs, common_request, wanted_logprobs
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.reply import Block, BlockKind, Json, logprob_json, new_id, quote, to_json
from kvstore_client.api.tool_choice import with_tool_choice
from kvstore_client.api.transient import TransientFields, with_transient_context
from kvstore_client.chat.events import Logprob
from kvstore_client.chat.request import ChatRequest, Message, Tool, ToolCall


class _Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Fields):
    type: str = "function"
    function: _Function | None = None


class _CalledFunction(Fields):
    name: str
    arguments: Annotated[str, BeforeValidator(lambda each: each if isinstance(each, str) else to_json(each))] = "{}"


class _Call(Fields):
    id: str = ""
    function: _CalledFunction


class _Message(Fields):
    role: str
    content: Content = Field(default_factory=list)
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Many[_Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None


class _AllowedTools(Fields):
    mode: str = "auto"
    tools: Many[_Tool]


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class ChatBody(CommonFields, TransientFields):
    """Holds a request for a chat completion."""

    messages: Many[_Message] = Field(min_length=1)
    tools: Many[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, text_means("type")] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


def _to_message(message: _Message, media: MediaLoader) -> Message:
    return Message(
        role=message.role,
        content=to_parts(message.content, media),
        reasoning=message.reasoning if message.reasoning_content is None else message.reasoning_content,
        tool_calls=tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in message.tool_calls),
        tool_call_id=message.tool_call_id,
        name=message.name,
        extra=message.model_extra or {},
    )


def _to_tools(tools: list[_Tool]) -> tuple[Tool, ...]:
    served = []
    for tool in tools:
        if tool.type != "function":
            warn_ignored("tool type", tool.type)
            continue
        function = tool.function or validate(_Function, tool.model_extra)  # mlx-lm's clients may leave out the wrapper.
        served.append(Tool(function.name, function.description, function.parameters, is_strict=function.strict))
    return tuple(served)


def _mode_and_names(choice: _ToolChoice) -> tuple[str, list[str] | None]:
    if choice.allowed_tools:
        return choice.allowed_tools.mode, [tool.name for tool in _to_tools(choice.allowed_tools.tools)]
    if choice.type == "function":
        return "required", [tool.name for tool in _to_tools([choice])]
    return choice.type, None


def to_chat_request(body: ChatBody, tenant: str | None, media: MediaLoader) -> ChatRequest:
    """Translates a request for a chat completion."""
    body.check_unsupported(ignored=("functions", "audio", "web_search_options", "context_management"))
    request = dataclasses.replace(
        common_request(body, tenant),
        messages=with_transient_context(tuple(_to_message(message, media) for message in body.messages), body),
        tools=_to_tools(body.tools),
        top_logprobs=wanted_logprobs(body.logprobs, body.top_logprobs),
    )
    return with_tool_choice(request, *_mode_and_names(body.tool_choice), body.parallel_tool_calls)


def _call_json(block: Block) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": block.name, "arguments": block.text}}


class ChatReply(ChunkedReply):
    """Words a chat completion. Reasoning has two names, since clients read one or the other."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT, NO_CONTENT = "chatcmpl-", "chat.completion", "chat.completion.chunk", '"delta":{}'
    _call_index = -1

    def content(self) -> Json:
        message: Json = {"role": "assistant", "content": self.joined(BlockKind.TEXT)}
        if reasoning := self.joined(BlockKind.REASONING):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [_call_json(block) for block in self.blocks if block.kind is BlockKind.CALL]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def logprobs_json(self, logprobs: list[Logprob]) -> Json:
        return {"content": [logprob_json(each) for each in logprobs]}

    def on_begin(self) -> None:
        self.write_chunk('"delta":{"role":"assistant","content":""}')

    def on_open(self, block: Block) -> None:
        if block.kind is BlockKind.CALL:
            self._call_index += 1
            self.write_chunk(f'"delta":{to_json({"tool_calls": [{"index": self._call_index} | _call_json(block)]})}')

    def on_piece(self, block: Block, text: str, logprobs: list[Logprob]) -> None:
        piece = quote(text)
        if block.kind is BlockKind.TEXT:
            delta = f'"content":{piece}'
        elif block.kind is BlockKind.REASONING:
            delta = f'"reasoning":{piece},"reasoning_content":{piece}'
        else:
            delta = f'"tool_calls":[{{"index":{self._call_index},"function":{{"arguments":{piece}}}}}]'
        self.write_chunk(f'"delta":{{{delta}}}', logprobs)
