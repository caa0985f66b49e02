"""A request's messages, tools and options as a chat template takes them.

Each rule depends on the request and the template alone, and on no message that follows the turn which it changes. What
a client sent earlier therefore renders as it did earlier. The one exception is a template's switch for keeping
reasoning, which is on from the first request that returns some, and applies to all turns.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from kvstore_client.chat.json_values import without_lone_surrogates
from kvstore_client.chat.request import ChatRequest, Message, Part, Tool, ToolCall, ToolReference
from kvstore_client.chat.templates import EFFORTS, TemplateMessage, TemplateTraits
from kvstore_client.chat.tools import tool_json
from kvstore_client.models.options import Media

SYSTEM_ROLES = ("system", "developer")

_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")


def count_system_messages(messages: Sequence[Message]) -> int:
    """Returns how many system and developer messages a conversation opens with."""
    return sum(1 for _ in itertools.takewhile(lambda each: each.role in SYSTEM_ROLES, messages))


def without_billing_line(messages: Sequence[Message]) -> list[Message]:
    """Removes the line that Claude Code puts first, which differs for each conversation."""
    first, *others = messages
    opening, *parts = first.content or ("",)
    if first.role not in SYSTEM_ROLES or not isinstance(opening, str) or not (line := _BILLING_LINE.match(opening)):
        return list(messages)
    parts.insert(0, opening[line.end() :])
    while parts and isinstance(parts[0], str) and not parts[0].strip("\n"):
        del parts[0]
    if parts and isinstance(parts[0], str):
        parts[0] = parts[0].lstrip("\n")
    return [dataclasses.replace(first, content=tuple(parts)), *others] if parts or not others else others


def _with_known_roles(messages: Sequence[Message], traits: TemplateTraits) -> Iterator[Message]:
    num_leading = count_system_messages(messages)
    for index, message in enumerate(messages):
        roles = traits.later_roles if index >= num_leading else traits.leading_roles if index else traits.first_roles
        role = traits.result_role if message.role == "tool" else roles.get(message.role, message.role)
        yield message if role == message.role else dataclasses.replace(message, role=role)


def _turns(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yields each message with the tool results that follow it."""
    starts = [index for index, each in enumerate(messages) if each.role != "tool" or not index]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        yield messages[start], list(messages[start + 1 : end])


def _one_call_at_a_time(message: Message, results: list[Message]) -> Iterator[Message]:
    """Puts each result after its own call, since such a template names a result after the latest call."""
    unplaced: dict[str | None, list[Message]] = {}
    for result in results:
        unplaced.setdefault(result.tool_call_id, []).append(result)
    for index, call in enumerate(message.tool_calls):
        yield dataclasses.replace(Message(message.role) if index else message, tool_calls=(call,))
        if answers := unplaced.get(call.id):
            yield answers.pop(0)
    yield from itertools.chain.from_iterable(unplaced.values())


def _with_turns_that_fit(messages: Sequence[Message], traits: TemplateTraits) -> Iterator[Message]:
    for message, results in _turns(messages):
        media = media_of(results) if traits.drops_media_in_results else []
        if media:
            results = [
                dataclasses.replace(each, content=tuple(part for part in each.content if not isinstance(part, Media)))
                for each in results
            ]
        if traits.takes_one_call and len(message.tool_calls) > 1:
            yield from _one_call_at_a_time(message, results)
        else:
            yield from (message, *results)
        if media:
            yield Message("user", tuple(media))


def _alternating(messages: Sequence[Message]) -> Iterator[Message]:
    """Joins neighbouring user messages, which such a template would refuse."""
    for is_user, group in itertools.groupby(messages, lambda each: each.role == "user"):
        if not is_user:
            yield from group
            continue
        first, *others = group
        added = (part for each in others for part in ("\n\n", *each.content))
        yield dataclasses.replace(first, content=(*first.content, *added))


def fit_messages(messages: Sequence[Message], traits: TemplateTraits) -> list[Message]:
    """Returns the conversation in a form of which the template refuses, drops and hoists nothing."""
    fitted = list(_with_turns_that_fit(list(_with_known_roles(messages, traits)), traits))
    return list(_alternating(fitted)) if traits.needs_alternation else fitted


def media_of(messages: Sequence[Message]) -> list[Media]:
    """Returns the messages' images, videos and audio, in order."""
    return [part for message in messages for part in message.content if isinstance(part, Media)]


def _text(part: str | ToolReference, tools: Sequence[Tool]) -> str:
    if isinstance(part, str):
        return part
    tool = next((each for each in tools if each.name == part.name and each.is_deferred), None)
    definition = json.dumps(tool_json(tool), ensure_ascii=False) + "\n" if tool else ""
    return f"The tool {part.name} is loaded, and can be called like any other.\n{definition}"


def content_of(parts: Sequence[Part], tools: Sequence[Tool]) -> str | list[dict[str, str]]:
    """Returns a message's content: text, or typed parts if it has media. A deferred tool is defined in place."""
    typed: list[dict[str, str]] = [
        {"type": part.kind} if isinstance(part, Media) else {"type": "text", "text": _text(part, tools)}
        for part in parts
    ]
    return "".join(each["text"] for each in typed) if all("text" in each for each in typed) else typed


def _call_json(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(without_lone_surrogates(call.arguments.encode(errors="replace")) or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        # A call that was cut short comes back in every later request. Refusing it would end the conversation.
        arguments = {"arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def template_message(message: Message, tools: Sequence[Tool], traits: TemplateTraits) -> TemplateMessage:
    """Returns a message in transformers' form."""
    content, reasoning = content_of(message.content, tools), message.reasoning
    if traits.refuses_text_with_reasoning and message.tool_calls and reasoning and content and isinstance(content, str):
        content, reasoning = "", f"{reasoning}\n\n{content}"
    optional = {
        traits.reasoning_key: reasoning,
        "tool_calls": [_call_json(call) for call in message.tool_calls] or None,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    given = {key: value for key, value in optional.items() if value is not None}
    return message.extra | {"role": message.role, "content": content} | given


def _nearest_effort(effort: str | None, accepted: tuple[str, ...]) -> str | None:
    """Agents send their own vendor's levels, and some templates refuse those that they do not know."""
    if effort not in EFFORTS or not accepted:
        return effort
    return min(reversed(accepted), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))


def template_arguments(request: ChatRequest, traits: TemplateTraits) -> dict[str, Any]:
    """Returns what the template is given besides the messages and whether to open a reply."""
    thinking = request.thinking
    arguments: dict[str, Any] = {"enable_thinking": thinking.is_enabled}
    if traits.takes_unknown_arguments:
        effort = _nearest_effort(thinking.effort, traits.efforts)
        arguments |= {
            "reasoning": thinking.is_enabled,
            "reasoning_effort": effort,
            "reasoning_strength": effort,
            "thinking_budget": thinking.budget,
            "thinking_start_token": thinking.start_token,
            "thinking_end_token": thinking.end_token,
        }
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if any(message.reasoning is not None for message in request.messages):
        arguments |= traits.keep_switches
    tools = [tool_json(tool, traits.needs_descriptions) for tool in request.tools if not tool.is_deferred]
    return arguments | {"tools": tools or None} | request.template_arguments
