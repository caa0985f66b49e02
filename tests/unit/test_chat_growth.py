"""Prompts only grow: over the real templates and random conversations, as they are and through each API."""

import json

import pytest

import scripted
from kvstore_client.api import chat_completions
from kvstore_client.api.bodies import validate
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.messages import request as messages_api
from kvstore_client.api.responses import request as responses_api
from kvstore_client.chat.request import ToolChoice, ToolReference
from scripted_chats import SEARCH, check_growth, conversation

SEEDS = 6


def function(tool):
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def loads_tool(message):
    return any(isinstance(part, ToolReference) for part in message.content)


def texts(message, kind="text"):
    return [{"type": kind, "text": part} for part in message.content if isinstance(part, str)]


def through_chat_completions(request):
    """This API cannot defer a tool."""
    messages = []
    for message in request.messages:
        calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls]
        fields = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "reasoning_content": message.reasoning}
        messages.append({"role": message.role, "content": texts(message)} | fields)
    tools = [{"type": "function", "function": function(tool)} for tool in request.tools if not tool.is_deferred]
    body = {"messages": messages, "tools": tools, "tool_choice": request.tool_choice.name.lower()}
    return chat_completions.to_chat_request(validate(chat_completions.ChatBody, body), None, MediaLoader(False))


def through_messages(request):
    system, *others = request.messages
    messages = []
    for message in others:
        blocks = [{"type": "tool_reference", "tool_name": SEARCH.name}] if loads_tool(message) else texts(message)
        if message.role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": blocks}]
        blocks[:0] = [{"type": "thinking", "thinking": message.reasoning}] if message.reasoning else []
        for call in message.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)})
        role = "user" if message.role == "tool" else message.role
        if role == "user" and messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    tools = [
        function(each) | {"input_schema": each.parameters, "defer_loading": each.is_deferred} for each in request.tools
    ]
    choice = "any" if request.tool_choice is ToolChoice.REQUIRED else request.tool_choice.name.lower()
    body = {"system": texts(system), "messages": messages, "tools": tools, "tool_choice": {"type": choice}}
    return messages_api.to_chat_request(validate(messages_api.MessagesBody, body), None, MediaLoader(False))


def through_responses(request):
    items = []
    for message in request.messages:
        if message.reasoning:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": message.reasoning}]})
        if loads_tool(message):
            tools = [{"type": "function"} | function(SEARCH)]
            items.append({"type": "tool_search_output", "call_id": message.tool_call_id, "tools": tools})
        elif message.role == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content[0]}
            )
        elif message.content:
            items.append({"role": message.role, "content": texts(message, "input_text")})
        for call in message.tool_calls:
            items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments})
    tools = [{"type": "function"} | function(tool) for tool in request.tools if not tool.is_deferred]
    body = {"input": items, "tools": tools, "tool_choice": request.tool_choice.name.lower()}
    return responses_api.translate(validate(responses_api.ResponsesBody, body), None, MediaLoader(False)).request


def as_it_is(request):
    return request


ROUTES = [as_it_is, through_chat_completions, through_messages, through_responses]


@pytest.mark.parametrize("translated", ROUTES)
@pytest.mark.parametrize("template", scripted.TEMPLATES)
def test_a_prompt_begins_with_the_last(template, translated):
    first = ROUTES.index(translated) * SEEDS
    for seed in range(first, first + SEEDS):
        check_growth(template, [translated(request) for request in conversation(seed)])
