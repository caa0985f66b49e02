"""Predicts how a conversation's next prompt will begin.

A template may lay a turn out otherwise once another follows it. So the conversation is rendered with its reply and
a placeholder for what comes next, twice, and the prediction is the tokens that the two have in common.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from kvstore.wire.limits import BLOCK_TOKENS
from kvstore_client.caching.planning import CheckpointPlan, PlannedCheckpoint, Prompt
from kvstore_client.chat import events
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.request import ChatRequest, Message, ToolCall
from kvstore_client.models.loaded import ChatModel
from kvstore_client.tokens import common_length

_QUESTION = Message("user", ("A",))
# Agents put instructions of their own before the user's words, so the next message's role is not known either.
_INSTRUCTED_QUESTION = (Message("developer", ("9",)), Message("user", ("9",)))


class Prediction(NamedTuple):
    """Holds a made-up next prompt, whose first `length` tokens the real one is expected to share."""

    prompt: Prompt
    length: int


def reply_message(heard: Iterable[events.Event]) -> Message:
    """Returns a reply as a client that keeps all of it would send it back."""
    reasoning, text, calls = [], [], list[tuple[str, list[str]]]()
    for event in heard:
        match event:
            case events.Reasoning():
                reasoning.append(event.text)
            case events.Text():
                text.append(event.text)
            case events.CallStarted():
                calls.append((event.name, []))
            case events.CallArguments():
                calls[-1][1].append(event.text)
    tool_calls = tuple(ToolCall("", name, "".join(pieces)) for name, pieces in calls)
    return Message("assistant", ("".join(text),), "".join(reasoning) or None, tool_calls)


def _with_results(reply: Message, letter: str) -> list[Message]:
    """Returns a reply and a result for each of its calls. Their ids are placeholders too: some templates show them."""
    ids = [f"{letter}{index:08}" for index in range(len(reply.tool_calls))]  # Mistral's demand nine characters.
    calls = tuple(dataclasses.replace(call, id=id_) for call, id_ in zip(reply.tool_calls, ids, strict=True))
    results = [Message("tool", (letter,), tool_call_id=id_) for id_ in ids]
    return [dataclasses.replace(reply, tool_calls=calls), *results]


def predict(request: ChatRequest, reply: Message | None, model: ChatModel, context_length: int) -> Prediction:
    """Predicts the prompt that follows a reply; or, without one, the user's next words after a cancel.

    It is slow, and any thread may call it. It raises what `prepare_prompt` does.
    """
    history = [message for message in request.messages if not message.is_transient]

    def followed_by(*messages: Message) -> Prompt:
        return prepare_prompt(dataclasses.replace(request, messages=(*history, *messages)), model, context_length)

    if reply is None:  # The client may keep what it had heard of the reply, or drop it.
        first, second = followed_by(_QUESTION), followed_by(Message("assistant", ("9",)), _QUESTION)
    elif reply.tool_calls:
        first, second = followed_by(*_with_results(reply, "A")), followed_by(*_with_results(reply, "9"))
    else:
        first, second = followed_by(reply, _QUESTION), followed_by(reply, *_INSTRUCTED_QUESTION)
    # The last token that they share may merge with the real message's first.
    length = max(common_length(first.ids, second.ids) - 1, 0)

    def before_the_reply(start: int) -> CheckpointPlan:
        """If the client changes the reply, the tool loop before it is still of use."""
        if reply is None or reply.tool_calls:
            return {}
        at = common_length(first.ids, followed_by(_QUESTION).ids)
        return {at: PlannedCheckpoint()} if at >= start + BLOCK_TOKENS else {}

    prompt = dataclasses.replace(first, opener=length, ends_with_user=False, message_checkpoints=before_the_reply)
    return Prediction(prompt, length)
